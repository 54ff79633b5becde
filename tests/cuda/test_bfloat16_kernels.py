"""The paths of the GPU's kernels that bfloat16 alone takes.

Sums of small whole numbers are exact in float32, so both devices round the same value.
"""

from functools import partial

import numpy as np
import pytest

import faltung as ft
import faltung.nn.functional as F
from support import lay_out, sample
from support.devices import check_against_cpu

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]


def check(op, *shapes, tolerance=0):
    def in_bfloat16(*inputs):
        return op(*(x.bfloat16() for x in inputs)).float()

    inputs = [np.round(sample(*shape, seed=seed)) for seed, shape in enumerate(shapes)]
    check_against_cpu(in_bfloat16, *inputs, tolerance=tolerance)


# By the channels that one copy moves, of the input and of the output.
CONVOLUTIONS = {
    "8_and_8": ((3, 72, 7, 10), (128, 72, 3, 2), {"padding": (1, 0), "stride": (1, 2)}),
    "4_and_2": ((2, 24, 8, 9), (12, 12, 3, 3), {"groups": 2, "dilation": 2, "padding": 1}),
    "1_and_1": ((3, 3, 19, 27), (35, 3, 5, 7), {"stride": (2, 3), "padding": (1, 2)}),
    "ordinary_cores": ((2, 5, 8, 9), (10, 1, 3, 3), {"groups": 5}),
    "depthwise": ((2, 6, 13, 12), (6, 1, 3, 3), {"groups": 6, "stride": 2, "padding": 1}),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name):
    shape, weight, options = CONVOLUTIONS[name]
    check(partial(F.conv2d, **options), shape, weight, weight[:1])


def test_a_long_weight_gradient_is_rounded_once():
    check(lambda x, weight: F.conv1d(x.abs(), weight), (2, 8, 3000), (16, 8, 3))


@pytest.mark.parametrize(("rows", "depth", "columns"), [(136, 72, 128), (18, 1100, 7)])
def test_products_in_each_order_of_memory(rows, depth, columns):
    check(F.linear, (rows, depth), (columns, depth), (columns,))


def test_products_of_views_that_are_not_aligned_for_vectors():
    check(lambda a, b: a[:, 1:, 1:17] @ b[..., ::2].mT, (2, 9, 24), (2, 16, 32))


@pytest.mark.parametrize("channels", [12, 3])
def test_batch_norm_and_pools_in_short_vectors(channels):
    def op(x, weight):
        normalised = F.batch_norm(x, None, None, weight, training=True)
        return F.avg_pool2d(F.max_pool2d(normalised.relu(), 2), 2)

    check(op, (4, channels, 40, 40), (channels,), tolerance=2**-7)


def test_activations_are_never_widened_in_memory():
    nn = ft.nn
    layers = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    model, peaks = nn.Sequential(*layers).cuda(), []
    for dtype in ft.float32, ft.bfloat16:
        x = ft.tensor(lay_out(sample(2, 8, 32, 32), "channels_last")).to("cuda", dtype)
        before = ft.cuda.memory_allocated()
        ft.cuda.reset_peak_memory_stats()
        with ft.no_grad(), ft.autocast("cuda", enabled=dtype == ft.bfloat16):
            model(x)
        peaks.append(ft.cuda.max_memory_allocated() - before)
    assert peaks[1] < 0.6 * peaks[0]
