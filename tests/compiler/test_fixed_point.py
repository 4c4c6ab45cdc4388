"""Tests the conversion of float models to calibrated fixed point."""

import numpy as np
import pytest

import bitkiln
from support.models import ModelBuilder


def create_regression_model(row_count=200):
    net = ModelBuilder()
    x = net.add_input(net.draw_normal(row_count, 5))
    dense = net.add_node("Gemm", x, net.draw_normal(5, 9, scale=0.4), net.draw_normal(9), name="first")
    return net, net.add_node("MatMul", net.add_node("Tanh", dense), net.draw_normal(9, 3), name="second")


def test_error_decreases_with_bit_width():
    net, y = create_regression_model()
    designs = (
        bitkiln.build(net.to_model(y), bits=bits, tolerance=1, data=net.save_data())
        for bits in (4, 7, 10, 13, 16, 24, 32)
    )
    errors = [np.abs(design.predict(net.input_values) - y.value).max() / np.ptp(y.value) for design in designs]
    assert errors[:-1] == sorted(errors[:-1], reverse=True)
    assert errors[0] > 0.01 and errors[4] < 1e-3 and errors[-1] < 1e-5


@pytest.mark.parametrize(
    ("name", "expected_layer"), [("first_map", "first_map"), ("first_map2", "first_map2"), ("second_map", "second")]
)
def test_bits_setting_applies_to_generated_layers(name, expected_layer):
    """The layers are the nonlinearity, the input's quantizer, and the output's scale."""
    net, y = create_regression_model()
    network = bitkiln.build(net.to_model(y), layers={name: {"bits": 20}}, data=net.save_data()).network
    types = {node.name: str(network.tensors[node.output].type) for node in network.nodes}
    assert [layer for layer, element_type in types.items() if element_type == "int20"] == [expected_layer]


@pytest.mark.parametrize("settings", [{"bits": 16}, {"board": "ulx3s-85f"}])
def test_fixed_point_without_data_is_rejected(settings):
    net, y = create_regression_model()
    with pytest.raises(bitkiln.Error, match="Set `data`"):
        bitkiln.build(net.to_model(y), **settings)


@pytest.mark.parametrize("engine", ["csim", "reference", "firmware"])
def test_saturation_raises_or_clamps(engine):
    net = ModelBuilder()
    y = net.add_node("MatMul", net.add_input(net.draw_normal(50, 1)), np.float32([[3]]))
    settings = {"bits": 12, "data": net.save_data(), "board": "mps2-an386"}
    large_inputs = np.geomspace(0.1, 1e9, 30)[:, None]
    with pytest.raises(
        bitkiln.Error, match=r"'matmul0_map' saturated on row 29: element 0 is -1234, .* of -3.99\d* to"
    ):
        bitkiln.build(net.to_model(y), **settings).predict([[0.5]] * 29 + [[-1234]] * 2, engine)
    clamped = bitkiln.build(net.to_model(y), saturate=True, **settings).predict(large_inputs, engine)[:, 0]
    assert (np.diff(clamped) >= 0).all() and clamped[-1] == clamped[-10] > 3 * net.input_values[0].max()


@pytest.mark.parametrize(
    ("notation", "expected"),
    [
        ("ap_fixed<4,2>", [-2, -0.5, 0.25, 0.5, 1.75]),
        ("ap_fixed<4, 2, AP_RND, AP_SAT>", [-2, -0.25, 0.5, 0.75, 1.75]),
        ("ap_fixed<4,2,AP_RND_CONV>", [-2, -0.5, 0.5, 0.5, 1.75]),
        ("ap_ufixed<2,0,AP_TRN,AP_SAT>", [0, 0, 0.25, 0.5, 0.75]),
    ],
)
def test_declared_input_format_replaces_calibration(notation, expected):
    net = ModelBuilder()
    x = net.add_input([[-2, -0.375, 0.375, 0.625, 1.75]], "x")
    y = net.add_node("MatMul", x, net.add_quant(np.eye(5), 1, 2))
    design = bitkiln.build(net.to_model(y), inputs={"x": notation}, bits=16)
    assert design.predict(net.input_values).tolist() == [expected]
    if "AP_SAT" not in notation:
        with pytest.raises(bitkiln.Error, match="'x' saturated"):
            design.predict([[2.0] * 5])


def test_layer_norm_and_softmax_are_accurate_and_preserve_argmax():
    net = ModelBuilder()
    x = net.add_node(
        "LayerNormalization", net.add_input(net.draw_normal(300, 4, 8)), net.draw_normal(8), net.draw_normal(8)
    )
    attention = net.add_node("Softmax", net.add_node("MatMul", x, net.draw_normal(8, 4, scale=0.3)))
    y = net.add_node(
        "Softmax", net.add_node("Mul", net.add_node("Flatten", net.add_node("MatMul", attention, x)), 0.01)
    )
    design = net.build_and_compare(y, relative_tolerance=0.002, bits=18, data=net.save_data())
    assert np.mean(design.predict(net.input_values).argmax(1) == y.value.argmax(1)) > 0.97


@pytest.mark.parametrize(
    ("notation", "quantize_output"),
    [
        ("ap_fixed<6,3,AP_TRN,AP_SAT>", lambda y: np.clip(np.floor(y * 8), -32, 31) / 8),
        ("ap_fixed<6,3,AP_RND,AP_SAT_SYM>", lambda y: np.clip(np.floor(y * 8 + 0.5), -31, 31) / 8),
        ("ap_ufixed<5,2,AP_RND_CONV,AP_SAT,0>", lambda y: np.clip(np.rint(y * 8), 0, 31) / 8),
    ],
)
def test_declared_formats_need_no_data(notation, quantize_output):
    net = ModelBuilder()
    x, weights = np.rint(net.draw_normal(300, 6) * 4) / 4, net.draw_normal(6, 5)
    model = net.to_model(net.add_node("MatMul", net.add_input(x, "x"), weights, name="dense"))
    layers = {"dense": {"format": notation, "weight_format": "ap_fixed<7,3>"}}
    design = bitkiln.build(model, inputs={"x": "ap_fixed<8,6,AP_RND,AP_SAT>"}, layers=layers, tolerance=1)
    np.testing.assert_array_equal(design.predict(x), quantize_output(x @ (np.floor(weights * 16) / 16)))


def test_wrapping_layer_format_reports_overflow_as_saturation():
    net, y = create_regression_model()
    layers = {"*": {"format": "ap_fixed<16,5>"}, "first_map": {"format": "ap_fixed<16,1,AP_RND,AP_SAT>"}}
    design = net.build_and_compare(
        y, relative_tolerance=0.002, layers=layers, data=net.save_data(), board="zcu104", saturate=True
    )
    design.make("codegen")
    layers["second"] = {"format": "ap_fixed<16,3>"}
    with pytest.raises(bitkiln.Error, match="'second' saturated"):
        bitkiln.build(net.to_model(y), layers=layers, data=net.save_data(), tolerance=1).predict(net.input_values)


@pytest.mark.parametrize(
    ("layer_settings", "message"),
    [
        ({"format": "fixed<8,3>"}, "layers: 'second': .* is not a format"),
        ({"weight_format": "ap_fixed<8,1>"}, "node 'second'.* do not fit its `weight_format`"),
    ],
)
def test_invalid_layer_format_is_rejected(layer_settings, message):
    net, y = create_regression_model()
    with pytest.raises(bitkiln.Error, match=message):
        bitkiln.build(net.to_model(y), layers={"second": layer_settings}, data=net.save_data())
