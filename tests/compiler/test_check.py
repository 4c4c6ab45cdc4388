"""The build's check rejects inaccurate networks, and the settings that it suggests make them pass."""

import re

import numpy as np
import onnx
import pytest
import yaml

import bitkiln
from bitkiln.cli import main
from support.models import ModelBuilder


def get_build_error(model, **settings):
    with pytest.raises(bitkiln.Error) as failure:
        bitkiln.build(model, **settings)
    return str(failure.value)


def parse_settings(text):
    return {
        key: value for setting in re.findall(r"`(\w+: [^`]+)`", text) for key, value in yaml.safe_load(setting).items()
    }


def build_with_suggestions(model, message, **settings):
    """Build with each remedy in ``message``, and return the design that has the higher precision."""
    improvement, acceptance = map(parse_settings, message.split("To accept"))
    assert improvement and acceptance
    bitkiln.build(model, **settings | acceptance)
    return bitkiln.build(model, **settings | improvement)


def save_labelled_data(x, labels):
    np.savez("labelled.npz", x0=x, labels=labels)
    return "labelled.npz"


@pytest.mark.parametrize(("outlier", "rows"), [(88888, [17]), (-3e6, [599]), (88888, [5, 300, 301, 400])])
def test_outlier_rows_do_not_mask_errors(outlier, rows):
    builder = ModelBuilder()
    x = builder.draw_normal(600, 8)
    x[rows] = outlier
    y = builder.add_node("MatMul", builder.add_input(x), builder.draw_normal(8, 5), name="dense")
    settings = {"bits": 16, "data": builder.save_data()}
    message = get_build_error(builder.to_model(y), **settings)
    assert f"Row {rows[0]} of `data`" in message and "layer 'dense" in message
    if outlier > 0:
        design = build_with_suggestions(builder.to_model(y), message, **settings)
        assert np.mean(design.predict(x).argmax(1) == y.value.argmax(1)) > 0.99


@pytest.mark.parametrize("scales", [[2e4, 0.05], [30] * 199 + [0.001]])
def test_large_output_elements_do_not_mask_errors_in_small_ones(scales):
    builder = ModelBuilder()
    y = builder.add_node(
        "MatMul",
        builder.add_input(builder.draw_normal(200, 6)),
        builder.draw_normal(6, len(scales)) * scales,
        name="dense",
    )
    settings = {"bits": 16, "data": builder.save_data()}
    message = get_build_error(builder.to_model(y), **settings)
    assert f"element {len(scales) - 1} " in message and "layer 'dense'" in message
    error = build_with_suggestions(builder.to_model(y), message, **settings).predict(builder.input_values) - y.value
    assert np.abs(error[:, -1]).max() < 0.01 * np.ptp(y.value[:, -1])


def create_900_class_model():
    builder = ModelBuilder()
    return builder, builder.add_node(
        "Softmax",
        builder.add_node(
            "MatMul", builder.add_input(builder.draw_normal(300, 16)), builder.draw_normal(16, 900), name="dense"
        ),
    )


def test_top1_of_many_classes_is_compared():
    builder, y = create_900_class_model()
    settings = {"bits": 5, "data": builder.save_data(), "saturate": True, "tolerance": 0.5}
    message = get_build_error(builder.to_model(y), **settings)
    assert "top-1" in message and "layer 'dense" in message
    design = build_with_suggestions(builder.to_model(y), message, **settings)
    assert (
        design.report()["csim"]["agreement"]
        == np.mean(design.predict(builder.input_values).argmax(1) == y.value.argmax(1))
        > 0.95
    )


def test_top1_of_logits_is_compared_without_labels():
    """All classes share a large term, so each logit is within the tolerance although their order changes."""
    builder = ModelBuilder()
    y = builder.add_node(
        "MatMul",
        builder.add_input(builder.draw_normal(300, 8)),
        builder.draw_normal(8, 1) + builder.draw_normal(8, 10, scale=0.002),
    )
    settings = {"bits": 12, "data": builder.save_data()}
    message = get_build_error(builder.to_model(y), **settings)
    assert "top-1" in message and "spread" not in message
    build_with_suggestions(builder.to_model(y), message, **settings)
    assert bitkiln.build(builder.to_model(y), tolerance=0.02, **settings).report()["csim"]["agreement"] == 1


def test_budget_raises_the_minimum_agreement():
    builder, y = create_900_class_model()
    settings = {"bits": 9, "data": builder.save_data(), "tolerance": 0.5}
    assert 0.95 < bitkiln.build(builder.to_model(y), **settings).report()["csim"]["agreement"] < 0.99
    settings["budget"] = {"agreement": 0.99}
    build_with_suggestions(builder.to_model(y), get_build_error(builder.to_model(y), **settings), **settings)


def test_suggestion_includes_per_layer_bit_widths():
    builder = ModelBuilder()
    hidden = builder.add_node(
        "Tanh",
        builder.add_node(
            "MatMul", builder.add_input(builder.draw_normal(200, 5)), builder.draw_normal(5, 9), name="first"
        ),
    )
    model = builder.to_model(builder.add_node("MatMul", hidden, builder.draw_normal(9, 3), name="second"))
    settings = {"bits": 16, "layers": {"sec*": {"bits": 4}}, "data": builder.save_data()}
    message = get_build_error(model, **settings)
    assert "starts at layer 'second'" in message
    build_with_suggestions(model, message, **settings)


@pytest.mark.parametrize("first_negative_row", [0, 3000])
def test_nan_on_data_fails(first_negative_row):
    builder = ModelBuilder()
    x = np.abs(builder.draw_normal(3001, 3)) + 1
    x[first_negative_row:] *= -1
    y = builder.add_node(
        "MatMul", builder.add_node("Log", builder.add_input(x), name="logarithm"), builder.draw_normal(3, 2)
    )
    message = get_build_error(builder.to_model(y), data=builder.save_data())
    assert f"NaN on row {first_negative_row} of `data`; the first NaN is in layer 'logarithm'" in message


def test_model_with_nan_on_random_rows_requires_data():
    builder = ModelBuilder()
    y = builder.add_node("Sqrt", builder.add_node("Sub", builder.add_input(builder.draw_normal(9, 3) + 1e4), 9000.0))
    assert "Set `data`" in get_build_error(builder.to_model(y))
    builder.build_and_compare(y, relative_tolerance=1e-6, data=builder.save_data())


def create_late_overflow(notation):
    builder = ModelBuilder()
    x = builder.draw_normal(5000, 2) / 4
    x[4321:] += 6
    y = builder.add_node("MatMul", builder.add_input(x, "x"), np.float32([[1], [1]]), name="dense")
    return builder, y, {"layers": {"dense": {"format": notation}}, "data": builder.save_data()}


def test_all_of_data_is_checked_for_saturation():
    builder, y, settings = create_late_overflow("ap_fixed<16,3>")
    value = re.search(
        r"layer 'dense' saturated on row 4321: element 0 is ([\d.]+)", get_build_error(builder.to_model(y), **settings)
    )
    assert float(value[1]) == pytest.approx(y.value[4321, 0], abs=0.01)


@pytest.mark.parametrize("extra_settings", [{}, {"saturate": True}])
def test_clamping_in_late_rows_fails(extra_settings):
    builder, y, settings = create_late_overflow("ap_fixed<16,3>" if extra_settings else "ap_fixed<16,3,AP_RND,AP_SAT>")
    assert "2 more integer bits in the `format` of layer 'dense'" in get_build_error(
        builder.to_model(y), **settings, **extra_settings
    )
    bitkiln.build(builder.to_model(y), **settings | {"layers": {"dense": {"format": "ap_fixed<18,5>"}}})


def test_a_large_image_is_validated_on_many_rows():
    builder = ModelBuilder()
    x = builder.add_node(
        "Conv", builder.add_input(builder.draw_normal(20, 3, 224, 224)), builder.draw_normal(48, 3, 1, 1)
    )
    model = builder.to_model(builder.add_node("GlobalMaxPool", x))
    assert bitkiln.build(model, bits=16, data=builder.save_data()).report()["csim"]["rows"] == 20
    assert bitkiln.build(model).report()["csim"]["rows"] == 8


def test_binary_network_with_rounding_dependent_ties_fails():
    """Even sums of +-0.1 are exactly 0, but not in float32."""
    builder = ModelBuilder()
    x = builder.add_input(builder.draw_normal(200, 24))
    for index in range(4):
        weights = builder.add_node("BipolarQuant", builder.draw_normal(24, 24), 0.1)
        x = builder.add_node("MatMul", builder.add_node("BipolarQuant", x, 0.3), weights, name=f"dense{index}")
    message = get_build_error(builder.to_model(x), data=builder.save_data())
    assert re.search(r"top-1 agrees .* on only .* from layer 'dense0' on", message)
    design = bitkiln.build(builder.to_model(x), data=builder.save_data(), **parse_settings(message))
    assert design.report()["csim"]["agreement"] < 0.95


@pytest.mark.parametrize("output_type", ["logit", "probability", "regression", "index"])
def test_a_perfect_binary_classifier_scores_100_percent(output_type, capsys):
    builder = ModelBuilder()
    labels = builder.rng.integers(0, 2, 200)
    x = builder.add_input(labels[:, None] + builder.draw_normal(200, 1, scale=0.05))
    logit = builder.add_node("Mul", builder.add_node("Sub", x, 0.5), 0.6 if output_type == "probability" else 9.0)
    y = {
        "logit": logit,
        "probability": builder.add_node("Sigmoid", logit),
        "regression": builder.add_node("Mul", x, 1.01),
        "index": builder.add_node("ArgMax", builder.add_node("MatMul", logit, [[-1.0, 1.0]]), axis=1),
    }[output_type]
    assert (
        bitkiln.build(builder.to_model(y), data=save_labelled_data(x.value, labels)).report()["csim"]["accuracy"] == 1
    )
    onnx.save(builder.to_model(y), "net.onnx")
    assert main(["predict", "net.onnx", "labelled.npz", "-o", "y.npy"]) == 0
    assert "accuracy 100.0%" in capsys.readouterr().err
    assert "has the label 2" in get_build_error(builder.to_model(y), data=save_labelled_data(x.value, labels + 1))


def test_out_of_range_labels_are_rejected():
    builder = ModelBuilder()
    y = builder.add_node("MatMul", builder.add_input(builder.draw_normal(50, 4)), builder.draw_normal(4, 3))
    message = get_build_error(
        builder.to_model(y), data=save_labelled_data(builder.input_values[0], y.value.argmax(1) + 1)
    )
    assert "has the label 3" in message and "classes 0 to 2" in message


def test_summary_line_reports_the_largest_error():
    builder = ModelBuilder()
    y = builder.add_node("MatMul", builder.add_input(builder.draw_normal(100, 4)), builder.draw_normal(4, 1))
    design = bitkiln.build(builder.to_model(y), bits=12, data=builder.save_data())
    expected = np.abs(design.predict(builder.input_values) - y.value).max() / np.ptp(y.value)
    assert f"largest error {expected:.3%}" in design._repr_html_()
