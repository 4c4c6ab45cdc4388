"""Lowers one channel's activation to logic, in the cheapest form that is exact over the range of its input."""

from collections.abc import Callable
from typing import NamedTuple, assert_never

import numpy as np
from msgspec import structs

from ...ir.activations import Activation, Bias, Lookup, OpSequence, PiecewiseConstant, Requantize, Segments, Threshold
from ...ir.arrays import Array, find_first_true
from ...ir.types import Integer
from ...runtime.reference import apply_activation
from .logic import LogicGraph, Node
from .sums import Sum, compare_sum, materialize_sum, reduce_sum, to_signed_digits

MAX_FITTED_THRESHOLDS = 4096
MAX_FITTED_SHIFT = 47
MAX_COMPARED_THRESHOLDS = 3  # up to this many comparators are smaller than an adder and a clamp
MIN_DSP_DIGITS = 4  # a constant with fewer nonzero signed digits is multiplied by adders


class _AffineQuantizer(NamedTuple):
    """The function ``((x * multiplier + bias) >> shift) + offset``."""

    multiplier: int
    bias: int
    shift: int
    offset: int = 0
    ties_to_even: bool = False


def multiply_by_constant(graph: LogicGraph, value: Sum, factor: int) -> Sum:
    """Return ``value * factor`` as shifted terms, or from DSPs if ``factor`` has many digits and some are free."""
    digit_count = len(to_signed_digits(factor))
    if digit_count > 1:
        value = reduce_sum(graph, value)
    if digit_count >= MIN_DSP_DIGITS and value.terms:
        node, shift, is_negative = value.terms[0]
        if graph.can_use_dsps(node.bits, factor.bit_length()):
            product = Sum.from_node(graph.create_multiplier(node, graph.create_constant(factor)))
            return product * ((-1 if is_negative else 1) << shift) + value.constant * factor
    return value * factor


def lower_activation(
    graph: LogicGraph, activation: Activation, channel: int, x: Sum, input_type: Integer, output_type: Integer
) -> Sum:
    """Return ``channel`` of ``activation`` applied to ``x``. An OpSequence must be empty."""
    if isinstance(activation, OpSequence):
        return reduce_sum(graph, x)
    arrays = {name: value for name, value in structs.asdict(activation).items() if isinstance(value, np.ndarray)}
    activation = structs.replace(activation, **{name: array[channel : channel + 1] for name, array in arrays.items()})

    def evaluate_activation(inputs: Array) -> Array:
        return apply_activation(activation, inputs, input_type, output_type)

    lo, hi = (min(max(bound, input_type.lo), input_type.hi) for bound in x.compute_bounds())
    if lo == hi:
        return Sum((), int(evaluate_activation(np.array([lo]))[0]))
    match activation:
        case Lookup():
            return _build_lookup(graph, activation, materialize_sum(graph, x - input_type.lo))
        case Bias():
            return x * (1 << activation.shift) + int(activation.bias[0])
        case Segments():
            return _build_segments(graph, activation, reduce_sum(graph, x), lo, hi, output_type)
        case PiecewiseConstant():
            thresholds = [threshold for threshold in np.unique(activation.thresholds).tolist() if lo < threshold <= hi]
            values = evaluate_activation(np.array([lo, *thresholds])).tolist()
            return Sum.from_node(_build_comparator_tree(graph, reduce_sum(graph, x), thresholds, values))
        case Threshold() | Requantize():
            return _build_monotonic(graph, activation, evaluate_activation, x, lo, hi, output_type.stride)
        case _:
            assert_never(activation)


def _build_monotonic(
    graph: LogicGraph,
    activation: Threshold | Requantize,
    function: Callable[[Array], Array],
    x: Sum,
    lo: int,
    hi: int,
    output_stride: int,
) -> Sum:
    """Return ``function(x)`` for ``x`` in [lo, hi], as a fitted quantizer, comparators or the full requantization."""
    first, last = map(int, function(np.array([lo, hi])))
    count, stride = abs(last - first) // output_stride, output_stride if last >= first else -output_stride
    if count <= MAX_FITTED_THRESHOLDS:
        thresholds = _find_thresholds(lambda inputs: (function(inputs) - first) // stride, lo, hi, count)
        quantizer = _fit_quantizer(thresholds) if count > MAX_COMPARED_THRESHOLDS else None
        needs_multiplier = isinstance(activation, Requantize)  # in its original form too
        if quantizer and (needs_multiplier or len(to_signed_digits(quantizer.multiplier)) < MIN_DSP_DIGITS):
            return _build_quantizer(graph, x, quantizer, 0, count) * stride + first
        if isinstance(activation, Threshold) or count <= MAX_COMPARED_THRESHOLDS:
            level = _build_comparator_tree(graph, reduce_sum(graph, x), thresholds, list(range(count + 1)))
            return Sum.from_node(level) * stride + first
    assert isinstance(activation, Requantize)
    return _build_requantize(graph, activation, x)


def _find_thresholds(get_level: Callable[[Array], Array], lo: int, hi: int, count: int) -> list[int]:
    """Return the smallest inputs in [lo, hi] at which the nondecreasing ``get_level`` reaches 1, 2, ..., ``count``."""
    levels = np.arange(1, count + 1)
    return list(find_first_true(lambda x: get_level(x) >= levels, np.full(count, lo), np.full(count, hi)).tolist())


def _fit_quantizer(thresholds: list[int]) -> _AffineQuantizer | None:
    """Return the quantizer with the smallest shift that reaches 1, 2, ... exactly at ``thresholds``, if any exists."""
    span, levels = thresholds[-1] - thresholds[0], list(enumerate(thresholds, 1))
    if span <= 0:
        return None
    for shift in range(MAX_FITTED_SHIFT + 1):
        for parity in (0, 1):
            biases = {((level + parity) << shift) + (level + parity) % 2 - threshold for level, threshold in levels}
            if len(biases) == 1 and shift:
                return _AffineQuantizer(1, biases.pop(), shift, -parity, ties_to_even=True)
        nearest = round(((len(thresholds) - 1) << shift) / span)
        for multiplier in (nearest, nearest + 1, nearest - 1):
            biases = {(level << shift) - multiplier * threshold for level, threshold in levels}
            if multiplier > 0 and max(biases) < min(biases) + multiplier:
                return _AffineQuantizer(multiplier, max(biases), shift)
    return None


def _build_quantizer(graph: LogicGraph, x: Sum, quantizer: _AffineQuantizer, lo: int, hi: int) -> Sum:
    """Return ``quantizer`` applied to ``x``, clamped to [lo, hi]."""
    scaled = materialize_sum(graph, multiply_by_constant(graph, x, quantizer.multiplier) + quantizer.bias)
    y, offset = graph.create_right_shift(scaled, quantizer.shift, quantizer.ties_to_even), quantizer.offset
    return Sum.from_node(graph.create_clamp(y, lo - offset, hi - offset)) + offset


def _build_requantize(graph: LogicGraph, activation: Requantize, x: Sum) -> Sum:
    multiplier, lo, hi = int(activation.multiplier[0]), int(activation.lo[0]), int(activation.hi[0])
    shift = int(activation.shift[0]) + activation.pre_shift
    trailing_zeros = min((multiplier & -multiplier).bit_length() - 1, shift)  # these bits cannot affect the result
    bias, corrected_bias = (
        (int(value) << activation.pre_shift) >> trailing_zeros
        for value in (activation.bias[0], activation.bias[0] + activation.rounding_correction[0])
    )
    quantizer = _AffineQuantizer(multiplier >> trailing_zeros, bias, shift - trailing_zeros, int(activation.offset[0]))
    if activation.condition == "never" or corrected_bias == bias:
        return _build_quantizer(graph, x, quantizer, lo, hi)
    if activation.condition == "odd" and corrected_bias == bias + 1 and quantizer.shift:
        return _build_quantizer(graph, x, quantizer._replace(bias=corrected_bias, ties_to_even=True), lo, hi)
    scaled = materialize_sum(graph, multiply_by_constant(graph, x, quantizer.multiplier) + bias)
    match activation.condition:
        case "odd":
            condition = graph.extract_low_bits(graph.create_right_shift(scaled, quantizer.shift), 1)
        case "negative":
            condition = graph.create_comparator(graph.create_inverter(scaled), 0)
        case "not_negative":
            condition = graph.create_comparator(scaled, 0)
        case _:
            assert_never(activation.condition)
    correction = graph.create_mux(condition, graph.create_constant(corrected_bias - bias), graph.create_constant(0))
    corrected = Sum.from_node(scaled) + Sum.from_node(correction)
    return _build_quantizer(graph, corrected, quantizer._replace(multiplier=1, bias=0), lo, hi)


def _build_comparator_tree(graph: LogicGraph, x: Sum, thresholds: list[int], values: list[int]) -> Node:
    """Return ``values[n]``, where ``n`` is the number of ``thresholds`` that are at most ``x``."""
    if not thresholds:
        return graph.create_constant(values[0])
    middle = len(thresholds) // 2
    upper = _build_comparator_tree(graph, x, thresholds[middle + 1 :], values[middle + 1 :])
    is_upper = compare_sum(graph, x, thresholds[middle])
    lower = _build_comparator_tree(graph, x, thresholds[:middle], values[: middle + 1])
    return graph.create_mux(is_upper, upper, lower)


def _build_segments(graph: LogicGraph, activation: Segments, x: Sum, lo: int, hi: int, output_type: Integer) -> Sum:
    """Select the slope, first input and first value of the segment that contains ``x``, which is in [lo, hi]."""
    thresholds = [threshold for threshold in activation.thresholds[0].tolist() if lo < threshold <= hi]
    starts = np.array([lo, *thresholds])
    indices = np.searchsorted(activation.thresholds[0], starts, side="right")
    slopes = activation.slopes[0, indices]
    slope, start, base = (
        _build_comparator_tree(graph, x, thresholds, column.tolist())
        for column in (slopes, starts, slopes * starts + activation.intercepts[0, indices])
    )
    increment = graph.create_multiplier(slope, materialize_sum(graph, x - Sum.from_node(start)))
    scaled = materialize_sum(graph, Sum.from_node(increment) + Sum.from_node(base))
    y = graph.create_right_shift(scaled, activation.shift)
    # Range analysis treats the three selected values as independent, so truncation restores the proven range.
    level = materialize_sum(graph, Sum.from_node(y) - output_type.lo)
    return Sum.from_node(graph.extract_low_bits(level, (output_type.level_count - 1).bit_length())) + output_type.lo


def _build_lookup(graph: LogicGraph, activation: Lookup, offset: Node) -> Sum:
    """Return the interpolated table entry for ``offset``, which is the input minus its type's minimum."""
    shift, table = activation.shift, activation.table[0].astype(np.int64)
    index = graph.create_right_shift(offset, shift)
    rows = np.clip(np.arange(index.lo, index.hi + 1), 0, len(table) - 2 if shift else len(table) - 1)
    base = Sum.from_node(graph.create_table(index, table[rows].tolist()))
    if not shift:
        return base
    slope = graph.create_table(index, np.diff(table)[rows].tolist())
    increment = graph.create_multiplier(slope, graph.extract_low_bits(offset, shift))
    scaled = materialize_sum(graph, Sum.from_node(increment) + base * (1 << shift) + (1 << shift - 1))
    return Sum.from_node(graph.create_right_shift(scaled, shift))
