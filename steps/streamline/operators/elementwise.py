"""Arithmetic, comparisons, logic and casts, with broadcasting."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np
from onnx import TensorProto, helper

from ...errors import Error, require
from ...ir.arrays import Array
from ...ir.types import Integer
from ..arithmetic import BinaryFunction, emit_binary
from ..assemble import assemble_tensor
from ..builder import Builder
from ..values import FLOAT32, MASK_THRESHOLD, Constant, Operand, Value, require_size
from .registry import register_operator

BOOL = np.dtype(bool)
BIT = Integer(0, 1)
MAX_FLOAT_ADDEND = 2**23  # an integer constant of this magnitude or more is added in integer arithmetic


def _lower_arithmetic(builder: Builder, function: BinaryFunction, *operands: Operand) -> Operand:
    dtype = operands[0].dtype
    if function in ("add", "sub", "mul") and dtype.kind in "iu" and dtype.itemsize < 4:
        raise Error(f"arithmetic on {dtype} wraps around, which is not supported. Cast the inputs to float32 first.")
    emit = _add_integers if function in ("add", "sub") and dtype.kind in "iu" else emit_binary
    return reduce(partial(emit, builder, function), operands)


def _add_integers(builder: Builder, function: BinaryFunction, left: Operand, right: Operand) -> Operand:
    """Return the sum or difference, in integers if float32 would round a large constant such as a timestamp epoch."""
    x, constant = (right, left) if isinstance(left, Constant) else (left, right)
    if not isinstance(x, Value) or not isinstance(constant, Constant):
        return emit_binary(builder, function, left, right)
    addend = constant.array.astype(np.float64)
    if (magnitude := int(np.abs(addend).max())) < MAX_FLOAT_ADDEND:
        return emit_binary(builder, function, left, right)
    if x.pending_ops or not isinstance(input_type := builder.get_type(x), Integer) or magnitude >= 2**53:
        raise Error(
            f"the integer constant {magnitude:,} is too large for float32, in which the preceding arithmetic runs. "
            "Apply the constant directly to the model's input."
        )
    # The shift by 0 marks the ops as integer arithmetic. ``constant - x`` is computed as ``-(x - constant)``.
    result = builder.apply_ops(x, ("shift_left", 0), ("add", -addend if function == "sub" else addend))
    margin = 1 << magnitude.bit_length()
    result = builder.quantize_operand(result, Integer(input_type.lo - margin, input_type.hi + margin))
    return builder.apply_op(result, "mul", -1) if function == "sub" and x is right else result


@register_operator("Add", "Sum")
def lower_add(builder: Builder, *operands: Operand) -> Operand:
    return _lower_arithmetic(builder, "add", *operands)


@register_operator("Sub")
def lower_sub(builder: Builder, left: Operand, right: Operand) -> Operand:
    return _lower_arithmetic(builder, "sub", left, right)


def _has_quantized_input(constants: Sequence[Constant]) -> bool:
    return any(constant.quantized for constant in constants)


@register_operator("Mul", skip_folding_if=_has_quantized_input)
def lower_mul(builder: Builder, left: Operand, right: Operand) -> Operand:
    return _lower_arithmetic(builder, "mul", left, right)


@register_operator("Div", note="floats", skip_folding_if=_has_quantized_input)
def lower_div(builder: Builder, left: Operand, right: Operand) -> Operand:
    """Return ``left / right``. Raises Error for integers, whose division truncates."""
    if left.dtype.kind != "f":
        raise Error(f"division of {left.dtype} tensors is not supported. Cast the inputs to float32 first.")
    return emit_binary(builder, "div", left, right)


@register_operator("Neg")
def lower_neg(builder: Builder, x: Operand) -> Operand:
    return lower_mul(builder, x, Constant(np.array(-1.0)))


@register_operator("Max")
def lower_max(builder: Builder, *operands: Operand) -> Operand:
    return _lower_arithmetic(builder, "max", *operands)


@register_operator("Min")
def lower_min(builder: Builder, *operands: Operand) -> Operand:
    return _lower_arithmetic(builder, "min", *operands)


@register_operator("Mean")
def lower_mean(builder: Builder, *operands: Operand) -> Operand:
    return builder.apply_op(lower_add(builder, *operands), "div", len(operands))


def _replace_dtype(x: Operand, dtype: np.dtype[np.generic]) -> Operand:
    return replace(x, dtype=dtype) if isinstance(x, Value) else Constant(x.array.astype(dtype), x.quantized)


def _emit_sign_test(builder: Builder, x: Operand, is_negated: bool = False) -> Operand:
    """Return the boolean ``x >= 0``, or its negation if ``is_negated``."""
    bit = builder.apply_op(x, "step")
    if is_negated:
        bit = builder.apply_ops(bit, ("mul", -1), ("add", 1))
    return _replace_dtype(builder.quantize_operand(bit, BIT), BOOL)


def _emit_zero_test(builder: Builder, x: Operand, is_negated: bool = False) -> Operand:
    """Return the boolean ``x == 0``, or its negation if ``is_negated``."""
    return _emit_sign_test(builder, builder.apply_ops(x, "abs", ("mul", -1)), is_negated)


@register_operator("GreaterOrEqual")
def lower_greater_or_equal(builder: Builder, left: Operand, right: Operand) -> Operand:
    return _emit_sign_test(builder, emit_binary(builder, "sub", left, right))


@register_operator("LessOrEqual")
def lower_less_or_equal(builder: Builder, left: Operand, right: Operand) -> Operand:
    return lower_greater_or_equal(builder, right, left)


@register_operator("Less")
def lower_less(builder: Builder, left: Operand, right: Operand) -> Operand:
    return _emit_sign_test(builder, emit_binary(builder, "sub", left, right), is_negated=True)


@register_operator("Greater")
def lower_greater(builder: Builder, left: Operand, right: Operand) -> Operand:
    return lower_less(builder, right, left)


@register_operator("Equal")
def lower_equal(builder: Builder, left: Operand, right: Operand) -> Operand:
    return _emit_zero_test(builder, emit_binary(builder, "sub", left, right))


@register_operator("Xor")
def lower_xor(builder: Builder, left: Operand, right: Operand) -> Operand:
    return _emit_zero_test(builder, emit_binary(builder, "sub", left, right), is_negated=True)


@register_operator("Not")
def lower_not(builder: Builder, x: Operand) -> Operand:
    return _emit_sign_test(builder, builder.apply_op(x, "mul", -1))


@register_operator("And")
def lower_and(builder: Builder, left: Operand, right: Operand) -> Operand:
    return _emit_sign_test(builder, builder.apply_op(emit_binary(builder, "add", left, right), "add", -2))


@register_operator("Or")
def lower_or(builder: Builder, left: Operand, right: Operand) -> Operand:
    return _emit_sign_test(builder, builder.apply_op(emit_binary(builder, "add", left, right), "add", -1))


def _apply_mask(builder: Builder, mask: Operand, x: Operand) -> Operand:
    """Return ``x`` where ``mask`` is 1, and 0 elsewhere.

    An unselected float may be NaN, as after a logarithm, so a product is not sufficient. In fixed point it is, because
    calibration rejects NaN.
    """
    is_finite = isinstance(x, Constant) or builder.precision or builder.get_affine_quantization(x)
    return emit_binary(builder, "mul" if is_finite else "mask", mask, x)


@register_operator("Where", note="constant branches must be finite, except in a softmax mask")
def lower_where(builder: Builder, condition: Operand, if_true: Operand, if_false: Operand) -> Operand:
    """Return the selection as a gather or an additive mask for a constant ``condition``, or else as a masked sum."""
    if isinstance(condition, Constant):
        require_size(np.broadcast_shapes(condition.shape, if_true.shape, if_false.shape))
        is_true = condition.array
        for fill, x, is_masked in ((if_true, if_false, is_true), (if_false, if_true, ~is_true)):
            if isinstance(fill, Constant) and isinstance(x, Value) and (fill.array <= MASK_THRESHOLD).all():
                return builder.apply_ops(x, ("mul", ~is_masked), ("add", np.where(is_masked, fill.array, 0)))
        return assemble_tensor(builder, [if_true, if_false], lambda arrays: np.where(is_true, *arrays))
    mask = _replace_dtype(condition, FLOAT32)
    inverse_mask = builder.apply_ops(mask, ("mul", -1), ("add", 1))
    terms = _apply_mask(builder, mask, if_true), _apply_mask(builder, inverse_mask, if_false)
    return _replace_dtype(emit_binary(builder, "add", *terms), if_true.dtype)


@register_operator("Identity")
def lower_identity(builder: Builder, x: Operand) -> Operand:
    return x


@register_operator("Dropout", note="inference")
def lower_dropout(
    builder: Builder, x: Operand, ratio: Array | None = None, training_mode: int = 0, *, seed: int = 0
) -> Operand:
    require(not training_mode, "training_mode", training_mode, "Export the model for inference.")
    return x


def _cast_operand(builder: Builder, x: Operand, dtype: np.dtype[np.generic]) -> Operand:
    require(dtype.kind in "biuf", "to", dtype.name, "Use float32, bool, or an integer type of at least 8 bits.")
    if isinstance(x, Constant):
        return _replace_dtype(x, dtype) if dtype.kind == "f" else Constant(x.array.astype(dtype))
    if dtype in (x.dtype, FLOAT32):
        return _replace_dtype(x, dtype)
    if dtype == BOOL:
        return _emit_zero_test(builder, x, is_negated=True)
    require(dtype.kind != "f", "to", dtype.name, "Export the model in float32.")
    limits, input_type = np.iinfo(dtype.name), builder.get_type(x)
    code_type = Integer(max(int(limits.min), -(2**31)), min(int(limits.max), 2**31 - 1))
    is_in_range = not x.pending_ops and isinstance(input_type, Integer) and code_type.contains(input_type)
    if x.dtype.kind == "f" and not is_in_range:
        codes = builder.quantize_operand(builder.apply_op(x, "round_down"), code_type)
        builder.enable_saturation_check()  # ONNX leaves the result undefined for a value outside the type
        return _replace_dtype(codes, dtype)
    is_lossless = is_in_range or dtype.name == "int64" or (dtype.name == "int32" and bool(x.pending_ops))
    require(is_lossless, "to", dtype.name, "The input may exceed that type's range, and wraparound is not implemented.")
    return _replace_dtype(x, dtype)


@register_operator("Cast", note="between float32, bool and integers, without wrapping around")
def lower_cast(builder: Builder, x: Operand, *, to: int, saturate: int = 1, round_mode: str = "up") -> Operand:
    """Return ``x`` as the type ``to``. ``saturate`` and ``round_mode`` affect only the unsupported 8-bit floats."""
    require(to in TensorProto.DataType.values() and to, "to", to, "It must be an ONNX data type.")
    return _cast_operand(builder, x, helper.tensor_dtype_to_np_dtype(to))


@register_operator("CastLike", note="as Cast")
def lower_cast_like(
    builder: Builder, x: Operand, target: Operand, *, saturate: int = 1, round_mode: str = "up"
) -> Operand:
    return _cast_operand(builder, x, target.dtype)
