"""Fixed-point conversion: gives every float tensor of the core a declared, proven or calibrated format."""

import math
from collections.abc import Collection, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from msgspec import structs

from ..config.settings import match_layer_names
from ..errors import Error
from ..ir.dataset import Dataset
from ..ir.layers import ArgMax, Binary, Map, Rearrange
from ..ir.types import MAX_BITS, Integer
from .activation_splitting import split_activations
from .arithmetic import MAX_MULTIPLIER_BITS
from .calibration import calibrate_formats
from .formats import FixedPointFormat
from .layer_naming import choose_layer_names
from .mutable_network import MutableLayer, MutableNetwork
from .output_formats import Range, choose_output_format, prove_output_ranges
from .precision import Precision
from .singular_products import convert_squares_to_products, find_singular_products

MAX_ALIGNMENT_BITS = 28  # of the multipliers that bring the calibrated operands of a Binary to a common scale

Formats = dict[int, FixedPointFormat]  # by float tensor
Owners = dict[int, MutableLayer]  # for each float tensor of the core, its producer there, or else its first reader
Groups = dict[int, set[int]]  # for each float tensor of the core, all tensors that must have the same format


class _Converters(NamedTuple):
    """The driver's layers that convert between floats and fixed point at the core's ports, by float tensor."""

    quantizers: dict[int, MutableLayer]
    dequantizers: dict[int, MutableLayer]


def convert_to_fixed_point(network: MutableNetwork, precision: Precision, dataset: Dataset | None) -> None:
    """Rewrite the core of ``network`` to compute on integers only. Raises Error if calibration needs a ``dataset``."""
    split_activations(network)
    owners = _find_owners(network)
    converters = _create_converters(network, owners)
    layers = _merge_converters(network, converters)
    names = choose_layer_names(layers)

    groups = _find_format_groups(network, owners)
    declared = _get_declared_formats(names, owners, precision)
    proven_ranges = prove_output_ranges(network, declared)
    merged = _merge_declared_formats(network, declared, owners, groups)
    formats = merged | _choose_proven_formats(network, proven_ranges, owners, groups)

    uncalibrated = {tensor: layer for tensor, layer in owners.items() if tensor not in formats}
    if dataset is None and (uncalibrated or (network.is_approximate and not declared)):
        raise _create_missing_data_error(network, uncalibrated, converters)
    bits = _get_requested_bits(precision, names, uncalibrated, converters)
    if dataset and uncalibrated:
        products = find_singular_products(network) & uncalibrated.keys()
        convert_squares_to_products(network, products)
        bits |= {tensor: 2 * bits[tensor] for tensor in products}
        formats |= calibrate_formats(network, uncalibrated, groups, bits, dataset)

    formats = {tensor: formats[tensor] for tensor in owners}
    _apply_formats(network, formats, merged.keys(), proven_ranges.keys(), converters)
    network.layers = layers
    network.is_approximate |= len(proven_ranges) < len(owners)
    network.rounded_tensors = sorted(proven_ranges.keys() & converters.dequantizers.keys())


def _find_owners(network: MutableNetwork) -> Owners:
    core_layers = network.get_layers("core")
    first_readers = {tensor: layer for layer in reversed(core_layers) for tensor in layer.inputs}
    producers = {layer.output: layer for layer in core_layers}
    return {tensor: layer for tensor, layer in (first_readers | producers).items() if network.is_float(tensor)}


def _create_converters(network: MutableNetwork, owners: Owners) -> _Converters:
    """Return a layer for each float input and output of the core. ``_apply_formats`` adds the conversion ops."""
    producers = {layer.output: layer for layer in network.layers}
    core_outputs = network.output_tensors | {tensor for layer in network.get_layers("after") for tensor in layer.inputs}
    converters = _Converters({}, {})
    for tensor, owner in owners.items():
        producer = producers.get(tensor)
        if producer is owner:
            if tensor in core_outputs:
                converters.dequantizers[tensor] = MutableLayer(owner.name, Map(), [tensor], tensor, partition="after")
        elif producer and isinstance(producer.primitive, Map):  # the input's scaling becomes part of its quantizer
            converters.quantizers[tensor] = producer
        else:
            converters.quantizers[tensor] = MutableLayer(owner.name, Map(), [tensor], tensor, partition="before")
    return converters


def _merge_converters(network: MutableNetwork, converters: _Converters) -> list[MutableLayer]:
    """Return the layers of ``network`` and ``converters`` in topological order, without duplicates."""
    layers = [
        *network.get_layers("before"),
        *converters.quantizers.values(),
        *network.get_layers("core"),
        *converters.dequantizers.values(),
        *network.get_layers("after"),
    ]
    return list(dict.fromkeys(layers))


def _find_format_groups(network: MutableNetwork, owners: Owners) -> Groups:
    """Return the tensors that share each tensor's format. A selection layer keeps the format of its inputs."""
    groups = {tensor: {tensor} for tensor in owners}
    for layer in network.get_layers("core"):
        if network.is_selection(layer):
            merged = set[int]().union(*(groups[tensor] for tensor in (*layer.inputs, layer.output)))
            groups |= dict.fromkeys(merged, merged)
    return groups


def _get_declared_formats(names: dict[MutableLayer, str], owners: Owners, precision: Precision) -> Formats:
    """Return the ``format`` setting for the output of each core layer that has one."""
    layers_by_name, formats = {name: layer for layer, name in names.items()}, Formats()
    for pattern, declared in precision.formats:
        layers = (layers_by_name[name] for name in match_layer_names(pattern, layers_by_name))
        tensors = [layer.output for layer in layers if layer.partition == "core" and layer.output in owners]
        if not tensors and pattern != "*":
            raise Error(
                f"layers: {pattern!r} has a `format`, but matches only layers that the model quantizes or that the "
                "driver runs. Remove that setting."
            )
        formats |= dict.fromkeys(tensors, declared)
    return formats


def _merge_declared_formats(network: MutableNetwork, declared: Formats, owners: Owners, groups: Groups) -> Formats:
    """Return the union of each group's declared formats. Those of selection layers count only if there is no other."""
    formats = Formats()
    for tensor, group in groups.items():
        if members := sorted(group & declared.keys()):
            computed = [member for member in members if not network.is_selection(owners[member])]
            formats[tensor] = reduce(FixedPointFormat.compute_union, (declared[x] for x in computed or members))
    return formats


def _choose_proven_formats(
    network: MutableNetwork, ranges: dict[int, Range], owners: Owners, groups: Groups
) -> Formats:
    formats = Formats()
    for tensor in ranges:
        group = groups[tensor]
        producers = [owners[member] for member in sorted(group) if not _is_pure_copy(network, owners[member])]
        formats[tensor] = choose_output_format(network, producers, [ranges[member] for member in group])
    return formats


def _is_pure_copy(network: MutableNetwork, layer: MutableLayer) -> bool:
    has_padding = isinstance(layer.primitive, Rearrange) and layer.primitive.pad_value is not None
    return network.is_selection(layer) and not has_padding


def _create_missing_data_error(network: MutableNetwork, uncalibrated: Owners, converters: _Converters) -> Error:
    layer = next((x for x in network.get_layers("core") if uncalibrated.keys() & {*x.inputs, x.output}), None)
    subject = f"layer {layer.name!r}" if layer else "the model"
    has_only_inputs = bool(uncalibrated) and uncalibrated.keys() <= converters.quantizers.keys()
    alternative = ", or declare their format under `inputs`" if has_only_inputs else ""
    return Error(
        f"{subject} computes in floats, and fixed-point conversion requires calibration samples. "
        f"Set `data` to a file of typical inputs{alternative}."
    )


def _get_requested_bits(
    precision: Precision, names: dict[MutableLayer, str], uncalibrated: Owners, converters: _Converters
) -> dict[int, int]:
    """Return the width that the settings request for each tensor. Raises Error for a ``bits`` without effect."""
    # A pattern under `layers` selects a tensor by the name of its node, of its producer, or of its converter.
    aliases = {}
    for tensor, owner in uncalibrated.items():
        aliases[tensor] = [owner.name, names[converters.quantizers.get(tensor, owner)]]
        if dequantizer := converters.dequantizers.get(tensor):
            aliases[tensor].append(names[dequantizer])
    effective_names = [*precision.node_names, *(name for tensor_names in aliases.values() for name in tensor_names)]
    for pattern, bits in precision.widths:
        has_effect = precision.matches_pattern(pattern, effective_names)
        if not has_effect and precision.matches_pattern(pattern, names.values()):
            raise Error(
                f"layers: {pattern!r} has `bits` of {bits}, but its width follows from the model or from a `format`. "
                "Remove that setting."
            )
    return {tensor: precision.get_bits(*tensor_names) for tensor, tensor_names in aliases.items()}


def _apply_formats(
    network: MutableNetwork,
    formats: Formats,
    declared_tensors: Collection[int],
    proven_tensors: Collection[int],
    converters: _Converters,
) -> None:
    """Replace each float tensor in ``formats`` by an integer tensor, and rewrite the layers that use it."""
    code_tensors = {tensor: network.add_tensor_like(tensor, formats[tensor].type) for tensor in formats}
    for tensor in (formats.keys() - proven_tensors) & network.source_mappings.keys():
        mapping, codes = network.source_mappings[tensor], code_tensors[tensor]
        scale = mapping.scale * formats[tensor].scale
        network.source_mappings[codes] = structs.replace(mapping, tensor=codes, scale=scale)
    core_layers = network.get_layers("core")
    selection_layers = {layer for layer in core_layers if network.is_selection(layer)}
    for layer in core_layers:
        if input_formats := [formats[tensor] for tensor in layer.inputs if tensor in formats]:
            is_declared = all(tensor in declared_tensors for tensor in layer.inputs)
            _dequantize_inputs(layer, input_formats, is_declared, is_selection=layer in selection_layers)
            layer.inputs = [code_tensors[tensor] for tensor in layer.inputs]
    for layer in (*converters.quantizers.values(), *core_layers):
        if (tensor := layer.output) in formats:
            if layer not in selection_layers:
                _quantize_output(layer, formats[tensor], is_proven=tensor in proven_tensors)
            layer.output = code_tensors[tensor]
    for tensor, layer in converters.dequantizers.items():
        layer.inputs, layer.ops = [code_tensors[tensor]], formats[tensor].dequantize_ops


def _dequantize_inputs(
    layer: MutableLayer, input_formats: Sequence[FixedPointFormat], is_declared: bool, is_selection: bool
) -> None:
    """Adapt ``layer`` to inputs that are codes in ``input_formats``, by moving their scales into its activation."""
    primitive, first_format = layer.primitive, input_formats[0]
    scales = [input_format.scale for input_format in input_formats]
    accumulator_scale = math.prod(scales)
    if isinstance(primitive, Rearrange) and primitive.pad_value is not None:
        codes = np.rint(primitive.pad_value.astype(np.float64) / first_format.scale + first_format.zero_point)
        layer.primitive = structs.replace(primitive, pad_value=codes.astype(np.int64))
    elif isinstance(primitive, Binary) and primitive.function != "mul":
        alignment_bits = _choose_alignment_bits(layer, input_formats, is_declared)
        accumulator_scale = max(scales) / 2**alignment_bits
        multipliers = np.rint([[scale / accumulator_scale] for scale in scales]).astype(np.int32)
        layer.primitive = Binary(primitive.function, multipliers, Integer(0, 2**alignment_bits))
    if not is_selection and not isinstance(primitive, ArgMax):
        # Only a proven format has a zero point, and only a Map computes on one.
        layer.ops = (*first_format._replace(scale=accumulator_scale).dequantize_ops, *layer.ops)


def _choose_alignment_bits(layer: MutableLayer, input_formats: Sequence[FixedPointFormat], is_declared: bool) -> int:
    """Return how many fractional bits the accumulator of the Binary ``layer`` has beyond its coarsest input.

    Declared formats are aligned exactly. Otherwise only the widths count, so that recalibration changes no structure.
    """
    bits = min(max(input_format.type.bits for input_format in input_formats), MAX_ALIGNMENT_BITS)
    if not is_declared:
        return bits
    scales = [input_format.scale for input_format in input_formats]
    exact_bits = round(math.log2(max(scales) / min(scales)))
    operand_bits = max(input_format.type.signed_bits for input_format in input_formats)
    if exact_bits > (max_bits := max(bits, min(MAX_MULTIPLIER_BITS, MAX_BITS - 1 - operand_bits))):
        raise Error(
            f"layer {layer.name!r}: the `format` settings of its operands differ by {exact_bits} fractional bits; "
            f"the limit is {max_bits}. Give the coarser operand more fractional bits."
        )
    return max(bits, exact_bits)


def _quantize_output(layer: MutableLayer, output_format: FixedPointFormat, is_proven: bool) -> None:
    if output_format.integer_ops is not None:
        layer.ops = output_format.integer_ops
    else:
        layer.ops, layer.output_scale = (*layer.ops, *output_format.quantize_ops), output_format.scale
        layer.is_calibrated, layer.allows_interpolation = not is_proven, is_proven
