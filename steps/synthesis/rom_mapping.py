"""Finds where Yosys put each bit of a ROM, so that its block RAMs can be filled without running Yosys again.

A slice is one bit column of 64 consecutive words. A ROM is synthesized with random contents, so each of its slices
occurs exactly once among the block RAMs, in one of the few layouts that a block RAM can have.
"""

import hashlib
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from ..engine.files import Files
from ..errors import Error
from ..hardware.artifacts import BRAM_CONTENTS, ROM_SHAPES
from ..hardware.bram_init import BramFormat
from ..ir.arrays import Array
from ..runtime.bit_packing import from_hex
from ..targets.family import OpenFamily
from .artifacts import BRAM_MAPPINGS, BramMapping

SLICE_BITS = 64


def generate_placeholder(name: str, depth: int, width: int) -> Array:
    """Return pseudo-random bits of shape [depth, width], seeded by the ROM's ``name``."""
    random_bytes = hashlib.shake_128(name.encode()).digest(depth * width // 8)
    return np.unpackbits(np.frombuffer(random_bytes, np.uint8)).reshape(depth, width)


@cache
def _compute_slice_offsets(bram_format: BramFormat) -> list[Array]:
    """Return for each layout the offsets of its slices' bits in the initial contents, as [slices, SLICE_BITS]."""
    layouts = bram_format.list_layouts()
    return [np.reshape(offsets, (-1, width)).T.reshape(-1, SLICE_BITS) for width, offsets in layouts]


def _split_into_slices(roms: Mapping[str, Array]) -> Array:
    slices = (roms[name].T.reshape(-1, SLICE_BITS) for name in sorted(roms))
    return np.concatenate([np.zeros((0, SLICE_BITS), np.uint8), *slices])


def _pack_slices(slices: Array) -> list[int]:
    return list(np.packbits(slices, axis=1).view(np.uint64).ravel().tolist())


def find_bram_mappings(
    module: dict[str, Any], placeholders: Mapping[str, Array], family: OpenFamily
) -> dict[str, BramMapping]:
    """Return the mapping of each cell of ``module`` that holds a part of ``placeholders``, by cell name."""
    rom_slices = _pack_slices(_split_into_slices(placeholders))
    slice_indices = {value: index for index, value in enumerate(rom_slices)}
    mappings = {}
    for name, cell in module["cells"].items():
        if bram_format := family.bram_formats.get(cell["type"]):
            contents = bram_format.read_contents(cell).to_bytes(bram_format.bit_count // 8, "little")
            bits = np.unpackbits(np.frombuffer(contents, np.uint8), bitorder="little")
            matches = [
                [slice_indices.get(value, -1) for value in _pack_slices(bits[offsets])]
                for offsets in _compute_slice_offsets(bram_format)
            ]
            best = max(range(len(matches)), key=lambda index: len(matches[index]) - matches[index].count(-1))
            if max(matches[best]) >= 0:
                mappings[name] = BramMapping(cell["type"], best, matches[best])
    mapped = {index for mapping in mappings.values() for index in mapping.slice_indices}
    if missing := set(range(len(rom_slices))) - mapped:
        raise Error(f"internal error: {len(missing) * SLICE_BITS} ROM bits were not found in Yosys's block RAMs.")
    return mappings


def compute_bram_contents(files: Files, family: OpenFamily) -> Files:
    """Distribute a module's ROM files over its block RAMs."""
    roms = {name: from_hex(files[name], width) for name, (_, width) in ROM_SHAPES.read(files).items()}
    rom_slices, contents = _split_into_slices(roms), {}
    for name, mapping in BRAM_MAPPINGS.read(files).items():
        bram_format, indices = family.bram_formats[mapping.cell_type], np.array(mapping.slice_indices)
        bits, is_used = np.zeros(bram_format.bit_count, np.uint8), indices >= 0
        bits[_compute_slice_offsets(bram_format)[mapping.layout_index][is_used]] = rom_slices[indices[is_used]]
        contents[name] = np.packbits(bits[::-1]).tobytes().hex()
    return BRAM_CONTENTS.write(contents)
