"""The files that the FPGA stages exchange, by the stage that writes them."""

from collections.abc import Mapping
from typing import Any

from ..artifact import Artifact
from ..ir.streams import Ports
from .dataflow_graph import DataflowGraph
from .netlist import StructuralNetlist

# folding
DATAFLOW_GRAPH = Artifact("circuit.json", DataflowGraph)
STREAMS = Artifact("streams.json", Ports)  # ports.json without the number formats, which calibration changes
ESTIMATE = Artifact("estimate.json", dict[str, Any])  # becomes the codegen stage's metrics
SHELL_ESTIMATE = Artifact("shell.json", dict[str, int])

# codegen
MODULE_SOURCE = Artifact("module.v", bytes)
ROM_SHAPES = Artifact("roms.json", dict[str, tuple[int, int]])  # depth and width, by the name of the ROM's .hex file
CORE_SOURCE = Artifact("core.v", bytes)
TOP_SOURCE = Artifact("top.v", bytes)
STRUCTURAL_NETLIST = Artifact("wiring.json", StructuralNetlist)

# synthesis
NETLIST = Artifact("netlist.json", dict[str, Any], is_indented=False)  # in Yosys's JSON format
BRAM_TAGS = Artifact("tags.json", list[tuple[str, str, str]])  # directory, cell and instance of the tags 1, 2, ...
BRAM_CONTENTS = Artifact("contents.json", dict[str, str], is_indented=False)  # a hexadecimal number for each cell


def read_tagged_contents(files: Mapping[str, bytes]) -> list[str]:
    """Return the contents of the block RAMs with the tags 1, 2, ..., each as a hexadecimal number."""
    contents = BRAM_CONTENTS.read_all(files)
    return [contents[directory][cell] for directory, cell, _ in BRAM_TAGS.read(files)]
