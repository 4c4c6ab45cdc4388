"""The builder of a layer's translation unit: its kernel's compile-time parameters, and the data that they index."""

from dataclasses import dataclass, field

import numpy as np

from ...ir.arrays import Array
from ...ir.types import ElementType, Integer
from ...targets.isa import Isa

INT8, INT16 = Integer.from_bits(8, signed=True), Integer.from_bits(16, signed=True)
SCRATCH_ALIGNMENT = 8
MAX_STEP_UNROLL = 8


def divide_rounding_up(dividend: int, divisor: int) -> int:
    """Return the ceiling of ``dividend / divisor``."""
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    """Return the smallest multiple of ``multiple`` that is at least ``value``."""
    return divide_rounding_up(value, multiple) * multiple


def to_c_type(dtype: str) -> str:
    """Return the C type that corresponds to the numpy ``dtype``."""
    return "float" if dtype == "float32" else f"{dtype}_t"


def get_lane_dtype(element_type: ElementType) -> str:
    """Return the dtype in which kernels compute values of ``element_type``.

    It also represents the type's maximum plus 1, which a threshold may equal.
    """
    if not isinstance(element_type, Integer):
        return "float32"
    return "int32" if Integer(element_type.lo, element_type.hi + 1).signed_bits <= 32 else "int64"


def choose_step_unroll(step_count: int, tile_size: int, max_multiply_adds: int) -> int:
    """Return the unroll factor for register_tile.h's loop over ``step_count`` steps, which it divides.

    A step has ``tile_size`` multiply-adds, and an unrolled loop body at most ``max_multiply_adds``.
    """
    max_factor = min(max_multiply_adds // tile_size, MAX_STEP_UNROLL)
    return max((factor for factor in range(1, max_factor + 1) if step_count % factor == 0), default=1)


@dataclass
class TranslationUnit:
    """The members of the ``Layer`` struct in templates/cpp/layer.cpp.j2, and the layer's data and memory needs."""

    isa: Isa
    period: int  # every per-channel constant is tiled to this length
    kernel: str = ""
    headers: list[str] = field(default_factory=list)  # file names without ".h"
    type_aliases: dict[str, str] = field(default_factory=dict)
    template_aliases: dict[str, str] = field(default_factory=dict)
    constants: dict[str, int | str] = field(default_factory=dict)
    scratch_bytes: int = 0  # per sample
    # memory_planner.KernelMemoryRequirements defines these two fields.
    overlap_offsets: list[int] = field(default_factory=list)
    is_pinned: bool = False
    data: bytearray = field(default_factory=bytearray)

    def select_kernel(self, kernel: str) -> None:
        """Make the layer call ``bk::run_KERNEL``, which ``KERNEL.h`` defines."""
        self.kernel = kernel
        self.headers.append(kernel)

    def define_constants(self, **constants: int | str) -> None:
        """Define a C++ constant for each keyword: ``group_outputs=4`` becomes ``kGroupOutputs = 4``."""
        for name, value in constants.items():
            self.constants["k" + "".join(word.capitalize() for word in name.split("_"))] = value

    def allocate_scratch(self, byte_count: int) -> int:
        """Reserve ``byte_count`` bytes of scratch memory, and return their offset."""
        offset = self.scratch_bytes
        self.scratch_bytes += round_up(byte_count, SCRATCH_ALIGNMENT)
        return offset

    def append_array(self, array: Array, dtype: str) -> int:
        """Append ``array`` as ``dtype`` to the layer's data at a vector-aligned offset, and return that offset."""
        self.data += bytes(-len(self.data) % max(4 * self.isa.lanes, 8))
        offset = len(self.data)
        self.data += np.ascontiguousarray(array, dtype).data.cast("B")
        return offset

    def append_channel_rows(self, rows: Array, dtype: str) -> int:
        """Append ``rows`` of per-channel values in the layout of ``bk::ChannelConstants``, and return their offset."""
        rows = np.atleast_2d(rows)
        row_length = round_up(self.period + self.isa.lanes - 1, self.isa.lanes)
        return self.append_array(rows[:, np.arange(row_length) % rows.shape[1]], dtype)
