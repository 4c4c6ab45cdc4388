"""Constants, and operators that only select and permute elements. Most emit no layer, and only change an index."""

import math
from itertools import pairwise
from typing import Any, cast

import numpy as np

from ...errors import Error, require
from ...ir.arrays import Array
from ...ir.types import MAX_CONSTANT_ELEMENTS
from ..assemble import assemble_tensor
from ..builder import Builder
from ..values import Constant, Operand, QuantizedConstant, Value, broadcast_operand, require_size, reshape_operand
from .registry import normalize_axis, register_operator


@register_operator("Constant")
def lower_constant(
    builder: Builder,
    *,
    value: Array | None = None,
    value_float: Array | None = None,
    value_floats: Array | None = None,
    value_int: Array | None = None,
    value_ints: Array | None = None,
) -> Constant:
    """Return the value of the one attribute that the node sets."""
    attributes = (
        (value, None),
        (value_float, np.float32),
        (value_floats, np.float32),
        (value_int, np.int64),
        (value_ints, np.int64),
    )
    (array,) = (np.asarray(attribute, dtype) for attribute, dtype in attributes if attribute is not None)
    return Constant(array)


@register_operator("ConstantOfShape")
def lower_constant_of_shape(builder: Builder, shape: list[int], *, value: Array | None = None) -> Constant:
    require_size(shape, MAX_CONSTANT_ELEMENTS)
    return Constant(np.broadcast_to(np.zeros((), np.float32) if value is None else value.reshape(()), shape))


@register_operator("Range", note="constant inputs")
def lower_range(builder: Builder, start: Array, limit: Array, delta: Array) -> Constant:
    """Return the numbers from ``start`` up to but excluding ``limit``, in steps of ``delta``."""
    length = max(math.ceil((limit.item() - start.item()) / delta.item()), 0)
    require_size([length])
    return Constant((start.item() + np.arange(length) * delta.item()).astype(start.dtype))


@register_operator("Shape")
def lower_shape(builder: Builder, x: Operand, *, start: int = 0, end: int | None = None) -> Constant:
    return Constant(np.array(x.shape[start:end], np.int64))


@register_operator("Size")
def lower_size(builder: Builder, x: Operand) -> Constant:
    return Constant(np.array(math.prod(x.shape), np.int64))


@register_operator("Reshape")
def lower_reshape(builder: Builder, x: Operand, shape: list[int], *, allowzero: int = 0) -> Operand:
    """Return a view of ``x`` with ``shape``, in which 0 copies the input's size unless ``allowzero`` is set."""
    output_shape = [x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(shape)]
    require(min(output_shape, default=0) >= -1, "shape", shape, "Each size must be at least -1.")
    return reshape_operand(x, output_shape)


@register_operator("Flatten")
def lower_flatten(builder: Builder, x: Operand, *, axis: int = 1) -> Operand:
    require(abs(axis) <= len(x.shape), "axis", axis, f"The tensor has rank {len(x.shape)}.")
    return reshape_operand(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@register_operator("Squeeze")
def lower_squeeze(builder: Builder, x: Operand, axes: list[int] | None = None) -> Operand:
    """Return ``x`` without ``axes``, which default to all axes of size 1 except a dynamic batch axis."""
    if not axes and isinstance(x, Value) and builder.is_batched:  # the batch size is 1 only during lowering
        unit_axes = tuple(axis for axis, size in enumerate(x.shape) if size == 1 and axis > 0)
        return x.create_view(lambda elements: elements.squeeze(unit_axes))
    return x.create_view(lambda elements: elements.squeeze(tuple(axes) if axes else None))


@register_operator("Unsqueeze")
def lower_unsqueeze(builder: Builder, x: Operand, axes: list[int]) -> Operand:
    return x.create_view(lambda elements: np.expand_dims(elements, tuple(axes)))


@register_operator("Transpose")
def lower_transpose(builder: Builder, x: Operand, *, perm: list[int] | None = None) -> Operand:
    return x.create_view(lambda elements: elements.transpose(perm))


@register_operator("Slice")
def lower_slice(
    builder: Builder,
    x: Operand,
    starts: list[int],
    ends: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Operand:
    """Return a view of ``x`` from ``starts`` to ``ends`` along ``axes``."""
    slices = [slice(None)] * len(x.shape)
    axes, steps = axes or list(range(len(starts))), steps or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        # Unlike Python, ONNX clamps a start before the first element to that element even if the step is negative.
        slices[normalize_axis(axis, len(slices))] = slice(max(start, -x.shape[axis]), end, step)
    return x.create_view(lambda elements: elements[tuple(slices)])


@register_operator("Split")
def lower_split(
    builder: Builder, x: Operand, split: list[int] | None = None, *, axis: int = 0, num_outputs: int = 0
) -> list[Operand]:
    """Return consecutive slices of ``x`` along ``axis``, with the sizes in ``split`` or else with equal sizes."""
    size, output_count = x.shape[axis], len(builder.is_output_used)
    require(num_outputs in (0, output_count), "num_outputs", num_outputs, f"The node has {output_count} outputs.")
    offsets = np.cumsum([0, *(split or [-(-size // output_count)] * output_count)]).tolist()
    is_valid = not split or (offsets[-1] == size and min(split) >= 0)
    require(is_valid, "split", split, f"The sizes must be non-negative and sum to {size}.")
    return [lower_slice(builder, x, [start], [end], [axis]) for start, end in pairwise(offsets)]


@register_operator("Gather", note="constant indices")
def lower_gather(builder: Builder, x: Operand, indices: Array, *, axis: int = 0) -> Operand:
    """Return a view of ``x`` at ``indices`` along ``axis``."""
    axis = normalize_axis(axis, len(x.shape))
    require_size([*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]], x.max_elements)
    return x.create_view(lambda elements: elements.take(indices, axis))


@register_operator("Expand")
def lower_expand(builder: Builder, x: Operand, shape: list[int]) -> Operand:
    return broadcast_operand(x, np.broadcast_shapes(x.shape, tuple(shape)))


@register_operator("Tile")
def lower_tile(builder: Builder, x: Operand, repeats: list[int]) -> Operand:
    require_size([size * repeat_count for size, repeat_count in zip(x.shape, repeats, strict=True)], x.max_elements)
    return x.create_view(lambda elements: np.tile(elements, repeats))


@register_operator("DepthToSpace")
def lower_depth_to_space(builder: Builder, x: Operand, *, blocksize: int, mode: str = "DCR") -> Operand:
    """Return a view of ``x`` with channels moved into spatial blocks of ``blocksize`` by ``blocksize``."""
    require(mode in ("DCR", "CRD"), "mode", mode, "Use 'DCR' or 'CRD'.")
    batch_size, _, height, width = x.shape
    if mode == "DCR":
        channel_shape, perm = (blocksize, blocksize, -1), [0, 3, 4, 1, 5, 2]
    else:
        channel_shape, perm = (-1, blocksize, blocksize), [0, 1, 4, 2, 5, 3]
    blocks = lower_transpose(builder, reshape_operand(x, (batch_size, *channel_shape, height, width)), perm=perm)
    return lower_reshape(builder, blocks, [batch_size, -1, height * blocksize, width * blocksize])


@register_operator("SpaceToDepth")
def lower_space_to_depth(builder: Builder, x: Operand, *, blocksize: int, mode: str = "DCR") -> Operand:
    """Return a view of ``x`` with spatial blocks of ``blocksize`` by ``blocksize`` moved into channels."""
    require(mode in ("DCR", "CRD"), "mode", mode, "Use 'DCR' or 'CRD'.")
    perm = [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]
    batch_size, channel_count, height, width = x.shape
    row_count, column_count = height // blocksize, width // blocksize
    blocks = lower_reshape(builder, x, [batch_size, channel_count, row_count, blocksize, column_count, blocksize])
    return lower_reshape(
        builder, lower_transpose(builder, blocks, perm=perm), [batch_size, -1, row_count, column_count]
    )


@register_operator("Concat")
def lower_concat(builder: Builder, *operands: Operand, axis: int) -> Operand:
    """Return ``operands`` concatenated along ``axis``. Constants of one quantized type stay quantized."""
    require_size([sum(math.prod(x.shape) for x in operands)], min(x.max_elements for x in operands))
    constants = [x for x in operands if isinstance(x, Constant)]
    if len(constants) < len(operands):
        return assemble_tensor(builder, operands, lambda arrays: np.concatenate(arrays, axis))
    array = np.concatenate([x.array for x in constants], axis)
    quantized = [x.quantized for x in constants if x.quantized]
    if len(quantized) < len(constants) or len({x.type for x in quantized}) != 1:
        return Constant(array)
    integers = np.concatenate([x.integers for x in quantized], axis)
    scale = np.concatenate([np.broadcast_to(x.scale, x.integers.shape) for x in quantized], axis)
    return Constant(array, QuantizedConstant(integers, scale, quantized[0].type))


@register_operator("Pad")
def lower_pad(
    builder: Builder,
    x: Operand,
    pads: list[int],
    value: float = 0.0,
    axes: list[int] | None = None,
    *,
    mode: str = "constant",
) -> Operand:
    """Return ``x`` padded by ``pads`` along ``axes``, or cropped where they are negative."""
    require(mode in ("constant", "edge", "reflect", "wrap"), "mode", mode, "Use constant, edge, reflect or wrap.")
    axes = axes or list(range(len(x.shape)))
    if len(pads) != 2 * len(axes):
        raise Error(f"pads={pads} must have 2 integers for each of {len(axes)} axes.")
    widths = [(0, 0)] * len(x.shape)
    for axis, pad_before, pad_after in zip(axes, pads, pads[len(axes) :], strict=False):
        widths[normalize_axis(axis, len(widths))] = pad_before, pad_after
    crop = tuple(slice(max(-pad_before, 0), pad_after if pad_after < 0 else None) for pad_before, pad_after in widths)
    x = x.create_view(lambda elements: elements[crop])
    widths = [(max(pad_before, 0), max(pad_after, 0)) for pad_before, pad_after in widths]
    require_size([size + sum(width) for size, width in zip(x.shape, widths, strict=True)], x.max_elements)
    if mode != "constant" or not np.any(widths):
        return x.create_view(lambda elements: np.pad(elements, widths, cast(Any, mode)))
    if isinstance(x, Constant):
        return Constant(np.pad(x.array, widths, constant_values=value))
    operands: list[Operand] = [x, Constant(np.array(value))]
    return assemble_tensor(builder, operands, lambda arrays: np.pad(arrays[0], widths, constant_values=arrays[1]))
