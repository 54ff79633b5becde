"""Ops that share a pass over memory, such as a batch norm and its activation: nobody can tell."""

import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from support import run_python
from support.arrays import channels_last

ACTIVATIONS = [F.relu, F.relu6, lambda x: F.relu(x, inplace=True), nn.Hardtanh(-0.5, 0.25), ft.tanh]
# Their gradients need their inputs, so only a GPU fuses them.
UNCLAMPED = [nn.SiLU(), nn.SiLU(inplace=True), nn.Hardswish(), nn.LeakyReLU(0.1, inplace=True)]


def same_bits(a, b):
    np.testing.assert_array_equal(a.detach().cpu().numpy(), b.detach().cpu().numpy())


@given(
    shape=st.tuples(st.integers(2, 5), st.integers(1, 40), st.integers(1, 30)),
    activation=st.sampled_from(ACTIVATIONS + UNCLAMPED),
    residual=st.sampled_from([None, "left", "right", "in place"]),
    training=st.booleans(),
    recording=st.booleans(),
)
def test_the_bits_are_those_of_separate_ops(
    device, shape, activation, residual, training, recording
):
    x, skip, grad = (3 * channels_last(*shape, device=device) for _ in range(3))
    x[0, 0, 0] = 0 if training else float("nan")
    weight, bias = ft.randn(2, shape[1], device=device)
    inputs = [t.clone().requires_grad_(recording) for t in (x, weight, bias, skip)]

    def run(barrier):
        x, weight, bias, skip = inputs
        running = ft.zeros_like(weight), ft.ones_like(weight)
        out = barrier(F.batch_norm(x, *running, weight, bias, training))
        if residual == "in place":
            out += skip
        elif residual:
            out = out + skip if residual == "left" else skip + out
        out = activation(barrier(out))
        return [
            out,
            *(ft.autograd.grad(out, inputs[: 3 + bool(residual)], grad) if recording else ()),
        ]

    for fused, separate in zip(run(lambda t: t), run(ft.clone), strict=True):
        same_bits(fused, separate)


@pytest.mark.gpu
@pytest.mark.parametrize("activation", UNCLAMPED, ids=repr)
@pytest.mark.parametrize("dtype", [ft.float32, ft.bfloat16, ft.float64])
@pytest.mark.parametrize("seen", ["nothing", "value", "gradient"])
def test_a_gpu_keeps_no_value_between_a_norm_and_its_activation(gpu, activation, dtype, seen):
    x, grad = (3 * channels_last(4, 24, 200, device=gpu).to(dtype) for _ in range(2))
    norm = nn.BatchNorm1d(24).to(gpu, ft.float32 if dtype == ft.bfloat16 else dtype)
    inputs = [x.requires_grad_(), *norm.parameters()]

    def run(barrier):
        before, results = ft.cuda.memory_allocated(), []
        between = barrier(norm(x))
        if seen == "gradient":
            between.register_hook(lambda grad: results.append(grad.double().sum()))
        out = activation(between)
        held = round((ft.cuda.memory_allocated() - before) / x.detach().nbytes)
        if seen == "value":
            results.append(between.double().sum())
        gradients = ft.autograd.grad(out, inputs, grad)
        return held, [each.detach().double() for each in [*results, out, *gradients]]

    (held, fused), (_, separate) = run(lambda t: t), run(ft.clone)
    assert held == 1
    for pair in zip(fused, separate, strict=True):
        same_bits(*pair)


# Memory becomes resident when it is first written, so a value that is never computed takes none.
# This prints how many tensors of the input's size STEP adds to the peak of a new process.
TENSORS_WRITTEN = """
    import os, pathlib, re
    import faltung as ft
    import faltung.nn.functional as F

    def peak():
        return int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

    x, skip, grad = (ft.randn(8, 128, 128, 64).movedim(-1, 1).detach() for _ in range(3))
    x.requires_grad_()
    norm = ft.nn.BatchNorm2d(64)

    def between(tensor):
        if os.environ["SEEN"]:  # a value or a gradient that somebody reads has to be computed
            tensor.sum()
            tensor.register_hook(lambda grad: [grad.sum(), grad][1])
        return tensor

    exec(os.environ["SETUP"])
    ballast = [ft.ones(x.shape) for _ in range(4)]  # takes up the memory that is resident but free
    before = peak()
    exec(os.environ["STEP"])
    print(round((peak() - before) * 1024 / x.detach().nbytes))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("setup", "step"),
    [
        ("", "y = between(norm(x)).relu()"),
        ("norm.eval()", "y = F.relu6(between(norm(x)))"),
        ("", "a = norm(x); y = between(a + skip).relu()"),
        ("y = between(norm(x)).relu()", "y.backward(grad)"),
        ("y = F.max_pool2d(between(x.relu()), 4); small = ft.ones_like(y)", "y.backward(small)"),
    ],
    ids=["activation", "eval", "residual", "gradient", "gradient before a pool"],
)
def test_the_tensor_in_between_is_written_only_if_it_is_read(setup, step):
    fused, separate = (
        int(run_python(TENSORS_WRITTEN, SETUP=setup, STEP=step, SEEN=seen).stdout)
        for seen in ("", "yes")
    )
    assert (fused, separate) == (1, 2)


@pytest.mark.parametrize("through", ["op", "earlier numpy view", "later numpy view"])
@pytest.mark.parametrize("target", ["input", "residual", "weight", "running mean"])
def test_a_later_write_to_what_it_read_does_not_reach_the_output(through, target):
    norm, x, skip = nn.BatchNorm1d(3).eval(), channels_last(2, 3, 4), channels_last(2, 3, 4)
    written = {
        "input": x,
        "residual": skip,
        "weight": norm.weight,
        "running mean": norm.running_mean,
    }
    written = written[target].detach()
    expected = (norm(x) + skip).clone()
    view = written.numpy() if through == "earlier numpy view" else None
    out = norm(x) + skip
    if through == "op":
        written.add_(5)
    else:
        (written.numpy() if view is None else view)[...] += 5
    same_bits(out.relu(), expected.relu())
    same_bits(out, expected)


def test_the_value_and_gradient_in_between_can_still_be_seen(device):
    x = channels_last(4, 3, 5, device=device).requires_grad_()
    between = nn.BatchNorm1d(3).to(device)(x)
    between.retain_grad()
    between.relu().sum().backward()
    same_bits(between.grad, (between > 0).float())


def test_an_output_with_two_users_gets_both_gradients(device):
    x, norm = channels_last(4, 3, 5, device=device).requires_grad_(), nn.BatchNorm1d(3).to(device)

    def gradient(between):
        return ft.autograd.grad((between.relu() * F.relu6(between)).sum(), x)[0]

    same_bits(gradient(norm(x)), gradient(norm(x).clone()))


def test_an_in_place_activation_reaches_a_live_view():
    with ft.no_grad():
        out = nn.BatchNorm1d(3)(channels_last(4, 3, 5))
        view = out[0]
        out.relu_()
    assert view.min() == 0


def test_second_derivatives_pass_through_the_fused_pair(device):
    x = channels_last(3, 2, 4, device=device).double().requires_grad_()
    norm = nn.BatchNorm1d(2).to(device).double()
    assert ft.autograd.gradgradcheck(lambda x: norm(x).relu(), (x,))


def test_a_long_chain_of_unread_outputs_does_not_recurse():
    norm, x = nn.BatchNorm1d(2, eps=0).eval(), ft.ones(2, 2)
    with ft.no_grad():
        for _ in range(20_000):
            x = norm(x)
    assert x.tolist() == [[1, 1], [1, 1]]


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(3, 9), st.integers(3, 9)),
    activation=st.sampled_from(ACTIVATIONS),
    window=st.sampled_from([(2, 2), (3, 2, 1), (2, 1, 1, 2), (3, 3, 0, 1, True)]),
)
def test_an_activation_before_a_max_pool_has_the_same_gradient(device, shape, activation, window):
    x = 4 * channels_last(*shape, device=device)
    x[0, 0, 1, 1] = float("nan")
    x.requires_grad_()

    def gradient(barrier):
        pooled = F.max_pool2d(barrier(activation(x.clone())), *window)
        ft.manual_seed(0)
        return ft.autograd.grad(pooled, x, ft.randn(pooled.shape, device=device))[0]

    same_bits(gradient(lambda t: t), gradient(ft.clone))


def test_the_gradient_between_an_activation_and_a_pool_is_not_masked(device):
    x = ft.tensor([[[-1.0, -2, 3, 4]]], device=device, requires_grad=True)
    between = x.relu()
    between.retain_grad()
    F.max_pool1d(between, 2).sum().backward()
    assert between.grad.tolist() == [[[1, 0, 0, 1]]]
    assert x.grad.tolist() == [[[0, 0, 0, 1]]]


def test_a_write_to_a_pools_output_does_not_change_the_mask(device):
    x = ft.tensor([[[-1.0, -2, 3, 4]]], device=device, requires_grad=True)
    pooled = F.max_pool1d(x.relu(), 2)
    pooled.detach().sub_(5).neg_()
    pooled.backward(ft.ones_like(pooled))
    assert x.grad.tolist() == [[[0, 0, 0, 1]]]


def test_a_pools_gradient_that_is_handed_to_another_activation_takes_that_mask(device):
    x = ft.tensor([[[1.0, 2, 3, 4]]], device=device, requires_grad=True)
    between = x.relu()
    (spread,) = ft.autograd.grad(F.max_pool1d(between, 2).sum(), between)
    assert ft.autograd.grad((x - 3).relu(), x, spread)[0].tolist() == [[[0, 0, 0, 1]]]
