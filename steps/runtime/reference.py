"""The reference implementation of every primitive and activation, in numpy. Tensors are [sample_count, size]."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ..errors import assert_never
from ..ir import q31
from ..ir.activations import Activation, Bias, Lookup, OpSequence, PiecewiseConstant, Requantize, Segments, Threshold
from ..ir.arrays import Array
from ..ir.functions import evaluate_ops
from ..ir.layers import ArgMax, Binary, Layer, Map, MatVec, Pool, Product, Rearrange, Softmax, Window
from ..ir.transcendental import exp
from ..ir.types import ElementType, Integer

BINARY_FUNCTIONS: dict[str, Callable[[Array, Array], Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "mask": lambda mask, x: np.where(mask != 0, x, 0),
}


def run_layer(layer: Layer, inputs: Sequence[Array]) -> tuple[Array, bool]:
    """Return the output of ``layer`` for ``inputs``, and whether it was clamped to a calibrated range."""
    accumulators = run_primitive(layer, inputs)
    y = apply_activation(layer.activation, accumulators, layer.accumulator_type, layer.unclamped_output_type)
    output_type = layer.output.type
    if not isinstance(output_type, Integer):
        return y.astype(np.float32), False
    clamped = np.clip(y, output_type.lo, output_type.hi)
    return clamped.astype(output_type.dtype), layer.is_calibrated and bool((clamped != y).any())


@np.errstate(all="ignore")
def run_primitive(layer: Layer, inputs: Sequence[Array], float_dtype: type = np.float32) -> Array:
    """Return the accumulators of ``layer``, before its activation, as int64 or ``float_dtype``."""
    operands: list[Array] = [x.astype(np.int64 if x.dtype.kind in "iu" else float_dtype) for x in inputs]
    primitive, x, sample_count = layer.primitive, operands[0], len(operands[0])
    match primitive:
        case MatVec():
            y = _run_matvec(primitive, x, layer.accumulator_type)
        case Pool():
            y = _run_pool(primitive, x)
        case Binary():
            y = _run_binary(primitive, operands)
        case Product(batch_count, m, k, n):
            y = x.reshape(sample_count, batch_count, m, k) @ operands[1].reshape(sample_count, batch_count, k, n)
        case Rearrange(copies, pad_value):
            y = np.full((sample_count, layer.output.size), 0 if pad_value is None else pad_value, x.dtype)
            for copy in copies:
                source_offsets, target_offsets = copy.compute_offsets()
                y[:, target_offsets] = operands[copy.input_index][:, source_offsets]
        case ArgMax(length, select_last_index):
            vectors = x.reshape(-1, length)
            y = length - 1 - vectors[:, ::-1].argmax(1) if select_last_index else vectors.argmax(1)
        case Softmax():
            y = _run_softmax(primitive, x)
        case Map():
            y = x
        case _:
            assert_never(primitive)
    return y.reshape(sample_count, layer.output.size)


def iterate_taps(window: Window, x: Array, pad_value: Array | float) -> Iterator[tuple[int, int, Array]]:
    """Yield each kernel tap's row, its column, and the elements of ``x`` that it reads at all window positions.

    The elements have the shape [sample_count, output rows, output columns, channels].
    """
    rows, columns = window.rows, window.columns
    image = x.reshape(len(x), rows.size, columns.size, window.channels)
    if window.has_padding:
        padded = np.full((len(x), rows.padded_size, columns.padded_size, window.channels), pad_value, x.dtype)
        top, left = rows.pad_before, columns.pad_before
        padded[:, top : top + rows.size, left : left + columns.size] = image
        image = padded
    for i, j in np.ndindex(rows.kernel_size, columns.kernel_size):
        pixels = image[:, i * rows.dilation :: rows.stride, j * columns.dilation :: columns.stride]
        yield i, j, pixels[:, : rows.output_size, : columns.output_size]


def _run_matvec(matvec: MatVec, x: Array, accumulator_type: ElementType) -> Array:
    # float64 represents sums of up to 53 bits exactly, and numpy multiplies it much faster than integers.
    dtype = np.float64 if isinstance(accumulator_type, Integer) and accumulator_type.bits <= 53 else x.dtype
    group_count, group_size = matvec.group_count, matvec.weights.shape[3]
    sums = np.zeros((group_count, len(x) * matvec.window.position_count, matvec.output_channels // group_count), dtype)
    for i, j, pixels in iterate_taps(matvec.window, x.astype(dtype), matvec.pad_value):
        weights = matvec.weights[:, i, j].astype(dtype).reshape(group_count, -1, group_size).transpose(0, 2, 1)
        sums += pixels.reshape(-1, group_count, group_size).transpose(1, 0, 2) @ weights
    return sums.transpose(1, 0, 2).astype(x.dtype)


def _run_pool(pool: Pool, x: Array) -> Array:
    sign = 1 if pool.is_minimum is None else np.where(pool.is_minimum, -1, 1)  # min(x) is -max(-x)
    max_identity = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    ufunc, pad_value = (np.add, pool.pad_value) if pool.function == "sum" else (np.maximum, max_identity)
    taps = iterate_taps(pool.window, (x.reshape(-1, pool.window.channels) * sign).reshape(x.shape), pad_value)
    y = next(taps)[2].copy()
    for _, _, pixels in taps:
        ufunc(y, pixels, out=y)
    return np.asarray(y * sign)


def _run_binary(binary: Binary, operands: list[Array]) -> Array:
    if binary.multipliers is not None:
        operands = [x.reshape(-1, len(row)) * row for x, row in zip(operands, binary.multipliers, strict=True)]
    if binary.tables is not None:
        operands = [table.astype(np.int64)[x & 255] for x, table in zip(operands, binary.tables, strict=True)]
    return BINARY_FUNCTIONS[binary.function](*operands)


def _run_softmax(softmax: Softmax, x: Array) -> Array:
    logits = x.reshape(-1, softmax.length)
    if softmax.exp_table is not None:
        return q31.compute_softmax(logits, softmax.exp_table)
    exponentials = exp(logits - logits.max(1, keepdims=True))
    return np.asarray(exponentials / np.add.accumulate(exponentials, 1)[:, -1:])  # sums in the C++ kernel's order


def apply_activation(activation: Activation, x: Array, input_type: ElementType, output_type: ElementType) -> Array:
    """Return ``activation`` applied to ``x``. The types are a layer's accumulator type and unclamped output type."""
    if isinstance(activation, OpSequence):
        y = evaluate_ops(activation.ops, x.astype(np.float32)) if activation.ops else x
        if isinstance(output_type, Integer) and y.dtype.kind == "f":
            y = np.nan_to_num(y.astype(np.float64), nan=output_type.lo)
            y = np.clip(y, output_type.lo, output_type.hi).astype(np.int64)
        return y
    assert isinstance(input_type, Integer) and isinstance(output_type, Integer)
    rows = x.reshape(-1, activation.period)
    channels = np.arange(activation.period)
    match activation:
        case Threshold(thresholds, is_descending):
            distance = output_type.stride * sum((rows >= column for column in thresholds.T), np.zeros_like(rows))
            y = np.where(is_descending, output_type.hi - distance, output_type.lo + distance)
        case PiecewiseConstant(thresholds, values):
            y = values[channels, _search_thresholds(thresholds, rows)]
        case Segments(thresholds, slopes, intercepts, shift):
            index = _search_thresholds(thresholds, rows)
            y = (slopes[channels, index] * rows + intercepts[channels, index]) >> shift
        case Bias(bias, shift):
            y = (rows << shift) + bias
        case Requantize():
            y = _apply_requantize(activation, rows)
        case Lookup(table, shift):
            index, fraction = np.divmod(rows - input_type.lo, 1 << shift)
            y = table[channels, index].astype(np.int64)
            if shift:
                y += ((table[channels, index + 1] - y) * fraction + (1 << shift - 1)) >> shift
        case _:
            assert_never(activation)
    return y.astype(np.int64).reshape(x.shape)


def _search_thresholds(thresholds: Array, rows: Array) -> Array:
    """Return, by binary search, how many of its channel's ``thresholds`` are at most each element of ``rows``."""
    channels, counts = np.arange(len(thresholds)), np.zeros_like(rows)
    for bit in reversed(range(thresholds.shape[1].bit_length())):
        counts += np.where(rows >= thresholds[channels, counts + (1 << bit) - 1], 1 << bit, 0)
    return counts


def _apply_requantize(requantize: Requantize, x: Array) -> Array:
    multiplier, pre_shift, shift = requantize.multiplier, requantize.pre_shift, requantize.shift
    high, low = np.divmod(x, 1 << pre_shift)
    t = high * multiplier + (low * multiplier >> pre_shift) + requantize.bias
    conditions = {"never": False, "odd": t >> shift & 1, "negative": t < 0, "not_negative": t >= 0}
    t = t + np.where(conditions[requantize.condition], requantize.rounding_correction, 0)
    return np.asarray(np.clip((t >> shift) + requantize.offset, requantize.lo, requantize.hi))
