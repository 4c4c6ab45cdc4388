"""Element types and tensor types. Ranges are Python integers, so that range analysis cannot overflow."""

from __future__ import annotations

from typing import ClassVar

from msgspec import Struct

MAX_BITS = 63  # of any integer type, so that an int64 can hold a threshold just beyond its range
MAX_ELEMENTS = 2**26  # per sample of a tensor
MAX_CONSTANT_ELEMENTS = 2**28


class Float(Struct, frozen=True, tag=True):
    """The IEEE 754 single-precision type."""

    dtype: ClassVar[str] = "float32"
    bytes: ClassVar[int] = 4

    def __str__(self) -> str:
        return "float32"


class Integer(Struct, frozen=True, tag=True, omit_defaults=True):
    """The integers from ``lo`` to ``hi``, inclusive."""

    lo: int
    hi: int
    bipolar: bool = False  # only -1 and +1, encoded in one bit

    @classmethod
    def from_bits(cls, bits: int, signed: bool, narrow: bool = False) -> Integer:
        """Return the range of a ``bits``-bit integer. ``narrow`` excludes the value with the largest magnitude."""
        excluded_count = 1 if narrow else 0
        if signed:
            return cls(-(2 ** (bits - 1)) + excluded_count, 2 ** (bits - 1) - 1)
        return cls(0, 2**bits - 1 - excluded_count)

    @property
    def signed(self) -> bool:
        return self.lo < 0

    @property
    def signed_bits(self) -> int:
        """The width in two's complement, which includes a sign bit even for an unsigned type."""
        return max(max(self.hi, 0).bit_length(), max(-self.lo - 1, 0).bit_length()) + 1

    @property
    def bits(self) -> int:
        """The width of the narrowest encoding."""
        if self.bipolar:
            return 1
        return self.signed_bits if self.signed else max(self.signed_bits - 1, 1)

    @property
    def stride(self) -> int:
        """The difference between consecutive values."""
        return 2 if self.bipolar else 1

    @property
    def level_count(self) -> int:
        return (self.hi - self.lo) // self.stride + 1

    @property
    def magnitude(self) -> int:
        """The largest absolute value."""
        return max(-self.lo, self.hi)

    @property
    def dtype(self) -> str:
        """The name of the narrowest numpy dtype that stores the range. Above 16 bits it is always signed."""
        if self.bits <= 16:
            return f"{'int' if self.signed else 'uint'}{8 if self.bits <= 8 else 16}"
        return "int32" if self.signed_bits <= 32 else "int64"

    @property
    def bytes(self) -> int:
        """The size of ``dtype``."""
        return int(self.dtype.lstrip("uint")) // 8

    def union_range(self, other: Integer) -> Integer:
        """Return the smallest range that contains this one and ``other``."""
        return Integer(min(self.lo, other.lo), max(self.hi, other.hi), self.bipolar and other.bipolar)

    def contains(self, other: Integer) -> bool:
        """Return whether every value of ``other`` is a value of this type."""
        return self.union_range(other) == self

    def multiply_range(self, other: Integer) -> Integer:
        """Return the range of the product of a value of this type and a value of ``other``."""
        products = [a * b for a in (self.lo, self.hi) for b in (other.lo, other.hi)]
        return Integer(min(products), max(products))

    def accumulate_range(self, count: int) -> Integer:
        """Return the range of a sum of at most ``count`` values, which includes every partial sum."""
        return Integer(min(self.lo, 0) * count, max(self.hi, 0) * count)

    def __str__(self) -> str:
        return "bipolar" if self.bipolar else f"{'int' if self.signed else 'uint'}{self.bits}"


ElementType = Integer | Float
FLOAT = Float()
BIPOLAR = Integer(-1, 1, bipolar=True)
ZERO = Integer(0, 0)


class Tensor(Struct, frozen=True):
    """The type of one sample of a tensor: ``size`` elements, flattened with channels last."""

    size: int
    type: ElementType

    @property
    def bytes(self) -> int:
        return self.size * self.type.bytes
