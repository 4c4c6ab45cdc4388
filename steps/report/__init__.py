"""Presents a build's results: budget checks, HTML pages, sweep comparisons and CI summaries."""

from collections.abc import Mapping

from ..engine.step import Step, StepInput, list_templates
from ..ir.artifacts import METRICS
from .artifacts import PARETO_TEMPLATE, SWEEP_RESULTS, SweepResults

REPORT, SWEEP = "report", "sweep"


def plan_budget(result: Step, limits: Mapping[str, float]) -> Step:
    """Return the step that checks the metrics of a stage's ``result`` against ``limits``."""
    inputs, params = result.select(METRICS), {"limits": limits}
    return Step(result.design, result.stage, "budget", "report.budget:check_budget", inputs, params, validates=result)


def plan_sweep(design: str, key_metrics: Mapping[str, Mapping[str, float]], failures: Mapping[str, str]) -> Step:
    """Return the step that compares the variants of ``design``. ``key_metrics`` and ``failures`` are by variant.

    It is planned after the variants have run, so that failed variants have rows too.
    """
    results = SweepResults({variant: dict(metrics) for variant, metrics in key_metrics.items()}, dict(failures))
    inputs: dict[str, StepInput] = {**SWEEP_RESULTS.write(results), **list_templates("report", PARETO_TEMPLATE)}
    is_private = bool(failures)  # an error message may quote values of the user's data
    return Step(design, SWEEP, "", "report.sweep:compare_variants", inputs, tools=("jinja2",), is_private=is_private)
