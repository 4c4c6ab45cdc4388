"""Tests the report's diagram layout, Markdown escaping, plot axes, budget check and stored formats."""

import msgspec
import pytest

import bitkiln
from bitkiln.ir.artifacts import METRICS
from bitkiln.report.artifacts import INDEX_ENTRY, IndexEntry
from bitkiln.report.budget import check_budget
from bitkiln.report.diagram_layout import assign_ranks
from bitkiln.report.markdown import format_table
from bitkiln.report.summary import History
from bitkiln.report.sweep import PlotAxis


def test_rank_is_the_longest_path_from_a_source():
    positions = assign_ranks({"x": "", "a": "x", "b": "x", "c": "a", "y": "xc"})
    assert positions == {"x": (0, 0), "a": (1, 0), "b": (1, 1), "c": (2, 0), "y": (3, 0)}


def test_markdown_table_escapes_cells():
    assert format_table(["_a_b_"], [["x|\n*y"]]) == "| \\_a_b\\_ |\n| --- |\n| x\\| \\*y |\n"


@pytest.mark.parametrize(
    ("values", "labels"),
    [([10, 50], ["10", "20", "30", "40", "50"]), ([1, 16], ["1", "2", "4", "8", "16"]), ([7, 7], ["7"])],
)
def test_axis_is_linear_logarithmic_or_a_single_tick(values, labels):
    axis = PlotAxis("luts", values)
    assert [label for _, label in axis.list_ticks()] == labels
    for position, label in axis.list_ticks():
        assert axis.compute_position({"luts": int(label)}) == pytest.approx(position)


def test_budget_limits_are_inclusive_minima_or_maxima():
    files = METRICS.write({"accuracy": 0.9, "luts": 100})
    assert check_budget(files, {"accuracy": 0.9, "luts": 100}) == {}
    with pytest.raises(
        bitkiln.Error, match=r"90\.00%, below its budget of 95\.00%; luts is 100, above its budget of 99"
    ):
        check_budget(files, {"accuracy": 0.95, "luts": 99})


def test_files_of_earlier_releases_are_decoded():
    entry = INDEX_ENTRY.decode(b'{"board": null, "has_failed": false, "figures": {"luts": 5}}')
    assert entry == IndexEntry(board=None, has_failed=False, key_metrics={"luts": 5})
    history = msgspec.json.decode(
        b'{"format": 1, "run": 2.5, "before": {"a": {"luts": 5}}, "latest": {}}', type=History
    )
    assert history == History(timestamp=2.5, previous={"a": {"luts": 5}})
