"""The exact steps that each type of edit reruns."""

import os
import shutil
import subprocess
import sys

import grimp
import pytest

from support.models import ModelBuilder, create_mlp_model
from support.projects import CHECKOUT, Project

TOOL_STEP_PREFIXES = ("csim:layers", "csim:library", "csim:runner", "synthesis:", "bitfile:", "rtlsim:", "firmware:")
FRONTEND_STEPS = {"import:result", "streamline:result"}


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def append_comment(path):
    path.write_text(path.read_text() + "# edited\n")


@pytest.fixture
def installed_copy(tmp_path, monkeypatch):
    """The directory of a copy of bitkiln that subprocesses import, and that a test may edit."""
    package = tmp_path / "site/bitkiln"
    for source, target in (
        ("steps", ""),
        ("kernels", "kernels"),
        ("templates", "templates"),
        ("configs/boards", "boards"),
    ):
        shutil.copytree(CHECKOUT / source, package / target)
    monkeypatch.setenv("PYTHONPATH", str(package.parent))
    return package


def test_weight_edit_reruns_one_layer(project):
    project.write_design("net", create_mlp_model(), board="mps2-an386")
    project.run_doit()
    project.write_design("net", create_mlp_model((0, 1, 0)), board="mps2-an386")
    project.run_doit()
    layer_steps = {"thresholds:fc2", "codegen:host/fc2", "codegen:firmware/fc2"}
    expected = FRONTEND_STEPS | layer_steps | {"csim:result", "firmware:result", "firmware:library"}
    assert project.read_step_names("ran", "cached") == expected

    project.write_design("net", create_mlp_model(), board="mps2-an386")
    project.run_doit()
    assert project.read_step_names("ran") == set()
    assert project.read_step_names("cached") == expected


def test_recalibration_runs_no_compiler(project):
    for scale in (1, 37):
        builder = ModelBuilder()
        x = builder.add_input(builder.draw_normal(50, 6, scale=scale))
        hidden = builder.add_node("Relu", builder.add_node("MatMul", x, builder.draw_normal(6, 6)))
        builder.save_data(project.root / "configs/data.npz")
        project.write_design("net", builder.to_model(builder.add_node("Add", hidden, x)), bits=16, data="data.npz")
        project.run_doit()
    assert "streamline:result" in project.read_step_names("ran")
    assert {step for step in project.read_step_names("ran", "cached") if step.startswith(TOOL_STEP_PREFIXES)} == set()


def test_touch_comment_and_move_rerun_no_step(project, tmp_path):
    project.write_design("net", create_mlp_model(), board="mps2-an386")
    project.run_doit()
    os.utime(project.root / "configs/net.onnx")
    replace_text(project.root / "configs/net.yaml", "board:", "# for the lab\nboard:")
    project.root = project.root.rename(tmp_path / "elsewhere")
    assert "steps are up to date" in project.run_doit()
    assert project.read_step_names("ran", "cached") == set()


def test_identical_layers_are_reused_across_designs(project):
    project.write_design("first", create_mlp_model())
    project.run_doit()
    project.write_design("second", create_mlp_model((0, 0, 1)))
    project.run_doit("csim:second")
    assert project.read_step_names("ran") == FRONTEND_STEPS | {"thresholds:fc3", "codegen:host/fc3", "csim:result"}


def test_kernel_edit_recompiles_only_the_layers_that_include_it(project, installed_copy):
    project.write_design("net", create_mlp_model())
    project.run_doit()
    replace_text(installed_copy / "kernels/cpp/common/threshold.h", "#pragma once", "#pragma once\n// edited")
    project.run_doit()
    assert project.read_step_names("ran", "cached") == {"csim:layers/fc1", "csim:layers/fc2"}

    replace_text(installed_copy / "kernels/cpp/common/threshold.h", "x >= select_pivot", "x > select_pivot")
    assert "layer 'fc1' differs from the source model" in project.run_doit(expect_failure=True)


def test_code_edit_reruns_only_its_stage(project, installed_copy):
    project.write_design("net", create_mlp_model())
    project.run_doit()
    append_comment(installed_copy / "thresholds/lowering.py")
    project.run_doit()
    expected = {f"thresholds:{name}" for name in ("quantize", "fc1", "fc2", "fc3")}
    assert project.read_step_names("ran", "cached") == expected


def test_key_covers_only_imported_modules(project, installed_copy):
    project.write_design("net", create_mlp_model())
    project.run_doit()
    for name in "doit_plugin/reporter.py", "config/sweep.py", "runtime/dma.py", "codegen/verilog/layer.py":
        append_comment(installed_copy / name)
    project.run_doit()
    assert project.read_step_names("ran", "cached") == set()

    append_comment(installed_copy / "importers/keras/__init__.py")  # a package that a function imports from
    project.run_doit()
    assert project.read_step_names("ran", "cached") == {"import:result"}


def test_fpga_family_edit_reruns_only_the_designs_of_that_family(project, installed_copy):
    for name, board in ("ice40", "icebreaker"), ("ecp5", "ulx3s-85f"):
        project.write_design(name, create_mlp_model([0], sizes=(4, 2)), board=board)
    project.run_doit("codegen")
    append_comment(installed_copy / "targets/ice40.py")
    project.run_doit("codegen")
    statuses = {record["step"]: record["status"] for record in project.read_records()}
    assert statuses["codegen:ice40:circuit"] == "ran"
    assert {status for step, status in statuses.items() if ":ecp5:" in step} == {"up-to-date"}


def test_import_scanner_matches_the_import_graph(monkeypatch):
    from bitkiln.engine.code import find_transitive_imports

    monkeypatch.syspath_prepend(CHECKOUT)
    graph = grimp.build_graph("steps", exclude_type_checking_imports=True, cache_dir=None)
    for module in graph.modules - {"steps"}:
        graph.add_import(importer=module, imported=module.rpartition(".")[0])
    for module in graph.modules:
        expected = {name.replace("steps", "bitkiln", 1) for name in {module, *graph.find_upstream_modules(module)}}
        assert find_transitive_imports(module.replace("steps", "bitkiln", 1)) == expected


@pytest.mark.parametrize("preload", ["import bitkiln", "import bitkiln.thresholds.lowering"])
def test_edit_after_import_takes_effect_in_the_next_process(project, installed_copy, preload):
    project.write_design("net", create_mlp_model())
    path = installed_copy / "thresholds/lowering.py"
    addition = "\ndef lower_layer(files, original=lower_layer): return {**original(files), 'new.txt': b''}\n"
    program = f"{preload}; print({addition!r}, file=open({str(path)!r}, 'a'), flush=True)"
    subprocess.run([sys.executable, "-c", f"{program}; bitkiln.build('configs/net.yaml')"], check=True)
    assert "net/thresholds/fc1/new.txt" not in project.read_outputs()
    project.run_doit()
    assert "net/thresholds/fc1/new.txt" in project.read_outputs()


@pytest.mark.slow
def test_numpy_upgrade_reruns_neither_yosys_nor_nextpnr(project, tmp_path):
    project.write_design("net", create_mlp_model([0], sizes=(4, 2)), board="icebreaker")
    project.run_doit("bitfile:net")
    metadata = tmp_path / "site/numpy-2.6.99.dist-info/METADATA"
    metadata.parent.mkdir(parents=True)
    metadata.write_text("Name: numpy\nVersion: 2.6.99\n")
    project.run_doit("bitfile:net", env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    assert "streamline:result" in project.read_step_names("ran")
    rerun = {step for step in project.read_step_names("ran", "cached") if step.startswith(("synthesis:", "bitfile:"))}
    assert rerun == {"synthesis:layers/fc1/contents"}


def test_null_build_imports_no_large_package(project):
    project.write_design("net", create_mlp_model(), board="mps2-an386")
    project.run_doit()
    imports = subprocess.run([sys.executable, "-X", "importtime", "-m", "doit"], capture_output=True, text=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "msgspec" in modules
    assert modules.isdisjoint({"numpy", "onnx", "jinja2", "rich"})


@pytest.mark.slow
def test_fpga_edits_rerun_only_the_affected_steps(project, installed_copy, tmp_path, monkeypatch):
    def rebuild_design(model=None, **settings):
        project.write_design("net", model, board="lab", **settings)
        project.run_doit()
        return project.read_step_names("ran", "cached")

    project.write_board("lab", like="icebreaker")
    rebuild_design(create_mlp_model())

    weight_steps = {"thresholds:fc2", "codegen:host/fc2", "codegen:verilog/layers/fc2", "synthesis:layers/fc2/contents"}
    aggregate_steps = {"csim:result", "codegen:verilog/testbench", "rtlsim:result", "bitfile:result"}
    assert rebuild_design(create_mlp_model((0, 1, 0))) == FRONTEND_STEPS | weight_steps | aggregate_steps
    with monkeypatch.context() as patch:
        patch.setenv("BITKILN_CACHE", str(tmp_path / "another store"))
        clean = Project(tmp_path / "clean")
        shutil.copytree(project.root / "configs", clean.root / "configs", dirs_exist_ok=True)
        clean.run_doit()
        assert clean.read_outputs() == project.read_outputs()

    project.write_board("lab", like="icebreaker", pins={"tx": 4})
    assert rebuild_design() == {"bitfile:routed", "bitfile:result"}

    layer_steps = {"codegen:verilog/layers/fc2", "synthesis:layers/fc2", "synthesis:layers/fc2/contents"}
    adapter_steps = {"codegen:verilog/edges/fc1-out", "synthesis:edges/fc1-out"}
    aggregate_steps = {
        "codegen:folding",
        "codegen:verilog",
        "codegen:verilog/testbench",
        "codegen:result",
        "synthesis:netlist",
    }
    aggregate_steps |= {
        "codegen:circuit",
        "synthesis:result",
        "rtlsim:program",
        "rtlsim:result",
        "bitfile:routed",
        "bitfile:result",
    }
    assert rebuild_design(layers={"fc2": {"pe": 3}}) == layer_steps | aggregate_steps
    assert rebuild_design(layers={"fc2": {"pe": 3, "simd": 2}}) == layer_steps | adapter_steps | aggregate_steps
    rebuild_design()
    assert project.read_step_names("ran") == set()

    replace_text(
        installed_copy / "kernels/verilog/bk_threshold_search.v",
        "module bk_threshold_search",
        "// edited\nmodule bk_threshold_search",
    )
    assert {step for step in rebuild_design() if "layers/" in step} == {"synthesis:layers/fc1", "synthesis:layers/fc2"}
