"""artifacts/ contains no output of a failed build, and no command overwrites another command's files."""

import json
from pathlib import Path

import numpy as np
import pytest

import bitkiln
from bitkiln.api import Design, create_spec_from_source
from bitkiln.engine.records import BuildListener
from support.models import ModelBuilder, create_mlp, create_mlp_model

BOARD = "mps2-an386"


@pytest.fixture
def project(project, session_cache, monkeypatch):
    monkeypatch.setenv("BITKILN_CACHE", str(session_cache))
    return project


def get_published_stages(project):
    return {name.split("/")[1] for name in project.read_outputs()}


def list_firmware_products(project):
    return [name for name in project.read_outputs() if "/firmware/net." in name or "/firmware/library/" in name]


@pytest.mark.parametrize("task", ["csim:net", "firmware:net"])
def test_a_failed_check_removes_dependent_outputs(project, task):
    builder = ModelBuilder()
    model = builder.to_model(
        builder.add_node("MatMul", builder.add_input(builder.draw_normal(600, 9)), builder.draw_normal(9, 1))
    )
    builder.save_data("configs/data.npz")
    project.write_design("net", model, board=BOARD, data="data.npz")
    project.run_doit("report:net")
    Path("artifacts/net/firmware/notes.txt").write_text("user file")
    project.write_design("net", board=BOARD, data="data.npz", bits=4)
    project.run_doit(task, expect_failure=True)
    assert "csim:result" in project.read_step_names("failed") and not list_firmware_products(project)
    assert (
        not {"net/csim/report.json", "net/firmware/report.json", "net/report/net.html"} & project.read_outputs().keys()
    )
    assert {"net/streamline/network.json", "net/firmware/notes.txt"} <= project.read_outputs().keys()
    project.write_design("net", board=BOARD, data="data.npz")
    project.run_doit()
    assert project.read_step_names("ran") == set() and list_firmware_products(project)


def test_a_failure_during_planning_removes_later_outputs(project):
    project.write_design("net", create_mlp_model(), board=BOARD)
    project.run_doit()
    Path("configs/net.onnx").write_bytes(b"truncated")
    with pytest.raises(bitkiln.Error):
        bitkiln.build("configs/net.yaml")
    assert project.read_outputs() == {}


@pytest.mark.parametrize("budget", [{"instructions": 10}, {"accuracy": 1}])
def test_budget_violation_removes_the_image(project, budget):
    builder, output = create_mlp()
    np.savez("configs/data.npz", x0=builder.input_values[0], labels=(output.value.argmax(1) + 1) % 4)
    project.write_design("net", builder.to_model(output), board=BOARD, data="data.npz")
    project.run_doit()
    outputs = project.read_outputs()
    project.write_design("net", board=BOARD, data="data.npz", budget=budget)
    for _ in range(2):
        assert "net.bin" not in project.run_doit(expect_failure=True)
        assert not list_firmware_products(project) and "net/firmware/manifest.json" not in project.read_outputs()
    project.write_design("net", board=BOARD, data="data.npz")
    project.run_doit()
    assert project.read_outputs() == outputs and project.read_step_names("ran") == set()


def test_image_is_not_published_before_its_budget_check_passes(project):
    observations = []

    class Observer(BuildListener):
        def on_step_finished(self, step, record):
            observations.append(Path("artifacts/model/firmware/model.bin").exists())

    spec = create_spec_from_source(create_mlp_model(), None, {"board": BOARD, "budget": {"instructions": 10}})
    with pytest.raises(bitkiln.Error, match="above its budget"):
        Design(spec, Path("artifacts").absolute(), Observer()).make("firmware")
    assert set(observations) == {False}


@pytest.mark.slow
def test_bitfile_requires_a_passing_simulation(project):
    project.write_design("net", create_mlp_model([0], sizes=(4, 2)), board="icebreaker", budget={"latency_cycles": 0})
    assert "latency_cycles is" in project.run_doit("bitfile:net", expect_failure=True)
    assert "bitfile" not in get_published_stages(project)


def test_adhoc_builds_preserve_the_outputs_of_a_design_with_the_same_name(project):
    project.write_design("net", create_mlp_model(), board=BOARD)
    project.run_doit()
    outputs = project.read_outputs()
    np.save("x.npy", np.ones((2, 12)))
    project.run_bitkiln("predict", "configs/net.onnx", "x.npy")
    bitkiln.build("configs/net.onnx")
    bitkiln.build("configs/net.yaml", board=None)
    image = bitkiln.build("configs/net.onnx", board="virt-rv32").make("firmware")[0]
    assert image.exists() and image.stem == "net"
    assert project.read_outputs() == outputs
    assert bitkiln.build("configs/net.yaml").make("firmware")[0].parent == project.root / "artifacts/net/firmware"
    project.run_doit("clean")
    assert not image.exists()


def test_predict_preserves_the_outputs_of_a_python_build(project):
    project.write_design("other", create_mlp_model())
    image = bitkiln.build("configs/other.onnx", name="net", board=BOARD).make("firmware")[0]
    np.save("x.npy", np.ones((2, 12)))
    project.run_bitkiln("predict", Path("configs/other.onnx").copy("net.onnx"), "x.npy")
    assert image.exists()


@pytest.mark.parametrize("output", ["x.npz", "configs/../x.npz", "configs/data.npz"])
def test_predict_never_overwrites_an_input(project, output):
    project.write_design("net", create_mlp_model(), data="data.npz")
    for path in "x.npz", "configs/data.npz":
        np.savez(path, x0=np.ones((2, 12)))
    content = Path(output).read_bytes()
    assert "would overwrite the input file" in project.run_bitkiln(
        "predict", "net", "x.npz", "-o", output, expect_failure=True
    )
    assert Path(output).read_bytes() == content


@pytest.mark.parametrize("arguments", [[], ["*:old"]])
def test_clean_removes_the_outputs_of_a_renamed_design(project, arguments):
    project.write_design("old", create_mlp_model())
    project.run_doit()
    Path("configs/old.yaml").rename("configs/new.yaml")
    project.run_doit("clean", "csim:old")
    assert get_published_stages(project) == {"import", "streamline", "thresholds", "codegen"}
    project.run_doit("clean", *arguments)
    assert project.read_outputs() == {}


def test_manifest_is_updated_when_only_an_input_digest_changes(project):
    project.write_design("net", model := create_mlp_model(), board=BOARD)
    project.extend_dodo("""
        def task_deploy():
            return {"actions": ["cp artifacts/net/firmware/manifest.json ."], "task_dep": ["firmware:net"]}
        """)
    digests = set()
    for model.doc_string in "first", "second":
        project.write_design("net", model, board=BOARD)
        project.run_doit("deploy")
        digests.add(json.loads(Path("manifest.json").read_text())["inputs"]["model"])
    assert len(digests) == 2
