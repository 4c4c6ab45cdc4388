"""Compares a sweep's variants in a table, and in a plot that marks their Pareto front."""

import csv
import io
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..engine.files import Files
from ..tools.jinja import render_template
from .artifacts import CSV_TABLE, MARKDOWN_TABLE, PARETO_PLOT, PARETO_TEMPLATE, SWEEP_RESULTS
from .markdown import format_table
from .metrics import MAXIMIZED_METRICS, KeyMetrics, format_metric, list_metric_columns

# The area and speed metrics of FPGAs and of microcontrollers. Each pair has its own panel and Pareto front.
AREA_AND_SPEED_METRICS = (("luts", "fps_at_fmax"), ("flash_bytes", "instructions"))
TICK_INTERVAL_COUNT = 4


class PlotAxis:
    """Maps the ``values`` of ``metric`` to [0, 1], logarithmically if they span a factor of 10 or more."""

    def __init__(self, metric: str, values: Sequence[float]) -> None:
        self.metric = metric
        self.is_logarithmic = 0 < 10 * min(values) <= max(values)
        self._start = self._transform_value(min(values))
        self._length = self._transform_value(max(values)) - self._start

    def compute_position(self, metrics: KeyMetrics) -> float:
        """Return the position of a variant's ``metrics`` on the axis, or 0.5 if all variants have the same value."""
        return (self._transform_value(metrics[self.metric]) - self._start) / self._length if self._length else 0.5

    def list_ticks(self) -> list[tuple[float, str]]:
        """Return the position and label of each tick."""
        positions = [index / TICK_INTERVAL_COUNT for index in range(TICK_INTERVAL_COUNT + 1)] if self._length else [0.5]
        values = (self._start + position * self._length for position in positions)
        labels = (format_metric(self.metric, math.exp(value) if self.is_logarithmic else value) for value in values)
        return list(zip(positions, labels, strict=True))

    def _transform_value(self, value: float) -> float:
        return math.log(value) if self.is_logarithmic else value


class PlotPoint(NamedTuple):
    """A variant in a panel. ``x``, ``y`` and ``color`` are positions on the panel's axes."""

    row_number: int
    variant: str
    x: float
    y: float
    color: float
    is_pareto_optimal: bool


class PlotPanel(NamedTuple):
    """A scatter plot of speed against area, colored by accuracy or agreement."""

    x_axis: PlotAxis
    y_axis: PlotAxis
    color_axis: PlotAxis
    points: list[PlotPoint]


def compare_variants(files: Files) -> Files:
    """Return a sweep's table as Markdown and CSV, and its plot."""
    results = SWEEP_RESULTS.read(files)
    row_numbers = {variant: number for number, variant in enumerate(results.key_metrics, 1)}
    built = {variant: metrics for variant, metrics in results.key_metrics.items() if variant not in results.failures}
    quality = "accuracy" if any("accuracy" in metrics for metrics in built.values()) else "agreement"
    panels = []
    for area, speed in AREA_AND_SPEED_METRICS:
        if variants := {name: metrics for name, metrics in built.items() if {area, speed, quality} <= metrics.keys()}:
            panels.append(_create_panel(variants, (area, speed, quality), row_numbers))
    pareto_front = {point.variant for panel in panels for point in panel.points if point.is_pareto_optimal}

    columns = list_metric_columns(results.key_metrics.values())
    header = ["#", "variant", *columns, "pareto", "failure"]
    markdown_rows, csv_text = [], io.StringIO()
    csv_writer = csv.writer(csv_text)
    csv_writer.writerow(header)
    for variant, metrics in results.key_metrics.items():
        label_cells = [str(row_numbers[variant]), variant]
        status_cells = ["yes" if variant in pareto_front else "", results.failures.get(variant, "")]
        csv_writer.writerow([*label_cells, *(metrics.get(name, "") for name in columns), *status_cells])
        markdown_rows.append(
            [*label_cells, *(format_metric(name, metrics.get(name)) for name in columns), *status_cells]
        )
    return (
        MARKDOWN_TABLE.write(format_table(header, markdown_rows).encode())
        | CSV_TABLE.write(csv_text.getvalue().encode())
        | PARETO_PLOT.write(render_template(files[PARETO_TEMPLATE], panels=panels))
    )


def _create_panel(
    variants: Mapping[str, KeyMetrics], metric_names: tuple[str, str, str], row_numbers: Mapping[str, int]
) -> PlotPanel:
    pareto_front = find_pareto_front(variants, metric_names)
    x_axis, y_axis, color_axis = (PlotAxis(name, [row[name] for row in variants.values()]) for name in metric_names)
    points = []
    for variant, metrics in variants.items():
        x, y, color = (axis.compute_position(metrics) for axis in (x_axis, y_axis, color_axis))
        points.append(PlotPoint(row_numbers[variant], variant, x, y, color, variant in pareto_front))
    return PlotPanel(x_axis, y_axis, color_axis, points)


def find_pareto_front(variants: Mapping[str, KeyMetrics], metric_names: Sequence[str]) -> set[str]:
    """Return the names of the ``variants`` that no other dominates in the metrics ``metric_names``."""
    scores = {
        variant: [metrics[name] if name in MAXIMIZED_METRICS else -metrics[name] for name in metric_names]
        for variant, metrics in variants.items()
    }

    def is_dominated_by(score: list[float], other: list[float]) -> bool:
        return score != other and all(a <= b for a, b in zip(score, other, strict=True))

    return {
        name for name, score in scores.items() if not any(is_dominated_by(score, other) for other in scores.values())
    }
