"""Tests the graphs, constants and names that OnnxGraphBuilder generates."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from bitkiln.ir.onnx_builder import OnnxGraphBuilder, rename_auxiliary_nodes


def test_expression_matches_numpy():
    builder = OnnxGraphBuilder(["x", "y"])
    builder.Clip(builder.Mul("x", builder.Sigmoid(builder.Mul("x", 1.5))), None, 1)
    builder.rename_last_output("y")
    model = builder.build_model("test", [helper.make_tensor_value_info("x", TensorProto.FLOAT, [9])], ["y"])
    x = np.linspace(-2, 2, 9, dtype=np.float32)
    (actual,) = ReferenceEvaluator(model).run(None, {"x": x})
    np.testing.assert_allclose(actual, np.minimum(x / (1 + np.exp(-1.5 * x)), 1), rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        ([1, -1], "int64"),
        ([], "int64"),
        (2, "float32"),
        (0.5, "float32"),
        (np.int8(3), "int8"),
        (np.ones(2), "float64"),
    ],
)
def test_constant_dtype_follows_the_python_type(value, dtype):
    builder = OnnxGraphBuilder([])
    actual = numpy_helper.to_array(builder.constants[builder.add_constant(value)])
    np.testing.assert_array_equal(actual, np.asarray(value, dtype), strict=True)


def test_generated_names_avoid_reserved_names():
    reserved_names = ["x"]
    for _ in range(3):  # each round reserves the names that the previous round generated
        builder = OnnxGraphBuilder(reserved_names)
        generated_names = [builder.Add("x", 1), builder.Add("x", 1), *builder.constants]
        reserved_names += generated_names
        assert len(set(reserved_names)) == len(reserved_names)


def test_only_the_main_node_keeps_the_scope_name():
    builder = OnnxGraphBuilder(["x"])
    builder.scope_name = "dense"
    builder.Relu(builder.MatMul(builder.Transpose("x"), "x"))
    rename_auxiliary_nodes(builder.nodes, builder.nodes[1])
    assert [node.name for node in builder.nodes] == ["dense_transpose", "dense", "dense_relu"]


def test_lower_case_attribute_is_not_an_operator():
    with pytest.raises(AttributeError, match="OnnxGraphBuilder has no attribute 'relu'"):
        OnnxGraphBuilder(["x"]).relu("x")
