"""Compares the source model, the reference and each instruction set's C simulation on random networks."""

import re

import numpy as np
import pytest

import bitkiln
from bitkiln.targets import isa
from support.float64_evaluator import iterate_float64_outputs
from support.models import ModelBuilder, to_list
from support.random_graphs import RandomGraph, get_seeds

SEEDS = get_seeds(24)


def assert_equal(actual_outputs, expected_outputs):
    for actual, expected in zip(to_list(actual_outputs), to_list(expected_outputs), strict=True):
        np.testing.assert_array_equal(actual, expected)


def compute_total_error(actual_outputs, expected_outputs):
    pairs = zip(actual_outputs, expected_outputs, strict=True)
    return sum(np.abs(actual - expected).sum() for actual, expected in pairs)


@pytest.mark.parametrize("seed", SEEDS)
def test_quantized_network_matches_float64_evaluation(seed):
    graph = RandomGraph(seed, quantized=True)
    model = graph.to_model(*graph.outputs, batch=graph.draw_choice(1, "batch"))
    design = bitkiln.build(model, data=graph.save_data())
    outputs = to_list(design.predict(graph.input_values))
    correct_results = iterate_float64_outputs(model, graph.input_values)
    expected_outputs = min(correct_results, key=lambda result: compute_total_error(outputs, result))
    for actual, expected in zip(outputs, expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max() + 1e-6)
    assert_equal(outputs, design.predict(graph.input_values, "reference"))


@pytest.mark.parametrize("seed", SEEDS)
def test_float_network_matches_onnxruntime(seed):
    graph = RandomGraph(seed, quantized=False)
    graph.build_and_compare(*graph.outputs, relative_tolerance=2e-4, batch=graph.draw_choice(1, "batch"))


@pytest.mark.parametrize("seed", SEEDS)
def test_fixed_point_network_is_within_tolerance(seed):
    graph = RandomGraph(seed, quantized=False, row_count=60)
    settings = {"relative_tolerance": 0.03, "data": graph.save_data(), "engines": ["csim"]}
    bits = graph.draw_choice(16, 20, 24, 32)
    try:
        design = graph.build_and_compare(*graph.outputs, bits=bits, **settings)
    except bitkiln.Error as error:  # a random graph may have outputs that barely vary
        assert bits <= 20
        suggested_bits = int(re.search(r"Use `bits: (\d+)`", str(error))[1])
        design = graph.build_and_compare(*graph.outputs, bits=suggested_bits, **settings)
    assert_equal(design.predict(graph.input_values), design.predict(graph.input_values, "reference"))


@pytest.mark.parametrize("seed", SEEDS[::3])
@pytest.mark.parametrize("isa_name", [name for name in isa.detect_host_targets() if name != "portable"])
def test_instruction_set_matches_portable_code(seed, isa_name):
    graph = RandomGraph(1000 + seed, quantized=seed % 2 == 0, row_count=53)
    model, settings = graph.to_model(*graph.outputs), {}
    if not graph.quantized:
        settings = {"bits": graph.draw_choice(8, 10, 16), "tolerance": 1, "data": graph.save_data()}
    vectorized = bitkiln.build(model, isa=isa_name, **settings)
    portable = bitkiln.build(model, isa="portable", **settings)
    assert_equal(vectorized.predict(graph.input_values), portable.predict(graph.input_values))


@pytest.mark.parametrize(("bits", "signed", "weight_bits"), [(1, True, 1), (2, True, 2), (1, False, 2), (2, False, 1)])
def test_popcount_convolutions_are_exact(bits, signed, weight_bits):
    """The default instruction set computes these layers with popcount."""
    builder = ModelBuilder()
    x = builder.add_quant(builder.add_input(builder.draw_normal(7, 64, 5, 6)), 1, bits, signed, narrow=bits > 1)
    convolutions = {
        (40, 64, 3, 3): {"pads": [1, 0, 1, 2]},
        (6, 32, 2, 2): {"group": 2, "dilations": [1, 2], "strides": [2, 1]},
    }
    builder.build_and_compare(
        *(
            builder.add_node(
                "Conv", x, builder.add_quant(builder.draw_normal(*shape), 1, weight_bits, narrow=True), **attributes
            )
            for shape, attributes in convolutions.items()
        )
    )


@pytest.mark.parametrize("isa_name", isa.detect_host_targets())
@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("term_count", [312, 313, 585, 586])
def test_sums_at_the_int16_limits_are_exact(isa_name, signed, term_count):
    """AVX2 accumulates in 16 bits if it can: up to 312 products of unsigned inputs, or 585 of signed inputs."""
    builder = ModelBuilder()
    x = builder.add_input(
        np.concatenate(
            [np.full((1, term_count), 99), np.full((1, term_count), -99), builder.draw_normal(20, term_count, scale=8)]
        )
    )
    weights = np.hstack(
        [np.full((term_count, 1), 99), np.full((term_count, 1), -99), builder.draw_normal(term_count, 17, scale=4)]
    )
    builder.build_and_compare(
        builder.add_node("MatMul", builder.add_quant(x, 1, 4, signed), builder.add_quant(weights, 1, 4, narrow=True)),
        isa=isa_name,
    )


@pytest.mark.parametrize("isa_name", isa.detect_host_targets())
@pytest.mark.parametrize(("bits", "signed"), [(2, True), (4, False), (5, True), (6, False), (7, True), (8, False)])
def test_lookup_tables_of_every_size_are_exact(isa_name, bits, signed):
    builder = ModelBuilder()
    codes = builder.add_quant(builder.add_input(np.arange(-130, 257).reshape(3, -1) * 1.0), 1, bits, signed)
    builder.build_and_compare(
        codes,
        builder.add_quant(builder.add_node("Abs", builder.add_node("Sub", codes, 1.25)), 0.75, 8, not signed),
        isa=isa_name,
    )
