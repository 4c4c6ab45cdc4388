"""Chooses the formats of the float tensors between the last integer accumulator and an output port.

Their ranges are proven, so they need no calibration data, and they are wide enough to preserve the results of a
quantized model.
"""

import math
from collections.abc import Collection, Sequence

import numpy as np

from ..ir.functions import (
    AFFINE_FUNCTIONS,
    FUNCTIONS,
    Op,
    compute_period,
    create_op,
    get_affine_map,
    get_uniform_affine_map,
)
from ..ir.layers import Map, Rearrange
from ..ir.types import Integer
from .formats import FixedPointFormat
from .mutable_network import MutableLayer, MutableNetwork

MIN_AFFINE_BITS = 32
NONLINEAR_BITS = 24
MAX_PORT_BITS = 56
MIN_CHANNEL_FRACTION_BITS = 4  # below one step of the accumulator, in the channel with the smallest scale
MIN_BIAS_FRACTION_BITS = 13  # the rounding error is then below 1e-4 of one step of the accumulator
# Over a proven input range, these reach values so large that no format would resolve those that occur in practice.
UNBOUNDED_FUNCTIONS = {"cube", "exp", "log", "reciprocal", "sqrt", "square"}

Range = tuple[float, float]


def prove_output_ranges(network: MutableNetwork, excluded: Collection[int]) -> dict[int, Range]:
    """Return the range of each float tensor outside ``excluded`` that only maps or rearranges integers for output."""
    ranges: dict[int, Range] = {}
    core_layers = network.get_layers("core")
    for layer in core_layers:
        is_bounded = UNBOUNDED_FUNCTIONS.isdisjoint(op.function for op in layer.ops)
        if not network.is_float(layer.output) or layer.output in excluded or not is_bounded:
            continue
        if isinstance(accumulator_type := network.get_accumulator_type(layer), Integer):
            ranges[layer.output] = _propagate_range(layer.ops, accumulator_type.lo, accumulator_type.hi)
        elif isinstance(layer.primitive, Map | Rearrange) and ranges.keys() >= set(layer.inputs):
            bounds = [bound for tensor in layer.inputs for bound in ranges[tensor]]
            if isinstance(layer.primitive, Rearrange) and layer.primitive.pad_value is not None:
                bounds += [layer.primitive.pad_value.min(), layer.primitive.pad_value.max()]
            ranges[layer.output] = _propagate_range(layer.ops, min(bounds), max(bounds))
    # The inputs and the output of a layer that reads floats must be either all proven or all calibrated.
    connected = [{*layer.inputs, layer.output} for layer in core_layers if network.is_float(layer.inputs[0])]
    while mixed := [tensors for tensors in connected if tensors & ranges.keys() and tensors - ranges.keys()]:
        for tensor in set[int]().union(*mixed):
            ranges.pop(tensor, None)
    return ranges


def _propagate_range(ops: Sequence[Op], lo: float, hi: float) -> Range:
    """Return the range of ``ops`` over the interval [``lo``, ``hi``], across all channels."""
    bounds = np.repeat([[float(lo)], [float(hi)]], compute_period(ops), axis=1)
    for op in ops:
        turning_points = (np.clip(point, *bounds) for point in FUNCTIONS[op.function].turning_points)
        values = op(np.vstack([bounds, *turning_points]))
        bounds = np.stack([values.min(0), values.max(0)])
    return float(bounds.min()), float(bounds.max())


def choose_output_format(
    network: MutableNetwork, producers: Sequence[MutableLayer], ranges: Sequence[Range]
) -> FixedPointFormat:
    """Return one format for tensors with ``ranges``, whose values the layers in ``producers`` compute or pad."""
    if len(producers) == 1 and (shift_format := _choose_shift_format(network, producers[0])):
        return shift_format
    lo, hi = min(lo for lo, _ in ranges), max(hi for _, hi in ranges)
    origin = min(max(lo, 0), hi)
    magnitude = max(hi - origin, origin - lo) or abs(origin) or 1
    if all(op.is_affine_or_clamp for layer in producers for op in layer.ops):
        bits, min_scale = _choose_affine_resolution(network, producers, magnitude)
    else:
        bits, min_scale = NONLINEAR_BITS, 0.0
    code_type = Integer.from_bits(bits, signed=True, narrow=True)
    scale = math.ldexp(1, math.frexp(max(magnitude / (code_type.hi - 1), min_scale))[1])
    return FixedPointFormat(code_type, scale, 0.5, "round_floor", zero_point=-round(origin / scale))


def _choose_affine_resolution(
    network: MutableNetwork, producers: Sequence[MutableLayer], magnitude: float
) -> tuple[int, float]:
    """Return the width and the minimum scale of a format for ``producers``, whose outputs reach ``magnitude``."""
    bits, min_scale = MIN_AFFINE_BITS, 0.0
    for layer in producers:
        if isinstance(accumulator_type := network.get_accumulator_type(layer), Integer):
            gains = np.abs(get_affine_map(layer.ops, compute_period(layer.ops))[0])
            # A Requantize has a 31-bit multiplier, and one bit fewer for each accumulator bit beyond 32.
            min_scale = max(min_scale, math.ldexp(gains.max(), max(accumulator_type.signed_bits, 32) - 62))
            min_gain = gains.min(where=gains > 0, initial=magnitude)
            step = max(math.ldexp(min_gain, -MIN_CHANNEL_FRACTION_BITS), min_scale)
            step_bits = _round_to_port_width(math.ceil(math.log2(magnitude / step)) + 2)
            bits = max(bits, _get_biased_bits(accumulator_type), step_bits)
    return bits, min_scale


def _get_biased_bits(accumulator_type: Integer) -> int:
    """Return a width that holds ``accumulator_type`` plus a bias of the same magnitude with its fractional bits."""
    return _round_to_port_width(accumulator_type.signed_bits + 1 + MIN_BIAS_FRACTION_BITS)


def _round_to_port_width(bits: int) -> int:
    return min(-(-bits // 8) * 8, MAX_PORT_BITS)  # a port's width is a multiple of 8 bits anyway


def _choose_shift_format(network: MutableNetwork, layer: MutableLayer) -> FixedPointFormat | None:
    """Return a format that needs no multiplier, if ``layer`` gives all channels of an integer one positive scale."""
    accumulator_type = network.get_accumulator_type(layer)
    if not isinstance(accumulator_type, Integer) or any(op.function not in AFFINE_FUNCTIONS for op in layer.ops):
        return None
    if affine_map := get_uniform_affine_map(layer.ops):
        slope, intercept = affine_map
        return FixedPointFormat(accumulator_type, slope, zero_point=-intercept / slope, integer_ops=())
    gain, bias = get_affine_map(layer.ops, compute_period(layer.ops))
    sum_bits = accumulator_type.signed_bits + 1  # the bias may be as large as the accumulator
    if gain.min() <= 0 or gain.min() != gain.max() or sum_bits > MAX_PORT_BITS:
        return None
    if np.abs(bias / gain).max() >= 2 ** (accumulator_type.signed_bits - 1) - 1:
        return None
    bits = _get_biased_bits(accumulator_type)
    scale = math.ldexp(gain[0], sum_bits - bits)
    integer_ops = create_op("shift_left", bits - sum_bits), create_op("add", np.rint(bias / scale))
    return FixedPointFormat(Integer.from_bits(bits, signed=True), scale, integer_ops=integer_ops)
