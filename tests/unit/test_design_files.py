"""Finding a project's design files, and loading their designs and sweep variants."""

from pathlib import Path

import pytest

from bitkiln import Error
from bitkiln.config.design_files import find_design_files, list_project_inputs, load_design_spec, load_variants
from bitkiln.config.settings import Sweep


def write_configs(files):
    """Write ``files`` and an empty model to configs/, and return the project's design files."""
    Path("configs").mkdir()
    for name, text in {"net.onnx": "", **files}.items():
        Path("configs", name).write_text(text)
    return find_design_files(Path())


def test_hidden_and_temporary_files_are_ignored():
    names = ["a.yaml", "b:c.YML", ".hidden.yaml", "#autosave.yaml", "~lock.yaml", "notes.txt"]
    assert list(write_configs(dict.fromkeys(names, ""))) == ["a", "b_c"]


def test_duplicate_design_names_are_rejected():
    with pytest.raises(Error, match=r"configs/a\.yaml and configs/a\.yml both define design 'a'"):
        write_configs({"a.yaml": "", "a.yml": ""})


def test_variant_name_has_a_label_for_every_axis():
    axes = (
        "board: [icebreaker], bits: [8], target: [{fps: 1e3, clock_mhz: 24}], io: [parallel], dsps: [false], seed: [2]"
    )
    assert all(f"{axis}: [" in axes for axis in Sweep.__struct_fields__)
    files = write_configs({"net.yaml": f"model: net.onnx\nsweep: {{{axes}}}"})
    (variant,) = load_variants("net", files)
    assert variant.name == "net@icebreaker,8bits,1000fps+24mhz,parallel,no-dsps,seed2"


def test_variant_is_loaded_by_name():
    files = write_configs({"net.yaml": "model: net.onnx\nsweep: {bits: [8, 12]}"})
    assert load_design_spec("net@12bits", files).settings.bits == 12
    with pytest.raises(Error, match="'net' is neither a single design nor a sweep variant"):
        load_design_spec("net", files)


def test_variant_may_not_have_the_name_of_another_design():
    files = write_configs({"net.yaml": "model: net.onnx\nsweep: {bits: [8]}", "net@8bits.yaml": "model: net.onnx"})
    with pytest.raises(Error, match="variant 'net@8bits' has the same name as another design"):
        load_variants("net", files)


def test_project_inputs_include_invalid_design_files():
    write_configs({"invalid.yaml": "a: [", "net.yaml": "model: net.onnx\ndata: x.npy"})
    expected = {"invalid.yaml", "net.yaml", "net.onnx", "net.onnx.data", "x.npy"}
    assert {path.name for path in list_project_inputs(Path())} == expected
