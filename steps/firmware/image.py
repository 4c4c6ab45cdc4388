"""Links the firmware image, and verifies it against the reference implementation in an emulator."""

import numpy as np

from ..engine.files import Files
from ..engine.sandbox import create_sandbox
from ..errors import Error
from ..ir.arrays import Array
from ..ir.artifacts import DRIVER_PREFIX, DRIVER_SCRIPT, LINK_SETTINGS, METRICS, NETWORK, LinkSettings
from ..ir.layers import Layer, MatVec, Pool, Product, read_layer
from ..ir.network import Network
from ..ir.types import Float, Integer
from ..runtime.ports import to_tensors
from ..runtime.reference import run_layer
from ..runtime.samples import generate_random_inputs
from ..tools.elf import ElfImage, encode_intel_hex
from ..tools.zig import get_zig_directory, run_zig
from .artifacts import (
    EMULATED_ELF,
    EMULATED_LINKER_SCRIPT,
    IMAGE_BINARY,
    IMAGE_ELF,
    IMAGE_HEX,
    LAYOUT,
    LINKER_SCRIPT,
    RUNTIME_OBJECT,
)
from .emulator import Emulator, ExecutionTrace
from .program import check_flash_capacity, concatenate_weights

MAX_CYCLES_PER_INSTRUCTION = 4  # a worst-case average, from which the driver's timeout is computed
RUNTIME_FLAGS = (
    "-OReleaseSmall",
    "-fstrip",
    "-ffunction-sections",
    "-j1",  # multiple threads, like -fdata-sections, make the symbol names nondeterministic
    "-fno-builtin",
    "-fno-unwind-tables",
)


def build_runtime(files: Files, target: str, cpu: str) -> Files:
    """Compile the compiler runtime (memcpy, 64-bit conversions, ...) for zig's ``target`` and ``cpu``."""
    with create_sandbox(files) as sandbox:
        source = str(get_zig_directory() / "lib/compiler_rt.zig")
        output_flag = f"-femit-bin={RUNTIME_OBJECT.name}"
        run_zig(sandbox, "build-obj", source, "-target", target, "-mcpu", cpu, *RUNTIME_FLAGS, output_flag)
        return RUNTIME_OBJECT.write(sandbox.read_file(RUNTIME_OBJECT.name))


def build_image(files: Files, baud: int, clock_mhz: float, saturate: bool) -> Files:
    """Link and verify the image, and return it as ELF, binary and Intel HEX with its metrics and its driver."""
    network, layout = NETWORK.read(files), LAYOUT.read(files)
    weights = concatenate_weights(layout, files)
    image = ElfImage(_link_image(files, weights, LINKER_SCRIPT.read(files)))
    check_flash_capacity(layout, len(image.flash), "code and weights")
    elf_files = IMAGE_ELF.write(image.content)
    if emulated_script := EMULATED_LINKER_SCRIPT.read_optional(files):
        elf_files |= EMULATED_ELF.write(_link_image(files, weights, emulated_script))
    trace = _verify_layers(files, network, Emulator({**files, **elf_files}))
    metrics = {
        "instructions": trace.total_instructions,
        "ram_bytes": layout.arena_bytes,
        "stack_bytes": trace.stack_bytes,
        "flash_bytes": len(image.flash),
        "layers": {node.name: count for node, count in zip(network.nodes, trace.layer_instructions, strict=True)},
    }
    seconds = trace.total_instructions * MAX_CYCLES_PER_INSTRUCTION / clock_mhz / 1e6
    return {
        **elf_files,
        **IMAGE_BINARY.write(image.flash),
        **IMAGE_HEX.write(encode_intel_hex(image.flash, image.flash_origin)),
        **METRICS.write(metrics),
        **DRIVER_SCRIPT.write(DRIVER_SCRIPT.read(files)),
        **NETWORK.write(network, DRIVER_PREFIX),
        **LINK_SETTINGS.write(LinkSettings(saturate=saturate, baud=baud, compute_seconds=seconds), DRIVER_PREFIX),
    }


def _link_image(files: Files, weights: bytes, linker_script: bytes) -> bytes:
    """Link the distinct object files among ``files`` with ``weights``, and return the ELF file."""
    contents = sorted({content for name, content in files.items() if name.endswith(".o")})
    objects = {f"{index}.o": content for index, content in enumerate(contents)}
    with create_sandbox(objects | {"weights.bin": weights} | LINKER_SCRIPT.write(linker_script)) as sandbox:
        options = "--gc-sections", "--threads=1", "--nmagic", "-T", LINKER_SCRIPT.name
        run_zig(sandbox, "ld.lld", *options, "-o", "image.elf", *objects, "--format=binary", "weights.bin")
        return sandbox.read_file("image.elf")


def _verify_layers(files: Files, network: Network, emulator: Emulator) -> ExecutionTrace:
    """Trace one random sample, and compare each layer with the reference on the inputs that the firmware gave it."""
    inputs = to_tensors(network, generate_random_inputs(network, 1))
    trace = emulator.trace_sample([x[0] for x in inputs])
    tensors = {port.tensor: x for port, x in zip(network.inputs, inputs, strict=True)}
    for node, actual in zip(network.nodes, trace.layer_outputs, strict=True):
        layer = read_layer(files, f"{node.identifier}/")
        expected = run_layer(layer, [tensors[tensor] for tensor in node.inputs])[0].astype(np.float64)
        tolerance = _compute_tolerance(layer, expected)
        is_close = np.isclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True)
        if not is_close.all():
            index = int(is_close.argmin())
            raise Error(
                f"internal error: in the emulator, layer {node.name!r} differs from the reference: element {index} is "
                f"{actual[index]}, expected {expected[index]} (tolerance {tolerance:g}). Please report it."
            )
        tensors[node.output] = actual[None]
    return trace


def _compute_tolerance(layer: Layer, expected: Array) -> float:
    """Return the maximum absolute error of the layer's output, which is 0 unless the layer sums floats."""
    if not (isinstance(layer.primitive, MatVec | Pool | Product) and isinstance(layer.accumulator_type, Float)):
        return 0.0
    # A float sum depends on the order of its terms, and a quantizer after it may then round to the adjacent level.
    tolerance = 1e-3 * float(np.abs(expected[np.isfinite(expected)]).max(initial=1e-3))
    return tolerance + 1 if isinstance(layer.output.type, Integer) else tolerance
