"""Builds an image for a microcontroller board, and a C library for other projects, from the layers' C++."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from ..artifact import Artifact
from ..config.board import Microcontroller
from ..engine.programs import QEMU
from ..engine.step import Resource, Step, StepInput, list_templates
from ..ir.artifacts import DRIVER_SCRIPT, KERNEL_DATA, KERNEL_INFO, KERNEL_SOURCE, NETWORK, PORT_SCALES
from ..targets.cpus import CPUS, Cpu
from ..tools.includes import HEADERS
from .artifacts import (
    EXAMPLE_TEMPLATE,
    LAYOUT,
    LIBRARY_TEMPLATES,
    LINKER_SCRIPT_TEMPLATE,
    MAIN_SOURCE,
    MAIN_TEMPLATE,
    NETWORK_TEMPLATE,
    RUNTIME_OBJECT,
)

COMPILER_FLAGS = "-fomit-frame-pointer", "-falign-loops=2", "-ffunction-sections", "-fdata-sections"


def plan_firmware(
    model: Step,
    streamlined: Step,
    sources: Mapping[str, Step],
    reference: Mapping[str, StepInput],
    board: Microcontroller,
    saturate: bool,
    check: Step,
) -> tuple[tuple[Step, Step], dict[str, StepInput]]:
    """Return the image's and the library's steps, which wait for ``check``, and the files of an ``emulator.Emulator``.

    ``sources`` has each layer's codegen step, by layer identifier.
    """
    cpu, create_step = CPUS[board.cpu], partial(Step, streamlined.design, "firmware")
    program_inputs = streamlined.select(NETWORK) | _select_from_layers(sources, KERNEL_INFO)
    program_inputs |= list_templates("firmware", MAIN_TEMPLATE, NETWORK_TEMPLATE, LINKER_SCRIPT_TEMPLATE)
    program = create_step("program", "firmware.program:generate_program", program_inputs, {"board": board}, ("jinja2",))

    image_inputs = _plan_objects(program, sources, cpu) | _select_from_layers(sources, KERNEL_DATA)
    image_inputs |= {**reference, "": program, DRIVER_SCRIPT.name: Resource("templates", "project/driver.py.txt")}
    image_tools = ["ziglang", "unicorn", "pyelftools", "numpy"]
    if cpu.unicorn_model is None:
        image_tools.append(QEMU)
    image = create_step(
        "",
        "firmware.image:build_image",
        image_inputs,
        {"baud": board.baud, "clock_mhz": board.clock_mhz, "saturate": saturate},
        tuple(image_tools),
        order_only_dependencies=(check,),
        has_manifest=True,
    )

    layout_inputs = streamlined.select(NETWORK) | program.select(LAYOUT)
    library_inputs = (
        layout_inputs | model.select(PORT_SCALES) | _select_from_layers(sources, KERNEL_SOURCE, KERNEL_DATA)
    )
    library_inputs |= list_templates("firmware", *LIBRARY_TEMPLATES.values(), NETWORK_TEMPLATE, EXAMPLE_TEMPLATE)
    library_inputs["inputs.h"] = Resource("kernels", "cpp/mcu/inputs.h")  # no layer includes it, so no scan finds it
    library = create_step(
        "library",
        "firmware.library:generate_library",
        library_inputs,
        {"name": streamlined.design},
        ("jinja2",),
        include_scanners=(HEADERS,),
        order_only_dependencies=(image,),
    )
    return (image, library), layout_inputs | {"": image}


def _plan_objects(program: Step, sources: Mapping[str, Step], cpu: Cpu) -> dict[str, StepInput]:
    """Return the object files of the image: one per layer, the main program and the compiler runtime."""
    create_step = partial(Step, program.design, "firmware", tools=("ziglang",))

    def plan_object(part: str, source_step: Step, source: Artifact[bytes]) -> StepInput:
        step = create_step(
            part,
            "tools.zig:compile_object",
            source_step.select(source),
            {"flags": (*cpu.clang_flags, *COMPILER_FLAGS)},
            include_scanners=(HEADERS,),
            layer=source_step.layer,
        )
        return step[source.name.removesuffix(".cpp") + ".o"]

    objects = {
        f"{identifier}.o": plan_object(f"layers/{identifier}", source, KERNEL_SOURCE)
        for identifier, source in sources.items()
    }
    runtime = create_step("runtime", "firmware.image:build_runtime", {}, {"target": cpu.zig_target, "cpu": cpu.zig_cpu})
    # The leading dots prevent collisions with layer identifiers.
    return objects | {".main.o": plan_object("main", program, MAIN_SOURCE), ".runtime.o": runtime[RUNTIME_OBJECT]}


def _select_from_layers(sources: Mapping[str, Step], *artifacts: Artifact[Any]) -> dict[str, StepInput]:
    """Return the ``artifacts`` of each step in ``sources``, in a directory named after its layer."""
    inputs: dict[str, StepInput] = {}
    for identifier, source in sources.items():
        inputs |= source.select(*artifacts, prefix=f"{identifier}/")
    return inputs
