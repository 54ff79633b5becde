"""`freeze`, and the model that it makes."""

import copy
import json
import os
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

from faltung import _native, _ops
from faltung._capture import turns
from faltung._capture.nesting import nest
from faltung._capture.record import Model, all_axes, evaluating, example_inputs, record
from faltung._core.atomic import replacing
from faltung._core.precision import autocast_as
from faltung._core.tensor import Tensor
from faltung._core.types import CPU, DeviceLike, as_device
from faltung.nn import Module

# The metadata entry that marks a frozen file.
VERSION_KEY = "faltung.frozen"
# Graphs kept for shapes that the general one does not cover.
_MOST_SPECIAL_GRAPHS = 8


def freeze(model: Model, example: Any, *, dynamic: bool = True) -> "Frozen":
    """A snapshot of `model` for fast inference, recorded by running it in eval mode on `example`.

    `model` is a module or any function of tensors. `example` is a tensor or a NumPy array, or a
    tuple of them for several inputs. The result takes other batch sizes, lengths and image sizes,
    or with `dynamic=False` only the shapes of the example.

    Raises `NotImplementedError`, naming the cause, if `forward` branches on its data, draws random
    numbers or keeps state.
    """
    inputs, snapshot = example_inputs(model, example, "freeze"), _snapshot(model)
    fixed = [] if dynamic else all_axes(inputs)
    with evaluating(model):
        graph = record(model if snapshot is None else snapshot, inputs, "freeze", fixed)
    weights = [] if snapshot is None else [*snapshot.parameters(), *snapshot.buffers()]
    native = graph.compiled({weight._storage_id for weight in weights})
    return Frozen(native, snapshot if dynamic else None)


def _snapshot(model: Model) -> Module | None:
    """A copy to record again, for shapes that send forward down another path."""
    if not isinstance(model, Module):
        return None
    try:
        snapshot = copy.deepcopy(model)
    except (TypeError, RuntimeError, copy.Error):
        return None  # It holds a lock, a file or a history.
    snapshot.zero_grad()
    return snapshot


def from_array(array: Any, dtype: _native.dtype, device: _native.device) -> Tensor:
    """A NumPy array as a model's input. Floats of any precision will do for floats."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"expected a tensor or a NumPy array, but got {type(array).__name__}")
    tensor = _ops.from_numpy(array)
    if tensor.dtype is dtype and device == CPU:
        return tensor
    both_floats = dtype.is_floating_point and tensor.dtype.is_floating_point
    suits = both_floats or array.dtype.name == dtype.name  # `from_numpy` widens narrow integers.
    return _native.to(tensor, dtype if suits else tensor.dtype, device)


def from_bytes(data: bytes, device: DeviceLike) -> "Frozen":
    return Frozen(_native.Frozen.from_bytes(data, as_device(device)), None)


class Frozen:
    """A model that only runs forward, made by `freeze` or `load`. Threads may share it.

    Call it like the model. NumPy arrays in give NumPy arrays out.
    """

    def __init__(self, native: _native.Frozen, snapshot: Module | None) -> None:
        self._native, self._snapshot = native, snapshot
        self._dtypes, self._device = native.dtypes, native.device
        self._nesting = json.loads(native.nesting)
        self._special: dict[tuple[tuple[int, ...], ...], Frozen] = {}
        self._autocast = _native.get_autocast()

    @property
    def device(self) -> _native.device:
        """Where the weights are, and where tensors must be."""
        return self._device

    def __call__(self, *inputs: Any) -> Any:
        # After a model has emptied the caches, each line of Python takes microseconds.
        try:
            outputs = self._native.run(inputs, from_array)
        except (NotImplementedError, ValueError) as error:
            if self._snapshot is None:
                raise ValueError(str(error)) from None
        else:
            return outputs[0] if outputs and self._nesting == 0 else nest(self._nesting, outputs)
        return self._recorded_for(self._snapshot, inputs)(*inputs)

    def _recorded_for(self, model: Module, inputs: Sequence[Any]) -> "Frozen":
        """The model for these very shapes."""
        shapes = tuple(x._shape if isinstance(x, Tensor) else np.shape(x) for x in inputs)
        with turns.lock():
            special = self._special.pop(shapes, None)
            if special is None:
                tensors = [
                    item if isinstance(item, Tensor) else from_array(item, dtype, self._device)
                    for item, dtype in zip(inputs, self._dtypes, strict=True)
                ]
                with autocast_as(self._autocast):
                    graph = record(model, tensors, "freeze", all_axes(tensors))
                special = Frozen(graph.compiled(), None)
            self._special[shapes] = special
            if len(self._special) > _MOST_SPECIAL_GRAPHS:
                del self._special[next(iter(self._special))]
        return special

    def to(self, device: DeviceLike) -> "Frozen":
        """The same model on another device. This one stays where it is."""
        snapshot = None if self._snapshot is None else copy.deepcopy(self._snapshot).to(device)
        return Frozen(self._native.to(as_device(device)), snapshot)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a file that `faltung.load` and the Rust crate run without the model's code."""
        with replacing(path) as file:
            self._write(file)

    def _write(self, file: IO[bytes]) -> None:
        file.write(self._native.to_bytes())

    def __reduce__(self) -> tuple[Any, ...]:
        return from_bytes, (self._native.to_bytes(), str(self.device))

    def __repr__(self) -> str:
        return f"<frozen model of {len(self._native.kernels)} ops on {self.device}>"
