"""Unary elementwise operators. Except for a Clip of integers, each only appends pending ops."""

from collections.abc import Sequence

import numpy as np

from ...errors import Error, require
from ...ir.arrays import Array
from ...ir.types import Integer
from ..builder import Builder
from ..values import Constant, Operand, QuantizedConstant, Value, broadcast_operand
from .registry import register_operator

UNARY_FUNCTIONS = {
    "Abs": "abs",
    "Ceil": "round_ceil",
    "Erf": "erf",
    "Exp": "exp",
    "Floor": "round_floor",
    "HardSwish": "hard_swish",
    "Log": "log",
    "Mish": "mish",
    "Reciprocal": "reciprocal",
    "Round": "round_even",
    "Sigmoid": "sigmoid",
    "Sign": "sign",
    "Softplus": "softplus",
    "Softsign": "softsign",
    "Sqrt": "sqrt",
    "Tanh": "tanh",
}
FUNCTIONS_BY_EXPONENT = {1: (), 2: ("square",), 3: ("cube",), 4: ("square", "square"), 0.5: ("sqrt",)}


def _register_unary(op_type: str, function: str) -> None:
    @register_operator(op_type)
    def lower_unary(builder: Builder, x: Value) -> Value:
        return builder.apply_op(x, function)


for _op_type, _function in UNARY_FUNCTIONS.items():
    _register_unary(_op_type, _function)


@register_operator("Relu")
def lower_relu(builder: Builder, x: Value) -> Value:
    return builder.apply_op(x, "max", 0)


def _has_narrow_input(constants: Sequence[Constant]) -> bool:
    return bool(constants) and constants[0].dtype.itemsize <= 2


@register_operator("Clip", skip_folding_if=_has_narrow_input)
def lower_clip(builder: Builder, x: Operand, min: float | None = None, max: float | None = None) -> Operand:
    """Return ``x`` clamped to [``min``, ``max``]. A narrow integer input gets the type of that range."""
    input_type = _get_integer_type(builder, x)
    clipped = x
    for function, bound in (("max", min), ("min", max)):
        if bound is not None:
            clipped = builder.apply_op(clipped, function, bound)
    if input_type is None:
        return clipped if isinstance(clipped, Value) else Constant(clipped.array.astype(x.dtype))
    # Standard ONNX represents fewer than 8 bits as QuantizeLinear, Clip, DequantizeLinear.
    lo, hi = (
        int(np.minimum(np.maximum(limit, -np.inf if min is None else min), np.inf if max is None else max))
        for limit in (input_type.lo, input_type.hi)
    )
    code_type = Integer(lo, hi + 1 if lo == hi else hi)
    codes = builder.quantize_operand(clipped, code_type)
    if isinstance(codes, Value):
        return codes
    return Constant(codes.array.astype(x.dtype), QuantizedConstant(codes.array, np.ones(()), code_type))


def _get_integer_type(builder: Builder, x: Operand) -> Integer | None:
    """Return the type of ``x`` if it holds integers of at most 16 bits, in the source model too."""
    if x.dtype.kind not in "iu" or x.dtype.itemsize > 2:
        return None
    if isinstance(x, Constant):
        return Integer.from_bits(8 * x.dtype.itemsize, x.dtype.kind == "i")
    element_type = builder.get_type(x)
    return element_type if isinstance(element_type, Integer) and not x.pending_ops else None


@register_operator("LeakyRelu")
def lower_leaky_relu(builder: Builder, x: Value, *, alpha: float = 0.01) -> Value:
    return builder.apply_op(x, "leaky_relu" if alpha >= 0 else "prelu", np.float32(alpha).item())


@register_operator("PRelu")
def lower_prelu(builder: Builder, x: Value, slope: Array) -> Value:
    return builder.apply_op(x, "prelu", slope)


@register_operator("ThresholdedRelu")
def lower_thresholded_relu(builder: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    require(alpha >= 0, "alpha", alpha, "It must be non-negative.")
    return builder.apply_op(x, "thresholded_relu", alpha)


@register_operator("Elu")
def lower_elu(builder: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return builder.apply_op(x, "elu", alpha)


@register_operator("Selu")
def lower_selu(
    builder: Builder, x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Value:
    return builder.apply_ops(x, ("elu", alpha), ("mul", gamma))


@register_operator("Celu")
def lower_celu(builder: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    require(alpha > 0, "alpha", alpha, "It must be positive.")
    return builder.apply_ops(x, ("div", alpha), ("elu", 1), ("mul", alpha))


@register_operator("Gelu")
def lower_gelu(builder: Builder, x: Value, *, approximate: str = "none") -> Value:
    require(approximate in ("none", "tanh"), "approximate", approximate, "Use 'none' or 'tanh'.")
    return builder.apply_op(x, "gelu" if approximate == "none" else "gelu_tanh")


@register_operator("Swish")
def lower_swish(builder: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return builder.apply_op(x, "swish") if alpha == 1 else builder.apply_ops(x, ("mul", alpha), "swish", ("div", alpha))


@register_operator("HardSigmoid")
def lower_hard_sigmoid(builder: Builder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Operand:
    return lower_clip(builder, builder.apply_ops(x, ("mul", np.float32(alpha).item()), ("add", beta)), 0, 1)


@register_operator("Pow", note="one constant exponent: a fraction, or a nonzero integer from -4 to 4")
def lower_pow(builder: Builder, x: Value, exponent: Array) -> Value:
    """Return ``x`` to the power ``exponent``, computed as exp(exponent * log(x)) if no simpler ops exist."""
    if x.dtype.kind != "f":
        raise Error(f"a base of type {x.dtype} is not supported. Cast it to float32 first.")
    require(exponent.size == 1, "exponent", exponent, "It must be a scalar.")
    x = broadcast_operand(x, np.broadcast_shapes(x.shape, exponent.shape))
    power = float(exponent.item())
    if abs(power) not in FUNCTIONS_BY_EXPONENT:
        require(power % 1, "exponent", power, "Express the power with Mul nodes.")
        return builder.apply_ops(x, "log", ("mul", power), "exp")
    x = builder.apply_ops(x, *FUNCTIONS_BY_EXPONENT[abs(power)])
    return builder.apply_op(x, "reciprocal") if power < 0 else x
