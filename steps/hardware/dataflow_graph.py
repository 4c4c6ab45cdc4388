"""An FPGA design after folding: each layer's parallelism, and the streams that connect the layers.

Planning reads it, so this module must not import numpy.
"""

from msgspec import Struct

from ..ir.streams import Ports, Stream

UNROLLED_CORE_NAME = "network"  # replaces the layer identifiers with `io: parallel`, where all layers are one module


class Parallelism(Struct, frozen=True):
    """A layer's folding factors."""

    pe: int  # processing elements: the outputs computed in parallel
    simd: int = 1  # the inputs that each processing element reads per cycle


class Branch(Struct, frozen=True):
    """The part of an edge that leads to one reader."""

    lanes: int
    fifo_depth: int  # in beats of the writer's width; 0 for no FIFO
    is_port: bool = False


class Edge(Struct, frozen=True):
    """The hardware from a tensor's writer to its readers: a fork, then a FIFO and a width converter per reader."""

    stream: Stream
    branches: tuple[Branch, ...]
    from_port: bool = False

    @property
    def is_wire(self) -> bool:
        """Whether the edge is a direct connection, which needs no module."""
        return not self.from_port and self.branches == (Branch(self.stream.lanes, 0),)


class Connection(Struct, frozen=True):
    """An edge and its endpoints: a layer's ``IDENTIFIER.out`` or ``IDENTIFIER.in0``, or the core's ``s0`` or ``m0``."""

    name: str
    edge: Edge
    writer: str
    readers: tuple[str, ...]  # one per branch


class DataflowGraph(Struct, frozen=True):
    """The result of folding, from which the core is generated."""

    parallelism: dict[str, Parallelism]  # by layer identifier
    saturating_layers: tuple[str, ...]  # the identifiers of the layers that can saturate
    connections: tuple[Connection, ...]
    ports: Ports
    initiation_interval: int  # the predicted cycles between consecutive samples
    max_latency: int  # an upper bound, in cycles
