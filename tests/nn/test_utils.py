"""Initialisers, weight normalisation and gradient clipping."""

import copy
import math
import pickle

import numpy as np
import pytest

import faltung as ft
from faltung import nn
from faltung.nn import init
from faltung.nn.utils import parametrizations, parametrize
from support import as_array, assert_close, assert_equal, check_op, sample

FAN_IN, FAN_OUT = 40 * 15, 90 * 15


@pytest.mark.parametrize(
    ("fill", "variance", "uniform"),
    [
        (init.xavier_uniform_, 2 / (FAN_IN + FAN_OUT), True),
        (
            lambda w: init.xavier_normal_(w, init.calculate_gain("relu")),
            4 / (FAN_IN + FAN_OUT),
            False,
        ),
        (init.kaiming_normal_, 2 / FAN_IN, False),
        (lambda w: init.kaiming_uniform_(w, 2, "fan_out"), 0.4 / FAN_OUT, True),
        (lambda w: init.kaiming_normal_(w, nonlinearity="tanh"), 25 / 9 / FAN_IN, False),
        (lambda w: init.trunc_normal_(w, std=0.02), 0.02**2, False),
        (lambda w: w, 1 / (3 * FAN_IN), True),
    ],
)
def test_random_initial_values_have_the_right_spread(device, fill, variance, uniform):
    weight = nn.Conv2d(40, 90, (3, 5), device=device).weight
    assert fill(weight) is weight
    assert weight.is_leaf
    values = as_array(weight) / math.sqrt(variance)
    assert abs(values.mean()) < 0.02
    assert abs(values.std() - 1) < 0.02
    assert (abs(values).max() < 1.7321) == uniform


@pytest.mark.parametrize(("low", "high"), [(-2, 2), (-0.5, 1), (1, math.inf), (-31, -30)])
def test_truncated_normal(low, high):
    values = init.trunc_normal_(ft.empty(20_000, dtype=ft.float64), a=low, b=high).numpy()
    grid = np.linspace(low, min(high, 9), 20_001)
    assert low <= values.min() < values.max() <= high
    mean = np.average(grid, weights=np.exp(-(grid**2) / 2))
    assert abs(values.mean() - mean) < 0.03 * values.std()


@pytest.mark.parametrize("shape", [(4, 3, 3), (12, 2, 2)])
def test_orthogonal(shape):
    matrix = init.orthogonal_(ft.empty(shape), gain=2).numpy().reshape(shape[0], -1)
    assert_close(np.linalg.svd(matrix, compute_uv=False), [2] * 4)


def test_identity_initialisers():
    layer, x = nn.Conv2d(6, 6, 3, padding=1, groups=2, bias=False), ft.randn(1, 6, 4, 5)
    init.dirac_(layer.weight, groups=2)
    assert_close(layer(x), x)
    assert_equal(init.eye_(ft.empty(2, 3)), np.eye(2, 3))


spellings = pytest.mark.parametrize(
    "normalize", [nn.utils.weight_norm, parametrizations.weight_norm]
)


@spellings
@pytest.mark.parametrize(("dim", "axes"), [(0, (1, 2)), (2, (0, 1)), (None, None)])
def test_weight_norm_splits_length_from_direction(device, normalize, dim, axes):
    layer, x = nn.Conv1d(3, 4, 5, bias=False, device=device), ft.randn(2, 3, 9, device=device)
    before, weight = layer(x), as_array(layer.weight).copy()
    before.square().sum().backward()
    grad = as_array(layer.weight.grad)
    length, direction = normalize(layer, dim=dim).parameters()
    after = layer(x)
    after.square().sum().backward()

    norm = np.sqrt(np.square(weight).sum(axes, keepdims=dim is not None))
    along = (grad * weight).sum(axes, keepdims=dim is not None) / norm
    assert_close(after, before)
    assert_close(length, norm)
    assert_close(length.grad, along)
    assert_close(direction.grad, grad - along * weight / norm)
    length.detach().mul_(2)
    assert_close(layer.weight, 2 * weight)


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 1, 0)])
@pytest.mark.parametrize("shape", [(3, 4, 5), (1, 2, 3), (4, 1, 1), (40, 300, 7)])
def test_a_normalised_weight_of_any_layout(isa, device, shape, order):
    direction = np.ascontiguousarray(sample(*shape).transpose(order)).transpose(np.argsort(order))
    check_op(
        ft._native.weight_norm,
        lambda v, g: v * g / np.sqrt(np.square(v).sum((1, 2), keepdims=True)),
        direction,
        sample(shape[0], 1, 1),
        device=device,
        order=2,
    )


@spellings
def test_a_normalised_layer_copies_pickles_and_goes_back_to_plain(normalize):
    layer, x = normalize(nn.ConvTranspose1d(3, 4, 2)), ft.randn(3, 9)
    expected = layer(x)
    for twin in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert_equal(twin(x), expected)
    with pytest.raises(ValueError, match="already"):
        normalize(layer)
    nn.utils.remove_weight_norm(layer)
    assert list(layer.state_dict()) == ["bias", "weight"]
    assert_equal(layer(x), expected)
    assert not hasattr(nn.ReLU(), "weight")


def test_each_spelling_of_weight_norm_loads_the_others_state():
    flat, nested = (
        nn.utils.weight_norm(nn.Linear(3, 2)),
        parametrizations.weight_norm(nn.Linear(3, 2)),
    )
    assert list(flat.state_dict()) == ["bias", "weight_g", "weight_v"]
    assert list(nested.state_dict())[1:] == [f"parametrizations.weight.original{i}" for i in (0, 1)]
    assert [parametrize.is_parametrized(layer) for layer in (flat, nested)] == [False, True]
    for source, target in (flat, nested), (nested, flat):
        source.apply(lambda module: [init.normal_(p) for p in module.parameters()])
        target.load_state_dict(source.state_dict())
        assert_equal(target.weight, source.weight)


def with_gradients(*gradients, device="cpu"):
    parameters = [nn.Parameter(ft.zeros(len(values), device=device)) for values in gradients]
    for parameter, values in zip(parameters, gradients, strict=True):
        parameter.grad = ft.tensor(values, dtype=ft.float32, device=device)
    return parameters


@pytest.mark.parametrize(("order", "norm"), [(2, 13), (1, 19), (math.inf, 12)])
def test_clipping_scales_all_gradients_together(device, order, norm):
    a, b = with_gradients([3, -4], [12], device=device)
    assert_close(nn.utils.clip_grad_norm_([a, b, nn.Parameter()], 100, order), norm)
    assert_equal(a.grad, [3, -4])
    assert_close(nn.utils.clip_grad_norm_(iter([a, b, a]), norm / 2, order), norm)
    assert_close(ft.cat([a.grad, b.grad]), [1.5, -2, 6])


def test_clipping_counts_gradients_in_one_numpy_array_once():
    (a, b), shared = with_gradients([0, 0], [0, 0]), np.array([3, -4], np.float32)
    a.grad, b.grad = ft.from_numpy(shared), ft.from_numpy(shared)
    assert_close(nn.utils.clip_grad_norm_([a, b], 2.5), 5)
    assert_close(b.grad, [1.5, -2])


def test_clipping_by_value_and_of_bad_gradients():
    (parameter,) = with_gradients([3, -4, 0.5, math.inf])
    with pytest.raises(RuntimeError, match="inf"):
        nn.utils.clip_grad_norm_(parameter, 1, error_if_nonfinite=True)
    nn.utils.clip_grad_value_(parameter, 1)
    assert_equal(parameter.grad, [1, -1, 0.5, 1])


@pytest.mark.parametrize("owner", [nn.utils, nn.utils.parametrizations])
def test_spectral_norm_brings_the_largest_singular_value_to_one(owner, tmp_path):
    layer, x = owner.spectral_norm(nn.Conv1d(3, 4, 2), n_power_iterations=200), ft.randn(2, 3, 5)
    layer(x)
    assert np.linalg.norm(layer.eval().weight.detach().flatten(1), 2) == pytest.approx(1, abs=1e-4)
    ft.save(layer, tmp_path / "layer")
    for other in ft.load(tmp_path / "layer"), ft.freeze(layer, x):
        assert_close(other(x), layer(x))


@pytest.mark.parametrize("leave_parametrized", [False, True])
def test_removing_spectral_norm_keeps_the_parameter(leave_parametrized):
    layer = nn.Linear(3, 2)
    weight, before = layer.weight, layer.weight.detach().clone()
    normalised = parametrizations.spectral_norm(layer).eval().weight.detach()
    parametrize.remove_parametrizations(layer, "weight", leave_parametrized)
    assert layer.weight is weight
    assert_equal(weight, normalised if leave_parametrized else before)


@pytest.mark.parametrize("leave_parametrized", [False, True])
def test_a_plain_layer_has_no_parametrization_to_remove(leave_parametrized):
    with pytest.raises(ValueError, match="is not normalised"):
        parametrize.remove_parametrizations(nn.Linear(2, 2), "weight", leave_parametrized)
