"""Totals the modules' resources, and checks them against the board's."""

from msgspec.structs import asdict

from ..config.board import Resources
from ..engine.files import Files
from ..errors import Error
from ..ir.artifacts import METRICS
from .artifacts import HLS_ESTIMATE, TOOL_NAME, UTILIZATION

RESOURCE_LABELS = {"luts": "LUTs", "brams": "block RAMs", "dsps": "DSPs"}


def summarize_utilization(files: Files, resources: Resources) -> Files:
    """Return the stage's metrics. The totals are those of the linked netlist if Vivado built one, or else sums."""
    modules = {directory: asdict(utilization) for directory, utilization in UTILIZATION.read_all(files).items()}
    totals = {resource: sum(module[resource] for module in modules.values()) for resource in ("ffs", *RESOURCE_LABELS)}
    if linked := UTILIZATION.read_optional(files):
        totals |= asdict(linked)
    for resource, label in RESOURCE_LABELS.items():
        if totals[resource] > (available := getattr(resources, resource)):
            largest = max(modules, key=lambda directory: modules[directory][resource])
            remedy = "Set `dsps: false`, or lower" if resource == "dsps" else "Lower"
            raise Error(
                f"the design needs {totals[resource]:,} {label}, but the board has {available:,}. The largest module "
                f"is {largest}, with {modules[largest][resource]:,}. {remedy} `fps`, its `pe` and `simd`, or `bits`, "
                "or choose a larger board."
            )
    metrics = totals | {"parts": modules, "tool": (TOOL_NAME.read_optional(files) or b"Yosys").decode()}
    if (hls_estimate := HLS_ESTIMATE.read_optional(files)) is not None:
        metrics |= {"hls_estimate": hls_estimate}
    return METRICS.write(metrics)
