"""doit's commands and options behave as doit documents them."""

import json
import os
import signal
import subprocess
from itertools import product

import pytest

from support.models import create_mlp_model
from support.projects import DOIT


@pytest.fixture
def built_project(project):
    """A project whose design `net` is up to date."""
    project.write_design("net", create_mlp_model())
    project.run_doit()
    return project


def test_list_info_and_clean_run_no_step(project):
    project.write_design("net", create_mlp_model(), board="icebreaker")
    assert "bitfile      place and route for the board (net)" in project.run_doit("list")
    assert {"csim:net", "flash:net"} <= set(project.run_doit("list", "--all", "--quiet").split())
    assert "not built here before" in project.run_doit("info", "csim:net", expect_failure=True)
    project.run_doit("clean")
    assert project.read_outputs() == {}


def test_info_prints_the_dirty_reason(built_project):
    assert "up-to-date" in built_project.run_doit("info", "csim:net")
    built_project.write_design("net", create_mlp_model(), tolerance=0.5)
    assert "setting tolerance changed" in built_project.run_doit("info", "csim:net", expect_failure=True)
    statuses = {line.split()[1]: line[0] for line in built_project.run_doit("list", "--status").splitlines()}
    assert (statuses["thresholds"], statuses["csim"]) == ("U", "R")


def test_clean_removes_only_outputs(built_project):
    initial_outputs = built_project.read_outputs()
    (built_project.root / "artifacts/net/csim/notes.txt").write_text("user file")
    assert "would remove" in built_project.run_doit("clean", "--dry-run")
    built_project.run_doit("clean", "csim:net")
    assert set(built_project.read_outputs()) == {name for name in initial_outputs if "/csim/" not in name} | {
        "net/csim/notes.txt"
    }
    built_project.run_doit("clean")
    assert built_project.read_outputs() == {"net/csim/notes.txt": b"user file"}
    built_project.run_doit()
    assert built_project.read_step_names("ran") == set()


def test_forget_and_always_bypass_the_cache(built_project):
    all_steps = built_project.read_step_names("ran", "cached")
    built_project.run_doit("forget", "thresholds:net")
    built_project.run_doit()
    assert (
        built_project.read_step_names("ran", "cached")
        == built_project.read_step_names("ran")
        == {step for step in all_steps if "thresholds:" in step}
    )
    built_project.run_doit("-a")
    assert built_project.read_step_names("ran") == all_steps
    for arguments in ((), ("--all",)):
        built_project.run_doit("forget", *arguments)
        built_project.run_doit("-n", "0")
        assert built_project.read_step_names("ran") == all_steps


def test_stage_builds_only_its_dependencies(project):
    project.write_design("net", create_mlp_model())
    project.write_design("other", create_mlp_model((1, 1, 1)))
    project.run_doit("import:net")
    assert [(record["design"], record["stage"]) for record in project.read_records()] == [("net", "import")]
    project.run_doit("-n", "4", "thresholds")
    assert {name.split("/")[1] for name in project.read_outputs()} == {"import", "streamline", "thresholds"}
    assert set(project.read_records()[-1]) >= {"design", "stage", "layer", "status", "why", "seconds"}


HOST_STAGES = ["import", "streamline", "thresholds", "codegen", "csim"]


@pytest.mark.parametrize(
    ("board", "stage"),
    [
        *product([None, "mps2-an386", "icebreaker", "pynq-z2"], HOST_STAGES),
        (None, "report"),
        *product(["mps2-an386"], ["firmware", "report"]),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                *product(["icebreaker", "pynq-z2"], ["rtlsim", "synthesis", "report"]),
                ("icebreaker", "bitfile"),
            ]
        ),
    ],
)
def test_every_stage_builds_as_the_only_target(project, session_cache, board, stage):
    project.environment["BITKILN_CACHE"] = str(session_cache)
    project.write_design("net", create_mlp_model([0], sizes=(4, 2)), board=board)
    project.run_doit(f"{stage}:net")
    outputs = set(project.read_outputs())
    assert any(name.startswith(f"net/{stage}/") for name in outputs)
    if stage == "bitfile":
        assert "rtlsim:result" in project.read_step_names("ran", "cached")
    project.run_doit(stage)
    assert project.read_step_names("ran", "cached") <= {"report:result"} and set(project.read_outputs()) == outputs


def test_early_stage_preserves_the_outputs_of_later_stages(project):
    project.write_design("net", create_mlp_model([0], sizes=(4, 2)), board="icebreaker")
    project.run_doit("codegen:net", "csim:net")
    outputs = project.read_outputs()
    for stage in "import", "streamline", "thresholds", "csim":
        project.run_doit(f"{stage}:net")
        assert project.read_outputs() == outputs


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bords": "icebreaker"}, "unknown setting 'bords'. Did you mean 'board'?"),
        ({"model": "missing.onnx"}, "missing.onnx: No such file or directory"),
        ({"layers": {"fc9": {"bits": 8}}}, "'fc9' matches no layer"),
        ({"outputs": ["nowhere"]}, "no tensor 'nowhere'"),
    ],
)
def test_invalid_design_does_not_affect_other_designs(built_project, settings, message):
    initial_outputs = built_project.read_outputs()
    built_project.write_design("net", **settings)
    built_project.write_design("valid", create_mlp_model())
    output = built_project.run_doit("--continue", expect_failure=True)
    assert output.count(message) == 1
    assert [record["design"] for record in built_project.read_records() if record["status"] == "failed"] == ["net"]
    assert "valid/csim/report.json" in built_project.read_outputs()
    assert "net/csim/report.json" not in built_project.read_outputs()
    built_project.write_design("net")
    built_project.run_doit("csim:net")
    assert (
        built_project.read_step_names("ran") == set()
        and built_project.read_outputs().items() >= initial_outputs.items()
    )


def test_no_continue_stops_at_the_first_failure(project):
    project.write_design("a")
    project.write_design("b", create_mlp_model())
    project.run_doit("--no-continue", "-n", "0", expect_failure=True)
    assert "csim:result" in project.read_step_names("skipped")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["csim:nett"], "Did you mean 'net'?"),
        (["bits=8"], "Design settings belong in configs/NAME.yaml"),
        (["bitfile:net"], "bitfile needs an FPGA board"),
        (["flash:net"], "bitfile needs an FPGA board"),
        (["-P", "process"], "-P process is not supported"),
    ],
)
def test_invalid_arguments_fail_without_changing_outputs(built_project, arguments, message):
    outputs = built_project.read_outputs()
    assert message in built_project.run_doit(*arguments, expect_failure=True)
    assert built_project.read_outputs() == outputs


def test_console_and_json_reporters_include_user_tasks(built_project):
    with (built_project.root / "dodo.py").open("a") as dodo:
        dodo.write(
            "def task_deploy():\n    return dict(actions=['true'], file_dep=['dodo.py'], task_dep=['csim:net'])\n"
        )
    assert ".  deploy" in built_project.run_doit("deploy")
    assert "-- deploy" in built_project.run_doit()
    assert {task["result"] for task in json.loads(built_project.run_doit("-r", "json"))["tasks"]} == {"up-to-date"}


def test_sigint_preserves_finished_steps(project):
    project.write_design("net", create_mlp_model())
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job inherits "ignore"
    with subprocess.Popen([*DOIT, "-v", "2"], **options) as process:
        next(line for line in process.stdout if line.startswith("ran codegen"))
        os.killpg(process.pid, signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode != 0
    project.run_doit()
    assert {"import:result", "streamline:result"} <= project.read_step_names("up-to-date")


def test_onnxruntime_telemetry_is_disabled(project, tmp_path):
    """Its telemetry would write a device identifier to the home directory."""
    (home := tmp_path / "home").mkdir()
    project.write_design("net", create_mlp_model())
    environment = {name: value for name, value in os.environ.items() if name in ("PATH", "PYTHONPATH", "BITKILN_CACHE")}
    project.run_doit(env=environment | {"HOME": str(home)})
    assert not list(home.rglob("Microsoft"))
