"""TFLite Micro's Q31 fixed-point arithmetic on int64 arrays, with bit-identical rounding."""

import numpy as np

from .arrays import Array

DOMAIN = "bitkiln.tflite"  # the ONNX domain of the operators that use this arithmetic
ONE = 2**31 - 1
SOFTMAX_SUM_BITS = 12  # the integer bits of a softmax's denominator
RECIPROCAL_ESTIMATE = 1515870810, -1010580540  # the coefficients of 48/17 - 32/17 * x, with 29 fractional bits


def multiply_fractions(a: Array | int, b: Array | int) -> Array:
    """Return the Q31 product of ``a`` and ``b``, with ties rounded toward positive infinity."""
    return np.asarray((np.multiply(a, b, dtype=np.int64) + 2**30) >> 31)


def shift_right_rounded(x: Array, bits: Array | int) -> Array:
    """Return ``x / 2**bits`` rounded to the nearest integer, with ties away from zero."""
    return np.asarray(np.sign(x) * ((np.abs(x) + (1 << bits >> 1)) >> bits))


def apply_multiplier(x: Array, multiplier: Array | int, exponent: Array | int) -> Array:
    """Return ``x * multiplier * 2 ** (exponent - 31)``, rounded after the multiplication and again after the shift."""
    left_shift = np.maximum(exponent, 0)
    return shift_right_rounded((x * multiplier + (2**30 >> left_shift)) >> (31 - left_shift), left_shift - exponent)


def compute_reciprocal(x: Array) -> Array:
    """Return ``1 / x`` with 29 fractional bits, for Q31 ``x`` from 1/2 to 1, by three Newton-Raphson iterations."""
    y = RECIPROCAL_ESTIMATE[0] + multiply_fractions(x, RECIPROCAL_ESTIMATE[1])
    for _ in range(3):
        y = y + 4 * multiply_fractions(y, 2**29 - multiply_fractions(x, y))
    return y


def compute_softmax(logits: Array, exp_table: Array) -> Array:
    """Return the softmax of each row of ``logits`` as int8 codes with scale 1/256 and zero point -128.

    ``exp_table[d]`` is the Q31 exponential of a logit that is ``d`` below its row's maximum.
    """
    exponentials = exp_table.astype(np.int64)[logits.max(1, keepdims=True) - logits]
    denominator = shift_right_rounded(exponentials, SOFTMAX_SUM_BITS).sum(1, keepdims=True)
    bit_length = np.frexp(denominator)[1].astype(np.int64)
    reciprocal = np.minimum(2 * compute_reciprocal(denominator << (31 - bit_length)), ONE)
    codes = shift_right_rounded(multiply_fractions(reciprocal, exponentials), bit_length + SOFTMAX_SUM_BITS - 9)
    return np.asarray(np.minimum(codes, 255) - 128)
