"""Converts dense, merging, normalization and reshaping layers."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from string import ascii_letters
from typing import Any

import numpy as np

from ...errors import require
from ...ir.arrays import Array
from .activations import apply_activation
from .builder import KerasGraphBuilder, Tensor, as_list
from .quantizers import apply_quantizer
from .registry import register_layer

MERGE_OP_TYPES = {
    "Add": "Add",
    "Average": "Add",
    "Subtract": "Sub",
    "Multiply": "Mul",
    "Maximum": "Max",
    "Minimum": "Min",
}


@register_layer("Dropout", "AlphaDropout", "GaussianDropout", "GaussianNoise", "SpatialDropout1D", "SpatialDropout2D")
@register_layer("Identity", "ActivityRegularization")
def convert_identity(builder: KerasGraphBuilder, x: Tensor, *, training: bool | None = None, **_config: Any) -> Tensor:
    """Return ``x``: these layers have no effect unless ``training`` is set."""
    require(not training, "training", training)
    return x


@register_layer("Dense", "QDense")
def convert_dense(
    builder: KerasGraphBuilder,
    x: Tensor,
    *,
    units: int,
    activation: Any = None,
    use_bias: bool = True,
    kernel_quantizer: Any = None,
    bias_quantizer: Any = None,
) -> Tensor:
    """Return ``activation(x @ kernel + bias)``, with ``units`` output features."""
    y = x @ apply_quantizer(builder, builder.read_weights(x.shape[-1], units), kernel_quantizer, is_kernel=True)
    if use_bias:
        y += apply_quantizer(builder, builder.read_weights(units), bias_quantizer)
    return apply_activation(builder, y, activation)


@register_layer("EinsumDense")
def convert_einsum_dense(
    builder: KerasGraphBuilder,
    x: Tensor,
    *,
    equation: str,
    output_shape: Any,
    activation: Any = None,
    bias_axes: str | None = None,
) -> Tensor:
    """Return ``activation(einsum(equation, x, kernel) + bias)``."""
    input_term, kernel_term, output_term = equation.replace("->", ",").replace(" ", "").split(",")
    unused_labels = [letter for letter in ascii_letters if letter not in equation]
    ellipsis_labels = "".join(unused_labels[: len(x.shape) - len(input_term) + len("...")])
    input_term, output_term = input_term.replace("...", ellipsis_labels), output_term.replace("...", ellipsis_labels)
    explicit_labels = [label for label in output_term if label in equation]
    output_sizes = as_list(output_shape)
    sizes = dict(zip(explicit_labels[-len(output_sizes) :], output_sizes, strict=True))
    sizes |= dict(zip(input_term, x.shape, strict=True))
    kernel = builder.read_weights(*(sizes[label] for label in kernel_term))
    y = builder.Einsum(x, kernel, equation=f"{input_term},{kernel_term}->{output_term}")
    if bias_axes:
        first_bias_axis = min(map(output_term.index, bias_axes))
        y += builder.read_weights(
            *(sizes[label] if label in bias_axes else 1 for label in output_term[first_bias_axis:])
        )
    return apply_activation(builder, y, activation)


@register_layer(*MERGE_OP_TYPES)
def convert_merge(builder: KerasGraphBuilder, inputs: list[Tensor]) -> Tensor:
    """Return the elementwise combination of ``inputs``. One of lower rank gains axes after the batch axis."""
    rank = max(len(x.shape) for x in inputs)
    aligned_inputs = (
        x.reshape_samples(*[1] * (rank - len(x.shape)), *x.shape[1:]) if len(x.shape) < rank else x for x in inputs
    )
    y = reduce(partial(builder.apply_operator, MERGE_OP_TYPES[builder.class_name]), aligned_inputs)
    return builder.Div(y, float(len(inputs))) if builder.class_name == "Average" else y


@register_layer("Concatenate")
def convert_concatenate(builder: KerasGraphBuilder, inputs: list[Tensor], axis: int = -1) -> Tensor:
    return builder.Concat(*inputs, axis=inputs[0].resolve_axis(axis))


@register_layer("UnitNormalization")
def convert_unit_norm(builder: KerasGraphBuilder, x: Tensor, *, axis: int | list[int] = -1) -> Tensor:
    return builder.Div(x, builder.Sqrt(builder.Max(builder.ReduceSumSquare(x, x.resolve_axes(axis)), 1e-12)))


@register_layer("Dot")
def convert_dot(
    builder: KerasGraphBuilder, inputs: list[Tensor], *, axes: int | list[int], normalize: bool = False
) -> Tensor:
    """Return the dot product of two ``inputs`` along ``axes``, or with ``normalize`` their cosine similarity."""
    left, right = inputs
    left_axis, right_axis = axes if isinstance(axes, list) else (axes, axes)
    left_axis, right_axis = left.resolve_axis(left_axis), right.resolve_axis(right_axis)
    require(max(len(x.shape) for x in inputs) <= 3, "inputs", inputs, "Reshape them to at most three axes.")
    left = (convert_unit_norm(builder, left, axis=left_axis) if normalize else left).move_axis(left_axis, -1)
    right = (convert_unit_norm(builder, right, axis=right_axis) if normalize else right).move_axis(right_axis, 1)
    row_shape, reduction_size, column_shape = left.shape[1:-1], left.shape[-1], right.shape[2:]
    left_matrix = left.reshape_samples(math.prod(row_shape), reduction_size)
    right_matrix = right.reshape_samples(reduction_size, math.prod(column_shape))
    return (left_matrix @ right_matrix).reshape_samples(*(row_shape + column_shape or (1,)))


@register_layer("Flatten")
def convert_flatten(builder: KerasGraphBuilder, x: Tensor, *, data_format: str | None = None) -> Tensor:
    return (x.move_axis(1, -1) if data_format == "channels_first" else x).reshape_samples(math.prod(x.shape[1:]))


@register_layer("Reshape")
def convert_reshape(builder: KerasGraphBuilder, x: Tensor, *, target_shape: list[int]) -> Tensor:
    """Return ``x`` with each sample reshaped to ``target_shape``, in which numpy resolves a size of -1."""
    return x.reshape_samples(*np.broadcast_to(0, x.shape[1:]).reshape(target_shape).shape)


@register_layer("Permute")
def convert_permute(builder: KerasGraphBuilder, x: Tensor, *, dims: list[int]) -> Tensor:
    return builder.Transpose(x, perm=[0, *dims])


@register_layer("RepeatVector")
def convert_repeat_vector(builder: KerasGraphBuilder, x: Tensor, *, n: int) -> Tensor:
    return builder.Tile(x.reshape_samples(1, x.shape[1]), [1, n, 1])


@register_layer("Rescaling")
def convert_rescaling(builder: KerasGraphBuilder, x: Tensor, *, scale: Any, offset: Any = 0.0) -> Tensor:
    return x * np.asarray(scale, np.float32) + np.asarray(offset, np.float32)


def _get_broadcast_shape(x: Tensor, axes: Sequence[int]) -> list[int]:
    """Return the shape of ``x`` with every axis that is not in ``axes`` set to 1."""
    return [size if axis in axes else 1 for axis, size in enumerate(x.shape)]


def _read_broadcast_weights(builder: KerasGraphBuilder, x: Tensor, axes: Sequence[int]) -> Array:
    """Return the next weight array, which spans ``axes`` of ``x``, reshaped to broadcast against ``x``."""
    return builder.read_weights(*(x.shape[axis] for axis in axes)).reshape(_get_broadcast_shape(x, axes))


@register_layer("Normalization")
def convert_normalization(
    builder: KerasGraphBuilder,
    x: Tensor,
    *,
    axis: Any = -1,
    mean: Any = None,
    variance: Any = None,
    invert: bool = False,
) -> Tensor:
    """Return ``(x - mean) / sqrt(variance)`` or its inverse. If ``mean`` is None, both statistics are weights."""
    axes = [] if axis is None else x.resolve_axes(axis)
    if mean is None:
        mean, variance = _read_broadcast_weights(builder, x, axes), _read_broadcast_weights(builder, x, axes)
    else:
        shape = _get_broadcast_shape(x, axes)
        mean, variance = (np.reshape(value, shape if np.size(value) > 1 else ()) for value in (mean, variance))
    mean, deviation = np.float32(mean), np.maximum(np.sqrt(np.float32(variance)), 1e-7)
    return x * deviation + mean if invert else builder.Div(x - mean, deviation)


@register_layer("BatchNormalization", "QBatchNormalization")
def convert_batch_norm(
    builder: KerasGraphBuilder,
    x: Tensor,
    *,
    axis: int | list[int] = -1,
    epsilon: float = 1e-3,
    center: bool = True,
    scale: bool = True,
    synchronized: bool = False,
    gamma_quantizer: Any = None,
    beta_quantizer: Any = None,
    mean_quantizer: Any = None,
    variance_quantizer: Any = None,
) -> Tensor:
    """Return ``x`` normalized along ``axis`` with the stored moving mean and variance."""
    axes = x.resolve_axes(axis)
    require(len(axes) == 1, "axis", axis, "Normalize one axis.")
    channel_axis, channel_count = axes[0], x.shape[axes[0]]

    def read_parameter(quantizer: Any, is_kernel: bool = False) -> Tensor:
        return apply_quantizer(builder, builder.read_weights(channel_count), quantizer, is_kernel=is_kernel)

    gamma = read_parameter(gamma_quantizer, is_kernel=True) if scale else np.ones(channel_count)
    beta = read_parameter(beta_quantizer) if center else np.zeros(channel_count)
    mean, variance = read_parameter(mean_quantizer), read_parameter(variance_quantizer, is_kernel=True)
    y = builder.BatchNormalization(x.move_axis(channel_axis, 1), gamma, beta, mean, variance, epsilon=epsilon)
    return y.move_axis(1, channel_axis)


def _divide_by_rms(builder: KerasGraphBuilder, x: Tensor, axes: list[int], epsilon: float) -> Tensor:
    return x * builder.Reciprocal(builder.Sqrt(builder.ReduceMean(x * x, axes) + epsilon))


def _standardize_axes(builder: KerasGraphBuilder, x: Tensor, axes: list[int], epsilon: float) -> Tensor:
    """Return ``x`` with zero mean and unit variance over ``axes``."""
    return _divide_by_rms(builder, x - builder.ReduceMean(x, axes), axes, epsilon)


def _apply_affine_weights(builder: KerasGraphBuilder, x: Tensor, axes: list[int], scale: bool, center: bool) -> Tensor:
    """Return ``x`` times the trained gamma if ``scale`` is set, plus the trained beta if ``center`` is set."""
    if scale:
        x *= _read_broadcast_weights(builder, x, axes)
    if center:
        x += _read_broadcast_weights(builder, x, axes)
    return x


@register_layer("LayerNormalization")
def convert_layer_norm(
    builder: KerasGraphBuilder,
    x: Tensor,
    *,
    axis: Any = -1,
    epsilon: float = 1e-3,
    center: bool = True,
    scale: bool = True,
) -> Tensor:
    """Return ``x`` standardized over ``axis``, then scaled and shifted by the trained weights."""
    axes = x.resolve_axes(axis)
    return _apply_affine_weights(builder, _standardize_axes(builder, x, axes, epsilon), axes, scale, center)


@register_layer("RMSNormalization")
def convert_rms_norm(builder: KerasGraphBuilder, x: Tensor, *, axis: Any = -1, epsilon: float = 1e-6) -> Tensor:
    """Return ``x`` divided by its root mean square over ``axis``, then scaled by the trained weights."""
    axes = x.resolve_axes(axis)
    return _apply_affine_weights(builder, _divide_by_rms(builder, x, axes, epsilon), axes, scale=True, center=False)


@register_layer("GroupNormalization")
def convert_group_norm(
    builder: KerasGraphBuilder,
    x: Tensor,
    *,
    groups: int,
    axis: int = -1,
    epsilon: float = 1e-3,
    center: bool = True,
    scale: bool = True,
) -> Tensor:
    """Return ``x`` standardized within each of ``groups`` groups of channels; -1 means one group per channel."""
    channel_axis = x.resolve_axis(axis)
    channels_last = x.move_axis(channel_axis, -1)
    *spatial_shape, channel_count = channels_last.shape[1:]
    group_count = channel_count if groups == -1 else groups
    grouped = channels_last.reshape_samples(math.prod(spatial_shape), group_count, channel_count // group_count)
    y = _standardize_axes(builder, grouped, [1, 3], epsilon).reshape_samples(*spatial_shape, channel_count)
    return _apply_affine_weights(builder, y.move_axis(-1, channel_axis), [channel_axis], scale, center)
