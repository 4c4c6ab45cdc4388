"""The codegen step for one layer's HLS header: its tables, and the traits that parameterize its kernels."""

import textwrap
from dataclasses import dataclass, field
from itertools import batched
from typing import NamedTuple, assert_never

import numpy as np

from ...engine.files import Files
from ...hardware.compute_units import UNREACHABLE_SOFTMAX, ComputeUnit, build_gather_table
from ...hardware.dataflow_graph import Parallelism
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
from ...ir.layers import ArgMax, Binary, Map, MatVec, Pool, Product, Rearrange, Softmax, read_layer
from ...ir.types import ZERO, Integer
from ...tools.jinja import render_template
from ..artifacts import HLS_LAYER_HEADER, HLS_LAYER_TEMPLATE

VALUES_PER_LINE = 16


class Table(NamedTuple):
    """A constant C++ array."""

    element_type: str
    shape: tuple[int, ...]
    initializer: str
    partitioned_axes: range  # the axes that are read in parallel, counted from 1


@dataclass
class Header:
    """The declarations of a layer's header. All except the tables are members of its ``Layer`` struct."""

    is_parallel: bool
    tables: dict[str, Table] = field(default_factory=dict)
    types: dict[str, Integer] = field(default_factory=dict)
    constants: dict[str, int | str] = field(default_factory=dict)  # each name gets the prefix "k"
    functions: dict[str, list[str]] = field(default_factory=dict)  # statements, by signature

    def add_table(self, name: str, array: Array, lane_axis_count: int = 0) -> str:
        """Declare ``array`` and return ``name``. The ``lane_axis_count`` axes after the first are read in parallel."""
        values = array.astype(np.int64).ravel().tolist()
        lines = (", ".join(map(str, line)) for line in batched(values, VALUES_PER_LINE, strict=False))
        dtype = Integer(min(*values, -1), max(*values, 0)).dtype
        partitioned_axes = range(1 if self.is_parallel else 2, lane_axis_count + 2)
        self.tables[name] = Table(
            f"{dtype}_t", array.shape, textwrap.indent(",\n".join(lines), "    "), partitioned_axes
        )
        return name


def generate_layer_header(files: Files, parallelism: Parallelism | None) -> Files:
    """Return the layer's header. ``parallelism`` is None for ``io: parallel``, which unrolls the smallest folding."""
    layer = read_layer(files)
    unit = ComputeUnit(layer, parallelism.pe, parallelism.simd) if parallelism else ComputeUnit(layer, 1, 1)
    header = Header(is_parallel=parallelism is None)
    header.constants |= {
        "Size": layer.output.size,
        "Pe": unit.pe,
        "Simd": unit.simd,
        "CyclesPerResult": unit.cycles_per_result,
        "ActivationRows": unit.activation_rows,
        "MinOutput": unit.output_type.lo,
        "MaxOutput": unit.output_type.hi,
    }
    kernel = _emit_primitive(header, unit)
    header.functions["int64_t apply_activation(int64_t x, int row, int lane)"] = _emit_activation(header, unit)
    source = render_template(files[HLS_LAYER_TEMPLATE], files, unit=unit, layer=layer, kernel=kernel, **vars(header))
    return HLS_LAYER_HEADER.write(source)


def _emit_primitive(header: Header, unit: ComputeUnit) -> str | None:
    """Add the primitive's declarations to ``header``, and return the name of its kernel, if it has one."""
    layer, pe, constants, functions = unit.layer, unit.pe, header.constants, header.functions
    match primitive := layer.primitive:
        case MatVec():
            assert unit.operand_types
            weights = unit.arrange_weights(primitive.weights)
            header.types |= {"Operand": unit.operand_types[0].union_range(ZERO), "Weight": unit.operand_types[1]}
            constants |= {"Rows": len(weights), "IsDepthwise": primitive.is_depthwise}
            weight = f"bk::Element<Weight>::from_value({header.add_table('weights', weights, 2)}[row][lane][i])"
            functions["int64_t get_pad_value()"] = [f"return {primitive.pad_value.item()}"]
            functions["Weight get_weight(int row, int lane, int i)"] = [f"return {weight}"]
            return "compute_matvec"
        case Product():
            return "compute_product"
        case Pool(window=window, is_minimum=flags):
            constants |= {"Rows": window.channels // pe * unit.cycles_per_result, "IsSum": primitive.function == "sum"}
            constants |= {"MinResult": unit.accumulator_type.lo, "MaxResult": unit.accumulator_type.hi}
            is_minimum = "false" if flags is None else f"{header.add_table('minimum_flags', flags)}[channel]"
            functions["int64_t get_pad_value()"] = [f"return {primitive.pad_value.item()}"]
            functions["bool is_minimum(int channel)"] = [f"return {is_minimum}"]
            return "compute_pool"
        case Binary(multipliers=multipliers, tables=tables):
            period = 1 if multipliers is None else multipliers.shape[1]
            constants |= {"Rows": int(np.lcm(period, pe)) // pe, "Function": f"bk::Binary::{primitive.function}"}
            operand = "x" if tables is None else f"{header.add_table('entries', tables.T, 1)}[x & 255][side]"
            if multipliers is not None:
                operand += f" * {header.add_table('multipliers', multipliers.T, 1)}[channel % {period}][side]"
            functions["int64_t convert_operand(int side, int64_t x, int channel)"] = [f"return {operand}"]
            return "compute_binary"
        case Rearrange(pad_value=pad_values):
            input_indices, offsets = (column[::pe] for column in build_gather_table(primitive, layer.output.size))
            input_index = f"{header.add_table('input_indices', input_indices)}[beat]"
            address = f"{header.add_table('addresses', offsets // pe)}[beat]"
            pad_value = "0"
            if pad_values is not None:
                pad_value = f"{header.add_table('padding', pad_values)}[element % {pad_values.size}]"
            functions["int get_input_index(int beat)"] = [f"return {input_index}"]
            functions["int get_address(int beat)"] = [f"return {address}"]
            functions["int64_t get_pad_value(int element)"] = [f"return {pad_value}"]
            return "gather_beats"
        case ArgMax():
            header.types["Operand"] = unit.input_types[0].union_range(ZERO)
            constants["SelectLastIndex"] = primitive.select_last_index
            return "compute_argmax"
        case Map():
            return None
        case Softmax():
            raise AssertionError(UNREACHABLE_SOFTMAX)
        case _:
            assert_never(primitive)


def _emit_activation(header: Header, unit: ComputeUnit) -> list[str]:
    """Add the activation's tables to ``header``, and return the statements that apply it to ``x``."""
    activation, x_type, y_type = unit.layer.activation, unit.accumulator_type, unit.unclamped_output_type
    channels = np.arange(unit.activation_rows * unit.output_lanes).reshape(-1, unit.output_lanes) % activation.period

    def add_channel_table(name: str, array: Array) -> str:
        """Declare ``array`` with a separate copy per lane, and return the expression for the current channel."""
        return f"{header.add_table(name, array[channels], 1)}[row][lane]"

    def emit_search(activation: SearchActivation) -> str:
        padding = (0, 0), (0, 2**unit.search_depth - 1 - activation.thresholds.shape[1])
        thresholds = np.pad(activation.thresholds.astype(np.int64), padding, constant_values=x_type.hi + 1)
        row = add_channel_table("thresholds", thresholds)
        return f"const int count = bk::count_reached_thresholds<{unit.search_depth}>(x, {row})"

    match activation:
        case OpSequence():
            return ["return x"]
        case Threshold():
            search = emit_search(activation)
            is_descending = add_channel_table("is_descending", activation.is_descending)
            distance = "count" if y_type.stride == 1 else f"{y_type.stride} * count"
            return [search, f"return {is_descending} ? {y_type.hi} - {distance} : {y_type.lo} + {distance}"]
        case PiecewiseConstant():
            return [emit_search(activation), f"return {add_channel_table('values', activation.values)}[count]"]
        case Segments():
            coefficients = np.stack([activation.slopes, activation.intercepts], axis=2)
            return [
                emit_search(activation),
                f"const auto& segment = {add_channel_table('segments', coefficients)}[count]",
                f"return int64_t(uint64_t(segment[0]) * x + segment[1]) >> {activation.shift}",
            ]
        case Requantize(condition=condition, pre_shift=pre_shift):
            scaling = activation.multiplier, activation.bias, activation.rounding_correction, activation.shift
            constants = np.stack([*scaling, activation.offset, activation.lo, activation.hi], axis=1)
            function = f"bk::multiply_and_shift<bk::CorrectionCondition::{condition}, {pre_shift}, int64_t>"
            return [
                f"const auto& c = {add_channel_table('constants', constants)}",
                f"const int64_t y = {function}(x, c[0], c[1], c[2], c[3])",
                "return bk::min<int64_t>(bk::max<int64_t>(y + c[4], c[5]), c[6])",
            ]
        case Bias(bias, shift):
            return [f"return x * {1 << shift} + {add_channel_table('bias', bias)}"]
        case Lookup(table, shift):
            entry = f"&{add_channel_table('table', table)}[offset >> {shift}]"
            return [
                f"const uint64_t offset = x - ({x_type.lo})",
                f"return bk::interpolate_table<{shift}>({entry}, offset)",
            ]
        case _:
            assert_never(activation)
