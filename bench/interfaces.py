"""Times every stage and engine through the Python API and the command line: cold, warm and after retraining."""

import json
import logging
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import bitkiln  # must be imported first, because it disables onnxruntime's telemetry

# isort: split
import numpy as np
import onnx
from common import (
    CHECKOUT,
    enter_empty_project,
    import_submodules,
    parse_arguments,
    print_header,
    print_row,
    run_doit,
    run_in_new_process,
    shuffle_weights,
    time_call,
)
from networks import create_deep_residual, create_odd_channels, create_small_dense, quantize_to_int8

BOARDS = {"host": None, "fpga": "ulx3s-85f", "mcu": "mps2-an386", "amd": "zcu104"}
STAGES_BEFORE_CSIM = ("import", "streamline", "thresholds", "codegen")  # bitkiln.build always builds through csim
# By design, in execution order, so that each stage's time excludes its dependencies.
STAGES = {
    "host": (*STAGES_BEFORE_CSIM, "csim", "report"),
    "fpga": ("rtlsim", "synthesis", "bitfile"),
    "mcu": ("firmware",),
    "amd": (),
}
ENGINES = {"host": ("csim", "reference"), "fpga": ("rtl", "netlist"), "mcu": ("firmware",), "amd": ("hls",)}
# (a function that creates the network, the designs to build)
NETWORKS = {
    "small_dense": (create_small_dense, tuple(BOARDS)),
    "odd_channels": (create_odd_channels, tuple(BOARDS)),
    "deep_residual": (create_deep_residual, ("host",)),  # too large for the boards
}
SAMPLE_COUNT = 4


def create_python_jobs(design):
    """Return, by label, functions that run the stages and engines of ``design`` through the Python API."""

    def build_stage(stage):
        bitkiln.build(f"configs/{design}.yaml").make(stage)

    def run_engine(engine):
        bitkiln.build(f"configs/{design}.yaml").predict(np.load("configs/x.npy")[:SAMPLE_COUNT], engine)

    import_submodules("bitkiln")
    stages = [stage for stage in STAGES[design] if stage not in STAGES_BEFORE_CSIM]
    return _label_jobs(build_stage, stages, run_engine, ENGINES[design])


def create_command_jobs(design):
    """Return, by label, functions that run the stages and engines of ``design`` as subprocesses."""

    def build_stage(stage):
        run_doit(".", f"{stage}:{design}")

    def run_engine(engine):
        command = [Path(sys.executable).with_name("bitkiln"), "predict", design, "samples.npy", "--engine", engine]
        subprocess.run(command, check=True, capture_output=True)

    return _label_jobs(build_stage, STAGES[design], run_engine, ENGINES[design])


def _label_jobs(build_stage, stages, run_engine, engines):
    stage_jobs = {f"stage {stage}": partial(build_stage, stage) for stage in stages}
    return stage_jobs | {f"engine {engine}": partial(run_engine, engine) for engine in engines}


def measure_jobs(create_jobs, network_name):
    """Return each job's seconds with a cold cache, with a warm cache and after retraining, by label."""
    create_network, designs = NETWORKS[network_name]
    logging.disable(logging.WARNING)
    with enter_empty_project():
        network = create_network()
        x = network.generate_inputs(64)
        original_model = quantize_to_int8(network.to_model(), x)
        retrained_model = quantize_to_int8(shuffle_weights(network.to_model()), x)
        Path("configs").mkdir()
        shutil.copy(CHECKOUT / "dodo.py", ".")
        np.save("configs/x.npy", x)
        np.save("samples.npy", x[:SAMPLE_COUNT])
        jobs = {}
        for design in designs:
            settings = {"model": "model.onnx", "data": "x.npy", "board": BOARDS[design]}
            Path(f"configs/{design}.yaml").write_text(json.dumps(settings))
            jobs |= create_jobs(design)
        seconds = {label: [] for label in jobs}
        for new_model in (original_model, None, retrained_model):
            if new_model is not None:
                onnx.save(new_model, "configs/model.onnx")
            for label, run_job in jobs.items():
                seconds[label].append(time_call(run_job)[0])
        return seconds


def main():
    _, names = parse_arguments(__doc__)
    for name in names or NETWORKS:
        python_seconds = run_in_new_process(measure_jobs, create_python_jobs, name)
        command_seconds = run_in_new_process(measure_jobs, create_command_jobs, name)
        print_header(name, "Python: cold", "warm", "retrained", "command: cold", "warm", "retrained")
        for label, seconds in command_seconds.items():
            values = [*python_seconds.get(label, [None] * 3), *seconds]
            print_row(label, *("" if value is None else f"{value:.2f}" for value in values))


if __name__ == "__main__":
    main()
