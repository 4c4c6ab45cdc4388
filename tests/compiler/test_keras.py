"""Compares models that Keras 2, Keras 3 and QKeras saved with the results of their own `predict`."""

import json
import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

import bitkiln
from support.keras_models import MODELS
from support.models import to_list

pytestmark = pytest.mark.slow
SUFFIXES = ("keras", "h5", "json")


def load_samples(stem):
    """Return the list of inputs and the list of Keras's outputs that were saved with the model at ``stem``."""
    with np.load(f"{stem}.npz") as arrays:
        return [[arrays[key] for key in arrays if key.startswith(prefix)] for prefix in ("x", "y")]


def build_design(stem, suffix, **settings):
    """Return the design for the model at ``stem`` in the file format ``suffix``."""
    return bitkiln.build(f"{stem}.{suffix}", weights=f"{stem}.weights.h5" if suffix == "json" else None, **settings)


def assert_outputs_close(actual_outputs, expected_outputs, relative_tolerance):
    """Assert that each output's error is at most ``relative_tolerance`` times its largest expected magnitude."""
    for actual, expected in zip(to_list(actual_outputs), expected_outputs, strict=True):
        tolerance = relative_tolerance * np.abs(expected).max()
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, strict=True)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("version", "name"), [(version, name) for version in MODELS for name in [*MODELS[version], "sequential"]]
)
def test_predictions_match_keras(get_keras_directory, version, name, suffix):
    stem = get_keras_directory(version) / name
    x, y = load_samples(stem)
    assert_outputs_close(build_design(stem, suffix).predict(x), y, 0 if name.startswith("qkeras") else 1e-5)


@pytest.mark.parametrize("name", ["garnet", "garnet_stack"])
def test_garnet_matches_at_any_batch_size(get_keras_directory, name):
    stem = get_keras_directory(2) / name
    design, (x, y) = build_design(stem, "h5"), load_samples(stem)
    assert [(len(array), array.shape[1:], array.dtype) for array in x] == [(1000, (16, 3), "f4"), (1000, (1,), "u2")]
    for batch_size in 1, 2, 3, 1000:
        actual = design.predict([array[:batch_size] for array in x])
        assert_outputs_close(actual, [array[:batch_size] for array in y], 1e-4)


@pytest.mark.parametrize(("engine", "io"), [("hls", "stream"), ("hls", "parallel"), ("rtl", "stream")])
@pytest.mark.parametrize("name", ["pools_1d", "pools_2d"])
def test_same_padded_pools_match_on_an_fpga(get_keras_directory, name, engine, io):
    stem = get_keras_directory(3) / name
    x, y = load_samples(stem)
    np.save("data.npy", x[0])
    design = build_design(stem, "keras", data="data.npy", board="zcu104", io=io)
    assert_outputs_close(design.predict(x), y, 1e-3)
    assert_outputs_close(design.predict(x[0][:4], engine), design.predict(x[0][:4]), 0)


@pytest.mark.parametrize(("version", "name"), [(2, "qkeras_cnn"), (2, "garnet"), (3, "recurrent"), (3, "attention")])
def test_predictions_match_on_an_fpga(get_keras_directory, version, name):
    stem = get_keras_directory(version) / name
    x, y = load_samples(stem)
    np.savez("data.npz", **{f"x{index}": array for index, array in enumerate(x)})
    design = build_design(stem, "h5", data="data.npz", board="alveo-u250")
    assert_outputs_close(design.predict(x), y, 0 if name.startswith("qkeras") else 0.02)
    small_batch = [array[:3] for array in x]
    assert_outputs_close(design.predict(small_batch, "hls"), to_list(design.predict(small_batch)), 0)


@pytest.mark.parametrize("version", MODELS)
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_lambda_layer_is_rejected_by_name(get_keras_directory, version, suffix):
    stem = get_keras_directory(version) / "lambda"
    with pytest.raises(bitkiln.Error, match=r"layer 'plus_one' \(Lambda\): the layer contains Python code"):
        build_design(stem, suffix)
    x, (y,) = load_samples(stem)
    assert_outputs_close(build_design(stem, suffix, outputs=["before"]).predict(x), [y - 1], 1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"activation": "__import__('os').mkdir('executed')"}, "activation=.* is not supported"),
        ({"activation": "quantized_bits(__import__('os').mkdir('executed'))"}, "activation=.* is not supported"),
        ({"activation": "quantized_bits(4, alpha='auto')"}, "would depend on the other samples in the batch"),
        ({"lora_alpha": 4}, "lora_alpha=4 is not supported"),
        ({"units": 9}, r"expected weights of shape \(4, 9\), but the file has weights of shape \(4, 8\)"),
        ({"use_bias": False}, "has more weights"),
        ({"dtype": "float16"}, "Save the model in float32"),
    ],
)
def test_unsupported_configuration_is_rejected(get_keras_directory, overrides, message):
    stem = get_keras_directory(3) / "sequential"
    model = json.loads(Path(f"{stem}.json").read_text())
    model["config"]["layers"][1]["config"] |= overrides
    Path("model.json").write_text("\ufeff" + json.dumps(model, indent=1), newline="\r\n")
    with pytest.raises(bitkiln.Error, match=rf"model\.json: layer 'fc1' \(Dense\): .*{message}"):
        bitkiln.build("model.json", weights=f"{stem}.weights.h5")
    assert not Path("executed").exists()


def test_incomplete_model_files_are_rejected(get_keras_directory):
    stem = get_keras_directory(3) / "sequential"
    for suffix in SUFFIXES:
        Path(f"truncated.{suffix}").write_bytes(Path(f"{stem}.{suffix}").read_bytes()[:-900])
    with zipfile.ZipFile("torch.pt", "w") as archive:
        archive.writestr("data.pkl", "")
    with h5py.File(shutil.copy(f"{stem}.h5", "linked.h5"), "r+") as file:
        del file["model_weights/fc1"]
        file["model_weights/fc1"] = h5py.ExternalLink(f"{stem}.h5", "model_weights/fc1")
    expected_messages = {
        **{f"truncated.{suffix}": "truncated or corrupt" for suffix in SUFFIXES},
        f"{stem}.json": "Set `weights`",
        f"{stem}.weights.h5": "only weights",
        "torch.pt": "export it to ONNX",
        "linked.h5": "is a link",
    }
    for path, message in expected_messages.items():
        with pytest.raises(bitkiln.Error, match=message):
            bitkiln.build(path)
