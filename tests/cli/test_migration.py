"""`bitkiln init` on other tools' configurations, and the commands in the migration guides."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import yaml

import bitkiln
from bitkiln.cli import main
from bitkiln.commands.migrate.translation import Translation
from bitkiln.config.board import load_board
from support.models import create_mlp
from support.projects import extract_doc_examples, run_shell
from support.tflite_models import TfliteModelBuilder, build_small_network

HLS4ML_CONFIG = """
Backend: Vitis
ClockPeriod: 4
IOType: io_stream
Part: xczu7ev-ffvc1156-2-e
KerasModel: !keras_model 'missing/sequential.keras'
InputShapes: {x: !!python/tuple [4]}
HLSConfig:
  Model: {Precision: 'fixed<18,6>', ReuseFactor: 4, Strategy: Resource, BramFactor: 1000}
  LayerType:
    Dense: {ReuseFactor: 2}
  LayerName:
    x: {Precision: {result: 'ap_fixed<14,4,AP_RND,AP_SAT>'}}
    FC1: {Precision: {weight: 'ap_fixed<12,2>', bias: 'ap_fixed<8,2>', result: 'ap_fixed<20,8>'}, ReuseFactor: 8}
    fc1_relu: {Precision: 'ufixed<14,3,RND_CONV,SAT,0>'}
    fc2_tanh: {Precision: {result: 'ap_fixed<15,1,AP_RND,AP_SAT>'}, TableSize: 512}
"""


def run_guide(page):
    """Run the commands of a migration guide, and return their output and the design that they create."""
    (commands,) = extract_doc_examples(page, "sh")
    return run_shell(commands), yaml.safe_load(Path("configs/net.yaml").read_text())


@pytest.fixture
def keras_outputs(get_keras_directory):
    """The outputs of a Keras model, whose files and samples are copied to the working directory."""
    for suffix in "keras", "json", "weights.h5":
        shutil.copy(get_keras_directory(3) / f"sequential.{suffix}", ".")
    with np.load(get_keras_directory(3) / "sequential.npz") as saved:
        np.save("samples.npy", saved["x0"])
        return saved["y0"]


@pytest.mark.slow
def test_hls4ml_guide_translates_formats_and_reuse_factors(keras_outputs):
    Path("hls4ml_config.yml").write_text(HLS4ML_CONFIG)
    output, design = run_guide("from-hls4ml")
    assert design == {
        "model": "../sequential.keras",
        "data": "../samples.npy",
        "board": "zcu104",
        "target": {"clock_mhz": 250, "fps": 31_250_000},
        "inputs": {"x": "ap_fixed<14,4,AP_RND,AP_SAT>"},
        "layers": {
            "*": {"format": "ap_fixed<18,6>", "weight_format": "ap_fixed<18,6>"},
            "fc1": {
                "format": "ap_ufixed<14,3,AP_RND_CONV,AP_SAT,0>",
                "weight_format": "ap_fixed<12,2>",
                "pe": 1,
                "simd": 4,
            },
            "fc2": {"pe": 3, "simd": 8},
            "fc2_map": {"format": "ap_fixed<15,1,AP_RND,AP_SAT>"},
            "out": {"pe": 3, "simd": 3},
        },
    }
    for untranslated in (
        "Precision.bias of fc1",
        "Precision.result of fc1",
        "TableSize of fc2_tanh",
        "BramFactor",
        "Backend",
    ):
        assert untranslated in output
    np.testing.assert_allclose(np.load("outputs.npy"), keras_outputs, atol=2e-3)
    np.testing.assert_array_equal(np.load("from_hls.npy"), np.load("outputs.npy"))


@pytest.mark.slow
def test_hls4ml_defaults_need_no_calibration_data(keras_outputs):
    Path("old.yml").write_text(
        "KerasJson: sequential.json\nKerasH5: sequential.weights.h5\nXilinxPart: xcku115-flvb2104-2-i"
    )
    assert main(["init", "old.yml"]) == 0
    design = bitkiln.build("configs/sequential.yaml", saturate=True, tolerance=0.05)
    design.make("codegen")
    assert design.report()["codegen"]["estimate"]["interval_cycles"] == 1
    assert "family: xcu," in Path("configs/boards/xcku115-flvb2104-2-i.yaml").read_text()
    np.testing.assert_allclose(design.predict(np.load("samples.npy")), keras_outputs, atol=0.01)


def write_finn_project(folding, **build):
    """Write a FINN project to the working directory, and return its model's outputs for input.npy."""
    builder, output = create_mlp()
    onnx.save(builder.to_model(output), "model.onnx")
    np.save("input.npy", builder.input_values[0])
    build = {"board": "Pynq-Z2", "synth_clk_period_ns": 10.0, "folding_config_file": "folding_config.json", **build}
    Path("dataflow_build_config.json").write_text(json.dumps(build, indent="\t"))
    Path("folding_config.json").write_text(json.dumps({"Defaults": {}, **folding}))
    return output.value


def test_finn_guide_translates_folding():
    folding = {"Thresholding_rtl_0": {"PE": 2}, "MVAU_hls_0": {"PE": 2, "SIMD": 6, "ram_style": "block"}}
    folding |= {"MVAU_rtl_0": {"PE": 3, "SIMD": 2}, "MVAU_hls_1": {"PE": 1, "SIMD": 5}}
    expected = write_finn_project(folding, target_fps=10**8, mvau_wwidth_max=36)
    output, design = run_guide("from-finn")
    assert design == {
        "model": "../model.onnx",
        "board": "pynq-z2",
        "target": {"clock_mhz": 100, "fps": 12_500_000},
        "layers": {"fc1": {"pe": 2, "simd": 6}, "fc2": {"pe": 3, "simd": 2}, "fc3": {"pe": 1, "simd": 6}},
    }
    for untranslated in (
        "Thresholding_rtl_0",
        "ram_style",
        "mvau_wwidth_max",
        "SIMD 5 of MVAU_hls_1",
        "target_fps 100000000",
    ):
        assert untranslated in output
    np.testing.assert_array_equal(np.load("outputs.npy"), expected)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        ({"synth_clk_period_ns": "fast"}, "wrong type"),
        ({"folding_config_file": "missing.json"}, "cannot read"),
        ({"board": None, "fpga_part": "xc7z020; exit"}, "device.part"),
    ],
)
def test_invalid_configuration_writes_no_files(build, message, capsys):
    write_finn_project({}, **build)
    assert main(["init", "dataflow_build_config.json"]) == 1
    assert message in capsys.readouterr().err and not Path("configs").exists()


@pytest.mark.parametrize(("finn_board", "options"), [("Pynq-Z2", ["--board", "mps2-an386"]), (None, [])])
def test_a_migration_without_an_fpga_builds(finn_board, options, capsys):
    expected = write_finn_project({f"MVAU_hls_{index}": {"PE": 2, "SIMD": 2} for index in range(3)}, board=finn_board)
    assert main(["init", "dataflow_build_config.json", *options]) == 0
    assert "layers.fc1.pe: 2" in capsys.readouterr().out
    np.testing.assert_array_equal(bitkiln.build("configs/model.yaml").predict(np.load("input.npy")), expected)


@pytest.mark.parametrize("board", [None, "mps2-an386", "icebreaker"])
def test_translated_settings_are_restricted_to_the_board(board):
    settings = {"target": {"fps": 10}, "layers": {"fc1": {"pe": 2, "bits": 8}, "fc2": {"simd": 3}}}
    translation = Translation({}, False, dict(settings))
    translation.restrict_to_board(board and load_board(board, Path("boards")))
    if board == "icebreaker":
        assert (translation.settings, translation.notes) == (settings, [])
    else:
        assert translation.settings == {"layers": {"fc1": {"bits": 8}}}
        assert translation.notes == [
            'target: {"fps":10}, layers.fc1.pe: 2, layers.fc2.simd: 3: these need an FPGA as `board`.'
        ]


def test_tflite_micro_guide_builds_a_library():
    builder = TfliteModelBuilder()
    shutil.move(builder.save_model(build_small_network(builder)), "model.tflite")
    np.save("samples.npy", builder.samples[0])
    run_guide("from-tflite-micro")
    np.testing.assert_array_equal(np.load("outputs.npy"), bitkiln.build("model.tflite").predict(builder.samples))
    assert "NET_INPUT0_ZERO_POINT" in Path("artifacts/net/firmware/library/src/net.h").read_text()
