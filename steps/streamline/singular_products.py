"""Finds the products that a square root, reciprocal or logarithm reads, as in a norm or a variance.

Their dynamic range is the square of their factors' range, and those functions amplify the smallest values most, so the
products need twice the bits.
"""

from ..ir.functions import SINGULAR_FUNCTIONS
from ..ir.layers import Binary, Map, MatVec, Product
from .mutable_network import MutableLayer, MutableNetwork


def find_singular_products(network: MutableNetwork) -> set[int]:
    """Return the float tensors between a product and a singular function of it. Run ``split_activations`` first."""
    layers = [layer for layer in network.get_layers("core") if network.is_float(layer.output)]
    products = set[int]()
    for layer in layers:
        is_product = isinstance(layer.primitive, Product) or (
            isinstance(layer.primitive, Binary) and layer.primitive.function == "mul"
        )
        if _is_square(layer) or (_preserves_magnitude(layer) and (is_product or products.intersection(layer.inputs))):
            products.add(layer.output)
    singular_arguments = set[int]()
    for layer in reversed(layers):
        functions = _get_nonlinearities(layer)
        is_singular = bool(functions) and functions[0] in SINGULAR_FUNCTIONS
        if is_singular or (layer.output in singular_arguments and _preserves_magnitude(layer)):
            singular_arguments.update(layer.inputs)
    return products & singular_arguments


def convert_squares_to_products(network: MutableNetwork, outputs: set[int]) -> None:
    """Compute the squares that write ``outputs`` with a multiplier, since a double-width table would be too large."""
    for layer in network.layers:
        if layer.output in outputs and _is_square(layer) and layer.ops[0].function == "square":
            layer.primitive, layer.inputs, layer.ops = Binary("mul"), layer.inputs * 2, layer.ops[1:]


def _get_nonlinearities(layer: MutableLayer) -> list[str]:
    return [op.function for op in layer.ops if not op.is_affine_or_clamp]


def _is_square(layer: MutableLayer) -> bool:
    return isinstance(layer.primitive, Map) and _get_nonlinearities(layer) == ["square"]


def _preserves_magnitude(layer: MutableLayer) -> bool:
    return not isinstance(layer.primitive, MatVec) and not _get_nonlinearities(layer)
