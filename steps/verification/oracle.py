"""Runs the source model with onnxruntime, which shares no code with bitkiln's own arithmetic."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from ..errors import Error
from ..ir.arrays import Array
from ..ir.q31 import DOMAIN
from ..ir.reachability import find_reachable
from ..ir.source_map import KERAS_PRODUCER
from .expander import OperatorExpander
from .qonnx import QonnxExpander
from .tflite import TfliteExpander

IR_VERSION = 10
PROVIDERS = ["CPUExecutionProvider"]
FATAL_LOG_LEVEL = 4
# Fragments of onnxruntime's errors for valid models: it lacks the newest opsets, and kernels for some types.
UNSUPPORTED_MODEL_MESSAGES = ("NOT_IMPLEMENTED", "official released", "ValidateOpsetForDomain")

onnxruntime.disable_telemetry_events()  # in case it was imported before bitkiln set ORT_DISABLE_TELEMETRY


class Oracle:
    """An inference session for ``model`` that can return the tensors ``tensor_names``, inner ones included."""

    def __init__(self, model: onnx.ModelProto, tensor_names: Sequence[str]) -> None:
        graph = model.graph
        self._has_batch_of_one = graph.input[0].type.tensor_type.shape.dim[0].dim_value == 1
        self._opset = model.opset_import[0].version
        self._executor_name = "onnxruntime"
        self._is_converted = model.producer_name in (DOMAIN, KERAS_PRODUCER)
        expander_class = TfliteExpander if model.producer_name == DOMAIN else QonnxExpander
        expander = expander_class(graph, self._opset, self._evaluate_constant)
        nodes, constants = expander.nodes, list(expander.constants.values())
        if self._has_batch_of_one:
            # With its optimizations off, onnxruntime would quantize the weights again for every sample.
            nodes, constants = self._fold_constants(nodes, constants, graph.input)
        self._session = self._create_session(nodes, constants, graph.input, list(dict.fromkeys(tensor_names)))

    @property
    def executor_description(self) -> str:
        """The executor that a build is checked against, as the metrics name it."""
        return f"the imported graph in {self._executor_name}" if self._is_converted else self._executor_name

    def compute_tensors(self, feeds: Mapping[str, Array], tensor_names: Sequence[str]) -> dict[str, Array]:
        """Return the named tensors for ``feeds``. A model with a batch of 1 runs per sample, and they are stacked."""
        names = list(dict.fromkeys(tensor_names))
        if not self._has_batch_of_one:
            return dict(zip(names, self._run_session(self._session, names, feeds), strict=True))
        results = [
            self._run_session(self._session, names, {name: x[index : index + 1] for name, x in feeds.items()})
            for index in range(len(next(iter(feeds.values()))))
        ]
        return {name: np.array(samples) for name, samples in zip(names, zip(*results, strict=True), strict=True)}

    def split_samples(self, array: Array, shape: tuple[int, ...], sample_count: int) -> Array | None:
        """Return ``array`` as [samples, elements], or None if it has no batch axis. One sample gives it ``shape``."""
        if self._has_batch_of_one:
            return array.reshape(sample_count, -1) if array.shape[1:] == shape else None
        if sample_count == 1:
            return array.reshape(1, -1) if array.shape == shape else None
        for axis, size in enumerate(shape):
            if size == 1 and array.shape == (*shape[:axis], sample_count, *shape[axis + 1 :]):
                return np.moveaxis(array, axis, 0).reshape(sample_count, -1)
        return None

    def _fold_constants(
        self, nodes: list[onnx.NodeProto], constants: list[onnx.TensorProto], inputs: Sequence[onnx.ValueInfoProto]
    ) -> tuple[list[onnx.NodeProto], list[onnx.TensorProto]]:
        """Return ``nodes`` and ``constants`` with the nodes that do not depend on ``inputs`` replaced by constants."""
        variable_names = {value.name for value in inputs}
        constant_nodes, variable_nodes = [], []
        for node in nodes:
            if variable_names.isdisjoint(node.input):
                constant_nodes.append(node)
            else:
                variable_nodes.append(node)
                variable_names.update(node.output)
        used_names = {name for node in variable_nodes for name in node.input}
        folded_names = [name for node in constant_nodes for name in node.output if name in used_names]
        if not folded_names:
            return nodes, constants
        values = self._run_session(self._create_session(constant_nodes, constants, [], folded_names), folded_names, {})
        folded = map(numpy_helper.from_array, map(np.asarray, values), folded_names, strict=True)
        return variable_nodes, [*constants, *folded]

    def _evaluate_constant(self, expander: OperatorExpander, name: str) -> Array:
        """Return the tensor ``name``, a parameter of a QONNX node that earlier nodes compute from constants."""
        operands = {output: node.input for node in expander.nodes for output in node.output if output}
        live_names = find_reachable([name], lambda output: operands.get(output, ()))
        nodes = [node for node in expander.nodes if not live_names.isdisjoint(node.output)]
        session = self._create_session(nodes, list(expander.constants.values()), [], [name])
        return self._run_session(session, [name], {})[0]

    def _create_session(
        self,
        nodes: Sequence[onnx.NodeProto],
        constants: Sequence[onnx.TensorProto],
        inputs: Sequence[onnx.ValueInfoProto],
        output_names: Sequence[str],
    ) -> Any:
        """Return an onnxruntime session, or onnx's reference evaluator for a graph that onnxruntime cannot run."""
        used_names = {name for node in nodes for name in node.input}
        outputs = [onnx.ValueInfoProto(name=name) for name in output_names]
        initializers = [tensor for tensor in constants if tensor.name in used_names]
        graph = helper.make_graph(nodes, "source", inputs, outputs, initializers)
        model = helper.make_model(graph, ir_version=IR_VERSION, opset_imports=[helper.make_opsetid("", self._opset)])
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        options.log_severity_level = FATAL_LOG_LEVEL
        try:
            if not any(map(_has_dilated_same_padding, nodes)):  # onnxruntime ignores the dilation in such padding
                return onnxruntime.InferenceSession(model.SerializeToString(), options, PROVIDERS, enable_fallback=0)
        except Exception as error:  # onnxruntime's exceptions have no common base class
            if not any(fragment in str(error) for fragment in UNSUPPORTED_MODEL_MESSAGES):
                raise Error(f"onnxruntime, which checks the build, rejects the model as invalid: {error}") from None
        from onnx.reference import ReferenceEvaluator

        self._executor_name = "onnx's reference evaluator"
        try:
            return ReferenceEvaluator(model)
        except Exception as error:
            raise Error(
                f"neither onnxruntime nor {self._executor_name} can run the model to check the build: {error}"
            ) from None

    def _run_session(self, session: Any, output_names: Sequence[str], feeds: Mapping[str, Array]) -> list[Array]:
        try:
            with np.errstate(all="ignore"):
                return list(session.run(output_names, feeds))
        except Exception as error:
            raise Error(
                f"{self._executor_name} cannot run the model to check the build; axis 0 of each input must be the "
                f"batch. It reports: {error}"
            ) from None


def _has_dilated_same_padding(node: onnx.NodeProto) -> bool:
    attributes = {attribute.name: attribute for attribute in node.attribute}
    is_dilated = "dilations" in attributes and max(attributes["dilations"].ints, default=1) > 1
    return is_dilated and "auto_pad" in attributes and attributes["auto_pad"].s.startswith(b"SAME")
