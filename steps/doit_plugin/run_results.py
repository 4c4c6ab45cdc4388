"""Collects the designs of a doit run, and finalizes it: metrics, sweep tables, report pages and stamps."""

import logging
import sys
from contextlib import suppress
from typing import NamedTuple, TextIO

from ..config.settings import DesignSpec
from ..engine.build import Build
from ..engine.records import RunRecord, group_records
from ..engine.step import Step
from ..errors import Error
from ..pipeline import Plan, get_unsupported_reason, select_key_metrics, write_report
from ..report import REPORT, plan_sweep
from ..report.metrics import read_stage_metrics
from ..report.pages import write_index
from .reporter import format_design_summary
from .stamps import DesignResult, write_stamp

log = logging.getLogger("bitkiln")


class PlannedDesign(NamedTuple):
    """A design that has no current stamp, and so was planned in this run."""

    plan: Plan
    targets: list[Step]
    spec: DesignSpec | None = None  # None: loading or planning failed
    environment_fingerprint: object = None  # for its stamp
    is_report_selected: bool = False


class RunResults:
    """The designs of one doit run, and what building them produced."""

    def __init__(self, build: Build) -> None:
        self.build = build
        self.designs: dict[str, PlannedDesign | DesignResult] = {}  # a result comes from a current stamp
        self.sweeps: dict[str, list[str]] = {}  # the names of each sweep's variants
        self.records: list[RunRecord] = []
        self.has_finalization_failure = False  # doit's exit status does not cover such a failure
        self._results: dict[str, DesignResult] = {}
        self._page_steps: dict[str, Step | None] = {}
        self._table_steps: dict[str, Step | None] = {}

    def get_planned_designs(self) -> dict[str, PlannedDesign]:
        """Return the designs that have no current stamp, by name."""
        return {name: design for name, design in self.designs.items() if isinstance(design, PlannedDesign)}

    def list_targets(self) -> list[Step]:
        """Return the steps that the selection requests of all planned designs."""
        return [step for design in self.get_planned_designs().values() for step in design.targets]

    def get_key_metrics(self) -> dict[str, dict[str, float]]:
        """Return each design's key metrics. The result is empty before ``finalize_run``."""
        return {name: select_key_metrics(result.metrics) for name, result in self._results.items()}

    def write_report_page(self, name: str) -> Step | None:
        """Write the report page of the design ``name``, once per run. Its other steps must have finished."""
        if name not in self._page_steps:
            self._page_steps[name] = None  # a failure is not retried
            design = self.get_planned_designs()[name]
            if design.spec:
                self._page_steps[name] = write_report(self.build, design.spec, design.plan)
        return self._page_steps[name]

    def write_sweep_table(self, name: str) -> Step | None:
        """Write the table and plot of the sweep ``name``, once per run. Its variants' steps must have finished."""
        if name not in self._table_steps:
            self._table_steps[name] = None  # a failure is not retried
            self._table_steps[name] = self._build_sweep_table(name)
        return self._table_steps[name]

    def finalize_run(self) -> None:
        """Write the tables, pages, run records and stamps. While an exception propagates, write only the records."""
        build, is_aborted, failure_count = self.build, sys.exception() is not None, len(self.build.failures)
        stamped = (design for design in self.designs.values() if isinstance(design, DesignResult))
        stamped_records = [record for design in stamped for record in design.records]
        try:
            if not is_aborted:
                self._results = {name: self._collect_result(name) for name in self.designs}
                self._write_sweep_tables()
                self._write_report_pages()
        finally:
            self.has_finalization_failure = len(build.failures) > failure_count
            self.records = build.finish_run(
                self.list_targets() if build.failures or is_aborted else [], stamped_records
            )
        if build.is_published and not is_aborted:
            try:
                self._write_stamps()
            except OSError as error:
                log.warning("Cannot write %s: %s", error.filename or build.workspace.state_directory, error.strerror)

    def print_summary(self, stream: TextIO) -> None:
        """Print each design's summary to ``stream``, and each failure to standard error."""
        records_by_design, artifacts = group_records(self.records, "design"), self.build.workspace.directory
        summaries = (
            format_design_summary(name, records_by_design[name], result, artifacts)
            for name, result in self._results.items()
            if name in records_by_design
        )
        print("".join(summaries), end="", file=stream, flush=True)
        for step, error in self.build.failures.items():
            print(f"ERROR in {step.stage}:{step.design}: {error}", file=sys.stderr)

    def _collect_result(self, name: str) -> DesignResult:
        if isinstance(design := self.designs[name], DesignResult):
            return design
        products = [path for step in design.plan.steps for path in self._list_products(step)]
        try:
            metrics = read_stage_metrics(self.build, design.plan.steps)
        except Error as error:
            self.build.record_failure(Step(name, "import", "metrics", "", {}), error)
            return DesignResult({}, products)
        stop_reason = get_unsupported_reason(design.spec, "bitfile") if design.spec and "synthesis" in metrics else None
        return DesignResult(metrics, products, stop_reason or "")

    def _list_products(self, step: Step) -> list[str]:
        """Return the published outputs of a stage's result that are named after the design."""
        if step.part or not self.build.is_built(step):
            return []
        record = self.build.get_build_record(step)
        names = record.outputs if record.is_materialized else ()
        return [step.get_output_path(name) for name in names if name.startswith("design.")]

    def _build_sweep_table(self, name: str) -> Step | None:
        """Return the step that wrote the table, or None if this run did not select every variant."""
        build, variants = self.build, self.sweeps[name]
        if not all(variant in self.designs for variant in variants):
            if not self.get_planned_designs().keys().isdisjoint(variants):  # an earlier table may be outdated now
                build.workspace.delete_outputs(name, lambda step_name: True)
            return None
        key_metrics = {variant: select_key_metrics(self._collect_result(variant).metrics) for variant in variants}
        failures = reversed(list(build.failures.items()))  # so that each variant's first failure overwrites the others
        errors = {step.design: str(error) for step, error in failures if step.design in variants}
        build.build_step(table_step := plan_sweep(name, key_metrics, errors))
        return table_step

    def _write_sweep_tables(self) -> None:
        for name in self.sweeps:
            with suppress(Error):  # the build has recorded the failure
                if step := self.write_sweep_table(name):
                    outputs = self.build.get_build_record(step).outputs
                    self._results[name] = DesignResult({}, list(map(step.get_output_path, outputs)))

    def _write_report_pages(self) -> None:
        names = [
            name
            for name, design in self.get_planned_designs().items()
            if design.is_report_selected or any(map(self.build.is_built, design.plan.get_stage_steps(REPORT)))
        ]
        for name in names:
            with suppress(Error):  # the build has recorded the failure
                if step := self.write_report_page(name):
                    self._results[name].products += self._list_products(step)
        if names:
            write_index(self.build.workspace)

    def _write_stamps(self) -> None:
        build, failed_designs = self.build, {step.design for step in self.build.failures}
        for name, design in self.get_planned_designs().items():
            is_complete = name not in failed_designs and all(map(build.is_built, design.targets))
            if design.spec and is_complete and not design.is_report_selected:
                steps = list(filter(build.is_built, design.plan.steps))
                with build.workspace.acquire_lock():
                    write_stamp(build, design.spec, steps, design.environment_fingerprint, self._results[name])
