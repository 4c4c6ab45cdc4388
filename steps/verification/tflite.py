"""Expands the custom operators that the TFLite importer emits into standard ONNX integer arithmetic."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from ..ir.q31 import ONE, RECIPROCAL_ESTIMATE, SOFTMAX_SUM_BITS
from .expander import OperatorExpander


class TfliteExpander(OperatorExpander):
    """Expands the nodes of ``q31.DOMAIN``. The keyword parameters of each expansion are the node's attributes."""

    def get_expansions(self) -> dict[str, Callable[..., str]]:
        return {
            "Conv": self._expand_conv,
            "ConvTranspose": self._expand_conv_transpose,
            "Rescale": self._expand_rescale,
            "Round": self._expand_round,
            "Table": self._expand_table,
            "Combine": self._expand_combine,
            "Softmax": self._expand_softmax,
        }

    def _cast_to_int64(self, x: Any) -> str:
        return self.Cast(x, to=TensorProto.INT64)

    def _clamp_to_byte(self, x: str, zero_point: int, lo: int, hi: int) -> str:
        """Return ``clip(x + zero_point, lo, hi)`` as int8, or as uint8 if ``hi`` exceeds 127."""
        clamped = self.Clip(self.Add(self.Cast(x, to=TensorProto.FLOAT), zero_point), lo, hi)
        return self.Cast(clamped, to=TensorProto.UINT8 if hi > 127 else TensorProto.INT8)

    def _offset_to_uint8(self, x: Any) -> str:
        return self.Cast(self.Add(self.Cast(x, to=TensorProto.FLOAT), 128), to=TensorProto.UINT8)

    def _expand_conv(self, x: str, weights: str, zero: int, weight_zero: int, **window: Any) -> str:
        # uint8 by uint8 is the only operand pair that onnxruntime accumulates without saturation on every CPU.
        return self.ConvInteger(*map(self._offset_to_uint8, (x, weights, zero, weight_zero)), **window)

    def _expand_conv_transpose(self, x: str, weights: str, zero: int, weight_zero: int, **window: Any) -> str:
        # ONNX has no integer ConvTranspose, but float32 sums are exact for each 4-bit half of the weights.
        centered = self.Sub(self.Cast(x, to=TensorProto.FLOAT), zero)
        high_sums, low_sums = (
            self._cast_to_int64(self.ConvTranspose(centered, nibbles, **window))
            for nibbles in np.divmod(self.evaluate_constant(weights).astype(np.int64) - weight_zero, 16)
        )
        return self.Add(self.Mul(high_sums, [16]), low_sums)

    def _divide_round_down(self, x: str, divisor: Any) -> str:
        return self.Div(self.Sub(x, self.Mod(x, divisor)), divisor)

    def _multiply_fractions(self, a: Any, b: Any) -> str:
        """Return the product of two Q31 fractions, with ties rounded up."""
        return self._divide_round_down(self.Add(self.Mul(a, b), [2**30]), [2**31])

    def _divide_round_nearest(self, x: str, divisor: Any) -> str:
        """Return ``x / divisor`` with ties rounded away from zero. ONNX's Div truncates toward zero."""
        half = self.Div(divisor, [2])
        return self.Div(self.Where(self.Less(x, [0]), self.Sub(x, half), self.Add(x, half)), divisor)

    def _expand_rescale(self, x: str, bias: str, factors: str, zero: int, lo: int, hi: int) -> str:
        multipliers, exponents = self.evaluate_constant(factors).T
        pre_scales, divisors = ((2 ** np.maximum(sign * exponents, 0)).tolist() for sign in (1, -1))
        scaled = self.Mul(self.Add(self._cast_to_int64(x), bias), pre_scales)
        # Saturating to 32 bits does not change the result: such magnitudes are clamped to a byte in either case.
        scaled = self.Where(self.Less(scaled, [-ONE]), [-ONE], self.Where(self.Less(scaled, [ONE]), scaled, [ONE]))
        product = self._multiply_fractions(scaled, multipliers.tolist())
        return self._clamp_to_byte(self._divide_round_nearest(product, divisors), zero, lo, hi)

    def _expand_round(self, x: str, zero: int, lo: int, hi: int) -> str:
        widened = self.Cast(self.Clip(x, -512, 512), to=TensorProto.DOUBLE)
        half = self.Mul(self.Sign(widened), self.Cast(0.5, to=TensorProto.DOUBLE))
        return self._clamp_to_byte(self._cast_to_int64(self.Add(widened, half)), zero, lo, hi)

    def _expand_table(self, x: str, table: str) -> str:
        # Gather counts a negative index from the end, which matches a table indexed by the unsigned byte.
        entries = self.Gather(self._cast_to_int64(table), self._cast_to_int64(x))
        return self.Cast(entries, to=helper.np_dtype_to_tensor_dtype(self.evaluate_constant(table).dtype))

    def _expand_combine(self, left: str, right: str, tables: str, function: str) -> str:
        terms = [
            self.Gather(table, self._cast_to_int64(x))
            for x, table in zip((left, right), self.evaluate_constant(tables).tolist(), strict=True)
        ]
        return self.apply_operator({"add": "Add", "mul": "Mul"}[function], *terms)

    def _expand_softmax(self, x: str, exp_table: str) -> str:
        logits = self.Cast(x, to=TensorProto.FLOAT)
        distances = self._cast_to_int64(self.Sub(self.ReduceMax(logits, [-1]), logits))
        exponentials = self.Gather(self._cast_to_int64(exp_table), distances)
        total = self.ReduceSum(self._divide_round_nearest(exponentials, [2**SOFTMAX_SUM_BITS]), [-1])
        powers_of_two = [2**n for n in range(40)]
        bit_length = self.ReduceSum(self._cast_to_int64(self.GreaterOrEqual(total, powers_of_two)), [-1])
        normalized_total = self.Mul(total, self.Gather(powers_of_two, self.Sub([31], bit_length)))
        reciprocal = self._compute_reciprocal(normalized_total)
        factor = self.Where(self.Less(reciprocal, [2**30]), self.Mul(reciprocal, [2]), [ONE])
        divisor = self.Gather(powers_of_two, self.Add(bit_length, [SOFTMAX_SUM_BITS - 9]))
        probabilities = self._divide_round_nearest(self._multiply_fractions(factor, exponentials), divisor)
        return self._clamp_to_byte(probabilities, -128, -128, 127)

    def _compute_reciprocal(self, x: str) -> str:
        """Return ``1 / x`` with 29 fractional bits for a Q31 ``x`` in [1/2, 1), by three Newton iterations."""
        intercept, slope = RECIPROCAL_ESTIMATE
        estimate = self.Add(self._multiply_fractions(x, [slope]), [intercept])
        for _ in range(3):
            residual = self.Sub([2**29], self._multiply_fractions(x, estimate))
            estimate = self.Add(estimate, self.Mul(self._multiply_fractions(estimate, residual), [4]))
        return estimate
