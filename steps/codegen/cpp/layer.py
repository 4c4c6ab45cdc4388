"""The codegen step for one layer's C++. The source depends only on the layer's structure; its values become data."""

import hashlib
from math import lcm
from typing import assert_never

from ...engine.files import Files
from ...ir.artifacts import KERNEL_DATA, KERNEL_INFO, KERNEL_SOURCE, KernelInfo
from ...ir.layers import ArgMax, Binary, Layer, Map, MatVec, Pool, Primitive, Product, Rearrange, Softmax, read_layer
from ...targets.isa import Isa
from ...tools.jinja import render_template
from . import LAYER_TEMPLATE
from .activation import emit_activation
from .host_matvec import emit_matvec
from .mcu_matvec import emit_depthwise_tiled, emit_im2col_gemm
from .translation_unit import TranslationUnit, get_lane_dtype, to_c_type
from .window import emit_depthwise, emit_pool

SYMBOL_PLACEHOLDER = "BITKILN_SYMBOL"
MAX_SUMMARY_INPUTS = 4  # listed in the source's header comment


def generate_kernel(files: Files, isa: Isa) -> Files:
    """Return the C++ source, the data and the calling information of the layer in ``files``, laid out for ``isa``."""
    layer = read_layer(files)
    unit = TranslationUnit(isa, lcm(layer.activation.period, _get_constant_period(layer.primitive)))
    for index, tensor in enumerate(layer.inputs[:2]):
        unit.type_aliases[f"Input{index}"] = to_c_type(tensor.type.dtype)
    unit.type_aliases["Accumulator"] = to_c_type(get_lane_dtype(layer.accumulator_type))
    unit.type_aliases["Output"] = to_c_type(layer.output.type.dtype)
    unit.define_constants(output_size=layer.output.size, period=unit.period)
    _emit_primitive(unit, layer)
    has_activation = not isinstance(layer.primitive, ArgMax | Rearrange | Softmax)
    activation = emit_activation(unit, layer) if has_activation else []
    source = render_template(
        files[LAYER_TEMPLATE],
        unit=unit,
        activation=activation,
        summary=_format_summary(layer),
        symbol=SYMBOL_PLACEHOLDER,
    )
    # The symbol is a hash of the source, so that layers of equal structure share one object file.
    symbol = f"bitkiln_{unit.kernel}_{hashlib.sha256(source).hexdigest()[:16]}"
    info = KernelInfo(symbol, len(unit.data), unit.scratch_bytes, unit.overlap_offsets, unit.is_pinned)
    return {
        **KERNEL_SOURCE.write(source.replace(SYMBOL_PLACEHOLDER.encode(), symbol.encode())),
        **KERNEL_INFO.write(info),
        **KERNEL_DATA.write(bytes(unit.data)),
    }


def _format_summary(layer: Layer) -> str:
    inputs = ", ".join(f"{tensor.size} x {tensor.type}" for tensor in layer.inputs[:MAX_SUMMARY_INPUTS])
    return f"{layer.primitive_name} from {inputs} to {layer.output.size} x {layer.output.type}"


def _get_constant_period(primitive: Primitive) -> int:
    """Return the number of outputs after which the per-channel constants of ``primitive`` repeat."""
    match primitive:
        case MatVec():
            return primitive.output_channels if primitive.is_depthwise else 1
        case Pool():
            return 1 if primitive.is_minimum is None else len(primitive.is_minimum)
        case Binary():
            return 1 if primitive.multipliers is None else int(primitive.multipliers.shape[1])
        case Product() | Rearrange() | ArgMax() | Softmax() | Map():
            return 1
        case _:
            assert_never(primitive)


def _emit_primitive(unit: TranslationUnit, layer: Layer) -> None:
    match primitive := layer.primitive:
        case MatVec(is_depthwise=True) if unit.isa.microkernel:
            emit_depthwise_tiled(unit, layer, primitive)
        case MatVec() if unit.isa.microkernel:
            emit_im2col_gemm(unit, layer, primitive)
        case MatVec(is_depthwise=True):
            emit_depthwise(unit, layer, primitive)
        case MatVec():
            emit_matvec(unit, layer, primitive)
        case Pool():
            emit_pool(unit, layer, primitive)
            _allow_in_place_output(unit, layer)
        case Binary():
            _emit_binary(unit, primitive)
            _allow_in_place_output(unit, layer)
        case Product(batch_count, row_count, reduction_size, column_count):
            unit.select_kernel("product")
            unit.define_constants(
                batch_count=batch_count, rows=row_count, reduction_size=reduction_size, columns=column_count
            )
        case Rearrange():
            _emit_rearrange(unit, layer, primitive)
        case ArgMax():
            unit.select_kernel("argmax")
            unit.define_constants(axis_length=primitive.length, selects_last=primitive.select_last_index)
        case Softmax():
            _emit_softmax(unit, layer, primitive)
            _allow_in_place_output(unit, layer)
        case Map():
            unit.select_kernel("map")
            _allow_in_place_output(unit, layer)
        case _:
            assert_never(primitive)


def _allow_in_place_output(unit: TranslationUnit, layer: Layer) -> None:
    """Let the output overlap the inputs, for a kernel that writes element i only after it has read i + 1 elements."""
    extra_bytes = (max(layer.output.type.bytes - tensor.type.bytes, 0) for tensor in layer.inputs)
    unit.overlap_offsets = [layer.output.size * bytes_per_element for bytes_per_element in extra_bytes]


def _emit_binary(unit: TranslationUnit, binary: Binary) -> None:
    unit.select_kernel("binary")
    unit.define_constants(
        function=f"bk::Binary::{binary.function}",
        has_multipliers=binary.multipliers is not None,
        has_tables=binary.tables is not None,
    )
    if binary.tables is not None:
        unit.define_constants(tables_offset=unit.append_array(binary.tables, "int32"))
    if binary.multipliers is not None:
        unit.define_constants(multipliers_offset=unit.append_channel_rows(binary.multipliers, "int32"))


def _emit_softmax(unit: TranslationUnit, layer: Layer, softmax: Softmax) -> None:
    unit.define_constants(axis_length=softmax.length)
    if softmax.exp_table is None:
        unit.select_kernel("softmax")
        unit.scratch_bytes = layer.output.bytes
    else:
        unit.select_kernel("softmax_q31")
        unit.define_constants(exp_table_offset=unit.append_array(softmax.exp_table, "int32"))


def _emit_rearrange(unit: TranslationUnit, layer: Layer, rearrange: Rearrange) -> None:
    unit.select_kernel("rearrange")
    copy_types = []
    for copy in rearrange.copies:
        source, starts_offset = layer.inputs[copy.input_index], unit.append_array(copy.start_offsets, "int32")
        arguments = [
            copy.input_index,
            to_c_type(source.type.dtype),
            source.size,
            starts_offset,
            len(copy.start_offsets),
        ]
        loops = [f"bk::Loop<{loop.trip_count}, {loop.source_stride}, {loop.target_stride}>" for loop in copy.loops]
        copy_types.append(f"\n      bk::StridedCopy<{', '.join([*map(str, arguments), *loops])}>")
    unit.type_aliases["Copies"] = f"bk::CopySequence<{','.join(copy_types)}>"
    if rearrange.pad_value is None:
        unit.define_constants(pad_value_count=0)
    else:
        offset = unit.append_array(rearrange.pad_value, layer.output.type.dtype)
        unit.define_constants(pad_value_count=rearrange.pad_value.size, pad_value_offset=offset)
