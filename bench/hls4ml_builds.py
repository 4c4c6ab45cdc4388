"""Compares build time and simulation throughput with hls4ml's, and a null build with doit on an empty dodo.py."""

import contextlib
import io
import os
import shutil
import subprocess
import sys
from statistics import median
from typing import NamedTuple

import onnx
from common import (
    CHECKOUT,
    compile_bytecode,
    enter_empty_project,
    import_submodules,
    load_inputs,
    measure_null_build,
    measure_seconds_per_call,
    parse_arguments,
    print_header,
    print_row,
    run_doit,
    run_in_new_process,
    shuffle_weights,
    time_call,
)

LARGE_MODEL = "separable_channels_last"  # each sample is a 512 x 512 image
RUN_COUNT = 5


class Measurement(NamedTuple):
    """One tool's times to the first prediction, and its simulation throughput."""

    build_seconds: float  # with an empty cache
    rebuild_seconds: float  # after a weight change
    samples_per_second: float


def build_with_bitkiln(model):
    """Build ``model`` with bitkiln, and return a single-threaded predict function."""
    import bitkiln

    design = bitkiln.build(model)
    return lambda x: design.predict(x, threads=1)


def block_framework_imports():
    """Prevent hls4ml from importing Keras and PyTorch, which takes seconds and is unnecessary for an ONNX model."""
    sys.modules.update(dict.fromkeys(("keras", "qkeras", "tensorflow", "tf_keras", "torch")))


def prepare_for_hls4ml(model, is_image):
    """Return ``model`` after the qonnx transformations that hls4ml requires, and the ``io_type`` for it."""
    block_framework_imports()
    from qonnx.core.modelwrapper import ModelWrapper
    from qonnx.transformation.gemm_to_matmul import GemmToMatMul
    from qonnx.util.cleanup import cleanup_model

    model = cleanup_model(cleanup_model(ModelWrapper(model)).transform(GemmToMatMul()))
    return model, "io_stream" if is_image else "io_parallel"


def build_with_hls4ml(prepared_model):
    """Build ``prepared_model``, a result of ``prepare_for_hls4ml``, and return its predict function."""
    import hls4ml

    model, io_type = prepared_model
    with contextlib.redirect_stdout(io.StringIO()):
        config = hls4ml.utils.config_from_onnx_model(model, granularity="name", backend="Vitis")
        hls_model = hls4ml.converters.convert_from_onnx_model(
            model, hls_config=config, backend="Vitis", io_type=io_type, output_dir="hls"
        )
        hls_model.compile()
    return hls_model.predict


def measure_tool(tool, model_directory):
    """Return the Measurement of ``tool``, "bitkiln" or "hls4ml", on the model in ``model_directory``."""
    is_large = model_directory.name == LARGE_MODEL
    models = [model := onnx.load(model_directory / "model.onnx"), shuffle_weights(model)]
    if tool == "bitkiln":
        import_submodules("bitkiln")
        import onnx.reference as _

        build_model, row_count = build_with_bitkiln, 10_000
    else:
        block_framework_imports()
        import hls4ml as _

        models = [prepare_for_hls4ml(model, is_large) for model in models]
        build_model, row_count = build_with_hls4ml, 500
    (x,) = load_inputs(model_directory, 1 if is_large else row_count)

    def build_and_predict(model):
        predict = build_model(model)
        predict(x[:1])
        return predict

    with enter_empty_project():
        (build_seconds, predict), (rebuild_seconds, _) = (time_call(build_and_predict, model) for model in models)
        return Measurement(build_seconds, rebuild_seconds, len(x) / measure_seconds_per_call(lambda: predict(x))[0])


def measure_rebuild_processes(model_directory):
    """Return the seconds that doit and an hls4ml script take after a weight change, including process startup."""
    is_large = model_directory.name == LARGE_MODEL
    model, bitkiln_seconds, hls4ml_seconds = onnx.load(model_directory / "model.onnx"), [], []
    compile_bytecode()
    with enter_empty_project() as project:
        (project / "configs").mkdir()
        shutil.copy(CHECKOUT / "dodo.py", project)
        (project / "configs/net.yaml").write_text("model: net.onnx")
        onnx.save(model, path := project / "configs/net.onnx")
        run_doit(project)
        script = (
            "from hls4ml_builds import build_with_hls4ml, prepare_for_hls4ml\n"
            f"build_with_hls4ml(prepare_for_hls4ml({str(path)!r}, {is_large}))"
        )
        command, environment = [sys.executable, "-c", script], os.environ | {"PYTHONPATH": str(CHECKOUT / "bench")}
        run_count = 1 if is_large else RUN_COUNT  # the script takes minutes on the large model
        for seed in range(1, run_count + 1):
            onnx.save(shuffle_weights(model, seed), path)
            bitkiln_seconds.append(time_call(run_doit, project)[0])
            seconds, _ = time_call(subprocess.run, command, env=environment, check=True, capture_output=True)
            hls4ml_seconds.append(seconds)
    return median(bitkiln_seconds), median(hls4ml_seconds)


def measure_example_null_build():
    """Return the seconds of a null build of the example designs, and of doit on an empty dodo.py."""
    with enter_empty_project() as project:
        shutil.copytree(CHECKOUT / "configs", "configs")
        shutil.copy(CHECKOUT / "dodo.py", project)
        run_doit(project)
        return measure_null_build(project, min_seconds=5)


def compare_tools(model_directory):
    """Print the table rows for the model in ``model_directory``."""

    def print_times(metric, seconds, baseline_seconds, decimals=0):
        ratio = f"{baseline_seconds / seconds:.{decimals}f}x"
        print_row(model_directory.name, metric, f"{seconds:.3f} s", f"{baseline_seconds:.2f} s", ratio)

    runs = [run_in_new_process(measure_tool, "bitkiln", model_directory) for _ in range(RUN_COUNT)]
    result = Measurement(*map(median, zip(*runs, strict=True)))
    baseline = run_in_new_process(measure_tool, "hls4ml", model_directory)
    print_times("empty-cache build", result.build_seconds, baseline.build_seconds)
    print_times("rebuild after a weight change", result.rebuild_seconds, baseline.rebuild_seconds)
    print_times("rebuild, including process startup", *measure_rebuild_processes(model_directory), decimals=1)
    print_row(
        model_directory.name,
        "samples/s, one thread",
        f"{result.samples_per_second:,.0f}",
        f"{baseline.samples_per_second:,.1f}",
        f"{result.samples_per_second / baseline.samples_per_second:,.0f}x",
    )


def main():
    models_directory, names = parse_arguments(__doc__)
    print_header("model", "metric", "bitkiln", "hls4ml", "ratio")
    for name in names or ("tfc_2w2a", "jet_tagger_6bit", LARGE_MODEL):
        compare_tools(models_directory / name)
    if not names:
        result = run_in_new_process(measure_tool, "bitkiln", models_directory / "cnv_2w2a")
        print_row("cnv_2w2a", "empty-cache build", f"{result.build_seconds:.3f} s", "", "")
        seconds, baseline_seconds = measure_example_null_build()
        ratio = seconds / baseline_seconds
        print(f"\nnull build: {seconds:.3f} s; doit on an empty dodo.py: {baseline_seconds:.3f} s; {ratio:.2f}x")


if __name__ == "__main__":
    main()
