"""Convolution and pooling in ONNX's operators."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from faltung.onnx._export.builder import Value
from faltung.onnx._export.call import Call, product, rule
from faltung.onnx._export.movement import padded
from faltung.onnx._operators.windows import ceil_padding


def _batched(setting: str) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """ONNX needs a batch axis. `setting` has an entry for each spatial one."""

    def decorate(translate: Callable[..., Value]) -> Callable[..., Value]:
        @functools.wraps(translate)
        def run(call: Call, x: Value, *others: Any) -> Value:
            if len(x.shape) == len(call.node.attrs[setting]) + 2:
                return translate(call, x, *others)
            return translate(call, x.then("Unsqueeze", [0]), *others).then("Squeeze", [0])

        return run

    return decorate


def _pads(sides: Any) -> list[int]:
    return [int(pair[side]) for side in (0, 1) for pair in sides]


def _conv_settings(call: Call) -> dict[str, Any]:
    weight = call.translation.nodes[call.node.inputs[1] or 0]
    return {
        "kernel_shape": weight.shape[2:],
        "strides": call.stride,
        "dilations": call.dilation,
        "group": call.groups,
    }


@rule
@_batched("stride")
def conv(call: Call, x: Value, weight: Value, bias: Value | None = None) -> Value:
    settings, sides = _conv_settings(call), call.padding
    reaches = [(k - 1) * d for k, d in zip(settings["kernel_shape"], call.dilation, strict=True)]
    if sides == "causal":
        sides = [[reach, 0] for reach in reaches]
    elif sides == "same":
        sides = [_same(x, axis, reach, call.stride[axis]) for axis, reach in enumerate(reaches)]
    if any(isinstance(amount, Value) for pair in sides for amount in pair):
        # ONNX Runtime has no automatic padding with a dilation.
        x, sides = padded(x, [[0, 0], [0, 0], *sides]), [[0, 0]] * len(sides)
    return x.then("Conv", weight, bias, pads=_pads(sides), **settings)


def _same(x: Value, axis: int, reach: int, stride: int) -> list[Any]:
    total: Any = reach if stride == 1 else reach - (x.size(2 + axis) - 1) % stride
    total = total.then("Max", [0]) if isinstance(total, Value) else max(total, 0)
    return [total // 2, total - total // 2]


@rule
@_batched("stride")
def conv_transpose(call: Call, x: Value, weight: Value, bias: Value | None = None) -> Value:
    settings, sides = _conv_settings(call), np.array(call.padding)
    extra = np.array(call.output_padding)
    if (extra < call.stride).all():
        settings["output_padding"] = call.output_padding
        return x.then("ConvTranspose", weight, bias, pads=_pads(sides), **settings)
    # faltung also allows what is less than the dilation.
    amounts = np.column_stack([-sides[:, 0], extra - sides[:, 1]]).tolist()
    y = padded(x.then("ConvTranspose", weight, **settings), [[0, 0], [0, 0], *amounts])
    return y if bias is None else y + bias.then("Reshape", [-1] + [1] * len(sides))


def _is_global(call: Call) -> bool:
    whole = [call.dim(axis) for axis in range(-len(call.kernel), 0)]
    return call.kernel == whole and not any(call.padding) and set(call.dilation) == {1}


def _gives_indices(call: Call) -> bool:
    """A pool with indices has the values as its second result."""
    return bool(call.indices) and "result" not in call.node.attrs


def _pool_settings(call: Call) -> tuple[dict[str, Any], list[list[int]]]:
    """And the padding. That makes up for `ceil_mode`, whose last window runtimes disagree on."""
    kernel, strides = ([call.fixed(n) for n in sizes] for sizes in (call.kernel, call.stride))
    sides = [
        [amount, ceil_padding(amount, (k - 1) * d + 1, stride) if call.ceil_mode else amount]
        for amount, k, d, stride in zip(call.padding, kernel, call.dilation, strides, strict=True)
    ]
    return {"kernel_shape": kernel, "strides": strides}, sides


@rule
@_batched("kernel")
def max_pool(call: Call, x: Value) -> Value:
    if _is_global(call) and not _gives_indices(call):
        return x.then("GlobalMaxPool")
    settings, sides = _pool_settings(call)
    source, added = x, np.zeros_like(sides)
    if (np.max(sides, 1) >= settings["kernel_shape"]).any():  # which ONNX Runtime refuses
        source = padded(x, [[0, 0], [0, 0], *sides], x.like(-math.inf))
        added, sides = np.array(sides), added.tolist()
    settings |= {"dilations": call.dilation, "pads": _pads(sides)}
    if not _gives_indices(call):
        return source.then("MaxPool", **settings)
    # ONNX counts through the whole input, and faltung within each plane.
    winners = source.then("MaxPool", output=1, count=2, **settings)
    places: Value = winners % product(source.sizes()[2:])
    if added.any():
        places = _without_padding(places, source.sizes()[2:], x.sizes()[2:], added[:, 0].tolist())
    return places


def _without_padding(places: Value, wider: list[Any], sizes: list[Any], before: list[int]) -> Any:
    """Turns flat positions in a padded map into those in the map itself."""
    last = places % wider[-1] - before[-1]
    if len(sizes) == 1:
        return last
    outer = _without_padding(places // wider[-1], wider[:-1], sizes[:-1], before[:-1])
    return outer * sizes[-1] + last


@rule
@_batched("kernel")
def avg_pool(call: Call, x: Value) -> Any:
    if _is_global(call) and isinstance(call.divisor, str):
        return x.then("GlobalAveragePool")
    settings, sides = _pool_settings(call)
    counts_padding = call.divisor != "inside"
    if call.divisor == "padded" and call.ceil_mode:  # the padding counts, but not the overhang
        x = padded(x, [[0, 0], [0, 0], *([amount] * 2 for amount in call.padding)])
        sides, counts_padding = [[0, after - before] for before, after in sides], False
    y = x.then("AveragePool", pads=_pads(sides), count_include_pad=int(counts_padding), **settings)
    if isinstance(call.divisor, dict):
        return y * (math.prod(settings["kernel_shape"]) / call.divisor["fixed"])
    return y


def _adaptive(call: Call, x: Value, kind: str) -> Value:
    rank = len(call.sizes)
    if call.sizes == [1] * rank:
        return x.then(f"Global{kind}Pool")
    for axis, formula in enumerate(call.sizes, 2):
        length = call.dim(axis - 2 - rank)
        if formula == 1:
            x = x.then("ReduceMax" if kind == "Max" else "ReduceMean", [axis])
        elif formula != length:
            x = _adaptive_along(x, axis, call.fixed(length), call.fixed(formula), kind)
    return x


def _adaptive_along(x: Value, axis: int, old: int, new: int, kind: str) -> Value:
    if old % new == 0:
        window = [old // new if other == axis else 1 for other in range(2, len(x.shape))]
        return x if old == new else x.then(f"{kind}Pool", kernel_shape=window, strides=window)
    numbers = np.arange(new)[:, None]
    starts, stops = numbers * old // new, -(-(numbers + 1) * old // new)
    places = starts + np.arange((stops - starts).max())
    windows = x.then("Gather", x.builder.literal(np.minimum(places, stops - 1), "int64"), axis=axis)
    if kind == "Max":
        return windows.then("ReduceMax", [axis + 1], keepdims=0)
    shares = ((places < stops) / (stops - starts)).reshape(
        new, -1, *[1] * (len(x.shape) - 1 - axis)
    )
    weighted: Value = windows * shares
    return weighted.then("ReduceSum", [axis + 1], keepdims=0)


@rule
@_batched("sizes")
def adaptive_avg_pool(call: Call, x: Value) -> Value:
    return _adaptive(call, x, "Average")


@rule
@_batched("sizes")
def adaptive_max_pool(call: Call, x: Value) -> Value:
    if _gives_indices(call):
        raise NotImplementedError("ONNX has no adaptive_max_pool with indices")
    return _adaptive(call, x, "Max")
