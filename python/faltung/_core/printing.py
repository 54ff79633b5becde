"""Tensors as text, laid out as PyTorch does it."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from faltung import _native
from faltung._core.types import CPU, bool_, get_default_dtype, int64

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from faltung._core.tensor import Tensor

_OPENING = "tensor("


@dataclasses.dataclass(frozen=True)
class _Options:
    precision: int = 4
    threshold: float = 1000
    edgeitems: int = 3
    linewidth: int = 80
    sci_mode: bool | None = None


_PROFILES = {
    "default": _Options(),
    "short": _Options(precision=2, edgeitems=2),
    "full": _Options(threshold=math.inf),
}
_options = _PROFILES["default"]


def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    """Sets how tensors print.

    Args:
        precision: the number of digits after the point.
        threshold: a tensor with more elements than this is shortened.
        edgeitems: how many elements a shortened tensor shows at each end of a dimension.
        linewidth: the number of characters in a line.
        profile: `"default"`, `"short"` or `"full"`, a set of all these that the other arguments
            override.
        sci_mode: whether to use scientific notation. With None the values decide.
    """
    global _options
    if profile is not None and profile not in _PROFILES:
        raise ValueError(f"set_printoptions: got profile {profile!r}; use one of {[*_PROFILES]}")
    given: dict[str, Any] = {
        "precision": precision,
        "threshold": threshold,
        "edgeitems": edgeitems,
        "linewidth": linewidth,
    }
    changes = {name: value for name, value in given.items() if value is not None}
    base = _options if profile is None else _PROFILES[profile]
    _options = dataclasses.replace(base, sci_mode=sci_mode, **changes)


def describe(tensor: Tensor) -> str:
    """The tensor's `repr`."""
    text = _OPENING + (_Grid(tensor).render() if tensor.numel() else "[]")
    # PyTorch counts the line of the values as two characters longer than it is.
    column = len(text.rpartition("\n")[2]) + 2
    for note in _notes(tensor):
        column += len(note) + 2
        if column > _options.linewidth:
            text += ",\n" + " " * len(_OPENING) + note
            column = len(_OPENING) + len(note)
        else:
            text += ", " + note
    return text + ")"


def _notes(tensor: Tensor) -> list[str]:
    """What the values alone do not tell."""
    notes = [] if tensor.device == CPU else [f"device='{tensor.device}'"]
    if tensor.numel() == 0 and tensor.ndim != 1:
        notes.append(f"size={tensor._shape}")
    evident = (get_default_dtype(), int64, bool_) if tensor.numel() else (get_default_dtype(),)
    if tensor.dtype not in evident:
        notes.append(f"dtype={tensor.dtype}")
    if tensor.grad_fn is not None:
        notes.append(f"grad_fn={tensor.grad_fn}")
    elif tensor.requires_grad:
        notes.append("requires_grad=True")
    return notes


class _Grid:
    """The elements that are shown, and the one format and width that they share."""

    def __init__(self, tensor: Tensor) -> None:
        values, edge = _native.to_numpy(tensor), _options.edgeitems
        shorten = values.size > _options.threshold
        self.cut = [shorten and size > 2 * edge for size in values.shape]
        for axis in np.flatnonzero(self.cut):
            ends = np.moveaxis(values, axis, 0)
            values = np.moveaxis(np.concatenate([ends[:edge], ends[len(ends) - edge :]]), 0, axis)
        self.values = values
        self.spec = ""
        measured = values.ravel()
        if values.dtype.kind == "f":
            measured = measured[np.isfinite(measured) & (measured != 0)].astype(np.float64)
            self.spec = _float_spec(measured)
        self.width = max((len(format(x, self.spec)) for x in measured.tolist()), default=1)

    def render(self) -> str:
        return self._block(self.values.tolist(), 0)

    def _block(self, values: Any, axis: int) -> str:
        below, indent = self.values.ndim - axis, len(_OPENING) + axis
        if below == 0:
            return format(values, self.spec).rjust(self.width)
        items = [self._block(item, axis + 1) for item in values]
        if self.cut[axis]:
            items.insert(_options.edgeitems, " ..." if below == 1 else "...")
        if below == 1:
            count = max(1, (_options.linewidth - indent) // (self.width + 2))
            items = [", ".join(items[i : i + count]) for i in range(0, len(items), count)]
        separator = "," + "\n" * max(1, below - 1) + " " * (indent + 1)
        return f"[{separator.join(items)}]"


def _float_spec(values: NDArray[np.float64]) -> str:
    """The format that suits finite, nonzero `values`."""
    scientific = _options.sci_mode
    if scientific is None and values.size:
        low, high = float(np.abs(values).min()), float(np.abs(values).max())
        scientific = high > 1e8 or low < 1e-4 or high / low > 1000
    if scientific:
        return f".{_options.precision}e"
    return "#.0f" if (values == np.ceil(values)).all() else f".{_options.precision}f"
