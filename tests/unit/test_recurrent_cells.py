"""Compares one step of each recurrent cell with the textbook equations in numpy."""

import numpy as np
import pytest

from bitkiln.ir.recurrent_cells import RecurrentCell

UNIT_COUNT = 3


class CellArray(np.ndarray):
    """A numpy array that implements the CellTensor protocol."""

    def slice_columns(self, start, stop):
        return self[..., start:stop]


def compute_sigmoid(x):
    """Return the logistic function of ``x``."""
    return 1 / (1 + np.exp(-x))


def create_cell(gate_count):
    """Return a cell, its random recurrent weights, a projected input and two states."""
    rng, column_count = np.random.default_rng(0), gate_count * UNIT_COUNT
    weights = rng.normal(size=(UNIT_COUNT, column_count))
    cell = RecurrentCell(
        UNIT_COUNT, lambda state, start, stop: state @ weights[:, start:stop], compute_sigmoid, np.tanh, np.arctan
    )
    return cell, weights, *(rng.normal(size=size).view(CellArray) for size in (column_count, UNIT_COUNT, UNIT_COUNT))


def test_rnn_step_matches_numpy():
    cell, weights, x, hidden, _ = create_cell(1)
    np.testing.assert_allclose(cell.compute_rnn_step(x, hidden), [np.tanh(x + hidden @ weights)])


@pytest.mark.parametrize(("gate_order", "gate_indices"), [("ifco", [0, 1, 2, 3]), ("iofc", [0, 2, 3, 1])])
def test_lstm_step_matches_numpy(gate_order, gate_indices):
    cell, weights, x, hidden, cell_state = create_cell(4)
    i, f, c, o = (x + hidden @ weights).reshape(4, UNIT_COUNT)[gate_indices]
    expected_state = compute_sigmoid(f) * cell_state + compute_sigmoid(i) * np.tanh(c)
    expected = [compute_sigmoid(o) * np.arctan(expected_state), expected_state]
    np.testing.assert_allclose(cell.compute_lstm_step(gate_order, x, hidden, cell_state), expected)


@pytest.mark.parametrize("reset_after", [False, True])
def test_gru_step_matches_numpy(reset_after):
    cell, weights, x, hidden, _ = create_cell(3)
    (x_z, x_r, x_h), (w_z, w_r, w_h) = np.split(x, 3), np.split(weights, 3, axis=1)
    z, r = compute_sigmoid(x_z + hidden @ w_z), compute_sigmoid(x_r + hidden @ w_r)
    candidate = np.tanh(x_h + (r * (hidden @ w_h) if reset_after else (r * hidden) @ w_h))
    np.testing.assert_allclose(cell.compute_gru_step(reset_after, x, hidden), [z * hidden + (1 - z) * candidate])
