"""Emits MatVec for microcontrollers: the parameters and weights of kernels/cpp/mcu/{im2col_gemm,depthwise_tiled}.h."""

from collections.abc import Callable
from math import isqrt
from typing import NamedTuple, assert_never

import numpy as np

from ...ir.arrays import Array
from ...ir.layers import Layer, MatVec, Window
from ...ir.types import ZERO, ElementType, Integer
from .translation_unit import (
    INT8,
    TranslationUnit,
    choose_step_unroll,
    divide_rounding_up,
    get_lane_dtype,
    round_up,
    to_c_type,
)
from .window import has_contiguous_rows

MAX_BLOCK_OUTPUTS = 64  # whose sums are buffered in scratch memory
MAX_UNPACKED_BYTES = 1024  # for a block's weights, unless a single tile needs more
MAX_CHUNK_STEPS = 127  # so that a chunk's sum of int8 products fits in 24 bits
MAX_UNROLLED_MULTIPLY_ADDS = 36  # in one loop body of the portable microkernel


class WeightPacking(NamedTuple):
    """The bit-field encoding of weights that kernels/cpp/mcu/packed_weights.h decodes."""

    bits: int = 0  # 0 if the weights are not packed
    min_value: int = 0
    stride: int = 1

    @classmethod
    def from_type(cls, weight_type: ElementType) -> WeightPacking:
        """Return the packing with the narrowest fields of 1, 2 or 4 bits that hold ``weight_type``, if any do."""
        if isinstance(weight_type, Integer) and -16 <= weight_type.lo <= 0 <= weight_type.hi:
            for bits in (1, 2, 4):
                if weight_type.level_count <= 2**bits:
                    return cls(bits, weight_type.lo, weight_type.stride)
        return cls()

    def emit_constants(self, unit: TranslationUnit) -> None:
        """Define the constants of this encoding in ``unit``."""
        unit.define_constants(weight_bits=self.bits, weight_min=self.min_value, weight_stride=self.stride)

    def pack_weights(self, weights: Array, interleave: int) -> Array:
        """Return ``weights`` as bytes, padded to full 32-bit words.

        Each ``interleave`` consecutive weights occupy the same bit field of ``interleave`` consecutive bytes.
        """
        if not self.bits:
            weight_bytes = weights.ravel().view(np.uint8)
            return np.pad(weight_bytes, (0, -len(weight_bytes) % 4))
        levels = (weights.ravel().astype(np.int16) - self.min_value) // self.stride
        fields = np.pad(levels, (0, -len(levels) % (32 // self.bits))).reshape(-1, 8 // self.bits, interleave)
        return np.asarray((fields << np.arange(0, 8, self.bits)[:, None]).sum(1), np.uint8).ravel()


class _Microkernel(NamedTuple):
    """The inner loops of im2col_gemm.h, and the tiling and weight order that they require."""

    name: str  # selects microkernel_NAME.h
    tile_rows: int  # windows per tile
    tile_outputs: int
    block_outputs: int
    padded_reduction_size: int  # stored weights per output
    read_length: int  # inputs that it reads per window
    reorder_weights: Callable[[Array], Array]  # converts a block's [outputs, padded_reduction_size] to read order
    copies_windows: bool = False  # whether it copies a tile's inputs before any output is written


def emit_im2col_gemm(unit: TranslationUnit, layer: Layer, matvec: MatVec) -> None:
    """Add a microcontroller's kernel for the dense layer or convolution ``matvec`` to ``unit``."""
    input_type, window, group_count = layer.inputs[0].type, matvec.window, matvec.group_count
    unit.select_kernel("im2col_gemm")
    _emit_window(unit, layer, matvec)
    microkernel = _emit_microkernel(unit, layer, matvec)
    unit.headers.append(f"microkernel_{microkernel.name}")
    unit.template_aliases["Microkernel"] = f"bk::{microkernel.name.capitalize()}Microkernel"
    _emit_weight_blocks(unit, matvec, microkernel)

    # The int8 microkernels take signed inputs, so 128 is subtracted from unsigned ones and the sums are corrected.
    flips_sign = microkernel.name != "portable" and isinstance(input_type, Integer) and input_type.hi > 127
    if flips_sign:
        corrections = 128 * matvec.weights.astype(np.int8).sum((1, 2, 3), dtype=np.int32)
        unit.define_constants(sign_corrections_offset=unit.append_array(np.pad(corrections, (0, 3)), "int32"))

    is_contiguous = has_contiguous_rows(window, group_count)
    reads_in_place = (
        is_contiguous
        and window.rows.kernel_size == 1
        and microkernel.read_length == matvec.reduction_size
        and not flips_sign
    )
    needs_buffers = window.has_padding or not reads_in_place
    buffer_bytes = round_up(microkernel.read_length * input_type.bytes, 8) if needs_buffers else 0
    unit.define_constants(
        window_buffers_offset=unit.allocate_scratch(microkernel.tile_rows * buffer_bytes),
        window_buffer_bytes=buffer_bytes,
        has_contiguous_rows=is_contiguous,
        reads_in_place=reads_in_place,
        is_pointwise=window.is_pointwise,
        group_count=group_count,
        group_channels=window.channels // group_count,
        group_outputs=matvec.output_channels // group_count,
        reduction_size=matvec.reduction_size,
        tile_rows=microkernel.tile_rows,
        tile_outputs=microkernel.tile_outputs,
        block_outputs=microkernel.block_outputs,
        tile_weights=microkernel.tile_outputs * microkernel.padded_reduction_size,
        flips_sign=flips_sign,
    )
    copies_windows = group_count == 1 and (microkernel.copies_windows or not reads_in_place)
    unit.overlap_offsets = [compute_overlap_offset(layer, window, microkernel.tile_rows, copies_windows)]


def emit_depthwise_tiled(unit: TranslationUnit, layer: Layer, matvec: MatVec) -> None:
    """Add a microcontroller's kernel for the depthwise convolution ``matvec`` to ``unit``."""
    input_type, window, lanes = layer.inputs[0].type, matvec.window, unit.isa.lanes
    columns, packing = window.columns, WeightPacking.from_type(matvec.weight_type)
    uses_simd16 = (
        unit.isa.microkernel == "dsp"
        and input_type.bytes == matvec.weight_type.bytes == 1
        and columns.dilation == 1
        and columns.kernel_size > 1
        and get_lane_dtype(layer.accumulator_type) == "int32"
    )
    if uses_simd16:
        plane_dtype, row_pitch = "int16", round_up(columns.padded_size, 2)
    else:
        plane_dtype, row_pitch = input_type.dtype, columns.padded_size
    unit.select_kernel("depthwise_tiled")
    _emit_window(unit, layer, matvec)
    packing.emit_constants(unit)
    unit.type_aliases["PaddedInput"] = to_c_type(plane_dtype)
    unit.allocate_scratch(window.rows.padded_size * row_pitch * lanes * np.dtype(plane_dtype).itemsize)  # the plane
    by_channel = matvec.weights.reshape(matvec.output_channels, -1)
    padded_weights = np.pad(by_channel, ((0, -matvec.output_channels % lanes), (0, 0)), "edge")
    by_lane = padded_weights.astype(_get_weight_dtype(matvec)).reshape(-1, lanes, window.tap_count).swapaxes(1, 2)
    row_fits_registers = columns.output_size <= 6 and unit.isa.accumulator_registers >= 6
    unit.define_constants(
        weight_pairs_offset=unit.allocate_scratch(4 * window.tap_count if uses_simd16 else 0),
        weights_offset=unit.append_array(packing.pack_weights(by_lane, interleave=1), "uint8"),
        uses_simd16=uses_simd16,
        row_pitch=row_pitch,
        padded_rows=window.rows.padded_size,
        tile_columns=columns.output_size if row_fits_registers else min(4, columns.output_size),
    )
    if layer.output.type.bytes == input_type.bytes:
        unit.overlap_offsets, unit.is_pinned = [0], True


def compute_overlap_offset(layer: Layer, window: Window, tile_rows: int, copies_windows: bool) -> int:
    """Return how many bytes before the input the output must start, so that it overwrites no input that is still live.

    If ``copies_windows``, a tile of ``tile_rows`` windows has read all of its inputs before it writes an output.
    """
    first_rows, first_columns = (
        np.maximum(np.arange(axis.output_size) * axis.stride - axis.pad_before, 0)
        for axis in (window.rows, window.columns)
    )
    first_elements = np.add.outer(first_rows * window.columns.size, first_columns).ravel() * window.channels
    # By position: the lowest byte offset that this window or a later one reads.
    first_live_bytes = np.minimum.accumulate(first_elements[::-1])[::-1] * layer.inputs[0].type.bytes
    tile_starts = np.minimum(np.arange(0, window.position_count, tile_rows), window.position_count - tile_rows)
    written_bytes = (tile_starts + tile_rows) * (layer.output.bytes // window.position_count)
    if copies_windows:  # a tile's outputs need only spare the inputs of the later tiles
        written_bytes, tile_starts = written_bytes[:-1], tile_starts[1:]
    return int((written_bytes - first_live_bytes[tile_starts]).max(initial=0))


def _get_weight_dtype(matvec: MatVec) -> str:
    weight_type = matvec.weight_type
    return "int8" if isinstance(weight_type, Integer) and INT8.contains(weight_type) else weight_type.dtype


def _emit_window(unit: TranslationUnit, layer: Layer, matvec: MatVec) -> None:
    rows, columns = matvec.window.rows, matvec.window.columns
    unit.type_aliases["Weight"] = to_c_type(_get_weight_dtype(matvec))
    unit.define_constants(
        output_rows=rows.output_size,
        output_columns=columns.output_size,
        image_rows=rows.size,
        image_columns=columns.size,
        tap_rows=rows.kernel_size,
        tap_columns=columns.kernel_size,
        pad_top=rows.pad_before,
        pad_left=columns.pad_before,
        row_stride=rows.stride,
        column_stride=columns.stride,
        row_dilation=rows.dilation,
        column_dilation=columns.dilation,
        channels=matvec.window.channels,
        has_padding=matvec.window.has_padding,
        pad_value_offset=unit.append_array(matvec.pad_value.reshape(1), layer.inputs[0].type.dtype),
    )


def _emit_weight_blocks(unit: TranslationUnit, matvec: MatVec, microkernel: _Microkernel) -> None:
    """Append the weights to the layer's data, packed and in the order in which ``microkernel`` reads them."""
    weight_type, reduction_padding = matvec.weight_type, microkernel.padded_reduction_size - matvec.reduction_size
    if reduction_padding and isinstance(weight_type, Integer):
        weight_type = weight_type.union_range(ZERO)  # the weights that pad the last step must be zero
    packing = WeightPacking.from_type(weight_type)
    packing.emit_constants(unit)
    group_outputs, block_outputs = matvec.output_channels // matvec.group_count, microkernel.block_outputs
    by_group = matvec.weights.astype(_get_weight_dtype(matvec)).reshape(matvec.group_count, group_outputs, -1)
    padded_groups = np.pad(by_group, ((0, 0), (0, -group_outputs % microkernel.tile_outputs), (0, reduction_padding)))
    blocks = [
        packing.pack_weights(microkernel.reorder_weights(weights[start : start + block_outputs]), interleave=4)
        for weights in padded_groups
        for start in range(0, group_outputs, block_outputs)
    ]
    unit.define_constants(
        weights_offset=unit.append_array(np.concatenate(blocks), "uint8"),
        block_bytes=len(blocks[0]),
        last_block_bytes=len(blocks[-1]),
    )
    if packing.bits:
        unit.define_constants(unpacked_offset=unit.allocate_scratch(len(blocks[0]) * 8 // packing.bits))


def _emit_microkernel(unit: TranslationUnit, layer: Layer, matvec: MatVec) -> _Microkernel:
    """Define the constants of the fastest microkernel that supports the layer's types, and return it."""
    weight_type = matvec.weight_type
    if not (
        isinstance(weight_type, Integer)
        and INT8.contains(weight_type)
        and layer.inputs[0].type.bytes == 1
        and get_lane_dtype(layer.accumulator_type) == "int32"
    ):
        return _emit_portable_microkernel(unit, layer, matvec)
    assert unit.isa.microkernel is not None
    match unit.isa.microkernel:
        case "dsp":
            return _emit_dsp_microkernel(unit, matvec, weight_type)
        case "helium":
            return _emit_helium_microkernel(unit, matvec)
        case "portable":
            return _emit_portable_microkernel(unit, layer, matvec)
        case _:
            assert_never(unit.isa.microkernel)


def _choose_tile_rows(position_count: int) -> int:
    """Return 3, which takes 20% fewer instructions per window than 1, unless the last tile repeats too many windows."""
    return 3 if position_count >= 3 and round_up(position_count, 3) * 4 <= position_count * 5 else 1


def _choose_block_outputs(matvec: MatVec, tile_outputs: int, padded_reduction_size: int) -> int:
    """Return the number of outputs per block: a multiple of ``tile_outputs`` that limits the scratch memory."""
    max_outputs = MAX_BLOCK_OUTPUTS
    if WeightPacking.from_type(matvec.weight_type).bits:
        max_outputs = min(max_outputs, MAX_UNPACKED_BYTES // padded_reduction_size)
    tiles_per_group = divide_rounding_up(matvec.output_channels // matvec.group_count, tile_outputs)
    return min(max(max_outputs // tile_outputs, 1), tiles_per_group) * tile_outputs


def _emit_dsp_microkernel(unit: TranslationUnit, matvec: MatVec, weight_type: Integer) -> _Microkernel:
    tile_rows, word_count = (
        _choose_tile_rows(matvec.window.position_count),
        divide_rounding_up(matvec.reduction_size, 4),
    )
    tile_outputs, min_chunks = 2 if tile_rows == 3 else 4, divide_rounding_up(word_count, MAX_CHUNK_STEPS)
    chunk_count = next((count for count in range(min_chunks, 2 * min_chunks) if word_count % count == 0), min_chunks)
    step_count = divide_rounding_up(word_count, chunk_count)
    is_fused = weight_type.lo > -128 and not WeightPacking.from_type(weight_type).bits
    padded_size = chunk_count * step_count * 4
    block_outputs = _choose_block_outputs(matvec, tile_outputs, padded_size)
    unit.define_constants(
        step_count=step_count,
        chunk_count=chunk_count,
        is_fused=is_fused,
        widened_inputs_offset=unit.allocate_scratch(padded_size * tile_rows * 2),
        sums_offset=unit.allocate_scratch(chunk_count * tile_rows * block_outputs * 4),
    )

    def reorder_weights(weights: Array) -> Array:
        # From [tile, word, byte, chunk, step, half, parity] to [chunk, tile, step, parity, word, half, byte].
        split = weights.reshape(-1, tile_outputs // 2, 2, chunk_count, step_count, 2, 2)
        reordered = split.transpose(3, 0, 4, 6, 1, 5, 2).copy()
        if is_fused:  # a negative low byte borrows from the high byte, so that the int16 equals 256 * high + low
            reordered[..., 1] -= reordered[..., 0] < 0
        return reordered

    return _Microkernel(
        "dsp", tile_rows, tile_outputs, block_outputs, padded_size, word_count * 4, reorder_weights, copies_windows=True
    )


def _emit_helium_microkernel(unit: TranslationUnit, matvec: MatVec) -> _Microkernel:
    tile_rows, step_count = (
        _choose_tile_rows(matvec.window.position_count),
        divide_rounding_up(matvec.reduction_size, 16),
    )
    tile_outputs, padded_size = 4, step_count * 16
    outputs_per_pass = 2 if tile_rows == 3 else 4
    block_outputs = _choose_block_outputs(matvec, tile_outputs, padded_size)
    unit.define_constants(step_count=step_count, sums_offset=unit.allocate_scratch(tile_rows * block_outputs * 4))

    def reorder_weights(weights: Array) -> Array:
        return weights.reshape(-1, outputs_per_pass, step_count, 16).swapaxes(1, 2)

    return _Microkernel("helium", tile_rows, tile_outputs, block_outputs, padded_size, padded_size, reorder_weights)


def _emit_portable_microkernel(unit: TranslationUnit, layer: Layer, matvec: MatVec) -> _Microkernel:
    isa, accumulator_dtype, reduction_size = unit.isa, get_lane_dtype(layer.accumulator_type), matvec.reduction_size
    if accumulator_dtype == "float32":
        register_budget = isa.float_accumulator_registers
    else:
        register_budget = isa.accumulator_registers * 4 // np.dtype(accumulator_dtype).itemsize
    tile_rows = min(isqrt(register_budget), matvec.window.position_count)
    vectors_per_group = divide_rounding_up(matvec.output_channels // matvec.group_count, isa.lanes)
    tile_vectors = min(register_budget // tile_rows, 4, vectors_per_group)
    tile_outputs = tile_vectors * isa.lanes
    unit.type_aliases["Dot"] = "bk::PortableDot<Input0, Weight, Accumulator>"
    unit.define_constants(
        tile_vectors=tile_vectors,
        has_initial_sums=False,
        row_runs=1,
        column_runs=1,
        row_run_step=0,
        column_run_step=0,
        steps_per_run=reduction_size,
        step_unroll=choose_step_unroll(reduction_size, tile_rows * tile_vectors, MAX_UNROLLED_MULTIPLY_ADDS),
    )
    return _Microkernel("portable", tile_rows, tile_outputs, tile_outputs, reduction_size, reduction_size, np.transpose)
