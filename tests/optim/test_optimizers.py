"""Optimisers against their update rules in NumPy."""

import copy
import itertools
import pickle
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings

import faltung as ft
from faltung import nn, optim
from support import LAYOUTS, arrays, as_tensor, assert_close, assert_equal, lay_out, sample

# Each rule takes the settings, the state, the step number and the gradient, and gives the change.


def sgd(o, s, t, g):
    if o["momentum"]:
        s["v"] = g if t == 1 else o["momentum"] * s["v"] + (1 - o["dampening"]) * g
        g = g + o["momentum"] * s["v"] if o["nesterov"] else s["v"]
    return g


def adam(o, s, t, g):
    first, second = o["betas"]
    s["m"] = first * s["m"] + (1 - first) * g
    s["v"] = second * s["v"] + (1 - second) * g**2
    s["top"] = np.maximum(s["top"], s["v"]) if o["amsgrad"] else s["v"]
    return s["m"] / (1 - first**t) / (np.sqrt(s["top"] / (1 - second**t)) + o["eps"])


def rmsprop(o, s, t, g):
    s["m"] = o["alpha"] * s["m"] + (1 - o["alpha"]) * g
    s["v"] = o["alpha"] * s["v"] + (1 - o["alpha"]) * g**2
    size = np.sqrt(s["v"] - o["centered"] * s["m"] ** 2) + o["eps"]
    s["velocity"] = o["momentum"] * s["velocity"] + g / size
    return s["velocity"]


def adadelta(o, s, t, g):
    s["v"] = o["rho"] * s["v"] + (1 - o["rho"]) * g**2
    delta = np.sqrt((s["u"] + o["eps"]) / (s["v"] + o["eps"])) * g
    s["u"] = o["rho"] * s["u"] + (1 - o["rho"]) * delta**2
    return delta


def adagrad(o, s, t, g):
    s["v"] = s["v"] + g**2
    size = np.sqrt(s["v"] + o["initial_accumulator_value"]) + o["eps"]
    return g / size / (1 + (t - 1) * o["lr_decay"])


CASES = [
    (optim.SGD, sgd, {}),
    (optim.SGD, sgd, {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    (optim.SGD, sgd, {"momentum": 0.8, "nesterov": 1, "maximize": True, "weight_decay": 0.1}),
    (optim.Adam, adam, {}),
    (optim.Adam, adam, {"betas": (0.5, 0.6), "amsgrad": True, "weight_decay": 0.1, "eps": 0.01}),
    (optim.AdamW, adam, {"weight_decay": 0.3, "maximize": True}),
    (optim.RMSprop, rmsprop, {}),
    (optim.RMSprop, rmsprop, {"centered": True, "momentum": 0.5, "weight_decay": 0.1, "eps": 0.01}),
    (optim.Adadelta, adadelta, {"weight_decay": 0.1, "maximize": True, "eps": 0.01}),
    (optim.Adagrad, adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
]
each_optimizer = pytest.mark.parametrize(("kind", "rule", "options"), CASES)


def check_steps(kind, rule, options, values, device):
    parameter = nn.Parameter(as_tensor(values, device))
    optimizer = kind([parameter], lr=0.05, **options)
    group, state, expected = optimizer.param_groups[0], defaultdict(float), values.astype(float)
    for step, layout in enumerate(LAYOUTS, 1):
        grad = lay_out(sample(*values.shape, dtype=values.dtype, seed=step), layout)
        parameter.grad = as_tensor(grad, device)
        optimizer.step()
        assert_equal(parameter.grad, grad)
        grad = grad.astype(float) * (-1 if group["maximize"] else 1)
        if kind is optim.AdamW:
            expected = expected * (1 - 0.05 * group["weight_decay"])
        else:
            grad = grad + group["weight_decay"] * expected
        expected = expected - 0.05 * rule(group, state, step, grad)
    assert_close(parameter, expected)


@each_optimizer
@settings(max_examples=settings().max_examples // 4)
@given(arrays(layouts=LAYOUTS[:-1]))
def test_steps_on_any_layout(device, kind, rule, options, values):
    check_steps(kind, rule, options, values, device)


@each_optimizer
def test_steps_on_each_instruction_set(isa, kind, rule, options):
    check_steps(kind, rule, options, sample(7, 19), "cpu")


def train(layer, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        layer(ft.ones(2, 3)).sin().sum().backward()
        optimizer.step()


@each_optimizer
def test_saved_state_continues_to_the_same_bits(kind, rule, options):
    layer = nn.Linear(3, 2)
    optimizer = kind(layer.parameters(), lr=0.05, **options)
    train(layer, optimizer, 3)
    twin = copy.deepcopy(layer)
    resumed = kind(twin.parameters(), lr=7)
    resumed.load_state_dict(optimizer.state_dict())
    pickled = pickle.loads(pickle.dumps((layer, optimizer)))
    for pair in (layer, optimizer), (twin, resumed), pickled:
        train(*pair, 3)
    assert_equal(twin.weight, layer.weight)
    assert_equal(pickled[0].weight, layer.weight)


def test_state_has_pytorchs_form_and_is_checked_on_loading():
    layer = nn.Linear(3, 2)
    optimizer = optim.Adam(layer.parameters())
    train(layer, optimizer, 2)
    saved = optimizer.state_dict()
    assert saved["param_groups"][0]["params"] == list(saved["state"]) == [0, 1]
    assert list(saved["state"][1]) == ["step", "exp_avg", "exp_avg_sq"]
    assert saved["state"][1]["step"].item() == 2
    for other, message in (
        (optim.Adam([layer.bias]), r"\[2\] parameters.*\[1\]"),
        (optim.Adam(nn.Linear(4, 2).parameters()), "exp_avg has shape"),
        (optim.RMSprop(layer.parameters()), "another optimiser"),
    ):
        with pytest.raises(ValueError, match=message):
            other.load_state_dict(saved)
        assert not other.state


@pytest.mark.parametrize("kinds", list(itertools.permutations([optim.Adam, optim.AdamW])))
def test_decay_is_decoupled_if_adamw_saved_or_loads_the_state(kinds):
    weight = nn.Parameter(ft.ones(1))
    optimizer = kinds[0]([weight])
    optimizer.load_state_dict(kinds[1]([weight], lr=0.1, weight_decay=0.5).state_dict())
    weight.grad = ft.zeros(1)
    optimizer.step()
    assert weight.item() == pytest.approx(0.95)


def test_the_state_of_another_rule_is_refused_even_if_its_names_fit():
    kinds = [optim.SGD, optim.Adam, optim.RMSprop, optim.Adadelta, optim.Adagrad]
    for saver, taker in itertools.permutations(kinds, 2):
        layer = nn.Linear(3, 2)
        momentum = {"momentum": 0.5} if saver in (optim.SGD, optim.RMSprop) else {}
        train(layer, optimizer := saver(layer.parameters(), **momentum), 1)
        with pytest.raises(ValueError, match="another optimiser"):
            taker(layer.parameters()).load_state_dict(optimizer.state_dict())


def test_state_that_pytorch_kept_for_a_cuda_graph_loads():
    optimizer = optim.Adam(nn.Linear(3, 2).named_parameters())
    saved = optim.Adam(nn.Linear(3, 2).parameters()).state_dict()
    saved["param_groups"][0] |= {"capturable": True, "lr": ft.tensor(0.25)}
    optimizer.load_state_dict(saved)
    (group,) = optimizer.param_groups
    assert (repr(group["lr"]), group["param_names"]) == ("0.25", ["weight", "bias"])


def test_groups_have_their_own_settings_and_idle_parameters_rest():
    a, b, c, idle = (nn.Parameter(ft.ones(1)) for _ in range(4))
    groups = [{"params": [a, a, idle]}, {"params": b, "lr": 0.5}]
    optimizer = optim.SGD(groups, lr=0.125, weight_decay=1)
    optimizer.add_param_group({"params": [c], "weight_decay": 0})

    def closure():
        (a + b + c).backward()
        return "loss"

    with ft.no_grad():
        assert optimizer.step(closure) == "loss"
    assert [p.item() for p in (a, b, c, idle)] == [0.75, 0, 0.875, 1]


def test_a_users_own_optimiser():
    class SignDescent(optim.Optimizer):
        def __init__(self, params, lr):
            super().__init__(params, {"lr": lr})

        def __setstate__(self, state):
            super().__setstate__(state)
            self.restored = True

        @ft.no_grad()
        def step(self):
            for group in self.param_groups:
                for p in group["params"]:
                    self.state[p]["last"] = p.grad.sign()
                    p.add_(self.state[p]["last"], alpha=-group["lr"])

    parameter = nn.Parameter(ft.tensor([1.0, -2.0]))
    optimizer = SignDescent([parameter], 0.5)
    parameter.square().sum().backward()
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.restored
    assert parameter.tolist() == [0.5, -1.5]
    assert optimizer.state[parameter]["last"].tolist() == [1, -1]


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adam, optim.RMSprop])
def test_a_step_between_forward_and_backward_is_noticed(kind):
    parameter = nn.Parameter(ft.ones(2))
    loss = (parameter * parameter).sum()
    loss.backward(retain_graph=True)
    kind([parameter]).step()
    with pytest.raises(RuntimeError):
        loss.backward()


@pytest.mark.parametrize(
    ("error", "message", "make"),
    [
        (ValueError, "empty", lambda p: optim.SGD([])),
        (TypeError, "iterable", lambda p: optim.SGD(p)),
        (TypeError, r"model.parameters\(\)", lambda p: optim.SGD(nn.Linear(1, 1))),
        (TypeError, "set", lambda p: optim.SGD([{"params": {p}}])),
        (ValueError, "result of an op", lambda p: optim.SGD([p * 2])),
        (ValueError, "more than one group", lambda p: optim.SGD([{"params": p}, {"params": p}])),
        (ValueError, "lr", lambda p: optim.SGD([{"params": p, "lr": -1}])),
        (ValueError, "nesterov", lambda p: optim.SGD([p], nesterov=True)),
        (ValueError, "betas", lambda p: optim.AdamW([p], betas=(0.9, 1))),
        (ValueError, "rho", lambda p: optim.Adadelta([p], rho=2)),
        (NotImplementedError, "differentiable", lambda p: optim.Adam([p], differentiable=True)),
    ],
)
def test_bad_arguments(error, message, make):
    with pytest.raises(error, match=message):
        make(nn.Parameter(ft.ones(1)))


@pytest.mark.parametrize("first", [slice(None, None, 2), slice(2)])
@pytest.mark.parametrize("second", [slice(None, None, 2), slice(2)])
def test_parameters_that_overlap_get_both_updates(first, second):
    memory, expected = ft.zeros(4), np.zeros(4)
    params = [ft.nn.Parameter(memory[part]) for part in (first, second)]
    for param, part in zip(params, (first, second), strict=True):
        param.grad = ft.ones(2)
        expected[part] -= 1
    ft.optim.SGD(params, lr=1).step()
    assert memory.tolist() == expected.tolist()
