"""Compares expanded QONNX nodes with the qonnx package's own implementation."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from qonnx.custom_op.general.intquant import int_quant
from qonnx.custom_op.general.trunc import trunc_v1, trunc_v2

from bitkiln.verification.qonnx import QonnxExpander

ROUNDING_MODES = ["ROUND", "HALF_EVEN", "FLOOR", "CEIL", "UP", "DOWN", "HALF_UP", "HALF_DOWN"]
INPUT_VALUES = np.arange(-48, 48, dtype=np.float32) / 8  # includes rounding ties and saturating values


def run_expanded_node(op_type, parameters, opset=13, **attributes):
    """Return the expansion of one QONNX node with the constant inputs ``parameters``, evaluated on INPUT_VALUES."""
    constants = [numpy_helper.from_array(value, f"parameter_{index}") for index, value in enumerate(parameters)]
    node = helper.make_node(op_type, ["x", *(tensor.name for tensor in constants)], ["y"], domain="qonnx", **attributes)
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, INPUT_VALUES.shape)]
    expander = QonnxExpander(helper.make_graph([node], "test", inputs, [], constants), opset, None)
    return ReferenceEvaluator(expander.build_model("test", inputs, ["y"])).run(None, {"x": INPUT_VALUES})[0]


def create_scalars(*values):
    """Return each of ``values`` as a float32 array of rank 0."""
    return [np.array(value, np.float32) for value in values]


@pytest.mark.parametrize("opset", [9, 13])
@pytest.mark.parametrize("rounding_mode", ROUNDING_MODES)
@pytest.mark.parametrize(("bits", "signed", "narrow"), [(4, 1, 0), (4, 1, 1), (3, 0, 0), (3, 0, 1), (1, 1, 0)])
def test_quant_matches_qonnx(bits, signed, narrow, rounding_mode, opset):
    parameters = create_scalars(0.5, 1, bits)
    actual = run_expanded_node("Quant", parameters, opset, signed=signed, narrow=narrow, rounding_mode=rounding_mode)
    np.testing.assert_array_equal(actual, int_quant(INPUT_VALUES, *parameters, signed, narrow, rounding_mode))


@pytest.mark.parametrize("rounding_mode", ["FLOOR", "CEIL", "ROUND"])
def test_trunc_version_1_matches_qonnx(rounding_mode):
    parameters = create_scalars(0.125, 0, 8, 5)
    actual = run_expanded_node("Trunc", parameters, rounding_mode=rounding_mode)
    np.testing.assert_array_equal(actual, trunc_v1(INPUT_VALUES, *parameters, rounding_mode))


@pytest.mark.parametrize("rounding_mode", ["FLOOR", "CEIL", "ROUND"])
def test_trunc_version_2_matches_qonnx(rounding_mode):
    scale, zero_point, input_bits, output_scale, output_bits = parameters = create_scalars(0.125, 0, 8, 0.5, 4)
    actual = run_expanded_node("Trunc", parameters, rounding_mode=rounding_mode, signed=1, narrow=0)
    expected = trunc_v2(INPUT_VALUES, scale, zero_point, input_bits, 0, 1, output_scale, output_bits, rounding_mode)
    np.testing.assert_array_equal(actual, expected)
