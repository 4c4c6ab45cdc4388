"""The files that the report and sweep steps read and write, and their templates."""

from msgspec import Struct, field

from ..artifact import Artifact
from .metrics import KeyMetrics, Metrics


class LayerStatistics(Struct, frozen=True):
    """What one layer computed on the check's rows."""

    activation: str  # the stored tag of the activation's class
    operation_count: int = field(name="operations")
    observed_range: tuple[int | float, int | float] = field(name="seen")
    type_range: tuple[int, int] | None = field(name="limits")  # None for floats
    weights: str  # their number and type, or ""
    max_error: float | None = field(name="error")  # as a fraction of the source tensor's range, if there is one


class NetworkStatistics(Struct, frozen=True):
    """The statistics of all layers, by layer name."""

    row_count: int = field(name="rows")
    is_on_data: bool = field(name="on_data")  # False for random rows
    layers: dict[str, LayerStatistics]


class ArenaLayout(Struct, frozen=True):
    """The fields of the firmware stage's memory layout that the page shows."""

    arena_bytes: int = field(name="arena")
    weight_bytes: int = field(name="weights")
    tensor_offsets: dict[int, int] = field(name="tensors")


class StepHistory(Struct, frozen=True):
    """A step's outcome in the last run that built any step of its design."""

    stage: str
    dependencies: list[str]  # step names
    status: str
    reason: str
    start_offset: float | None = None  # in seconds from the start of that run; None if that run did not build the step
    seconds: float = 0


class RunDescription(Struct, frozen=True):
    """The design and the build results that a report page describes."""

    model: str
    board: str | None
    summaries: dict[str, str]  # one line of text for each stage with metrics
    key_metrics: KeyMetrics
    stage_metrics: dict[str, Metrics]
    stages: list[str]
    steps: dict[str, StepHistory]  # by step name
    failures: dict[str, str]  # error messages, by step name


class IndexEntry(Struct, frozen=True):
    """A design's row in the index page. The index also reads entries that earlier releases wrote."""

    board: str | None
    has_failed: bool
    key_metrics: KeyMetrics = field(name="figures")


class SweepResults(Struct, frozen=True):
    """The key metrics of a sweep's variants and the error messages of those that failed, both by variant."""

    key_metrics: dict[str, KeyMetrics]
    failures: dict[str, str]


# report
LAYER_STATISTICS = Artifact("layers.json", NetworkStatistics)
ARENA_LAYOUT = Artifact("layout.json", ArenaLayout)
RUN_DESCRIPTION = Artifact("run.json", RunDescription, is_indented=False)
DESIGN_PAGE = Artifact("design.html", bytes)
INDEX_ENTRY = Artifact("index.json", IndexEntry, is_indented=False)

# sweep
SWEEP_RESULTS = Artifact("variants.json", SweepResults, is_indented=False)
MARKDOWN_TABLE = Artifact("table.md", bytes)
CSV_TABLE = Artifact("table.csv", bytes)
PARETO_PLOT = Artifact("pareto.svg", bytes)

PAGE_TEMPLATE = "page.html.j2"
INDEX_TEMPLATE = "index.html.j2"
STYLE_TEMPLATE = "style.css.j2"
PARETO_TEMPLATE = "pareto.svg.j2"
