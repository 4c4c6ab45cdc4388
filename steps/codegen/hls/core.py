"""The codegen step for the HLS project: the top-level function, its testbench and its Tcl script."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ...engine.files import Files
from ...hardware.artifacts import DATAFLOW_GRAPH
from ...hardware.compute_units import require_integer
from ...hardware.dataflow_graph import DataflowGraph
from ...hardware.netlist import StructuralNetlist
from ...ir.artifacts import NETWORK
from ...ir.layers import read_layers
from ...ir.network import Network
from ...ir.streams import Stream
from ...tools.jinja import render_template
from ..artifacts import HLS_PROJECT_TEMPLATES

MIN_CHANNEL_DEPTH = 2


class Channel(NamedTuple):
    """A FIFO between two kernels, or an array of wires with ``io: parallel``."""

    name: str
    stream: Stream
    depth: int


class Call(NamedTuple):
    """A call of a kernel in the top-level function."""

    function: str
    template_arguments: list[Stream | int]  # a stream is written as the type of its beats
    arguments: list[str]


class _TopFunction:
    """The body of the top-level function: a dataflow region, or one pipeline with ``io: parallel``.

    The calls are in topological order, because C simulation runs them sequentially.
    """

    def __init__(self, network: Network, graph: DataflowGraph, is_parallel: bool) -> None:
        self.channels: dict[str, Channel] = {}
        self.calls: list[Call] = []
        self._network = network
        self._ports = graph.ports
        self._edges = {connection.writer: connection.edge for connection in graph.connections}
        self._is_parallel = is_parallel
        self._channels_by_reader: dict[str, Channel] = {}
        self._readers: dict[int, list[str]] = defaultdict(list)
        for node in network.get_nodes("core"):
            for index, tensor in enumerate(node.inputs):
                self._readers[tensor].append(f"{node.identifier}.in{index}")
        for index, tensor in enumerate(network.get_core_outputs()):
            self._readers[tensor].append(f"m{index}")

    def emit_body(self, saturating_layers: Sequence[str]) -> None:
        """Add all channels and calls. Each of ``saturating_layers`` also writes a saturation flag."""
        for index, (tensor, port) in enumerate(zip(self._network.get_core_inputs(), self._ports.inputs, strict=True)):
            source = self._add_source_channel(tensor, writer := f"s{index}")
            beats_per_word = port.lanes // source.stream.lanes
            self.calls.append(Call("bk::read_port", [source.stream, port.beats, beats_per_word], [writer, source.name]))
            self._emit_edge(tensor, writer, source)
        for node in self._network.get_nodes("core"):
            source = self._add_source_channel(node.output, writer := f"{node.identifier}.out")
            inputs = (self._channels_by_reader[f"{node.identifier}.in{index}"] for index in range(len(node.inputs)))
            arguments = [channel.name for channel in (*inputs, source)]
            if node.identifier in saturating_layers:
                arguments.append(f"saturated_{node.identifier}")
            self.calls.append(Call(f"layer_{node.identifier}::run_layer", [], arguments))
            self._emit_edge(node.output, writer, source)
        for index, port in enumerate(self._ports.outputs):
            sink = self._channels_by_reader[reader := f"m{index}"]
            beats_per_word = port.lanes // sink.stream.lanes
            self.calls.append(Call("bk::write_port", [sink.stream, port.beats, beats_per_word], [sink.name, reader]))
        flags = (f"saturated_{identifier}" for identifier in saturating_layers)
        self.calls.append(Call("bk::report_saturation", [], ["saturated", *flags]))

    def _add_channel(self, name: str, stream: Stream) -> Channel:
        self.channels[name] = Channel(name, stream, MIN_CHANNEL_DEPTH)
        return self.channels[name]

    def _add_source_channel(self, tensor: int, writer: str) -> Channel:
        declared = self._network.tensors[tensor]
        lanes = 1 if self._is_parallel else self._edges[writer].stream.lanes
        stream = Stream(require_integer(declared.type), declared.size, lanes)
        return self._add_channel(f"from_{writer.removesuffix('.out')}_{tensor}", stream)

    def _emit_edge(self, tensor: int, writer: str, source: Channel) -> None:
        """Connect ``source`` to the readers of ``tensor``, with a fork, FIFOs and width converters as in Verilog."""
        stream, readers, copies = source.stream, self._readers[tensor], [source]
        if len(readers) != 1:
            copies = [self._add_channel(f"{source.name}_copy{index}", stream) for index in range(len(readers))]
            self.calls.append(Call("bk::fork_stream", [stream.beats], [source.name, *(copy.name for copy in copies)]))
        self._channels_by_reader |= zip(readers, copies, strict=True)
        if self._is_parallel:
            return
        for reader, copy, branch in zip(readers, copies, self._edges[writer].branches, strict=True):
            self.channels[copy.name] = copy._replace(depth=MIN_CHANNEL_DEPTH + branch.fifo_depth)
            if branch.lanes != stream.lanes:
                sink = self._add_channel(f"to_{reader.replace('.', '_')}", replace(stream, lanes=branch.lanes))
                sizes = math.lcm(stream.lanes, branch.lanes), stream.size
                self.calls.append(Call("bk::convert_width", [stream, sink.stream, *sizes], [copy.name, sink.name]))
                self._channels_by_reader[reader] = sink


def generate_project(files: Files, part: str, clock_mhz: float, is_parallel: bool) -> Files:
    """Return the Vitis HLS project for the device ``part``, with the headers and test vectors in ``files``."""
    network, graph = NETWORK.read(files), DATAFLOW_GRAPH.read(files)
    layers = read_layers(files, network.get_nodes("core"))
    saturating_layers = [identifier for identifier, layer in layers.items() if layer.is_calibrated]
    top = _TopFunction(network, graph, is_parallel)
    top.emit_body(saturating_layers)
    fields = {
        "ports": graph.ports,
        "wiring": StructuralNetlist.from_ports(graph.ports),
        "part": part,
        "clock_mhz": clock_mhz,
        "is_parallel": is_parallel,
        "layer_identifiers": list(layers),
        "saturating_layers": saturating_layers,
        "channels": top.channels.values(),
        "calls": top.calls,
    }
    sources = {
        name.removesuffix(".j2"): render_template(files[name], files, **fields) for name in HLS_PROJECT_TEMPLATES
    }
    return sources | {name: content for name, content in files.items() if name.endswith((".h", ".hex"))}
