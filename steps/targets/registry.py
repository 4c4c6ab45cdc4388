"""Finds an FPGA family by name: the class ``FAMILY`` of the module of that name in this package.

The import is dynamic so that no step's key covers the families that it does not use.
"""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import Error

if TYPE_CHECKING:
    from .family import FpgaFamily


def _find_family(module_name: str) -> type[FpgaFamily] | None:
    if module_name.isidentifier() and find_spec(f".{module_name}", __package__):
        return getattr(import_module(f".{module_name}", __package__), "FAMILY", None)
    return None


@cache
def load_family(name: str) -> FpgaFamily:
    """Return the family that a board file's ``device.family`` names."""
    if family := _find_family(name):
        return family()
    module_names = sorted(path.stem for path in Path(__file__).parent.glob("[a-z]*.py"))
    raise Error(f"device.family: {name!r} is none of {', '.join(filter(_find_family, module_names))}.")
