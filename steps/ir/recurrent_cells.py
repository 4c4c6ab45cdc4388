"""One time step of an RNN, LSTM or GRU cell, generic over the tensor type."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, Self

MAX_TIME_STEPS = 512  # each time step is unrolled into separate layers


class CellTensor(Protocol):
    """The tensor operations that a cell requires."""

    def __add__(self, other: Self) -> Self: ...
    def __sub__(self, other: Self) -> Self: ...
    def __mul__(self, other: Self) -> Self: ...
    def slice_columns(self, start: int, stop: int) -> Self: ...


@dataclass(frozen=True)
class RecurrentCell[T: CellTensor]:
    """The equations of a recurrent cell.

    Each step method takes ``x``, the input already multiplied by the input weights, and the current states. It returns
    the next states, of which the first is also the output.
    """

    unit_count: int
    # (state, start, stop) -> the state times columns start:stop of the recurrent weights, plus their bias
    project_state: Callable[[T, int, int], T]
    gate_activation: Callable[[T], T]
    candidate_activation: Callable[[T], T]
    output_activation: Callable[[T], T]  # applied to an LSTM's cell state

    def compute_rnn_step(self, x: T, hidden: T) -> list[T]:
        """Return the next ``[hidden]`` of a simple RNN."""
        return [self.candidate_activation(x + self.project_state(hidden, 0, self.unit_count))]

    def compute_lstm_step(self, gate_order: str, x: T, hidden: T, cell_state: T) -> list[T]:
        """Return the next ``[hidden, cell_state]`` of an LSTM.

        ``gate_order`` is the order of the weight columns: i(nput), f(orget) and o(utput) gate, and c(andidate).
        """
        sums = x + self.project_state(hidden, 0, 4 * self.unit_count)
        gates = {name: self._slice_gate(sums, index) for index, name in enumerate(gate_order)}
        retained = self.gate_activation(gates["f"]) * cell_state
        cell_state = retained + self.gate_activation(gates["i"]) * self.candidate_activation(gates["c"])
        return [self.gate_activation(gates["o"]) * self.output_activation(cell_state), cell_state]

    def compute_gru_step(self, reset_after: bool, x: T, hidden: T) -> list[T]:
        """Return the next ``[hidden]`` of a GRU. With ``reset_after``, the reset gate follows the matrix product."""
        candidate_start, candidate_stop = 2 * self.unit_count, 3 * self.unit_count
        gate_sums = x.slice_columns(0, candidate_start) + self.project_state(hidden, 0, candidate_start)
        gates = self.gate_activation(gate_sums)
        update, reset = self._slice_gate(gates, 0), self._slice_gate(gates, 1)
        if reset_after:
            recurrent_term = reset * self.project_state(hidden, candidate_start, candidate_stop)
        else:
            recurrent_term = self.project_state(reset * hidden, candidate_start, candidate_stop)
        candidate = self.candidate_activation(self._slice_gate(x, 2) + recurrent_term)
        return [candidate + update * (hidden - candidate)]

    def _slice_gate(self, x: T, index: int) -> T:
        return x.slice_columns(index * self.unit_count, (index + 1) * self.unit_count)
