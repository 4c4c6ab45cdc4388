"""Places and routes the linked netlist with nextpnr."""

import json
import re
from collections import Counter

from ..config.board import Device, Pin, Pins
from ..engine.files import Files
from ..engine.sandbox import Sandbox, ToolError, create_sandbox
from ..errors import Error
from ..hardware.artifacts import NETLIST
from ..hardware.static_timing import CriticalPath, TimingGraph
from ..ir.artifacts import METRICS
from ..targets.clock import Clock
from ..targets.family import CONSTRAINTS_FILE, ROUTED_FILE, OpenFamily
from ..tools.yowasp import run_yowasp

DEFAULT_SEEDS = (1, 2, 3)
MIN_RETRY_RATIO = 0.9  # the next seed is tried only if Fmax reached this fraction of the clock
TIMING_REPORT = "timing.json"
DELAY_FILE = "delays.sdf"


def _get_constant_outputs(pins: Pins) -> dict[str, tuple[Pin, str]]:
    """Return the pin and the level of each constant output, by port name."""
    levels = {"0": pins.low, "1": pins.high}
    return {f"constant_{index}_{level}": (pin, level) for level in levels for index, pin in enumerate(levels[level])}


def _create_router_inputs(files: Files, family: OpenFamily, pins: Pins, clock: Clock) -> Files:
    """Return nextpnr's netlist and constraints. Constant outputs are added here, so synthesis ignores the pins."""
    netlist, port_pins = NETLIST.read(files), {"clock": pins.clock, "rx": pins.rx, "tx": pins.tx}
    for port, (pin, level) in _get_constant_outputs(pins).items():
        netlist["modules"]["top"]["ports"][port] = {"direction": "output", "bits": [level]}
        port_pins[port] = pin
    family.prepare_netlist(netlist["modules"])
    return NETLIST.write(netlist) | {CONSTRAINTS_FILE: family.format_constraints(port_pins, clock.input_mhz).encode()}


def route_netlist(
    files: Files, family: OpenFamily, device: Device, pins: Pins, clock: Clock, seed: int | None
) -> Files:
    """Return the routed design and its Fmax. Raise Error if it does not meet ``clock``."""
    arguments = [*family.get_router_arguments(device), "--json", NETLIST.name, "--report", TIMING_REPORT]
    arguments += ["--freq", f"{clock.mhz:g}", "--timing-allow-fail", "--quiet"]
    if family.has_incomplete_timing:
        arguments += ["--sdf", DELAY_FILE, "--write", family.routed_netlist_file]
    with create_sandbox(_create_router_inputs(files, family, pins, clock)) as sandbox:
        for attempt_seed in [seed] if seed else DEFAULT_SEEDS:
            try:
                run_yowasp(sandbox, family.distributions[0], family.router, *arguments, "--seed", str(attempt_seed))
            except ToolError as error:
                raise Error(
                    f"{error}\nCheck the board file's `device` and `pins`. If utilization is near 100%, lower `fps`."
                ) from None
            path = _find_critical_path(sandbox, family)
            if path.fmax_mhz >= clock.mhz:
                metrics = {"fmax_mhz": round(path.fmax_mhz, 2), "clock_mhz": clock.mhz}
                return {ROUTED_FILE: sandbox.read_file(ROUTED_FILE)} | METRICS.write(metrics)
            if path.fmax_mhz < MIN_RETRY_RATIO * clock.mhz:
                break
    raise Error(
        f"timing is not met: Fmax is {path.fmax_mhz:.1f} MHz, but the clock is {clock.mhz:g} MHz. The critical path is "
        f"in {_find_critical_module(path)}. Lower `target.clock_mhz`, or that layer's `pe` and `simd`."
    )


def _find_critical_path(sandbox: Sandbox, family: OpenFamily) -> CriticalPath:
    """Return the slower of nextpnr's critical path and, if that analysis is incomplete, our own."""
    report = json.loads(sandbox.read_file(TIMING_REPORT))
    paths = (path for path in report["critical_paths"] if "async" not in path["from"] + path["to"])
    cell_names = [segment["to"]["cell"] for path in paths for segment in path["path"]]
    reported = CriticalPath(min(domain["achieved"] for domain in report["fmax"].values()), cell_names)
    if not family.has_incomplete_timing:
        return reported
    graph = TimingGraph.from_sdf(sandbox.read_file(DELAY_FILE).decode())
    family.complete_timing(graph, json.loads(sandbox.read_file(family.routed_netlist_file))["modules"]["top"]["cells"])
    return min(reported, graph.find_critical_path())


def _find_critical_module(path: CriticalPath) -> str:
    """Return the layer or edge that contains most cells of ``path``."""
    cell_counts = Counter(
        match[1] if (match := re.search(r"\.((?:layer|edge)_\w+)\.", name)) else "the serial link"
        for name in path.cell_names
    )
    return max(cell_counts, key=cell_counts.__getitem__, default="the core").replace("_", " ", 1)
