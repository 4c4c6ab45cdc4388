"""Converts a TFLite model to ONNX by calling the registered converter for each operator."""

import inspect
import math
from collections.abc import Iterable, Sequence

import numpy as np
import onnx
from onnx import helper

from ...errors import Error, error_context, format_suggestion, require
from ...ir.arrays import Array
from ...ir.onnx_builder import rename_auxiliary_nodes
from ...ir.q31 import DOMAIN
from ...ir.reachability import find_reachable
from ...ir.types import MAX_ELEMENTS
from . import elementwise, shapes, windows  # noqa: F401 (importing them registers their converters)
from .builder import TfliteGraphBuilder
from .flatbuffer import Operator, Tensor, read_main_subgraph
from .registry import OPERATORS

MULTI_OUTPUT_OPS = ("SPLIT", "SPLIT_V", "UNPACK")
MAIN_OPS = ("Conv", "ConvTranspose", "Combine", "MaxPool", "AveragePool", "Softmax", "Concat", "Pad", "ArgMax")


@np.errstate(all="ignore")
def convert_tflite_model(
    content: bytes, output_names: Sequence[str]
) -> tuple[onnx.ModelProto, dict[str, tuple[float, int]]]:
    """Return the TFLite model in ``content`` as ONNX, and the scale and zero point of each quantized port by name.

    The graph ends at the tensors ``output_names`` if there are any.
    """
    subgraph = read_main_subgraph(content)
    if not subgraph.inputs or not subgraph.outputs:
        raise Error(
            f"the model has {len(subgraph.inputs)} inputs and {len(subgraph.outputs)} outputs; "
            "at least one of each is required."
        )
    tensors = {x.name: x for operator in subgraph.operators for x in (*operator.inputs, *operator.outputs) if x}
    tensors |= {x.name: x for x in (*subgraph.inputs, *subgraph.outputs)}
    for name in output_names:
        if name not in tensors:
            raise Error(f"outputs: the model has no tensor {name!r}. {format_suggestion(name, tensors)}")
    outputs = [tensors[name] for name in output_names] or subgraph.outputs
    builder = TfliteGraphBuilder(tensors, _get_batch_size(subgraph.inputs))
    for operator in subgraph.operators:
        _remove_shape_inputs(operator)
    for index in _find_live_operators(subgraph.operators, outputs):
        operator, first_node_index = subgraph.operators[index], len(builder.nodes)
        builder.scope_name = f"{operator.op_type}_{index}"
        with error_context(f"operator {builder.scope_name!r}"):
            _convert_operator(builder, operator)
        if nodes := builder.nodes[first_node_index:]:
            rename_auxiliary_nodes(nodes, max(reversed(nodes), key=_get_naming_priority))
    graph_inputs = [
        helper.make_tensor_value_info(x.name, helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)), [1, *x.shape[1:]])
        for x in subgraph.inputs
    ]
    port_quantization = {
        port.name: (float(port.scale), port.zero_point)
        for port in (*subgraph.inputs, *outputs)
        if len(port.scales) == 1 and port.dtype in ("int8", "uint8")
    }
    return builder.build_model(DOMAIN, graph_inputs, [y.name for y in outputs]), port_quantization


def _get_batch_size(inputs: Sequence[Tensor]) -> int:
    _require_supported_tensors(inputs)
    sizes = sorted({x.shape[0] if x.shape else 1 for x in inputs})
    if len(sizes) > 1:
        raise Error(f"the inputs differ in axis 0 (sizes {', '.join(map(str, sizes))}), which must be the batch.")
    return sizes[0]


def _remove_shape_inputs(operator: Operator) -> None:
    """Remove the inputs that specify the output's shape. It is known statically, so their producers become dead."""
    if operator.op_type in shapes.RESHAPE_OPS:
        del operator.inputs[1:]
    elif operator.op_type == "TRANSPOSE_CONV":
        operator.inputs[:1] = [None]


def _find_live_operators(operators: Sequence[Operator], outputs: Sequence[Tensor]) -> list[int]:
    """Return the indices of the ``operators`` that ``outputs`` depend on, in execution order."""
    producers: dict[Tensor | None, list[int]] = {}
    for index, operator in enumerate(operators):
        for y in operator.outputs:
            producers.setdefault(y, []).append(index)

    def list_producers(tensors: Iterable[Tensor | None], stop_index: int) -> list[int]:
        # Operators execute in file order, so only those before ``stop_index`` can supply a value.
        return [index for x in tensors for index in producers.get(x, ()) if index < stop_index]

    roots = list_producers(outputs, len(operators))
    return sorted(find_reachable(roots, lambda index: list_producers(operators[index].inputs, index)))


def _require_supported_tensors(tensors: Iterable[Tensor | None]) -> None:
    for tensor in filter(None, tensors):
        if tensor.unsupported_reason:
            raise Error(f"tensor {tensor.name!r} {tensor.unsupported_reason}")
        if tensor.data is None and (size := math.prod(tensor.shape[1:])) > MAX_ELEMENTS:
            raise Error(f"tensor {tensor.name!r} has {size:,} elements per sample; the limit is {MAX_ELEMENTS:,}.")


def _convert_operator(builder: TfliteGraphBuilder, operator: Operator) -> None:
    if operator.op_type not in OPERATORS:
        raise Error(
            f"{operator.op_type} is not supported. Replace it with an operator that docs/operators.md lists, or set "
            "`outputs` to end the network before it."
        )
    if operator.unknown_fields:
        raise Error(
            f"the operator sets {operator.unknown_fields[0]}, which is not supported. Convert the model without it."
        )
    function, dtypes, _ = OPERATORS[operator.op_type]
    inputs, outputs = operator.inputs, operator.outputs
    _require_supported_tensors([*inputs, *outputs])
    remedy = f"Convert the model to {' or '.join(dtypes[:2])}."
    require(outputs[0].dtype in dtypes, "output type", outputs[0].dtype, remedy)
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name, value in operator.options.items():
            require(name in parameters, name, value)
    try:
        if operator.op_type in MULTI_OUTPUT_OPS:
            results = function(builder, outputs, *inputs, **operator.options)
        else:
            results = [function(builder, outputs[0], *inputs, **operator.options)]
        for y, result in zip(outputs, results, strict=True):
            _assign_output(builder, y, result)
    except (ValueError, IndexError, TypeError, AttributeError, ArithmeticError, MemoryError) as error:
        input_shapes = ", ".join("None" if x is None else str(x.shape) for x in inputs)
        raise Error(f"the options or the input shapes {input_shapes} are invalid: {error}") from None


def _assign_output(builder: TfliteGraphBuilder, y: Tensor, result: Tensor | str | Array) -> None:
    """Define the tensor ``y`` as ``result``, reshaped to the shape of ``y``."""
    if isinstance(result, np.ndarray):
        y.data = result.reshape(y.shape)
        return
    builder.require_independent_samples(len(y.shape) > 0 and y.shape[0] % builder.batch_size == 0)
    builder.Reshape(result, [y.shape[0] // builder.batch_size, *y.shape[1:]] if y.shape else [])
    builder.rename_last_output(y.name)


def _get_naming_priority(node: onnx.NodeProto) -> tuple[bool, bool]:
    """Return a sort key; among the nodes of an operator, the one with the largest key keeps the operator's name."""
    return node.op_type in MAIN_OPS or node.op_type.startswith("Reduce"), node.op_type != "Reshape"
