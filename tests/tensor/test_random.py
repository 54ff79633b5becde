import copy
import math
import pickle

import numpy as np
import pytest

import faltung as ft
from support import as_array, assert_equal, run_python

COUNT = 200_001


def normal_cdf(x):
    return np.vectorize(lambda value: (1 + math.erf(value / 2**0.5)) / 2)(x)


def assert_frequencies(draws, probabilities):
    """Within five standard errors."""
    draws, expected = as_array(draws).astype(int).ravel(), np.array(probabilities)
    observed = np.bincount(draws, minlength=len(expected)) / draws.size
    assert np.all(abs(observed - expected) <= 5 * np.sqrt(expected * (1 - expected) / draws.size))


@pytest.mark.parametrize("dtype", [ft.float32, ft.float64])
@pytest.mark.parametrize(
    ("draw", "cdf"),
    [
        (ft.rand_like, lambda x: x),
        (ft.randn_like, normal_cdf),
        (lambda x: x.uniform_(-3, 1), lambda x: (x + 3) / 4),
        (lambda x: x.normal_(1, 2), lambda x: normal_cdf((x - 1) / 2)),
        (lambda x: ft.normal(x + 1, 2.0), lambda x: normal_cdf((x - 1) / 2)),
        (lambda x: x.exponential_(3), lambda x: 1 - np.exp(-3 * x)),
    ],
)
def test_floats_follow_their_distribution_independently(draw, cdf, dtype, device):
    draws = draw(ft.zeros(COUNT, dtype=dtype, device=device))
    assert draws.dtype == dtype
    levels = cdf(as_array(draws).astype(float))
    assert_frequencies(levels * 20, [1 / 20] * 20)
    assert_frequencies(
        (levels[:-1] * 4).astype(int) * 4 + (levels[1:] * 4).astype(int), [1 / 16] * 16
    )


def test_integers_follow_their_distribution(device):
    x = ft.empty(COUNT, device=device)
    assert_frequencies(ft.randint(3, (COUNT,), device=device), [1 / 3] * 3)
    assert_frequencies(ft.randint(-2, 3, size=(COUNT,), device=device) + 2, [1 / 5] * 5)
    assert_frequencies(ft.randint(high=2, size=(COUNT,), dtype=ft.bool, device=device), [0.5, 0.5])
    assert_frequencies(x.random_(1, 3), [0, 0.5, 0.5])
    assert_frequencies(x.byte().random_(), [1 / 256] * 256)
    assert_frequencies(x.bernoulli_(0.3), [0.7, 0.3])
    assert_frequencies(ft.bernoulli(x.fill_(0.9)), [0.1, 0.9])


def test_multinomial_draws_in_proportion(device):
    weights = ft.tensor([0.0, 1, 3, 0], device=device)
    assert_frequencies(ft.multinomial(weights, COUNT, replacement=True), [0, 0.25, 0.75, 0])
    pairs = weights.expand(20_000, 4).multinomial(2)
    assert_frequencies(pairs[:, 0], [0, 0.25, 0.75, 0])
    assert (pairs.sum(1) == 3).all()


def test_randperm_gives_every_order_equally_often(device):
    assert_equal(ft.randperm(1000, device=device).sort().values, np.arange(1000))
    orders = [tuple(ft.randperm(3, device=device).tolist()) for _ in range(1200)]
    assert_frequencies(np.unique(orders, axis=0, return_inverse=True)[1], [1 / 6] * 6)


def test_a_seed_gives_the_same_numbers_on_every_device_and_layout(device):
    ft.manual_seed(7)
    expected = ft.rand(2, 3, 4, 5)
    ft.manual_seed(7)
    assert_equal(
        ft.empty(2, 3, 4, 5, device=device).contiguous(ft.channels_last).uniform_(), expected
    )
    assert ft.initial_seed() == 7
    assert not ft.equal(ft.rand(2, 3, 4, 5), expected)


def test_filling_a_view_leaves_the_rest_alone(device):
    x = ft.zeros(4, 6, device=device)
    x[:, ::2].uniform_(1, 2)
    assert_equal(x >= 1, np.tile([True, False], (4, 3)))


def test_a_generator_is_a_stream_of_its_own():
    state, generator = ft.get_rng_state(), ft.Generator().manual_seed(3)
    first = ft.randn(5, generator=generator)
    assert_equal(ft.get_rng_state(), state)
    assert not ft.equal(ft.randn(5, generator=generator), first)
    assert_equal(ft.randn(5, generator=generator.manual_seed(3)), first)


def test_a_saved_state_resumes_the_stream():
    ft.rand(3)
    state = ft.get_rng_state()
    copies = [
        ft.Generator().set_state(state),
        copy.deepcopy(ft.default_generator),
        pickle.loads(pickle.dumps(ft.default_generator)),
    ]
    expected = ft.rand(3)
    ft.set_rng_state(state)
    for generator in (None, *copies):
        assert_equal(ft.rand(3, generator=generator), expected)


def test_unseeded_processes_draw_different_numbers():
    code = "import faltung as ft; print(ft.rand(4).tolist())"
    assert run_python(code).stdout != run_python(code).stdout


def test_initialising_a_parameter_needs_no_grad():
    weight = ft.zeros(3, requires_grad=True)
    with pytest.raises(RuntimeError, match="no_grad"):
        weight.normal_()
    with ft.no_grad():
        assert weight.normal_().any()
