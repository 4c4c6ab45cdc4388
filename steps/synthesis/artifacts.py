"""The files that only the synthesis stage's own steps exchange, and the scripts of its Vivado project."""

from msgspec import Struct

from ..artifact import Artifact


class Utilization(Struct, frozen=True):
    """The resources that a netlist uses."""

    luts: int
    brams: int
    dsps: int
    ffs: int


class BramMapping(Struct, frozen=True, array_like=True):
    """Which parts of a module's ROMs one block RAM holds. ``rom_mapping`` defines the terms."""

    cell_type: str
    layout_index: int
    slice_indices: list[int]  # for each slice of the block RAM: the ROMs' slice that it holds, or -1


UTILIZATION = Artifact("usage.json", Utilization)
BRAM_MAPPINGS = Artifact("blocks.json", dict[str, BramMapping], is_indented=False)  # by cell name
TOOL_NAME = Artifact("tool.txt", bytes)

HLS_DIRECTORY = "hls/verilog"
HLS_ESTIMATE = Artifact("estimate.json", dict[str, float])
KERNEL_WRAPPER = Artifact("kernel.v", bytes)
CHECKPOINT_SCRIPT = Artifact("checkpoint.tcl", bytes)
LINK_SCRIPT = Artifact("link.tcl", bytes)
CHECKPOINT = Artifact("module.dcp", bytes)
MODULE_STUB = Artifact("stub.vh", bytes)
LINKED_VERILOG = Artifact("netlist.v", bytes)
CORE_TEMPLATE = "core.v.j2"
