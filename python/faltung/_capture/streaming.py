"""`stream`, and the object that it makes."""

import json
import sys
from typing import Any

from faltung import _native
from faltung._capture.frozen import Frozen, from_array
from faltung._capture.nesting import nest
from faltung._capture.record import Model, example_inputs, record
from faltung._core.tensor import Tensor
from faltung._ops.arguments import dim_index
from faltung._ops.interop import exported


def stream(model: Model | Frozen, example: Any = None, *, dim: int | None = None) -> "Stream":
    """A snapshot of a 1-D model that takes its input chunk by chunk, and keeps its state.

    `example` is an input that the model takes as a whole. A frozen model needs none. `dim` is the
    time dimension: by default the last one whose size the model leaves open, so `(N, C, L)` and
    `(N, L, C)` both work.

    Raises `NotImplementedError`, naming the op, if the model needs the whole signal.
    """
    if isinstance(model, Frozen):
        frozen = model._native
    else:
        frozen = record(model, example_inputs(model, example, "stream"), "stream").compiled()
    rank = len(frozen.shapes[0])
    if dim is None:
        axes = reversed(range(rank > 2, rank))
        dim = next((axis for axis in axes if frozen.obstacle([(0, axis)]) is None), -1)
    return Stream(frozen, dim_index("stream", dim, rank))


class Stream:
    """A model that runs on a signal as it arrives, made by `stream`.

    The results of its calls and of `flush`, joined along time, are the model's result for the whole
    signal. NumPy arrays in give NumPy arrays out.
    """

    def __init__(self, model: _native.Frozen, dim: int) -> None:
        self._native = model.stream(dim)
        self._dtype, self._device = model.dtypes[0], model.device
        self._nesting = json.loads(model.nesting)
        self._gives_arrays = False

    @property
    def receptive_field(self) -> int:
        """The most input samples that one output frame depends on, from its first to its last.

        After a recurrent layer there is no limit, and it is `sys.maxsize`.
        """
        return self._native.receptive_field

    @property
    def delay(self) -> int:
        """How many input samples past its own time an output frame waits for. 0 if causal."""
        return self._native.delay

    def __call__(self, chunk: Any) -> Any:
        """Takes the next chunk, of any length, and gives the frames that it settles, if any."""
        self._gives_arrays = not isinstance(chunk, Tensor)
        if self._gives_arrays:
            chunk = from_array(chunk, self._dtype, self._device)
        return self._result(self._native.push(chunk))

    def flush(self) -> Any:
        """Ends the signal and gives the frames that waited for its end. A new one may follow."""
        return self._result(self._native.flush())

    def reset(self) -> None:
        """Forgets the signal so far."""
        self._native.reset()

    def _result(self, outputs: list[Tensor]) -> Any:
        if self._gives_arrays:
            return nest(self._nesting, list(map(exported, outputs)))
        return nest(self._nesting, outputs)

    def __repr__(self) -> str:
        reach = "unlimited" if self.receptive_field == sys.maxsize else self.receptive_field
        return f"<stream with receptive field {reach} and delay {self.delay}>"
