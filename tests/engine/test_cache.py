"""Maintenance of the local store, `reuse`, `bitkiln why`, manifests, and null builds."""

import hashlib
import json
import os
import shutil
import stat
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import pytest

import bitkiln
from bitkiln.csim import link
from support.models import create_mlp, create_mlp_model
from support.projects import select_step_names


def measure_store_size():
    return sum(path.stat().st_size for path in Path(os.environ["BITKILN_CACHE"]).rglob("*") if path.is_file())


def test_store_evicts_entries_beyond_cache_size(project, monkeypatch):
    bitkiln.build(create_mlp_model())
    limit = 2 * measure_store_size()
    monkeypatch.setenv("BITKILN_CACHE_SIZE", f"{limit} B")
    for seed in range(1, 13):
        bitkiln.build(create_mlp_model((seed, seed, seed)))
        assert measure_store_size() <= limit
    shutil.rmtree("artifacts")
    assert "thresholds:fc1" in select_step_names(bitkiln.build(create_mlp_model((12, 12, 12))).steps, "cached")
    assert "thresholds:fc1" in select_step_names(bitkiln.build(create_mlp_model((1, 1, 1))).steps, "ran")


def test_cache_subcommands_report_repair_and_generate_keys(project):
    project.write_design("net", create_mlp_model())
    project.run_doit()
    assert f"{len(project.read_step_names('ran'))} entries" in project.run_bitkiln("cache", "stats")
    project.run_bitkiln("cache", "verify")
    blob = next(filter(Path.is_file, Path(os.environ["BITKILN_CACHE"], "v1/blobs").rglob("*")))
    blob.write_bytes(b"other")
    assert f"{blob.name} is corrupt" in project.run_bitkiln("cache", "verify", expect_failure=True)
    project.run_bitkiln("cache", "verify", "--delete")
    project.run_bitkiln("cache", "verify")
    assert "set `shared`" in project.run_bitkiln("cache", "gc", "--shared", expect_failure=True)

    output, secret = project.run_bitkiln("cache", "keygen", "ci.key"), Path("ci.key").read_text()
    assert "trust: [ed25519:" in output and secret.split(":")[1].strip() not in output
    assert stat.S_IMODE(Path("ci.key").stat().st_mode) == 0o600
    assert "already exists" in project.run_bitkiln("cache", "keygen", "ci.key", expect_failure=True)
    assert Path("ci.key").read_text() == secret


def test_reuse_require_fails_on_a_cache_miss(project):
    project.write_design("net", create_mlp_model())
    project.run_doit()
    project.run_doit("clean")
    project.run_doit("reuse=require")
    project.write_design("net", create_mlp_model((0, 1, 0)))
    assert "cache miss for import:net:result" in project.run_doit("reuse=require", expect_failure=True)
    assert project.read_step_names("ran") == set()


def test_reuse_compare_finds_every_step_reproducible(project):
    project.write_design("net", create_mlp_model(), board="mps2-an386")
    project.run_doit("reuse=compare")
    executed_steps = project.read_step_names("ran")
    project.run_doit("reuse=compare")
    assert project.read_step_names("ran") == executed_steps and project.read_step_names("cached", "up-to-date") == set()


@pytest.mark.parametrize("is_cached", [False, True])
def test_reuse_compare_detects_a_nondeterministic_step(project, monkeypatch, is_cached):
    link_library = link.link_library
    monkeypatch.setattr(link, "link_library", lambda files: {**link_library(files), "noise": os.urandom(8)})
    if is_cached:
        bitkiln.build(create_mlp_model())
    monkeypatch.setenv("BITKILN_REUSE", "compare")
    with pytest.raises(bitkiln.Error, match=r"csim:model:library is not reproducible: outputs noise differ"):
        bitkiln.build(create_mlp_model())
    assert len({path.read_bytes() for path in Path("artifacts/.bitkiln/differences").rglob("noise")}) == 2


def test_why_reports_the_changed_input(project):
    project.write_design("net", create_mlp_model())
    assert "not built here before" in project.run_bitkiln("why", "csim:net")
    project.run_doit()
    project.write_design("net", create_mlp_model((0, 1, 0)))
    assert "import:net:result: file model (net.onnx) changed" in project.run_bitkiln("why", "csim:net")
    project.run_doit()
    assert project.run_bitkiln("why", "codegen:net:host/fc2").splitlines()[1:] == [
        "  import:net:result: file model (net.onnx) changed",
        "    invalidates streamline:net:result -> thresholds:net:fc2 -> codegen:net:host/fc2",
    ]
    project.write_design("net", tolerance=0.05)
    assert "setting tolerance changed from 0.01 to 0.05" in project.run_bitkiln("why", "csim:net:result")
    assert "Did you mean 'csim:net:library'" in project.run_bitkiln("why", "csim:net:libary", expect_failure=True)


def test_manifest_tracks_inputs_and_outputs(project):
    def assert_manifest_is_current():
        manifest = json.loads(Path("artifacts/net/firmware/manifest.json").read_text())
        for section, path in (("inputs", "configs/net.onnx"), ("outputs", "artifacts/net/firmware/net.elf")):
            assert hashlib.sha256(Path(path).read_bytes()).hexdigest() in manifest[section].values()
        assert manifest["tools"]["ziglang"] == version("ziglang")
        assert "csim:result" not in manifest["steps"]

    project.write_design("net", model := create_mlp_model(), board="mps2-an386")
    project.run_doit()
    assert_manifest_is_current()
    model.doc_string = "the same network"
    project.write_design("net", model, board="mps2-an386")
    project.run_doit()
    assert "firmware:result" in project.read_step_names("up-to-date")
    assert_manifest_is_current()
    Path("artifacts/net/firmware/manifest.json").write_text("{}")
    project.run_doit()
    assert_manifest_is_current()
    project.run_doit("clean")
    assert project.read_outputs() == {}


def test_every_change_invalidates_the_design_stamp(project):
    """A null build writes a stamp, with which the next run skips planning the design."""
    builder, output = create_mlp()

    def save_model(model):
        Path("configs/weights").unlink(missing_ok=True)
        onnx.save_model(model, "configs/net.onnx", save_as_external_data=True, location="weights", size_threshold=0)

    def overwrite_in_place():
        path = Path("artifacts/net/csim/report.json")
        before = path.stat()
        with path.open("r+b") as file:
            file.write(b"[")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    save_model(builder.to_model(output))
    np.save("configs/data.npy", builder.input_values[0])
    project.write_board("custom", "mps2-an386")
    project.write_design("net", board="custom", data="data.npy")
    changes = {
        "import:result": lambda: save_model(create_mlp_model((1, 0, 0))),
        "import:data": lambda: np.save("configs/data.npy", -np.load("configs/data.npy")),
        "firmware:program": lambda: project.write_board("custom", "mps2-an386", baud=9600),
        "csim:result": overwrite_in_place,
        "csim:library": lambda: project.run_doit("forget", "csim:net:library"),
        "thresholds:fc3": lambda: bitkiln.build(create_mlp_model((1, 0, 2)), name="net"),
    }
    project.run_doit()
    for step, apply_change in changes.items():
        step_names = {record["step"] for record in project.read_records()}
        project.run_doit()
        assert {record["step"] for record in project.read_records()} == step_names
        assert not project.read_step_names("ran", "cached")
        assert Path("artifacts/.bitkiln/memos/net").exists()
        apply_change()
        project.run_doit()
        assert step in project.read_step_names("ran", "cached")


def test_user_task_can_depend_on_a_step_of_a_stamped_design(project):
    project.write_design("net", create_mlp_model())
    with Path("dodo.py").open("a") as file:
        file.write("def task_custom():\n    return {'actions': ['touch done'], 'task_dep': ['csim:net:library']}\n")
    for _ in range(3):
        project.run_doit()
        Path("done").unlink()


def test_weight_edit_among_fifty_designs_rebuilds_one_layer(project):
    for index in range(50):
        project.write_design(f"net{index}", create_mlp_model((index, 0, 0)))
    project.run_doit()
    project.write_design("net7", create_mlp_model((7, 1, 0)))
    project.run_doit()
    dirty_steps = {record["step"] for record in project.read_records() if record["status"] != "up-to-date"}
    name_templates = "import:{}:result streamline:{}:result thresholds:{}:fc2 codegen:{}:host/fc2 csim:{}:result"
    assert dirty_steps == set(name_templates.replace("{}", "net7").split())
    assert len({record["design"] for record in project.read_records()}) == 50
