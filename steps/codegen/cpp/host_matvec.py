"""Emits MatVec for kernels/cpp/host/matvec.h: chooses its dot product and register tile, and packs its weights."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from ...ir.arrays import Array
from ...ir.layers import Layer, MatVec, Window
from ...ir.types import ZERO, Integer
from ...targets.isa import Isa
from .translation_unit import (
    INT8,
    INT16,
    TranslationUnit,
    choose_step_unroll,
    divide_rounding_up,
    get_lane_dtype,
    round_up,
    to_c_type,
)
from .window import emit_padded_input, emit_window_steps, has_contiguous_rows

TERNARY = Integer(-1, 1)
WORD_BITS = 32  # inputs per word of a bit plane
ACTIVATION_COST = 4  # per vector of outputs, in multiply-add steps
MAX_UNROLLED_MULTIPLY_ADDS = 48  # in one loop body
MAX_UNROLLED_POPCOUNTS = 24


class _DotProduct(NamedTuple):
    """A struct of kernels/cpp/common/dot.h, and its operand types."""

    name: str
    input_dtype: str
    weight_dtype: str
    inputs_per_step: int = 1
    input_bias: int = 0  # what flipping the sign bit adds to an input


class _DotLayout(NamedTuple):
    """A layer's geometry and weights in terms of its dot product's operands."""

    window: Window
    group_count: int
    weights: Array  # [outputs, runs, steps, weights per step]
    initial_sums: Array | None  # [outputs]
    register_budget: int  # the maximum number of accumulator vectors in a tile


def emit_matvec(unit: TranslationUnit, layer: Layer, matvec: MatVec) -> None:
    """Add the host's kernel for the dense layer or convolution ``matvec`` to ``unit``."""
    lanes, bit_plane_type = unit.isa.lanes, _find_bit_plane_type(unit.isa, layer, matvec)
    if bit_plane_type is None:
        layout = _emit_multiply_dot(unit, layer, matvec)
        weight_axes = 0, 3, 1, 2, 4  # a lane's weights for one step are adjacent
        max_multiply_adds = MAX_UNROLLED_MULTIPLY_ADDS
    else:
        layout = _emit_popcount_dot(unit, layer, matvec, bit_plane_type)
        weight_axes = 0, 3, 1, 4, 2  # each of a word's two masks is one vector
        max_multiply_adds = MAX_UNROLLED_POPCOUNTS
    window, group_count = layout.window, layout.group_count
    group_outputs, steps_per_run = len(layout.weights) // group_count, layout.weights.shape[2]
    tile_rows, tile_vectors = _choose_tile_shape(divide_rounding_up(group_outputs, lanes), layout.register_budget)

    def split_into_blocks(by_output: Array) -> Array:
        """Return ``by_output`` as [blocks, vectors, lanes, steps, last axis], each group padded to full blocks."""
        grouped = by_output.reshape(group_count, group_outputs, -1)
        if padding := -group_outputs % (tile_vectors * lanes):
            grouped = np.pad(grouped, ((0, 0), (0, padding), (0, 0)))
        return grouped.reshape(-1, tile_vectors, lanes, grouped.shape[2] // by_output.shape[-1], by_output.shape[-1])

    packed_weights = split_into_blocks(layout.weights).transpose(weight_axes)
    unit.select_kernel("matvec")
    unit.define_constants(
        output_columns=window.columns.output_size,
        group_count=group_count,
        group_step=window.channels // group_count,
        group_outputs=group_outputs,
        row_runs=window.rows.kernel_size,
        column_runs=_count_column_runs(window, group_count),
        row_run_step=window.rows.dilation * window.columns.padded_size * window.channels,
        column_run_step=window.columns.dilation * window.channels,
        steps_per_run=steps_per_run,
        step_unroll=choose_step_unroll(steps_per_run, tile_rows * tile_vectors, max_multiply_adds),
        tile_rows=tile_rows,
        tile_vectors=tile_vectors,
        weights_offset=unit.append_array(packed_weights, packed_weights.dtype.name),
        has_initial_sums=layout.initial_sums is not None,
        initial_sums_offset=0,
    )
    if layout.initial_sums is not None:
        initial_sums = split_into_blocks(layout.initial_sums[:, None])
        unit.define_constants(
            initial_sums_offset=unit.append_array(initial_sums, get_lane_dtype(layer.accumulator_type))
        )


def _choose_tile_shape(vector_count: int, register_budget: int) -> tuple[int, int]:
    """Return the (windows, output vectors) of a register tile for a group of ``vector_count`` output vectors."""
    max_width = min(4 if register_budget >= 16 else 2, vector_count)
    width = min(range(max_width, max_width // 2, -1), key=lambda candidate: round_up(vector_count, candidate))
    return min(register_budget // width, 8), width


def _choose_dot_product(isa: Isa, layer: Layer, matvec: MatVec) -> _DotProduct:
    input_type, weight_type, accumulator_type = layer.inputs[0].type, matvec.weight_type, layer.accumulator_type
    if not (
        isinstance(input_type, Integer) and isinstance(weight_type, Integer) and isinstance(accumulator_type, Integer)
    ):
        return _DotProduct("PortableDot", input_type.dtype, "float32")
    if get_lane_dtype(accumulator_type) == "int32":
        if isa.int8_dot_input_dtype and input_type.bytes == 1 and INT8.contains(weight_type):
            input_bias, pair_limit = _get_input_bias(input_type, isa.int8_dot_input_dtype), isa.int8_dot_pair_limit
            if pair_limit is None or 2 * (input_type.hi + input_bias) * weight_type.magnitude <= pair_limit:
                name = "Int16SumDot" if pair_limit is not None and INT16.contains(accumulator_type) else "PackedDot"
                return _DotProduct(name, isa.int8_dot_input_dtype, "int8", 4, input_bias)
        if isa.has_int16_dot and INT16.contains(input_type) and INT16.contains(weight_type):
            return _DotProduct("PackedDot", "int16", "int16", 2)
    return _DotProduct("PortableDot", input_type.dtype, weight_type.dtype)


def _get_input_bias(input_type: Integer, operand_dtype: str) -> int:
    """Return the constant that moves one-byte values of ``input_type`` into the range of ``operand_dtype``."""
    if operand_dtype == "uint8":
        return 128 if input_type.signed else 0
    return -128 if input_type.hi > 127 else 0


def _estimate_cost(isa: Isa, dot: _DotProduct, window: Window, group_count: int, output_count: int) -> int:
    """Return the approximate number of vector multiply-add steps per sample."""
    column_runs = _count_column_runs(window, group_count)
    run_length = window.columns.kernel_size // column_runs * (window.channels // group_count)
    step_count = window.rows.kernel_size * column_runs * divide_rounding_up(run_length, dot.inputs_per_step)
    vector_count = group_count * divide_rounding_up(output_count // group_count, isa.lanes)
    return window.position_count * vector_count * (step_count + ACTIVATION_COST)


def _count_column_runs(window: Window, group_count: int) -> int:
    """Return the number of contiguous runs in one row of ``window``."""
    return 1 if has_contiguous_rows(window, group_count) else window.columns.kernel_size


def _merge_groups(weights: Array, group_count: int) -> Array:
    """Return the block-diagonal weights of an ungrouped convolution that equals the grouped one."""
    output_count, kernel_rows, kernel_columns, group_channels = weights.shape
    shape = group_count, output_count // group_count, kernel_rows, kernel_columns, group_count, group_channels
    blocks, diagonal = np.zeros(shape, weights.dtype), np.arange(group_count)
    blocks[diagonal, ..., diagonal, :] = weights.reshape(group_count, -1, *weights.shape[1:])
    return blocks.reshape(output_count, kernel_rows, kernel_columns, -1)


def _widen_window(window: Window, pixel_count: int) -> Window:
    """Return a window that covers ``pixel_count`` horizontally adjacent positions of ``window``."""
    columns = window.columns
    wide_columns = replace(
        columns,
        output_size=columns.output_size // pixel_count,
        kernel_size=columns.kernel_size + (pixel_count - 1) * columns.stride,
        stride=columns.stride * pixel_count,
        dilation=1,
    )
    return replace(window, columns=wide_columns)


def _improve_lane_utilization(isa: Isa, dot: _DotProduct, matvec: MatVec) -> tuple[Window, Array, int]:
    """Return the window, weights and group count of an equivalent convolution with fewer unused lanes.

    Small groups are merged into one, and adjacent output pixels are computed as one pixel with more channels.
    """
    window, weights, group_count, output_count = (
        matvec.window,
        matvec.weights,
        matvec.group_count,
        matvec.output_channels,
    )
    merged_cost = _estimate_cost(isa, dot, window, 1, output_count)
    if merged_cost < _estimate_cost(isa, dot, window, group_count, output_count):
        weights, group_count = _merge_groups(weights, group_count), 1
    if not has_contiguous_rows(window, group_count):
        return window, weights, group_count
    columns = window.columns
    candidates = [
        count
        for count in range(1, isa.lanes + 1)
        if columns.output_size % count == 0 and (count == 1 or count * output_count <= 3 * isa.lanes)
    ]
    pixel_count = min(
        candidates, key=lambda count: _estimate_cost(isa, dot, _widen_window(window, count), 1, count * output_count)
    )
    if pixel_count == 1:
        return window, weights, 1
    window = _widen_window(window, pixel_count)
    window_shape = window.rows.kernel_size, window.columns.kernel_size, window.channels
    wide_weights = np.zeros((pixel_count, output_count, *window_shape), weights.dtype)
    for pixel in range(pixel_count):
        start = pixel * columns.stride
        wide_weights[pixel, :, :, start : start + columns.kernel_size] = weights
    return window, wide_weights.reshape(-1, *window_shape), 1


def _split_into_steps(window: Window, group_count: int, weights: Array, inputs_per_step: int) -> Array:
    """Return ``weights`` as [outputs, runs, steps, inputs_per_step], with each run zero-padded to full steps."""
    by_run = weights.reshape(len(weights), window.rows.kernel_size * _count_column_runs(window, group_count), -1)
    if padding := -by_run.shape[2] % inputs_per_step:
        by_run = np.pad(by_run, ((0, 0), (0, 0), (0, padding)))
    return by_run.reshape(*by_run.shape[:2], -1, inputs_per_step)


def _emit_multiply_dot(unit: TranslationUnit, layer: Layer, matvec: MatVec) -> _DotLayout:
    """Define the operands of a dot product of kernels/cpp/common/dot.h, and return their layout."""
    dot = _choose_dot_product(unit.isa, layer, matvec)
    window, weights, group_count = _improve_lane_utilization(unit.isa, dot, matvec)
    pad_value = matvec.pad_value + dot.input_bias
    emit_padded_input(unit, layer, window, dot.input_dtype, pad_value, flips_sign=dot.input_bias != 0)
    unit.type_aliases["Weight"] = to_c_type(dot.weight_dtype)
    unit.type_aliases["Dot"] = f"bk::{dot.name}<PaddedInput, Weight, Accumulator>"
    unit.define_constants(bit_plane_bytes=0, bit_plane_inputs=0)
    # The initial sums cancel the input bias. Partial sums may wrap around, but the final sums are exact.
    initial_sums = -dot.input_bias * weights.sum((1, 2, 3), dtype=np.int64) if dot.input_bias else None
    if initial_sums is not None and dot.name == "Int16SumDot":
        initial_sums &= 0xFFFF
    by_step = _split_into_steps(window, group_count, weights, dot.inputs_per_step).astype(dot.weight_dtype, copy=False)
    register_budget = unit.isa.accumulator_registers * 4 // np.dtype(get_lane_dtype(layer.accumulator_type)).itemsize
    return _DotLayout(window, group_count, by_step, initial_sums, register_budget)


def _find_bit_plane_type(isa: Isa, layer: Layer, matvec: MatVec) -> Integer | None:
    """Return the range of the inputs and of 0 if a population count can compute the layer, else None."""
    input_type, weight_type = layer.inputs[0].type, matvec.weight_type
    if not (isa.has_popcount and isinstance(input_type, Integer) and isinstance(weight_type, Integer)):
        return None
    input_range, group_channels = input_type.union_range(ZERO), matvec.weights.shape[3]
    if input_range.level_count <= 3 and TERNARY.contains(weight_type) and group_channels % WORD_BITS == 0:
        return input_range
    return None


def _emit_popcount_dot(unit: TranslationUnit, layer: Layer, matvec: MatVec, input_range: Integer) -> _DotLayout:
    """Define the operands of kernels/cpp/host/popcount_dot.h, and return their layout."""
    window, weights, plane_count = matvec.window, matvec.weights, input_range.hi - input_range.lo
    image_size = window.rows.padded_size * window.columns.padded_size * window.channels
    bit_plane_bytes = image_size * plane_count // 8
    emit_padded_input(unit, layer, window, layer.inputs[0].type.dtype, matvec.pad_value)
    unit.headers.append("popcount_dot")
    unit.type_aliases |= {"Weight": "uint32_t", "Dot": f"bk::PopcountDot<PaddedInput, {input_range.lo}, {plane_count}>"}
    unit.define_constants(bit_plane_bytes=bit_plane_bytes, bit_plane_inputs=image_size)
    unit.scratch_bytes += bit_plane_bytes
    word_window = replace(window, channels=window.channels // WORD_BITS * plane_count)
    emit_window_steps(unit, word_window)
    by_step = _split_into_steps(window, matvec.group_count, weights, WORD_BITS)
    masks = [np.packbits(bits, axis=-1, bitorder="little").view(np.uint32) for bits in (by_step < 0, by_step != 0)]
    initial_sums = input_range.lo * (weights > 0).sum((1, 2, 3)) - input_range.hi * (weights < 0).sum((1, 2, 3))
    register_budget = unit.isa.accumulator_registers * 2 // 3
    return _DotLayout(word_window, matvec.group_count, np.concatenate(masks, axis=-1), initial_sums, register_budget)
