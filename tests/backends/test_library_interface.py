"""Tests the firmware's interface: status codes for invalid inputs, compiler diagnostics, and name collisions."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import bitkiln
from bitkiln.runtime.serial_driver import decode_frame, encode_frame
from bitkiln.tools.zig import get_zig_directory
from support.firmware import (
    WARNING_FLAGS,
    build_firmware,
    build_library,
    load_emulator,
    run_command,
    serialize_samples,
    start_qemu_board,
)
from support.models import ModelBuilder, create_mlp_model
from support.projects import CHECKOUT

INVALID_INPUT = 3
NON_FINITE_VALUES = np.nan, -np.nan, np.inf, -np.inf
pytestmark = pytest.mark.slow


def build_float_design(name="net"):
    """Return a Cortex-M4 design called ``name`` with four float inputs."""
    return bitkiln.build(create_mlp_model([0], (4, 2)), name=name, board="mps2-an386")


def run_example(x):
    """Return the compiled example's exit status and output for the input ``x``."""
    result = subprocess.run("./a.out", input=x.tobytes(), capture_output=True)
    return result.returncode, result.stdout


def compile_example(find_executable, library, *flags):
    """Compile ``library`` and its C example with ``flags`` to ./a.out."""
    run_command(find_executable("g++"), "-std=c++17", *flags, *WARNING_FLAGS, "-c", library / "src/net.cpp")
    run_command(find_executable("gcc"), *flags, "-I", library / "src", library / "examples/predict.c", "net.o")


@pytest.mark.parametrize("flag", ["-O0", "-ffinite-math-only"])
def test_library_rejects_non_finite_inputs(flag, find_executable):
    design = build_float_design()
    compile_example(find_executable, build_library(design), flag)
    for index, value in enumerate(NON_FINITE_VALUES):
        assert run_example(np.roll(np.float32([value, 0, 0, 0]), index)) == (INVALID_INPUT, b"")
    extremes = np.float32([[np.finfo(np.float32).max, np.finfo(np.float32).min, 1e-45, -0.0]])
    assert run_example(extremes) == (0, design.predict(extremes).tobytes())


def test_finiteness_check_works_under_fast_math(find_executable):
    Path("main.cpp").write_text("""
        #include <stdio.h>
        #include "inputs.h"
        int main() {
          alignas(float) uint8_t x[4];
          while (fread(x, 4, 1, stdin)) putchar('0' + bk::are_finite(x, 1));
        }
    """)
    run_command(find_executable("g++"), "-O3", "-ffast-math", "-I", CHECKOUT / "kernels/cpp/mcu", "main.cpp")
    assert run_example(np.float32([*NON_FINITE_VALUES, 0, 3e38])) == (0, b"000011")


@pytest.mark.parametrize(("datatype", "valid", "invalid"), [("INT4", (-8, 7), (-9, 8)), ("BIPOLAR", (-1, 1), (0, 2))])
def test_library_rejects_out_of_range_integers(datatype, valid, invalid, find_executable):
    net = ModelBuilder()
    x = net.add_input(np.float32([valid]), name="x")
    model = net.to_model(net.add_node("MatMul", x, net.add_quant(net.draw_normal(2, 3), 0.5, 4)))
    annotation = model.graph.quantization_annotation.add(tensor_name="x")
    annotation.quant_parameter_tensor_names.add(key="finn_datatype", value=datatype)
    design = bitkiln.build(model, name="net", board="mps2-an386")
    compile_example(find_executable, build_library(design))
    assert run_example(np.int8(valid)) == (0, design.predict(net.input_values).tobytes())
    for value in invalid:
        assert run_example(np.int8([1, value])) == (INVALID_INPUT, b"")


@pytest.mark.timeout(120)
def test_image_rejects_non_finite_inputs(find_executable):
    design, x = build_float_design(), np.float32([[1, 2, 3, 4], [1, 2, 3, np.nan]])
    directory = build_firmware(design)
    with pytest.raises(bitkiln.Error, match="sample 1 contains NaN"):
        load_emulator(directory, directory / "net.elf").run_samples([x], saturate=True)
    with (
        start_qemu_board(find_executable, "mps2-an386", directory / "net.elf") as port,
        bitkiln.Driver(directory, port) as driver,
    ):
        np.testing.assert_array_equal(driver.predict(x[:1]), design.predict(x[:1]))
        driver._serial_port.write(encode_frame(x[1].tobytes()))
        assert decode_frame(driver._serial_port.read_until(b"\xc0")) == bytes([INVALID_INPUT])
        np.testing.assert_array_equal(driver.predict(x[:1]), design.predict(x[:1]))


@pytest.mark.parametrize("call", ["net_run(0)", "net_predict(0, 0, 0)"])
def test_ignored_status_causes_compiler_warning(call, find_executable):
    Path("main.c").write_text(f'#include "net.h"\nint main(void) {{ {call}; }}\n')
    command = [find_executable("gcc"), "-Werror", "-I", build_library(build_float_design()) / "src", "-c", "main.c"]
    assert "unused-result" in subprocess.run(command, capture_output=True, text=True).stderr


@pytest.mark.parametrize("name", ["features", "stdint", "stddef", "stdio", "newlib", "vector", "inputs", "int", "bk"])
def test_library_named_like_header_or_keyword_compiles(name, find_executable):
    design, x = build_float_design(name), [np.float32([[1, 2, 3, 4]])]
    library = build_library(design)
    source, example, flags = library / f"src/{name}.cpp", library / "examples/predict.c", ["-I", library / "src"]
    Path("main.cpp").write_text(f'#include <vector>\n#include "{name}.h"\nstd::vector<{name}_output0> y;\n')
    run_command(find_executable("g++"), *flags, *WARNING_FLAGS, "-pedantic", "-fsyntax-only", "main.cpp")
    run_command(
        find_executable("arm-none-eabi-gcc"), *flags, *WARNING_FLAGS, "-std=c99", "-pedantic", "-fsyntax-only", example
    )
    zig_directory = get_zig_directory()
    clang = zig_directory / "zig", "clang", "--target=thumbv7em-none-eabi", "-isystem", zig_directory / "lib/include"
    run_command(*clang, *flags, *WARNING_FLAGS, "-std=c++17", "-ffreestanding", "-fsyntax-only", source)
    run_command(find_executable("g++"), *flags, *WARNING_FLAGS, "-std=c++17", "-c", source)
    run_command(find_executable("gcc"), *flags, *WARNING_FLAGS, "-std=c99", "-pedantic", example, f"{name}.o")
    assert run_command("./a.out", input=serialize_samples(x)) == design.predict(x).tobytes()


def test_name_is_prefixed_if_posix_defines_its_status_macro(find_executable):
    library = build_library(build_float_design("x"))
    Path("main.c").write_text('#include "model_x.h"\n#include <unistd.h>\n_Static_assert(MODEL_X_OK == 0 && X_OK, "");')
    run_command(find_executable("gcc"), *WARNING_FLAGS, "-I", library / "src", "-fsyntax-only", "main.c")
