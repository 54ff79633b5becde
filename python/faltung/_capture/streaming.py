"""`stream`, and the object that it makes."""

import operator
import sys
from collections.abc import Sequence
from typing import Any

from faltung import _native
from faltung._capture.frozen import Frozen, from_array
from faltung._capture.nesting import nest
from faltung._capture.record import Model, example_inputs, record
from faltung._core.tensor import Tensor
from faltung._ops.arguments import dim_index


def stream(
    model: Model | Frozen, example: Any = None, *, dim: int | Sequence[int | None] | None = None
) -> "Stream":
    """A snapshot of a model that takes its input chunk by chunk, and keeps its state.

    `example` is an input that the model takes as a whole, or a tuple of them. A frozen model needs
    none, and all of its streams share its weights.

    `dim` is the time dimension: by default the last one whose size the model leaves open, so
    `(N, C, L)` and `(N, L, C)` both work. A tuple gives one for each input, where `None` marks a
    control: an input without time, such as an effect's knobs, which may change with each chunk.

    Raises `NotImplementedError`, naming the op and its line, if the model needs the whole signal.

    >>> conv = nn.Conv1d(1, 1, 3, padding="causal")
    >>> signal, gain = ft.randn(1, 1, 100), ft.full((1, 1, 1), 0.5)
    >>> effect = ft.stream(lambda x, gain: conv(x) * gain, (signal, gain), dim=(2, None))
    >>> parts = [effect(chunk, gain) for chunk in signal.split(32, dim=2)]
    >>> ft.allclose(ft.cat(parts, 2), conv(signal) * gain, atol=1e-6)
    True
    """
    if isinstance(model, Frozen):
        native = model._native
    else:
        native = record(model, example_inputs(model, example, "stream"), "stream").compiled()
    state = native.stream(*_time_axes(native, dim))
    return Stream(model if isinstance(model, Frozen) else Frozen(native, None), state)


def _time_axes(model: _native.Frozen, dim: int | Sequence[int | None] | None) -> list[int | None]:
    shapes = model.shapes
    if dim is None:
        dim = _open_axis(model)
    dims = dim if isinstance(dim, Sequence) else [dim] * len(shapes)
    if len(dims) != len(shapes):
        raise ValueError(f"stream: the model has {len(shapes)} inputs, but dim is {dim}")
    return [
        None if own is None else dim_index("stream", own, len(shape))
        for own, shape in zip(dims, shapes, strict=True)
    ]


def _open_axis(model: _native.Frozen) -> int:
    """The last axis that all inputs have alike, and along which they may grow together."""
    shapes = model.shapes
    rank = len(shapes[0])
    if all(len(shape) == rank for shape in shapes):
        for axis in reversed(range(rank > 2, rank)):
            is_shared = all(shape[axis] == shapes[0][axis] for shape in shapes)
            if is_shared and model.obstacle([(i, axis) for i in range(len(shapes))]) is None:
                return axis
    if len(shapes) == 1:
        return -1
    raise NotImplementedError(
        f"stream: cannot tell where time is in inputs of shapes {[*map(tuple, shapes)]}; give dim "
        "for each input, with None for one that has no time, as in dim=(2, None)"
    )


def _resumed(model: Frozen, state: bytes, gives_arrays: bool) -> "Stream":
    return Stream(model, model._native.resume(state), gives_arrays)


class Stream:
    """A model that runs on a signal as it arrives, made by `stream`.

    The results of its calls and of `flush`, joined along time, are the model's result for the whole
    signal. NumPy arrays in give NumPy arrays out. A copy or a pickle goes on from the same point of
    the signal, and a copy shares the weights.
    """

    def __init__(self, model: Frozen, native: _native.Stream, gives_arrays: bool = False) -> None:
        self._model, self._native, self._gives_arrays = model, native, gives_arrays

    @property
    def receptive_field(self) -> int:
        """The most input samples that one output frame depends on, from its first to its last.

        After a recurrent layer or a `cumsum` there is no limit, and it is `sys.maxsize`.
        """
        return self._native.receptive_field

    @property
    def delay(self) -> int:
        """How many input samples past its own time an output frame waits for. 0 if causal."""
        return self._native.delay

    def __call__(self, chunk: Any, *others: Any) -> Any:
        """Takes the next chunk, of any length, and gives the frames that it settles, if any.

        A model of several inputs takes a chunk of each signal and the present value of each
        control, in the order of its arguments.
        """
        gives_arrays = not isinstance(chunk, Tensor)
        if gives_arrays or others:
            outputs = self._native.push(*self._tensors(chunk, *others))
        else:
            outputs = self._native.push(chunk)
        self._gives_arrays = gives_arrays
        return self._result(outputs)

    def prepare(self, longest_chunk: int) -> None:
        """Gets all memory for chunks of up to so many samples, so that the first is as fast as any.

        From then on the stream computes on the calling thread alone. Longer chunks still work.
        """
        if (samples := operator.index(longest_chunk)) < 1:
            raise ValueError(f"stream: the longest chunk needs a sample, but has {samples}")
        self._native.prepare(min(samples, sys.maxsize))

    def flush(self) -> Any:
        """Ends the signal and gives the frames that waited for its end. A new one may follow."""
        return self._result(self._native.flush())

    def reset(self) -> None:
        """Forgets the signal so far."""
        self._native.reset()

    def _tensors(self, *inputs: Any) -> list[Tensor]:
        dtypes, device = self._model._dtypes, self._model._device
        if len(inputs) != len(dtypes):
            raise TypeError(f"stream: the model takes {len(dtypes)} inputs, but got {len(inputs)}")
        return [
            item if isinstance(item, Tensor) else from_array(item, dtype, device)
            for item, dtype in zip(inputs, dtypes, strict=True)
        ]

    def _result(self, outputs: list[Tensor]) -> Any:
        if self._gives_arrays:
            return nest(self._model._nesting, list(map(_native.to_numpy, outputs)))
        return nest(self._model._nesting, outputs)

    def __copy__(self) -> "Stream":
        return Stream(self._model, self._native.copy(), self._gives_arrays)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stream":
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        return _resumed, (self._model, self._native.to_bytes(), self._gives_arrays)

    def __repr__(self) -> str:
        reach = "unlimited" if self.receptive_field == sys.maxsize else self.receptive_field
        return f"<stream with receptive field {reach} and delay {self.delay}>"
