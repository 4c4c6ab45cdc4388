"""Dead layer elimination."""

from ..ir.reachability import find_reachable
from .mutable_network import MutableNetwork


def eliminate_dead_layers(network: MutableNetwork) -> None:
    """Remove the layers that no output depends on. Preprocessing stays, because an unused input keeps its port."""
    inputs_by_output = {layer.output: layer.inputs for layer in network.layers}
    roots = network.output_tensors | {layer.output for layer in network.get_layers("before")}
    live_tensors = find_reachable(roots, lambda tensor: inputs_by_output.get(tensor, ()))
    network.layers = [layer for layer in network.layers if layer.output in live_tensors]
