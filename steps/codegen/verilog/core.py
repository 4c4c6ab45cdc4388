"""The codegen steps for the modules other than layers: edges, the core, the shell and the testbench."""

import math
import re
from collections.abc import Mapping

from ...config.board import Device
from ...engine.files import Files
from ...hardware.artifacts import (
    CORE_SOURCE,
    DATAFLOW_GRAPH,
    ESTIMATE,
    MODULE_SOURCE,
    ROM_SHAPES,
    STREAMS,
    STRUCTURAL_NETLIST,
    TOP_SOURCE,
)
from ...hardware.compute_units import round_up_to_power_of_two
from ...hardware.dataflow_graph import DataflowGraph, Edge
from ...hardware.netlist import Instance, StructuralNetlist
from ...ir.artifacts import METRICS
from ...ir.streams import Ports
from ...runtime.bit_packing import encode_elements, to_hex
from ...runtime.samples import generate_core_test_vectors
from ...targets.clock import Clock
from ...tools.jinja import render_template
from .. import artifacts
from .module import render_module

TESTBENCH_SAMPLE_COUNT = 4
STREAM_SIGNALS = ("data", "valid", "ready")
CLOCK_NETS = {"clk": "aclk", "resetn": "aresetn"}


def generate_edge(files: Files, edge: Edge) -> Files:
    """Return the module of ``edge``, which has no ROMs."""
    return render_module(files, artifacts.EDGE_TEMPLATE, edge=edge, lcm=math.lcm) | ROM_SHAPES.write({})


def generate_core(files: Files) -> Files:
    """Return the core's netlist and its Verilog. That includes every submodule, so users need only it and the ROMs."""
    sources = MODULE_SOURCE.read_all(files)
    module_names = {
        directory: re.findall(rb"^module (\w+)", source, re.MULTILINE)[0].decode()
        for directory, source in sources.items()
    }
    netlist = build_netlist(DATAFLOW_GRAPH.read(files), module_names)
    core = render_template(files[artifacts.CORE_TEMPLATE], files, wiring=netlist)
    kernels = [source for name, source in sorted(files.items()) if name.startswith("bk_")]
    verilog = b"\n".join([core, *dict.fromkeys(sources.values()), *kernels])
    return CORE_SOURCE.write(verilog) | STRUCTURAL_NETLIST.write(netlist)


def build_netlist(graph: DataflowGraph, module_names: Mapping[str, str]) -> StructuralNetlist:
    """Return the instances and nets of ``graph``. ``module_names`` has the name of the module in each directory."""
    netlist = StructuralNetlist.from_ports(graph.ports)
    layers = {}
    for identifier in graph.parallelism:
        directory = f"layers/{identifier}"
        layers[identifier] = Instance(f"layer_{identifier}", module_names[directory], directory, dict(CLOCK_NETS), True)
    netlist.instances += layers.values()

    def connect_endpoint(endpoint: str, data_bits: int, nets: dict[str, str] | None = None) -> dict[str, str]:
        """Return the nets at ``endpoint`` by signal. A layer's port is connected to ``nets``, or else to new nets."""
        identifier, _, port = endpoint.partition(".")
        if not port:  # a port of the core
            signals = (*STREAM_SIGNALS, "last") if endpoint.startswith("m") else STREAM_SIGNALS
            return {signal: f"{endpoint}_axis_t{signal}" for signal in signals}
        nets = nets or {signal: f"{port}_{signal}_{identifier}" for signal in STREAM_SIGNALS}
        netlist.nets |= {net: data_bits if signal == "data" else 1 for signal, net in nets.items()}
        layers[identifier].nets |= {f"{port}_{signal}": net for signal, net in nets.items()}
        return nets

    for connection in graph.connections:
        edge = connection.edge
        nets_by_port = {"in": connect_endpoint(connection.writer, edge.stream.bits)}
        if edge.is_wire:
            connect_endpoint(connection.readers[0], edge.stream.bits, nets_by_port["in"])
            continue
        for index, (reader, branch) in enumerate(zip(connection.readers, edge.branches, strict=True)):
            nets_by_port[f"out{index}"] = connect_endpoint(reader, branch.lanes * edge.stream.type.bits)
        edge_nets = {f"{port}_{signal}": net for port, nets in nets_by_port.items() for signal, net in nets.items()}
        name, directory = f"edge_{connection.name.replace('-', '_')}", f"edges/{connection.name}"
        netlist.instances.append(Instance(name, module_names[directory], directory, CLOCK_NETS | edge_nets))

    flag_net = "1'b0"  # the saturation flag is a daisy chain through the layers
    for identifier in graph.saturating_layers:
        layers[identifier].nets["saturated_in"] = flag_net
        if identifier == graph.saturating_layers[-1]:
            flag_net = "saturated"
        else:
            flag_net = f"saturated_{identifier}"
            netlist.nets[flag_net] = 1
        layers[identifier].nets["saturated"] = flag_net
    if not graph.saturating_layers:
        netlist.constants["saturated"] = flag_net
    return netlist


def _render_with_ports(files: Files, template: str, ports: Ports, **fields: object) -> bytes:
    """Render ``template``, which uses only the interface of a core with ``ports``."""
    fields |= {"wiring": StructuralNetlist.from_ports(ports), "round_up_to_power_of_two": round_up_to_power_of_two}
    return render_template(files[template], files, ports=ports, **fields)


def generate_uart_shell(files: Files, device: Device, clock: Clock, baud: int) -> Files:
    """Return the shell that connects the core to a UART, the top-level module with the PLL, and a stub of the core."""
    ports, cycles_per_bit = STREAMS.read(files), round(clock.mhz * 1e6 / baud)
    shell = _render_with_ports(files, artifacts.UART_SHELL_TEMPLATE, ports, cycles_per_bit=cycles_per_bit)
    top = _render_with_ports(files, artifacts.TOP_TEMPLATE, ports, device=device, clock=clock)
    stub = _render_with_ports(files, artifacts.CORE_TEMPLATE, ports)
    return artifacts.SHELL_SOURCE.write(shell) | TOP_SOURCE.write(top) | artifacts.CORE_STUB_SOURCE.write(stub)


def generate_dma_shell(files: Files) -> Files:
    """Return the top-level module that connects the core to a DMA engine, and a stub of the core."""
    graph = DATAFLOW_GRAPH.read(files)
    # After the last output, a layer may still process unused elements, and its flag propagates one layer per cycle.
    flush_cycles = round_up_to_power_of_two(2 * graph.initiation_interval + len(graph.saturating_layers) + 64)
    top = _render_with_ports(files, artifacts.DMA_SHELL_TEMPLATE, graph.ports, flush_cycles=flush_cycles)
    stub = _render_with_ports(files, artifacts.CORE_TEMPLATE, graph.ports)
    return TOP_SOURCE.write(top) | artifacts.CORE_STUB_SOURCE.write(stub)


def generate_testbench(files: Files) -> Files:
    """Return a self-checking testbench for the core, and its test vectors for each port."""
    graph = DATAFLOW_GRAPH.read(files)
    ports, sample_count = graph.ports, TESTBENCH_SAMPLE_COUNT
    timeout_cycles = 2 * (graph.max_latency + sample_count * graph.initiation_interval)
    testbench = _render_with_ports(
        files, artifacts.TESTBENCH_TEMPLATE, ports, sample_count=sample_count, timeout_cycles=timeout_cycles
    )
    outputs = artifacts.TESTBENCH_SOURCE.write(testbench)
    inputs, expected = generate_core_test_vectors(files, sample_count)
    for side, streams, tensors in (("s", ports.inputs, inputs), ("m", ports.outputs, expected)):
        for index, (stream, values) in enumerate(zip(streams, tensors, strict=True)):
            beats = encode_elements(values.reshape(-1, stream.lanes), stream.type)
            outputs |= artifacts.declare_test_vectors(f"{side}{index}").write(to_hex(beats))
    return outputs


def summarize_estimate(files: Files, clock_mhz: float) -> Files:
    """Return the stage's metrics: the estimate, with its throughput at ``clock_mhz``."""
    metrics = ESTIMATE.read(files)
    metrics["estimate"]["fps"] = clock_mhz * 1e6 / metrics["estimate"]["interval_cycles"]
    return METRICS.write(metrics)
