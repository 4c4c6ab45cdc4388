"""What AMD's families share. Yosys only estimates their resources: Vivado builds the netlist and the bitstream."""

from typing import ClassVar

from ..config.board import AmdDevice
from .family import DelayModel, FpgaFamily


class AmdFamily(FpgaFamily, frozen=True):
    """An AMD family."""

    device_type = AmdDevice
    delay_model: ClassVar[DelayModel]  # estimated

    coarse_label = "prepare"
    lut_cells = (
        dict.fromkeys((*(f"LUT{inputs}" for inputs in range(1, 7)), "SRL16E", "SRLC32E", "RAM64X1S"), 1)
        | {"RAM64X1D": 2, "RAM128X1S": 2, "RAM128X1D": 4, "RAM256X1S": 4, "RAM32M": 4, "RAM64M": 4}
        | dict.fromkeys(("RAM32M16", "RAM64M8", "RAM256X1D", "RAM512X1S", "RAM32X16DR8", "RAM64X8SW"), 8)
    )
    bram_cells = {"RAMB18E1": 1, "RAMB18E2": 1, "RAMB36E1": 2, "RAMB36E2": 2}  # in units of 18 kbit
    dsp_cells = {"DSP48E1": 1, "DSP48E2": 1}
    flip_flop_prefix = "FD"

    def get_delay_model(self, device: AmdDevice) -> DelayModel:
        return self.delay_model


def format_synthesis_command(family_name: str) -> str:
    """Return the Yosys command that synthesizes a module out of context."""
    return f"synth_xilinx -family {family_name} -flatten -noiopad -noclkbuf"
