"""Renders a design's report and the index of all reports as self-contained HTML pages without scripts."""

import base64
from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from ..engine.files import Files
from ..hardware.artifacts import DATAFLOW_GRAPH
from ..ir.artifacts import NETWORK
from ..ir.network import Network, Node
from ..ir.types import Tensor
from ..tools.jinja import render_html
from .artifacts import (
    ARENA_LAYOUT,
    DESIGN_PAGE,
    INDEX_ENTRY,
    INDEX_TEMPLATE,
    LAYER_STATISTICS,
    PAGE_TEMPLATE,
    RUN_DESCRIPTION,
    IndexEntry,
    LayerStatistics,
    NetworkStatistics,
)
from .diagram_layout import compute_tensor_positions, list_arena_buffers
from .metrics import Metrics, format_metric, list_metric_columns

type CostUnit = Literal["instructions", "cycles", "operations"]


class LayerRow(NamedTuple):
    """A layer's row in the page's table of layers."""

    node: Node
    output: Tensor
    statistics: LayerStatistics | None
    folding: Mapping[str, Any]  # its entry in the codegen metrics; empty outside an FPGA's core
    cost: int  # per sample, in the page's CostUnit; the largest one limits the throughput
    resources: Mapping[str, Any]  # its cell counts after synthesis, or else their estimates


def render_design_page(files: Files, name: str) -> Files:
    """Return the report page of the design ``name``, and its entry for the index page."""
    run, network = RUN_DESCRIPTION.read(files), NETWORK.read(files)
    statistics, arena_layout = LAYER_STATISTICS.read_optional(files), ARENA_LAYOUT.read_optional(files)
    step_rows, step_counts = {}, Counter[str]()  # the step diagram has a column for each stage
    for step_name, step in run.steps.items():
        step_rows[step_name] = step_counts[step.stage]
        step_counts[step.stage] += 1
    page = render_html(
        files[PAGE_TEMPLATE],
        files,
        name=name,
        run=run,
        network=network,
        positions=compute_tensor_positions(network),
        layer_rows=_list_layer_rows(network, run.stage_metrics, statistics),
        statistics=statistics,
        cost_unit=_choose_cost_unit(run.stage_metrics),
        arena_layout=arena_layout,
        buffers=list_arena_buffers(network, arena_layout.tensor_offsets) if arena_layout else [],
        dataflow_graph=DATAFLOW_GRAPH.read_optional(files),
        step_rows=step_rows,
        step_counts={stage: step_counts[stage] for stage in run.stages if step_counts[stage]},
    )
    return DESIGN_PAGE.write(page) | INDEX_ENTRY.write(IndexEntry(run.board, bool(run.failures), run.key_metrics))


def _choose_cost_unit(stage_metrics: Mapping[str, Metrics]) -> CostUnit:
    """Return instructions for a microcontroller, cycles for an FPGA, and otherwise operations."""
    if "firmware" in stage_metrics:
        return "instructions"
    return "cycles" if "codegen" in stage_metrics else "operations"


def _list_layer_rows(
    network: Network, stage_metrics: Mapping[str, Metrics], statistics: NetworkStatistics | None
) -> list[LayerRow]:
    foldings = stage_metrics.get("codegen", {}).get("layers", {})
    synthesized_parts = stage_metrics.get("synthesis", {}).get("parts", {})
    instruction_counts = stage_metrics.get("firmware", {}).get("layers", {})
    rows = []
    for node in network.nodes:
        layer_statistics = statistics.layers[node.name] if statistics else None
        folding = foldings.get(node.name, {})
        if instruction_counts:
            cost = instruction_counts[node.name]
        elif foldings:
            cost = folding.get("cycles", 0)
        else:
            cost = layer_statistics.operation_count if layer_statistics else 0
        resources = synthesized_parts.get(f"layers/{node.identifier}", {}) if synthesized_parts else folding
        rows.append(LayerRow(node, network.tensors[node.output], layer_statistics, folding, cost, resources))
    return rows


def render_index_page(templates: Files, entries: Mapping[str, IndexEntry], plots: Mapping[str, bytes]) -> bytes:
    """Return the index page for the designs' ``entries`` and the sweeps' SVG ``plots``, both by design."""
    return render_html(
        templates[INDEX_TEMPLATE],
        templates,
        entries=entries,
        columns=list_metric_columns([entry.key_metrics for entry in entries.values()]),
        format_metric=format_metric,
        base64_plots={name: base64.b64encode(plot).decode() for name, plot in plots.items()},
    )
