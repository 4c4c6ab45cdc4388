"""Explains why a fixed-point network fails its check, and finds settings with which it would pass."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..csim.simulator import Simulator
from ..ir.activations import OpSequence
from ..ir.arrays import Array
from ..ir.functions import ROUNDING_FUNCTIONS, evaluate_ops
from ..ir.layers import Layer
from ..ir.network import Node, Port
from ..ir.reachability import find_reachable
from ..ir.types import Integer
from .metrics import MIN_FRACTION_WITHIN_TOLERANCE, compute_error_scales, compute_relative_errors
from .source_outputs import SourceModelOutputs

OUTLIER_FACTOR = 8  # times the 90th percentile of the rows' peak magnitudes
MAX_LISTED_OUTLIERS = 6
MAX_CLAMPED_FRACTION = (1 - MIN_FRACTION_WITHIN_TOLERANCE) / 10  # of a layer's values; more counts as overflow
MAX_FORMAT_BITS = 32
MARGIN_BITS = 2  # errors only roughly halve with each bit, and wider formats keep more headroom

type LayerSettings = list[tuple[str, dict[str, Any]]]  # each pattern of the `layers` setting, with its format keys


class LayerError(NamedTuple):
    """The end-to-end error of one layer's output."""

    name: str
    error: float  # the 99th percentile of the relative errors
    resolution: float  # one step of its format, as a fraction of the spread of its values
    overflow_factor: float | None  # the largest factor by which the source model's values exceed a clamping format


def describe_outliers(ports: Sequence[Port], inputs: Sequence[Array]) -> str:
    """Return a message that lists the rows of ``inputs`` with outlying magnitudes, or "" if there are none."""
    for port, x in zip(ports, inputs, strict=True):
        rows = x.reshape(len(x), -1)
        peaks = np.maximum(rows.max(1).astype(np.float64), -rows.min(1).astype(np.float64))
        typical_peak = np.quantile(peaks, 0.9, method="lower")
        outliers = np.flatnonzero(peaks > OUTLIER_FACTOR * typical_peak)
        if typical_peak and len(outliers):
            outliers = outliers[np.argsort(-peaks[outliers], kind="stable")]
            other_rows = ""
            if len(outliers) > 1:
                other_rows = f", and so are rows {', '.join(map(str, outliers[1:MAX_LISTED_OUTLIERS]))}"
            if len(outliers) > MAX_LISTED_OUTLIERS:
                other_rows += f" and {len(outliers) - MAX_LISTED_OUTLIERS} more"
            return (
                f"Row {outliers[0]} of `data`, counted from 0, is an outlier{other_rows}: input {port.name!r} has "
                f"magnitude {peaks[outliers[0]]:.6g} in it, and at most {typical_peak:.3g} in 90% of the rows. "
                "Outliers reduce the resolution of every format; remove those that are invalid."
            )
    return ""


def measure_layer_errors(
    simulator: Simulator, layers: Sequence[Layer], source: SourceModelOutputs, inputs: list[Array], port: Port
) -> list[LayerError]:
    """Return the end-to-end error of each layer that ``port`` depends on and that has known exact values."""
    network, tensors = simulator.network, simulator.run_layers(inputs)
    operands = {node.output: node.inputs for node in network.nodes}
    upstream_tensors = find_reachable([port.tensor], lambda tensor: operands.get(tensor, ()))
    layer_errors, core_outputs = [], network.get_core_outputs()
    for node, layer in zip(network.nodes, layers, strict=True):
        code_type = layer.output.type
        if node.output not in upstream_tensors or not isinstance(code_type, Integer):
            continue
        if (expected := _compute_exact_codes(node, layer, source, tensors)) is None:
            continue
        errors = compute_relative_errors(tensors[node.output], expected)
        scales = compute_error_scales(expected).min(0)
        # Every element of an output must meet the tolerance, so the smallest spread decides there.
        spread = scales.min() if node.output in core_outputs else np.median(scales)
        overflows = np.abs(expected)[(expected < code_type.lo - 1) | (expected > code_type.hi + 1)]
        is_clamped = layer.is_calibrated and overflows.size > MAX_CLAMPED_FRACTION * expected.size
        layer_errors.append(
            LayerError(
                node.name,
                error=float(np.quantile(errors, MIN_FRACTION_WITHIN_TOLERANCE)),
                resolution=float(1 / spread) if layer.is_calibrated else 0,
                overflow_factor=float(overflows.max() / code_type.magnitude) if is_clamped else None,
            )
        )
    return layer_errors


def _compute_exact_codes(
    node: Node, layer: Layer, source: SourceModelOutputs, tensors: dict[int, Array]
) -> Array | None:
    """Return the unrounded output of ``layer``, or None if it is unknown or has no error."""
    if any(mapping.tensor == node.output for mapping in source.source_map.declared_inputs.values()):
        return None  # the source model reads these same codes
    if node.partition != "before" or not layer.is_calibrated:
        return source.get_tensor(node.output)
    # An input quantizer has no tensor in the source model, but its input is exact.
    assert isinstance(layer.activation, OpSequence)
    unrounded_ops = [op for op in layer.activation.ops if op.function not in ROUNDING_FUNCTIONS]
    return evaluate_ops(unrounded_ops, tensors[node.inputs[0]].astype(np.float64))


def find_error_origin(layer_errors: Sequence[LayerError], tolerance: float) -> LayerError | None:
    """Return the first layer that exceeds ``tolerance`` or overflows, or else the one with the coarsest format."""
    first = next((layer for layer in layer_errors if layer.error > tolerance or layer.overflow_factor), None)
    return first or max(layer_errors, key=lambda layer: max(layer.error, layer.resolution), default=None)


def suggest_precision(
    layer_errors: Sequence[LayerError], error_ratio: float, tolerance: float, bits: int, layer_settings: LayerSettings
) -> Iterator[str]:
    """Yield the change of bit widths, if any, that should remove an error of ``error_ratio`` times the allowed one."""
    for layer in layer_errors:
        if layer.overflow_factor:
            integer_bits = max(math.ceil(math.log2(layer.overflow_factor)), 1)
            yield f"{integer_bits} more integer bits in the `format` of layer {layer.name!r}, which clamps its values"
            return
    # An error stops growing once a value underflows its format, so the formats' resolutions are counted too.
    error_ratio = max(error_ratio, *(layer.resolution / tolerance for layer in layer_errors), 1)
    extra_bits = math.ceil(math.log2(min(error_ratio, 2.0**MAX_FORMAT_BITS))) + MARGIN_BITS
    if any({"format", "weight_format"} & settings.keys() for _, settings in layer_settings):
        yield f"{extra_bits} more fractional bits in each `format` and `weight_format`, and as many more `bits`"
        return
    widths = {pattern: settings["bits"] + extra_bits for pattern, settings in layer_settings}
    if min([bits + extra_bits, *widths.values()]) - MARGIN_BITS <= MAX_FORMAT_BITS:
        suggestion = f"`bits: {min(bits + extra_bits, MAX_FORMAT_BITS)}`"
        if widths:
            overrides = (f"{pattern!r}: {{bits: {min(width, MAX_FORMAT_BITS)}}}" for pattern, width in widths.items())
            suggestion += f" with `layers: {{{', '.join(overrides)}}}`"
        yield suggestion


def format_tolerance(required_tolerance: float) -> str:
    """Return the `tolerance` setting for ``required_tolerance``, rounded up to two significant digits and at most 1."""
    tolerance = min(required_tolerance, 1)
    unit = 10.0 ** (math.floor(math.log10(tolerance)) - 1)
    return f"`tolerance: {min((math.floor(tolerance / unit) + 1) * unit, 1):.2g}`"


def format_agreement(agreement: float) -> str:
    """Return the `budget` setting that accepts ``agreement``, rounded down to three decimals."""
    return f"`budget: {{agreement: {math.floor(agreement * 1000) / 1000:g}}}`"


def format_remedies(improvements: Iterable[str], acceptances: Iterable[str]) -> str:
    """Return sentences that suggest each of ``improvements``, or else the settings ``acceptances`` together."""
    sentences = [f"Use {improvement}." for improvement in improvements]
    return " ".join([*sentences, f"To accept the result as it is, set {' and '.join(acceptances)}."])
