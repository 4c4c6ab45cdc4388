"""Validates a model's inputs: axis 0 is the batch, and every other axis has a fixed size."""

import math

import numpy as np
import onnx
from onnx import numpy_helper

from ..errors import Error
from ..ir.network import Port
from ..ir.types import MAX_ELEMENTS

INPUT_DTYPES = {
    getattr(onnx.TensorProto, "FLOAT" if name == "float32" else name.upper()): name
    for name in ("float32", "bool", "int8", "uint8", "int16", "uint16", "int32", "int64")
}
MAX_RANK = 12
MAX_NODES = 50_000


def create_input_port(value: onnx.ValueInfoProto, index: int) -> Port:
    """Return the port for the graph input ``value``, whose tensor is ``index``. Raises Error if it is unsupported."""
    tensor_type = value.type.tensor_type
    if tensor_type.elem_type not in INPUT_DTYPES:
        type_names = {number: name.lower() for name, number in onnx.TensorProto.DataType.items()}
        raise Error(
            f"input {value.name!r} has type {type_names.get(tensor_type.elem_type, 'unknown')}. "
            f"Export the model with inputs of {', '.join(INPUT_DTYPES.values())}."
        )
    if not 0 < (rank := len(tensor_type.shape.dim)) <= MAX_RANK:
        raise Error(f"input {value.name!r} has {rank} axes; it needs 1 to {MAX_RANK}, with the batch as axis 0.")
    shape = tuple(dim.dim_value for dim in tensor_type.shape.dim[1:])
    for axis, size in enumerate(shape, 1):
        if size <= 0:
            raise Error(f"axis {axis} of input {value.name!r} has no fixed size. Export with only axis 0 dynamic.")
    if (element_count := math.prod(shape)) > MAX_ELEMENTS:
        raise Error(f"input {value.name!r} has {element_count:,} elements per sample; the limit is {MAX_ELEMENTS:,}.")
    return Port(value.name, shape, INPUT_DTYPES[tensor_type.elem_type], index)


def make_batch_dynamic(graph: onnx.GraphProto) -> None:
    """Make a fixed batch size above 1 dynamic, in the inputs of ``graph`` and in its Reshape targets."""
    batch_dims = [value.type.tensor_type.shape.dim[0] for value in graph.input]
    fixed_sizes = {dim.dim_value for dim in batch_dims if dim.dim_value > 0}
    if len(fixed_sizes) > 1:
        raise Error(f"the model's inputs have the sizes {sorted(fixed_sizes)} on axis 0, which must be the batch.")
    batch_size = max(fixed_sizes, default=0)
    for dim in batch_dims:
        if batch_size == 1:
            dim.dim_value = 1
        else:
            dim.dim_param = "batch"
    if batch_size > 1:
        _make_reshapes_dynamic(graph, batch_size)


def _make_reshapes_dynamic(graph: onnx.GraphProto, batch_size: int) -> None:
    """Replace ``batch_size`` or a multiple of it on axis 0 of each constant Reshape target by an inferred size."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute and node.output:
            constants[node.output[0]] = node.attribute[0].t
    batched_names = {value.name for value in graph.input}
    for node in graph.node:
        if node.op_type == "Reshape" and len(node.input) == 2 and node.input[0] in batched_names:
            shape = _decode_shape(constants.get(node.input[1]))
            if shape and shape[0] > 0 and shape[0] % batch_size == 0 and (-1 not in shape or shape[0] == batch_size):
                shape[0] = 0 if -1 in shape else -1
                node.input[1] = f"{node.name}/shape for any batch"
                graph.initializer.append(numpy_helper.from_array(np.array(shape, np.int64), node.input[1]))
                del node.attribute[:]  # with allowzero, 0 would not mean "copy the input's size"
        if batched_names.intersection(node.input) and node.op_type != "Shape":
            batched_names.update(node.output)


def _decode_shape(tensor: onnx.TensorProto | None) -> list[int]:
    """Return the values of an int64 ``tensor``, or an empty list for any other."""
    if tensor is None or tensor.data_type != onnx.TensorProto.INT64 or len(tensor.raw_data) % 8:
        return []
    return list(tensor.int64_data) or list(np.frombuffer(tensor.raw_data, "<i8").tolist())
