"""Compares a frozen or compiled model with the plain one."""

import copy

import numpy as np
import pytest

import faltung as ft
from support import as_array, assert_close, threads


def infer(model, x):
    with ft.no_grad():
        return [as_array(y) for y in model(x)]


def train(model, x, prepare=ft.compile):
    """One step of a copy: its outputs, the input's gradient, and all else as one vector."""
    model, x = copy.deepcopy(model).to(x.dtype).train(), x.clone().requires_grad_()
    outputs, rng = prepare(model)(x), np.random.default_rng(0)
    grads = [ft.tensor(rng.standard_normal(y.shape, np.float32), dtype=x.dtype) for y in outputs]
    ft.autograd.backward(outputs, grads)
    # The gradient of a bias before a norm is all rounding, so it has no scale of its own.
    of_weights = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    together = [ft.cat(of_weights)] if of_weights else []
    return [as_array(value) for value in (*outputs, x.grad, *together, *model.buffers())]


def check(model, x, *, is_training, algorithm="auto", thread_counts=(5,)):
    """Compares with float64 and between threads, and returns the names of the steps."""
    if is_training:
        expected = train(model, x.double(), lambda plain: plain)
    else:
        expected, model = infer(copy.deepcopy(model).double().eval(), x.double()), model.eval()
        model = ft.freeze(model, x)
    run = train if is_training else infer
    with ft.conv_algorithm(algorithm):
        with threads(1), ft.profile() as profile:
            actual = run(model, x)
        for got, wanted in zip(actual, expected, strict=True):
            assert_close(got, wanted)
        for count in thread_counts:
            with threads(count):
                assert [y.tobytes() for y in run(model, x)] == [y.tobytes() for y in actual]
    return [step.name for step in profile.steps]


in_both_modes = pytest.mark.parametrize("is_training", [False, True], ids=["frozen", "compiled"])
