"""The action of the streamline step: lowers the model, runs the passes in order, and serializes the result."""

from typing import Any

import onnx

from ..engine.files import Files
from ..ir.arrays import write_arrays
from ..ir.artifacts import MODEL, MODEL_INPUTS, NETWORK, PORT_FORMATS, SOURCE_MAP, declare_streamlined_layer
from ..ir.dataset import read_dataset
from .activation_fusion import fuse_activations
from .dead_layer_elimination import eliminate_dead_layers
from .fixed_point import convert_to_fixed_point
from .layer_naming import assign_layer_names
from .lowering import lower_model
from .mutable_network import MutableNetwork
from .partition import partition_layers
from .ports import infer_port_formats
from .precision import Precision


def streamline_model(
    files: Files, bits: int | None, by_layer: list[tuple[str, dict[str, Any]]], inputs: dict[str, str]
) -> Files:
    """Return the network, its layers and its source map for the ONNX model in ``files``.

    ``bits`` is the default fixed-point width, or None to keep float32. ``by_layer`` has the precision settings for
    each pattern under ``layers``, and ``inputs`` has the declared format of each input.
    """
    model = onnx.load_model_from_string(MODEL.read(files))
    node_names = [node.name for node in model.graph.node]
    precision = None if bits is None else Precision.from_settings(bits, by_layer, node_names)

    network = lower_model(model, MODEL_INPUTS.read(files), inputs, precision)
    eliminate_dead_layers(network)
    network.verify_invariants("lowering")
    fuse_activations(network)
    network.verify_invariants("activation fusion")
    if precision:
        partition_layers(network)
        network.verify_invariants("partitioning")
        convert_to_fixed_point(network, precision, read_dataset(files))
        network.verify_invariants("fixed-point conversion")
    assign_layer_names(network)

    outputs = _serialize_network(network)
    if precision:
        outputs |= PORT_FORMATS.write(infer_port_formats(network))
    return outputs


def _serialize_network(network: MutableNetwork) -> dict[str, bytes]:
    graph, layers = network.build_network()
    outputs = NETWORK.write(graph) | write_arrays(SOURCE_MAP, network.build_source_map())
    for node, layer in zip(graph.nodes, layers, strict=True):
        outputs |= write_arrays(declare_streamlined_layer(node.identifier), layer)
    return outputs
