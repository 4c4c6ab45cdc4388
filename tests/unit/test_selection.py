"""The stages and designs that doit's arguments select."""

import pytest

from bitkiln.doit_plugin.selection import DEFAULT_STAGES, Selection


@pytest.mark.parametrize(
    ("tasks", "expected"),
    [
        (["csim:net", "import"], ["import", "csim"]),
        (["csim:other"], []),
        (["codegen:n*"], ["codegen"]),
        (["codegen:net:host/fc1"], ["codegen"]),
        (["flash:net"], ["bitfile"]),
        (["report:net"], ["report"]),
        (["sweep:net"], DEFAULT_STAGES),
        (["*"], DEFAULT_STAGES),
    ],
)
def test_task_names_select_stages(tasks, expected):
    assert Selection(tasks).get_selected_stages("net") == expected


@pytest.mark.parametrize(
    ("task", "expected"),
    [("csim", True), ("csim:net@8bits", True), ("csim:n*", True), ("csim:net", False), ("csim:network*", False)],
)
def test_prefix_patterns_may_select_variants(task, expected):
    assert Selection([task]).may_select_variants("net") == expected


@pytest.mark.parametrize(("task", "expected"), [("flash:net", True), ("flash:*", True), ("*:net", False), ("*", False)])
def test_only_explicit_flash_patterns_select_flashing(task, expected):
    assert Selection([task]).selects_flash("net") == expected


def test_wildcards_and_sweeps_are_not_explicit_stages():
    selection = Selection(["csim:net", "bitfile:*", "sweep:net", "firmware:other"])
    assert selection.list_explicit_stages("net") == ["csim"]
    assert set(selection.list_explicit_designs()) == {"net", "other"}
