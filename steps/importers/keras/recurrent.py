"""Converts recurrent layers, which are unrolled over time, and attention layers."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...errors import Error, require
from ...ir.recurrent_cells import MAX_TIME_STEPS, RecurrentCell
from .activations import apply_activation
from .builder import KerasGraphBuilder, Tensor, as_list
from .quantizers import apply_quantizer
from .registry import call_converter, register_layer

GATE_COUNTS = {"SimpleRNN": 1, "GRU": 3, "LSTM": 4}
RECURRENT_NOTE = f"unrolled, up to {MAX_TIME_STEPS} steps, without masks"


@register_layer(*GATE_COUNTS, *(f"Q{cell_type}" for cell_type in GATE_COUNTS), note=RECURRENT_NOTE)
def convert_recurrent(
    builder: KerasGraphBuilder,
    inputs: Tensor | list[Tensor],
    *,
    units: int,
    initial_state: Tensor | list[Tensor] | None = None,
    activation: Any = "tanh",
    recurrent_activation: Any = None,
    use_bias: bool = True,
    reset_after: bool = False,
    return_sequences: bool = False,
    return_state: bool = False,
    go_backwards: bool = False,
    kernel_quantizer: Any = None,
    recurrent_quantizer: Any = None,
    bias_quantizer: Any = None,
    state_quantizer: Any = None,
    unroll: bool = False,  # this and the following parameters do not affect the result
    unit_forget_bias: bool = True,
    implementation: int = 2,
    zero_output_for_mask: bool = False,
    use_cudnn: Any = None,
) -> Tensor | list[Tensor]:
    """Return the output of an unrolled SimpleRNN, GRU or LSTM, followed by its final states if ``return_state``."""
    cell_type = builder.class_name.removeprefix("Q")
    x, *states = as_list(inputs)
    if initial_state:
        states += as_list(initial_state)
    if not states:
        zeros = builder.to_tensor(np.zeros((1, units)))
        states = [zeros, zeros] if cell_type == "LSTM" else [zeros]
    column_count, step_count = GATE_COUNTS[cell_type] * units, x.shape[1]
    if step_count > MAX_TIME_STEPS:
        raise Error(f"the input has {step_count:,} time steps; the limit is {MAX_TIME_STEPS}.")

    def read_kernel(row_count: int, quantizer: Any) -> Tensor:
        return apply_quantizer(builder, builder.read_weights(row_count, column_count), quantizer, is_kernel=True)

    projected_inputs = x @ read_kernel(x.shape[2], kernel_quantizer)
    recurrent_kernel, recurrent_bias = read_kernel(units, recurrent_quantizer), None
    if use_bias and reset_after:
        biases = apply_quantizer(builder, builder.read_weights(2, column_count), bias_quantizer)
        projected_inputs += biases.select_index(0, axis=0)
        recurrent_bias = biases.select_index(1, axis=0)
    elif use_bias:
        projected_inputs += apply_quantizer(builder, builder.read_weights(column_count), bias_quantizer)

    def project_state(state: Tensor, start: int, stop: int) -> Tensor:
        product = state @ recurrent_kernel.slice_columns(start, stop)
        return product if recurrent_bias is None else product + recurrent_bias.slice_columns(start, stop)

    gate_activation = partial(apply_activation, builder, activation=recurrent_activation)
    state_activation = partial(apply_activation, builder, activation=activation)
    cell = RecurrentCell(units, project_state, gate_activation, state_activation, state_activation)
    step_functions: dict[str, Callable[..., list[Tensor]]] = {
        "SimpleRNN": cell.compute_rnn_step,
        "GRU": partial(cell.compute_gru_step, reset_after),
        "LSTM": partial(cell.compute_lstm_step, "ifco"),
    }
    outputs = []
    for time_step in reversed(range(step_count)) if go_backwards else range(step_count):
        step_input = projected_inputs.select_index(time_step, axis=1)
        quantized_states = [apply_quantizer(builder, state, state_quantizer) for state in states]
        states = step_functions[cell_type](step_input, *quantized_states)
        outputs.append(states[0])
    y = builder.Concat(*outputs, axis=1).reshape_samples(step_count, units) if return_sequences else states[0]
    return [y, *states] if return_state else y


@register_layer("Bidirectional", "QBidirectional", note=RECURRENT_NOTE)
def convert_bidirectional(
    builder: KerasGraphBuilder,
    x: Tensor,
    *,
    layer: dict[str, Any],
    merge_mode: str | None = "concat",
    backward_layer: Any = None,
) -> Tensor | list[Tensor]:
    """Return the outputs of ``layer`` in both directions, combined by ``merge_mode``, followed by any final states."""
    class_name, config = layer["class_name"], layer["config"]
    require(class_name.removeprefix("Q") in GATE_COUNTS, "layer", class_name, f"Use one of {', '.join(GATE_COUNTS)}.")
    require(isinstance(x, Tensor), "initial_state", x)
    if not backward_layer:
        backward_layer = layer | {"config": config | {"go_backwards": not config.get("go_backwards")}}

    def convert_direction(sublayer: dict[str, Any]) -> list[Tensor]:
        builder.class_name = sublayer["class_name"]
        return as_list(call_converter(convert_recurrent, [builder, x], sublayer["config"]))

    forward, *forward_states = convert_direction(layer)
    backward, *backward_states = convert_direction(backward_layer)
    if config.get("return_sequences"):
        backward = backward.slice_axis(1, -1, -x.shape[1] - 1, -1)  # restores the order of the time steps
    merge_functions: dict[str | None, Callable[[], list[Tensor]]] = {
        "concat": lambda: [builder.Concat(forward, backward, axis=-1)],
        "sum": lambda: [forward + backward],
        "mul": lambda: [forward * backward],
        "ave": lambda: [(forward + backward) * 0.5],
        None: lambda: [forward, backward],
    }
    return [*merge_functions[merge_mode](), *forward_states, *backward_states]


def _compute_attention_weights(builder: KerasGraphBuilder, scores: Tensor, is_causal: bool) -> Tensor:
    if is_causal:
        scores += np.where(np.tri(scores.shape[-2], scores.shape[-1]), 0, -1e9)
    return builder.Softmax(scores)


@register_layer("MultiHeadAttention", note="over one axis, with no mask but a causal one")
def convert_multi_head_attention(
    builder: KerasGraphBuilder,
    query: Tensor,
    value: Tensor,
    key: Tensor | None = None,
    *,
    num_heads: int,
    key_dim: int,
    value_dim: int | None = None,
    use_bias: bool = True,
    output_shape: Any = None,
    attention_axes: Any = None,
    use_causal_mask: bool = False,
    return_attention_scores: bool = False,
    query_shape: Any = None,  # this and the following parameters repeat the shapes of the inputs
    key_shape: Any = None,
    value_shape: Any = None,
) -> Tensor | list[Tensor]:
    """Return scaled dot-product attention with ``num_heads`` heads. ``key`` defaults to ``value``."""
    is_sequence = len(query.shape) == 3 and attention_axes in (None, 1, [1], -2, [-2])
    require(is_sequence, "attention_axes", attention_axes, "Reshape the inputs to (batch, time, features).")

    def apply_projection(x: Tensor, input_sizes: list[int], output_sizes: list[int]) -> Tensor:
        y = x @ builder.read_weights(*input_sizes, *output_sizes).reshape(math.prod(input_sizes), -1)
        if use_bias:
            y += builder.read_weights(*output_sizes).ravel()
        return y.reshape_samples(x.shape[1], *output_sizes)

    value_dim = value_dim or key_dim
    queries, keys, values = (
        apply_projection(x, [x.shape[2]], [num_heads, head_size]).move_axis(2, 1)
        for x, head_size in ((query, key_dim), (key or value, key_dim), (value, value_dim))
    )
    scores = (queries @ keys.move_axis(3, 2)) * key_dim**-0.5
    attention_weights = _compute_attention_weights(builder, scores, use_causal_mask)
    context = (attention_weights @ values).move_axis(1, 2).reshape_samples(query.shape[1], num_heads * value_dim)
    y = apply_projection(context, [num_heads, value_dim], np.ravel(output_shape or query.shape[2]).tolist())
    return [y, attention_weights] if return_attention_scores else y


@register_layer("Attention", note="dot scores, with no mask but a causal one")
def convert_attention(
    builder: KerasGraphBuilder,
    inputs: list[Tensor],
    *,
    use_scale: bool = False,
    score_mode: str = "dot",
    use_causal_mask: bool = False,
    return_attention_scores: bool = False,
) -> Tensor | list[Tensor]:
    """Return dot-product attention for ``inputs``, which is ``[query, value]`` or ``[query, value, key]``."""
    require(score_mode == "dot", "score_mode", score_mode, "Use 'dot'.")
    query, value, key = inputs[0], inputs[1], inputs[-1]
    scores = query @ key.move_axis(-1, -2)
    if use_scale:
        scores *= builder.read_weights()
    attention_weights = _compute_attention_weights(builder, scores, use_causal_mask)
    y = attention_weights @ value
    return [y, attention_weights] if return_attention_scores else y
