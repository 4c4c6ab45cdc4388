"""Plans the HTML pages after a run's other steps have ended, so that the pages can show their results and failures."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..artifact import Artifact
from ..engine.build import Build
from ..engine.resources import read_resource
from ..engine.step import Resource, Step, StepInput, list_templates
from ..engine.workspace import INDEX_PAGE, Workspace
from ..hardware.artifacts import DATAFLOW_GRAPH
from ..ir.artifacts import NETWORK
from . import REPORT, SWEEP
from .artifacts import (
    ARENA_LAYOUT,
    INDEX_ENTRY,
    INDEX_TEMPLATE,
    LAYER_STATISTICS,
    PAGE_TEMPLATE,
    PARETO_PLOT,
    RUN_DESCRIPTION,
    STYLE_TEMPLATE,
    RunDescription,
    StepHistory,
)
from .metrics import read_stage_metrics

# The step outputs that a page shows besides the metrics, by the step's stage and part.
PAGE_INPUTS: dict[tuple[str, str], Artifact[Any]] = {
    ("streamline", ""): NETWORK,
    (REPORT, "layers"): LAYER_STATISTICS,
    ("codegen", "folding"): DATAFLOW_GRAPH,
    ("firmware", "program"): ARENA_LAYOUT,
}


def plan_page(build: Build, steps: Sequence[Step], stages: Sequence[str], overview: Mapping[str, Any]) -> Step | None:
    """Return the step that renders the page of one design's ``steps``, or None if the model was not streamlined.

    ``overview`` has the fields ``model``, ``board``, ``summaries`` and ``key_metrics`` of a ``RunDescription``.
    """
    built_steps = [step for step in steps if build.is_built(step)]
    inputs: dict[str, StepInput] = {}
    for step in built_steps:
        if artifact := PAGE_INPUTS.get((step.stage, step.part)):
            inputs |= step.select(artifact)
    if NETWORK.name not in inputs:
        return None
    # The timeline shows the last run that built a step, which may precede the run that requests the report.
    run_start_time = max(build.get_build_record(step).run_start_time for step in built_steps if step.stage != REPORT)
    run = RunDescription(
        **overview,
        stage_metrics=read_stage_metrics(build, steps),
        stages=list(stages),
        steps={step.name: _get_step_history(build, step, run_start_time) for step in steps if step.stage != REPORT},
        failures={step.name: str(build.failures[step]) for step in steps if step in build.failures},
    )
    inputs |= RUN_DESCRIPTION.write(run)
    inputs |= list_templates("report", PAGE_TEMPLATE, STYLE_TEMPLATE)
    design, action = built_steps[0].design, "report.rendering:render_design_page"
    return Step(design, REPORT, "", action, inputs, {"name": design}, ("jinja2",), is_cacheable=False)


def _get_step_history(build: Build, step: Step, run_start_time: float) -> StepHistory:
    """Return the outcome of ``step`` in the run that started at ``run_start_time``."""
    dependencies = [dependency.name for dependency in step.dependencies]
    if not build.is_built(step):
        status = "failed" if step in build.failures else "skipped"
        return StepHistory(step.stage, dependencies, status, str(build.failures.get(step, "")))
    record = build.get_build_record(step)
    if record.run_start_time != run_start_time:
        return StepHistory(step.stage, dependencies, "up-to-date", "its inputs were unchanged")
    return StepHistory(step.stage, dependencies, record.status, record.reason, record.start_offset, record.seconds)


def write_index(workspace: Workspace) -> None:
    """Write the page that lists every design and sweep that has a report in ``workspace``."""
    from .rendering import render_index_page  # imports jinja2, which a null build does not need

    entries = _read_design_outputs(workspace, REPORT, INDEX_ENTRY)
    plots = _read_design_outputs(workspace, SWEEP, PARETO_PLOT)
    names = INDEX_TEMPLATE, STYLE_TEMPLATE
    templates = {name: read_resource(Resource("templates", f"report/{name}")) for name in names}
    workspace.write_files({workspace.directory / INDEX_PAGE: render_index_page(templates, entries, plots)})


def _read_design_outputs[T](workspace: Workspace, stage: str, artifact: Artifact[T]) -> dict[str, T]:
    """Return the published ``artifact`` of ``stage`` for each design that has one."""
    paths = sorted(workspace.directory.glob(f"*/{stage}/{artifact.name}"))
    return {path.parent.parent.name: artifact.decode(path.read_bytes()) for path in paths}
