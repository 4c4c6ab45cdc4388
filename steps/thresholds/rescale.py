"""Lowers TFLite's requantization, which rounds twice, to one multiplication and one shift."""

import numpy as np

from ..ir.activations import OpSequence, Requantize, Requantize32
from ..ir.functions import evaluate_ops
from ..ir.types import Integer


def lower_rescale(sequence: OpSequence, input_type: Integer, is_normalized: bool) -> Requantize:
    """Return the exact Requantize for a ``sequence`` of offsets, one "rescale" op, one offset, and clamps.

    ``is_normalized`` states that every nonzero multiplier has 31 significant bits, which Requantize32 requires.
    """
    ops, period = sequence.ops, sequence.period
    rescale_index = next(index for index, op in enumerate(ops) if op.function == "rescale")
    factors, zero_point = ops[rescale_index].operand, ops[rescale_index + 1].operand
    assert factors is not None and zero_point is not None
    bias = evaluate_ops(ops[:rescale_index], np.zeros(period)).astype(np.int64)
    multiplier, exponent = np.resize(factors, (period, 2)).astype(np.int64).T
    offset = int(zero_point.item())
    lo, hi = map(int, evaluate_ops(ops[rescale_index + 1 :], np.array([-np.inf, np.inf])))
    left_shift, right_shift = np.maximum(exponent, 0), np.maximum(-exponent, 0)
    # The first rounding adds 2**30. The second adds half of its divisor, minus one if the first result is negative.
    rounding_correction = np.where(right_shift > 0, 1 << 31, 0)
    rounding_offset = (2**30 >> left_shift) + np.where(right_shift > 0, 1 << (30 + right_shift), 0)

    int32_form = None
    right_shift = np.where(multiplier == 0, 32, right_shift)
    if is_normalized and right_shift.min() > 0 and np.abs(bias).max() + input_type.magnitude < 2**31 - 512:
        int32_form = Requantize32(
            bias=bias.astype(np.int32),
            multiplier=np.maximum(multiplier, 2**30).astype(np.int32),
            shift=(right_shift - 1).astype(np.int32),
            limits=np.array([2 * offset + 1, lo, hi], np.int32),
            has_relu=lo >= offset,
            has_clamp=(lo, hi) != (-128, 127),
        )
    return Requantize(
        condition="not_negative",
        pre_shift=0,
        multiplier=multiplier.astype(np.int32),
        bias=bias * multiplier + (rounding_offset - rounding_correction),
        rounding_correction=rounding_correction,
        shift=(31 - exponent).astype(np.int32),
        offset=np.full(period, offset),
        lo=np.full(period, lo),
        hi=np.full(period, hi),
        int32_form=int32_form,
    )
