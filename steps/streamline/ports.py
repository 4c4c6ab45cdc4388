"""Infers the number formats of a core's ports from the layers that quantize its inputs and scale its outputs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..ir.arrays import Array
from ..ir.functions import ROUNDING_FUNCTIONS, Op, compute_period, evaluate_ops, get_affine_map
from ..ir.layers import ArgMax, Map, Rearrange, Softmax
from ..ir.network import Port
from ..ir.port_formats import InputFormat, OutputFormat, PortFormats
from ..ir.types import Integer
from .mutable_network import MutableNetwork

ROUNDING_NAMES = {
    "round_even": "half_even",
    "round_floor": "floor",
    "round_ceil": "ceil",
    "round_down": "toward_zero",
    "round_up": "away_from_zero",
    "round_half_up": "half_away_from_zero",
    "round_nearest_up": "half_away_from_zero",
    "round_half_down": "half_toward_zero",
}
HALF_STEP_ROUNDING = {("floor", 0.5): "half_up", ("ceil", -0.5): "half_down"}
COMPARISON_FUNCTIONS = ("step", "count")


class AffineQuantizer(NamedTuple):
    """The quantizer ``code = round(value / scale + zero_point - rounding_offset) + rounding_offset``, per channel."""

    scale: Array
    zero_point: Array
    rounding: str
    rounding_offset: Array


def parse_quantizer(ops: Sequence[Op], code_type: Integer) -> AffineQuantizer | None:
    """Return the affine quantizer that equals ``ops`` apart from their clamps, or None if there is none."""
    index = next((index for index, op in enumerate(ops) if not op.is_affine_or_clamp), None)
    if index is None:
        return None
    period, function, tail = compute_period(ops), ops[index].function, ops[index + 1 :]
    gain, offset = get_affine_map(ops[:index], period)
    tail_gain, tail_offset = get_affine_map(tail, period)
    is_affine = all(op.is_affine_or_clamp for op in tail) and (tail_gain == code_type.stride).all()
    if not is_affine or not gain.all():
        return None
    if function in ROUNDING_FUNCTIONS and not code_type.bipolar:
        rounding = ROUNDING_NAMES[function]
        pre_offset = ops[index - 1].operand if index and ops[index - 1].function == "add" else None
        if pre_offset is not None and pre_offset.size == 1 and (rounding, pre_offset.item()) in HALF_STEP_ROUNDING:
            rounding, offset = HALF_STEP_ROUNDING[rounding, pre_offset.item()], offset - pre_offset.item()
        return AffineQuantizer(_invert_gain(ops[:index], period), offset + tail_offset, rounding, tail_offset)
    if function not in COMPARISON_FUNCTIONS:
        return None
    operand = ops[index].operand
    thresholds = np.zeros((1, 1)) if operand is None else np.sort(operand)
    spacings = np.diff(thresholds) if thresholds.shape[1] > 1 else np.ones((1, 1))
    first_threshold, spacing = np.resize(thresholds[:, 0], period), np.resize(spacings.mean(1), period)
    if not (
        np.isfinite(thresholds).all() and spacing.all() and np.allclose(spacings, spacings.mean(1)[:, None], 1e-4, 0)
    ):
        return None
    if code_type.bipolar:
        return AffineQuantizer(1 / gain, offset - first_threshold, "sign", np.zeros(1))
    return AffineQuantizer(spacing / gain, (offset - first_threshold) / spacing + 1 + tail_offset, "floor", np.zeros(1))


def _invert_gain(ops: Sequence[Op], period: int) -> Array:
    """Return the reciprocal of the gain of ``ops``, which is exactly ``s`` for a division by ``s``."""
    inverses = {"mul": "div", "div": "mul"}
    inverted = [Op(inverses[op.function], op.operand) for op in ops if op.function in inverses]
    return evaluate_ops(inverted, np.ones(period))


def infer_port_formats(network: MutableNetwork) -> PortFormats:
    """Return the format of each port of a partitioned ``network`` in fixed point."""
    return PortFormats(
        tuple(_infer_input_format(network, port) for port in network.inputs),
        tuple(_infer_output_format(network, port) for port in network.outputs),
    )


def _infer_input_format(network: MutableNetwork, port: Port) -> InputFormat:
    layers = network.get_preprocessing(port)
    channels_last = any(isinstance(layer.primitive, Rearrange) for layer in layers)
    layer = next((layer for layer in layers if isinstance(layer.primitive, Map)), None)
    if layer is None:
        return InputFormat(port.name, port.shape, channels_last, 1.0, 0, "half_even")
    code_type = network.tensors[layer.output].type
    assert isinstance(code_type, Integer)
    quantizer = parse_quantizer(layer.ops, code_type)
    assert quantizer is not None
    scale, zero_point, offset = map(
        _to_scalar_or_list, (quantizer.scale, quantizer.zero_point, quantizer.rounding_offset)
    )
    return InputFormat(port.name, port.shape, channels_last, scale, zero_point, quantizer.rounding, offset)


def _infer_output_format(network: MutableNetwork, port: Port) -> OutputFormat:
    layers = network.get_postprocessing(port)
    channels_last = (
        port.name in network.channels_last_outputs and bool(layers) and isinstance(layers[-1].primitive, Rearrange)
    )
    scale, zero_point = 1.0, 0.0
    if layers and isinstance(layers[0].primitive, Map):
        gain, offset = get_affine_map(layers[0].ops, compute_period(layers[0].ops))
        scale, zero_point = float(gain[0]), float(-offset[0] / gain[0])
    last_primitive = next((layer.primitive for layer in layers if isinstance(layer.primitive, Softmax | ArgMax)), None)
    if last_primitive is None:
        return OutputFormat(port.name, port.shape, channels_last, scale, _snap_to_integer(zero_point))
    if (
        isinstance(last_primitive, Softmax) and last_primitive.exp_table is not None
    ):  # the table holds exp(-scale * difference)
        scale = math.log(last_primitive.exp_table[0] / max(last_primitive.exp_table[1], 1))
    postprocessing = "softmax" if isinstance(last_primitive, Softmax) else "top1"
    return OutputFormat(
        port.name, port.shape, channels_last, scale, _snap_to_integer(zero_point), postprocessing, last_primitive.length
    )


def _snap_to_integer(value: float) -> float:
    return round(value) if abs(value - round(value)) <= 1e-12 * abs(value) else value


def _to_scalar_or_list(values: Array) -> float | list[float]:
    numbers = [_snap_to_integer(value) for value in values.tolist()]
    return numbers[0] if len(set(numbers)) == 1 else numbers
