"""Detects which of AMD's programs are on the PATH."""

import shutil

HLS_COMMANDS = {"vitis_hls": ("-f",), "vitis-run": ("--mode", "hls", "--tcl")}  # 2025.1 has only the second


def is_installed(program: str) -> bool:
    """Return whether ``program`` is on the PATH."""
    return shutil.which(program) is not None


def find_hls_program() -> str:
    """Return the name of the installed Vitis HLS executable, or "vitis_hls" if there is none."""
    return next(filter(is_installed, HLS_COMMANDS), "vitis_hls")
