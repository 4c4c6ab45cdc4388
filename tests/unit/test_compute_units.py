"""Unit tests of the streaming hardware model and of its Verilog parameters, against numpy and exhaustive search."""

import math
from itertools import product
from typing import get_args

import numpy as np
import pytest

from bitkiln import Error
from bitkiln.codegen.artifacts import PRIMITIVE_TEMPLATES
from bitkiln.codegen.verilog.layer import _compute_deltas
from bitkiln.codegen.verilog.module import format_packed_array
from bitkiln.folding.schedule import _compute_arrival_times, _serialize_start_times
from bitkiln.hardware.compute_units import (
    PADDING_INPUT,
    ComputeUnit,
    build_gather_table,
    compute_loop_offsets,
    get_parallelism_limits,
    require_integer,
    round_up_to_power_of_two,
)
from bitkiln.ir.layers import Axis, Layer, MatVec, Primitive, Product, Rearrange, Window
from bitkiln.ir.strided_copy import infer_strided_copy
from bitkiln.ir.types import FLOAT, Integer, Tensor

INT4, INT16 = Integer(-8, 7), Integer(-(2**15), 2**15 - 1)


def create_convolution(rng):
    """Return a 3 x 2 convolution from 5 x 4 x 4 to 3 x 3 x 6, with stride 2 and padding 1 along the rows."""
    window = Window(Axis(5, 3, kernel_size=3, stride=2, pad_before=1), Axis(4, 3, kernel_size=2), channels=4)
    matvec = MatVec(window, rng.integers(-8, 8, (6, 3, 2, 4)), INT4, np.zeros((), int))
    return Layer(matvec, (Tensor(80, INT4),), Tensor(54, INT16))


def read_buffer(buffer, x, lanes):
    """Return the beats that ``buffer`` outputs for the sample ``x``, with zeros as padding."""
    addresses, rows, columns = (
        getattr(buffer.start, field) + compute_loop_offsets(buffer.loops, field)
        for field in ("address", "row", "column")
    )
    beats = x.reshape(-1, lanes).take(addresses, axis=0, mode="clip")
    if buffer.image_shape:
        row_count, column_count = buffer.image_shape
        beats[(rows < 0) | (rows >= row_count) | (columns < 0) | (columns >= column_count)] = 0
    return beats


@pytest.mark.parametrize(("pe", "simd"), [(1, 1), (2, 4), (3, 2), (6, 4)])
def test_window_buffer_and_weight_order_compute_convolution(pe, simd):
    rng = np.random.default_rng(0)
    layer, x = create_convolution(rng), rng.integers(-8, 8, (5, 4, 4))
    unit, weights = ComputeUnit(layer, pe, simd), layer.primitive.weights
    beats = read_buffer(unit.window_buffers[0], x, simd)
    assert len(beats) == unit.results_per_sample * unit.cycles_per_result
    products = np.resize(unit.arrange_weights(weights), (len(beats), pe, simd)) * beats[:, None]
    actual = products.reshape(-1, unit.cycles_per_result, pe, simd).sum((1, 3)).reshape(3, 3, 6)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, ((1, 1), (0, 0), (0, 0))), (3, 2), (0, 1))[::2]
    np.testing.assert_array_equal(actual, np.einsum("rcihw,ohwi->rco", windows, weights))


@pytest.mark.parametrize("pe", [1, 2, 6])
def test_product_buffers_compute_matmul(pe):
    rng = np.random.default_rng(1)
    left, right = rng.integers(-8, 8, (2, 3, 5)), rng.integers(-8, 8, (2, 5, 6))
    unit = ComputeUnit(Layer(Product(2, 3, 5, 6), (Tensor(30, INT4), Tensor(60, INT4)), Tensor(36, INT16)), pe, 1)
    products = read_buffer(unit.window_buffers[0], left, 1) * read_buffer(unit.window_buffers[1], right, pe)
    np.testing.assert_array_equal(products.reshape(-1, 5, pe).sum(1).ravel(), (left @ right).ravel())


@pytest.mark.parametrize("field", ["address", "oldest", "row", "column"])
def test_loop_deltas_equal_differences_of_offsets(field):
    (buffer,) = ComputeUnit(create_convolution(np.random.default_rng(0)), 2, 2).window_buffers
    loops = buffer.generated_loops
    deltas = _compute_deltas(loops[::-1], field, sample_stride=1000)
    actual = []
    for indices in product(*(range(loop.trip_count) for loop in loops)):
        is_last = [index == loop.trip_count - 1 for index, loop in zip(indices, loops, strict=True)]
        actual.append(deltas[[*reversed(is_last), False].index(False)])
    assert actual == np.diff([*compute_loop_offsets(buffer.loops, field), 1000]).tolist()


@pytest.mark.parametrize(("start", "stop", "pad_before"), [(0, 12, 12), (4, 12, 4), (2, 8, 6), (3, 9, 3), (1, 9, 4)])
def test_rearrange_limit_is_largest_aligned_lane_count(start, stop, pad_before):
    size = pad_before + stop - start
    rearrange = Rearrange((infer_strided_copy(0, np.arange(start, stop), np.arange(pad_before, size)),), np.zeros(1))
    input_indices, offsets = build_gather_table(rearrange, size)
    assert input_indices.tolist() == [PADDING_INPUT] * pad_before + [0] * (stop - start)
    assert offsets[pad_before:].tolist() == list(range(start, stop))
    layer = Layer(rearrange, (Tensor(12, INT4),), Tensor(size, INT4))
    assert get_parallelism_limits(layer).pe == math.gcd(12, start, stop, pad_before)


def test_round_up_to_power_of_two_equals_exhaustive_search():
    for value in range(70):
        assert round_up_to_power_of_two(value) == min(2**n for n in range(1, 8) if 2**n >= value)


def test_float_type_is_rejected():
    with pytest.raises(Error, match="the element type is float32, but an FPGA core supports only integers"):
        require_integer(FLOAT)


def test_each_primitive_except_softmax_has_verilog_template():
    assert {*PRIMITIVE_TEMPLATES, "Softmax"} == {primitive.__name__ for primitive in get_args(Primitive)}


def test_packed_array_has_first_value_in_lowest_bits():
    assert format_packed_array([1, -2, 3]) == "{32'd3, -32'd2, 32'd1}"


@pytest.mark.parametrize("duration", [1, 3])
def test_serialized_start_times_equal_sequential_simulation(duration):
    ready_times = np.random.default_rng(2).integers(0, 60, 30)
    expected, free_time = [], 0
    for ready_time in ready_times:
        expected.append(max(ready_time, free_time))
        free_time = expected[-1] + duration
    assert _serialize_start_times(ready_times, duration).tolist() == expected


def test_width_converter_waits_for_last_element_and_outputs_one_beat_per_cycle():
    valid_times = np.array([0, 10, 20, 30])
    assert _compute_arrival_times(valid_times, 1, 2).tolist() == [14, 34]
    assert _compute_arrival_times(valid_times, 2, 1).tolist() == [4, 5, 14, 15, 24, 25, 34, 35]
