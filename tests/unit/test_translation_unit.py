"""Tests the builder of a layer's C++ constants and data."""

import numpy as np
import pytest

from bitkiln.codegen.cpp.translation_unit import TranslationUnit, choose_step_unroll, get_lane_dtype
from bitkiln.ir.types import FLOAT, Integer
from bitkiln.targets.isa import Isa


def create_unit(lanes=4, period=1):
    """Return an empty translation unit for vectors of ``lanes`` elements."""
    return TranslationUnit(Isa(lanes=lanes, accumulator_registers=8), period)


def test_constant_names_become_k_camel_case():
    unit = create_unit()
    unit.define_constants(group_outputs=4, uses_simd16=True, period=3)
    assert unit.constants == {"kGroupOutputs": 4, "kUsesSimd16": True, "kPeriod": 3}


def test_scratch_allocations_are_aligned_and_disjoint():
    unit = create_unit()
    assert [unit.allocate_scratch(size) for size in (3, 0, 8, 9)] == [0, 8, 8, 16]
    assert unit.scratch_bytes == 32


@pytest.mark.parametrize(("lanes", "alignment"), [(1, 8), (4, 16), (16, 64)])
def test_appended_arrays_are_aligned_and_converted(lanes, alignment):
    unit = create_unit(lanes)
    assert unit.append_array(np.array([1, 2, 3]), "int8") == 0
    assert unit.append_array(np.array([-2]), "int16") == alignment
    assert unit.data == b"\x01\x02\x03".ljust(alignment, b"\0") + b"\xfe\xff"


@pytest.mark.parametrize("lanes", [1, 4, 16])
@pytest.mark.parametrize(("period", "channel_count"), [(1, 1), (6, 3), (16, 16), (17, 17)])
def test_vector_load_at_any_channel_wraps_around(lanes, period, channel_count):
    unit, rows = create_unit(lanes, period), np.arange(2 * channel_count).reshape(2, -1)
    unit.append_channel_rows(rows, "int32")
    stored_rows = np.frombuffer(unit.data, np.int32).reshape(2, -1)
    assert stored_rows.shape[1] == (period + 2 * lanes - 2) // lanes * lanes  # ChannelConstants::kRowLength
    for channel in range(period):
        expected = rows.take(range(channel, channel + lanes), axis=1, mode="wrap")
        np.testing.assert_array_equal(stored_rows[:, channel : channel + lanes], expected)


@pytest.mark.parametrize(
    ("element_type", "expected"),
    [
        (FLOAT, "float32"),
        (Integer(-(2**31), 2**31 - 2), "int32"),
        (Integer(0, 2**31 - 1), "int64"),
        (Integer(-(2**31) - 1, 0), "int64"),
    ],
)
def test_lane_dtype_holds_maximum_plus_one(element_type, expected):
    assert get_lane_dtype(element_type) == expected


@pytest.mark.parametrize(
    ("step_count", "tile_size", "expected"), [(64, 1, 8), (9, 4, 3), (12, 12, 4), (11, 1, 1), (8, 49, 1)]
)
def test_step_unroll_is_largest_divisor_within_limit(step_count, tile_size, expected):
    assert choose_step_unroll(step_count, tile_size, max_multiply_adds=48) == expected
