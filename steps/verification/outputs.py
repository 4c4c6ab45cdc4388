"""Classifies a network's outputs as class indices, probabilities, scores, or other values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..ir.activations import OpSequence
from ..ir.arrays import Array
from ..ir.functions import AFFINE_FUNCTIONS, CLAMP_FUNCTIONS, ROUNDING_FUNCTIONS
from ..ir.layers import ArgMax, Layer, Map, Rearrange
from ..ir.network import Network, Port
from .metrics import compare_top1

SATURATING_FUNCTIONS = ("sigmoid", "tanh")
SCALING_FUNCTIONS = (*AFFINE_FUNCTIONS, *CLAMP_FUNCTIONS, *ROUNDING_FUNCTIONS)  # they do not change an output's role
SOFTMAX_TEST_SIZE = 8  # the positions along each other axis at which a softmax axis is tested
TIE_MARGIN = 1e-5  # relative; the order of summation changes a float32 sum by this much


@dataclass(frozen=True)
class OutputRole:
    """The meaning of an output's values, which decides how they are compared."""

    class_count: int | None = None  # of the ArgMax that computes the output
    softmax_axis: int | None = None
    final_nonlinearity: str | None = None

    @property
    def is_probability(self) -> bool:
        return self.softmax_axis is not None or self.final_nonlinearity in SATURATING_FUNCTIONS

    def compare_classes(self, actual: Array, expected: Array, may_be_scores: bool) -> Array | None:
        """Return a mask of where ``actual`` and ``expected`` have the same top-1 class, or None for a non-classifier.

        With ``may_be_scores``, any vector counts as class scores.
        """
        axes = [axis for axis, size in enumerate(expected.shape) if axis and size > 1]
        if self.class_count:
            return np.asarray(actual == expected)
        if self.softmax_axis is not None:
            return compare_top1(actual, expected, self.softmax_axis, TIE_MARGIN)
        if not axes and self.final_nonlinearity == "sigmoid" and expected.dtype.kind == "f":
            return np.asarray(((actual >= 0.5) == (expected >= 0.5)) | (np.abs(expected - 0.5) <= TIE_MARGIN))
        if len(axes) == 1 and may_be_scores:
            return compare_top1(actual, expected, axes[0], TIE_MARGIN)
        return None


def find_output_role(network: Network, layers: Sequence[Layer], port: Port, expected: Array) -> OutputRole:
    """Return the role of ``port``, from the streamlined ``layers`` and the source model's values ``expected``."""
    for layer in _iterate_producers(network, layers, port.tensor):
        if isinstance(layer.primitive, ArgMax):
            return OutputRole(class_count=layer.primitive.length)
        assert isinstance(layer.activation, OpSequence)
        functions = (op.function for op in reversed(layer.activation.ops))
        if nonlinearity := next((name for name in functions if name not in SCALING_FUNCTIONS), None):
            return OutputRole(None, _find_softmax_axis(expected), nonlinearity)
    return OutputRole(softmax_axis=_find_softmax_axis(expected))


def _iterate_producers(network: Network, layers: Sequence[Layer], tensor: int) -> Iterator[Layer]:
    """Yield the producer of ``tensor``, then its predecessors for as long as layers map or rearrange one input."""
    for node, layer in zip(reversed(network.nodes), reversed(layers), strict=True):
        if node.output == tensor:
            yield layer
            if not isinstance(layer.primitive, Map | Rearrange) or len(node.inputs) > 1:
                return
            tensor = node.inputs[0]


@np.errstate(all="ignore")
def _find_softmax_axis(values: Array) -> int | None:
    """Return the axis along which ``values``, or their exponentials, are probabilities.

    The values are tested, not the graph, since a masked, logarithmic or decomposed softmax has many graph forms.
    """
    for axis in range(values.ndim - 1, 0, -1):
        vectors = np.moveaxis(values, axis, -1)[(slice(SOFTMAX_TEST_SIZE),) * (values.ndim - 1)].astype(np.float32)
        probabilities = vectors if vectors.min() >= 0 else np.exp(vectors)
        if values.shape[axis] > 1 and np.allclose(probabilities.sum(-1), 1, rtol=0, atol=1e-3):
            return axis
    return None
