"""Finds the inputs at which an op sequence's output changes, by bisection over the sequence itself.

Evaluating the actual ops handles ties, every rounding mode, and negative or zero scales without special cases.
Arrays are [point_count, channels].
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ..ir.activations import Lookup, OpSequence, PiecewiseConstant, Threshold
from ..ir.arrays import Array, find_first_true
from ..ir.functions import FUNCTIONS, Op, evaluate_ops
from ..ir.types import Integer


@dataclass(frozen=True)
class Quantizer:
    """An op sequence as a function from ``input_type`` to ``output_type``."""

    op_sequence: OpSequence
    input_type: Integer
    output_type: Integer

    def __call__(self, x: Array, float_dtype: type = np.float64) -> Array:
        lo, hi = self.output_type.lo, self.output_type.hi
        y = evaluate_ops(self.op_sequence.ops, x.astype(float_dtype)).astype(np.float64)
        return np.clip(np.nan_to_num(y, nan=lo), lo, hi).astype(np.int64)

    def build_table(self, float_dtype: type = np.float64, shift: int = 0) -> Lookup:
        """Return a table with one entry per ``2**shift`` inputs, evaluated in ``float_dtype``."""
        entry_count = ((self.input_type.hi - self.input_type.lo) >> shift) + 1
        if shift > 0:
            entry_count += 1  # interpolation also reads the entry after the last input's
        points = self.input_type.lo + (np.arange(entry_count) << shift)
        table = self(np.repeat(points[:, None], self.op_sequence.period, axis=1), float_dtype)
        return Lookup(table.T.astype(self.output_type.dtype), shift)

    def get_input_bounds(self) -> tuple[Array, Array]:
        """Return the inclusive start and the exclusive stop of the input range, for each channel."""
        shape = 1, self.op_sequence.period
        return np.full(shape, self.input_type.lo), np.full(shape, self.input_type.hi + 1)

    @property
    def threshold_dtype(self) -> str:
        return "int32" if Integer(self.input_type.lo, self.input_type.hi + 1).signed_bits <= 32 else "int64"


def _find_transitions(quantizer: Quantizer, start: Array, stop: Array) -> tuple[Array, Array]:
    """Return the thresholds of ``quantizer`` on the monotonic interval [start, stop), and whether it descends there.

    Threshold ``i`` is the first input whose output is at least ``i + 1`` levels from the output type's minimum, or
    from its maximum in a descending channel.
    """
    output_type = quantizer.output_type
    is_descending = quantizer(stop - 1) < quantizer(start)
    distances = np.arange(1, output_type.level_count)[:, None] * output_type.stride

    def has_reached_level(x: Array) -> Array:
        y = quantizer(x)
        return np.asarray(np.where(is_descending, output_type.hi - y, y - output_type.lo) >= distances)

    start, stop, _ = np.broadcast_arrays(start, stop, distances)
    return find_first_true(has_reached_level, start, stop), is_descending


def find_thresholds(quantizer: Quantizer) -> Threshold:
    """Return the exact Threshold activation for a ``quantizer`` that is monotonic in every channel."""
    thresholds, is_descending = _find_transitions(quantizer, *quantizer.get_input_bounds())
    return Threshold(thresholds.T.astype(quantizer.threshold_dtype), is_descending[0])


def _find_crossing(ops: tuple[Op, ...], value: float, start: Array, stop: Array) -> Array:
    """Return the first input in [start, stop) at which the monotonic ``ops`` cross ``value``, or else ``stop``."""

    def is_at_least_value(x: Array) -> Array:
        return np.asarray(evaluate_ops(ops, x.astype(np.float64)) >= value)

    return find_first_true(lambda x: np.asarray(is_at_least_value(x) != is_at_least_value(start)), start, stop)


def find_monotonic_edges(quantizer: Quantizer) -> list[Array]:
    """Return the inputs between which ``quantizer`` is monotonic. Each turning point may split every interval."""
    ops, edges = quantizer.op_sequence.ops, list(quantizer.get_input_bounds())
    for index, op in enumerate(ops):
        for turning_point in FUNCTIONS[op.function].turning_points:
            split_edges = [edges[0]]
            for start, stop in pairwise(edges):
                split_edges += [_find_crossing(ops[:index], turning_point, start, stop), stop]
            edges = split_edges
    return edges


def find_piecewise_constant(quantizer: Quantizer) -> PiecewiseConstant:
    """Return the exact PiecewiseConstant activation for ``quantizer``, which need not be monotonic."""
    edges = find_monotonic_edges(quantizer)
    transitions = [_find_transitions(quantizer, start, stop)[0] for start, stop in pairwise(edges)]
    points = np.concatenate([*transitions, *edges[1:-1]])
    padding_count = 2 ** len(points).bit_length() - 1 - len(points)
    thresholds = np.sort(np.concatenate([points, np.repeat(edges[-1], padding_count, axis=0)]), axis=0)
    values = quantizer(np.minimum(np.concatenate([edges[0], thresholds]), quantizer.input_type.hi))
    return PiecewiseConstant(
        thresholds.T.astype(quantizer.threshold_dtype), values.T.astype(quantizer.output_type.dtype)
    )
