"""Generates each layer's C++ and Verilog, and the top-level modules that connect the layers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..config.board import AmdFpga, AnyFpga
from ..config.settings import Settings
from ..engine.step import Resource, Step, StepInput, list_templates
from ..hardware.artifacts import DATAFLOW_GRAPH, ESTIMATE, MODULE_SOURCE, SHELL_ESTIMATE, STREAMS
from ..hardware.dataflow_graph import UNROLLED_CORE_NAME, DataflowGraph
from ..ir.artifacts import LAYER, NETWORK
from ..targets.clock import Clock
from ..targets.isa import Isa
from ..tools.includes import VERILOG_MODULES
from . import artifacts, cpp

TOOLS = ("numpy", "jinja2")
VERILOG_MACROS, HLS_MACROS = "macros.v.j2", "macros.j2"
HLS_KERNELS = ("bk_stream.h", "bk_reader.h", "bk_sums.h", "bk_rearrange.h", "bk_activate.h")


class VerilogSteps(NamedTuple):
    """The codegen steps of an FPGA design."""

    modules: dict[str, Step]  # by directory: layers/IDENTIFIER and edges/NAME
    core: Step
    shell: Step
    hls: Step | None  # the Vitis HLS project, for AMD boards
    result: Step


def _create_step(
    design: str, part: str, action: str, inputs: Mapping[str, StepInput], params: Mapping[str, Any], **fields: Any
) -> Step:
    return Step(design, "codegen", part, action, inputs, params, TOOLS, **fields)


def plan_cpp(layer: Step, target: str, isa: Isa) -> Step:
    """Return the step that generates the C++ of ``layer``, a thresholds step, in the directory ``target``."""
    inputs = {"": layer, **list_templates("cpp", cpp.LAYER_TEMPLATE)}
    action = "codegen.cpp.layer:generate_kernel"
    return _create_step(layer.design, f"{target}/{layer.part}", action, inputs, {"isa": isa}, layer=layer.layer)


def plan_verilog(
    folding: Step,
    graph: DataflowGraph,
    layers: Mapping[str, tuple[Step, str]],
    reference: Mapping[str, StepInput],
    settings: Settings,
    board: AnyFpga,
    clock: Clock,
) -> VerilogSteps:
    """Return the steps that generate the core, its shell and its testbench from ``graph``, the output of ``folding``.

    ``layers`` has the thresholds step and the primitive name of each layer of the core, by identifier. ``reference``
    has the files of the reference executor.
    """
    design, use_dsps, is_parallel = folding.design, board.uses_dsps(settings.dsps), settings.io == "parallel"
    if is_parallel:
        estimate_source = _plan_unrolled_core(folding, reference, use_dsps, board, clock)
        modules = {f"layers/{UNROLLED_CORE_NAME}": estimate_source}
    else:
        estimate_source, modules = folding, _plan_layers(graph, layers, use_dsps)
    modules |= _plan_edges(design, graph)

    inputs = folding.select(DATAFLOW_GRAPH) | list_templates("verilog", artifacts.CORE_TEMPLATE)
    for directory, module in modules.items():
        inputs |= module.select(MODULE_SOURCE, prefix=f"{directory}/")
    action = "codegen.verilog.core:generate_core"
    core = _create_step(design, "verilog", action, inputs, {}, include_scanners=(VERILOG_MODULES,))

    inputs = {**reference, **folding.select(DATAFLOW_GRAPH), **list_templates("verilog", artifacts.TESTBENCH_TEMPLATE)}
    testbench = _create_step(design, "verilog/testbench", "codegen.verilog.core:generate_testbench", inputs, {})
    shell = _plan_shell(folding, board, clock)
    hls, products = None, [core, shell, testbench]
    if isinstance(board, AmdFpga):
        hls = _plan_hls(folding, graph, layers, reference, testbench, is_parallel, board, clock)
        products.append(hls)
    action, inputs = "codegen.verilog.core:summarize_estimate", estimate_source.select(ESTIMATE)
    result = _create_step(design, "", action, inputs, {"clock_mhz": clock.mhz}, order_only_dependencies=tuple(products))
    return VerilogSteps(modules, core, shell, hls, result)


def _plan_unrolled_core(
    folding: Step, reference: Mapping[str, StepInput], use_dsps: bool, board: AnyFpga, clock: Clock
) -> Step:
    templates = list_templates("verilog", artifacts.UNROLLED_TEMPLATE, VERILOG_MACROS)
    inputs = {**reference, **folding.select(SHELL_ESTIMATE), **templates}
    delays = board.family.get_delay_model(board.device)
    params = {"delays": delays, "resources": board.resources, "use_dsps": use_dsps, "clock_mhz": clock.mhz}
    action = "codegen.parallel.core:generate_unrolled_core"
    return _create_step(folding.design, f"verilog/layers/{UNROLLED_CORE_NAME}", action, inputs, params)


def _plan_layers(graph: DataflowGraph, layers: Mapping[str, tuple[Step, str]], use_dsps: bool) -> dict[str, Step]:
    steps, action = {}, "codegen.verilog.layer:generate_layer"
    for identifier, parallelism in graph.parallelism.items():
        layer, primitive_name = layers[identifier]
        includes = VERILOG_MACROS, "activation.v.j2", artifacts.PRIMITIVE_TEMPLATES[primitive_name]
        inputs = {"": layer, **list_templates("verilog", artifacts.LAYER_TEMPLATE, *includes)}
        directory, params = f"layers/{identifier}", {"parallelism": parallelism, "use_dsps": use_dsps}
        steps[directory] = _create_step(layer.design, f"verilog/{directory}", action, inputs, params, layer=layer.layer)
    return steps


def _plan_edges(design: str, graph: DataflowGraph) -> dict[str, Step]:
    action = "codegen.verilog.core:generate_edge"
    inputs = list_templates("verilog", artifacts.EDGE_TEMPLATE, VERILOG_MACROS)
    edges = {f"edges/{connection.name}": connection.edge for connection in graph.connections}
    return {
        directory: _create_step(design, f"verilog/{directory}", action, inputs, {"edge": edge})
        for directory, edge in edges.items()
        if not edge.is_wire
    }


def _plan_shell(folding: Step, board: AnyFpga, clock: Clock) -> Step:
    inputs = list_templates("verilog", artifacts.CORE_TEMPLATE, VERILOG_MACROS, "instance.v.j2")
    if isinstance(board, AmdFpga):
        inputs |= folding.select(DATAFLOW_GRAPH) | list_templates("verilog", artifacts.DMA_SHELL_TEMPLATE)
        return _create_step(folding.design, "verilog/shell", "codegen.verilog.core:generate_dma_shell", inputs, {})
    inputs |= folding.select(STREAMS)
    inputs |= list_templates("verilog", artifacts.UART_SHELL_TEMPLATE, artifacts.TOP_TEMPLATE)
    inputs["pll.v.j2"] = Resource("templates", f"targets/{board.family.pll_template}")
    params = {"device": board.device, "clock": clock, "baud": board.baud}
    return _create_step(folding.design, "verilog/shell", "codegen.verilog.core:generate_uart_shell", inputs, params)


def _plan_hls(
    folding: Step,
    graph: DataflowGraph,
    layers: Mapping[str, tuple[Step, str]],
    reference: Mapping[str, StepInput],
    testbench: Step,
    is_parallel: bool,
    board: AmdFpga,
    clock: Clock,
) -> Step:
    inputs = list_templates("hls", HLS_MACROS, *artifacts.HLS_PROJECT_TEMPLATES) | folding.select(DATAFLOW_GRAPH)
    inputs[NETWORK.name] = reference[NETWORK.name]
    for identifier, (layer, _) in layers.items():
        header = _create_step(
            folding.design,
            f"hls-layers/{identifier}",
            "codegen.hls.layer:generate_layer_header",
            {"": layer, **list_templates("hls", HLS_MACROS, artifacts.HLS_LAYER_TEMPLATE)},
            {"parallelism": None if is_parallel else graph.parallelism[identifier]},
            layer=layer.layer,
        )
        inputs |= header.select(artifacts.HLS_LAYER_HEADER, prefix=f"layers/{identifier}/")
        inputs |= layer.select(LAYER.structure, prefix=f"{identifier}/")
    inputs |= {name: Resource("kernels", f"hls/{name}") for name in HLS_KERNELS}
    inputs["arithmetic.h"] = Resource("kernels", "cpp/common/arithmetic.h")
    for side, streams in (("s", graph.ports.inputs), ("m", graph.ports.outputs)):
        inputs |= testbench.select(*(artifacts.declare_test_vectors(f"{side}{i}") for i in range(len(streams))))
    params = {"part": board.device.part, "clock_mhz": clock.mhz, "is_parallel": is_parallel}
    return _create_step(folding.design, "hls", "codegen.hls.core:generate_project", inputs, params)
