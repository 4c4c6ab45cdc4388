"""Converts convolution, pooling, padding and resampling layers.

Each is wrapped in transposes to and from ONNX's channels-first layout, which streamlining eliminates.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import require
from ...ir.arrays import Array
from .activations import apply_activation
from .builder import KerasGraphBuilder, Tensor
from .quantizers import apply_quantizer
from .registry import register_layer


def _format_class_names(*templates: str) -> list[str]:
    """Return the 1D and the 2D class name for each of ``templates``."""
    return [template.format(f"{rank}D") for template in templates for rank in (1, 2)]


def _to_onnx_layout(x: Tensor, data_format: str | None) -> Tensor:
    return x if data_format == "channels_first" else x.move_axis(-1, 1)


def _from_onnx_layout(x: Tensor, data_format: str | None) -> Tensor:
    return x if data_format == "channels_first" else x.move_axis(1, -1)


def _broadcast_to_spatial_axes(value: int | Sequence[int], x: Tensor) -> list[int]:
    return [value] * (len(x.shape) - 2) if isinstance(value, int) else list(value)


def _compute_window_attributes(
    x: Tensor, kernel_size: Any, strides: Any, padding: str, dilation_rate: Any = 1
) -> dict[str, list[int]]:
    """Return the ONNX attributes of a sliding window over the channels-first tensor ``x``."""
    require(padding in ("valid", "same", "causal"), "padding", padding, "Use valid, same or causal.")
    kernel_shape, strides, dilations = (
        _broadcast_to_spatial_axes(value, x) for value in (kernel_size, strides, dilation_rate)
    )
    max_offsets = (np.array(kernel_shape) - 1) * dilations  # from the first tap to the last
    pads_before = pads_after = np.zeros(len(x.shape) - 2, np.int64)
    if padding == "same":
        totals = np.maximum(max_offsets - (np.array(x.shape[2:]) - 1) % strides, 0)
        pads_before, pads_after = totals // 2, totals - totals // 2
    elif padding == "causal":
        pads_before = max_offsets
    pads = [int(pad) for pad in (*pads_before, *pads_after)]
    return {"kernel_shape": kernel_shape, "strides": strides, "dilations": dilations, "pads": pads}


def _convert_kernel(builder: KerasGraphBuilder, kernel: Array, quantizer: Any, is_depthwise: bool = False) -> Tensor:
    """Return ``kernel`` quantized, and transposed from [..., inputs, outputs] to [outputs, inputs, ...]."""
    weights = apply_quantizer(builder, kernel, quantizer, is_kernel=True)
    if is_depthwise:
        weights = builder.Reshape(weights, [*kernel.shape[:-2], 1, -1])
    return weights.move_axis(-2, 0).move_axis(-1, 0)


def _add_bias(builder: KerasGraphBuilder, y: Tensor, bias: Array | None, quantizer: Any) -> Tensor:
    if bias is None:
        return y
    return y + builder.Reshape(apply_quantizer(builder, bias, quantizer), [-1, *[1] * (len(y.shape) - 2)])


def _fold_batch_norm(
    builder: KerasGraphBuilder, kernel: Array, bias: Array | None, channel_count: int, epsilon: float, scale: bool
) -> tuple[Array, Array]:
    """Return ``kernel`` and ``bias`` with the layer's batch norm folded in, which QKeras does before quantizing."""
    gamma = builder.read_weights(channel_count) if scale else 1
    beta, mean, variance = (builder.read_weights(channel_count) for _ in range(3))
    gain = 1 / np.sqrt(variance + np.float32(epsilon)) * gamma
    return gain.reshape(-1, kernel.shape[-1]) * kernel, gain * ((0 if bias is None else bias) - mean) + beta


@register_layer(*_format_class_names("Conv{}", "QConv{}", "DepthwiseConv{}"), "QDepthwiseConv2D")
@register_layer("QConv2DBatchnorm", "QDepthwiseConv2DBatchnorm")
def convert_conv(
    builder: KerasGraphBuilder,
    x: Tensor,
    *,
    kernel_size: Any,
    filters: int | None = None,
    depth_multiplier: int = 1,
    strides: Any = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Any = 1,
    groups: int = 1,
    activation: Any = None,
    use_bias: bool = True,
    kernel_quantizer: Any = None,
    depthwise_quantizer: Any = None,
    bias_quantizer: Any = None,
    epsilon: float = 1e-3,  # this and the following parameters configure the folded batch norm
    scale: bool = True,
    center: bool = True,
    axis: Any = None,
    folding_mode: str = "",
    ema_freeze_delay: int | None = None,
) -> Tensor:
    """Return a standard, grouped or depthwise convolution of ``x``, with bias and ``activation``."""
    x = _to_onnx_layout(x, data_format)
    window, channel_count = _compute_window_attributes(x, kernel_size, strides, padding, dilation_rate), x.shape[1]
    is_depthwise = "Depthwise" in builder.class_name
    if is_depthwise:
        groups, filters = channel_count, channel_count * depth_multiplier
        kernel = builder.read_weights(*window["kernel_shape"], channel_count, depth_multiplier)
    else:
        assert filters is not None, "`filters` is missing"
        kernel = builder.read_weights(*window["kernel_shape"], channel_count // groups, filters)
    bias = builder.read_weights(filters) if use_bias else None
    if builder.class_name.endswith("Batchnorm"):
        remedy = "Use center=True and data_format='channels_last'."
        require(center and data_format != "channels_first", "center", center, remedy)
        kernel, bias = _fold_batch_norm(builder, kernel, bias, filters, epsilon, scale)
    weights = _convert_kernel(builder, kernel, depthwise_quantizer or kernel_quantizer, is_depthwise)
    y = _add_bias(builder, builder.Conv(x, weights, group=groups, **window), bias, bias_quantizer)
    return apply_activation(builder, _from_onnx_layout(y, data_format), activation)


@register_layer(*_format_class_names("SeparableConv{}", "QSeparableConv{}"))
def convert_separable_conv(
    builder: KerasGraphBuilder,
    x: Tensor,
    *,
    filters: int,
    kernel_size: Any,
    depth_multiplier: int = 1,
    strides: Any = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Any = 1,
    groups: int = 1,
    activation: Any = None,
    use_bias: bool = True,
    depthwise_quantizer: Any = None,
    pointwise_quantizer: Any = None,
    bias_quantizer: Any = None,
) -> Tensor:
    """Return a depthwise and then a pointwise convolution of ``x``, with bias and ``activation``."""
    require(groups == 1, "groups", groups)
    x = _to_onnx_layout(x, data_format)
    window, channel_count = _compute_window_attributes(x, kernel_size, strides, padding, dilation_rate), x.shape[1]
    depthwise_kernel = builder.read_weights(*window["kernel_shape"], channel_count, depth_multiplier)
    depthwise_weights = _convert_kernel(builder, depthwise_kernel, depthwise_quantizer, is_depthwise=True)
    y = builder.Conv(x, depthwise_weights, group=channel_count, **window)
    pointwise_kernel = builder.read_weights(*[1] * (depthwise_kernel.ndim - 2), y.shape[1], filters)
    y = builder.Conv(y, _convert_kernel(builder, pointwise_kernel, pointwise_quantizer))
    y = _add_bias(builder, y, builder.read_weights(filters) if use_bias else None, bias_quantizer)
    return apply_activation(builder, _from_onnx_layout(y, data_format), activation)


@register_layer(*_format_class_names("Conv{}Transpose"), "QConv2DTranspose")
def convert_conv_transpose(
    builder: KerasGraphBuilder,
    x: Tensor,
    *,
    filters: int,
    kernel_size: Any,
    strides: Any = 1,
    padding: str = "valid",
    output_padding: Any = None,
    data_format: str | None = None,
    dilation_rate: Any = 1,
    groups: int = 1,
    activation: Any = None,
    use_bias: bool = True,
    kernel_quantizer: Any = None,
    bias_quantizer: Any = None,
) -> Tensor:
    """Return a transposed convolution of ``x``, with bias and ``activation``."""
    require(groups == 1, "groups", groups)
    x = _to_onnx_layout(x, data_format)
    window = _compute_window_attributes(x, kernel_size, strides, "valid", dilation_rate)
    dilated_sizes = (np.array(window["kernel_shape"]) - 1) * window["dilations"] + 1
    # On each axis, output size = (input size - 1) * stride + extra size. Without padding, that is the dilated size.
    if output_padding is None:
        extra_sizes = np.array(window["strides"]) if padding == "same" else np.maximum(dilated_sizes, window["strides"])
    else:
        base_sizes = dilated_sizes % 2 if padding == "same" else dilated_sizes
        extra_sizes = base_sizes + _broadcast_to_spatial_axes(output_padding, x)
    total_pads = np.maximum(dilated_sizes - extra_sizes, 0)
    window["pads"] = [*(total_pads // 2).tolist(), *(total_pads - total_pads // 2).tolist()]
    window["output_padding"] = np.maximum(extra_sizes - dilated_sizes, 0).tolist()
    kernel = builder.read_weights(*window["kernel_shape"], filters, x.shape[1])
    y = builder.ConvTranspose(x, _convert_kernel(builder, kernel, kernel_quantizer), **window)
    y = _add_bias(builder, y, builder.read_weights(filters) if use_bias else None, bias_quantizer)
    return apply_activation(builder, _from_onnx_layout(y, data_format), activation)


def _apply_average_quantizer(builder: KerasGraphBuilder, mean: Tensor, tap_count: int, quantizer: Any) -> Tensor:
    """Return ``mean`` as QKeras computes it: the sum times the quantized reciprocal of ``tap_count``."""
    return mean if quantizer is None else mean * float(tap_count) * apply_quantizer(builder, 1 / tap_count, quantizer)


@register_layer(*_format_class_names("MaxPooling{}", "AveragePooling{}"), "QAveragePooling2D")
def convert_pool(
    builder: KerasGraphBuilder,
    x: Tensor,
    *,
    pool_size: Any,
    strides: Any = None,
    padding: str = "valid",
    data_format: str | None = None,
    average_quantizer: Any = None,
    activation: Any = None,
) -> Tensor:
    """Return the maximum or the average of each window of ``pool_size`` in ``x``."""
    x = _to_onnx_layout(x, data_format)
    window = _compute_window_attributes(x, pool_size, strides or pool_size, padding)
    del window["dilations"]
    y = builder.apply_operator("MaxPool" if "Max" in builder.class_name else "AveragePool", x, **window)
    y = _apply_average_quantizer(builder, y, math.prod(window["kernel_shape"]), average_quantizer)
    return apply_activation(builder, _from_onnx_layout(y, data_format), activation)


@register_layer(*_format_class_names("GlobalMaxPooling{}", "GlobalAveragePooling{}"), "QGlobalAveragePooling2D")
def convert_global_pool(
    builder: KerasGraphBuilder,
    x: Tensor,
    *,
    data_format: str | None = None,
    keepdims: bool = False,
    average_quantizer: Any = None,
    activation: Any = None,
) -> Tensor:
    """Return the maximum or the average of each channel of ``x``."""
    x = _to_onnx_layout(x, data_format)
    y = builder.GlobalMaxPool(x) if "Max" in builder.class_name else builder.GlobalAveragePool(x)
    y = _apply_average_quantizer(builder, y, math.prod(x.shape[2:]), average_quantizer)
    y = _from_onnx_layout(y, data_format) if keepdims else y.reshape_samples(x.shape[1])
    return apply_activation(builder, y, activation)


@register_layer(*_format_class_names("ZeroPadding{}", "Cropping{}"))
def convert_padding(
    builder: KerasGraphBuilder, x: Tensor, *, padding: Any = 0, cropping: Any = 0, data_format: str | None = None
) -> Tensor:
    """Return ``x`` padded with zeros by ``padding``, or cropped by ``cropping``, which is a negative padding."""
    x = _to_onnx_layout(x, data_format)
    pads_before, pads_after = np.broadcast_to(np.subtract(padding, cropping), (len(x.shape) - 2, 2)).T.tolist()
    return _from_onnx_layout(builder.Pad(x, [0, 0, *pads_before, 0, 0, *pads_after]), data_format)


@register_layer(*_format_class_names("UpSampling{}"))
def convert_upsampling(
    builder: KerasGraphBuilder, x: Tensor, *, size: Any, data_format: str | None = None, interpolation: str = "nearest"
) -> Tensor:
    """Return ``x`` with its spatial axes enlarged by the factors ``size``."""
    x = _to_onnx_layout(x, data_format)
    require(interpolation in ("nearest", "bilinear"), "interpolation", interpolation, "Use nearest or bilinear.")
    scales = np.array([1, 1, *_broadcast_to_spatial_axes(size, x)], np.float32)
    mode = "linear" if interpolation == "bilinear" else "nearest"
    return _from_onnx_layout(builder.Resize(x, None, scales, mode=mode), data_format)
