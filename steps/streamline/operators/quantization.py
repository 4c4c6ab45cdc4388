"""The quantizers of QONNX and ONNX. Each materializes integer codes, and leaves their scale pending."""

import re
from dataclasses import replace

import numpy as np
from onnx import TensorProto, helper

from ...errors import Error, require
from ...ir.arrays import Array
from ...ir.types import BIPOLAR, Integer
from ..builder import Builder, is_uniform
from ..values import FLOAT32, AnyOperand, Constant, Operand, PendingOp, QuantizedConstant, Value, create_index
from .registry import QONNX_DOMAIN, normalize_axis, register_operator

QONNX_ROUNDING_MODES = {
    "ROUND": "round_even",
    "HALF_EVEN": "round_even",
    "FLOOR": "round_floor",
    "CEIL": "round_ceil",
    "UP": "round_up",
    "DOWN": "round_down",
    "HALF_UP": "round_half_up",
    "HALF_DOWN": "round_half_down",
}


def _apply_rounding(builder: Builder, x: Operand, mode: str) -> Operand:
    function = QONNX_ROUNDING_MODES.get(mode.upper(), "")
    require(function, "rounding_mode", mode, f"Use one of {', '.join(QONNX_ROUNDING_MODES)}.")
    return builder.apply_op(x, function)


def _get_bit_width(bits: Array) -> int:
    is_valid = is_uniform(bits) and bits.flat[0] in range(1, 33)
    require(is_valid, "bit width", bits, "It must be one integer from 1 to 32.")
    return int(bits.flat[0])


def _mark_as_float(x: Value) -> Value:
    return replace(x, dtype=FLOAT32)


def _add_offset(builder: Builder, x: AnyOperand, offset: Array) -> AnyOperand:
    return builder.apply_op(x, "add", offset) if offset.any() else x


def _quantize_bipolar(builder: Builder, x: Operand) -> Operand:
    return builder.quantize_operand(builder.apply_ops(x, "step", ("mul", 2), ("add", -1)), BIPOLAR)


def _dequantize_codes(builder: Builder, codes: Operand, code_type: Integer, scale: Array, zero_point: Array) -> Operand:
    """Return ``(codes - zero_point) * scale``. A constant keeps a quantized representation where one exists."""
    zero_point = zero_point.astype(np.float64)
    result = builder.apply_op(_add_offset(builder, codes, -zero_point), "mul", scale)
    if isinstance(result, Value):
        return _mark_as_float(result)
    assert isinstance(codes, Constant)
    if (zero_point % 1).any() or result.shape != codes.shape:
        return result
    if not zero_point.any():
        return Constant(result.array, QuantizedConstant(codes.array, scale, code_type))
    # Retraining moves zero points, so the type allows for any within the code range, unless all are at its midpoint.
    min_zero_point, max_zero_point = int(zero_point.min()), int(zero_point.max())
    if not (zero_point == (code_type.lo + code_type.hi + 1) // 2).all():
        min_zero_point, max_zero_point = min(min_zero_point, code_type.lo), max(max_zero_point, code_type.hi)
    centered_type = Integer(code_type.lo - max_zero_point, code_type.hi - min_zero_point)
    if centered_type.bits > 32:
        return result
    return Constant(result.array, QuantizedConstant(codes.array - zero_point.astype(np.int64), scale, centered_type))


@register_operator("Quant", "IntQuant", domain=QONNX_DOMAIN)
def lower_quant(
    builder: Builder,
    x: Operand,
    scale: Array,
    zero_point: Array,
    bits: Array,
    *,
    signed: int = 1,
    narrow: int = 1,
    rounding_mode: str = "ROUND",
) -> Operand:
    """Return ``x`` quantized to ``bits`` bits and dequantized. One signed bit means bipolar."""
    scaled = _add_offset(builder, builder.apply_op(x, "div", scale), zero_point)
    bit_width = _get_bit_width(bits)
    if bit_width == 1 and signed:
        return _dequantize_codes(builder, _quantize_bipolar(builder, scaled), BIPOLAR, scale, zero_point)
    code_type = Integer.from_bits(bit_width, bool(signed), bool(narrow))
    require(code_type.level_count > 1, "narrow", narrow, "A narrow unsigned 1-bit type has only one value.")
    codes = builder.quantize_operand(_apply_rounding(builder, scaled, rounding_mode), code_type)
    return _dequantize_codes(builder, codes, code_type, scale, zero_point)


@register_operator("BipolarQuant", domain=QONNX_DOMAIN)
def lower_bipolar_quant(builder: Builder, x: Operand, scale: Array) -> Operand:
    return _dequantize_codes(builder, _quantize_bipolar(builder, x), BIPOLAR, scale, np.zeros(()))


@register_operator("Trunc", domain=QONNX_DOMAIN, note="both versions")
def lower_trunc(
    builder: Builder,
    x: Operand,
    scale: Array,
    zero_point: Array,
    input_bits: Array,
    output_bits_or_scale: Array,
    output_bits: Array | None = None,
    *,
    rounding_mode: str = "FLOOR",
    signed: int = 1,
    narrow: int = 0,
) -> Operand:
    """Return ``x`` with the low bits of its codes truncated.

    In version 1 the last input is the output width. In version 2 the last two are the output scale and width.
    """
    # ``input_bits`` does not specify the signedness, and version 1 does not clamp, so one extra bit covers both signs.
    input_type = Integer.from_bits(min(_get_bit_width(input_bits) + 1, 32), signed=True)
    if output_bits is None:
        divisor = np.array(2.0 ** (_get_bit_width(input_bits) - _get_bit_width(output_bits_or_scale)))
        output_scale, output_zero_point = scale, zero_point
        output_type = Integer(int(input_type.lo // divisor), int(-(-input_type.hi // divisor)))
    else:
        divisor = 2 ** np.rint(np.log2(output_bits_or_scale / scale))
        output_scale, output_zero_point = output_bits_or_scale, zero_point / divisor
        output_type = Integer.from_bits(_get_bit_width(output_bits), bool(signed), bool(narrow))
        input_type = input_type.union_range(output_type.multiply_range(Integer(0, int(min(divisor.max() + 1, 2**30)))))
    scaled = _add_offset(builder, builder.apply_op(x, "div", scale), zero_point)
    input_codes = builder.quantize_operand(builder.apply_op(scaled, "round_even"), input_type)
    if output_bits is None and isinstance(input_codes, Value):
        builder.enable_saturation_check()
    truncated = _apply_rounding(builder, builder.apply_op(input_codes, "div", divisor), rounding_mode)
    codes = builder.quantize_operand(truncated, output_type)
    return _dequantize_codes(builder, codes, output_type, output_scale, output_zero_point)


def _get_channel_axis(data_layout: str, rank: int) -> int:
    if "C" in data_layout:
        return normalize_axis(data_layout.index("C"), rank)
    return normalize_axis(2 if rank == 3 and not data_layout else 1, rank)


@register_operator("MultiThreshold", domain=QONNX_DOMAIN)
def lower_multi_threshold(
    builder: Builder,
    x: Value,
    thresholds: Array,
    *,
    out_dtype: str = "",  # implied by the threshold count, out_scale and out_bias
    out_scale: float = 1.0,
    out_bias: float = 0.0,
    data_layout: str = "",
) -> Operand:
    """Return the number of ``thresholds`` that each element reaches, times ``out_scale``, plus ``out_bias``."""
    rank, (channel_count, threshold_count) = len(x.shape), thresholds.shape
    axis = _get_channel_axis(data_layout, rank)
    if channel_count not in (1, x.shape[axis]) or not threshold_count:
        raise Error(f"the threshold shape {thresholds.shape} is empty or does not match axis {axis} of {x.shape}.")
    if np.isnan(thresholds).any():
        raise Error("the thresholds contain NaN. Did training diverge?")
    table_index = create_index([channel_count, *[1] * (rank - 1 - axis)] if channel_count > 1 else [])
    counts = builder.append_pending_ops(x, PendingOp("count", thresholds.astype(np.float64), table_index))
    if (threshold_count, out_scale, out_bias) == (1, 2, -1):
        return _mark_as_float(builder.quantize_operand(builder.apply_ops(counts, ("mul", 2), ("add", -1)), BIPOLAR))
    if out_scale == 1 and out_bias % 1 == 0 and -threshold_count - 1 <= out_bias <= 0:  # FINN's form of a signed type
        code_type = Integer(int(out_bias), int(out_bias) + threshold_count)
        return _mark_as_float(builder.quantize_operand(_add_offset(builder, counts, np.array(out_bias)), code_type))
    codes = _mark_as_float(builder.quantize_operand(counts, Integer(0, threshold_count)))
    return _add_offset(builder, builder.apply_op(codes, "mul", out_scale), np.array(out_bias))


def _get_code_type(dtype: np.dtype[np.generic]) -> Integer:
    match = re.fullmatch(r"(u?)int(2|4|8|16|32)", dtype.name)
    require(match, "type", dtype.name, "Quantize to integers of 2 to 16 bits.")
    assert match is not None
    return Integer.from_bits(int(match[2]), signed=not match[1])


def _expand_parameter(values: Array, x: Operand, axis: int, block_size: int) -> Array:
    """Return a per-tensor, per-axis or per-block scale or zero point, shaped to broadcast against ``x``."""
    if values.size == 1:
        return values.astype(np.float64).reshape(())
    axis = normalize_axis(axis, len(x.shape))
    if block_size:
        return values.astype(np.float64).take(np.arange(x.shape[axis]) // block_size, axis)
    return values.astype(np.float64).reshape(x.shape[axis], *[1] * (len(x.shape) - 1 - axis))


@register_operator("QuantizeLinear", note="to integers")
def lower_quantize_linear(
    builder: Builder,
    x: Operand,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,  # affects only the 8-bit floats
) -> Operand:
    """Return the codes ``round(x / scale) + zero_point``, clamped to the type of ``zero_point``."""
    is_float32 = precision in (0, TensorProto.FLOAT) and scale.dtype == FLOAT32
    require(is_float32, "precision", precision or scale.dtype.name, "Use float32 for it and for the scale.")
    require(output_dtype in TensorProto.DataType.values(), "output_dtype", output_dtype, "Use an ONNX data type.")
    if zero_point is None:
        zero_point = np.zeros((), helper.tensor_dtype_to_np_dtype(output_dtype or TensorProto.UINT8))
    dtype, code_type = zero_point.dtype, _get_code_type(zero_point.dtype)
    scale, zero_point = (_expand_parameter(values, x, axis, block_size) for values in (scale, zero_point))
    codes = builder.quantize_operand(builder.apply_ops(x, ("div", scale), "round_even", ("add", zero_point)), code_type)
    return replace(codes, dtype=dtype) if isinstance(codes, Value) else Constant(codes.array.astype(dtype))


@register_operator("DequantizeLinear", note="from integers")
def lower_dequantize_linear(
    builder: Builder,
    x: Operand,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Operand:
    """Return the real values ``(x - zero_point) * scale``."""
    is_float32 = output_dtype in (0, TensorProto.FLOAT) and scale.dtype == FLOAT32
    require(is_float32, "output_dtype", output_dtype or scale.dtype.name, "Use float32 for it and for the scale.")
    code_type = x.quantized.type if isinstance(x, Constant) and x.quantized else _get_code_type(x.dtype)
    codes = Constant(x.array.astype(code_type.dtype)) if isinstance(x, Constant) else x
    if zero_point is None:
        zero_point = np.zeros(())
    scale, zero_point = (_expand_parameter(values, x, axis, block_size) for values in (scale, zero_point))
    return _dequantize_codes(builder, codes, code_type, scale, zero_point)
