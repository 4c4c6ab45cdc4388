"""Translates an hls4ml project's YAML configuration."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx

from ...codegen.parallel.core import MAX_OPERATIONS
from ...errors import error_context
from ...hardware.compute_units import ComputeUnit
from ...ir.layers import MatVec
from ...ir.types import Integer
from ...streamline import DEFAULT_FPGA_BITS
from ...streamline.formats import FixedPointFormat
from .translation import LoweredLayer, Translation

DEFAULT_PART, DEFAULT_PERIOD_NS, DEFAULT_PRECISION = "xcvu13p-flga2577-2-e", 5, "ap_fixed<16,6>"
# The type of the weights that bitkiln quantizes, as opposed to those that the model quantizes.
CALIBRATED_WEIGHT_TYPE = Integer.from_bits(DEFAULT_FPGA_BITS, signed=True, narrow=True)
BOARD_PARTS = {"pynq-z2": "xc7z020clg400-1", "zcu102": "xczu9eg-ffvb1156-2-e", "alveo-u250": "xcu250-figd2104-2L-e"}
FILE_KEYS = {"KerasJson": "model", "KerasModel": "model", "OnnxModel": "model", "InputData": "data"}  # to settings
TRANSLATED_KEYS = {*FILE_KEYS, "KerasH5", "Part", "XilinxPart", "ClockPeriod", "IOType", "HLSConfig", "ProjectName"}
# These only name hls4ml's own files, or repeat the model, so they get no note.
IGNORED_KEYS = {"OutputDir", "Stamp", "Version", "WriterConfig", "InputShapes", "OutputShapes", "OutputPredictions"}
HANDLED_LAYER_OPTIONS = {"Precision", "ReuseFactor", "Strategy", "Trace", "TraceOutput"}
# hls4ml's layer classes for each ONNX operator. Any other operator is an Activation.
LAYER_CLASSES = {
    **dict.fromkeys(("MatMul", "Gemm"), ("Dense", "QDense")),
    "Conv": ("Conv2D", "Conv1D", "QConv2D", "QConv1D"),
    "BatchNormalization": ("BatchNormalization",),
    **dict.fromkeys(("MaxPool", "AveragePool"), ("Pooling2D", "Pooling1D", "AveragePooling2D", "MaxPooling2D")),
    **dict.fromkeys(("Add", "Sub", "Mul"), ("Merge",)),
}
NO_EQUIVALENT = "there is no equivalent setting"


def is_project_config(document: dict[str, Any]) -> bool:
    """Return whether ``document`` has the keys of an hls4ml configuration."""
    return not document.keys().isdisjoint(("HLSConfig", "KerasH5", "KerasJson", "KerasModel", "OnnxModel"))


def get_referenced_files(document: dict[str, Any]) -> dict[str, str]:
    """Return the paths of the model, weights and data in ``document``, by the name of bitkiln's setting."""
    files = {setting: str(document[key]) for key, setting in FILE_KEYS.items() if document.get(key)}
    if document.get("KerasH5"):
        files["weights" if "model" in files else "model"] = str(document["KerasH5"])
    return files


def normalize_precision(precision: object) -> str | None:
    """Return ``precision`` in Vitis's ap_fixed notation, or None for "auto", which lets bitkiln choose."""
    if precision == "auto":
        return None
    notation = re.sub(r"^(ap_)?", "ap_", "".join(str(precision).split()))
    notation = re.sub(r",(?=TRN|RND|SAT|WRAP)", ",AP_", notation)
    FixedPointFormat.from_notation(notation)  # raises Error if it is invalid
    return notation


class _LayerKey(NamedTuple):
    """The names and classes that hls4ml may have for a layer."""

    names: Sequence[str]
    classes: Sequence[str]


class _LayerOptions:
    """The HLSConfig section. hls4ml looks an option up by the layer's name, then by its class, then for the model."""

    def __init__(self, hls_config: dict[str, Any], has_data: bool) -> None:
        self._scopes = {"Model": hls_config.get("Model") or {}}
        for group in ("LayerType", "LayerName"):
            for name, options in (hls_config.get(group) or {}).items():
                self._scopes[f"{group}.{name}".lower()] = options or {}
        self._used_precisions: set[tuple[str, str]] = set()  # scope and variable
        self._has_data = has_data

    def get_option(self, option: str, layer: _LayerKey, default: Any) -> Any:
        """Return the value of ``option`` in the most specific scope of ``layer`` that sets it, or ``default``."""
        values = (self._scopes[scope].get(option) for scope in self._list_scopes(layer))
        return next(filter(None, values), default)

    def resolve_precision(self, variable: str, layer: _LayerKey) -> str | None:
        """Return the format of ``variable``, such as "weight", in ``layer``. None means that it is calibrated."""
        for scope in self._list_scopes(layer):
            precisions = self._get_precisions(scope)
            if key := next((key for key in (variable, "default") if key in precisions), None):
                with error_context(f"{scope}: Precision"):
                    notation = normalize_precision(precisions[key])
                self._used_precisions.add((scope, key))
                if notation or (variable == "result" and self._has_data):
                    return notation
        return DEFAULT_PRECISION

    def note_unused_options(self, translation: Translation) -> None:
        """Add a note to ``translation`` for each precision that was never resolved, and each unsupported option."""
        layers_by_variable, layers_by_option = dict[str, list[str]](), dict[str, list[str]]()
        for scope, options in self._scopes.items():
            name = scope.partition(".")[2] or scope
            for variable, precision in self._get_precisions(scope).items():
                if (scope, variable) not in self._used_precisions and precision != "auto":
                    layers_by_variable.setdefault(variable, []).append(name)
            for option in options.keys() - HANDLED_LAYER_OPTIONS:
                layers_by_option.setdefault(option, []).append(name)
        for variable, names in sorted(layers_by_variable.items()):
            if variable in ("result", "default", "weight"):
                reason = "the layer is fused, quantized by the model, or run by the driver"
            else:
                reason = "bitkiln derives this format"
            translation.notes.append(f"Precision.{variable} of {', '.join(names)}: {reason}.")
        for option, names in sorted(layers_by_option.items()):
            translation.notes.append(f"{option} of {', '.join(names)}: {NO_EQUIVALENT}.")

    def _list_scopes(self, layer: _LayerKey) -> list[str]:
        scopes = [*(f"layername.{name}" for name in layer.names), *(f"layertype.{name}" for name in layer.classes)]
        return [scope.lower() for scope in scopes if scope.lower() in self._scopes] + ["Model"]

    def _get_precisions(self, scope: str) -> dict[str, Any]:
        precision = self._scopes[scope].get("Precision") or {}
        return precision if isinstance(precision, dict) else {"default": precision}


def translate_config(document: dict[str, Any], translation: Translation) -> None:
    """Add the part, clock, number formats and reuse factors of ``document`` to ``translation``."""
    _translate_part(document, translation)
    clock_mhz = translation.set_clock_period(float(document.get("ClockPeriod") or DEFAULT_PERIOD_NS))
    hls_config = document.get("HLSConfig") or {}
    options = _LayerOptions(hls_config, translation.has_data)

    _translate_input_formats(options, translation)
    preview = translation.lower_for_preview()
    has_calibrated_core = any(each.node.partition == "core" and each.layer.is_calibrated for each in preview)
    layers = translation.lower_for_preview(with_formats=True) if has_calibrated_core else preview
    core_layers = [each for each in layers if each.node.partition == "core"]
    _translate_layer_formats(core_layers, options, translation)
    if units := _translate_parallelism(document.get("IOType", "io_parallel"), core_layers, options, translation):
        translation.set_target_fps(layers, units, clock_mhz)

    options.note_unused_options(translation)
    unsupported_keys = [key for key, value in document.items() if value and key not in TRANSLATED_KEYS | IGNORED_KEYS]
    unsupported_keys += [key for key in hls_config if key not in ("Model", "LayerType", "LayerName")]
    translation.add_note(unsupported_keys, NO_EQUIVALENT)


def _translate_part(document: dict[str, Any], translation: Translation) -> None:
    board = (document.get("AcceleratorConfig") or {}).get("Board") or document.get("Board", "")
    part = BOARD_PARTS.get(board, str(document.get("Part") or document.get("XilinxPart") or DEFAULT_PART))
    if part.lower().startswith("xc"):
        translation.set_part(part)
    else:
        translation.notes.append(f"Part {part}: it is not an AMD part. Set `board`.")


def _translate_input_formats(options: _LayerOptions, translation: Translation) -> None:
    calibrated_tensors = {
        lowered.node.inputs[0]
        for lowered in translation.lower_for_preview()
        if lowered.node.partition == "before" and lowered.layer.is_calibrated
    }
    ports = (port for port in translation.input_ports if port.tensor in calibrated_tensors)
    formats = {port.name: options.resolve_precision("result", _LayerKey([port.name], ["Input"])) for port in ports}
    if declared_formats := {name: notation for name, notation in formats.items() if notation}:
        translation.settings["inputs"] = declared_formats


def _translate_layer_formats(core_layers: list[LoweredLayer], options: _LayerOptions, translation: Translation) -> None:
    """Set `format` and `weight_format`: the most common value under "*", and the others by layer."""
    result_formats = {
        lowered.node.name: options.resolve_precision("result", _identify_last_operator(lowered, translation.graph))
        for lowered in core_layers
        if lowered.layer.is_calibrated
    }
    weight_formats = {
        lowered.node.name: options.resolve_precision("weight", _identify_main_operator(lowered, translation.graph))
        for lowered in core_layers
        if isinstance(primitive := lowered.layer.primitive, MatVec) and primitive.weight_type == CALIBRATED_WEIGHT_TYPE
    }
    formats_by_setting = {"format": result_formats, "weight_format": weight_formats}
    defaults = {
        setting: Counter(formats.values()).most_common(1)[0][0]
        for setting, formats in formats_by_setting.items()
        if formats and all(formats.values())
    }
    if defaults:
        translation.update_layer_settings("*", **defaults)
    for setting, formats in formats_by_setting.items():
        for name, notation in formats.items():
            if notation and notation != defaults.get(setting):
                translation.update_layer_settings(name, **{setting: notation})


def _translate_parallelism(
    io_type: str, core_layers: list[LoweredLayer], options: _LayerOptions, translation: Translation
) -> list[ComputeUnit]:
    """Set `io: parallel`, or else a folding for each reuse factor. Return the units of the folded layers."""
    matvecs = [lowered for lowered in core_layers if isinstance(lowered.layer.primitive, MatVec)]
    keys = [_identify_main_operator(lowered, translation.graph) for lowered in matvecs]
    reuse_factors = [int(options.get_option("ReuseFactor", key, 1)) for key in keys]
    strategies = {str(options.get_option("Strategy", key, "Latency")).lower() for key in keys}
    if io_type == "io_parallel" and set(reuse_factors) <= {1} and "resource" not in strategies:
        if sum(lowered.layer.operation_count for lowered in core_layers) <= MAX_OPERATIONS:
            translation.settings["io"] = "parallel"
            return []
        reason = f"the model has more than {MAX_OPERATIONS:,} operations, so it uses `io: stream`"
        translation.notes.append(f"IOType io_parallel: {reason}.")
    units = []
    for lowered, reuse_factor in zip(matvecs, reuse_factors, strict=True):
        assert isinstance(lowered.layer.primitive, MatVec)
        multiplier_count = -(-lowered.layer.primitive.weights.size // max(reuse_factor, 1))
        units.append(unit := translation.set_folding(lowered, multiplier_count))
        if unit.pe * unit.simd != multiplier_count:
            reason = f"the layer has {unit.pe * unit.simd:,} multipliers, not {multiplier_count:,}"
            translation.notes.append(f"ReuseFactor {reuse_factor} of {lowered.node.name}: {reason}.")
    return units


def _get_layer_classes(node: onnx.NodeProto | None) -> Sequence[str]:
    return LAYER_CLASSES[node.op_type] if node and node.op_type in LAYER_CLASSES else ["Activation"]


def _identify_main_operator(lowered: LoweredLayer, graph: onnx.GraphProto) -> _LayerKey:
    """Return hls4ml's names and classes for the operator in ``graph`` that the layer is named after."""
    name = lowered.node.name
    node = next((node for node in graph.node if node.name == name), None)
    return _LayerKey([name, re.sub(r"_(map|conv)\d*$", "", name), f"Dense_{name}"], _get_layer_classes(node))


def _identify_last_operator(lowered: LoweredLayer, graph: onnx.GraphProto) -> _LayerKey:
    """Return hls4ml's names and classes for the last operator in ``graph`` that is fused into the layer."""
    node = next((node for node in graph.node if lowered.source_tensor in node.output), None)
    # hls4ml has no separate layer for a bias.
    if node is None or (node.op_type in ("Add", "Transpose") and isinstance(lowered.layer.primitive, MatVec)):
        return _identify_main_operator(lowered, graph)
    names = [node.name]
    if keras_match := re.fullmatch(r"~+(.*)/\d+", lowered.source_tensor or ""):  # a tensor inside a Keras layer
        names.append(keras_match[1])
    return _LayerKey(names, _get_layer_classes(node))
