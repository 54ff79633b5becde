"""Comparing a model with the same model in eager PyTorch."""

import copy

import numpy as np
import torch

import faltung as ft
from faltung._pytorch.steps import leaves


class Net(torch.nn.Module):
    """A model whose `forward` is a function of it and of its inputs."""

    def __init__(self, forward, **members):
        super().__init__()
        self.function = forward
        for name, member in members.items():
            is_buffer = type(member) is torch.Tensor
            (self.register_buffer if is_buffer else self.__setattr__)(name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def compiled(model, fallback=False, **settings):
    return torch.compile(model, backend="faltung", options={"fallback": fallback}, **settings)


def ours(tensor):
    return ft.tensor(tensor.detach().numpy())


def tensors(value):
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor | ft.Tensor)]


def arrays(value):
    return [np.array(tensor.detach().double().numpy()) for tensor in tensors(value)]


def assert_close(actual, expected, tolerance=1e-4):
    """Each tensor, relative to its largest value."""
    assert len(tensors(actual)) == len(tensors(expected)) > 0
    for got, wanted in zip(arrays(actual), arrays(expected), strict=True):
        assert got.shape == wanted.shape
        scale = np.abs(wanted).max(initial=1e-6)  # A running mean may be rounding errors alone.
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * scale, equal_nan=False)


def loss_of(result):
    """Uneven weights, since a norm gives a plain sum no gradient."""
    total = 0
    for y in tensors(result):
        if y.requires_grad:
            weights = np.random.default_rng(0).standard_normal(tuple(y.shape), np.float32)
            total = total + (y * (ft if isinstance(y, ft.Tensor) else torch).tensor(weights)).sum()
    return total


def step(run, model, *inputs):
    """The result, the gradients and the buffers after one pass each way."""
    model.zero_grad()
    loss_of(result := run(*inputs)).backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return result, dict(sorted(grads.items())), dict(sorted(model.named_buffers()))


def assert_same_step(actual, expected, tolerance=1e-4):
    assert actual[1].keys() == expected[1].keys()
    assert actual[2].keys() == expected[2].keys()
    assert_close([actual[0], actual[2]], [expected[0], expected[2]], tolerance)
    # As one vector, since a bias before a norm has a gradient of rounding errors alone.
    got, wanted = (np.concatenate([*map(np.ravel, arrays(x[1]))]) for x in (actual, expected))
    assert np.linalg.norm(got - wanted) <= tolerance * np.linalg.norm(wanted)


def check_compiled(model, *inputs, **settings):
    twin = copy.deepcopy(model)
    run = compiled(twin, **settings)
    for _ in range(2):
        actual = step(run, twin, *(x.clone() for x in inputs))
        expected = step(model, model, *(x.clone() for x in inputs))
        assert_same_step(actual, expected)
        assert [y.stride() for y in tensors(actual)] == [y.stride() for y in tensors(expected)]


def check_converted(model, *examples):
    """Converts on the first example, and compares on all, in both modes."""
    converted = ft.from_torch(model, examples[0])
    assert list(converted.state_dict()) == list(model.state_dict())
    for training in True, False:
        converted.train(training), model.train(training)
        for x in examples:
            assert_same_step(step(converted, converted, ours(x)), step(model, model, x.clone()))
    return converted
