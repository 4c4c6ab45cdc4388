"""One lowering function per ONNX operator.

A function's parameters are the operator's inputs and attributes, so a node with an unhandled attribute is rejected.
"""

from . import (  # noqa: F401
    activations,
    attention,
    elementwise,
    linear,
    normalization,
    pooling,
    quantization,
    recurrent,
    resize,
    shapes,
    tflite,
)
from .registry import OPERATORS, call_operator

__all__ = ["OPERATORS", "call_operator"]
