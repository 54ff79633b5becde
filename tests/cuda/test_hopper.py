"""The convolutions and matrix products by `wgmma` and TMA, in all three passes."""

from functools import partial

import numpy as np
import pytest

import faltung as ft
import faltung.nn.functional as F
from faltung import _native
from support import as_tensor, assert_equal, sample
from support.exact import check_exactly, check_layer, dtypes_for, whole

pytestmark = pytest.mark.gpu

TILES = 7

# The input's shape, the weight's shape and the options.
LAYERS = {
    "uneven_strides": (
        (2, 136, 9, 11),
        (40, 136, 5, 3),
        {"stride": (2, 3), "padding": [(1, 0), (2, 3)], "dilation": (1, 2)},
    ),
    "empty_phases": ((2, 40, 9, 12), (264, 40, 1, 3), {"stride": 2, "dilation": (1, 2)}),
    "one_pixel": ((1, 40, 3, 3), (16, 40, 3, 3), {}),
    "stride_beyond_input": ((2, 40, 3, 4), (16, 40, 2, 2), {"stride": (7, 8), "padding": 5}),
    "widest_reach": ((2, 40, 1, 150), (16, 40, 1, 2), {"dilation": 128, "padding": (0, 64)}),
    "thin": ((3, 3, 19, 27), (24, 3, 5, 7), {"stride": (2, 3), "padding": (1, 2)}),
    "one_channel": ((2, 1, 1, 500), (32, 1, 1, 10), {"stride": (1, 13), "padding": (0, 25)}),
    "small_window": (
        (2, 3, 11, 14),
        (24, 3, 3, 2),
        {"stride": (2, 3), "padding": [(1, 2), (3, 0)], "dilation": (1, 2)},
    ),
    "whole_thin_chunks": ((2, 8, 9, 8), (16, 8, 3, 3), {"padding": 1, "dilation": (2, 1)}),
}
BEYOND_LIMITS = {
    "stride": ((1, 40, 1, 30), (16, 40, 1, 3), {"stride": 9}),
    "padding": ((1, 40, 1, 30), (16, 40, 1, 3), {"padding": (0, 129)}),
    "reach": ((1, 40, 1, 200), (16, 40, 1, 2), {"dilation": 129}),
    "output_channels": ((1, 40, 1, 30), (18, 40, 1, 3), {}),
    "dilated_thin": ((1, 3, 1, 60), (16, 3, 1, 23), {"dilation": 2}),
    "groups": ((1, 64, 1, 30), (32, 32, 1, 3), {"groups": 2}),
}


@pytest.fixture(autouse=True)
def _hopper(experimental):
    if ft.cuda.get_device_capability() != (9, 0):
        pytest.skip("this GPU is no Hopper")
    ft.cuda.set_tf32(True)
    yield
    _native.cuda_force_tile(None)


def runs_on_hopper(shape, weight_shape, options):
    """Tells by a tie: TMA rounds it to even, and the portable kernels away from zero."""
    x, weight = ft.full(shape, 1 + 2**-11, device="cuda"), ft.ones(weight_shape, device="cuda")
    peak = F.conv2d(x, weight, ft.zeros(len(weight), device="cuda"), **options).cpu().max().item()
    return peak == round(peak)


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    assert runs_on_hopper(*LAYERS[name])
    for dtype in dtypes_for(list(LAYERS).index(name)):
        check_layer(*LAYERS[name], dtype)


@pytest.mark.parametrize("tile", range(TILES))
def test_every_tile_on_a_ragged_layer(tile):
    _native.cuda_force_tile(tile)
    for dtype in dtypes_for(tile):
        check_layer((3, 72, 13, 14), (136, 72, 2, 1), {"padding": (1, 0)}, dtype)


@pytest.mark.parametrize("name", BEYOND_LIMITS)
def test_layers_beyond_the_limits_take_the_portable_kernels(name):
    assert not runs_on_hopper(*BEYOND_LIMITS[name])


def test_the_switch_and_full_precision_turn_them_off():
    ft.cuda.set_tf32(False)
    assert not runs_on_hopper(*LAYERS["one_pixel"])
    ft.cuda.set_tf32(True)
    _native.cuda_set_experimental(False)
    assert not runs_on_hopper(*LAYERS["one_pixel"])


@pytest.mark.parametrize("outputs", [3, 40])
def test_transposed_with_a_bias(outputs):
    op = partial(F.conv_transpose2d, stride=(2, 3), padding=1, output_padding=(1, 2))
    for dtype in dtypes_for(outputs):
        check_exactly(op, dtype, whole(2, 16, 5, 6), whole(16, outputs, 4, 2), whole(outputs))


def test_a_thin_layer_in_one_dimension():
    op = partial(F.conv1d, stride=13, padding=25)
    check_exactly(op, ft.float32, whole(2, 1, 500), whole(32, 1, 10), whole(32))


def test_an_input_that_is_not_aligned():
    def op(memory, weight, bias):
        return F.conv2d(memory[1:].view(1, 3, 3, 40).permute(0, 3, 1, 2), weight, bias)

    check_exactly(op, ft.float32, whole(361), whole(16, 40, 3, 3), whole(16))


@pytest.mark.parametrize("name", ["uneven_strides", "thin", "small_window"])
def test_nan_stays_within_its_windows(name):
    shape, weight_shape, options = LAYERS[name]
    x = whole(*shape)
    x[0, 1, 4, 5] = x[1, 0, 0, 0] = np.nan
    weight, bias = whole(*weight_shape), whole(weight_shape[0])
    check_exactly(partial(F.conv2d, **options), ft.float32, x, weight, bias)


def test_an_output_does_not_depend_on_the_tile_the_batch_or_the_length():
    x, weight = (as_tensor(sample(*shape), "cuda") for shape in [(3, 40, 200), (72, 40, 3)])
    _native.cuda_force_tile(1)
    whole_batch = F.conv1d(x, weight, padding="causal")
    _native.cuda_force_tile(TILES - 1)
    assert_equal(F.conv1d(x[1:2, :, :9], weight, padding="causal"), whole_batch[1:2, :, :9])


def test_a_graph_replays_them():
    shape, weight_shape, options = LAYERS["thin"]
    weight = as_tensor(sample(*weight_shape), "cuda", True)
    bias = as_tensor(sample(len(weight)), "cuda")

    def step(x):
        output = F.conv2d(x.requires_grad_(), weight, bias, **options)
        return output, *ft.autograd.grad(output, [x, weight], output)

    graph = ft.cuda.graph(step)
    for _ in range(4):
        x = as_tensor(sample(*shape), "cuda")
        results = graph(x)
    assert graph.replays == 1
    for got, wanted in zip(results, step(x), strict=True):
        assert_equal(got, wanted)


@pytest.mark.parametrize("tile", range(TILES))
def test_every_tile_on_a_ragged_product(tile):
    _native.cuda_force_tile(tile)
    check_exactly(F.linear, ft.bfloat16, whole(267, 72), whole(264, 72), whole(264))


def test_a_block_takes_several_tiles_of_a_product():
    rows = 600 * ft.cuda.get_device_properties().multi_processor_count
    check_exactly(F.linear, ft.bfloat16, whole(rows, 8), whole(16, 8), whole(16))


def test_a_deep_product_gets_its_bias_once():
    check_exactly(F.linear, ft.bfloat16, whole(3, 2056), whole(24, 2056), whole(24))


def test_a_stack_of_deep_products():
    check_exactly(ft.matmul, ft.bfloat16, whole(2, 8, 2056), whole(2, 2056, 24))


def test_a_large_product_of_two_transposes():
    check_exactly(lambda x, y: x.T @ y.T, ft.bfloat16, whole(72, 136), whole(136, 72))


@pytest.mark.parametrize("change", ["depth", "pitch", "length"])
def test_a_graph_notices_a_change_that_only_the_tensor_maps_hold(change):
    x, weight = (ft.ones(16, 4096, dtype=ft.bfloat16, device="cuda") for _ in range(2))
    filters, calls = weight[:, :40, None].contiguous(), np.zeros(1, object)
    steps = {
        "depth": lambda n: F.linear(x[:, : 64 + 8 * n], weight[:, : 64 + 8 * n]),
        "pitch": lambda n: F.linear(x[:: n + 1][:2, :64], weight[:, :64]),
        "length": lambda n: F.conv1d(x.view(-1)[: 40 * n].view(1, n, 40).mT, filters, stride=8),
    }

    @ft.cuda.graph
    def step():
        calls[0] += 1
        return steps[change](calls[0])

    with pytest.raises(RuntimeError, match="cannot be replayed"):
        [step() for _ in range(7)]


# TMA cannot take a broadcast or unaligned operand, so those two fall back.
PRODUCTS = {
    "heads": lambda x, y: x.transpose(1, 2) @ y.permute(0, 2, 3, 1),
    "left_transposed": lambda x, y: x[0].permute(1, 2, 0) @ y[0].transpose(0, 1),
    "both_transposed": lambda x, y: x[0, :, 0, :24].T @ y[0, :, 1, 8:32].T,
    "broadcast": lambda x, y: x[0, :, 0] @ y[0].permute(1, 2, 0),
    "not_aligned": lambda x, y: x[0, :, 0, 1:] @ y[0, :, 0, 1:].T,
    "one_row": lambda x, y: x[0, :1, 0] @ y[0, :, 0].T,
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_of_views(name):
    check_exactly(PRODUCTS[name], ft.bfloat16, whole(1, 24, 3, 40), whole(1, 24, 3, 40))
