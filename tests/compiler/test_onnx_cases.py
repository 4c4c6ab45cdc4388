"""Runs ONNX's backend node tests for every registered operator. Each case must pass or be rejected with an Error."""

import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import bitkiln
from bitkiln.streamline.operators import OPERATORS
from support.models import to_list
from support.projects import CHECKOUT

SUPPORTED_OP_TYPES = {op_type for domain, op_type in OPERATORS if not domain}
# The first two inputs of a binary operator, and all of a variadic one, stay model inputs. Other operators keep one.
BINARY_OP_TYPES = {"Add", "Sub", "Mul", "Div", "MatMul", "And", "Or", "Xor"}
BINARY_OP_TYPES |= {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
VARIADIC_OP_TYPES = {"Einsum", "Concat", "Max", "Min", "Sum", "Mean", "Where"}


def collect_cases():
    """Return ONNX's test cases that consist of one node with a supported op type."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [
            case
            for case in collect_testcases(None)
            if len(case.model.graph.node) == 1 and case.model.graph.node[0].op_type in SUPPORTED_OP_TYPES
        ]


def to_array(tensor):
    return numpy_helper.to_array(tensor) if isinstance(tensor, onnx.TensorProto) else np.asarray(tensor)


def count_variable_inputs(graph):
    op_type = graph.node[0].op_type
    if op_type in VARIADIC_OP_TYPES:
        return len(graph.input)
    return 2 if op_type in BINARY_OP_TYPES else 1


def convert_to_single_sample(case):
    """Return the model, inputs and expected outputs of ``case``, with a batch axis of size 1 added to each input.

    Axis 0 of the node's own inputs then need not be a batch axis. Its trailing inputs become initializers.
    """
    model, (inputs, expected_outputs) = onnx.ModelProto(), case.data_sets[0]
    model.CopyFrom(case.model)
    graph = model.graph
    reshape_nodes, samples, ports = [], [], []
    for index, (value, array) in enumerate(zip(graph.input, map(to_array, inputs), strict=True)):
        if index >= count_variable_inputs(graph):
            graph.initializer.append(numpy_helper.from_array(array, value.name))
            continue
        port_name, shape_name = f"{value.name}/sample", f"{value.name}/shape"
        ports.append(helper.make_tensor_value_info(port_name, value.type.tensor_type.elem_type, [1, *array.shape]))
        graph.initializer.append(numpy_helper.from_array(np.array(array.shape, np.int64), shape_name))
        reshape_nodes.append(helper.make_node("Reshape", [port_name, shape_name], [value.name]))
        samples.append(array[None])
    batched_graph = helper.make_graph([*reshape_nodes, *graph.node], case.name, ports, graph.output, graph.initializer)
    batched_model = helper.make_model(batched_graph, ir_version=model.ir_version, opset_imports=model.opset_import)
    return batched_model, samples, expected_outputs


def run_case(case):
    """Return "passed", "rejected", or a description of the failure that starts with "failed"."""
    if all(value.type.HasField("tensor_type") for value in case.model.graph.input):
        model, samples, expected_outputs = convert_to_single_sample(case)
    else:
        model, samples, expected_outputs = case.model, [], []
    try:
        outputs = to_list(bitkiln.build(model).predict(samples))
    except bitkiln.Error as error:
        return f"failed: {error}" if "internal error" in str(error).lower() else "rejected"
    for actual, expected in zip(outputs, map(to_array, expected_outputs), strict=True):
        if actual.shape not in (expected.shape, (1, *expected.shape)) or actual.dtype != expected.dtype:
            return f"failed: got {actual.dtype}{actual.shape}, expected {expected.dtype}{expected.shape}"
        actual, expected = actual.reshape(expected.shape).astype(np.float64), expected.astype(np.float64)
        if not np.allclose(actual, expected, rtol=case.rtol, atol=max(case.atol, 1e-6), equal_nan=True):
            return f"failed: maximum error {np.abs(actual - expected).max()}"
    return "passed"


@pytest.mark.slow
def test_onnx_backend_cases_pass_or_are_rejected():
    outcomes = {case.name: run_case(case) for case in collect_cases()}
    assert {name: outcome for name, outcome in outcomes.items() if outcome.startswith("failed")} == {}
    counts = Counter(outcomes.values())
    summary = f"{counts['passed']} pass, {counts['rejected']} are refused"
    assert summary in " ".join((CHECKOUT / "docs/operators.md").read_text().split())
