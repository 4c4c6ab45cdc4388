"""The rtlsim step: compares the Verilog with the reference, and counts its cycles."""

import numpy as np

from ..engine.files import Files
from ..errors import Error
from ..ir.artifacts import METRICS, NETWORK
from ..runtime.samples import generate_core_test_vectors
from .simulator import CoreSimulator

MIN_SAMPLES, MAX_SAMPLES = 3, 8
CYCLE_BUDGET = 2 * 10**6  # limits the number of samples, down to MIN_SAMPLES


def measure_cycles(files: Files) -> Files:
    """Return the latency and the initiation interval. Raise Error if an output differs from the reference."""
    network, simulator = NETWORK.read(files), CoreSimulator(files)
    inputs, expected_outputs = generate_core_test_vectors(
        files, max(min(MAX_SAMPLES, CYCLE_BUDGET // simulator.circuit.initiation_interval), MIN_SAMPLES)
    )
    run = simulator.run_samples(inputs)
    for tensor, actual, expected in zip(network.get_core_outputs(), run.outputs, expected_outputs, strict=True):
        if not np.array_equal(actual, expected):
            name = next(node.name for node in network.nodes if node.output == tensor)
            raise Error(f"internal error: the Verilog differs from the reference at or before layer {name!r}.")
    cycles = run.completion_cycles
    return METRICS.write({"latency_cycles": cycles[0], "interval_cycles": cycles[-1] - cycles[-2]})
