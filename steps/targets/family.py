"""The interface between the FPGA stages and a device family. No stage holds a fact about a particular family.

A family is a step parameter, so a step's key covers the module of its own family and no other. Planning imports that
module, so it must not import numpy.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from msgspec import Struct

from ..config.board import Device, Pin
from ..hardware.bram_init import BramFormat
from .clock import Clock

if TYPE_CHECKING:
    from ..engine.sandbox import Sandbox
    from ..hardware.static_timing import TimingGraph

# Width and depth of each configuration of an 18-kbit block RAM.
BRAM_SHAPES_18K = ((1, 16384), (2, 8192), (4, 4096), (9, 2048), (18, 1024), (36, 512))
# The files in the sandbox of nextpnr and of the packer.
CONSTRAINTS_FILE = "pins.txt"
ROUTED_FILE = "routed.txt"  # the packer's input
UART_INPUT = "rx"  # the top-level port that needs a pull-up


class DelayModel(NamedTuple):
    """The delays, routing included, by which ``io: parallel`` places its pipeline registers."""

    adder_ns: float
    register_ns: float


class FpgaFamily(Struct, frozen=True, tag=str.lower, tag_field="family"):
    """What estimation and synthesis with Yosys need to know about a family."""

    device_type: ClassVar[type[Device]]  # the schema of a board file's `device`

    synthesis_command: ClassVar[str]
    coarse_label: ClassVar[str] = "coarse"  # the first label of that command after elaboration

    # How many of the board's `resources` each cell type uses.
    lut_cells: ClassVar[Mapping[str, int]]
    bram_cells: ClassVar[Mapping[str, int]]
    dsp_cells: ClassVar[Mapping[str, int]]  # empty if all multipliers are built from LUTs
    flip_flop_prefix: ClassVar[str]

    bram_shapes: ClassVar[Sequence[tuple[int, int]]] = BRAM_SHAPES_18K
    has_lut_ram: ClassVar[bool] = True
    dsp_operand_bits: ClassVar[int] = 18

    def get_delay_model(self, device: Any) -> DelayModel:
        """Return the delays of ``device``, which has the type ``device_type``."""
        raise NotImplementedError


class OpenFamily(FpgaFamily, frozen=True):
    """A family with an open-source flow down to the bitstream."""

    distributions: ClassVar[tuple[str, ...]]  # of nextpnr, then of any separate packer
    router: ClassVar[str]  # nextpnr's program name
    bitstream_suffix: ClassVar[str]
    routed_netlist_file: ClassVar[str] = "routed.json"  # ROUTED_FILE, if the packer reads the netlist itself
    has_incomplete_timing: ClassVar[bool] = False  # whether nextpnr's Fmax omits paths; see complete_timing

    bram_formats: ClassVar[Mapping[str, BramFormat]]  # by cell type

    pll_template: ClassVar[str]  # in templates/targets: drives `clk` and `locked` from `clock`
    simulation_models: ClassVar[str]  # arguments of read_verilog: Yosys's own models of the cells
    cells_template: ClassVar[str | None] = None  # in templates/targets: the models that Yosys lacks

    def list_pll_clocks(self, device: Any, input_mhz: float) -> Iterator[Clock]:
        """Yield each clock that the PLL can generate. Among equal frequencies, the preferred settings come first."""
        raise NotImplementedError

    def format_constraints(self, pins: Mapping[str, Pin], input_mhz: float) -> str:
        """Return the constraints file for ``pins``, by top-level port, and for the port ``clock``."""
        raise NotImplementedError

    def get_router_arguments(self, device: Any) -> list[str]:
        """Return nextpnr's arguments that select ``device`` and read CONSTRAINTS_FILE.

        They must also write ROUTED_FILE, unless that is ``routed_netlist_file``.
        """
        raise NotImplementedError

    def prepare_netlist(self, modules: dict[str, Any]) -> None:
        """Adapt the linked netlist's ``modules`` to nextpnr, in place."""

    def complete_timing(self, graph: TimingGraph, cells: Mapping[str, Any]) -> None:
        """Add to ``graph`` the delays that nextpnr lacks. ``cells`` are those of the routed netlist, by name."""
        raise NotImplementedError

    def patch_brams(self, routed: bytes, get_contents: Callable[[int], str]) -> bytes:
        """Return ``routed`` with each block RAM whose contents are a tag above 0 set to ``get_contents(tag)``.

        Contents are one hexadecimal number, in the bit order of the cell's ``BramFormat``.
        """
        raise NotImplementedError

    def pack_bitstream(self, sandbox: Sandbox, device: Any, output_name: str) -> None:
        """Convert ROUTED_FILE in ``sandbox`` to the bitstream ``output_name``."""
        raise NotImplementedError
