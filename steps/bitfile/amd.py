"""Implements a Zynq system or an Alveo binary with AMD's tools, and bundles a driver with it."""

import ast
import re
from collections.abc import Iterator
from importlib.util import resolve_name

from ..engine import resources
from ..engine.files import Files
from ..engine.sandbox import create_sandbox
from ..errors import Error
from ..ir.artifacts import DRIVER_PREFIX, DRIVER_SCRIPT, LINK_SETTINGS, METRICS, LinkSettings
from ..tools.vivado import read_required_output, run_vendor_program
from . import RUNTIME_PACKAGE, RUNTIME_SUBPACKAGES

TIMING_REPORT = "timing.txt"
# The first row under the header of "Design Timing Summary": WNS, TNS, two counts, and WHS.
SLACK_PATTERN = rb"WNS\(ns\).*\n[ -]+\n *(-?[\d.]+) +\S+ +\d+ +\d+ +(-?[\d.]+)"
# The processing system's clock in "Clock Summary". Its dividers cannot generate every frequency.
PERIOD_PATTERN = rb"(?m)^clk_(?:fpga|pl)_0 +\{[\d. ]+\} +([\d.]+)"


def implement_system(files: Files, products: tuple[str, ...], clock_mhz: float) -> Files:
    """Run the project's system.sh, and return ``products`` and Fmax. Raise Error if timing is not met."""
    with create_sandbox(files) as sandbox:
        run_vendor_program(sandbox, "sh", "system.sh", name="AMD's implementation")
        outputs = {name: read_required_output(sandbox, "Vivado", name) for name in (*products, TIMING_REPORT)}
    if not (slacks := re.search(SLACK_PATTERN, outputs[TIMING_REPORT])):
        raise Error("Vivado's timing report has no Design Timing Summary.")
    clock = re.search(PERIOD_PATTERN, outputs[TIMING_REPORT])
    period_ns = float(clock[1]) if clock else 1000 / clock_mhz
    setup_slack_ns, hold_slack_ns = float(slacks[1]), float(slacks[2])
    fmax_mhz, actual_mhz = round(1000 / (period_ns - setup_slack_ns), 2), round(1000 / period_ns, 3)
    if setup_slack_ns < 0 or hold_slack_ns < 0:
        raise Error(
            f"timing is not met: Fmax is {fmax_mhz:.1f} MHz with a hold slack of {hold_slack_ns:g} ns, and the clock "
            f"is {actual_mhz:g} MHz. Lower `target.clock_mhz`, or `fps`."
        )
    tool = f"Vivado {resources.get_tool_version('vivado')}"
    return outputs | METRICS.write({"fmax_mhz": fmax_mhz, "clock_mhz": actual_mhz, "tool": tool})


def _find_imported_paths(path: str, source: bytes) -> Iterator[str]:
    """Yield the path that each name imported by the module at ``path`` would have, if it were a module."""
    package = path.rpartition("/")[0].replace("/", ".")
    tree = ast.parse(source)
    tree.body = [node for node in tree.body if not _is_type_checking_block(node)]
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package).replace(".", "/")
            yield from (f"{module}.py", *(f"{module}/{alias.name}.py" for alias in node.names))


def _is_type_checking_block(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"


def bundle_driver(files: Files, saturate: bool) -> Files:
    """Return ``files`` without the modules that the driver does not import, which need a newer Python."""
    outputs = {path: content for path, content in files.items() if not path.startswith(f"{RUNTIME_PACKAGE}/")}
    pending = [DRIVER_SCRIPT.name]
    while pending:
        importer = pending.pop()
        for path in _find_imported_paths(importer, files[importer]):
            if path in files and path not in outputs:
                outputs[path] = files[path]
                pending.append(path)
    packages = [RUNTIME_PACKAGE, *(f"{RUNTIME_PACKAGE}/{name}" for name in RUNTIME_SUBPACKAGES)]
    outputs |= {f"{package}/__init__.py": b"" for package in packages}
    return outputs | LINK_SETTINGS.write(LinkSettings(saturate), DRIVER_PREFIX)
