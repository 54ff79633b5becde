"""A checkpoint gives the gradients of the plain call, and keeps only its arguments."""

import weakref
from contextlib import nullcontext

import numpy as np
import pytest

import faltung as ft
from faltung import nn
from faltung.utils.checkpoint import checkpoint, checkpoint_sequential
from support import assert_close, assert_equal


def plain(function, *args, **kwargs):
    return function(*args, **kwargs)


def block(*extra):
    return nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), *extra, nn.Tanh())


def pictures(requires_grad=True):
    return ft.randn(2, 3, 5, 5, requires_grad=requires_grad)


def assert_same_with_checkpoints(scene, compare=assert_close):
    """`scene(call)` returns tensors, and calls what it would checkpoint through `call`."""
    results = []
    for call in checkpoint, plain:
        ft.manual_seed(0)
        results.append(scene(call))
    assert results[1]
    for got, wanted in zip(*results, strict=True):
        assert (got is None) == (wanted is None)
        if wanted is not None:
            compare(got, wanted)


@pytest.mark.parametrize("input_needs_grad", [True, False])
@pytest.mark.parametrize("context", [nullcontext(), ft.autocast("cpu")], ids=["full", "autocast"])
def test_the_bits_and_the_random_numbers_are_those_of_the_plain_call(input_needs_grad, context):
    def scene(call):
        model, x = block(nn.BatchNorm2d(3), nn.Dropout()), pictures(input_needs_grad)
        with context:
            y = call(model, x).float()
        (y * ft.rand_like(y)).sum().backward()
        return [y, x.grad, ft.rand(3), *(p.grad for p in model.parameters())]

    assert_same_with_checkpoints(scene, assert_equal)


def test_on_each_device(device):
    def scene(call):
        x = ft.ones(8, device=device, requires_grad=True)
        return ft.autograd.grad(call(nn.Dropout(), x).sum(), x)

    assert_same_with_checkpoints(scene, assert_equal)


def test_what_the_function_computed_is_freed():
    def is_kept(call):
        memory = []

        def function(x):
            factors = np.ones(4, np.float32)
            memory.append(weakref.ref(factors))
            return x * ft.from_numpy(factors)

        y = call(function, ft.ones(4, requires_grad=True))
        return y.requires_grad and memory[0]() is not None

    assert is_kept(plain)
    assert not is_kept(checkpoint)


def test_the_backward_pass_frees_the_arguments():
    factors = np.ones(4, np.float32)
    memory = weakref.ref(factors)
    y = checkpoint(ft.mul, ft.ones(4, requires_grad=True), ft.from_numpy(factors))
    del factors
    assert memory() is not None
    y.sum().backward()
    assert memory() is None


@pytest.mark.parametrize("way", ["backward", "inputs", "grad"])
def test_shared_captured_and_nested(way):
    def scene(call):
        first, shared, x = block(), block(), pictures()
        captured = call(first, x)
        y = call(lambda x: call(shared, shared(x)) * captured, shared(x))
        loss = (call(shared, y) + captured).square().sum()
        chosen = [first[0].bias, shared[0].weight]
        if way == "grad":
            grads = ft.autograd.grad(loss, [*chosen, captured, y])
        else:
            loss.backward(inputs=chosen if way == "inputs" else None)
            grads = ()
        return [*grads, x.grad, *(p.grad for p in [*first.parameters(), *shared.parameters()])]

    assert_same_with_checkpoints(scene)


def test_grad_leaves_the_rest_of_the_graph_for_another_pass():
    def scene(call):
        model = block()
        y = call(model, pictures())
        y.backward(ft.autograd.grad(y.square().sum(), y))
        return [model[0].weight.grad]

    assert_same_with_checkpoints(scene)


def test_nested_arguments_and_results():
    def function(pair, *, scale, text):
        a, b = pair
        return {"sum": a + b * scale, "same": a, "rest": [b.argmax(), b.detach(), text, b * 2]}

    def scene(call):
        a, b = pictures(), pictures()
        pair = [a, b]
        result = call(function, pair, scale=a, text="t")
        pair.append(a)
        assert result["same"] is a
        assert (result["rest"][1].requires_grad, result["rest"][2]) == (False, "t")
        return ft.autograd.grad((result["sum"] * result["same"]).sum(), [a, b])

    assert_same_with_checkpoints(scene)


def test_a_tensor_that_leaves_through_a_hook_has_its_history():
    def scene(call):
        model, x, seen = block(), pictures(), []
        model[0].register_forward_hook(lambda layer, input, output: seen.append(output))
        (call(model, x).sum() + seen[0].square().sum()).backward()
        return [x.grad, model[0].weight.grad]

    assert_same_with_checkpoints(scene)


class Checkpointed(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call, self.inner = call, block(nn.Dropout())

    def forward(self, x):
        return self.call(self.inner, x)


def test_compiled_frozen_and_by_the_torch7_methods():
    def scene(call):
        model, x = Checkpointed(call), pictures(False)
        ft.compile(model)(x).square().sum().backward()
        grad_input = model.backward(x, model.update_output(x).detach())
        return [grad_input, ft.freeze(model.eval(), x)(x), *(p.grad for p in model.parameters())]

    assert_same_with_checkpoints(scene)


@pytest.mark.parametrize(("segments", "calls"), [(1, 7), (2, 10), (3, 11), (7, 13)])
def test_all_segments_but_the_last_run_twice(segments, calls):
    model, x, seen = nn.Sequential(*(block() for _ in range(7))), pictures(), []
    expected = ft.autograd.grad(model(x).sum(), x)[0]
    for layer in model:
        layer.register_forward_hook(lambda *_: seen.append(None))
    checkpoint_sequential(model, segments, x).sum().backward()
    assert len(seen) == calls
    assert_equal(x.grad, expected)


def test_the_options():
    x, modes = ft.ones(100, requires_grad=True), []

    def function(x):
        modes.append(ft.is_autocast_enabled("cpu"))
        return nn.functional.dropout(x)

    contexts = nullcontext(), ft.autocast("cpu")
    y = checkpoint(function, x, preserve_rng_state=False, context_fn=lambda: contexts)
    y.sum().backward()
    assert modes == [False, True]
    assert not x.grad.equal(y)
    assert not checkpoint(ft.exp, x.detach()).requires_grad


def test_what_cannot_be_computed_again_is_refused():
    with pytest.raises(RuntimeError, match="changed in place"):
        checkpoint(lambda x: x.relu_().exp(), pictures() * 2)
    x = pictures() * 2
    y = checkpoint(ft.exp, x)
    x += 1
    with pytest.raises(RuntimeError, match="changed in place"):
        y.sum().backward()
    lengths = [1, 2]
    with pytest.raises(RuntimeError, match="when computed again"):
        checkpoint(lambda x: x[: lengths.pop()], x).sum().backward()
    with pytest.raises(NotImplementedError, match="create_graph"):
        ft.autograd.grad(checkpoint(ft.exp, x).sum(), x, create_graph=True)
    with pytest.raises(ValueError, match="cannot split 2 layers into 3 segments"):
        checkpoint_sequential(block(), 3, x)
