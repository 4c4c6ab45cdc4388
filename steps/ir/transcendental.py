"""The transcendental functions exp, log, tanh and erf.

In float32 they perform the same operations as kernels/cpp/common/functions.h, so that all engines are bit-identical on
every processor. In float64, in which thresholds and tables are computed, they call the math library.
"""

import math

import numpy as np

from .arrays import Array

LN2_HIGH = 0.693359375  # has few significant bits, so that its multiples are exact
LN2_LOW = -2.12194440e-4


def _evaluate_polynomial(x: Array, *coefficients: float) -> Array:
    """Apply Horner's method. ``coefficients`` start with the highest degree."""
    y = np.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        y = y * x + np.float32(coefficient)
    return y


def _compute_power_of_two(exponent: Array) -> Array:
    return np.asarray((exponent + 127) << 23).view(np.float32)


def exp(x: Array) -> Array:
    """Return the exponential of ``x``, in the dtype of ``x``."""
    if x.dtype == np.float64:
        return np.asarray(np.exp(x))
    x = np.clip(x, -104, 89)
    n = np.rint(x * 1.44269504)
    remainder = x - n * LN2_HIGH - n * LN2_LOW
    series = _evaluate_polynomial(remainder, 1 / 5040, 1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1, 1)
    exponent = n.astype(np.int32)
    half_exponent = exponent >> 1
    return np.asarray(series * _compute_power_of_two(half_exponent) * _compute_power_of_two(exponent - half_exponent))


def log(x: Array) -> Array:
    """Return the natural logarithm of ``x``, in the dtype of ``x``."""
    if x.dtype == np.float64:
        return np.asarray(np.log(x))
    is_subnormal = x < 2.0**-126
    bits = np.where(is_subnormal, x * 2.0**24, x).view(np.int32)
    exponent = (bits - 0x3F3504F3) >> 23  # leaves a mantissa between sqrt(1/2) and sqrt(2)
    mantissa = (bits - (exponent << 23)).view(np.float32)
    n = np.where(is_subnormal, exponent - 24, exponent).astype(np.float32)
    s = (mantissa - 1) / (mantissa + 1)
    y = n * LN2_HIGH + (s * _evaluate_polynomial(s * s, 2 / 9, 2 / 7, 2 / 5, 2 / 3, 2) + n * LN2_LOW)
    return np.where((x > 0) & (x < np.inf), y, np.log(x))


def tanh(x: Array) -> Array:
    """Return the hyperbolic tangent of ``x``, in the dtype of ``x``."""
    if x.dtype == np.float64:
        return np.asarray(np.tanh(x))
    series = x * _evaluate_polynomial(x * x, 62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1)
    magnitude = 1 - 2 / (exp(2 * np.abs(x)) + 1)
    return np.where(np.abs(x) < 0.3, series, np.where(x < 0, -magnitude, magnitude))


def erf(x: Array) -> Array:
    """Return the error function of ``x``, in the dtype of ``x``."""
    if x.dtype == np.float64:
        return np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)
    series = x * _evaluate_polynomial(x * x, 1 / 9360, -1 / 1320, 1 / 216, -1 / 42, 1 / 10, -1 / 3, 1) * 1.12837917
    t = 1 / (1 + 0.3275911 * np.abs(x))  # Abramowitz and Stegun 7.1.26
    polynomial = _evaluate_polynomial(t, 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
    magnitude = 1 - t * polynomial * exp(-(x * x))
    return np.asarray(np.where(np.abs(x) < 0.5, series, np.where(x < 0, -magnitude, magnitude)))
