"""The stages of ConvolveUp, `unfold` and `fold`, against NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from support import (
    arrays,
    assert_close,
    assert_equal,
    assert_same_bits_on_any_threads,
    check_op,
    floats,
    sample,
)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def windows(x, kernel, stride=(1, 1), padding=(0, 0), dilation=(1, 1)):
    """(N, C, rows, columns, KH, KW)."""
    x = np.pad(x, [(0, 0), (0, 0), *((p, p) for p in padding)])
    spans = [d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True)]
    steps = (slice(None, None, step) for step in (*stride, *dilation))
    return sliding_window_view(x, spans, (2, 3))[:, :, *steps]


def local(x, w, b, stride, padding):
    patches = windows(x, w.shape[-2:], stride, padding)
    return np.einsum("ncrsuv,rsocuv->nors", patches, w, optimize=True) + b


def check_local(data, device, batch, channels, filters, order=1):
    kernel, stride, padding = (data.draw(pairs(*r)) for r in [(1, 3), (1, 4), (0, 2)])
    size = [k + extra for k, extra in zip(kernel, data.draw(pairs(0, 4)), strict=True)]
    positions = windows(np.empty((0, 0, *size)), kernel, stride, padding).shape[2:4]
    dtype = data.draw(floats)
    shapes = (
        (batch, channels, *size),
        (*positions, filters, channels, *kernel),
        (filters, *positions),
    )
    inputs = [data.draw(arrays(shape, dtype, -1, 1)) for shape in shapes]
    check_op(F.local_conv2d, local, *inputs, stride, padding, device=device, order=order)


@given(st.data(), st.sampled_from([1, 0, 3, 17, 70]), *[st.sampled_from([1, 3, 8, 19])] * 2)
def test_local_filters(device, isa, data, batch, channels, filters):
    check_local(data, device, batch, channels, filters)


@given(st.data())
def test_local_filters_to_second_order(device, data):
    check_local(data, device, 2, 2, 3, order=2)


@pytest.mark.parametrize("sizes", [(400, 2, 3), (2, 200, 3), (2, 2, 400)])
def test_local_filters_with_long_sums(device, sizes):
    batch, channels, filters = sizes
    x, w = sample(batch, channels, 3, 3), sample(2, 2, filters, channels, 2, 2)
    check_op(F.local_conv2d, local, x, w, sample(filters, 2, 2), (1, 1), (0, 0), device=device)


def test_local_filters_that_are_all_alike_are_a_convolution(device):
    x, w = ft.randn(3, 7, 6, device=device), ft.randn(4, 3, 2, 3, device=device)
    expected = F.conv2d(x, w, stride=(2, 1), padding="same")
    assert_close(F.local_conv2d(x, w.expand(4, 6, *w.shape), None, (2, 1), "same"), expected)


def test_a_nan_stays_in_its_windows_and_its_sample(device):
    x = ft.ones(5, 2, 6, 6, device=device)
    x[1, 0, 2, 2] = float("nan")
    assert nn.LocalConv2d(2, 3, 6, 3, padding=1).to(device)(x).isnan().sum() == 3 * 9
    assert F.response_norm(x, 3).isnan().sum() == 9


def window_sums(values, size, axis):
    places = np.arange(values.shape[axis])
    offsets = places - places[:, None]
    near = (offsets >= -(size // 2)) & (offsets <= (size - 1) // 2)
    return np.moveaxis(np.tensordot(near, values, (1, axis)), 0, axis)


def response_norm(x, size, scale, power, form):
    if form == "map":
        sums = window_sums(window_sums(x * x, size, -1), size, -2)
    elif form == "cross_map":
        sums = window_sums(x * x, size, -3)
    else:
        block = np.arange(x.shape[-3]) // size
        sums = np.einsum("cd,...dhw->...chw", block == block[:, None], x * x)
    return x * (1 + scale * sums) ** -power


@pytest.mark.parametrize("form", ["map", "cross_map", "blocked"])
@given(
    x=arrays(
        st.sampled_from([(2, 3, 5, 4), (7, 1, 6), (0, 2, 3, 3), (3, 37, 40, 9), (1, 1, 1, 1)])
    ),
    size=st.sampled_from([1, 2, 3, 4, 5, 50]),
    power=st.sampled_from([0.75, 0.5, 2]),
)
def test_response_norm(device, form, x, size, power):
    def op(x, size, scale, power, form):
        options = {"cross_map": form != "map", "blocked": form == "blocked"}
        return nn.ResponseNorm(size, scale, power, **options)(x)

    check_op(op, response_norm, x, size, 0.3, power, form, device=device)


@pytest.mark.parametrize("shape", [(2, 7, 5), (2, 33, 3, 2), (1, 4, 2, 3, 2)])
@pytest.mark.parametrize("size", [2, 5])
def test_local_response_norm(device, isa, shape, size):
    def reference(x):
        return x / (2 + 0.7 * window_sums(x * x, size, 1) / size) ** 0.6

    check_op(nn.LocalResponseNorm(size, 0.7, 0.6, 2), reference, sample(*shape), device=device)


@pytest.mark.parametrize("mode", ["gumbel", "exponential"])
@given(x=arrays((2, 3, 7, 6)), kernel=pairs(1, 4), stride=pairs(1, 3))
def test_probabilistic_pooling_with_given_noise(device, mode, x, kernel, stride):
    noise = sample(*x.shape, dtype=x.dtype.type, low=0.1, seed=1)

    def op(x):
        return F.prob_max_pool2d(x, kernel, stride, mode=mode, noise=ft.tensor(noise).to(x))

    def reference(x):
        keys = x + noise if mode == "gumbel" else x * noise
        values, keys = (windows(a, kernel, stride) for a in (x, keys))
        values, keys = (a.reshape(*a.shape[:4], -1) for a in (values, keys))
        return np.take_along_axis(values, keys.argmax(-1, keepdims=True), -1)[..., 0]

    check_op(op, reference, x, device=device, order=2)


@pytest.mark.parametrize("dtype", [ft.float32, ft.float64], ids=str)
@pytest.mark.parametrize(
    ("mode", "values", "odds"),
    [
        ("gumbel", [1, 2, 3], np.exp([1, 2, 3]) / np.exp([1, 2, 3]).sum()),
        ("exponential", [1, 3], [1 / 4, 3 / 4]),
        # By inclusion and exclusion over the others' exceeding it.
        ("exponential", [1, 2, 3], [17 / 132, 56 / 165, 117 / 220]),
    ],
)
def test_the_odds_of_probabilistic_pooling(device, dtype, mode, values, odds):
    x = ft.tensor(values, dtype=dtype, device=device).repeat(100, 20, 20, 1).requires_grad_()
    y = nn.ProbMaxPool2d((1, len(values)), mode=mode)(x)
    y.sum().backward()
    assert_equal((x * x.grad).sum(-1, keepdim=True), y)
    assert_close(x.grad.mean((0, 1, 2)), odds, tolerance=0.01)  # four standard deviations


def test_overlapping_windows_share_their_draws(device):
    x = ft.tensor([0.0, 1e-3, 2e-3], device=device).repeat(30_000, 1, 1, 1)
    y = F.prob_max_pool2d(x, (1, 2), 1).flatten(1)
    # The middle wins both if it is the largest of three; with separate draws, a quarter of times.
    assert_close((y[:, 0] == y[:, 1]).float().mean(), 1 / 3, tolerance=0.012)


def test_pooling_is_random_in_training_or_if_stochastic():
    x = ft.randn(2, 3, 8, 8)
    assert_equal(nn.ProbMaxPool2d(2).eval()(x), F.max_pool2d(x, 2))
    assert not ft.equal(nn.ProbMaxPool2d(2, stochastic=True).eval()(x), F.max_pool2d(x, 2))
    layer = nn.ConvolveUp(3, 2, 3, max_pool=True, pool_size=2, prob=True)
    assert not ft.equal(layer(x), layer(x))
    assert_equal(layer.eval()(x), layer(x))
    layer.stochastic = True
    assert not ft.equal(layer(x), layer(x))


@pytest.mark.parametrize("is_local", [False, True])
def test_convolve_up_of_oblong_images(device, is_local):
    options = {"num_colors": 2, "num_filters": 3, "size": 2, "padding": 1, "local": is_local}
    options |= {"max_pool": True, "pool_size": 3, "pool_stride": 2, "rnorm": True, "norm_size": 2}

    def reference(x, w):
        banks = w.reshape(3, *((5, 8) if is_local else (1, 1)), 2, 2, 2).transpose(1, 2, 0, 3, 4, 5)
        maps = local(x, np.broadcast_to(banks, (5, 8, 3, 2, 2, 2)), 0, (1, 1), (1, 1))
        return response_norm(windows(maps, (3, 3), (2, 2)).max((4, 5)), 2, 0.001, 0.75, "map")

    x, w = sample(2, 2, 4, 7), sample(3, 8 * (40 if is_local else 1))
    check_op(lambda x, w: F.convolve_up(x, w, **options), reference, x, w, device=device)


def test_the_same_bits_on_any_threads():
    def compute():
        options = {"max_pool": True, "pool_size": 2, "prob": True, "rnorm": True, "norm_size": 3}
        layer = nn.ConvolveUp(8, 24, 3, local=True, image_size=(14, 20), **options)
        x = ft.randn(130, 8, 14, 20, requires_grad=True)
        y = layer(x)
        return [y, *ft.autograd.grad(y.sin().sum(), [x, layer.weight])]

    assert_same_bits_on_any_threads(compute)


@given(st.data(), pairs(1, 4), pairs(1, 3), pairs(0, 2), pairs(1, 4))
def test_unfold_and_fold(device, data, kernel, dilation, padding, stride):
    size = (10, 11)

    def columns(x):
        view = windows(x, kernel, stride, padding, dilation).transpose(0, 1, 4, 5, 2, 3)
        return view.reshape(len(x), -1, view.shape[-2] * view.shape[-1])

    def added_up(values):
        sources = columns(np.arange(1, 2 * 3 * 110 + 1).reshape(2, 3, *size))
        return np.bincount(sources.ravel(), values.ravel(), 661)[1:].reshape(2, 3, *size)

    x = data.draw(arrays((2, 3, *size)))
    unfold, fold = (
        cls(*s, kernel, dilation, padding, stride)
        for cls, s in [(nn.Unfold, []), (nn.Fold, [size])]
    )
    check_op(unfold, columns, x, device=device, order=2)
    check_op(fold, added_up, data.draw(arrays(columns(x).shape)), device=device, order=2)
    assert_equal(fold(unfold(ft.tensor(x[0]))), fold(unfold(ft.tensor(x)))[0])


X = ft.zeros(2, 3, 4, 4)
FILTERS = {"num_colors": 3, "num_filters": 2, "size": 3}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.local_conv2d(X, ft.zeros(3, 2, 1, 3, 3, 3)), r"\(2, 2\) output positions"),
        (lambda: F.local_conv2d(X, ft.zeros(2, 2, 1, 2, 3, 3)), "local_conv2d: .*3 channels"),
        (lambda: F.local_conv2d(X, ft.zeros(1, 3, 3, 3)), "OH, OW"),
        (lambda: F.local_conv2d(X, ft.zeros(2, 2, 1, 3, 3, 3), ft.zeros(1)), "bias"),
        (lambda: F.prob_max_pool2d(X, 2, noise=X[0]), "noise"),
        (lambda: F.prob_max_pool2d(X, 2, mode="soft"), "gumbel"),
        (lambda: F.prob_max_pool2d(X, 5), "prob_max_pool2d"),
        (lambda: F.response_norm(X, 0), "norm_size"),
        (lambda: F.response_norm(X, 2, blocked=True), "cross_map"),
        (lambda: F.convolve_up(X, ft.zeros(2, 27), prob=True, **FILTERS), "max_pool"),
        (lambda: F.convolve_up(X, ft.zeros(2, 27), max_pool=True, **FILTERS), "pool_size"),
        (lambda: F.convolve_up(X, ft.zeros(2, 27), local=True, **FILTERS), r"\(2, 108\)"),
        (lambda: F.convolve_up(ft.zeros(2, 36), ft.zeros(2, 27), **FILTERS), "square"),
        (lambda: nn.ConvolveUp(local=True, **FILTERS), "image_size"),
        (lambda: F.unfold(X, 3, dilation=2), "does not fit"),
        (lambda: F.fold(ft.zeros(1, 4, 8), 4, 2), "9 columns"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LocalConv2d(5, 4, (6, 7), (2, 3), (2, 1), (0, 1)),
        lambda: nn.ConvolveUp(
            5, 4, 2, max_pool=True, pool_size=2, prob=True, rnorm=True, norm_size=2
        ),
        lambda: nn.ResponseNorm(2, 0.5, cross_map=True, blocked=True),
        lambda: nn.LocalResponseNorm(4, 0.5),
        lambda: nn.Sequential(nn.SpatialConvolutionFast(5, 2, 3, 2), nn.Unfold(2, padding=1)),
    ],
)
def test_frozen_stages_take_other_batch_sizes(make):
    layer, x = make().eval(), ft.randn(3, 5, 6, 7)
    assert_close(ft.freeze(layer, x[:2])(x), layer(x))
