"""Fixed-point formats, which a design declares or which calibration and range analysis choose."""

import re
from typing import NamedTuple

from ..errors import Error
from ..ir.functions import Op, create_op
from ..ir.types import Integer

_NOTATION = re.compile(r"ap_(u?)(?:fixed<(\d+),(-?\d+)(?:,(\w+))?(?:,(\w+))?(?:,0)?>|int<(\d+)>)", re.IGNORECASE)
# The offset to add before rounding, and the rounding function.
ROUNDING_MODES = {
    "AP_TRN": (0, "round_floor"),
    "AP_TRN_ZERO": (0, "round_down"),
    "AP_RND": (0.5, "round_floor"),
    "AP_RND_MIN_INF": (-0.5, "round_ceil"),
    "AP_RND_ZERO": (0, "round_half_down"),
    "AP_RND_INF": (0, "round_half_up"),
    "AP_RND_CONV": (0, "round_even"),
}
OVERFLOW_MODES = ("AP_WRAP", "AP_SAT", "AP_SAT_SYM")


class FixedPointFormat(NamedTuple):
    """Represents the real value ``scale * (code - zero_point)`` by a code of ``type``."""

    type: Integer
    scale: float
    rounding_offset: float = 0  # added before rounding
    rounding: str = "round_even"
    saturates: bool = False  # False: a value outside the range is reported as an error
    zero_point: float = 0
    integer_ops: tuple[Op, ...] | None = None  # compute the codes directly from the producer's integer accumulator

    @classmethod
    def from_notation(cls, text: str) -> FixedPointFormat:
        """Parse ``text`` in Vitis HLS's notation. AP_WRAP reports an overflow instead of wrapping around."""
        if not (match := _NOTATION.fullmatch("".join(text.split()))):
            raise Error(f"{text!r} is not a format such as ap_fixed<8,3>, ap_ufixed<8,0,AP_RND,AP_SAT> or ap_uint<8>.")
        unsigned, fixed_bits, fixed_integer_bits, rounding, overflow, int_bits = match.groups()
        bits, integer_bits = int(fixed_bits or int_bits), int(fixed_integer_bits or int_bits)
        rounding, overflow = (rounding or "AP_TRN").upper(), (overflow or "AP_WRAP").upper()
        if not 1 <= bits <= 32 or abs(integer_bits) > 64:
            raise Error(f"{text} must have a width of 1 to 32 bits, and -64 to 64 integer bits.")
        if rounding not in ROUNDING_MODES:
            raise Error(f"{text}: the rounding mode {rounding} is not one of {', '.join(ROUNDING_MODES)}.")
        if overflow not in OVERFLOW_MODES:
            raise Error(f"{text}: the overflow mode {overflow} is not one of {', '.join(OVERFLOW_MODES)}.")
        code_type = Integer.from_bits(bits, not unsigned, narrow=overflow == "AP_SAT_SYM" and not unsigned)
        return cls(code_type, 2.0 ** (integer_bits - bits), *ROUNDING_MODES[rounding], overflow != "AP_WRAP")

    @property
    def quantize_ops(self) -> tuple[Op, ...]:
        """The ops that convert real values to codes."""
        ops = [create_op("mul", 1 / self.scale)]
        if offset := self.rounding_offset + self.zero_point:
            ops.append(create_op("add", offset))
        ops.append(Op(self.rounding))
        if self.saturates:
            ops += [create_op("max", self.type.lo), create_op("min", self.type.hi)]
        return tuple(ops)

    @property
    def dequantize_ops(self) -> tuple[Op, ...]:
        """The ops that convert codes to real values."""
        multiply = create_op("mul", self.scale)
        return (create_op("add", -self.zero_point), multiply) if self.zero_point else (multiply,)

    def compute_union(self, other: FixedPointFormat) -> FixedPointFormat:
        """Return a format that represents every value of this format and of ``other``."""
        scale = min(self.scale, other.scale)
        first, second = (x.type.multiply_range(Integer(0, int(x.scale / scale))) for x in (self, other))
        return self._replace(type=first.union_range(second), scale=scale, saturates=self.saturates and other.saturates)
