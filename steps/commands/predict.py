"""`bitkiln predict`: runs a design on the samples in a file."""

import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from ..api import Design, create_spec_from_source
from ..config.design_files import find_design_files, list_design_inputs, list_project_inputs, load_design_spec
from ..config.document import read_file
from ..config.settings import DESIGN_SUFFIXES
from ..doit_plugin.progress import ProgressDisplay
from ..engine.files import write_files_atomically
from ..errors import Error, error_context
from ..importers.data import read_samples
from ..ir.arrays import Array
from ..ir.dataset import DecisionRule, reduce_to_decision

OUTPUT_SUFFIXES = (".csv", ".npy", ".npz")


def predict_file(
    root: Path, source: str, samples_path: Path, output_path: Path | None, engine: str, threads: int | None
) -> None:
    """Write the predictions for ``samples_path`` to ``output_path``, or as CSV to standard output if that is None.

    ``source`` is the name of a design in the project at ``root``, or the path of a design file or a model file.
    """
    suffix = output_path.suffix.lower() if output_path else ".csv"
    if suffix not in OUTPUT_SUFFIXES:
        raise Error(f"-o {output_path}: the suffix must be one of {', '.join(OUTPUT_SUFFIXES)}.")
    samples = read_file(samples_path)
    files = find_design_files(root)
    if output_path:
        _refuse_overwriting_input(root, Path(source), samples_path, output_path)
    if source not in files and Path(source).is_file():
        spec = create_spec_from_source(source, None, {})
    else:
        spec = load_design_spec(source, files)
    progress = ProgressDisplay(sys.stderr)
    try:
        design = Design(spec, root / "artifacts", progress, may_replace="none")
        with error_context(samples_path.name):
            dataset = read_samples(samples, samples_path.suffix.lower(), design.network.inputs)
        prediction = design.predict(dataset.inputs, engine, threads)
    finally:
        progress.close()
    outputs = prediction if isinstance(prediction, list) else [prediction]
    content = _encode_outputs(outputs, suffix)
    if output_path:
        write_files_atomically({output_path: content}, output_path.parent)
    else:
        sys.stdout.buffer.write(content)
        sys.stdout.flush()
    if dataset.labels is not None:
        rule = msgspec.convert(design.report()["csim"]["decision_rule"], DecisionRule)
        with error_context(samples_path.name):
            accuracy = dataset.compute_accuracy(reduce_to_decision(outputs[0]), rule)
        print(f"accuracy {accuracy:.1%} on {len(dataset.labels)} samples", file=sys.stderr)


def _refuse_overwriting_input(root: Path, source_path: Path, samples_path: Path, output_path: Path) -> None:
    inputs = [samples_path, *list_project_inputs(root)]
    inputs += list_design_inputs(source_path) if source_path.suffix.lower() in DESIGN_SUFFIXES else [source_path]
    for path in inputs:
        if output_path.exists() and path.exists() and path.samefile(output_path):
            raise Error(f"-o {output_path} would overwrite the input file {os.path.relpath(path)}. Use another path.")


def _encode_outputs(outputs: Sequence[Array], suffix: str) -> bytes:
    buffer = io.BytesIO()
    if suffix == ".csv":
        np.savetxt(buffer, np.hstack([y.reshape(len(y), -1) for y in outputs]), "%.10g", ",")
    elif suffix == ".npy":
        if len(outputs) > 1:
            raise Error(f"the model has {len(outputs)} outputs, but a .npy file holds one array. Use a .npz file.")
        np.save(buffer, outputs[0])
    else:
        np.savez(buffer, allow_pickle=False, **{f"y{index}": y for index, y in enumerate(outputs)})
    return buffer.getvalue()
