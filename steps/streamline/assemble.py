"""Emits a tensor that is assembled from several operands: concatenation, padding and zero insertion."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ..errors import Error
from ..ir.arrays import Array
from ..ir.layers import Rearrange
from ..ir.strided_copy import infer_strided_copy
from .builder import Builder, quantize_exactly
from .values import FLOAT32, AffineMap, Constant, Operand, Value, create_index, require_size

Combine = Callable[[list[Array]], Array]  # arranges the elements of several arrays, independently of their values


def assemble_tensor(builder: Builder, operands: Sequence[Operand], combine: Combine) -> Value:
    """Return ``combine(operands)`` as one Rearrange layer. At least one of ``operands`` must be a value."""
    first_value = next(x for x in operands if isinstance(x, Value))
    operands, affine_maps = _convert_to_common_type(builder, operands)
    # Number the elements of all operands consecutively, and let ``combine`` arrange those numbers.
    base_offsets = np.cumsum([0, *(_get_storage_size(builder, x) for x in operands)])
    index = combine(
        [
            (x.index if isinstance(x, Value) else create_index(x.shape)) + base_offset
            for x, base_offset in zip(operands, base_offsets, strict=False)
        ]
    )
    require_size(index.shape)
    axis_order = first_value.get_memory_order() if index.ndim == len(first_value.shape) else list(range(index.ndim))
    primitive, inputs = _create_rearrange(operands, base_offsets, index.transpose(axis_order).ravel())
    tensor = builder.emit_layer(primitive, inputs, index.size, max(map(builder.get_error_bound, inputs)))
    result = Value(tensor, create_index(index.shape, axis_order))
    if affine_maps is not None:
        scale, offset = (_combine_coefficients(operands, values, combine) for values in zip(*affine_maps, strict=True))
        if scale.ndim or offset.ndim or scale != 1 or offset:
            result = builder.create_scaled_value(result.tensor, result.index, scale, offset)
    return replace(result, dtype=first_value.dtype)


def _create_rearrange(operands: Sequence[Operand], base_offsets: Array, index: Array) -> tuple[Rearrange, list[int]]:
    """Return the primitive that gathers ``index`` from the concatenated ``operands``, and its input tensors."""
    operand_indices = np.searchsorted(base_offsets, index, side="right") - 1
    constant_count = sum(isinstance(x, Constant) for x in operands)
    copies, inputs, pad_value = [], list[int](), None
    for operand_index, x in enumerate(operands):
        write_offsets = np.flatnonzero(operand_indices == operand_index)
        if not len(write_offsets):
            continue
        read_offsets = index[write_offsets] - base_offsets[operand_index]
        if isinstance(x, Value):
            copies.append(infer_strided_copy(len(inputs), read_offsets, write_offsets))
            inputs.append(x.tensor)
        elif constant_count == 1 and x.array.size == 1:
            pad_value = x.array.flatten()
        else:
            if pad_value is None:
                pad_value = np.zeros(len(index), x.array.dtype)
            pad_value[write_offsets] = x.array.ravel()[read_offsets]
    if not inputs:
        raise Error("the output contains only constants, and no element of a non-constant input.")
    return Rearrange(tuple(copies), pad_value), inputs


def _combine_coefficients(operands: Sequence[Operand], coefficients: Sequence[Array], combine: Combine) -> Array:
    """Return the operands' scales or offsets arranged by ``combine``, with size 1 on axes where they cannot vary."""
    if all(values.size == 1 and values == coefficients[0] for values in coefficients):
        return coefficients[0].reshape(())
    base_offsets = np.cumsum([0, *(values.size for values in coefficients)])
    index = combine(
        [
            np.broadcast_to(create_index(values.shape) + base_offset, x.shape)
            for x, values, base_offset in zip(operands, coefficients, base_offsets, strict=False)
        ]
    )
    for axis in range(index.ndim):
        if (index == (first_slice := index.take([0], axis))).all():
            index = first_slice
    return np.asarray(np.concatenate([values.ravel() for values in coefficients])[index])


def _get_storage_size(builder: Builder, x: Operand) -> int:
    return builder.network.tensors[x.tensor].size if isinstance(x, Value) else x.array.size


def _convert_to_common_type(
    builder: Builder, operands: Sequence[Operand]
) -> tuple[list[Operand], list[AffineMap] | None]:
    """Return ``operands`` as integers with an affine map each, if that is exact, or else as floats with None."""
    quantizations = [builder.get_affine_quantization(x) for x in operands if isinstance(x, Value)]
    if all(quantizations) and (first := quantizations[0]):
        encoded = [quantize_exactly(x.array, first) if isinstance(x, Constant) else x for x in operands]
        if all(x is not None for x in encoded):
            integers = [Constant(x) if isinstance(x, np.ndarray) else x for x in encoded if x is not None]
            constant_map = AffineMap(np.asarray(first.scale.flat[0]), np.asarray(first.offset.flat[0]))
            return integers, [(x.affine_map if isinstance(x, Value) else None) or constant_map for x in operands]
    for operand_index, x in enumerate(operands):
        if isinstance(x, Constant) and not np.isfinite(x.array).all():
            raise Error(f"constant operand {operand_index} contains NaN or infinity; constants must be finite.")
    floats = [
        builder.materialize_value(x) if isinstance(x, Value) else Constant(x.array.astype(FLOAT32)) for x in operands
    ]
    return floats, None
