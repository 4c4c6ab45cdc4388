"""The graph of layers. It contains no weights and needs no numpy, so that planning can read it."""

from collections.abc import Sequence
from typing import Literal, Protocol, TypeVar

from msgspec import Struct, field

from .types import Tensor

# An FPGA's driver runs the preprocessing ("before") and the postprocessing ("after"); the FPGA runs the "core".
Partition = Literal["before", "core", "after"]
FORMAT_VERSION = 2


class Port(Struct, frozen=True, omit_defaults=True):
    """An input or output of the source model."""

    name: str
    shape: tuple[int, ...]  # of one sample, in the source model's layout
    dtype: str
    tensor: int  # an index into Network.tensors
    columns: tuple[str, ...] = ()  # the column name of each element of an input, if `data` has a header


class Node(Struct, frozen=True):
    """A layer's name and connections. ``inputs`` and ``output`` are indices into ``Network.tensors``."""

    name: str  # arbitrary text from the model, which must be escaped wherever it is written
    identifier: str = field(name="slug")  # valid as a file name, and unique even on a case-insensitive file system
    primitive_name: str = field(name="kind")
    inputs: tuple[int, ...]
    output: int
    partition: Partition = field(default="core", name="place")


class Network(Struct, frozen=True):
    """A directed acyclic graph of nodes, in which each tensor is defined by one input port or one node."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    tensors: tuple[Tensor, ...]
    nodes: tuple[Node, ...]  # in topological order
    version: int = 1  # in version 1, a core's ports need not correspond to the model's

    def get_nodes(self, partition: Partition) -> list[Node]:
        """Return the nodes in ``partition``, in topological order."""
        return [node for node in self.nodes if node.partition == partition]

    def get_core_inputs(self) -> list[int]:
        """Return the index of the tensor at each input port of the core."""
        if self.version == 1:
            core = self.get_nodes("core")
            return sorted({tensor for node in core for tensor in node.inputs} - {node.output for node in core})
        paths = ((port, get_preprocessing(self.nodes, port)) for port in self.inputs)
        return [path[-1].output if path else port.tensor for port, path in paths]

    def get_core_outputs(self) -> list[int]:
        """Return the index of the tensor at each output port of the core."""
        if self.version == 1:
            live_out = {port.tensor for port in self.outputs}
            live_out.update(tensor for node in self.get_nodes("after") for tensor in node.inputs)
            return [node.output for node in self.get_nodes("core") if node.output in live_out]
        paths = ((port, get_postprocessing(self.nodes, port)) for port in self.outputs)
        return [path[0].inputs[0] if path else port.tensor for port, path in paths]


class _NodeLike(Protocol):
    """The attributes that Node shares with the streamline stage's mutable layers."""

    @property
    def inputs(self) -> Sequence[int]: ...
    @property
    def output(self) -> int: ...
    @property
    def partition(self) -> Partition: ...


AnyNode = TypeVar("AnyNode", bound=_NodeLike)


def get_preprocessing(nodes: Sequence[AnyNode], port: Port) -> list[AnyNode]:
    """Return the driver's nodes from the model input ``port`` to the core, in order."""
    path: list[AnyNode] = []
    for node in nodes:
        if node.partition == "before" and node.inputs[0] == (path[-1].output if path else port.tensor):
            path.append(node)
    return path


def get_postprocessing(nodes: Sequence[AnyNode], port: Port) -> list[AnyNode]:
    """Return the driver's nodes from the core to the model output ``port``, in order."""
    path: list[AnyNode] = []
    for node in reversed(nodes):
        if node.partition == "after" and node.output == (path[0].inputs[0] if path else port.tensor):
            path.insert(0, node)
    return path
