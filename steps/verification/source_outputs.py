"""Runs the source model, and converts its tensors to and from the network's layouts and units."""

import copy
from typing import NamedTuple, Self

import onnx

from ..csim.simulator import Simulator
from ..engine.files import Files
from ..errors import Error
from ..ir.arrays import Array
from ..ir.artifacts import MODEL
from ..ir.network import Port
from ..ir.source_map import read_source_map
from .artifacts import STREAMLINE_PREFIX
from .oracle import Oracle


class LayerTrace(NamedTuple):
    """A layer's output and the source model's corresponding tensor, both in the source model's layout and units.

    If there is no such tensor, ``source`` is None and ``output`` holds the layer's stored values.
    """

    output: Array
    source: Array | None


class SourceModelOutputs:
    """The source model's outputs and inner tensors for one batch of inputs."""

    def __init__(self, files: Files, simulator: Simulator, inputs: list[Array]) -> None:
        self._simulator = simulator
        self.source_map = read_source_map(files, STREAMLINE_PREFIX)
        self._mappings = {mapping.tensor: mapping for mapping in self.source_map.mappings}
        self._output_names = [port.name for port in simulator.network.outputs]
        self._tensor_names = [*self._output_names, *(mapping.source_name for mapping in self.source_map.mappings)]
        self.oracle = Oracle(onnx.load_model_from_string(MODEL.read(files)), self._tensor_names)
        self._run_model(inputs, self._tensor_names)

    def evaluate_inputs(self, inputs: list[Array], only_outputs: bool = False) -> Self:
        """Return a new instance for ``inputs`` that shares the session. ``only_outputs`` omits the inner tensors."""
        result = copy.copy(self)
        result._run_model(inputs, self._output_names if only_outputs else self._tensor_names)
        return result

    def get_tensor(self, tensor: int) -> Array | None:
        """Return the source model's values of ``tensor`` in the network's layout and units, or None if it has none."""
        mapping = self._mappings.get(tensor)
        if mapping is None or (rows := self._get_rows(mapping.source_name, mapping.shape)) is None:
            return None
        return mapping.from_source(rows)

    def trace_tensor(self, tensor: int, actual: Array) -> LayerTrace:
        """Return the simulated values ``actual`` of ``tensor``, paired with the source model's."""
        mapping = self._mappings.get(tensor)
        if mapping is None or (rows := self._get_rows(mapping.source_name, mapping.shape)) is None:
            return LayerTrace(actual, None)
        sample_shape = mapping.shape[1:] if mapping.shape[:1] == (1,) else mapping.shape
        shape = self._sample_count, *sample_shape
        return LayerTrace(mapping.to_source(actual).reshape(shape).astype(rows.dtype), rows.reshape(shape))

    def _run_model(self, inputs: list[Array], tensor_names: list[str]) -> None:
        network = self._simulator.network
        self._sample_count = len(inputs[0])
        feeds = {port.name: self._to_source_input(port, x) for port, x in zip(network.inputs, inputs, strict=True)}
        self._values = self.oracle.compute_tensors(feeds, tensor_names)
        self.outputs = [self._get_output_rows(port) for port in network.outputs]  # each [samples, elements]

    def _to_source_input(self, port: Port, x: Array) -> Array:
        # The user declared this format, so its quantization is no error: the source model gets the quantized values.
        if mapping := self.source_map.declared_inputs.get(port.name):
            for index, node in enumerate(self._simulator.network.nodes):
                if node.output == mapping.tensor:
                    x = mapping.to_source(self._simulator.run_layer(index, [x]))
        return x.reshape(self._sample_count, *port.shape).astype(port.dtype)

    def _get_output_rows(self, port: Port) -> Array:
        for shape in (1, *port.shape), port.shape:
            if (rows := self._get_rows(port.name, shape)) is not None:
                return rows
        raise Error(
            f"the source model's output {port.name!r} has shape {self._values[port.name].shape} for "
            f"{self._sample_count} samples: its axis 0 is not the batch."
        )

    def _get_rows(self, tensor_name: str, shape: tuple[int, ...]) -> Array | None:
        return self.oracle.split_samples(self._values[tensor_name], shape, self._sample_count)
