"""Reads users' files: a model into one canonical ONNX graph, and samples into arrays."""

from codecs import BOM_UTF8
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import PurePath
from typing import Literal

from ..config.settings import DesignSpec
from ..engine.step import Output, Step, StepInput
from ..ir.artifacts import MODEL_INPUTS
from .artifacts import DATA_FILE, EXTERNAL_FILES, EXTERNAL_PREFIX, MODEL_FILE, WEIGHTS_FILE

type ModelFormat = Literal["onnx", "tflite", "keras"]

TOOLS: dict[ModelFormat, tuple[str, ...]] = {
    "onnx": ("onnx", "protobuf"),
    "tflite": ("onnx", "protobuf", "tflite", "numpy"),
    "keras": ("onnx", "protobuf", "h5py", "numpy"),
}
HDF5_MAGIC = b"\x89HDF"
ZIP_MAGIC = b"PK\x03\x04"
TFLITE_IDENTIFIER = b"TFL3"


def detect_model_format(content: bytes) -> ModelFormat:
    """Return the format of a model file from its ``content``, since file suffixes are unreliable."""
    if content[4:8] == TFLITE_IDENTIFIER:
        return "tflite"
    is_json = content[:256].removeprefix(BOM_UTF8).lstrip().startswith(b"{")
    return "keras" if is_json or content.startswith((HDF5_MAGIC, ZIP_MAGIC)) else "onnx"


def plan_model(spec: DesignSpec, read_output: Callable[[Output], bytes | None]) -> Step:
    """Return the step that imports the model of ``spec``.

    ``read_output`` builds and reads a step's output during planning, or returns None if that step may not run.
    """
    inputs: dict[str, StepInput] = {MODEL_FILE.name: spec.model}
    if spec.weights is not None:
        inputs[WEIGHTS_FILE.name] = spec.weights
    model_format, file_name = detect_model_format(spec.model), PurePath(spec.settings.model).name
    create_step = partial(Step, spec.name, "import", tools=TOOLS[model_format], error_subject=file_name)
    dependencies: tuple[Step, ...] = ()
    if model_format == "onnx" and b"location" in spec.model:  # the key under which a tensor names its external file
        listing = create_step("external", "importers.model:list_external_files", dict(inputs))
        dependencies = (listing,)
        if content := read_output(listing[EXTERNAL_FILES]):
            inputs |= {EXTERNAL_PREFIX + path: spec.read_external_data(path) for path in EXTERNAL_FILES.decode(content)}
    params = {"outputs": [str(name) for name in spec.settings.outputs or []]}
    return create_step("", "importers.model:import_model", inputs, params, order_only_dependencies=dependencies)


def list_external_inputs(steps: Iterable[Step]) -> list[str]:
    """Return the paths, relative to the model, of the external data files that ``steps`` read."""
    names = (name for step in steps if step.stage == "import" for name in step.inputs)
    return [name.removeprefix(EXTERNAL_PREFIX) for name in names if name.startswith(EXTERNAL_PREFIX)]


def plan_data(spec: DesignSpec, model: Step) -> Step | None:
    """Return the step that imports the samples of ``spec`` for the inputs of ``model``, or None if it has no data."""
    if spec.data is None or spec.settings.data is None:
        return None
    path = PurePath(spec.settings.data)
    inputs: dict[str, StepInput] = {DATA_FILE.name: spec.data, **model.select(MODEL_INPUTS)}
    action, params = "importers.data:import_data", {"suffix": path.suffix.lower()}
    return Step(
        spec.name, "import", "data", action, inputs, params, ("numpy",), error_subject=path.name, is_private=True
    )
