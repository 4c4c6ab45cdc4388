"""Emits matrix-vector products and pools over images of shape [rows, columns, channels].

An integer input stays integer, with its scale pending, wherever that scale commutes with the sum.
"""

import math
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from ..errors import Error
from ..ir.arrays import Array
from ..ir.functions import FUNCTIONS, evaluate_ops
from ..ir.layers import MatVec, Pool, Window
from ..ir.types import FLOAT, MAX_BITS, ElementType, Integer
from .builder import AffineQuantization, Builder, bound_rounding_error, quantize_exactly
from .formats import FixedPointFormat
from .values import Constant, PendingOp, Value, create_index, require_size

ZERO_PADDING = np.zeros((), np.int64)
PoolFunction = Literal["sum", "max"]


class _IntegerImage(NamedTuple):
    """The quantization of an image whose scale and offset vary only by channel."""

    type: Integer
    scale: Array  # by channel
    offset: Array  # by channel
    pad_value: Array  # the integer that represents 0.0

    @property
    def max_magnitude(self) -> float:
        """An upper bound on the magnitude of the real values, in units of the scale."""
        zero_points = np.divide(self.offset, self.scale, out=np.zeros(self.scale.shape), where=self.scale != 0)
        return self.type.magnitude + float(np.abs(zero_points).max())


class _Weights(NamedTuple):
    """Weights in the form that a MatVec stores."""

    array: Array
    type: ElementType
    scale: Array | None  # by output channel; None for float weights


def _get_channel_values(array: Array, shape: tuple[int, ...]) -> Array | None:
    """Return the value of ``array`` for each channel of an image of ``shape``, or None if it varies by pixel."""
    pixels = array.reshape(-1, array.shape[-1] if array.ndim else 1)
    return np.broadcast_to(pixels[0], shape[-1:]) if (pixels == pixels[0]).all() else None


def _get_integer_image(builder: Builder, x: Value, window: Window) -> _IntegerImage | None:
    """Return the per-channel quantization of ``x``, or None if there is none that can pad ``window`` exactly."""
    if (quantization := builder.get_affine_quantization(x)) is None:
        return None
    scale, offset = _get_channel_values(quantization.scale, x.shape), _get_channel_values(quantization.offset, x.shape)
    if scale is None or offset is None:
        return None
    pad_value: Array | None = ZERO_PADDING
    if window.has_padding and offset.any():
        pad_value = quantize_exactly(np.zeros(1), AffineQuantization(quantization.type, scale, offset))
    return None if pad_value is None else _IntegerImage(quantization.type, scale, offset, pad_value)


def _create_output_index(window: Window, channel_count: int) -> Array:
    require_size([window.rows.padded_size, window.columns.padded_size, window.channels])
    return create_index((window.rows.output_size, window.columns.output_size, channel_count))


def _encode_weights(builder: Builder, weights: Constant, input_bits: int) -> _Weights:
    """Return ``weights`` as the model's own integers, as float32, or rounded to the design's fixed-point format."""
    rows = weights.array.reshape(len(weights.array), -1)
    if not np.isfinite(rows).all():
        raise Error("the weights contain NaN or infinity. Did training diverge?")
    max_bits = MAX_BITS - 1 - input_bits - rows.shape[1].bit_length()  # wider weights could overflow the accumulator
    if (quantized := weights.quantized) and (quantized.type.bits <= max_bits or not builder.precision):
        scales = np.broadcast_to(quantized.scale, weights.shape)
        if quantized.scale.size == 1 or (scales == scales[:, :1, :1, :1]).all():
            integers = quantized.integers.astype(quantized.type.dtype)
            return _Weights(integers, quantized.type, scales[:, 0, 0, 0].astype(np.float64))
    if builder.precision is None:
        return _Weights(weights.array.astype(np.float32, copy=False), FLOAT, None)
    builder.network.is_approximate = True
    if weight_format := builder.precision.weight_formats.get(builder.node_name):
        return _quantize_weights(weights.array, weight_format, max_bits)
    bits = min(builder.precision.get_bits(builder.node_name), max_bits)
    code_type = Integer.from_bits(bits, signed=True, narrow=True)
    scale = np.ldexp(1.0, np.frexp(np.abs(rows).max(1).astype(np.float64) / code_type.hi)[1])
    return _Weights(np.rint(rows / scale[:, None]).astype(code_type.dtype).reshape(weights.shape), code_type, scale)


def _quantize_weights(weights: Array, weight_format: FixedPointFormat, max_bits: int) -> _Weights:
    code_type, codes = weight_format.type, evaluate_ops(weight_format.quantize_ops, weights.astype(np.float64))
    if code_type.bits > max_bits:
        raise Error(
            f"a `weight_format` of {code_type.bits} bits needs an accumulator of more than {MAX_BITS} bits. "
            f"Use at most {max_bits} bits."
        )
    if not weight_format.saturates and not code_type.contains(Integer(int(codes.min()), int(codes.max()))):
        raise Error(
            f"the node's weights, in the range [{weights.min():.4g}, {weights.max():.4g}], do not fit its "
            "`weight_format`. Add integer bits or AP_SAT to that format."
        )
    codes = np.clip(codes, code_type.lo, code_type.hi).astype(code_type.dtype)
    return _Weights(codes, code_type, np.full(len(weights), weight_format.scale))


def _can_accumulate_integers(image: _IntegerImage, weights: _Weights) -> bool:
    """Return whether ``weights`` are integers, each group has one input scale, and the sums fit MAX_BITS."""
    if not isinstance(weights.type, Integer):
        return False
    group_scales = image.scale.reshape(-1, weights.array.shape[3])
    accumulator_type = image.type.multiply_range(weights.type).accumulate_range(weights.array[0].size)
    return bool((group_scales == group_scales[:, :1]).all()) and accumulator_type.signed_bits <= MAX_BITS


def emit_matvec(builder: Builder, x: Value, window: Window, weights: Constant, bias: Constant | None = None) -> Value:
    """Return the convolution of the image ``x`` with ``weights``, plus ``bias``.

    ``weights`` has the shape [output channels, kernel rows, kernel columns, input channels per group].
    """
    output_channels = weights.shape[0]
    index = _create_output_index(window, output_channels)
    image = _get_integer_image(builder, x, window)
    input_bits = max(image.type.bits if image else 0, builder.precision.max_bits if builder.precision else 0)
    encoded = _encode_weights(builder, weights, input_bits)
    if image and _can_accumulate_integers(image, encoded):
        result = _emit_integer_matvec(builder, x, image, window, encoded, bias, index)
    else:
        result = _emit_on_floats(builder, MatVec(window, encoded.array, encoded.type, ZERO_PADDING), x, index)
        if encoded.scale is not None:
            result = builder.create_scaled_value(result.tensor, index, encoded.scale, 0)
    return result if bias is None else builder.apply_op(result, "add", bias.array.reshape(output_channels))


def _emit_integer_matvec(
    builder: Builder,
    x: Value,
    image: _IntegerImage,
    window: Window,
    weights: _Weights,
    bias: Constant | None,
    index: Array,
) -> Value:
    """Return the integer convolution with its scale and offset pending. ``bias`` enters only the error bound."""
    assert weights.scale is not None
    output_channels, group_size = weights.array.shape[0], weights.array.shape[3]
    group_count = window.channels // group_size
    offset = np.zeros(output_channels)
    if image.offset.any():
        weight_sums = weights.array.sum((1, 2), dtype=np.float64).reshape(group_count, -1, group_size)
        offset = weights.scale * (weight_sums * image.offset.reshape(group_count, 1, group_size)).sum(2).ravel()
    scale = weights.scale * np.repeat(image.scale[::group_size], output_channels // group_count)
    max_l1_norm = float(np.abs(weights.array.reshape(output_channels, -1), dtype=np.float32).sum(1).max())
    total_offset = offset if bias is None else offset + bias.array.ravel()
    error_bound = max_l1_norm * builder.get_error_bound(x.tensor)
    error_bound += bound_rounding_error(scale, total_offset, max_l1_norm * image.max_magnitude, weights.array[0].size)
    primitive = MatVec(window, weights.array, weights.type, image.pad_value)
    tensor = builder.emit_layer(primitive, [builder.materialize_layout(x)], index.size, error_bound)
    result = builder.create_scaled_value(tensor, index, scale, 0)
    return builder.append_pending_ops(result, PendingOp.from_operand("add", offset)) if image.offset.any() else result


def _emit_on_floats(builder: Builder, primitive: MatVec | Pool, x: Value, index: Array) -> Value:
    """Return the result of ``primitive`` on ``x``, after materializing ``x`` as floats."""
    input_tensor = builder.materialize_layout(builder.materialize_value(x))
    return Value(builder.emit_layer(primitive, [input_tensor], index.size), index)


def emit_sum_pool(builder: Builder, x: Value, window: Window) -> Value:
    """Return the sum of the image ``x`` over each position of ``window``, by channel."""
    index, tap_count = _create_output_index(window, window.channels), window.tap_count
    image = _get_integer_image(builder, x, window)
    if image is None or image.type.accumulate_range(tap_count).signed_bits > MAX_BITS:
        return replace(_emit_on_floats(builder, Pool(window, "sum", ZERO_PADDING), x, index), dtype=x.dtype)
    scale, offset = image.scale, image.offset
    error_bound = tap_count * builder.get_error_bound(x.tensor)
    error_bound += bound_rounding_error(scale, offset, tap_count * image.max_magnitude, tap_count)
    primitive = Pool(window, "sum", image.pad_value)
    tensor = builder.emit_layer(primitive, [builder.materialize_layout(x)], index.size, error_bound)
    if x.has_only_per_tensor_ops:
        scale, offset = scale[0], offset[0]
    return replace(builder.create_scaled_value(tensor, index, scale, offset * tap_count), dtype=x.dtype)


def emit_max_pool(builder: Builder, x: Value, window: Window) -> Value:
    """Return the maximum of the image ``x`` over each position of ``window``, by channel.

    On integers, monotonic pending ops move after the pool, which takes the minimum in channels where they decrease.
    """
    index, input_type = _create_output_index(window, window.channels), builder.get_type(x)
    pending_ops = _get_monotonic_channel_ops(x)
    if not isinstance(input_type, Integer) or pending_ops is None:
        return replace(_emit_on_floats(builder, Pool(window, "max", ZERO_PADDING), x, index), dtype=x.dtype)
    bounds = np.repeat([[float(input_type.lo)], [float(input_type.hi)]], window.channels, axis=1)
    at_lo, at_hi = evaluate_ops([op.to_op((window.channels,), None) for op in pending_ops], bounds)
    is_minimum = at_hi < at_lo
    # A quantizer's scale is positive. Retraining may make any other ops decreasing, and must not change the structure.
    may_decrease = is_minimum.any() or not builder.is_quantized(x)
    primitive = Pool(window, "max", ZERO_PADDING, is_minimum if may_decrease else None)
    error_bound = builder.get_error_bound(x.tensor)
    tensor = builder.emit_layer(primitive, [builder.materialize_layout(x)], index.size, error_bound)
    builder.propagate_quantized(tensor, x)
    return replace(x, tensor=tensor, index=index, pending_ops=pending_ops, source=None)


def _get_monotonic_channel_ops(x: Value) -> tuple[PendingOp, ...] | None:
    """Return the pending ops of ``x`` indexed by channel, or None unless all are monotonic and equal at each pixel."""
    channel_ops = []
    for op in x.pending_ops:
        table_index = op.table_index if op.is_per_tensor else _get_channel_values(op.table_index, x.shape)
        if table_index is None or FUNCTIONS[op.function].turning_points:
            return None
        channel_ops.append(replace(op, table_index=table_index))
    return tuple(channel_ops)


def emit_reduction(builder: Builder, x: Value, axes: list[int], function: PoolFunction) -> Value:
    """Return the sum or maximum of ``x`` over ``axes``, which remain with size 1."""
    memory_order = x.get_memory_order()
    last_reduced = max(memory_order.index(axis) for axis in axes)
    outer_axes = [axis for axis in memory_order[:last_reduced] if axis not in axes]
    reduced_axes = [axis for axis in memory_order if axis in axes]
    inner_axes = memory_order[last_reduced + 1 :]
    if not x.has_only_per_tensor_ops:  # a pool's pending operands may vary only by channel
        outer_axes, inner_axes = [], outer_axes + inner_axes
    image_shape = [math.prod(x.shape[axis] for axis in group) for group in (outer_axes, reduced_axes, inner_axes)]
    axis_order = outer_axes + reduced_axes + inner_axes
    image = x.create_view(lambda elements: elements.transpose(axis_order).reshape(image_shape))
    emit_pool = emit_sum_pool if function == "sum" else emit_max_pool
    result = emit_pool(builder, image, Window.from_reduction(*image_shape))
    result_shape = [1 if axis in axes else x.shape[axis] for axis in axis_order]
    return result.create_view(
        lambda elements: elements.reshape(result_shape).transpose(np.argsort(axis_order).tolist())
    )
