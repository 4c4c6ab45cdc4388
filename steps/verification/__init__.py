"""Checks the compiled network against the source model, which an independent executor runs."""

from collections.abc import Mapping

from ..config.settings import Settings
from ..engine.step import Step, StepInput
from ..ir.artifacts import MODEL, PORT_SCALES
from .artifacts import STREAMLINE_PREFIX, THRESHOLDS_PREFIX

TOOLS = ("numpy", "onnx", "onnxruntime")


def collect_source_inputs(model: Step, streamlined: Step) -> dict[str, StepInput]:
    """Return the files of a ``source_outputs.SourceModelOutputs``."""
    return model.select(MODEL) | {STREAMLINE_PREFIX: streamlined}


def plan_check(
    model: Step,
    data: Step | None,
    streamlined: Step,
    layers: Mapping[str, Step],
    simulator: Mapping[str, StepInput],
    settings: Settings,
) -> Step:
    """Return the csim stage's result, which compares ``simulator`` with ``model``. ``layers`` is by identifier."""
    inputs = {**collect_source_inputs(model, streamlined), **simulator}
    inputs |= {f"{THRESHOLDS_PREFIX}{identifier}/": step for identifier, step in layers.items()}
    if data:
        inputs[""] = data
    inputs |= model.select(PORT_SCALES)
    params = {
        "tolerance": settings.tolerance,
        "min_agreement": settings.budget.agreement,
        "saturate": settings.saturate,
        "bits": streamlined.params["bits"],
        "layer_settings": streamlined.params["by_layer"],
    }
    return Step(model.design, "csim", "", "verification.check:check_network", inputs, params, TOOLS)


def plan_layer_statistics(check: Step) -> Step:
    """Return the step that measures each layer. It does not depend on ``check``, whose failure it helps to explain."""
    action = "verification.layer_statistics:compute_layer_statistics"
    return Step(check.design, "report", "layers", action, check.inputs, tools=TOOLS)
