"""Hooks on a module's call and on its gradients."""

import pytest

import faltung as ft
from faltung import nn
from support import assert_equal


class Scale(nn.Module):
    def forward(self, x, factor=3):
        return x * factor


def test_forward_hooks_replace_arguments_and_outputs_until_removed():
    layer = Scale()
    with layer.register_forward_pre_hook(lambda _, args: args[0] + 1):
        layer.register_forward_hook(lambda _, args, output: output * 10)
        first = layer.register_forward_hook(lambda _, args, output: output + args[0], prepend=True)
        assert layer(1) == 80
    first.remove()
    first.remove()
    assert layer(1) == 30


def test_hooks_can_see_keyword_arguments():
    layer = Scale()
    layer.register_forward_pre_hook(lambda _, args, kw: (args, {"factor": 5}), with_kwargs=True)
    layer.register_forward_hook(lambda _, args, kw, out: out + kw["factor"], with_kwargs=True)
    assert layer(2, factor=0) == 15


def test_backward_hooks_see_and_replace_gradients():
    layer, seen, x = Scale(), [], ft.ones(2, requires_grad=True)

    def hook(module, grad_input, grad_output):
        seen.append((module, grad_input[0].tolist(), grad_input[1], grad_output[0].tolist()))
        return -grad_input[0], None

    layer.register_full_backward_pre_hook(lambda _, grads: (grads[0] * 2,))
    layer.register_full_backward_hook(hook)
    layer(x, 5).sum().backward()
    assert seen == [(layer, [10, 10], None, [2, 2])]
    assert_equal(x.grad, [-10, -10])


def test_a_backward_hook_runs_on_a_first_layer_before_an_in_place_relu():
    model, seen = nn.Sequential(nn.Conv1d(1, 4, 1), nn.ReLU(inplace=True)), []
    model[0].register_full_backward_hook(lambda _, *grads: seen.append(grads))
    y = model(ft.randn(1, 1, 9))
    y.sum().backward()
    [(grad_input, (grad_output,))] = seen
    assert grad_input == (None,)
    assert_equal(grad_output, y > 0)
    assert model[0].weight.grad is not None


def test_a_backward_hook_must_return_every_gradient():
    layer = Scale()
    layer.register_full_backward_hook(lambda *_: ())
    with pytest.raises(RuntimeError, match="returned 0 gradients"):
        layer(ft.ones(1, requires_grad=True)).backward()
