"""End-to-end tests of folding, of the generated Verilog in simulation, and of the synthesized netlist."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import yaml

import bitkiln
from bitkiln.config.board import load_board
from bitkiln.rtlsim.simulator import CoreSimulator
from bitkiln.runtime.samples import generate_core_test_vectors
from bitkiln.targets.clock import choose_clock
from support.models import ModelBuilder, create_mlp, create_mlp_model
from support.projects import CHECKOUT
from support.random_graphs import build_random_design, get_seeds

SEEDS = get_seeds(14)
KERNEL_DIRECTORY = CHECKOUT / "kernels/verilog"


def mark_slow_seeds(quick_count):
    """Return SEEDS as test parameters. All but the first ``quick_count`` are marked as slow."""
    return [seed if seed < quick_count else pytest.param(seed, marks=pytest.mark.slow) for seed in SEEDS]


def assert_correct_under_stalls(design):
    """Assert that the RTL equals the reference under random stalls, and has the estimated initiation interval."""
    with design._build_stage("rtlsim") as (build, plan):
        simulator = CoreSimulator(build.read_inputs(plan.engines["rtl"]))
        reference = build.read_inputs(plan.engines["reference"])
    inputs, expected_outputs = generate_core_test_vectors(reference, 12)
    for stall_seed in (1, 2, 3):
        for actual, expected in zip(simulator.run_samples(inputs, stall_seed).outputs, expected_outputs, strict=True):
            np.testing.assert_array_equal(actual, expected)
    estimated, simulated = design.report()["codegen"]["estimate"], design.report()["rtlsim"]
    assert simulated["interval_cycles"] == pytest.approx(estimated["interval_cycles"], rel=0.02)


@pytest.mark.parametrize("seed", mark_slow_seeds(2))
def test_streaming_core_equals_reference_under_random_stalls(seed):
    assert_correct_under_stalls(build_random_design(seed))


@pytest.mark.parametrize("seed", mark_slow_seeds(1))
def test_unrolled_core_equals_reference_and_has_estimated_latency(seed):
    design = build_random_design(400 + seed, io="parallel")
    assert_correct_under_stalls(design)
    assert design.report()["rtlsim"]["latency_cycles"] == design.report()["codegen"]["estimate"]["latency_cycles"] + 1


@pytest.mark.slow
@pytest.mark.parametrize("seed", [100 + seed for seed in SEEDS])
def test_generated_verilog_passes_lint_and_testbench(seed, find_executable):
    build_random_design(seed, **({"io": "parallel"} if seed % 3 == 0 else {}))
    directory, sources = "artifacts/model/codegen/verilog", ("core.v", "shell/shell.v", "shell/top.v")
    lint_command = [find_executable("verilator"), "--lint-only", "-y", KERNEL_DIRECTORY, *sources]
    subprocess.run(lint_command, cwd=directory, check=True)
    if seed % 4 == 0:
        subprocess.run([find_executable("iverilog"), "core.v", "testbench/testbench.v"], cwd=directory, check=True)
        simulation = subprocess.run([find_executable("vvp"), "a.out"], cwd=directory, capture_output=True, text=True)
        assert "PASS" in simulation.stdout


@pytest.mark.slow
def test_each_kernel_passes_lint_with_default_parameters(find_executable):
    for path in sorted(KERNEL_DIRECTORY.glob("*.v")):
        subprocess.run([find_executable("verilator"), "--lint-only", "-y", KERNEL_DIRECTORY, path], check=True)


@pytest.mark.parametrize("engine", ["rtl", pytest.param("netlist", marks=pytest.mark.slow)])
def test_saturation_is_flagged(engine):
    builder = ModelBuilder()
    x = builder.add_input(np.tile([[1.0, -1.0], [-1.0, 1.0]], (10, 1)))
    y = builder.add_node("MatMul", x, np.float32([[1], [0.99]]))
    design = bitkiln.build(builder.to_model(y), board="ulx3s-85f", data=builder.save_data(), tolerance=0.1)
    np.testing.assert_array_equal(design.predict(builder.input_values, engine), design.predict(builder.input_values))
    with pytest.raises(bitkiln.Error, match=r"'matmul0' saturated on row 1: element 0 is 1\.9[89]"):
        design.predict([[1, -1], [1, 1]], engine)


@pytest.mark.slow
@pytest.mark.parametrize("board", ["icebreaker", "orangecrab-25f", "tang-nano-9k"])
def test_netlist_is_correct_and_bitfile_meets_timing(board):
    builder, output = create_mlp(sizes=(60, 48, 6, 4))
    design = builder.build_and_compare(
        output, engines=["netlist"], board=board, target={"clock_mhz": 24}, layers={"fc2": {"simd": 12}}
    )
    assert design.make("bitfile")[0].stat().st_size > 50_000
    assert design.report()["bitfile"]["fmax_mhz"] > design.report()["bitfile"]["clock_mhz"] == 24


def compute_folding(design):
    """Return each layer's (pe, simd, cycles per sample), by name."""
    design.make("codegen")
    layers = design.report()["codegen"]["layers"]
    return {name: (layer["pe"], layer["simd"], layer["cycles"]) for name, layer in layers.items()}


def test_folding_meets_target_and_override_changes_one_layer():
    model = create_mlp_model(sizes=(64, 32, 16, 4))
    settings = {"board": "ulx3s-85f", "target": {"fps": 1e6, "clock_mhz": 100}}
    automatic = compute_folding(bitkiln.build(model, **settings))
    assert all(50 < cycles <= 100 for _, _, cycles in automatic.values())
    overridden = compute_folding(bitkiln.build(model, layers={"fc2": {"pe": 16, "simd": 4}}, **settings))
    assert overridden == automatic | {"fc2": (16, 4, 8)}
    assert json.loads(Path("artifacts/model/codegen/report.json").read_text())["in_driver"] == ["quantize", "fc3_map"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layers": {"fc1": {"pe": 5}}}, "pe=5 is invalid for layer 'fc1'. Choose from: 1, 2, 4, 8, 16, 32"),
        ({"target": {"fps": 1e8}}, r"allows 0 cycles per sample, but layer 'fc\d' takes at least 1"),
        ({"target": {"fps": 1e5}, "layers": {"fc1": {"pe": 1, "simd": 1}}}, "layer 'fc1' takes 2,048 cycles"),
        (
            {"target": {"fps": 3e6}},
            r"needs about [\d,]+ LUTs, but the board has 5,280. The largest component is layer 'fc1'",
        ),
        ({"target": {"clock_mhz": 13}}, "PLL cannot generate 13 MHz"),
        ({"io": "parallel", "layers": {"fc1": {"pe": 2}}}, "'fc1' sets `pe` or `simd`, but `io: parallel` unrolls"),
        ({"io": "parallel", "target": {"fps": 1e8}}, "fps=100,000,000 exceeds the clock frequency of 12 MHz"),
    ],
)
def test_infeasible_settings_are_rejected(settings, message):
    with pytest.raises(bitkiln.Error, match=message):
        bitkiln.build(create_mlp_model(sizes=(64, 32, 16, 4)), board="icebreaker", **settings).make("codegen")


@pytest.mark.parametrize("resource", ["brams", "dsps"])
def test_exceeding_block_count_by_one_is_rejected(resource):
    builder = ModelBuilder()
    x = builder.add_input(builder.draw_normal(20, 8))
    model = builder.to_model(builder.add_node("MatMul", x, builder.draw_normal(8, 8)))
    settings = {"data": builder.save_data(), "layers": {"matmul0": {"pe": 2, "simd": 4}}}
    design = bitkiln.build(model, board="ulx3s-85f", **settings)
    design.make("codegen")
    required_count = design.report()["codegen"]["estimate"][resource]
    board = yaml.safe_load((CHECKOUT / "configs/boards/ulx3s-85f.yaml").read_text())
    board["resources"][resource] = required_count - 1
    Path("configs/boards").mkdir(parents=True)
    Path("configs/boards/small.yaml").write_text(yaml.safe_dump(board))
    with pytest.raises(bitkiln.Error, match=f"needs about {required_count} .* the board has {required_count - 1}"):
        bitkiln.build(model, board="small", **settings).make("codegen")


@pytest.mark.slow
def test_timing_failure_names_module_on_critical_path():
    message = r"the clock is 120 MHz. The critical path is in (layer fc|edge|the serial link)"
    with pytest.raises(bitkiln.Error, match=message):
        bitkiln.build(create_mlp_model(), board="icebreaker", target={"clock_mhz": 120}).make("bitfile")


@pytest.mark.slow
@pytest.mark.parametrize("mhz", [24, 48, 60, 96])
def test_pll_settings_equal_icepll(mhz, find_executable):
    clock = choose_clock(load_board("icebreaker", Path()), mhz)
    command = [find_executable("icepll"), "-i", "12", "-o", str(mhz)]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    assert clock.pll == {name: int(output.split(f"\n{name}:")[1].split()[0]) for name in clock.pll}
