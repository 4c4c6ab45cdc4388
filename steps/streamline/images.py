"""Finds the tensors of the source model that are images, which a core's ports carry in channels-last order."""

from collections import defaultdict

import onnx

from ..ir.reachability import find_reachable

WINDOW_OPERATORS = {"AveragePool", "Conv", "ConvTranspose", "MaxPool"}
# Axis 1 of their output need not be axis 1 of their inputs.
AXIS_CHANGING_OPERATORS = {"ArgMax", "ArgMin", "Attention", "Einsum", "Flatten", "Gather", "Gemm", "GRU", "LSTM"}
AXIS_CHANGING_OPERATORS |= {"MatMul", "Reshape", "RNN", "Shape", "Size", "Squeeze", "Transpose", "Unsqueeze"}


def find_image_tensors(graph: onnx.GraphProto) -> set[str]:
    """Return the tensors upstream or downstream of a convolution or pool that keep their channels on axis 1."""
    predecessors, successors = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for node in graph.node:
        if node.op_type not in AXIS_CHANGING_OPERATORS:
            for name in filter(None, node.output):
                predecessors[name].extend(node.input)
            for name in filter(None, node.input):
                successors[name].extend(node.output)
    window_nodes = [node for node in graph.node if node.op_type in WINDOW_OPERATORS]
    upstream = find_reachable((name for node in window_nodes for name in node.input), predecessors.__getitem__)
    downstream = find_reachable((name for node in window_nodes for name in node.output), successors.__getitem__)
    return {*upstream, *downstream}


def get_channels_last_axes(rank: int) -> list[int]:
    """Return the permutation that moves axis 1 of ``rank`` axes to the end."""
    return [0, *range(2, rank), 1]
