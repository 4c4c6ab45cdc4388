"""The stage table, and its agreement with the facts that lower layers have to repeat."""

from pathlib import Path

import pytest

from bitkiln import Error, pipeline
from bitkiln.config.applicability import BUDGET_REQUIREMENTS
from bitkiln.config.settings import Budget, create_design_spec
from bitkiln.pipeline import STAGES
from bitkiln.report.metrics import KEY_METRICS
from bitkiln.tools import vendor

HOST_STAGES = ["import", "streamline", "thresholds", "codegen", "csim"]


def create_spec(**settings):
    return create_design_spec("net", {"model": "net.onnx", **settings}, Path(), Path("boards"), model=b"")


def test_each_budget_key_is_a_metric_of_exactly_one_stage():
    assert sorted(name for stage in STAGES.values() for name in stage.metrics) == sorted(Budget.__struct_fields__)


def test_budget_requirements_match_the_boards_of_each_stage():
    expected = {name: stage.boards for stage in STAGES.values() if stage.boards for name in stage.metrics}
    assert expected == BUDGET_REQUIREMENTS


def test_report_columns_match_the_key_metrics():
    metrics = {stage.name: dict.fromkeys(stage.metrics, 1) for stage in STAGES.values()}
    assert sorted(pipeline.select_key_metrics(metrics)) == sorted(KEY_METRICS)


def test_key_metrics_come_only_from_the_stage_that_measures_them():
    metrics = {
        "synthesis": {"luts": 7, "ffs": 9},
        "rtlsim": {"interval_cycles": 8},
        "bitfile": {"fmax_mhz": 2, "luts": 5},
    }
    expected = {"luts": 7, "interval_cycles": 8, "fmax_mhz": 2, "fps_at_fmax": 250_000}
    assert pipeline.select_key_metrics(metrics) == expected


@pytest.mark.parametrize(
    ("settings", "has_vendor_tools", "board_stages", "products"),
    [
        ({}, True, [], []),
        ({"board": "mps2-an386"}, True, ["firmware"], ["net.elf", "net.bin", "net.hex"]),
        ({"board": "icebreaker"}, False, ["rtlsim", "synthesis", "bitfile"], ["net.bin"]),
        ({"board": "zcu104"}, False, ["rtlsim", "synthesis"], []),
        ({"board": "zcu104"}, True, ["rtlsim", "synthesis", "bitfile"], ["net.bit", "net.hwh"]),
        ({"board": "alveo-u250", "flow": "hls"}, True, ["synthesis", "bitfile"], ["net.xclbin"]),
    ],
)
def test_stages_and_products_depend_on_the_board(monkeypatch, settings, has_vendor_tools, board_stages, products):
    monkeypatch.setattr(vendor, "is_installed", lambda program: has_vendor_tools)
    spec = create_spec(**settings)
    stages = pipeline.list_supported_stages(spec)
    assert stages == [*HOST_STAGES, *board_stages, "report"]
    paths = [path for stage in stages for path in pipeline.list_products(spec, stage)]
    assert [Path(path).name for path in paths] == [*products, "net.html"]


@pytest.mark.parametrize(
    ("board", "engine", "message"),
    [
        (None, "rtl", "rtlsim needs an FPGA board"),
        ("icebreaker", "firmware", "firmware needs a microcontroller board"),
        ("icebreaker", "hls", "engine 'hls' needs an AMD board"),
        ("zcu104", "netlist", "engine 'netlist' needs a Lattice or Gowin board"),
        (None, "cism", "there is no engine 'cism'"),
    ],
)
def test_unsupported_engine_is_rejected(board, engine, message):
    with pytest.raises(Error, match=message):
        pipeline.require_engine(create_spec(board=board), engine)


@pytest.mark.parametrize(
    ("board", "key", "description"),
    [(None, "luts", "an FPGA"), ("mps2-an386", "dsps", "an FPGA"), ("icebreaker", "ram_bytes", "a microcontroller")],
)
def test_budget_needs_a_board_with_its_stage(board, key, description):
    with pytest.raises(Error, match=f"budget: {key} needs {description} board"):
        create_spec(board=board, budget={key: 0})
