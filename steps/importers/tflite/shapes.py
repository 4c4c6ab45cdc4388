"""Converts operators that only select and reorder elements.

The caller reshapes every result to the shape of its output, so no converter needs a final Reshape.
"""

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Literal

import numpy as np

from ...errors import Error, require
from ...ir.types import MAX_ELEMENTS
from .builder import TfliteGraphBuilder, require_dtype
from .flatbuffer import Tensor
from .registry import register_operator

ALL_DTYPES = ("int8", "float32", "uint8", "int32", "int64")
RESHAPE_OPS = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
# The schema's MirrorPadMode, as modes of np.pad.
MIRROR_PAD_MODES: dict[int, Literal["reflect", "symmetric"]] = {0: "reflect", 1: "symmetric"}


def _require_same_quantization(y: Tensor, inputs: Sequence[Tensor]) -> None:
    for x in inputs:
        require_dtype(x, y.dtype)
        actual, expected = (x.scales.tolist(), x.zero_point), (y.scales.tolist(), y.zero_point)
        if y.dtype in ("int8", "uint8") and actual != expected:
            raise Error(
                f"input {x.name!r} and the output differ in scale or zero point: {actual} and {expected}. "
                "Convert the model again."
            )


def _gather_indices(
    builder: TfliteGraphBuilder, x: Tensor | str, shape: tuple[int, ...], indices_by_axis: Sequence[Sequence[int]]
) -> Tensor | str:
    """Return the elements of ``x``, which has ``shape``, at ``indices_by_axis`` along its leading axes."""
    for axis, (size, indices) in enumerate(zip(shape, indices_by_axis, strict=False)):
        if list(indices) != list(range(size)):
            x = builder.Gather(x, list(indices), axis=builder.resolve_axis(axis, len(shape)))
    return x


@register_operator(*RESHAPE_OPS, dtypes=ALL_DTYPES)
def convert_reshape(builder: TfliteGraphBuilder, y: Tensor, x: Tensor) -> Tensor:
    """Return ``x``, which the caller reshapes."""
    require_dtype(x, y.dtype)
    return x


@register_operator("TRANSPOSE", dtypes=ALL_DTYPES)
def convert_transpose(builder: TfliteGraphBuilder, y: Tensor, x: Tensor, permutation: Tensor) -> str:
    """Return ``x`` with its axes in the order ``permutation``."""
    builder.require_independent_samples(permutation.constant_data[0] == 0)
    return builder.Transpose(x, perm=permutation.constant_data.tolist())


@register_operator("CONCATENATION", dtypes=ALL_DTYPES)
def convert_concatenation(builder: TfliteGraphBuilder, y: Tensor, *inputs: Tensor, axis: int = 0) -> str:
    """Return ``inputs`` concatenated along ``axis``."""
    _require_same_quantization(y, inputs)
    return builder.Concat(*inputs, axis=builder.resolve_axis(axis, len(y.shape)))


@register_operator("PACK", dtypes=ALL_DTYPES)
def convert_pack(builder: TfliteGraphBuilder, y: Tensor, *inputs: Tensor, axis: int = 0, values_count: int = 0) -> str:
    """Return ``inputs`` stacked along a new ``axis``."""
    _require_same_quantization(y, inputs)
    axis = builder.resolve_axis(axis, len(y.shape))
    return builder.Concat(*(builder.Unsqueeze(x, [axis]) for x in inputs), axis=axis)


@register_operator("PAD", "PADV2")
def convert_pad(
    builder: TfliteGraphBuilder, y: Tensor, x: Tensor, paddings: Tensor, pad_value: Tensor | None = None
) -> str:
    """Return ``x`` padded by ``paddings`` with ``pad_value``, which defaults to the zero point."""
    builder.require_independent_samples(not paddings.constant_data[0].any())
    value = np.array(y.zero_point, y.dtype) if pad_value is None else pad_value.constant_data.reshape(())
    return builder.Pad(x, paddings.constant_data.T.ravel().tolist(), value)


@register_operator("MIRROR_PAD")
def convert_mirror_pad(
    builder: TfliteGraphBuilder, y: Tensor, x: Tensor, paddings: Tensor, *, mode: int = 0
) -> Tensor | str:
    """Return ``x`` padded by ``paddings`` with its own elements, mirrored at each border."""
    require(mode in MIRROR_PAD_MODES, "mode", mode)
    pads = paddings.constant_data
    require(((pads.T >= 0) & (x.shape >= pads.T)).all(), "paddings", pads, f"The input has shape {x.shape}.")
    indices_by_axis = [
        np.pad(np.arange(size), axis_pads, MIRROR_PAD_MODES[mode]).tolist()
        for size, axis_pads in zip(x.shape, pads.tolist(), strict=True)
    ]
    return _gather_indices(builder, x, x.shape, indices_by_axis)


@register_operator("SLICE", dtypes=ALL_DTYPES)
def convert_slice(builder: TfliteGraphBuilder, y: Tensor, x: Tensor, begin: Tensor, _size: Tensor) -> Tensor | str:
    """Return the block of ``x`` that starts at ``begin`` and has the shape of ``y``."""
    extents = zip(begin.constant_data.tolist(), y.shape, strict=True)
    return _gather_indices(builder, x, x.shape, [range(start, start + size) for start, size in extents])


@register_operator("STRIDED_SLICE", dtypes=ALL_DTYPES, note="without an ellipsis or new axes")
def convert_strided_slice(
    builder: TfliteGraphBuilder,
    y: Tensor,
    x: Tensor,
    begin: Tensor,
    end: Tensor,
    strides: Tensor,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Tensor | str:
    """Return ``x[begin:end:strides]``. Each mask has one bit per axis, which omits a bound or selects one index."""
    indices_by_axis: list[Sequence[int]] = []
    slices = zip(*(operand.constant_data.tolist() for operand in (begin, end, strides)), strict=True)
    for axis, (start, stop, step) in enumerate(slices):
        start = None if begin_mask >> axis & 1 else start
        stop = None if end_mask >> axis & 1 else stop
        indices = range(x.shape[axis])
        indices_by_axis.append([indices[start or 0]] if shrink_axis_mask >> axis & 1 else indices[start:stop:step])
    return _gather_indices(builder, x, x.shape, indices_by_axis)


def _split_axis(builder: TfliteGraphBuilder, x: Tensor, axis: int, sizes: list[int]) -> list[str]:
    offsets = np.cumsum([0, *sizes]).tolist()
    return [builder.Slice(x, [start], [stop], [axis]) for start, stop in pairwise(offsets)]


@register_operator("SPLIT", dtypes=ALL_DTYPES)
def convert_split(
    builder: TfliteGraphBuilder, outputs: list[Tensor], axis: Tensor, x: Tensor, *, num_splits: int = 0
) -> list[str]:
    """Return consecutive slices of ``x`` along ``axis``, with the sizes of ``outputs``."""
    split_axis = builder.resolve_axis(axis.constant_data.item(), len(x.shape))
    return _split_axis(builder, x, split_axis, [y.shape[split_axis] for y in outputs])


@register_operator("SPLIT_V", dtypes=ALL_DTYPES)
def convert_split_v(
    builder: TfliteGraphBuilder, outputs: list[Tensor], x: Tensor, _sizes: Tensor, axis: Tensor, *, num_splits: int = 0
) -> list[str]:
    return convert_split(builder, outputs, axis, x)


@register_operator("UNPACK", dtypes=ALL_DTYPES)
def convert_unpack(
    builder: TfliteGraphBuilder, outputs: list[Tensor], x: Tensor, *, axis: int = 0, num: int = 0
) -> list[str]:
    return _split_axis(builder, x, builder.resolve_axis(axis, len(x.shape)), [1] * len(outputs))


@register_operator("RESIZE_NEAREST_NEIGHBOR")
def convert_resize_nearest_neighbor(
    builder: TfliteGraphBuilder,
    y: Tensor,
    x: Tensor,
    _size: Tensor,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Tensor | str:
    """Return ``x`` resized to the shape of ``y``. Source coordinates are computed in float32, as in TFLite Micro."""
    indices_by_axis: list[Sequence[int]] = [range(x.shape[0])]
    for input_size, output_size in zip(x.shape[1:3], y.shape[1:3], strict=True):
        require(output_size <= MAX_ELEMENTS, "size", output_size)
        if align_corners and output_size > 1:
            scale = np.float32(input_size - 1) / np.float32(output_size - 1)
        else:
            scale = np.float32(input_size) / np.float32(output_size)
        centers = np.arange(output_size, dtype=np.float32) + np.float32(0.5 if half_pixel_centers else 0)
        coordinates = (centers * scale).astype(np.float64)
        indices = np.floor(coordinates + 0.5 if align_corners else coordinates)
        indices_by_axis.append(np.minimum(indices, input_size - 1).astype(int).tolist())
    return _gather_indices(builder, x, x.shape, indices_by_axis)


@register_operator("DEPTH_TO_SPACE")
def convert_depth_to_space(builder: TfliteGraphBuilder, y: Tensor, x: Tensor, *, block_size: int = 0) -> str:
    """Return ``x`` with the channels of each pixel rearranged into a square block of ``block_size``."""
    blocks = builder.Reshape(x, [-1, *x.shape[1:3], block_size, block_size, y.shape[3]])
    return builder.Transpose(blocks, perm=[0, 1, 3, 2, 4, 5])


@register_operator("SPACE_TO_DEPTH")
def convert_space_to_depth(builder: TfliteGraphBuilder, y: Tensor, x: Tensor, *, block_size: int = 0) -> str:
    """Return ``x`` with each square block of ``block_size`` rearranged into the channels of one pixel."""
    blocks = builder.Reshape(x, [-1, y.shape[1], block_size, y.shape[2], block_size, x.shape[3]])
    return builder.Transpose(blocks, perm=[0, 1, 3, 2, 4, 5])


@register_operator("SPACE_TO_BATCH_ND")
def convert_space_to_batch(
    builder: TfliteGraphBuilder, y: Tensor, x: Tensor, block_shape: Tensor, paddings: Tensor
) -> str:
    """Return ``x`` padded by ``paddings``, with the positions within each block moved to axis 0.

    TFLite's converter expresses some dilated convolutions with this operator and its inverse.
    """
    builder.require_independent_samples(False)
    block_sizes, rank = block_shape.constant_data.tolist(), len(block_shape.constant_data)
    pads = np.pad(paddings.constant_data, ((1, 1), (0, 0))).T.ravel().tolist()
    padded = builder.Pad(x, pads, np.array(y.zero_point, y.dtype))
    split_sizes = chain.from_iterable(zip(y.shape[1:-1], block_sizes, strict=True))
    blocks = builder.Reshape(padded, [x.shape[0], *split_sizes, -1])
    return builder.Transpose(blocks, perm=[*range(2, 2 * rank + 1, 2), 0, *range(1, 2 * rank + 2, 2)])


@register_operator("BATCH_TO_SPACE_ND")
def convert_batch_to_space(
    builder: TfliteGraphBuilder, y: Tensor, x: Tensor, block_shape: Tensor, crops: Tensor
) -> Tensor | str:
    """Return ``x`` with axis 0 interleaved into spatial blocks of ``block_shape``, cropped by ``crops``."""
    builder.require_independent_samples(False)
    block_sizes, rank = block_shape.constant_data.tolist(), len(block_shape.constant_data)
    permutation = [rank, *chain.from_iterable((rank + 1 + axis, axis) for axis in range(rank)), 2 * rank + 1]
    spatial_shape = [size * block_size for size, block_size in zip(x.shape[1:-1], block_sizes, strict=True)]
    uncropped_shape = y.shape[0], *spatial_shape, x.shape[-1]
    blocks = builder.Reshape(x, [*block_sizes, y.shape[0], *x.shape[1:]])
    uncropped = builder.Reshape(builder.Transpose(blocks, perm=permutation), list(uncropped_shape))
    extents = zip([0, *crops.constant_data[:, 0].tolist()], y.shape, strict=False)
    return _gather_indices(builder, uncropped, uncropped_shape, [range(start, start + size) for start, size in extents])
