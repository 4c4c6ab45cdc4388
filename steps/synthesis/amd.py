"""Generates a Vivado project, and runs its synthesis scripts."""

import re
from xml.etree import ElementTree

from msgspec import structs

from ..artifact import Artifact
from ..config.board import AmdFpga
from ..engine import resources
from ..engine.files import Files
from ..engine.sandbox import create_sandbox
from ..errors import Error
from ..hardware.artifacts import CORE_SOURCE, STRUCTURAL_NETLIST
from ..tools import vendor
from ..tools.jinja import render_template
from ..tools.vivado import read_required_output, run_vendor_program
from . import artifacts
from .artifacts import CORE_TEMPLATE, HLS_DIRECTORY, Utilization

# For each resource: its row in report_utilization, on 7 series and UltraScale, and the units that one item counts as.
UTILIZATION_ROWS = {
    "luts": ("(?:Slice|CLB) LUTs", 1),
    "ffs": ("(?:Slice|CLB) Registers", 1),
    "brams": ("Block RAM Tile", 2),
    "dsps": ("DSPs", 1),
}
HLS_REPORT_PATHS = {
    "clock_period_ns": "SummaryOfTimingAnalysis/EstimatedClockPeriod",
    "latency_cycles": "SummaryOfOverallLatency/Worst-caseLatency",
    "interval_cycles": "SummaryOfOverallLatency/Interval-max",
}
UTILIZATION_REPORT = "utilization.txt"


def generate_project(files: Files, board: AmdFpga, clock_mhz: float, dsps: bool) -> Files:
    """Return the sources in ``files``, with the scripts that synthesize and implement them."""
    outputs = {name: content for name, content in files.items() if not name.endswith((".j2", ".json"))}
    cells, stubs = {"core": HLS_DIRECTORY}, [HLS_DIRECTORY]
    if core := STRUCTURAL_NETLIST.read_optional(files):
        cells = {f"core/{instance.name}": instance.directory for instance in core.instances}
        stubs = list({instance.module: instance.directory for instance in core.instances}.values())
        # A checkpoint contains its ROMs' contents, and has no parameters.
        core.instances = [structs.replace(instance, has_roms=False) for instance in core.instances]
        outputs |= CORE_SOURCE.write(render_template(files[CORE_TEMPLATE], wiring=core))
    context = {
        "part": board.device.part,
        "system": board.system,
        "clock_mhz": clock_mhz,
        "dsps": dsps,
        "period": f"{1000 / clock_mhz:.3f}",
        "cells": cells,
        "stubs": stubs,
        "has_core": CORE_SOURCE.name in outputs,
    }
    for name in files.keys() - {CORE_TEMPLATE, "package.tcl.j2"}:  # the latter is only included by other templates
        if name.endswith(".j2"):
            outputs[name.removesuffix(".j2")] = render_template(files[name], files, **context)
    return dict(sorted(outputs.items()))


def run_hls(files: Files, program: str) -> Files:
    """Run Vitis HLS's ``program`` on the project in ``files``, and return its Verilog and its estimates."""
    with create_sandbox(files) as sandbox:
        run_vendor_program(sandbox, program, *vendor.HLS_COMMANDS[program], "build.tcl")
        report = ElementTree.fromstring(read_required_output(sandbox, program, "csynth.xml"))
        sources = {path.name: path.read_bytes() for path in sorted((sandbox.directory / "verilog").iterdir())}
    texts = {name: report.findtext(f"PerformanceEstimates/{path}", "") for name, path in HLS_REPORT_PATHS.items()}
    estimate = {name: float(text) for name, text in texts.items() if re.fullmatch(r"[\d.]+", text)}
    return sources | artifacts.HLS_ESTIMATE.write(estimate)


def _run_vivado(files: Files, script: Artifact[bytes], *products: Artifact[bytes]) -> dict[str, bytes]:
    names = [*(product.name for product in products), UTILIZATION_REPORT]
    with create_sandbox(files) as sandbox:
        run_vendor_program(sandbox, "vivado", "-mode", "batch", "-nojournal", "-source", script.name)
        outputs = {name: read_required_output(sandbox, "vivado", name) for name in names}
    counts = {}
    for resource, (label, size) in UTILIZATION_ROWS.items():
        if not (row := re.search(rf"(?m)^\| {label}\*? *\| *([\d.]+) \|".encode(), outputs[UTILIZATION_REPORT])):
            raise Error(f"Vivado's utilization report has no row {label!r}.")
        counts[resource] = round(float(row[1]) * size)
    return outputs | artifacts.UTILIZATION.write(Utilization(**counts))


def synthesize_checkpoint(files: Files) -> Files:
    """Synthesize one module out of context."""
    return _run_vivado(files, artifacts.CHECKPOINT_SCRIPT, artifacts.CHECKPOINT, artifacts.MODULE_STUB)


def link_checkpoints(files: Files) -> Files:
    """Link the modules' checkpoints into one Verilog netlist."""
    outputs = _run_vivado(files, artifacts.LINK_SCRIPT, artifacts.LINKED_VERILOG)
    return outputs | artifacts.TOOL_NAME.write(f"Vivado {resources.get_tool_version('vivado')}".encode())
