"""Builds the stages of one design without doit's command line."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from .. import pipeline
from ..config.design_files import find_design_files, find_parent_design, load_variants
from ..config.options import read_options
from ..config.settings import DesignSpec
from ..engine.build import Build
from ..engine.processes import count_cores
from ..engine.records import BuildListener, RunRecord
from ..engine.remote import start_build
from ..engine.step import Step, list_producers
from ..engine.workspace import Workspace
from ..errors import Error
from ..importers import list_external_inputs
from ..report import REPORT
from ..report.pages import write_index
from .scheduler import choose_thread_count, run_steps

ADHOC_DIRECTORY = ".adhoc"  # in artifacts/: a workspace for builds that must not replace a design's outputs
# Which outputs in artifacts/NAME a build may replace: even those of a design in configs/, only those of another ad hoc
# build, or none.
type ReplacementPolicy = Literal["any", "adhoc", "none"]


class StageBuilder:
    """Builds stages of one design on demand. It can be pickled."""

    def __init__(
        self,
        spec: DesignSpec,
        artifacts_directory: Path,
        listener: BuildListener | None = None,
        may_replace: ReplacementPolicy = "adhoc",
    ) -> None:
        self.spec = spec
        self.records: list[RunRecord] = []  # of the last build
        self._artifacts_directory = artifacts_directory
        self._options = read_options(artifacts_directory.parent)
        self._listener = listener
        self._may_replace = may_replace
        self._external_data: dict[str, bytes] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Replace the closure ``spec.read_external_data`` by a lookup in the contents that it has read."""
        spec = replace(self.spec, read_external_data=self._external_data.__getitem__)
        return vars(self) | {"spec": spec, "_listener": None}

    @contextmanager
    def build_stage(self, stage: str, engine: str | None = None) -> Iterator[tuple[Build, pipeline.Plan]]:
        """Build ``stage`` and the files of ``engine``, and hold the workspace's lock while the caller reads them."""
        pipeline.require_stage(self.spec, stage)
        if engine:
            pipeline.require_engine(self.spec, engine)
        directory = self._artifacts_directory
        workspace = Workspace(directory if self._may_use_design_directory() else directory / ADHOC_DIRECTORY)
        core_count, targets = count_cores(), list[Step]()
        build = start_build(workspace, self._options, self._listener, lambda step: step.stage == stage, core_count)
        try:
            with workspace.acquire_lock():
                try:
                    plan = self._plan_stage(build, stage)
                    targets = [*plan.get_targets(stage), *list_producers(plan.engines[engine] if engine else {})]
                    build.prefetch_results(targets)
                    run_steps(build, targets, choose_thread_count(core_count, bool(self._options.scheduler)))
                    if stage == REPORT:
                        plan.add_steps(pipeline.write_report(build, self.spec, plan))
                        write_index(workspace)
                    yield build, plan
                finally:
                    self.records = build.finish_run(targets)
        except OSError as error:
            raise Error(f"{error.strerror}: {error.filename or workspace.directory}") from None

    def _plan_stage(self, build: Build, stage: str) -> pipeline.Plan:
        spec, plan = self.spec, pipeline.Plan()
        try:
            pipeline.plan_design(spec, pipeline.create_dependency_reader(build, [stage]), plan)
        except Error:
            build.delete_invalid_outputs(spec.name)
            raise
        self._external_data = {path: spec.read_external_data(path) for path in list_external_inputs(plan.steps)}
        build.set_plan(spec.name, plan.list_all_steps(), plan.retained_stages)
        return plan

    def _may_use_design_directory(self) -> bool:
        """Return whether this build may write to artifacts/NAME. A spec equal to the design in configs/ always may."""
        if self._may_replace == "any":
            return True
        try:
            files = find_design_files(self._artifacts_directory.parent)
            if not (parent := find_parent_design(self.spec.name, files)):
                return self._may_replace == "adhoc"
            variants = load_variants(parent, files)
        except Error:
            return False
        return any(replace(each, read_external_data=self.spec.read_external_data) == self.spec for each in variants)
