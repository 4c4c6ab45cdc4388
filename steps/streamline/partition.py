"""Partitioning: separates the core from its driver, so that the core has one port for each model input and output.

The driver keeps the quantization of each input, one positive scale for each output, a final softmax or top-1, and the
channels-last order of images.
"""

import numpy as np
from msgspec import structs

from ..ir.activations import OpSequence
from ..ir.functions import (
    AFFINE_FUNCTIONS,
    CLAMP_FUNCTIONS,
    Op,
    compute_period,
    create_op,
    evaluate_ops,
    get_affine_map,
    get_uniform_affine_map,
)
from ..ir.layers import ArgMax, Map, Rearrange, Softmax
from ..ir.network import Port
from ..ir.types import FLOAT, Integer
from ..runtime.reference import apply_activation
from .mutable_network import MutableLayer, MutableNetwork
from .ports import parse_quantizer

PARTITION_ORDER = ("before", "core", "after")


def partition_layers(network: MutableNetwork) -> None:
    """Set the ``partition`` of each layer that the driver runs, and sort the layers by partition."""
    _mark_postprocessing(network)
    while _merge_equal_quantizers(network) or _hoist_quantizer(network):
        pass
    for port in network.inputs:
        _mark_quantizer(network, port)
    _insert_identity_layers(network)
    network.layers.sort(key=lambda layer: PARTITION_ORDER.index(layer.partition))


def _mark_postprocessing(network: MutableNetwork) -> None:
    """Move a final softmax or top-1, uniform output scales and channels-first transposes to the driver."""
    readers = network.find_readers()
    # These layers and all their successors only select or map the elements of one tensor.
    trailing_layers: set[MutableLayer] = set()
    for layer in reversed(network.layers):
        is_unary = len(layer.inputs) == 1 and isinstance(layer.primitive, Map | Rearrange | ArgMax | Softmax)
        if (layer.is_max_pool or is_unary) and trailing_layers.issuperset(readers[layer.output]):
            trailing_layers.add(layer)
    postprocessed: set[int] = set()
    for layer in network.layers:
        is_postprocessing = isinstance(layer.primitive, ArgMax | Softmax) or layer.inputs[0] in postprocessed
        if layer in trailing_layers and is_postprocessing:
            layer.partition = "after"
            postprocessed.add(layer.output)
    for layer in reversed(network.layers):
        if layer.partition != "core" or any(reader.partition == "core" for reader in readers[layer.output]):
            continue
        names = {port.name for port in network.outputs if port.tensor == layer.output}
        if isinstance(layer.primitive, Rearrange):
            if not readers[layer.output] and names and names <= network.channels_last_outputs:
                layer.partition = "after"
        elif (
            isinstance(layer.primitive, Map)
            and not network.is_float(layer.inputs[0])
            and network.is_float(layer.output)
        ):
            layer.partition = "after" if get_uniform_affine_map(layer.ops) else "core"


def _find_input_copies(network: MutableNetwork) -> set[int]:
    """Return the float tensors that hold only elements of the model's inputs, and padding."""
    copies = {port.tensor for port in network.inputs if network.is_float(port.tensor)}
    for layer in network.layers:
        if isinstance(layer.primitive, Rearrange) and copies.issuperset(layer.inputs):
            copies.add(layer.output)
    return copies


def _get_quantizer_type(network: MutableNetwork, layer: MutableLayer) -> Integer | None:
    """Return the type of the codes, if ``layer`` is an affine quantizer in the core."""
    code_type = network.tensors[layer.output].type
    if layer.partition == "core" and isinstance(layer.primitive, Map) and isinstance(code_type, Integer):
        return code_type if parse_quantizer(layer.ops, code_type) else None
    return None


def _merge_equal_quantizers(network: MutableNetwork) -> bool:
    """Merge two equal quantizers of one input, and return whether a pair was merged."""
    copies, quantizers = _find_input_copies(network), dict[object, MutableLayer]()
    for layer in network.layers:
        if layer.inputs[0] in copies and (code_type := _get_quantizer_type(network, layer)):
            ops = tuple((op.function, None if op.operand is None else op.operand.tobytes()) for op in layer.ops)
            first = quantizers.setdefault((layer.inputs[0], code_type, ops, layer.is_calibrated), layer)
            if first is not layer:
                network.layers.remove(layer)
                _redirect_readers(network, network.layers, layer.output, first.output)
                return True
    return False


def _hoist_quantizer(network: MutableNetwork) -> bool:
    """Move one quantizer ahead of a pad, slice or concatenation of inputs, and return whether one was moved."""
    copies, readers, outputs = _find_input_copies(network), network.find_readers(), network.output_tensors
    for index, layer in enumerate(network.layers):
        rearrange = layer.primitive
        is_movable = layer.partition == "core" and layer.output in copies - outputs and len(readers[layer.output]) == 1
        if not is_movable or not isinstance(rearrange, Rearrange):
            continue
        (quantizer,) = readers[layer.output]
        code_type = _get_quantizer_type(network, quantizer)
        if code_type is None or compute_period(quantizer.ops) > 1 or quantizer.is_calibrated:
            continue
        if rearrange.pad_value is not None:
            if not code_type.contains(Integer(0, 0)):
                continue
            codes = apply_activation(OpSequence(quantizer.ops), rearrange.pad_value, FLOAT, code_type)
            layer.primitive = structs.replace(rearrange, pad_value=codes)
        hoisted = [
            MutableLayer(quantizer.name, Map(), [tensor], network.add_tensor_like(tensor, code_type), quantizer.ops)
            for tensor in layer.inputs
        ]
        layer.inputs, layer.output = [hoisted_layer.output for hoisted_layer in hoisted], quantizer.output
        network.layers.remove(quantizer)
        network.layers[index:index] = hoisted
        return True
    return False


def _mark_quantizer(network: MutableNetwork, port: Port) -> None:
    """Move to the driver the model's quantizer of the float input ``port``, or else its affine scaling."""
    tensor = [port.tensor, *(layer.output for layer in network.get_preprocessing(port))][-1]
    if not network.is_float(tensor) or tensor in network.output_tensors:
        return
    readers = network.find_readers()[tensor]
    if not readers:  # the core discards an unused input, so one bit is sufficient
        codes = network.add_tensor_like(tensor, Integer(0, 1))
        network.layers.append(MutableLayer(port.name, Map(), [tensor], codes, (Op("round_even"),), partition="before"))
    elif len(readers) == 1 and isinstance((layer := readers[0]).primitive, Map) and layer.partition == "core":
        if code_type := _get_quantizer_type(network, layer):
            layer.partition = "before"
            _move_clamps_to_core(network, layer, code_type)
        elif network.is_float(layer.output) and all(op.function in AFFINE_FUNCTIONS for op in layer.ops):
            layer.partition = "before" if get_affine_map(layer.ops, compute_period(layer.ops))[0].all() else "core"


def _move_clamps_to_core(network: MutableNetwork, quantizer: MutableLayer, code_type: Integer) -> None:
    """Split off clamps that are narrower than the port's type, such as a ReLU before a signed quantizer."""
    extremes = np.repeat([[-1e300], [1e300]], compute_period(quantizer.ops), axis=1)
    lo, hi = np.sort(np.clip(evaluate_ops(quantizer.ops, extremes), code_type.lo, code_type.hi), axis=0)
    if (lo > code_type.lo).any() or (hi < code_type.hi).any():
        codes = network.add_tensor_like(quantizer.output, code_type)
        clamp = MutableLayer(
            quantizer.name, Map(), [codes], quantizer.output, (create_op("max", lo), create_op("min", hi))
        )
        quantizer.ops, quantizer.output = (
            tuple(op for op in quantizer.ops if op.function not in CLAMP_FUNCTIONS),
            codes,
        )
        network.layers.insert(network.layers.index(quantizer) + 1, clamp)


def _insert_identity_layers(network: MutableNetwork) -> None:
    """Add an identity layer wherever an output is an input, so that the core writes every output port."""
    postprocessing = network.get_layers("after")
    core_outputs = network.output_tensors | {tensor for layer in postprocessing for tensor in layer.inputs}
    for port in network.inputs:
        for tensor in (port.tensor, *(layer.output for layer in network.get_preprocessing(port))):
            if tensor in core_outputs:
                copy = network.add_tensor(network.tensors[tensor])
                _redirect_readers(network, postprocessing, tensor, copy)
                network.layers.append(MutableLayer(port.name, Map(), [tensor], copy))


def _redirect_readers(network: MutableNetwork, layers: list[MutableLayer], old_tensor: int, new_tensor: int) -> None:
    """Make ``layers`` and the model's outputs read ``new_tensor`` instead of ``old_tensor``."""
    for layer in layers:
        layer.inputs = [new_tensor if tensor == old_tensor else tensor for tensor in layer.inputs]
    network.outputs = [
        structs.replace(port, tensor=new_tensor) if port.tensor == old_tensor else port for port in network.outputs
    ]
