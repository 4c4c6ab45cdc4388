"""The Python interface: ``build``, and the design that it returns."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from . import pipeline
from .config.settings import (
    DESIGN_SUFFIXES,
    FILE_SETTINGS,
    DesignSpec,
    create_design_spec,
    read_design,
    sanitize_design_name,
)
from .csim.simulator import Simulator
from .doit_plugin.stage_builder import ReplacementPolicy, StageBuilder
from .engine import resources
from .engine.build import Build
from .engine.records import BuildListener, RunRecord
from .engine.step import Resource
from .errors import Error
from .ir.arrays import Array
from .ir.layers import Layer, read_layers
from .ir.network import Network
from .report.metrics import Metrics, read_stage_metrics
from .runtime.execute import SaturationError, locate_saturation, run_network
from .runtime.ports import from_tensors, require_finite, to_tensors
from .targets import isa
from .tools.jinja import render_html
from .verification.source_outputs import LayerTrace, SourceModelOutputs

type InferenceFunction = Callable[[Sequence[Array]], list[Array]]  # from input tensors to output tensors


def build(source: str | os.PathLike[str] | onnx.ModelProto, /, name: str | None = None, **settings: Any) -> Design:
    """Build ``source``, a design file, a model file or an ONNX model, through the C simulation, into ./artifacts.

    ``settings`` are the keys of a design file, and override those in ``source``. Their paths are relative to the
    working directory.
    """
    spec = create_spec_from_source(source, name, settings)
    return Design(spec, Path.cwd() / "artifacts", may_replace="any" if name else "adhoc")


def create_spec_from_source(source: object, name: str | None, settings: dict[str, Any]) -> DesignSpec:
    """Return the design that the arguments of ``build`` describe."""
    if settings.get("sweep"):
        raise Error("build() does not support `sweep`. Call it once for each variant, or run `doit` on a design file.")
    working_directory = Path.cwd()
    boards_directory = working_directory / "configs/boards"
    settings = {key: _to_builtin_types(value) for key, value in settings.items()}
    for key in FILE_SETTINGS:
        if isinstance(settings.get(key), str):
            settings[key] = str(working_directory / Path(settings[key]).expanduser())
    if isinstance(source, onnx.ModelProto):
        document, model = settings | {"model": "model"}, source.SerializeToString()
        return create_design_spec(name or "model", document, working_directory, boards_directory, model)
    if not isinstance(source, str | os.PathLike):
        raise Error(
            f"build(source): source has type {type(source).__name__}. "
            "Pass the path of a design file or a model file, or an onnx.ModelProto."
        )
    path = Path(source).expanduser()
    if path.suffix.lower() in DESIGN_SUFFIXES:
        return read_design(path, settings, name)
    document = settings | {"model": str(path)}
    return create_design_spec(name or sanitize_design_name(path.stem), document, working_directory, boards_directory)


def _to_builtin_types(value: Any) -> Any:
    """Return ``value`` with its paths and numpy scalars converted to the types that a YAML parser returns."""
    if isinstance(value, dict):
        return {key: _to_builtin_types(item) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if isinstance(value, np.generic) else value


def _get_platform_fingerprint() -> tuple[str, ...]:
    """Return the values that must be equal for a pickled simulator to be loadable."""
    code_digest = resources.hash_action_code("csim.simulator:Simulator")
    return code_digest, isa.get_host_architecture(), *isa.detect_host_targets()


class Design:
    """A built network. It holds a copy of its model and settings, so later edits to their files do not affect it."""

    def __init__(
        self,
        spec: DesignSpec,
        artifacts_directory: Path,
        listener: BuildListener | None = None,
        may_replace: ReplacementPolicy = "adhoc",
    ) -> None:
        self.name = spec.name
        self._builder = StageBuilder(spec, artifacts_directory, listener, may_replace)
        self._saturate = spec.settings.saturate
        self._metrics: dict[str, Metrics] = {}  # by stage
        self._engines: dict[str, InferenceFunction] = {}
        self._platform = _get_platform_fingerprint()
        self._build_simulator()

    def __getstate__(self) -> dict[str, Any]:
        """Return the state without the loaded native code."""
        return {name: value for name, value in vars(self).items() if name != "_simulator"} | {"_engines": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._platform == _get_platform_fingerprint():
            self._simulator = Simulator(self._simulator_files, self._saturate)
        else:
            self._platform = _get_platform_fingerprint()
            self._build_simulator()

    @property
    def steps(self) -> list[RunRecord]:
        """The record of each step in the most recent build."""
        return self._builder.records

    @property
    def network(self) -> Network:
        """The lowered network: its ports, tensors and layers."""
        return self._simulator.network

    def predict(self, x: Any, engine: str = "csim", threads: int | None = None) -> Any:
        """Return the outputs for the samples along axis 0 of ``x``, in the source model's layout and units.

        ``x`` is an array, or a list or dict of arrays. The result is an array, or a list for several outputs.
        """
        if threads is not None and (type(threads) is not int or threads < 1):
            raise Error(f"threads={threads!r} must be a positive integer.")
        try:
            return self._simulator.predict(x, threads) if engine == "csim" else self._run_engine(engine, x)
        except SaturationError as error:
            raise locate_saturation(self.network, self._read_layers(), to_tensors(self.network, x), error) from None

    def trace(self, x: Any) -> dict[str, LayerTrace]:
        """Return each layer's output for the samples ``x`` and the source model's counterpart, by layer name."""
        inputs = self._convert_inputs(x)
        if not len(inputs[0]):
            raise Error("trace(x): x has 0 samples; at least 1 is required.")
        with self._build_stage("csim") as (build, plan):
            source = SourceModelOutputs(build.read_inputs(plan.trace_inputs), self._simulator, inputs)
        tensors = self._simulator.run_layers(inputs)
        return {node.name: source.trace_tensor(node.output, tensors[node.output]) for node in self.network.nodes}

    def make(self, stage: str) -> list[Path]:
        """Build ``stage``, and return the paths of its outputs, the final products first."""
        with self._build_stage(stage) as (build, plan):
            steps = sorted(plan.get_stage_steps(stage), key=lambda step: bool(step.part))
            outputs = [sorted(build.get_output_paths(step), key=lambda path: path.stem != self.name) for step in steps]
            return [path for paths in outputs for path in paths]

    def report(self) -> dict[str, Metrics]:
        """Return the metrics of each stage that has been built so far, by stage name."""
        return deepcopy(self._metrics)

    def _convert_inputs(self, x: Any) -> list[Array]:
        inputs = to_tensors(self.network, x)
        require_finite(self.network, inputs)
        return inputs

    def _run_engine(self, engine: str, x: Any) -> Any:
        stage = pipeline.get_engine_stage(engine)
        inputs = self._convert_inputs(x)
        if engine not in self._engines:
            self._engines[engine] = self._load_engine(engine, stage.name)
        return from_tensors(self.network, self._engines[engine](inputs))

    def _read_layers(self) -> dict[str, Layer]:
        return read_layers(self._reference, self.network.nodes)

    def _load_engine(self, engine: str, stage: str) -> InferenceFunction:
        network, layers, saturate = self.network, self._read_layers(), self._saturate
        if engine == "reference":
            return lambda inputs: run_network(network, layers, inputs, saturate)
        with self._build_stage(stage, engine) as (build, plan):
            files = build.read_inputs(plan.engines[engine])
        if engine == "firmware":
            from .firmware.emulator import Emulator

            return lambda inputs: Emulator(files).run_samples(inputs, saturate)
        from .rtlsim.hls import HlsSimulator
        from .rtlsim.simulator import CoreSimulator

        core = HlsSimulator(files) if engine == "hls" else CoreSimulator(files)  # "rtl" and "netlist"
        return lambda inputs: run_network(network, layers, inputs, saturate, core)

    def _build_simulator(self) -> None:
        with self._build_stage("csim") as (build, plan):
            self._simulator_files = build.read_inputs(plan.engines["csim"])
            self._reference = build.read_inputs(plan.engines["reference"])
        self._simulator = Simulator(self._simulator_files, self._saturate)

    @contextmanager
    def _build_stage(self, stage: str, engine: str | None = None) -> Iterator[tuple[Build, pipeline.Plan]]:
        """Build ``stage`` and record its metrics. The workspace stays locked while the context is open."""
        with self._builder.build_stage(stage, engine) as (build, plan):
            self._metrics |= read_stage_metrics(build, plan.steps)
            yield build, plan

    def _repr_html_(self) -> str:
        lines = pipeline.format_stage_summaries(self._metrics)
        template = resources.read_resource(Resource("templates", "report/notebook.html.j2"))
        board = self._builder.spec.settings.board
        return render_html(template, {}, name=self.name, board=board, lines=lines, network=self.network).decode()

    def __repr__(self) -> str:
        return f"<bitkiln.Design {self.name!r}: {len(self.network.nodes)} layers>"
