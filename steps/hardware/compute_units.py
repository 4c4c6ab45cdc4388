"""The structure and timing of a layer's streaming hardware. Folding, scheduling and code generation share it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, assert_never

import numpy as np

from ..errors import Error
from ..ir.activations import (
    Bias,
    Lookup,
    OpSequence,
    PiecewiseConstant,
    Requantize,
    SearchActivation,
    Segments,
    Threshold,
)
from ..ir.arrays import Array, list_divisors
from ..ir.layers import ArgMax, Axis, Binary, Layer, Map, MatVec, Pool, Product, Rearrange, Softmax, Window
from ..ir.network import Network, Node
from ..ir.types import ZERO, ElementType, Integer
from .dataflow_graph import Parallelism

TREE_FAN_IN = 4  # equals FAN_IN in bk_sum.v
MAX_ESTIMATED_UTILIZATION = 1.25  # of a board's LUTs; the estimate is inexact, so up to this limit synthesis decides
MIN_DSP_OPERAND_BITS = 5  # a multiplier with a narrower operand is smaller in LUTs
MAX_TRUTH_TABLE_BITS = 4  # bk_dot.v multiplies by truth table if both operands together are no wider
PADDING_INPUT = -1  # in a gather table, the input index of an element that has the pad value
UNREACHABLE_SOFTMAX = "internal error: get_core_nodes did not reject a Softmax layer"


def require_integer(element_type: ElementType) -> Integer:
    """Return ``element_type`` if it is an integer type, and raise Error otherwise."""
    if not isinstance(element_type, Integer):
        raise Error(
            f"the element type is {element_type}, but an FPGA core supports only integers. "
            "Set `outputs` to end the network before this layer."
        )
    return element_type


def require_integer_activation(layer: Layer) -> None:
    """Raise Error if the activation of ``layer`` was not lowered to integer arithmetic."""
    if isinstance(layer.activation, OpSequence) and layer.activation.ops:
        functions = ", ".join(op.function for op in layer.activation.ops)
        raise Error(
            f"the activation ({functions}) has no integer form, which an FPGA core requires. "
            "Quantize it to at most 10 bits."
        )


def get_core_nodes(network: Network) -> list[Node]:
    """Return the nodes of the core of ``network``. Raise Error for a softmax, which has no hardware kernel."""
    nodes = network.get_nodes("core")
    if softmax := next((node for node in nodes if node.primitive_name == "Softmax"), None):
        raise Error(
            f"layer {softmax.name!r} is an int8 softmax with further layers after it, which an FPGA core does not "
            "support. Set `outputs` to end the network at this layer, or compile the float model with `data`."
        )
    return nodes


def round_up_to_power_of_two(value: int) -> int:
    """Return the smallest power of two that is at least ``value`` and at least 2."""
    return 1 << max(value - 1, 1).bit_length()


CursorField = Literal["address", "oldest", "row", "column"]


class Cursor(NamedTuple):
    """The read position of a sliding window buffer, or a change of that position."""

    address: int = 0  # in beats of the input stream
    oldest: int = 0  # the oldest address that is still live
    row: int = 0
    column: int = 0


class AddressLoop(NamedTuple):
    """One loop of a sliding window buffer. Each iteration adds ``stride`` to the cursor."""

    trip_count: int
    stride: Cursor = Cursor()


def compute_loop_offsets(loops: Sequence[AddressLoop], field: CursorField) -> Array:
    """Return the offset of the cursor's ``field`` in each iteration of the nested ``loops``, outermost first."""
    offsets = np.zeros((), np.int64)
    for loop in loops:
        offsets = np.add.outer(offsets, np.arange(loop.trip_count) * getattr(loop.stride, field))
    return offsets.ravel()


@dataclass(frozen=True)
class SlidingWindowBuffer:
    """The parameters of a circular buffer that is written sequentially and read by nested loops."""

    loops: tuple[AddressLoop, ...]  # outermost first
    start: Cursor
    sample_beats: int
    depth: int
    image_shape: tuple[int, int] | None = None  # rows and columns; None if the loops read no padding

    @property
    def generated_loops(self) -> tuple[AddressLoop, ...]:
        """The loops that get a counter: those with several iterations, or else the outermost."""
        return tuple(loop for loop in self.loops if loop.trip_count > 1) or self.loops[:1]


def _create_window_buffer(
    window: Window, lanes: int, channel_loops: tuple[AddressLoop, ...], beats_per_tap: int
) -> SlidingWindowBuffer:
    """Return the buffer for ``window``. ``channel_loops`` iterate over the results at one window position."""
    rows, columns, pixel_beats = window.rows, window.columns, window.channels // lanes
    if window.is_pointwise:
        rows, columns = Axis(window.position_count, window.position_count), Axis(1, 1)
    elif rows == Axis(1, 1):  # transposed, a single row is buffered by pixels rather than in full
        rows, columns = columns, rows
    row_beats = columns.size * pixel_beats
    loops = (
        AddressLoop(rows.output_size, Cursor(rows.stride * row_beats, oldest=rows.stride * row_beats, row=rows.stride)),
        AddressLoop(columns.output_size, Cursor(columns.stride * pixel_beats, column=columns.stride)),
        *channel_loops,
        AddressLoop(rows.kernel_size, Cursor(rows.dilation * row_beats, row=rows.dilation)),
        AddressLoop(columns.kernel_size, Cursor(columns.dilation * pixel_beats, column=columns.dilation)),
        AddressLoop(beats_per_tap, Cursor(1)),
    )
    start = Cursor(
        address=-rows.pad_before * row_beats - columns.pad_before * pixel_beats,
        oldest=-rows.pad_before * row_beats,
        row=-rows.pad_before,
        column=-columns.pad_before,
    )
    prefetch_rows = max(rows.stride, rows.size - (rows.output_size - 1) * rows.stride)  # new in the next window
    depth = round_up_to_power_of_two((rows.dilated_kernel_size + prefetch_rows) * row_beats + 2)
    image_shape = (rows.size, columns.size) if window.has_padding else None
    return SlidingWindowBuffer(loops, start, rows.size * row_beats, depth, image_shape)


def _create_product_buffers(product: Product, pe: int) -> tuple[SlidingWindowBuffer, SlidingWindowBuffer]:
    """Return the buffers for the operands of ``product``: two rows of the left one, two matrices of the right one."""
    batch_count, row_count, reduction_size = product.batch_count, product.row_count, product.reduction_size
    row_beats = product.column_count // pe
    matrix_beats = reduction_size * row_beats
    kernel_loops = AddressLoop(1), AddressLoop(1)  # as in a window, the three innermost loops compute one result
    left_loops = (
        AddressLoop(batch_count * row_count, Cursor(reduction_size, oldest=reduction_size)),
        AddressLoop(row_beats),
        *kernel_loops,
        AddressLoop(reduction_size, Cursor(1)),
    )
    right_loops = (
        AddressLoop(batch_count, Cursor(matrix_beats, oldest=matrix_beats)),
        AddressLoop(row_count),
        AddressLoop(row_beats, Cursor(1)),
        *kernel_loops,
        AddressLoop(reduction_size, Cursor(row_beats)),
    )
    left_depth, right_depth = (round_up_to_power_of_two(2 * beats + 2) for beats in (reduction_size, matrix_beats))
    return (
        SlidingWindowBuffer(left_loops, Cursor(), batch_count * row_count * reduction_size, left_depth),
        SlidingWindowBuffer(right_loops, Cursor(), batch_count * matrix_beats, right_depth),
    )


def build_gather_table(rearrange: Rearrange, size: int) -> tuple[Array, Array]:
    """Return the input index (or PADDING_INPUT) and the offset in that input for each of ``size`` output elements."""
    input_indices, offsets = np.full(size, PADDING_INPUT), np.zeros(size, np.int64)
    for copy in rearrange.copies:
        source_offsets, target_offsets = copy.compute_offsets()
        input_indices[target_offsets], offsets[target_offsets] = copy.input_index, source_offsets
    return input_indices, offsets


def _compute_max_gather_lanes(layer: Layer, rearrange: Rearrange) -> int:
    """Return the largest lane count at which each output beat is one aligned input beat, or only padding."""
    input_indices, offsets = build_gather_table(rearrange, layer.output.size)
    is_contiguous = (np.diff(input_indices) == 0) & ((np.diff(offsets) == 1) | (input_indices[1:] == PADDING_INPUT))
    run_starts = np.flatnonzero(~is_contiguous) + 1
    sizes = [tensor.size for tensor in (*layer.inputs, layer.output)]
    return int(np.gcd.reduce(np.concatenate([sizes, offsets[:1], run_starts, offsets[run_starts]])))


def get_parallelism_limits(layer: Layer) -> Parallelism:
    """Return the largest ``pe`` and ``simd`` of ``layer``. Their divisors are the valid values."""
    match primitive := layer.primitive:
        case MatVec() if not primitive.is_depthwise:
            return Parallelism(primitive.output_channels // primitive.group_count, primitive.weights.shape[3])
        case MatVec(window=window) | Pool(window=window):
            return Parallelism(window.channels)
        case Product():
            return Parallelism(primitive.column_count)
        case ArgMax():
            return Parallelism(1)
        case Rearrange():
            return Parallelism(_compute_max_gather_lanes(layer, primitive))
        case Binary() | Softmax() | Map():
            return Parallelism(layer.output.size)
        case _:
            assert_never(primitive)


@dataclass(frozen=True)
class ComputeUnit:
    """A layer's hardware. It issues one beat per cycle; a result is the ``pe`` values that are computed together."""

    layer: Layer
    pe: int
    simd: int

    @property
    def accumulator_type(self) -> Integer:
        return require_integer(self.layer.accumulator_type)

    @property
    def unclamped_output_type(self) -> Integer:
        return require_integer(self.layer.unclamped_output_type)

    @property
    def output_type(self) -> Integer:
        return require_integer(self.layer.output.type)

    @property
    def input_types(self) -> list[Integer]:
        return [require_integer(tensor.type) for tensor in self.layer.inputs]

    @cached_property
    def operand_types(self) -> tuple[Integer, Integer] | None:
        """The operand types of the layer's dot products, or None if it computes none."""
        match primitive := self.layer.primitive:
            case MatVec():
                x = self.input_types[0]
                weight_type = require_integer(primitive.weight_type)
                return x.union_range(ZERO) if primitive.window.has_padding else x, weight_type
            case Product():
                left, right = self.input_types
                return left, right
            case Pool() | Binary() | Rearrange() | ArgMax() | Softmax() | Map():
                return None
            case _:
                assert_never(primitive)

    @cached_property
    def input_lanes(self) -> tuple[int, ...]:
        """The elements per beat of each input."""
        match primitive := self.layer.primitive:
            case MatVec() if not primitive.is_depthwise:
                return (self.simd,)
            case Product():
                return 1, self.pe
            case MatVec() | Pool() | Binary() | Rearrange() | ArgMax() | Softmax() | Map():
                return (self.pe,) * len(self.layer.inputs)
            case _:
                assert_never(primitive)

    @cached_property
    def cycles_per_result(self) -> int:
        match primitive := self.layer.primitive:
            case MatVec() | Product():
                return primitive.reduction_size // self.simd
            case Pool():
                return primitive.window.tap_count
            case ArgMax():
                return primitive.length
            case Binary() | Rearrange() | Softmax() | Map():
                return 1
            case _:
                assert_never(primitive)

    @cached_property
    def output_lanes(self) -> int:
        """The fewest activation units that process a result, time-multiplexed, within ``cycles_per_result``."""
        return next(lanes for lanes in list_divisors(self.pe) if self.pe // lanes <= self.cycles_per_result)

    @property
    def beats_per_result(self) -> int:
        return self.pe // self.output_lanes

    @property
    def results_per_sample(self) -> int:
        return self.layer.output.size // self.pe

    @property
    def initiation_interval(self) -> int:
        """The cycles per sample, which either the computation or an input stream limits."""
        input_beats = (tensor.size // lanes for tensor, lanes in zip(self.layer.inputs, self.input_lanes, strict=True))
        return max(self.results_per_sample * self.cycles_per_result, *input_beats)

    @cached_property
    def window_buffers(self) -> tuple[SlidingWindowBuffer, ...]:
        """One buffer per input if the primitive reads its inputs by nested loops, and otherwise none."""
        match primitive := self.layer.primitive:
            case MatVec(window=window) if not primitive.is_depthwise:
                group_beats = primitive.weights.shape[3] // self.simd
                channel_loops = (
                    AddressLoop(primitive.group_count, Cursor(group_beats)),
                    AddressLoop(primitive.output_channels // primitive.group_count // self.pe),
                )
                return (_create_window_buffer(window, self.simd, channel_loops, group_beats),)
            case MatVec(window=window) | Pool(window=window):
                channel_loop = AddressLoop(window.channels // self.pe, Cursor(1))
                return (_create_window_buffer(window, self.pe, (channel_loop,), 1),)
            case Product():
                return _create_product_buffers(primitive, self.pe)
            case Binary() | Rearrange() | ArgMax() | Softmax() | Map():
                return ()
            case _:
                assert_never(primitive)

    @property
    def tree_stages(self) -> int:
        """The pipeline stages of the adder tree for ``simd`` products."""
        return next(stages for stages in range(1, 32) if TREE_FAN_IN**stages >= self.simd)

    @property
    def activation_rows(self) -> int:
        """The period, in output beats, of the activation channel in each lane."""
        return math.lcm(self.layer.activation.period, self.output_lanes) // self.output_lanes

    @cached_property
    def search_depth(self) -> int:
        """The levels of the activation's binary search, or 0 if it has none."""
        activation = self.layer.activation
        return int(activation.thresholds.shape[1]).bit_length() if isinstance(activation, SearchActivation) else 0

    @property
    def _primitive_latency(self) -> int:
        match primitive := self.layer.primitive:
            case MatVec() | Product():
                return 4 + self.tree_stages
            case Binary() | Rearrange():
                return 4
            case Pool() | ArgMax() | Softmax() | Map():
                return 3
            case _:
                assert_never(primitive)

    @property
    def _activation_latency(self) -> int:
        search_latency = 3 * max(self.search_depth - 1, 1)
        match activation := self.layer.activation:
            case OpSequence():
                return 0
            case Threshold():
                return search_latency + 1
            case PiecewiseConstant():
                return search_latency + 2
            case Segments():
                return search_latency + 4
            case Bias():
                return 3
            case Lookup():
                return 5
            case Requantize():
                return 8
            case _:
                assert_never(activation)

    @cached_property
    def latency(self) -> int:
        """An upper bound on the cycles from a result's last issue until its first output beat is valid."""
        downsizer = 1 if self.beats_per_result > 1 else 0
        clamp = 1 if self.layer.is_calibrated else 0
        output_fifo = 2
        return self._primitive_latency + downsizer + self._activation_latency + clamp + output_fifo

    @property
    def output_fifo_depth(self) -> int:
        """The beats of all results in flight, so that the layer never stalls while its reader is ready."""
        results_in_flight = -(-(self.latency + self.beats_per_result + 3) // self.cycles_per_result) + 1
        return round_up_to_power_of_two(self.beats_per_result * results_in_flight)

    def arrange_weights(self, weights: Array) -> Array:
        """Return a MatVec's ``weights`` as [cycles, pe, simd], in the order in which the unit reads them."""
        by_result = weights.reshape(-1, self.pe, self.cycles_per_result, self.simd)
        return by_result.swapaxes(1, 2).reshape(-1, self.pe, self.simd)
