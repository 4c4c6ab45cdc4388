"""The codegen step for one layer's Verilog: a module that depends only on structure, and the contents of its ROMs."""

from collections.abc import Sequence
from typing import Any, assert_never

import numpy as np

from ...engine.files import Files
from ...hardware.compute_units import (
    MAX_TRUTH_TABLE_BITS,
    MIN_DSP_OPERAND_BITS,
    UNREACHABLE_SOFTMAX,
    AddressLoop,
    ComputeUnit,
    CursorField,
    SlidingWindowBuffer,
    build_gather_table,
)
from ...hardware.dataflow_graph import Parallelism
from ...ir.arrays import Array
from ...ir.layers import ArgMax, Binary, Map, MatVec, Pool, Product, Rearrange, Softmax, read_layer
from ...runtime.bit_packing import encode_elements, to_bits
from ..artifacts import LAYER_TEMPLATE, PRIMITIVE_TEMPLATES
from .activation import emit_activation
from .module import Parameters, RomSet, format_packed_array, render_module


def generate_layer(files: Files, parallelism: Parallelism, use_dsps: bool) -> Files:
    """Return the module and the ROM files of the layer in ``files``."""
    layer = read_layer(files)
    unit, roms = ComputeUnit(layer, parallelism.pe, parallelism.simd), RomSet()
    primitive_fields = _emit_primitive(unit, roms, use_dsps)
    module = render_module(
        files,
        LAYER_TEMPLATE,
        primitive_template=PRIMITIVE_TEMPLATES[layer.primitive_name],
        unit=unit,
        layer=layer,
        inputs=list(zip(unit.input_types, unit.input_lanes, strict=True)),
        buffer_parameters=[_compute_buffer_parameters(buffer) for buffer in unit.window_buffers],
        accumulator_bits=unit.accumulator_type.signed_bits,
        activation=emit_activation(unit, roms),
        use_dsps=int(use_dsps),
        **primitive_fields,
    )
    return module | roms.to_files()


def _emit_primitive(unit: ComputeUnit, roms: RomSet, use_dsps: bool) -> dict[str, Any]:
    """Add the primitive's ROMs to ``roms``, and return the fields that its template reads."""
    match primitive := unit.layer.primitive:
        case MatVec():
            assert unit.operand_types
            x_type, weight_type = unit.operand_types
            weights = unit.arrange_weights(primitive.weights).reshape(-1, unit.pe * unit.simd)
            return {
                "pad_rom": _emit_pad_value(primitive.pad_value, x_type.bits, roms),
                "weight_rom": roms.add_sequential_rom("weights", encode_elements(weights, weight_type)),
                "dot_parameters": _compute_dot_parameters(unit, use_dsps),
            }
        case Product():
            return {"weight_rom": None, "dot_parameters": _compute_dot_parameters(unit, use_dsps)}
        case Pool(is_minimum=is_minimum):
            pad_rom, minimum_rom = _emit_pad_value(primitive.pad_value, unit.accumulator_type.signed_bits, roms), None
            if is_minimum is not None:
                minimum_rom = roms.add_sequential_rom("minimum", is_minimum.reshape(-1, unit.pe).astype(np.uint8))
            return {"pad_rom": pad_rom, "minimum_rom": minimum_rom}
        case Binary():
            return _emit_binary(unit, primitive, roms)
        case Rearrange():
            return _emit_gather_table(unit, primitive, roms)
        case ArgMax() | Map():
            return {}
        case Softmax():
            raise AssertionError(UNREACHABLE_SOFTMAX)
        case _:
            assert_never(primitive)


def _emit_pad_value(pad_value: Array, bits: int, roms: RomSet) -> Parameters | None:
    """Return the parameters of a ROM with ``pad_value``, or None if that is a scalar, which is always zero."""
    return roms.add_sequential_rom("fill", to_bits(pad_value[None], bits)) if pad_value.ndim else None


def _emit_binary(unit: ComputeUnit, binary: Binary, roms: RomSet) -> dict[str, Any]:
    operand_bits = binary.operand_type.signed_bits if binary.operand_type else 0
    multiplier_rom = None
    if binary.tables is not None:
        for operand, table in zip("ab", binary.tables, strict=True):
            roms.add_rom(operand, to_bits(table[:, None], operand_bits))
    elif binary.multipliers is not None:
        period = binary.multipliers.shape[1]
        rows = binary.multipliers.T[np.arange(np.lcm(period, unit.pe)) % period].reshape(-1, 2 * unit.pe)
        multiplier_rom = roms.add_sequential_rom("multipliers", to_bits(rows, operand_bits))
    return {"operand_bits": operand_bits, "multiplier_rom": multiplier_rom, "min_dsp_bits": MIN_DSP_OPERAND_BITS}


def _emit_gather_table(unit: ComputeUnit, rearrange: Rearrange, roms: RomSet) -> dict[str, Any]:
    """Add a ROM with one row per output beat: the address to read, the input to read, and the pad values."""
    layer, pe = unit.layer, unit.pe
    input_indices, offsets = (column[::pe, None] for column in build_gather_table(rearrange, layer.output.size))
    address_bits = [max(tensor.size // pe - 1, 1).bit_length() for tensor in layer.inputs]
    select_bits = len(layer.inputs).bit_length()
    selectors = input_indices % (len(layer.inputs) + 1)  # padding follows the last input
    columns = [to_bits(offsets // pe, max(address_bits)), to_bits(selectors, select_bits)]
    pad_lanes = 0
    if rearrange.pad_value is not None:
        pad_lanes = pe if rearrange.pad_value.size > 1 else 1
        pad_values = np.resize(rearrange.pad_value, (len(offsets), pad_lanes))
        columns.append(to_bits(pad_values, unit.accumulator_type.signed_bits))
    gather_rom = roms.add_sequential_rom("table", np.hstack(columns))
    return {"gather_rom": gather_rom, "address_bits": address_bits, "select_bits": select_bits, "pad_lanes": pad_lanes}


def _compute_dot_parameters(unit: ComputeUnit, use_dsps: bool) -> Parameters:
    """Return the parameters of bk_dot.v that describe its terms and its adder tree."""
    assert unit.operand_types
    x, w = unit.operand_types
    product_type, uses_truth_tables = x.multiply_range(w), x.bits + w.bits <= MAX_TRUTH_TABLE_BITS
    if uses_truth_tables:
        min_product = product_type.lo
    elif product_type.signed:
        min_product = -(2 ** (product_type.bits - 1))
    else:
        min_product = 0
    max_term = product_type.hi - min_product
    if x.bipolar and w.bipolar:
        max_term //= 2
    return {
        "MIN_PRODUCT": f"-64'sd{-min_product}" if min_product < 0 else f"64'sd{min_product}",
        "MAX_TERM": f"64'd{max_term}",
        "TERM_BITS": max_term.bit_length() if uses_truth_tables else product_type.bits,
        "TREE_STAGES": unit.tree_stages,
        "USE_DSP": int(use_dsps and min(x.bits, w.bits) >= MIN_DSP_OPERAND_BITS),
    }


def _compute_extent(loops: Sequence[AddressLoop], field: CursorField) -> int:
    """Return the change of the cursor's ``field`` from the first iteration of ``loops`` to the last."""
    return sum((loop.trip_count - 1) * getattr(loop.stride, field) for loop in loops)


def _compute_deltas(loops: Sequence[AddressLoop], field: CursorField, sample_stride: int) -> list[int]:
    """Return the change of the cursor's ``field`` when each of ``loops`` advances, then that for the next sample.

    ``loops`` are innermost first. Advancing one of them also rewinds all loops inside it.
    """
    strides = [*(getattr(loop.stride, field) for loop in loops), sample_stride]
    return [stride - _compute_extent(loops[:level], field) for level, stride in enumerate(strides)]


def _compute_buffer_parameters(buffer: SlidingWindowBuffer) -> Parameters:
    """Return the Verilog parameters of ``buffer``, except for its width."""
    loops, start = buffer.generated_loops[::-1], buffer.start
    address_deltas = _compute_deltas(loops, "address", buffer.sample_beats)
    oldest_deltas = _compute_deltas(loops, "oldest", buffer.sample_beats)
    max_distance = buffer.depth + max(map(abs, address_deltas + oldest_deltas)) + abs(start.address)
    if buffer.image_shape:  # in padding, the read address can lead the stream by the extent of the loops
        max_distance += _compute_extent(loops, "address") + buffer.sample_beats
    parameters: Parameters = {
        "DEPTH": buffer.depth,
        "DISTANCE_BITS": max_distance.bit_length() + 1,
        "LEVELS": len(loops),
        "TRIP_COUNTS": format_packed_array([loop.trip_count for loop in loops]),
        "START_ADDRESS": start.address,
        "ADDRESS_DELTAS": format_packed_array(address_deltas),
        "START_OLDEST": start.oldest,
        "OLDEST_DELTAS": format_packed_array(oldest_deltas),
    }
    if buffer.image_shape:
        row_count, column_count = buffer.image_shape
        max_extent = max(_compute_extent(loops, "row"), _compute_extent(loops, "column"), row_count, column_count)
        parameters |= {
            "COORDINATE_BITS": (max_extent - min(start.row, start.column)).bit_length() + 1,
            "ROWS": row_count,
            "START_ROW": start.row,
            "ROW_DELTAS": format_packed_array(_compute_deltas(loops, "row", 0)),
            "COLUMNS": column_count,
            "START_COLUMN": start.column,
            "COLUMN_DELTAS": format_packed_array(_compute_deltas(loops, "column", 0)),
        }
    return parameters
