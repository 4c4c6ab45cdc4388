"""Compares interpolated nonlinearities with numpy at every input."""

import numpy as np
import pytest

from bitkiln.ir.activations import OpSequence
from bitkiln.ir.functions import Op, create_op
from bitkiln.ir.layers import Layer, Map
from bitkiln.ir.types import Integer, Tensor
from bitkiln.runtime.reference import run_layer
from bitkiln.thresholds.lowering import lower_activation
from support.models import ModelBuilder

# Each entry has the ops, the equivalent numpy function, and the largest magnitudes of the input and the output.
NONLINEARITIES = {
    "reciprocal": ([Op("reciprocal")], lambda x: 1 / x, 4, 100),
    "inverse square root": (
        [Op("sqrt"), create_op("max", 1e-8), Op("reciprocal")],
        lambda x: np.maximum(x**0.5, 1e-8) ** -1,
        1,
        200,
    ),
    "square root": ([Op("sqrt")], np.sqrt, 16, 4),
    "logarithm": ([Op("log")], np.log, 8, 16),
    "pole at one": ([Op("square"), create_op("add", -1), Op("reciprocal")], lambda x: 1 / (x * x - 1), 2, 50),
    "tanh": ([Op("tanh")], np.tanh, 8, 2),
    "tanh after an outlier": ([Op("tanh")], np.tanh, 4000, 2),
    "exponential": ([Op("exp")], np.exp, 16, 1000),
    "floor": ([Op("round_floor")], np.floor, 8, 16),
    "sign": ([Op("sign")], np.sign, 8, 2),
}


def lower_nonlinearity(ops, bits, input_limit, output_limit):
    """Return a calibrated layer that computes ``ops``, and the scales of its input and its output."""
    code_type = Integer.from_bits(bits, signed=True, narrow=True)
    input_scale, output_scale = input_limit / 2 ** (bits - 1), output_limit / 2 ** (bits - 1)
    sequence = OpSequence((create_op("mul", input_scale), *ops, create_op("mul", 1 / output_scale), Op("round_even")))
    tensor = Tensor(1, code_type)
    activation = lower_activation(Layer(Map(), (tensor,), tensor, sequence, is_calibrated=True))
    return Layer(Map(), (tensor,), tensor, activation, is_calibrated=True), input_scale, output_scale


@pytest.mark.parametrize("bits", [12, 16, 24, 32])
@pytest.mark.parametrize("name", NONLINEARITIES)
def test_interpolation_error_is_bounded_at_every_input(name, bits):
    ops, reference_function, *limits = NONLINEARITIES[name]
    layer, input_scale, output_scale = lower_nonlinearity(ops, bits, *limits)
    hi = layer.output.type.hi
    magnitudes = np.concatenate([np.arange(min(hi + 1, 2**15)), np.geomspace(1, hi, 10**5).astype(np.int64)])
    codes = np.concatenate([magnitudes, -magnitudes, np.random.default_rng(0).integers(-hi, hi, 10**5)])
    with np.errstate(all="ignore"):
        expected = reference_function(codes * input_scale) / output_scale
    is_in_range = np.abs(expected) <= hi - 2
    actual, is_saturated = run_layer(layer, [codes[is_in_range, None]])
    tolerance = max(2, 2.0 ** (bits - 19)) + np.abs(expected[is_in_range]) * 2.0 ** (2 - min(bits, 18))
    assert (np.abs(actual[:, 0] - expected[is_in_range]) <= tolerance).all() and not is_saturated
    for code in codes[~(np.abs(expected) <= hi * (1 + 2**-11) + 3)][::5000]:
        assert run_layer(layer, [np.array([[code]])])[1]


def test_segment_structure_does_not_depend_on_calibration():
    layers = [lower_nonlinearity([Op("reciprocal")], 16, 4, limit)[0] for limit in (1, 10, 100, 1000)]
    assert len({(layer.activation.thresholds.shape, layer.activation.shift) for layer in layers}) == 1


def create_cosine_similarity(row_count=400):
    net = ModelBuilder()
    first, second = (
        net.add_input(net.draw_normal(row_count, 3) * net.rng.uniform(0.1, 1, (row_count, 1))) for _ in range(2)
    )
    products = [
        net.add_node("ReduceSum", net.add_node("Mul", *pair), [1])
        for pair in ((first, second), (first, first), (second, second))
    ]
    return net, net.add_node("Div", products[0], net.add_node("Sqrt", net.add_node("Mul", *products[1:])))


def test_cosine_similarity_is_accurate_for_short_vectors():
    net, y = create_cosine_similarity()
    net.build_and_compare(y, relative_tolerance=0.05, bits=16, data=net.save_data(), tolerance=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "settings"),
    [
        ("rtl", {"board": "ulx3s-85f"}),
        ("rtl", {"board": "ulx3s-85f", "dsps": False, "bits": 32}),
        ("rtl", {"board": "ulx3s-85f", "io": "parallel", "bits": 12}),
        ("hls", {"board": "zcu104", "bits": 24}),
        ("firmware", {"board": "nucleo-g0b1re", "bits": 16}),
    ],
)
def test_segments_are_equal_on_every_engine(engine, settings):
    net = ModelBuilder()
    x = net.add_input(net.rng.uniform(0.05, 3, (60, 2)) * net.rng.choice([-1, 1], (60, 2)))
    y = net.add_node("PRelu", net.add_node("Reciprocal", x), np.float32([0.5, -0.25]))
    design = net.build_and_compare(y, relative_tolerance=0.03, data=net.save_data(), tolerance=0.1, **settings)
    np.testing.assert_array_equal(design.predict(net.input_values, engine), design.predict(net.input_values))
