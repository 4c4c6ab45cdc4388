"""Tests integers that float32 cannot represent exactly."""

import numpy as np
import pytest
from onnx import TensorProto

import bitkiln
from support.models import ModelBuilder

TIMESTAMP = 1_700_000_000


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_timestamp_differences_are_exact(dtype):
    net = ModelBuilder()
    x = net.add_input(np.array([[TIMESTAMP + 1, TIMESTAMP - 7], [TIMESTAMP + 5, TIMESTAMP]], dtype))
    origins = np.array([TIMESTAMP, TIMESTAMP - 3], dtype)
    differences = net.add_node("Sub", x, origins), net.add_node("Sub", origins, x), net.add_node("Add", -origins, x)
    outputs = [net.add_node("Cast", difference, to=TensorProto.FLOAT) for difference in differences]
    net.build_and_compare(*outputs)
    net.build_and_compare(*outputs, bits=16, relative_tolerance=1e-4)
    net.build_and_compare(*(net.add_node("Tanh", y) for y in outputs), bits=16, relative_tolerance=1e-4)


def test_large_constant_after_other_arithmetic_is_rejected():
    net = ModelBuilder()
    y = net.add_node(
        "Sub", net.add_node("Mul", net.add_input(np.int32([[TIMESTAMP // 2]])), np.int32(2)), np.int32(TIMESTAMP)
    )
    with pytest.raises(bitkiln.Error, match="constant 1,700,000,000 is too large for float32"):
        bitkiln.build(net.to_model(net.add_node("Cast", y, to=TensorProto.FLOAT)))


@pytest.mark.parametrize("value", [3e11, -3e11])
def test_wide_formats_report_saturation_at_both_limits(value):
    net = ModelBuilder()
    x = net.add_input(np.float32([[3.7]]), "x")
    y = net.add_node("Cast", net.add_node("Cast", x, to=TensorProto.INT64), to=TensorProto.FLOAT)
    for design in (
        net.build_and_compare(y),
        bitkiln.build(net.to_model(net.add_node("Mul", x, 2.0)), inputs={"x": "ap_fixed<28,12>"}),
    ):
        with pytest.raises(bitkiln.Error, match="saturated"):
            design.predict([[value]])
