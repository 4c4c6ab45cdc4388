"""Generates the network as a library for CMake, PlatformIO and Arduino: one C header and one C++ translation unit."""

import re
from itertools import batched
from typing import NamedTuple

from ..engine.files import Files
from ..ir.artifacts import KERNEL_SOURCE, NETWORK, PORT_SCALES
from ..ir.network import Port
from ..ir.types import Tensor
from ..targets.cpus import CPUS
from ..tools.jinja import render_template
from .artifacts import LAYOUT, LIBRARY_TEMPLATES
from .program import ALIGNMENT, concatenate_weights

WEIGHT_BYTES_PER_LINE = 28
RESERVED_PREFIXES = ("R", "W", "X")  # <unistd.h> defines R_OK, W_OK and X_OK with other values


class _PortDeclaration(NamedTuple):
    """What the library's header states about an input or output."""

    label: str  # the port's name, made safe for a C comment
    shape: list[int]
    tensor: Tensor
    arena_offset: int
    quantization: tuple[float, int] | None  # scale and zero point


def to_c_identifier(name: str) -> str:
    """Return the prefix of the C symbols for the design ``name``."""
    identifier = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
    if identifier[:1].isalpha() and identifier.upper() not in RESERVED_PREFIXES:
        return identifier
    return f"model_{identifier}".rstrip("_")


def generate_library(files: Files, name: str) -> Files:
    """Return the sources, examples and build files of the library for the design ``name``."""
    network, layout, scales = NETWORK.read(files), LAYOUT.read(files), PORT_SCALES.read(files)
    library_name = to_c_identifier(name)

    def declare_port(port: Port) -> _PortDeclaration:
        label = re.sub(r"[^\w .,:;/+-]", "_", port.name, flags=re.ASCII)
        tensor, offset = network.tensors[port.tensor], layout.tensor_offsets[port.tensor]
        return _PortDeclaration(label, list(port.shape), tensor, offset, scales.get(port.name))

    kernel_headers = {path: content for path, content in files.items() if path.endswith(".h")}
    layer_sources = {call.symbol: KERNEL_SOURCE.read(files, f"{call.identifier}/") for call in layout.calls}
    variables = {
        "name": library_name,
        "layout": layout,
        "lanes": CPUS[layout.cpu].isa.lanes,
        "alignment": ALIGNMENT,
        "headers": sorted(kernel_headers),
        "symbols": list(layer_sources),
        "ports": {"input": [*map(declare_port, network.inputs)], "output": [*map(declare_port, network.outputs)]},
    }
    outputs = {
        path.format(name=library_name): render_template(files[template], files, **variables)
        for path, template in LIBRARY_TEMPLATES.items()
    }
    included_files = kernel_headers | {f"{symbol}.h": source for symbol, source in layer_sources.items()}
    included_files["weights.h"] = _format_initializer(concatenate_weights(layout, files))
    return outputs | {f"src/parts/{path}": content for path, content in included_files.items()}


def _format_initializer(content: bytes) -> bytes:
    """Return the elements of a C array initializer for ``content``."""
    lines = batched(content, WEIGHT_BYTES_PER_LINE, strict=False)
    return "".join(f"{','.join(map(str, line))},\n" for line in lines).encode()
