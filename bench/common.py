"""Command-line parsing, temporary projects, timing and table output for the benchmarks."""

import argparse
import multiprocessing
import os
import pkgutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, contextmanager
from importlib import import_module
from pathlib import Path

import numpy as np
from onnx import numpy_helper

CHECKOUT = Path(__file__).parent.parent
MIN_ROUND_SECONDS = 0.01  # a faster function is called repeatedly in each round


def parse_arguments(description):
    """Return the models directory and the names of the selected models, from the command line."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "models", type=Path, help="a directory with NAME/model.onnx, NAME/test.npz and optionally NAME/calibration.npz"
    )
    parser.add_argument("names", nargs="*", help="the models to measure; default: those in docs/benchmarks.md")
    arguments = parser.parse_args()
    return arguments.models.resolve(), arguments.names


def load_inputs(model_directory, row_count):
    """Return the inputs in ``model_directory``'s test.npz, repeated or truncated to ``row_count`` rows."""
    with np.load(model_directory / "test.npz") as data:
        return [np.resize(data[key], (row_count, *data[key].shape[1:])) for key in sorted(data) if key.startswith("x")]


@contextmanager
def enter_empty_project():
    """Change to a temporary directory with an empty store, and yield its path."""
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        os.environ["BITKILN_CACHE"] = f"{directory}/store"
        yield Path(directory)


def run_doit(directory, *arguments):
    """Run doit with ``arguments`` in ``directory``, as a subprocess."""
    subprocess.run([sys.executable, "-m", "doit", *arguments], cwd=directory, check=True, capture_output=True)


def compile_bytecode():
    """Compile bitkiln's bytecode, as an installation does, so that measurements exclude it."""
    subprocess.run([sys.executable, "-m", "compileall", "-q", CHECKOUT / "steps"], check=True)


def measure_null_build(project_directory, min_seconds):
    """Return the seconds that doit takes in the up-to-date ``project_directory``, and with an empty dodo.py."""
    compile_bytecode()
    with tempfile.TemporaryDirectory() as baseline_directory:
        Path(baseline_directory, "dodo.py").touch()
        return measure_seconds_per_call(
            lambda: run_doit(project_directory), lambda: run_doit(baseline_directory), min_seconds=min_seconds
        )


def run_in_new_process(function, *arguments):
    """Return ``function(*arguments)``, computed in a new process so that no in-memory cache affects it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def import_submodules(package):
    """Import every module of ``package``, so that measurements exclude import time."""
    for module in pkgutil.walk_packages(import_module(package).__path__, f"{package}."):
        import_module(module.name)


def time_call(function, *arguments, **keywords):
    """Call ``function``, and return the elapsed seconds and its result."""
    start = time.perf_counter()
    result = function(*arguments, **keywords)
    return time.perf_counter() - start, result


def measure_seconds_per_call(*functions, min_seconds=0.6):
    """Return the median seconds per call of each of ``functions``, measured for at least ``min_seconds`` in total.

    The functions are interleaved, so that changes in the machine's load affect all of them equally.
    """
    call_counts = [
        max(int(MIN_ROUND_SECONDS / min(time_call(function)[0] for _ in range(3))), 1) for function in functions
    ]
    rounds, deadline = [], time.perf_counter() + min_seconds
    while len(rounds) < 3 or time.perf_counter() < deadline:
        rounds.append(list(map(_measure_mean_seconds, functions, call_counts, strict=True)))
    return np.median(rounds, axis=0).tolist()


def _measure_mean_seconds(function, call_count):
    start = time.perf_counter()
    for _ in range(call_count):
        function()
    return (time.perf_counter() - start) / call_count


def shuffle_weights(model, seed=0):
    """Return a copy of ``model`` with its second largest initializer shuffled, to simulate retraining."""
    retrained_model = type(model)()
    retrained_model.CopyFrom(model)
    tensor = sorted(retrained_model.graph.initializer, key=lambda tensor: np.prod(tensor.dims))[-2]
    values = np.random.default_rng(seed).permutation(numpy_helper.to_array(tensor).ravel())
    tensor.CopyFrom(numpy_helper.from_array(values.reshape(tensor.dims), tensor.name))
    return retrained_model


def print_row(*cells):
    """Print ``cells`` as a row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles):
    """Start a Markdown table with the column ``titles``."""
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))
