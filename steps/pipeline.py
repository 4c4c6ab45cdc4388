"""The table of stages, and the planning of a design's dependency graph. No other module connects the stages."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePath

from msgspec import Struct

from . import (
    bitfile,
    codegen,
    csim,
    firmware,
    folding,
    importers,
    report,
    rtlsim,
    streamline,
    synthesis,
    thresholds,
    verification,
)
from .config.applicability import AMD_FPGA, ANY_FPGA, MICROCONTROLLER, OPEN_FPGA, BoardRequirement
from .config.board import AmdFpga, AnyFpga, Microcontroller, OpenFpga
from .config.settings import Budget, DesignSpec, match_layer_names
from .engine.build import Build
from .engine.step import Output, Step, StepInput, collect_dependencies, list_producers
from .errors import Error, error_context, format_suggestion
from .hardware.artifacts import DATAFLOW_GRAPH
from .ir.artifacts import NETWORK, PORTS
from .ir.network import Network
from .report import REPORT
from .report.metrics import (
    Metrics,
    format_bitfile_metrics,
    format_codegen_metrics,
    format_csim_metrics,
    format_firmware_metrics,
    format_rtlsim_metrics,
    format_synthesis_metrics,
    read_stage_metrics,
)
from .targets import isa
from .targets.clock import choose_clock
from .targets.cpus import CPUS
from .tools import vendor

# Returns the content of an output that planning depends on, or None to stop planning there.
type DependencyReader = Callable[[Output], bytes | None]


class Stage(Struct, frozen=True):
    """The facts about a stage that are known without planning. ``plan_design`` creates its steps."""

    name: str
    description: str  # shown by `doit list`
    boards: BoardRequirement | None = None  # None: every design has the stage
    # Returns why a design that has such a board still cannot build the stage, or None.
    find_limitation: Callable[[DesignSpec], str | None] = lambda spec: None
    # Returns the suffixes of the stage's final outputs, which are named after the design.
    list_product_suffixes: Callable[[DesignSpec], list[str]] = lambda spec: []
    metrics: tuple[str, ...] = ()  # the keys of its report.json that `budget` limits and that designs are compared by
    format_metrics: Callable[[Metrics], str] = lambda metrics: ""  # returns a one-line summary of its report.json
    # The engines of ``Design.predict`` that need the stage, each with its further requirement on the board.
    engines: Mapping[str, BoardRequirement | None] = {}


def _find_rtlsim_limitation(spec: DesignSpec) -> str | None:
    if isinstance(spec.board, AmdFpga) and spec.settings.flow == "hls":
        return "rtlsim simulates bitkiln's own Verilog, which `flow: hls` does not use."
    return None


def _find_bitfile_limitation(spec: DesignSpec) -> str | None:
    if not isinstance(spec.board, AmdFpga):
        return None
    if not spec.board.system:
        return "bitfile needs a `system` in the board file. Use the kernel in synthesis/project in your own design."
    tools = {"vivado": "Vivado"}
    if spec.settings.flow == "hls":
        tools[vendor.find_hls_program()] = "Vitis HLS"
    if spec.board.system.kind == "alveo":
        tools["v++"] = "Vitis"
    if missing := [f"{name} (`{program}`)" for program, name in tools.items() if not vendor.is_installed(program)]:
        return (
            f"bitfile needs AMD's {' and '.join(missing)} on the PATH. Install that and source its settings64.sh, "
            "or copy synthesis/project to a machine that has it."
        )
    return None


def _list_bitfile_suffixes(spec: DesignSpec) -> list[str]:
    if isinstance(spec.board, OpenFpga):
        return [spec.board.family.bitstream_suffix]
    if isinstance(spec.board, AmdFpga) and spec.board.system:
        return [PurePath(name).suffix for name in bitfile.list_amd_products(spec.board.system)]
    return []


STAGES = {
    stage.name: stage
    for stage in (
        Stage("import", "read the model and the data"),
        Stage("streamline", "lower the model to layers with proven integer ranges"),
        Stage("thresholds", "lower scales, biases and activations to exact integer operations"),
        Stage("codegen", "generate C++ and Verilog", format_metrics=format_codegen_metrics, engines={"hls": AMD_FPGA}),
        Stage(
            "csim",
            "compile the C simulation, and check it against the source model",
            metrics=("agreement", "accuracy"),
            format_metrics=format_csim_metrics,
            engines={"csim": None, "reference": None},
        ),
        Stage(
            "rtlsim",
            "simulate the Verilog, and count its cycles",
            boards=ANY_FPGA,
            find_limitation=_find_rtlsim_limitation,
            metrics=("latency_cycles", "interval_cycles"),
            format_metrics=format_rtlsim_metrics,
            engines={"rtl": None},
        ),
        Stage(
            "synthesis",
            "synthesize each layer, with Yosys or Vivado",
            boards=ANY_FPGA,
            metrics=("luts", "brams", "dsps"),
            format_metrics=format_synthesis_metrics,
            engines={"netlist": OPEN_FPGA},
        ),
        Stage(
            "bitfile",
            "place and route for the board",
            boards=ANY_FPGA,
            find_limitation=_find_bitfile_limitation,
            list_product_suffixes=_list_bitfile_suffixes,
            metrics=("fmax_mhz",),
            format_metrics=format_bitfile_metrics,
        ),
        Stage(
            "firmware",
            "build the microcontroller's library and image, and run the image in an emulator",
            boards=MICROCONTROLLER,
            list_product_suffixes=lambda spec: [".elf", ".bin", ".hex"],
            metrics=("ram_bytes", "flash_bytes", "instructions"),
            format_metrics=format_firmware_metrics,
            engines={"firmware": None},
        ),
        Stage(
            REPORT,
            "build all other stages, and write a page on the design's layers, memory and steps",
            list_product_suffixes=lambda spec: [".html"],
        ),
    )
}


def get_stage(name: str) -> Stage:
    """Return the stage called ``name``, or raise Error."""
    if name not in STAGES:
        raise Error(f"there is no stage {name!r}. {format_suggestion(name, STAGES)}")
    return STAGES[name]


def get_engine_stage(engine: str) -> Stage:
    """Return the stage that ``engine`` needs, or raise Error if there is no such engine."""
    stages = {name: stage for stage in STAGES.values() for name in stage.engines}
    if engine not in stages:
        raise Error(f"there is no engine {engine!r}. {format_suggestion(str(engine), stages)}")
    return stages[engine]


def get_unsupported_reason(spec: DesignSpec, stage_name: str) -> str | None:
    """Return why the design cannot build the stage, or None if it can."""
    stage = get_stage(stage_name)
    if stage.boards and not stage.boards.is_met_by(spec.board):
        return stage.boards.format_error(stage.name)
    return stage.find_limitation(spec)


def list_supported_stages(spec: DesignSpec) -> list[str]:
    """Return the names of the stages that the design can build."""
    return [name for name in STAGES if not get_unsupported_reason(spec, name)]


def require_stage(spec: DesignSpec, stage_name: str) -> None:
    """Raise Error unless the design can build the stage."""
    if reason := get_unsupported_reason(spec, stage_name):
        raise Error(reason)


def require_engine(spec: DesignSpec, engine: str) -> None:
    """Raise Error unless ``engine`` can run the design."""
    stage = get_engine_stage(engine)
    require_stage(spec, stage.name)
    if (boards := stage.engines[engine]) and not boards.is_met_by(spec.board):
        raise Error(boards.format_error(f"engine {engine!r}"))


def list_products(spec: DesignSpec, stage_name: str) -> list[str]:
    """Return the paths in artifacts/ of the stage's final outputs."""
    stem = f"{spec.name}/{stage_name}/{spec.name}"
    return [stem + suffix for suffix in STAGES[stage_name].list_product_suffixes(spec)]


def select_key_metrics(metrics_by_stage: Mapping[str, Metrics]) -> dict[str, float]:
    """Return the metrics that designs and runs are compared by."""
    selected = {
        name: metrics[name]
        for stage_name, metrics in metrics_by_stage.items()
        for name in STAGES[stage_name].metrics
        if name in metrics
    }
    if "fmax_mhz" in selected and "interval_cycles" in selected:
        selected["fps_at_fmax"] = round(selected["fmax_mhz"] * 1e6 / selected["interval_cycles"], 2)
    return selected


def format_stage_summaries(metrics_by_stage: Mapping[str, Metrics]) -> dict[str, str]:
    """Return a one-line summary of each stage's metrics."""
    return {name: STAGES[name].format_metrics(metrics) for name, metrics in metrics_by_stage.items()}


def _select_limits(budget: Budget, stage_name: str) -> dict[str, float]:
    """Return the limits that ``budget`` sets on the stage's metrics."""
    return {name: limit for name in STAGES[stage_name].metrics if (limit := getattr(budget, name)) is not None}


def _list_stages_from(first: str) -> list[str]:
    names = list(STAGES)
    return names[names.index(first) :]


def _list_folding_dependents() -> list[str]:
    """Return the stages that cannot be planned until an FPGA design is folded."""
    return ["codegen", *(stage.name for stage in STAGES.values() if stage.boards is ANY_FPGA)]


@dataclass
class Plan:
    """The steps of one design, in topological order. It is partial if planning stopped or failed."""

    steps: list[Step] = field(default_factory=list)
    engines: dict[str, dict[str, StepInput]] = field(default_factory=dict)  # the files that each engine loads
    trace_inputs: dict[str, StepInput] = field(default_factory=dict)  # the files that run the source model
    unplanned_stages: Collection[str] = tuple(STAGES)  # the stages that planning has not reached

    @property
    def retained_stages(self) -> list[str]:
        """The stages that may have steps outside the plan, whose outputs must therefore not be pruned."""
        return [*self.unplanned_stages, REPORT]

    def add_steps(self, *steps: Step | None) -> None:
        """Add ``steps`` and their transitive dependencies. None is ignored."""
        self.steps = collect_dependencies([*self.steps, *filter(None, steps)])

    def add_result(self, result: Step, budget: Budget) -> Step:
        """Add a stage's result and the check of its budget. Return the step that later products must wait for."""
        limits = _select_limits(budget, result.stage)
        last_step = report.plan_budget(result, limits) if limits else result
        self.add_steps(last_step)
        return last_step

    def list_all_steps(self) -> list[Step]:
        """Return ``steps`` together with the steps that only an engine needs."""
        engine_steps = (step for inputs in self.engines.values() for step in list_producers(inputs))
        return collect_dependencies([*self.steps, *engine_steps])

    def get_stage_steps(self, stage_name: str) -> list[Step]:
        """Return the planned steps of the stage."""
        return [step for step in self.steps if step.stage == stage_name]

    def get_targets(self, stage_name: str) -> list[Step]:
        """Return the steps that building the stage requests. An unplanned stage depends on all planned steps."""
        if stage_name == REPORT:
            return self.steps
        if stage_name in self.unplanned_stages:
            return [step for step in self.steps if step.stage != REPORT]
        return self.get_stage_steps(stage_name)


def create_dependency_reader(build: Build, selected_stages: Collection[str]) -> DependencyReader:
    """Return a reader that builds an output only if ``selected_stages`` depend on it.

    If no stage is selected, it runs no step, and returns only the outputs that are up to date.
    """

    def read_dependency(output: Output) -> bytes | None:
        stage_name = output.step.stage
        dependents = [*_list_folding_dependents(), REPORT] if stage_name == "codegen" else _list_stages_from(stage_name)
        if not set(dependents).isdisjoint(selected_stages):
            return build.build_and_read(output)
        if selected_stages or build.get_dirty_reason(output.step):
            return None
        return build.read_output(output)

    return read_dependency


def plan_design(spec: DesignSpec, read_dependency: DependencyReader, plan: Plan) -> None:
    """Add the design's steps to ``plan``, which keeps the steps added so far if this raises.

    The layers are known only after streamlining, so planning stops there if ``read_dependency`` returns None.
    """
    settings, board = spec.settings, spec.board
    _require_effective_settings(spec)
    model = importers.plan_model(spec, read_dependency)
    data = importers.plan_data(spec, model)
    streamlined = streamline.plan_streamline(spec, model, data)
    plan.add_steps(model, data, streamlined)
    plan.unplanned_stages = _list_stages_from("thresholds")
    if (network_json := read_dependency(streamlined[NETWORK])) is None:
        return
    network = NETWORK.decode(network_json)
    with error_context(spec.name):
        for pattern in settings.layers or {}:
            match_layer_names(pattern, (node.name for node in network.nodes))
        host = isa.select_host_target(settings.isa)

    layers = {node.identifier: thresholds.plan_thresholds(streamlined, node) for node in network.nodes}
    sources = {identifier: codegen.plan_cpp(layer, "host", host.isa) for identifier, layer in layers.items()}
    simulator = csim.collect_simulator_inputs(streamlined, sources, csim.plan_library(spec.name, sources, host))
    check = verification.plan_check(model, data, streamlined, layers, simulator, settings)
    host_check = plan.add_result(check, settings.budget)
    # A layer's observed range consists of values computed from the user's data.
    plan.add_steps(replace(verification.plan_layer_statistics(check), is_private=data is not None))
    reference = streamlined.select(NETWORK) | {f"{identifier}/": layer for identifier, layer in layers.items()}
    plan.engines |= {"csim": simulator, "reference": reference}
    plan.trace_inputs = verification.collect_source_inputs(model, streamlined)

    lowered = _LoweredDesign(model, streamlined, network, layers, reference, host_check)
    if board is None:
        plan.unplanned_stages = ()
    elif isinstance(board, Microcontroller):
        _plan_firmware(spec, board, lowered, plan)
    else:
        _plan_fpga(spec, board, lowered, read_dependency, plan)


class _LoweredDesign(Struct, frozen=True):
    """The steps that every back end starts from."""

    model: Step
    streamlined: Step
    network: Network
    layers: dict[str, Step]  # the thresholds step of each layer, by identifier
    reference: dict[str, StepInput]  # the files of the numpy reference
    host_check: Step  # the check against the source model, or that of its budget


def _plan_firmware(spec: DesignSpec, board: Microcontroller, lowered: _LoweredDesign, plan: Plan) -> None:
    settings, cpu_isa = spec.settings, CPUS[board.cpu].isa
    sources = {identifier: codegen.plan_cpp(layer, "firmware", cpu_isa) for identifier, layer in lowered.layers.items()}
    (image, library), plan.engines["firmware"] = firmware.plan_firmware(
        lowered.model, lowered.streamlined, sources, lowered.reference, board, settings.saturate, lowered.host_check
    )
    image_check = plan.add_result(image, settings.budget)
    plan.add_steps(replace(library, order_only_dependencies=(*library.order_only_dependencies, image_check)))
    plan.unplanned_stages = ()


def _plan_fpga(
    spec: DesignSpec, board: AnyFpga, lowered: _LoweredDesign, read_dependency: DependencyReader, plan: Plan
) -> None:
    """Add the FPGA's steps. Its edges are known only after folding, so planning may stop there."""
    settings, network, layers, reference = spec.settings, lowered.network, lowered.layers, lowered.reference
    plan.unplanned_stages = _list_folding_dependents()
    clock = choose_clock(board, settings.target.clock_mhz)
    folded = folding.plan_folding(lowered.streamlined, network, layers, settings, board, clock.mhz)
    plan.add_steps(folded)
    if (graph_json := read_dependency(folded[DATAFLOW_GRAPH])) is None:
        return

    core_nodes = network.get_nodes("core")
    core_layers = {node.identifier: (layers[node.identifier], node.primitive_name) for node in core_nodes}
    modules, core, shell, hls, codegen_result = codegen.plan_verilog(
        folded, DATAFLOW_GRAPH.decode(graph_json), core_layers, reference, settings, board, clock
    )
    plan.add_steps(codegen_result)
    driver_files = lowered.streamlined.select(NETWORK) | folded.select(PORTS)
    driver_files |= {f"{name}/": layer for name, layer in layers.items() if name not in core_layers}
    stages, flags = list_supported_stages(spec), rtlsim.get_compiler_flags(isa.get_host_architecture())
    checks = [lowered.host_check]  # a bitfile is built only after all of these have passed
    if "rtlsim" in stages:
        rtl_flags = flags + rtlsim.UNOPTIMIZED_FLAGS if settings.io == "parallel" else flags
        simulation, plan.engines["rtl"] = rtlsim.plan_rtl(
            folded, modules, core, reference, rtl_flags, lowered.host_check
        )
        checks.append(plan.add_result(simulation, settings.budget))
    if isinstance(board, OpenFpga):
        netlist = synthesis.plan_open_flow(modules, core, shell, board)
        linked, bram_contents = netlist.linked, netlist.bram_contents
        plan.engines["netlist"] = rtlsim.plan_netlist(folded, linked, bram_contents, board, flags)
        checks.append(plan.add_result(netlist.result, settings.budget))
        packed = bitfile.plan_open_flow(linked, bram_contents, driver_files, board, clock, settings, tuple(checks))
        plan.add_result(packed, settings.budget)
    elif hls:
        plan.engines["hls"] = rtlsim.plan_hls(folded, hls, flags)
        hls_core = hls if settings.flow == "hls" else None
        synthesized, sources = synthesis.plan_amd_flow(modules, core, shell, hls_core, board, clock.mhz, settings.dsps)
        checks.append(plan.add_result(synthesized, settings.budget))
        if "bitfile" in stages and board.system:
            packed = bitfile.plan_amd_flow(sources, driver_files, board.system, clock, settings.saturate, tuple(checks))
            plan.add_result(packed, settings.budget)
    plan.unplanned_stages = ()


def _require_effective_settings(spec: DesignSpec) -> None:
    """Raise Error if the design's FPGA would ignore a setting or a budget."""
    settings = spec.settings
    if isinstance(spec.board, OpenFpga) and settings.flow == "hls":
        raise Error(AMD_FPGA.format_error("`flow: hls`"))
    if isinstance(spec.board, AmdFpga):
        if settings.seed:
            raise Error(f"Vivado has no `seed`. Remove `seed: {settings.seed}`.")
        for stage in STAGES.values():
            if (limits := _select_limits(settings.budget, stage.name)) and (reason := stage.find_limitation(spec)):
                raise Error(f"budget: {next(iter(limits))} cannot be checked: {reason}")


def write_report(build: Build, spec: DesignSpec, plan: Plan) -> Step | None:
    """Build the report page once the steps of ``plan`` have finished. Return its step, or None if lowering failed."""
    from .report.pages import plan_page

    metrics_by_stage = read_stage_metrics(build, plan.steps)
    overview = {
        "model": PurePath(spec.settings.model).name,
        "board": spec.settings.board,
        "summaries": format_stage_summaries(metrics_by_stage),
        "key_metrics": select_key_metrics(metrics_by_stage),
    }
    if page := plan_page(build, plan.steps, list(STAGES), overview):
        build.build_step(page)
    return page
