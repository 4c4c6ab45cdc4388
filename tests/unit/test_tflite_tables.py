"""Compares the TFLite importer's fixed-point multipliers and lookup tables with floating-point arithmetic."""

from fractions import Fraction

import numpy as np
import pytest

from bitkiln import Error
from bitkiln.importers.tflite import tables
from bitkiln.importers.tflite.flatbuffer import Tensor

INT8_CODES = np.array([*range(128), *range(-128, 0)])  # in table order


def create_tensor(scale, zero_point):
    """Return an int8 tensor with ``scale`` and ``zero_point``."""
    return Tensor("x", (1,), "int8", np.float32([scale]), np.array([zero_point]))


@pytest.mark.parametrize("ratio", [1e-9, 0.003, 0.5, 1 - 2**-40, 1.0, 3.7, 2.0**29])
def test_multiplier_is_the_nearest_normalized_fraction(ratio):
    multiplier, exponent = tables.quantize_multiplier(ratio)
    assert 2**30 <= multiplier < 2**31
    assert abs(multiplier - Fraction(ratio) * Fraction(2) ** (31 - exponent)) <= Fraction(1, 2)


def test_multiplier_underflows_to_zero():
    assert tables.quantize_multiplier(2.0**-33) == (0, 0)


@pytest.mark.parametrize("ratio", [2.0**30, float("nan")])
def test_multiplier_overflow_is_rejected(ratio):
    with pytest.raises(Error, match="overflows a 32-bit multiplier"):
        tables.quantize_multiplier(ratio)


@pytest.mark.parametrize(("value", "expected"), [(0, 3), (0.25, 4), (-0.25, 2), (6, 15), (np.inf, 127), (-99, -128)])
def test_scalar_rounds_ties_away_from_zero_and_saturates(value, expected):
    assert tables.quantize_scalar(value, create_tensor(0.5, 3)) == expected


@pytest.mark.parametrize("scale", [0.007, 0.05, 0.31])
def test_activation_tables_are_within_one_code_of_float(scale):
    x, y = create_tensor(scale, 5), create_tensor(scale * 0.6, -100)
    values = (INT8_CODES - 5) * scale
    for actual, expected in (
        (tables.tabulate_logistic(x), 256 / (1 + np.exp(-values)) - 128),
        (tables.tabulate_tanh(x), 128 * np.tanh(values)),
        (tables.tabulate_hard_swish(x, y), values * np.clip(values + 3, 0, 6) / 6 / (scale * 0.6) - 100),
    ):
        np.testing.assert_allclose(np.clip(actual, -128, 127), np.clip(expected, -128, 127), rtol=0, atol=1)


@pytest.mark.parametrize(("scale", "beta"), [(0.03, 1.0), (0.2, 0.7), (1.1, 1.0)])
def test_softmax_table_matches_exp(scale, beta):
    actual = tables.tabulate_softmax_exp(create_tensor(scale, 0), beta) / 2**31
    np.testing.assert_allclose(actual, np.exp(-beta * scale * np.arange(256)), rtol=0, atol=1e-6)
