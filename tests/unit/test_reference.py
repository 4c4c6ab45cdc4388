"""Compares the reference implementation of every primitive and activation with literal expected values."""

from typing import get_args

import msgspec
import numpy as np
import pytest

from bitkiln.ir.activations import (
    Activation,
    Bias,
    Lookup,
    OpSequence,
    PiecewiseConstant,
    Requantize,
    Segments,
    Threshold,
)
from bitkiln.ir.arrays import write_arrays
from bitkiln.ir.artifacts import LAYER
from bitkiln.ir.functions import Op, create_op
from bitkiln.ir.layers import (
    ArgMax,
    Axis,
    Binary,
    Layer,
    Map,
    MatVec,
    Pool,
    Primitive,
    Product,
    Rearrange,
    Softmax,
    Window,
    infer_accumulator_type,
    read_layer,
)
from bitkiln.ir.strided_copy import infer_strided_copy
from bitkiln.ir.types import Integer, Tensor
from bitkiln.ir.verifier import verify_layer
from bitkiln.runtime.reference import BINARY_FUNCTIONS, apply_activation, run_layer, run_primitive

INT8 = Integer(-128, 127)
PADDED_WINDOW = Window(Axis(1, 1), Axis(3, 3, kernel_size=2, pad_before=1), channels=1)
EXP_TABLE = np.array([min(round(2**31 * 3.0**-distance), 2**31 - 1) for distance in range(256)])

# Each case is a primitive, one sample of each input, and the expected output.
PRIMITIVE_CASES = [
    (MatVec(PADDED_WINDOW, np.array([10, 1]).reshape(1, 1, 2, 1), INT8, np.array([7])), [[1, 2, 3]], [71, 12, 23]),
    (Pool(PADDED_WINDOW, "sum", np.array([7])), [[1, 2, 3]], [8, 3, 5]),
    (Pool(PADDED_WINDOW, "max", np.array([7])), [[-1, -3, -2]], [-1, -1, -2]),
    (Pool(PADDED_WINDOW, "max", np.array([7]), is_minimum=np.array([True])), [[9, 8, 10]], [9, 8, 8]),
    (Binary("sub"), [[5, -128], [7, 127]], [-2, -255]),
    (Binary("add", np.array([[2], [3]]), Integer(0, 3)), [[5, -1], [7, 1]], [31, 1]),
    (Product(1, 1, 2, 2), [[1, 2], [3, 4, 5, 6]], [13, 16]),
    (Rearrange((infer_strided_copy(0, np.array([1, 0]), np.array([0, 2])),), np.array(0)), [[4, 5]], [5, 0, 4]),
    (ArgMax(3, select_last_index=False), [[9, 1, 9]], [0]),
    (ArgMax(3, select_last_index=True), [[9, 1, 9]], [2]),
    (Softmax(2, EXP_TABLE), [[1, 0]], [192 - 128, 64 - 128]),
    (Map(), [[3, -4]], [3, -4]),
]

# Each case is an activation, and its expected outputs for ACTIVATION_INPUTS.
ACTIVATION_INPUTS = [-4, -1, 0, 3]
ACTIVATION_CASES = [
    (OpSequence((create_op("mul", 1.5), Op("round_floor"))), [-6, -2, 0, 4]),
    (Threshold(np.array([[-1, 3]]), np.array([False])), [-128, -127, -127, -126]),
    (Threshold(np.array([[-1, 3]]), np.array([True])), [127, 126, 126, 125]),
    (PiecewiseConstant(np.array([[-1, 0, 2]]), np.array([[5, 9, -3, 7]])), [5, 9, -3, 7]),
    (Segments(np.array([[0]]), np.array([[1, 6]]), np.array([[0, 2]]), shift=1), [-2, -1, 1, 10]),
    # The multiplier, bias, rounding correction, shift, offset and limits of min(floor((3 * x + 1) / 2) + 10, 14).
    (Requantize("never", 0, *np.array([[3], [1], [0], [1], [10], [0], [14]])), [4, 9, 10, 14]),
    (Lookup(np.array([[0, 40, 100]]), shift=2), [0, 30, 40, 85]),
    (Bias(np.array([1]), shift=2), [-15, -3, 1, 13]),
]


def get_case_id(value):
    return type(value).__name__


def test_every_primitive_and_activation_has_a_case():
    assert {type(case[0]) for case in PRIMITIVE_CASES} == set(get_args(Primitive))
    assert {type(case[0]) for case in ACTIVATION_CASES} == set(get_args(Activation))


def test_every_binary_function_is_implemented():
    (function_field,) = (field for field in msgspec.structs.fields(Binary) if field.name == "function")
    assert set(get_args(function_field.type)) == set(BINARY_FUNCTIONS)


@pytest.mark.parametrize(("primitive", "inputs", "expected"), PRIMITIVE_CASES, ids=get_case_id)
def test_primitive_computes_expected_output_after_serialization(primitive, inputs, expected):
    input_tensors = tuple(Tensor(len(x), INT8) for x in inputs)
    layer = Layer(primitive, input_tensors, Tensor(len(expected), infer_accumulator_type(primitive, input_tensors)))
    layer = read_layer(write_arrays(LAYER, layer))
    verify_layer(layer)
    actual, is_saturated = run_layer(layer, [np.array([x], np.int8) for x in inputs])
    assert (actual.tolist(), is_saturated) == ([expected], False)
    assert layer.operation_count >= len(expected)


@pytest.mark.parametrize(("activation", "expected"), ACTIVATION_CASES, ids=get_case_id)
def test_activation_computes_expected_output(activation, expected):
    assert apply_activation(activation, np.array([ACTIVATION_INPUTS]), Integer(-4, 3), INT8).tolist() == [expected]


def test_unknown_primitive_is_not_treated_as_the_identity():
    layer = Layer(object(), (Tensor(1, INT8),), Tensor(1, INT8))
    with pytest.raises(AssertionError, match="internal error"):
        run_primitive(layer, [np.zeros((1, 1), np.int8)])
    with pytest.raises(AssertionError, match="internal error"):
        infer_accumulator_type(layer.primitive, layer.inputs)


def test_calibrated_layer_clamps_and_reports_saturation():
    layer = Layer(Map(), (Tensor(1, INT8),), Tensor(1, Integer(0, 3)), is_calibrated=True)
    for x, expected in (3, (3, False)), (4, (3, True)), (-1, (0, True)):
        y, is_saturated = run_layer(layer, [np.array([[x]])])
        assert (y.item(), is_saturated) == expected
