"""Compares range analysis with exhaustive enumeration."""

from itertools import combinations_with_replacement, product

import numpy as np
import pytest

from bitkiln.ir.types import BIPOLAR, Integer

SMALL_TYPES = [Integer(lo, hi) for lo, hi in combinations_with_replacement(range(-3, 4), 2)]


def list_values(integer_type):
    return range(integer_type.lo, integer_type.hi + 1)


def compute_range(values):
    return Integer(min(values), max(values))


def test_product_and_union_ranges_are_tight():
    for left, right in product(SMALL_TYPES, repeat=2):
        left_values, right_values = list_values(left), list_values(right)
        assert left.multiply_range(right) == compute_range([a * b for a, b in product(left_values, right_values)])
        assert left.union_range(right) == compute_range([*left_values, *right_values])
        assert left.contains(right) == set(right_values).issubset(left_values)


def test_accumulated_range_includes_every_partial_sum():
    for element_type in SMALL_TYPES:
        sums = [sum(terms) for count in range(4) for terms in product(list_values(element_type), repeat=count)]
        assert element_type.accumulate_range(3) == compute_range(sums)


@pytest.mark.parametrize("signed", [False, True])
def test_bit_width_and_dtype_cover_the_range(signed):
    for bits in range(2, 64):
        integer_type = Integer.from_bits(bits, signed)
        assert (integer_type.bits, integer_type.level_count, integer_type.signed) == (bits, 2**bits, signed)
        assert Integer.from_bits(bits, signed, narrow=True).level_count == 2**bits - 1
        limits = np.iinfo(integer_type.dtype)
        assert limits.min <= integer_type.lo and integer_type.hi <= limits.max
        assert integer_type.bytes == limits.bits // 8


def test_bipolar_type_has_two_levels_in_one_bit():
    assert (BIPOLAR.bits, BIPOLAR.level_count, str(BIPOLAR)) == (1, 2, "bipolar")
    assert not BIPOLAR.contains(Integer(0, 0))
