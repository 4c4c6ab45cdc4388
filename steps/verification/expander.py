"""Expands the operators of a custom domain into standard ONNX nodes, so that onnxruntime can execute them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..ir.arrays import Array
from ..ir.onnx_builder import OnnxGraphBuilder


class OperatorExpander(OnnxGraphBuilder, ABC):
    """A copy of a graph, in ``nodes`` and ``constants``, in which each custom node is replaced by standard nodes."""

    def __init__(
        self, graph: onnx.GraphProto, opset: int, evaluate_tensor: Callable[[OperatorExpander, str], Array]
    ) -> None:
        """Expand ``graph``. ``evaluate_tensor(self, name)`` computes a tensor that depends only on constants."""
        reserved_names = [tensor.name for tensor in graph.initializer] + [value.name for value in graph.input]
        reserved_names += [name for node in graph.node for name in node.output]
        super().__init__(reserved_names, opset)
        self.constants.update((tensor.name, tensor) for tensor in graph.initializer)
        self._evaluate_tensor = evaluate_tensor
        expansions = self.get_expansions()
        for node in graph.node:
            if node.domain:
                expansions[node.op_type](*filter(None, node.input), **_read_attributes(node))
                self.rename_last_output(node.output[0])
            else:
                self.nodes.append(node)

    @abstractmethod
    def get_expansions(self) -> dict[str, Callable[..., str]]:
        """Return a function for each operator type. The last node that it appends must compute the result."""

    def add_constant(self, value: Any) -> str:
        """Add ``value`` as an initializer and return its name. A list becomes int64 and anything else float32."""
        return super().add_constant(value if isinstance(value, list) else np.asarray(value, np.float32))

    def evaluate_constant(self, name: str) -> Array:
        """Return the value of the tensor ``name``, which is an initializer or is computed from initializers."""
        if name in self.constants:
            return numpy_helper.to_array(self.constants[name])
        return self._evaluate_tensor(self, name)


def _read_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}
