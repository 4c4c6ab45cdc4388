"""Tests the firmware library as users build it: with other compilers, flags and sanitizers."""

import json
import re
from itertools import cycle
from pathlib import Path

import pytest

import bitkiln
from support.firmware import WARNING_FLAGS, build_library, load_emulator, run_command, serialize_samples
from support.models import ModelBuilder, to_list
from support.random_graphs import RandomGraph, get_seeds
from support.tflite_models import (
    TfliteModelBuilder,
    build_convolutions,
    build_dense_layers,
    build_depthwise_convolutions,
    build_small_network,
)

SANITIZER_FLAGS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
ARM_FLAGS = {
    "mps2-an386": "-mcpu=cortex-m4 -mfpu=fpv4-sp-d16 -mfloat-abi=hard",
    "mps3-an547": "-mcpu=cortex-m55 -mfloat-abi=hard",
    "nucleo-g0b1re": "-mcpu=cortex-m0plus",
}
pytestmark = pytest.mark.slow


def build_design(source, board):
    """Return a design and inputs with exact outputs. ``source`` is a random graph's seed or a TFLite model function."""
    if isinstance(source, int):
        graph = RandomGraph(300 + source, quantized=True, row_count=3)
        return bitkiln.build(graph.to_model(*graph.outputs), name="net", board=board), graph.input_values
    model = TfliteModelBuilder()
    return bitkiln.build(model.save_model(*to_list(source(model))), board=board), [x[:3] for x in model.samples]


SOURCES = [build_small_network, build_convolutions, build_depthwise_convolutions, build_dense_layers, *get_seeds(2)]


@pytest.mark.parametrize("board", ARM_FLAGS)
@pytest.mark.parametrize("source", SOURCES)
def test_library_passes_host_sanitizers(source, board, find_executable):
    """The example's arena has exactly NET_ARENA_BYTES, so AddressSanitizer detects any access beyond that."""
    design, x = build_design(source, board)
    library = build_library(design)
    run_command(
        find_executable("g++"), "-std=c++17", "-O1", *WARNING_FLAGS, *SANITIZER_FLAGS, "-c", library / "src/net.cpp"
    )
    example_arguments = "-I", library / "src", library / "examples/predict.c", "net.o"
    run_command(find_executable("gcc"), "-std=c99", *WARNING_FLAGS, *SANITIZER_FLAGS, *example_arguments)
    assert run_command("./a.out", input=serialize_samples(x)) == serialize_samples(to_list(design.predict(x)))


@pytest.mark.parametrize("board", ARM_FLAGS)
@pytest.mark.parametrize(("source", "optimization_flag"), list(zip(SOURCES, cycle(["-O2", "-O0", "-Os"]))))
def test_arm_gcc_build_matches_c_simulation(source, optimization_flag, board, find_executable):
    """The library, compiled by GCC, replaces the clang-compiled network in the image."""
    design, x = build_design(source, board)
    library = build_library(design)
    compiler = [find_executable("arm-none-eabi-g++"), "-mthumb", *ARM_FLAGS[board].split()]
    run_command(
        *compiler, "-std=c++17", optimization_flag, *WARNING_FLAGS, "-fno-exceptions", "-c", library / "src/net.cpp"
    )
    symbols = run_command(find_executable("arm-none-eabi-nm"), "-g", "--defined-only", "-j", "net.o").split()
    assert symbols == [b"net_predict", b"net_run"]
    startup_code = """
        void bitkiln_serve() { for (;;) {} }
        void bitkiln_fault() { for (;;) {} }
        void bitkiln_reset() { *(volatile int*)0xE000ED88 = 0xF << 20; asm volatile("isb"); bitkiln_serve(); }
        __attribute__((section(".vectors"))) void (*const vectors[])() = {0, bitkiln_reset, 0, bitkiln_fault};
    """
    Path("start.c").write_text(startup_code)
    script = (library.parent / "program/image.ld").read_text().replace("KEEP(weights.bin(.data))", "")
    Path("image.ld").write_text(f"{script}bitkiln_network = net_run;")
    run_command(
        *compiler, "-nostdlib", "-T", "image.ld", "net.o", "-x", "c", "start.c", "-lc", "-lgcc", "-o", "image.elf"
    )
    outputs = load_emulator(library.parent, Path("image.elf")).run_samples(x, saturate=False)
    assert serialize_samples(outputs) == serialize_samples(to_list(design.predict(x)))


@pytest.mark.parametrize("source", [build_convolutions, build_dense_layers])
def test_reserved_r9_is_never_written(source, find_executable):
    """Saving and restoring r9 is not enough: an interrupt handler may read it at any time."""
    library = build_library(build_design(source, "mps2-an386")[0])
    flags = "-mthumb", *ARM_FLAGS["mps2-an386"].split(), "-ffixed-r9", "-std=c++17"
    run_command(find_executable("arm-none-eabi-g++"), *flags, "-c", library / "src/net.cpp")
    instructions = run_command(find_executable("arm-none-eabi-objdump"), "-d", "-M", "reg-names-raw", "net.o").decode()
    assert "smlad" in instructions and not re.findall(r".*\br9\b.*", instructions)


def run_example(find_executable, compiler, library, x, *flags):
    """Return the example's output for ``x``, with ``library`` compiled by ``compiler`` with ``flags``."""
    source = library / "src/net.cpp"
    run_command(
        find_executable(compiler), "-std=c++17", *flags, *WARNING_FLAGS, "-fno-exceptions", "-fPIC", "-c", source
    )
    run_command(find_executable("gcc"), "-I", library / "src", library / "examples/predict.c", "net.o", "-lm")
    return run_command("./a.out", input=serialize_samples(x))


@pytest.mark.parametrize("board", ARM_FLAGS)
@pytest.mark.parametrize("source", [build_small_network, *get_seeds(1)])
def test_gcc_7_build_matches_c_simulation(source, board, find_executable):
    design, x = build_design(source, board)
    actual = run_example(find_executable, "g++-7", build_library(design), x, "-Os")
    assert actual == serialize_samples(to_list(design.predict(x)))


@pytest.mark.parametrize("compiler", ["g++", "g++-7"])
def test_float_layers_ignore_unsafe_math_flags(compiler, find_executable):
    net = ModelBuilder()
    x = net.add_input(net.draw_normal(20, 6))
    outputs = (
        net.add_node("Softmax", x),
        net.add_node("Round", x),
        net.add_node("Sqrt", net.add_node("Abs", x)),
        net.add_node("Erf", x),
    )
    design = bitkiln.build(net.to_model(*outputs), name="net", board="mps2-an386")
    flags = "-O2", "-funsafe-math-optimizations"
    actual = run_example(find_executable, compiler, build_library(design), net.input_values, *flags)
    assert actual == serialize_samples(design.predict(net.input_values))


def test_two_models_link_into_one_cmake_project(find_executable):
    """The models have identical layer structures and share one arena, and one name is not a C identifier."""
    models = TfliteModelBuilder(1), TfliteModelBuilder(2)
    for model, name in zip(models, ("first", "2nd (new)"), strict=True):
        y = build_small_network(model)
        model.graph.tensors[0].name = "*/ #error \\\n"
        library = build_library(bitkiln.build(model.save_model(y), name=name, board="mps2-an386"))
    assert json.loads((library / "library.json").read_text())["headers"] == "model_2nd_new.h"
    Path("CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.13)
        project(both C CXX)
        add_subdirectory(artifacts/first/firmware/library)
        add_subdirectory("artifacts/2nd (new)/firmware/library")
        add_executable(both main.c)
        target_link_libraries(both first_network model_2nd_new_network)
    """)
    Path("main.c").write_text("""
        #include <stdio.h>
        #include <string.h>
        #include "first.h"
        #include "model_2nd_new.h"
        int main(void) {
          static first_arena arena;
          int8_t x[FIRST_INPUT0_SIZE], y[FIRST_OUTPUT0_SIZE];
          const void* inputs[] = {x};
          void* outputs[] = {y};
          if (first_run((char*)&arena + 1) != FIRST_MISALIGNED) return 1;
          while (fread(x, sizeof x, 1, stdin)) {
            memset(&arena, 0xA5, sizeof arena);
            if (first_predict(&arena, inputs, outputs) != FIRST_OK) return 1;
            fwrite(y, sizeof y, 1, stdout);
            memcpy((char*)&arena + MODEL_2ND_NEW_INPUT0_OFFSET, x, sizeof x);
            if (model_2nd_new_run(&arena) != MODEL_2ND_NEW_OK) return 1;
            fwrite((char*)&arena + MODEL_2ND_NEW_OUTPUT0_OFFSET, MODEL_2ND_NEW_OUTPUT0_BYTES, 1, stdout);
          }
          return FIRST_OUTPUT0_SCALE != 1 / 256.0f || FIRST_OUTPUT0_ZERO_POINT != -128;
        }
    """)
    run_command(find_executable("cmake"), "-S", ".", "-B", "build")
    run_command(find_executable("cmake"), "--build", "build")
    models[1].samples = models[0].samples
    expected = serialize_samples([model.compute_expected_outputs()[0] for model in models])
    assert run_command("build/both", input=serialize_samples(models[0].samples)) == expected


def test_arduino_sketch_compiles(find_executable):
    library = build_library(build_design(build_small_network, "mps2-an386")[0])
    Path("core.h").write_text("extern struct Port { void begin(long), println(double); } Serial;\nvoid delay(long);\n")
    sketch = library / "examples/predict/predict.ino"
    flags = "-fsyntax-only", "-include", "core.h", "-I", library / "src", "-x", "c++"
    run_command(find_executable("g++"), *WARNING_FLAGS, *flags, sketch)
