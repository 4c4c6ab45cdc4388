"""Converts a Keras model to ONNX by calling the registered converter for each layer call."""

import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from ...errors import Error, error_context, format_suggestion, require
from ...ir.onnx_builder import rename_auxiliary_nodes
from ...ir.reachability import find_reachable
from ...ir.source_map import KERAS_PRODUCER
from ..model_inputs import MAX_NODES, create_input_port
from . import core, garnet, operations, recurrent, windows  # noqa: F401 (importing them registers their converters)
from .builder import KerasGraphBuilder, Tensor
from .call_graph import CallGraph, LayerCall, TensorReference, is_model, iterate_leaves, map_leaves, parse_call_graph
from .files import SerializedLayer, WeightGroup, read_saved_model
from .registry import LAYERS, OPERATIONS, call_converter

# What Python and numpy raise for a configuration with missing keys or values of the wrong type or size.
CONFIG_ERRORS = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, AssertionError, RecursionError)
FILE_ERRORS = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)
KERAS_MODULES = ("keras", "tf_keras", "tensorflow")
FLOAT32_POLICIES = ("float32", "mixed_float16", "mixed_bfloat16")
MAIN_OPS = ("Conv", "ConvTranspose", "MatMul", "Einsum", "MaxPool", "AveragePool", "Softmax", "BatchNormalization")
LAYOUT_OPS = ("Transpose", "Reshape", "Identity")
_OPERATION_FUNCTIONS = [converter.function for converter in OPERATIONS.values()]  # these read no weights


@np.errstate(all="ignore")
def convert_keras_model(content: bytes, weights: bytes | None, output_names: Sequence[str]) -> onnx.ModelProto:
    """Return the Keras model in ``content`` as ONNX, ending at the layers ``output_names`` if there are any.

    ``weights`` is the content of a separate weights file.
    """
    try:
        saved_model = read_saved_model(content, weights)
        graph = parse_call_graph(saved_model.architecture, saved_model.keras_version >= (3,))
        for name in output_names:
            if name not in graph.calls:
                raise Error(f"outputs: the model has no layer {name!r}. {format_suggestion(name, graph.calls)}")
        if output_names:
            graph = graph._replace(outputs=[TensorReference(name) for name in output_names])
        builder = KerasGraphBuilder(graph.layers, saved_model.keras_version)
        return _ModelConverter(builder).convert_model(graph, saved_model.weights)
    except (*CONFIG_ERRORS, *FILE_ERRORS) as error:
        raise Error(f"the Keras model is truncated or corrupt ({error}). Save it again.") from None


class _ModelConverter:
    def __init__(self, builder: KerasGraphBuilder) -> None:
        self._builder = builder
        self._assigned_names: set[str] = set()

    def convert_model(self, graph: CallGraph, weights: WeightGroup) -> onnx.ModelProto:
        """Return the ONNX model for the top-level Keras model ``graph``."""
        builder, graph_inputs, inputs = self._builder, [], []
        for index, reference in enumerate(graph.inputs):
            name = builder.scope_name = reference.layer_name
            config = graph.layers[name]["config"]
            shape = config.get("batch_shape") or config.get("batch_input_shape")
            if not shape:
                raise Error(
                    f"input {name!r} has no shape, because the model was saved before it was built. "
                    "Add an Input layer, and save the model again."
                )
            element_type = helper.np_dtype_to_tensor_dtype(np.dtype(config.get("dtype") or "float32"))
            graph_inputs.append(helper.make_tensor_value_info(name, element_type, ["batch", *shape[1:]]))
            x = Tensor(builder, name, (1, *create_input_port(graph_inputs[-1], index).shape), element_type)
            self._assigned_names.add(name)
            inputs.append(x if element_type == TensorProto.FLOAT else builder.Cast(x, to=TensorProto.FLOAT))
        outputs = self._convert_graph(graph, weights, inputs, name_prefix="")
        return builder.build_model(KERAS_PRODUCER, graph_inputs, [y.name for y in outputs])

    def _convert_graph(
        self, graph: CallGraph, weights: WeightGroup, inputs: Sequence[Tensor], name_prefix: str
    ) -> list[Tensor]:
        """Convert a model and return its outputs. ``name_prefix`` is empty unless the model is nested."""
        layer_weights = dict(zip(graph.layers, weights.split_by_layer(list(graph.layers.values())), strict=True))
        tensors = dict(zip(graph.inputs, inputs, strict=True))

        def resolve_reference(value: Any) -> Any:
            return tensors[value] if isinstance(value, TensorReference) else value

        for name, call_index in _sort_live_calls(graph):
            call = LayerCall(*map_leaves(resolve_reference, graph.calls[name][call_index]))
            outputs = self._convert_layer(graph.layers[name], layer_weights[name], call, name_prefix + name)
            if not name_prefix:
                outputs = [self._name_output(y, name) for y in outputs]
            tensors |= {TensorReference(name, call_index, index): y for index, y in enumerate(outputs)}
        return [tensors[reference] for reference in graph.outputs]

    def _convert_layer(self, layer: SerializedLayer, weights: WeightGroup, call: LayerCall, name: str) -> list[Tensor]:
        builder, class_name = self._builder, layer["class_name"]
        if is_model(layer):
            inputs = [x for x in iterate_leaves(call.arguments) if isinstance(x, Tensor)]
            require(not call.keywords.get("training"), "training", True)
            return self._convert_graph(parse_call_graph(layer, builder.is_keras_3), weights, inputs, f"{name}/")
        if class_name == "TimeDistributed":  # merges the time axis into the batch axis
            (x,) = call.arguments
            inner_call = LayerCall([x.reshape_samples(*x.shape[2:])], call.keywords)
            (y,) = self._convert_layer(layer["config"]["layer"], weights.get_wrapped_layer(), inner_call, name)
            return [y.reshape_samples(x.shape[1], *y.shape[1:])]
        builder.scope_name, builder.class_name = name, class_name
        first_node_index = len(builder.nodes)
        with error_context(f"layer {name!r} ({class_name})"):
            function, config = _find_converter(layer)
            # Integer scalars among the weights are training step counters.
            builder.unread_weights = (array for array in weights.read_arrays() if array.ndim or array.dtype.kind == "f")
            try:
                outputs = call_converter(function, [builder, *call.arguments], config | call.keywords)
            except (*CONFIG_ERRORS, MemoryError) as error:
                raise Error(f"the configuration is invalid for the inputs {call.arguments}: {error}") from None
            if function not in _OPERATION_FUNCTIONS and next(builder.unread_weights, None) is not None:
                raise Error(
                    f"the file has more weights for this layer than {class_name} uses with this configuration. "
                    "Check whether it is a custom layer."
                )
            if len(builder.nodes) > MAX_NODES:
                raise Error(f"this layer brings the graph to {len(builder.nodes):,} nodes; the limit is {MAX_NODES:,}.")
        if nodes := builder.nodes[first_node_index:]:
            rename_auxiliary_nodes(nodes, max(nodes, key=_get_naming_priority))
        return list(iterate_leaves(outputs))

    def _name_output(self, y: Tensor, layer_name: str) -> Tensor:
        """Return ``y`` under the name of its layer, by which the `outputs` setting and the results refer to it."""
        name, suffix = layer_name, 0
        while name in self._assigned_names:
            suffix += 1
            name = f"{layer_name}:{suffix}"
        self._assigned_names.add(name)
        self._builder.nodes.append(helper.make_node("Identity", [y.name], [name], f"{name}_output"))
        return replace(y, name=name)


def _get_naming_priority(node: onnx.NodeProto) -> tuple[bool, bool]:
    """Return a sort key; among the nodes of a layer, the one with the largest key keeps the layer's name."""
    return node.op_type in MAIN_OPS, node.op_type not in LAYOUT_OPS


def _find_converter(layer: SerializedLayer) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Return the converter function for ``layer`` and the configuration to call it with."""
    name, config, module = layer["class_name"], dict(layer["config"]), layer.get("module", "keras") or ""
    if name == "Lambda":
        raise Error(
            "the layer contains Python code, which bitkiln never executes. "
            "Replace it with built-in Keras layers or `keras.ops`."
        )
    policy = config.get("dtype") or "float32"
    if isinstance(policy, dict):
        policy = policy["config"].get("name")
    require(policy in FLOAT32_POLICIES, "dtype", policy, "Save the model in float32.")
    if name in ("TFOpLambda", "SlicingOpLambda") or "trainable" not in config:  # only operations lack that key
        name = config.pop("function", name).rpartition(".")[2].replace("_", "").lower()
        converter = OPERATIONS.get(name)
    elif module.startswith(KERAS_MODULES) or name.startswith(("Q", "GarNet")):
        converter = LAYERS.get(name)
    else:  # a custom class may have the same name as a built-in layer
        converter = None
    if converter is None:
        raise Error(
            f"{name} is not supported. Replace it with a layer that docs/operators.md lists, or set `outputs` to end "
            "the network before it."
        )
    return converter.function, config


def _sort_live_calls(graph: CallGraph) -> Iterator[tuple[str, int]]:
    """Yield the (layer name, call index) of each call that the outputs depend on, in topological order."""
    input_calls = {reference.call_id for reference in graph.inputs}

    def list_dependencies(call_id: tuple[str, int]) -> list[tuple[str, int]]:
        if call_id in input_calls:
            return []
        layer_name, call_index = call_id
        leaves = iterate_leaves(graph.calls[layer_name][call_index])
        return [leaf.call_id for leaf in leaves if isinstance(leaf, TensorReference)]

    sorted_calls = set(input_calls)
    for call_id in find_reachable((reference.call_id for reference in graph.outputs), list_dependencies):
        for dependency in list_dependencies(call_id):
            if dependency not in sorted_calls:
                raise Error(f"the model has a cycle: layer {dependency[0]!r} depends on itself.")
        if call_id not in input_calls:
            sorted_calls.add(call_id)
            yield call_id
