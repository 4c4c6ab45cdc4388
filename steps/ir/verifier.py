"""Checks the invariants that every pass must preserve. A violation is an internal error, not an error in the model."""

from collections.abc import Sequence
from typing import assert_never

from .activations import OpSequence, SearchActivation
from .layers import ArgMax, Binary, Layer, Map, MatVec, Pool, Product, Rearrange, Softmax
from .network import Network, Node
from .types import MAX_BITS, Integer


class VerificationError(Exception):
    """A network or a layer violates an invariant of the IR."""


def verify_network(network: Network, layers: Sequence[Layer], pass_name: str) -> None:
    """Raise VerificationError unless ``network`` and its ``layers`` are well formed after the pass ``pass_name``."""
    defined_tensors = {port.tensor for port in network.inputs}
    for node, layer in zip(network.nodes, layers, strict=True):
        try:
            _verify_connections(network, node, layer, defined_tensors)
            verify_layer(layer)
        except VerificationError as error:
            raise VerificationError(f"after {pass_name}, layer {node.name!r}: {error}") from None
        defined_tensors.add(node.output)
    for port in network.outputs:
        if port.tensor not in defined_tensors:
            raise VerificationError(f"after {pass_name}, tensor {port.tensor} of output {port.name!r} is undefined")


def _verify_connections(network: Network, node: Node, layer: Layer, defined_tensors: set[int]) -> None:
    if undefined_tensors := sorted(set(node.inputs) - defined_tensors):
        raise VerificationError(f"input tensors {undefined_tensors} are used before their definition")
    if node.output in defined_tensors:
        raise VerificationError(f"output tensor {node.output} is defined twice")
    expected = [network.tensors[tensor] for tensor in (*node.inputs, node.output)]
    if (actual := [*layer.inputs, layer.output]) != expected:
        raise VerificationError(f"the input and output types are {actual}, but the network declares {expected}")


def verify_layer(layer: Layer) -> None:
    """Raise VerificationError unless the sizes, types and constants of ``layer`` are consistent."""
    accumulator_type, primitive, activation = layer.accumulator_type, layer.primitive, layer.activation
    output = layer.output
    sizes, expected_sizes = [tensor.size for tensor in (*layer.inputs, output)], _infer_tensor_sizes(layer)
    if sizes != expected_sizes:
        raise VerificationError(f"the tensor sizes are {sizes}, but {layer.primitive_name} requires {expected_sizes}")
    if len({isinstance(tensor.type, Integer) for tensor in layer.inputs}) != 1:
        raise VerificationError(f"the inputs {layer.inputs} mix integer and float types")
    if output.size % activation.period:
        raise VerificationError(f"activation period {activation.period} does not divide output size {output.size}")
    if isinstance(accumulator_type, Integer) and accumulator_type.signed_bits > MAX_BITS:
        raise VerificationError(f"the accumulator needs {accumulator_type.signed_bits} bits; the limit is {MAX_BITS}")
    is_identity = isinstance(activation, OpSequence) and not activation.ops
    if (
        is_identity
        and isinstance(output.type, Integer)
        and not (isinstance(accumulator_type, Integer) and output.type.contains(accumulator_type))
    ):
        raise VerificationError(f"output type {output.type!r} does not contain accumulator type {accumulator_type!r}")
    if isinstance(activation, SearchActivation):
        thresholds = activation.thresholds
        if not (thresholds[:, 1:] >= thresholds[:, :-1]).all():
            raise VerificationError("the activation's thresholds are not in ascending order")
    if isinstance(primitive, MatVec) and isinstance(weight_type := primitive.weight_type, Integer):
        lo, hi = primitive.weights.min(), primitive.weights.max()
        if not (weight_type.lo <= lo and hi <= weight_type.hi):
            raise VerificationError(f"the weights range from {lo} to {hi}, outside weight_type {weight_type!r}")


def _infer_tensor_sizes(layer: Layer) -> list[int]:
    """Return the sizes that the primitive of ``layer`` requires of its inputs, followed by that of its output."""
    primitive, output_size = layer.primitive, layer.output.size
    match primitive:
        case MatVec(window=window) | Pool(window=window):
            output_channels = primitive.output_channels if isinstance(primitive, MatVec) else window.channels
            return [window.rows.size * window.columns.size * window.channels, window.position_count * output_channels]
        case Binary():
            return [output_size, output_size, output_size]
        case Product(batch_count, m, k, n):
            return [batch_count * m * k, batch_count * k * n, batch_count * m * n]
        case Rearrange():
            return [tensor.size for tensor in (*layer.inputs, layer.output)]
        case ArgMax(length):
            return [output_size * length, output_size]
        case Softmax(length):
            size = output_size // length * length
            return [size, size]
        case Map():
            return [output_size, output_size]
        case _:
            assert_never(primitive)
