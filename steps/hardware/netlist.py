"""The core as instances and nets. Its Verilog and its linked netlist are both generated from this."""

from typing import Self

from msgspec import Struct

from ..ir.streams import Ports


class Instance(Struct):
    """An instance of a layer's or an edge's module."""

    name: str
    module: str
    directory: str  # of its ROM files and its steps, such as layers/dense_1
    nets: dict[str, str]  # by port name; "1'b0" is a constant
    has_roms: bool = False


class StructuralNetlist(Struct):
    """The module ``bitkiln_core``, which has instances but no logic of its own."""

    ports: dict[str, tuple[str, int]]  # direction and width, by name
    nets: dict[str, int]  # width, by name
    constants: dict[str, str]  # the value of each output that no instance drives
    instances: list[Instance]

    @classmethod
    def from_ports(cls, ports: Ports) -> Self:
        """Return an empty core with AXI4-Stream ``ports`` and the flag ``saturated``, which only a reset clears."""
        signals = {"aclk": ("input", 1), "aresetn": ("input", 1)}
        for side, streams, data_direction, ready_direction in (
            ("s", ports.inputs, "input", "output"),
            ("m", ports.outputs, "output", "input"),
        ):
            for index, stream in enumerate(streams):
                prefix = f"{side}{index}_axis_t"
                signals |= {
                    f"{prefix}data": (data_direction, 8 * stream.beat_bytes),
                    f"{prefix}valid": (data_direction, 1),
                    f"{prefix}ready": (ready_direction, 1),
                }
                if side == "m":
                    signals[f"{prefix}last"] = data_direction, 1
        return cls(signals | {"saturated": ("output", 1)}, {}, {}, [])
