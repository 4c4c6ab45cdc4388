"""Imports TFLite models as ONNX, with custom operators (``q31.DOMAIN``) for TFLite Micro's integer arithmetic."""
