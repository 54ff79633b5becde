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
from faltung._ops.interop import as_tensor
from faltung._ops.views import broadcast_shapes
from faltung._types import bool_, int64, uint8

if TYPE_CHECKING:
    from faltung._tensor import Tensor

_BASIC = {int, slice, type(None), type(Ellipsis)}


class _Pick(NamedTuple):
    """A tensor in a key, and the dimensions of the view that it indexes."""

    dims: range
    tensor: Tensor


class _Selection(NamedTuple):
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
    selection = _combine(view, picks)
    positions = selection.positions
    if positions.ndim == 1:
        return _native.index_select(selection.merged(), selection.dim, positions)
    rows = _native.index_select(selection.merged(), selection.dim, positions.flatten())
    return _native.reshape(rows, selection.shape_with(positions._shape))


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
    if isinstance(value, np.ndarray | list | tuple):
        value = as_tensor(value, input.dtype)
    if not picks:
        value = _without_leading_ones(value, view.ndim)
        _native.copy_(view, view + value if accumulate else value)
        return
    selection = _combine(view, picks)
    positions, count = selection.positions, selection.positions.numel()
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


def _apply_basic(input: Tensor, key: Any) -> tuple[Tensor, list[_Pick]]:
    """The view that the key's integers, slices and Nones make, and the tensors left to apply."""
    items: list[Any] = [x if type(x) in _BASIC else _parse(x, input) for x in _as_tuple(key)]
    spare = input.ndim - sum(map(_rank, items))
    if spare < 0:
        raise IndexError(f"got {input.ndim - spare} indices for a tensor of shape {input._shape}")
    view, dim, picks, seen_ellipsis = input, 0, [], False
    for item in items:
        if type(item) is slice:
            view = _slice(view, dim, item)
            dim += 1
        elif type(item) is int:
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
            picks.append(_Pick(range(dim, dim + _rank(item)), item))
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
    if isinstance(item, np.integer):
        return int(item)
    if not isinstance(
        item, _native.TensorBase | np.ndarray | list | tuple | range | bool | np.bool_
    ):
        if hasattr(item, "__index__"):
            return operator.index(item)
        raise IndexError(
            "an index is an integer, a slice, None, `...`, or a tensor or list of integers or "
            f"bools, but got {type(item).__name__}"
        )
    index = as_tensor(item, device=input.device)
    if index.dtype == int64:
        return index if index.ndim else int(index)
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


def _slice(input: Tensor, dim: int, key: slice) -> Tensor:
    if key.start is None and key.stop is None and key.step is None:
        return input
    step = key.indices(0)[2]
    if step < 0:
        raise ValueError(f"a slice needs a positive step, but got {step}; use flip")
    start, stop = _bound(key.start, 0), _bound(key.stop, sys.maxsize)
    return _native.slice(input, dim, start, stop, min(step, sys.maxsize))


def _bound(bound: Any, default: int) -> int:
    """Left unresolved, so that a recorded graph follows other lengths."""
    return default if bound is None else max(-sys.maxsize, min(operator.index(bound), sys.maxsize))


def _combine(view: Tensor, picks: list[_Pick]) -> _Selection:
    shape = view._shape
    positions = _positions(picks[0], shape)
    for pick in picks[1:]:
        inner = _positions(pick, shape)
        try:
            broadcast_shapes(positions._shape, inner._shape)
        except ValueError as error:
            raise IndexError(f"the tensors in an index must broadcast, but {error}") from None
        positions = inner.add(positions, alpha=math.prod(shape[dim] for dim in pick.dims))
    dims = [dim for pick in picks for dim in pick.dims]
    if dims[-1] - dims[0] < len(dims):
        return _Selection(view, dims[0], len(dims), positions)
    # Picked dimensions that are not neighbours move to the front, as in NumPy.
    others = [dim for dim in range(len(shape)) if dim not in dims]
    return _Selection(_native.permute(view, dims + others), 0, len(dims), positions)


def _positions(pick: _Pick, shape: tuple[int, ...]) -> Tensor:
    """The row-major positions, in the dimensions that it covers, that a tensor names."""
    index, sizes = pick.tensor, shape[pick.dims.start : pick.dims.stop]
    if index.dtype == bool_:
        if index._shape != sizes:
            raise IndexError(f"a mask of shape {index._shape} cannot index the sizes {sizes}")
        return _native.flat_nonzero(index)
    if index.numel() == 0:
        return index
    (size,) = sizes
    low, high = _native.amin(index, None, False).item(), _native.amax(index, None, False).item()
    if low < -size or high >= size:
        culprit = high if high >= size else low
        raise IndexError(f"index {culprit} is out of range for a dimension of size {size}")
    return index % size if low < 0 else index
