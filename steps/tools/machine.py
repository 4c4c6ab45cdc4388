"""The debugger-style interface of an emulated CPU, and its implementation with unicorn."""

from collections import defaultdict
from typing import Any, Literal, Protocol

import unicorn
from unicorn import arm_const, riscv_const

from ..errors import Error
from .elf import ElfImage

Register = Literal["argument", "stack", "link", "pc"]  # "argument" holds the first argument and the return value
PAGE_BYTES = 0x1000
ARM_SYSTEM_CONTROL_SPACE = 0xE000E000
ARM_REGISTERS: dict[Register, int] = {
    "argument": arm_const.UC_ARM_REG_R0,
    "stack": arm_const.UC_ARM_REG_SP,
    "link": arm_const.UC_ARM_REG_LR,
    "pc": arm_const.UC_ARM_REG_PC,
}
RISCV_REGISTERS: dict[Register, int] = {
    "argument": riscv_const.UC_RISCV_REG_A0,
    "stack": riscv_const.UC_RISCV_REG_SP,
    "link": riscv_const.UC_RISCV_REG_RA,
    "pc": riscv_const.UC_RISCV_REG_PC,
}


class Machine(Protocol):
    """An emulated CPU with a loaded image. It is halted except during ``run_until``."""

    def read_memory(self, address: int, byte_count: int) -> bytes:
        """Return ``byte_count`` bytes starting at ``address``."""

    def write_memory(self, address: int, content: bytes) -> None:
        """Store ``content`` starting at ``address``."""

    def read_register(self, register: Register) -> int:
        """Return the value of ``register``."""

    def write_register(self, register: Register, value: int) -> None:
        """Set ``register`` to ``value``."""

    def run_until(self, start_address: int, stop_address: int) -> None:
        """Execute from ``start_address`` until the program counter is ``stop_address``. Raise Error on a fault."""

    def count_instructions(self) -> int:
        """Return a running count of executed instructions. Only differences between two counts are meaningful."""

    def close(self) -> None:
        """Release the emulator's resources."""


def create_fault_error(address: int, reason: object) -> Error:
    """Return the error for a CPU fault at the instruction ``address``."""
    return Error(f"internal error: the firmware faulted at address {address:#x}: {reason}. Please report it.")


class UnicornMachine:
    """A ``Machine`` that runs in this process. ``model`` is "RISCV32" or an Arm CPU such as "CORTEX_M4"."""

    def __init__(self, image: ElfImage, model: str, ram_origin: int, ram_bytes: int) -> None:
        self._is_arm = model != "RISCV32"
        self._block_counts: defaultdict[tuple[int, int], int] | None = None  # by a basic block's address and size
        self._instruction_count = 0
        regions = [(image.flash_origin, len(image.flash)), (ram_origin, ram_bytes)]
        if self._is_arm:
            self.engine = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB | unicorn.UC_MODE_MCLASS)
            self.engine.ctl_set_cpu_model(getattr(arm_const, f"UC_CPU_ARM_{model}"))
            self._registers = ARM_REGISTERS
            regions.append((ARM_SYSTEM_CONTROL_SPACE, PAGE_BYTES))
        else:
            self.engine = unicorn.Uc(unicorn.UC_ARCH_RISCV, unicorn.UC_MODE_RISCV32)
            self._registers = RISCV_REGISTERS
        mapped_end = 0
        for origin, size in sorted(regions):  # flash and RAM may share a page, which can be mapped only once
            start = max(origin - origin % PAGE_BYTES, mapped_end)
            mapped_end = max(origin + size + -(origin + size) % PAGE_BYTES, mapped_end)
            if start < mapped_end:
                self.engine.mem_map(start, mapped_end - start)
        self.write_memory(image.flash_origin, image.flash)

    def read_memory(self, address: int, byte_count: int) -> bytes:
        return bytes(self.engine.mem_read(address, byte_count))

    def write_memory(self, address: int, content: bytes) -> None:
        self.engine.mem_write(address, content)

    def read_register(self, register: Register) -> int:
        return int(self.engine.reg_read(self._registers[register]))

    def write_register(self, register: Register, value: int) -> None:
        self.engine.reg_write(self._registers[register], value)

    def run_until(self, start_address: int, stop_address: int) -> None:
        # A basic block that is already translated would run past the stop address.
        self.engine.ctl_remove_cache(stop_address, stop_address + 1)
        thumb_bit = 1 if self._is_arm else 0
        try:
            self.engine.emu_start(start_address | thumb_bit, stop_address)
        except unicorn.UcError as error:
            raise create_fault_error(self.read_register("pc"), error) from None

    def count_instructions(self) -> int:
        """Return the number of instructions executed since the first call, which installs the slow counting hook.

        The hook counts basic blocks, because unicorn's per-instruction hook misses some instructions.
        """
        if self._block_counts is None:
            block_counts = self._block_counts = defaultdict(int)

            def record_block(_engine: Any, address: int, size: int, _user_data: Any) -> None:
                block_counts[address, size] += 1

            self.engine.hook_add(unicorn.UC_HOOK_BLOCK, record_block)
            self.engine.ctl_flush_tb()
        for (address, size), execution_count in self._block_counts.items():
            self._instruction_count += execution_count * self._count_block_instructions(address, size)
        self._block_counts.clear()
        return self._instruction_count

    def _count_block_instructions(self, address: int, size: int) -> int:
        code, offset, count = self.read_memory(address, size), 0, 0
        while offset < size:
            is_32_bit = code[offset + 1] >= 0xE8 if self._is_arm else code[offset] & 3 == 3
            offset += 4 if is_32_bit else 2
            count += 1
        return count

    def close(self) -> None:
        pass
