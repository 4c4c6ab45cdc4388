"""Lowers the operator graph to layers: folds constants, defers scales and layouts, and proves integer ranges."""

from pathlib import PurePath

from ..config.board import Fpga
from ..config.settings import DesignSpec
from ..engine.step import Step, StepInput
from ..ir.artifacts import MODEL, MODEL_INPUTS

DEFAULT_FPGA_BITS = 16


def plan_streamline(spec: DesignSpec, model: Step, data: Step | None) -> Step:
    """Return the step that lowers the imported ``model``. It depends on all of ``data`` only in fixed point."""
    settings = spec.settings
    by_layer = settings.select_layer_settings("bits", "format", "weight_format")
    bits = settings.bits or (DEFAULT_FPGA_BITS if by_layer or isinstance(spec.board, Fpga) else None)
    inputs: dict[str, StepInput] = {**model.select(MODEL), **(data or model).select(MODEL_INPUTS)}
    if bits and data:
        inputs[""] = data
    params = {"bits": bits, "by_layer": by_layer, "inputs": settings.inputs or {}}
    action, model_name = "streamline.stage:streamline_model", PurePath(settings.model).name
    return Step(spec.name, "streamline", "", action, inputs, params, ("numpy", "onnx"), error_subject=model_name)
