"""Activations, which map a primitive's accumulator to the layer's output.

Streamlining produces an OpSequence. The thresholds stage lowers each sequence from integers to integers to one of the
other classes. Their arrays have one row per channel: element ``i`` of a tensor uses row ``i % period``.
"""

from typing import Literal

from msgspec import Struct, field

from .arrays import Array
from .functions import ROUNDING_FUNCTIONS, Op, compute_period


class OpSequence(Struct, frozen=True, tag="Chain"):
    """Applies ``ops`` in order, in float32. An empty sequence is the identity."""

    ops: tuple[Op, ...] = ()

    @property
    def period(self) -> int:
        return compute_period(self.ops)

    def is_affine_quantizer(self) -> bool:
        """Return whether ``ops`` are affine ops and clamps, then one rounding, then only offsets and clamps."""
        rounding_index = next((i for i, op in enumerate(self.ops) if op.function in ROUNDING_FUNCTIONS), None)
        return (
            rounding_index is not None
            and all(op.is_affine_or_clamp for op in self.ops[:rounding_index])
            and all(op.function in ("add", "max", "min") for op in self.ops[rounding_index + 1 :])
        )


class Threshold(Struct, frozen=True, tag=True):
    """Counts the thresholds that are at most ``x``.

    The output is that many levels above the output type's minimum, or below its maximum where ``is_descending``.
    """

    thresholds: Array  # [period, level_count - 1], ascending
    is_descending: Array = field(name="descending")  # [period]

    @property
    def period(self) -> int:
        return len(self.thresholds)


class PiecewiseConstant(Struct, frozen=True, tag="Staircase"):
    """Computes ``values[i]``, where ``i`` is the number of thresholds that are at most ``x``.

    It replaces Threshold for outputs with many levels, and for functions that are not monotonic.
    """

    thresholds: Array  # [period, 2**n - 1], ascending
    values: Array  # [period, 2**n]

    @property
    def period(self) -> int:
        return len(self.thresholds)


class Requantize32(Struct, frozen=True):
    """Computes a Requantize to int8 in 32-bit operations, which are much faster on a microcontroller::

    h = (x + bias) * multiplier + 2**30 >> 31
    y = clamp(((h - (h < 0) >> shift) + 2 * offset + 1) >> 1, lo, hi)
    """

    bias: Array
    multiplier: Array  # at least 2**30
    shift: Array
    limits: Array  # [2 * offset + 1, lo, hi], shared by all channels
    has_relu: bool = field(name="rectifies")  # every output with h < 0 is clamped
    has_clamp: bool = field(name="clamps")  # [lo, hi] is narrower than int8


CorrectionCondition = Literal["never", "odd", "negative", "not_negative"]


class Requantize(Struct, frozen=True, tag=True):
    """Scales by an integer multiplication and a shift::

    t = (x * multiplier >> pre_shift) + bias
    t += rounding_correction if t >> shift satisfies condition
    y = clamp((t >> shift) + offset, lo, hi)

    The shift rounds down; ``bias`` and ``rounding_correction`` convert that to any other rounding mode.
    """

    condition: CorrectionCondition
    pre_shift: int = field(name="dropped")  # keeps the product within 64 bits
    multiplier: Array
    bias: Array
    rounding_correction: Array = field(name="nudge")
    shift: Array
    offset: Array
    lo: Array
    hi: Array
    int32_form: Requantize32 | None = field(default=None, name="in_words")

    @property
    def period(self) -> int:
        return len(self.multiplier)


class Lookup(Struct, frozen=True, tag=True):
    """Interpolates linearly in a table that covers the input range with one entry per ``2**shift`` inputs."""

    table: Array  # [period, entry_count]
    shift: int

    @property
    def period(self) -> int:
        return len(self.table)


class Segments(Struct, frozen=True, tag=True):
    """Computes ``slopes[i] * x + intercepts[i] >> shift``, where ``i`` counts the thresholds that are at most ``x``.

    The product and the intercept may overflow 64 bits; their sum does not, so wrapping arithmetic is exact.
    """

    thresholds: Array  # [period, 2**n - 1], ascending
    slopes: Array  # [period, 2**n]
    intercepts: Array
    shift: int

    @property
    def period(self) -> int:
        return len(self.thresholds)


class Bias(Struct, frozen=True, tag=True):
    """Computes ``(x << shift) + bias``, which adds an output's bias with a single adder."""

    bias: Array  # [period]
    shift: int

    @property
    def period(self) -> int:
        return len(self.bias)


SearchActivation = Threshold | PiecewiseConstant | Segments  # these start with a binary search in `thresholds`
Activation = OpSequence | SearchActivation | Requantize | Lookup | Bias
