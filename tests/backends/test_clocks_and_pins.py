"""PLL settings against the data sheets' limits, and the pins that a board file drives to a constant level."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from msgspec import structs

import bitkiln
from bitkiln.config.board import load_board
from bitkiln.targets.clock import choose_clock
from support.models import create_mlp_model


def load_with_clock(name, input_mhz):
    return structs.replace(load_board(name, Path()), clock_mhz=input_mhz, baud=9600)


def compute_ecp5_output(input_mhz, dividers):
    """Return CLKOS's frequency with feedback from CLKOP, after checking each stage's limits."""
    detector_mhz = input_mhz / dividers["CLKI_DIV"]
    feedback_mhz = detector_mhz * dividers["CLKFB_DIV"]
    vco_mhz = feedback_mhz * dividers["CLKOP_DIV"]
    assert 10 <= detector_mhz <= 400 and feedback_mhz <= 400 and 400 <= round(vco_mhz, 6) <= 800
    assert all(1 <= value <= 128 for name, value in dividers.items() if name.endswith("_DIV"))
    return vco_mhz / dividers["CLKOS_DIV"]


@pytest.mark.parametrize("input_mhz", [10, 12, 25, 48, 100])
def test_ecp5_reaches_every_target_within_its_limits(input_mhz):
    board = load_with_clock("ulx3s-85f", input_mhz)
    for target_mhz in range(4, 390, 7):
        if (clock := choose_clock(board, target_mhz)).pll:
            assert compute_ecp5_output(input_mhz, clock.pll) == pytest.approx(clock.mhz)
        assert target_mhz <= clock.mhz <= min(1.05 * target_mhz, 400)


@pytest.mark.parametrize("target_mhz", [10, 20, 30, 40, 50, 60, 75, 80, 100, 125])
def test_ecp5_reaches_round_targets_exactly(target_mhz):
    assert choose_clock(load_board("ulx3s-85f", Path()), target_mhz).mhz == target_mhz


@pytest.mark.parametrize("input_mhz", [12, 25, 100])
def test_ice40_settings_are_within_its_limits(input_mhz):
    for target_mhz in range(16, 270, 11):
        clock = choose_clock(load_with_clock("icebreaker", input_mhz), target_mhz)
        detector_mhz = input_mhz / (clock.pll["DIVR"] + 1)
        vco_mhz = detector_mhz * (clock.pll["DIVF"] + 1)
        assert 10 <= detector_mhz <= 133 and 533 <= vco_mhz <= 1066 and 16 <= clock.mhz <= 275
        assert vco_mhz / 2 ** clock.pll["DIVQ"] == pytest.approx(clock.mhz)


@pytest.mark.parametrize(("name", "die"), [("tang-nano-9k", "GW1N-9C"), ("tang-nano-20k", "GW2A-18C")])
def test_gowin_reaches_every_target_within_apiculas_limits(name, die):
    from apycula.gowin_pack import _permitted_freqs

    max_input_mhz, max_output_mhz, min_output_mhz, max_vco_mhz, min_vco_mhz = _permitted_freqs[die]
    for target_mhz in range(5, 300, 13):
        clock = choose_clock(load_with_clock(name, 27), target_mhz)
        detector_mhz = 27 / (clock.pll["IDIV_SEL"] + 1)
        output_mhz = detector_mhz * (clock.pll["FBDIV_SEL"] + 1)
        assert 3 <= detector_mhz <= max_input_mhz and min_output_mhz < output_mhz < max_output_mhz
        assert min_vco_mhz < output_mhz * clock.pll["ODIV_SEL"] < max_vco_mhz
        assert output_mhz / clock.pll.get("DYN_SDIV_SEL", 1) == pytest.approx(clock.mhz)
        assert target_mhz <= clock.mhz <= 1.05 * target_mhz


@pytest.mark.parametrize(
    ("name", "input_mhz"), [("ulx3s-85f", 8), ("ulx3s-85f", 500), ("icebreaker", 150), ("tang-nano-9k", 450)]
)
def test_input_clock_outside_the_pll_range_is_refused(name, input_mhz):
    with pytest.raises(bitkiln.Error, match=f"cannot generate 40 MHz. The nearest is {input_mhz}"):
        choose_clock(load_with_clock(name, input_mhz), 40)


def test_duplicate_pin_is_refused(project):
    project.write_board("mine", like="icebreaker", pins={"low": ["9"]})
    with pytest.raises(bitkiln.Error, match="pins: pin 9 is assigned more than once"):
        load_board("mine", Path("configs/boards"))


@pytest.mark.slow
def test_the_routed_ulx3s_has_the_pll_settings_and_drives_wifi_gpio0():
    bitkiln.build(create_mlp_model([0], (4, 2)), board="ulx3s-85f", target={"clock_mhz": 40}).make("bitfile")
    routed = Path("artifacts/model/bitfile/routed/routed.txt").read_text()
    # In Project Trellis's database L2 is I/O D of row 86 on the left edge, which the next row's tile configures.
    assert re.search(r"\.tile MIB_R87C0:\w+\n(.+\n)*enum: PIOD.BASE_TYPE OUTPUT_LVCMOS33", routed)
    dividers = {name: int(bits, 2) + 1 for name, bits in re.findall(r"word: (CLK\w+_DIV) ([01]+)", routed)}
    assert compute_ecp5_output(25, dividers) == 40
    assert "enum: FEEDBK_PATH CLKOP" in routed and "enum: CLKOS_ENABLE ENABLED" in routed


@pytest.mark.slow
def test_constant_pins_in_an_unpacked_bitfile(project, find_executable):
    project.write_board("mine", like="icebreaker", pins={"high": [11], "low": [37]})
    bitfile = bitkiln.build(create_mlp_model([0], (4, 2)), board="mine").make("bitfile")[0]
    Path("pins.pcf").write_text("set_io high 11\nset_io low 37\n")
    subprocess.run([find_executable("iceunpack"), bitfile, "chip.asc"], check=True)
    command = [find_executable("icebox_vlog"), "-d", "sg48", "-p", "pins.pcf", "chip.asc"]
    chip = subprocess.check_output(command, env=os.environ | {"PATH": os.defpath}, text=True)  # for the system's Python
    drivers = dict(re.findall(r"assign (\w+) +=(?: /\*.*\*/)? (.*);", chip))
    assert (drivers[drivers["high"]], drivers[drivers["low"]]) == ("1'b1", "1'b0")


@pytest.mark.slow
@pytest.mark.parametrize(("board", "target_mhz"), [("tang-nano-9k", 25), ("tang-nano-20k", 54)])
def test_routed_gowin_design_has_the_pll_and_constant_pins(project, board, target_mhz):
    project.write_board("mine", like=board, pins={"high": [25], "low": [26]})
    design = bitkiln.build(create_mlp_model([0], (4, 2)), board="mine", target={"clock_mhz": target_mhz})
    design.make("bitfile")
    cells = json.loads(Path("artifacts/model/bitfile/routed/routed.txt").read_text())["modules"]["top"]["cells"]
    (pll,) = (cell for cell in cells.values() if cell["type"] == "rPLL")
    dividers = {name: int(bits, 2) for name, bits in pll["parameters"].items() if name.endswith("DIV_SEL")}
    clock_mhz = 27 * (dividers["FBDIV_SEL"] + 1) / (dividers["IDIV_SEL"] + 1) / dividers.get("DYN_SDIV_SEL", 1)
    assert target_mhz <= clock_mhz == pytest.approx(design.report()["bitfile"]["clock_mhz"])
    clock_net = pll["connections"]["CLKOUTD" if "DYN_SDIV_SEL" in dividers else "CLKOUT"]
    assert all(cell["connections"]["CLK"] == clock_net for cell in cells.values() if cell["type"].startswith("DFF"))
    drivers = {net: cell["type"] for cell in cells.values() for pin in "VG" for net in cell["connections"].get(pin, [])}
    levels = [drivers[cells[f"constant_0_{level}_buffer"]["connections"]["I"][0]] for level in "01"]
    assert levels == ["GOWIN_GND", "GOWIN_VCC"]
