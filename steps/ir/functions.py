"""Elementwise functions, and sequences of them. Every scale, bias, activation and quantizer is such a sequence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import lcm

import numpy as np
from msgspec import Struct

from . import q31
from .arrays import Array
from .transcendental import erf, exp, log, tanh


@dataclass(frozen=True)
class ElementwiseFunction:
    """Defines a function in numpy. kernels/cpp/common/functions.h has its C++ counterpart under the same name."""

    implementation: Callable[..., Array]
    turning_points: tuple[float, ...] = ()  # the function is monotonic between these arguments
    is_approximate: bool = False  # math libraries differ in its least significant bits


def _compute_sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + exp(-x)))


def _compute_softplus(x: Array) -> Array:
    return np.asarray(np.maximum(x, 0) + log(1 + exp(-np.abs(x))))


def _compute_leaky_relu(x: Array, slope: Array) -> Array:
    return np.where(x < 0, x * slope, x)


def _compute_gelu(x: Array) -> Array:
    return np.asarray(0.5 * x * (1 + erf(x * 0.7071067811865476)))


def _compute_gelu_tanh(x: Array) -> Array:
    return np.asarray(0.5 * x * (1 + tanh(0.7978845608028654 * (x + 0.044715 * (x * x * x)))))


def _count_thresholds(x: Array, thresholds: Array) -> Array:
    return sum((x >= column for column in thresholds.T), np.zeros_like(x))


def _round_half_away_from_zero(x: Array) -> Array:
    """Round exactly. QONNX's HALF_UP adds 0.5 first, so it rounds the largest float below 0.5 to 1."""
    integer_part = np.trunc(x)
    return np.where(np.abs(x - integer_part) >= 0.5, integer_part + np.sign(x), integer_part)


def _apply_q31_multiplier(x: Array, factors: Array) -> Array:
    """Rescale ``x`` as TFLite does. Each row of ``factors`` is a multiplier and an exponent."""
    return q31.apply_multiplier(x.astype(np.int64), *np.minimum(factors.astype(np.int64), q31.ONE).T).astype(x.dtype)


ROUNDING_FUNCTIONS = {
    "round_even": ElementwiseFunction(np.rint),
    "round_floor": ElementwiseFunction(np.floor),
    "round_ceil": ElementwiseFunction(np.ceil),
    "round_down": ElementwiseFunction(np.trunc),
    "round_up": ElementwiseFunction(lambda x: np.copysign(np.ceil(np.abs(x)), x)),
    "round_half_up": ElementwiseFunction(lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x)),
    "round_nearest_up": ElementwiseFunction(_round_half_away_from_zero),
    "round_half_down": ElementwiseFunction(lambda x: np.copysign(np.ceil(np.abs(x) - 0.5), x)),
}
# These map integers to integers. The thresholds stage lowers all of them, so they have no C++ counterparts.
INTEGER_FUNCTIONS = {
    "shift_left": ElementwiseFunction(lambda x, bits: x * 2**bits),
    "rescale": ElementwiseFunction(_apply_q31_multiplier),
    "table": ElementwiseFunction(lambda x, entries: entries[0, x.astype(np.int64) & 255]),
}
FUNCTIONS = {
    **ROUNDING_FUNCTIONS,
    "add": ElementwiseFunction(np.add),
    "mul": ElementwiseFunction(np.multiply),
    "div": ElementwiseFunction(np.divide),
    "max": ElementwiseFunction(np.maximum),
    "min": ElementwiseFunction(np.minimum),
    "step": ElementwiseFunction(lambda x: (x >= 0).astype(x.dtype)),
    "sign": ElementwiseFunction(np.sign),
    "count": ElementwiseFunction(_count_thresholds),
    "abs": ElementwiseFunction(np.abs, (0,)),
    "square": ElementwiseFunction(lambda x: x * x, (0,)),
    "cube": ElementwiseFunction(lambda x: x * x * x, is_approximate=True),
    "sqrt": ElementwiseFunction(np.sqrt, (0,)),
    "reciprocal": ElementwiseFunction(lambda x: 1 / x, (0, 1e-300)),
    "leaky_relu": ElementwiseFunction(_compute_leaky_relu),  # requires slope >= 0
    "prelu": ElementwiseFunction(_compute_leaky_relu, (0,)),
    "thresholded_relu": ElementwiseFunction(lambda x, alpha: np.where(x > alpha, x, 0)),  # requires alpha >= 0
    "hard_swish": ElementwiseFunction(lambda x: x * np.clip(x / 6 + 0.5, 0, 1), (-1.5,), is_approximate=True),
    "softsign": ElementwiseFunction(lambda x: x / (1 + np.abs(x)), is_approximate=True),
    "exp": ElementwiseFunction(exp, is_approximate=True),
    "log": ElementwiseFunction(log, (0,), is_approximate=True),
    "tanh": ElementwiseFunction(tanh, is_approximate=True),
    "erf": ElementwiseFunction(erf, is_approximate=True),
    "sigmoid": ElementwiseFunction(_compute_sigmoid, is_approximate=True),
    "softplus": ElementwiseFunction(_compute_softplus, is_approximate=True),
    "elu": ElementwiseFunction(lambda x, alpha: np.where(x < 0, alpha * (exp(x) - 1), x), (0,), is_approximate=True),
    "swish": ElementwiseFunction(lambda x: x * _compute_sigmoid(x), (-1.278464542761074,), is_approximate=True),
    "mish": ElementwiseFunction(lambda x: x * tanh(_compute_softplus(x)), (-1.192431214515495,), is_approximate=True),
    "gelu": ElementwiseFunction(_compute_gelu, (-0.751791524693564,), is_approximate=True),
    "gelu_tanh": ElementwiseFunction(_compute_gelu_tanh, (-0.752461422071016,), is_approximate=True),
    **INTEGER_FUNCTIONS,
}
AFFINE_FUNCTIONS = ("add", "mul", "div")
CLAMP_FUNCTIONS = ("max", "min")
SINGULAR_FUNCTIONS = ("sqrt", "log", "reciprocal")  # their derivatives are unbounded near zero


class Op(Struct, frozen=True, omit_defaults=True):
    """Applies one of ``FUNCTIONS``. Element ``i`` of a tensor uses ``operand[i % period]`` as the second argument."""

    function: str
    operand: Array | None = None  # float64, [period]; [period, n] for "count", "rescale" and "table"

    @property
    def period(self) -> int:
        return 1 if self.operand is None else len(self.operand)

    @property
    def is_affine_or_clamp(self) -> bool:
        return self.function in AFFINE_FUNCTIONS + CLAMP_FUNCTIONS

    def __call__(self, x: Array) -> Array:
        implementation = FUNCTIONS[self.function].implementation
        with np.errstate(all="ignore"):
            if self.operand is None:
                return implementation(x)
            rows = x if self.period == 1 else x.reshape(-1, self.period)
            return implementation(rows, self.operand.astype(x.dtype)).reshape(x.shape)


def create_op(function: str, operand: Array | float) -> Op:
    """Return an op that applies ``function`` with ``operand``, a scalar or one value per channel."""
    return Op(function, np.array(operand, np.float64, ndmin=1))


def evaluate_ops(ops: Sequence[Op], x: Array) -> Array:
    """Return the result of applying ``ops`` in order to ``x``, in the dtype of ``x``."""
    for op in ops:
        x = op(x)
    return x


def get_affine_map(ops: Sequence[Op], period: int) -> tuple[Array, Array]:
    """Return the slope and the intercept of the affine ops in ``ops``, for each of ``period`` channels."""
    slope = evaluate_ops([op for op in ops if op.function in ("mul", "div")], np.ones(period))
    return slope, evaluate_ops([op for op in ops if op.function in AFFINE_FUNCTIONS], np.zeros(period))


def get_uniform_affine_map(ops: Sequence[Op]) -> tuple[float, float] | None:
    """Return the slope and the intercept if ``ops`` are one increasing affine map for all channels, or else None."""
    slope, intercept = get_affine_map(ops, compute_period(ops))
    is_uniform = all(op.function in AFFINE_FUNCTIONS for op in ops) and not np.ptp(slope) and not np.ptp(intercept)
    return (float(slope[0]), float(intercept[0])) if is_uniform and slope[0] > 0 else None


def compute_period(ops: Sequence[Op]) -> int:
    """Return the number of elements after which the operands of all ``ops`` repeat."""
    return lcm(*(op.period for op in ops))
