"""One direction of a recurrent operator.

What PyTorch's layers can do goes to `recur`. The rest has its steps here: other activations,
clipping, peepholes, coupled gates, and a GRU that resets its state before the product.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from faltung import _ops
from faltung._core.tensor import Tensor
from faltung.nn import functional as F
from faltung.nn.functional._recurrent import Weights, recur
from faltung.onnx._operators.table import OPERATORS

# By their names in lower case, each operator and which of `alpha` and `beta` it takes.
_ACTIVATIONS = {
    **{op.lower(): (op, ()) for op in ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")},
    **{op.lower(): (op, ("alpha",)) for op in ("LeakyRelu", "ThresholdedRelu", "Elu")},
    "hardsigmoid": ("HardSigmoid", ("alpha", "beta")),
}
USUAL_ACTIVATIONS = {
    "RNN": ["Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
}


class KnownActivations:
    """The lists of names that are supported."""

    def __contains__(self, names: Any) -> bool:
        return isinstance(names, list) and all(str(name).lower() in _ACTIVATIONS for name in names)


@dataclass
class Activation:
    op: str
    settings: dict[str, float]

    def __call__(self, x: Tensor) -> Tensor:
        y: Tensor = OPERATORS[self.op].function(x, **self.settings)
        return y


def activations_of(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> Iterator[Activation]:
    """Each takes the next of the numbers that it needs, while there are any."""
    numbers = {"alpha": list(alphas), "beta": list(betas)}
    for name in names:
        op, keys = _ACTIVATIONS[name.lower()]
        yield Activation(op, {key: numbers[key].pop(0) for key in keys if numbers[key]})


@dataclass
class RecurrentCell:
    op: str
    # With the gates in PyTorch's order.
    weights: Weights
    activations: Sequence[Activation]
    clip: float | None = None
    resets_first: bool = False
    peepholes: Tensor | None = None
    couples_gates: bool = False

    def run(
        self, sequence: Tensor, counts: Sequence[int] | None, states: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        """The output and the last states `(N, H)`. `sequence` and `counts` are as for `recur`."""
        if mode := self._pytorch_mode():
            first = [state.unsqueeze(0) for state in states]
            output, *last = recur(mode, sequence, counts, first, [[self.weights]], 0.0)
            return output, *(state[0] for state in last)
        step: Callable[..., list[Tensor]] = getattr(self, f"_{self.op.lower()}_step")
        gates, outputs = F.linear(sequence, self.weights.weight_ih, self.weights.bias_ih), []
        for given in gates.unbind() if counts is None else gates.split(counts):
            if counts is None:
                states = active = step(given, *states)
            else:
                active = step(given, *(state[: given.size(0)] for state in states))
                pairs = zip(active, states, strict=True)
                states = [_ops.cat([new, old[given.size(0) :]]) for new, old in pairs]
            outputs.append(active[0])
        return (_ops.stack if counts is None else _ops.cat)(outputs), *states

    def _pytorch_mode(self) -> str | None:
        names = [activation.op for activation in self.activations]
        has_extras = self.clip is not None or self.peepholes is not None
        if has_extras or self.resets_first or self.couples_gates:
            return None
        if self.op == "RNN":
            return f"RNN_{names[0].upper()}" if names[0] in ("Tanh", "Relu") else None
        return self.op if names == USUAL_ACTIVATIONS[self.op] else None

    def _activate(self, which: int, x: Tensor) -> Tensor:
        return self.activations[which](x if self.clip is None else x.clamp(-self.clip, self.clip))

    def _fed_back(self, hidden: Tensor, rows: slice = slice(None)) -> Tensor:
        weight, bias = self.weights.weight_hh, self.weights.bias_hh
        return F.linear(hidden, weight[rows], None if bias is None else bias[rows])

    def _rnn_step(self, given: Tensor, hidden: Tensor) -> list[Tensor]:
        return [self._activate(0, given + self._fed_back(hidden))]

    def _gru_step(self, given: Tensor, hidden: Tensor) -> list[Tensor]:
        size = self.weights.weight_hh.shape[1]
        gates, rest = slice(2 * size), slice(2 * size, None)
        reset, keep = self._activate(0, given[:, gates] + self._fed_back(hidden, gates)).chunk(2, 1)
        if self.resets_first:
            recalled = self._fed_back(reset * hidden, rest)
        else:
            recalled = reset * self._fed_back(hidden, rest)
        new = self._activate(1, given[:, rest] + recalled)
        return [new + keep * (hidden - new)]

    def _lstm_step(self, given: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
        enter, keep, new, leave = (given + self._fed_back(hidden)).chunk(4, 1)
        if self.peepholes is not None:
            to_enter, to_leave, to_keep = self.peepholes.chunk(3)
            enter, keep = enter + to_enter * cell, keep + to_keep * cell
        enter = self._activate(0, enter)
        keep = 1 - enter if self.couples_gates else self._activate(0, keep)
        cell = keep * cell + enter * self._activate(1, new)
        if self.peepholes is not None:
            leave = leave + to_leave * cell
        return [self._activate(0, leave) * self.activations[2](cell), cell]
