"""Sizes the FIFOs from a static schedule of every beat, with samples arriving at the initiation interval.

The schedule is conservative: it overestimates the inputs that each layer waits for, and its latency. No FIFO overflows
in that schedule, and a layer's behaviour depends only on its streams, so no pattern of stalls can deadlock the core.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..hardware.compute_units import (
    ComputeUnit,
    SlidingWindowBuffer,
    compute_loop_offsets,
    require_integer,
    round_up_to_power_of_two,
)
from ..hardware.dataflow_graph import Branch, Connection, DataflowGraph, Edge, Parallelism
from ..ir.arrays import Array, list_divisors
from ..ir.layers import Rearrange
from ..ir.network import Network, Node
from ..ir.streams import Ports, Stream

SAMPLE_COUNT = 4  # enough for the schedule to become periodic
EDGE_LATENCY = 4  # cycles through a FIFO and two width converters
EDGE_CAPACITY = 2  # beats that an edge buffers without a FIFO
REDUCTION_LOOP_COUNT = 3  # the innermost loops of a window buffer, which compute one result


class _Consumer(NamedTuple):
    """A reader of a tensor, and the cycle in which it accepts each beat."""

    endpoint: str
    lanes: int
    accept_times: Array | None  # None for an output port, which is always ready


def _serialize_start_times(ready_times: Array, duration: int = 1) -> Array:
    """Return the start times of operations of ``duration`` cycles that run in order, none before its ready time."""
    elapsed = np.arange(len(ready_times)) * duration
    return np.asarray(np.maximum.accumulate(ready_times - elapsed) + elapsed)


def _compute_arrival_times(valid_times: Array, input_lanes: int, output_lanes: int) -> Array:
    """Return when each beat leaves an edge that converts ``input_lanes`` to ``output_lanes`` and never stalls."""
    beat_count = len(valid_times) * input_lanes // output_lanes
    last_input_beats = ((np.arange(beat_count) + 1) * output_lanes - 1) // input_lanes
    return _serialize_start_times(valid_times[last_input_beats] + EDGE_LATENCY)


def _repeat_per_sample(addresses: Array, sample_beats: int) -> Array:
    return np.add.outer(np.arange(SAMPLE_COUNT) * sample_beats, addresses).ravel()


def _find_last_read_beats(buffer: SlidingWindowBuffer) -> Array:
    """Return an upper bound on the last input beat that each result reads."""
    result_offsets = compute_loop_offsets(buffer.loops[:-REDUCTION_LOOP_COUNT], "address")
    window_offsets = compute_loop_offsets(buffer.loops[-REDUCTION_LOOP_COUNT:], "address")
    last_beats = buffer.start.address + result_offsets + window_offsets.max()
    return _repeat_per_sample(np.clip(last_beats, 0, buffer.sample_beats - 1), buffer.sample_beats)


def _get_buffer_free_times(buffer: SlidingWindowBuffer, finish_times: Array, beat_count: int) -> Array:
    """Return when ``buffer`` has a free entry for each input beat, given each result's finish time."""
    oldest = buffer.start.oldest + compute_loop_offsets(buffer.loops[:-REDUCTION_LOOP_COUNT], "oldest")
    write_limits = np.maximum.accumulate(_repeat_per_sample(oldest, buffer.sample_beats)) + buffer.depth
    blocking_result_counts = np.searchsorted(write_limits, np.arange(beat_count), side="right")
    return np.asarray(np.concatenate([[0], finish_times])[blocking_result_counts])


def _schedule_unit(unit: ComputeUnit, arrival_times: list[Array]) -> tuple[Array, list[Array]]:
    """Return when each output beat of ``unit`` is valid, and when it accepts each beat of each input."""
    result_count, cycles = unit.results_per_sample, unit.cycles_per_result
    buffered_inputs = list(zip(unit.window_buffers, arrival_times, strict=False))
    has_ping_pong_buffers = isinstance(unit.layer.primitive, Rearrange)
    if buffered_inputs:
        operand_times = [times[_find_last_read_beats(buffer)] for buffer, times in buffered_inputs]
    elif has_ping_pong_buffers:
        operand_times = [np.repeat(times.reshape(SAMPLE_COUNT, -1)[:, -1], result_count) for times in arrival_times]
    else:
        operand_times = [times[cycles - 1 :: cycles] for times in arrival_times]
    start_times = _serialize_start_times(np.maximum.reduce(operand_times) + 1, cycles)
    finish_times = start_times + cycles
    if buffered_inputs:
        ready_times = [_get_buffer_free_times(buffer, finish_times, len(times)) for buffer, times in buffered_inputs]
    elif has_ping_pong_buffers:
        free_times = np.concatenate([[0, 0], finish_times[result_count - 1 :: result_count] + 2])[:SAMPLE_COUNT]
        ready_times = [np.repeat(free_times, len(times) // SAMPLE_COUNT) for times in arrival_times]
    else:
        ready_times = [np.repeat(start_times, cycles) if len(arrival_times) > 1 else times for times in arrival_times]
    valid_times = np.add.outer(finish_times + unit.latency, np.arange(unit.beats_per_result)).ravel()
    handshakes = zip(arrival_times, ready_times, strict=True)
    return valid_times, [_serialize_start_times(np.maximum(arrival, ready)) for arrival, ready in handshakes]


def _compute_fifo_depth(valid_times: Array, lanes: int, consumer: _Consumer, is_forked: bool) -> int:
    """Return the FIFO depth that ``consumer`` needs for beats of ``lanes`` elements, or 0 if it needs no FIFO."""
    accept_times = consumer.accept_times
    if accept_times is None:
        return 0
    beats = np.arange(len(valid_times))
    first_output_beats = beats * lanes // consumer.lanes
    if is_forked:  # a full FIFO could cause a deadlock, so a beat counts until its last element is accepted
        departure_times = accept_times[((beats + 1) * lanes - 1) // consumer.lanes]
    elif consumer.lanes <= lanes:  # without a fork, a full FIFO only delays the writer
        departure_times = np.maximum(valid_times, accept_times[first_output_beats] - EDGE_LATENCY)
    else:  # an upsizer stores the beats of its incomplete output
        stall_cycles = accept_times - _compute_arrival_times(valid_times, lanes, consumer.lanes)
        departure_times = valid_times + stall_cycles[first_output_beats]
    departure_counts = np.searchsorted(np.maximum.accumulate(departure_times), valid_times, side="right")
    max_occupancy = int((beats + 1 - departure_counts).max())
    return 0 if max_occupancy <= EDGE_CAPACITY and not is_forked else round_up_to_power_of_two(max_occupancy)


def _choose_input_lanes(tensor: int, size: int, units: Mapping[Node, ComputeUnit], interval: int) -> int:
    """Return the lanes of an input port: those of its widest reader, or else the fewest that meet ``interval``."""
    reader_lanes = (
        lanes
        for node, unit in units.items()
        for input_tensor, lanes in zip(node.inputs, unit.input_lanes, strict=True)
        if input_tensor == tensor
    )
    return max(reader_lanes, default=next(lanes for lanes in list_divisors(size) if size // lanes <= interval))


def build_dataflow_graph(network: Network, units: Mapping[Node, ComputeUnit]) -> DataflowGraph:
    """Return the graph that connects ``units``, the core's layers in topological order, with its FIFO depths."""
    interval = max(unit.initiation_interval for unit in units.values())
    input_tensors, output_tensors = network.get_core_inputs(), network.get_core_outputs()
    streams: dict[int, Stream] = {}
    writers: dict[int, str] = {}
    valid_times: dict[int, Array] = {}
    consumers: dict[int, list[_Consumer]] = defaultdict(list)
    for index, tensor in enumerate(input_tensors):
        size = network.tensors[tensor].size
        lanes = _choose_input_lanes(tensor, size, units, interval)
        streams[tensor] = stream = Stream(require_integer(network.tensors[tensor].type), size, lanes)
        writers[tensor] = f"s{index}"
        valid_times[tensor] = np.arange(SAMPLE_COUNT * stream.beats) * interval // stream.beats
    for node, unit in units.items():
        inputs = list(zip(node.inputs, unit.input_lanes, strict=True))
        arrival_times = [
            _compute_arrival_times(valid_times[tensor], streams[tensor].lanes, lanes) for tensor, lanes in inputs
        ]
        valid_times[node.output], accept_times = _schedule_unit(unit, arrival_times)
        for index, (tensor, lanes) in enumerate(inputs):
            consumers[tensor].append(_Consumer(f"{node.identifier}.in{index}", lanes, accept_times[index]))
        streams[node.output] = Stream(unit.output_type, unit.layer.output.size, unit.output_lanes)
        writers[node.output] = f"{node.identifier}.out"
    for index, tensor in enumerate(output_tensors):
        consumers[tensor].append(_Consumer(f"m{index}", streams[tensor].lanes, None))

    connections = []
    for tensor, stream in streams.items():
        branches, is_forked = [], len(consumers[tensor]) > 1
        for consumer in consumers[tensor]:
            fifo_depth = _compute_fifo_depth(valid_times[tensor], stream.lanes, consumer, is_forked)
            branches.append(Branch(consumer.lanes, fifo_depth, is_port=consumer.accept_times is None))
        edge = Edge(stream, tuple(branches), from_port=tensor in input_tensors)
        readers = tuple(consumer.endpoint for consumer in consumers[tensor])
        connections.append(Connection(writers[tensor].replace(".", "-"), edge, writers[tensor], readers))
    last_beat_time = max(int(valid_times[tensor][streams[tensor].beats - 1]) for tensor in output_tensors)
    return DataflowGraph(
        parallelism={node.identifier: Parallelism(unit.pe, unit.simd) for node, unit in units.items()},
        saturating_layers=tuple(node.identifier for node, unit in units.items() if unit.layer.is_calibrated),
        connections=tuple(connections),
        ports=Ports(*(tuple(streams[tensor] for tensor in tensors) for tensors in (input_tensors, output_tensors))),
        initiation_interval=interval,
        max_latency=last_beat_time + EDGE_LATENCY,
    )
