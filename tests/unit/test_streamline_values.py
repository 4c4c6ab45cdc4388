"""Lazy values, fixed-point formats and window geometry, compared with numpy and with brute-force searches."""

import decimal
import itertools

import numpy as np
import pytest

from bitkiln import Error
from bitkiln.ir.functions import evaluate_ops
from bitkiln.ir.types import Integer
from bitkiln.streamline.builder import AffineQuantization, quantize_exactly
from bitkiln.streamline.formats import FixedPointFormat
from bitkiln.streamline.operators.geometry import compute_window_axes
from bitkiln.streamline.values import PendingOp, Value, create_index


@pytest.mark.parametrize("axis_order", list(itertools.permutations(range(3))))
def test_index_recovers_a_transposed_tensor(axis_order):
    array = np.random.default_rng(0).normal(size=(2, 3, 4))
    index = create_index(array.shape, axis_order)
    np.testing.assert_array_equal(array.transpose(axis_order).ravel()[index], array)
    assert Value(0, index).get_memory_order() == list(axis_order)


def test_view_reindexes_the_operands_of_pending_ops():
    rng = np.random.default_rng(0)
    x, scale, offset = rng.normal(size=(2, 3, 4)), rng.normal(size=(3, 1)), rng.normal(size=4)
    ops = PendingOp.from_operand("add", offset), PendingOp.from_operand("div", scale)
    view = Value(0, create_index(x.shape), ops).create_view(lambda elements: elements.T[::-2, 1:])
    actual = x.ravel()[view.index] * view.affine_map.scale + view.affine_map.offset
    np.testing.assert_allclose(actual, ((x + offset) / scale).T[::-2, 1:])


def test_period_does_not_depend_on_operand_values():
    assert PendingOp.from_operand("mul", np.ones(3)).to_op((4, 3), None).period == 3


@pytest.mark.parametrize(("value", "expected"), [(0.0, 4), (0.5, 5), (0.3, None), (2.0, None)])
def test_quantize_exactly_accepts_only_representable_values(value, expected):
    assert quantize_exactly(value, AffineQuantization(Integer(0, 7), np.array(0.5), np.array(-2.0))) == expected


@pytest.mark.parametrize(
    ("mode", "decimal_mode"),
    [
        ("AP_TRN", decimal.ROUND_FLOOR),
        ("AP_TRN_ZERO", decimal.ROUND_DOWN),
        ("AP_RND_ZERO", decimal.ROUND_HALF_DOWN),
        ("AP_RND_INF", decimal.ROUND_HALF_UP),
        ("AP_RND_CONV", decimal.ROUND_HALF_EVEN),
    ],
)
def test_format_rounds_and_saturates(mode, decimal_mode):
    fixed_format, x = FixedPointFormat.from_notation(f"ap_fixed<5,3,{mode},AP_SAT>"), np.arange(-80, 80) / 16
    codes = [int(decimal.Decimal(value * 4).to_integral_value(decimal_mode)) for value in x]
    actual = evaluate_ops(fixed_format.quantize_ops + fixed_format.dequantize_ops, x)
    np.testing.assert_array_equal(actual, np.clip(codes, -16, 15) / 4)


@pytest.mark.parametrize(
    ("notation", "message"),
    [
        ("ap_fixed<33,3>", "width of 1 to 32 bits"),
        ("ap_fixed<8,3,AP_SAT>", "rounding mode AP_SAT"),
        ("ap_fixed<8,3,AP_RND,AP_RND>", "overflow mode AP_RND"),
    ],
)
def test_invalid_format_is_rejected(notation, message):
    with pytest.raises(Error, match=message):
        FixedPointFormat.from_notation(notation)


def test_format_union_covers_both_ranges():
    union = FixedPointFormat.from_notation("ap_fixed<4,1>").compute_union(FixedPointFormat.from_notation("ap_uint<3>"))
    assert (union.scale, union.type.lo * union.scale, union.type.hi * union.scale) == (1 / 8, -1, 7)


def test_window_output_size_counts_the_valid_positions():
    for size, kernel_size, stride, dilation, pad_before, pad_after in itertools.product((5, 6), *[(1, 2, 3)] * 5):
        extent = (kernel_size - 1) * dilation + 1
        starts = [start for start in range(-pad_before, 20, stride) if start + extent <= size + pad_after]
        ((axis, _),) = compute_window_axes(
            [size], [kernel_size], [stride], [dilation], [pad_before, pad_after], "NOTSET"
        )
        assert axis.output_size == len(starts)
