"""Runs a network, or the layers outside its core, with the reference implementation."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from ..errors import Error
from ..ir.activations import OpSequence
from ..ir.arrays import Array
from ..ir.functions import evaluate_ops
from ..ir.layers import Layer
from ..ir.network import Network, Node
from ..ir.types import Integer
from .reference import apply_activation, run_layer, run_primitive

Tensors = dict[int, Array]  # by tensor index
# Runs the core's layers: takes the core's inputs, and returns its outputs and whether a calibrated layer saturated.
CoreRunner = Callable[[list[Array]], tuple[list[Array], bool]]

MAX_CHUNK_ELEMENTS = 2**21  # of the largest tensor


class SaturationError(Error):
    """A value exceeded the range of its format. ``row`` is None if the engine cannot identify the sample."""

    def __init__(self, description: str, row: int | None) -> None:
        super().__init__(description, row)
        self.description, self.row = description, row

    def __str__(self) -> str:
        return f"{self.description} Add such rows to `data`, widen a declared format, or set `saturate: true` to clamp."


def create_saturation_error(row: int | None) -> SaturationError:
    """Return the error for saturation on ``row`` in an engine that has a single flag for all layers."""
    return SaturationError(f"a layer saturated{'' if row is None else f' on row {row}'}.", row)


def _diagnose_saturation(node: Node, layer: Layer, inputs: Sequence[Array], first_row: int) -> SaturationError:
    """Return an error that names the first element on which ``layer`` saturates for ``inputs``."""
    output_type, activation, scale = (
        layer.output.type,
        layer.original_activation or layer.activation,
        layer.output_scale,
    )
    assert isinstance(output_type, Integer)
    accumulators = run_primitive(layer, inputs)
    codes = apply_activation(layer.activation, accumulators, layer.accumulator_type, layer.unclamped_output_type)
    row, element = np.argwhere((codes < output_type.lo) | (codes > output_type.hi))[0].tolist()
    description = f"layer {node.name!r} saturated on row {first_row + row}"
    if scale is not None and isinstance(activation, OpSequence):  # drivers with network version 1 store neither
        value = evaluate_ops(activation.ops, accumulators[row].astype(np.float64))[element] * scale
        lo, hi = output_type.lo * scale, output_type.hi * scale
        description += f": element {element} is {value:.6g}, outside its format's range of {lo:.6g} to {hi:.6g}"
    return SaturationError(f"{description}.", first_row + row)


def locate_saturation(
    network: Network, layers: Mapping[str, Layer], inputs: Sequence[Array], error: SaturationError, first_row: int = 0
) -> SaturationError:
    """Return an engine's ``error`` with the layer, row and value added, by rerunning ``inputs`` on the reference."""
    rows = slice(None) if error.row is None else slice(error.row, error.row + 1)
    try:
        run_network(network, layers, [x[rows] for x in inputs], saturate=False, first_row=first_row + (error.row or 0))
    except SaturationError as detailed_error:
        return detailed_error
    return error


def iterate_chunks(network: Network, inputs: Sequence[Array]) -> Iterator[Tensors]:
    """Yield ``inputs`` by tensor index in chunks of samples, so that memory use is independent of the sample count."""
    chunk_size = max(MAX_CHUNK_ELEMENTS // max(tensor.size for tensor in network.tensors), 1)
    for start in range(0, max(len(inputs[0]), 1), chunk_size):
        yield {port.tensor: x[start : start + chunk_size] for port, x in zip(network.inputs, inputs, strict=True)}


def run_nodes(
    nodes: Iterable[Node], layers: Mapping[str, Layer], tensors: Tensors, saturate: bool, first_row: int = 0
) -> None:
    """Add the outputs of ``nodes`` to ``tensors``. Saturation raises SaturationError unless ``saturate`` is true."""
    for node in nodes:
        layer, inputs = layers[node.identifier], [tensors[index] for index in node.inputs]
        tensors[node.output], is_saturated = run_layer(layer, inputs)
        if is_saturated and not saturate:
            raise _diagnose_saturation(node, layer, inputs, first_row)


def run_network(
    network: Network,
    layers: Mapping[str, Layer],
    inputs: Sequence[Array],
    saturate: bool,
    run_core: CoreRunner | None = None,
    first_row: int = 0,
) -> list[Array]:
    """Return the output tensors of ``network`` for ``inputs``.

    ``run_core``, if not None, replaces the core's layers. Error messages number the samples from ``first_row``.
    """
    output_chunks = []
    for tensors in iterate_chunks(network, inputs):
        if run_core is None:
            run_nodes(network.nodes, layers, tensors, saturate, first_row)
        else:
            run_nodes(network.get_nodes("before"), layers, tensors, saturate, first_row)
            outputs, is_saturated = run_core([tensors[index] for index in network.get_core_inputs()])
            if is_saturated and not saturate:
                raise create_saturation_error(None)
            tensors.update(zip(network.get_core_outputs(), outputs, strict=True))
            run_nodes(network.get_nodes("after"), layers, tensors, saturate, first_row)
        output_chunks.append([tensors[port.tensor] for port in network.outputs])
        first_row += len(output_chunks[-1][0])
    return [np.concatenate(chunks) for chunks in zip(*output_chunks, strict=True)]
