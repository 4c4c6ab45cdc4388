"""Tests array serialization, the array utilities and strided copies."""

import numpy as np
import pytest

from bitkiln.ir.arrays import find_first_true, find_shortest_period, list_divisors, write_arrays
from bitkiln.ir.artifacts import DATASET, LAYER
from bitkiln.ir.dataset import Dataset, read_dataset
from bitkiln.ir.layers import read_layer
from bitkiln.ir.strided_copy import infer_strided_copy


def test_arrays_round_trip_under_a_prefix():
    expected = [np.arange(3, dtype=np.int8), np.arange(6.0).reshape(2, 3).T, np.zeros((0, 2), np.float32)]
    files = write_arrays(DATASET, Dataset(expected, None), "import/")
    for actual, array in zip(read_dataset(files, "import/").inputs, expected, strict=True):
        np.testing.assert_array_equal(actual, array, strict=True)
    assert read_dataset(files) is None


def test_structure_file_is_independent_of_values():
    first, second = (write_arrays(DATASET, Dataset([np.full(3, value)], None)) for value in (1, 2))
    assert first[DATASET.structure.name] == second[DATASET.structure.name]
    del first[DATASET.values.name]
    assert read_dataset(first).inputs[0].tolist() == [0, 0, 0]


def test_layer_with_released_json_keys_is_readable():
    tensor = '{"size":2,"type":{"type":"Integer","lo":0,"hi":3}}'
    array = '{"dtype":"int32","shape":[1,2],"offset":0}'
    primitive = f'{{"type":"Rearrange","moves":[{{"source":0,"starts":{array},"loops":[[2,1,1]]}}],"fill":null}}'
    structure = (
        f'{{"primitive":{primitive},"inputs":[{tensor}],"output":{tensor},"activation":{{"type":"Chain","ops":[]}},'
        '"calibrated":true,"interpolated":false,"scale":null,"unclamped":null}'
    ).encode()
    files = {"layer.json": structure + b"\n", "layer.bin": bytes(8)}
    layer = read_layer(files)
    assert layer.is_calibrated and layer.primitive.copies[0].loops[0].trip_count == 2
    assert write_arrays(LAYER, layer) == files


def test_divisors_equal_trial_division():
    for number in range(1, 100):
        assert list_divisors(number) == [divisor for divisor in range(1, number + 1) if number % divisor == 0]


@pytest.mark.parametrize(("values", "expected"), [([5], 1), ([1, 2, 1, 2], 2), ([1, 2, 1], 3), ([1, 1, 2] * 4, 3)])
def test_shortest_period_divides_the_length(values, expected):
    assert find_shortest_period(np.array(values)) == expected


def test_bisection_returns_first_true_index_or_stop():
    boundaries = np.arange(-3, 14)
    actual = find_first_true(lambda x: x >= boundaries, np.zeros_like(boundaries), np.full_like(boundaries, 10))
    np.testing.assert_array_equal(actual, np.clip(boundaries, 0, 10))


def test_transpose_becomes_one_loop_nest():
    source_offsets = np.arange(24).reshape(2, 3, 4).transpose(2, 0, 1).ravel()
    copy = infer_strided_copy(0, source_offsets, np.arange(24))
    assert len(copy.start_offsets) == 1
    np.testing.assert_array_equal(copy.compute_offsets(), [source_offsets, np.arange(24)])


def test_strided_copy_reproduces_irregular_offsets():
    rng = np.random.default_rng(0)
    offsets = rng.integers(0, 9, 30), rng.permutation(30)
    np.testing.assert_array_equal(infer_strided_copy(0, *offsets).compute_offsets(), offsets)
