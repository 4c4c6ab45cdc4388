"""The folding step for ``io: parallel``, where the core is one module and each beat is a complete sample."""

from msgspec import structs

from ..engine.files import Files
from ..hardware.artifacts import DATAFLOW_GRAPH, SHELL_ESTIMATE, STREAMS
from ..hardware.compute_units import get_core_nodes, require_integer
from ..hardware.dataflow_graph import UNROLLED_CORE_NAME, Branch, Connection, DataflowGraph, Edge, Parallelism
from ..ir.artifacts import NETWORK
from ..ir.streams import Ports, Stream
from ..ir.types import Tensor
from ..targets.family import FpgaFamily
from .estimate import Estimator

MAX_CYCLES_PER_LAYER = 64  # an upper bound, for the simulator's timeout


def _create_stream(tensor: Tensor) -> Stream:
    return Stream(require_integer(tensor.type), tensor.size, lanes=tensor.size)


def connect_unrolled_core(files: Files, family: FpgaFamily) -> Files:
    """Return the dataflow graph of a core with one module, its streams, and the estimate of its shell."""
    network = NETWORK.read(files)
    layer_count = len(get_core_nodes(network))
    ports = Ports(
        tuple(_create_stream(network.tensors[tensor]) for tensor in network.get_core_inputs()),
        tuple(_create_stream(network.tensors[tensor]) for tensor in network.get_core_outputs()),
    )
    connections = []
    for index, stream in enumerate(ports.inputs):
        edge = Edge(stream, (Branch(stream.lanes, 0),), from_port=True)
        connections.append(Connection(f"s{index}", edge, f"s{index}", (f"{UNROLLED_CORE_NAME}.in{index}",)))
    for index, stream in enumerate(ports.outputs):
        edge = Edge(stream, (Branch(stream.lanes, 0, is_port=True),))
        connections.append(Connection(f"m{index}", edge, f"{UNROLLED_CORE_NAME}.out{index}", (f"m{index}",)))
    graph = DataflowGraph(
        parallelism={UNROLLED_CORE_NAME: Parallelism(1)},
        saturating_layers=(UNROLLED_CORE_NAME,),
        connections=tuple(connections),
        ports=ports,
        initiation_interval=1,
        max_latency=MAX_CYCLES_PER_LAYER * layer_count,
    )
    shell_cost = Estimator(family, use_dsps=False).estimate_shell(ports)
    return DATAFLOW_GRAPH.write(graph) | STREAMS.write(ports) | SHELL_ESTIMATE.write(structs.asdict(shell_cost))
