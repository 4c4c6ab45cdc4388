"""Activation splitting: separates the affine and the nonlinear parts of a wide activation into their own layers.

The thresholds stage can then lower each affine part to a requantization, and each nonlinear part to a table.
"""

from itertools import groupby

from ..ir.functions import FUNCTIONS, INTEGER_FUNCTIONS, Op
from ..ir.layers import Map
from ..ir.types import FLOAT, Integer
from .mutable_network import MutableLayer, MutableNetwork

# The thresholds stage lowers any activation whose input has at most MAX_NARROW_BITS, and any whose output has at most
# MAX_NARROW_BITS if it has at most MAX_TURNING_POINTS.
MAX_NARROW_BITS = 8
MAX_TURNING_POINTS = 3


def split_activations(network: MutableNetwork) -> None:
    """Move the nonlinear ops of each core layer to new Map layers, unless its activation can be lowered as it is."""
    layers = []
    for layer in network.layers:
        layers.append(layer)
        if layer.partition != "core" or _is_lowerable(network, layer):
            continue
        output, (layer.ops, *later_segments) = layer.output, _split_ops(network, layer)
        for ops in later_segments:
            layers[-1].output = network.add_tensor_like(output, FLOAT)
            layers.append(MutableLayer(layer.name, Map(), [layers[-1].output], output, ops))
    network.layers = layers


def _is_lowerable(network: MutableNetwork, layer: MutableLayer) -> bool:
    """Return whether the thresholds stage can lower the activation of ``layer`` in one piece."""
    input_type, output_type = network.get_accumulator_type(layer), network.tensors[layer.output].type
    has_narrow_input = isinstance(input_type, Integer) and input_type.bits <= MAX_NARROW_BITS
    has_narrow_output = isinstance(output_type, Integer) and output_type.bits <= MAX_NARROW_BITS
    turning_point_count = sum(len(FUNCTIONS[op.function].turning_points) for op in layer.ops)
    return (
        (has_narrow_input and isinstance(layer.primitive, Map))
        or (has_narrow_output and turning_point_count <= MAX_TURNING_POINTS)
        or any(op.function in INTEGER_FUNCTIONS for op in layer.ops)
    )


def _split_ops(network: MutableNetwork, layer: MutableLayer) -> list[tuple[Op, ...]]:
    """Return the ops of ``layer`` in consecutive segments, of which the first stays in ``layer``."""
    ops, quantizer_ops = layer.ops, tuple[Op, ...]()
    if not network.is_float(layer.output):  # the source model's quantizer stays intact, after the last nonlinearity
        start = max((index for index, op in enumerate(ops) if op.function.startswith("round")), default=len(ops))
        ops, quantizer_ops = ops[:start], ops[start:]
    first_nonlinear = next((index for index, op in enumerate(ops) if not op.is_affine_or_clamp), None)
    if first_nonlinear is None:
        return [layer.ops]
    # All channels can share one table, up to the next affine op with a per-channel operand.
    runs = groupby(ops[first_nonlinear:], lambda op: op.period > 1 and op.is_affine_or_clamp)
    segments = [tuple(run) for _, run in runs]
    if quantizer_ops:
        segments.append(quantizer_ops)
    is_float_map = isinstance(layer.primitive, Map) and network.is_float(layer.inputs[0])
    if first_nonlinear > 0 or not is_float_map:
        segments.insert(0, ops[:first_nonlinear])
    return segments
