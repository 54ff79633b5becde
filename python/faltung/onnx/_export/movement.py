"""Ops that make, view and rearrange tensors, in ONNX's operators."""

from collections import Counter
from typing import Any

import numpy as np

from faltung import _ops
from faltung.nn import functional as F
from faltung.onnx._export.builder import Dim, Size, Value
from faltung.onnx._export.call import Call, rule
from faltung.onnx._operators.resize import INTERPOLATIONS
from faltung.onnx._operators.shapes import PAD_MODES


def _expanded(x: Value, sizes: list[Size]) -> Value:
    return x.then("Expand", sizes).shaped(sizes)


def _sliced(x: Value, axis: int, start: Size, stop: Size, step: int = 1) -> Value:
    part = x.then("Slice", [start], [stop], [axis], [step])
    is_known = isinstance(start, int) and isinstance(stop, int) and isinstance(x.shape[axis], int)
    return part.shaped(
        [*x.shape[:axis], part.shape[axis] if is_known else None, *x.shape[axis + 1 :]]
    )


def _positions(call: Call, stop: Size, step: int = 1) -> Value:
    return call.builder.op("Range", *map(call.builder.scalar, (0, stop, step)))


@rule
def number(call: Call) -> Any:
    return call.number(call.value)


@rule
def full(call: Call) -> Value:
    return _expanded(call.typed(call.number(call.value), call.node.dtype), call.each(call.sizes))


@rule
def cast(call: Call, x: Value) -> Value:
    return x.to(call.node.dtype)


@rule
def reshape(call: Call, x: Value) -> Value:
    sizes = call.each(call.sizes)
    dims: list[Dim] = [size.axis_name if isinstance(size, Value) else size for size in sizes]
    if -1 in dims:
        # The rest is fixed if the dynamic axes are all accounted for.
        old, new = (
            Counter(d for d in shape if not isinstance(d, int)) for shape in (x.shape, dims)
        )
        axis = dims.index(-1)
        dims[axis] = call.node.shape[axis] if old == new and None not in old else None
    if 0 in sizes:
        return x.then("Reshape", sizes, allowzero=1).shaped(dims)
    # A zero keeps the size of that axis, which saves computing it.
    kept = [isinstance(d, str) and x.shape[axis : axis + 1] == [d] for axis, d in enumerate(dims)]
    return x.then("Reshape", [0 if k else n for k, n in zip(kept, sizes, strict=True)]).shaped(dims)


@rule
def permute(call: Call, x: Value) -> Value:
    return x.then("Transpose", perm=call.axes) if call.axes else x


@rule
def expand(call: Call, x: Value) -> Value:
    return _expanded(x, call.each(call.sizes))


@rule
def slice_(call: Call, x: Value) -> Value:
    return _sliced(x, call.axis, call.size(call.start), call.size(call.stop), call.step)


@rule
def overwrite(call: Call, x: Value, part: Value) -> Value:
    span = call.size(call.start), call.size(call.stop), call.step
    places = _sliced(_positions(call, x.size(call.axis)), 0, *span)
    sizes = x.sizes()
    sizes[call.axis] = places.size(0)
    places = places.then("Reshape", [-1] + [1] * (len(sizes) - 1 - call.axis))
    operands = (_expanded(value, sizes) for value in (places, part.to(x.dtype)))
    return x.then("ScatterElements", *operands, axis=call.axis)


@rule
def select(call: Call, x: Value) -> Value:
    return x.then("Gather", call.builder.scalar(call.size(call.index)), axis=call.axis)


@rule
def unfold(call: Call, x: Value) -> Value:
    length, rank = call.node.attrs["size"], len(x.shape)
    starts = _positions(call, x.size(call.axis) - length + 1, call.step).then("Unsqueeze", [1])
    windows = x.then("Gather", starts + np.arange(length), axis=call.axis)
    order = [axis for axis in range(rank + 1) if axis != call.axis + 1]
    return windows.then("Transpose", perm=[*order, call.axis + 1])


@rule
def cat(call: Call, *parts: Value) -> Value:
    return call.builder.op("Concat", *(x.to(call.node.dtype) for x in parts), axis=call.axis)


@rule
def pad(call: Call, x: Value) -> Value:
    untouched = len(x.shape) - len(call.sides)
    sides = [[0, 0]] * untouched + [call.each(pair) for pair in call.sides]
    if call.mode == "constant":
        return padded(x, sides, call.typed(call.number(call.value), x.dtype))
    only_grows = all(isinstance(n, int) and n >= 0 for pair in sides for n in pair)
    if call.mode != "circular" and only_grows:
        return padded(x, sides, mode=next(k for k, v in PAD_MODES.items() if v == call.mode))
    for axis, (before, after) in enumerate(sides):
        if (before, after) != (0, 0):
            x = x.then("Gather", _pad_sources(call, x.size(axis), before, after), axis=axis)
    return x


def padded(x: Value, sides: list[Any], value: Value | None = None, **attributes: Any) -> Value:
    dims = list(x.shape)
    for axis, pair in enumerate(sides):
        if pair != [0, 0]:
            parts: list[Any] = [dims[axis], *pair]
            dims[axis] = sum(parts) if all(isinstance(part, int) for part in parts) else None
    amounts = [pair[side] for side in (0, 1) for pair in sides]
    return x.then("Pad", amounts, value, **attributes).shaped(dims)


def _pad_sources(call: Call, size: Size, before: Size, after: Size) -> Any:
    """Where each element comes from, for the cases in which runtimes differ: cropping, wrapping."""
    length, first, last = map(call.builder.scalar, (size, before, after))
    places, zero = _positions(call, size + before + after) - first, length.like(0)
    if call.mode == "circular":  # which wraps around what cropping leaves
        start = zero - first.then("Min", zero)
        return start + (places - start) % (length - start + last.then("Min", zero))
    if call.mode == "reflect":
        return length - 1 - (length - 1 - places.then("Abs")).then("Abs")
    return places.then("Clip", zero, length - 1)


@rule
def resize(call: Call, x: Value) -> Value:
    old, scales = x.sizes()[2:], call.scales
    new = call.each(call.sizes) if scales is None else list(map(_scaled, old, scales))
    is_fixed = all(isinstance(size, int) for size in (*old, *new))
    by_scale = scales is not None and not (call.recompute or call.align_corners)
    if call.mode.startswith("nearest") and is_fixed:
        lengths: Any = zip(new, old, strict=True)
        whole = all(n % o == 0 for n, o in lengths) and all(s.is_integer() for s in scales or [])
        if not (whole and x.dtype == "float32"):
            return _nearest_by_table(call, x)
    names = ("mode", "coordinate_transformation_mode", "nearest_mode")
    settings = dict(zip(names, INTERPOLATIONS[call.mode, call.align_corners], strict=True))
    if by_scale:
        factors = call.builder.literal([1, 1, *map(_as_float32, scales)], "float32")
        y = x.then("Resize", None, factors, **settings)
    else:
        y = x.then("Resize", None, None, [x.size(0), x.size(1), *new], **settings)
    return y.shaped([*x.shape[:2], *new])


def _as_float32(scale: float) -> Any:
    """Never rounded down, which would cost the last element where the product is whole."""
    rounded = np.float32(scale)
    return rounded if float(rounded) >= scale else np.nextafter(rounded, np.float32(np.inf))


def _scaled(size: Size, scale: float) -> Size:
    return int(size * scale) if isinstance(size, int) else (size.to("float64") * scale).to("int64")


def _nearest_by_table(call: Call, x: Value) -> Value:
    """Runtimes break ties between two pixels differently, so the choice is written down."""
    for place, (old, new) in enumerate(zip(x.shape[2:], call.node.shape[2:], strict=True)):
        assert isinstance(old, int)
        by_scale = call.scales is not None and not call.recompute
        size, scale = (None, call.scales[place]) if by_scale else (new, None)
        sources = F.interpolate(_ops.arange(old).reshape(1, 1, -1), size, scale, call.mode)
        x = x.then("Gather", sources.flatten().tolist(), axis=2 + place)
    return x


@rule
def gather(call: Call, x: Value, index: Value) -> Value:
    return x.then("GatherElements", index, axis=call.axis)


@rule
def index_select(call: Call, x: Value, index: Value) -> Value:
    return x.then("Gather", index if index.shape else index.then("Unsqueeze", [0]), axis=call.axis)


@rule
def scatter(call: Call, x: Value, index: Value, source: Value) -> Value:
    sizes = index.sizes()
    source = (
        source.then("Slice", [0] * len(sizes), sizes) if source.shape else _expanded(source, sizes)
    )
    reduction = "add" if call.accumulate else "none"
    return x.then("ScatterElements", index, source.to(x.dtype), axis=call.axis, reduction=reduction)
