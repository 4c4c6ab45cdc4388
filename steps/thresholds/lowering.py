"""Lowers a layer's op sequence to an integer activation.

The activation's class depends on types and on the ops' functions, not on their operands, so retraining preserves it.
"""

import numpy as np
from msgspec.structs import replace

from ..engine.files import Files
from ..ir.activations import Activation, Bias, OpSequence
from ..ir.arrays import write_arrays
from ..ir.artifacts import LAYER
from ..ir.functions import FUNCTIONS, evaluate_ops
from ..ir.layers import Layer, Map, Pool, read_layer
from ..ir.types import Integer
from ..ir.verifier import verify_layer
from .bisection import Quantizer, find_piecewise_constant, find_thresholds
from .interpolation import interpolate_nonlinearity
from .requantize import fit_requantize
from .rescale import lower_rescale

MAX_COUNTED_THRESHOLDS = 15  # comparing with more thresholds costs more than a multiplier or a binary search
MAX_SEARCHED_THRESHOLDS = 1023
MAX_TABLE_ENTRIES = 2**16  # over all channels


def lower_layer(files: Files) -> Files:
    """Return the files of the layer in ``files`` with its activation lowered."""
    layer = read_layer(files)
    activation = lower_activation(layer)
    keeps_original = layer.is_calibrated and activation is not layer.activation
    lowered = replace(layer, activation=activation, original_activation=layer.activation if keeps_original else None)
    verify_layer(lowered)
    return write_arrays(LAYER, lowered)


def lower_activation(layer: Layer) -> Activation:
    """Return the integer activation that implements the op sequence of ``layer``, or that sequence if none does."""
    sequence, input_type, output_type = layer.activation, layer.accumulator_type, layer.unclamped_output_type
    if not isinstance(sequence, OpSequence) or not sequence.ops:
        return sequence
    if not isinstance(input_type, Integer) or not isinstance(output_type, Integer):
        return sequence
    quantizer = Quantizer(sequence, input_type, output_type)
    functions = {op.function for op in sequence.ops}
    if "rescale" in functions:
        return lower_rescale(sequence, input_type, is_normalized=not isinstance(layer.primitive, Pool))
    if "table" in functions:
        return quantizer.build_table()
    if "shift_left" in functions:
        bias = evaluate_ops(sequence.ops, np.zeros(sequence.period))
        scale = evaluate_ops(sequence.ops[:1], np.ones(1))
        return Bias(bias.astype(np.int64), int(scale[0]).bit_length() - 1)
    is_map = isinstance(layer.primitive, Map)
    if is_map and input_type.bits <= 8 and input_type.level_count * sequence.period <= MAX_TABLE_ENTRIES:
        return quantizer.build_table(np.float32 if _is_reproducible_in_float32(sequence) else np.float64)
    turning_point_count = sum(len(FUNCTIONS[op.function].turning_points) for op in sequence.ops)
    if not turning_point_count and output_type.level_count - 1 <= MAX_COUNTED_THRESHOLDS:
        return find_thresholds(quantizer)
    if sequence.is_affine_quantizer():
        return fit_requantize(sequence, input_type, output_type)
    if is_map and (layer.is_calibrated or layer.allows_interpolation) and isinstance(layer.output.type, Integer):
        # A proven range is much wider than the values that occur, which a uniform table would not resolve.
        return interpolate_nonlinearity(quantizer, layer.output.type, prefers_uniform=layer.is_calibrated)
    if output_type.level_count << turning_point_count <= 2 * (MAX_SEARCHED_THRESHOLDS + 1):
        return find_piecewise_constant(quantizer)
    return sequence


def _is_reproducible_in_float32(sequence: OpSequence) -> bool:
    """Return whether evaluating ``sequence`` in float32 is bit-identical to the source model.

    It is not if a function depends on the math library, or if constant folding produced a float64 operand.
    """
    return not any(
        FUNCTIONS[op.function].is_approximate
        or (op.operand is not None and (op.operand.astype(np.float32) != op.operand).any())
        for op in sequence.ops
    )
