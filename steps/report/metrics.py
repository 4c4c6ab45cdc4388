"""Reads each stage's metrics, and formats them for tables and the terminal."""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any

from ..config.settings import Budget
from ..engine.step import Step
from ..ir.artifacts import METRICS

# An import at run time would put the build engine into the key of every report step.
if TYPE_CHECKING:
    from ..engine.build import Build

Metrics = dict[str, Any]
KeyMetrics = dict[str, int | float]  # by a name in KEY_METRICS; counts stay integers when they are decoded
# The metrics that runs and variants are compared by, in column order.
KEY_METRICS = (*Budget.__struct_fields__, "fps_at_fmax")
MAXIMIZED_METRICS = ("agreement", "accuracy", "fmax_mhz", "fps_at_fmax")


def read_stage_metrics(build: Build, steps: Iterable[Step]) -> dict[str, Metrics]:
    """Return the metrics by stage, from those of one design's ``steps`` that ``build`` has brought up to date."""
    results = (step for step in steps if not step.part and build.is_built(step))
    return {
        step.stage: METRICS.decode(build.read_output(step[METRICS]))
        for step in results
        if METRICS.name in build.get_build_record(step).outputs
    }


def list_metric_columns(rows: Collection[KeyMetrics]) -> list[str]:
    """Return the names of the key metrics that at least one of ``rows`` has, in column order."""
    return [name for name in KEY_METRICS if any(name in row for row in rows)]


def format_metric(name: str, value: float | None) -> str:
    """Return ``value`` of the metric ``name`` as a table cell, which is empty for None."""
    if value is None:
        return ""
    if name in ("accuracy", "agreement"):
        return f"{value:.2%}"
    return f"{value:,.0f}" if value >= 1000 else f"{round(value, 2):g}"


def format_codegen_metrics(metrics: Metrics) -> str:
    """Return a one-line summary of the resource estimate and the number of layers in each partition."""
    estimate = "estimated {luts:,} LUTs, {brams:,} block RAMs, {dsps:,} DSPs, {fps:,.0f} samples/s"
    partitions = f"{len(metrics['layers'])} layers in the core, {len(metrics['in_driver'])} in the driver"
    return f"{estimate.format_map(metrics['estimate'])}; {partitions}"


def format_csim_metrics(metrics: Metrics) -> str:
    """Return a one-line summary of the comparison with the source model."""
    rows = f"{metrics['rows']} {'rows of data' if metrics['on_data'] else 'random rows'}"
    if "tolerance" in metrics:
        fraction, tolerance = metrics["within_tolerance"], metrics["tolerance"]
        clauses = [f"{fraction:.1%} of outputs within {tolerance:.2%} of the source's on {rows}"]
    else:
        clauses = [f"every layer matches {metrics['checked_against']} on {rows}"]
        if metrics["rounding_steps"]:
            clauses.append(f"{metrics['rounding_steps']} values differ by float32 rounding in the source")
        if metrics["agreement_of"] == "values":
            clauses.append(f"{metrics['agreement']:.1%} of outputs agree end to end")
    if metrics["agreement_of"] == "top-1":
        clauses.append(f"top-1 agrees on {metrics['agreement']:.1%}")
    clauses.append(f"largest error {metrics['largest_error']:.3%} of the spread")
    if "accuracy" in metrics:
        clauses.append(f"accuracy {metrics['accuracy']:.1%}")
    return "; ".join(clauses)


def format_rtlsim_metrics(metrics: Metrics) -> str:
    """Return a one-line summary of the simulated latency and initiation interval."""
    template = "equals the reference; latency {latency_cycles:,} cycles, a sample every {interval_cycles:,}"
    return template.format_map(metrics)


def format_synthesis_metrics(metrics: Metrics) -> str:
    """Return a one-line summary of the cell counts."""
    return "{luts:,} LUTs, {ffs:,} flip-flops, {brams:,} block RAMs, {dsps:,} DSPs, by {tool}".format_map(metrics)


def format_bitfile_metrics(metrics: Metrics) -> str:
    """Return a one-line summary of the maximum and actual clock frequencies."""
    return "Fmax {fmax_mhz:.1f} MHz, clocked at {clock_mhz:g} MHz".format_map(metrics)


def format_firmware_metrics(metrics: Metrics) -> str:
    """Return a one-line summary of the instruction count and memory use."""
    memory = "{ram_bytes:,} bytes of RAM, {stack_bytes:,} of stack, {flash_bytes:,} of flash".format_map(metrics)
    return f"{metrics['instructions']:,} instructions, {memory}"
