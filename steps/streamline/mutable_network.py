"""The mutable form of a network, which the streamlining passes rewrite in place."""

import hashlib
import re
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from ..ir.activations import OpSequence
from ..ir.functions import Op
from ..ir.layers import Layer, Map, Pool, Primitive, Rearrange, infer_accumulator_type
from ..ir.network import FORMAT_VERSION, Network, Node, Partition, Port, get_postprocessing, get_preprocessing
from ..ir.source_map import SourceMap, SourceTensorMapping
from ..ir.types import ElementType, Integer, Tensor
from ..ir.verifier import verify_network

MAX_IDENTIFIER_STEM_LENGTH = 48


@dataclass(eq=False)
class MutableLayer:
    """A ``Node`` and its ``Layer`` in one mutable object, which is hashed by identity."""

    name: str
    primitive: Primitive
    inputs: list[int]
    output: int
    ops: tuple[Op, ...] = ()  # the activation
    error_bound: float = 0.0  # see SourceMap.rounding_error_bounds
    partition: Partition = "core"
    # Layer defines these three fields.
    is_calibrated: bool = False
    allows_interpolation: bool = False
    output_scale: float = 1.0

    @property
    def is_max_pool(self) -> bool:
        return isinstance(self.primitive, Pool) and self.primitive.function == "max"


@dataclass
class MutableNetwork:
    """A network with its layers in topological order, and the data for its source map."""

    tensors: list[Tensor] = field(default_factory=list)
    layers: list[MutableLayer] = field(default_factory=list)
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    channels_last_outputs: set[str] = field(default_factory=set)  # outputs whose last layer restores channels first
    # SourceMap defines these four fields.
    source_mappings: dict[int, SourceTensorMapping] = field(default_factory=dict)
    declared_inputs: dict[str, SourceTensorMapping] = field(default_factory=dict)
    is_approximate: bool = False
    rounded_tensors: list[int] = field(default_factory=list)

    @property
    def output_tensors(self) -> set[int]:
        """The tensors that are outputs of the model."""
        return {port.tensor for port in self.outputs}

    def add_tensor(self, tensor: Tensor) -> int:
        """Add ``tensor``, and return its index."""
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def add_tensor_like(self, tensor: int, element_type: ElementType) -> int:
        """Add a tensor of ``element_type`` with the size of ``tensor``, and return its index."""
        return self.add_tensor(Tensor(self.tensors[tensor].size, element_type))

    def is_float(self, tensor: int) -> bool:
        """Return whether the elements of ``tensor`` are floats."""
        return not isinstance(self.tensors[tensor].type, Integer)

    def is_selection(self, layer: MutableLayer) -> bool:
        """Return whether each output element of ``layer`` is one of its float input elements, or padding."""
        selects_elements = layer.is_max_pool or isinstance(layer.primitive, Map | Rearrange)
        return selects_elements and not layer.ops and self.is_float(layer.inputs[0])

    def get_accumulator_type(self, layer: MutableLayer) -> ElementType:
        """Return the type of the result of ``layer`` before its activation."""
        return infer_accumulator_type(layer.primitive, tuple(self.tensors[tensor] for tensor in layer.inputs))

    def get_layers(self, partition: Partition) -> list[MutableLayer]:
        """Return the layers in ``partition``, in topological order."""
        return [layer for layer in self.layers if layer.partition == partition]

    def get_preprocessing(self, port: Port) -> list[MutableLayer]:
        """Return the driver's layers between the model input ``port`` and the core."""
        return get_preprocessing(self.layers, port)

    def get_postprocessing(self, port: Port) -> list[MutableLayer]:
        """Return the driver's layers between the core and the model output ``port``."""
        return get_postprocessing(self.layers, port)

    def find_readers(self) -> defaultdict[int, list[MutableLayer]]:
        """Return the layers that read each tensor, with one entry for each use."""
        readers = defaultdict(list)
        for layer in self.layers:
            for tensor in layer.inputs:
                readers[tensor].append(layer)
        return readers

    def build_network(self) -> tuple[Network, list[Layer]]:
        """Return the immutable network, and the layer of each of its nodes."""
        layers = [self._build_layer(layer) for layer in self.layers]
        nodes, used_identifiers = [], set[str]()
        for mutable, layer in zip(self.layers, layers, strict=True):
            identifier = _create_identifier(mutable.name, used_identifiers)
            inputs = tuple(mutable.inputs)
            nodes.append(
                Node(mutable.name, identifier, layer.primitive_name, inputs, mutable.output, mutable.partition)
            )
        network = Network(tuple(self.inputs), tuple(self.outputs), tuple(self.tensors), tuple(nodes), FORMAT_VERSION)
        return network, layers

    def _build_layer(self, layer: MutableLayer) -> Layer:
        return Layer(
            layer.primitive,
            tuple(self.tensors[tensor] for tensor in layer.inputs),
            self.tensors[layer.output],
            OpSequence(layer.ops),
            layer.is_calibrated,
            layer.allows_interpolation,
            np.array(layer.output_scale) if layer.is_calibrated else None,
        )

    def build_source_map(self) -> SourceMap:
        """Return the source map, without the mappings of tensors that no layer writes any more."""
        live_tensors = {layer.output for layer in self.layers}
        return SourceMap(
            tuple(mapping for tensor, mapping in self.source_mappings.items() if tensor in live_tensors),
            tuple(layer.error_bound for layer in self.layers),
            self.declared_inputs,
            self.is_approximate,
            tuple(self.rounded_tensors),
        )

    def verify_invariants(self, pass_name: str) -> None:
        """Run the IR verifier, which attributes any violation to the pass ``pass_name``."""
        verify_network(*self.build_network(), pass_name)


def _create_identifier(name: str, used_identifiers: set[str]) -> str:
    """Return an identifier for the layer ``name``, and add it to ``used_identifiers`` in lower case.

    A name that has to be sanitized, or that collides when case is ignored, gets a hash of itself as a suffix. Unlike
    a counter, the hash does not depend on the other layers' names.
    """
    identifier = re.sub(r"[^A-Za-z0-9_]+", "_", name).strip("_")[-MAX_IDENTIFIER_STEM_LENGTH:]
    if identifier != name or identifier.lower() in used_identifiers:
        identifier = f"{identifier}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    used_identifiers.add(identifier.lower())
    return identifier
