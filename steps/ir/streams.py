"""How a tensor is transferred over an AXI4-Stream, and the streams at a core's ports."""

from msgspec import Struct

from .types import Integer


class Stream(Struct, frozen=True):
    """Transfers each sample's ``size`` elements in beats of ``lanes`` elements."""

    type: Integer
    size: int
    lanes: int

    @property
    def bits(self) -> int:
        """The number of data bits per beat."""
        return self.lanes * self.type.bits

    @property
    def beats(self) -> int:
        """The number of beats per sample."""
        return self.size // self.lanes

    @property
    def beat_bytes(self) -> int:
        """The number of bytes per beat at a core's port, where AXI4-Stream requires a multiple of 8 bits."""
        return -(-self.bits // 8)

    @property
    def beat_words(self) -> int:
        """The number of 64-bit words per beat on a DMA stream."""
        return -(-self.bits // 64)


class Ports(Struct, frozen=True):
    """The stream at each port of a core."""

    inputs: tuple[Stream, ...]
    outputs: tuple[Stream, ...]
