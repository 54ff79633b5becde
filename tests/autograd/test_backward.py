import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import faltung as ft
from faltung.autograd import grad


def leaf(*values, device="cpu"):
    return ft.tensor(values, dtype=ft.float32, device=device, requires_grad=True)


def test_gradients_add_up_over_paths_and_passes(device):
    x = leaf(1, 2, device=device)
    (x * x + x).sum().backward()
    first = x.grad
    (x * 2).backward(ft.tensor([10.0, 100.0], device=device))
    assert x.grad is first
    assert x.grad.tolist() == [23, 205]


def test_leaves_never_share_a_gradient_or_take_the_callers():
    a, b, seed = leaf(1, 2), leaf(3, 4), ft.ones(2)
    (a + b).backward(seed)
    a.grad.mul_(5)
    assert b.grad.tolist() == seed.tolist() == [1, 1]
    b.grad = None
    b.sum().backward()
    assert b.grad.add_(ft.arange(2.0)).tolist() == [1, 2]


def test_grad_can_be_assigned_updated_and_deleted():
    x, buffer = leaf(1, 2), ft.zeros(2)
    x.grad = buffer
    x.grad += 1
    x.sum().backward()
    assert x.grad is buffer
    assert buffer.tolist() == [2, 2]
    with pytest.raises(ValueError, match="shape"):
        x.grad = ft.zeros(3)
    del x.grad
    assert x.grad is None


def test_only_leaves_and_retained_tensors_collect_gradients():
    x, constant = leaf(3), ft.ones(1)
    passing, kept = x * constant, x * 2
    kept.retain_grad()
    (passing * kept).backward()
    assert (passing.grad, constant.grad, kept.grad.item(), x.grad.item()) == (None, None, 3, 12)
    assert (x.is_leaf, x.grad_fn, kept.is_leaf, kept.grad_fn.name()) == (
        True,
        None,
        False,
        "MulBackward0",
    )


def test_backward_can_be_limited_to_some_inputs_and_start_from_several_outputs():
    a, b = leaf(2), leaf(3)
    ft.autograd.backward([a * b, a * a], inputs=[a])
    assert (a.grad.item(), b.grad) == (7, None)


def test_grad_returns_gradients_without_storing_them():
    x, unused = leaf(3), leaf(1)
    middle = x * 2
    y = middle * middle
    assert [g.item() for g in grad(y, [x, middle], retain_graph=True)] == [24, 12]
    assert grad(y, unused, retain_graph=True, allow_unused=True) == (None,)
    assert grad(y, unused, retain_graph=True, materialize_grads=True)[0].tolist() == [0]
    with pytest.raises(RuntimeError, match="allow_unused"):
        grad(y, unused)
    assert x.grad is None


def test_a_graph_serves_again_only_if_retained():
    x = leaf(3)
    y = x * x
    y.backward(retain_graph=True)
    y.backward()
    with pytest.raises(RuntimeError, match="retain_graph"):
        y.backward()
    assert x.grad.item() == 12


def test_create_graph_gives_derivatives_of_any_order(device):
    x = leaf(2, device=device)
    y, derivatives = x**4, []
    for _ in range(4):
        (y,) = grad(y, x, create_graph=True)
        derivatives.append(y.item())
    assert derivatives == [32, 48, 48, 24]


def test_a_missing_second_derivative_is_refused_not_zero():
    x = leaf(2, 3)
    with pytest.raises((RuntimeError, NotImplementedError), match="create_graph"):
        grad(grad(x.prod(), x, create_graph=True)[0].sum(), x)


def test_misuse_is_a_runtime_error():
    with pytest.raises(RuntimeError, match="does not require a gradient"):
        ft.ones(()).backward()
    with pytest.raises(RuntimeError, match="explicit gradient"):
        (leaf(1, 2) * 2).backward()
    with pytest.raises(RuntimeError, match="leaf"):
        (leaf(1) * 2).requires_grad_(False)


def test_a_long_chain_is_walked_and_freed_without_recursion():
    x = y = leaf(0)
    for _ in range(200_000):
        y = y + 1
    y.backward()
    del y
    assert x.grad.item() == 1


def test_saved_values_are_freed_by_backward_or_with_the_graph():
    for finish in (ft.Tensor.backward, None):
        array = np.ones(1, np.float32)
        alive, y = weakref.ref(array), (leaf(2) * ft.from_numpy(array)).exp()
        del array
        assert alive() is not None
        if finish:
            finish(y)
        else:
            del y
        assert alive() is None


def test_hooks_see_and_replace_gradients_in_order_until_removed():
    x, seen = leaf(1), []
    x.register_hook(lambda g: seen.append(g.item()))
    handle = x.register_hook(lambda g: g * 10)
    y = x * 2
    y.register_hook(lambda g: g + 1)
    y.backward(retain_graph=True)
    handle.remove()
    y.backward()
    assert (seen, x.grad.item()) == ([4, 4], 44)


def test_an_error_in_a_hook_reaches_the_caller_as_it_is():
    x = leaf(1)
    x.register_hook(lambda g: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        x.backward()
    assert ft.is_grad_enabled()


def test_a_hook_that_changes_its_gradient_in_place_spoils_no_other():
    a, b = leaf(1), leaf(1)
    left, right = a * 1, b * 1
    for branch in (left, right):
        branch.register_hook(lambda g: g.mul_(2))
    ((left + right) * 3).backward()
    assert (a.grad.item(), b.grad.item()) == (6, 6)


def test_data_bypasses_autograd_and_can_be_replaced():
    x = leaf(1, 2)
    x.data -= 1
    x.data.mul_(3)
    assert (x.tolist(), x.is_leaf) == ([0, 3], True)
    x.data = ft.ones(3, dtype=ft.float64)
    x.sum().backward()
    assert (x.grad.tolist(), x.grad.dtype) == ([1, 1, 1], ft.float64)


@pytest.mark.parametrize(
    "mode", [ft.no_grad, ft.inference_mode, lambda: ft.set_grad_enabled(False)]
)
def test_modes_work_as_contexts_and_decorators(mode):
    x = leaf(1)
    with mode():
        assert not (x * 2).requires_grad
        with ft.enable_grad():
            assert (x * 2).requires_grad
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(ft.is_grad_enabled).result()
    double = mode()(lambda x: x * 2)
    assert ft.is_grad_enabled()
    assert not double(x).requires_grad
    with pytest.raises(TypeError), mode():
        double(None)
    assert ft.is_grad_enabled()


def test_a_decorated_generator_keeps_the_mode_to_itself():
    @ft.no_grad
    def modes():
        try:
            yield (yield ft.is_grad_enabled())
        except KeyError:
            yield ft.is_grad_enabled()

    generator = modes()
    assert (next(generator), ft.is_grad_enabled()) == (False, True)
    assert (generator.send("echo"), generator.throw(KeyError())) == ("echo", False)
    assert list(generator) == []


def test_set_grad_enabled_acts_at_once_when_called():
    ft.set_grad_enabled(False)
    disabled = not ft.is_grad_enabled()
    ft.set_grad_enabled(True)
    assert disabled
