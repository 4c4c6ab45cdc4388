"""Checks the memory plans of random networks by comparing every pair of buffers."""

import random
from itertools import combinations

import pytest

from bitkiln.ir.memory_planner import KernelMemoryRequirements, plan_memory
from bitkiln.ir.network import Network, Node, Port
from bitkiln.ir.types import Integer, Tensor


def create_network(tensor_sizes, node_inputs):
    """Return a network of byte tensors, in which node ``i`` reads ``node_inputs[i]`` and writes tensor ``i + 1``."""
    nodes = tuple(Node(f"n{i}", f"n{i}", "Map", inputs, i + 1) for i, inputs in enumerate(node_inputs))
    inputs, outputs = ((Port("port", (tensor_sizes[i],), "uint8", i),) for i in (0, len(nodes)))
    return Network(inputs, outputs, tuple(Tensor(size, Integer(0, 255)) for size in tensor_sizes), nodes)


@pytest.mark.parametrize("seed", range(10))
def test_live_buffers_are_aligned_and_disjoint(seed):
    rng = random.Random(seed)
    node_inputs = [(index, rng.randint(0, index)) for index in range(8)]
    network = create_network([rng.randint(1, 99) for _ in range(9)], node_inputs)
    scratch_sizes = [rng.choice([0, 5, 40]) for _ in node_inputs]
    plan = plan_memory(network, list(map(KernelMemoryRequirements, scratch_sizes)), sample_count=2, alignment=4)
    for node_index, scratch_size in enumerate(scratch_sizes):
        later_inputs = {tensor for inputs in node_inputs[node_index:] for tensor in inputs}
        live_tensors = {node_index + 1} | {tensor for tensor in later_inputs if tensor <= node_index}
        buffers = [(plan.tensor_offsets[tensor], 2 * network.tensors[tensor].size) for tensor in live_tensors]
        buffers.append((plan.scratch_offsets[node_index], scratch_size))
        assert all(offset % 4 == 0 and offset + size <= plan.size for offset, size in buffers)
        addresses = [set(range(offset, offset + size)) for offset, size in buffers]
        assert all(first.isdisjoint(second) for first, second in combinations(addresses, 2))


@pytest.mark.parametrize("is_pinned", [False, True])
def test_output_overlaps_its_input_at_the_overlap_offset(is_pinned):
    plan = plan_memory(create_network([100, 100], [(0,)]), [KernelMemoryRequirements(0, [8], is_pinned)], 1, 4)
    assert (plan.tensor_offsets, plan.size) == ({0: 8, 1: 0}, 108)


def test_external_tensors_are_not_allocated():
    network = create_network([100, 12, 100], [(0,), (1,)])
    plan = plan_memory(network, [KernelMemoryRequirements(0)] * 2, 1, 4, external_tensors={0, 2})
    assert (plan.tensor_offsets, plan.size) == ({1: 0}, 12)
