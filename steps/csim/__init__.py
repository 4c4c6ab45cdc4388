"""The C simulation: a native library with one function per layer, and the runner that calls them."""

from collections.abc import Mapping

from ..engine.step import Output, Resource, Step, StepInput
from ..ir.artifacts import KERNEL_DATA, KERNEL_INFO, KERNEL_SOURCE, NETWORK
from ..targets.isa import HostTarget
from ..tools.includes import HEADERS
from .artifacts import LIBRARY, get_kernel_prefix

TOOLS = ("ziglang",)
RUNNER_SOURCE = Resource("kernels", "cpp/host/runner.cpp")


def plan_library(design: str, sources: Mapping[str, Step], host: HostTarget) -> Step:
    """Return the step that links the runner and the layers' ``sources``, which are by identifier, for ``host``."""
    params = {"flags": (*host.flags, "-fPIC")}

    def plan_object(part: str, file_name: str, source: StepInput, layer: str | None = None) -> Output:
        action = "tools.zig:compile_object"
        step = Step(design, "csim", part, action, {file_name: source}, params, TOOLS, (HEADERS,), layer=layer)
        return step[f"{file_name.removesuffix('.cpp')}.o"]

    objects = {
        f"{identifier}.o": plan_object(f"layers/{identifier}", KERNEL_SOURCE.name, source[KERNEL_SOURCE], source.layer)
        for identifier, source in sources.items()
    }
    objects[".runner.o"] = plan_object("runner", "runner.cpp", RUNNER_SOURCE)  # no identifier starts with a dot
    return Step(design, "csim", "library", "csim.link:link_library", objects, tools=TOOLS)


def collect_simulator_inputs(streamlined: Step, sources: Mapping[str, Step], library: Step) -> dict[str, StepInput]:
    """Return the files of a ``simulator.Simulator``. ``sources`` has each layer's codegen step, by identifier."""
    inputs = streamlined.select(NETWORK) | library.select(LIBRARY)
    for identifier, source in sources.items():
        inputs |= source.select(KERNEL_INFO, KERNEL_DATA, prefix=get_kernel_prefix(identifier))
    return inputs
