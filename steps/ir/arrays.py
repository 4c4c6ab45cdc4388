"""Serialization of structures that contain numpy arrays, and array utilities.

A structure is stored as JSON, in which each array is a descriptor, and a binary file with the arrays' values.
"""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
import numpy as np

from ..artifact import ArrayArtifact

if TYPE_CHECKING:
    Array = np.ndarray[Any, Any]
else:
    Array = np.ndarray  # not subscriptable in the numpy 1.21 of PYNQ boards
T = TypeVar("T")


def write_arrays(artifact: ArrayArtifact[T], value: T, prefix: str = "") -> dict[str, bytes]:
    """Return the two files that store ``value``, to be merged into a step's outputs."""
    chunks: list[bytes | memoryview] = []
    next_offset = 0

    def append_array(array: Array) -> object:
        nonlocal next_offset
        descriptor = {"dtype": array.dtype.name, "shape": array.shape, "offset": next_offset}
        padding = bytes(-array.nbytes % 8)
        chunks.extend([np.ascontiguousarray(array).data, padding])  # not copied: a dataset can take gigabytes
        next_offset += array.nbytes + len(padding)
        return descriptor

    structure = msgspec.json.encode(value, enc_hook=append_array)
    return artifact.structure.write(structure + b"\n", prefix) | artifact.values.write(b"".join(chunks), prefix)


def read_arrays(artifact: ArrayArtifact[T], value_type: type[T], files: Mapping[str, bytes], prefix: str = "") -> T:
    """Return the stored value. Without the values file all arrays are zero, for steps that depend only on structure."""
    values = artifact.values.read_optional(files, prefix)

    def load_array(_: type, descriptor: dict[str, Any]) -> Array:
        dtype, shape = descriptor["dtype"], descriptor["shape"]
        if values is None:
            return np.broadcast_to(np.zeros((), dtype), shape)
        return np.frombuffer(values, dtype, math.prod(shape), descriptor["offset"]).reshape(shape)

    return msgspec.json.decode(artifact.structure.read(files, prefix), type=value_type, dec_hook=load_array)


def find_shortest_period(values: Array) -> int:
    """Return the smallest divisor of ``len(values)`` that is a period of the one-dimensional array ``values``."""
    size = len(values)
    candidates = (period for period in list_divisors(size)[:-1] if values[period] == values[0])
    return next((period for period in candidates if np.array_equal(values[period:], values[:-period])), size)


def list_divisors(number: int) -> list[int]:
    """Return the divisors of ``number`` in ascending order."""
    small_divisors = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small_divisors, *(number // divisor for divisor in small_divisors)})


def find_first_true(predicate: Callable[[Array], Array], start: Array, stop: Array) -> Array:
    """Return, per element, the smallest x in [start, stop) that satisfies ``predicate``, or ``stop`` if none does.

    The search is a bisection, so ``predicate`` must stay true for all larger x in the interval.
    """
    while (is_active := start < stop).any():
        middle = start + (stop - start) // 2
        is_true = predicate(middle)
        start, stop = np.where(is_active & ~is_true, middle + 1, start), np.where(is_active & is_true, middle, stop)
    return start
