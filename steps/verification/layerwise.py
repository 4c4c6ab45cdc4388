"""Compares each compiled layer with the source model on the source model's inputs to it, so errors cannot propagate."""

from collections import Counter

import numpy as np

from ..csim.simulator import Simulator
from ..errors import Error
from ..ir.arrays import Array
from ..ir.layers import ArgMax, Layer, Rearrange
from ..ir.types import Integer
from ..runtime.reference import run_layer
from .error_bounds import compute_error_bounds
from .metrics import FLOAT_TOLERANCE, is_close
from .source_outputs import SourceModelOutputs

EQUALITY_TOLERANCE = 1e-6  # relative; smaller differences between float32 values are not examined
ARGMAX_TIE_TOLERANCE = 1e-5  # of the largest magnitude among an ArgMax's candidates
INTERNAL_ERROR_NOTE = "This is an internal error, unless the model mixes the samples of a batch. Please report it."


def compare_layers(
    simulator: Simulator, layers: list[Layer], source: SourceModelOutputs, inputs: list[Array]
) -> Counter[str]:
    """Return, by layer name, the number of integer outputs that differ because of the source model's float32 rounding.

    Raises Error for any other difference between the streamlined ``layers`` and ``source`` on ``inputs``.
    """
    network, source_map = simulator.network, source.source_map
    tensors = {port.tensor: x for port, x in zip(network.inputs, inputs, strict=True)}
    source_valued = set(tensors)  # the tensors that hold the source model's values, not the simulator's
    rounding_steps = Counter[str]()
    for index, (node, layer) in enumerate(zip(network.nodes, layers, strict=True)):
        operands = [tensors[tensor] for tensor in node.inputs]
        has_source_inputs = source_valued.issuperset(node.inputs)
        tensors[node.output] = actual = simulator.run_layer(index, operands)
        if (expected := source.get_tensor(node.output)) is None:
            if isinstance(layer.primitive, Rearrange) and has_source_inputs:
                source_valued.add(node.output)
            continue
        if node.output in source_map.rounded_tensors:
            _require_port_precision(node.name, actual, expected)
            continue
        if is_integer := isinstance(layer.output.type, Integer):
            expected = np.rint(expected)
        # Results after a NaN or an overflow depend on the runtime, so such rows are not compared.
        is_finite_row = np.logical_and.reduce([np.isfinite(x).all(1) for x in (expected, *operands)])[:, None]
        tolerance = 0 if is_integer else EQUALITY_TOLERANCE * np.abs(expected).max(1, keepdims=True)
        with np.errstate(invalid="ignore"):
            differs = ~(np.abs(actual - expected) <= tolerance) & is_finite_row
        if (rows := np.flatnonzero(differs.any(1))).size:
            row_operands = [x[rows] for x in operands]
            if isinstance(layer.primitive, ArgMax):
                is_mismatch = _find_argmax_mismatches(
                    layer.primitive, row_operands[0], actual[rows], expected[rows], has_source_inputs
                )
            else:
                lo, hi = compute_error_bounds(
                    layer, row_operands, source_map.rounding_error_bounds[index], has_source_inputs
                )
                is_mismatch = differs[rows] & _find_bound_violations(layer, actual[rows], expected[rows], lo, hi)
            if is_mismatch.any():
                row, element = np.argwhere(is_mismatch)[0]
                raise Error(
                    f"layer {node.name!r} differs from the source model in {is_mismatch.sum()} of {actual.size} "
                    f"values: element {element} is {actual[rows[row], element]:.7g}, expected "
                    f"{expected[rows[row], element]:.7g}. {INTERNAL_ERROR_NOTE}"
                )
            if is_integer:
                rounding_steps[node.name] += int(differs.sum())
        tensors[node.output] = np.where(is_finite_row, expected, actual).astype(actual.dtype)
        source_valued.add(node.output)
    # Every mapped tensor now has the source model's values, so this tests the output layouts and the unmapped layers.
    for port, expected in zip(network.outputs, source.outputs, strict=True):
        if not np.all(is_close(tensors[port.tensor], expected) | ~np.isfinite(expected).all(1, keepdims=True)):
            raise Error(f"output {port.name!r} differs from the source model's. {INTERNAL_ERROR_NOTE}")
    return rounding_steps


def _find_bound_violations(layer: Layer, actual: Array, expected: Array, lo: Array, hi: Array) -> Array:
    """Return a mask of the elements where ``actual`` or ``expected`` is outside [lo, hi]."""
    is_narrow_integer = isinstance(layer.output.type, Integer) and layer.output.type.bytes <= 2
    slack = 0 if is_narrow_integer else EQUALITY_TOLERANCE * np.abs(expected)
    is_actual_inside, is_expected_inside = ((lo - slack <= y) & (y <= hi + slack) for y in (actual, expected))
    return np.asarray(~(is_actual_inside & is_expected_inside) & (np.isfinite(lo + hi) | ~np.isfinite(actual)))


def _find_argmax_mismatches(argmax: ArgMax, x: Array, actual: Array, expected: Array, has_source_inputs: bool) -> Array:
    """Return a mask of the differing indices, except near-ties in an ``x`` that is not the source model's own."""
    candidates = x.reshape(len(x), -1, argmax.length).astype(np.float64)
    actual_values, expected_values = (
        np.take_along_axis(candidates, np.clip(indices, 0, argmax.length - 1).astype(np.intp)[..., None], 2)[..., 0]
        for indices in (actual, expected)
    )
    is_distinct = np.abs(actual_values - expected_values) > ARGMAX_TIE_TOLERANCE * np.abs(candidates).max(2)
    return np.asarray((actual != expected) & (has_source_inputs | is_distinct))


def _require_port_precision(layer_name: str, actual: Array, expected: Array) -> None:
    if not is_close(actual, expected).all():
        raise Error(
            f"layer {layer_name!r}: the output port's fixed-point format has an error of "
            f"{np.abs(actual - expected).max():.3g}, more than {FLOAT_TOLERANCE:g} of the largest value. Its range "
            "was proven for all inputs; give the preceding layer a narrower `format`."
        )


def compare_with_reference(simulator: Simulator, layers: list[Layer], inputs: list[Array]) -> None:
    """Raise Error unless each compiled layer equals the numpy reference of ``layers`` bit for bit on ``inputs``.

    This takes the role of ``compare_layers`` in fixed point, where the source model has no exact values to compare.
    """
    tensors = simulator.run_layers(inputs)
    for node, layer in zip(simulator.network.nodes, layers, strict=True):
        expected = run_layer(layer, [tensors[tensor] for tensor in node.inputs])[0]
        if not np.array_equal(tensors[node.output], expected, equal_nan=True):
            raise Error(
                f"layer {node.name!r} differs from the numpy reference. This is an internal error. Please report it."
            )
