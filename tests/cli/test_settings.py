"""No setting is silently disabled or without effect."""

from pathlib import Path

import pytest

import bitkiln
from bitkiln.config.options import read_options
from bitkiln.config.settings import read_design
from bitkiln.config.sweep import expand_sweep
from support.projects import CHECKOUT


def load_design(text):
    """Return the design whose file has a `model` line followed by ``text``."""
    Path("net.onnx").touch()
    Path("net.yaml").write_text(f"model: net.onnx\n{text}\n")
    return read_design(Path("net.yaml"))


@pytest.mark.parametrize(
    ("text", "path"),
    [
        ("board: icebreaker\nbudget:\n  luts:\n  brams: 3", "budget.luts"),
        ("budget: {accuracy}", "budget.accuracy"),
        ("board: icebreaker\ntarget: {fps: }", "target.fps"),
        ("board:", "board"),
        ("data:  # samples.npz", "data"),
        ("bits:", "bits"),
        ("layers:\n  fc1: {format: }", "layers.fc1.format"),
        ("sweep:\n  bits:", "sweep.bits"),
        ("sweep:\n  board:\n  - icebreaker\n  -", r"sweep.board\[1\]"),
    ],
)
def test_empty_value_is_rejected(text, path):
    with pytest.raises(bitkiln.Error, match=f"net.yaml: {path} has no value"):
        load_design(text)


def test_empty_value_in_a_board_file_is_rejected():
    Path("boards").mkdir()
    Path("boards/lab.yaml").write_text(
        (CHECKOUT / "configs/boards/ulx3s-85f.yaml").read_text().replace("speed: 6", "speed: ")
    )
    with pytest.raises(bitkiln.Error, match=r"lab\.yaml: device\.speed has no value"):
        load_design("board: lab")


def test_explicit_nulls_and_sections_without_entries_are_defaults():
    assert load_design("board: null\nbits: ~\nlayers:\n#  fc1: {bits: 8}\ninputs:").settings == load_design("").settings
    Path("bitkiln.yaml").write_text("shared:\ntrust:\ntimeout: 3\n")
    options = read_options(Path.cwd())
    assert (options.shared, options.trust, options.timeout) == (None, (), 3)


@pytest.mark.parametrize("board", ["mps2-an386", "null"])
@pytest.mark.parametrize(
    ("text", "path"),
    [
        ("flow: hls", "flow"),
        ("io: parallel", "io"),
        ("target: {fps: 100}", "target"),
        ("target: {clock_mhz: 80}", "target"),
        ("seed: 2", "seed"),
        ("dsps: false", "dsps"),
        ("layers: {fc1: {bits: 8, pe: 2}}", "layers.fc1.pe"),
        ("layers: {'*': {simd: 2}}", r"layers.\*.simd"),
        ("sweep: {seed: [1, 2]}", "sweep.seed"),
    ],
)
def test_fpga_settings_need_an_fpga(board, text, path):
    with pytest.raises(bitkiln.Error, match=f"`{path}` needs an? (FPGA|AMD|Lattice or Gowin) board"):
        expand_sweep(load_design(f"board: {board}\n{text}"), Path("boards"))


def test_a_sweep_applies_each_setting_to_the_boards_that_use_it():
    design = load_design(
        "flow: hls\ntarget: {fps: 100}\nlayers: {fc1: {bits: 8, pe: 2}}\n"
        "sweep: {board: [icebreaker, zcu104, mps2-an386], seed: [1, 2]}"
    )
    actual = {
        variant.name: (settings.flow, settings.seed, settings.target.fps, settings.select_layer_settings("bits", "pe"))
        for variant in expand_sweep(design, Path("boards"))
        for settings in [variant.settings]
    }
    layer_settings = [("fc1", {"bits": 8, "pe": 2})]
    assert actual == {
        "net@icebreaker,seed1": ("verilog", 1, 100, layer_settings),
        "net@icebreaker,seed2": ("verilog", 2, 100, layer_settings),
        "net@zcu104": ("hls", None, 100, layer_settings),
        "net@mps2-an386": ("verilog", None, None, [("fc1", {"bits": 8})]),
    }
    with pytest.raises(bitkiln.Error, match="`io` needs an FPGA board"):
        expand_sweep(load_design("io: parallel\nsweep: {board: [mps2-an386, null]}"), Path("boards"))
