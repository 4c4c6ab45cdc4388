"""The files of the C simulation."""

from ..artifact import Artifact

LIBRARY = Artifact("library.so", bytes)


def get_kernel_prefix(identifier: str) -> str:
    """Return the prefix, among a simulator's files, of the kernel of the layer with ``identifier``."""
    return f"host/{identifier}/"
