"""Recurrent layers, and their single steps."""

from collections.abc import Sequence
from typing import Any, ClassVar

from faltung import _native
from faltung._core.tensor import Tensor
from faltung._core.types import DeviceLike
from faltung.nn import init
from faltung.nn._arguments import checked_int, layer_count, one_of, shape_of
from faltung.nn._layers.base import new_parameter
from faltung.nn._module import Module
from faltung.nn._packed import PackedSequence, in_given_order, in_sorted_order
from faltung.nn.functional._dropout import check_probability
from faltung.nn.functional._recurrent import GATES, Weights, recur, step

# A tensor, or for an LSTM the pair of the hidden state and the cell.
State = Tensor | Sequence[Tensor] | None


def _plain_mode(op: str, nonlinearity: str) -> str:
    one_of(op, "nonlinearity", nonlinearity, ("tanh", "relu"))
    return f"RNN_{nonlinearity.upper()}"


class _Recurrent(Module):
    # The settings that `repr` shows, unless they have these values.
    _defaults: ClassVar[dict[str, object]]
    mode: str
    proj_size = 0

    def __init__(self, input_size: int, hidden_size: int, bias: bool) -> None:
        super().__init__()
        self.input_size = checked_int(type(self).__name__, "input_size", input_size, 1)
        self.hidden_size = checked_int(type(self).__name__, "hidden_size", hidden_size, 1)
        self.bias = bias

    def _add_weights(
        self, suffix: str, inputs: int, device: DeviceLike | None, dtype: _native.dtype | None
    ) -> None:
        rows, outputs = GATES[self.mode] * self.hidden_size, self.proj_size or self.hidden_size
        shapes = [(rows, inputs), (rows, outputs), (rows,), (rows,), (outputs, self.hidden_size)]
        wanted = True, True, self.bias, self.bias, self.proj_size
        for name, shape, is_wanted in zip(Weights._fields, shapes, wanted, strict=True):
            if is_wanted:
                self.register_parameter(name + suffix, new_parameter(shape, device, dtype))

    def _weights(self, suffix: str) -> Weights:
        return Weights._make(getattr(self, name + suffix, None) for name in Weights._fields)

    def reset_parameters(self) -> None:
        """Draws all uniformly within `1 / sqrt(hidden_size)` of zero."""
        for parameter in self.parameters():
            init.uniform_(parameter, -(self.hidden_size**-0.5), self.hidden_size**-0.5)

    def _states(self, input: Tensor, hx: State, leading: tuple[int, ...]) -> list[Tensor]:
        """The given ones, or zeros, with these sizes before their features."""
        op, cell = type(self).__name__, [self.hidden_size] * (self.mode == "LSTM")
        if input._shape[-1] != self.input_size:
            raise ValueError(
                f"{op}: expected {self.input_size} features in the last dimension, but got an "
                f"input of shape {input._shape}"
            )
        shapes = [(*leading, size) for size in (self.proj_size or self.hidden_size, *cell)]
        if hx is None:
            return [input.new_zeros(shape) for shape in shapes]
        states = [hx] if isinstance(hx, Tensor) else list(hx)
        if (given := [shape_of(op, state) for state in states]) != shapes:
            raise ValueError(f"{op}: expected states of the shapes {shapes}, but got {given}")
        return states

    def _joined(self, states: Sequence[Tensor]) -> Any:
        return tuple(states) if self.mode == "LSTM" else states[0]

    def extra_repr(self) -> str:
        settings = {name: getattr(self, name, default) for name, default in self._defaults.items()}
        changed = (f"{n}={value}" for n, value in settings.items() if value != self._defaults[n])
        return ", ".join([f"{self.input_size}, {self.hidden_size}", *changed])


class RNNBase(_Recurrent):
    """The base of the three recurrent layers.

    `mode` is `"RNN_TANH"`, `"RNN_RELU"`, `"GRU"` or `"LSTM"`. The other arguments are those of
    `LSTM`.
    """

    _defaults: ClassVar = {
        "proj_size": 0,
        "num_layers": 1,
        "bias": True,
        "batch_first": False,
        "dropout": 0,
        "bidirectional": False,
    }

    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: DeviceLike | None = None,
        dtype: _native.dtype | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        op = type(self).__name__
        one_of(op, "mode", mode, tuple(GATES))
        check_probability(op, dropout)
        if checked_int(op, "proj_size", proj_size, 0) and (
            mode != "LSTM" or proj_size >= hidden_size
        ):
            raise ValueError(
                f"{op}: only an LSTM takes proj_size, and it must be less than hidden_size"
            )
        self.mode, self.num_layers = mode, layer_count(op, num_layers, 1)
        self.batch_first, self.dropout = batch_first, float(dropout)
        self.bidirectional, self.proj_size = bidirectional, proj_size
        inputs = input_size
        for suffixes in self._suffixes():
            for suffix in suffixes:
                self._add_weights(suffix, inputs, device, dtype)
            inputs = len(suffixes) * (proj_size or hidden_size)
        self.reset_parameters()

    def _suffixes(self) -> list[list[str]]:
        directions = ["", "_reverse"] if self.bidirectional else [""]
        return [[f"_l{layer}{way}" for way in directions] for layer in range(self.num_layers)]

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """The parameters of each layer and direction."""
        units = (self._weights(suffix) for layer in self._suffixes() for suffix in layer)
        return [[weight for weight in unit if weight is not None] for unit in units]

    def flatten_parameters(self) -> None:
        """Does nothing, since no kernel needs the weights in one block."""

    def forward(self, input: Tensor | PackedSequence, hx: State = None) -> tuple[Any, Any]:
        """The last layer's output at each step, and the last state of each layer and direction.

        The input is `(L, N, C)`, or `(N, L, C)` with `batch_first`, or `(L, C)`, or packed. A state
        is `(layers * directions, N, H)`, and starts as zeros unless `hx` is given.
        """
        units = self.num_layers * (2 if self.bidirectional else 1)
        if isinstance(input, PackedSequence):
            counts = input.batch_sizes.tolist()
            first = self._states(input.data, hx, (units, counts[0]))
            first = [in_sorted_order(state, 1, input) for state in first]
            data, *last = self._recur(input.data, counts, first)
            last = [in_given_order(state, 1, input) for state in last]
            return input._replace(data=data), self._joined(last)
        if len(shape_of(type(self).__name__, input, 2, 3)) == 2:
            first = [state.unsqueeze(1) for state in self._states(input, hx, (units,))]
            output, *last = (x.squeeze(1) for x in self._recur(input.unsqueeze(1), None, first))
            return output, self._joined(last)
        sequence = input.transpose(0, 1) if self.batch_first else input
        first = self._states(input, hx, (units, sequence.size(1)))
        output, *last = self._recur(sequence, None, first)
        return output.transpose(0, 1) if self.batch_first else output, self._joined(last)

    def _recur(
        self, sequence: Tensor, counts: list[int] | None, states: list[Tensor]
    ) -> tuple[Tensor, ...]:
        layers = [[self._weights(suffix) for suffix in layer] for layer in self._suffixes()]
        return recur(self.mode, sequence, counts, states, layers, self.dropout * self.training)


class RNN(RNNBase):
    """Plain recurrent layers, which compute `h = tanh(W x + b + U h + c)` at each step.

    `nonlinearity="relu"` replaces the `tanh`. The other arguments and the shapes are those of
    `LSTM`, but the state is the one tensor `h`, and there is no `proj_size`.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: DeviceLike | None = None,
        dtype: _native.dtype | None = None,
    ) -> None:
        sizes, mode = (input_size, hidden_size, num_layers), _plain_mode("RNN", nonlinearity)
        super().__init__(mode, *sizes, bias, batch_first, dropout, bidirectional, 0, device, dtype)
        self.nonlinearity = nonlinearity


class _Gated(RNNBase):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: DeviceLike | None = None,
        dtype: _native.dtype | None = None,
    ) -> None:
        settings = bias, batch_first, dropout, bidirectional, proj_size, device, dtype
        super().__init__(self.mode, input_size, hidden_size, num_layers, *settings)


class GRU(_Gated):
    """Layers of gated recurrent units, which run over whole sequences.

    The arguments and shapes are those of `LSTM`. The state is the one tensor `h`, and `proj_size`
    must be 0.

    Examples:
        >>> output, h = nn.GRU(8, 16, bidirectional=True)(ft.randn(50, 4, 8))
        >>> output.shape, h.shape
        (faltung.Size([50, 4, 32]), faltung.Size([2, 4, 16]))
    """

    mode = "GRU"


class LSTM(_Gated):
    """Layers of long short-term memory, which run over whole sequences.

    Calling it gives the last layer's output at each step, and the final state. A state is the pair
    `(h, c)` of the hidden state and the cell. The first one is zeros, unless the call passes it as
    `hx`.

    Args:
        input_size: the number of features of each step of the input.
        hidden_size: the number of features of the state.
        num_layers: the number of layers. Each reads the outputs of the one before.
        bias: whether the gates have biases.
        batch_first: whether the input and the output are `(N, L, ...)` instead of `(L, N, ...)`.
            States keep their shape.
        dropout: the probability of dropout between the layers, in training.
        bidirectional: whether each layer also reads the sequence backwards, and joins both outputs.
        proj_size: if not 0, a learned projection narrows `h` and the output to this many features.
        device: where the parameters are made.
        dtype: the dtype of the parameters.

    Shape:
        - Input: `(L, N, input_size)`, `(L, input_size)` or a `PackedSequence`.
        - Output: `(L, N, directions * hidden_size)`.
        - `h` and `c`: `(num_layers * directions, N, hidden_size)`.

    Examples:
        >>> lstm = nn.LSTM(8, 16, num_layers=2, batch_first=True)
        >>> output, (h, c) = lstm(ft.randn(4, 50, 8))
        >>> output.shape, h.shape
        (faltung.Size([4, 50, 16]), faltung.Size([2, 4, 16]))
    """

    mode = "LSTM"


class _Cell(_Recurrent):
    _defaults: ClassVar = {"bias": True, "nonlinearity": "tanh"}

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: _native.dtype | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        self._add_weights("", input_size, device, dtype)
        if not bias:
            self.register_parameter("bias_ih", None)
            self.register_parameter("bias_hh", None)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: State = None) -> Any:
        """The next state, from an input `(N, C)` or `(C,)`, and from `hx` or zeros."""
        shape_of(type(self).__name__, input, 1, 2)
        states, weights = self._states(input, hx, tuple(input.shape[:-1])), self._weights("")
        return self._joined(step(self.mode, input, states, weights))


class RNNCell(_Cell):
    """One step of `RNN`, whose `nonlinearity` is `"tanh"` or `"relu"`.

    The other arguments and the shapes are those of `LSTMCell`, with `h` as the state.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: DeviceLike | None = None,
        dtype: _native.dtype | None = None,
    ) -> None:
        self.mode, self.nonlinearity = _plain_mode("RNNCell", nonlinearity), nonlinearity
        super().__init__(input_size, hidden_size, bias, device, dtype)


class GRUCell(_Cell):
    """One step of `GRU`.

    The arguments and shapes are those of `LSTMCell`, with `h` as the state.
    """

    mode = "GRU"


class LSTMCell(_Cell):
    """One step of `LSTM`, from an input and a state `(h, c)` to the next state.

    Args:
        input_size: the number of features of each step of the input.
        hidden_size: the number of features of the state.
        bias: whether the gates have biases.
        device: where the parameters are made.
        dtype: the dtype of the parameters.

    Shape:
        - Input: `(N, input_size)` or `(input_size,)`.
        - `h` and `c`: `(N, hidden_size)` or `(hidden_size,)`.
    """

    mode = "LSTM"
