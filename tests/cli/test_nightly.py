"""Tests budgets, sweeps, run summaries and the generated CI configurations."""

import csv
import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml

import bitkiln
from bitkiln.report.sweep import find_pareto_front
from support.models import create_mlp, create_mlp_model
from support.projects import CHECKOUT


def create_model_and_data(project, mislabelled_count=0):
    """Write configs/data.npz with ``mislabelled_count`` incorrect labels, and return the model that it is for."""
    builder, output = create_mlp()
    labels = output.value.argmax(1)
    labels[:mislabelled_count] = (labels[:mislabelled_count] + 1) % 4
    np.savez(project.root / "configs/data.npz", x0=builder.input_values[0], labels=labels)
    return builder.to_model(output)


def test_budgets_fail_the_build(project):
    settings = {"board": "mps2-an386", "data": "data.npz"}
    project.write_design(
        "net",
        create_model_and_data(project, mislabelled_count=4),
        budget={"accuracy": 0.75, "instructions": 1e6},
        **settings,
    )
    project.run_doit()
    project.write_design("net", budget={"accuracy": 0.8}, **settings)
    assert "accuracy is 75.00%, below its budget of 80.00%" in project.run_doit("firmware:net", expect_failure=True)
    assert project.read_step_names("ran") == set()
    project.run_doit(expect_failure=True)
    project.write_design("net", budget={"ram_bytes": 8, "instructions": 10}, **settings)
    output = project.run_doit(expect_failure=True)
    assert "above its budget of 8; instructions is" in output


@pytest.mark.parametrize(
    ("budget", "message"),
    [({"accuracy": 0.5}, "needs `labels`"), ({"luts": 5}, "needs an FPGA"), ({"accuracy": 95}, "<= 1.0")],
)
def test_inapplicable_budget_is_rejected(budget, message):
    with pytest.raises(bitkiln.Error, match=message):
        bitkiln.build(create_mlp_model(), budget=budget)


def read_sweep_table(name):
    with Path(f"artifacts/{name}/sweep/table.csv").open(newline="") as file:
        return {row["variant"]: row for row in csv.DictReader(file)}


def test_sweep_builds_and_compares_variants(project):
    project.write_board("tiny", "mps2-an386", ram={"bytes": 1024})
    project.write_design(
        "net", create_model_and_data(project), data="data.npz", sweep={"board": ["mps2-an386", "virt-rv32", "tiny"]}
    )
    project.run_doit(expect_failure=True)
    rows = read_sweep_table("net")
    assert "bytes of RAM" in rows["net@tiny"]["failure"] and not rows["net@tiny"]["pareto"]
    assert float(rows["net@mps2-an386"]["accuracy"]) == 1 and int(rows["net@virt-rv32"]["instructions"]) > 0
    csim_records = [record for record in project.read_records() if record["stage"] == "csim"]
    assert sum(record["status"] == "ran" and record["step"].endswith(":library") for record in csim_records) == 1
    titles = ElementTree.parse("artifacts/net/sweep/pareto.svg").findall(".//{*}title")
    assert sorted(title.text for title in titles) == ["net@mps2-an386", "net@virt-rv32"]

    project.write_design("net", data="data.npz", sweep={"board": ["mps2-an386", None]})
    project.run_doit("firmware:net@mps2-an386")
    assert {name.split("/")[0] for name in project.read_outputs()} == {"net@mps2-an386"}
    project.run_doit("firmware:net")
    for _ in range(2):
        project.run_doit("sweep:net")
        assert list(read_sweep_table("net")) == ["net@mps2-an386", "net@host"]
    assert "Did you mean 'net@host'" in project.run_doit("csim:net@hots", expect_failure=True)
    assert len(project.run_bitkiln("predict", "net@host", "configs/data.npz").splitlines()) == 17
    project.run_doit("clean")
    assert project.read_outputs() == {}


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"bords": ["x"]}, "Did you mean 'board'"),
        ({"board": ["ulx3s"]}, "sweep: board: there is no board"),
        ({"bits": []}, "length >= 1"),
        ({"seed": list(range(1, 99)), "bits": list(range(4, 33))}, "more than the limit"),
    ],
)
def test_invalid_sweep_is_rejected(project, sweep, message):
    project.write_design("net", create_mlp_model(), sweep=sweep)
    for selection in [], ["sweep:net"], ["csim:net@x"]:
        assert message in project.run_doit(*selection, expect_failure=True)


def test_pareto_front_excludes_only_dominated_variants():
    rows = {
        "small": (1, 1, 0.9),
        "fast": (5, 9, 0.9),
        "exact": (9, 1, 1),
        "dominated": (5, 8, 0.9),
        "duplicate": (1, 1, 0.9),
    }
    metric_names = "luts", "fps_at_fmax", "accuracy"
    variants = {name: dict(zip(metric_names, row, strict=True)) for name, row in rows.items()}
    assert find_pareto_front(variants, metric_names) == rows.keys() - {"dominated"}


def test_summary_reports_failures_and_metric_changes(project):
    assert "Run `doit` first" in project.run_bitkiln("summary", expect_failure=True)
    project.write_design("good", create_model_and_data(project), data="data.npz")
    project.write_design("bad", model="<b>|\x01*.onnx")
    project.run_doit(expect_failure=True)
    assert r"\<b\>\|" in project.run_bitkiln("summary")
    suites = {suite.get("name"): suite for suite in ElementTree.parse("artifacts/summary/junit.xml").getroot()}
    assert [suites[name].get("failures") for name in ("good", "bad")] == ["0", "1"]
    assert "cannot read" in suites["bad"].find("*/failure").get("message")
    assert [case.get("name") for case in suites["good"]] == ["import", "streamline", "thresholds", "codegen", "csim"]

    create_model_and_data(project, mislabelled_count=4)
    project.run_doit("csim:good")
    for _ in range(2):
        assert "75.00% (worse; was 100.00%)" in project.run_bitkiln("summary")
    project.run_doit("csim:good")
    assert "was" not in project.run_bitkiln("summary")


def count_junit_failures():
    return len(ElementTree.parse("artifacts/summary/junit.xml").findall(".//failure"))


@pytest.mark.parametrize(
    ("path", "text", "arguments", "message"),
    [
        ("bitkiln.yaml", "shard: x", [], "Did you mean 'shared'"),
        ("dodo.py", "", ["cism:net"], "cism:net"),
        ("dodo.py", "def task_deploy():\n    return {'actions': ['false']}", [], "failed: deploy"),
        ("dodo.py", "raise SystemExit(1)", [], "could not load dodo.py"),
    ],
)
def test_summary_reports_failures_outside_steps(project, path, text, arguments, message):
    project.write_design("net", create_mlp_model())
    project.run_doit()
    with Path(path).open("a") as file:
        file.write(text)
    project.run_doit(*arguments, expect_failure=True)
    summary = project.run_bitkiln("summary")
    assert "the run failed" in summary and message in summary and count_junit_failures() == 1


def test_summary_ignores_later_predictions(project):
    project.write_design("good", create_model_and_data(project))
    project.write_design("bad")
    project.run_doit(expect_failure=True)
    project.run_bitkiln("predict", "good", "configs/data.npz")
    assert "1 of 2 designs failed" in project.run_bitkiln("summary") and count_junit_failures() == 1


def test_summary_reads_a_last_run_without_records(project):
    project.write_design("net", create_mlp_model())
    project.run_doit()
    Path("artifacts/.bitkiln/figures.json").write_text(json.dumps({"run": 1.0, "designs": {"net": {"agreement": 1}}}))
    assert "0 of 1 designs failed" in project.run_bitkiln("summary")


def test_ci_jobs_upload_no_products_after_a_failure(project):
    project.run_bitkiln("init", "--ci", "github", "--ci", "gitlab")
    steps = yaml.safe_load(Path(".github/workflows/bitkiln.yml").read_text())["jobs"]["build"]["steps"]
    (upload,) = (step for step in steps if "firmware" in step.get("with", {}).get("path", ""))
    assert "if" not in upload
    assert yaml.safe_load(Path(".gitlab-ci.yml").read_text())["bitkiln"]["artifacts"]["when"] == "on_success"
    first_node24_versions = {"checkout": 5, "setup-python": 6, "cache": 5, "upload-artifact": 6}
    for action, version in (step["uses"].split("@v") for step in steps if "uses" in step):
        assert int(version) >= first_node24_versions[action.split("/")[1]]


def test_generated_ci_configurations_are_valid(project, find_executable):
    project.run_bitkiln("init", CHECKOUT / "configs/digits/digits.onnx", "--ci", "github", "--ci", "gitlab")
    assert "already exists" in project.run_bitkiln("init", "--ci", "gitlab", expect_failure=True)
    for schema, path in (("github-workflows", ".github/workflows/bitkiln.yml"), ("gitlab-ci", ".gitlab-ci.yml")):
        subprocess.run([sys.executable, "-m", "check_jsonschema", "--builtin-schema", schema, path], check=True)
    subprocess.run([find_executable("actionlint"), ".github/workflows/bitkiln.yml"], check=True)
