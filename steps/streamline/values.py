"""The operands of an operator during lowering: constants, and lazy views of materialized tensors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, TypeVar

import numpy as np

from ..errors import Error
from ..ir.arrays import Array, find_shortest_period
from ..ir.functions import AFFINE_FUNCTIONS, Op
from ..ir.types import MAX_CONSTANT_ELEMENTS, MAX_ELEMENTS, Integer

Shape = tuple[int, ...]
Reindex = Callable[[Array], Array]  # selects and permutes elements, independently of their values
FLOAT32 = np.dtype(np.float32)
MASK_THRESHOLD = -1e4  # an addend at or below this value excludes an element from a softmax


def require_size(shape: Sequence[int], max_elements: int = MAX_ELEMENTS) -> None:
    """Raise Error if a tensor of ``shape`` has more than ``max_elements`` elements."""
    if (size := math.prod(max(int(extent), 1) for extent in shape)) > max_elements:
        raise Error(f"a tensor of {size:,} elements is required; the limit is {max_elements:,}.")


def create_index(shape: Sequence[int], axis_order: Sequence[int] | None = None) -> Array:
    """Return the offset of each element of a tensor of ``shape`` that is stored in ``axis_order``, outermost first."""
    require_size(shape)
    axis_order = range(len(shape)) if axis_order is None else axis_order
    offsets = np.arange(math.prod(shape), dtype=np.int32).reshape([shape[axis] for axis in axis_order])
    return offsets.transpose(np.argsort(axis_order).tolist())


class AffineMap(NamedTuple):
    """The function ``x * scale + offset``. Both arrays broadcast to the shape of ``x``."""

    scale: Array
    offset: Array


@dataclass(frozen=True, eq=False)
class QuantizedConstant:
    """The exact representation of a constant as ``integers * scale``."""

    integers: Array
    scale: Array  # broadcasts to the constant's shape
    type: Integer


@dataclass(frozen=True, eq=False)
class Constant:
    """An operand that is known at compile time, with its quantized representation if it has one."""

    max_elements: ClassVar[int] = MAX_CONSTANT_ELEMENTS

    array: Array
    quantized: QuantizedConstant | None = None

    @property
    def shape(self) -> Shape:
        return tuple(self.array.shape)

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return np.dtype(self.array.dtype)

    def create_view(self, reindex: Reindex) -> Constant:
        """Return the constant with ``reindex`` applied to its array and to its quantized representation."""
        if (quantized := self.quantized) is not None:
            scale = quantized.scale
            scale = scale.reshape(()) if scale.size == 1 else reindex(np.broadcast_to(scale, self.shape))
            quantized = QuantizedConstant(np.asarray(reindex(quantized.integers)), scale, quantized.type)
        return Constant(np.asarray(reindex(self.array)), quantized)


@dataclass(frozen=True, eq=False)
class PendingOp:
    """An elementwise op that no layer computes yet. The operand for element ``i`` is ``table[table_index[i]]``.

    Periods are derived from ``table_index``, never from ``table``, so that operands that happen to be equal do not
    change the network's structure.
    """

    function: str
    table: Array | None = None
    table_index: Array = field(default_factory=lambda: np.zeros((), np.int32))  # broadcasts to the value's shape

    @classmethod
    def from_operand(cls, function: str, operand: Array | float | None = None) -> PendingOp:
        """Return the op that applies ``function`` with ``operand``, which broadcasts to the value's shape."""
        if operand is None:
            return cls(function)
        array = np.asarray(operand, np.float64)
        table_index = np.arange(array.size, dtype=np.int32).reshape(array.shape if array.size > 1 else ())
        return cls(function, array.ravel(), table_index)

    @property
    def is_per_tensor(self) -> bool:
        """Whether all elements use the same table entry."""
        return self.table_index.ndim == 0

    def to_op(self, shape: Shape, element_order: Array | None) -> Op:
        """Return the op for a tensor whose element ``i`` is element ``element_order[i]`` of a value of ``shape``."""
        if self.table is None:
            return Op(self.function)
        if self.is_per_tensor:
            return Op(self.function, self.table[self.table_index][None])
        indices = np.broadcast_to(self.table_index, shape).ravel()
        if element_order is not None:
            indices = indices[element_order]
        return Op(self.function, self.table[indices[: find_shortest_period(indices)]])


class SourceTensor(NamedTuple):
    """A named tensor of the source model, and the value that represents all of it."""

    name: str
    value: Value


@dataclass(frozen=True, eq=False)
class Value:
    """The expression ``pending_ops(tensor[index])`` for a batch of one. It emits no layer until it is materialized."""

    max_elements: ClassVar[int] = MAX_ELEMENTS

    tensor: int
    index: Array
    pending_ops: tuple[PendingOp, ...] = ()
    dtype: np.dtype[np.generic] = FLOAT32  # in the source model
    origin_node: str = ""  # the name of the node that appended the last pending op
    source: SourceTensor | None = None  # the tensor of the source model that this value equals or is a view of

    @property
    def shape(self) -> Shape:
        return tuple(self.index.shape)

    @property
    def has_only_per_tensor_ops(self) -> bool:
        """Whether no pending op has an operand that depends on the element."""
        return all(op.is_per_tensor for op in self.pending_ops)

    def create_view(self, reindex: Reindex) -> Value:
        """Return the value with ``reindex`` applied to its index and to the operands of its pending ops."""

        def reindex_op(op: PendingOp) -> PendingOp:
            if op.is_per_tensor:
                return op
            return replace(op, table_index=np.asarray(reindex(np.broadcast_to(op.table_index, self.shape))))

        pending_ops = tuple(map(reindex_op, self.pending_ops))
        index = np.asarray(reindex(self.index))
        if not index.size:
            raise Error(f"the result has the empty shape {index.shape}. Axis 0 is compiled as a batch of size 1.")
        return replace(self, index=index, pending_ops=pending_ops)

    @cached_property
    def affine_map(self) -> AffineMap | None:
        """The composition of the pending ops, or None unless all of them are affine and finite."""
        scale, offset = np.ones(()), np.zeros(())
        for op in self.pending_ops:
            if op.function not in AFFINE_FUNCTIONS or op.table is None or np.isinf(op.table).any():
                return None
            operand = op.table[op.table_index]
            if op.function == "add":
                offset = offset + operand
            else:
                ufunc = np.multiply if op.function == "mul" else np.divide
                scale, offset = ufunc(scale, operand), ufunc(offset, operand)
        return AffineMap(np.asarray(scale), np.asarray(offset))

    def get_memory_order(self) -> list[int]:
        """Return the axes by decreasing stride in the tensor. A result in the same order needs no transpose."""
        first_offset = int(self.index.flat[0])

        def compute_stride(axis: int) -> float:
            offsets = self.index[tuple(slice(None) if other == axis else 0 for other in range(self.index.ndim))]
            return abs(int(offsets[-1]) - first_offset) / (len(offsets) - 1) if len(offsets) > 1 else math.inf

        return sorted(range(self.index.ndim), key=compute_stride, reverse=True)


Operand = Value | Constant
AnyOperand = TypeVar("AnyOperand", Value, Constant, Operand)


def broadcast_operand(x: AnyOperand, shape: Shape) -> AnyOperand:  # noqa: UP047 - the constraints are shared
    """Return a view of ``x`` that is broadcast to ``shape``, or ``x`` itself if it has that shape."""
    require_size(shape, x.max_elements)
    return x if x.shape == shape else x.create_view(lambda elements: np.broadcast_to(elements, shape))


def reshape_operand(x: AnyOperand, shape: Sequence[int]) -> AnyOperand:  # noqa: UP047
    """Return a view of ``x`` with ``shape``, in row-major order."""
    return x.create_view(lambda elements: elements.reshape(shape))
