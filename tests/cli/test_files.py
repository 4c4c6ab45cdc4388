"""Parses design and data files in common dialects, and runs the `bitkiln` command."""

import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import bitkiln
from bitkiln.cli import main
from bitkiln.config.settings import read_design
from bitkiln.importers.data import read_samples
from bitkiln.ir.network import Port
from support.models import create_mlp, create_mlp_model
from support.projects import CHECKOUT

PORTS = [Port("x", (2,), "float32", 0)]
ROWS = [[1.5, -2], [30, 0.25]]


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2\n30,0.25",
        "\ufeff1.5,-2\r\n3e1,0.25\r\n\r\n",
        "width,height\n1.5, -2\n30, .25\n",
        "My samples\n\na;b\n1,5;-2\n30;0,25\n",
        'a,b\n"1,5","-2"\n"30","0,25"\n',
        "1.5\t-2\t\n30\t0.25\t\n",
        "# from savetxt\n1.5 -2\n30 0.25\n",
        ",0,1\n0,1.5,-2\n1,30,0.25\n",
        "Label,a,b\n7,1.5,-2\n8,30,0.25\n",
    ],
)
def test_csv_dialects_are_parsed(text):
    data = read_samples(text.encode(), ".csv", PORTS)
    assert data.inputs[0].tolist() == ROWS
    if "Label" in text:
        assert data.labels.tolist() == [7, 8]
    else:
        assert data.labels is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2\n3,x4\n", "line 2, column 2: 'x4' is not a number"),
        ("1,2O\n3,4\n", "line 1, column 2"),
        ("1,2\n3,\n5,6\n", "line 2, column 2: '' is not"),
        ("1,2\n3,4,5\n", "line 2 has 3 values"),
        ("1,2,3\n", "name it `label`"),
        ("1,234;5\n", "decimal comma or a thousands separator"),
        ("1,2\n#N/A,4\n", "line 2, column 1"),
        ("0,1,2\n5,6,7\n", "a sample or the columns' numbers"),
        ("1,nan\n", "holds NaN"),
        ("", "no rows"),
    ],
)
def test_invalid_csv_is_rejected(text, message):
    with pytest.raises(bitkiln.Error, match=message):
        read_samples(text.encode(), ".csv", PORTS)


@pytest.mark.parametrize(
    "text",
    [
        "1,2,3\n",
        "a,b,c\n1,2,3\n",
        "hits_0,hits_1,count\n1,2,3\n",
        "Count,hits[0],label,hits[1]\n3,1,0,2\n",
        "hits10,count,hits9\n2,3,1\n",
    ],
)
def test_csv_header_maps_columns_to_inputs(text):
    ports = [Port("hits", (2,), "float32", 0), Port("count", (1,), "float32", 1)]
    assert [x.tolist() for x in read_samples(text.encode(), ".csv", ports).inputs] == [[[1, 2]], [[3]]]
    with pytest.raises(bitkiln.Error, match="column 'count' is at a position that belongs to input 'hits'"):
        read_samples(b"count,left,right\n3,1,2\n", ".csv", ports)


def encode_npz(**arrays):
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def test_npz_arrays_are_matched_and_validated():
    for content in (
        encode_npz(x=ROWS),
        encode_npz(X0=ROWS, y0=[1, 2]),
        encode_npz(anything=np.reshape(ROWS, (2, 1, 2)), labels=[[0, 1], [1, 0]]),
    ):
        data = read_samples(content, ".npz", PORTS)
        assert data.inputs[0].tolist() == ROWS
    assert data.labels.tolist() == [1, 0]
    for content, message in [
        (encode_npz(a=ROWS, b=ROWS), "no array for input 'x'"),
        (encode_npz(x=np.array([None, 1])), "not a valid NumPy file"),
        (encode_npz(x=ROWS)[:-9], "not a valid NumPy file"),
        (encode_npz(x=np.ones((2, 3))), r"have shape \(2, 3\)"),
        (encode_npz(x=ROWS, labels=[1]), "each of the 2 samples"),
    ]:
        with pytest.raises(bitkiln.Error, match=message):
            read_samples(content, ".npz", PORTS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_design_file_encodings_are_decoded(encoding):
    Path("modèle.onnx").touch()
    Path("net.yaml").write_text(
        "model: modèle.onnx\r\nboard: ULX3S-85F\r\ntarget: {fps: 1e5}\r\nlayers:\r\n  0: {pe: 2}\r\n", encoding
    )
    spec = read_design(Path("net.yaml"))
    assert (spec.settings.target.fps, list(spec.settings.layers), spec.board.pins.clock) == (
        100_000,
        ["0"],
        "G2",
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: a\nbits: 8\nbits: 9\n", "net.yaml: line 3: duplicate key 'bits'"),
        ("model: a\n\tbits: 8\n", "line 2: this is not valid YAML"),
        ("- model\n", "expected lines of the form"),
        ("", "missing required field `model`"),
        ("model: a\nio: Stream\n", "io: 'Stream' is not one of parallel, stream"),
        ("Model: a\n", "Did you mean 'model'"),
    ],
)
def test_invalid_design_files_are_rejected(text, message):
    Path("net.yaml").write_text(text)
    with pytest.raises(bitkiln.Error, match=message):
        read_design(Path("net.yaml"))


@pytest.mark.parametrize("name", sorted(path.stem for path in CHECKOUT.glob("configs/boards/*.yaml")))
def test_codegen_succeeds_for_every_built_in_board(name):
    builder, output = create_mlp()
    sources = bitkiln.build(builder.to_model(output), board=name).make("codegen")
    assert any({"verilog", "firmware"} & set(path.parts[-5:]) for path in sources)


def test_pin_name_with_constraint_syntax_is_rejected(project):
    project.write_board("odd", like="ulx3s-85f", pins={"tx": 'L4"; BLOCK'})
    project.write_design("net", create_mlp_model(), board="odd")
    with pytest.raises(bitkiln.Error, match=r"board file odd\.yaml: pins\.tx"):
        bitkiln.build("configs/net.yaml")


def test_init_creates_a_project_that_predicts(capsysbinary):
    builder, output = create_mlp()
    onnx.save(builder.to_model(output), "my: net.onnx")
    np.save("x.npy", builder.input_values[0])
    assert main(["init", "my: net.onnx", "--name", "net", "--data", "x.npy"]) == 0
    subprocess.run([sys.executable, "-m", "doit"], check=True)
    capsysbinary.readouterr()
    assert main(["predict", "net", "x.npy"]) == 0
    np.testing.assert_array_equal(np.loadtxt(io.BytesIO(capsysbinary.readouterr().out), delimiter=","), output.value)
    assert main(["predict", "configs/net.yaml", "x.npy", "-o", "y.npy", "--engine", "reference"]) == 0
    np.testing.assert_array_equal(np.load("y.npy"), output.value)

    np.save("narrow.npy", builder.input_values[0][:, 1:])
    for arguments, message in [
        (["init", "my: net.onnx", "--name", "net"], "already exists"),
        (["init", "x.npy"], "not a valid ONNX, TFLite or Keras model"),
        (["predict", "net", "narrow.npy", "-o", "y.npy"], "but the model takes (samples, 12)"),
        (["predict", "gone", "x.npy"], "there is no design"),
    ]:
        assert main(arguments) == 1
        (line,) = capsysbinary.readouterr().err.decode().splitlines()
        assert message in line
    np.testing.assert_array_equal(np.load("y.npy"), output.value)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_builds_outside_the_checkout(source, tmp_path):
    def run_command(*command, **options):
        subprocess.run(list(map(str, command)), check=True, **options)

    checkout_copy, bin_directory = tmp_path / "copy", tmp_path / "a venv/bin"
    project_directory = tmp_path / "my project"
    file_names = subprocess.check_output(
        ["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=CHECKOUT, text=True
    )
    for name in (name for name in file_names.split("\0") if (CHECKOUT / name).is_file()):
        (checkout_copy / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout_copy / name).write_bytes((CHECKOUT / name).read_bytes())
    if source == "wheel":
        run_command(sys.executable, "-m", "build", "--wheel", checkout_copy)
        url = next((checkout_copy / "dist").glob("*.whl")).as_uri()
    else:
        run_command(
            "sh",
            "-c",
            "git init -q && git add . && git -c user.name=test -c user.email=test@example.invalid commit -qm copy",
            cwd=checkout_copy,
        )
        url = f"git+file://localhost{checkout_copy}"
    run_command(sys.executable, "-m", "venv", bin_directory.parent)
    run_command(
        bin_directory / "pip",
        "install",
        "--quiet",
        "--constraint",
        CHECKOUT / "constraints.txt",
        f"bitkiln[fpga,firmware] @ {url}",
    )
    project_directory.mkdir()
    options = {
        "cwd": project_directory,
        "env": {name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
    }
    for name, board in (("chip", "icebreaker"), ("mcu", "mps2-an386")):
        run_command(
            bin_directory / "bitkiln",
            "init",
            CHECKOUT / "configs/digits/digits.onnx",
            "--name",
            name,
            "--board",
            board,
            **options,
        )
    run_command(bin_directory / "doit", **options)
    assert (project_directory / "artifacts/chip/bitfile/chip.bin").exists()
    assert (project_directory / "artifacts/mcu/firmware/mcu.hex").exists()
