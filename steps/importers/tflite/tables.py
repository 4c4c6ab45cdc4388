"""Computes what TFLite Micro derives from a model's scales: fixed-point multipliers and 8-bit lookup tables.

Each scale ratio is computed in float32 or in float64, whichever TFLite Micro uses for that operator.
"""

import math

import numpy as np

from ...errors import Error
from ...ir.arrays import Array
from ...ir.q31 import ONE, apply_multiplier, compute_reciprocal, multiply_fractions, shift_right_rounded
from .flatbuffer import Tensor


def quantize_multiplier(ratio: float | np.floating) -> tuple[int, int]:
    """Return ``ratio`` as a Q31 multiplier in [1/2, 1) and a binary exponent, or (0, 0) if it underflows."""
    if not abs(float(ratio)) < 2**30:
        raise Error(f"the scale ratio {ratio:.3g} overflows a 32-bit multiplier. Convert the model again.")
    fraction, exponent = math.frexp(ratio)
    multiplier = math.floor(fraction * 2**31 + 0.5)
    if multiplier > ONE:
        multiplier, exponent = multiplier // 2, exponent + 1
    return (0, 0) if exponent < -31 else (multiplier, exponent)


def quantize_scalar(value: float, tensor: Tensor) -> int:
    """Return the int8 code of ``tensor`` that is nearest to ``value``, with ties rounded away from zero."""
    scaled = float(np.clip(np.float32(value) / tensor.scale, -512, 512))
    return int(np.clip(math.copysign(math.floor(abs(scaled) + 0.5), scaled) + tensor.zero_point, -128, 127))


def enumerate_codes(x: Tensor) -> Array:
    """Return the 256 values of the type of ``x``, indexed by their bit pattern as an unsigned byte."""
    return np.arange(256, dtype=np.uint8).view(x.dtype).astype(np.int64)


def requantize_codes(x: Tensor, ratio: float | np.floating, pre_scale: int = 1) -> Array:
    """Return ``(code - zero_point) * pre_scale * ratio`` for each code of ``x``, rounded as in TFLite Micro."""
    return apply_multiplier((enumerate_codes(x) - x.zero_point) * pre_scale, *quantize_multiplier(ratio))


def _compute_exp(x: Array, integer_bits: int) -> Array:
    """Return ``exp(x)`` in Q31 for a fixed-point ``x <= 0`` that has ``integer_bits`` integer bits.

    A Taylor series around -1/8 covers ``x`` modulo 1/4, and each higher bit contributes a constant factor.
    """
    quarter = 1 << (29 - integer_bits)
    remainder = (x & (quarter - 1)) - quarter
    delta = (remainder << integer_bits) + 2**28
    square = multiply_fractions(delta, delta)
    cubic_and_quartic = shift_right_rounded(multiply_fractions(square, square), 2) + multiply_fractions(square, delta)
    nonlinear_terms = shift_right_rounded(multiply_fractions(cubic_and_quartic, round(2**31 / 3)) + square, 1)
    center_value = round(math.exp(-1 / 8) * 2**31)
    y = center_value + multiply_fractions(center_value, delta + nonlinear_terms)
    for bit in range(integer_bits + 2):
        factor = round(math.exp(-(2.0 ** (bit - 2))) * 2**31)
        y = np.where((remainder - x) & (quarter << bit), multiply_fractions(y, factor), y)
    return np.where(x == 0, ONE, y)


def _to_fixed_point(codes: Array, scale: float, integer_bits: int) -> tuple[Array, int]:
    """Return ``codes * scale`` with ``integer_bits`` integer bits, and the code magnitude at which that saturates."""
    multiplier, exponent = quantize_multiplier(min(scale * 2 ** (30 - integer_bits), 2**30 - 0.5))
    radius = math.floor((2**integer_bits - 1) * 2.0 ** (30 - integer_bits - exponent))
    return apply_multiplier(np.clip(codes, -radius, radius), multiplier, min(exponent + 1, 30)), radius


def _tabulate_sigmoidal(x: Tensor, is_tanh: bool) -> Array:
    codes = enumerate_codes(x) - x.zero_point
    values, radius = _to_fixed_point(codes, float(x.scale), 4)
    # tanh requires exp(-2 |x|); reading the same bits with one more integer bit doubles the value.
    exponentials = _compute_exp(-np.abs(values), 5 if is_tanh else 4)
    reciprocals = compute_reciprocal((exponentials + 2**31) >> 1)
    if is_tanh:
        y = shift_right_rounded(np.sign(values) * np.minimum(4 * (reciprocals - 2**29), ONE), 24)
    else:
        positive_branch = np.minimum(2 * reciprocals, ONE)
        y = np.select([values > 0, values < 0], [positive_branch, ONE - positive_branch], 2**30)
        y = shift_right_rounded(y, 23) - 128
    return np.select([codes <= -radius, codes >= radius], [-128, 127], y)


def tabulate_logistic(x: Tensor) -> Array:
    """Return the sigmoid of each code of ``x``, with scale 1/256 and zero point -128."""
    return _tabulate_sigmoidal(x, is_tanh=False)


def tabulate_tanh(x: Tensor) -> Array:
    """Return the tanh of each code of ``x``, with scale 1/128 and zero point 0."""
    return _tabulate_sigmoidal(x, is_tanh=True)


def tabulate_softmax_exp(x: Tensor, beta: float) -> Array:
    """Return ``exp(-beta * x.scale * distance)`` in Q31 for each distance, 0 to 255, below the largest code."""
    distances = np.arange(256)
    values, radius = _to_fixed_point(-distances, beta * float(x.scale), 5)
    return np.where(distances <= radius, _compute_exp(values, 5), 0)


def _multiply_q15(x: Array, q31_multiplier: int) -> Array:
    """Return ``x`` times ``q31_multiplier``, which is first rounded to Q15."""
    return np.asarray((x * min((q31_multiplier + 2**15) >> 16, 2**15 - 1) + 2**14) >> 15)


def _shift_left_saturated(x: Array, bits: int) -> Array:
    return np.asarray(np.clip(x << bits, -(2**15), 2**15 - 1))


def tabulate_hard_swish(x: Tensor, y: Tensor) -> Array:
    """Return the hard swish of each code of ``x`` as a code of ``y``. TFLite Micro computes only this one in Q15."""
    values, value_scale = (enumerate_codes(x) - x.zero_point) * 128, x.scale / np.float32(128)
    output_multiplier, output_exponent = quantize_multiplier(value_scale / y.scale)
    gate_multiplier, gate_exponent = quantize_multiplier(value_scale / np.float32(3 / 32768))
    if output_exponent > 0:
        raise Error(
            f"the output scale {y.scale:.3g} must exceed 1/128 of the input scale {x.scale:.3g}. "
            "Convert the model again."
        )
    gate = _multiply_q15(_shift_left_saturated(values, max(gate_exponent - 1, 0)), gate_multiplier)
    gate = _shift_left_saturated(gate, 1) if gate_exponent > 0 else shift_right_rounded(gate, -gate_exponent)
    product = ((gate + 2**15) >> 1) * _multiply_q15(values, output_multiplier)
    return shift_right_rounded(np.sign(product) * (np.abs(product) >> 15), -output_exponent) + y.zero_point
