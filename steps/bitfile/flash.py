"""Loads a bitstream onto a board."""

import shutil
import subprocess
from pathlib import Path

from ..config.board import OpenFpga
from ..errors import Error


def flash_bitstream(board: OpenFpga, path: Path) -> None:
    """Run openFPGALoader on ``path``. It accesses hardware, so it gets the user's own environment and terminal."""
    if board.programmer is None:
        raise Error("the board file has no `programmer`. Set it to a name from `openFPGALoader --list-boards`.")
    if (program := shutil.which("openFPGALoader")) is None:
        raise Error("openFPGALoader is not on PATH. Install it, for example with: apt install openfpgaloader")
    if status := subprocess.run([program, "--board", board.programmer, str(path)], check=False).returncode:
        raise Error(f"openFPGALoader failed with exit status {status}. Check that the board is connected.")
