"""Lowers the ONNX graph in topological order, by calling each node's function in operators/."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx

from ..errors import Error, error_context, format_suggestion
from ..ir.network import Port
from ..ir.reachability import find_reachable
from ..ir.types import BIPOLAR, FLOAT, ElementType, Integer, Tensor
from .builder import Builder
from .constant_folding import fold_constants, read_tensor
from .formats import FixedPointFormat
from .images import find_image_tensors, get_channels_last_axes
from .mutable_network import MutableNetwork
from .operators import OPERATORS, call_operator
from .precision import Precision
from .values import Constant, Operand, PendingOp, QuantizedConstant, Value, create_index

# An FPGA's driver can run these operators, so a softmax that only they read stays outside the core.
POSTPROCESSING_OPERATORS = {"ArgMax", "Cast", "DequantizeLinear", "Dropout", "Flatten", "Identity", "QuantizeLinear"}
POSTPROCESSING_OPERATORS |= {"Reshape", "Squeeze", "TopK", "Transpose", "Unsqueeze"}
FINN_DATATYPES = {"BIPOLAR": BIPOLAR, "BINARY": Integer(0, 1), "TERNARY": Integer(-1, 1)}


@np.errstate(all="ignore")
def lower_model(
    model: onnx.ModelProto, ports: Sequence[Port], input_formats: dict[str, str], precision: Precision | None
) -> MutableNetwork:
    """Return the layers that compute one sample of ``model``, given its input ``ports`` and their declared formats."""
    graph = model.graph
    is_batched = graph.input[0].type.tensor_type.shape.dim[0].dim_value != 1
    builder = Builder(model.opset_import[0].version, is_batched, precision)
    annotated_types = _read_finn_annotations(graph)
    image_tensors = find_image_tensors(graph) if precision else set()
    operands: dict[str, Operand] = {
        tensor.name: _apply_annotation(read_tensor(tensor), annotated_types.get(tensor.name))
        for tensor in graph.initializer
    }
    operands |= _lower_inputs(builder, ports, input_formats, annotated_types, image_tensors)
    _lower_nodes(builder, graph, operands)
    for name in (output.name for output in graph.output):
        builder.node_name = name
        with error_context(f"output {name!r}"):
            builder.network.outputs.append(_lower_output(builder, name, operands[name], name in image_tensors))
    return builder.network


def _lower_inputs(
    builder: Builder,
    ports: Sequence[Port],
    input_formats: dict[str, str],
    annotated_types: dict[str, Integer],
    image_tensors: set[str],
) -> dict[str, Value]:
    """Add ``ports`` and their preprocessing layers to the network, and return the value of each input by name."""
    input_names = [port.name for port in ports]
    for name in input_formats:
        if name not in input_names:
            raise Error(f"inputs: the model has no input {name!r}. {format_suggestion(name, input_names)}")
    values = {}
    for port in ports:
        index = create_index((1, *port.shape))
        tensor = builder.network.add_tensor(Tensor(index.size, _get_input_type(port, annotated_types.get(port.name))))
        builder.network.inputs.append(port)
        values[port.name] = Value(tensor, index, dtype=np.dtype(port.dtype))
    for name, notation in input_formats.items():
        builder.node_name = name
        with error_context(f"inputs: {name!r}"):
            values[name] = _quantize_input(builder, values[name], name, FixedPointFormat.from_notation(notation))
    for port in ports:
        if port.name in image_tensors and len(port.shape) > 1:
            builder.node_name = port.name
            values[port.name] = _store_channels_last(builder, values[port.name])
    if builder.precision:
        for layer in builder.network.layers:
            layer.partition = "before"
    return values


def _get_input_type(port: Port, annotated_type: Integer | None) -> ElementType:
    if port.dtype == "float32":
        return annotated_type or FLOAT
    if port.dtype == "bool":
        return Integer(0, 1)
    limits = np.iinfo("int32" if port.dtype == "int64" else port.dtype)
    return Integer(int(limits.min), int(limits.max))


def _quantize_input(builder: Builder, x: Value, name: str, input_format: FixedPointFormat) -> Value:
    """Return the input ``x`` rounded to ``input_format``, and record that format for verification."""
    ops = (PendingOp.from_operand(op.function, op.operand) for op in input_format.quantize_ops)
    codes = builder.quantize_operand(builder.append_pending_ops(x, *ops), input_format.type)
    if not input_format.saturates:
        builder.enable_saturation_check(input_format.scale)
    result = builder.create_scaled_value(codes.tensor, codes.index, input_format.scale, 0)
    mapping = builder.create_source_mapping(result, name)
    assert mapping is not None
    builder.network.declared_inputs[name] = mapping
    return replace(result, dtype=x.dtype)


def _store_channels_last(builder: Builder, x: Value) -> Value:
    axis_order = get_channels_last_axes(len(x.shape))
    tensor = builder.materialize_layout(x, axis_order)
    builder.propagate_quantized(tensor, x)
    return replace(x, tensor=tensor, index=create_index(x.shape, axis_order), source=None)


def _lower_nodes(builder: Builder, graph: onnx.GraphProto, operands: dict[str, Operand]) -> None:
    """Lower every node, adding its outputs to ``operands`` and deleting each operand after its last use."""
    output_names = [output.name for output in graph.output]
    last_uses = {name: node_index for node_index, node in enumerate(graph.node) for name in node.input}
    last_uses |= dict.fromkeys(output_names, len(graph.node))
    reader_counts = Counter(output_names)
    reader_counts.update(name for node in graph.node if node.op_type != "Shape" for name in set(node.input))
    interior_tensors = _find_interior_tensors(graph)
    for node_index, node in enumerate(graph.node):
        builder.node_name, builder.is_final_node = node.name, interior_tensors.isdisjoint(node.output)
        builder.is_output_used = [name in last_uses and name != "" for name in node.output]
        with error_context(f"node {node.name!r} ({node.op_type})"):
            results = _lower_node(builder, node, [operands[name] if name else None for name in node.input])
            for index, name in enumerate(node.output):
                if not builder.is_output_used[index]:
                    continue
                if index >= len(results) or (result := results[index]) is None:
                    raise Error(f"output {index} ({name!r}) is not supported. Export the model without it.")
                if isinstance(result, Value):
                    result = builder.bind_source_tensor(result, name, reader_counts[name])
                operands[name] = result
        for name in set(node.input):
            if name and last_uses[name] == node_index:
                del operands[name]


def _lower_node(builder: Builder, node: onnx.NodeProto, inputs: list[Operand | None]) -> Sequence[Operand | None]:
    operator = OPERATORS.get((node.domain, node.op_type))
    is_constant = not any(isinstance(x, Value) for x in inputs)
    try:
        is_foldable = is_constant and not (operator and operator.should_skip_folding(inputs))
        if is_foldable and (constants := fold_constants(node, inputs, builder.opset)):
            return constants
        if operator is None:
            domain = f" of domain {node.domain!r}" if node.domain else ""
            raise Error(
                f"this operator{domain} is not supported. Replace it by operators that docs/operators.md lists, "
                "or set `outputs` to tensors that precede it."
            )
        return call_operator(operator, builder, node, inputs)
    except (ValueError, IndexError, TypeError, ArithmeticError, MemoryError) as error:
        shapes = ", ".join(str(x.shape) for x in inputs if x is not None)
        raise Error(f"the attributes or the input shapes {shapes} are invalid for a batch size of 1: {error}") from None


def _find_interior_tensors(graph: onnx.GraphProto) -> set[str]:
    """Return the tensors on which some operator outside POSTPROCESSING_OPERATORS depends."""
    inputs_by_output = {name: node.input for node in graph.node for name in node.output if name}
    roots = (name for node in graph.node if node.op_type not in POSTPROCESSING_OPERATORS for name in node.input)
    return set(find_reachable(roots, lambda name: inputs_by_output.get(name, ())))


def _lower_output(builder: Builder, name: str, x: Operand, is_image: bool) -> Port:
    """Materialize ``x`` in row-major order, and return it as the output port ``name``."""
    if isinstance(x, Constant):
        raise Error("this output is constant. Set `outputs` to the tensors that depend on an input.")
    has_batch_axis = x.shape[:1] == (1,)
    if builder.is_batched and not has_batch_axis:
        raise Error(f"the shape is {x.shape} for a batch size of 1, so axis 0 is not the batch axis.")
    if x.dtype.kind == "f":
        result = builder.materialize_value(x)
    elif isinstance(builder.get_type(x), Integer) and not x.pending_ops:
        result = x
    else:
        raise Error(f"integer arithmetic with an output of type {x.dtype} is not supported. Cast it to float32.")
    if is_image and has_batch_axis and _is_channels_last(builder, result):
        builder.network.channels_last_outputs.add(name)
    return Port(name, x.shape[1:] if has_batch_axis else x.shape, x.dtype.name, builder.materialize_layout(result))


def _is_channels_last(builder: Builder, x: Value) -> bool:
    """Return whether the tensor of ``x`` stores exactly ``x``, in a channels-last order that is not row-major."""
    return (
        len(x.shape) > 2
        and builder.network.tensors[x.tensor].size == x.index.size
        and not np.array_equal(x.index, create_index(x.shape))
        and np.array_equal(x.index, create_index(x.shape, get_channels_last_axes(len(x.shape))))
    )


def _read_finn_annotations(graph: onnx.GraphProto) -> dict[str, Integer]:
    """Return the integer types, by tensor name, with which FINN annotates float tensors that hold integers."""
    types = {}
    for annotation in graph.quantization_annotation:
        for entry in annotation.quant_parameter_tensor_names:
            if entry.key != "finn_datatype" or not isinstance(entry.value, str):
                continue
            if match := re.fullmatch(r"(U?)INT([1-9]|[12]\d|3[01])", entry.value):
                types[annotation.tensor_name] = Integer.from_bits(int(match[2]), signed=not match[1])
            elif entry.value in FINN_DATATYPES:
                types[annotation.tensor_name] = FINN_DATATYPES[entry.value]
    return types


def _apply_annotation(constant: Constant, code_type: Integer | None) -> Constant:
    """Return ``constant`` quantized as ``code_type``, unless that annotation is stale and excludes some element."""
    if code_type is None:
        return constant
    array, lo = constant.array, code_type.lo
    if not ((lo <= array) & (array <= code_type.hi) & ((array - lo) % code_type.stride == 0)).all():
        return constant
    return replace(constant, quantized=QuantizedConstant(array.astype(code_type.dtype), np.ones(()), code_type))
