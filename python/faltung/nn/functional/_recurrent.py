"""Recurrent networks: single steps for cells, and whole sequences for layers."""

from collections.abc import Sequence
from typing import NamedTuple

from faltung import _native, _ops
from faltung._core.precision import autocast_as, autocast_dtype, upcast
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


def _sweep(
    mode: str,
    given: Tensor,
    counts: Sequence[int] | None,
    states: Sequence[Tensor],
    weights: Weights,
    order: int,
) -> tuple[Tensor, list[Tensor]]:
    """One direction of one layer: its outputs, and its last states.

    `given` is the input's share of the gates.
    """
    hidden, cell = states if mode == "LSTM" else (states[0], None)
    recurrent = weights.weight_hh, weights.bias_hh, weights.weight_hr
    output, *last = _native.sweep(mode, order < 0, counts, given, hidden, cell, *recurrent)
    return output, last


def step(mode: str, input: Tensor, states: Sequence[Tensor], weights: Weights) -> list[Tensor]:
    """The next states of a cell, with or without a batch."""
    if input.ndim == 1:
        return [x[0] for x in step(mode, input[None], [x[None] for x in states], weights)]
    given = linear(input.unsqueeze(0), weights.weight_ih, weights.bias_ih)
    # Under autocast, what a gated cell adds up from call to call must not be rounded.
    if GATES[mode] == 1 or given.dtype is states[-1].dtype or not autocast_dtype(given.device.type):
        return _sweep(mode, given, None, states, weights, 1)[1]
    wide = Weights(*map(upcast, weights))
    with autocast_as((None, None)):
        return _sweep(mode, upcast(given), None, [*map(upcast, states)], wide, 1)[1]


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
            given = linear(sequence, weights.weight_ih, weights.bias_ih)
            output, states = _sweep(mode, given, counts, states, weights, order)
            outputs.append(output)
            last_states.append(states)
        sequence = _ops.cat(outputs, -1) if len(outputs) > 1 else outputs[0]
    return sequence, *(_ops.stack(kind) for kind in zip(*last_states, strict=True))
