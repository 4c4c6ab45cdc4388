"""The primitives, and the layer, which is one primitive followed by one activation.

Array fields are values, which retraining may change. All other fields are structure, from which code is generated.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Literal

from msgspec import Struct, field

from ..errors import assert_never
from .activations import Activation, OpSequence
from .arrays import Array, read_arrays
from .artifacts import LAYER, declare_streamlined_layer
from .network import Node
from .strided_copy import StridedCopy
from .types import FLOAT, ZERO, ElementType, Integer, Tensor


class Axis(Struct, frozen=True):
    """The geometry of a sliding window along one axis of an image."""

    size: int
    output_size: int = field(name="count")  # the number of window positions
    kernel_size: int = field(default=1, name="kernel")
    stride: int = 1
    dilation: int = 1
    pad_before: int = field(default=0, name="before")  # pad_after follows from output_size

    @property
    def dilated_kernel_size(self) -> int:
        return (self.kernel_size - 1) * self.dilation + 1

    @property
    def covered_extent(self) -> int:
        """The distance from the start of the first window to the end of the last, including padding."""
        return (self.output_size - 1) * self.stride + self.dilated_kernel_size

    @property
    def pad_after(self) -> int:
        return max(self.covered_extent - self.pad_before - self.size, 0)

    @property
    def padded_size(self) -> int:
        return self.pad_before + self.size + self.pad_after


class Window(Struct, frozen=True):
    """A sliding window over an image that is stored as [rows, columns, channels]."""

    rows: Axis
    columns: Axis
    channels: int

    @classmethod
    def from_vectors(cls, count: int, length: int) -> Window:
        """Return a 1x1 window over ``count`` vectors of ``length`` channels, as a dense layer needs."""
        return cls(Axis(1, 1), Axis(count, count), length)

    @classmethod
    def from_reduction(cls, count: int, length: int, channels: int) -> Window:
        """Return a window that spans the middle axis of a [count, length, channels] tensor."""
        return cls(Axis(count, count), Axis(length, 1, kernel_size=length), channels)

    @property
    def position_count(self) -> int:
        return self.rows.output_size * self.columns.output_size

    @property
    def tap_count(self) -> int:
        return self.rows.kernel_size * self.columns.kernel_size

    @property
    def has_padding(self) -> bool:
        return any(axis.padded_size > axis.size for axis in (self.rows, self.columns))

    @property
    def is_pointwise(self) -> bool:
        """Whether the window is 1x1 and visits each pixel exactly once."""
        pixel_count = self.rows.size * self.columns.size
        return self.tap_count == 1 and not self.has_padding and self.position_count == pixel_count


class MatVec(Struct, frozen=True, tag=True):
    """Multiplies each window by a weight matrix. It implements dense layers and all convolutions."""

    window: Window
    weights: Array  # [output channels, kernel rows, kernel columns, input channels per group]
    weight_type: ElementType
    pad_value: Array = field(name="fill")  # shape [1] for a zero point; otherwise a zero of shape []

    @property
    def output_channels(self) -> int:
        return len(self.weights)

    @property
    def group_count(self) -> int:
        return self.window.channels // int(self.weights.shape[3])

    @property
    def is_depthwise(self) -> bool:
        return self.group_count == self.output_channels == self.window.channels

    @property
    def reduction_size(self) -> int:
        """The number of products in each dot product."""
        return math.prod(self.weights.shape[1:])


class Pool(Struct, frozen=True, tag=True):
    """Computes the sum or the maximum of each window, per channel. It also implements reductions."""

    window: Window
    function: Literal["sum", "max"]
    pad_value: Array = field(name="fill")  # for "sum" only; "max" ignores padding
    # Per channel: compute the minimum instead of the maximum, because a negative scale follows.
    is_minimum: Array | None = field(default=None, name="minimum")


class Binary(Struct, frozen=True, tag=True):
    """Applies ``function`` elementwise to two tensors of equal size."""

    function: Literal["add", "sub", "mul", "div", "max", "min", "mask"]  # "mask" is "mul" with 0 * NaN = 0
    multipliers: Array | None = None  # [2, period]: first converts two integer operands to a common scale
    operand_type: Integer | None = None  # the type of the elements of `multipliers` or `tables`
    tables: Array | None = None  # [2, 256]: alternatively, first replaces each 8-bit operand by its table entry


class Product(Struct, frozen=True, tag=True):
    """Multiplies [batch_count, row_count, reduction_size] by [batch_count, reduction_size, column_count]."""

    batch_count: int = field(name="batches")
    row_count: int = field(name="rows")
    reduction_size: int = field(name="depth")
    column_count: int = field(name="columns")


class Rearrange(Struct, frozen=True, tag=True):
    """Copies elements. It implements pad, slice, concat, transpose and resize."""

    copies: tuple[StridedCopy, ...] = field(name="moves")
    pad_value: Array | None = field(default=None, name="fill")  # for the elements that no copy writes


class ArgMax(Struct, frozen=True, tag=True):
    """Computes the index of the maximum in each vector of ``length`` consecutive elements."""

    length: int
    select_last_index: bool = field(name="last")  # if the maximum occurs more than once


class Softmax(Struct, frozen=True, tag=True):
    """Computes the softmax of each vector of ``length`` consecutive elements."""

    length: int
    exp_table: Array | None = field(default=None, name="powers")  # selects q31.compute_softmax, from int8 to int8


class Map(Struct, frozen=True, tag=True):
    """The identity, for a layer that only applies its activation."""


Primitive = MatVec | Pool | Binary | Product | Rearrange | ArgMax | Softmax | Map


class Layer(Struct, frozen=True):
    """A primitive and its activation. It has no name, so that equal layers of any design share cache entries."""

    primitive: Primitive
    inputs: tuple[Tensor, ...]
    output: Tensor
    activation: Activation = OpSequence()
    # The output range is measured, not proven, so a value outside it is reported as saturation.
    is_calibrated: bool = field(default=False, name="calibrated")
    # The output range is proven, but a nonlinearity may still be approximated.
    allows_interpolation: bool = field(default=False, name="interpolated")
    # Saturation errors use these two: the real value of one output LSB, and the activation before lowering.
    output_scale: Array | None = field(default=None, name="scale")
    original_activation: OpSequence | None = field(default=None, name="unclamped")

    @property
    def primitive_name(self) -> str:
        return type(self.primitive).__name__

    @property
    def accumulator_type(self) -> ElementType:
        """The type of the primitive's result, which is the activation's input."""
        return infer_accumulator_type(self.primitive, self.inputs)

    @property
    def unclamped_output_type(self) -> ElementType:
        """The type of the activation's result. A calibrated range gains one value at each end to signal saturation."""
        output_type = self.output.type
        if self.is_calibrated and isinstance(output_type, Integer):
            return Integer(output_type.lo - 1, output_type.hi + 1)
        return output_type

    @property
    def operation_count(self) -> int:
        """The number of multiply-adds per sample, or of element operations for a primitive without products."""
        primitive = self.primitive
        match primitive:
            case MatVec() | Product():
                return self.output.size * primitive.reduction_size
            case Pool():
                return self.output.size * primitive.window.tap_count
            case Binary() | Rearrange() | ArgMax() | Softmax() | Map():
                return max(tensor.size for tensor in (self.output, *self.inputs))
            case _:
                return assert_never(primitive)


def infer_accumulator_type(primitive: Primitive, inputs: tuple[Tensor, ...]) -> ElementType:
    """Return the proven range of the result of ``primitive``. It depends on declared types only, never on values."""
    if isinstance(primitive, ArgMax):
        return Integer(0, primitive.length - 1)
    input_types = [tensor.type for tensor in inputs if isinstance(tensor.type, Integer)]
    if len(input_types) < len(inputs):
        return FLOAT
    first_type, last_type = input_types[0], input_types[-1]
    match primitive:
        case MatVec():
            if not isinstance(primitive.weight_type, Integer):
                return FLOAT
            return first_type.multiply_range(primitive.weight_type).accumulate_range(primitive.reduction_size)
        case Pool():
            is_sum = primitive.function == "sum"
            return first_type.accumulate_range(primitive.window.tap_count) if is_sum else first_type
        case Binary():
            return _infer_binary_type(primitive, first_type, last_type)
        case Product():
            return first_type.multiply_range(last_type).accumulate_range(primitive.reduction_size)
        case Rearrange():
            union_type = reduce(Integer.union_range, input_types)
            return union_type if primitive.pad_value is None else union_type.union_range(ZERO)
        case Softmax():
            return FLOAT if primitive.exp_table is None else first_type
        case Map():
            return first_type
        case _:
            return assert_never(primitive)


def _infer_binary_type(binary: Binary, left: Integer, right: Integer) -> Integer:
    if operand_type := binary.operand_type:
        if binary.tables is None:
            left, right = left.multiply_range(operand_type), right.multiply_range(operand_type)
        else:
            left = right = operand_type
    match binary.function:
        case "add":
            return Integer(left.lo + right.lo, left.hi + right.hi)
        case "sub":
            return Integer(left.lo - right.hi, left.hi - right.lo)
        case "mul":
            return left.multiply_range(right)
        case "div" | "max" | "min" | "mask":
            return left.union_range(right)
        case _:
            return assert_never(binary.function)


def read_layer(files: Mapping[str, bytes], prefix: str = "") -> Layer:
    """Return the lowered layer under ``prefix``. Its arrays are zero if ``files`` has only its structure."""
    return read_arrays(LAYER, Layer, files, prefix)


def read_layers(files: Mapping[str, bytes], nodes: Iterable[Node], prefix: str = "") -> dict[str, Layer]:
    """Return the lowered layer of each of ``nodes`` by its identifier, which names its directory under ``prefix``."""
    return {node.identifier: read_layer(files, f"{prefix}{node.identifier}/") for node in nodes}


def read_streamlined_layer(files: Mapping[str, bytes], identifier: str, prefix: str = "") -> Layer:
    """Return the layer ``identifier`` from the streamline stage's outputs, which are under ``prefix``."""
    return read_arrays(declare_streamlined_layer(identifier), Layer, files, prefix)
