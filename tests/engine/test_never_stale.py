"""After any edit, corruption or interruption, an incremental build produces the same outputs as a clean build."""

import errno
import os
import random
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import bitkiln
from bitkiln.api import Design, create_spec_from_source
from bitkiln.engine.records import BuildListener
from support.models import create_mlp, create_mlp_model
from support.projects import DOIT, Project, read_artifacts, select_step_names


@pytest.fixture
def assert_matches_clean_build(project, tmp_path):
    """A function that compares the project's outputs with those of a build with an empty workspace and store."""

    def compare_outputs():
        clean = Project(tmp_path / "clean")
        shutil.copytree(project.root / "configs", clean.root / "configs", dirs_exist_ok=True)
        clean.run_doit(env=os.environ | {"BITKILN_CACHE": str(clean.root / "store")})
        assert project.read_outputs() == clean.read_outputs()

    return compare_outputs


def flip_middle_bit(path):
    """Invert one bit of the file ``path``, preserving its modification time."""
    before, content = path.stat(), bytearray(path.read_bytes() or b"\0")
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_edit_that_preserves_mtime_and_size_is_detected(project, assert_matches_clean_build):
    project.write_design("net", create_mlp_model())
    project.run_doit()
    path = project.root / "configs/net.onnx"
    before = path.stat()
    onnx.save(create_mlp_model((1, 0, 0)), path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    project.run_doit()
    assert "thresholds:fc1" in project.read_step_names("ran")
    assert_matches_clean_build()


def test_edit_during_a_build_affects_only_the_next_build(project):
    (first, expected), (second, edited) = create_mlp(), create_mlp((1, 1, 1))
    onnx.save(first.to_model(expected), "net.onnx")

    class EditingListener(BuildListener):
        def on_step_started(self, step):
            onnx.save(second.to_model(edited), "net.onnx")
            for path in Path("artifacts/net/streamline").glob("layers/*.bin"):
                path.write_bytes(b"overwritten")

    design = Design(create_spec_from_source("net.onnx", None, {}), Path("artifacts").absolute(), EditingListener())
    np.testing.assert_array_equal(design.predict(first.input_values), expected.value)
    np.testing.assert_array_equal(bitkiln.build("net.onnx").predict(second.input_values), edited.value)


@pytest.mark.parametrize(
    "corrupted", ["outputs", "receipts", "outputs blobs", "outputs entries", "outputs blobs entries receipts"]
)
def test_corrupt_files_are_detected_and_rebuilt(project, corrupted):
    project.write_design("net", create_mlp_model())
    project.run_doit()
    expected, artifacts, store = project.read_outputs(), project.root / "artifacts", Path(os.environ["BITKILN_CACHE"])
    directories = {"outputs": artifacts / "net", "receipts": artifacts / ".bitkiln/receipts"}
    for category in corrupted.split():
        paths = list(filter(Path.is_file, directories.get(category, store / "v1" / category).rglob("*")))
        assert paths
        for path in paths:
            flip_middle_bit(path)
    project.run_doit()
    assert project.read_outputs() == expected
    assert bool(project.read_step_names("ran")) == (" " in corrupted)
    project.run_doit("clean")
    project.run_doit()
    assert project.read_step_names("ran") == set()


def test_build_recovers_from_sigkill_at_random_times(project, assert_matches_clean_build):
    rng, kill_count = random.Random(0), 0
    for iteration in range(14):
        project.write_design("net", create_mlp_model((iteration, 0, 0), sizes=(12, 5 + iteration, 6, 4)))
        popen_options = {"stdout": subprocess.PIPE, "start_new_session": True}
        with subprocess.Popen([*DOIT, "-v", "2"], **popen_options) as process:
            for _ in range(rng.randrange(12)):  # counting steps makes the timing independent of the machine
                process.stdout.readline()
            time.sleep(rng.uniform(0, 0.004))
            os.killpg(process.pid, signal.SIGKILL)
        kill_count += process.returncode == -signal.SIGKILL
    assert kill_count > 7
    project.run_doit()
    assert_matches_clean_build()


def test_concurrent_runs_are_serialized(project, assert_matches_clean_build):
    project.write_design("net", create_mlp_model())
    processes = [subprocess.Popen(DOIT, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert sorted("steps are up to date" in output for output in outputs) == [False, True, True]
    assert_matches_clean_build()


def test_truncated_write_publishes_no_partial_file(project, assert_matches_clean_build):
    project.write_design("net", create_mlp_model())
    project.run_doit()
    expected = project.read_outputs()
    project.write_design("net", create_mlp_model(sizes=(120, 80, 6, 4)))
    output = project.run_doit(
        expect_failure=True, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
    )
    assert "File too large" in output
    assert project.read_outputs().items() <= expected.items()
    project.run_doit()
    assert_matches_clean_build()


@pytest.mark.parametrize("successful_write_count", range(0, 150, 13))
def test_full_disk_publishes_no_partial_file(project, monkeypatch, successful_write_count):
    builder, expected = create_mlp((1, 1, 1), sizes=(12, 7, 6, 4))
    bitkiln.build(create_mlp_model())
    before = read_artifacts(Path("artifacts"))
    remaining_writes, write_bytes = iter(range(successful_write_count)), Path.write_bytes

    def write_until_full(path, content):
        if next(remaining_writes, None) is None:
            write_bytes(path, content[: len(content) // 2])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
        return write_bytes(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_until_full)
        try:
            bitkiln.build(builder.to_model(expected))
        except bitkiln.Error as error:
            assert "No space left on device" in str(error)
    during = read_artifacts(Path("artifacts"))
    design = bitkiln.build(builder.to_model(expected))
    np.testing.assert_array_equal(design.predict(builder.input_values), expected.value)
    after = read_artifacts(Path("artifacts"))
    assert all(content in (before.get(name), after.get(name)) for name, content in during.items())


def test_unwritable_store_causes_one_warning(project, monkeypatch, caplog):
    Path("a file").touch()
    monkeypatch.setenv("BITKILN_CACHE", "a file/store")
    assert select_step_names(bitkiln.build(create_mlp_model()).steps, "failed", "cached") == set()
    assert caplog.text.count("cannot be written") == 1


def test_random_edits_match_a_clean_build(project, assert_matches_clean_build):
    rng = random.Random(1)
    seeds, sizes, settings = [0, 0, 0], [12, 8, 6, 4], {}
    for _ in range(16):
        match rng.choice(["weights", "width", "depth", "board", "isa", "corruption", "stage"]):
            case "weights":
                seeds[rng.randrange(len(seeds))] = rng.randrange(3)
            case "width":
                sizes[rng.randrange(1, len(sizes))] = rng.randrange(3, 9)
            case "depth":
                seeds, sizes = (seeds[:-1], sizes[:-1]) if len(seeds) > 2 else ([*seeds, 0], [*sizes, 5])
            case "board":
                settings["board"] = None if settings.get("board") else "mps2-an386"
            case "isa":
                settings["isa"] = None if settings.get("isa") else "portable"
            case "corruption" if outputs := sorted(project.read_outputs()):
                flip_middle_bit(project.root / "artifacts" / rng.choice(outputs))
        project.write_design("net", create_mlp_model(seeds, sizes), **settings)
        project.run_doit(*rng.choice([[], [], ["thresholds:net"]]))
    project.run_doit()
    assert_matches_clean_build()
