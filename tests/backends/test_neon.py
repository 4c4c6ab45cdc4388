"""Compares the NEON kernels, cross-compiled and run under qemu-user, with the portable kernels on the host."""

import subprocess

import numpy as np
import pytest

import bitkiln
from bitkiln.codegen.cpp import LAYER_TEMPLATE
from bitkiln.codegen.cpp.layer import generate_kernel
from bitkiln.engine.resources import get_package_directory
from bitkiln.engine.sandbox import create_sandbox
from bitkiln.ir.artifacts import KERNEL_DATA, KERNEL_INFO, KERNEL_SOURCE, LAYER
from bitkiln.runtime.ports import to_tensors
from bitkiln.targets.isa import HOST_TARGETS
from bitkiln.tools.zig import compile_object, run_zig
from support.random_graphs import RandomGraph

NEON = HOST_TARGETS["aarch64"]["neon"]
# A freestanding program that reads a layer's data and inputs from stdin, and writes its output to stdout.
MAIN_TEMPLATE = """
alignas(64) static uint8_t payload[%(payload_bytes)d + 256], output[%(output_bytes)d], scratch[%(scratch_bytes)d + 256];
enum { kRead = 63, kWrite = 64, kExit = 93 };
static void invoke_syscall(long number, long file, uint8_t* buffer, long length) {
  register long x8 asm("x8") = number, x0 asm("x0") = file, x1 asm("x1") = long(buffer), x2 asm("x2") = length;
  asm volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2) : "memory");
}
extern "C" void _start() {
  invoke_syscall(kRead, 0, payload, %(payload_bytes)d);
  const void* inputs[] = {%(input_pointers)s};
  %(symbol)s(inputs, output, payload, scratch, %(sample_count)d);
  invoke_syscall(kWrite, 1, output, sizeof output);
  invoke_syscall(kExit, 0, nullptr, 0);
}
"""


def run_kernel_in_qemu(qemu, kernel_files, inputs, output_bytes):
    """Compile the kernel in ``kernel_files`` for NEON, and return the bytes that it outputs for ``inputs``."""
    kernel, sample_count = KERNEL_INFO.read(kernel_files), len(inputs[0])
    buffers = [KERNEL_DATA.read(kernel_files), *(x.tobytes() for x in inputs)]
    buffers = [buffer + bytes(-len(buffer) % 64) for buffer in buffers]
    *input_offsets, payload_bytes = np.cumsum([len(buffer) for buffer in buffers])
    main = MAIN_TEMPLATE % {
        "symbol": kernel.symbol,
        "payload_bytes": payload_bytes,
        "output_bytes": output_bytes,
        "scratch_bytes": kernel.scratch_bytes * sample_count,
        "sample_count": sample_count,
        "input_pointers": ", ".join(f"payload + {offset}" for offset in input_offsets),
    }
    headers = {path.name: path.read_bytes() for path in get_package_directory("kernels").glob("cpp/*/*.h")}
    objects = compile_object({"main.cpp": KERNEL_SOURCE.read(kernel_files) + main.encode(), **headers}, NEON.flags)
    with create_sandbox({**objects, "payload": b"".join(buffers)}) as sandbox:
        run_zig(sandbox, "ld.lld", "main.o", "-o", "layer")
        # From a regular file, unlike a pipe, a single read returns the entire payload.
        with (sandbox.directory / "payload").open("rb") as payload:
            command = [qemu, "-cpu", "max", sandbox.directory / "layer"]
            return subprocess.run(command, stdin=payload, capture_output=True, check=True).stdout


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_neon_kernels_match_portable_kernels(seed, find_executable):
    qemu, graph = find_executable("qemu-aarch64"), RandomGraph(300 + seed, quantized=True, row_count=11)
    design = bitkiln.build(graph.to_model(*graph.outputs), isa="portable")
    tensors = design._simulator.run_layers(to_tensors(design.network, graph.input_values))
    template = (get_package_directory("templates") / "cpp" / LAYER_TEMPLATE).read_bytes()
    uses_dot_instruction = False
    for node in design.network.nodes:
        names = LAYER.structure.name, LAYER.values.name
        layer_files = {name: design._reference[f"{node.identifier}/{name}"] for name in names}
        kernel_files = generate_kernel(layer_files | {LAYER_TEMPLATE: template}, NEON.isa)
        uses_dot_instruction |= b"PackedDot" in KERNEL_SOURCE.read(kernel_files)
        expected = tensors[node.output]
        output = run_kernel_in_qemu(qemu, kernel_files, [tensors[index] for index in node.inputs], expected.nbytes)
        np.testing.assert_array_equal(np.frombuffer(output, expected.dtype), expected.ravel(), err_msg=node.name)
    assert uses_dot_instruction
