"""Measures how the time and memory of an empty-cache build scale with model size."""

import resource

import numpy as np
import onnx
from common import enter_empty_project, import_submodules, print_header, print_row, run_in_new_process, time_call
from networks import SequentialBuilder

import bitkiln


def get_peak_megabytes():
    """Return this process's peak resident set size in megabytes."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def write_model(sizes):
    """Write a dense network with the layer ``sizes`` to model.onnx."""
    onnx.save(SequentialBuilder(sizes[0]).add_dense_layers(*sizes).to_model(), "model.onnx")


def measure_build():
    """Build model.onnx, and return the elapsed seconds and the increase in peak memory in megabytes."""
    import_submodules("bitkiln")
    initial_megabytes = get_peak_megabytes()
    seconds, _ = time_call(bitkiln.build, "model.onnx")
    return seconds, get_peak_megabytes() - initial_megabytes


def measure_predict_memory():
    """Return the megabytes that predicting a million samples needs in addition to its inputs and outputs."""
    design, x = bitkiln.build("model.onnx"), np.ones((10**6, 64), np.float32)
    initial_megabytes = get_peak_megabytes()
    y = design.predict(x)
    return max(get_peak_megabytes() - initial_megabytes - y.nbytes / 2**20, 0)


def main():
    print_header("model", "build", "added memory")
    # All layers have different shapes, so each is compiled separately.
    layer_sizes = {f"{count} layers": [24 + (i * 7) % 41 + i // 41 for i in range(count + 1)] for count in (30, 300)}
    layer_sizes |= {f"{4 * width**2 / 1e6:.1f} M weights": [width] * 5 for width in (791, 2500)}
    for name, sizes in layer_sizes.items():
        with enter_empty_project():
            run_in_new_process(write_model, sizes)
            seconds, megabytes = run_in_new_process(measure_build)
        print_row(name, f"{seconds:.2f} s", f"{megabytes:.0f} MB")
    with enter_empty_project():
        write_model([64, 512, 10])
        megabytes = run_in_new_process(measure_predict_memory)
    print(f"\npredict on a million samples: {megabytes:.0f} MB in addition to its inputs and outputs")


if __name__ == "__main__":
    main()
