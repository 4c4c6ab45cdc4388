"""Compiles the Vitis HLS project's own sources and testbench for the host, and runs samples through that."""

from collections.abc import Sequence

import numpy as np

from ..engine.files import Files
from ..engine.resources import find_package_directory
from ..engine.sandbox import create_sandbox
from ..hardware.artifacts import STREAMS
from ..ir.arrays import Array
from ..runtime.bit_packing import encode_elements, from_hex, to_hex, unpack_stream
from ..tools.zig import run_zig
from .artifacts import HLS_TESTBENCH

# These two headers declare std::complex themselves, which libc++ does not allow. Nothing here needs them.
NO_COMPLEX_FLAGS = ("-D__AP_INT_SPECIAL_H__", "-D__AP_FIXED_SPECIAL_H__")


def build_testbench(files: Files, flags: tuple[str, ...]) -> Files:
    """Compile the project in ``files`` into a host program."""
    headers = find_package_directory("hls4ml") / "templates/vivado/ap_types"
    with create_sandbox(files) as sandbox:
        sandbox.write_files({"all.cpp": b'#include "core.cpp"\n#include "testbench.cpp"\n'})
        options = *flags, "-std=c++14", "-s", "-w", *NO_COMPLEX_FLAGS, "-isystem", str(headers)
        run_zig(sandbox, "c++", *options, "all.cpp", "-o", HLS_TESTBENCH.name)
        return HLS_TESTBENCH.write(sandbox.read_file(HLS_TESTBENCH.name))


class HlsSimulator:
    """Runs samples through the compiled testbench. A call returns the outputs, and whether a layer saturated."""

    def __init__(self, files: Files) -> None:
        self._ports = STREAMS.read(files)
        self._program = HLS_TESTBENCH.read(files)

    def __call__(self, inputs: Sequence[Array]) -> tuple[list[Array], bool]:
        ports = self._ports
        if not len(inputs[0]):
            return [np.empty((0, stream.size), stream.type.dtype) for stream in ports.outputs], False
        beats = {
            f"s{index}.hex": to_hex(encode_elements(x.reshape(-1, stream.lanes), stream.type))
            for index, (stream, x) in enumerate(zip(ports.inputs, inputs, strict=True))
        }
        with create_sandbox(beats | HLS_TESTBENCH.write(self._program)) as sandbox:
            (sandbox.directory / HLS_TESTBENCH.name).chmod(0o700)
            # With `io: parallel`, every wire is on the stack.
            sandbox.run_tool(
                "the HLS testbench", ["/bin/sh", "-c", f'ulimit -s "$(ulimit -H -s)"; exec ./{HLS_TESTBENCH.name}']
            )
            bits = [
                from_hex(sandbox.read_file(f"m{index}.out"), stream.bits) for index, stream in enumerate(ports.outputs)
            ]
            saturated = b"1" in sandbox.read_file("saturated.out")
        words = (np.packbits(beats, axis=1, bitorder="little").tobytes() for beats in bits)
        return list(map(unpack_stream, ports.outputs, words, strict=True)), saturated
