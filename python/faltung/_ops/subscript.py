"""`tensor[key]` and `tensor[key] = value`.

Integers, slices, None and `...` make a view. Tensors, arrays and lists then pick from that view:
together they become one index into the merged dimensions that they cover.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from faltung import _native
from faltung._core.sizes import as_index, is_recording, is_traced
from faltung._core.types import CPU, bool_, int64, uint8
from faltung._ops.interop import as_tensor

if TYPE_CHECKING:
    from faltung._core.tensor import Tensor

_BASIC = {int, slice, type(None), type(Ellipsis)}
_ARRAY_LIKE = (np.ndarray, list, tuple, range, bool, np.bool_)
_position = _native.Pointwise("position")


class _TensorIndex(NamedTuple):
    """A tensor in a key, and the dimensions of the view that it indexes."""

    dims: range
    tensor: Tensor


class _AdvancedIndex(NamedTuple):
    """What the tensors in a key select: `merged()[..., positions, ...]` along `dim`."""

    view: Tensor
    dim: int
    rank: int
    positions: Tensor

    def merged(self) -> Tensor:
        if self.rank == 1:
            return self.view
        return _native.flatten(self.view, self.dim, self.dim + self.rank - 1)

    def shape_with(self, middle: Sequence[int]) -> tuple[int, ...]:
        shape = self.view._shape
        return (*shape[: self.dim], *middle, *shape[self.dim + self.rank :])


def getitem(input: Tensor, key: Any) -> Tensor:
    if type(key) is int and input.ndim:
        return _native.select(input, 0, key)
    view, picks = _apply_basic(input, key)
    if not picks:
        return _native.expand(input, input._shape) if view is input else view
    if len(picks) == 1 and _is_plain(picks[0].tensor):
        try:
            return _native.index_select(view, picks[0].dims.start, picks[0].tensor)
        except IndexError:
            pass  # The general way counts from the end, or names the index that is out of range.
    selection = _combine(view, picks)
    positions = selection.positions
    try:
        rows = _native.index_select(selection.merged(), selection.dim, positions.flatten())
    except IndexError:
        _check_ranges(view, picks)
        raise
    return rows if positions.ndim == 1 else rows.reshape(selection.shape_with(positions._shape))


def _is_plain(index: Tensor) -> bool:
    """Whether `index_select` can try it as it is. A GPU would report a failure too late."""
    return index.dtype == int64 and index.ndim == 1 and index.device == CPU


def setitem(input: Tensor, key: Any, value: Any) -> None:
    _assign(input, key, value, accumulate=False)


def index_put_(
    input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False
) -> Tensor:
    """`tensor[indices] = values`. With `accumulate` it adds, also where indices repeat."""
    _assign(input, tuple(indices), values, accumulate)
    return input


def _assign(input: Tensor, key: Any, value: Any, accumulate: bool) -> None:
    view, picks = _apply_basic(input, key)
    if isinstance(value, (np.ndarray, list, tuple)):
        value = as_tensor(value, input.dtype)
    if not picks:
        value = _without_leading_ones(value, view.ndim)
        _native.copy_(view, view + value if accumulate else value)
        return
    selection = _combine(view, picks)
    positions, count = selection.positions, selection.positions.numel()
    if not is_recording() and count and view.device == CPU and positions.min().item() < 0:
        _check_ranges(view, picks)  # before anything is written
    rows = selection.shape_with([count])
    if isinstance(value, _native.TensorBase):
        shape = selection.shape_with(positions._shape)
        value = _native.to(_without_leading_ones(value, len(shape)), view.dtype, view.device)
        value = _native.reshape(_native.expand(value, shape), rows)
    spread = positions.reshape(count, *[1] * (len(rows) - selection.dim - 1)).expand(rows)
    merged = selection.merged()
    _native.scatter_(merged, selection.dim, spread, value, accumulate)
    if merged._storage_id != selection.view._storage_id:  # Merging had to copy.
        _native.copy_(selection.view, _native.reshape(merged, selection.view._shape))


def _without_leading_ones(value: Any, ndim: int) -> Any:
    if isinstance(value, _native.TensorBase) and value.ndim > ndim:
        return _native.squeeze(value, list(range(value.ndim - ndim)))
    return value


def _apply_basic(input: Tensor, key: Any) -> tuple[Tensor, list[_TensorIndex]]:
    """The view that the key's integers, slices and Nones make, and the tensors left to apply."""
    items: list[Any] = [x if type(x) in _BASIC else _parse(x, input) for x in _as_tuple(key)]
    spare = input.ndim - sum(map(_rank, items))
    if spare < 0:
        raise IndexError(f"got {input.ndim - spare} indices for a tensor of shape {input._shape}")
    view, dim, picks, seen_ellipsis = input, 0, [], False
    for item in items:
        if type(item) is slice:
            view = slice_along(view, dim, item)
            dim += 1
        elif isinstance(item, int):
            view = _native.select(view, dim, item)
        elif item is None:
            view = _native.unsqueeze(view, dim)
            dim += 1
        elif item is Ellipsis:
            if seen_ellipsis:
                raise IndexError("an index can hold `...` only once")
            dim, seen_ellipsis = dim + spare, True
        else:
            if item.ndim == 0:  # A lone bool keeps or drops a new dimension.
                view, item = _native.unsqueeze(view, dim), item.reshape(1)
            picks.append(_TensorIndex(range(dim, dim + _rank(item)), item))
            dim += _rank(item)
    return view, picks


def _as_tuple(key: Any) -> Sequence[Any]:
    if isinstance(key, tuple):
        return key
    # PyTorch reads a short list as a tuple if it holds more than plain numbers.
    if type(key) is list and len(key) < 32 and not all(map(np.isscalar, key)):
        return key
    return (key,)


def _parse(item: Any, input: Tensor) -> Tensor | int:
    """An integer, a mask or an int64 tensor."""
    if isinstance(item, _native.TensorBase):
        index = _native.to(item, item.dtype, input.device)
    elif isinstance(item, _ARRAY_LIKE):
        index = as_tensor(item, device=input.device)
    elif hasattr(item, "__index__"):
        return as_index(item)
    else:
        raise IndexError(
            "an index is an integer, a slice, None, `...`, or a tensor or list of integers or "
            f"bools, but got {type(item).__name__}"
        )
    if index.dtype in (int64, _native.int32):
        return index.long() if index.ndim else int(index)
    if index.dtype in (bool_, uint8):
        return index.bool()
    if index.numel() == 0 and isinstance(item, list | tuple):
        return index.long()
    raise IndexError(f"a tensor of indices holds integers or bools, but got {index.dtype}")


def _rank(item: Any) -> int:
    """How many dimensions an item of a key uses up."""
    if item is None or item is Ellipsis:
        return 0
    return item.ndim if isinstance(item, _native.TensorBase) and item.dtype == bool_ else 1


def slice_along(input: Tensor, dim: int, key: slice) -> Tensor:
    if key.start is None and key.stop is None and key.step is None:
        return input
    step = 1 if key.step is None else operator.index(key.step)
    if step <= 0:
        raise ValueError(f"a slice needs a positive step, but got {step}; to reverse, use flip")
    start, stop = _bound(key.start, 0), _bound(key.stop, sys.maxsize)
    return _native.slice(input, dim, start, stop, min(step, sys.maxsize))


def _bound(bound: Any, default: int) -> int:
    """Left unresolved, so that a recorded graph follows other lengths."""
    if bound is None:
        return default
    return bound if is_traced(bound) else max(-sys.maxsize, min(operator.index(bound), sys.maxsize))


def _combine(view: Tensor, picks: list[_TensorIndex]) -> _AdvancedIndex:
    shape = view._shape
    positions: Any = 0
    for dims, index in picks:
        sizes = shape[dims.start : dims.stop]
        if index.dtype == bool_:
            if index._shape != sizes:
                raise IndexError(
                    f"a mask of shape {index._shape} does not match the dimensions that it "
                    f"indexes, which have the sizes {sizes}"
                )
            index = _native.flat_nonzero(index)
        try:
            positions = _position(positions, index, math.prod(sizes))
        except ValueError:
            shapes = f"{positions._shape} and {index._shape}"
            raise IndexError(f"the tensors in an index must broadcast, but got {shapes}") from None
    picked = [dim for pick in picks for dim in pick.dims]
    if picked[-1] - picked[0] < len(picked):
        return _AdvancedIndex(view, picked[0], len(picked), positions)
    # Picked dimensions that are not neighbours move to the front, as in NumPy.
    others = [dim for dim in range(len(shape)) if dim not in picked]
    return _AdvancedIndex(_native.permute(view, picked + others), 0, len(picked), positions)


def _check_ranges(view: Tensor, picks: list[_TensorIndex]) -> None:
    for dims, index in picks:
        size = view._shape[dims.start]
        if index.dtype == int64 and (wrong := index[(index < -size) | (index >= size)]).numel():
            message = f"index {wrong[0]} is out of range for a dimension of size {size}"
            raise IndexError(message) from None
