"""A leaf stays itself when it is frozen and thawed, and results may be written as in PyTorch."""

import pytest

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from support import assert_close, sample


def by_method(w, needs_grad):
    w.requires_grad_(needs_grad)


def by_attribute(w, needs_grad):
    w.requires_grad = needs_grad


@pytest.fixture(params=[by_method, by_attribute])
def switch(request):
    return request.param


def leaf():
    return ft.ones(2, requires_grad=True)


def test_hooks_survive_freezing_and_thawing_in_order_until_removed(switch):
    w = leaf()
    first = w.register_hook(lambda grad: grad + 1)
    for needs_grad in False, True, True, False, True:
        switch(w, needs_grad)
    w.register_hook(lambda grad: grad * 10)
    w.sum().backward()
    assert w.grad.tolist() == [20, 20]
    first.remove()
    w.sum().backward()
    assert w.grad.tolist() == [30, 30]


def test_a_hook_can_be_removed_while_its_leaf_is_frozen(switch):
    w = leaf()
    handle = w.register_hook(lambda grad: grad * 0)
    switch(w, False), handle.remove(), switch(w, True)
    w.sum().backward()
    assert w.grad.tolist() == [1, 1]


def test_a_pruning_mask_survives_freezing_its_layer_and_changing_its_dtype():
    layer, mask = nn.Linear(2, 1), ft.tensor([[1.0, 0.0]])
    layer.weight.register_hook(lambda grad: grad * mask)
    layer.requires_grad_(False).double().requires_grad_(True)
    layer(ft.ones(1, 2).double()).sum().backward()
    assert layer.weight.grad.tolist() == [[1, 0]]


def test_a_leaf_frozen_before_backward_gets_no_gradient(switch):
    a, b = leaf(), leaf()
    loss = (a * b).sum()
    switch(b, False)
    loss.backward()
    assert a.grad.tolist() == [1, 1]
    assert b.grad is None


def test_a_frozen_leaf_keeps_the_gradient_that_it_had(switch):
    w = leaf()
    loss = (w * 2).sum()
    loss.backward(retain_graph=True)
    switch(w, False)
    loss.backward()
    assert w.grad.tolist() == [2, 2]


def test_a_leaf_frozen_by_a_hook_in_mid_pass_gets_no_gradient():
    w = leaf()
    y = w * 2
    y.register_hook(lambda grad: by_method(w, False))
    y.sum().backward()
    assert w.grad is None


def test_a_layer_frozen_before_backward_passes_the_gradient_on_and_takes_no_step():
    model, x = nn.Sequential(nn.Conv1d(1, 2, 1), nn.Conv1d(2, 1, 1)), ft.randn(3, 1, 4)
    (expected,) = ft.autograd.grad(model(x).sum(), model[0].weight)
    loss, before = model(x).sum(), model[1].weight.tolist()
    model[1].requires_grad_(False)
    loss.backward()
    ft.optim.SGD(model.parameters(), lr=1).step()
    assert_close(model[0].weight.grad, expected)
    assert model[1].weight.tolist() == before


def test_a_leaf_thawed_again_is_the_one_that_an_older_graph_knows(switch):
    w, seen = leaf(), []
    older = (w * 2).sum()
    switch(w, False), switch(w, True)
    w.register_hook(lambda grad: seen.append(grad.tolist()))
    loss = older + (w * 3).sum()
    assert ft.autograd.grad(loss, w, retain_graph=True)[0].tolist() == [5, 5]
    loss.backward(inputs=[w])
    assert w.grad.tolist() == [5, 5]
    assert seen == [[5, 5]] * 2


def test_a_use_while_frozen_gives_no_gradient_after_thawing(switch):
    a, b = leaf(), leaf()
    switch(b, False)
    loss = (a * b).sum()
    assert not (b * 2).requires_grad
    switch(b, True)
    (loss + 3 * b.sum()).backward()
    assert b.grad.tolist() == [3, 3]


def test_a_frozen_leaf_acts_as_one_that_never_needed_a_gradient(switch):
    w = leaf()
    loss = (w * 2).sum()
    switch(w, False)
    assert (w.requires_grad, w.is_leaf, w.grad_fn) == (False, True, None)
    assert w.add_(1).numpy().tolist() == [2, 2]
    for misuse in lambda: ft.autograd.grad(loss, w), lambda: w.register_hook(print):
        with pytest.raises(RuntimeError, match="grad"):
            misuse()


def test_a_frozen_leaf_can_be_given_a_history(switch):
    w, other = leaf(), leaf()
    switch(w, False)
    w.add_(other * 2).sum().backward()
    assert not w.is_leaf
    assert other.grad.tolist() == [2, 2]


def test_a_write_to_part_of_relu6s_result():
    x = ft.ones(2, 2, requires_grad=True)
    y = F.relu6(x)
    y[:, 0] = 0
    y.sum().backward()
    assert x.grad.tolist() == [[0, 1], [0, 1]]


# PyTorch's gradients of these do not read the result.
WRITABLE = {
    **{f.__name__: f for f in [F.relu6, F.hardtanh, F.leaky_relu, F.elu, F.selu, F.gelu, F.silu]},
    **{f.__name__: f for f in [F.mish, F.hardswish, F.hardsigmoid, F.softplus, F.logsigmoid]},
    "ReLU6": nn.ReLU6(),
    "relu6 in place": lambda x: F.relu6(x * 1, inplace=True),
    "hardtanh in place": lambda x: F.hardtanh(x * 1, inplace=True),
    "clamp": lambda x: x.clamp(-1, 2),
    "clamp_min": lambda x: x.clamp(min=0),
    "abs": lambda x: x.abs(),
    "square": lambda x: x.square(),
    "quotient": lambda x: x / (x.square() + 1),
    "glu": lambda x: F.glu(x, 1),
    "max_pool2d": lambda x: F.max_pool2d(x, 2),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "relu6 of a batch norm": lambda x: F.relu6(4 * F.batch_norm(x, None, None, training=True)),
    "relu6 fused with a batch norm": lambda x: F.relu6(F.batch_norm(x, None, None, training=True)),
    "group_norm": lambda x: F.group_norm(x, 2),
}


def gradient_without_channel_0(op, writes):
    x = ft.tensor(sample(2, 4, 4, 4, low=-8, high=8), requires_grad=True)
    y = op(x)
    weights = ft.tensor(sample(*y.shape, seed=1))
    (y if writes else weights)[:, 0] = 0
    return ft.autograd.grad((y * weights).sum(), x)[0]


@pytest.mark.parametrize("name", WRITABLE)
def test_a_write_to_part_of_a_result_ends_the_gradient_of_that_part(name):
    assert_close(*(gradient_without_channel_0(WRITABLE[name], writes) for writes in (True, False)))


@pytest.mark.parametrize("op", [ft.sigmoid, ft.tanh, ft.exp, lambda x: x.softmax(1)])
def test_a_recorded_write_spares_a_result_that_the_gradient_reads(op):
    assert_close(*(gradient_without_channel_0(op, writes) for writes in (True, False)))
