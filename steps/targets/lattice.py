"""What Lattice's families share: nextpnr's device options, and the block RAM sections of its text configuration."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

from ..config.board import Device, Positive, Word
from .family import CONSTRAINTS_FILE, ROUTED_FILE, OpenFamily

if TYPE_CHECKING:
    from ..engine.sandbox import Sandbox

_BRAM_SECTION = rb"(?m)^(\.(?:bram_init|ram_data) [\d ]+\n)((?:[0-9a-f ]+\n)+)"


class LatticeDevice(Device, frozen=True):
    """A Lattice device, in nextpnr's terms."""

    size: Word  # such as 85k or up5k
    package: Word
    speed: Positive | None = None
    clock_on_pll_pad: bool = False  # iCE40: the clock pin is the PLL's own pad


class LatticeFamily(OpenFamily, frozen=True):
    """A family whose routed design is a text file with one section per block RAM."""

    device_type = LatticeDevice
    constraints_option: ClassVar[str]
    output_option: ClassVar[str]
    pack_command: ClassVar[tuple[str, ...]]

    def parse_tag(self, section: bytes) -> int:
        """Return the lowest 16 or more bits of a block RAM's ``section``."""
        raise NotImplementedError

    def format_section(self, contents: str) -> str:
        """Return the section that nextpnr would write for the hexadecimal ``contents``."""
        raise NotImplementedError

    def get_router_arguments(self, device: LatticeDevice) -> list[str]:
        speed = ["--speed", str(device.speed)] if device.speed else []
        files = [self.constraints_option, CONSTRAINTS_FILE, self.output_option, ROUTED_FILE]
        return [f"--{device.size}", "--package", device.package, *speed, *files]

    def patch_brams(self, routed: bytes, get_contents: Callable[[int], str]) -> bytes:
        def patch_section(match: re.Match[bytes]) -> bytes:
            tag = self.parse_tag(match[2])
            return match[1] + self.format_section(get_contents(tag)).encode() if tag else match[0]

        return re.sub(_BRAM_SECTION, patch_section, routed)

    def pack_bitstream(self, sandbox: Sandbox, device: LatticeDevice, output_name: str) -> None:
        from ..tools.yowasp import run_yowasp  # a null build does not need it

        run_yowasp(sandbox, self.distributions[0], *self.pack_command, ROUTED_FILE, output_name)
