"""The files that cross a stage boundary, grouped by producer. hardware/artifacts.py has those of the FPGA stages."""

from typing import TYPE_CHECKING, Any

from msgspec import Struct, field

from ..artifact import ArrayArtifact, Artifact
from .network import Network, Port
from .port_formats import PortFormats
from .streams import Ports

if TYPE_CHECKING:
    from .dataset import Dataset
    from .layers import Layer
    from .source_map import SourceMap


class KernelInfo(Struct, frozen=True):
    """The symbol and the memory requirements of a layer's compiled C++ function."""

    symbol: str
    data_bytes: int
    scratch_bytes: int  # per sample
    overlap_offsets: list[int]  # ``memory_planner.KernelMemoryRequirements`` defines this field and the next
    is_pinned: bool


class LinkSettings(Struct, frozen=True, omit_defaults=True):
    """The settings of a board driver. Released drivers store it, so the JSON keys are fixed."""

    saturate: bool
    baud: int = 0  # 0 for a DMA driver
    compute_seconds: float = field(default=0, name="seconds")  # the board's expected time per sample


# import
MODEL = Artifact("model.onnx", bytes)
MODEL_INPUTS = Artifact("inputs.json", list[Port])
PORT_SCALES = Artifact("scales.json", dict[str, tuple[float, int]])  # scale and zero point of TFLite's quantized ports
DATASET: "ArrayArtifact[Dataset]" = ArrayArtifact("data")

# streamline
NETWORK = Artifact("network.json", Network)
SOURCE_MAP: "ArrayArtifact[SourceMap]" = ArrayArtifact("provenance")
PORT_FORMATS = Artifact("port_formats.json", PortFormats)


def declare_streamlined_layer(identifier: str) -> "ArrayArtifact[Layer]":
    """Return the streamline stage's artifact for the layer with ``identifier``."""
    return ArrayArtifact(f"layers/{identifier}")


# thresholds
LAYER: "ArrayArtifact[Layer]" = ArrayArtifact("layer")

# codegen
KERNEL_SOURCE = Artifact("layer.cpp", bytes)
KERNEL_DATA = Artifact("data.bin", bytes)
KERNEL_INFO = Artifact("kernel.json", KernelInfo)
PORTS = Artifact("ports.json", Ports)  # each stream also has the keys of its port format, for users' own drivers

# bitfile and firmware
DRIVER_SCRIPT = Artifact("driver.py", bytes)
LINK_SETTINGS = Artifact("link.json", LinkSettings)
DRIVER_PREFIX = "driver/"  # the directory with the files that a driver loads

# Written by every stage that has metrics. docs/python.md lists the keys.
METRICS = Artifact("report.json", dict[str, Any])
