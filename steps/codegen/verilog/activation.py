"""Generates the ROMs and template fields of a layer's activation. Each output lane has its own ROMs."""

from typing import Any, assert_never

import numpy as np

from ...hardware.compute_units import ComputeUnit
from ...ir.activations import (
    Bias,
    Lookup,
    OpSequence,
    PiecewiseConstant,
    Requantize,
    SearchActivation,
    Segments,
    Threshold,
)
from ...ir.arrays import Array
from ...ir.types import Integer
from ...runtime.bit_packing import to_bits
from .module import RomSet

CONDITIONS = ("never", "odd", "negative", "not_negative")  # indexed by CONDITION in bk_requantize.v


def emit_activation(unit: ComputeUnit, roms: RomSet) -> dict[str, Any]:
    """Add the activation ROMs of ``unit`` to ``roms``, and return the fields that activation.v.j2 reads."""
    activation = unit.layer.activation
    row_count = unit.activation_rows if isinstance(activation, Lookup) else max(unit.activation_rows, 2)
    fields: dict[str, Any] = {"row_count": row_count, "y_bits": unit.unclamped_output_type.signed_bits}
    for lane in range(unit.output_lanes):  # all lanes have the same fields
        channels = (np.arange(row_count) * unit.output_lanes + lane) % activation.period
        fields |= _emit_lane(unit, channels, roms, f"activation{lane}")
    return fields


def _emit_lane(unit: ComputeUnit, channels: Array, roms: RomSet, name: str) -> dict[str, Any]:
    """Add the ROMs of a lane that processes ``channels``. The field ``variant`` selects a branch of the template."""
    y_bits = unit.unclamped_output_type.signed_bits
    match activation := unit.layer.activation:
        case OpSequence():
            return {"variant": "identity", "y_bits": unit.accumulator_type.signed_bits}
        case Threshold():
            return {"variant": "threshold", **_emit_threshold_search(unit, activation, channels, roms, name)}
        case PiecewiseConstant():
            fields = _emit_threshold_search(unit, activation, channels, roms, name)
            roms.add_rom(name, to_bits(activation.values[channels].reshape(-1, 1), y_bits))
            return {"variant": "piecewise_constant", **fields}
        case Segments():
            fields = _emit_threshold_search(unit, activation, channels, roms, name)
            coefficients = np.stack([activation.slopes, activation.intercepts], axis=2)[channels].reshape(-1, 2)
            roms.add_rom(name, to_bits(coefficients, y_bits + activation.shift))
            return {"variant": "segments", **fields}
        case Bias():
            roms.add_rom(name, to_bits(activation.bias[channels, None], y_bits))
            return {"variant": "bias"}
        case Requantize():
            return {"variant": "requantize", **_emit_requantize(activation, channels, y_bits, roms, name)}
        case Lookup():
            return {"variant": "lookup", **_emit_lookup(activation, channels, y_bits, roms, name)}
        case _:
            assert_never(activation)


def _emit_threshold_search(
    unit: ComputeUnit, activation: SearchActivation, channels: Array, roms: RomSet, name: str
) -> dict[str, int]:
    """Add one ROM per stage of bk_threshold_search.v."""
    x, depth = unit.accumulator_type, unit.search_depth
    thresholds = activation.thresholds[channels].astype(np.int64)
    if isinstance(activation, Threshold):
        is_descending = activation.is_descending[channels, None]
    else:
        is_descending = np.zeros((len(channels), 1), bool)
    # x < t is equivalent to ~x >= -t, so a descending channel is an ascending one over the inverted input.
    thresholds = np.where(is_descending, -thresholds[:, ::-1], thresholds)
    threshold_type = Integer(x.lo, x.hi + 1).union_range(Integer(-x.hi - 1, -x.lo))
    bits, unused_count = threshold_type.signed_bits, 2**depth - 1 - thresholds.shape[1]
    thresholds = np.pad(thresholds, ((0, 0), (0, unused_count)), constant_values=threshold_type.hi)
    later_stage_count = max(depth - 2, 0)  # the first stage resolves two levels
    stride = 2**later_stage_count
    first_stage_bits = to_bits(thresholds[:, stride - 1 :: stride], bits)
    roms.add_rom(f"{name}a", np.hstack([first_stage_bits, is_descending.astype(np.uint8)]))
    for stage in range(1, later_stage_count + 1):
        midpoints = thresholds[:, (stride >> stage) - 1 :: stride >> (stage - 1)]
        roms.add_rom(f"{name}{chr(ord('a') + stage)}", to_bits(midpoints.reshape(-1, 1), bits))
    return {"threshold_bits": bits, "search_depth": depth}


def _emit_requantize(activation: Requantize, channels: Array, y_bits: int, roms: RomSet, name: str) -> dict[str, int]:
    bound_bits = y_bits + 2  # the offset is a zero point, so it is no wider than the output
    correction = activation.rounding_correction
    columns = (
        (activation.multiplier, 32),
        (activation.bias, 64),
        (np.zeros_like(correction), 1) if activation.condition == "never" else (correction, 62),
        (activation.shift, 6),
        (activation.lo - activation.offset, bound_bits),
        (activation.hi - activation.offset, bound_bits),
        (activation.offset, y_bits),
    )
    roms.add_rom(name, np.hstack([to_bits(values[channels, None], bits) for values, bits in columns]))
    return {"condition": CONDITIONS.index(activation.condition), "bound_bits": bound_bits}


def _emit_lookup(activation: Lookup, channels: Array, y_bits: int, roms: RomSet, name: str) -> dict[str, int]:
    table = activation.table[channels].astype(np.int64)
    columns = [(table[:, :-1], y_bits), (np.diff(table), y_bits + 1)] if activation.shift else [(table, y_bits)]
    entry_count = columns[0][0].shape[1]
    index_bits = max(entry_count - 1, 1).bit_length()
    padding = (0, 0), (0, 2**index_bits - entry_count)
    roms.add_rom(name, np.hstack([to_bits(np.pad(values, padding).reshape(-1, 1), bits) for values, bits in columns]))
    return {"index_bits": index_bits}
