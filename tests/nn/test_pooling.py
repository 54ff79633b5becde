"""Pools against NumPy."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from faltung import nn
from support import arrays, check_op, sample
from support import layers as reference


@st.composite
def maps(draw):
    """The number of spatial axes, and an input."""
    rank = draw(st.sampled_from([2, 1]))
    batch = draw(st.sampled_from([(2,), (1,), (), (0,)]))
    channels = draw(st.sampled_from([3, 1, 4, 13, 16, 17, 35, 70]))
    sizes = draw(st.tuples(*[st.integers(1, 40 if rank == 1 else 11)] * rank))
    return rank, draw(arrays((*batch, channels, *sizes)))


@st.composite
def sliding(draw, dilations):
    """An input, its windows, and the kernel size, stride, padding, dilation and ceil mode."""
    (rank, x), ceil_mode = draw(maps()), draw(st.booleans())
    axes = []
    for size in x.shape[-rank:]:
        dilation = draw(st.sampled_from(dilations))
        kernel = draw(st.integers(1, min(5, (size - 1) // dilation + 2)))
        padding = draw(st.integers((kernel - 1) * dilation >= size, kernel // 2))
        axes.append((size, kernel, draw(st.integers(1, 4)), padding, dilation))
    windows = [reference.sliding_windows(*axis, ceil_mode) for axis in axes]
    for (size, *_), axis in zip(axes, windows, strict=True):
        assume(axis and all(any(0 <= p < size for p in window) for window in axis))
    return x, windows, *list(zip(*axes, strict=True))[1:], ceil_mode


def _layer(name, rank):
    return getattr(nn, f"{name}{rank}d")


@given(sliding([1, 1, 2]))
def test_max_pool(isa, device, case):
    x, windows, *options, ceil_mode = case
    kind = _layer("MaxPool", len(windows))
    with_indices, plain = kind(*options, True, ceil_mode), kind(*options, False, ceil_mode)
    check_op(with_indices, lambda x: reference.max_pool(x, windows), x, device=device, order=0)
    check_op(plain, lambda x: reference.max_pool(x, windows)[0], x, device=device)


@given(sliding([1]), st.booleans(), st.sampled_from([None, None, 3]))
def test_average_pool(isa, device, case, count_padding, divisor):
    x, windows, *options, _, ceil_mode = case
    extra = [divisor] if len(windows) == 2 else []
    layer = _layer("AvgPool", len(windows))(*options, ceil_mode, count_padding, *extra)

    def mean(values, places, taps):
        return values.sum(-1) / (extra and divisor or (taps if count_padding else len(places)))  # noqa: RUF021

    check_op(layer, lambda x: reference.pool(x, windows, mean), x, device=device)


@pytest.mark.parametrize("channels", [3, 7, 19])
@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "dilation"),
    [(3, 2, 1, 1), (2, 2, 0, 1), (5, 1, 2, 1), (2, 3, 1, 1), (3, 2, 1, 2), (2, 3, 0, 2)],
)
def test_wide_rows_whose_pixels_are_pooled_several_at_once(
    isa, channels, kernel, stride, padding, dilation
):
    x = sample(2, channels, 5, 37)
    options = kernel, stride, padding
    windows = [reference.sliding_windows(size, *options, dilation, True) for size in x.shape[2:]]
    with_indices = nn.MaxPool2d(*options, dilation, return_indices=True, ceil_mode=True)
    check_op(with_indices, lambda x: reference.max_pool(x, windows), x, order=0)
    plain = nn.MaxPool2d(*options, dilation, ceil_mode=True)
    check_op(plain, lambda x: reference.max_pool(x, windows)[0], x)
    if dilation == 1:
        average = nn.AvgPool2d(*options, ceil_mode=True, count_include_pad=False)
        check_op(average, lambda x: reference.pool(x, windows, lambda v, *_: v.mean(-1)), x)


@given(maps(), st.tuples(*[st.sampled_from([1, 1, 2, 3, 7, 13])] * 2))
def test_adaptive_pools(isa, device, case, counts):
    rank, x = case
    counts = counts[:rank]
    windows = list(map(reference.adaptive_windows, x.shape[-rank:], counts))

    def means(x):
        return reference.pool(x, windows, lambda values, *_: values.mean(-1))

    check_op(_layer("AdaptiveAvgPool", rank)(counts), means, x, device=device)
    layer = _layer("AdaptiveMaxPool", rank)(counts, return_indices=True)
    check_op(layer, lambda x: reference.max_pool(x, windows), x, device=device)


@given(arrays((2, 3, 4, 5)))
def test_an_adaptive_size_of_none_keeps_that_axis(x):
    check_op(nn.AdaptiveAvgPool2d((None, 1)), lambda x: np.mean(x, 3, keepdims=True), x)
    check_op(nn.AdaptiveMaxPool2d((1, None)), lambda x: np.max(x, 2, keepdims=True), x)


def test_an_adaptive_max_pool_without_indices_has_both_derivatives(device):
    x = sample(2, 3, 7, 5)
    windows = list(map(reference.adaptive_windows, x.shape[2:], (3, 2)))

    def maxima(x):
        return reference.max_pool(x, windows)[0] ** 2

    check_op(lambda x: nn.AdaptiveMaxPool2d((3, 2))(x) ** 2, maxima, x, device=device, order=2)
