"""The graph builder for TFLite operators, which adds batch checks, fused activations and integer rounding nodes."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ...errors import Error, require
from ...ir.arrays import Array
from ...ir.onnx_builder import OnnxGraphBuilder
from ...ir.q31 import DOMAIN
from .flatbuffer import Tensor
from .tables import quantize_scalar

NO_ACTIVATION, RELU, RELU_N1_TO_1, RELU6 = range(4)  # the schema's ActivationFunctionType
ACTIVATION_RANGES = {NO_ACTIVATION: (-np.inf, np.inf), RELU: (0, np.inf), RELU_N1_TO_1: (-1, 1), RELU6: (0, 6)}


def require_dtype(tensor: Tensor, dtype: str) -> None:
    """Raise Error unless ``tensor`` has the type ``dtype``."""
    if tensor.dtype != dtype:
        raise Error(
            f"tensor {tensor.name!r} is {tensor.dtype}, but the operator computes in {dtype}. Convert the model "
            "with full int8 quantization and a representative dataset, or leave it in float32."
        )


def get_activation_range(activation: int) -> tuple[float, float]:
    """Return the range that the fused ``activation`` clips to."""
    remedy = "Use a ReLU, or a separate activation layer."
    require(activation in ACTIVATION_RANGES, "fused_activation_function", activation, remedy)
    return ACTIVATION_RANGES[activation]


def quantize_activation_range(activation: int, y: Tensor) -> tuple[int, int]:
    """Return the range that the fused ``activation`` clips to, as int8 codes of ``y``."""
    lo, hi = get_activation_range(activation)
    return quantize_scalar(lo, y), quantize_scalar(hi, y)


class TfliteGraphBuilder(OnnxGraphBuilder):
    """A graph builder that accepts TFLite tensors as operands. The graph is for one sample, whatever ``batch_size``."""

    def __init__(self, reserved_names: Iterable[str], batch_size: int) -> None:
        super().__init__(reserved_names)
        self.batch_size = batch_size  # of the TFLite model

    def resolve_operand(self, operand: Any) -> str:
        if operand is None:
            raise TypeError("a required input is omitted")
        if isinstance(operand, Tensor):
            return operand.name if operand.data is None else self.add_constant(operand.data)
        return super().resolve_operand(operand)

    def resolve_axis(self, axis: int, rank: int) -> int:
        """Return ``axis`` as a non-negative index. Raise Error if it is out of range or indexes several samples."""
        require(-rank <= axis < rank, "axis", axis, f"The tensor has {rank} axes.")
        self.require_independent_samples(axis % rank != 0)
        return axis % rank

    def require_independent_samples(self, condition: bool) -> None:
        """Raise Error if the batch has several samples and ``condition``, that none affects another, is false."""
        if self.batch_size > 1 and not condition:
            raise Error(
                f"the operator computes across axis 0, which must be the batch (size {self.batch_size}). "
                "Convert the model with a batch size of 1."
            )

    def apply_float_activation(self, x: str, activation: int) -> str:
        """Return the float32 tensor ``x`` clipped by the fused ``activation``."""
        lo, hi = get_activation_range(activation)
        if activation == NO_ACTIVATION:
            return x
        return self.Relu(x) if activation == RELU else self.Clip(x, lo, hi)

    def rescale_sums(
        self, sums: str, bias: Array, factors: Sequence[tuple[int, int]], y: Tensor, activation: int
    ) -> str:
        """Return the int32 ``sums + bias`` as codes of ``y``, clipped by the fused ``activation``.

        ``factors`` has one (multiplier, exponent) pair, or one for each index of the last axis.
        """
        lo, hi = quantize_activation_range(activation, y)
        operands = sums, bias.astype(np.int64), list(factors)
        return self.add_node("Rescale", *operands, domain=DOMAIN, zero=y.zero_point, lo=lo, hi=hi)

    def round_to_codes(self, x: str, zero_point: int, lo: int, hi: int) -> str:
        """Return ``clip(round(x) + zero_point, lo, hi)`` as bytes, with ties rounded away from zero."""
        return self.add_node("Round", x, domain=DOMAIN, zero=zero_point, lo=lo, hi=hi)

    def apply_table(self, x: Tensor | str, table: Array, dtype: str = "int8") -> str:
        """Return the entry of ``table``, saturated to ``dtype``, for each byte of ``x``."""
        limits = np.iinfo(dtype)
        return self.add_node("Table", x, np.clip(table, limits.min, limits.max).astype(dtype), domain=DOMAIN)
