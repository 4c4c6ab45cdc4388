"""No tool, lock or temporary directory outlives the build that it belongs to."""

import io
import multiprocessing
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from bitkiln.api import Design, create_spec_from_source
from bitkiln.engine import sandbox
from bitkiln.engine.records import BuildListener
from bitkiln.tools.yowasp import run_yosys
from support.models import create_mlp_model
from support.projects import BITKILN, DOIT
from support.servers import wait_until

PYTHON_BUILD = [sys.executable, "-c", "import bitkiln; bitkiln.build('configs/net.yaml').make('synthesis')"]


def is_running(pid):
    """Return whether the process ``pid`` exists and is not a zombie."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    return False


@pytest.fixture
def start_blocked_build(project, tmp_path, session_cache):
    """A function that starts a build whose tool never exits, and returns its process and the tool's child's PID."""
    for name in "bin", "tmp":
        (tmp_path / name).mkdir()
    pid_file, vivado, processes = tmp_path / "pids", tmp_path / "bin/vivado", []
    pid_file.touch()
    vivado.write_text(f'#!/bin/sh\n[ "$1" = -version ] && exec echo v2024.1\nsleep 600 &\necho $! >>{pid_file}\nwait\n')
    vivado.chmod(0o755)
    project.environment |= {"PATH": f"{vivado.parent}:{os.environ['PATH']}", "TMPDIR": str(tmp_path / "tmp")}
    project.environment["BITKILN_CACHE"] = str(session_cache)
    project.write_design("net", create_mlp_model([0], sizes=(4, 2)), board="pynq-z2")

    def start_build(command):
        processes.append(project.start_process(program=command))
        return processes[-1], int(wait_until(pid_file.read_text).split()[0])

    yield start_build
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
    for pid in filter(is_running, map(int, pid_file.read_text().split())):
        os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize(
    "command", [[*DOIT, "synthesis:net"], [*BITKILN, "watch", "synthesis:net"]], ids=["doit", "watch"]
)
def test_sigterm_stops_tools_and_fails_the_summary(project, start_blocked_build, tmp_path, command):
    project.run_doit("import:net")
    process, tool_pid = start_blocked_build(command)
    process.terminate()
    assert process.wait() == 128 + signal.SIGTERM
    wait_until(lambda: not is_running(tool_pid))
    assert not list(tmp_path.glob("tmp/bitkiln-*"))
    assert "the run failed" in project.run_bitkiln("summary")


@pytest.mark.parametrize(
    ("command", "signal_number"), [([*DOIT, "synthesis:net"], signal.SIGKILL), (PYTHON_BUILD, signal.SIGTERM)]
)
def test_killed_build_leaks_no_process_or_directory(project, start_blocked_build, tmp_path, command, signal_number):
    process, tool_pid = start_blocked_build(command)
    directories = set(tmp_path.glob("tmp/bitkiln-*"))
    script = "from bitkiln.engine.sandbox import create_sandbox\nwith create_sandbox({}): pass"
    sandbox_command = [sys.executable, "-c", script]  # a process's first sandbox deletes abandoned directories
    project.start_process(program=sandbox_command).communicate()
    assert directories and all(directory.exists() for directory in directories)
    process.send_signal(signal_number)
    process.wait()
    wait_until(lambda: not is_running(tool_pid), 30)
    project.start_process(program=sandbox_command).communicate()
    assert not list(tmp_path.glob("tmp/bitkiln-*"))


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_forked_process_does_not_hold_the_lock(project):
    child = multiprocessing.get_context("fork").Process(target=signal.pause)

    class ForkingListener(BuildListener):
        def on_step_started(self, step):
            if child.pid is None:
                child.start()

    project.write_design("net", create_mlp_model())
    try:
        Design(create_spec_from_source("configs/net.yaml", None, {}), project.root / "artifacts", ForkingListener())
        assert "Waiting" not in project.run_doit(timeout=60)
        assert child.is_alive()
    finally:
        child.kill()
        child.join()


def test_yowasp_is_prepared_for_each_cpu(tmp_path, monkeypatch, caplog):
    directories, open_path = [], Path.open

    def open_with_mock_cpuinfo(path, *arguments, **options):
        return io.StringIO(cpuinfo) if path == Path("/proc/cpuinfo") else open_path(path, *arguments, **options)

    monkeypatch.setenv("YOWASP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Path, "open", open_with_mock_cpuinfo)
    monkeypatch.setattr(
        sandbox.Sandbox, "run_tool", lambda *arguments: directories.append(arguments[3]["YOWASP_CACHE_DIR"])
    )
    for features in "avx2", "avx2 avx512f", "avx2":
        cpuinfo = f"flags : {features}\n"
        run_yosys(sandbox.Sandbox(tmp_path), "help")
    assert directories[0] == directories[2] != directories[1]
    assert caplog.text.count("Preparing yosys") == 2
