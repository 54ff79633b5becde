"""Convolution, pooling and normalisation in plain NumPy, written from their definitions."""

import itertools
import math

import numpy as np


def sides_of(padding, sizes, kernel, stride, dilation):
    """Any form of padding as `(before, after)` for each axis."""
    sides = []
    for axis, (n, k, s, d) in enumerate(zip(sizes, kernel, stride, dilation, strict=True)):
        span = (k - 1) * d + 1
        total = max((math.ceil(n / s) - 1) * s + span - n, 0)
        named = {"valid": 0, "causal": (span - 1, 0), "same": (total // 2, total - total // 2)}
        side = named[padding] if isinstance(padding, str) else padding[axis]
        sides.append((side, side) if isinstance(side, int) else side)
    return sides


def _taps(kernel, counts, stride, dilation):
    """For each tap of the kernel, its position and the slices that it visits."""
    for tap in itertools.product(*map(range, kernel)):
        axes = zip(tap, counts, stride, dilation, strict=True)
        yield tap, tuple(slice(t * d, t * d + (n - 1) * s + 1, s) for t, n, s, d in axes)


def _add_bias(y, bias):
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))


def conv(x, weight, bias, stride, padding, dilation, groups, mode="constant"):
    """`stride` and `dilation` have an entry per axis. `mode` is one of `np.pad`."""
    if x.ndim < weight.ndim:
        return conv(x[None], weight, bias, stride, padding, dilation, groups, mode)[0]
    filters, width, *kernel = weight.shape
    x = np.pad(x, [(0, 0), (0, 0), *sides_of(padding, x.shape[2:], kernel, stride, dilation)], mode)
    axes = zip(x.shape[2:], kernel, stride, dilation, strict=True)
    counts = [(n - (k - 1) * d - 1) // s + 1 for n, k, s, d in axes]
    y = np.zeros((len(x), groups, filters // groups, math.prod(counts)))
    for tap, window in _taps(kernel, counts, stride, dilation):
        seen = x[..., *window].reshape(len(x), groups, width, math.prod(counts))
        y += weight[..., *tap].reshape(groups, filters // groups, width) @ seen
    return _add_bias(y.reshape(len(x), filters, *counts), bias)


def conv_transpose(x, weight, bias, stride, padding, output_padding, groups, dilation):
    if x.ndim < weight.ndim:
        settings = stride, padding, output_padding, groups, dilation
        return conv_transpose(x[None], weight, bias, *settings)[0]
    (batch, channels, *sizes), (_, width, *kernel) = x.shape, weight.shape
    axes = zip(sizes, kernel, stride, dilation, output_padding, strict=True)
    y = np.zeros(
        (batch, groups * width, *((n - 1) * s + (k - 1) * d + 1 + e for n, k, s, d, e in axes))
    )
    grouped = x.reshape(batch, groups, channels // groups, math.prod(sizes))
    for tap, window in _taps(kernel, sizes, stride, dilation):
        matrices = weight[..., *tap].reshape(groups, channels // groups, width).swapaxes(1, 2)
        y[..., *window] += (matrices @ grouped).reshape(batch, groups * width, *sizes)
    sides = sides_of(padding, sizes, kernel, stride, dilation)
    kept = (slice(before, n - after) for n, (before, after) in zip(y.shape[2:], sides, strict=True))
    return _add_bias(y[..., *kept], bias)


def sliding_windows(size, kernel, stride, padding, dilation, ceil_mode):
    """For each window, the positions that it visits, those in the padding included."""
    room = size + 2 * padding - (kernel - 1) * dilation - 1
    count = (math.ceil if ceil_mode else math.floor)(room / stride) + 1
    starts = (i * stride - padding for i in range(count))
    return [
        [p for p in range(start, start + kernel * dilation, dilation) if p < size + padding]
        for start in starts
        if start < size
    ]


def adaptive_windows(size, count):
    return [range(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]


def pool(x, windows, reduce):
    """Stacks `reduce(values, flat_positions, taps)` for the grid of `windows` on the last axes."""
    sizes = x.shape[-len(windows) :]
    flat = x.reshape(*x.shape[: -len(windows)], math.prod(sizes))
    results = []
    for window in itertools.product(*windows):
        taps = list(itertools.product(*window))
        inside = [t for t in taps if all(0 <= p < n for p, n in zip(t, sizes, strict=True))]
        places = np.array([np.ravel_multi_index(t, sizes) for t in inside], np.int64)
        results.append(reduce(flat[..., places], places, len(taps)))
    return np.stack(results, -1).reshape(*flat.shape[:-1], *map(len, windows))


def max_pool(x, windows):
    """The maxima and their flat positions."""
    return (
        pool(x, windows, lambda values, *_: values.max(-1)),
        pool(x, windows, lambda values, places, _: places[values.argmax(-1)]),
    )


def standardize(x, axes, eps=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def per_channel(values, ndim):
    return values.reshape(-1, *[1] * (ndim - 2))


def log_softmax(x, axis):
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
