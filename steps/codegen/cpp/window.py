"""Emits the padding and the address steps of sliding windows, and the layers of kernels/cpp/common/channelwise.h."""

import numpy as np

from ...ir.arrays import Array
from ...ir.layers import Layer, MatVec, Pool, Window
from ...ir.types import Integer
from .translation_unit import INT16, TranslationUnit, get_lane_dtype, to_c_type


def has_contiguous_rows(window: Window, group_count: int) -> bool:
    """Return whether each row of ``window`` reads one contiguous run of the image's elements."""
    return group_count == 1 and (window.columns.dilation == 1 or window.columns.kernel_size == 1)


def emit_padded_input(
    unit: TranslationUnit,
    layer: Layer,
    window: Window,
    padded_dtype: str,
    pad_value: Array | float,
    flips_sign: bool = False,
    inverts_channels: bool = False,
) -> None:
    """Define the parameters of ``bk::pad_input`` for an image of ``padded_dtype``, and the steps between windows."""
    rows, columns, channels = window.rows, window.columns, window.channels
    padded_row_length = columns.padded_size * channels
    copies_input = window.has_padding or inverts_channels or padded_dtype != layer.inputs[0].type.dtype
    unit.type_aliases["PaddedInput"] = to_c_type(padded_dtype)
    unit.define_constants(copies_input=copies_input, flips_sign=flips_sign, inverts_channels=inverts_channels)
    if copies_input:
        unit.scratch_bytes = rows.padded_size * padded_row_length * np.dtype(padded_dtype).itemsize
        unit.define_constants(
            pad_value_offset=unit.append_array(np.asarray(pad_value), padded_dtype),
            image_rows=rows.size,
            image_row_length=columns.size * channels,
            leading_padding=rows.pad_before * padded_row_length + columns.pad_before * channels,
            row_padding=(columns.pad_after + columns.pad_before) * channels,
            trailing_padding=columns.pad_after * channels + rows.pad_after * padded_row_length,
        )
    emit_window_steps(unit, window)


def emit_window_steps(unit: TranslationUnit, window: Window) -> None:
    """Define the distances between consecutive positions of ``window``, in elements of the padded image."""
    padded_row_length = window.columns.padded_size * window.channels
    unit.define_constants(
        output_rows=window.rows.output_size,
        sample_step=window.rows.padded_size * padded_row_length,
        row_step=window.rows.stride * padded_row_length,
        column_step=window.columns.stride * window.channels,
    )


def _emit_channelwise(unit: TranslationUnit, window: Window, reduction: str) -> None:
    rows, columns, channels = window.rows, window.columns, window.channels
    unit.select_kernel("channelwise")
    is_single_run = columns.kernel_size == columns.padded_size and rows.dilation == 1  # as in a global pool
    segment_count = 1 if columns.stride == 1 else columns.output_size
    unit.define_constants(
        reduction=f"bk::Reduction::{reduction}",
        segment_count=segment_count,
        segment_length=columns.output_size * channels // segment_count,
        tap_rows=1 if is_single_run else rows.kernel_size,
        tap_columns=window.tap_count if is_single_run else columns.kernel_size,
        tap_row_step=rows.dilation * columns.padded_size * channels,
        tap_column_step=columns.dilation * channels,
    )


def emit_depthwise(unit: TranslationUnit, layer: Layer, matvec: MatVec) -> None:
    """Add the host's kernel for the depthwise convolution ``matvec`` to ``unit``."""
    _emit_channelwise(unit, matvec.window, "weighted_sum")
    emit_padded_input(unit, layer, matvec.window, layer.inputs[0].type.dtype, matvec.pad_value)
    weight_dtype = get_lane_dtype(layer.accumulator_type)  # a vector load of lane-sized weights costs no more
    weight_rows = matvec.weights.reshape(matvec.output_channels, -1).T
    operand_types = layer.inputs[0].type, matvec.weight_type
    operands_fit_int16 = all(isinstance(operand, Integer) and INT16.contains(operand) for operand in operand_types)
    if unit.isa.has_int16_dot and weight_dtype == "int32" and operands_fit_int16:
        # With the upper half of each weight's lane zero, the int16 dot product is a single multiply-add instruction.
        weight_rows = weight_rows.astype(np.int32) & 0xFFFF
        dot_type = "bk::PackedDot<int16_t, int16_t, Accumulator>"
    else:
        dot_type = "bk::PortableDot<PaddedInput, Weight, Accumulator>"
    unit.type_aliases |= {"Weight": to_c_type(weight_dtype), "Dot": dot_type}
    unit.define_constants(weights_offset=unit.append_channel_rows(weight_rows, weight_dtype))


def emit_pool(unit: TranslationUnit, layer: Layer, pool: Pool) -> None:
    """Add the kernel for ``pool`` to ``unit``."""
    _emit_channelwise(unit, pool.window, pool.function)
    # A minimum is computed as the maximum of bitwise inverted values, which need the signed lane type.
    padded_dtype = layer.inputs[0].type.dtype if pool.is_minimum is None else get_lane_dtype(layer.accumulator_type)
    min_value = -np.inf if padded_dtype == "float32" else np.iinfo(padded_dtype).min
    pad_value = pool.pad_value if pool.function == "sum" else min_value
    emit_padded_input(unit, layer, pool.window, padded_dtype, pad_value, inverts_channels=pool.is_minimum is not None)
    if pool.is_minimum is not None:
        masks = -pool.is_minimum.astype(np.int8)
        unit.define_constants(inversion_masks_offset=unit.append_channel_rows(masks, "int8"))
