"""Evaluates the models of random_graphs.py in float64 with numpy, onnx.reference and qonnx, without bitkiln."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from qonnx.custom_op.general.intquant import int_quant

TIE_TOLERANCE = 2.0**-26  # of a tensor's largest magnitude: the relative error of 0.2 in float32


def extract_windows(
    x, pad_value, overhang_value, kernel_shape, strides, dilations=None, pads=None, auto_pad=None, ceil_mode=0
):
    """Return the pooling windows of ``x`` as [batch, channel, *position, element].

    ``overhang_value`` fills the part of a window that ``ceil_mode`` extends beyond the padding.
    """
    rank = len(kernel_shape)
    dilations, pads = dilations or [1] * rank, pads or [0] * (2 * rank)
    for index, (kernel, stride, dilation) in enumerate(zip(kernel_shape, strides, dilations, strict=True)):
        axis, extent = 2 + index, (kernel - 1) * dilation + 1
        size, before, after = x.shape[axis], pads[index], pads[rank + index]
        if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
            total = max((math.ceil(size / stride) - 1) * stride + extent - size, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        count = (math.ceil if ceil_mode else math.floor)((before + size + after - extent) / stride) + 1
        if ceil_mode and (count - 1) * stride >= before + size:  # no window starts in the trailing padding
            count -= 1
        for widths, value in ((before, after), pad_value), ((0, stride), overhang_value):
            x = np.pad(x, [widths if each == axis else (0, 0) for each in range(x.ndim)], constant_values=value)
        x = sliding_window_view(x, extent, axis).take(np.arange(count) * stride, axis)[..., ::dilation]
    return x.reshape(*x.shape[: 2 + rank], -1)


def evaluate_average_pool(x, count_include_pad, **window):
    """Return ONNX's AveragePool of ``x``, for the attributes ``window``."""
    return np.nanmean(extract_windows(x, 0 if count_include_pad else np.nan, np.nan, **window), -1)


def evaluate_conv_transpose(x, weights, group, strides):
    """Return ONNX's ConvTranspose of ``x`` without padding or dilation."""
    x, weights = x.reshape(len(x), group, -1, *x.shape[2:]), weights.reshape(group, -1, *weights.shape[1:])
    extents = (np.array(x.shape[3:]) - 1) * strides + 1
    y = np.zeros((len(x), group, weights.shape[2], *(extents + weights.shape[3:] - 1)))
    for tap in np.ndindex(weights.shape[3:]):
        y[..., *map(slice, tap, tap + extents, strides, strict=True)] += np.einsum(
            "ngi...,gio->ngo...", x, weights[..., *tap]
        )
    return y.reshape(len(y), -1, *y.shape[3:])


# These are written from their definitions, so that they are computed in float64. onnx.reference runs the others.
OPERATORS = {
    "AveragePool": evaluate_average_pool,
    "ConvTranspose": evaluate_conv_transpose,
    "Gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "HardSwish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "MaxPool": lambda x, **window: extract_windows(x, -np.inf, -np.inf, **window).max(-1),
    "Quant": int_quant,
}


def to_float64(array):
    """Return ``array`` as float64 if it is floating point, and otherwise unchanged."""
    return array.astype(np.float64) if array.dtype.kind == "f" else array


@np.errstate(all="ignore")  # Sigmoid and Elu overflow in the branch that they discard
def evaluate_node(node, values, opset):
    """Return the only output of ``node``. ``values`` holds its inputs by name."""
    if node.op_type not in OPERATORS:
        inputs = {name: values[name] for name in node.input if name}
        return ReferenceEvaluator(node, opsets={"": opset}).run(None, inputs)[0]
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    attributes = {name: value.decode() if isinstance(value, bytes) else value for name, value in attributes.items()}
    return OPERATORS[node.op_type](*(values[name] for name in node.input), **attributes)


def snap_to_ties(x, scale):
    """Return ``x`` with each value that is within TIE_TOLERANCE of a multiple of ``scale / 2`` moved onto it."""
    nearest = np.rint(2 * x / scale) * scale / 2
    return np.where(np.abs(x - nearest) <= TIE_TOLERANCE * np.abs(x).max(), nearest, x)


def iterate_float64_outputs(model, inputs):
    """Yield each list of outputs that is correct for the arrays ``inputs``. Most models have exactly one.

    A quantizer may treat values very near a tie as ties (docs/operators.md). HardSigmoid produces such values, since
    its slope of 0.2 is stored as float32. Each quantizer for which that matters doubles the number of results.
    """
    graph, opset = model.graph, model.opset_import[0].version
    values = {tensor.name: to_float64(numpy_helper.to_array(tensor)) for tensor in graph.initializer}
    values |= {value.name: to_float64(x) for value, x in zip(graph.input, inputs, strict=True)}
    pending = [(0, values)]
    while pending:
        start, values = pending.pop()
        for index, node in enumerate(graph.node[start:], start):
            values[node.output[0]] = y = evaluate_node(node, values, opset)
            assert y.dtype == np.float64, node.op_type
            if node.op_type == "Quant":
                x, scale = (values[name] for name in node.input[:2])
                alternative = evaluate_node(node, values | {node.input[0]: snap_to_ties(x, scale)}, opset)
                if not np.array_equal(alternative, y):
                    pending.append((index + 1, values | {node.output[0]: alternative}))
        yield [values[value.name] for value in graph.output]
