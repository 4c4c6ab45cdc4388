"""RNN, LSTM and GRU, unrolled: each time step is lowered to separate layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, assert_never

import numpy as np

from ...errors import Error, require
from ...ir.arrays import Array
from ...ir.recurrent_cells import MAX_TIME_STEPS, RecurrentCell
from ..arithmetic import emit_binary
from ..builder import Builder
from ..values import Constant, Operand, reshape_operand
from .activations import lower_clip, lower_elu, lower_hard_sigmoid, lower_leaky_relu, lower_relu, lower_thresholded_relu
from .linear import lower_matmul
from .registry import register_operator
from .shapes import lower_concat

CellType = Literal["RNN", "GRU", "LSTM"]

# Each activation's lowering function, and the parameters that it takes from activation_alpha and activation_beta.
ACTIVATIONS: dict[str, tuple[Callable[..., Operand], tuple[str, ...]]] = {
    "relu": (lower_relu, ()),
    **{name: (partial(Builder.apply_op, function=name), ()) for name in ("tanh", "sigmoid", "softsign", "softplus")},
    "leakyrelu": (lower_leaky_relu, ("alpha",)),
    "thresholdedrelu": (lower_thresholded_relu, ("alpha",)),
    "elu": (lower_elu, ("alpha",)),
    "hardsigmoid": (lower_hard_sigmoid, ("alpha", "beta")),
}
IS_REVERSED_BY_DIRECTION = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@dataclass(frozen=True)
class _CellOperand:
    """Adapts an operand to the ``CellTensor`` protocol."""

    builder: Builder
    operand: Operand

    def __add__(self, other: _CellOperand) -> _CellOperand:
        return _CellOperand(self.builder, emit_binary(self.builder, "add", self.operand, other.operand))

    def __sub__(self, other: _CellOperand) -> _CellOperand:
        return _CellOperand(self.builder, emit_binary(self.builder, "sub", self.operand, other.operand))

    def __mul__(self, other: _CellOperand) -> _CellOperand:
        return _CellOperand(self.builder, emit_binary(self.builder, "mul", self.operand, other.operand))

    def slice_columns(self, start: int, stop: int) -> _CellOperand:
        shared = self.builder.share_operand(self.operand)
        return _CellOperand(self.builder, shared.create_view(lambda elements: elements[..., start:stop]))


_Activation = Callable[[_CellOperand], _CellOperand]


def _create_activation(name: str, parameter_queues: dict[str, list[float]], clip: float | None) -> _Activation:
    """Return the activation ``name``, whose parameters are popped from the front of ``parameter_queues``."""
    require(name.lower() in ACTIVATIONS, "activations", name, f"Use one of {', '.join(ACTIVATIONS)}.")
    lower_activation, parameter_names = ACTIVATIONS[name.lower()]
    parameters = {key: parameter_queues[key].pop(0) for key in parameter_names if parameter_queues[key]}

    def apply_activation(x: _CellOperand) -> _CellOperand:
        clipped = x.operand if clip is None else lower_clip(x.builder, x.operand, -clip, clip)
        return _CellOperand(x.builder, lower_activation(x.builder, clipped, **parameters))

    return apply_activation


def _create_cell(
    recurrent_weights: Operand, bias: Array, activations: list[_Activation]
) -> RecurrentCell[_CellOperand]:
    """Return the cell of one direction. ``recurrent_weights`` has the shape [gate count * units, units]."""

    def project_state(state: _CellOperand, start: int, stop: int) -> _CellOperand:
        builder, weights = state.builder, recurrent_weights.create_view(lambda elements: elements[start:stop].T)
        product = lower_matmul(builder, state.operand, weights)
        return _CellOperand(builder, builder.apply_op(product, "add", bias[start:stop]))

    candidate_activation = activations[1] if len(activations) > 1 else activations[0]
    unit_count = recurrent_weights.shape[-1]
    return RecurrentCell(unit_count, project_state, activations[0], candidate_activation, activations[-1])


def _get_step_function(
    cell: RecurrentCell[_CellOperand], cell_type: CellType, linear_before_reset: bool
) -> Callable[..., list[_CellOperand]]:
    match cell_type:
        case "RNN":
            return cell.compute_rnn_step
        case "GRU":
            return partial(cell.compute_gru_step, linear_before_reset)
        case "LSTM":
            return partial(cell.compute_lstm_step, "iofc")
        case _:
            assert_never(cell_type)


def _unroll_steps(
    builder: Builder,
    compute_step: Callable[..., list[_CellOperand]],
    projected_inputs: Operand,
    states: list[Operand],
    is_reversed: bool,
) -> tuple[list[Operand], list[Operand]]:
    """Return the hidden state at each time step of ``projected_inputs``, and all final states."""
    step_indices = range(projected_inputs.shape[0])
    hidden_states = {}
    for step in reversed(step_indices) if is_reversed else step_indices:
        results = compute_step(
            *(_CellOperand(builder, x) for x in (_index_first_axis(projected_inputs, step), *states))
        )
        states = [builder.share_operand(result.operand) for result in results]
        hidden_states[step] = states[0]
    return [hidden_states[step] for step in step_indices], states


def _index_first_axis(x: Operand, index: int) -> Operand:
    return x.create_view(lambda elements: elements.take(index, 0))


def _stack_operands(builder: Builder, operands: Sequence[Operand]) -> Operand:
    expanded = [x.create_view(lambda elements: elements[None]) for x in operands]
    return lower_concat(builder, *expanded, axis=0) if len(expanded) > 1 else expanded[0]


def _register_recurrent(cell_type: CellType, gate_count: int, default_activations: list[str], note: str) -> None:
    @register_operator(cell_type, note=note)
    def lower_recurrent(
        builder: Builder,
        x: Operand,
        weights: Constant,
        recurrent_weights: Constant,
        bias: Array | None = None,
        sequence_lens: Array | None = None,
        initial_h: Operand | None = None,
        initial_c: Operand | None = None,
        peepholes: Array | None = None,
        *,
        activation_alpha: Array | None = None,
        activation_beta: Array | None = None,
        activations: list[str] | None = None,
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int = 0,
        input_forget: int = 0,
        layout: int = 0,
        linear_before_reset: int = 0,
    ) -> list[Operand | None]:
        def convert_layout(operand: Operand) -> Operand:
            """Convert between the node's ``layout`` and layout 0, whose batch axis is second."""
            return operand.create_view(lambda elements: elements.swapaxes(0, 1) if layout else elements)

        x, unit_count = convert_layout(x), recurrent_weights.shape[-1]
        step_count, batch_size = x.shape[:2]
        directions = IS_REVERSED_BY_DIRECTION.get(direction, [])
        require(directions, "direction", direction, "Use 'forward', 'reverse' or 'bidirectional'.")
        require(hidden_size in (0, unit_count), "hidden_size", hidden_size, f"The weights have {unit_count} units.")
        has_full_sequences = sequence_lens is None or (sequence_lens == step_count).all()
        require(has_full_sequences, "sequence_lens", sequence_lens, f"Pad all sequences to {step_count} steps.")
        require(peepholes is None or not peepholes.any(), "P", "peepholes", "Train the model without them.")
        require(not input_forget, "input_forget", input_forget, "Train the model without it.")
        if step_count > MAX_TIME_STEPS:
            raise Error(f"the sequence has {step_count:,} time steps; the limit is {MAX_TIME_STEPS}.")

        parameter_queues: dict[str, list[float]] = {
            "alpha": [] if activation_alpha is None else activation_alpha.tolist(),
            "beta": [] if activation_beta is None else activation_beta.tolist(),
        }
        activation_count = len(default_activations)  # per direction
        # ``clip`` applies to the gates' pre-activations, so not to an LSTM's third activation.
        functions = [
            _create_activation(name, parameter_queues, None if index % activation_count == 2 else clip)
            for index, name in enumerate(activations or default_activations * len(directions))
        ]
        if bias is None:
            bias = np.zeros((len(directions), 2, gate_count * unit_count), np.float32)
        zero_state = Constant(np.zeros((batch_size, unit_count), np.float32))
        initial_states = [initial_h, initial_c] if cell_type == "LSTM" else [initial_h]

        sequences, final_states = [], []
        for index, is_reversed in enumerate(directions):
            input_bias, recurrent_bias = bias[index].reshape(2, -1)
            product = lower_matmul(builder, x, _index_first_axis(weights, index).create_view(np.transpose))
            projected_inputs = builder.share_operand(builder.apply_op(product, "add", input_bias))
            cell_functions = functions[index * activation_count : (index + 1) * activation_count]
            cell = _create_cell(_index_first_axis(recurrent_weights, index), recurrent_bias, cell_functions)
            compute_step = _get_step_function(cell, cell_type, bool(linear_before_reset))
            states = [
                zero_state if state is None else _index_first_axis(convert_layout(state), index)
                for state in initial_states
            ]
            sequence, states = _unroll_steps(builder, compute_step, projected_inputs, states, is_reversed)
            sequences.append(sequence)
            final_states.append(states)

        y = None
        if builder.is_output_used[0]:
            y = _stack_operands(builder, [state for states in zip(*sequences, strict=True) for state in states])
            y = reshape_operand(y, (step_count, len(directions), -1, unit_count))
            y = y.create_view(lambda elements: np.moveaxis(elements, 2, 0) if layout else elements)
        return [y, *(convert_layout(_stack_operands(builder, states)) for states in zip(*final_states, strict=True))]


_NOTE = f"unrolled, up to {MAX_TIME_STEPS} steps, all of one length"
_register_recurrent("RNN", 1, ["Tanh"], _NOTE)
_register_recurrent("GRU", 3, ["Sigmoid", "Tanh"], _NOTE)
_register_recurrent("LSTM", 4, ["Sigmoid", "Tanh", "Tanh"], f"{_NOTE}; without peepholes or coupled gates")
