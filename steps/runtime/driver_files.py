"""Reads the files that a build stores for a board driver."""

from collections.abc import Mapping
from pathlib import Path

from ..errors import Error
from ..ir.artifacts import DRIVER_PREFIX, LINK_SETTINGS
from ..ir.layers import Layer, read_layers
from ..ir.network import Network


def read_driver_files(output_directory: Path) -> dict[str, bytes]:
    """Return the content of each file in the ``driver`` subdirectory of ``output_directory``, by relative path."""
    root = output_directory / DRIVER_PREFIX
    files = {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()}
    if LINK_SETTINGS.name not in files:
        raise Error(
            f"{output_directory} contains no driver: {DRIVER_PREFIX}{LINK_SETTINGS.name} is missing. "
            "Pass the complete output directory of a bitfile or a firmware image."
        )
    return files


def read_driver_layers(network: Network, files: Mapping[str, bytes]) -> dict[str, Layer]:
    """Return the preprocessing and postprocessing layers of ``network``, by identifier."""
    return read_layers(files, (node for node in network.nodes if node.partition != "core"))
