"""The schema of board files, and the lookup of a board among the project's and the built-in ones."""

from functools import cache, lru_cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, cast

from msgspec import Meta, Struct, defstruct
from msgspec.structs import asdict

from ..errors import Error, error_context, format_suggestion
from ..targets.cpus import CpuName
from ..targets.registry import load_family
from .document import ConfigStruct, convert_document, parse_yaml, read_file

if TYPE_CHECKING:
    from ..targets.family import FpgaFamily, OpenFamily

# These strings are written into constraint files and command lines.
Word = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9][\w+]*\Z")]
Name = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9][\w.:+-]*\Z")]
Pin = Word | Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(gt=0)]
Address = Annotated[int, Meta(ge=0, lt=2**32)]
Megahertz = Annotated[float, Meta(gt=0, le=2000)]


class Device(ConfigStruct, frozen=True):
    """An FPGA. Its family's ``device_type`` adds the fields that select one."""

    family: str


class Pins(ConfigStruct, frozen=True):
    """The package pins of the top-level module."""

    clock: Pin
    rx: Pin
    tx: Pin
    high: tuple[Pin, ...] = ()  # outputs that are driven to a constant level
    low: tuple[Pin, ...] = ()

    def __post_init__(self) -> None:
        names = [str(pin) for pin in (self.clock, self.rx, self.tx, *self.high, *self.low)]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"pin {repeated[0]} is assigned more than once")


class Resources(ConfigStruct, frozen=True):
    """The resources that a design may use."""

    luts: Positive
    brams: Annotated[int, Meta(ge=0)]
    dsps: Annotated[int, Meta(ge=0)]


class Fpga(ConfigStruct, frozen=True):
    """A board with an FPGA."""

    device: Device
    resources: Resources
    clock_mhz: Megahertz

    @property
    def family(self) -> FpgaFamily:
        return load_family(self.device.family)

    def uses_dsps(self, is_enabled: bool) -> bool:
        """Return whether multipliers go into DSP blocks, given the design's ``dsps`` setting."""
        return is_enabled and bool(self.family.dsp_cells)


class OpenFpga(Fpga, frozen=True):
    """A board whose bitstream is built with open-source tools, and which the host reaches over a UART."""

    pins: Pins
    baud: Positive = 115200
    programmer: Name | None = None  # openFPGALoader's name for the board

    @property
    def family(self) -> OpenFamily:
        return cast("OpenFamily", super().family)


class AmdDevice(Device, frozen=True):
    """An AMD device, by Vivado's name for it."""

    part: Name


class AmdSystem(ConfigStruct, frozen=True):
    """The platform that connects the core to a host."""

    kind: Literal["zynq7", "zynqmp", "alveo"]
    board_part: Name | None = None
    platform: Name | None = None

    def __post_init__(self) -> None:
        if self.kind == "alveo" and not self.platform:
            raise ValueError("an Alveo card needs `platform`")
        if self.kind == "zynq7" and not self.board_part:
            raise ValueError("a Zynq-7000 needs `board_part`, whose preset has the frequency of its I/O PLL")


class AmdFpga(Fpga, frozen=True):
    """A board that AMD's tools build for."""

    device: AmdDevice
    system: AmdSystem | None = None  # without one, the kernel is for the user's own design


class Region(ConfigStruct, frozen=True):
    """An address range of flash or RAM."""

    origin: Address
    bytes: Positive

    def __post_init__(self) -> None:
        if self.origin % 8 or self.origin + self.bytes > 2**32:
            raise ValueError(f"`origin` {self.origin:#x} must be a multiple of 8, and the region must end below 2**32")

    def contains(self, other: Region) -> bool:
        """Return whether ``other`` has the same origin and is no larger."""
        return self.origin == other.origin and self.bytes >= other.bytes


class Uart(ConfigStruct, frozen=True):
    """The UART that the host is connected to."""

    kind: Literal["cmsdk", "stm32", "ns16550"]
    address: Address


class Change(ConfigStruct, frozen=True):
    """A read-modify-write of a 32-bit register, which is then polled until all bits of ``until`` are set."""

    address: Address
    clear: Address = 0
    set: Address = 0
    until: Address = 0


class Microcontroller(ConfigStruct, frozen=True):
    """A board with a microcontroller."""

    cpu: CpuName
    clock_mhz: Megahertz  # of the UART, after `setup`
    flash: Region
    ram: Region
    uart: Uart
    baud: Positive = 115200
    setup: tuple[Change, ...] = ()

    def __post_init__(self) -> None:
        first, second = sorted((self.flash, self.ram), key=lambda region: region.origin)
        if first.origin + first.bytes > second.origin:
            raise ValueError(f"`flash` and `ram` overlap at address {second.origin:#x}")


AnyFpga = OpenFpga | AmdFpga
Board = AnyFpga | Microcontroller


def load_board(name: str, project_boards: Path) -> Board:
    """Return the board ``name`` from the directory ``project_boards``, or else the built-in one."""
    built_in = Path(import_module("...boards", __name__).__path__[0])
    paths = {
        path.stem.casefold(): path
        for directory in (built_in, project_boards)
        for path in sorted(directory.glob("*"))
        if path.suffix in (".yaml", ".yml")
    }
    if name.casefold() not in paths:
        raise Error(f"board: there is no board {name!r}. {format_suggestion(name, paths)}")
    path = paths[name.casefold()]
    with error_context(f"board file {path.name}"):
        return _decode_board(read_file(path))


@lru_cache(maxsize=64)
def _decode_board(content: bytes) -> Board:
    document = parse_yaml(content)
    if "cpu" in document:
        return convert_document(document, Microcontroller)
    device = document.get("device")
    if not isinstance(device, dict) or "family" not in device:
        raise Error("a board needs `cpu`, or `device` with a `family`.")
    board_type, schema = _create_fpga_schema(load_family(str(device["family"])).device_type)
    return board_type(**asdict(convert_document(document, schema)))


@cache
def _create_fpga_schema(device_type: type[Device]) -> tuple[type[AnyFpga], type[Struct]]:
    """Return the board class for ``device_type``, and a subclass that validates it, which could not be pickled."""
    board_type = AmdFpga if device_type is AmdDevice else OpenFpga
    return board_type, defstruct(board_type.__name__, [("device", device_type)], bases=(board_type,))
