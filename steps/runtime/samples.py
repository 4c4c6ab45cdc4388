"""Selects or generates the input samples on which a build is verified."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..ir.arrays import Array
from ..ir.artifacts import NETWORK
from ..ir.dataset import Dataset
from ..ir.layers import read_layers
from ..ir.network import Network, Port
from ..ir.types import ElementType, Integer
from .execute import run_nodes
from .ports import to_tensors


class RowLimits(NamedTuple):
    """Limits the number of verified rows by their total cost, so that a large model's check stays short."""

    max_operations: int
    max_elements: int  # of all layers' outputs
    min_rows: int
    max_rows: int


LAYERWISE_LIMITS = RowLimits(max_operations=5 * 10**8, max_elements=2**21, min_rows=1, max_rows=256)
DATA_LIMITS = RowLimits(max_operations=5 * 10**9, max_elements=2**25, min_rows=64, max_rows=2048)
RANDOM_LIMITS = RowLimits(max_operations=5 * 10**8, max_elements=2**21, min_rows=8, max_rows=48)
MAX_OUTPUT_ELEMENTS = 2**26  # over all compared rows of `data`; random rows are limited to an eighth of it


def _count_rows(network: Network, operation_count: int, limits: RowLimits) -> int:
    element_count = sum(network.tensors[node.output].size for node in network.nodes)
    row_count = min(limits.max_operations // max(operation_count, 1), limits.max_elements // max(element_count, 1))
    return min(max(row_count, limits.min_rows), limits.max_rows)


def count_layerwise_rows(network: Network, operation_count: int) -> int:
    """Return the number of rows on which every intermediate tensor is compared, at ``operation_count`` per row."""
    return _count_rows(network, operation_count, LAYERWISE_LIMITS)


def choose_rows(network: Network, operation_count: int, data: Dataset | None) -> list[Array]:
    """Return the input tensors of the rows that are compared with the source model: from ``data``, or else random.

    Rows of ``data`` are shuffled, so that every prefix is representative even if the file is sorted by class or time.
    """
    max_rows = MAX_OUTPUT_ELEMENTS // sum(network.tensors[port.tensor].size for port in network.outputs)
    if data is None:
        row_count = min(_count_rows(network, operation_count, RANDOM_LIMITS), max(max_rows // 8, 2))
        return to_tensors(network, generate_random_inputs(network, row_count))
    row_count = min(_count_rows(network, operation_count, DATA_LIMITS), max(max_rows, 8), len(data.inputs[0]))
    rows = np.random.default_rng(0).choice(len(data.inputs[0]), row_count, replace=False)
    return to_tensors(network, [x[rows] for x in data.inputs])


def generate_random_inputs(network: Network, row_count: int) -> list[Array]:
    """Return ``row_count`` random samples for each input of ``network``, from a fixed seed."""
    rng = np.random.default_rng(0)
    return [_generate_samples(rng, port, network.tensors[port.tensor].type, row_count) for port in network.inputs]


def _generate_samples(rng: np.random.Generator, port: Port, element_type: ElementType, row_count: int) -> Array:
    """Return random samples for ``port``.

    Float rows have several magnitudes, since the model's input range is unknown. Some are quantized, to test ties.
    """
    shape = row_count, *port.shape
    if isinstance(element_type, Integer):
        lo, hi = (element_type.lo, element_type.hi) if element_type.bits <= 16 else (0, 32)
        return np.asarray(lo + element_type.stride * rng.integers(0, (hi - lo) // element_type.stride + 1, shape))
    x = rng.standard_normal(shape, np.float32)
    x[1::6] = np.rint(x[1::6] * 64) / 64
    x[2::6] = np.abs(x[2::6]) % 1
    x[3::6] *= 4
    x[4::6] = np.rint(np.abs(x[4::6]) * 128 % 255)
    x[5::6] /= 8
    return x


def generate_core_test_vectors(files: Mapping[str, bytes], row_count: int) -> tuple[list[Array], list[Array]]:
    """Return ``row_count`` random inputs for the core of the network in ``files``, and the reference's outputs."""
    network = NETWORK.read(files)
    inputs = to_tensors(network, generate_random_inputs(network, row_count))
    tensors = {port.tensor: x for port, x in zip(network.inputs, inputs, strict=True)}
    run_nodes(network.nodes, read_layers(files, network.nodes), tensors, saturate=True)
    core_inputs = [tensors[index] for index in network.get_core_inputs()]
    return core_inputs, [tensors[index] for index in network.get_core_outputs()]
