"""Sampling at the positions of a grid, and unpooling."""

import numpy as np
import pytest

import faltung as ft
import faltung.nn.functional as F
from support import assert_close, check_op, sample

NUMPY_PADDING = {"zeros": "constant", "border": "edge", "reflection": "symmetric"}


@pytest.mark.parametrize("padding", NUMPY_PADDING)
def test_bilinear_sampling_weighs_the_padded_image_by_distance(padding, device):
    def tents(positions, size):
        pixels = ((positions + 1) * size - 1) / 2
        return np.maximum(1 - abs(pixels[..., None] - np.arange(-30, size + 30)), 0)

    def expected(image, grid):
        padded = np.pad(image, [(0, 0)] * 2 + [(30, 30)] * 2, NUMPY_PADDING[padding])
        weights = tents(grid[..., 1], 3), tents(grid[..., 0], 4)
        return np.einsum("nchw,nijh,nijw->ncij", padded, *weights)

    def ours(image, grid):
        return F.grid_sample(image, grid, padding_mode=padding)

    check_op(ours, expected, sample(2, 2, 3, 4), 1.37 * sample(2, 2, 3, 2), device=device)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_an_affine_grid_can_mirror_an_image(mode, align_corners, device):
    image = ft.randn(1, 2, 5, 6, device=device)
    theta = ft.tensor([[[-1.0, 0, 0], [0, 1, 0]]], device=device)
    grid = F.affine_grid(theta, image.shape, align_corners)
    assert_close(F.grid_sample(image, grid, mode, "zeros", align_corners), image.flip(3))


def test_an_infinite_pixel_stays_out_of_the_zero_padding():
    image = ft.full((1, 1, 2, 2), ft.inf)
    assert F.grid_sample(image, ft.full((1, 1, 1, 2), 5.0)).item() == 0


def test_each_window_that_shares_a_maximum_gets_its_gradient_from_unpooling(device):
    maxima = ft.tensor([[5, 5, -ft.inf]], device=device, requires_grad=True)
    y = F.max_unpool1d(maxima, ft.tensor([[1, 1, 3]], device=device), 2, 1)
    (y[:, :3] * 2).sum().backward()
    assert (y.tolist(), maxima.grad.tolist()) == ([[0, 5, 0, -ft.inf]], [[2, 2, 0]])
