"""Converts activations, both those specified by name and activation layers."""

from collections.abc import Callable
from typing import Any

from ...errors import require
from .builder import KerasGraphBuilder, Tensor, as_list
from .quantizers import apply_hard_sigmoid, apply_quantizer, parse_function_spec
from .registry import LAYERS, QUANTIZERS, call_converter, register_layer

# Activations that are a single ONNX operator with default attributes.
OP_TYPES = {name.lower(): name for name in ("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "Elu", "Selu", "Celu")}
OP_TYPES |= {"mish": "Mish", "softmax": "Softmax", "log_softmax": "LogSoftmax", "gelu": "Gelu", "exponential": "Exp"}
OP_TYPES |= {"hard_silu": "HardSwish", "hard_swish": "HardSwish"}
EXPRESSIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda x: x,
    "relu6": lambda x: x.clip_values(0, 6),
    "leaky_relu": lambda x: x.builder.LeakyRelu(x, alpha=0.2),
    "hard_tanh": lambda x: x.clip_values(-1, 1),
    "hard_sigmoid": lambda x: apply_hard_sigmoid(x, 1 / 6 if x.builder.is_keras_3 else 0.2),
    "log_sigmoid": lambda x: x.builder.Softplus(x * -1.0) * -1.0,
    "silu": lambda x: x * x.builder.Sigmoid(x),
    "swish": lambda x: x * x.builder.Sigmoid(x),
}
# In a QKeras layer, these names refer to QKeras's functions.
QKERAS_EXPRESSIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "hard_sigmoid": apply_hard_sigmoid,
    "smooth_sigmoid": lambda x: apply_hard_sigmoid(x, 0.1875),
    "smooth_tanh": lambda x: apply_hard_sigmoid(x, 0.1875) * 2.0 - 1.0,
    "binary_sigmoid": lambda x: apply_quantizer(x.builder, apply_hard_sigmoid(x), "quantized_relu(1, 1)"),
    "binary_tanh": lambda x: QKERAS_EXPRESSIONS["binary_sigmoid"](x) * 2.0 - 1.0,
}


@register_layer("Activation", "QActivation")
def apply_activation(builder: KerasGraphBuilder, x: Tensor, activation: Any = None) -> Tensor:
    """Return ``activation`` applied to ``x``. It is None, a function name, a quantizer or an activation layer."""
    name, _, config = parse_function_spec(activation or "linear")
    if name in QUANTIZERS:
        return apply_quantizer(builder, x, activation)
    if name in ("ReLU", "LeakyReLU", "ELU", "ThresholdedReLU", "Softmax"):
        y: Tensor = call_converter(LAYERS[name].function, [builder, x], config)
        return y
    expressions = EXPRESSIONS | QKERAS_EXPRESSIONS if builder.class_name.startswith("Q") else EXPRESSIONS
    if name in expressions:
        return expressions[name](x)
    require(name in OP_TYPES, "activation", name, f"Use one of {', '.join(sorted({*OP_TYPES, *EXPRESSIONS}))}.")
    return builder.apply_operator(OP_TYPES[name], x)


@register_layer("ReLU")
def convert_relu(
    builder: KerasGraphBuilder,
    x: Tensor,
    *,
    max_value: float | None = None,
    negative_slope: float = 0,
    threshold: float = 0,
) -> Tensor:
    """Return a plain, leaky or thresholded ReLU of ``x``, limited to ``max_value``."""
    require(not (threshold and negative_slope), "threshold", threshold, "Set either threshold or negative_slope to 0.")
    if negative_slope:
        y = builder.LeakyRelu(x, alpha=float(negative_slope))
    elif threshold:
        y = builder.ThresholdedRelu(x, alpha=float(threshold))
    else:
        y = builder.Relu(x)
    return y if max_value is None else builder.Min(y, float(max_value))


@register_layer("LeakyReLU")
def convert_leaky_relu(
    builder: KerasGraphBuilder, x: Tensor, *, alpha: float = 0.3, negative_slope: float | None = None
) -> Tensor:
    """Return a leaky ReLU of ``x``, whose slope is ``alpha`` in Keras 2 and ``negative_slope`` in Keras 3."""
    return builder.LeakyRelu(x, alpha=float(alpha if negative_slope is None else negative_slope))


@register_layer("PReLU")
def convert_prelu(builder: KerasGraphBuilder, x: Tensor, *, shared_axes: list[int] | None = None) -> Tensor:
    """Return a leaky ReLU of ``x`` whose trained slopes are broadcast along ``shared_axes``."""
    broadcast_axes = x.resolve_axes(shared_axes or [])
    slope_shape = [1 if axis in broadcast_axes else x.shape[axis] for axis in range(1, len(x.shape))]
    return builder.PRelu(x, builder.read_weights(*slope_shape))


@register_layer("ELU")
def convert_elu(builder: KerasGraphBuilder, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return builder.Elu(x, alpha=float(alpha))


@register_layer("ThresholdedReLU")
def convert_thresholded_relu(builder: KerasGraphBuilder, x: Tensor, *, theta: float = 1.0) -> Tensor:
    return builder.ThresholdedRelu(x, alpha=float(theta))


@register_layer("Softmax", note="over one axis")
def convert_softmax(
    builder: KerasGraphBuilder, x: Tensor, *, axis: int | list[int] = -1, robust_masking: bool = False
) -> Tensor:
    """Return the softmax of ``x`` along ``axis``. ``robust_masking`` has no effect without a mask."""
    axes = as_list(axis)
    require(len(axes) == 1, "axis", axis, "Reshape the input, and use one axis.")
    return builder.Softmax(x, axis=x.resolve_axis(axes[0]))
