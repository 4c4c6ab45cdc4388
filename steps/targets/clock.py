"""Chooses the clock that a board generates for a target frequency."""

from msgspec import Struct

from ..config.board import AmdFpga, AnyFpga
from ..errors import Error

MAX_EXCESS = 1.05  # the ratio by which the clock may exceed the target
MAX_BAUD_ERROR = 0.02
MIN_CYCLES_PER_BIT = 8


class Clock(Struct, frozen=True):
    """The core's clock, and how it is derived from the board's oscillator."""

    input_mhz: float
    mhz: float
    pll: dict[str, int] | None = None  # the parameters of the PLL primitive, if one is used


def choose_clock(board: AnyFpga, target_mhz: float | None) -> Clock:
    """Return the slowest clock of at least ``target_mhz`` that ``board`` can generate, or by default its oscillator."""
    if isinstance(board, AmdFpga):  # Vivado chooses the dividers
        return Clock(board.clock_mhz, target_mhz or board.clock_mhz)
    clock = Clock(board.clock_mhz, board.clock_mhz)
    if target_mhz is not None and target_mhz != board.clock_mhz:
        clocks = [clock, *board.family.list_pll_clocks(board.device, board.clock_mhz)]
        candidates = [each for each in clocks if target_mhz <= each.mhz * (1 + 1e-9) <= target_mhz * MAX_EXCESS]
        if not candidates:
            nearest = min(clocks, key=lambda each: abs(each.mhz - target_mhz))
            raise Error(
                f"target.clock_mhz: the board's PLL cannot generate {target_mhz:g} MHz. The nearest is {nearest.mhz:g}."
            )
        clock = min(candidates, key=lambda each: round(each.mhz, 6))
    cycles_per_bit = clock.mhz * 1e6 / board.baud
    if cycles_per_bit < MIN_CYCLES_PER_BIT or abs(round(cycles_per_bit) / cycles_per_bit - 1) > MAX_BAUD_ERROR:
        raise Error(
            f"a clock of {clock.mhz:g} MHz cannot be divided to the board's {board.baud} baud within "
            f"{MAX_BAUD_ERROR:.0%}. Lower `baud`, or raise `target.clock_mhz`."
        )
    return clock
