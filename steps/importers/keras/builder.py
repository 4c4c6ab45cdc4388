"""The graph builder for Keras layers, which adds shape inference and access to the current layer's weights."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper, shape_inference

from ...errors import Error, require
from ...ir.arrays import Array
from ...ir.onnx_builder import OnnxGraphBuilder
from ..dialects import QONNX

MAX_SHAPE_OPERAND_ELEMENTS = 32  # shape inference receives the values of constants up to this size


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """A tensor of the graph. ``shape`` is for a batch of 1, although the graph accepts any batch size."""

    builder: KerasGraphBuilder
    name: str
    shape: tuple[int, ...]
    element_type: int = TensorProto.FLOAT
    value: Array | None = None  # set only for an initializer

    def __add__(self, other: Any) -> Tensor:
        return self.builder.Add(self, other)

    def __sub__(self, other: Any) -> Tensor:
        return self.builder.Sub(self, other)

    def __mul__(self, other: Any) -> Tensor:
        return self.builder.Mul(self, other)

    def __matmul__(self, other: Any) -> Tensor:
        return self.builder.MatMul(self, other)

    def __repr__(self) -> str:
        return f"a tensor of shape {self.shape}"

    def slice_columns(self, start: int, stop: int) -> Tensor:
        """Return ``self[..., start:stop]``."""
        return self.slice_axis(-1, start, stop)

    def slice_axis(self, axis: int, start: int, stop: int, step: int = 1) -> Tensor:
        """Return the slice ``start:stop:step`` along ``axis``."""
        return self.builder.Slice(self, [start], [stop], [axis], [step])

    def select_index(self, index: int, axis: int) -> Tensor:
        """Return the elements at ``index`` along ``axis``, without that axis."""
        return self.builder.Gather(self, np.array(index), axis=axis)

    def reshape_samples(self, *sample_shape: int) -> Tensor:
        """Return the tensor reshaped to ``(-1, *sample_shape)``."""
        return self.builder.Reshape(self, [-1, *sample_shape])

    def move_axis(self, source: int, destination: int) -> Tensor:
        """Return the tensor with the axis ``source`` moved to ``destination``, like ``np.moveaxis``."""
        permutation = list(range(len(self.shape)))
        permutation.insert(destination % len(permutation), permutation.pop(source))
        return self if permutation == sorted(permutation) else self.builder.Transpose(self, perm=permutation)

    def clip_values(self, lo: float, hi: float) -> Tensor:
        """Return the tensor clipped to the range from ``lo`` to ``hi``."""
        return self.builder.Clip(self, float(lo), float(hi))

    def resolve_axis(self, axis: int) -> int:
        """Return ``axis`` as a positive index. Raise Error if it is out of range or is the batch axis."""
        rank = len(self.shape)
        require(0 < abs(axis) < rank, "axis", axis, f"The tensor has {rank} axes, and axis 0 is the batch.")
        return axis % rank

    def resolve_axes(self, axes: int | list[int]) -> list[int]:
        """Return one axis or a list of ``axes`` as sorted positive indices."""
        return sorted(map(self.resolve_axis, as_list(axes)))


class KerasGraphBuilder(OnnxGraphBuilder[Tensor]):
    """A graph builder whose operators return a ``Tensor`` with an inferred shape."""

    def __init__(self, reserved_names: Iterable[str], keras_version: tuple[int, ...]) -> None:
        super().__init__(reserved_names)
        self.keras_version = keras_version
        self.class_name = ""  # of the layer being converted
        self.unread_weights: Iterator[Array] = iter(())  # of the layer being converted

    @property
    def is_keras_3(self) -> bool:
        return self.keras_version >= (3,)

    def apply_operator(self, op_type: str, /, *operands: Any, **attributes: Any) -> Tensor:
        """Append a standard node and return its output. Raise ValueError if the operands' shapes are invalid."""
        inputs = [None if operand is None else self.to_tensor(operand) for operand in operands]
        self.add_node(op_type, *inputs, **attributes)
        return self._infer_output(self.nodes[-1], [x for x in inputs if x is not None])

    def apply_qonnx_operator(self, op_type: str, x: Tensor, *operands: Any, **attributes: Any) -> Tensor:
        """Append a QONNX node and return its output, which has the shape of ``x``."""
        return Tensor(self, self.add_node(op_type, x, *operands, domain=QONNX, **attributes), x.shape)

    def resolve_operand(self, operand: Any) -> str:
        return "" if operand is None else self.to_tensor(operand).name

    def to_tensor(self, value: Any) -> Tensor:
        """Return ``value`` as a Tensor. A list or an int64 array becomes an int64 constant, other values float32."""
        if isinstance(value, Tensor):
            return value
        array = np.asarray(value, np.int64 if isinstance(value, list) else None)
        if array.dtype != np.int64 or np.isscalar(value):
            array = array.astype(np.float32)
        return Tensor(self, self.add_constant(array), array.shape, helper.np_dtype_to_tensor_dtype(array.dtype), array)

    def read_weights(self, *shape: int) -> Array:
        """Return the current layer's next weight array, which must have ``shape``, as float32."""
        array = next(self.unread_weights, None)
        if array is None or array.shape != shape:
            actual = "no more weights for this layer" if array is None else f"weights of shape {array.shape}"
            raise Error(
                f"expected weights of shape {shape}, but the file has {actual}. "
                "Check that the weights belong to this model."
            )
        if not np.isfinite(array).all():
            raise Error(f"the weights of shape {shape} contain NaN or infinity. Check whether training diverged.")
        return array.astype(np.float32, copy=False)

    def _infer_output(self, node: onnx.NodeProto, inputs: Sequence[Tensor]) -> Tensor:
        input_types = {x.name: helper.make_tensor_type_proto(x.element_type, x.shape) for x in inputs}
        input_values = {
            x.name: numpy_helper.from_array(x.value, x.name)
            for x in inputs
            if x.value is not None and math.prod(x.shape) <= MAX_SHAPE_OPERAND_ELEMENTS
        }
        try:
            schema = onnx.defs.get_schema(node.op_type, self.opset)
            output_types = shape_inference.infer_node_outputs(schema, node, input_types, input_values)
        except (shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise ValueError(error) from None
        output_type = output_types[node.output[0]].tensor_type
        shape = tuple(dim.dim_value for dim in output_type.shape.dim)
        if min(shape, default=1) < 1:
            raise ValueError(f"the output of {node.op_type} would have shape {shape}; every size must be at least 1")
        return Tensor(self, node.output[0], shape, output_type.elem_type)


def as_list(value: Any) -> list[Any]:
    """Return ``value`` if it is a list, else ``[value]``. Many Keras arguments accept either."""
    return value if isinstance(value, list) else [value]
