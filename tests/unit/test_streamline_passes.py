"""The streamlining passes, on small networks that the tests construct directly."""

import pytest

from bitkiln.ir.functions import Op, create_op
from bitkiln.ir.layers import Binary, Map
from bitkiln.ir.network import Port
from bitkiln.ir.types import FLOAT, Integer, Tensor
from bitkiln.streamline.activation_fusion import fuse_activations
from bitkiln.streamline.activation_splitting import split_activations
from bitkiln.streamline.dead_layer_elimination import eliminate_dead_layers
from bitkiln.streamline.layer_naming import assign_layer_names
from bitkiln.streamline.mutable_network import MutableLayer, MutableNetwork

RELU, TANH = create_op("max", 0), Op("tanh")


def create_network(layers, outputs):
    """Return a float network whose input is tensor 0."""
    tensors = [Tensor(2, FLOAT)] * (len(layers) + 1)
    ports = [Port(f"tensor{tensor}", (2,), "float32", tensor) for tensor in (0, *outputs)]
    return MutableNetwork(tensors, layers, ports[:1], ports[1:])


def list_activations(network):
    return [[op.function for op in layer.ops] for layer in network.layers]


def test_dead_layer_elimination_keeps_preprocessing():
    layers = [
        MutableLayer("preprocessing", Map(), [0], 1, partition="before"),
        MutableLayer("dead", Map(), [0], 2),
        MutableLayer("dead_reader", Map(), [2], 3),
        MutableLayer("live", Map(), [0], 4),
        MutableLayer("output", Map(), [4], 5),
    ]
    network = create_network(layers, [5])
    eliminate_dead_layers(network)
    assert [layer.name for layer in network.layers] == ["preprocessing", "live", "output"]


@pytest.mark.parametrize(
    ("outputs", "expected"), [([3], [["max", "tanh"]]), ([2, 3], [["max"], ["tanh"]]), ([1, 3], [[], ["max", "tanh"]])]
)
def test_activation_fusion_stops_at_a_model_output(outputs, expected):
    layers = [
        MutableLayer("add", Binary("add"), [0, 0], 1),
        MutableLayer("relu", Map(), [1], 2, (RELU,)),
        MutableLayer("tanh", Map(), [2], 3, (TANH,)),
    ]
    network = create_network(layers, outputs)
    fuse_activations(network)
    assert list_activations(network) == expected
    network.verify_invariants("activation fusion")


@pytest.mark.parametrize(
    ("bits", "expected"),
    [(8, [["mul", "tanh", "mul", "round_even"]]), (16, [["mul"], ["tanh"], ["mul"], ["round_even"]])],
)
def test_activation_splitting_applies_only_to_wide_outputs(bits, expected):
    ops = create_op("mul", [1, 2]), TANH, create_op("mul", [30, 40]), Op("round_even")
    network = create_network([MutableLayer("add", Binary("add"), [0, 0], 1, ops)], [1])
    network.tensors[1] = Tensor(2, Integer.from_bits(bits, signed=True))
    split_activations(network)
    assert list_activations(network) == expected


def test_compute_layer_keeps_the_node_name():
    layers = [
        MutableLayer("node", Map(), [0], 1, partition="before"),
        MutableLayer("node", Map(), [1], 2),
        MutableLayer("node", Binary("add"), [2, 2], 3),
    ]
    network = create_network(layers, [3])
    assign_layer_names(network)
    assert [layer.name for layer in network.layers] == ["node_map2", "node_map", "node"]
