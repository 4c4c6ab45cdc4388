"""Generates the body of a layer's C++ ``activate`` function, and appends the activation's constants to its data."""

from collections.abc import Sequence
from typing import assert_never

import numpy as np

from ...ir.activations import Bias, Lookup, OpSequence, PiecewiseConstant, Requantize, Requantize32, Segments, Threshold
from ...ir.functions import Op
from ...ir.layers import Layer
from ...ir.types import Integer
from .translation_unit import TranslationUnit, get_lane_dtype, to_c_type


def emit_activation(unit: TranslationUnit, layer: Layer) -> list[str]:
    """Add the activation of ``layer`` to ``unit``, and return the statements of ``activate``."""
    activation, output_type = layer.activation, layer.output.type
    unit.define_constants(checks_saturation=layer.is_calibrated)
    if layer.is_calibrated and isinstance(output_type, Integer):
        lane_type = to_c_type(get_lane_dtype(layer.unclamped_output_type))
        unit.define_constants(output_min=f"{lane_type}({output_type.lo})", output_max=f"{lane_type}({output_type.hi})")
    if isinstance(activation, OpSequence):
        return _emit_op_sequence(unit, layer, activation)
    input_type, unclamped_type = layer.accumulator_type, layer.unclamped_output_type
    assert isinstance(input_type, Integer) and isinstance(unclamped_type, Integer)
    match activation:
        case Threshold():
            return [_emit_threshold(unit, activation, input_type, unclamped_type)]
        case PiecewiseConstant():
            return [_emit_piecewise_constant(unit, activation, input_type, unclamped_type)]
        case Segments():
            return [_emit_segments(unit, activation, input_type, unclamped_type)]
        case Bias():
            return [_emit_bias(unit, activation, unclamped_type)]
        case Lookup():
            return [_emit_lookup(unit, activation, input_type, unclamped_type)]
        case Requantize(int32_form=Requantize32() as int32_form) if unit.isa.microkernel:
            return [_emit_requantize32(unit, int32_form)]
        case Requantize():
            return [_emit_requantize(unit, activation, unclamped_type)]
        case _:
            assert_never(activation)


def _emit_call(unit: TranslationUnit, name: str, template_arguments: Sequence[object], offsets: Sequence[int]) -> str:
    """Include ``NAME.h``, and return a statement that calls its ``bk::apply_NAME`` with the data ``offsets``."""
    unit.headers.append(name)
    function = f"bk::apply_{name}<{', '.join(map(str, template_arguments))}>"
    return f"return {function}(accumulator, constants, {', '.join(map(str, offsets))})"


def _emit_threshold(unit: TranslationUnit, activation: Threshold, input_type: Integer, output_type: Integer) -> str:
    input_dtype = get_lane_dtype(input_type)
    direction_masks = -activation.is_descending.astype(np.int32)
    base_values = np.where(activation.is_descending, output_type.hi + 1, output_type.lo)
    offsets = [
        unit.append_channel_rows(activation.thresholds.T, input_dtype),
        unit.append_channel_rows(direction_masks, "int32"),
        unit.append_channel_rows(base_values, "int32"),
    ]
    threshold_count = activation.thresholds.shape[1]
    return _emit_call(unit, "threshold", [to_c_type(input_dtype), threshold_count, output_type.stride], offsets)


def _emit_piecewise_constant(
    unit: TranslationUnit, activation: PiecewiseConstant, input_type: Integer, output_type: Integer
) -> str:
    input_dtype, repeats = get_lane_dtype(input_type), (unit.period // activation.period, 1)
    offsets = [
        unit.append_array(np.tile(activation.thresholds, repeats), input_dtype),
        unit.append_array(np.tile(activation.values, repeats), output_type.dtype),
    ]
    search_depth = activation.thresholds.shape[1].bit_length()
    arguments = [to_c_type(input_dtype), to_c_type(output_type.dtype), search_depth]
    return _emit_call(unit, "piecewise_constant", arguments, offsets)


def _emit_segments(unit: TranslationUnit, activation: Segments, input_type: Integer, output_type: Integer) -> str:
    input_dtype, channels = get_lane_dtype(input_type), np.arange(unit.period) % activation.period
    coefficients = np.stack([activation.slopes, activation.intercepts], axis=2)
    offsets = [
        unit.append_array(activation.thresholds[channels], input_dtype),
        unit.append_array(coefficients[channels], "int64"),
    ]
    search_depth = activation.thresholds.shape[1].bit_length()
    arguments = [to_c_type(get_lane_dtype(output_type)), to_c_type(input_dtype), search_depth, activation.shift]
    return _emit_call(unit, "segments", arguments, offsets)


def _emit_bias(unit: TranslationUnit, activation: Bias, output_type: Integer) -> str:
    output_dtype = get_lane_dtype(output_type)
    offset = unit.append_channel_rows(activation.bias, output_dtype)
    return _emit_call(unit, "bias", [to_c_type(output_dtype), activation.shift], [offset])


def _emit_lookup(unit: TranslationUnit, activation: Lookup, input_type: Integer, output_type: Integer) -> str:
    offset = unit.append_array(np.tile(activation.table, (unit.period // activation.period, 1)), output_type.dtype)
    lane_type, entry_type = to_c_type(get_lane_dtype(output_type)), to_c_type(output_type.dtype)
    arguments = [lane_type, entry_type, input_type.lo, activation.table.shape[1], activation.shift]
    return _emit_call(unit, "lookup", arguments, [offset])


def _emit_requantize(unit: TranslationUnit, activation: Requantize, output_type: Integer) -> str:
    output_dtype = get_lane_dtype(output_type)
    bounds = activation.lo - activation.offset, activation.hi - activation.offset
    parameters = np.stack([activation.bias, activation.rounding_correction, activation.shift, *bounds])
    offsets = [
        unit.append_channel_rows(activation.multiplier, "int32"),
        unit.append_channel_rows(parameters, "int64"),
        unit.append_channel_rows(activation.offset, output_dtype),
    ]
    arguments = [to_c_type(output_dtype), f"bk::CorrectionCondition::{activation.condition}", activation.pre_shift]
    return _emit_call(unit, "requantize", arguments, offsets)


def _emit_requantize32(unit: TranslationUnit, activation: Requantize32) -> str:
    if unit.isa.lanes == 1:
        interleaved = np.stack([activation.bias, activation.multiplier << 1, activation.shift], axis=1)
        parameters_offset = unit.append_array(np.resize(interleaved, (unit.period, 3)), "int32")
    else:
        rows = np.stack([activation.bias, activation.multiplier, activation.shift])
        parameters_offset = unit.append_channel_rows(rows, "int32")
    offsets = [parameters_offset, unit.append_array(activation.limits, "int32")]
    flags = [str(flag).lower() for flag in (activation.has_relu, activation.has_clamp)]
    return _emit_call(unit, "requantize32", flags, offsets)


def _emit_op_sequence(unit: TranslationUnit, layer: Layer, sequence: OpSequence) -> list[str]:
    output_type = layer.unclamped_output_type
    converts_to_integers = isinstance(output_type, Integer) and not isinstance(layer.accumulator_type, Integer)
    if not (sequence.ops or layer.is_calibrated or converts_to_integers):
        return ["return accumulator"]
    unit.headers.append("functions")
    statements = ["auto x = bk::convert<float>(accumulator)"]
    statements += [f"x = bk::fn::{_emit_op(unit, op)}" for op in sequence.ops]
    if isinstance(output_type, Integer):
        lane_type = to_c_type(get_lane_dtype(output_type))
        return [*statements, f"return bk::fn::to_integers<{lane_type}, {output_type.lo}, {output_type.hi}>(x)"]
    return [*statements, "return x"]


def _emit_op(unit: TranslationUnit, op: Op) -> str:
    """Append the operand of ``op`` to the layer's data, and return the call that applies ``op`` to ``x``."""
    if op.operand is None:
        return f"{op.function}(x)"
    with np.errstate(over="ignore"):
        operand = op.operand.astype(np.float32)
    if op.function == "count":
        return f"count<{operand.shape[1]}>(x, constants, {unit.append_channel_rows(operand.T, 'float32')})"
    if op.period == 1:
        return f"{op.function}(x, constants.load_scalar<float>({unit.append_array(operand, 'float32')}))"
    return f"{op.function}(x, constants.load_row<float>({unit.append_channel_rows(operand, 'float32')}))"
