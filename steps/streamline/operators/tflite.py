"""The custom operators that the TFLite importer emits for int8 arithmetic, whose rounding no ONNX operator has.

A table has 256 entries, and is indexed by the unsigned bit pattern of a byte.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...errors import Error, require
from ...ir.arrays import Array
from ...ir.layers import Binary, Softmax
from ...ir.q31 import DOMAIN
from ...ir.types import Integer
from ..builder import Builder
from ..values import Constant, PendingOp, QuantizedConstant, Value, broadcast_operand, create_index
from .linear import lower_conv, lower_conv_transpose
from .registry import register_operator

INT32 = np.dtype(np.int32)
ADDEND_TYPE = Integer(-(2**28), 2**28)  # a difference of two bytes, with 19 fractional bits
DIFFERENCE_TYPE = Integer(-255, 255)
SYMMETRIC_WEIGHT_TYPE = Integer.from_bits(8, signed=True, narrow=True)  # guaranteed by TFLite's specification


def _require_8_bits(builder: Builder, x: Value) -> Value:
    """Return ``x``. Raises Error unless it is a materialized tensor of 8-bit integers."""
    element_type = builder.get_type(x)
    if x.pending_ops or not isinstance(element_type, Integer) or element_type.bits > 8:
        raise Error(f"the input of shape {x.shape} is not an int8 or uint8 tensor. Convert the model again.")
    return x


def _quantize_to_dtype(builder: Builder, x: Value, dtype: str) -> Value:
    code_type = ADDEND_TYPE if dtype == "int32" else Integer.from_bits(8, signed=dtype == "int8")
    return replace(builder.quantize_operand(x, code_type), dtype=np.dtype(dtype))


def _offset_and_clamp(builder: Builder, x: Value, zero_point: int, lo: int, hi: int) -> Value:
    clamped = builder.apply_ops(x, ("add", zero_point), ("max", lo), ("min", hi))
    return _quantize_to_dtype(builder, clamped, "uint8" if hi > 127 else "int8")


def _register_convolution(op_type: str, lower_float_convolution: Callable[..., Value]) -> None:
    @register_operator(op_type, domain=DOMAIN)
    def lower_convolution(
        builder: Builder,
        x: Value,
        weights: Array,
        *,
        zero: int,
        weight_zero: int,
        dilations: list[int] | None = None,
        group: int = 1,
        output_padding: list[int] | None = None,
        pads: list[int] | None = None,
        strides: list[int] | None = None,
    ) -> Value:
        integers = weights.astype(np.int16) - weight_zero
        if weight_zero:
            weight_type = DIFFERENCE_TYPE
        else:
            weight_type = SYMMETRIC_WEIGHT_TYPE.union_range(Integer(int(integers.min()), 0))
        filters = Constant(integers.astype(np.float32), QuantizedConstant(integers, np.ones(()), weight_type))
        attributes = {"dilations": dilations, "group": group, "pads": pads, "strides": strides}
        if output_padding:
            attributes["output_padding"] = output_padding
        centered = builder.apply_op(_require_8_bits(builder, x), "add", -zero)
        return replace(lower_float_convolution(builder, centered, filters, **attributes), dtype=INT32)


_register_convolution("Conv", lower_conv)
_register_convolution("ConvTranspose", lower_conv_transpose)


@register_operator("Rescale", domain=DOMAIN)
def lower_rescale(builder: Builder, x: Value, bias: Array, factors: Array, *, zero: int, lo: int, hi: int) -> Value:
    """Return ``x + bias`` requantized by ``factors``: a (multiplier, exponent) row per tensor or per channel."""
    accumulator_type = builder.get_type(x)
    is_int32 = isinstance(accumulator_type, Integer) and accumulator_type.signed_bits <= 32
    if not is_int32 or x.affine_map is None or (x.affine_map.scale != 1).any():
        raise Error(f"the accumulator of type {accumulator_type} does not fit an unscaled int32. Split the layer.")
    table_index = create_index([len(factors)] if len(factors) > 1 else [])
    rescale_op = PendingOp("rescale", factors.astype(np.float64), table_index)
    rescaled = builder.append_pending_ops(builder.apply_op(x, "add", bias), rescale_op)
    return _offset_and_clamp(builder, rescaled, zero, lo, hi)


@register_operator("Round", domain=DOMAIN)
def lower_round(builder: Builder, x: Value, *, zero: int, lo: int, hi: int) -> Value:
    return _offset_and_clamp(builder, builder.apply_op(x, "round_nearest_up"), zero, lo, hi)


@register_operator("Table", domain=DOMAIN)
def lower_table(builder: Builder, x: Value, entries: Array) -> Value:
    """Return the element of ``entries`` that each byte of ``x`` indexes."""
    x = builder.append_pending_ops(
        _require_8_bits(builder, x), PendingOp("table", entries.reshape(1, 256).astype(np.float64))
    )
    return _quantize_to_dtype(builder, x, entries.dtype.name)


@register_operator("Combine", domain=DOMAIN)
def lower_combine(builder: Builder, left: Value, right: Value, tables: Array, *, function: str) -> Value:
    """Return the sum or product of ``left`` and ``right``, after a lookup in one row of ``tables`` for each."""
    require(function in ("add", "mul"), "function", function, "Use 'add' or 'mul'.")
    shape = np.broadcast_shapes(left.shape, right.shape)
    axis_order = broadcast_operand(max(left, right, key=lambda x: x.index.size), shape).get_memory_order()
    operands = [broadcast_operand(_require_8_bits(builder, x), shape) for x in (left, right)]
    inputs, index = [builder.materialize_layout(x, axis_order) for x in operands], create_index(shape, axis_order)
    if function == "add":
        primitive = Binary("add", None, ADDEND_TYPE, tables.reshape(2, 256))
    else:
        primitive = Binary("mul", None, DIFFERENCE_TYPE, tables.reshape(2, 256))
    return Value(builder.emit_layer(primitive, inputs, index.size), index, dtype=INT32)


@register_operator("Softmax", domain=DOMAIN)
def lower_softmax(builder: Builder, x: Value, exp_table: Array) -> Value:
    """Return TFLite's 8-bit softmax of ``x`` over its last axis, with the exponentials in ``exp_table``."""
    input_tensor = builder.materialize_layout(_require_8_bits(builder, x))
    tensor = builder.emit_layer(Softmax(x.shape[-1], exp_table.reshape(256)), [input_tensor], x.index.size)
    builder.propagate_quantized(tensor, x)
    return Value(tensor, create_index(x.shape), dtype=x.dtype)
