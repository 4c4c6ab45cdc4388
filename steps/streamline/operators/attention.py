"""Einsum and Attention, lowered to matrix products."""

import math
import re
from collections.abc import Sequence

import numpy as np

from ...errors import Error, require
from ...ir.arrays import Array
from ..arithmetic import emit_binary
from ..builder import Builder
from ..values import Constant, Operand, Shape, Value, reshape_operand
from .linear import lower_matmul
from .normalization import emit_softmax
from .pooling import reduce_sum
from .registry import register_operator

ELLIPSIS_LABELS = "0123456789#$"  # for the axes of an ellipsis, from last to first


def _parse_equation(equation: str, shapes: Sequence[Shape]) -> tuple[list[str], str, dict[str, int]]:
    """Return the axis labels of each input and of the output, without ellipses, and the size of each label."""
    inputs, arrow, output = "".join(equation.split()).partition("->")
    require(re.fullmatch(r"[A-Za-z.,]*", inputs + output), "equation", equation, "Axis labels must be letters.")
    terms = [
        term.replace("...", ELLIPSIS_LABELS[: max(len(shape) - len(term) + 3, 0)][::-1])
        for term, shape in zip(inputs.split(","), shapes, strict=True)
    ]
    ellipsis = "".join(label for label in reversed(ELLIPSIS_LABELS) if label in "".join(terms))
    unique_labels = "".join(sorted(label for label in inputs if label.isalpha() and inputs.count(label) == 1))
    output = output.replace("...", ellipsis) if arrow else ellipsis + unique_labels
    pairs = {pair for term, shape in zip(terms, shapes, strict=True) for pair in zip(term, shape, strict=True)}
    sizes = dict(pairs)
    is_supported = len(sizes) == len(pairs) and all(len(set(term)) == len(term) for term in terms)
    require(is_supported, "equation", equation, "Each label must have one size, and occur at most once per operand.")
    return terms, output, sizes


def _merge_axes(x: Operand, labels: str, *groups: str) -> Operand:
    """Return ``x``, whose axes have ``labels``, with one axis for each of ``groups`` of labels."""
    axis_order, sizes = [labels.index(label) for label in "".join(groups)], dict(zip(labels, x.shape, strict=True))
    shape = [math.prod(sizes[label] for label in group) for group in groups]
    return x.create_view(lambda elements: elements.transpose(axis_order).reshape(shape))


def _sum_unused_axes(builder: Builder, x: Operand, labels: str, used_labels: str) -> tuple[Operand, str]:
    """Return ``x`` summed over its axes whose ``labels`` are not in ``used_labels``, and the remaining labels."""
    axes = tuple(axis for axis, label in enumerate(labels) if label not in used_labels)
    if axes:
        x = reduce_sum(builder, x, list(axes)) if isinstance(x, Value) else Constant(x.array.sum(axes, keepdims=True))
    remaining_labels = "".join(label for label in labels if label in used_labels)
    return x.create_view(lambda elements: elements.squeeze(axes)), remaining_labels


@register_operator("Einsum", note="without diagonals or broadcasting")
def lower_einsum(builder: Builder, *operands: Operand, equation: str) -> Operand:
    """Return ``equation`` evaluated by contracting ``operands`` from left to right, with one matrix product each."""
    terms, output_labels, sizes = _parse_equation(equation, [x.shape for x in operands])
    x, x_labels = _sum_unused_axes(builder, operands[0], terms[0], output_labels + "".join(terms[1:]))
    for index in range(1, len(operands)):
        live_labels = output_labels + "".join(terms[index + 1 :])
        y, y_labels = _sum_unused_axes(builder, operands[index], terms[index], x_labels + live_labels)
        if isinstance(x, Constant):  # a constant on the right becomes the weights of a dense layer
            x, x_labels, y, y_labels = y, y_labels, x, x_labels
        batch = "".join(label for label in x_labels if label in y_labels and label in live_labels)
        contracted = "".join(label for label in x_labels if label in y_labels and label not in live_labels)
        rows = "".join(label for label in x_labels if label not in y_labels)
        columns = "".join(label for label in y_labels if label not in x_labels)
        left = _merge_axes(x, x_labels, batch, rows, contracted)
        right = _merge_axes(y, y_labels, batch, contracted, columns)
        x_labels = batch + rows + columns
        x = reshape_operand(lower_matmul(builder, left, right), [sizes[label] for label in x_labels])
    return _merge_axes(x, x_labels, *output_labels)


def _split_heads(x: Operand, head_count: int) -> Operand:
    """Return ``x`` in the layout [batch, head, position, feature], which an input of rank 4 already has."""
    if len(x.shape) > 3:
        return x
    return x.create_view(lambda elements: elements.reshape(*elements.shape[:2], head_count, -1).swapaxes(1, 2))


@register_operator("Attention", note="constant masks, without a cache")
def lower_attention(
    builder: Builder,
    query: Value,
    key: Operand,
    value: Operand,
    attn_mask: Array | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,  # affects only an unsupported output
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
) -> Operand:
    """Return the scaled dot-product attention of ``query`` over ``key`` and ``value``, with grouped heads."""
    require(softmax_precision == 1, "softmax_precision", softmax_precision, "Export the model in float32.")
    require(not softcap, "softcap", softcap, "Train the model without it.")
    queries = _split_heads(query, q_num_heads)
    keys, values = (
        _split_heads(x, kv_num_heads).create_view(
            lambda elements: elements.repeat(queries.shape[1] // elements.shape[1], 1)
        )
        for x in (key, value)
    )
    scores = lower_einsum(builder, queries, keys, equation="bhqd,bhkd->bhqk")
    assert isinstance(scores, Value)
    scores = builder.apply_op(scores, "mul", queries.shape[-1] ** -0.5 if scale is None else scale)
    bias = np.where(np.tri(scores.shape[2], scores.shape[3]), 0, -np.inf) if is_causal else np.zeros(())
    if attn_mask is not None:
        if attn_mask.shape[-1] != scores.shape[-1]:
            raise Error(f"attn_mask has shape {attn_mask.shape}, but its last axis must cover {scores.shape[-1]} keys.")
        bias = bias + (np.where(attn_mask, 0, -np.inf) if attn_mask.dtype == bool else attn_mask)
    if bias.ndim:
        scores = emit_binary(builder, "add", scores, Constant(bias))
    result = lower_matmul(builder, emit_softmax(builder, scores, [3], is_final=False), values)
    if len(query.shape) > 3:
        return result
    return result.create_view(lambda elements: elements.swapaxes(1, 2).reshape(*query.shape[:2], -1))
