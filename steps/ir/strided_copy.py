"""Copies between tensors as loop nests. They can express any index table, and a regular one in a few integers."""

import numpy as np
from msgspec import Struct, field

from .arrays import Array


class Loop(Struct, frozen=True, array_like=True):
    """One level of a loop nest. Its strides are in elements."""

    trip_count: int
    source_stride: int
    target_stride: int


class StridedCopy(Struct, frozen=True):
    """Runs ``loops``, outermost first, from each pair of ``start_offsets``, and copies one element per iteration."""

    input_index: int = field(name="source")  # the layer input that is read
    start_offsets: Array = field(name="starts")  # [pair_count, 2]: the source offset and the target offset
    loops: tuple[Loop, ...]

    def compute_offsets(self) -> tuple[Array, Array]:
        """Return the source offset and the target offset of every copied element."""
        source_offsets, target_offsets = self.start_offsets.T.astype(np.intp)
        for loop in self.loops:
            iterations = np.arange(loop.trip_count)
            source_offsets = np.add.outer(source_offsets, iterations * loop.source_stride)
            target_offsets = np.add.outer(target_offsets, iterations * loop.target_stride)
        return source_offsets.ravel(), target_offsets.ravel()


def infer_strided_copy(input_index: int, source_offsets: Array, target_offsets: Array) -> StridedCopy:
    """Return a loop nest that copies element ``source_offsets[i]`` to ``target_offsets[i]``.

    Loops are inferred from the innermost outward. The offsets that remain irregular become start offsets.
    """
    loops: list[Loop] = []
    while len(source_offsets) > 1:
        source_stride = int(source_offsets[1] - source_offsets[0])
        target_stride = int(target_offsets[1] - target_offsets[0])
        is_stride_change = (np.diff(source_offsets) != source_stride) | (np.diff(target_offsets) != target_stride)
        trip_count = int(np.gcd.reduce(np.flatnonzero(is_stride_change) + 1, initial=len(source_offsets)))
        if trip_count == 1:
            break
        loops.insert(0, Loop(trip_count, source_stride, target_stride))
        source_offsets, target_offsets = source_offsets[::trip_count], target_offsets[::trip_count]
    return StridedCopy(input_index, np.stack([source_offsets, target_offsets], axis=1).astype(np.int32), tuple(loops))
