"""Measures each layer's output range and end-to-end error on the check's rows, for the report."""

import numpy as np

from ..csim.simulator import Simulator
from ..engine.files import Files
from ..ir.arrays import Array
from ..ir.dataset import read_dataset
from ..ir.layers import Layer, MatVec, read_layers
from ..ir.types import Integer
from ..report.artifacts import LAYER_STATISTICS, LayerStatistics, NetworkStatistics
from ..runtime.samples import choose_rows, count_layerwise_rows
from .artifacts import THRESHOLDS_PREFIX
from .source_outputs import LayerTrace, SourceModelOutputs


def compute_layer_statistics(files: Files) -> Files:
    """Return the statistics of every layer, from the same ``files`` as the check."""
    simulator = Simulator(files)
    network, dataset = simulator.network, read_dataset(files)
    layers = read_layers(files, network.nodes, THRESHOLDS_PREFIX)
    operation_count = sum(layer.operation_count for layer in layers.values())
    row_count = count_layerwise_rows(network, operation_count)
    inputs = [x[:row_count] for x in choose_rows(network, operation_count, dataset)]
    source, tensors = SourceModelOutputs(files, simulator, inputs), simulator.run_layers(inputs)
    statistics = {}
    for node in network.nodes:
        output = tensors[node.output]
        statistics[node.name] = _measure_layer(
            layers[node.identifier], output, source.trace_tensor(node.output, output)
        )
    return LAYER_STATISTICS.write(NetworkStatistics(len(inputs[0]), bool(dataset), statistics))


def _measure_layer(layer: Layer, output: Array, trace: LayerTrace) -> LayerStatistics:
    output_type, primitive, finite_values = layer.output.type, layer.primitive, output[np.isfinite(output)]
    return LayerStatistics(
        activation=str(layer.activation.__struct_config__.tag),
        operation_count=layer.operation_count,
        observed_range=(finite_values.min().item(), finite_values.max().item()) if finite_values.size else (0, 0),
        type_range=(output_type.lo, output_type.hi) if isinstance(output_type, Integer) else None,
        weights=f"{primitive.weights.size:,} x {primitive.weight_type}" if isinstance(primitive, MatVec) else "",
        max_error=_measure_max_error(trace),
    )


def _measure_max_error(trace: LayerTrace) -> float | None:
    """Return the largest error as a fraction of the source tensor's range, or None if no finite values compare."""
    if trace.source is None or not (is_finite := np.isfinite(trace.source) & np.isfinite(trace.output)).any():
        return None
    expected = trace.source[is_finite].astype(np.float64)
    return float(np.abs(trace.output[is_finite] - expected).max() / (np.ptp(expected) or 1))
