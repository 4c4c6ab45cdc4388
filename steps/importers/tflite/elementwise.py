"""Converts arithmetic operators, activations, softmax, quantization and dequantization."""

import math
from functools import partial

import numpy as np
from onnx import TensorProto

from ...errors import require
from ...ir.arrays import Array
from ...ir.q31 import DOMAIN, SOFTMAX_SUM_BITS
from . import tables
from .builder import RELU6, TfliteGraphBuilder, require_dtype
from .flatbuffer import Tensor
from .registry import register_operator
from .tables import enumerate_codes, quantize_multiplier, quantize_scalar, requantize_codes

FLOAT_DTYPES = ("float32",)
FLOAT_OP_TYPES = {"ABS": "Abs", "ELU": "Elu", "EXP": "Exp", "LOG": "Log", "NEG": "Neg", "SQRT": "Sqrt"}
FLOAT_OP_TYPES |= {"MAXIMUM": "Max", "MINIMUM": "Min", "PRELU": "PRelu"}
ADDEND_PRE_SCALE = 2**20  # TFLite Micro shifts the operands of ADD and SUB left by 20 bits before it rescales them
ZERO_BIAS = np.zeros(1, np.int64)


def _combine_operands(
    builder: TfliteGraphBuilder, function: str, left: Tensor, right: Tensor, left_table: Array, right_table: Array
) -> str:
    """Return the sum or product, as ``function`` selects, of ``left_table[left]`` and ``right_table[right]``."""
    stacked_tables = np.array([left_table, right_table], np.int32)
    return builder.add_node("Combine", left, right, stacked_tables, domain=DOMAIN, function=function)


def _convert_sum(
    op_type: str,
    float_type: type,
    builder: TfliteGraphBuilder,
    y: Tensor,
    left: Tensor,
    right: Tensor,
    *,
    fused_activation_function: int = 0,
    pot_scale_int16: bool = True,  # applies only to int16
) -> str:
    """Convert ADD or SUB. ``float_type`` is the precision in which TFLite Micro computes its scale ratios."""
    for x in (left, right):
        require_dtype(x, y.dtype)
    if y.dtype == "float32":
        return builder.apply_float_activation(builder.apply_operator(op_type, left, right), fused_activation_function)
    common_scale = 2 * float_type(max(left.scale, right.scale))
    left_table = requantize_codes(left, float_type(left.scale) / common_scale, ADDEND_PRE_SCALE)
    right_table = requantize_codes(right, float_type(right.scale) / common_scale, ADDEND_PRE_SCALE)
    if op_type == "Sub":
        right_table = -right_table
    if left.data is not None:
        sums = builder.Add(builder.apply_table(right, right_table, "int32"), left_table[left.data].astype(np.int32))
    elif right.data is not None:
        sums = builder.Add(builder.apply_table(left, left_table, "int32"), right_table[right.data].astype(np.int32))
    else:
        sums = _combine_operands(builder, "add", left, right, left_table, right_table)
    factor = quantize_multiplier(common_scale / (ADDEND_PRE_SCALE * float_type(y.scale)))
    return builder.rescale_sums(sums, ZERO_BIAS, [factor], y, fused_activation_function)


register_operator("ADD")(partial(_convert_sum, "Add", np.float64))
register_operator("SUB")(partial(_convert_sum, "Sub", np.float32))


@register_operator("MUL")
def convert_mul(
    builder: TfliteGraphBuilder, y: Tensor, left: Tensor, right: Tensor, *, fused_activation_function: int = 0
) -> str:
    """Return the elementwise product of ``left`` and ``right``."""
    for x in (left, right):
        require_dtype(x, y.dtype)
    if y.dtype == "float32":
        return builder.apply_float_activation(builder.Mul(left, right), fused_activation_function)
    if left.data is not None:
        left, right = right, left
    if right.data is None:
        left_table, right_table = (enumerate_codes(x) - x.zero_point for x in (left, right))
        products = _combine_operands(builder, "mul", left, right, left_table, right_table)
    else:
        products = _multiply_by_constant(builder, y, left, right)
    factor = quantize_multiplier(float(left.scale) * float(right.scale) / float(y.scale))
    return builder.rescale_sums(products, ZERO_BIAS, [factor], y, fused_activation_function)


def _multiply_by_constant(builder: TfliteGraphBuilder, y: Tensor, x: Tensor, constant: Tensor) -> str:
    """Return ``x * constant`` as a depthwise convolution with one channel per element of the constant's period."""
    shape = [y.shape[0] // builder.batch_size, *y.shape[1:]]
    period_rank = len(np.trim_zeros(np.array(constant.shape) - 1, "f"))  # the rank without leading axes of size 1
    period_shape = shape[len(shape) - period_rank :]
    values = constant.constant_data.reshape(constant.shape[len(constant.shape) - len(period_shape) :])
    weights = np.broadcast_to(values, period_shape).reshape(-1, 1, 1, 1)
    image = builder.Transpose(builder.Reshape(builder.Expand(x, shape), [1, 1, -1, weights.size]), perm=[0, 3, 1, 2])
    products = builder.add_node(
        "Conv", image, weights, domain=DOMAIN, group=weights.size, zero=x.zero_point, weight_zero=constant.zero_point
    )
    return builder.Transpose(products, perm=[0, 2, 3, 1])


@register_operator("DIV", dtypes=FLOAT_DTYPES)
def convert_div(
    builder: TfliteGraphBuilder, y: Tensor, left: Tensor, right: Tensor, *, fused_activation_function: int = 0
) -> str:
    return builder.apply_float_activation(builder.Div(left, right), fused_activation_function)


def _convert_float_operator(op_type: str, builder: TfliteGraphBuilder, y: Tensor, *inputs: Tensor) -> str:
    return builder.apply_operator(op_type, *inputs)


for _name, _op_type in FLOAT_OP_TYPES.items():
    register_operator(_name, dtypes=FLOAT_DTYPES)(partial(_convert_float_operator, _op_type))


@register_operator("RELU")
def convert_relu(builder: TfliteGraphBuilder, y: Tensor, x: Tensor) -> str:
    """Return ``max(x, 0)``, in int8 requantized to the scale of ``y``."""
    require_dtype(x, y.dtype)
    if y.dtype == "float32":
        return builder.Relu(x)
    return builder.apply_table(x, np.maximum(requantize_codes(x, x.scale / y.scale), 0) + y.zero_point)


@register_operator("RELU6")
def convert_relu6(builder: TfliteGraphBuilder, y: Tensor, x: Tensor) -> str:
    """Return ``clip(x, 0, 6)``. In int8, TFLite Micro clamps the codes of ``x`` and ignores the scale of ``y``."""
    require_dtype(x, y.dtype)
    if y.dtype == "float32":
        return builder.apply_float_activation(x.name, RELU6)
    return builder.apply_table(x, np.clip(enumerate_codes(x), x.zero_point, quantize_scalar(6, x)))


@register_operator("LEAKY_RELU")
def convert_leaky_relu(builder: TfliteGraphBuilder, y: Tensor, x: Tensor, *, alpha: float = 0.0) -> str:
    """Return ``x`` with its negative elements multiplied by ``alpha``."""
    require_dtype(x, y.dtype)
    if y.dtype == "float32":
        return builder.LeakyRelu(x, alpha=alpha)
    negative_branch = requantize_codes(x, x.scale * np.float32(abs(alpha)) / y.scale) * int(math.copysign(1, alpha))
    table = np.where(enumerate_codes(x) >= x.zero_point, requantize_codes(x, x.scale / y.scale), negative_branch)
    return builder.apply_table(x, table + y.zero_point)


@register_operator("HARD_SWISH")
def convert_hard_swish(builder: TfliteGraphBuilder, y: Tensor, x: Tensor) -> str:
    """Return the hard swish of ``x``, in int8 as a table lookup."""
    require_dtype(x, y.dtype)
    return builder.HardSwish(x) if y.dtype == "float32" else builder.apply_table(x, tables.tabulate_hard_swish(x, y))


@register_operator("LOGISTIC")
def convert_logistic(builder: TfliteGraphBuilder, y: Tensor, x: Tensor) -> str:
    """Return the sigmoid of ``x``, in int8 as a table lookup."""
    require_dtype(x, y.dtype)
    return builder.Sigmoid(x) if y.dtype == "float32" else builder.apply_table(x, tables.tabulate_logistic(x))


@register_operator("TANH")
def convert_tanh(builder: TfliteGraphBuilder, y: Tensor, x: Tensor) -> str:
    """Return the tanh of ``x``, in int8 as a table lookup."""
    require_dtype(x, y.dtype)
    return builder.Tanh(x) if y.dtype == "float32" else builder.apply_table(x, tables.tabulate_tanh(x))


@register_operator("SOFTMAX", note="in int8, over fewer than 4,096 values")
def convert_softmax(builder: TfliteGraphBuilder, y: Tensor, x: Tensor, *, beta: float = 0.0) -> str:
    """Return the softmax of ``beta * x`` along the last axis."""
    require_dtype(x, y.dtype)
    builder.resolve_axis(-1, len(x.shape))  # raises if the last axis is the batch
    if y.dtype == "float32":
        return builder.Softmax(x if beta == 1 else builder.Mul(x, beta))
    require(beta > 0, "beta", beta, "Use a positive beta.")
    remedy = "Set `outputs` to end the network before the softmax."
    require(x.shape[-1] < 2**SOFTMAX_SUM_BITS, "length", x.shape[-1], remedy)
    quantization = float(y.scale), y.zero_point
    remedy = "Use a scale of 1/256 and a zero point of -128."
    require(quantization == (2**-8, -128), "output scale and zero point", quantization, remedy)
    return builder.add_node("Softmax", x, tables.tabulate_softmax_exp(x, beta).astype(np.int32), domain=DOMAIN)


@register_operator("QUANTIZE", dtypes=("int8", "uint8"), note="from float32, int8 or uint8")
def convert_quantize(builder: TfliteGraphBuilder, y: Tensor, x: Tensor) -> str:
    """Return ``x`` quantized, or requantized, to the scale and zero point of ``y``."""
    if x.dtype in ("int8", "uint8"):
        return builder.apply_table(x, requantize_codes(x, float(x.scale) / float(y.scale)) + y.zero_point, y.dtype)
    require_dtype(x, "float32")
    limits = np.iinfo(y.dtype)
    return builder.round_to_codes(builder.Div(x, y.scale), y.zero_point, int(limits.min), int(limits.max))


@register_operator("DEQUANTIZE", dtypes=FLOAT_DTYPES, note="from int8, uint8, or float16 weights")
def convert_dequantize(builder: TfliteGraphBuilder, y: Tensor, x: Tensor) -> str | Array:
    """Return ``x`` in float32, as an array if ``x`` is constant."""
    if x.dtype == "float16":
        return x.constant_data.astype(np.float32)
    require(x.dtype in ("int8", "uint8"), "input type", x.dtype)
    if x.data is not None:
        return np.asarray((x.data.astype(np.float32) - x.zero_point) * x.scale)
    return builder.Mul(builder.Sub(builder.Cast(x, to=TensorProto.FLOAT), x.zero_point), x.scale)
