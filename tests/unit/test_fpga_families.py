import pickle
import re
from pathlib import Path

import pytest

from bitkiln import Error
from bitkiln.config.board import load_board
from bitkiln.hardware.static_timing import CellTiming, TimingGraph
from bitkiln.targets.registry import load_family
from support.projects import CHECKOUT

OPEN_FAMILIES = "ecp5", "ice40", "gowin"


@pytest.mark.parametrize("name", OPEN_FAMILIES)
def test_bram_layouts_use_each_bit_at_most_once(name):
    family = load_family(name)
    widths = set()
    for bram_format in family.bram_formats.values():
        for width, offsets in bram_format.list_layouts():
            assert len(set(offsets)) == len(offsets) and max(offsets) < bram_format.bit_count
            widths.add((width, len(offsets) // width))
    assert widths == set(family.bram_shapes)


def test_bram_contents_are_stored_least_significant_parameter_first():
    bram_format, cell = load_family("ice40").bram_formats["SB_RAM40_4K"], {"parameters": {}}
    bram_format.write_contents(cell, 5 << 256 | 3)
    assert [int(cell["parameters"][name], 2) for name in ("INIT_0", "INIT_1", "INIT_F")] == [3, 5, 0]
    assert bram_format.read_contents(cell) == 5 << 256 | 3


def test_gowin_narrow_luts_keep_their_function():
    cells = {size: {"type": f"LUT{size}", "parameters": {"INIT": init}} for size, init in enumerate(("01", "110"), 1)}
    top = {"cells": {}, "ports": {"clock": {"direction": "input", "bits": [2]}}, "netnames": {}}
    load_family("gowin").prepare_netlist({"top": top, "layer": {"cells": cells}})
    assert cells[1] == {"type": "LUT4", "parameters": {"INIT": "01" * 8}}
    assert cells[2] == {"type": "LUT4", "parameters": {"INIT": "0110" * 4}}


@pytest.mark.parametrize("name", ["clock", "nexus", "../errors", ""])
def test_unknown_family_is_refused_with_the_choices(name):
    with pytest.raises(Error, match="is none of ecp5, gowin, ice40, xc7, xcu, xcup"):
        load_family(name)


def test_device_keys_are_checked_against_the_family(project):
    project.write_board("mine", like="tang-nano-9k", device={"package": "QN88"})
    with pytest.raises(Error, match=re.escape("unknown setting 'device.package'")):
        load_board("mine", Path("configs/boards"))


@pytest.mark.parametrize("name", ["ulx3s-85f", "tang-nano-20k", "zcu104"])
def test_board_and_family_can_be_pickled(name):
    board = load_board(name, Path())
    assert pickle.loads(pickle.dumps((board, board.family))) == (board, board.family)


def test_no_stage_names_a_family():
    sources = (path for path in CHECKOUT.glob("steps/**/*.py") if path.parent.name != "targets")
    assert not [
        path for path in sources if re.search("|".join(f'"{name}"' for name in OPEN_FAMILIES), path.read_text())
    ]


@pytest.mark.parametrize(
    ("parameters", "period_ns"),
    [
        ({}, 1 + 11.3 + 2),  # combinational: both routes and the multiplier are in one cycle
        ({"A_REG": "1"}, 11.3 + 2),
        ({"TOPOUTPUT_SELECT": "01", "BOTOUTPUT_SELECT": "01"}, 1 + 6.6),
        ({"A_REG": "1", "PIPELINE_16x16_MULT_REG2": "1"}, 6.6 + 0.3),
    ],
)
def test_ice40_dsp_delay_depends_on_its_registers(parameters, period_ns):
    register = CellTiming("ICESTORM_LC", {"I0"}, {"O"}, {("CLK", "O"): 0}, {"I0": ("CLK", 0)})
    dsp = CellTiming("ICESTORM_DSP", {"A_0"}, {"O_0"}, {("CLK", "O_0"): 0.1}, {"A_0": ("CLK", 0.1)})
    routes = {("dsp", "A_0"): (("register", "O"), 1), ("register", "I0"): (("dsp", "O_0"), 2)}
    graph = TimingGraph({"register": register, "dsp": dsp}, routes)
    load_family("ice40").complete_timing(graph, {"dsp": {"parameters": parameters}})
    assert 1000 / graph.find_critical_path().fmax_mhz == pytest.approx(period_ns)
