"""Converts GarNet, a graph layer in which vertices exchange distance-weighted features through a few aggregators."""

from typing import Any

import numpy as np
from onnx import TensorProto

from ...errors import require
from .activations import apply_activation
from .builder import KerasGraphBuilder, Tensor
from .core import convert_dense
from .registry import register_layer

TERNARY_QUANTIZER = "ternary(alpha=1.0, threshold=0.5)"
# From this Keras version on, a file may come from the original layer or from hls4ml's copy, which has diverged.
FIRST_AMBIGUOUS_VERSION = (2, 5)
AMBIGUITY_REASON = "GarNet's two published implementations compute it differently, and the file does not identify one."


@register_layer("GarNet", "GarNetStack", note="the simplified form, with a count of vertices")
def convert_garnet(
    builder: KerasGraphBuilder,
    inputs: list[Tensor],
    *,
    n_aggregators: Any,
    n_filters: Any,
    n_propagate: Any,
    n_sublayers: int = 1,
    simplified: bool = False,
    collapse: str | None = None,
    input_format: str = "xn",
    output_activation: str | None = "tanh",
    mean_by_nvert: bool = False,
    quantize_transforms: bool | None = False,
) -> Tensor:
    """Return the layer's output for ``inputs``: vertex features, optional energies, and the count of valid vertices."""
    require(simplified, "simplified", simplified, "Use simplified=True.")
    require(input_format in ("xn", "xen"), "input_format", input_format, "Use 'xn' or 'xen'.")
    require(collapse in (None, "mean", "sum", "max"), "collapse", collapse, "Use None, mean, sum or max.")
    if builder.keras_version >= FIRST_AMBIGUOUS_VERSION:
        is_unambiguous = output_activation in (None, "linear", "relu") or builder.class_name == "GarNetStack"
        remedy = f"{AMBIGUITY_REASON} Use a separate activation layer."
        require(is_unambiguous, "output_activation", output_activation, remedy)
        require(not quantize_transforms, "quantize_transforms", quantize_transforms, AMBIGUITY_REASON)
        require(not (mean_by_nvert and collapse == "mean"), "mean_by_nvert", mean_by_nvert, AMBIGUITY_REASON)

    x, *energies, valid_count = inputs
    vertex_count = x.shape[1]
    quantizer = TERNARY_QUANTIZER if quantize_transforms else None
    if energies:
        x = builder.Concat(x, energies[0].reshape_samples(vertex_count, 1), axis=2)
    valid_count = valid_count.reshape_samples(1, 1)
    # The comparison rounds a fractional count down.
    is_valid = builder.GreaterOrEqual(valid_count, np.arange(1.0, vertex_count + 1)[:, None])
    mask = builder.Cast(is_valid, to=TensorProto.FLOAT)

    def divide_by_vertex_count(total: Tensor) -> Tensor:
        return builder.Div(total, valid_count if mean_by_nvert else float(vertex_count))

    sublayer_sizes = np.transpose([n_aggregators, n_filters, n_propagate]).reshape(-1, 3).tolist()
    for aggregator_count, filter_count, feature_count in sublayer_sizes:
        features = convert_dense(builder, x, units=feature_count, kernel_quantizer=quantizer, bias_quantizer=quantizer)
        distances = convert_dense(builder, x, units=aggregator_count)
        edge_weights = builder.Exp(distances * distances * -1.0) * mask
        aggregated = divide_by_vertex_count(edge_weights.move_axis(2, 1) @ features)
        messages = edge_weights.reshape_samples(vertex_count, aggregator_count, 1)
        messages *= aggregated.reshape_samples(1, aggregator_count, feature_count)
        messages = messages.reshape_samples(vertex_count, aggregator_count * feature_count)
        y = convert_dense(builder, messages, units=filter_count, kernel_quantizer=quantizer)
        x = apply_activation(builder, y, output_activation) * mask
    if collapse is None:
        return x
    y = builder.ReduceMax(x, [1]) if collapse == "max" else builder.ReduceSum(x, [1])
    if collapse == "mean":
        y = divide_by_vertex_count(y)
    return y.reshape_samples(y.shape[2])
