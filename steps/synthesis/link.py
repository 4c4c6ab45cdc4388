"""Links the modules' netlists into one hierarchical netlist, which nextpnr flattens."""

from typing import Any

from ..engine.files import Files
from ..hardware.artifacts import BRAM_TAGS, NETLIST, STRUCTURAL_NETLIST
from ..targets.family import OpenFamily
from .artifacts import BRAM_MAPPINGS


def link_netlists(files: Files, family: OpenFamily) -> Files:
    """Link, and set the contents of each block RAM that holds a ROM to a unique tag, which BRAM_TAGS resolves."""
    core = STRUCTURAL_NETLIST.read(files)
    widths = {name: width for name, (_, width) in core.ports.items()} | core.nets
    bits: dict[str, list[int | str]] = {"1'b0": ["0"]}
    next_bit = 2  # Yosys reserves 0 and 1
    for name, width in widths.items():
        bits[name] = bits[core.constants[name]] if name in core.constants else list(range(next_bit, next_bit + width))
        next_bit += width
    modules: dict[str, Any] = {}
    cells, tags = {}, []
    for instance in core.instances:  # each gets its own copy of the module, since equal layers hold different weights
        modules[instance.name] = module = NETLIST.read(files, f"{instance.directory}/")
        for cell_name, mapping in BRAM_MAPPINGS.read(files, f"{instance.directory}/").items():
            tags.append((instance.directory, cell_name, instance.name))
            family.bram_formats[mapping.cell_type].write_contents(module["cells"][cell_name], len(tags))
        cells[instance.name] = {
            "type": instance.name,
            "port_directions": {port: module["ports"][port]["direction"] for port in instance.nets},
            "connections": {port: bits[net] for port, net in instance.nets.items()},
        }
    ports = {name: {"direction": direction, "bits": bits[name]} for name, (direction, _) in core.ports.items()}
    modules["bitkiln_core"] = {"ports": ports, "cells": cells, "netnames": {}}
    modules["top"] = NETLIST.read(files, "shell/") | {"attributes": {"top": 1}}
    return NETLIST.write({"modules": modules}) | BRAM_TAGS.write(tags)
