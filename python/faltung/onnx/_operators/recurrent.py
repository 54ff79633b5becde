"""RNN, GRU and LSTM: their layouts, directions and sequences of different lengths."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from faltung import _ops
from faltung._core.tensor import Tensor
from faltung.nn.functional._recurrent import Weights
from faltung.onnx._operators.cells import (
    USUAL_ACTIVATIONS,
    KnownActivations,
    RecurrentCell,
    activations_of,
)
from faltung.onnx._operators.table import Bias, Ints, Weight, operator

# For each of PyTorch's gates, its place among ONNX's.
_GATES = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 2, 3, 1]}
# Whether each direction runs backwards.
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _weights(op: str, direction: int, w: Tensor, r: Tensor, bias: Tensor | None) -> Weights:
    def reordered(rows: Tensor) -> Tensor:
        gates = rows.chunk(len(_GATES[op]))
        return _ops.cat([gates[place] for place in _GATES[op]])

    biases = () if bias is None else bias[direction].chunk(2)
    return Weights(*map(reordered, (w[direction], r[direction], *biases)))


def _sweep(
    cell: RecurrentCell, x: Tensor, states: Sequence[Tensor], backwards: bool
) -> Sequence[Tensor]:
    output, *last = cell.run(x.flip(0) if backwards else x, None, states)
    return output.flip(0) if backwards else output, *last


def _ragged_sweep(
    cell: RecurrentCell, x: Tensor, states: Sequence[Tensor], backwards: bool, lengths: Ints
) -> Sequence[Tensor]:
    """Outputs past a sequence's end are zeros, and so are the last states of an empty one."""
    (steps, batch, _), size = x.shape, states[0].shape[1]
    ends = np.array(lengths, np.int64)
    order = np.argsort(-ends, kind="stable")[: np.count_nonzero(ends)]
    output, last = x.new_zeros(steps * batch, size), [x.new_zeros(batch, size) for _ in states]
    if len(order):
        times, ranks = np.nonzero(np.arange(ends.max())[:, None] < ends[order])
        counts, members = np.bincount(times).tolist(), order[ranks]
        times = ends[members] - 1 - times if backwards else times
        rows, live = (_ops.tensor(i, device=x.device) for i in (times * batch + members, order))
        first = [state.index_select(0, live) for state in states]
        packed, *reached = cell.run(x.flatten(0, 1).index_select(0, rows), counts, first)
        output = output.index_copy(0, rows, packed)
        last = [
            zeros.index_copy(0, live, state) for zeros, state in zip(last, reached, strict=True)
        ]
    return output.reshape(steps, batch, size), *last


def _check_shapes(**expected: tuple[Tensor | None, tuple[int, ...]]) -> None:
    for name, (tensor, shape) in expected.items():
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, but has {tensor._shape}")


def _recurrent(op: str) -> Callable[..., Any]:
    """ONNX's checker sees to it that a node has only the inputs and attributes of its kind."""

    def recurrent(
        x: Tensor,
        w: Weight,
        r: Weight,
        bias: Bias = None,
        lengths: Ints | None = None,
        hidden: Tensor | None = None,
        memory: Tensor | None = None,
        peepholes: Bias = None,
        *,
        activations: Sequence[str] = (),
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int | None = None,
        input_forget: int = 0,
        layout: int = 0,
        linear_before_reset: int = 0,
        output_sequence: int = 0,  # until opset 7, a hint that the first output is used
    ) -> Any:
        if x.ndim != 3:
            raise ValueError(f"X must have 3 dimensions, but has shape {x._shape}")
        x = x.transpose(0, 1) if layout else x
        (steps, batch, features), size = x.shape, hidden_size or r.shape[-1]
        count, rows, each = (
            len(_DIRECTIONS[direction]),
            len(_GATES[op]) * size,
            len(USUAL_ACTIVATIONS[op]),
        )
        state_shape = (batch, count, size) if layout else (count, batch, size)
        _check_shapes(
            W=(w, (count, rows, features)),
            R=(r, (count, rows, size)),
            B=(bias, (count, 2 * rows)),
            P=(peepholes, (count, 3 * size)),
            initial_h=(hidden, state_shape),
            initial_c=(memory, state_shape),
        )
        if lengths is None:
            lengths = None if x._shape[0] else [0] * batch
        elif np.shape(lengths) != (batch,) or not all(0 <= n <= steps for n in lengths):
            raise ValueError(f"needs {batch} lengths from 0 to {steps}, but got {lengths}")
        names = activations or USUAL_ACTIVATIONS[op] * count
        if len(names) not in (count * each, 2 * each):
            raise ValueError(f"needs {count * each} activations, but has {names}")
        functions = list(activations_of(names, activation_alpha, activation_beta))
        results = []
        for index, backwards in enumerate(_DIRECTIONS[direction]):
            cell = RecurrentCell(
                op,
                _weights(op, index, w, r, bias),
                functions[index * each :][:each],
                clip,
                resets_first=op == "GRU" and not linear_before_reset,
                peepholes=None if peepholes is None else peepholes[index],
                couples_gates=bool(input_forget),
            )
            states = [
                x.new_zeros(batch, size) if given is None else given.select(layout, index)
                for given in ((hidden, memory) if op == "LSTM" else (hidden,))
            ]
            if lengths is None or (steps and all(n == steps for n in lengths)):
                results.append(_sweep(cell, x, states, backwards))
            else:
                results.append(_ragged_sweep(cell, x, states, backwards, lengths))
        outputs, *last = zip(*results, strict=True)
        y = _ops.stack(outputs, 2).transpose(0, 1) if layout else _ops.stack(outputs, 1)
        return y, *(_ops.stack(kind, layout) for kind in last)

    return recurrent


for _op in _GATES:
    _enter = operator(_op, activations=KnownActivations(), direction=_DIRECTIONS, layout=[0, 1])
    _enter(_recurrent(_op))
