"""Unrolls each primitive into scalar operations. A zero weight adds no term, and dead nodes are eliminated later."""

from collections.abc import Sequence
from typing import assert_never

import numpy as np

from ...hardware.compute_units import (
    PADDING_INPUT,
    UNREACHABLE_SOFTMAX,
    build_gather_table,
    require_integer,
    require_integer_activation,
)
from ...ir.arrays import Array
from ...ir.layers import ArgMax, Binary, Layer, Map, MatVec, Pool, Product, Rearrange, Softmax, Window
from ...runtime.reference import iterate_taps
from .activation import lower_activation, multiply_by_constant
from .cse import eliminate_common_subexpressions
from .logic import LogicGraph, Node
from .sums import Sum, compare_sum, materialize_sum, reduce_sum

PADDING_INDEX = -1  # selects the pad value, which is appended to the input elements


def unroll_layer(graph: LogicGraph, layer: Layer, inputs: Sequence[list[Sum]]) -> tuple[list[Sum], list[Node]]:
    """Return the output elements of ``layer`` for the elements of ``inputs``, and its saturation flags."""
    output_type, unclamped_type = require_integer(layer.output.type), require_integer(layer.unclamped_output_type)
    require_integer_activation(layer)
    activation, accumulator_type = layer.activation, require_integer(layer.accumulator_type)
    outputs, saturation_flags = [], []
    for index, x in enumerate(_unroll_primitive(graph, layer, inputs)):
        channel = index % activation.period
        y = reduce_sum(graph, lower_activation(graph, activation, channel, x, accumulator_type, unclamped_type))
        if layer.is_calibrated:
            lo, hi = y.compute_bounds()
            if not output_type.lo <= lo <= hi <= output_type.hi:
                saturation_flags.append(compare_sum(graph, y, output_type.hi + 1))
                saturation_flags.append(compare_sum(graph, -y, 1 - output_type.lo))
                y = Sum.from_node(graph.create_clamp(materialize_sum(graph, y), output_type.lo, output_type.hi))
        outputs.append(y)
    return outputs, saturation_flags


def _unroll_primitive(graph: LogicGraph, layer: Layer, inputs: Sequence[list[Sum]]) -> list[Sum]:
    x = inputs[0]
    match primitive := layer.primitive:
        case MatVec():
            return _unroll_matvec(graph, primitive, x)
        case Pool():
            return _unroll_pool(graph, primitive, x)
        case Binary():
            pairs = enumerate(zip(*inputs, strict=True))
            return [_build_binary_element(graph, primitive, index, a, b) for index, (a, b) in pairs]
        case Product():
            return _unroll_product(graph, primitive, *inputs)
        case Rearrange(pad_value=pad_value):
            pad_values = np.resize(0 if pad_value is None else pad_value, layer.output.size).tolist()
            rows = zip(*build_gather_table(primitive, layer.output.size), pad_values, strict=True)
            return [Sum((), pad) if index == PADDING_INPUT else inputs[index][offset] for index, offset, pad in rows]
        case ArgMax(length, select_last_index):
            vectors = (x[start : start + length] for start in range(0, len(x), length))
            return [Sum.from_node(_build_max_tree(graph, vector, select_last_index)[1]) for vector in vectors]
        case Map():
            return x
        case Softmax():
            raise AssertionError(UNREACHABLE_SOFTMAX)
        case _:
            assert_never(primitive)


def _compute_window_indices(window: Window) -> Array:
    """Return the index of each input element, or PADDING_INDEX, as an array of [positions, taps, channels]."""
    elements = np.arange(window.rows.size * window.columns.size * window.channels)[None]
    taps = iterate_taps(window, elements, PADDING_INDEX)
    return np.stack([indices.reshape(window.position_count, -1) for _, _, indices in taps], axis=1)


def _unroll_matvec(graph: LogicGraph, matvec: MatVec, x: list[Sum]) -> list[Sum]:
    padded = [*x, Sum((), int(matvec.pad_value.item()))]
    matrices = matvec.weights.reshape(matvec.group_count, -1, matvec.reduction_size).tolist()
    shape = -1, matvec.window.tap_count, matvec.group_count, matvec.weights.shape[3]
    outputs = []
    for indices in _compute_window_indices(matvec.window).reshape(shape):
        for group, matrix in enumerate(matrices):
            vector = [padded[index] for index in indices[:, group].ravel()]
            sums = [
                Sum.from_addends(multiply_by_constant(graph, a, w) for a, w in zip(vector, row, strict=True) if w)
                for row in matrix
            ]
            outputs += eliminate_common_subexpressions(graph, sums)
    return outputs


def _unroll_pool(graph: LogicGraph, pool: Pool, x: list[Sum]) -> list[Sum]:
    windows = _compute_window_indices(pool.window).swapaxes(1, 2)  # [positions, channels, taps]
    match pool.function:
        case "sum":
            padded = [*x, Sum((), int(pool.pad_value.item()))]
            return [Sum.from_addends(padded[index] for index in taps) for window in windows for taps in window]
        case "max":  # a minimum is the negated maximum of the negated inputs
            is_minimum = False if pool.is_minimum is None else pool.is_minimum
            signs = np.where(is_minimum, -1, np.ones(pool.window.channels, int)).tolist()
            return [
                _build_max_tree(graph, [x[index] * sign for index in taps if index != PADDING_INDEX])[0] * sign
                for window in windows
                for taps, sign in zip(window, signs, strict=True)
            ]
        case _:
            assert_never(pool.function)


def _unroll_product(graph: LogicGraph, product: Product, left: list[Sum], right: list[Sum]) -> list[Sum]:
    row_count, size, column_count = product.row_count, product.reduction_size, product.column_count
    outputs = []
    for batch, row, column in np.ndindex(product.batch_count, row_count, column_count):
        pairs = (
            (left[(batch * row_count + row) * size + k], right[(batch * size + k) * column_count + column])
            for k in range(size)
        )
        outputs.append(Sum.from_addends(_multiply_sums(graph, a, b) for a, b in pairs))
    return outputs


def _multiply_sums(graph: LogicGraph, a: Sum, b: Sum) -> Sum:
    if not a.terms:
        return multiply_by_constant(graph, b, a.constant)
    if not b.terms:
        return multiply_by_constant(graph, a, b.constant)
    return Sum.from_node(graph.create_multiplier(materialize_sum(graph, a), materialize_sum(graph, b)))


def _build_byte_lookup(graph: LogicGraph, x: Sum, table: Array) -> Sum:
    """Return ``table[x % 256]`` for an int8 ``x``."""
    index = materialize_sum(graph, x + 128)
    return Sum.from_node(graph.create_table(index, table[(np.arange(index.lo, index.hi + 1) - 128) % 256].tolist()))


def _build_binary_element(graph: LogicGraph, binary: Binary, index: int, a: Sum, b: Sum) -> Sum:
    if binary.tables is not None:
        a, b = (_build_byte_lookup(graph, x, table) for x, table in zip((a, b), binary.tables, strict=True))
    if binary.multipliers is not None:
        a_factor, b_factor = binary.multipliers[:, index % binary.multipliers.shape[1]].tolist()
        a, b = multiply_by_constant(graph, a, a_factor), multiply_by_constant(graph, b, b_factor)
    match binary.function:
        case "add":
            return a + b
        case "sub":
            return a - b
        case "mul":
            return _multiply_sums(graph, a, b)
        case "max":
            return _build_max_tree(graph, [reduce_sum(graph, a), reduce_sum(graph, b)])[0]
        case "min":
            return -_build_max_tree(graph, [-reduce_sum(graph, a), -reduce_sum(graph, b)])[0]
        case "div" | "mask":
            raise AssertionError(f"internal error: the Binary function {binary.function!r} has integer operands")
        case _:
            assert_never(binary.function)


def _build_max_tree(
    graph: LogicGraph, values: list[Sum], select_last_index: bool = False, start_index: int = 0
) -> tuple[Sum, Node]:
    """Return the maximum of ``values`` and its index, counted from ``start_index``, from a tree of comparators."""
    if len(values) == 1:
        return values[0], graph.create_constant(start_index)
    middle = len(values) // 2
    a, a_index = _build_max_tree(graph, values[:middle], select_last_index, start_index)
    b, b_index = _build_max_tree(graph, values[middle:], select_last_index, start_index + middle)
    selects_b = compare_sum(graph, reduce_sum(graph, b - a), 0 if select_last_index else 1)
    a_node, b_node = materialize_sum(graph, a - a.constant), materialize_sum(graph, b - a.constant)
    maximum = graph.create_mux(selects_b, b_node, a_node, (max(a_node.lo, b_node.lo), max(a_node.hi, b_node.hi)))
    return Sum.from_node(maximum) + a.constant, graph.create_mux(selects_b, b_index, a_index)
