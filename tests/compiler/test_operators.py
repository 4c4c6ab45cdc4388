"""Operators whose edge cases neither ONNX's backend tests nor the random graphs cover."""

import numpy as np
import pytest
from onnx import TensorProto

import bitkiln
from support.models import ModelBuilder


def test_where_ignores_nan_in_the_unselected_branch():
    net = ModelBuilder()
    x = net.add_input(net.draw_normal(9, 6))
    dynamic_selection = net.add_node(
        "Where", net.add_node("Greater", x, 0.0), net.add_node("Log", x), net.add_node("Sqrt", net.add_node("Neg", x))
    )
    constant_selection = net.add_node(
        "Where",
        np.arange(6) % 2 == 0,
        x,
        net.add_node("Log", net.add_node("Mul", net.add_node("Abs", x), np.float32([-1, 1] * 3))),
    )
    net.build_and_compare(dynamic_selection, constant_selection, relative_tolerance=1e-6)


@pytest.mark.parametrize("settings", [{}, {"bits": 16}])
def test_graph_network_masks_vertices_by_count(settings):
    net = ModelBuilder()
    x, vertex_count = (
        net.add_input(net.draw_normal(120, 7, 3)),
        net.add_input(net.rng.integers(0, 8, (120, 1)).astype(np.int32)),
    )
    vertex_mask = net.add_node(
        "Cast", net.add_node("Less", np.arange(7, dtype=np.int32), vertex_count), to=TensorProto.FLOAT
    )
    distance = net.add_node("Pow", net.add_node("MatMul", x, net.draw_normal(3, 4, scale=0.4)), 2.0)
    weights = net.add_node(
        "Mul", net.add_node("Unsqueeze", vertex_mask, [2]), net.add_node("Exp", net.add_node("Neg", distance))
    )
    aggregated = net.add_node("MatMul", net.add_node("Transpose", weights, perm=[0, 2, 1]), x)
    net.build_and_compare(
        net.add_node("ReduceMean", aggregated, [1], keepdims=0),
        relative_tolerance=5e-3 if settings else 1e-5,
        data=net.save_data(),
        **settings,
    )


def test_arg_max_breaks_ties_like_onnxruntime():
    net = ModelBuilder()
    x = net.add_quant(net.add_input(net.draw_normal(200, 5)), 1, 2)
    top_outputs = net.add_node("TopK", x, [1], output_count=2)
    net.build_and_compare(
        *top_outputs,
        net.add_node("ArgMax", x, axis=1, select_last_index=1),
        net.add_node("ArgMin", x, axis=1, keepdims=0),
    )


def test_average_pool_pads_with_the_zero_point():
    net = ModelBuilder()
    codes = net.add_node("QuantizeLinear", net.add_input(net.draw_normal(6, 3, 5, 4)), 0.125, np.uint8(99))
    x = net.add_node("DequantizeLinear", codes, 0.125, np.uint8(99))
    pools = [
        net.add_node("AveragePool", x, kernel_shape=[3, 2], pads=[2, 1, 0, 1], count_include_pad=n) for n in (0, 1)
    ]
    net.build_and_compare(*pools, relative_tolerance=1e-6)


def test_float_functions_are_bit_identical_in_cpp_and_numpy():
    op_types = (
        "Exp Log Tanh Erf Sigmoid Softplus Softsign Elu Mish Gelu HardSwish Sqrt Round Floor Ceil Sign Reciprocal"
    )
    net = ModelBuilder()
    x = net.add_input(
        np.concatenate([net.draw_normal(1, 500, scale=scale) for scale in (1e-41, 1e-3, 0.4, 3, 60, 1e9)])
    )
    outputs = [net.add_node(op_type, x) for op_type in op_types.split()] + [net.add_node("Gelu", x, approximate="tanh")]
    design = bitkiln.build(net.to_model(*outputs))
    for actual, reference, expected in zip(
        design.predict(net.input_values), design.predict(net.input_values, "reference"), outputs, strict=True
    ):
        np.testing.assert_array_equal(actual, reference, err_msg=expected.name)
        np.testing.assert_allclose(actual, expected.value, rtol=3e-6, atol=2e-6, err_msg=expected.name)


@pytest.mark.parametrize("settings", [{}, {"bits": 20}])
@pytest.mark.parametrize(
    ("op_type", "gate_count", "attributes"),
    [
        ("RNN", 1, {"direction": "reverse", "activations": ["LeakyRelu"], "activation_alpha": [0.2]}),
        ("GRU", 3, {"direction": "bidirectional", "linear_before_reset": 1}),
        ("GRU", 3, {"activations": ["HardSigmoid", "Softsign"], "activation_alpha": [0.3], "activation_beta": [0.4]}),
        ("LSTM", 4, {"direction": "bidirectional", "clip": 0.8}),
    ],
)
def test_recurrent_operators_match_onnxruntime(op_type, gate_count, attributes, settings):
    net, direction_count = ModelBuilder(), 2 if attributes.get("direction") == "bidirectional" else 1
    x, state = (
        net.add_node("Transpose", net.add_input(net.draw_normal(80, *shape)), perm=[1, 0, 2])
        for shape in ((5, 3), (direction_count, 4))
    )
    weights = [
        net.draw_normal(direction_count, *shape, scale=0.5)
        for shape in ((4 * gate_count, 3), (4 * gate_count, 4), (8 * gate_count,))
    ]
    sequence, *final_states = net.add_node(
        op_type, x, *weights, None, state, hidden_size=4, output_count=3 if op_type == "LSTM" else 2, **attributes
    )
    outputs = [
        net.add_node("Transpose", sequence, perm=[2, 0, 1, 3]),
        *(net.add_node("Transpose", y, perm=[1, 0, 2]) for y in final_states),
    ]
    net.build_and_compare(*outputs, relative_tolerance=2e-3 if settings else 1e-5, data=net.save_data(), **settings)


@pytest.mark.parametrize("settings", [{}, {"bits": 16}])
@pytest.mark.parametrize("masking", ["attribute", "add", "where", "large"])
def test_causal_attention_matches_onnxruntime(masking, settings):
    net, is_unmasked = ModelBuilder(opset=23), np.tri(5, dtype=bool)
    x = net.add_input(net.draw_normal(90, 5, 6))
    query, key, value = (
        net.add_node("Einsum", x, net.draw_normal(6, 2, 3, scale=0.4), equation="btc,chd->bhtd") for _ in "qkv"
    )
    scores = net.add_node("Einsum", query, key, equation="...qd,...kd->...qk")
    if masking == "attribute":
        y = net.add_node("Attention", query, key, value, is_causal=1)
    else:
        masked = (
            ("Add", scores, np.where(is_unmasked, 0, -np.inf)) if masking == "add" else ("Where", is_unmasked, scores)
        )
        fill = {"add": [], "where": [-np.inf], "large": [-1e9]}[masking]
        y = net.add_node("MatMul", net.add_node("Softmax", net.add_node(*masked, *fill)), value)
    net.build_and_compare(y, relative_tolerance=5e-3 if settings else 1e-5, data=net.save_data(), **settings)


def test_negative_infinity_outside_a_softmax_mask_is_rejected():
    net = ModelBuilder()
    y = net.add_node("Add", net.add_input(net.draw_normal(3, 2)), np.float32([0, -np.inf]), name="plus")
    with pytest.raises(bitkiln.Error, match="'plus' adds -inf"):
        bitkiln.build(net.to_model(y))


@pytest.mark.parametrize("settings", [{}, {"bits": 20}, {"bits": 20, "board": "ulx3s-85f"}])
@pytest.mark.parametrize(("p", "axis"), [(1, 1), (2, -1)])
def test_lp_normalization_matches_onnxruntime(p, axis, settings):
    net = ModelBuilder()
    samples = net.draw_normal(80, 4, 6)
    if not settings:  # no fixed-point format can represent the reciprocal of a zero norm
        samples[1] = 0
    y = net.add_node("LpNormalization", net.add_input(samples), p=p, axis=axis)
    net.build_and_compare(y, relative_tolerance=2e-3 if settings else 1e-6, data=net.save_data(), **settings)


@pytest.mark.parametrize("op_type", ["Add", "Sub", "Max", "Min"])
@pytest.mark.parametrize("scales", [(0.5, 0.125, 0.125), (0.3, 0.11, 0.0007), ([0.5, 0.3], 0.125, [1e-9, 0.1])])
def test_chained_binary_keeps_an_operand_with_a_much_smaller_scale(op_type, scales):
    net = ModelBuilder()
    x, y, z = (net.add_quant(net.add_input(net.draw_normal(96, 2)), np.float32(scale), 4) for scale in scales)
    net.build_and_compare(net.add_node(op_type, net.add_node("Add", x, y), z), relative_tolerance=1e-6)


def test_add_keeps_a_wide_operand_with_a_much_smaller_scale():
    net = ModelBuilder()
    coarse = net.add_quant(net.add_input(net.draw_normal(96, 2)), 1.0, 2)
    fine = net.add_quant(net.add_input(net.draw_normal(96, 2, scale=0.05)), 1e-8, 24)
    net.build_and_compare(net.add_node("Add", coarse, fine), relative_tolerance=1e-6)


def build_sum_of_formats(coarse_format, fine_format):
    """Return the design of ``x + x / 64`` with declared formats for both terms, its inputs and its expected outputs."""
    net = ModelBuilder()
    x = net.add_input(np.arange(-8.0, 8.0).reshape(8, 2), "x")
    coarse = net.add_node("MatMul", x, np.eye(2), name="coarse")
    fine = net.add_node("MatMul", x, np.eye(2) / 64, name="fine")
    # Without the ReLUs, Add would read the integer accumulators, and the terms would have no formats.
    y = net.add_node("Add", net.add_node("Relu", coarse), net.add_node("Relu", fine), name="sum")
    formats = {"coarse": coarse_format, "fine": fine_format, "sum": "ap_fixed<16,6>"}
    layers = {name: {"format": notation} for name, notation in formats.items()}
    design = bitkiln.build(net.to_model(y), inputs={"x": "ap_int<4>"}, layers=layers, tolerance=1)
    return design, x.value, y.value


@pytest.mark.parametrize("fine_format", ["ap_fixed<4,-2>", "ap_fixed<32,2>"])
def test_add_aligns_declared_formats_exactly(fine_format):
    design, x, expected = build_sum_of_formats("ap_int<4>", fine_format)
    for engine in ("csim", "reference"):
        np.testing.assert_array_equal(design.predict(x, engine), expected)


def test_add_rejects_declared_formats_that_cannot_be_aligned():
    with pytest.raises(bitkiln.Error, match=r"'sum'.* differ by 31 fractional bits"):
        build_sum_of_formats("ap_int<4>", "ap_fixed<32,1>")
