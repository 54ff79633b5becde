"""The GPU's kernels against the CPU's, at sizes that reach each of their paths."""

import numpy as np
import pytest

import faltung as ft
import faltung.nn.functional as F
from support import assert_close, assert_equal, lay_out, sample
from support.devices import check_against_cpu

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]

FLOATS = [np.float32, np.float64]
DTYPES = [*FLOATS, np.int64, np.uint8, np.bool_]


@pytest.mark.parametrize("layout", ["channels_last", "sliced", "offset", "broadcast"])
@pytest.mark.parametrize("shape", [(2, 3, 5, 7), (3, 40, 4, 12)])
def test_elementwise_ops_and_copies_take_any_layout(shape, layout):
    x, bias = lay_out(sample(*shape), layout), sample(shape[1], 1, 1)
    check_against_cpu(lambda x, y, b: (x * y + b, x.contiguous(), x > b), x, sample(*shape), bias)


@pytest.mark.parametrize("dtype", [ft.float32, ft.float64, ft.int64, ft.uint8, ft.bool])
def test_casts_agree_on_awkward_values(dtype):
    values = np.array([0, -0.0, 0.5, -1.5, 255.9, 256, 1e30, -1e30, np.inf, np.nan], np.float32)
    check_against_cpu(lambda x: x.to(dtype), values, backward=False, tolerance=0)


@pytest.mark.parametrize("dims", [None, 0, 1, 3, (0, 2), (2, 3), (0, 2, 3)])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "sliced"])
def test_reductions_over_any_axes(dims, layout):
    x = lay_out(sample(5, 37, 9, 130), layout)
    check_against_cpu(lambda x: (x.sum(dims), x.amax(dims or ())), x, backward=False)


@pytest.mark.parametrize("shape", [(2, 2, 64), (3, 9, 500), (2, 700, 3), (1, 33, 65)])
@pytest.mark.parametrize("dtype", [ft.float32, ft.float64, ft.bfloat16])
def test_transposed_copies_fit_their_tiles_to_a_short_axis(shape, dtype):
    def op(x):
        return x.new_empty(x.mT.shape, dtype=dtype).copy_(x.mT).double()

    check_against_cpu(op, sample(*shape), backward=False, tolerance=0)


@pytest.mark.parametrize("shape", [(3, 49, 200), (2, 3000, 8), (5, 400, 3), (4, 2, 2, 700)])
def test_sums_over_the_rows_of_each_matrix(shape):
    check_against_cpu(lambda x: (x.sum(-2), x[1:].mean(1), x[::2].sum(-2)), sample(*shape))


def test_a_long_sum_keeps_its_digits():
    assert_close(ft.full((3_000_001,), 0.1, device="cuda").sum(), 300_000.1, 1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(5, 1), (70, 10), (3, 100), (1, 20_000)])
def test_ties_and_nan_in_searches_sorts_and_running_sums(shape, dtype):
    x = sample(*shape, dtype=dtype)
    if dtype in FLOATS:
        x = np.round(4 * x)
        x[::2, shape[1] // 2 :: 7] = np.nan

    def op(x):
        orders = [x.argsort(dim=1, descending=down, stable=True) for down in (False, True)]
        return x.argmax(1), x.argmin(1), x.argmax(0), x.cumsum(1), *orders

    check_against_cpu(op, x, backward=False, tolerance=0)


@pytest.mark.parametrize("shape", [(7, 30), (300, 3), (1000, 1)])
@pytest.mark.parametrize("broadcast", [False, True])
def test_repeated_indices_are_applied_in_order(shape, broadcast):
    index = sample(shape[0], 1 if broadcast else shape[1], dtype=np.int64, low=0, high=5)

    def op(base, index, source):
        index = index.expand(shape)
        return (
            base.gather(0, index),
            base.scatter(0, index, source),
            base.scatter_add(0, index, source),
        )

    check_against_cpu(op, sample(6, shape[1]), index, sample(*shape), tolerance=0)


@pytest.mark.parametrize("dtype", [ft.float32, ft.float64])
def test_the_same_seed_gives_the_same_draws_as_on_the_cpu(dtype):
    def draw(device):
        ft.manual_seed(5)
        ones = ft.ones(3, 1001, dtype=dtype, device=device)
        exact = [F.dropout(ones, 0.3), ft.rand_like(ones), ft.empty_like(ones).uniform_(-3, 0.1)]
        exact += [ft.randint(-5, 2**40, (777,), device=device), ft.randperm(99, device=device)]
        return exact, ft.randn_like(ones)

    (exact, normal), (expected, expected_normal) = draw("cuda"), draw("cpu")
    for actual, wanted in zip(exact, expected, strict=True):
        assert_equal(actual, wanted)
    assert_close(normal, expected_normal)


@pytest.mark.parametrize("channels", [3, 8])
@pytest.mark.parametrize("dtype", FLOATS)
def test_pools(channels, dtype):
    def op(x):
        return (
            F.max_pool2d(x, (3, 2), (2, 1), 1, (1, 3), ceil_mode=True),
            *F.max_pool2d(x, 3, 2, 1, return_indices=True),
            *F.adaptive_max_pool2d(x, (4, 17), return_indices=True),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
            F.avg_pool2d(x, 2, divisor_override=-3),
            F.adaptive_avg_pool2d(x, (4, 17)),
        )

    x = np.round(sample(2, channels, 10, 13, dtype=dtype))
    x[0, 0, 4, 4:6] = np.nan
    x[1, 1] = -np.inf
    check_against_cpu(op, x)


@pytest.mark.parametrize("shape", [(2, 1), (9000, 3), (4, 24, 9, 9), (3, 300, 5)])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("dtype", FLOATS)
def test_batch_norm(shape, training, dtype):
    def op(x, weight, bias):
        mean, variance = ft.zeros_like(bias), ft.ones_like(bias)
        return F.batch_norm(x, mean, variance, weight, bias, training), mean, variance

    check_against_cpu(op, sample(*shape, dtype=dtype), *sample(2, shape[1], dtype=dtype))


@pytest.mark.parametrize("outlier", [0, -1])
def test_batch_statistics_keep_their_digits_beside_a_large_mean_or_an_outlier(outlier):
    x = sample(20_000, 4) + np.float32([1e6, 0, 0.1, 0])
    x[:, 2], x[outlier, 2:] = 0.1, 1e4
    mean, variance = ft.zeros(2, 4, device="cuda")
    F.batch_norm(ft.tensor(x, device="cuda"), mean.clone(), variance, training=True, momentum=1.0)
    assert_close(variance.cpu().numpy() / x.var(0, np.float64, ddof=1), [1] * 4, 1e-5)


@pytest.mark.parametrize("shape", [(300, 1), (67, 10), (5, 100), (2, 5000)])
@pytest.mark.parametrize("dtype", FLOATS)
def test_softmax(shape, dtype):
    check_against_cpu(lambda x: (x.softmax(1), x.log_softmax(1)), 9 * sample(*shape, dtype=dtype))


@pytest.mark.parametrize("sizes", [(1, 1, 1), (130, 33, 70), (5, 3000, 9), (200, 17, 20)])
@pytest.mark.parametrize("dtype", FLOATS)
def test_matrix_products(sizes, dtype):
    m, k, n = sizes
    inputs = [sample(*shape, dtype=dtype) for shape in [(2, m, k), (2, k, n), (n,)]]
    check_against_cpu(lambda a, b, bias: (a @ b, F.linear(a, b[0].t(), bias)), *inputs)


@pytest.mark.parametrize("transposed", ["", "a", "b", "ab"])
def test_products_with_enough_tiles_for_the_largest(transposed):
    slices = ft.cuda.get_device_properties().multi_processor_count // 2 + 1

    def op(a, b):
        a, b = (x.mT.contiguous().mT if n in transposed else x for n, x in [("a", a), ("b", b)])
        return a @ b

    check_against_cpu(op, sample(slices, 132, 20), sample(slices, 20, 252), backward=False)


@pytest.mark.parametrize("shape", [(300, 1), (67, 10), (5, 96), (3, 5000), (1, 20_000)])
@pytest.mark.parametrize("dtype", FLOATS)
def test_layer_norm(shape, dtype):
    def op(x, weight, bias):
        return F.layer_norm(x, shape[1:], weight, bias), F.layer_norm(x, shape[1:])

    check_against_cpu(op, sample(*shape, dtype=dtype), *sample(2, shape[1], dtype=dtype))


@pytest.mark.parametrize("first", [1e4, 1e18])
def test_layer_norm_keeps_its_digits_beside_an_outlier(first):
    x = sample(3, 768)
    x[:, 0] = first
    exact = (x - x.mean(1, np.float64, keepdims=True)) / x.std(1, np.float64, keepdims=True)
    assert_close(F.layer_norm(ft.tensor(x, device="cuda"), [768], eps=0)[:, 1:], exact[:, 1:], 1e-6)


@pytest.mark.parametrize("groups", [1, 2, 6, 24])
@pytest.mark.parametrize("pixels", [1, 35, 900])
def test_group_norm(groups, pixels):
    def op(x, weight, bias):
        return F.group_norm(x, groups, weight, bias)

    check_against_cpu(op, sample(3, 48, pixels), *sample(2, 48))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SGD", {"maximize": True}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "dampening": 0.2}),
        ("Adam", {"amsgrad": True, "weight_decay": 0.1}),
        ("AdamW", {}),
    ],
)
def test_optimisers_step_more_parameters_than_fit_a_kernels_argument(kind, options):
    def op(*parameters):
        optimizer = getattr(ft.optim, kind)(
            map(ft.Tensor.requires_grad_, parameters), 0.1, **options
        )
        for step in range(3):
            for parameter in parameters:
                parameter.grad = parameter.detach() * 0.5 + (5 - 2 * step)
            optimizer.step()
        return parameters

    sizes = [5000, 2048, *range(1, 60)]
    inputs = [sample(n, dtype=np.float32 if n % 9 else np.float64) for n in sizes]
    check_against_cpu(op, *inputs, backward=False)
