"""Computes the positions of the boxes in the report's diagrams."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from ..ir.network import Network


class GridPosition(NamedTuple):
    """The position of a node in a layered graph drawing."""

    rank: int  # the column
    row: int


class ArenaBuffer(NamedTuple):
    """A tensor's bytes in the arena, and its live range as indices of layers."""

    name: str
    offset: int
    bytes: int
    first_layer: int
    last_layer: int


def assign_ranks[K: Hashable](dependencies: Mapping[K, Sequence[K]]) -> dict[K, GridPosition]:
    """Return each node's longest-path rank and its row in that rank. ``dependencies`` must be in topological order."""
    positions, row_counts = dict[K, GridPosition](), Counter[int]()
    for node, predecessors in dependencies.items():
        rank = max((positions[predecessor].rank + 1 for predecessor in predecessors), default=0)
        positions[node] = GridPosition(rank, row_counts[rank])
        row_counts[rank] += 1
    return positions


def compute_tensor_positions(network: Network) -> dict[int, GridPosition]:
    """Return the position of each input and layer of ``network``, by the index of its tensor."""
    operands = {port.tensor: () for port in network.inputs} | {node.output: node.inputs for node in network.nodes}
    return assign_ranks(operands)


def list_arena_buffers(network: Network, tensor_offsets: Mapping[int, int]) -> list[ArenaBuffer]:
    """Return the buffer of each input and layer of ``network``, at its offset in ``tensor_offsets``."""
    definitions = {port.tensor: (port.name, 0) for port in network.inputs}
    definitions |= {node.output: (node.name, index) for index, node in enumerate(network.nodes)}
    last_uses = {tensor: index for index, node in enumerate(network.nodes) for tensor in node.inputs}
    last_uses |= {port.tensor: len(network.nodes) - 1 for port in network.outputs}
    return [
        ArenaBuffer(name, tensor_offsets[tensor], network.tensors[tensor].bytes, index, last_uses.get(tensor, index))
        for tensor, (name, index) in definitions.items()
    ]
