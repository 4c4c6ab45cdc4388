"""Converts convolutions, fully connected layers, pooling and reductions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto

from ...errors import Error, require
from ...ir.arrays import Array
from ...ir.q31 import DOMAIN
from .builder import NO_ACTIVATION, TfliteGraphBuilder, quantize_activation_range, require_dtype
from .flatbuffer import Tensor
from .registry import register_operator
from .tables import enumerate_codes, quantize_multiplier

SAME, VALID = 0, 1  # the schema's Padding
TO_CHANNELS_FIRST, TO_CHANNELS_LAST = [0, 3, 1, 2], [0, 2, 3, 1]


def _compute_pads(
    x: Tensor,
    y: Tensor,
    padding: int,
    kernel_shape: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int] = (1, 1),
) -> list[int]:
    """Return ONNX's ``pads`` for a sliding window over ``x``. Raise Error unless it produces the shape of ``y``."""
    require(padding in (SAME, VALID), "padding", padding)
    remedy = "Use positive kernel sizes, strides and dilations."
    require(min(*kernel_shape, *strides, *dilations) > 0, "window", [kernel_shape, strides, dilations], remedy)
    total_pads, output_sizes = [], []
    for size, kernel_size, stride, dilation in zip(x.shape[1:-1], kernel_shape, strides, dilations, strict=True):
        dilated_size = (kernel_size - 1) * dilation + 1
        position_count = size if padding == SAME else size - dilated_size + 1  # at a stride of 1
        output_sizes.append(-(-position_count // stride))
        total_pads.append(max((output_sizes[-1] - 1) * stride + dilated_size - size, 0))
    if tuple(output_sizes) != y.shape[1:-1]:
        raise Error(
            f"the window maps shape {x.shape} to the spatial sizes {tuple(output_sizes)}, which do not match shape "
            f"{y.shape}. Convert the model again."
        )
    return [*(total // 2 for total in total_pads), *(total - total // 2 for total in total_pads)]


def _require_scale_axis(weights: Tensor, output_axis: int) -> None:
    if len(weights.scales) > 1 and weights.quantized_dimension != output_axis:
        raise Error(
            f"weights {weights.name!r} have quantized_dimension={weights.quantized_dimension}, but only scales "
            f"along the output channels (axis {output_axis}) are supported. Quantize per output channel or per tensor."
        )


def _add_convolution(
    builder: TfliteGraphBuilder,
    y: Tensor,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    activation: int,
    image: str | Tensor,
    filters: Array,
    op_type: str = "Conv",
    scale_ratios: Array | None = None,
    **window: Any,
) -> str:
    """Return a float32 or int8 convolution with ``bias`` and the fused ``activation``.

    ``image`` is ``x`` with rank 4 and channels last, and ``filters`` is ``weights`` in ONNX's layout. ``scale_ratios``
    overrides the factors from the sums to ``y``; only then may the weights have a nonzero zero point.
    """
    for tensor in (x, weights):
        require_dtype(tensor, y.dtype)
    channel_count = filters.shape[0] if op_type == "Conv" else filters.shape[1]
    image = builder.Transpose(image, perm=TO_CHANNELS_FIRST)
    if bias is None:
        bias_values = np.zeros(channel_count, np.float32)
    else:
        require_dtype(bias, "int32" if y.dtype == "int8" else y.dtype)
        bias_values = bias.constant_data.reshape(channel_count)
    if y.dtype == "float32":
        sums = builder.apply_operator(op_type, image, filters, bias_values, **window)
        return builder.apply_float_activation(builder.Transpose(sums, perm=TO_CHANNELS_LAST), activation)
    if len(weights.scales) not in (1, channel_count) or (weights.zero_points.any() and scale_ratios is None):
        raise Error(
            f"weights {weights.name!r} must have a zero point of 0, and 1 scale or one for each of the "
            f"{channel_count} output channels. Convert the model again."
        )
    if scale_ratios is None:
        scale_ratios = float(x.scale) * weights.scales.astype(np.float64) / float(y.scale)
    sums = builder.add_node(
        op_type, image, filters, domain=DOMAIN, zero=x.zero_point, weight_zero=weights.zero_point, **window
    )
    factors = [quantize_multiplier(ratio) for ratio in scale_ratios]
    return builder.rescale_sums(builder.Transpose(sums, perm=TO_CHANNELS_LAST), bias_values, factors, y, activation)


@register_operator("CONV_2D")
def convert_conv_2d(
    builder: TfliteGraphBuilder,
    y: Tensor,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    padding: int = SAME,
    stride_h: int = 0,
    stride_w: int = 0,
    dilation_h_factor: int = 1,
    dilation_w_factor: int = 1,
    fused_activation_function: int = 0,
    quantized_bias_type: int = 0,  # repeats the type of the bias tensor
) -> str:
    """Return the convolution of ``x`` with ``weights``, whose shape implies the group count."""
    _require_scale_axis(weights, 0)
    filters = weights.constant_data.transpose(TO_CHANNELS_FIRST)
    strides, dilations = [stride_h, stride_w], [dilation_h_factor, dilation_w_factor]
    window: dict[str, Any] = {
        "pads": _compute_pads(x, y, padding, filters.shape[2:], strides, dilations),
        "strides": strides,
        "dilations": dilations,
        "group": x.shape[3] // filters.shape[1],
    }
    return _add_convolution(builder, y, x, weights, bias, fused_activation_function, x, filters, **window)


@register_operator("DEPTHWISE_CONV_2D")
def convert_depthwise_conv_2d(
    builder: TfliteGraphBuilder,
    y: Tensor,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    depth_multiplier: int = 0,
    **options: int,
) -> str:
    """Return the depthwise convolution of ``x`` with ``weights``. The shapes imply ``depth_multiplier``."""
    _require_scale_axis(weights, 3)
    filters = weights.constant_data.swapaxes(0, 3)
    grouped_weights = replace(weights, shape=filters.shape, data=filters, quantized_dimension=0)
    return convert_conv_2d(builder, y, x, grouped_weights, bias, **options)


@register_operator("TRANSPOSE_CONV")
def convert_transpose_conv(
    builder: TfliteGraphBuilder,
    y: Tensor,
    _shape: None,
    weights: Tensor,
    x: Tensor,
    bias: Tensor | None = None,
    *,
    padding: int = SAME,
    stride_h: int = 0,
    stride_w: int = 0,
    fused_activation_function: int = 0,
    quantized_bias_type: int = 0,
) -> str:
    """Return the transposed convolution of ``x`` with ``weights``."""
    _require_scale_axis(weights, 0)
    filters, strides = weights.constant_data.transpose(3, 0, 1, 2), [stride_h, stride_w]
    covered_extents = (np.array(x.shape[1:3]) - 1) * strides + filters.shape[2:]
    window: dict[str, Any] = {
        "pads": _compute_pads(y, x, padding, filters.shape[2:], strides),
        "strides": strides,
        "output_padding": np.maximum(y.shape[1:3] - covered_extents, 0).tolist(),
    }
    activation = fused_activation_function
    return _add_convolution(builder, y, x, weights, bias, activation, x, filters, "ConvTranspose", **window)


@register_operator("FULLY_CONNECTED")
def convert_fully_connected(
    builder: TfliteGraphBuilder,
    y: Tensor,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    fused_activation_function: int = 0,
    keep_num_dims: bool = False,  # the output's shape implies it
    asymmetric_quantize_inputs: bool = False,  # applies only to int8 weights with float inputs
    quantized_bias_type: int = 0,
) -> str:
    """Return ``x @ weights.T + bias`` as a 1x1 convolution."""
    _require_scale_axis(weights, 0)
    channel_count, reduction_size = weights.constant_data.shape
    ratios = None
    if y.dtype == x.dtype == "int8" and len(weights.scales) == 1:  # TFLite Micro then multiplies the scales in float32
        ratios = np.array([float(x.scale * weights.scale) / float(y.scale)])
    image = builder.Reshape(x, [1, 1, -1, reduction_size])
    filters = weights.constant_data.reshape(channel_count, reduction_size, 1, 1)
    activation = fused_activation_function
    return _add_convolution(builder, y, x, weights, bias, activation, image, filters, scale_ratios=ratios)


def _convert_pool(
    op_type: str,
    builder: TfliteGraphBuilder,
    y: Tensor,
    x: Tensor,
    *,
    padding: int = SAME,
    stride_h: int = 0,
    stride_w: int = 0,
    filter_height: int = 0,
    filter_width: int = 0,
    fused_activation_function: int = 0,
) -> str:
    require_dtype(x, y.dtype)
    is_average = op_type == "AveragePool"
    kernel_shape, strides = [filter_height, filter_width], [stride_h, stride_w]
    pads = _compute_pads(x, y, padding, kernel_shape, strides)
    image = builder.Transpose(x, perm=TO_CHANNELS_FIRST)
    if is_average:
        image = builder.Cast(image, to=TensorProto.FLOAT)
    pooled = builder.apply_operator(op_type, image, kernel_shape=kernel_shape, strides=strides, pads=pads)
    pooled = builder.Transpose(pooled, perm=TO_CHANNELS_LAST)
    if y.dtype == "float32":
        return builder.apply_float_activation(pooled, fused_activation_function)
    lo, hi = quantize_activation_range(fused_activation_function, y)
    if is_average:
        return builder.round_to_codes(pooled, 0, lo, hi)
    if fused_activation_function == NO_ACTIVATION:
        return pooled
    return builder.apply_table(pooled, np.clip(enumerate_codes(x), lo, hi))


register_operator("AVERAGE_POOL_2D")(partial(_convert_pool, "AveragePool"))
register_operator("MAX_POOL_2D")(partial(_convert_pool, "MaxPool"))


def _convert_reduction(
    op_type: str, builder: TfliteGraphBuilder, y: Tensor, x: Tensor, axes: Tensor, *, keep_dims: bool = False
) -> str:
    require_dtype(x, y.dtype)
    reduced_axes = sorted({builder.resolve_axis(axis, len(x.shape)) for axis in axes.constant_data.ravel().tolist()})
    if y.dtype == "float32" or op_type == "ReduceMax":
        return builder.apply_operator(op_type, x, reduced_axes)
    term_count = math.prod(x.shape[axis] for axis in reduced_axes)
    multiplier, exponent = quantize_multiplier(float(x.scale) / float(y.scale))
    if op_type == "ReduceMean":  # TFLite Micro folds the division into the multiplier
        shift = min(term_count.bit_length() - 1, 31 + exponent)
        multiplier, exponent = (multiplier << shift) // term_count, exponent - shift
    sums = builder.ReduceSum(builder.Cast(x, to=TensorProto.INT32), reduced_axes)
    bias = np.array([-x.zero_point * term_count])
    return builder.rescale_sums(sums, bias, [(multiplier, exponent)], y, NO_ACTIVATION)


register_operator("MEAN")(partial(_convert_reduction, "ReduceMean"))
register_operator("SUM")(partial(_convert_reduction, "ReduceSum"))
register_operator("REDUCE_MAX")(partial(_convert_reduction, "ReduceMax"))


@register_operator("ARG_MAX", dtypes=("int32", "int64"))
def convert_arg_max(builder: TfliteGraphBuilder, y: Tensor, x: Tensor, axis: Tensor, *, output_type: int = 0) -> str:
    """Return the index of the largest element of ``x`` along ``axis``."""
    indices = builder.ArgMax(x, axis=builder.resolve_axis(axis.constant_data.item(), len(x.shape)))
    return builder.Cast(indices, to=TensorProto.INT32) if y.dtype == "int32" else indices
