"""Stochastic layers and their rewards."""

import math

import numpy as np
import pytest

import faltung as ft
from faltung import nn
from support import as_array, assert_close, assert_equal

COUNT = 40_000


def assert_mean(samples, expected):
    samples = as_array(samples).astype(float)
    error = samples.std(0) / math.sqrt(len(samples))
    assert np.all(np.abs(samples.mean(0) - expected) <= 4.5 * error)


def rows(values, device):
    return ft.tensor(values, dtype=ft.float64, device=device).repeat(COUNT, 1)


def test_bernoulli_is_finite_at_certainty(device):
    layer, p = nn.ReinforceBernoulli(), rows([0, 0.3, 1], device)
    assert_mean(layer.update_output(p), [0, 0.3, 1])
    layer.reinforce(ft.ones(COUNT, device=device))
    assert layer.backward(p, 0 * p)[0, ::2].tolist() == [1, -1]


def test_categorical(device):
    samples = nn.ReinforceCategorical()(rows([0.2, 0, 0.5, 0.3], device))
    assert (samples.sum(1) == 1).all()
    assert_mean(samples, [0.2, 0, 0.5, 0.3])


def test_normal(device):
    samples = nn.ReinforceNormal()([rows([1, -2], device), rows([0.5, 3], device)])
    assert_mean(samples, [1, -2])
    assert_mean(samples**2, [1.25, 13])


def test_gamma(device):
    shape, scale = np.array([0.05, 0.7, 1, 4, 300]), np.array([1, 2, 0.5, 3, 0.1])
    input, layer = [rows(shape, device), rows(scale, device)], nn.ReinforceGamma()
    y = layer.update_output(input)
    assert_mean(y, shape * scale)
    assert_mean(y**2, shape * (shape + 1) * scale**2)
    assert_mean(y[:, 2] > 1, math.exp(-2))

    def log_density(k, theta):
        values = as_array(y[:50])
        return (
            (k - 1) * np.log(values / theta)
            - values / theta
            - np.log(theta)
            - list(map(math.lgamma, k))
        )

    layer.reinforce(ft.full((COUNT,), -1.0, device=device))
    of_shape, of_scale = layer.backward(input, y)
    h = 1e-6
    for actual, (dk, dt) in (of_shape, (h, 0)), (of_scale, (0, h)):
        slope = (log_density(shape + dk, scale + dt) - log_density(shape - dk, scale - dt)) / (
            2 * h
        )
        assert_close(actual[:50], slope, tolerance=1e-7)
    assert_equal(layer.eval()(input)[0], shape * scale)


def test_tiny_shapes_give_finite_gradients():
    layer, shape = nn.ReinforceGamma(1.0), ft.full((1000, 1), 1e-3)
    layer.update_output(shape)
    layer.reinforce(ft.ones(1000))
    assert layer.backward(shape, shape).isfinite().all()
    with pytest.raises(ValueError, match="positive"):
        layer(-shape)


def test_evaluation_does_not_sample_unless_stochastic():
    p = ft.rand(5, 4)
    for cls, args in (
        (nn.ReinforceBernoulli, ()),
        (nn.ReinforceCategorical, ()),
        (nn.ReinforceNormal, (1,)),
    ):
        assert_equal(cls(*args).eval()(p), p)
        assert not ft.equal(cls(*args, stochastic=True).eval()(p), p)


def test_the_reward_is_read_in_the_backward_pass():
    net, mean = nn.Sequential(nn.ReinforceNormal(2.0)), ft.zeros(3, 1, requires_grad=True)
    y = net(mean)
    with pytest.raises(RuntimeError, match="no reward"):
        y.sum().backward(retain_graph=True)
    net.reinforce(ft.ones(2))
    with pytest.raises(ValueError, match=r"reward of shape \(2,\)"):
        y.sum().backward(retain_graph=True)
    net.reinforce(ft.arange(3.0))
    (0 * y).sum().backward()
    assert_close(mean.grad, -ft.arange(3.0)[:, None] * y / 4)


def test_binary_class_reward(device):
    agent = nn.ReinforceBernoulli()
    scores = ft.tensor([0.9, 0.2, 0.6, 0.5], device=device, requires_grad=True)
    baseline = ft.full((4, 1), 0.5, device=device, requires_grad=True)
    loss = nn.BinaryClassReward(agent, scale=2, criterion=nn.L1Loss())
    value = loss([scores, baseline], ft.tensor([1, 0, 0, 0], device=device))
    (3 * value).backward()
    assert value == -1.5
    assert (4 * agent.reward).tolist() == [1.5, 1.5, -0.5, 1.5]
    assert baseline.grad.flatten().tolist() == [-0.75, -0.75, 0.75, -0.75]
    assert not scores.grad.any()
    assert agent not in list(loss.modules())


def test_a_policy_learns_from_rewards_alone():
    policy = nn.Sequential(nn.Linear(3, 3), nn.Softmax(1), nn.ReinforceCategorical())
    net, target = nn.ConcatTable(policy, nn.Linear(3, 1)), ft.arange(60) % 3
    x, loss = ft.eye(3)[target], nn.VRClassReward(net)
    for _ in range(150):
        net.zero_grad_parameters()
        net.backward(x, loss.backward(net.update_output(x), target))
        net.update_parameters(0.5)
    assert (net.eval()(x)[0][ft.arange(60), target] > 0.8).all()
