"""Tests the headers, labels and index columns of CSV files and DataFrames, as pandas and numpy write them."""

import io
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest

import bitkiln
from bitkiln.cli import main
from bitkiln.importers.data import read_samples
from bitkiln.ir.network import Port
from support.models import ModelBuilder

FRAME = pd.DataFrame({"age": [30.0, 41.5, 7.0], "height": [1.75, 1.5, 1.25], "smokes": [True, False, True]})
VALUES = FRAME.to_numpy(np.float32)
WEIGHTS = np.float32([[1], [100], [10000]])


def read_csv(text, column_count):
    return read_samples(text.encode(), ".csv", [Port("input", (column_count,), "float32", 0)])


@pytest.mark.parametrize("column_count", [1, 2, 3])
@pytest.mark.parametrize("index", [False, True])
def test_default_header_is_not_parsed_as_a_sample(column_count, index):
    expected = VALUES[:, :column_count]
    actual = read_csv(pd.DataFrame(expected).to_csv(index=index), column_count).inputs[0]
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("text", ["0\n5\n6\n", "0,1\n1,0\n", "0,1\n0.84,0.54\n", "1,2,3\n0.5,1.5,2.5\n"])
def test_ambiguous_first_row_is_rejected(text):
    column_count = text.partition("\n")[0].count(",") + 1
    with pytest.raises(bitkiln.Error, match="line 1 may be a sample or the columns' numbers"):
        read_csv(text, column_count)
    header = ",".join("abc"[:column_count])
    assert len(read_csv(f"{header}\n{text}", column_count).inputs[0]) == text.count("\n")


LABELLED_FRAME = FRAME.assign(label=[3, 1, 3])
LABELLED_FILES = {
    "booleans": LABELLED_FRAME.to_csv(index=False),
    "dates as index": LABELLED_FRAME.set_index(pd.date_range("2026-01-01", periods=3)).to_csv(),
    "named index": LABELLED_FRAME.reset_index().to_csv(index=False),
    "index saved twice": pd.read_csv(io.StringIO(LABELLED_FRAME.to_csv())).to_csv(),
    "one-hot": pd.get_dummies(LABELLED_FRAME, columns=["label"]).to_csv(index=False),
    "one-hot reversed": pd.get_dummies(LABELLED_FRAME, columns=["label"]).iloc[:, [4, 3, 0, 1, 2]].to_csv(index=False),
    "savetxt": "# " + LABELLED_FRAME.astype(float).to_csv(index=False),
    "units": LABELLED_FRAME.to_csv(index=False).replace("label\n", "label\nyears,m,,\n"),
}


@pytest.mark.parametrize("name", LABELLED_FILES)
def test_label_and_index_columns_are_not_inputs(name):
    data = read_csv(LABELLED_FILES[name], 3)
    np.testing.assert_array_equal(data.inputs[0], VALUES)
    assert data.labels.tolist() == [3, 1, 3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("f1,f0\n1,2\n", "column 1 is 'f1', so their order is ambiguous"),
        ("1,0,label\n1,2,0\n", "column 1 is '1', so their order is ambiguous"),
        ("b,a,label\n1,2\n", "line 1 has 3 column names, but the rows have 2 values"),
        ("a,b\nNA,NA\n1,2\n", "line 2, column 1: 'NA' is not a number"),
        ("a;b\n1,5;1.234\n", "line 2: '1.234' may have a decimal point or a thousands separator"),
        ("a,b,label_0,label_1\n1,2,0,1\n3,4,1,1\n", "has neither for sample 1"),
        ("a,b\n1,2\n1e39,2\n", "sample 1 of input 'input' holds NaN, infinity or a value beyond float32's range"),
    ],
)
def test_conflicting_or_incomplete_tables_are_rejected(text, message):
    with pytest.raises(bitkiln.Error, match=message):
        read_csv(text, 2)


@pytest.fixture
def design():
    net = ModelBuilder()
    onnx.save(net.to_model(net.add_node("MatMul", net.add_input(VALUES), WEIGHTS)), "net.onnx")
    FRAME.astype(float).assign(label=0).to_csv("data.csv")
    Path("net.yaml").write_text("model: net.onnx\ndata: data.csv\n")
    return bitkiln.build("net.yaml")


def test_predict_matches_data_frame_columns_by_name(design):
    reordered = FRAME.astype(float)[["smokes", "age", "height"]]
    for frame in reordered, reordered.assign(name="text").rename(columns=str.upper), pd.DataFrame(VALUES):
        for engine in "csim", "reference":
            np.testing.assert_array_equal(design.predict(frame, engine), VALUES @ WEIGHTS)
    with pytest.raises(bitkiln.Error, match=r"column 'height' of the design's `data` is missing. Did you mean 'hight'"):
        design.predict(reordered.rename(columns={"height": "hight"}))


def test_predict_accepts_bool_and_nullable_columns(design):
    for samples in FRAME, FRAME.convert_dtypes(), FRAME.to_numpy():
        np.testing.assert_array_equal(design.predict(samples), VALUES @ WEIGHTS)
    for frame in FRAME.assign(age="30"), FRAME.convert_dtypes().shift():
        with pytest.raises(bitkiln.Error, match="not real numbers"):
            design.predict(frame)


def test_predict_command_matches_columns_by_name(design, capsys):
    FRAME.astype(float)[["smokes", "age", "height"]].to_csv("samples.csv", index=False)
    assert main(["predict", "net.yaml", "samples.csv", "-o", "y.npy"]) == 0
    np.testing.assert_array_equal(np.load("y.npy"), VALUES @ WEIGHTS)
    Path("samples.csv").write_text("smokes,age,weight\n1,2,3\n")
    assert main(["predict", "net.yaml", "samples.csv"]) == 1
    assert "column 'height' of the design's `data` is missing" in capsys.readouterr().err


def test_one_data_frame_supplies_several_inputs():
    net = ModelBuilder()
    output = net.add_node("Sub", net.add_input(VALUES[:, :1], "age"), net.add_input(VALUES[:, 1:2], "height"))
    np.testing.assert_array_equal(bitkiln.build(net.to_model(output)).predict(FRAME[["height", "age"]]), output.value)


def test_values_and_line_numbers_are_correct_across_chunks():
    """The dtype is promoted twice, and a comment in the middle of the file requires the row-by-row parser."""
    expected = np.repeat(np.float32([[7, 255], [-300, 2], [0.5, 70000]]), 100_000, axis=0)
    lines = [f"{a:g},{b:g}\n" for a, b in expected.tolist()]
    lines.insert(150_000, "# a comment\n")
    np.testing.assert_array_equal(read_csv("".join(lines), 2).inputs[0], expected)
    with pytest.raises(bitkiln.Error, match="line 300002, column 2: 'x' is not a number"):
        read_csv("".join([*lines, "1,x\n"]), 2)


@pytest.mark.parametrize("cell", ["0.123456", "0"])
def test_parsing_takes_less_memory_than_twice_the_file(cell):
    row = ",".join([cell] * 100) + "\n"
    content = row.encode() * (10_000_000 // len(row))
    tracemalloc.start()
    try:
        data = read_samples(content, ".csv", [Port("input", (100,), "float32", 0)])
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(data.inputs[0]) == content.count(b"\n")
    assert peak_bytes < 2 * len(content)
