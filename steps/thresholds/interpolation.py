"""Approximates a nonlinearity over a wide input range by linear interpolation, with a bounded error at every input."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from ..errors import Error
from ..ir.activations import Lookup, Segments
from ..ir.arrays import Array
from ..ir.functions import (
    AFFINE_FUNCTIONS,
    CLAMP_FUNCTIONS,
    ROUNDING_FUNCTIONS,
    SINGULAR_FUNCTIONS,
    Op,
    create_op,
    evaluate_ops,
)
from ..ir.types import Integer
from ..runtime.reference import apply_activation
from .bisection import Quantizer, find_monotonic_edges

PIECEWISE_LINEAR_FUNCTIONS = (
    *AFFINE_FUNCTIONS,
    *CLAMP_FUNCTIONS,
    *ROUNDING_FUNCTIONS,
    *("abs", "leaky_relu", "prelu", "thresholded_relu", "sign", "step"),
)
ROUNDING_BIAS = {"round_floor": -0.5, "round_ceil": 0.5}
MAX_UNIFORM_ENTRIES = 2**16  # over all channels
MAX_SEGMENTS = 2**14  # per channel
INITIAL_POINTS = 2**16  # per channel, and at most 16 times as many over all channels
MAX_RELATIVE_GAP = 2.0**-12  # between the outputs at adjacent sample points
UNIFORM_TOLERANCE_LSB = 2
UNIFORM_TOLERANCE_FRACTION = 2.0**-19  # of the output range; the larger of the two tolerances applies
SEGMENT_TOLERANCE_LSB = 0.4  # below 0.5, so that a constant region is exact


class SampledFunction(NamedTuple):
    """Samples of one channel's unrounded output. Between adjacent inputs the output is monotonic and nearly equal."""

    inputs: Array
    outputs: Array


def interpolate_nonlinearity(quantizer: Quantizer, clamped_type: Integer, prefers_uniform: bool) -> Lookup | Segments:
    """Return a uniform table for ``quantizer`` if ``prefers_uniform`` and it is accurate, or else fitted segments.

    ``clamped_type`` is the layer's output type; ``quantizer.output_type`` also has the values that signal saturation.
    """
    channels = _sample_channels(quantizer, clamped_type)
    functions = {op.function for op in quantizer.op_sequence.ops}
    if prefers_uniform and functions.isdisjoint(SINGULAR_FUNCTIONS):
        lookup = _build_uniform_table(quantizer)
        if all(_is_accurate(lookup, channel, function, quantizer) for channel, function in enumerate(channels)):
            return lookup
    precision_bits = min(clamped_type.bits, 18)
    # The segment count is overprovisioned, so that recalibration and retraining preserve the structure.
    min_count = 16 if functions.issubset(PIECEWISE_LINEAR_FUNCTIONS) else 2 ** ((precision_bits + 3) // 2)
    return _build_segments(channels, quantizer, clamped_type, 2.0 ** (2 - precision_bits), min_count)


def _sample_channels(quantizer: Quantizer, clamped_type: Integer) -> list[SampledFunction]:
    """Return samples of each channel of ``quantizer``, with its last rounding replaced by that rounding's bias."""
    input_type, ops, period = quantizer.input_type, quantizer.op_sequence.ops, quantizer.op_sequence.period
    rounding_index = max(index for index, op in enumerate(ops) if op.function in ROUNDING_FUNCTIONS)
    unrounded_ops = list(ops)
    unrounded_ops[rounding_index] = create_op("add", ROUNDING_BIAS.get(ops[rounding_index].function, 0))
    point_count = min(INITIAL_POINTS, max(16 * INITIAL_POINTS // period, 256), input_type.level_count)
    uniform_points = np.linspace(input_type.lo, input_type.hi, point_count).round().astype(np.int64)
    edges = np.concatenate(find_monotonic_edges(quantizer))
    edges = np.concatenate([edges - 1, edges])
    return [
        _sample_function(
            [_select_channel(op, channel) for op in unrounded_ops],
            np.unique(np.clip(np.concatenate([uniform_points, edges[:, channel]]), input_type.lo, input_type.hi)),
            clamped_type,
            quantizer.output_type,
            gap_factor=INITIAL_POINTS // point_count if period > 1 else 1,
        )
        for channel in range(period)
    ]


def _select_channel(op: Op, channel: int) -> Op:
    return op if op.operand is None else Op(op.function, op.operand[channel % op.period][None])


def _sample_function(
    ops: list[Op], inputs: Array, clamped_type: Integer, unclamped_type: Integer, gap_factor: int
) -> SampledFunction:
    """Bisect each interval between ``inputs`` until its outputs are nearly equal, or it has no interior point."""

    def evaluate_function(x: Array) -> Array:
        y = np.nan_to_num(evaluate_ops(ops, x.astype(np.float64)), nan=unclamped_type.lo)
        lo, hi = clamped_type.lo, clamped_type.hi
        return np.where(y > hi + 0.5, unclamped_type.hi, np.where(y < lo - 0.5, unclamped_type.lo, np.clip(y, lo, hi)))

    outputs = evaluate_function(inputs)
    while True:
        max_gap = np.maximum(np.abs(outputs[1:]) * MAX_RELATIVE_GAP, 1) * gap_factor
        crosses_limit = np.diff((outputs == unclamped_type.lo) | (outputs == unclamped_type.hi))
        (indices,) = np.nonzero(((np.abs(np.diff(outputs)) > max_gap) | crosses_limit) & (np.diff(inputs) > 1))
        if not len(indices):
            return SampledFunction(inputs, outputs)
        midpoints = (inputs[indices] + inputs[indices + 1]) // 2
        inputs = np.insert(inputs, indices + 1, midpoints)
        outputs = np.insert(outputs, indices + 1, evaluate_function(midpoints))


def _build_uniform_table(quantizer: Quantizer) -> Lookup:
    index_bits = 14 if quantizer.output_type.bits > 18 else 10
    index_bits = max(min(index_bits, (MAX_UNIFORM_ENTRIES // quantizer.op_sequence.period).bit_length() - 1), 6)
    # Entries use the hardware's full width, so that the clamp to the output range adds no breakpoint between two.
    entry_type = Integer.from_bits(quantizer.output_type.signed_bits, signed=True)
    widened_quantizer = Quantizer(quantizer.op_sequence, quantizer.input_type, entry_type)
    return widened_quantizer.build_table(shift=max(quantizer.input_type.bits - index_bits, 0))


def _is_accurate(lookup: Lookup, channel: int, function: SampledFunction, quantizer: Quantizer) -> bool:
    """Return whether ``channel`` of ``lookup`` is within the uniform tolerance of ``function`` at all its samples."""
    output_type = quantizer.output_type
    channel_lookup = replace(lookup, table=lookup.table[channel][None])
    actual = apply_activation(channel_lookup, function.inputs, quantizer.input_type, output_type)
    error = np.abs(np.clip(actual, output_type.lo, output_type.hi) - function.outputs).max()
    return bool(error <= max(UNIFORM_TOLERANCE_LSB, UNIFORM_TOLERANCE_FRACTION * output_type.level_count))


def _build_segments(
    channels: list[SampledFunction],
    quantizer: Quantizer,
    clamped_type: Integer,
    relative_tolerance: float,
    min_count: int,
) -> Segments:
    """Fit segments to ``channels``, and pad their number to a power of two that is at least ``min_count``."""
    shift = min(quantizer.input_type.bits, 62 - quantizer.output_type.signed_bits)
    fits = [_fit_segments(function, clamped_type, relative_tolerance, shift) for function in channels]
    segment_count = max(min_count, 1 << (max(map(len, fits)) - 1).bit_length())
    unreachable_segment = quantizer.input_type.hi + 1, 0, 0
    padded_fits = np.array([fit + [unreachable_segment] * (segment_count - len(fit)) for fit in fits], np.int64)
    starts, slopes, start_values = np.moveaxis(padded_fits, 2, 0)
    return Segments(starts[:, 1:].astype(quantizer.threshold_dtype), slopes, start_values - slopes * starts, shift)


def _fit_segments(
    function: SampledFunction, clamped_type: Integer, relative_tolerance: float, shift: int
) -> list[tuple[int, int, int]]:
    """Return each segment's first input, and its slope and first value in units of ``2**-shift`` LSB.

    A segment starts on ``function``, and extends while some integer slope is within the tolerance at all its points.
    """
    scale = 2.0**shift
    x, y = function.inputs, function.outputs * scale
    # The tolerance shrinks toward the limits of the output range, so that no value moves across them.
    margin = np.minimum(function.outputs - clamped_type.lo, clamped_type.hi - function.outputs)
    tolerance = np.minimum(np.abs(function.outputs) * relative_tolerance, margin)
    tolerance = np.maximum(tolerance, SEGMENT_TOLERANCE_LSB) * scale
    segments: list[tuple[int, int, int]] = []
    start, lookahead = 0, 256
    while start < len(x):
        if len(segments) == MAX_SEGMENTS:
            raise Error(f"the activation needs more than {MAX_SEGMENTS:,} linear segments. Lower the layer's `bits`.")
        points = slice(start + 1, start + 1 + lookahead)
        dy, dx = y[points] - y[start], x[points] - x[start]
        min_slopes = np.ceil(np.maximum.accumulate((dy - tolerance[points]) / dx))
        max_slopes = np.floor(np.minimum.accumulate((dy + tolerance[points]) / dx))
        covered_count = int(np.count_nonzero(min_slopes <= max_slopes))
        if covered_count == lookahead:
            lookahead *= 4
            continue
        slope = (min_slopes[covered_count - 1] + max_slopes[covered_count - 1]) / 2 if covered_count else 0
        segments.append((int(x[start]), round(slope), round(y[start] + scale / 2)))
        # The next segment starts at the last covered point, unless no input lies between that and its successor.
        last = start + covered_count
        is_adjacent = last + 1 == len(x) or x[last + 1] == x[last] + 1
        start = last + 1 if is_adjacent or not covered_count else last
        lookahead = max(2 * covered_count, 256)
    return segments
