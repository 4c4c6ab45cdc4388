"""Activation fusion: appends the ops of a Map layer to the activation of the layer that produces its input."""

from ..ir.functions import CLAMP_FUNCTIONS
from ..ir.layers import ArgMax, Map, Rearrange, Softmax
from ..ir.types import Integer
from .mutable_network import MutableLayer, MutableNetwork

PRIMITIVES_WITHOUT_ACTIVATION = ArgMax | Rearrange | Softmax


def fuse_activations(network: MutableNetwork) -> None:
    """Fuse each Map layer into its producer, if it is the only reader of that producer's output.

    An activation that already quantizes absorbs only clamps to a subrange of its type.
    """
    readers, output_tensors = network.find_readers(), network.output_tensors
    producers: dict[int, MutableLayer] = {}
    remaining_layers = []
    for layer in network.layers:
        tensor = layer.inputs[0]
        producer = producers.get(tensor)
        if (
            isinstance(layer.primitive, Map)
            and producer is not None
            and producer.partition == layer.partition
            and not isinstance(producer.primitive, PRIMITIVES_WITHOUT_ACTIVATION)
            and len(readers[tensor]) == 1
            and tensor not in output_tensors
            and (network.is_float(tensor) or not producer.ops or _is_narrowing_clamp(network, producer, layer))
        ):
            producer.ops, producer.output = producer.ops + layer.ops, layer.output
            producer.is_calibrated, producer.output_scale = layer.is_calibrated, layer.output_scale
            producers[layer.output] = producer
        else:
            producers[layer.output] = layer
            remaining_layers.append(layer)
    network.layers = remaining_layers


def _is_narrowing_clamp(network: MutableNetwork, quantizer: MutableLayer, layer: MutableLayer) -> bool:
    """Return whether ``layer`` only clamps the codes of ``quantizer`` to a subrange of their type."""
    wide, narrow = network.tensors[quantizer.output].type, network.tensors[layer.output].type
    is_subrange = isinstance(wide, Integer) and isinstance(narrow, Integer) and wide.contains(narrow)
    return is_subrange and not quantizer.is_calibrated and all(op.function in CLAMP_FUNCTIONS for op in layer.ops)
