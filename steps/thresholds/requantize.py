"""Fits an integer multiplier and shift to an affine quantizer."""

from typing import NamedTuple

import numpy as np

from ..ir.activations import CorrectionCondition, OpSequence, Requantize
from ..ir.functions import ROUNDING_FUNCTIONS, evaluate_ops, get_affine_map
from ..ir.types import Integer

MULTIPLIER_BITS = 31  # excluding the sign


class _RoundingRule(NamedTuple):
    """Expresses a rounding mode as ``floor(t + rounding_offset + tie_direction * e + correction)``.

    ``e`` bounds the error of ``t``, and a value within ``e`` of a tie is treated as that tie. Ties are therefore
    rounded correctly even for a scale such as 1/6, which no multiplier represents exactly.
    Where ``condition`` is true, ``correction`` is ``correction_lsb - 2 * tie_direction * e``; elsewhere it is zero.
    """

    rounding_offset: float
    tie_direction: int
    condition: CorrectionCondition = "never"
    correction_lsb: int = 0


ROUNDING_RULES = {
    "round_floor": _RoundingRule(0, 1),
    "round_ceil": _RoundingRule(1, -1),
    "round_even": _RoundingRule(0.5, -1, "odd"),
    "round_half_up": _RoundingRule(0.5, -1, "not_negative"),
    "round_nearest_up": _RoundingRule(0.5, -1, "not_negative"),
    "round_half_down": _RoundingRule(0.5, -1, "negative"),
    "round_down": _RoundingRule(0, 1, "negative", 1),
    "round_up": _RoundingRule(0, 1, "not_negative", 1),
}


def fit_requantize(sequence: OpSequence, input_type: Integer, output_type: Integer) -> Requantize:
    """Return the Requantize that implements ``sequence``, which must be an affine quantizer."""
    ops, period = sequence.ops, sequence.period
    rounding_index = next(index for index, op in enumerate(ops) if op.function in ROUNDING_FUNCTIONS)
    rule = ROUNDING_RULES[ops[rounding_index].function]
    slope, intercept = get_affine_map(ops[:rounding_index], period)
    _, offset = get_affine_map(ops[rounding_index + 1 :], period)
    # Rounding is monotonic, so all clamps combine into one, whose bounds are the outputs at the input range's limits.
    input_limits = np.repeat(np.array([[input_type.lo], [input_type.hi]], np.float64), period, axis=1)
    lo, hi = np.sort(np.clip(evaluate_ops(ops, input_limits), output_type.lo, output_type.hi), axis=0)
    is_constant = lo == hi
    slope, intercept = np.where(is_constant, 0, slope), np.where(is_constant, 0, intercept)

    pre_shift = max(input_type.signed_bits - 32, 0)
    max_slope_shift = MULTIPLIER_BITS - pre_shift - np.frexp(np.abs(slope) * (1 + 2.0**-30))[1]
    max_intercept_shift = 61 - np.frexp(np.abs(intercept) + 2)[1]
    shift = np.clip(np.minimum(max_slope_shift, max_intercept_shift), 0, 60)
    scale = np.ldexp(1.0, shift)
    exact_multiplier = np.ldexp(slope, shift + pre_shift)
    multiplier = np.clip(np.rint(exact_multiplier), -(2**MULTIPLIER_BITS) + 1, 2**MULTIPLIER_BITS - 1)

    # Center the multiplier's error on the inputs whose outputs are not clamped, since it affects no others.
    with np.errstate(all="ignore"):
        clamp_inputs = np.nan_to_num((np.stack([lo - 1, hi + 1]) - offset - intercept) / slope)
    min_input, max_input = np.sort(np.clip(clamp_inputs, input_type.lo, input_type.hi), axis=0)
    slope_error = np.ldexp(exact_multiplier - multiplier, -pre_shift)
    bias = intercept * scale + slope_error * (min_input + max_input) / 2
    float64_error = (np.abs(bias) + scale * (hi - lo)) * 2.0**-51
    truncation_error = 1 if pre_shift else 0
    error_bound = np.abs(slope_error) * (max_input - min_input) / 2 + float64_error + truncation_error
    tie_margin = np.minimum(np.floor(error_bound) + 2, np.floor(scale / 8)).astype(np.int64)
    output_lsb = np.where(shift > 0, 1 << shift.astype(np.int64), 0)  # without a shift there is no rounding
    integer_bias = np.rint(np.clip(bias, -(2.0**61), 2.0**61)).astype(np.int64)
    return Requantize(
        condition=rule.condition,
        pre_shift=pre_shift,
        multiplier=multiplier.astype(np.int32),
        bias=integer_bias + (rule.rounding_offset * output_lsb).astype(np.int64) + rule.tie_direction * tie_margin,
        rounding_correction=rule.correction_lsb * output_lsb - 2 * rule.tie_direction * tie_margin,
        shift=shift.astype(np.int32),
        offset=offset.astype(np.int64),
        lo=lo.astype(np.int64),
        hi=hi.astype(np.int64),
    )
