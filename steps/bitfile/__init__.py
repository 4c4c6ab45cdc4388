"""Places and routes the netlist once, then writes the weights into the routed design and packs it."""

from collections.abc import Mapping

from ..config.board import AmdSystem, OpenFpga
from ..config.settings import Settings
from ..engine import resources
from ..engine.step import Resource, Step, StepInput
from ..hardware.artifacts import BRAM_TAGS, NETLIST
from ..ir.artifacts import DRIVER_PREFIX, DRIVER_SCRIPT, METRICS
from ..targets.clock import Clock

RUNTIME_PACKAGE = "bitkiln_runtime"  # the copy of bitkiln's modules that an AMD board's driver imports
RUNTIME_SUBPACKAGES = ("ir", "runtime")


def get_bitstream_name(board: OpenFpga) -> str:
    """Return the name of the stage's output that is loaded onto ``board``."""
    return f"design{board.family.bitstream_suffix}"


def list_amd_products(system: AmdSystem) -> tuple[str, ...]:
    """Return the names of the stage's outputs that are loaded onto a board with ``system``."""
    return ("design.xclbin",) if system.kind == "alveo" else ("design.bit", "design.hwh")


def _list_driver_inputs(driver_files: Mapping[str, StepInput], template: str) -> dict[str, StepInput]:
    inputs = {DRIVER_PREFIX + name: source for name, source in driver_files.items()}
    return inputs | {DRIVER_SCRIPT.name: Resource("templates", f"project/{template}")}


def plan_amd_flow(
    sources: Mapping[str, StepInput],
    driver_files: Mapping[str, StepInput],
    system: AmdSystem,
    clock: Clock,
    saturate: bool,
    checks: tuple[Step, ...],
) -> Step:
    """Return the step that implements ``sources`` with AMD's tools, once ``checks`` have passed, and adds a driver."""
    design, is_alveo, products = checks[0].design, system.kind == "alveo", list_amd_products(system)
    params, tools = {"products": products, "clock_mhz": clock.mhz}, ("vivado", "v++") if is_alveo else ("vivado",)
    routed = Step(
        design,
        "bitfile",
        "routed",
        "bitfile.amd:implement_system",
        sources,
        params,
        tools,
        order_only_dependencies=checks,
    )
    inputs = {name: routed[name] for name in products} | routed.select(METRICS)
    inputs |= _list_driver_inputs(driver_files, "xrt_driver.py.txt" if is_alveo else "pynq_driver.py.txt")
    modules = ["artifact.py", "errors.py"]
    for package in RUNTIME_SUBPACKAGES:
        modules += [f"{package}/{path.name}" for path in sorted(resources.get_package_directory(package).glob("*.py"))]
    inputs |= {f"{RUNTIME_PACKAGE}/{name}": Resource("", name) for name in modules}
    return Step(design, "bitfile", "", "bitfile.amd:bundle_driver", inputs, {"saturate": saturate}, has_manifest=True)


def plan_open_flow(
    linked: Step,
    bram_contents: Mapping[str, StepInput],
    driver_files: Mapping[str, StepInput],
    board: OpenFpga,
    clock: Clock,
    settings: Settings,
    checks: tuple[Step, ...],
) -> Step:
    """Return the step that packs the bitstream. Routing starts once ``checks`` have passed.

    ``driver_files`` are the network, the core's ports, and the preprocessing and postprocessing layers.
    """
    design, tools, target = linked.design, board.family.distributions, {"family": board.family, "device": board.device}
    action = "bitfile.route:route_netlist"
    params: dict[str, object] = target | {"pins": board.pins, "clock": clock, "seed": settings.seed}
    routed = Step(
        design, "bitfile", "routed", action, linked.select(NETLIST), params, tools, order_only_dependencies=checks
    )
    inputs = {"": routed, **linked.select(BRAM_TAGS), **bram_contents}
    inputs |= _list_driver_inputs(driver_files, "driver.py.txt")
    params = target | {"output_name": get_bitstream_name(board), "baud": board.baud, "saturate": settings.saturate}
    return Step(design, "bitfile", "", "bitfile.pack:pack_bitstream", inputs, params, tools, has_manifest=True)
