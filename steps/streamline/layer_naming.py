"""Gives each layer a unique name. Users write these names under ``layers``, so the scheme must stay stable."""

from collections import Counter
from collections.abc import Sequence

from ..ir.layers import Map, MatVec, Rearrange
from .mutable_network import MutableLayer, MutableNetwork


def assign_layer_names(network: MutableNetwork) -> None:
    """Replace the node name that each layer of ``network`` has after lowering by its unique name."""
    for layer, name in choose_layer_names(network.layers).items():
        layer.name = name


def choose_layer_names(layers: Sequence[MutableLayer]) -> dict[MutableLayer, str]:
    """Return a unique name for each of ``layers``.

    Of the layers that one node was lowered to, the one with the highest priority keeps the node's name. The others
    append their primitive's name and, on a collision, a number: ``dense_3_map``, ``dense_3_map2``.
    """
    primary_layers: dict[str, MutableLayer] = {}
    for layer in sorted(layers, key=_get_naming_priority, reverse=True):
        primary_layers.setdefault(layer.name, layer)
    names = {layer: name for name, layer in primary_layers.items()}
    use_counts = Counter(primary_layers.keys())
    # Core layers are named first, so that the driver layers that fixed-point conversion adds cannot renumber them.
    for layer in sorted(layers, key=lambda layer: layer.partition != "core"):
        if layer not in names:
            stem = name = f"{layer.name}_{type(layer.primitive).__name__.lower()}"
            while use_counts[name]:
                use_counts[stem] += 1
                name = f"{stem}{use_counts[stem]}"
            names[layer] = name
            use_counts[name] += 1
    return names


def _get_naming_priority(layer: MutableLayer) -> tuple[bool, ...]:
    primitive = layer.primitive
    is_compute_layer = not isinstance(primitive, Map | Rearrange)
    return isinstance(primitive, MatVec), is_compute_layer, layer.partition == "core", isinstance(primitive, Map)
