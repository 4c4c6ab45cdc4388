"""Estimates LUTs, block RAMs and DSPs before synthesis. The coefficients are fitted to Yosys's results for the ECP5."""

import math
from dataclasses import dataclass
from typing import assert_never

from msgspec import Struct

from ..config.board import Resources
from ..hardware.compute_units import (
    MAX_TRUTH_TABLE_BITS,
    MIN_DSP_OPERAND_BITS,
    UNREACHABLE_SOFTMAX,
    ComputeUnit,
    SlidingWindowBuffer,
    require_integer_activation,
    round_up_to_power_of_two,
)
from ..hardware.dataflow_graph import Edge
from ..ir.activations import Bias, Lookup, OpSequence, PiecewiseConstant, Requantize, Segments, Threshold
from ..ir.layers import ArgMax, Binary, Map, MatVec, Pool, Product, Rearrange, Softmax
from ..ir.streams import Ports
from ..targets.family import FpgaFamily

PACKING_FACTOR = 0.83  # the fraction of the components' LUTs that remains after ABC merges adjacent logic


class Cost(Struct, frozen=True):
    """An estimated resource usage."""

    luts: int = 0
    brams: int = 0
    dsps: int = 0

    def __add__(self, other: Cost) -> Cost:
        return Cost(self.luts + other.luts, self.brams + other.brams, self.dsps + other.dsps)

    def __mul__(self, count: int) -> Cost:
        return Cost(self.luts * count, self.brams * count, self.dsps * count)

    def compute_utilization(self, available: Resources) -> dict[str, float]:
        """Return the used fraction of each ``available`` resource. Any use of an absent resource exceeds 1."""
        return {name: getattr(self, name) / max(getattr(available, name), 0.5) for name in self.__struct_fields__}

    def compute_area(self, available: Resources) -> float:
        """Return the sum of the used fractions of the ``available`` resources."""
        return sum(self.compute_utilization(available).values())


def _estimate_logic(unpacked_luts: float) -> Cost:
    return Cost(round(unpacked_luts * PACKING_FACTOR))


def _estimate_counter(modulus: int) -> Cost:
    return _estimate_logic(1.5 * modulus.bit_length() + 2) if modulus > 1 else Cost()


@dataclass(frozen=True)
class Estimator:
    """The resource model of the Verilog kernels on one FPGA family."""

    family: FpgaFamily
    use_dsps: bool

    def estimate_bram(self, width: int, depth: int) -> Cost:
        """Return the cost of a memory in the fewest block RAMs, with the multiplexer between its banks."""

        def count_blocks_and_banks(block_width: int, block_depth: int) -> tuple[int, int]:
            bank_count = -(-depth // block_depth)
            return -(-width * bank_count // block_width), bank_count

        block_count, bank_count = min(count_blocks_and_banks(*shape) for shape in self.family.bram_shapes)
        return Cost(luts=round(0.7 * width * (bank_count - 1)), brams=block_count)

    def estimate_ram(self, width: int, depth: int) -> Cost:
        """Return the cost of a writable memory in LUT RAM, registers or block RAM, as synthesis would choose."""
        bram_cost = self.estimate_bram(width, depth)
        bank_count = -(-depth // 16)
        cell_count = -(-width // 4) * bank_count  # a LUT RAM cell is 16 x 4 bits
        if self.family.has_lut_ram and cell_count * 4 < 128 * bram_cost.brams:
            return _estimate_logic(6 * cell_count + 0.7 * width * (bank_count - 1))
        return _estimate_logic(width * depth * 0.8) if width * depth <= 64 else bram_cost

    def estimate_multiplier(self, a_bits: int, b_bits: int) -> Cost:
        """Return the cost of a multiplier with operands of ``a_bits`` and ``b_bits``."""
        if not self.use_dsps or min(a_bits, b_bits) < MIN_DSP_OPERAND_BITS:
            return _estimate_logic(2.6 * a_bits * b_bits)
        dsp_count = math.prod(-(-bits // self.family.dsp_operand_bits) for bits in (a_bits, b_bits))
        return Cost(luts=round((dsp_count - 1) * 0.6 * (a_bits + b_bits)), dsps=dsp_count)

    def estimate_fifo(self, width: int, depth: int) -> Cost:
        """Return the cost of a FIFO for ``depth`` beats of ``width`` bits."""
        return self.estimate_ram(width, depth) + _estimate_logic(5 * depth.bit_length() + 4)

    def estimate_layer(self, unit: ComputeUnit) -> Cost:
        """Return the cost of ``unit``. Raise Error if its layer has a float type or a float activation."""
        downsizer_bits = (unit.pe - unit.output_lanes) * unit.accumulator_type.signed_bits
        cost = _estimate_logic(10) + _estimate_counter(unit.cycles_per_result) * 2 + _estimate_logic(downsizer_bits)
        for buffer, element_type, lanes in zip(unit.window_buffers, unit.input_types, unit.input_lanes, strict=False):
            cost += self._estimate_window_buffer(buffer, element_type.bits * lanes)
        cost += self.estimate_fifo(unit.output_type.bits * unit.output_lanes, unit.output_fifo_depth)
        clamp_luts = 3 * unit.unclamped_output_type.signed_bits if unit.layer.is_calibrated else 0
        lane_cost = (
            self._estimate_activation(unit) + _estimate_counter(unit.activation_rows) + _estimate_logic(clamp_luts)
        )
        return cost + self._estimate_primitive(unit) + lane_cost * unit.output_lanes

    def estimate_edge(self, edge: Edge) -> Cost:
        """Return the cost of the fork, FIFOs and width converters of ``edge``."""
        stream, cost = edge.stream, _estimate_logic(3 * len(edge.branches[1:]))
        for branch in edge.branches:
            common_lanes = math.lcm(stream.lanes, branch.lanes)
            cost += _estimate_counter(common_lanes // stream.lanes) + _estimate_counter(common_lanes // branch.lanes)
            cost += _estimate_logic((common_lanes - branch.lanes) * stream.type.bits)
            if branch.fifo_depth:
                cost += self.estimate_fifo(stream.bits, branch.fifo_depth)
            if branch.is_port:
                cost += _estimate_counter(stream.beats)
        return cost

    def estimate_shell(self, ports: Ports) -> Cost:
        """Return the cost of the host interface, which buffers one sample for each of ``ports``."""
        cost = _estimate_logic(330)
        for stream in (*ports.inputs, *ports.outputs):
            cost += self.estimate_fifo(stream.bits, round_up_to_power_of_two(stream.beats)) + _estimate_logic(30)
        return cost

    def _estimate_window_buffer(self, buffer: SlidingWindowBuffer, width: int) -> Cost:
        counters = sum((_estimate_counter(loop.trip_count) for loop in buffer.loops), Cost())
        address_luts = 7 * buffer.depth.bit_length() + (40 if buffer.image_shape else 0) + 14
        return counters + _estimate_logic(address_luts) + self.estimate_ram(width, buffer.depth)

    def _estimate_primitive(self, unit: ComputeUnit) -> Cost:
        match primitive := unit.layer.primitive:
            case MatVec():
                assert unit.operand_types
                lanes = unit.pe * unit.simd
                row_count = primitive.weights.size // lanes
                cost = self._estimate_dot_products(unit) + _estimate_counter(row_count)
                cost += self.estimate_bram(lanes * unit.operand_types[1].bits, row_count)
                return cost + Cost(brams=1 if primitive.pad_value.ndim else 0)
            case Product():
                return self._estimate_dot_products(unit)
            case Pool():
                rom_count = (1 if primitive.pad_value.ndim else 0) + (0 if primitive.is_minimum is None else 1)
                return Cost(luts=2 * unit.accumulator_type.signed_bits * unit.pe, brams=rom_count)
            case Binary():
                return self._estimate_binary(unit, primitive)
            case Rearrange():
                return self._estimate_rearrange(unit)
            case ArgMax():
                return _estimate_logic(2 * unit.input_types[0].bits * unit.pe)
            case Map():
                return Cost()
            case Softmax():
                raise AssertionError(UNREACHABLE_SOFTMAX)
            case _:
                assert_never(primitive)

    def _estimate_dot_products(self, unit: ComputeUnit) -> Cost:
        assert unit.operand_types
        x, w = unit.operand_types
        max_term = x.multiply_range(w).level_count - 1
        term_bits = (max_term // 2 if x.bipolar and w.bipolar else max_term).bit_length()
        if x.bits + w.bits <= MAX_TRUTH_TABLE_BITS:
            multiplier = _estimate_logic(term_bits)
        else:
            multiplier = self.estimate_multiplier(x.bits, w.bits)
        adder_luts = 2 * unit.accumulator_type.signed_bits + 1.9 * (term_bits + 0.6) * (unit.simd - 1)
        return multiplier * (unit.pe * unit.simd) + _estimate_logic(unit.pe * adder_luts)

    def _estimate_binary(self, unit: ComputeUnit, binary: Binary) -> Cost:
        adder_luts, operand_type = 1.5 * unit.accumulator_type.signed_bits, binary.operand_type
        if binary.tables is not None and operand_type is not None:
            bits = operand_type.signed_bits
            operator = self.estimate_multiplier(bits, bits) if binary.function == "mul" else _estimate_logic(adder_luts)
            return (self.estimate_bram(bits, 256) * 2 + operator) * unit.pe
        if binary.function == "mul":
            left, right = unit.input_types
            return self.estimate_multiplier(left.bits, right.bits) * unit.pe
        cost = _estimate_logic(adder_luts * unit.pe)
        if operand_type is not None:
            cost += self.estimate_bram(2 * operand_type.signed_bits * unit.pe, 64)
            for element_type in unit.input_types:
                cost += self.estimate_multiplier(element_type.bits, operand_type.bits) * unit.pe
        return cost

    def _estimate_rearrange(self, unit: ComputeUnit) -> Cost:
        beat_counts = [tensor.size // unit.pe for tensor in unit.layer.inputs]
        cost = self.estimate_bram(max(beat_counts).bit_length() + 2, unit.results_per_sample)
        cost += _estimate_counter(unit.results_per_sample) * 2
        for element_type, beats in zip(unit.input_types, beat_counts, strict=True):
            width = element_type.bits * unit.pe
            cost += self.estimate_ram(width, 2 * beats) + _estimate_counter(beats) + _estimate_logic(12 + width)
        return cost

    def _estimate_activation(self, unit: ComputeUnit) -> Cost:
        """Return the cost of the activation in one output lane."""
        require_integer_activation(unit.layer)
        x_bits, y_bits = unit.accumulator_type.signed_bits, unit.unclamped_output_type.signed_bits
        row_count = unit.activation_rows
        match activation := unit.layer.activation:
            case OpSequence():
                return Cost()
            case Threshold():
                return self._estimate_threshold_search(unit)
            case PiecewiseConstant():
                value_rom = self.estimate_bram(y_bits, row_count << unit.search_depth)
                return self._estimate_threshold_search(unit) + value_rom
            case Segments():
                width = y_bits + activation.shift
                cost = self.estimate_bram(2 * width, row_count << unit.search_depth) + _estimate_logic(width)
                return cost + self._estimate_threshold_search(unit) + self.estimate_multiplier(width, x_bits)
            case Bias():
                return self.estimate_bram(y_bits, row_count) + _estimate_logic(y_bits - activation.shift)
            case Requantize():
                rom_bits, luts = (105, 330) if activation.condition == "never" else (166, 530)
                cost = self.estimate_bram(rom_bits + 3 * y_bits, row_count) + _estimate_logic(luts + 14 * y_bits)
                return cost + self.estimate_multiplier(x_bits, 32)
            case Lookup(shift=0):
                depth = row_count * round_up_to_power_of_two(activation.table.shape[1])
                return self.estimate_bram(y_bits, depth) + _estimate_logic(x_bits)
            case Lookup():
                depth = row_count * round_up_to_power_of_two(activation.table.shape[1] - 1)
                interpolation = self.estimate_multiplier(y_bits, activation.shift + 1) + _estimate_logic(2 * y_bits)
                return self.estimate_bram(2 * y_bits, depth) + _estimate_logic(x_bits) + interpolation
            case _:
                assert_never(activation)

    def _estimate_threshold_search(self, unit: ComputeUnit) -> Cost:
        bits, depth, row_count = unit.accumulator_type.signed_bits, unit.search_depth, unit.activation_rows
        first_stage_thresholds = min(2**depth - 1, 3)
        comparator_count = first_stage_thresholds + max(depth - 2, 0)
        cost = self.estimate_bram(first_stage_thresholds * bits + 1, row_count)
        cost += _estimate_logic(comparator_count * (bits + 4) * 1.3 + bits)
        return sum((self.estimate_bram(bits, row_count << level) for level in range(2, depth)), cost)
