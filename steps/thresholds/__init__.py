"""The thresholds stage: lowers each layer's op sequence from integers to integers to an integer activation."""

from ..engine.step import Step
from ..ir.artifacts import LAYER, declare_streamlined_layer
from ..ir.network import Node


def plan_thresholds(streamlined: Step, node: Node) -> Step:
    """Return the step that lowers the activation of ``node``, a layer in the outputs of ``streamlined``."""
    # The inputs are renamed, so that the layer's identifier is not part of the step's key.
    layer = declare_streamlined_layer(node.identifier)
    return Step(
        streamlined.design,
        "thresholds",
        node.identifier,
        "thresholds.lowering:lower_layer",
        {LAYER.structure.name: streamlined[layer.structure], LAYER.values.name: streamlined[layer.values]},
        tools=("numpy",),
        layer=node.name,
    )
