"""Operators that move elements, or make tensors of a shape."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from faltung import _native, _ops
from faltung._core.sizes import is_traced, maximum, minimum, present
from faltung._core.tensor import Tensor
from faltung._ops.subscript import slice_along
from faltung.nn import functional as F
from faltung.onnx._operators.elementwise import distinct
from faltung.onnx._operators.table import Context, Ints, operator, several, single

PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
# Runtimes take these for the far end of a slice, whichever way it runs.
_FAR_ENDS = (2**31 - 1, 2**63 - 1)


@operator("Shape")
def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Any:
    return np.array(list(x.shape[start:end]), object)


@operator("Size")
def size(x: Tensor) -> Any:
    return np.array(math.prod(x.shape), object)


@operator("ConstantOfShape")
def constant_of_shape(sizes: Ints, *, value: Any = None, context: Context) -> Tensor:
    like = _ops.from_numpy(np.zeros(1, np.float32) if value is None else value)
    number = 0 if value is None else value.item()
    return _ops.full(sizes, number, dtype=like.dtype, device=context.device)


@operator("Range", stash_type=[1])
def arange(start: Tensor, limit: float, delta: float, *, stash_type: int = 1) -> Tensor:
    start, limit, delta = start.reshape(()), single(limit), single(delta)
    count = maximum(math.ceil((limit - start.item()) / delta), 0)
    return _ops.add(start, delta * _ops.arange(count, dtype=start.dtype, device=start.device))


@operator("Reshape")
def reshape(x: Tensor, sizes: Ints, *, allowzero: int = 0) -> Tensor:
    kept = (type(n) is int and n == 0 and not allowzero for n in sizes)
    return x.reshape([x.shape[axis] if keep else sizes[axis] for axis, keep in enumerate(kept)])


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    if axis == 1 and x.ndim > 1:
        return x.flatten(1)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    return _native.squeeze(x, distinct(axes, x) or None)


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    axes = several(axes)
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


@operator("Transpose")
def transpose(x: Tensor, *, perm: Ints | None = None) -> Tensor:
    return _native.permute(x, perm or range(x.ndim)[::-1])


@operator("Expand")
def expand(x: Tensor, sizes: Ints) -> Tensor:
    return x.expand(_ops.broadcast_shapes(x.shape, several(sizes)))


@operator("Tile")
def tile(x: Tensor, repeats: Ints) -> Tensor:
    return x.repeat(repeats)


@operator("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    def others(part: Tensor) -> list[int]:
        sizes = list(map(present, part.shape))
        del sizes[axis]
        return sizes

    # Runtimes pass over an empty part, whatever its other sizes.
    if any(others(part) != others(parts[0]) for part in parts[1:]):
        parts = tuple(part for part in parts if part.shape[axis]) or parts
    return _ops.cat(parts, axis)


@operator("Split")
def split(
    x: Tensor, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0, context: Context
) -> Any:
    if not split:
        count, length = len(context.outputs), x.shape[axis]
        each = (length + count - 1) // count
        split = [each] * (count - 1) + [length - each * (count - 1)]
    return tuple(x.split(split, axis))


def slices(
    starts: Ints, ends: Ints, axes: Ints | None, steps: Ints | None, shape: Ints
) -> Iterator[tuple[int, slice]]:
    """Each axis, and its slice."""
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step < 0:
            # Where Python would start before the first element, ONNX starts at it.
            start = maximum(start, -shape[axis]) if start < -1 else start
            end = -(2**63) if type(end) is int and end in _FAR_ENDS else end
        yield axis, slice(start, end, step)


@operator("Slice")
def slice_(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    for axis, part in slices(starts, ends, axes, steps, x.shape):
        if part.step < 0:
            x, part = x.flip(axis), slice(-1 - part.start, -1 - part.stop, -part.step)
        x = slice_along(x, range(x.ndim)[axis], part)
    return x


def _may_pad(amount: int) -> bool:
    return is_traced(amount) or amount != 0


@operator("Pad", mode=PAD_MODES)
def pad(
    x: Tensor, pads: Ints, value: Any = None, axes: Ints | None = None, *, mode: str = "constant"
) -> Tensor:
    axes = [range(x.ndim)[axis] for axis in axes or range(x.ndim)]
    amounts = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    for axis, (before, after) in amounts.items() if mode != "constant" else ():
        if before < 0 or after < 0:  # cropping comes first
            start, end = maximum(-before, 0), x.shape[axis] + minimum(after, 0)
            x = slice_(x, [start], [end], [axis])
            before, after = maximum(before, 0), maximum(after, 0)
        if mode == "wrap" and (
            _may_pad(before) or _may_pad(after)
        ):  # it may go round several times
            places = _ops.arange(before + x.shape[axis] + after, device=x.device) - before
            x, before, after = x.index_select(axis, places % x.shape[axis]), 0, 0
        amounts[axis] = before, after
    first = min(
        (axis for axis, sides in amounts.items() if any(map(_may_pad, sides))), default=x.ndim
    )
    last_first = [n for axis in range(first, x.ndim)[::-1] for n in amounts.get(axis, (0, 0))]
    value = single(value) if value and mode == "constant" else None
    return F.pad(x, last_first, PAD_MODES[mode], value) if last_first else x


@operator("DepthToSpace", mode=["DCR", "CRD"])
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


@operator("SpaceToDepth", mode=["DCR", "CRD"])
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    y = F.pixel_unshuffle(x, blocksize)
    return y.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2) if mode == "DCR" else y
