"""Tests the weight packing and the input/output overlap of the microcontroller MatVec kernels."""

import itertools

import numpy as np
import pytest

from bitkiln.codegen.cpp.mcu_matvec import WeightPacking, compute_overlap_offset
from bitkiln.ir.layers import Axis, Layer, MatVec, Window
from bitkiln.ir.types import FLOAT, Integer, Tensor

INT8 = Integer(-128, 127)


@pytest.mark.parametrize("weight_type", [FLOAT, INT8, Integer(-8, 8), Integer(1, 4), Integer(-17, -10)])
def test_wide_weights_and_ranges_without_zero_are_not_packed(weight_type):
    assert WeightPacking.from_type(weight_type).bits == 0


@pytest.mark.parametrize("interleave", [1, 4])
@pytest.mark.parametrize(("lo", "hi", "bits"), [(0, 1, 1), (-1, 1, 2), (-4, 3, 4), (-8, 7, 4)])
def test_packed_bit_fields_decode_to_original_weights(lo, hi, bits, interleave):
    weights = np.random.default_rng(0).integers(lo, hi + 1, 77, dtype=np.int8)
    packed = WeightPacking.from_type(Integer(lo, hi)).pack_weights(weights, interleave).tobytes()
    assert len(packed) == -(-77 * bits // 32) * 4
    decoded = [
        lo + (packed[start + offset] >> shift) % 2**bits
        for start in range(0, len(packed), interleave)
        for shift in range(0, 8, bits)
        for offset in range(interleave)
    ]
    assert decoded[:77] == weights.tolist()


def search_overlap_offset(axis, input_channels, output_channels, tile_rows, copies_windows):
    """Return the smallest safe overlap offset for a square int8 convolution, by enumerating all reads and writes."""
    coordinates = [
        [index for tap in range(axis.kernel_size) if (index := position * axis.stride + tap - axis.pad_before) >= 0]
        for position in range(axis.output_size)
    ]
    reads = [
        [(row * axis.size + column) * input_channels for row in rows for column in columns]
        for rows, columns in itertools.product(coordinates, repeat=2)
    ]
    tiles = [range(start, start + tile_rows) for start in range(0, len(reads) - tile_rows, tile_rows)]
    tiles.append(range(len(reads) - tile_rows, len(reads)))
    offsets = [
        tile.stop * output_channels - address
        for index, tile in enumerate(tiles)
        for live_tile in tiles[index + 1 if copies_windows else index :]
        for position in live_tile
        for address in reads[position]
    ]
    return max([0, *offsets])


@pytest.mark.parametrize("copies_windows", [False, True])
@pytest.mark.parametrize("tile_rows", [1, 3])
@pytest.mark.parametrize("output_channels", [2, 9])
@pytest.mark.parametrize("axis", [Axis(4, 4), Axis(5, 5, 3, pad_before=1), Axis(7, 3, 3, stride=2)])
def test_overlap_offset_matches_exhaustive_search(axis, output_channels, tile_rows, copies_windows):
    window = Window(axis, axis, 4)
    weights = np.zeros((output_channels, axis.kernel_size, axis.kernel_size, 4), np.int8)
    input_tensor, output_tensor = Tensor(axis.size**2 * 4, INT8), Tensor(axis.output_size**2 * output_channels, INT8)
    layer = Layer(MatVec(window, weights, INT8, np.zeros(())), (input_tensor,), output_tensor)
    expected = search_overlap_offset(axis, 4, output_channels, tile_rows, copies_windows)
    assert compute_overlap_offset(layer, window, tile_rows, copies_windows) == expected
