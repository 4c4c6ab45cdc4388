"""Parses the layers of a model and the calls that connect them, from each serialization that Keras has used."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

from ...errors import Error
from .files import SerializedLayer


@dataclass(frozen=True)
class TensorReference:
    """Identifies one output of one call of a layer. A shared layer has several calls."""

    layer_name: str
    call_index: int = 0
    output_index: int = 0

    @property
    def call_id(self) -> tuple[str, int]:
        return self.layer_name, self.call_index


class LayerCall(NamedTuple):
    """The positional and keyword arguments of one call of a layer."""

    arguments: list[Any]
    keywords: dict[str, Any]


class CallGraph(NamedTuple):
    """A model's layers and their calls, both by layer name, and its input and output tensors."""

    layers: dict[str, SerializedLayer]
    calls: dict[str, list[LayerCall]]
    inputs: list[TensorReference]
    outputs: list[TensorReference]


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Return a copy of the nested lists, tuples and dicts in ``value`` with ``function`` applied to each leaf."""
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_leaves(function, item) for item in value]
    return function(value)


def iterate_leaves(value: Any) -> Iterator[Any]:
    """Yield the leaves of the nested lists, tuples and dicts in ``value``, visiting a dict in sorted key order."""
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from iterate_leaves(item)
    else:
        yield value


def is_model(layer: SerializedLayer) -> bool:
    """Return whether ``layer`` is a sequential or functional model."""
    return isinstance(layer["config"], list) or "layers" in layer["config"]


def parse_call_graph(model: SerializedLayer, is_keras_3: bool) -> CallGraph:
    """Return the call graph of the sequential or functional ``model``."""
    if not is_model(model):
        raise Error(
            f"{model['class_name']} is a subclass of Model, so its computation is Python code. Export it to ONNX."
        )
    config = model["config"]
    return _parse_functional_model(config, is_keras_3) if "input_layers" in config else _parse_sequential_model(model)


def _parse_sequential_model(model: SerializedLayer) -> CallGraph:
    config = model["config"] if isinstance(model["config"], dict) else {"layers": model["config"]}
    layers = list(config["layers"])
    if layers[0]["class_name"] != "InputLayer":
        first_config = layers[0]["config"]
        shape = first_config.get("batch_input_shape") or config.get("build_input_shape")
        input_config = {"name": f"{first_config['name']}_input", "batch_shape": shape}
        layers.insert(0, {"class_name": "InputLayer", "config": input_config})
    outputs = [TensorReference(layer["config"]["name"]) for layer in layers]
    calls = {output.layer_name: [LayerCall([previous], {})] for previous, output in pairwise(outputs)}
    return CallGraph({layer["config"]["name"]: layer for layer in layers}, calls, outputs[:1], outputs[-1:])


def _parse_functional_model(config: dict[str, Any], is_keras_3: bool) -> CallGraph:
    layers = {layer["name"]: layer for layer in config["layers"]}
    calls = {name: [_parse_call(node) for node in layer["inbound_nodes"]] for name, layer in layers.items()}
    inputs, outputs = (list(iterate_leaves(_parse_argument(config[key]))) for key in ("input_layers", "output_layers"))

    # A nested model may count its own definition as a call, which offsets its call indices. Every call is referenced,
    # so the largest index gives the offset.
    last_call_indices: dict[str, int] = {}
    for leaf in iterate_leaves([outputs, calls]):
        if isinstance(leaf, TensorReference):
            last_call_indices[leaf.layer_name] = max(last_call_indices.get(leaf.layer_name, 0), leaf.call_index)

    def correct_call_index(leaf: Any) -> Any:
        if not isinstance(leaf, TensorReference) or not is_model(layers[leaf.layer_name]):
            return leaf
        if is_keras_3:
            offset = 1 if "input_layers" in layers[leaf.layer_name]["config"] else 0
        else:
            offset = last_call_indices[leaf.layer_name] + 1 - len(calls[leaf.layer_name])
        return replace(leaf, call_index=max(leaf.call_index - offset, 0))

    if not is_keras_3:
        calls = {
            name: [LayerCall(*map_leaves(correct_call_index, call)) for call in layer_calls]
            for name, layer_calls in calls.items()
        }
    return CallGraph(layers, calls, inputs, map_leaves(correct_call_index, outputs))


def _parse_argument(value: Any) -> Any:
    """Return ``value`` with each serialized tensor replaced by a TensorReference."""
    if isinstance(value, dict) and value.get("class_name") == "__keras_tensor__":
        return TensorReference(*value["config"]["keras_history"])
    if isinstance(value, dict):
        return {key: _parse_argument(item) for key, item in value.items()}
    if _is_reference(value):
        return value[2] if value[0] == "_CONSTANT_VALUE" else TensorReference(*value[:3])
    return [_parse_argument(item) for item in value] if isinstance(value, list) else value


def _parse_call(node: Any) -> LayerCall:
    """Return the call that an entry of a layer's ``inbound_nodes`` describes."""
    if isinstance(node, dict):
        return LayerCall(_parse_argument(node["args"]), _parse_argument(node["kwargs"]))
    # In Keras 2, ``node`` is the first argument, and each tensor reference in it repeats the keyword arguments.
    reference = node
    while not _is_reference(reference):
        reference = next(iter(reference.values())) if isinstance(reference, dict) else reference[0]
    argument = _parse_argument(node)
    if isinstance(argument, list) and len(argument) == 1 and not _is_reference(node):
        argument = argument[0]
    return LayerCall([argument], _parse_argument(reference[3]) if len(reference) > 3 else {})


def _is_reference(value: Any) -> bool:
    """Return whether ``value`` is ``[layer name, call index, output index]``, optionally followed by keywords."""
    return isinstance(value, list) and len(value) in (3, 4) and isinstance(value[0], str) and isinstance(value[1], int)
