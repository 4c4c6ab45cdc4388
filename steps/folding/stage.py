"""The folding step for ``io: stream``: chooses each layer's parallelism, and checks that the design fits its board."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import structs

from ..config.board import Resources
from ..config.settings import match_layer_names
from ..engine.files import Files
from ..errors import Error, error_context
from ..hardware.artifacts import DATAFLOW_GRAPH, ESTIMATE, STREAMS
from ..hardware.compute_units import MAX_ESTIMATED_UTILIZATION, ComputeUnit, get_core_nodes, get_parallelism_limits
from ..ir.arrays import list_divisors
from ..ir.artifacts import NETWORK
from ..ir.layers import Layer, read_layer
from ..ir.network import Node
from ..targets.family import FpgaFamily
from .estimate import Cost, Estimator
from .schedule import build_dataflow_graph

DEFAULT_CYCLES = 1024  # per sample, without a target; doubled until the design is within DEFAULT_UTILIZATION
DEFAULT_UTILIZATION = 0.3  # of the resources that the smallest folding leaves unused
MAX_LANES = 4096  # the limit of pe * simd in one layer
# The label of each resource in messages, and the settings that reduce its usage.
RESOURCE_HINTS = {
    "luts": ("LUTs", "Lower `fps`, that layer's `pe` and `simd`, or `bits`"),
    "brams": ("block RAMs", "Use fewer or narrower weights, or lower `fps`"),
    "dsps": ("DSPs", "Set `dsps: false`, or lower `fps`"),
}


class _Candidate(NamedTuple):
    unit: ComputeUnit
    cost: Cost


type _CandidatesByNode = Mapping[Node, Sequence[_Candidate]]  # each sequence is sorted by area


def fold_network(
    files: Files,
    family: FpgaFamily,
    resources: Resources,
    max_cycles: int | None,
    use_dsps: bool,
    overrides: list[tuple[str, dict[str, int]]],
) -> Files:
    """Return the dataflow graph, its streams and its resource estimate.

    ``max_cycles`` is the target's limit per sample, if any. ``overrides`` has the ``pe`` and ``simd`` settings for each
    pattern of layer names.
    """
    network = NETWORK.read(files)
    estimator = Estimator(family, use_dsps)
    candidates = {}
    for node in get_core_nodes(network):
        with error_context(f"layer {node.name!r}"):
            candidates[node] = _list_candidates(read_layer(files, f"{node.identifier}/"), estimator, resources)
    if max_cycles is None:
        units = _fold_for_resources(candidates, resources)
    else:
        units = _fold_for_throughput(candidates, max_cycles)
    for pattern, values in overrides:
        names = match_layer_names(pattern, (node.name for node in network.nodes))
        units |= {node: _apply_override(node, unit, values) for node, unit in units.items() if node.name in names}

    graph = build_dataflow_graph(network, units)
    if max_cycles is not None and graph.initiation_interval > max_cycles:
        node, unit = max(units.items(), key=lambda item: item[1].initiation_interval)
        raise Error(
            f"with pe={unit.pe} and simd={unit.simd}, layer {node.name!r} takes {unit.initiation_interval:,} cycles "
            f"per sample, but the target allows {max_cycles:,}. Raise its `pe` or `simd`, or lower `fps`."
        )
    layer_costs = {node: estimator.estimate_layer(unit) for node, unit in units.items()}
    edge_costs = (estimator.estimate_edge(connection.edge) for connection in graph.connections)
    costs = {f"layer {node.name!r}": cost for node, cost in layer_costs.items()}
    costs["the FIFOs and width converters"] = sum(edge_costs, Cost())
    costs["the host interface"] = estimator.estimate_shell(graph.ports)
    _check_resource_limits(costs, resources)
    estimate = {
        "estimate": structs.asdict(sum(costs.values(), Cost())) | {"interval_cycles": graph.initiation_interval},
        "layers": {
            node.name: {"pe": unit.pe, "simd": unit.simd, "cycles": unit.initiation_interval}
            | structs.asdict(layer_costs[node])
            for node, unit in units.items()
        },
        "in_driver": [node.name for node in network.nodes if node.partition != "core"],
    }
    return DATAFLOW_GRAPH.write(graph) | STREAMS.write(graph.ports) | ESTIMATE.write(estimate)


def _list_candidates(layer: Layer, estimator: Estimator, resources: Resources) -> list[_Candidate]:
    """Return every valid folding of ``layer``, sorted by area."""
    limits = get_parallelism_limits(layer)
    units = (
        ComputeUnit(layer, pe, simd)
        for pe in list_divisors(limits.pe)
        for simd in list_divisors(limits.simd)
        if pe * simd <= MAX_LANES
    )
    candidates = (_Candidate(unit, estimator.estimate_layer(unit)) for unit in units)
    return sorted(candidates, key=lambda candidate: candidate.cost.compute_area(resources))


def _select_smallest_candidate(candidates: Sequence[_Candidate], max_cycles: int) -> _Candidate:
    return next(candidate for candidate in candidates if candidate.unit.initiation_interval <= max_cycles)


def _find_min_interval(candidates: Sequence[_Candidate]) -> int:
    return min(candidate.unit.initiation_interval for candidate in candidates)


def _fold_for_throughput(candidates: _CandidatesByNode, max_cycles: int) -> dict[Node, ComputeUnit]:
    """Return each node's smallest unit that takes at most ``max_cycles`` per sample."""
    bottleneck = max(candidates, key=lambda node: _find_min_interval(candidates[node]))
    if (min_interval := _find_min_interval(candidates[bottleneck])) > max_cycles:
        raise Error(
            f"the target allows {max_cycles:,} cycles per sample, but layer {bottleneck.name!r} takes at least "
            f"{min_interval:,}. Lower `fps`, or raise `clock_mhz`."
        )
    return {node: _select_smallest_candidate(options, max_cycles).unit for node, options in candidates.items()}


def _fold_for_resources(candidates: _CandidatesByNode, resources: Resources) -> dict[Node, ComputeUnit]:
    """Return each node's unit for a design without a throughput target."""

    def estimate_utilization(max_cycles: int) -> dict[str, float]:
        costs = (_select_smallest_candidate(options, max_cycles).cost for options in candidates.values())
        return sum(costs, Cost()).compute_utilization(resources)

    # The budget is on top of the smallest folding: fixed costs, such as the weights, do not fall with the throughput.
    max_interval = max(options[0].unit.initiation_interval for options in candidates.values())
    baseline = estimate_utilization(max_interval)
    budget = {resource: used + (1 - used) * DEFAULT_UTILIZATION for resource, used in baseline.items()}
    cycles = max(DEFAULT_CYCLES, *map(_find_min_interval, candidates.values()))
    while cycles < max_interval and any(used > budget[name] for name, used in estimate_utilization(cycles).items()):
        cycles *= 2
    return _fold_for_throughput(candidates, cycles)


def _apply_override(node: Node, unit: ComputeUnit, values: Mapping[str, int]) -> ComputeUnit:
    """Return ``unit`` with the ``pe`` and ``simd`` in ``values``. Raise Error if they are invalid for its layer."""
    limits = get_parallelism_limits(unit.layer)
    for name, value in values.items():
        if (limit := getattr(limits, name)) % value:
            divisors = ", ".join(map(str, list_divisors(limit)))
            raise Error(f"layers: {name}={value} is invalid for layer {node.name!r}. Choose from: {divisors}.")
    pe, simd = values.get("pe", unit.pe), values.get("simd", unit.simd)
    if pe * simd > MAX_LANES:
        raise Error(f"layers: pe={pe} times simd={simd} exceeds the limit of {MAX_LANES:,} in layer {node.name!r}.")
    return ComputeUnit(unit.layer, pe, simd)


def _check_resource_limits(costs: Mapping[str, Cost], resources: Resources) -> None:
    """Raise Error if the sum of ``costs``, which are by component, exceeds ``resources``."""
    total = sum(costs.values(), Cost())
    for resource, utilization in total.compute_utilization(resources).items():
        if utilization > (MAX_ESTIMATED_UTILIZATION if resource == "luts" else 1):  # only the LUT estimate is inexact
            largest = max(costs, key=lambda component: getattr(costs[component], resource))
            label, hint = RESOURCE_HINTS[resource]
            raise Error(
                f"the design needs about {getattr(total, resource):,} {label}, but the board has "
                f"{getattr(resources, resource):,}. The largest component is {largest}, with "
                f"{getattr(costs[largest], resource):,}. {hint}, or choose a larger board."
            )
