"""The microcontroller CPUs that firmware is compiled for."""

from typing import Literal

from msgspec import Struct

from .isa import Isa

CpuName = Literal["cortex-m0plus", "cortex-m4", "cortex-m4f", "cortex-m7", "cortex-m55", "rv32imc"]


class Cpu(Struct, frozen=True, kw_only=True):
    """A CPU's instruction set, and its names in the compilers and the emulator."""

    isa: Isa
    clang_flags: tuple[str, ...]
    zig_target: str  # this field and the next select the same CPU for zig's compiler runtime
    zig_cpu: str
    unicorn_model: str | None  # None if unicorn lacks the CPU, so that QEMU must emulate it

    @property
    def is_arm(self) -> bool:
        return self.zig_target.startswith("thumb")

    @property
    def has_fpu(self) -> bool:
        return self.zig_target.endswith("hf")


_DSP_ISA = Isa(lanes=1, accumulator_registers=6, microkernel="dsp", float_accumulator_registers=16)
CPUS: dict[CpuName, Cpu] = {
    "cortex-m0plus": Cpu(
        isa=Isa(lanes=1, accumulator_registers=4, microkernel="portable", float_accumulator_registers=4),
        clang_flags=("--target=thumbv6m-none-eabi", "-mcpu=cortex-m0plus"),
        zig_target="thumb-freestanding-eabi",
        zig_cpu="cortex_m0plus",
        unicorn_model="CORTEX_M0",
    ),
    "cortex-m4": Cpu(
        isa=_DSP_ISA,
        clang_flags=("--target=thumbv7em-none-eabi", "-mcpu=cortex-m4", "-mfpu=none"),
        zig_target="thumb-freestanding-eabi",
        zig_cpu="cortex_m4",
        unicorn_model="CORTEX_M4",
    ),
    "cortex-m4f": Cpu(
        isa=_DSP_ISA,
        clang_flags=("--target=thumbv7em-none-eabihf", "-mcpu=cortex-m4", "-mfpu=fpv4-sp-d16"),
        zig_target="thumb-freestanding-eabihf",
        zig_cpu="cortex_m4+vfp4d16sp",
        unicorn_model="CORTEX_M4",
    ),
    "cortex-m7": Cpu(  # some chips have a single-precision FPU, and no kernel needs double precision
        isa=_DSP_ISA,
        clang_flags=("--target=thumbv7em-none-eabihf", "-mcpu=cortex-m7", "-mfpu=fpv5-sp-d16"),
        zig_target="thumb-freestanding-eabihf",
        zig_cpu="cortex_m7+fp_armv8d16sp",
        unicorn_model="CORTEX_M7",
    ),
    "cortex-m55": Cpu(
        isa=Isa(lanes=4, accumulator_registers=4, microkernel="helium", float_accumulator_registers=4),
        clang_flags=("--target=thumbv8.1m.main-none-eabihf", "-mcpu=cortex-m55"),
        zig_target="thumb-freestanding-eabihf",
        zig_cpu="cortex_m55+mve_fp+fp_armv8d16",
        unicorn_model=None,
    ),
    "rv32imc": Cpu(
        isa=Isa(lanes=1, accumulator_registers=16, microkernel="portable", float_accumulator_registers=4),
        clang_flags=("--target=riscv32-unknown-elf", "-march=rv32imc", "-mabi=ilp32", "-msmall-data-limit=0"),
        zig_target="riscv32-freestanding-none",
        zig_cpu="generic_rv32+m+c",
        unicorn_model="RISCV32",
    ),
}
