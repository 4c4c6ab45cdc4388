"""Tests the naming, pruning, sorting and validation of an imported ONNX graph."""

import itertools

import onnx
import pytest
from onnx import helper

import bitkiln
from bitkiln.importers import detect_model_format
from bitkiln.importers.model import import_model
from bitkiln.ir.artifacts import MODEL


def import_nodes(nodes, outputs=()):
    """Import a graph from x to y of ``nodes``, each (name, inputs, output), and return the resulting nodes' names."""
    graph = helper.make_graph(
        [helper.make_node("Sum", list(inputs), [output], name) for name, inputs, output in nodes],
        "test",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1, 2])],
        [helper.make_empty_tensor_value_info("y")],
    )
    files = import_model({"model": helper.make_model(graph).SerializeToString()}, list(outputs))
    return [node.name for node in onnx.load_model_from_string(MODEL.read(files)).graph.node]


def test_order_is_the_topological_order_closest_to_the_file():
    for nodes in itertools.permutations([("a", "x", "a"), ("b", "aa", "b"), ("c", "x", "c"), ("y", "bc", "y")]):
        orders = itertools.permutations(name for name, _, _ in nodes)  # lexicographic in the file's positions
        expected = next(order for order in orders if order[-1] == "y" and order.index("a") < order.index("b"))
        assert import_nodes(nodes) == list(expected)


def test_dead_nodes_are_removed():
    nodes = [("first", "x", "a"), ("dead", "?", "b"), ("last", "a", "y")]
    assert import_nodes(nodes) == ["first", "last"]
    assert import_nodes(nodes, outputs=["a"]) == ["first"]


def test_empty_and_repeated_names_become_unique():
    nodes = [("", "x", "a"), ("Sum_0", "a", "b"), ("node", "b", "c"), ("node", "c", "y")]
    assert import_nodes(nodes) == ["Sum_0_", "Sum_0", "node", "node_3"]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([("first", "y", "a"), ("last", "a", "y")], "cycle, which node 'first' depends on"),
        ([("first", "x", "y"), ("last", "x", "y")], "node 'last' redefines tensor 'y'"),
        ([("first", "a", "y")], "tensor 'a' is used, but no node"),
    ],
)
def test_malformed_graphs_are_rejected(nodes, message):
    with pytest.raises(bitkiln.Error, match=message):
        import_nodes(nodes)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"\x1c\0\0\0TFL3", "tflite"),
        (b"\x89HDF\r\n", "keras"),
        (b"PK\x03\x04", "keras"),
        ("\ufeff\n {}".encode(), "keras"),
        (b"\x08\x0a", "onnx"),
    ],
)
def test_format_is_detected_from_content(content, expected):
    assert detect_model_format(content) == expected
