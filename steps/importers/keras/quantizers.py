"""Converts QKeras quantizers to QONNX nodes. Scales that QKeras derives from weights are recomputed in float32."""

import ast
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...errors import require
from ...ir.arrays import Array
from .builder import KerasGraphBuilder, Tensor
from .registry import QUANTIZERS, call_converter, register_quantizer

EPSILON = np.float32(1e-7)  # keras.backend.epsilon()
# The exponent range of a power-of-two activation. Within it, float32 Exp is accurate enough to round to each power.
MAX_EXPONENT_SPAN = 17
PO2_NOTE = f"as an activation, over at most {MAX_EXPONENT_SPAN + 1} exponents"

type Alpha = float | str | None  # QKeras's scale: a number, "auto" or "auto_po2"


def parse_function_spec(spec: Any) -> tuple[str, list[Any], dict[str, Any]]:
    """Return the name, arguments and keywords in ``spec``: a serialized object, or text like ``quantized_bits(4)``."""
    if isinstance(spec, dict):
        if spec["class_name"] == "function":
            return str(spec["config"]), [], {}
        return spec["class_name"], [], dict(spec["config"])
    try:
        tree = ast.parse(spec.strip(), mode="eval").body
        if isinstance(tree, ast.Call):
            keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in tree.keywords}
            return ast.unparse(tree.func), [ast.literal_eval(argument) for argument in tree.args], keywords
    except SyntaxError, ValueError:
        pass  # the caller reports the text as an unsupported name
    return spec, [], {}


def apply_quantizer(builder: KerasGraphBuilder, x: Any, spec: Any, is_kernel: bool = False) -> Tensor:
    """Return the tensor or array ``x`` quantized by ``spec``, or unchanged if ``spec`` is None.

    If ``is_kernel`` is set, ``alpha`` defaults to "auto_po2", as it does for the kernel of a QKeras layer.
    """
    if spec is None:
        return builder.to_tensor(x)
    name, arguments, config = parse_function_spec(spec)
    require(name in QUANTIZERS, "quantizer", name, f"Use one of {', '.join(QUANTIZERS)}.")
    noise_factor = config.pop("qnoise_factor", 1)
    require(noise_factor == 1, "qnoise_factor", noise_factor, "Save the model after qnoise_factor has reached 1.")
    function = QUANTIZERS[name].function
    if is_kernel and function in (convert_quantized_bits, convert_binary, convert_ternary):
        function = partial(function, default_alpha="auto_po2")
    y: Tensor = call_converter(function, [builder, builder.to_tensor(x), *arguments], config)
    return y


def apply_hard_sigmoid(x: Tensor, slope: float = 0.5) -> Tensor:
    """Return ``clip(slope * x + 0.5, 0, 1)``."""
    return (x * slope + 0.5).clip_values(0, 1)


def _add_quant_node(
    builder: KerasGraphBuilder, x: Any, scale: Any, bits: int, *, signed: bool, narrow: bool = False
) -> Tensor:
    min_bits = 2 if signed else 1
    require(bits in range(min_bits, 33), "bits", bits, f"Use {min_bits} to 32 bits.")
    operands = builder.to_tensor(x), scale, 0.0, float(bits)
    return builder.apply_qonnx_operator("Quant", *operands, signed=int(signed), narrow=int(narrow))


def _add_quantized_constant(
    builder: KerasGraphBuilder, codes: Array, scale: Array, bits: int, signed: bool = True
) -> Tensor:
    """Return the constant ``codes * scale`` behind a Quant node that recovers ``codes``."""
    nonzero_scale = np.where(scale == 0, 1, scale).astype(np.float32)
    return _add_quant_node(builder, codes * scale, nonzero_scale, bits, signed=signed, narrow=signed)


def _count_thresholds(builder: KerasGraphBuilder, x: Tensor, thresholds: Any, offset: float = 0) -> Tensor:
    """Return ``offset`` plus the number of ``thresholds`` that are at most ``x``."""
    return builder.apply_qonnx_operator("MultiThreshold", x, np.array([thresholds], np.float32), out_bias=float(offset))


def _multiply_by_alpha(x: Tensor, alpha: Any) -> Tensor:
    return x if alpha is None or np.all(np.equal(alpha, 1)) else x * np.asarray(alpha, np.float32)


def _get_auto_scaled_weights(x: Tensor, alpha: str) -> Array:
    """Return the value of ``x``. Raise Error unless ``alpha`` is a known scaling mode and ``x`` is a constant."""
    require(alpha in ("auto", "auto_po2"), "alpha", alpha, "Use a number, 'auto' or 'auto_po2'.")
    remedy = "On an activation, the scale would depend on the other samples in the batch. Use a number."
    require(x.value is not None, "alpha", alpha, remedy)
    return np.asarray(x.value)


def _round_scale(scale: Array, alpha: str) -> Array:
    """Return ``scale``, rounded to a power of two if ``alpha`` is "auto_po2"."""
    if alpha != "auto_po2":
        return scale
    return np.asarray(2 ** np.rint(np.log(scale + EPSILON) / np.float32(math.log(2))), np.float32)


def _get_reduction_axes(x: Array, scale_axis: int | None) -> tuple[int, ...]:
    """Return the axes of ``x`` that share one scale: all but ``scale_axis``, which defaults to the last."""
    if scale_axis is None:
        scale_axis = x.ndim - 1
    return tuple(axis for axis in range(x.ndim) if axis != scale_axis)


def _fit_scale(x: Array, codes: Array, alpha: str, scale_axis: int | None = None) -> Array:
    """Return the least-squares scale for ``x = scale * codes``."""
    compute_mean = partial(np.mean, axis=_get_reduction_axes(x, scale_axis), keepdims=True)
    return _round_scale(np.asarray(compute_mean(x * codes) / (compute_mean(codes * codes) + EPSILON)), alpha)


def _compute_max_magnitude(x: Array, scale_axis: int | None = None) -> Array:
    return np.asarray(np.abs(x).max(_get_reduction_axes(x, scale_axis) or None, keepdims=True))


@register_quantizer("quantized_bits")
def convert_quantized_bits(
    builder: KerasGraphBuilder,
    x: Tensor,
    bits: int = 8,
    integer: int = 0,
    symmetric: int = 0,
    keep_negative: bool = True,
    alpha: Alpha = None,
    *,
    scale_axis: int | None = None,
    default_alpha: Alpha = None,
) -> Tensor:
    """Return ``x`` in a fixed-point format of ``bits`` bits, ``integer`` of them integer bits, scaled by ``alpha``."""
    alpha = default_alpha if alpha is None else alpha
    if isinstance(alpha, str):
        require(bits > 1, "bits", bits, "Use the `binary` quantizer.")
        weights, max_code = _get_auto_scaled_weights(x, alpha) / np.float32(2.0**integer), 2 ** (bits - 1) - 1
        scale = _round_scale(_compute_max_magnitude(weights, scale_axis) * 2 / np.float32(2 * max_code), alpha)
        for _ in range(5 if alpha == "auto_po2" else 1):
            codes = np.sign(weights) * np.fmin(np.floor(np.abs(weights) / scale + 0.5), max_code)
            if alpha == "auto_po2":
                scale = _fit_scale(weights, codes, alpha, scale_axis)
        return _add_quantized_constant(builder, codes, scale * np.float32(2.0**integer), bits)
    if bits == 1 and keep_negative:
        return _multiply_by_alpha(builder.apply_qonnx_operator("BipolarQuant", x, 1.0), alpha)
    signed = bool(keep_negative)
    magnitude_bits = bits - 1 if signed else bits
    narrow = signed and bool(symmetric)
    y = _add_quant_node(builder, x, 2.0 ** (integer - magnitude_bits), bits, signed=signed, narrow=narrow)
    return _multiply_by_alpha(y, alpha)


@register_quantizer("quantized_hswish")
def convert_quantized_hswish(
    builder: KerasGraphBuilder,
    x: Tensor,
    *arguments: Any,
    keep_negative: bool = True,
    relu_shift: int = 3,
    relu_upper_bound: int = 6,
    **config: Any,
) -> Tensor:
    """Return the hard swish of ``x``, quantized by ``quantized_bits(*arguments, **config)``."""
    remedy = "Use relu_shift=3 and relu_upper_bound=6."
    require((relu_shift, relu_upper_bound) == (3, 6), "relu_shift", relu_shift, remedy)
    require(len(arguments) < 4, "alpha", arguments[3:], "Pass alpha as a keyword argument.")
    y: Tensor = call_converter(convert_quantized_bits, [builder, builder.HardSwish(x), *arguments], config)
    return y


@register_quantizer("quantized_relu")
def convert_quantized_relu(
    builder: KerasGraphBuilder,
    x: Tensor,
    bits: int = 8,
    integer: int = 0,
    use_sigmoid: int = 0,
    negative_slope: float = 0.0,
    *,
    relu_upper_bound: float | None = None,
    is_quantized_clip: bool = True,
) -> Tensor:
    """Return the ReLU of ``x`` in a fixed-point format of ``bits`` bits, ``integer`` of them integer bits."""
    full_scale, signed = 2.0**integer, negative_slope != 0
    step = full_scale / 2 ** (bits - 1 if signed else bits)
    if signed:
        remedy = f"Use a slope of at least {step / full_scale:g}, without use_sigmoid."
        require(not use_sigmoid and full_scale * negative_slope >= step, "negative_slope", negative_slope, remedy)
        x = builder.Max(builder.LeakyRelu(x, alpha=float(negative_slope)), -full_scale * negative_slope)
    elif use_sigmoid:
        sigmoid = apply_hard_sigmoid(x * (1 / full_scale))
        x = _add_quant_node(builder, sigmoid, step / full_scale, bits + 1, signed=False) * (2 * full_scale) - full_scale
    y = _add_quant_node(builder, x, step, bits, signed=signed)
    return builder.Min(y, float(relu_upper_bound)) if relu_upper_bound and not is_quantized_clip else y


@register_quantizer("quantized_tanh")
def convert_quantized_tanh(
    builder: KerasGraphBuilder, x: Tensor, bits: int = 8, *, symmetric: bool = False, use_real_tanh: bool = False
) -> Tensor:
    """Return the exact or piecewise linear tanh of ``x`` as a signed fraction of ``bits`` bits."""
    y = builder.Tanh(x) if use_real_tanh else apply_hard_sigmoid(x) * 2.0 - 1.0
    return _add_quant_node(builder, y, 2.0 ** (1 - bits), bits, signed=True, narrow=bool(symmetric))


@register_quantizer("quantized_sigmoid")
def convert_quantized_sigmoid(
    builder: KerasGraphBuilder, x: Tensor, bits: int = 8, symmetric: bool = False, use_real_sigmoid: bool = False
) -> Tensor:
    """Return the exact or piecewise linear sigmoid of ``x`` as an unsigned fraction of ``bits`` bits."""
    y = builder.Sigmoid(x) if use_real_sigmoid else apply_hard_sigmoid(x)
    step = 2.0**-bits
    return _add_quant_node(builder, builder.Max(y, step) if symmetric else y, step, bits, signed=False)


@register_quantizer("binary")
def convert_binary(
    builder: KerasGraphBuilder, x: Tensor, use_01: bool = False, alpha: Alpha = None, *, default_alpha: Alpha = None
) -> Tensor:
    """Return ``x`` quantized to {-1, 1}, or to {0, 1} if ``use_01`` is set, and scaled by ``alpha``."""
    scale: Any = default_alpha if alpha is None else alpha
    if isinstance(scale, str):
        weights = _get_auto_scaled_weights(x, scale)
        scale = _fit_scale(weights, np.where(weights >= 0, 1, 0 if use_01 else -1).astype(np.float32), scale)
    if not use_01:
        return builder.apply_qonnx_operator("BipolarQuant", x, np.asarray(1 if scale is None else scale, np.float32))
    if x.value is None:
        y = _count_thresholds(builder, x, [0])
    else:
        y = _add_quantized_constant(builder, x.value >= 0, np.ones(()), 1, signed=False)
    return _multiply_by_alpha(y, scale)


@register_quantizer("ternary")
def convert_ternary(
    builder: KerasGraphBuilder,
    x: Tensor,
    alpha: Alpha = None,
    threshold: float | None = None,
    *,
    number_of_unrolls: int = 5,
    default_alpha: Alpha = None,
) -> Tensor:
    """Return ``x`` quantized to {-1, 0, 1} and scaled by ``alpha``. Magnitudes below ``threshold`` become 0."""
    alpha = default_alpha if alpha is None else alpha
    if isinstance(alpha, str):
        weights = _get_auto_scaled_weights(x, alpha)
        scale = _round_scale(2 * _compute_max_magnitude(weights) / 3, alpha)
        for _ in range(min(number_of_unrolls, 100)):
            is_nonzero = np.abs(scale * np.rint(weights / scale)) >= scale / 2
            codes = np.sign(weights) * is_nonzero.astype(np.float32)
            scale = _fit_scale(weights, codes, alpha)
        return _add_quantized_constant(builder, codes, scale, 2)
    min_magnitude = max(np.float32(0.33 if threshold is None else threshold), np.finfo(np.float32).tiny)
    if x.value is None:
        y = _count_thresholds(builder, x, [np.nextafter(-min_magnitude, min_magnitude), min_magnitude], offset=-1)
    else:
        codes = np.sign(x.value) * np.where(np.abs(x.value) >= min_magnitude, 1, 0)
        y = _add_quantized_constant(builder, codes, np.ones(()), 2)
    return _multiply_by_alpha(y, alpha)


def _convert_stochastic(
    convert_deterministic: Callable[..., Tensor],
    builder: KerasGraphBuilder,
    x: Tensor,
    alpha: Alpha = None,
    *,
    temperature: float = 0,
    use_real_sigmoid: bool = True,
    **config: Any,
) -> Any:
    """Convert a stochastic quantizer as its deterministic counterpart, from which it differs only in training."""
    return call_converter(convert_deterministic, [builder, x], config | {"alpha": alpha})


register_quantizer("stochastic_binary")(partial(_convert_stochastic, convert_binary))
register_quantizer("stochastic_ternary")(partial(_convert_stochastic, convert_ternary))


@register_quantizer("quantized_po2", note=PO2_NOTE)
def convert_quantized_po2(
    builder: KerasGraphBuilder,
    x: Tensor,
    bits: int = 8,
    max_value: float | None = None,
    *,
    quadratic_approximation: bool = False,
    log2_rounding: str = "rnd",
    slope: float = 1,
) -> Tensor:
    """Return ``x`` rounded to a signed power of two.

    Negative values are first multiplied by ``slope``. If it is 0, they become the smallest positive power.
    """
    require(bits in range(2, 33), "bits", bits, "Use 2 to 32 bits.")
    has_exponent_sign = max_value is None or max_value > 1
    exponent_limit = 2 ** (bits - 2 if has_exponent_sign else bits - 1)
    max_logarithm = (exponent_limit - 1) // 2 * 2 if quadratic_approximation else exponent_limit - 1

    def compute_exponents(magnitudes: Array) -> Array:
        clipped = np.clip(magnitudes, EPSILON, max_value, dtype=np.float32)
        logarithms = np.log(np.sqrt(clipped) if quadratic_approximation else clipped) / np.float32(math.log(2))
        rounded = np.floor(logarithms) if log2_rounding == "floor" else np.rint(logarithms)
        exponents = np.clip(rounded, -exponent_limit, max_logarithm)
        if quadratic_approximation:
            exponents = 2 * exponents
        return np.asarray(np.where(magnitudes < EPSILON, -exponent_limit, exponents))

    min_exponent, max_exponent = map(int, compute_exponents(np.array([EPSILON, np.finfo(np.float32).max])))
    exponent_span, min_power = max_exponent - min_exponent, 2.0**min_exponent
    if x.value is not None:
        signs = np.where((x.value < 0) & (slope != 0), -1, 1)
        powers = signs * 2.0 ** compute_exponents(np.where(x.value < 0, -x.value * slope, x.value))
        if exponent_span > 30:  # the codes would exceed 32 bits
            return builder.to_tensor(powers)
        return _add_quant_node(builder, powers, min_power, exponent_span + 2, signed=True)
    remedy = "For an activation, use log2_rounding='rnd' without quadratic_approximation."
    require(not quadratic_approximation and log2_rounding == "rnd", "log2_rounding", log2_rounding, remedy)
    remedy = "For an activation, use fewer bits or a smaller max_value."
    require(exponent_span <= MAX_EXPONENT_SPAN, "bits", bits, remedy)

    def round_to_power(values: Tensor, first_threshold: float) -> Tensor:
        """Return the nearest power of two in units of ``min_power``, or 0 below ``first_threshold``."""
        thresholds = [first_threshold, *2.0 ** (np.arange(min_exponent, max_exponent) + 0.5)]
        unrounded = builder.Exp((_count_thresholds(builder, values, thresholds) - 1.0) * math.log(2)) - 0.25
        return _add_quant_node(builder, unrounded, 1.0, exponent_span + 1, signed=False)

    if not slope:
        return round_to_power(x, np.finfo(np.float32).min.item()) * min_power
    return (round_to_power(x, 0) - round_to_power(x * -slope, np.finfo(np.float32).tiny.item())) * min_power


@register_quantizer("quantized_relu_po2", note=PO2_NOTE)
def convert_quantized_relu_po2(
    builder: KerasGraphBuilder,
    x: Tensor,
    bits: int = 8,
    max_value: float | None = None,
    negative_slope: float = 0,
    **config: Any,
) -> Any:
    """Return the ReLU of ``x`` rounded to a power of two. Unlike in quantized_po2, ``bits`` includes no sign bit."""
    return call_converter(convert_quantized_po2, [builder, x, bits + 1, max_value], config | {"slope": negative_slope})
