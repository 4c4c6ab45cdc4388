"""The codegen step for ``io: parallel``."""

from ...config.board import Resources
from ...engine.files import Files
from ...errors import Error, error_context
from ...hardware.artifacts import ESTIMATE, ROM_SHAPES, SHELL_ESTIMATE
from ...hardware.compute_units import MAX_ESTIMATED_UTILIZATION, require_integer
from ...ir.artifacts import NETWORK
from ...ir.layers import read_layer
from ...ir.types import Tensor
from ...targets.family import DelayModel
from ..artifacts import UNROLLED_TEMPLATE
from ..verilog.module import render_module
from .logic import ADDER_DELAY, LogicGraph, Node
from .pipeline import Pipeline
from .sums import Sum, compare_sum, materialize_sum
from .unroll import unroll_layer

MAX_OPERATIONS = 200_000


def generate_unrolled_core(
    files: Files, delays: DelayModel, resources: Resources, use_dsps: bool, clock_mhz: float
) -> Files:
    """Return one module for all layers of the core, pipelined for ``clock_mhz``, and its resource estimate."""
    network = NETWORK.read(files)
    layers = {node: read_layer(files, f"{node.identifier}/") for node in network.get_nodes("core")}
    largest = max(layers, key=lambda node: layers[node].operation_count)
    hint = f"The largest layer is {largest.name!r}. Use `io: stream`, or a smaller network."
    if (count := sum(layer.operation_count for layer in layers.values())) > MAX_OPERATIONS:
        raise Error(f"`io: parallel` would unroll {count:,} operations; the limit is {MAX_OPERATIONS:,}. {hint}")

    graph = LogicGraph(resources.dsps if use_dsps else 0)
    inputs = [network.tensors[index] for index in network.get_core_inputs()]
    elements: dict[int, list[Sum]] = {}  # by tensor index
    for port, index in enumerate(network.get_core_inputs()):
        elements[index] = _decode_input(graph, port, inputs[port])
    saturation_flags: list[Node] = []
    for node, layer in layers.items():
        with error_context(f"layer {node.name!r}"):
            elements[node.output], flags = unroll_layer(graph, layer, [elements[index] for index in node.inputs])
        saturation_flags += flags
    outputs = [
        (network.tensors[index], _encode_output(graph, network.tensors[index], elements[index]))
        for index in network.get_core_outputs()
    ]
    saturation_flag = _build_or_tree(graph, saturation_flags)

    max_delay = max(int((1000 / clock_mhz - delays.register_ns) / delays.adder_ns * ADDER_DELAY), 1)
    output_nodes = [saturation_flag, *(node for _, nodes in outputs for node in nodes)]
    pipeline = Pipeline(graph, output_nodes, max_delay, [require_integer(tensor.type).bits for tensor in inputs])
    shell_usage = SHELL_ESTIMATE.read(files)
    usage = {resource: count + shell_usage[resource] for resource, count in pipeline.estimate_resources().items()}
    if usage["luts"] > MAX_ESTIMATED_UTILIZATION * resources.luts:
        raise Error(f"the design needs about {usage['luts']:,} LUTs, but the board has {resources.luts:,}. {hint}")

    estimate = {
        "estimate": usage | {"interval_cycles": 1, "latency_cycles": pipeline.stage_count},
        "layers": {node.name: {"cycles": 1} for node in layers},
        "in_driver": [node.name for node in network.nodes if node not in layers],
    }
    module = render_module(
        files, UNROLLED_TEMPLATE, pipeline=pipeline, inputs=inputs, outputs=outputs, saturation_flag=saturation_flag
    )
    return module | ROM_SHAPES.write({}) | ESTIMATE.write(estimate)


def _decode_input(graph: LogicGraph, port: int, tensor: Tensor) -> list[Sum]:
    """Return the value of each element of ``tensor`` at input ``port``."""
    element_type = require_integer(tensor.type)
    codes = [Sum.from_node(graph.create_input(port, lane, element_type)) for lane in range(tensor.size)]
    return [bit * 2 - 1 for bit in codes] if element_type.bipolar else codes


def _encode_output(graph: LogicGraph, tensor: Tensor, elements: list[Sum]) -> list[Node]:
    """Return the code of each of ``elements`` at the output port for ``tensor``."""
    if require_integer(tensor.type).bipolar:
        return [compare_sum(graph, y, 0) for y in elements]
    return [materialize_sum(graph, y) for y in elements]


def _build_or_tree(graph: LogicGraph, flags: list[Node]) -> Node:
    if len(flags) <= 1:
        return flags[0] if flags else graph.create_constant(0)
    middle = len(flags) // 2
    left = _build_or_tree(graph, flags[:middle])
    return graph.create_mux(left, graph.create_constant(1), _build_or_tree(graph, flags[middle:]))
