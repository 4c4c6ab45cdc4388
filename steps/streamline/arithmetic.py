"""Emits functions of two operands: on integers where both are scaled integers, and otherwise in float32."""

from dataclasses import replace
from typing import Literal, overload

import numpy as np

from ..errors import Error
from ..ir.arrays import Array
from ..ir.layers import Binary, Product
from ..ir.types import MAX_BITS, Integer
from .builder import FLOAT32_SIGNIFICAND_BITS, Builder, bound_rounding_error, is_uniform, to_periodic_operand
from .values import Constant, Operand, QuantizedConstant, Value, broadcast_operand, create_index

BinaryFunction = Literal["add", "sub", "mul", "div", "max", "min", "mask"]
MAX_MULTIPLIER_BITS = 30
MIN_MULTIPLIER_BITS = FLOAT32_SIGNIFICAND_BITS
MAX_MULTIPLIER_ERROR = 2.0**-16  # relative to the range of the result
# An accumulator's type overstates its typical range, so an operand counts for at most this magnitude in that range
# when the other operand's error is compared with it.
MAX_ASSUMED_MAGNITUDE = 2**8


@overload
def emit_binary(builder: Builder, function: BinaryFunction, left: Value, right: Operand) -> Value: ...
@overload
def emit_binary(builder: Builder, function: BinaryFunction, left: Operand, right: Operand) -> Operand: ...
def emit_binary(builder: Builder, function: BinaryFunction, left: Operand, right: Operand) -> Operand:
    """Return ``function(left, right)`` with broadcasting. A constant operand becomes a pending op, not a layer."""
    if isinstance(right, Constant):
        if function == "sub":
            return builder.apply_op(left, "add", -right.array.astype(np.float64))
        return _preserve_quantization(builder.apply_op(left, function, right.array), function, left, right)
    if isinstance(left, Constant):
        if function == "div":
            return builder.apply_ops(right, "reciprocal", ("mul", left.array))
        if function == "sub":
            return builder.apply_ops(right, ("mul", -1), ("add", left.array))
        return builder.apply_op(right, function, left.array)
    if function == "mul" and left is right:
        return builder.apply_op(left, "square")
    if function == "div" and builder.precision:
        return emit_binary(builder, "mul", left, builder.apply_op(right, "reciprocal"))
    shape = np.broadcast_shapes(left.shape, right.shape)
    # The larger operand determines the layout. On a tie the later tensor does: a skip connection may still have the
    # model input's layout, which can be changed at no cost.
    larger = max(left, right, key=lambda x: (x.index.size, x.tensor))
    axis_order = broadcast_operand(larger, shape).get_memory_order()
    result = _emit_integer_binary(
        builder, function, broadcast_operand(left, shape), broadcast_operand(right, shape), axis_order
    )
    if result is None:
        inputs = [
            builder.materialize_layout(broadcast_operand(builder.materialize_value(x), shape), axis_order)
            for x in (left, right)
        ]
        index = create_index(shape, axis_order)
        result = Value(builder.emit_layer(Binary(function), inputs, index.size), index)
    return replace(result, dtype=left.dtype)


def _preserve_quantization(result: Operand, function: BinaryFunction, left: Operand, right: Constant) -> Operand:
    """Return ``result`` with a quantized representation, if it is a quantized constant times or over a constant."""
    if isinstance(left, Constant) and isinstance(result, Constant) and function in ("mul", "div"):
        weights, factor = (right, left) if function == "mul" and not left.quantized else (left, right)
        if (quantized := weights.quantized) and weights.shape == result.shape:
            ufunc = np.multiply if function == "mul" else np.divide
            scale = np.asarray(ufunc(quantized.scale, factor.array, dtype=np.float64))
            return Constant(result.array, QuantizedConstant(quantized.integers, scale, quantized.type))
    return result


def _emit_integer_binary(
    builder: Builder, function: BinaryFunction, left: Value, right: Value, axis_order: list[int]
) -> Value | None:
    """Return ``function(left, right)`` computed on integers, or None if the operands require float arithmetic."""
    lhs, rhs = builder.get_affine_quantization(left), builder.get_affine_quantization(right)
    if lhs is None or rhs is None or function == "div":
        return None
    if function not in ("add", "sub") and (lhs.offset.any() or rhs.offset.any()):
        return None
    index = create_index(left.shape, axis_order)
    offset = lhs.offset - rhs.offset if function == "sub" else lhs.offset + rhs.offset
    left_error, right_error = builder.get_error_bound(left.tensor), builder.get_error_bound(right.tensor)
    if function == "mul":
        product_type = lhs.type.multiply_range(rhs.type)
        if product_type.signed_bits > MAX_BITS:
            return None
        primitive, scale = Binary(function), lhs.scale * rhs.scale
        error_bound = left_error * rhs.type.magnitude + right_error * lhs.type.magnitude
        error_bound += bound_rounding_error(scale, offset, float(product_type.magnitude), 1)
    else:
        scales = np.stack(np.broadcast_arrays(lhs.scale, rhs.scale))
        operand_bits = max(lhs.type.signed_bits, rhs.type.signed_bits)
        if scales.size == 2 and is_uniform(scales) and scales.flat[0] > 0 and operand_bits < MAX_BITS:
            primitive, scale = Binary(function), scales[0]
        else:  # integer multipliers convert both operands to a common power-of-two scale
            multiplier_bits = min(MAX_MULTIPLIER_BITS, MAX_BITS - 2 - operand_bits)
            if multiplier_bits < MIN_MULTIPLIER_BITS:
                return None
            scale = np.ldexp(1.0, np.frexp(np.abs(scales).max(0))[1] - multiplier_bits)
            if not _can_round_multipliers(scales / scale, lhs.type, rhs.type):
                return None
            multipliers = np.rint(scales / scale)
            element_order = np.argsort(index.ravel()) if multipliers.size > 2 else None
            periodic = np.array([to_periodic_operand(row, index.shape, element_order) for row in multipliers], np.int32)
            primitive = Binary(function, periodic, Integer(-(2**multiplier_bits), 2**multiplier_bits))
        error_bound = sum(
            (input_error + bound_rounding_error(operand.scale, operand.offset, operand.type.magnitude, 1))
            * float(np.abs(operand.scale / scale).max())
            for input_error, operand in ((left_error, lhs), (right_error, rhs))
        )
    inputs = [builder.materialize_layout(x, axis_order) for x in (left, right)]
    tensor = builder.emit_layer(primitive, inputs, index.size, error_bound)
    return builder.create_scaled_value(tensor, index, scale, offset)


def _can_round_multipliers(multipliers: Array, left_type: Integer, right_type: Integer) -> bool:
    """Return whether rounding the two operands' ``multipliers`` to integers changes the result negligibly.

    An operand with a wide type and a much smaller scale than the other, such as the result of an earlier Binary, gets
    a multiplier with few or no significant bits although its real values are just as large.
    """
    operands = list(zip(np.abs(multipliers), (float(left_type.magnitude), float(right_type.magnitude)), strict=True))
    for (multiplier, magnitude), (other_multiplier, other_magnitude) in (operands, operands[::-1]):
        max_error = np.abs(np.rint(multiplier) - multiplier) * magnitude
        result_range = multiplier * magnitude + other_multiplier * min(other_magnitude, MAX_ASSUMED_MAGNITUDE)
        if np.any(max_error > MAX_MULTIPLIER_ERROR * result_range):
            return False
    return True


def emit_product(builder: Builder, left: Value, right: Value) -> Value:
    """Return the batched matrix product of ``left`` and ``right``, which each have at least two axes."""
    batch_shape = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    (row_count, reduction_size), column_count = left.shape[-2:], right.shape[-1]
    if right.shape[-2] != reduction_size:
        raise Error(f"the operand shapes {left.shape} and {right.shape} have different inner dimensions.")
    index = create_index((*batch_shape, row_count, column_count))
    lhs, rhs = builder.get_affine_quantization(left), builder.get_affine_quantization(right)
    scale, error_bound = None, 0.0
    if lhs and rhs and all(is_uniform(operand.scale) and not operand.offset.any() for operand in (lhs, rhs)):
        accumulator_type = lhs.type.multiply_range(rhs.type).accumulate_range(reduction_size)
        has_input_error = any(builder.get_error_bound(x.tensor) for x in (left, right))
        if accumulator_type.signed_bits <= MAX_BITS and not has_input_error:
            scale = np.asarray(lhs.scale.flat[0] * rhs.scale.flat[0])
            error_bound = bound_rounding_error(scale, 0, accumulator_type.magnitude, reduction_size)
    if scale is None:
        left, right = builder.materialize_value(left), builder.materialize_value(right)
    inputs = [builder.materialize_layout(broadcast_operand(x, (*batch_shape, *x.shape[-2:]))) for x in (left, right)]
    primitive = Product(index.size // (row_count * column_count), row_count, reduction_size, column_count)
    tensor = builder.emit_layer(primitive, inputs, index.size, error_bound)
    return Value(tensor, index) if scale is None else builder.create_scaled_value(tensor, index, scale, 0)
