"""Fmax covers every path, also those that nextpnr has no timing data for."""

import json

import numpy as np
import pytest

import bitkiln
from bitkiln.bitfile import route
from bitkiln.hardware.static_timing import TimingGraph
from bitkiln.targets.registry import load_family
from support.models import ModelBuilder, create_mlp_model

pytestmark = pytest.mark.slow


@pytest.fixture
def router_outputs(project, monkeypatch):
    """nextpnr's own Fmax, its SDF text and the routed cells, from the last routing run."""
    outputs, find_critical_path = {}, route._find_critical_path

    def record_outputs(sandbox, family):
        (domain,) = json.loads(sandbox.read_file(route.TIMING_REPORT))["fmax"].values()
        outputs["fmax_mhz"], outputs["sdf"] = domain["achieved"], sandbox.read_file(route.DELAY_FILE).decode()
        outputs["cells"] = json.loads(sandbox.read_file(family.routed_netlist_file))["modules"]["top"]["cells"]
        return find_critical_path(sandbox, family)

    monkeypatch.setattr(route, "_find_critical_path", record_outputs)
    return outputs


def build_multiplier(board):
    """Return a routed design with an 8-bit by 8-bit multiplier, and an input buffer that needs a block RAM."""
    net = ModelBuilder()
    x = net.add_quant(net.add_input(net.draw_normal(4, 512, scale=60)), 1, 8)
    y = net.add_node("MatMul", x, net.add_quant(net.draw_normal(512, 2, scale=60), 1, 8), name="dense")
    design = bitkiln.build(net.to_model(y), board=board, layers={"dense": {"pe": 1, "simd": 1}})
    design.make("bitfile")
    np.testing.assert_array_equal(design.predict(net.input_values, "netlist"), y.value)
    return design


def test_analysis_equals_nextpnr_where_its_data_is_complete(router_outputs):
    bitkiln.build(create_mlp_model([0], (8, 4)), board="icebreaker", dsps=False).make("bitfile")
    path = TimingGraph.from_sdf(router_outputs["sdf"]).find_critical_path()
    assert path.fmax_mhz == pytest.approx(router_outputs["fmax_mhz"], rel=1e-3)


def test_ice40_multiplier_delay_is_counted(router_outputs):
    design = build_multiplier("icebreaker")
    assert design.report()["synthesis"]["dsps"] > 0
    graph = TimingGraph.from_sdf(router_outputs["sdf"])
    load_family("ice40").complete_timing(graph, router_outputs["cells"])
    assert design.report()["bitfile"]["fmax_mhz"] == pytest.approx(graph.find_critical_path().fmax_mhz, rel=1e-3)
    # nextpnr's data gives every DSP output 0.1 ns. IceStorm's fastest mode takes more than 2.
    dsps = [cell for cell in graph.cells.values() if cell.cell_type == "ICESTORM_DSP"]
    assert dsps and all(cell.arcs["CLK", "O_0"] > 2 for cell in dsps)


def test_gowin_fmax_leaves_no_pin_out(router_outputs):
    design = build_multiplier("tang-nano-9k")
    cell_types = {cell["type"] for cell in router_outputs["cells"].values()}
    assert not any(cell_type.startswith(("MULT", "LUT1", "LUT2", "LUT3", "MUX2")) for cell_type in cell_types)
    graph = TimingGraph.from_sdf(router_outputs["sdf"])
    assert graph.find_critical_path().fmax_mhz == pytest.approx(router_outputs["fmax_mhz"], rel=1e-3)
    with pytest.raises(bitkiln.Error, match="have no timing data"):
        graph.require_complete_timing()
    load_family("gowin").complete_timing(graph, router_outputs["cells"])
    assert design.report()["bitfile"]["fmax_mhz"] == pytest.approx(graph.find_critical_path().fmax_mhz, rel=1e-3)
