"""Recurrent networks: single steps for cells, and whole sequences for layers."""

from collections.abc import Sequence
from typing import NamedTuple

from faltung import _native, _ops
from faltung._core.tensor import Tensor
from faltung.nn.functional._dropout import dropout
from faltung.nn.functional._linear import linear

# By PyTorch's name for each kind of network, how many blocks of rows its weights have.
GATES = {"RNN_TANH": 1, "RNN_RELU": 1, "GRU": 3, "LSTM": 4}


class Weights(NamedTuple):
    """Those of one direction of one layer."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None
    weight_hr: Tensor | None = None


def step(mode: str, given: Tensor, states: Sequence[Tensor], weights: Weights) -> list[Tensor]:
    """The next states, the output first. `given` is the input's share of the gates."""
    fed_back = linear(states[0], weights.weight_hh, weights.bias_hh)
    if mode == "GRU":
        (r, z, n), (r_back, z_back, n_back) = given.chunk(3, -1), fed_back.chunk(3, -1)
        new = (n + (r + r_back).sigmoid() * n_back).tanh()
        return [new + (z + z_back).sigmoid() * (states[0] - new)]
    if mode != "LSTM":
        return [(given + fed_back).tanh() if mode == "RNN_TANH" else (given + fed_back).relu()]
    enter, keep, new, leave = (given + fed_back).chunk(4, -1)
    cell = keep.sigmoid() * states[1] + enter.sigmoid() * new.tanh()
    hidden = leave.sigmoid() * cell.tanh()
    return [hidden if weights.weight_hr is None else linear(hidden, weights.weight_hr), cell]


def _sweep(
    mode: str,
    sequence: Tensor,
    counts: Sequence[int] | None,
    states: list[Tensor],
    weights: Weights,
    order: int,
) -> tuple[Tensor, list[Tensor]]:
    """One direction of one layer: its outputs, and its last states."""
    given = linear(sequence, weights.weight_ih, weights.bias_ih)
    hidden, cell = states if mode == "LSTM" else (states[0], None)
    recurrent = weights.weight_hh, weights.bias_hh, weights.weight_hr
    output, *last = _native.sweep(mode, order < 0, counts, given, hidden, cell, *recurrent)
    return output, last


def recur(
    mode: str,
    sequence: Tensor,
    counts: Sequence[int] | None,
    first_states: Sequence[Tensor],
    layers: Sequence[Sequence[Weights]],
    dropout_p: float,
) -> tuple[Tensor, ...]:
    """The output, and each kind of last state. Each of `layers` has one or two directions.

    `sequence` is `(L, N, C)`, or with `counts` the rows of one step after the other.
    """
    last_states: list[list[Tensor]] = []
    for index, directions in enumerate(layers):
        sequence, outputs = dropout(sequence, dropout_p, index > 0), []
        for weights, order in zip(directions, (1, -1), strict=False):
            states = [kind[len(last_states)] for kind in first_states]
            output, states = _sweep(mode, sequence, counts, states, weights, order)
            outputs.append(output)
            last_states.append(states)
        sequence = _ops.cat(outputs, -1) if len(outputs) > 1 else outputs[0]
    return sequence, *(_ops.stack(kind) for kind in zip(*last_states, strict=True))
