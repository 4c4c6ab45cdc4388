"""Compares integer activations with qonnx's functions and with exact rational arithmetic."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

from bitkiln.ir.activations import Lookup, OpSequence, PiecewiseConstant, Requantize, Threshold
from bitkiln.ir.arrays import write_arrays
from bitkiln.ir.artifacts import LAYER
from bitkiln.ir.functions import FUNCTIONS, INTEGER_FUNCTIONS, Op, create_op, evaluate_ops
from bitkiln.ir.layers import Binary, Layer, Map, read_layer
from bitkiln.ir.types import Integer, Tensor
from bitkiln.runtime.reference import apply_activation
from bitkiln.thresholds.lowering import lower_activation, lower_layer
from support.models import ROUNDING_MODES, ModelBuilder

HALF = Fraction(1, 2)
EXACT_ROUNDING = {
    "round_even": round,
    "round_floor": math.floor,
    "round_ceil": math.ceil,
    "round_down": math.trunc,
    "round_up": lambda x: math.ceil(x) if x > 0 else math.floor(x),
    "round_half_up": lambda x: math.floor(x + HALF) if x > 0 else math.ceil(x - HALF),
    "round_half_down": lambda x: math.ceil(x - HALF) if x > 0 else math.floor(x + HALF),
}


def lower_ops(ops, input_type, output_type, channel_count=1, is_map=False):
    """Return the lowered activation for ``ops``, and a function that applies it to the same inputs in each channel."""
    primitive, input_count = (Map(), 1) if is_map else (Binary("max"), 2)
    inputs = (Tensor(channel_count, input_type),) * input_count
    activation = lower_activation(Layer(primitive, inputs, Tensor(channel_count, output_type), OpSequence(tuple(ops))))

    def run_activation(x):
        return apply_activation(activation, np.repeat(np.array(x)[:, None], channel_count, 1), input_type, output_type)

    return activation, run_activation


@pytest.mark.parametrize("mode", EXACT_ROUNDING)
@pytest.mark.parametrize(("bits", "expected_class"), [(4, Threshold), (8, Requantize), (20, Requantize)])
def test_ties_and_signs_are_exact(mode, bits, expected_class):
    """Divisors such as 6 produce ties, although no multiplier represents their reciprocal exactly."""
    gains, divisors, biases = [1, -1, 3, 0, -5, 1], [2, 6, 10, 7, 4, 1], [0, 3, -5, 10.5, 1, 0.5]
    ops = [create_op("mul", gains), create_op("add", biases), create_op("div", divisors), Op(mode), create_op("add", 1)]
    output_type, inputs = Integer.from_bits(bits, signed=True), range(-1500, 1501)
    activation, run_activation = lower_ops(ops, Integer(-(2**22), 2**22), output_type, channel_count=6)
    channels = list(zip(gains, biases, divisors, strict=True))
    expected = [
        [EXACT_ROUNDING[mode]((x * gain + Fraction(bias)) / divisor) + 1 for gain, bias, divisor in channels]
        for x in inputs
    ]
    assert isinstance(activation, expected_class)
    np.testing.assert_array_equal(run_activation(inputs), np.clip(expected, output_type.lo, output_type.hi))


@pytest.mark.parametrize("seed", range(20))
def test_requantizing_wide_accumulators_is_inexact_only_near_ties(seed):
    rng = np.random.default_rng(seed)
    input_bits, output_bits = int(rng.integers(12, 62)), int(rng.integers(5, 25))
    input_type, output_type = Integer.from_bits(input_bits, signed=True), Integer.from_bits(output_bits, signed=True)
    slope, intercept = rng.normal() * 2.0 ** (output_bits - input_bits + rng.integers(0, 6)), rng.normal() * 9
    ops = [create_op("mul", slope), create_op("add", intercept), Op("round_even")]
    activation, run_activation = lower_ops(ops, input_type, output_type)
    inputs = [input_type.lo, input_type.hi, *(rng.integers(input_type.lo, input_type.hi, 300) >> 4).tolist()]
    expected = [min(max(x * Fraction(slope) + Fraction(intercept), output_type.lo), output_type.hi) for x in inputs]
    actual = run_activation(inputs)[:, 0].tolist()
    assert isinstance(activation, Requantize)
    assert max(abs(y - exact) for y, exact in zip(actual, expected, strict=True)) <= 0.5 + 2.0 ** (output_bits - 28)


@pytest.mark.parametrize("function", ["gelu", "gelu_tanh", "hard_swish", "swish", "mish", "abs", "square", "tanh"])
@pytest.mark.parametrize("is_map", [False, True])
def test_nonlinearities_are_exact_at_every_input(function, is_map):
    input_type, output_type = Integer.from_bits(8 if is_map else 13, signed=True), Integer(-31, 200)
    affine_ops = [create_op("mul", np.array([4, -7, 0]) / input_type.hi), create_op("add", [0.1, 0.3, -1])]
    ops = [*affine_ops, Op(function), create_op("div", 0.0123), Op("round_even")]
    activation, run_activation = lower_ops(ops, input_type, output_type, channel_count=3, is_map=is_map)
    inputs = np.arange(input_type.lo, input_type.hi + 1)
    assert isinstance(activation, Lookup if is_map else PiecewiseConstant)
    expected = evaluate_ops(ops, np.repeat(inputs[:, None], 3, 1).astype(np.float64))
    np.testing.assert_array_equal(run_activation(inputs), np.clip(expected, output_type.lo, output_type.hi))


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name not in ("count", *INTEGER_FUNCTIONS)])
def test_functions_are_monotonic_between_their_turning_points(name):
    edges = sorted([-8, *FUNCTIONS[name].turning_points, 8])
    takes_operand = name in ("add", "mul", "div", "max", "min", "leaky_relu", "prelu", "thresholded_relu", "elu")
    op = create_op(name, 0.3) if takes_operand else Op(name)
    for start, stop in itertools.pairwise(edges):
        slopes = np.diff(op(np.linspace(start + 1e-9, stop - 1e-9, 20001))) if stop - start > 1e-6 else np.zeros(1)
        assert not ((slopes > 1e-13).any() and (slopes < -1e-13).any())


def add_quantized_matmul(net, row_count=64):
    x = net.add_quant(net.add_input(net.draw_normal(row_count, 24)), 0.25, 4)
    return net.add_node("MatMul", x, net.add_quant(net.draw_normal(24, 6, scale=0.4), 0.5, 2, narrow=True))


@pytest.mark.parametrize("bits", [3, 7])
def test_every_rounding_mode_equals_qonnx(bits):
    net = ModelBuilder()
    sums = add_quantized_matmul(net)
    net.build_and_compare(*(net.add_quant(sums, 0.5, bits, zero_point=1, mode=mode) for mode in ROUNDING_MODES))


@pytest.mark.parametrize("bits", [1, 2, 8])
def test_negative_and_zero_batch_norm_scales_are_exact(bits):
    net = ModelBuilder(bits)
    net.build_and_compare(
        net.add_quant(net.add_batch_norm(add_quantized_matmul(net), gain=[1, -1, 0, -0.3, 0, 2]), 0.37, bits)
    )


@pytest.mark.parametrize(
    ("scale", "bias", "threshold_count"), [(1, 0, 3), (2, -1, 1), (1, -2, 3), (0.5, 0.25, 40), (-3, 1, 7)]
)
def test_multi_threshold_equals_qonnx(scale, bias, threshold_count):
    net = ModelBuilder()
    sums = add_quantized_matmul(net)
    thresholds = np.rint(net.draw_normal(6, threshold_count) * 16) / 8  # unsorted, and multiples of the sums' scale
    attributes = {"out_scale": float(scale), "out_bias": float(bias), "out_dtype": "INT8"}
    image = net.add_input(np.rint(net.draw_normal(64, 6, 2, 3) * 8) / 8)
    net.build_and_compare(*(net.add_node("MultiThreshold", x, thresholds, **attributes) for x in (sums, image)))


def test_both_versions_of_trunc_equal_qonnx():
    net = ModelBuilder()
    x = net.add_quant(net.add_input(net.draw_normal(40, 9)), 2**-5, 8)
    version_1 = net.add_node("Trunc", x, 2**-5, 0, 8, 4, rounding_mode="FLOOR")
    version_2 = net.add_node("Trunc", x, 2**-5, 0, 8, 0.25, 3, rounding_mode="ROUND", signed=1, narrow=1)
    net.build_and_compare(version_1, version_2)


def test_sums_beyond_32_bits_do_not_overflow():
    net = ModelBuilder()
    x = net.add_quant(net.add_input(np.array([[-32768.0] * 64, [32767.0] * 64])), 1, 16)
    weights = net.add_quant(np.tile([[-32768.0, 16384.0]], (64, 1)), 1, 16)
    net.build_and_compare(net.add_quant(net.add_node("MatMul", x, weights), 2.0**20, 20))


def test_quantize_clip_dequantize_keeps_the_clipped_bit_width():
    net = ModelBuilder()

    def add_qcdq(x, scale, lo, hi):
        clipped = net.add_node("Clip", net.add_node("QuantizeLinear", x, scale, np.int8(0)), np.int8(lo), np.int8(hi))
        return net.add_node("DequantizeLinear", clipped, scale, np.int8(0))

    x = add_qcdq(net.add_input(net.draw_normal(30, 8)), 0.25, -8, 7)
    sums = net.add_node("MatMul", x, add_qcdq(net.draw_normal(8, 5), 0.5, -1, 1))
    network = net.build_and_compare(add_qcdq(sums, 0.5, 0, 3)).network
    assert [str(network.tensors[node.output].type) for node in network.nodes] == ["int4", "uint2", "float32"]


def test_thresholds_may_span_all_of_int32():
    ops = [create_op("div", 2.0**26), create_op("max", 1), Op("round_floor")]
    input_type = Integer(-(2**31) + 9, 2**31 - 9)
    layer = Layer(Map(), (Tensor(1, input_type),), Tensor(1, Integer(0, 7)), OpSequence(tuple(ops)))
    lowered = read_layer(lower_layer(write_arrays(LAYER, layer)))
    assert lowered.activation.thresholds[0, :2].tolist() == [input_type.lo, 2**27]
