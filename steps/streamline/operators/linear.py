"""Dense layers, convolutions and matrix products."""

import math
from typing import assert_never

import numpy as np

from ...errors import Error, require
from ...ir.arrays import Array
from ...ir.layers import Window
from ..arithmetic import emit_binary, emit_product
from ..assemble import assemble_tensor
from ..builder import Builder
from ..values import AnyOperand, Constant, Operand, Value, broadcast_operand, require_size, reshape_operand
from ..windows import emit_matvec
from .geometry import AUTO_PAD_MODES, compute_window_axes, from_image, get_axis_attribute, get_spatial_shape, to_image
from .registry import register_operator


def _transpose_matrix(x: AnyOperand) -> AnyOperand:
    return x.create_view(lambda elements: elements.swapaxes(-1, -2))


def _emit_dense(builder: Builder, x: Value, weights: Constant, bias: Constant | None = None) -> Value:
    """Return ``x @ weights + bias``. Leading axes of ``weights`` become the groups of one MatVec."""
    input_size, output_size = weights.shape[-2:]
    if x.shape[-1] != input_size:
        raise Error(
            f"the input shape {x.shape} does not fit the weight shape {weights.shape}: the inner dimensions differ. "
            "Axis 0 must be the batch axis."
        )
    batch_shape = np.broadcast_shapes(x.shape[:-2], weights.shape[:-2])
    shape = (*batch_shape, x.shape[-2], output_size)
    group_count = 1 if math.prod(weights.shape[:-2]) == 1 else math.prod(batch_shape)
    if group_count > 1:
        weights = broadcast_operand(weights, (*batch_shape, input_size, output_size))
    image = broadcast_operand(x, (*batch_shape, *x.shape[-2:])).create_view(
        lambda elements: elements.reshape(group_count, -1, input_size).swapaxes(0, 1)
    )
    image = reshape_operand(image, (1, -1, group_count * input_size))
    weights = reshape_operand(_transpose_matrix(weights), (-1, 1, 1, input_size))
    offsets = image.index[0, 0]
    if group_count == 1 and (np.diff(offsets) < 0).any():  # as after a Flatten: permute the weights, not the data
        order = np.argsort(offsets, kind="stable")
        image = image.create_view(lambda elements: elements[..., order])
        weights = weights.create_view(lambda elements: elements[..., order])
    result = emit_matvec(builder, image, Window.from_vectors(*image.shape[1:]), weights, bias)
    return result.create_view(
        lambda elements: elements.reshape(-1, group_count, output_size).swapaxes(0, 1).reshape(shape)
    )


def _multiply_matrices(builder: Builder, left: Operand, right: Operand) -> Operand:
    """Return ``left @ right`` for operands of rank 2 or more."""
    if isinstance(left, Value):
        return emit_product(builder, left, right) if isinstance(right, Value) else _emit_dense(builder, left, right)
    match right:
        case Value():
            return _transpose_matrix(_emit_dense(builder, _transpose_matrix(right), _transpose_matrix(left)))
        case Constant():
            require_size([math.prod(left.shape[:-1]), math.prod(right.shape) // right.shape[-2]], left.max_elements)
            return Constant(left.array @ right.array)
        case _:
            assert_never(right)


@register_operator("MatMul")
def lower_matmul(builder: Builder, left: Operand, right: Operand) -> Operand:
    """Return ``left @ right``, with numpy's rules for vectors and for broadcasting."""
    if left.dtype.kind != "f":
        raise Error(f"matrix products of {left.dtype} tensors are not supported. Cast the inputs to float32 first.")
    added_axes = []
    if len(left.shape) == 1:
        left = reshape_operand(left, (1, -1))
        added_axes.append(-2)
    if len(right.shape) == 1:
        right = reshape_operand(right, (-1, 1))
        added_axes.append(-1)
    return _multiply_matrices(builder, left, right).create_view(lambda elements: elements.squeeze(tuple(added_axes)))


@register_operator("Gemm")
def lower_gemm(
    builder: Builder,
    left: Operand,
    right: Operand,
    addend: Operand | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Operand:
    """Return ``alpha * left @ right + beta * addend``, after the transposes that ``transA`` and ``transB`` select."""
    if len(left.shape) != 2 or len(right.shape) != 2:
        raise Error(f"the operands have shapes {left.shape} and {right.shape}, but both must have rank 2.")
    left = _transpose_matrix(left) if transA else left
    right = _transpose_matrix(right) if transB else right
    if addend is not None and beta != 1:
        addend = builder.apply_op(addend, "mul", beta)
    is_bias = isinstance(addend, Constant) and addend.shape in (right.shape[1:], (1, right.shape[1])) and alpha == 1
    if isinstance(left, Value) and isinstance(right, Constant) and isinstance(addend, Constant) and is_bias:
        return _emit_dense(builder, left, right, addend)
    result = lower_matmul(builder, left, right)
    if alpha != 1:
        result = builder.apply_op(result, "mul", alpha)
    return result if addend is None else emit_binary(builder, "add", result, addend)


@register_operator("Conv", note="1D and 2D, constant weights")
def lower_conv(
    builder: Builder,
    x: Value,
    weights: Constant,
    bias: Constant | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Value:
    """Return the convolution of ``x`` as one MatVec. Several images along axis 0 become additional groups."""
    sizes, (output_channels, group_size, *kernel) = get_spatial_shape(x), weights.shape
    require(kernel_shape in (None, kernel), "kernel_shape", kernel_shape, f"The weights' kernel shape is {kernel}.")
    if group < 1 or group_size * group != x.shape[1] or output_channels % group:
        raise Error(f"the weight shape {weights.shape} with group={group} does not match the input shape {x.shape}.")
    axes = compute_window_axes(sizes, kernel, strides, dilations, pads, auto_pad)
    image, window = to_image(x, [axis for axis, _ in axes])
    image_count = x.shape[0]
    require_size([image_count, *weights.shape], weights.max_elements)
    weights = weights.create_view(
        lambda elements: elements.reshape(output_channels, group_size, -1, kernel[-1]).transpose(0, 2, 3, 1)
    )
    if image_count > 1:
        weights = weights.create_view(lambda elements: np.tile(elements, (image_count, 1, 1, 1)))
        if bias is not None:
            bias = bias.create_view(lambda elements: np.tile(elements, image_count))
    return from_image(emit_matvec(builder, image, window, weights, bias), x)


@register_operator("ConvTranspose", note="1D and 2D, constant weights")
def lower_conv_transpose(
    builder: Builder,
    x: Value,
    weights: Constant,
    bias: Constant | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Value:
    """Return a convolution with the flipped kernel, over ``x`` with zeros inserted between its elements."""
    sizes, (input_channels, group_outputs, *kernel) = np.array(get_spatial_shape(x)), weights.shape
    rank = len(sizes)
    require(auto_pad in AUTO_PAD_MODES, "auto_pad", auto_pad, f"Use one of {', '.join(AUTO_PAD_MODES)}.")
    steps = np.array(get_axis_attribute("strides", strides, rank))
    halo = (np.array(kernel) - 1) * get_axis_attribute("dilations", dilations, rank)
    full_sizes = (sizes - 1) * steps + halo + 1 + get_axis_attribute("output_padding", output_padding, rank, minimum=0)
    crop_before, crop_after = np.reshape(get_axis_attribute("pads", pads, 2 * rank, minimum=0), (2, rank))
    if output_shape or auto_pad.startswith("SAME"):
        total_crop = full_sizes - (output_shape[-rank:] if output_shape else sizes * steps)
        crop_before = np.maximum(total_crop // 2 if auto_pad == "SAME_UPPER" else total_crop - total_crop // 2, 0)
        crop_after = total_crop - crop_before
    dilated_sizes = (full_sizes - crop_before - crop_after + halo).tolist()
    require_size([*x.shape[:2], *dilated_sizes])
    read_indices = [np.arange(size) for size in x.shape[:2]]
    write_indices = read_indices.copy()
    for axis in range(rank):
        positions = halo[axis] - crop_before[axis] + np.arange(sizes[axis]) * steps[axis]
        is_in_bounds = (positions >= 0) & (positions < dilated_sizes[axis])
        read_indices.append(np.flatnonzero(is_in_bounds))
        write_indices.append(positions[is_in_bounds])

    def insert_zeros(arrays: list[Array]) -> Array:
        elements, zero = arrays
        result = np.full((*x.shape[:2], *dilated_sizes), zero)
        result[np.ix_(*write_indices)] = elements[np.ix_(*read_indices)]
        return result

    def flip_kernel(elements: Array) -> Array:
        grouped = elements.reshape(group, input_channels // group, group_outputs, *kernel).swapaxes(1, 2)
        return np.flip(grouped.reshape(group * group_outputs, -1, *kernel), tuple(range(2, 2 + rank)))

    dilated = assemble_tensor(builder, [x, Constant(np.zeros(()))], insert_zeros)
    flipped = weights.create_view(flip_kernel)
    return lower_conv(builder, dilated, flipped, bias, dilations=dilations, group=group, kernel_shape=kernel_shape)
