"""Softmax and the normalization operators."""

import math
from dataclasses import replace

import numpy as np

from ...errors import Error, require
from ...ir.arrays import Array
from ...ir.layers import Softmax
from ..arithmetic import emit_binary
from ..builder import Builder
from ..values import MASK_THRESHOLD, Operand, Value, create_index
from .pooling import reduce_l1, reduce_l2, reduce_max, reduce_mean, reduce_sum
from .registry import normalize_axis, register_operator

DEFAULT_EPSILON = 9.999999747378752e-06  # ONNX's default, 1e-5 as a float32


def _get_trailing_axes(x: Value, first_axis: int) -> list[int]:
    return list(range(normalize_axis(first_axis, len(x.shape)), len(x.shape)))


def _get_softmax_axes(builder: Builder, x: Value, axis: int | None) -> list[int]:
    """Return the axes to normalize over. Before opset 13, those are ``axis`` and all later axes."""
    if builder.opset >= 13:
        return [normalize_axis(-1 if axis is None else axis, len(x.shape))]
    return _get_trailing_axes(x, 1 if axis is None else axis)


@register_operator("Softmax")
def lower_softmax(builder: Builder, x: Value, *, axis: int | None = None) -> Value:
    return emit_softmax(builder, x, _get_softmax_axes(builder, x, axis), builder.is_final_node)


def _extract_mask(builder: Builder, x: Value, axes: list[int]) -> tuple[Value, Array | None]:
    """Return ``x`` without a pending additive mask, and which elements are unmasked (None if there is no mask).

    No fixed-point format could span the mask's range. Each masked element is replaced by an unmasked one of its row,
    which preserves the row's maximum.
    """
    if not x.pending_ops or (op := x.pending_ops[-1]).function != "add" or op.table is None:
        return x, None
    is_unmasked = op.table[op.table_index] > MASK_THRESHOLD
    full_mask = np.broadcast_to(is_unmasked, x.shape)
    if is_unmasked.all() or len(axes) > 1 or not full_mask.any(axes[0]).all():
        return x, None
    first_unmasked = full_mask.argmax(axes[0], keepdims=True)

    def replace_masked_elements(elements: Array) -> Array:
        return np.where(full_mask, elements, np.take_along_axis(elements, first_unmasked, axes[0]))

    bias_op = replace(op, table=np.where(op.table > MASK_THRESHOLD, op.table, 0))
    x = replace(x, pending_ops=(*x.pending_ops[:-1], bias_op), source=None)
    return builder.share_operand(x).create_view(replace_masked_elements), is_unmasked


def emit_softmax(builder: Builder, x: Value, axes: list[int], is_final: bool) -> Value:
    """Return the softmax of ``x`` over ``axes``. ``is_final`` states that only postprocessing reads it.

    A masked softmax, and one inside a fixed-point core, is decomposed into other primitives.
    """
    x, is_unmasked = _extract_mask(builder, x, axes)
    if is_unmasked is not None or (builder.precision and not is_final):
        exponentials = builder.apply_op(emit_binary(builder, "sub", x, reduce_max(builder, x, axes)), "exp")
        if is_unmasked is not None:
            exponentials = builder.apply_op(exponentials, "mul", is_unmasked)
        exponentials = builder.materialize_value(exponentials)
        return emit_binary(builder, "div", exponentials, reduce_sum(builder, exponentials, axes))
    axis_order = sorted(x.get_memory_order(), key=lambda axis: axis in axes)
    input_tensor = builder.materialize_layout(builder.materialize_value(x), axis_order)
    tensor = builder.emit_layer(Softmax(math.prod(x.shape[axis] for axis in axes)), [input_tensor], x.index.size)
    return Value(tensor, create_index(x.shape, axis_order))


@register_operator("LogSoftmax")
def lower_log_softmax(builder: Builder, x: Value, *, axis: int | None = None) -> Value:
    """Return ``x - logsumexp(x)`` over ``axis``, subtracting the maximum first to avoid overflow."""
    axes = _get_softmax_axes(builder, x, axis)
    x = builder.materialize_value(x)
    shifted = emit_binary(builder, "sub", x, reduce_max(builder, x, axes))
    total = reduce_sum(builder, builder.apply_op(shifted, "exp"), axes)
    return emit_binary(builder, "sub", shifted, builder.apply_op(total, "log"))


def _reshape_per_channel(values: Array, x: Value) -> Array:
    """Return ``values`` shaped to broadcast along axis 1 of ``x``."""
    if values.shape != x.shape[1:2]:
        raise Error(f"a parameter of shape {values.shape} does not match axis 1 of the input shape {x.shape}.")
    return values.astype(np.float64).reshape(-1, *[1] * (len(x.shape) - 2))


@register_operator("BatchNormalization", note="inference")
def lower_batch_norm(
    builder: Builder,
    x: Value,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = DEFAULT_EPSILON,
    momentum: float = 0.9,  # affects only training
    spatial: int = 1,
    training_mode: int = 0,
) -> Value:
    """Return ``x`` with the normalization appended as per-channel pending ops."""
    require(not training_mode, "training_mode", training_mode, "Export the model for inference.")
    require(spatial or len(x.shape) == 2, "spatial", spatial, "Export the model with opset 9 or later.")
    scale, bias, mean, variance = (_reshape_per_channel(values, x) for values in (scale, bias, mean, variance))
    return builder.apply_ops(x, ("add", -mean), ("mul", scale / np.sqrt(variance + epsilon)), ("add", bias))


def _standardize_value(
    builder: Builder, x: Value, axes: list[int], epsilon: float, subtract_mean: bool = True
) -> Value:
    """Return ``x`` divided by its root mean square over ``axes``, after centering it if ``subtract_mean``."""
    x = builder.materialize_value(x)
    if subtract_mean:
        x = builder.materialize_value(emit_binary(builder, "sub", x, reduce_mean(builder, x, axes)))
    mean_square = reduce_mean(builder, builder.apply_op(x, "square"), axes)
    return emit_binary(builder, "mul", x, builder.apply_ops(mean_square, ("add", epsilon), "sqrt", "reciprocal"))


@register_operator("LayerNormalization", note="without the mean and deviation as outputs")
def lower_layer_norm(
    builder: Builder,
    x: Value,
    scale: Operand,
    bias: Operand | None = None,
    *,
    axis: int = -1,
    epsilon: float = DEFAULT_EPSILON,
    stash_type: int = 1,
) -> Value:
    """Return ``x`` standardized over ``axis`` and all later axes, times ``scale``, plus ``bias``."""
    require(stash_type == 1, "stash_type", stash_type, "Export the model in float32.")
    scaled = emit_binary(builder, "mul", _standardize_value(builder, x, _get_trailing_axes(x, axis), epsilon), scale)
    return scaled if bias is None else emit_binary(builder, "add", scaled, bias)


@register_operator("RMSNormalization")
def lower_rms_norm(
    builder: Builder, x: Value, scale: Operand, *, axis: int = -1, epsilon: float = DEFAULT_EPSILON, stash_type: int = 1
) -> Value:
    """Return ``x`` divided by its root mean square over ``axis`` and all later axes, times ``scale``."""
    require(stash_type == 1, "stash_type", stash_type, "Export the model in float32.")
    normalized = _standardize_value(builder, x, _get_trailing_axes(x, axis), epsilon, subtract_mean=False)
    return emit_binary(builder, "mul", normalized, scale)


@register_operator("InstanceNormalization")
def lower_instance_norm(
    builder: Builder, x: Value, scale: Array, bias: Array, *, epsilon: float = DEFAULT_EPSILON
) -> Value:
    """Return ``x`` standardized over its spatial axes, times ``scale``, plus ``bias``."""
    normalized = _standardize_value(builder, x, list(range(2, len(x.shape))), epsilon)
    return builder.apply_ops(
        normalized, ("mul", _reshape_per_channel(scale, x)), ("add", _reshape_per_channel(bias, x))
    )


@register_operator("LpNormalization")
def lower_lp_norm(builder: Builder, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    """Return ``x`` divided by its ``p``-norm along ``axis``. A zero vector stays zero."""
    require(p in (1, 2), "p", p, "Use 1 or 2.")
    x, axes = builder.materialize_value(x), [normalize_axis(axis, len(x.shape))]
    norm = reduce_l2(builder, x, axes) if p == 2 else reduce_l1(builder, x, axes)
    return emit_binary(builder, "div", x, builder.apply_op(norm, "max", float(np.finfo(np.float32).tiny)))
