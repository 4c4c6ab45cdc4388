"""Support for all generated Verilog modules: content-addressed module names, parameter literals and ROM files."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...engine.files import Files
from ...hardware.artifacts import MODULE_SOURCE, ROM_SHAPES
from ...ir.arrays import Array
from ...runtime.bit_packing import to_hex
from ...tools.jinja import render_template

NAME_PLACEHOLDER = "BITKILN_MODULE"
ROM_DEPTH_MULTIPLE = 64  # with this many rows, synthesis can identify each column of a ROM by its contents

type Parameters = dict[str, int | str]  # of a Verilog instance


def render_module(files: Files, template: str, /, **fields: Any) -> dict[str, bytes]:
    """Return MODULE_SOURCE from ``template``. The module is named by its hash, so equal layers share one netlist."""
    source = render_template(files[template], files, name=NAME_PLACEHOLDER, **fields)
    name = f"{template.removesuffix('.v.j2')}_{hashlib.sha256(source).hexdigest()[:12]}"
    return MODULE_SOURCE.write(source.replace(NAME_PLACEHOLDER.encode(), name.encode()))


def format_packed_array(values: Sequence[int]) -> str:
    """Return ``values`` as a concatenation of 32-bit literals, with the first value in the lowest bits."""
    literals = (f"-32'd{-value}" if value < 0 else f"32'd{value}" for value in reversed(values))
    return "{" + ", ".join(literals) + "}"


class RomSet:
    """The contents of one module's ROMs."""

    def __init__(self) -> None:
        self._bits_by_file: dict[str, Array] = {}

    def add_rom(self, name: str, bits: Array) -> None:
        """Add the ROM file ``name``.hex with ``bits``, an array of [rows, width], padded with rows of zeros."""
        self._bits_by_file[f"{name}.hex"] = np.pad(bits, ((0, -len(bits) % ROM_DEPTH_MULTIPLE), (0, 0)))

    def add_sequential_rom(self, name: str, bits: Array) -> Parameters:
        """Add a ROM like ``add_rom``, and return the parameters of the bk_sequential_rom that reads it."""
        if len(bits) == 1:  # synthesis would replace a single row by a constant
            bits = np.repeat(bits, 2, axis=0)
        self.add_rom(name, bits)
        return {"WIDTH": bits.shape[1], "ROWS": len(bits), "FILE": f'{{ROM_DIRECTORY, "{name}.hex"}}'}

    def to_files(self) -> dict[str, bytes]:
        """Return each ROM's .hex file, and ROM_SHAPES."""
        shapes = {name: (len(bits), bits.shape[1]) for name, bits in self._bits_by_file.items()}
        return {name: to_hex(bits) for name, bits in self._bits_by_file.items()} | ROM_SHAPES.write(shapes)
