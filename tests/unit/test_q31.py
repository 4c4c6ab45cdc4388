"""Compares Q31 arithmetic with exact rational arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest

from bitkiln.ir import q31

HALF = Fraction(1, 2)


def round_half_away_from_zero(x):
    return math.floor(x + HALF) if x >= 0 else math.ceil(x - HALF)


@pytest.mark.parametrize("exponent", [-9, -1, 0, 3])
@pytest.mark.parametrize("multiplier", [2**30, 1518500250, q31.ONE])
def test_multiplier_rounds_the_product_and_then_the_shift(multiplier, exponent):
    inputs = range(-1100, 1100)
    products = [math.floor(Fraction(x * multiplier << max(exponent, 0), 2**31) + HALF) for x in inputs]
    expected = [round_half_away_from_zero(Fraction(product, 2 ** max(-exponent, 0))) for product in products]
    assert q31.apply_multiplier(np.array(inputs), multiplier, exponent).tolist() == expected


def test_reciprocal_is_accurate_to_a_few_lsbs():
    x = np.linspace(2**30, q31.ONE, 1000).astype(np.int64)
    np.testing.assert_allclose(q31.compute_reciprocal(x), 2.0**60 / x, rtol=0, atol=8)
