"""Bounds the outputs that float32 rounding in the source model can give a layer, around its exact result."""

from collections.abc import Sequence
from typing import assert_never

import numpy as np
from msgspec.structs import replace

from ..ir.activations import OpSequence
from ..ir.arrays import Array
from ..ir.functions import FUNCTIONS, Op
from ..ir.layers import ArgMax, Binary, Layer, Map, MatVec, Pool, Product, Rearrange, Softmax
from ..ir.types import Integer
from ..runtime.reference import run_primitive

EPSILON = 2.0**-24  # float32's unit roundoff
OPERATION_ERROR = 4 * EPSILON  # a runtime may reorder or fuse a node's operations
LIBRARY_CALL_ERROR = 2e-6  # runtimes approximate tanh, erf and the like to a few units in the last place of 1
UNOBSERVED_INPUT_TOLERANCE = 2e-4  # for an input that the simulator computed, as the source model has no such tensor
ARITHMETIC_FUNCTIONS = ("add", "mul", "div", "square", "sqrt", "reciprocal", "leaky_relu", "prelu")  # they round once


@np.errstate(all="ignore")
def compute_error_bounds(
    layer: Layer, inputs: Sequence[Array], integer_error_bound: float, has_source_inputs: bool
) -> tuple[Array, Array]:
    """Return a lower and an upper bound for each output of the streamlined ``layer`` on ``inputs``.

    ``integer_error_bound`` is the error of the primitive's result if all inputs are integers. ``has_source_inputs``
    says that ``inputs`` are the source model's own values.
    """
    assert isinstance(layer.activation, OpSequence)
    exact = run_primitive(layer, inputs, np.float64).astype(np.float64)
    if any(x.dtype.kind == "f" for x in inputs):
        margin = _bound_primitive_error(layer, inputs, exact)
        if not has_source_inputs:
            margin += UNOBSERVED_INPUT_TOLERANCE * np.abs(exact).max(1, keepdims=True)
            # A sigmoid gate near 0 has an absolute error bound, but no relative one.
            margin += LIBRARY_CALL_ERROR * (1 + sum(np.abs(x).max(1, keepdims=True) for x in inputs))
    else:
        margin = np.full_like(exact, integer_error_bound)
    lo, hi = exact - margin, exact + margin
    for op in layer.activation.ops:
        lo, hi = _propagate_interval(op, lo, hi)
    if isinstance(output_type := layer.output.type, Integer):
        return np.clip(lo, output_type.lo, output_type.hi), np.clip(hi, output_type.lo, output_type.hi)
    return lo, hi


def _bound_primitive_error(layer: Layer, inputs: Sequence[Array], exact: Array) -> Array:
    """Return the largest absolute rounding error of each result of a float primitive."""
    match primitive := layer.primitive:
        case MatVec():
            weight_magnitudes = np.abs(primitive.weights.astype(np.float64))
            return _bound_summation_error(
                replace(layer, primitive=replace(primitive, weights=weight_magnitudes)), inputs
            )
        case Product() | Pool(function="sum"):
            return _bound_summation_error(layer, inputs)
        case Softmax():
            return np.asarray(exact * OPERATION_ERROR * (32 + np.abs(inputs[0]).max(1, keepdims=True)) + 1e-30)
        case Binary():
            return np.asarray(np.abs(exact) * OPERATION_ERROR)
        case Pool() | Rearrange() | ArgMax() | Map():  # these only select among their inputs
            return np.asarray(np.where(np.isfinite(exact), 0.0, np.nan))  # an infinite result has no bounds
        case _:
            assert_never(primitive)


def _bound_summation_error(layer: Layer, inputs: Sequence[Array]) -> Array:
    """Return the error bound of each sum of ``layer``, whose weights, if any, must be non-negative."""
    magnitude = run_primitive(layer, [np.abs(x) for x in inputs], np.float64)
    term_count = layer.operation_count / layer.output.size
    return np.asarray(magnitude * EPSILON * (8 + 2 * term_count**0.5))


def _propagate_interval(op: Op, lo: Array, hi: Array) -> tuple[Array, Array]:
    """Return the interval that ``op`` maps [lo, hi] to, widened by the rounding error of ``op``."""
    at_lo, at_hi = op(lo), op(hi)
    lo, hi = np.fmin(at_lo, at_hi), np.fmax(at_lo, at_hi)
    magnitude = np.maximum(np.abs(lo), np.abs(hi))
    if FUNCTIONS[op.function].is_approximate:
        margin = LIBRARY_CALL_ERROR * (1 + magnitude)
    elif op.function in ARITHMETIC_FUNCTIONS:
        # A value that float32 represents exactly is not rounded, so exact ties get no margin.
        margin = np.where((lo == hi) & (lo.astype(np.float32) == lo), 0, OPERATION_ERROR * magnitude + 1e-44)
    else:
        return lo, hi
    return lo - margin, hi + margin
