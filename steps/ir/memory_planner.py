"""Allocates tensors and scratch buffers in one arena. Buffers with disjoint live ranges share memory."""

import random
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from .network import Network

MAX_SEARCH_ALLOCATIONS = 60_000  # the number of buffers times the number of allocation orders that are tried
MAX_SIZE_CUTOFFS = 32


class KernelMemoryRequirements(NamedTuple):
    """The scratch memory that a layer's kernel needs, and how its output may overlap its inputs."""

    scratch_bytes: int
    # Per input: the output may overlap it if no later layer reads it and the output starts at least this many bytes
    # before it.
    overlap_offsets: Sequence[int] = ()
    is_pinned: bool = False  # an overlapping output must start exactly that many bytes before the input


class MemoryPlan(NamedTuple):
    """The byte offset of every buffer in an arena of ``size`` bytes."""

    tensor_offsets: dict[int, int]  # by tensor index
    scratch_offsets: list[int]  # by node index
    size: int
    peak_node_index: int  # the node during which the most bytes are live


class _Buffer(NamedTuple):
    size: int
    first_node: int  # the live range, as inclusive node indices
    last_node: int


class _Allocation(NamedTuple):
    """The result of one allocation order. Tuple comparison ranks the lowest end offsets first."""

    descending_end_offsets: list[int]
    order: list[int]
    offsets: list[int]  # by buffer index


# Per buffer, a list of (other buffer, start, stop): the buffer's offset minus the other's must not lie in the open
# interval (start, stop).
_InterferenceGraph = list[list[tuple[int, int, int]]]


def plan_memory(
    network: Network,
    requirements: Sequence[KernelMemoryRequirements],
    sample_count: int,
    alignment: int,
    external_tensors: Collection[int] = (),
) -> MemoryPlan:
    """Return the arena layout for ``sample_count`` samples, which excludes ``external_tensors``.

    ``requirements`` has one entry per node. Every offset is a multiple of ``alignment``.
    """

    def align_size(size: int) -> int:
        return size + -size % alignment

    node_count = len(network.nodes)
    live_ranges = _compute_live_ranges(network)
    arena_tensors = [tensor for tensor in live_ranges if tensor not in external_tensors]
    buffer_indices = {tensor: index for index, tensor in enumerate(arena_tensors)}
    buffers = [
        _Buffer(align_size(network.tensors[tensor].bytes * sample_count), *live_ranges[tensor])
        for tensor in arena_tensors
    ]
    buffers += [_Buffer(align_size(kernel.scratch_bytes), index, index) for index, kernel in enumerate(requirements)]
    overlaps = {
        (buffer_indices[node.output], buffer_indices[tensor]): (align_size(overlap_offset), kernel.is_pinned)
        for node_index, (node, kernel) in enumerate(zip(network.nodes, requirements, strict=True))
        for tensor, overlap_offset in zip(node.inputs, kernel.overlap_offsets, strict=False)
        if live_ranges[tensor][1] == node_index
    }
    live_buffers: list[list[int]] = [[] for _ in range(node_count + 1)]
    for index, buffer in enumerate(buffers):
        if buffer.size:
            for node_index in range(buffer.first_node, buffer.last_node + 1):
                live_buffers[node_index].append(index)
    interference = _build_interference_graph(buffers, live_buffers, overlaps)
    offsets = _search_offsets(buffers, interference, MAX_SEARCH_ALLOCATIONS // len(buffers) if overlaps else 0)

    def count_live_bytes(node_index: int) -> int:
        intervals = sorted((offsets[index], offsets[index] + buffers[index].size) for index in live_buffers[node_index])
        byte_count = end = 0
        for start, stop in intervals:
            byte_count += max(stop - max(start, end), 0)
            end = max(end, stop)
        return byte_count

    return MemoryPlan(
        tensor_offsets=dict(zip(arena_tensors, offsets, strict=False)),
        scratch_offsets=offsets[len(arena_tensors) :],
        size=max(offset + buffer.size for offset, buffer in zip(offsets, buffers, strict=True)),
        peak_node_index=max(range(max(node_count, 1)), key=count_live_bytes),
    )


def _compute_live_ranges(network: Network) -> dict[int, list[int]]:
    """Return [first, last] node indices by tensor. The network's outputs stay live beyond the last node."""
    live_ranges = {port.tensor: [0, 0] for port in network.inputs}
    for node_index, node in enumerate(network.nodes):
        live_ranges[node.output] = [node_index, node_index]
        for tensor in node.inputs:
            live_ranges[tensor][1] = node_index
    for port in network.outputs:
        live_ranges[port.tensor][1] = len(network.nodes)
    return live_ranges


def _build_interference_graph(
    buffers: Sequence[_Buffer], live_buffers: Sequence[list[int]], overlaps: Mapping[tuple[int, int], tuple[int, bool]]
) -> _InterferenceGraph:
    """Return the constraints between buffers that are live together.

    ``overlaps`` maps (output buffer, input buffer) to the kernel's overlap offset and whether that is pinned.
    """
    interference: _InterferenceGraph = [[] for _ in buffers]
    for node_index, indices in enumerate(live_buffers):
        for new in (index for index in indices if buffers[index].first_node == node_index):
            new_size = buffers[new].size
            for old in (index for index in indices if buffers[index].first_node < node_index or index < new):
                overlap_offset, is_pinned = overlaps.get((new, old), (new_size, False))
                intervals = [(-min(overlap_offset, new_size), buffers[old].size)]
                if is_pinned:
                    intervals.append((-new_size, -overlap_offset))
                interference[new] += [(old, start, stop) for start, stop in intervals]
                interference[old] += [(new, -stop, -start) for start, stop in intervals]
    return interference


def _allocate_first_fit(buffers: Sequence[_Buffer], interference: _InterferenceGraph, order: list[int]) -> _Allocation:
    """Assign each buffer, in ``order``, the lowest offset that the buffers before it allow."""
    offsets: dict[int, int] = {}
    for index in order:
        offset = 0
        forbidden_intervals = (
            (offsets[other] + start, offsets[other] + stop)
            for other, start, stop in interference[index]
            if other in offsets
        )
        for start, stop in sorted(forbidden_intervals):
            if start >= offset:
                break
            offset = max(offset, stop)
        offsets[index] = offset
    end_offsets = sorted((offset + buffers[index].size for index, offset in offsets.items()), reverse=True)
    return _Allocation(end_offsets, order, [offsets[index] for index in range(len(buffers))])


def _search_offsets(buffers: Sequence[_Buffer], interference: _InterferenceGraph, max_attempts: int) -> list[int]:
    """Return each buffer's offset in the best allocation from heuristic orders and a seeded random local search."""
    largest_first = sorted(range(len(buffers)), key=lambda index: -buffers[index].size)
    best = _allocate_first_fit(buffers, interference, largest_first)
    # An output overlaps its input from a lower offset, so large buffers are best allocated in reverse execution order.
    for min_size in sorted({buffer.size for buffer in buffers}, reverse=True)[: min(max_attempts, MAX_SIZE_CUTOFFS)]:
        order = sorted(largest_first, key=lambda i: -buffers[i].first_node if buffers[i].size >= min_size else 1)
        best = min(best, _allocate_first_fit(buffers, interference, order))
    rng = random.Random(0)
    for _ in range(min(max_attempts, 2 * len(buffers) ** 2)):
        order = best.order.copy()
        moved_index = order.pop(int(rng.random() * len(order)))
        order.insert(int(rng.random() * (len(order) + 1)), moved_index)
        candidate = _allocate_first_fit(buffers, interference, order)
        if candidate.descending_end_offsets <= best.descending_end_offsets:
            best = candidate
    return best.offsets
