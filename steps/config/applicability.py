"""The settings that have an effect only on some types of board."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ..errors import Error
from .board import AmdFpga, Fpga, Microcontroller, OpenFpga


class BoardRequirement(NamedTuple):
    """The type of board that a setting, a stage or an engine needs."""

    board_type: type
    description: str
    example: str

    def is_met_by(self, *boards: object) -> bool:
        """Return whether any of ``boards`` has the required type."""
        return any(isinstance(board, self.board_type) for board in boards)

    def format_error(self, subject: str) -> str:
        """Return the message for a design whose board does not meet the requirement of ``subject``."""
        return f"{subject} needs {self.description}. Set `board` to one, such as {self.example}."


ANY_FPGA = BoardRequirement(Fpga, "an FPGA board", "ulx3s-85f")
OPEN_FPGA = BoardRequirement(OpenFpga, "a Lattice or Gowin board", "ulx3s-85f")
AMD_FPGA = BoardRequirement(AmdFpga, "an AMD board", "zcu104")
MICROCONTROLLER = BoardRequirement(Microcontroller, "a microcontroller board", "mps2-an386")

# By the key of a design, of its `sweep` or of one of its `layers`.
_SETTING_REQUIREMENTS = {
    **dict.fromkeys(("target", "io", "dsps", "pe", "simd"), ANY_FPGA),
    "flow": AMD_FPGA,
    "seed": OPEN_FPGA._replace(example="ulx3s-85f (Vivado has no `seed`)"),
}
# By the key of `budget`: the boards of the stage that measures it. Settings are validated in a layer below
# pipeline.py, so this repeats a fact of its stage table; a test compares the two.
BUDGET_REQUIREMENTS = {
    **dict.fromkeys(("luts", "brams", "dsps", "latency_cycles", "interval_cycles", "fmax_mhz"), ANY_FPGA),
    **dict.fromkeys(("ram_bytes", "flash_bytes", "instructions"), MICROCONTROLLER),
}


def split_by_applicability(
    document: Mapping[str, Any], boards: Collection[object]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the settings that have an effect on one of ``boards``, and the others, by their dotted paths."""
    inapplicable = {}

    def filter_keys(section: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        retained = {}
        for key, value in section.items():
            if key not in _SETTING_REQUIREMENTS or _SETTING_REQUIREMENTS[key].is_met_by(*boards):
                retained[key] = value
            else:
                inapplicable[prefix + key] = value
        return retained

    applicable = filter_keys(document, "")
    if layers := document.get("layers"):
        applicable["layers"] = {name: filter_keys(layer, f"layers.{name}.") for name, layer in layers.items()}
    if sweep := document.get("sweep"):
        applicable["sweep"] = filter_keys(sweep, "sweep.")
    return applicable, inapplicable


def require_applicable_keys(document: Mapping[str, Any], boards: Collection[object]) -> None:
    """Raise Error if ``document`` has a setting or a budget without effect on any of ``boards``."""
    if paths := list(split_by_applicability(document, boards)[1]):
        requirement = _SETTING_REQUIREMENTS[paths[0].rpartition(".")[2]]
        raise Error(
            f"`{paths[0]}` needs {requirement.description}, such as {requirement.example}. "
            f"Change `board`, or remove: {', '.join(paths)}."
        )
    for name in document.get("budget", {}):
        if name in BUDGET_REQUIREMENTS and not BUDGET_REQUIREMENTS[name].is_met_by(*boards):
            raise Error(BUDGET_REQUIREMENTS[name].format_error(f"budget: {name}"))
