"""Actions are "module:function" strings, which no type checker follows, so this test resolves and binds each one."""

import ast
import inspect
import re
from pathlib import Path

import onnx

from bitkiln import pipeline
from bitkiln.api import create_spec_from_source
from bitkiln.config.options import read_options
from bitkiln.engine.remote import start_build
from bitkiln.engine.resources import load_action
from bitkiln.engine.workspace import Workspace
from bitkiln.report import plan_sweep
from bitkiln.tools import vendor
from support.models import create_mlp
from support.projects import CHECKOUT

BUILT_IN_BOARDS = sorted(path.stem for path in CHECKOUT.glob("configs/boards/*.yaml"))
DESIGN_SETTINGS = [
    {"data": "data.npz", "budget": {"agreement": 0.5}},
    *({"board": board} for board in BUILT_IN_BOARDS),
    {"board": "ulx3s-85f", "io": "parallel"},
    {"board": "zcu104", "io": "parallel"},
    {"board": "zcu104", "flow": "hls"},
    {"board": "alveo-u250", "flow": "hls"},
]
# api.py hashes this class's code with the function that hashes actions.
NON_ACTION_REFERENCES = {"csim.simulator:Simulator"}


def plan_all_steps(name, settings):
    """Return every step of a design. Only the steps that planning depends on are run, and the report page."""
    spec = create_spec_from_source("net.onnx", name, settings)
    build = start_build(Workspace(Path("artifacts").absolute()), read_options(Path.cwd()), None, lambda step: True, 1)
    plan = pipeline.Plan()
    pipeline.plan_design(spec, pipeline.create_dependency_reader(build, list(pipeline.STAGES)), plan)
    assert not plan.unplanned_stages
    steps = [*plan.list_all_steps(), pipeline.write_report(build, spec, plan)]
    build.finish_run([])
    return steps


def find_action_literals():
    """Return the string literals in steps/ that have the form of an action."""
    nodes = (node for path in CHECKOUT.glob("steps/**/*.py") for node in ast.walk(ast.parse(path.read_bytes())))
    strings = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    return set(filter(re.compile(r"[a-z_][\w.]*:[A-Za-z_]\w*").fullmatch, strings))


def test_every_action_resolves_and_accepts_its_parameters(monkeypatch):
    builder, output = create_mlp()
    builder.save_data("data.npz")
    onnx.save(builder.to_model(output), "net.onnx", save_as_external_data=True, location="weights", size_threshold=64)
    steps = [plan_sweep("net", {}, {})]
    for has_vendor_tools in False, True:  # AMD's boards have other steps with Vivado than without
        monkeypatch.setattr(vendor, "is_installed", lambda program, is_installed=has_vendor_tools: is_installed)
        for index, settings in enumerate(DESIGN_SETTINGS):
            steps += plan_all_steps(f"design{index}", settings)

    for step in steps:
        inspect.signature(load_action(step.action)).bind({}, **step.params)

    actions = {step.action for step in steps}
    assert all(map(load_action, NON_ACTION_REFERENCES))
    # A stage may prefix its package's name to a literal.
    covered = {action.split(".", depth)[-1] for action in actions for depth in (0, 1)}
    literals = find_action_literals() - NON_ACTION_REFERENCES
    assert literals - covered == set()
    assert [action for action in actions if not action.endswith(tuple(literals))] == []
