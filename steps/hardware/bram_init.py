"""A block RAM's initial contents, as the parameters of its cell in a netlist."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

# A port width, and for each bit of each word in turn, its index in the initial contents.
BramLayout = tuple[int, Sequence[int]]


class BramFormat(NamedTuple):
    """How one type of block RAM cell stores its initial contents."""

    parameters: tuple[str, ...]  # least significant first
    parameter_bits: int
    list_layouts: Callable[[], Iterator[BramLayout]]  # one for each port width

    @property
    def bit_count(self) -> int:
        return len(self.parameters) * self.parameter_bits

    def read_contents(self, cell: Mapping[str, Any]) -> int:
        """Return the initial contents of ``cell``. Undefined bits read as 0."""
        digits = (cell["parameters"].get(name, "").zfill(self.parameter_bits) for name in reversed(self.parameters))
        return int("".join(digits).replace("x", "0"), 2)

    def write_contents(self, cell: Mapping[str, Any], contents: int) -> None:
        """Set the parameters of ``cell`` to the initial ``contents``."""
        mask = (1 << self.parameter_bits) - 1
        for index, name in enumerate(self.parameters):
            cell["parameters"][name] = f"{contents >> index * self.parameter_bits & mask:0{self.parameter_bits}b}"
