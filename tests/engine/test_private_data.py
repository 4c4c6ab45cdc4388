"""The rows of `data` are never uploaded to a shared store, a worker or a CI service's cache."""

import shutil
import subprocess
from compression import zstd

import numpy as np
import pytest
import yaml

from bitkiln.engine import resources
from bitkiln.engine.build import Build, BuildPolicy
from bitkiln.engine.cache import Cache
from bitkiln.engine.step import Step
from bitkiln.engine.store import LocalStore
from bitkiln.engine.workspace import Workspace
from support.models import ModelBuilder


def add_design(project):
    """Write a design with a data file in ``project``, and return the rows of that file."""
    builder = ModelBuilder()
    rows = builder.draw_normal(40, 6)
    project.write_design(
        "net",
        builder.to_model(builder.add_node("MatMul", builder.add_input(rows), builder.draw_normal(6, 3))),
        data="data.npy",
    )
    np.save(project.root / "configs/data.npy", rows)
    return rows


def test_data_rows_are_not_published(cache_users):
    publisher, reader = cache_users.create_user("publisher"), cache_users.create_user("reader")
    rows = add_design(publisher)
    publisher.run_doit("report:net")
    publisher.environment["BITKILN_SIGNING_KEY"] = str(cache_users.key_path)
    for command in ["report:net"], ["clean"], ["report:net"], ["-a", "report:net"]:  # up to date, cached, and executed
        publisher.run_doit(*command)
    blobs = [zstd.decompress(path.read_bytes()) for path in cache_users.directory.glob("shared/v1/blobs/*/*")]
    outputs = publisher.read_outputs()
    assert outputs["net/csim/report.json"] in blobs and outputs["net/report/layers/layers.json"] not in blobs
    assert not any(row.tobytes() in blob for row in rows for blob in blobs)

    add_design(reader)
    reader.run_doit("reuse=require", "report:net")
    assert reader.read_step_names("ran") == {"import:data", "report:layers", "report:result"}


@pytest.mark.parametrize("service", ["github", "gitlab"])
def test_data_rows_are_excluded_from_the_ci_cache(project, service):
    project.environment |= {"HOME": str(project.root), "BITKILN_CACHE": str(project.root / ".cache/bitkiln")}
    rows = add_design(project)
    project.run_doit()
    project.run_bitkiln("init", "--ci", service)
    if service == "github":
        steps = yaml.safe_load((project.root / ".github/workflows/bitkiln.yml").read_text())["jobs"]["build"]["steps"]
        save_index = next(index for index, step in enumerate(steps) if "cache/save" in step.get("uses", ""))
        command = steps[save_index - 1]["run"]
    else:
        command = yaml.safe_load((project.root / ".gitlab-ci.yml").read_text())["bitkiln"]["after_script"][0]

    def cache_contains_rows():
        return any(
            rows[0].tobytes() in path.read_bytes() for path in project.root.glob(".cache/**/*") if path.is_file()
        )

    assert cache_contains_rows()
    subprocess.run(["/bin/sh", "-c", command], cwd=project.root, env={"HOME": str(project.root)}, check=True)
    assert not cache_contains_rows()
    shutil.rmtree(project.root / "artifacts")
    project.run_doit()
    assert project.read_step_names("ran") == {"import:data"}


def test_data_rows_are_not_sent_to_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "load_action", lambda action: lambda files: {})
    remote_parts = []

    class RecordingExecutor:
        def run_step(self, step, inputs):
            remote_parts.append(step.part)

    def create_step(part, inputs, **fields):
        return Step("net", "csim", part, "mock:action", {"name": part.encode(), **inputs}, **fields)

    private = create_step("private", {}, is_private=True)
    reader = create_step("reader", {"": private})
    public = create_step("public", {}, order_only_dependencies=(reader,))
    cache = Cache(LocalStore(tmp_path / "store"), 2**20)
    Build(Workspace(tmp_path / "artifacts"), cache, BuildPolicy(), executor=RecordingExecutor()).build_step(public)
    assert remote_parts == ["public"]
