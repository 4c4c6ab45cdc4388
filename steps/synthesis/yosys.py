"""Synthesizes one module with Yosys."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..engine.files import Files
from ..engine.sandbox import create_sandbox
from ..hardware.artifacts import MODULE_SOURCE, NETLIST, ROM_SHAPES, TOP_SOURCE
from ..runtime.bit_packing import to_hex
from ..targets.family import FpgaFamily, OpenFamily
from ..tools.yowasp import run_yosys
from .artifacts import BRAM_MAPPINGS, UTILIZATION, Utilization
from .rom_mapping import find_bram_mappings, generate_placeholder

UNROLLED_ADDER = "bk_add.v"  # the kernel that only `io: parallel` instantiates


def synthesize_module(files: Files, family: FpgaFamily) -> Files:
    """Synthesize with random placeholders in the ROMs, by which their bits are then located in the block RAMs."""
    rom_shapes = ROM_SHAPES.read_optional(files) or {}
    placeholders = {name: generate_placeholder(name, *shape) for name, shape in rom_shapes.items()}
    top_source = TOP_SOURCE.read_optional(files) or MODULE_SOURCE.read(files)
    top = re.findall(rb"^module (\w+)", top_source, re.MULTILINE)[0].decode()
    sources = sorted(name for name in files if name.endswith(".v"))
    with create_sandbox({**files, **{name: to_hex(bits) for name, bits in placeholders.items()}}) as sandbox:
        run_yosys(sandbox, *format_script(sources, top, family, is_unrolled=UNROLLED_ADDER in files))
        module = NETLIST.decode(sandbox.read_file(NETLIST.name))["modules"][top]
    outputs = UTILIZATION.write(compute_utilization(module, family))
    if isinstance(family, OpenFamily):  # otherwise the vendor's tools build the netlist
        _strip_debug_information(module)
        outputs |= NETLIST.write(module) | BRAM_MAPPINGS.write(find_bram_mappings(module, placeholders, family))
    return outputs


def compute_utilization(module: dict[str, Any], family: FpgaFamily) -> Utilization:
    """Return the resources that the cells of ``module`` use."""
    cell_counts = Counter(cell["type"] for cell in module["cells"].values())
    luts, brams, dsps = (
        sum(cell_counts[cell_type] * size for cell_type, size in sizes.items())
        for sizes in (family.lut_cells, family.bram_cells, family.dsp_cells)
    )
    ffs = sum(count for cell_type, count in cell_counts.items() if cell_type.startswith(family.flip_flop_prefix))
    return Utilization(luts, brams, dsps, ffs)


def format_script(sources: Sequence[str], top: str, family: FpgaFamily, is_unrolled: bool) -> list[str]:
    """Return the Yosys commands that synthesize the module ``top`` of ``sources`` into NETLIST."""
    synthesize = f"{family.synthesis_command} -top {top}"
    commands = [f"read_verilog -defer {' '.join(sources)}"]
    if is_unrolled:
        commands += [
            # Adders must become carry chains before flattening, or they merge into very large $macc cells.
            f"{synthesize} -run :{family.coarse_label}; proc; wreduce; alumacc",
            # ABC9's verification and its final resynthesis take very long on such graphs.
            "scratchpad -set abc9.verify 0; scratchpad -set abc9.nomfs 1",
            f"{synthesize} -run {family.coarse_label}:check",
        ]
    else:
        commands.append(f"{synthesize} -run :check")
    return [*commands, "opt_clean -purge; check -assert", f"json -o {NETLIST.name} {top}"]


def _strip_debug_information(module: dict[str, Any]) -> None:
    """Source locations and internal names make up most of a netlist, and nothing reads them."""
    module["attributes"] = {}
    module.pop("parameter_default_values", None)
    module["netnames"] = {
        name: {"bits": net["bits"]} for name, net in module["netnames"].items() if not net["hide_name"]
    }
    for cell in module["cells"].values():
        cell["attributes"] = {key: value for key, value in cell["attributes"].items() if key.isupper()}
    module["cells"] = {f"{cell['type']}_{index}": cell for index, cell in enumerate(module["cells"].values())}
