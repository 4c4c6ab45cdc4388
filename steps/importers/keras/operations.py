"""Converts operations that a functional model applies directly to tensors, such as ``x + y`` or ``keras.ops.mean``.

A converter has two parameters for one argument where `keras.ops` and TensorFlow name it differently.
"""

from functools import partial
from typing import Any

import numpy as np

from ...errors import require
from .activations import apply_activation
from .builder import KerasGraphBuilder, Tensor, as_list
from .core import convert_concatenate
from .registry import register_operation

UNARY_OP_TYPES = {"abs": "Abs", "absolute": "Abs", "exp": "Exp", "log": "Log", "sqrt": "Sqrt", "negative": "Neg"}
BINARY_OP_TYPES = {"add": "Add", "subtract": "Sub", "multiply": "Mul", "maximum": "Max", "minimum": "Min"}
BINARY_OP_TYPES |= {"divide": "Div", "truedivide": "Div", "truediv": "Div"}
BINARY_OP_TYPES |= {"power": "Pow", "pow": "Pow", "matmul": "MatMul"}
REDUCTION_OP_TYPES = {"mean": "ReduceMean", "sum": "ReduceSum", "max": "ReduceMax", "min": "ReduceMin"}
BATCH_AXIS_REMEDY = "Keep the batch as axis 0."


def _convert_unary(op_type: str, builder: KerasGraphBuilder, x: Tensor) -> Tensor:
    return builder.apply_operator(op_type, x)


def _convert_binary(op_type: str, builder: KerasGraphBuilder, x: Any, y: Any = None, b: Any = None) -> Tensor:
    arguments = x, b if y is None else y
    operands = [value if isinstance(value, Tensor) else np.asarray(value, np.float32) for value in arguments]
    ranks = {len(operand.shape) for operand in operands if isinstance(operand, Tensor)}
    is_batch_aligned = len(ranks) == 1 and all(len(operand.shape) <= min(ranks) for operand in operands)
    require(is_batch_aligned, "inputs", operands, "Give both operands the same rank, with the batch as axis 0.")
    return builder.apply_operator(op_type, *operands)


def _convert_reduction(
    op_type: str, builder: KerasGraphBuilder, x: Tensor, axis: Any = 0, keepdims: bool = False
) -> Tensor:
    return builder.apply_operator(op_type, x, x.resolve_axes(axis or 0), keepdims=int(keepdims))


for _name, _op_type in UNARY_OP_TYPES.items():
    register_operation(_name)(partial(_convert_unary, _op_type))
for _name, _op_type in BINARY_OP_TYPES.items():
    register_operation(_name)(partial(_convert_binary, _op_type))
for _name, _op_type in REDUCTION_OP_TYPES.items():
    register_operation(_name, f"reduce{_name}")(partial(_convert_reduction, _op_type))
for _name in ("relu", "relu6", "sigmoid", "tanh", "softplus", "softsign", "selu", "silu"):
    register_operation(_name)(partial(apply_activation, activation=_name))
register_operation("concatenate", "concat")(convert_concatenate)


@register_operation("square")
def convert_square(builder: KerasGraphBuilder, x: Tensor) -> Tensor:
    return x * x


@register_operation("softmax")
def convert_softmax(builder: KerasGraphBuilder, x: Tensor, axis: int | None = -1) -> Tensor:
    return builder.Softmax(x, axis=x.resolve_axis(-1 if axis is None else axis))


@register_operation("transpose")
def convert_transpose(
    builder: KerasGraphBuilder, x: Tensor, axes: list[int] | None = None, perm: list[int] | None = None
) -> Tensor:
    """Return ``x`` transposed by ``axes`` or ``perm``. The default, reversing all axes, would move the batch."""
    permutation = [axis % len(x.shape) for axis in axes or perm or [-1]]
    require(permutation[0] == 0, "axes", axes or perm, BATCH_AXIS_REMEDY)
    return builder.Transpose(x, perm=permutation)


@register_operation("reshape")
def convert_reshape(
    builder: KerasGraphBuilder, x: Tensor, newshape: list[int] | None = None, shape: list[int] | None = None
) -> Tensor:
    """Return ``x`` reshaped to ``newshape`` or ``shape``, whose first size must be -1 and preserve the batch."""
    batch_size, *sample_shape = newshape or shape or [0]
    y = x.reshape_samples(*sample_shape)
    preserves_batch = batch_size == -1 and y.shape[0] == x.shape[0]
    require(preserves_batch, "shape", [batch_size, *sample_shape], "Use -1 for the batch, as axis 0.")
    return y


@register_operation("expanddims")
def convert_expand_dims(builder: KerasGraphBuilder, x: Tensor, axis: int) -> Tensor:
    """Return ``x`` with a new axis of size 1 at ``axis``."""
    require(axis % (len(x.shape) + 1) != 0, "axis", axis, BATCH_AXIS_REMEDY)
    return builder.Unsqueeze(x, [axis])


@register_operation("squeeze")
def convert_squeeze(builder: KerasGraphBuilder, x: Tensor, axis: Any = None) -> Tensor:
    return builder.Squeeze(x, x.resolve_axes(axis or 0))


@register_operation("getitem")
def convert_get_item(builder: KerasGraphBuilder, x: Tensor, key: Any = None, slice_spec: Any = None) -> Tensor:
    """Return ``x[key]`` or ``x[slice_spec]`` for basic indexing: integers, slices, None and an ellipsis."""
    subscript = slice_spec if key is None else key
    indices = [
        slice(index["start"], index["stop"], index["step"]) if isinstance(index, dict) else index
        for index in as_list(subscript)
    ]
    if ... in indices:
        position = indices.index(...)
        indexed_axis_count = len(indices) - 1 - indices.count(None)
        indices[position : position + 1] = [slice(None)] * (len(x.shape) - indexed_axis_count)
    is_basic = indices[0] == slice(None) and all(index is None or isinstance(index, int | slice) for index in indices)
    require(is_basic, "key", subscript, "Index with integers and slices, and use `:` for the batch axis.")
    axis = 1
    for index in indices[1:]:
        if index is None:
            x = builder.Unsqueeze(x, [axis])
        else:
            x = builder.Gather(x, np.asarray(np.arange(x.shape[axis])[index]), axis=axis)
        if not isinstance(index, int):  # an integer index removes its axis
            axis += 1
    return x
