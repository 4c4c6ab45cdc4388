"""Chooses fixed-point formats with power-of-two scales from the peak magnitude of each tensor on ``data``."""

import math

import numpy as np

from ..errors import Error
from ..ir.arrays import Array
from ..ir.dataset import Dataset
from ..ir.layers import Product, Rearrange
from ..ir.types import MAX_BITS, Integer
from ..runtime.execute import iterate_chunks
from ..runtime.ports import to_tensors
from ..runtime.reference import run_layer
from .formats import FixedPointFormat
from .mutable_network import MutableLayer, MutableNetwork

MAX_CALIBRATED_BITS = 32
MIN_SCALE_EXPONENT = -100
NON_NEGATIVE_FUNCTIONS = ("abs", "exp", "sigmoid", "sqrt", "square")


def calibrate_formats(
    network: MutableNetwork,
    owners: dict[int, MutableLayer],
    groups: dict[int, set[int]],
    bits: dict[int, int],
    dataset: Dataset,
) -> dict[int, FixedPointFormat]:
    """Return a format for each tensor in ``owners``, which maps it to its producer, or else to its first reader.

    ``groups`` has the tensors that share each tensor's format, and ``bits`` has each tensor's requested width.
    """
    max_bits = dict.fromkeys(owners, MAX_CALIBRATED_BITS)
    for layer in network.layers:
        if isinstance(layer.primitive, Product):
            operand_bits = (MAX_BITS - 1 - layer.primitive.reduction_size.bit_length()) // 2
            for tensor in max_bits.keys() & layer.inputs:
                max_bits[tensor] = min(max_bits[tensor], operand_bits)
    peaks, formats = _measure_peaks(network, owners, dataset), {}
    for tensor in owners:
        group = groups[tensor]
        width = min(max(bits[member] for member in group), *(max_bits[member] for member in group))
        is_non_negative = all(_is_non_negative(network, owners[member], member) for member in group)
        is_signed = width == MAX_CALIBRATED_BITS or not is_non_negative
        code_type = Integer.from_bits(width, is_signed, narrow=is_signed)
        max_magnitude = max(peaks[member] for member in group) * get_headroom(width) or 1
        exponent = max(math.frexp(max_magnitude / code_type.hi)[1], MIN_SCALE_EXPONENT)
        formats[tensor] = FixedPointFormat(code_type, math.ldexp(1, exponent))
    return formats


def get_headroom(bits: int) -> float:
    """Return the minimum ratio of a format's range to the measured peak. It grows with ``bits``, up to 4."""
    return float(2 ** min((bits - 4) / 12, 2))


def _is_non_negative(network: MutableNetwork, owner: MutableLayer, tensor: int) -> bool:
    """Return whether the ops of ``owner`` prove that ``tensor`` is non-negative.

    Using the signs observed in the data instead would let recalibration change the hardware.
    """
    if owner.output != tensor:
        return False
    if network.is_selection(owner):
        primitive = owner.primitive
        return not isinstance(primitive, Rearrange) or primitive.pad_value is None or primitive.pad_value.min() >= 0
    for op in reversed(owner.ops):
        has_non_negative_operand = op.operand is not None and op.operand.min() >= 0
        if op.function != "min" or not has_non_negative_operand:
            return (op.function == "max" and has_non_negative_operand) or op.function in NON_NEGATIVE_FUNCTIONS
    return False


def _measure_peaks(network: MutableNetwork, owners: dict[int, MutableLayer], dataset: Dataset) -> dict[int, float]:
    """Return the largest magnitude of each tensor in ``owners`` when the float network runs on ``dataset``."""
    graph, layers = network.build_network()
    last_readers = {tensor: node for node in graph.nodes for tensor in node.inputs}
    peaks, first_row = dict.fromkeys(owners, 0.0), 0

    def record_peak(tensor: int, values: Array) -> None:
        if tensor in peaks:
            row_peaks = np.abs(values).max(1)
            if not (is_finite := np.isfinite(row_peaks)).all():
                raise Error(
                    f"layer {owners[tensor].name!r} gives NaN or infinity on row {first_row + is_finite.argmin()} of "
                    "`data`, which fixed point cannot represent."
                )
            peaks[tensor] = max(peaks[tensor], float(row_peaks.max()))

    for chunk in iterate_chunks(graph, dataset.inputs):
        tensors = dict(zip(chunk, to_tensors(graph, list(chunk.values())), strict=True))
        row_count = len(tensors[graph.inputs[0].tensor])
        for tensor, values in tensors.items():
            record_peak(tensor, values)
        for node, layer in zip(graph.nodes, layers, strict=True):
            tensors[node.output] = run_layer(layer, [tensors[tensor] for tensor in node.inputs])[0]
            record_peak(node.output, tensors[node.output])
            for tensor in {tensor for tensor in node.inputs if last_readers[tensor] is node}:
                del tensors[tensor]
        first_row += row_count
    return peaks
