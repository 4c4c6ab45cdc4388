"""Builds ONNX graphs from expressions such as ``builder.Mul(x, builder.Sigmoid(x))``."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import onnx
from onnx import helper, numpy_helper

DEFAULT_OPSET = 20


class OnnxGraphBuilder[T = str]:
    """Collects the nodes and constants of a graph. ``builder.Add(a, b)`` appends an Add node and returns its output.

    An operand is a tensor name, None for an omitted optional input, or a value that ``add_constant`` accepts. ``T`` is
    the type of an output: its name, unless a subclass overrides ``apply_operator``.
    """

    def __init__(self, reserved_names: Iterable[str], opset: int = DEFAULT_OPSET) -> None:
        """Create an empty graph whose generated tensor names differ from all ``reserved_names``."""
        self.opset = opset
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, onnx.TensorProto] = {}
        self.scope_name = ""  # the source layer or operator being converted, after which new nodes are named
        # A generated name starts with more tildes than any reserved name does.
        self._prefix = "~" * (1 + max((len(name) - len(name.lstrip("~")) for name in reserved_names), default=0))

    def __getattr__(self, op_type: str) -> Callable[..., T]:
        if not op_type[:1].isupper():
            raise AttributeError(f"{type(self).__name__} has no attribute {op_type!r}")
        return partial(self.apply_operator, op_type)

    def apply_operator(self, op_type: str, /, *operands: Any, **attributes: Any) -> T:
        """Append a node of the standard operator ``op_type`` and return its output."""
        return cast(T, self.add_node(op_type, *operands, **attributes))

    def add_node(self, op_type: str, /, *operands: Any, domain: str = "", **attributes: Any) -> str:
        """Append a node of the operator ``op_type`` in ``domain`` and return the name of its output."""
        input_names = [self.resolve_operand(operand) for operand in operands]
        output_name = f"{self._prefix}{self.scope_name}/{len(self.nodes)}"
        node = helper.make_node(op_type, input_names, [output_name], self.scope_name, domain=domain, **attributes)
        self.nodes.append(node)
        return output_name

    def resolve_operand(self, operand: Any) -> str:
        """Return the tensor name for ``operand``, adding a constant if it is a value."""
        if operand is None:
            return ""
        return operand if isinstance(operand, str) else self.add_constant(operand)

    def add_constant(self, value: Any) -> str:
        """Add ``value`` as an initializer and return its name.

        A numpy value keeps its dtype, a list (a shape, axes or indices) becomes int64, and a Python number float32.
        """
        if not isinstance(value, np.ndarray | np.generic):
            value = np.asarray(value, np.int64 if isinstance(value, list) else np.float32)
        name = f"{self._prefix}{len(self.constants)}"
        self.constants[name] = numpy_helper.from_array(np.asarray(value), name)
        return name

    def rename_last_output(self, name: str) -> None:
        """Set the output of the most recently appended node to ``name``."""
        self.nodes[-1].output[0] = name

    def build_model(
        self, producer_name: str, inputs: Sequence[onnx.ValueInfoProto], output_names: Iterable[str]
    ) -> onnx.ModelProto:
        """Return a model of all nodes and constants, with the graph inputs ``inputs`` and outputs ``output_names``."""
        outputs = [onnx.ValueInfoProto(name=name) for name in output_names]
        graph = helper.make_graph(self.nodes, producer_name, inputs, outputs, list(self.constants.values()))
        opset_imports = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, producer_name=producer_name, opset_imports=opset_imports)


def rename_auxiliary_nodes(nodes: Iterable[onnx.NodeProto], main_node: onnx.NodeProto) -> None:
    """Append the operator type to the name of each of ``nodes`` except ``main_node``.

    The layer that ``main_node`` is lowered to then has the name of the source layer or operator.
    """
    for node in nodes:
        if node is not main_node:
            node.name += f"_{node.op_type.lower()}"
