"""Expands QONNX operators into standard ONNX nodes, following QONNX's operator definitions."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto

from ..ir.arrays import Array
from .expander import OperatorExpander


class QonnxExpander(OperatorExpander):
    """Expands QONNX nodes, using only operators that exist in the model's opset."""

    def get_expansions(self) -> dict[str, Callable[..., str]]:
        return {
            "Quant": self._expand_quant,
            "IntQuant": self._expand_quant,
            "BipolarQuant": self._expand_bipolar_quant,
            "Trunc": self._expand_trunc,
            "MultiThreshold": self._expand_multi_threshold,
        }

    def _evaluate_float(self, name: str) -> Array:
        return self.evaluate_constant(name).astype(np.float32)

    def _cast_to_float(self, x: str) -> str:
        return self.Cast(x, to=TensorProto.FLOAT)

    def _compare_less(self, x: Any, bound: Any) -> str:
        """Return 1.0 where ``x < bound`` and 0.0 elsewhere."""
        return self._cast_to_float(self.Less(x, bound))

    def _copy_sign(self, magnitude: str, x: str) -> str:
        return self.Mul(magnitude, self.Sub(self._compare_less(0, x), self._compare_less(x, 0)))

    def _to_bipolar(self, x: str) -> str:
        """Return -1 where ``x`` is negative and 1 elsewhere."""
        return self.Sub(1, self.Mul(self._compare_less(x, 0), 2))

    def _round_to_integer(self, x: str, rounding_mode: str) -> str:
        match rounding_mode.upper():
            case "FLOOR":
                return self.Floor(x)
            case "CEIL":
                return self.Ceil(x)
            case "UP":
                return self._copy_sign(self.Ceil(self.Abs(x)), x)
            case "DOWN":
                return self._copy_sign(self.Floor(self.Abs(x)), x)
            case "HALF_UP":
                return self._copy_sign(self.Floor(self.Add(self.Abs(x), 0.5)), x)
            case "HALF_DOWN":
                return self._copy_sign(self.Ceil(self.Sub(self.Abs(x), 0.5)), x)
            case "ROUND" | "HALF_EVEN":
                return self._round_half_even(x)
        raise AssertionError(f"internal error: streamlining accepted the unknown rounding_mode={rounding_mode!r}")

    def _round_half_even(self, x: str) -> str:
        if self.opset >= 11:
            return self.Round(x)
        # After adding 1.5 * 2^52 a double has no fraction bits, and IEEE 754 addition rounds ties to even.
        offset = self.Cast(1.5 * 2.0**52, to=TensorProto.DOUBLE)
        return self._cast_to_float(self.Sub(self.Add(self.Cast(x, to=TensorProto.DOUBLE), offset), offset))

    def _clamp_to_width(self, x: str, bit_width: float, signed: int, narrow: int) -> str:
        excluded_code_count = 1 if narrow else 0
        if signed:
            lo, hi = excluded_code_count - 2 ** (bit_width - 1), 2 ** (bit_width - 1) - 1
        else:
            lo, hi = 0.0, 2**bit_width - 1 - excluded_code_count
        return self.Clip(x, lo, hi) if self.opset >= 11 else self.Clip(x, min=lo, max=hi)

    def _scale_to_codes(self, x: str, scale: str, zero_point: Array) -> str:
        """Return ``x / scale + zero_point``, not yet rounded."""
        codes = self.Div(self._cast_to_float(x) if x in self.constants else x, self._evaluate_float(scale))
        return self.Add(codes, zero_point) if zero_point.any() else codes

    def _dequantize_codes(self, codes: str, scale: str, zero_point: Array) -> str:
        return self.Mul(self.Sub(codes, zero_point) if zero_point.any() else codes, self._evaluate_float(scale))

    def _expand_quant(
        self,
        x: str,
        scale: str,
        zero_point: str,
        bit_width: str,
        signed: int = 1,
        narrow: int = 1,
        rounding_mode: str = "ROUND",
    ) -> str:
        zero_values, width = self._evaluate_float(zero_point), float(self._evaluate_float(bit_width).flat[0])
        codes = self._scale_to_codes(x, scale, zero_values)
        if width == 1 and signed:
            codes = self._to_bipolar(codes)
        else:
            codes = self._round_to_integer(self._clamp_to_width(codes, width, signed, narrow), rounding_mode)
        return self._dequantize_codes(codes, scale, zero_values)

    def _expand_bipolar_quant(self, x: str, scale: str) -> str:
        return self.Mul(self._to_bipolar(x), self._evaluate_float(scale))

    def _expand_trunc(
        self,
        x: str,
        scale: str,
        zero_point: str,
        input_width: str,
        *output_parameters: str,
        rounding_mode: str = "FLOOR",
        signed: int = 1,
        narrow: int = 0,
    ) -> str:
        """Expand Trunc. ``output_parameters`` is ``(width,)`` in version 1 and ``(scale, width)`` in version 2."""
        zero_values, output_width = self._evaluate_float(zero_point), self._evaluate_float(output_parameters[-1])
        codes = self._round_half_even(self._scale_to_codes(x, scale, zero_values))
        if len(output_parameters) == 1:
            shifted = self.Div(codes, 2 ** (self._evaluate_float(input_width) - output_width))
            return self._dequantize_codes(self._round_to_integer(shifted, rounding_mode), scale, zero_values)
        output_scale = output_parameters[0]
        ratio = 2 ** np.round(np.log2(self._evaluate_float(output_scale) / self._evaluate_float(scale)))
        clamped = self._clamp_to_width(self.Div(codes, ratio), float(output_width.flat[0]), signed, narrow)
        return self._dequantize_codes(self._round_to_integer(clamped, rounding_mode), output_scale, zero_values / ratio)

    def _expand_multi_threshold(
        self,
        x: str,
        thresholds: str,
        out_scale: float = 1,
        out_bias: float = 0,
        data_layout: str = "",
        out_dtype: str = "",
    ) -> str:
        table, shape = self._evaluate_float(thresholds), self.Shape(x)
        channel_stride: Any  # in elements
        if data_layout.endswith("C") or len(table) == 1:
            channel_stride = [1]
        else:
            channel_axis = max(data_layout.find("C"), 1)
            leading_shape = self.Gather(shape, list(range(channel_axis + 1)))
            channel_stride = self.Div(self.ReduceProd(shape), self.ReduceProd(leading_shape))
            if not data_layout:  # QONNX then treats a tensor of rank 3 as channels-last, with a stride of 1
                has_other_rank = self.Cast(self.Not(self.Equal(self.Shape(shape), [3])), to=TensorProto.INT64)
                channel_stride = self.Add(self.Mul(self.Sub(channel_stride, [1]), has_other_rank), [1])
        by_channel = self.Reshape(self._cast_to_float(x), self.Concat([-1, len(table)], channel_stride, [1], axis=0))
        is_at_least = self.Sub(1, self._compare_less(by_channel, table[:, None]))
        counts = self.MatMul(is_at_least, np.ones((table.shape[1], 1)))
        return self.Add(self.Mul(self.Reshape(counts, shape), out_scale), out_bias)
