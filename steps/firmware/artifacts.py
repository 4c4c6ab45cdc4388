"""The files that only the firmware stage's own steps exchange, and the templates that they render."""

from msgspec import Struct, field

from ..artifact import Artifact
from ..config.board import Region
from ..ir.types import Tensor
from ..targets.cpus import CpuName


class KernelCall(Struct, frozen=True):
    """A call of a layer's kernel. ``data_offset`` is relative to the weights, and the other offsets to the arena."""

    identifier: str
    symbol: str
    input_offsets: list[int]
    output_offset: int
    scratch_offset: int
    data_offset: int


class MemoryLayout(Struct, frozen=True):
    """The location of each tensor in RAM, and of each layer's data in flash."""

    cpu: CpuName
    flash: Region
    ram: Region
    # The report page reads these three fields by their JSON keys.
    arena_bytes: int = field(name="arena")
    weight_bytes: int = field(name="weights")
    tensor_offsets: dict[int, int] = field(name="tensors")  # in the arena, by tensor index
    checked_inputs: list[tuple[int, Tensor]]  # the inputs whose dtype can hold invalid values, with their arena offsets
    calls: list[KernelCall]
    largest_layer: tuple[int, str] | None  # the data size and the name of the layer with the most data


LAYOUT = Artifact("layout.json", MemoryLayout)
MAIN_SOURCE = Artifact("main.cpp", bytes)
LINKER_SCRIPT = Artifact("image.ld", bytes)
RUNTIME_OBJECT = Artifact("runtime.o", bytes)
IMAGE_ELF = Artifact("design.elf", bytes)
IMAGE_BINARY = Artifact("design.bin", bytes)
IMAGE_HEX = Artifact("design.hex", bytes)
# These two exist only if the board's memories are at addresses that QEMU's machine lacks.
EMULATED_LINKER_SCRIPT = Artifact("emulated.ld", bytes)
EMULATED_ELF = Artifact("emulated.elf", bytes)

# The templates are in templates/firmware.
MAIN_TEMPLATE = "main.cpp.j2"
LINKER_SCRIPT_TEMPLATE = "image.ld.j2"
NETWORK_TEMPLATE = "network.cpp.j2"  # included by main.cpp.j2 and library.cpp.j2
EXAMPLE_TEMPLATE = "example.c.j2"  # included by predict.c.j2 and predict.ino.j2
LIBRARY_TEMPLATES = {  # by output path, in which {name} is the library's name
    "src/{name}.h": "library.h.j2",
    "src/{name}.cpp": "library.cpp.j2",
    "examples/predict.c": "predict.c.j2",
    "examples/predict/predict.ino": "predict.ino.j2",
    "CMakeLists.txt": "CMakeLists.txt.j2",
    "library.json": "library.json.j2",
    "library.properties": "library.properties.j2",
}
