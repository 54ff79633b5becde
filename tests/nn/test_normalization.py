"""Normalisation against NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from support import (
    LAYOUTS,
    arrays,
    as_array,
    as_tensor,
    assert_close,
    assert_equal,
    assert_same_bits_on_any_threads,
    check_op,
    floats,
    sample,
)
from support.layers import per_channel, standardize

# Large enough to keep a sample of nearly equal values well conditioned.
EPS = 0.01


@st.composite
def batches(draw, sizes=((5, 3), (7,), (), (1, 1), (33,), (20, 31))):
    """An input `(N, C, ...)`, and a weight and a bias for its channels, or None for either."""
    dtype, channels = draw(floats), draw(st.sampled_from([6, 1, 2, 16, 18, 35, 72]))
    shape = (draw(st.integers(2, 5)), channels, *draw(st.sampled_from(sizes)))
    # Broadcasting makes all values of a group equal, which leaves float32 only its rounding.
    x = draw(arrays(shape, dtype, layouts=LAYOUTS if dtype is np.float64 else LAYOUTS[:-1]))
    vector = arrays((channels,), dtype) | st.none()
    return x, draw(vector), draw(vector)


def affine(y, weight, bias):
    y = y if weight is None else y * per_channel(weight, y.ndim)
    return y if bias is None else y + per_channel(bias, y.ndim)


def all_but_channels(x):
    return (0, *range(2, x.ndim))


@given(batches())
def test_batch_norm_in_training(isa, device, case):
    check_op(
        lambda x, *rest: F.batch_norm(x, None, None, *rest, training=True, eps=EPS),
        lambda x, *rest: affine(standardize(x, all_but_channels(x), EPS), *rest),
        *case,
        device=device,
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("count", range(3))
def test_batch_norm_of_one_sample_in_rows(device, dtype, count):
    """It standardises a weight, and has no need to transpose it."""
    inputs = sample(1, 9, 27, dtype=dtype), *(sample(9, dtype=dtype, seed=n) for n in range(count))

    def op(x, *rest):
        return F.batch_norm(x.contiguous(), None, None, *rest, training=True, eps=EPS)

    def expected(x, weight=None, bias=None):
        return affine(standardize(x, (0, 2), EPS), weight, bias)

    check_op(op, expected, *inputs, device=device)
    with ft.profile() as profile:
        op(*(as_tensor(x, device) for x in inputs)).sum()
    assert "layer_norm" in " ".join(step.name for step in profile.steps)


@given(batches())
def test_batch_norm_with_running_statistics(isa, device, case):
    x = case[0]
    mean, variance = (sample(x.shape[1], dtype=x.dtype, low=low) for low in (-2, 0.5))
    statistics = [as_tensor(values, device) for values in (mean, variance)]
    shift, spread = per_channel(mean, x.ndim), per_channel(variance.astype(float), x.ndim)
    check_op(
        lambda x, *rest: F.batch_norm(x, *statistics, *rest),
        lambda x, *rest: affine((x - shift) / np.sqrt(spread + 1e-5), *rest),
        *case,
        device=device,
    )
    assert_equal(statistics[0], mean)


@pytest.mark.parametrize("momentum", [0.1, 0.5, None])
def test_batch_norm_tracks_statistics(isa, device, momentum):
    layer = nn.BatchNorm2d(19, momentum=momentum, device=device)
    mean, variance = np.zeros(19), np.ones(19)
    for count in 1, 2, 3:
        x = sample(3, 19, 4, 5, seed=count) * count + count
        layer(as_tensor(x, device))
        share = momentum or 1 / count
        mean += share * (x.mean((0, 2, 3)) - mean)
        variance += share * (x.var((0, 2, 3), ddof=1) - variance)
    output = layer.eval()(as_tensor(x, device))
    assert_close(layer.running_mean, mean)
    assert_close(layer.running_var, variance)
    assert layer.num_batches_tracked.item() == 3
    assert_close(output, (x - per_channel(mean, 4)) / np.sqrt(per_channel(variance, 4) + 1e-5))


def test_batch_norm_without_tracking_always_uses_the_batch():
    layer, x = nn.BatchNorm1d(3, affine=False, track_running_stats=False).eval(), sample(9, 3)
    assert not layer.state_dict()
    assert_close(layer(ft.tensor(x)), standardize(x, 0))


def test_batch_norm_gives_the_same_bits_on_any_threads():
    def compute():
        layer, x = nn.BatchNorm2d(24), ft.randn(16, 24, 30, 31, requires_grad=True)
        y = layer(x)
        y.backward(ft.randn(y.shape))
        return [y, x.grad, layer.weight.grad, layer.bias.grad, layer.running_var]

    assert_same_bits_on_any_threads(compute)


@given(batches(), st.data())
def test_group_norm(device, case, data):
    channels = case[0].shape[1]
    groups = data.draw(st.sampled_from([g for g in range(1, 73) if channels % g == 0]))

    def expected(x, *rest):
        return affine(standardize(x.reshape(len(x), groups, -1), 2, EPS).reshape(x.shape), *rest)

    check_op(lambda x, *rest: F.group_norm(x, groups, *rest, EPS), expected, *case, device=device)


@given(batches([(5, 3), (7,), (1, 2)]))
def test_instance_norm(device, case):
    check_op(
        lambda x, *rest: F.instance_norm(x, None, None, *rest, eps=EPS),
        lambda x, *rest: affine(standardize(x, tuple(range(2, x.ndim)), EPS), *rest),
        *case,
        device=device,
    )


def test_instance_norm_tracks_the_mean_of_the_samples_statistics():
    layer, x = nn.InstanceNorm1d(3, track_running_stats=True), sample(4, 3, 9)
    layer(ft.tensor(x))
    mean, variance = 0.1 * x.mean((0, 2)), 0.9 + 0.1 * x.var(2, ddof=1).mean(0)
    assert_close(layer.running_var, variance)
    unbatched = layer.eval()(ft.tensor(x[0]))
    assert_close(unbatched, (x[0] - mean[:, None]) / np.sqrt(variance[:, None] + 1e-5))


@given(batches(), st.integers(1, 2))
def test_layer_norm(device, case, count):
    x = case[0]
    shape = x.shape[-count:]
    check_op(
        lambda x, *rest: F.layer_norm(x, shape, *rest, EPS),
        lambda x, weight, bias: standardize(x, tuple(range(-count, 0)), EPS) * weight + bias,
        x,
        *(sample(*shape, dtype=x.dtype, seed=seed) for seed in (1, 2)),
        device=device,
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_layer_norm_of_rows_that_end_anywhere_in_a_vector(isa, dtype):
    for length in (*range(2, 51), 511, 513, 1041):
        x, weight, bias = sample(19, length), sample(length, seed=1), sample(length, seed=2)
        x[::3] += 9  # such rows are centred twice
        x = x.astype(dtype)
        y = F.layer_norm(
            ft.tensor(x), [length], *(ft.tensor(v.astype(dtype)) for v in (weight, bias)), EPS
        )
        assert_close(y, standardize(x.astype(float), 1, EPS) * weight + bias)


@given(batches([(5, 3), (7,), (1, 1), (20, 31)]))
def test_layer_norm_of_whole_samples(device, case):
    x = case[0]
    check_op(
        lambda x: F.layer_norm(x, x.shape[1:], eps=EPS),
        lambda x: standardize(x, tuple(range(1, x.ndim)), EPS),
        x,
        device=device,
    )


def test_layer_norm_of_whole_channels_last_samples_makes_no_copy():
    x = ft.randn(2, 4, 5, 3).permute(0, 3, 1, 2)
    with ft.profile() as times:
        F.layer_norm(x, (3, 4, 5))
    assert [step.name.split()[0] for step in times.steps] == ["layer_norm"]


def test_a_frozen_layer_norm_of_whole_samples_follows_a_convolution():
    conv, x = nn.Conv1d(3, 20, 3).eval(), ft.randn(2, 3, 11)
    frozen = ft.freeze(lambda x: F.layer_norm(conv(x), (20, 9)), x)
    assert_close(frozen(x), standardize(as_array(conv(x)), (1, 2)))


@pytest.mark.parametrize("shape", [(2, 4, 5), (3, 6)])
def test_group_norm_has_a_second_derivative(device, shape):
    def expected(x, *rest):
        return affine(standardize(x.reshape(len(x), 2, -1), 2).reshape(x.shape), *rest)

    inputs = sample(*shape), sample(shape[1]), sample(shape[1], seed=1)
    check_op(lambda x, *rest: F.group_norm(x, 2, *rest), expected, *inputs, device=device, order=2)


# Few large samples, many small ones, rows that straddle tasks, and rows longer than one sum.
GROUPED = [((2, 24, 60, 61), 4), ((70, 12, 5, 9), 3), ((3000, 35), 5), ((20, 5000), 1)]
# Small samples of one group, which are taken as rows.
GROUPED += [((150, 13, 37), 1)]


@pytest.mark.parametrize(("shape", "groups"), GROUPED)
def test_group_norm_of_inputs_that_threads_share(isa, shape, groups):
    def expected(x, *rest):
        return affine(standardize(x.reshape(len(x), groups, -1), 2).reshape(x.shape), *rest)

    sizes = shape, shape[1:2], shape[1:2]
    inputs = [sample(*size, dtype=np.float32, seed=seed) for seed, size in enumerate(sizes)]
    check_op(lambda x, *rest: F.group_norm(x, groups, *rest), expected, *inputs)

    def compute():
        x, weight, bias = (ft.tensor(values, requires_grad=True) for values in inputs)
        y = F.group_norm(x, groups, weight, bias)
        return [y, *ft.autograd.grad(y, [x, weight, bias], ft.randn(shape))]

    assert_same_bits_on_any_threads(compute)


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0)])
def test_group_norm_of_nothing_has_zero_gradients(device, shape):
    layer, x = nn.GroupNorm(2, 4).to(device), ft.zeros(shape, device=device, requires_grad=True)
    layer(x).sum().backward()
    assert x.grad.shape == shape
    assert layer.weight.grad.tolist() == layer.bias.grad.tolist() == [0] * 4


@pytest.mark.parametrize("layer", [nn.GroupNorm(1, 3), nn.LayerNorm(4), nn.InstanceNorm1d(3)])
def test_norms_take_an_empty_batch_and_a_large_offset(layer):
    assert layer(ft.zeros(0, 3, 4)).shape == (0, 3, 4)
    x = np.tile(np.arange(4, dtype=np.float32) + 20000, (2, 3, 1))
    assert_close(layer(ft.tensor(x)), standardize(x.astype(float), 2), 2e-3)


@given(arrays((3, 5, 4)), st.sampled_from([1, 2, 3, np.inf]), st.integers(-1, 1))
def test_normalize(device, x, p, dim):
    def expected(x):
        return x / np.linalg.norm(x, p, dim, keepdims=True)

    check_op(lambda x: F.normalize(x, p, dim), expected, x, device=device)


def test_cosine_similarity_broadcasts_and_takes_zero_vectors(device):
    def expected(a, b):
        a, b = np.broadcast_arrays(a, b)
        return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)

    check_op(nn.CosineSimilarity(), expected, sample(4, 7, 2), sample(7, 1), device=device)
    check_op(nn.CosineSimilarity(), expected, sample(4, 7), sample(4, 1), device=device)
    zero = ft.zeros(1, 3, device=device, requires_grad=True)
    similarity = F.cosine_similarity(zero, ft.ones(1, 3, device=device))
    similarity.backward()
    assert similarity.item() == 0
    assert np.isfinite(as_array(zero.grad)).all()


def test_a_recorded_gradient_outside_training_has_the_statistics_that_forward_saw():
    norm, x = nn.BatchNorm1d(2, eps=0.0).eval(), ft.ones(3, 2, requires_grad=True)
    y = norm(x)
    norm.train()(ft.tensor(sample(3, 2)).float())
    assert_close(ft.autograd.grad(y.sum(), x, create_graph=True)[0], np.ones((3, 2)))


@pytest.mark.parametrize("length", [5, 96, 768, 20_000])
@pytest.mark.parametrize(
    ("value", "dtype"), [(7.3, ft.float32), (1234567.1, ft.float32), (1e15 + 0.3, ft.float64)]
)
def test_a_row_of_equal_values_normalises_to_zero(device, length, value, dtype):
    x = ft.full((2, length), value, dtype=dtype, device=device)
    for y in (F.layer_norm(x, [length]), F.group_norm(x, 1), F.group_norm(x[:, None], 1)):
        assert not y.any()


@pytest.mark.parametrize(("value", "dtype"), [(1234567.1, ft.float32), (1e15 + 0.3, ft.float64)])
def test_a_channels_last_sample_of_equal_values_normalises_to_zero(device, value, dtype):
    x = ft.full((2, 50, 96), value, dtype=dtype, device=device).transpose(1, 2)
    for y in (F.layer_norm(x, [96, 50]), F.group_norm(x, 2)):
        assert not y.any()


def test_a_recorded_gradient_of_equal_values_is_the_ordinary_one(device):
    x = ft.full((2, 768), 1234567.1, device=device, requires_grad=True)
    weight = ft.ones(768, device=device, requires_grad=True)
    grad = ft.randn(2, 768, device=device)
    for y in (F.layer_norm(x, [768], weight), F.group_norm(x, 1, weight)):
        recorded = ft.autograd.grad(y, [x, weight], grad, create_graph=True)
        for got, expected in zip(recorded, ft.autograd.grad(y, [x, weight], grad), strict=True):
            assert_close(got, expected)
