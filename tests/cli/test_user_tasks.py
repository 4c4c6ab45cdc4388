"""A user's tasks in dodo.py can depend on bitkiln's tasks and files, and never read an outdated file."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support.models import create_mlp_model
from support.projects import BITKILN, DOIT

IMAGE = "artifacts/net/firmware/net.bin"
DEADLOCK_TIMEOUT_SECONDS = 120


@pytest.fixture
def project(project, session_cache):
    project.environment["BITKILN_CACHE"] = str(session_cache)
    project.write_design("net", create_mlp_model(), board="mps2-an386")
    return project


def add_copy_task(project, source, dependency=None):
    """Add the task `deploy`, which copies ``source``. ``dependency`` replaces its `file_dep` on that file."""
    project.extend_dodo(f"""
        def task_deploy():
            return {{"actions": [["cp", {source!r}, "deployed"]], **{dependency or {"file_dep": [source]}}}}
        """)


@pytest.mark.parametrize(
    "source",
    [
        IMAGE,
        "{root}/artifacts/net/firmware/manifest.json",
        "./artifacts/net/thresholds/fc1/layer.bin",
        "artifacts/net/report/net.html",
    ],
)
def test_file_dep_is_built_first(project, source):
    add_copy_task(project, source := source.format(root=project.root))
    versions = set()
    for seed, arguments in enumerate([["deploy"], ["deploy"], []]):
        project.write_design("net", create_mlp_model((seed, 0, 0)), board="mps2-an386")
        project.run_doit(*arguments)
        assert Path("deployed").read_bytes() == Path(source).read_bytes()
        versions.add(Path("deployed").read_bytes())
    assert len(versions) == 3


def test_file_dep_builds_a_sweep_table(project):
    project.write_design("net", sweep={"board": [None, "mps2-an386"]})
    add_copy_task(project, "artifacts/net/sweep/table.csv")
    project.run_doit("deploy")
    assert "net@mps2-an386" in Path("deployed").read_text()


def test_calc_dep_is_built_first(project):
    add_copy_task(project, IMAGE, {"calc_dep": ["scan"]})
    project.extend_dodo(f"""
        def task_scan():
            return {{"actions": [lambda: {{"file_dep": [{str(project.root / IMAGE)!r}]}}]}}
        """)
    for seed in range(2):
        project.write_design("net", create_mlp_model((seed, 0, 0)), board="mps2-an386")
        project.run_doit("deploy")
        assert Path("deployed").read_bytes() == Path(IMAGE).read_bytes()


def test_a_failed_design_is_not_deployed(project):
    add_copy_task(project, IMAGE)
    project.run_doit("firmware:net")
    project.write_design("net", board="mps2-an386", budget={"instructions": 1})
    project.run_doit("deploy", expect_failure=True)
    assert not Path("deployed").exists()


def test_a_product_is_a_target(project):
    assert IMAGE in project.run_doit("info", "--no-status", "firmware:net").partition("targets")[2]
    project.run_doit(IMAGE)
    assert Path(IMAGE).exists()


def test_an_unselected_task_may_depend_on_another_design(project):
    project.write_design("other", create_mlp_model())
    add_copy_task(project, IMAGE, {"task_dep": ["firmware:net", "report:net"]})
    project.run_doit("import:other")
    assert list(project.read_outputs()) == [name for name in project.read_outputs() if name.startswith("other/import/")]
    project.run_doit()
    assert Path("deployed").exists() and not Path("artifacts/other/report").exists()


@pytest.mark.parametrize("thread_count", ["0", "2"])
def test_a_task_may_start_a_build(project, thread_count):
    np.save("x.npy", np.ones((2, 12)))
    project.extend_dodo(f"""
        def task_evaluate():
            def build_design():
                assert bitkiln.build("configs/net.yaml").make("firmware")

            predict = [{str(BITKILN[0])!r}, "predict", "net", "x.npy", "-o", "y.npy"]
            return {{"actions": [build_design, predict, {[*DOIT, "csim:net"]}]}}
        """)
    project.run_doit("-n", thread_count, timeout=DEADLOCK_TIMEOUT_SECONDS)
    assert np.load("y.npy").shape == (2, 4) and Path(IMAGE).exists()


@pytest.mark.parametrize("name", ["flash", "report"])
def test_a_task_replaces_a_group_of_the_same_name(project, name):
    project.extend_dodo(f"""
        def task_{name}():
            return {{"actions": ["touch done"], "file_dep": [{IMAGE!r}]}}
        """)
    project.run_doit(name)
    assert Path("done").exists()
    assert project.run_doit("list", "--quiet").split().count(name) == 1


@pytest.mark.slow
def test_a_task_may_depend_on_flashing(project, tmp_path):
    (programmer := tmp_path / "openFPGALoader").write_text('#!/bin/sh\necho "$3" >>flashed\n')
    programmer.chmod(0o755)
    project.environment["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    for name in "net", "other":
        project.write_design(name, create_mlp_model([0], sizes=(4, 2)), board="icebreaker")
    add_copy_task(project, "flashed", {"task_dep": ["flash:net"]})
    project.run_doit("*:net")
    assert not Path("flashed").exists()
    project.run_doit()
    assert [Path(line).name for line in Path("deployed").read_text().splitlines()] == ["net.bin"]


@pytest.mark.parametrize("backend", ["json", "sqlite3"])
def test_db_file_option_selects_the_database(project, backend):
    add_copy_task(project, "dodo.py")
    options = "--backend", backend, "--db-file"
    assert ".  deploy" in project.run_doit(*options, "first.db", "deploy")
    assert "-- deploy" in project.run_doit(*options, "first.db", "deploy")
    assert ".  deploy" in project.run_doit(*options, "second.db", "deploy")
    assert Path("first.db").stat().st_size


def test_forget_includes_user_tasks(project):
    add_copy_task(project, "dodo.py")
    project.run_doit("deploy")
    project.run_doit("forget")
    assert ".  deploy" in project.run_doit("deploy")


def test_load_tasks_returns_runnable_tasks(project):
    script = """if True:
        import json, dodo
        from doit.loader import load_tasks
        from doit.task import Stream
        tasks = {task.name: task for task in load_tasks(vars(dodo))}
        assert tasks["firmware:net"].execute(Stream(0)) is None
        print(json.dumps({name: task.targets for name, task in tasks.items()}))
    """
    targets = json.loads(subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.PIPE).stdout)
    assert IMAGE in targets["firmware:net"] and "csim" in targets and Path(IMAGE).exists()
    assert "firmware" in project.run_doit("tabcompletion", "--hardcode-tasks")
