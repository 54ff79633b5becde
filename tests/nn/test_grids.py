"""Sampling at the positions of a grid, and unpooling."""

import numpy as np
import pytest

import faltung as ft
import faltung.nn.functional as F
from support import assert_close, assert_same_bits_on_any_threads, check_op, sample

NUMPY_PADDING = {"zeros": "constant", "border": "edge", "reflection": "symmetric"}
MARGIN = 40


def filter_weights(mode, distance):
    if mode == "nearest":
        return 1.0 * (distance < 0.5)
    if mode == "bilinear":
        return np.maximum(1 - distance, 0)
    near, far = (
        np.polyval([1.25, -2.25, 0, 1], distance),
        np.polyval([-0.75, 3.75, -6, 3], distance),
    )
    return np.select([distance < 1, distance < 2], [near, far])


def sampled(image, grid, mode, padding, align_corners):
    """Pads the image, and weighs each of its pixels by the distance along each axis."""
    how = "reflect" if padding == "reflection" and align_corners else NUMPY_PADDING[padding]
    sizes, positions = image.shape[2:], grid.reshape(len(grid), -1, grid.shape[-1])[..., ::-1]
    result = np.pad(image, [(0, 0)] * 2 + [(MARGIN, MARGIN)] * len(sizes), how)
    for axis, size in enumerate(sizes):
        x = positions[..., axis] + 1
        x = x * (size - 1) / 2 if align_corners else (x * size - 1) / 2
        weights = filter_weights(mode, abs(x[..., None] - np.arange(-MARGIN, size + MARGIN)))
        result = np.einsum("ncph...,nph->ncp..." if axis else "nch...,nph->ncp...", result, weights)
    return result.reshape(*image.shape[:2], *grid.shape[1:-1])


def check_sampling(image, grid, *how, **options):
    check_op(
        lambda *x: F.grid_sample(*x, *how), lambda *x: sampled(*x, *how), image, grid, **options
    )


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding", NUMPY_PADDING)
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_sampling_weighs_the_padded_image_by_distance(mode, padding, align_corners, device):
    image, grid = sample(2, 2, 3, 4), 1.37 * sample(2, 2, 3, 2)
    check_sampling(image, grid, mode, padding, align_corners, device=device, order=2)


@pytest.mark.parametrize("padding", NUMPY_PADDING)
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_sampling_a_volume(mode, padding, device):
    volume, grid = sample(2, 1, 2, 3, 4), 0.87 * sample(2, 2, 1, 3, 3)
    check_sampling(volume, grid, mode, padding, False, device=device)


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 19, 70])
@pytest.mark.parametrize(("mode", "padding"), [("bilinear", "zeros"), ("bicubic", "reflection")])
def test_sampling_several_blocks_of_positions(mode, padding, channels, isa):
    image, grid = sample(3, channels, 5, 1 + channels % 7), 0.87 * sample(3, 9, 15, 2)
    check_sampling(image.astype(np.float32), grid.astype(np.float32), mode, padding, True)


def test_sampling_gives_the_same_bits_on_any_threads():
    def compute():
        image, grid = (ft.randn(*shape, requires_grad=True) for shape in shapes)
        y = F.grid_sample(image, grid, align_corners=False)
        return [y, *ft.autograd.grad(y, [image, grid], ft.randn(y.shape))]

    shapes = (5, 6, 9, 7), (5, 61, 43, 2)
    assert_same_bits_on_any_threads(compute)


@pytest.mark.parametrize("padding", NUMPY_PADDING)
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_a_wild_position_spoils_only_its_own_result(mode, padding, device):
    image, grid = ft.randn(1, 2, 3, 4, device=device), ft.zeros(1, 1, 6, 2, device=device) + 0.1
    grid[0, 0, 1:, 0] = ft.tensor([ft.nan, ft.inf, -ft.inf, 1e30, -3e9])
    y = F.grid_sample(image, grid, mode, padding)
    assert_close(y[..., :1], F.grid_sample(image, grid[:, :, :1], mode, padding))
    assert y[..., 4:].isfinite().all()
    assert mode == "nearest" or y[..., 1].isnan().all()


@pytest.mark.parametrize(("image", "grid"), [((0, 2), (0, 3)), ((2, 0), (2, 3)), ((2, 2), (2, 0))])
def test_sampling_nothing_gives_zero_gradients(image, grid):
    x, places = ft.ones(*image, 3, 4, requires_grad=True), ft.ones(*grid, 5, 2, requires_grad=True)
    y = F.grid_sample(x, places)
    y.sum().backward()
    assert y.shape == (*image, grid[1], 5)
    assert not x.grad.any()
    assert not places.grad.any()


@pytest.mark.parametrize(
    ("function", "shape", "dim"),
    [
        (lambda x, image, grid: F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1)), (9, 3, 4, 5), 0),
        (lambda x, image, grid: F.grid_sample(x, grid, "bicubic"), (2, 9, 4, 5), 1),
        (lambda x, image, grid: F.grid_sample(image, x, "bilinear", "border"), (2, 9, 3, 2), 1),
        (lambda x, image, grid: F.grid_sample(image, x, "nearest"), (2, 3, 9, 2), 2),
    ],
    ids=["samples", "channels", "rows", "columns"],
)
def test_sampling_streams_along_what_it_keeps_apart(function, shape, dim, device):
    image, grid, x = (ft.randn(each, device=device) for each in [(2, 3, 4, 5), (2, 3, 6, 2), shape])
    stream = ft.stream(lambda x: function(x, image, grid), x, dim=dim)
    parts, expected = [stream(part) for part in x.split(4, dim)], function(x, image, grid)
    assert_close(ft.cat(parts, expected.shape.index(9)), expected)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_an_affine_grid_can_mirror_an_image(mode, align_corners, device):
    image = ft.randn(1, 2, 5, 6, device=device)
    theta = ft.tensor([[[-1.0, 0, 0], [0, 1, 0]]], device=device)
    grid = F.affine_grid(theta, image.shape, align_corners)
    assert_close(F.grid_sample(image, grid, mode, "zeros", align_corners), image.flip(3))


def test_the_nearest_pixel_gives_the_grid_a_gradient_of_zeros(device):
    grid = ft.rand(1, 2, 2, 2, device=device, requires_grad=True)
    y = F.grid_sample(ft.randn(1, 1, 3, 3, device=device), grid, "nearest").sum()
    for is_recorded in (True, False):
        assert not ft.autograd.grad(y, [grid], create_graph=is_recorded)[0].any()


def test_sampling_a_line_that_is_too_long_for_the_kernel():
    def read(places):
        return F.grid_sample(line, places, "nearest", align_corners=True)

    line = ft.arange(2.0**23 + 1).view(1, 1, 1, -1)
    places = ft.tensor([[[[-0.5, 0], [0.25, 0], [1, 0]]]])
    for result in read(places), ft.stream(read, places, dim=2)(places):
        assert result.flatten().tolist() == [2**21, 5 * 2**20, 2**23]


def test_an_infinite_pixel_stays_out_of_the_zero_padding():
    image = ft.full((1, 1, 2, 2), ft.inf)
    assert F.grid_sample(image, ft.full((1, 1, 1, 2), 5.0)).item() == 0


def test_each_window_that_shares_a_maximum_gets_its_gradient_from_unpooling(device):
    maxima = ft.tensor([[5, 5, -ft.inf]], device=device, requires_grad=True)
    y = F.max_unpool1d(maxima, ft.tensor([[1, 1, 3]], device=device), 2, 1)
    (y[:, :3] * 2).sum().backward()
    assert (y.tolist(), maxima.grad.tolist()) == ([[0, 5, 0, -ft.inf]], [[2, 2, 0]])
