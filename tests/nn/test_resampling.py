"""Padding, resizing and pixel shuffling against NumPy."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from support import arrays, assert_close, assert_equal, check_op, sample

maps = arrays(
    st.tuples(st.sampled_from([2, 1, 0]), st.sampled_from([3, 1, 17])).flatmap(
        lambda leading: st.lists(st.integers(1, 7), min_size=1, max_size=2).map(
            lambda sizes: (*leading, *sizes)
        )
    )
)


@pytest.mark.parametrize(
    ("mode", "numpy_mode"),
    [("constant", "constant"), ("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap")],
)
@given(maps, st.data())
def test_pad(device, mode, numpy_mode, x, data):
    most = {"reflect": -1, "circular": 0}.get(mode, 3)
    sides = [data.draw(st.tuples(*[st.integers(0, n + most)] * 2)) for n in x.shape[2:]]
    amounts = [amount for side in reversed(sides) for amount in side]
    value, options = (1.5, {"constant_values": 1.5}) if mode == "constant" else (None, {})
    check_op(
        lambda x: F.pad(x, amounts, mode, value),
        lambda x: np.pad(x, [(0, 0), (0, 0), *sides], numpy_mode, **options),
        x,
        device=device,
    )


@pytest.mark.parametrize(
    ("mode", "numpy_mode"), [("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap")]
)
@pytest.mark.parametrize("shape", [(2, 5, 9001), (2, 3, 4001, 3)])
def test_padding_many_long_lines(mode, numpy_mode, shape):
    x, amounts = ft.tensor(sample(*shape), requires_grad=True), [0, 0] * (len(shape) - 3) + [5, 2]
    sources = np.pad(np.arange(shape[2]), (5, 2), numpy_mode)
    y = F.pad(x, amounts, mode)
    y.backward(ft.tensor(grad := sample(*y.shape)))
    np.add.at(expected := np.zeros(shape), np.s_[:, :, sources], grad)
    assert_equal(y, x.detach().numpy()[:, :, sources])
    assert_close(x.grad, expected)


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (nn.ZeroPad1d((-1, 2)), [2, 3, 4, 0, 0]),
        (nn.ConstantPad1d((1, -2), 9), [9, 1, 2]),
        (nn.ReflectionPad1d((-1, 2)), [2, 3, 4, 3, 2]),
        (nn.ReplicationPad1d((2, -1)), [1, 1, 1, 2, 3]),
        (nn.CircularPad1d((-1, 2)), [2, 3, 4, 2, 3]),
    ],
    ids=repr,
)
def test_negative_padding_crops(layer, expected):
    assert_equal(layer(ft.tensor([[[1.0, 2, 3, 4]]])), [[expected]])


@pytest.mark.parametrize(
    ("mode", "numpy_mode"), [("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap")]
)
@pytest.mark.parametrize("shape", [(1, 2, 13), (1, 2, 7), (1, 3, 13, 2)])
def test_every_mixture_of_padding_and_cropping(mode, numpy_mode, shape):
    length = shape[2]
    for side in itertools.product(range(-3, 5), repeat=2):
        added, (before, after) = np.maximum(side, 0), np.maximum(np.negative(side), 0)
        if mode == "circular":  # it wraps what the crop leaves
            kept = np.arange(before, length - after)
            sources = np.pad(kept, added, numpy_mode)
        else:
            sources = np.pad(np.arange(length), added, numpy_mode)
            sources = sources[before : len(sources) - after]
        x = ft.tensor(sample(*shape), requires_grad=True)
        y = F.pad(x, [0, 0] * (len(shape) - 3) + list(side), mode)
        y.backward(ft.tensor(grad := sample(*y.shape)))
        np.add.at(expected := np.zeros(shape), np.s_[:, :, sources], grad)
        assert_equal(y, x.detach().numpy()[:, :, sources])
        assert_close(x.grad, expected)


def resize(x, sizes, mode, align_corners):
    """One axis at a time, by a matrix with a row for each output."""
    for axis, new in enumerate(sizes, 2):
        old, outputs = x.shape[axis], np.arange(new)
        places = (
            np.linspace(0, old - 1, new) if align_corners else (outputs + 0.5) * old / new - 0.5
        )
        matrix = np.stack([np.interp(places, range(old), unit) for unit in np.eye(old)], 1)
        if mode == "nearest":
            matrix = np.eye(old)[outputs * old // new]
        x = np.moveaxis(np.moveaxis(x, axis, -1) @ matrix.T, -1, axis)
    return x


@given(
    maps, st.tuples(st.integers(1, 12), st.integers(1, 12)), st.sampled_from([None, False, True])
)
def test_interpolate(device, x, sizes, align_corners):
    sizes = sizes[: x.ndim - 2]
    mode = "nearest" if align_corners is None else ["linear", "bilinear"][x.ndim - 3]
    layer = nn.Upsample(sizes, mode=mode, align_corners=align_corners)
    check_op(layer, lambda x: resize(x, sizes, mode, align_corners), x, device=device)


@pytest.mark.parametrize("layout", [ft.contiguous_format, ft.channels_last])
@pytest.mark.parametrize("sizes", [(75, 130), (9, 40), (31, 7)])
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_resizing_images_that_threads_share_twice_differentiably(device, mode, sizes, layout):
    def layer(x):
        return F.interpolate(x.contiguous(memory_format=layout), sizes, mode=mode).square()

    x = sample(1, 8, 31, 40)
    check_op(layer, lambda x: resize(x, sizes, mode, None) ** 2, x, device=device, order=2)


def test_copying_modes_keep_every_value(device):
    values = ft.tensor([-0.0, np.inf, np.nan, 1e-45], device=device)
    x = values.expand(1, 2, 2, 4).movedim(-1, 1).contiguous(memory_format=ft.channels_last)
    for y in F.interpolate(x, scale_factor=2), F.pad(x, (1, 1, 1, 1), "reflect"):
        assert list(map(str, y[0, :, 3, 3].tolist())) == list(map(str, values.tolist()))


def test_a_scale_factor_places_the_samples_unless_it_is_recomputed():
    x = ft.tensor([[[0.0, 3, 6]]])
    assert_close(F.interpolate(x, scale_factor=1.5, mode="linear"), [[[0, 1.5, 3.5, 5.5]]])
    recomputed = F.interpolate(x, scale_factor=1.5, mode="linear", recompute_scale_factor=True)
    assert_close(recomputed, [[[0, 1.875, 4.125, 6]]])


def test_the_other_resizing_modes():
    x = ft.tensor([[[[0.0, 1, 2, 7]]]])
    assert_equal(F.interpolate(x, (1, 2), mode="nearest-exact"), [[[[1, 7]]]])
    assert_equal(F.interpolate(x, (1, 2), mode="area"), [[[[0.5, 4.5]]]])
    halfway = F.interpolate(x, (1, 7), mode="bicubic", align_corners=True)[0, 0, 0, 3]
    assert_close(halfway, np.dot([-3, 19, 19, -3], [0, 1, 2, 7]) / 32)
    assert F.interpolate(x.to(ft.uint8), scale_factor=2).dtype == ft.uint8


@pytest.mark.parametrize("leading", [(2,), (), (0,), (2, 3)])
def test_pixel_shuffle_and_back(device, leading):
    def expected(x):
        y = np.empty((*leading, 2, 12, 15))
        for row, column in np.ndindex(3, 3):
            y[..., row::3, column::3] = x[..., 3 * row + column :: 9, :, :]
        return y

    x = sample(*leading, 18, 4, 5)
    check_op(nn.PixelShuffle(3), expected, x, device=device)
    check_op(nn.Sequential(nn.PixelShuffle(3), nn.PixelUnshuffle(3)), lambda x: x, x, device=device)


@pytest.mark.parametrize(("old", "new"), [(100_001, 300_007), (300_007, 70_001), (3, 270_000)])
@pytest.mark.parametrize("align_corners", [False, True])
def test_a_long_signal_is_resized_in_parts(old, new, align_corners):
    x, grad = ft.randn(2, 2, old).double().requires_grad_(), ft.randn(2, 2, new).double()
    y = F.interpolate(x, new, mode="linear", align_corners=align_corners)
    y.backward(grad)
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    places = np.linspace(0, old - 1, new) if align_corners else centres.clip(0, old - 1)
    left = np.minimum(places.astype(int), old - 2)
    values, sums, share = x.detach().numpy(), np.zeros(x.shape), places - left
    np.add.at(sums, (..., left), grad.numpy() * (1 - share))
    np.add.at(sums, (..., left + 1), grad.numpy() * share)
    wanted = values[..., left] * (1 - share) + values[..., left + 1] * share
    np.testing.assert_allclose(y.detach(), wanted, atol=1e-8)
    np.testing.assert_allclose(x.grad, sums, atol=1e-8)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(4, 3), (13, 20), (5, 1), (1, 9)])
def test_antialiasing_gives_what_pillow_does(mode, size):
    def matrix(old, new):
        identity = Image.fromarray(np.eye(old, dtype=np.float32))
        return np.asarray(identity.resize((old, new), Image.Resampling[mode.upper()]), float)

    check_op(
        lambda x: F.interpolate(x, size, mode=mode, antialias=True),
        lambda x: matrix(13, size[0]) @ x @ matrix(9, size[1]).T,
        sample(2, 3, 13, 9),
        order=2,
    )


def test_antialiasing_keeps_an_infinity_in_its_windows(device):
    x = ft.zeros(1, 1, 2, 8, device=device)
    x[0, 0, 0, 0] = ft.inf
    result = F.interpolate(x, scale_factor=(1, 0.5), mode="bilinear", antialias=True)
    assert_equal(result[0, 0], [[np.inf, 0, 0, 0], [0, 0, 0, 0]])


def test_only_two_modes_antialias():
    with pytest.raises(ValueError, match="antialias"):
        F.interpolate(ft.ones(1, 1, 4, 4), 2, antialias=True)
