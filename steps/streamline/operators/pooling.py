"""Pools, reductions and arg-max."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...errors import Error, require
from ...ir.arrays import Array
from ...ir.layers import ArgMax, Axis
from ..builder import Builder, is_uniform
from ..values import Value, create_index, require_size
from ..windows import emit_max_pool, emit_reduction, emit_sum_pool
from .geometry import compute_window_axes, from_image, get_spatial_shape, to_image
from .registry import normalize_axis, register_operator

Reduction = Callable[[Builder, Value, list[int]], Value]  # the reduced axes remain with size 1


def _count_taps(axis: Axis, start: int, stop: int) -> Array:
    """Return the number of taps in [``start``, ``stop``) for each window position. Raises Error if any is 0."""
    require_size([axis.output_size, axis.kernel_size])
    window_starts = np.arange(axis.output_size) * axis.stride - axis.pad_before
    taps = np.add.outer(window_starts, np.arange(axis.kernel_size) * axis.dilation)
    tap_counts = ((start <= taps) & (taps < stop)).sum(1)
    if not tap_counts.all():
        raise Error(f"the window at output index {tap_counts.argmin()} contains only padding. Reduce `pads`.")
    return np.asarray(tap_counts)


@register_operator("MaxPool", note="1D and 2D, without the indices")
def lower_max_pool(
    builder: Builder,
    x: Value,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    storage_order: int = 0,  # affects only the indices
    strides: list[int] | None = None,
) -> Value:
    """Return the maximum of each window of ``x``. Raises Error if a window contains only padding."""
    axes = compute_window_axes(get_spatial_shape(x), kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    for axis, _ in axes:
        _count_taps(axis, 0, axis.size)
    image, window = to_image(x, [axis for axis, _ in axes])
    return from_image(emit_max_pool(builder, image, window), x)


@register_operator("AveragePool", note="1D and 2D")
def lower_average_pool(
    builder: Builder,
    x: Value,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Value:
    """Return the sum of each window of ``x``, with a pending division by the window's tap count."""
    axes = compute_window_axes(get_spatial_shape(x), kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    if count_include_pad:
        tap_counts = [_count_taps(axis, -axis.pad_before, axis.size + pad_after) for axis, pad_after in axes]
    else:
        tap_counts = [_count_taps(axis, 0, axis.size) for axis, _ in axes]
    divisor = math.prod(np.ix_(*(counts[:1] if is_uniform(counts) else counts for counts in tap_counts)))
    image, window = to_image(x, [axis for axis, _ in axes])
    return builder.apply_op(from_image(emit_sum_pool(builder, image, window), x), "div", divisor)


def reduce_sum(builder: Builder, x: Value, axes: list[int]) -> Value:
    """Return the sum of ``x`` over ``axes``, which remain with size 1."""
    return emit_reduction(builder, x, axes, "sum")


def reduce_max(builder: Builder, x: Value, axes: list[int]) -> Value:
    """Return the maximum of ``x`` over ``axes``, which remain with size 1."""
    return emit_reduction(builder, x, axes, "max")


def reduce_min(builder: Builder, x: Value, axes: list[int]) -> Value:
    """Return the minimum of ``x`` over ``axes``, which remain with size 1."""
    return builder.apply_op(reduce_max(builder, builder.apply_op(x, "mul", -1), axes), "mul", -1)


def reduce_mean(builder: Builder, x: Value, axes: list[int]) -> Value:
    """Return the mean of ``x`` over ``axes``, which remain with size 1."""
    if x.dtype.kind != "f":
        raise Error(f"the mean of a tensor of type {x.dtype} is not supported. Cast the input to float32 first.")
    return builder.apply_op(reduce_sum(builder, x, axes), "div", math.prod(x.shape[axis] for axis in axes))


def reduce_sum_square(builder: Builder, x: Value, axes: list[int]) -> Value:
    """Return the sum of the squares of ``x`` over ``axes``, which remain with size 1."""
    return reduce_sum(builder, builder.apply_op(x, "square"), axes)


def reduce_l1(builder: Builder, x: Value, axes: list[int]) -> Value:
    """Return the L1 norm of ``x`` over ``axes``, which remain with size 1."""
    return reduce_sum(builder, builder.apply_op(x, "abs"), axes)


def reduce_l2(builder: Builder, x: Value, axes: list[int]) -> Value:
    """Return the L2 norm of ``x`` over ``axes``, which remain with size 1."""
    return builder.apply_op(reduce_sum_square(builder, x, axes), "sqrt")


@register_operator("GlobalAveragePool")
def lower_global_average_pool(builder: Builder, x: Value) -> Value:
    return reduce_mean(builder, x, list(range(2, len(x.shape))))


@register_operator("GlobalMaxPool")
def lower_global_max_pool(builder: Builder, x: Value) -> Value:
    return reduce_max(builder, x, list(range(2, len(x.shape))))


def _register_reduction(op_type: str, reduction: Reduction) -> None:
    @register_operator(op_type)
    def lower_reduction(
        builder: Builder, x: Value, axes: list[int] | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        rank = len(x.shape)
        if not axes and noop_with_empty_axes:  # the elementwise ops before and after the reduction still apply
            result = reduction(builder, x.create_view(lambda elements: elements[..., None]), [rank])
            return result.create_view(lambda elements: elements[..., 0])
        reduced_axes = sorted({normalize_axis(axis, rank) for axis in axes or range(rank)})
        result = reduction(builder, x, reduced_axes)
        return result if keepdims else result.create_view(lambda elements: elements.squeeze(tuple(reduced_axes)))


_register_reduction("ReduceSum", reduce_sum)
_register_reduction("ReduceMean", reduce_mean)
_register_reduction("ReduceMax", reduce_max)
_register_reduction("ReduceMin", reduce_min)
_register_reduction("ReduceL1", reduce_l1)
_register_reduction("ReduceL2", reduce_l2)
_register_reduction("ReduceSumSquare", reduce_sum_square)


@register_operator("ArgMax")
def lower_arg_max(builder: Builder, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    """Return the index of the maximum of ``x`` along ``axis``."""
    axis = normalize_axis(axis, len(x.shape))
    axis_order = [*(other for other in x.get_memory_order() if other != axis), axis]
    index = create_index([1 if other == axis else size for other, size in enumerate(x.shape)], axis_order)
    # One positive scale preserves the order of a quantizer's codes. Scaled accumulators are compared as floats,
    # because distinct integers may round to equal values in the source model.
    quantization = builder.get_affine_quantization(x) if builder.is_quantized(x) or not x.pending_ops else None
    preserves_order = quantization and quantization.is_per_tensor and quantization.scale.flat[0] > 0
    input_tensor = builder.materialize_layout(x if preserves_order else builder.materialize_value(x), axis_order)
    tensor = builder.emit_layer(ArgMax(x.shape[axis], bool(select_last_index)), [input_tensor], index.size)
    return Value(tensor, index if keepdims else index.squeeze(axis), dtype=np.dtype(np.int64))


@register_operator("ArgMin")
def lower_arg_min(builder: Builder, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    negated = builder.apply_op(x, "mul", -1)
    return lower_arg_max(builder, negated, axis=axis, keepdims=keepdims, select_last_index=select_last_index)


@register_operator("TopK", note="k = 1")
def lower_top_k(
    builder: Builder, x: Value, k: int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Value, Value]:
    """Return the largest or smallest element of ``x`` along ``axis``, and its index."""
    require(k == 1, "k", k, "Use k=1, or set `outputs` to tensors that precede this node.")
    axis = normalize_axis(axis, len(x.shape))
    reduction, lower_arg_extremum = (reduce_max, lower_arg_max) if largest else (reduce_min, lower_arg_min)
    return replace(reduction(builder, x, [axis]), dtype=x.dtype), lower_arg_extremum(builder, x, axis=axis)
