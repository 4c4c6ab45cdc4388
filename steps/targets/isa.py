"""The instruction sets that C++ is generated for, and detection of those that the host supports."""

import os
from functools import cache
from pathlib import Path
from typing import Literal

from msgspec import Struct

from ..errors import Error


class Isa(Struct, frozen=True):
    """The properties of an instruction set that determine a layer's loop structure and weight layout."""

    lanes: int  # 32-bit elements per vector
    accumulator_registers: int  # the vectors that a register tile may occupy
    int8_dot_input_dtype: str | None = None  # the input type of the dot-product instruction for int8 weights, if any
    int8_dot_pair_limit: int | None = None  # that instruction saturates a sum of two adjacent products at this value
    has_int16_dot: bool = False
    has_popcount: bool = False
    microkernel: Literal["portable", "dsp", "helium"] | None = None  # None for a host
    float_accumulator_registers: int = 0  # replaces accumulator_registers for float layers on a microcontroller


class HostTarget(Struct, frozen=True):
    """An instruction set for the C simulation, with its clang flags and the /proc/cpuinfo features that it needs."""

    isa: Isa
    flags: tuple[str, ...]
    required_features: tuple[str, ...] = ()


_AVX2_FEATURES = ("avx2", "fma")
_AVX512_FEATURES = (*_AVX2_FEATURES, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni")
_AVX512_FLAGS = ("--target=x86_64-linux-gnu", "-march=x86-64-v4", "-mavx512vnni", "-mprefer-vector-width=512")
# By architecture and then by the value of the `isa` setting, fastest first.
HOST_TARGETS: dict[str, dict[str, HostTarget]] = {
    "x86_64": {
        "avx512vbmi": HostTarget(
            Isa(
                lanes=16, accumulator_registers=24, int8_dot_input_dtype="uint8", has_int16_dot=True, has_popcount=True
            ),
            (*_AVX512_FLAGS, "-mavx512vbmi", "-mavx512vpopcntdq"),
            (*_AVX512_FEATURES, "avx512vbmi", "avx512_vpopcntdq"),
        ),
        "avx512vnni": HostTarget(
            Isa(lanes=16, accumulator_registers=24, int8_dot_input_dtype="uint8", has_int16_dot=True),
            _AVX512_FLAGS,
            _AVX512_FEATURES,
        ),
        "avx2": HostTarget(
            Isa(
                lanes=8,
                accumulator_registers=12,
                int8_dot_input_dtype="uint8",
                int8_dot_pair_limit=2**15 - 1,
                has_int16_dot=True,
            ),
            ("--target=x86_64-linux-gnu", "-march=x86-64-v3"),
            _AVX2_FEATURES,
        ),
        "portable": HostTarget(Isa(lanes=4, accumulator_registers=8), ("--target=x86_64-linux-gnu", "-march=x86-64")),
    },
    "aarch64": {
        "neon": HostTarget(
            Isa(lanes=4, accumulator_registers=24, int8_dot_input_dtype="int8"),
            ("--target=aarch64-linux-gnu", "-march=armv8.2-a+dotprod"),
            ("asimddp",),
        ),
        "portable": HostTarget(
            Isa(lanes=4, accumulator_registers=24), ("--target=aarch64-linux-gnu", "-march=armv8-a")
        ),
    },
}


@cache
def detect_host_targets() -> dict[str, HostTarget]:
    """Return the targets that this host's CPU supports, by name, fastest first."""
    system = os.uname()
    if system.sysname != "Linux" or system.machine not in HOST_TARGETS:
        raise Error(
            f"bitkiln requires Linux on x86-64 or AArch64, but this host is {system.sysname} on {system.machine}."
        )
    with Path("/proc/cpuinfo").open() as lines:
        features = next((set(line.split()) for line in lines if line.startswith(("flags", "Features"))), set[str]())
    targets = HOST_TARGETS[system.machine]
    return {name: target for name, target in targets.items() if features.issuperset(target.required_features)}


def get_host_architecture() -> str:
    """Return the host's architecture as ``uname -m`` prints it."""
    return os.uname().machine


def select_host_target(name: str | None) -> HostTarget:
    """Return the supported target ``name``, or the fastest one if ``name`` is None."""
    targets = detect_host_targets()
    if name is None:
        return next(iter(targets.values()))
    if name not in targets:
        raise Error(f"isa: this host's CPU does not support {name}. Choose from: {', '.join(targets)}.")
    return targets[name]
