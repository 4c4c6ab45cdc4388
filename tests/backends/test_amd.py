"""AMD boards: the HLS sources with AMD's headers, the kernel in Icarus, and the Tcl scripts with mock tools."""

import json
import os
import shutil
import signal
import subprocess
from itertools import product
from pathlib import Path
from textwrap import dedent

import numpy as np
import pytest

import bitkiln
from bitkiln.engine.resources import find_package_directory
from bitkiln.engine.sandbox import create_sandbox
from bitkiln.runtime.samples import generate_random_inputs
from bitkiln.tools.vivado import run_vendor_program
from support.models import ModelBuilder, create_mlp_model, to_list
from support.projects import CHECKOUT
from support.random_graphs import RandomGraph, build_random_design
from support.servers import wait_until

SEED_COUNT = int(os.environ.get("BITKILN_TEST_SEEDS", 12))
slow = pytest.mark.slow


@pytest.mark.parametrize("seed", [pytest.param(n, marks=slow if n > 1 else ()) for n in range(SEED_COUNT)])
def test_hls_equals_the_c_simulation(seed):
    design = build_random_design(700 + seed, "zcu104", **{"io": "parallel"} if seed % 4 == 1 else {})
    x = generate_random_inputs(design.network, 6)
    for actual, expected in zip(to_list(design.predict(x, "hls")), to_list(design.predict(x)), strict=True):
        np.testing.assert_array_equal(actual, expected)


def create_two_port_model():
    net = ModelBuilder()
    x, y = net.add_input(net.draw_normal(60, 6)), net.add_input(net.draw_normal(60, 9))
    weights = net.draw_normal(6, 9)
    first = net.add_node("MatMul", x, weights, name="dense")
    saturating = [7 * np.sign(weights[None, :, np.abs(weights).sum(0).argmax()]), y.value[:1]]
    return net, net.to_model(net.add_node("Tanh", first), net.add_node("Add", first, y)), saturating


@slow
def test_hls_testbench_checks_outputs_and_flags_saturation(find_executable):
    net, model, saturating_inputs = create_two_port_model()
    design = bitkiln.build(model, board="ultra96", data=net.save_data())
    with pytest.raises(bitkiln.Error, match="'dense' saturated on row 0"):
        design.predict(saturating_inputs, "hls")
    directory, headers = Path("artifacts/model/codegen/hls"), find_package_directory("hls4ml")
    command = [
        find_executable("g++"),
        "-std=c++14",
        "-isystem",
        headers / "templates/vivado/ap_types",
        "-o",
        "testbench",
    ]
    subprocess.run([*command, "core.cpp", "testbench.cpp"], cwd=directory, check=True)
    assert subprocess.run("./testbench", cwd=directory, capture_output=True).stdout.startswith(b"PASS: 4 samples")
    shutil.copy(directory / "m0.hex", directory / "m1.hex")
    assert subprocess.run("./testbench", cwd=directory, capture_output=True).returncode == 1


def test_build_stops_after_synthesis_without_vivado(project):
    project.write_design("net", create_mlp_model([0], (4, 2)), board="pynq-z2")
    output = project.run_doit()
    assert "DSPs, by Yosys" in output and "Stopped here: bitfile needs AMD's Vivado" in output
    assert json.loads(Path("artifacts/net/synthesis/report.json").read_text())["luts"] > 100
    assert "Stopped here" in project.run_doit()
    assert "source its settings64.sh" in project.run_doit("bitfile:net", expect_failure=True)
    project.write_design("net", board="alveo-u250", flow="hls", budget={"fmax_mhz": 100})
    assert "cannot be checked: bitfile needs AMD's Vivado (`vivado`) and Vitis HLS" in project.run_doit(
        expect_failure=True
    )


@pytest.mark.parametrize(
    ("settings", "engine", "message"),
    [
        ({"board": "ulx3s-85f", "flow": "hls"}, "csim", "needs an AMD board"),
        ({"board": "ulx3s-85f"}, "hls", "needs an AMD board"),
        ({"board": "zcu104", "seed": 2}, "csim", "Vivado has no `seed`"),
        ({"board": "zcu104", "flow": "hls"}, "rtl", "does not use"),
    ],
)
def test_inapplicable_settings_are_refused(settings, engine, message):
    with pytest.raises(bitkiln.Error, match=message):
        bitkiln.build(create_mlp_model(), **settings).predict(np.zeros((1, 12)), engine)


class MockTools:
    """Executables named like AMD's programs, which run support/amd_tools.tcl."""

    def __init__(self, directory, tclsh):
        self.directory = directory
        directory.mkdir()
        for name in "vivado", "vitis_hls", "v++":
            (directory / name).write_text(
                f'#!/bin/sh\n"{tclsh}" "{CHECKOUT}/tests/support/amd_tools.tcl" {name} "$@"\n'
            )
            (directory / name).chmod(0o755)

    def set_mock_option(self, name, value):
        (self.directory / name).write_text(str(value))

    def get_calls(self, command):
        """Return the arguments of each call of ``command`` since the log was last cleared."""
        rows = (line.split("\t") for line in (self.directory / "log").read_text().splitlines())
        return [row[2:] for row in rows if row[1] == command]


@pytest.fixture
def tools(tmp_path, find_executable, monkeypatch):
    find_executable("iverilog")
    mock_tools = MockTools(tmp_path / "amd tools", find_executable("tclsh8.5"))
    monkeypatch.setenv("PATH", f"{mock_tools.directory}:{os.environ['PATH']}")
    monkeypatch.setenv("XILINX_MOCK", str(mock_tools.directory))
    return mock_tools


@slow
@pytest.mark.parametrize(
    ("board", "flow"),
    [("ultra96", "verilog"), *product(["pynq-z2", "zcu104", "alveo-u250"], ["verilog", "hls"])],
)
def test_generated_scripts_run_in_mock_tools(tools, board, flow):
    design = bitkiln.build(create_mlp_model(), board=board, flow=flow)
    products = [path for path in design.make("bitfile") if path.stem == "model" and path.parent.name == "bitfile"]
    assert [path.suffix for path in products] == ([".xclbin"] if "alveo" in board else [".bit", ".hwh"])
    utilization, timing = design.report()["synthesis"], design.report()["bitfile"]
    assert [utilization[resource] for resource in ("luts", "ffs", "brams", "dsps")] == [1234, 567, 7, 2]
    assert utilization["tool"] == timing["tool"] == "Vivado 2024.2 (build 1234567)"
    assert (timing["fmax_mhz"], timing["clock_mhz"]) == ((400, 200) if "alveo" in board else (125, 95.238))
    assert utilization.get("hls_estimate") == (
        {"clock_period_ns": 7.123, "interval_cycles": 97} if flow == "hls" else None
    )
    assert all("out_of_context" in call for call in tools.get_calls("synth_design"))
    properties = " ".join(word for call in tools.get_calls("set_property") for word in call)
    clock_source = "FCLK0_PERIPHERAL_CLKSRC {IO PLL}" if board == "pynq-z2" else "PL0_REF_CTRL__SRCSEL IOPLL"
    assert (clock_source in properties) == ("alveo" not in board)

    project_copy = shutil.copytree("artifacts/model/synthesis/project", "with space")
    subprocess.run(["sh", f"{project_copy}/build.sh"], check=True)
    assert Path(project_copy, f"design{products[0].suffix}").exists()


@slow
def test_vendor_tool_runs_are_cached(project, tools):
    def build_bitfile(seeds, **settings):
        (tools.directory / "log").write_text("")
        project.write_design("net", create_mlp_model(seeds), board="zcu104", **settings)
        project.run_doit("bitfile:net")
        return {step for step in project.read_step_names("ran") if step.startswith(("synthesis:", "bitfile:"))}

    assert {f"synthesis:checkpoints/layers/fc{n}" for n in (1, 2, 3)} <= build_bitfile((0, 0, 0))
    assert build_bitfile((0, 0, 0)) == set() and not tools.get_calls("start")
    downstream_steps = {"synthesis:project", "synthesis:netlist", "bitfile:routed", "bitfile:result"}
    assert build_bitfile((0, 1, 0)) == {"synthesis:checkpoints/layers/fc2", *downstream_steps}
    assert build_bitfile((0, 0, 0)) == set() and not tools.get_calls("start")
    tools.set_mock_option("version", "2025.1")
    assert "synthesis:checkpoints/layers/fc1" in build_bitfile((0, 0, 0))
    assert "2025.1" in json.loads(Path("artifacts/net/bitfile/manifest.json").read_text())["tools"]["vivado"]


@slow
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("fail", "synth_design", "vivado failed with exit status 1:\nERROR: [Mock 1-1] synth_design failed"),
        ("fail", "launch_runs", "launch_runs failed"),
        ("silent", 1, "vivado did not write module.dcp"),
        ("slack", -2, "Fmax is 80.0 MHz"),
    ],
)
def test_tool_failure_is_reported_and_not_cached(project, tools, name, value, message):
    project.write_design("net", create_mlp_model([0], (4, 2)), board="pynq-z2")
    tools.set_mock_option(name, value)
    assert message in project.run_doit("bitfile:net", expect_failure=True)
    assert not list(Path("artifacts").rglob("*.bit"))
    (tools.directory / name).unlink()
    project.run_doit("bitfile:net")


@slow
def test_sigint_kills_vivado_child_processes(project, tools):
    project.write_design("net", create_mlp_model([0], (4, 2)), board="pynq-z2")
    tools.set_mock_option("hang", 1)
    process = project.start_process("-n", "1", "synthesis:net")
    child = Path(
        "/proc",
        wait_until(lambda: (tools.directory / "pid").exists() and (tools.directory / "pid").read_text().strip()),
    )
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 130
    wait_until(lambda: not child.exists() or "(sleep) Z" in (child / "stat").read_text(), 10)


@slow
def test_tools_inherit_required_variables_and_no_credentials(tools, monkeypatch):
    inherited = {"LD_PRELOAD": "libm.so.6", "LIBRARY_PATH": "/usr/lib", "XILINXD_LICENSE_FILE": "a.lic", "USER": "me"}
    for name, value in {**inherited, "AWS_SECRET_ACCESS_KEY": "secret"}.items():
        monkeypatch.setenv(name, value)
    with create_sandbox({"empty.tcl": b""}) as sandbox:
        run_vendor_program(sandbox, "vivado", "-source", "empty.tcl")
    (names,) = tools.get_calls("environment")
    assert set(inherited) <= set(names) and "AWS_SECRET_ACCESS_KEY" not in names


@pytest.fixture
def run_on_board(find_executable):
    """Run a script in a directory, with a PYNQ image's Python and numpy, and amd_board's mocks."""

    def run_script(directory, script, **variables):
        variables |= {"PATH": os.environ["PATH"], "PYTHONPATH": CHECKOUT / "tests/support/amd_board"}
        variables |= {"VERILOG": Path("artifacts/model/codegen/verilog").absolute(), "PYTHONDONTWRITEBYTECODE": "1"}
        versions = "import sys, numpy; assert sys.version_info[:2] == (3, 10) and numpy.__version__[:5] == '1.21.'\n"
        command = [find_executable("python-pynq"), "-s", "-c", versions + dedent(script)]
        return subprocess.run(command, cwd=directory, env=variables, capture_output=True, text=True)

    return run_script


def copy_to_board(design):
    return Path(shutil.copytree(design.make("bitfile")[0].parent, "on the board")).absolute()


@slow
@pytest.mark.parametrize(("board", "io"), [("pynq-z2", "stream"), ("alveo-u250", "parallel")])
def test_driver_matches_csim_on_pynq_python(tools, run_on_board, board, io):
    net, model, saturating_inputs = create_two_port_model()
    design = bitkiln.build(model, board=board, io=io, data=net.save_data())
    directory = copy_to_board(design)
    np.savez(
        directory / "vectors.npz",
        *(x[:5] for x in net.input_values),
        *design.predict([x[:5] for x in net.input_values]),
        *saturating_inputs,
    )
    script = """
        from pathlib import Path
        from driver import connect
        from bitkiln_runtime.errors import Error

        board, vectors = connect(), list(numpy.load("vectors.npz").values())
        for row_count in 5, 0, 1:
            for actual, expected in zip(board.predict([x[:row_count] for x in vectors[:2]]), vectors[2:4], strict=True):
                numpy.testing.assert_array_equal(actual, expected[:row_count])
            numpy.testing.assert_raises_regex(Error, "saturated", board.predict, vectors[4:])
        imported = {Path(module.__file__) for name, module in sys.modules.items() if name.startswith("bitkiln")}
        assert imported == set(Path.cwd().glob("bitkiln_runtime/**/*.py"))
        print(*{"pynq", "pyxrt"} & set(sys.modules))
    """
    result = run_on_board(directory, script)
    assert (result.stderr, result.stdout) == ("", "pyxrt\n" if "alveo" in board else "pynq\n")


@slow
def test_shipped_reference_matches_on_pynq_numpy(tools, run_on_board):
    """numpy 1 promotes types by other rules, and any type of layer can be in a driver."""
    directory = copy_to_board(bitkiln.build(create_mlp_model([0], (4, 2)), board="pynq-z2"))
    for seed in range(6):
        graph = RandomGraph(900 + seed, quantized=seed % 2 == 0, block_count=3)
        settings = {} if graph.quantized else {"bits": 12, "tolerance": 1, "saturate": True, "data": graph.save_data()}
        design = bitkiln.build(graph.to_model(*graph.outputs), name=f"net{seed}", **settings)
        np.savez(
            directory / f"net{seed}.npz", *graph.input_values, *to_list(design.predict(graph.input_values, "reference"))
        )
    script = """
        from pathlib import Path
        from bitkiln_runtime.ir import artifacts, layers
        from bitkiln_runtime.runtime import execute, ports

        for path in sorted(Path().glob("net*.npz")):
            root, vectors = Path("../artifacts", path.stem), list(numpy.load(path).values())
            net = artifacts.NETWORK.decode((root / "streamline/network.json").read_bytes())
            files = {f"{p.parent.name}/{p.name}": p.read_bytes() for p in root.glob("thresholds/*/layer.*")}
            decoded = layers.read_layers(files, net.nodes)
            outputs = execute.run_network(net, decoded, ports.to_tensors(net, vectors[: len(net.inputs)]), True)
            for actual, expected in zip(outputs, vectors[len(net.inputs) :], strict=True):
                numpy.testing.assert_array_equal(actual.reshape(expected.shape), expected, path.stem)
            print(path.stem)
    """
    result = run_on_board(directory, script)
    assert (result.stderr, len(result.stdout.split())) == ("", 6)


@slow
def test_the_driver_checks_the_clock(tools, run_on_board):
    directory = copy_to_board(bitkiln.build(create_mlp_model([0], (4, 2)), board="zcu104"))
    script = "import driver; driver.connect()"
    assert run_on_board(directory, script, FCLK0_MHZ="95.237").stderr == ""
    too_fast = run_on_board(directory, script, FCLK0_MHZ="150")
    assert too_fast.returncode and "runs at 150 MHz, but the design meets timing only up to 125" in too_fast.stderr
    too_slow = run_on_board(directory, script, FCLK0_MHZ="62.5")
    assert not too_slow.returncode and "runs at 62.5 MHz, but the design was built for 95.238" in too_slow.stderr


@slow
def test_a_failed_alveo_transfer_is_an_error(tools, run_on_board):
    directory = copy_to_board(bitkiln.build(create_mlp_model([0], (4, 2)), board="alveo-u250"))
    script = "import driver; driver.connect().predict(numpy.zeros((1, 4)))"
    result = run_on_board(directory, script, RUN_STATE="ERT_CMD_STATE_ABORT")
    assert "kernel 'feed' ended in state ert_cmd_state.ERT_CMD_STATE_ABORT" in result.stderr
