"""Converts a model file of any format into the canonical ONNX graph that later stages rely on.

In that graph, nodes are live, topologically sorted and uniquely named, tensor data is inline, the batch size is
dynamic or 1, and QONNX's operators are in one domain. The library onnx-ir has such passes too, but importing it takes
longer than this whole step.
"""

import heapq
from collections.abc import Collection, Iterator, Sequence
from typing import assert_never

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from ..engine.files import Files
from ..errors import Error, format_suggestion
from ..ir.artifacts import MODEL, MODEL_INPUTS, PORT_SCALES
from ..ir.network import Port
from ..ir.reachability import find_reachable
from . import detect_model_format
from .artifacts import EXTERNAL_FILES, EXTERNAL_PREFIX, MODEL_FILE, WEIGHTS_FILE
from .dialects import normalize_dialects
from .model_inputs import MAX_NODES, create_input_port, make_batch_dynamic


def list_external_files(files: Files) -> Files:
    """Return the paths of the files that hold the model's external tensor data."""
    content = MODEL_FILE.read(files)
    if detect_model_format(content) != "onnx":
        return EXTERNAL_FILES.write([])
    paths = {fields["location"] for _, fields in _iterate_external_tensors(_parse_onnx_model(content))}
    return EXTERNAL_FILES.write(sorted(paths))


def import_model(files: Files, outputs: list[str]) -> Files:
    """Return the canonical graph, its input ports and its port scales.

    ``outputs`` names the tensors to compute, or a Keras model's layers. If it is empty, the model's outputs are used.
    """
    content, weights = MODEL_FILE.read(files), WEIGHTS_FILE.read_optional(files)
    model_format = detect_model_format(content)
    if weights is not None and model_format != "keras":
        raise Error(
            f"`weights` is only for Keras models, but the model's format is {model_format}. Remove the setting."
        )
    port_scales: dict[str, tuple[float, int]] = {}
    match model_format:
        case "keras":
            from .keras.convert import convert_keras_model

            model = convert_keras_model(content, weights, outputs)
            outputs = []  # the converter has selected them
        case "tflite":
            from .tflite.convert import convert_tflite_model

            model, port_scales = convert_tflite_model(content, outputs)
        case "onnx":
            model = _parse_onnx_model(content)
        case _:
            assert_never(model_format)
    _embed_external_data(model, files)
    model = _inline_functions(model)
    ports = _canonicalize_graph(model.graph, outputs)
    normalize_dialects(model)
    make_batch_dynamic(model.graph)
    serialized_model = model.SerializeToString(deterministic=True)
    return MODEL.write(serialized_model) | MODEL_INPUTS.write(ports) | PORT_SCALES.write(port_scales)


def _parse_onnx_model(content: bytes) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError, UnicodeDecodeError:
        model = None
    if model is None or not model.graph.output:
        if content.startswith(b"version https://git-lfs"):
            raise Error("the file is a Git LFS pointer, not a model. Run `git lfs pull`.")
        raise Error(
            f"the file ({len(content):,} bytes) is not a valid ONNX, TFLite or Keras model: it is truncated, corrupt "
            "or in another format. Export the model again."
        )
    return model


def _iterate_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield the initializers and the tensor attributes of ``model``, including those in its functions."""
    yield from model.graph.initializer
    for nodes in (model.graph.node, *(function.node for function in model.functions)):
        yield from (attribute.t for node in nodes for attribute in node.attribute if attribute.HasField("t"))


def _iterate_external_tensors(model: onnx.ModelProto) -> Iterator[tuple[onnx.TensorProto, dict[str, str]]]:
    """Yield each tensor that has external data, with the fields that locate that data."""
    for tensor in _iterate_tensors(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            fields = {entry.key: entry.value for entry in tensor.external_data}
            location = fields.get("location")
            if not isinstance(location, str) or not location or "\0" in location:
                raise Error(
                    f"tensor {tensor.name!r} has external data, but location={location!r} is not a file name. "
                    "Export the model again."
                )
            yield tensor, fields


def _embed_external_data(model: onnx.ModelProto, files: Files) -> None:
    for tensor, fields in list(_iterate_external_tensors(model)):
        content = files[EXTERNAL_PREFIX + fields["location"]]
        try:
            start = int(fields.get("offset", 0))
            stop = start + int(fields.get("length", len(content) - start))
        except ValueError:
            start = stop = -1
        if not 0 <= start <= stop <= len(content):
            raise Error(
                f"tensor {tensor.name!r} (offset={fields.get('offset', 0)}, length={fields.get('length')}) is out of "
                f"the bounds of {fields['location']}, which has {len(content):,} bytes. Use the data file that was "
                "exported with the model."
            )
        tensor.raw_data = content[start:stop]
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")


def _inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return ``model`` without local functions. The node limit applies both before and after inlining."""
    _check_node_count(model)
    if model.functions:
        try:
            model = onnx.inliner.inline_local_functions(model)
        except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
            raise Error(f"the model's local functions cannot be inlined: {error}") from None
        _check_node_count(model)
    return model


def _check_node_count(model: onnx.ModelProto) -> None:
    if (node_count := len(model.graph.node)) > MAX_NODES:
        raise Error(f"the model has {node_count:,} nodes; the limit is {MAX_NODES:,}.")


def _canonicalize_graph(graph: onnx.GraphProto, output_names: list[str]) -> list[Port]:
    """Name, prune and sort the nodes of ``graph`` in place, for ``output_names`` if any. Return its input ports."""
    if sparse_count := len(graph.sparse_initializer):
        raise Error(f"the model has {sparse_count} sparse initializers. Export it with dense initializers.")
    _require_utf8_names(graph)
    initializer_names = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in initializer_names]
    if not inputs:
        raise Error("the model has no inputs other than initializers; at least 1 is required.")
    ports = [create_input_port(value, index) for index, value in enumerate(inputs)]
    input_names = {port.name for port in ports}

    _make_node_names_unique(graph.node)
    tensor_names = {name for node in graph.node for name in node.output} | input_names
    for name in output_names:
        if name not in tensor_names:
            raise Error(f"outputs: the model has no tensor {name!r}. {format_suggestion(name, tensor_names)}")
    output_names = output_names or [value.name for value in graph.output]
    leaf_names = initializer_names | input_names
    nodes = _sort_topologically(_find_live_nodes(graph.node, output_names, leaf_names), leaf_names)
    used_names = {name for node in nodes for name in node.input} | set(output_names)

    # Editing the graph in place avoids a copy of the weights.
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used_names:
            del graph.initializer[index]
    outputs = [onnx.ValueInfoProto(name=name) for name in output_names]
    replacement = onnx.GraphProto(node=nodes, input=inputs, output=outputs)
    for field in ("node", "input", "output", "value_info"):
        graph.ClearField(field)
    graph.MergeFrom(replacement)
    return ports


def _require_utf8_names(graph: onnx.GraphProto) -> None:
    names: list[object] = [value.name for values in (graph.input, graph.output, graph.initializer) for value in values]
    for node in graph.node:
        names += [node.name, node.op_type, node.domain, *node.input, *node.output]
        names += [attribute.name for attribute in node.attribute]
    for name in names:
        if not isinstance(name, str):  # protobuf returns bytes for a string field that is not UTF-8
            raise Error(f"the name {name!r:.80} is not valid UTF-8, so the file is corrupt. Export the model again.")


def _make_node_names_unique(nodes: Sequence[onnx.NodeProto]) -> None:
    """Append its index to each node name that is empty or repeats an earlier one. An empty name takes the op_type."""
    original_names = {node.name for node in nodes}
    assigned_names: set[str] = set()
    for index, node in enumerate(nodes):
        if not node.name or node.name in assigned_names:
            node.name = f"{node.name or node.op_type}_{index}"
            while node.name in original_names or node.name in assigned_names:
                node.name += "_"
        assigned_names.add(node.name)


def _find_live_nodes(
    nodes: Sequence[onnx.NodeProto], output_names: list[str], leaf_names: Collection[str]
) -> list[onnx.NodeProto]:
    """Return the nodes that ``output_names`` depend on, in file order. ``leaf_names`` are inputs and initializers."""
    producer_indices: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in leaf_names or producer_indices.setdefault(name, index) != index:
                raise Error(f"node {node.name!r} redefines tensor {name!r}; each tensor must have one definition.")

    def get_producer_index(name: str) -> int:
        if name not in producer_indices:
            raise Error(f"tensor {name!r} is used, but no node, input or initializer defines it.")
        return producer_indices[name]

    live_indices = find_reachable(
        [get_producer_index(name) for name in output_names if name not in leaf_names],
        lambda index: [get_producer_index(name) for name in nodes[index].input if name and name not in leaf_names],
    )
    return [nodes[index] for index in sorted(live_indices)]


def _sort_topologically(nodes: Sequence[onnx.NodeProto], leaf_names: Collection[str]) -> list[onnx.NodeProto]:
    """Return ``nodes`` with each after its producers and otherwise in their given order, by Kahn's algorithm."""
    pending_inputs = [{name for name in node.input if name and name not in leaf_names} for node in nodes]
    consumer_indices: dict[str, list[int]] = {}
    for index, names in enumerate(pending_inputs):
        for name in names:
            consumer_indices.setdefault(name, []).append(index)
    ready_heap = [index for index, names in enumerate(pending_inputs) if not names]
    sorted_nodes = []
    while ready_heap:
        sorted_nodes.append(node := nodes[heapq.heappop(ready_heap)])
        for name in node.output:
            for index in consumer_indices.pop(name, []):
                pending_inputs[index].remove(name)
                if not pending_inputs[index]:
                    heapq.heappush(ready_heap, index)
    for node, names in zip(nodes, pending_inputs, strict=True):
        if names:
            raise Error(f"the graph has a cycle, which node {node.name!r} depends on.")
    return sorted_nodes
