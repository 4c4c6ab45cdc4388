"""Unit tests of the logic graph for ``io: parallel``, by exhaustive evaluation with Python integers."""

from itertools import product

import numpy as np
import pytest

from bitkiln.codegen.parallel.activation import _fit_quantizer
from bitkiln.codegen.parallel.cse import eliminate_common_subexpressions
from bitkiln.codegen.parallel.logic import ADDER_DELAY, LogicGraph
from bitkiln.codegen.parallel.pipeline import Pipeline
from bitkiln.codegen.parallel.sums import Sum, compare_sum, materialize_sum, reduce_sum, to_signed_digits
from bitkiln.ir.types import Integer

INPUT_TYPES = Integer(-4, 3), Integer(0, 7), Integer(-1, 1)


def evaluate_graph(graph, inputs):
    """Return the value of each node for ``inputs``, and assert that it is within the node's proven range."""
    values = {}
    for node in graph.nodes.values():
        match node.opcode, node.attribute, [values[operand] for operand in node.operands]:
            case "constant", _, []:
                value = node.lo
            case "input", (_, lane), []:
                value = inputs[lane]
            case "add", (shift, subtract), [low, high, *carry]:
                value = low + ((-high if subtract else high) + sum(carry)) * 2**shift
            case "invert", _, [x]:
                value = ~x
            case "shift_right", (0, False), [x]:
                value = x % (node.hi + 1)
            case "shift_right", (shift, False), [x]:
                value = x >> shift
            case "compare", bound, [x]:
                value = int(x >= bound)
            case "mux", _, [condition, if_true, if_false]:
                value = if_true if condition else if_false
            case unsupported:
                raise NotImplementedError(unsupported)
        assert node.opcode == "mux" or node.lo <= value <= node.hi  # a clamp's inner mux is unused outside its range
        values[node] = value
    return values


def list_input_vectors():
    return product(*(range(input_type.lo, input_type.hi + 1) for input_type in INPUT_TYPES))


def create_dot_products(graph, weights):
    """Return the product of each row of ``weights`` with inputs of INPUT_TYPES."""
    x = [Sum.from_node(graph.create_input(0, lane, input_type)) for lane, input_type in enumerate(INPUT_TYPES)]
    return [Sum.from_addends(value * weight for value, weight in zip(x, row, strict=True)) for row in weights]


def test_signed_digits_are_exact_and_nonadjacent():
    for number in range(-300, 301):
        digits = to_signed_digits(number)
        assert sum(-(2**exponent) if is_negative else 2**exponent for exponent, is_negative in digits) == number
        assert (np.diff([exponent for exponent, _ in digits]) >= 2).all()


@pytest.mark.parametrize("seed", range(4))
def test_shared_adder_trees_equal_matrix_product(seed):
    rng, graph = np.random.default_rng(seed), LogicGraph(0)
    weights, biases = rng.integers(-60, 61, (5, 3)), rng.integers(-99, 100, 5)
    sums = eliminate_common_subexpressions(graph, create_dot_products(graph, weights.tolist()))
    outputs = [materialize_sum(graph, value + bias) for value, bias in zip(sums, biases.tolist(), strict=True)]
    for inputs in list_input_vectors():
        values = evaluate_graph(graph, inputs)
        assert [values[node] for node in outputs] == (weights @ inputs + biases).tolist()


def test_common_pair_is_added_once():
    graph = LogicGraph(0)
    sums = eliminate_common_subexpressions(graph, create_dot_products(graph, [[1, 1, 0], [4, 4, 0], [-2, -2, 0]]))
    assert len({term.node for value in sums for term in value.terms}) == 1


@pytest.mark.parametrize("weights", [[3, -5, 2], [-4, 0, 0], [0, 8, 0], [0, 0, 0]])
def test_comparison_and_clamp_equal_integer_arithmetic(weights):
    graph = LogicGraph(0)
    value = reduce_sum(graph, create_dot_products(graph, [weights])[0] + 3)
    comparisons = {bound: compare_sum(graph, value, bound) for bound in (-7, 0, 3, 4, 11)}
    clamped = graph.create_clamp(materialize_sum(graph, value), -6, 9)
    for inputs in list_input_vectors():
        values, expected = evaluate_graph(graph, inputs), int(np.dot(weights, inputs)) + 3
        assert all(values[node] == (expected >= bound) for bound, node in comparisons.items())
        assert values[clamped] == min(max(expected, -6), 9)


@pytest.mark.parametrize(("multiplier", "bias", "shift"), [(1, 0, 2), (3, 5, 4), (37, -11, 9)])
def test_fitted_quantizer_reproduces_thresholds(multiplier, bias, shift):
    inputs = range(-50, 400)
    thresholds = [next(x for x in inputs if (x * multiplier + bias) >> shift >= level) for level in range(1, 13)]
    fitted = _fit_quantizer(thresholds)
    assert not fitted.ties_to_even
    for x in inputs:
        level = ((x * fitted.multiplier + fitted.bias) >> fitted.shift) + fitted.offset
        assert min(max(level, 0), 12) == sum(x >= threshold for threshold in thresholds)


def test_nonuniform_thresholds_have_no_quantizer():
    assert _fit_quantizer([0, 1, 2, 50, 51]) is None


@pytest.mark.parametrize(("adders_per_stage", "stage_count"), [(1, 5), (2, 3), (5, 1)])
def test_pipeline_limits_stage_delay_and_eliminates_dead_nodes(adders_per_stage, stage_count):
    graph = LogicGraph(0)
    x = y = graph.create_input(0, 0, Integer(-4, 3))
    dead_node = graph.create_inverter(x)
    for _ in range(5):
        y = graph.create_adder(y, x, 0, False)
    pipeline = Pipeline(graph, [y], adders_per_stage * ADDER_DELAY, [3])
    assert pipeline.stage_count == stage_count
    assert set(graph.nodes.values()) - set(pipeline.nodes) == {dead_node}


def test_multipliers_use_luts_once_dsps_are_exhausted():
    graph = LogicGraph(1)
    a, b, c = (graph.create_input(0, lane, Integer(-128, 127)) for lane in range(3))
    outputs = [graph.create_multiplier(a, b), graph.create_multiplier(a, c)]
    usage = Pipeline(graph, outputs, ADDER_DELAY, [8]).estimate_resources()
    assert usage["dsps"] == 1
    assert usage["luts"] > 0
