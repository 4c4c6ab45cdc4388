"""Tests the Keras importer on files that are written with h5py, so Keras need not be installed."""

import io
import json

import h5py
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from bitkiln import Error
from bitkiln.importers.keras.convert import convert_keras_model
from bitkiln.importers.keras.quantizers import parse_function_spec


def create_layer(name, class_name, input_names, **config):
    """Return a layer that is called once on the layers ``input_names``, as Keras 2 serializes it."""
    inbound_nodes = [[[input_name, 0, 0, {}] for input_name in input_names]] if input_names else []
    config |= {"name": name, "trainable": True}
    return {"name": name, "class_name": class_name, "config": config, "inbound_nodes": inbound_nodes}


def convert_layers(*layers, weights=None):
    """Convert a model from the input "x" to the layer "y". ``weights`` has a list of arrays for each layer name."""
    input_layer = create_layer("x", "InputLayer", [], batch_input_shape=[None, 3])
    config = {"layers": [input_layer, *layers], "input_layers": [["x", 0, 0]], "output_layers": [["y", 0, 0]]}
    content = io.BytesIO()
    with h5py.File(content, "w") as file:
        file.attrs["model_config"] = json.dumps({"class_name": "Functional", "config": config})
        file.attrs["keras_version"] = "2.15.0"
        file.attrs["layer_names"] = [layer["name"] for layer in layers]
        for layer_name, arrays in (weights or {}).items():
            group = file.create_group(layer_name)
            group.attrs["weight_names"] = [str(index) for index in range(len(arrays))]
            group.update({str(index): array for index, array in enumerate(arrays)})
    return convert_keras_model(content.getvalue(), None, [])


def test_dense_layer_matches_numpy_and_names_its_nodes():
    rng = np.random.default_rng(0)
    x, kernel, bias = (rng.standard_normal(shape, np.float32) for shape in ((5, 3), (3, 2), 2))
    model = convert_layers(create_layer("y", "Dense", ["x"], units=2, activation="relu"), weights={"y": [kernel, bias]})
    assert [node.name for node in model.graph.node] == ["y", "y_add", "y_relu", "y_output"]
    (actual,) = ReferenceEvaluator(model).run(["y"], {"x": x})
    np.testing.assert_allclose(actual, np.maximum(x @ kernel + bias, 0), rtol=1e-6)


def test_live_layers_are_converted_once_in_topological_order():
    model = convert_layers(
        create_layer("y", "Add", ["second", "first"]),
        create_layer("second", "ReLU", ["first"]),
        create_layer("unused", "Lambda", ["x"]),
        create_layer("first", "ReLU", ["x"]),
    )
    assert [node.name for node in model.graph.node if node.op_type != "Identity"] == ["first", "second", "y"]


def test_cycle_is_rejected():
    layers = create_layer("y", "ReLU", ["a"]), create_layer("a", "Add", ["x", "b"]), create_layer("b", "ReLU", ["a"])
    with pytest.raises(Error, match="layer 'a' depends on itself"):
        convert_layers(*layers)


def test_unknown_key_is_accepted_only_if_disabled():
    convert_layers(create_layer("y", "ReLU", ["x"], new_flag=False, new_option=None))
    with pytest.raises(Error, match=r"layer 'y' \(ReLU\): new_option=0 is not supported"):
        convert_layers(create_layer("y", "ReLU", ["x"], new_option=0))


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("relu", ("relu", [], {})),
        (" quantized_bits(4, 0, alpha='auto')", ("quantized_bits", [4, 0], {"alpha": "auto"})),
        ("quantized_bits(len('code'))", ("quantized_bits(len('code'))", [], {})),
        ({"class_name": "function", "config": "gelu"}, ("gelu", [], {})),
        ({"class_name": "binary", "config": {"use_01": True}}, ("binary", [], {"use_01": True})),
    ],
)
def test_function_spec_accepts_only_literal_arguments(spec, expected):
    assert parse_function_spec(spec) == expected
