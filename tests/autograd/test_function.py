import weakref

import numpy as np
import pytest

import faltung as ft
from faltung.autograd import Function, GradcheckError, grad, gradcheck, gradgradcheck
from faltung.autograd.function import once_differentiable
from support import check_op, sample


def variable(*shape):
    return ft.randn(*shape, dtype=ft.float64, requires_grad=True)


def function(forward, backward):
    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Custom", (Function,), members).apply


class ScaledProduct(Function):
    @staticmethod
    def forward(ctx, a, scale, b):
        ctx.save_for_backward(a, b, None)
        ctx.scale = scale
        return a * b * scale

    @staticmethod
    def backward(ctx, g):
        a, b, _ = ctx.saved_tensors
        return g * b * ctx.scale, None, g * a * ctx.scale


class Exp(Function):
    @staticmethod
    def forward(x, rate=2):
        return (x * rate).exp()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)
        ctx.rate = inputs[1]

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0] * ctx.rate, None


class ReluInPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        return x.relu_()

    @staticmethod
    def backward(ctx, g):
        return g * (ctx.saved_tensors[0] > 0)


def test_saved_inputs_give_two_derivatives_with_broadcasting(device):
    check_op(
        lambda a, b: ScaledProduct.apply(a, 3, b),
        lambda a, b: 3 * a * b,
        sample(2, 3),
        sample(3),
        device=device,
        order=2,
    )


def test_a_saved_output_gives_two_derivatives(device):
    check_op(Exp.apply, lambda x: np.exp(2 * x), sample(4, low=-1, high=0), device=device, order=2)


def test_a_dirty_input_takes_on_the_new_history(device):
    def op(x):
        y = x * 2
        ReluInPlace.apply(y[1:])
        whole = x * 3
        assert ReluInPlace.apply(whole) is whole
        return y, whole

    check_op(
        op,
        lambda x: (np.r_[2 * x[0], np.maximum(2 * x[1:], 0)], np.maximum(3 * x, 0)),
        sample(9),
        device=device,
    )


@pytest.mark.parametrize("forward", [lambda ctx, x: x, lambda ctx, x: x.view_as(x)])
def test_an_output_that_is_the_input_gets_its_own_gradient_and_memory(forward):
    x = ft.ones(2, requires_grad=True)
    y = function(forward, lambda ctx, g: -g)(x)
    y.mul_(2).sum().backward()
    assert (x.tolist(), x.grad.tolist()) == ([1, 1], [-2, -2])


@pytest.mark.parametrize(("materialize", "unused"), [(True, [0]), (False, None)])
def test_backward_gets_a_gradient_for_every_output(materialize, unused):
    def forward(ctx, x, constant):
        assert ctx.needs_input_grad == (True, False)
        assert not ft.is_grad_enabled()
        marked = x * 4
        ctx.mark_non_differentiable(marked)
        ctx.set_materialize_grads(materialize)
        return x * 2, x * 3, marked, x.long(), "text"

    def backward(ctx, *grads):
        assert [g if g is None else g.tolist() for g in grads] == [
            [1],
            unused,
            unused,
            unused,
            None,
        ]
        return grads[0] * 2, None

    x = ft.ones(1, requires_grad=True)
    *tensors, text = function(forward, backward)(x, ft.ones(1))
    assert ([y.requires_grad for y in tensors], text) == ([True, True, False, False], "text")
    assert grad(tensors[0], x)[0].item() == 2


def test_nothing_is_recorded_without_need():
    assert Exp.apply(ft.ones(1)).grad_fn is None
    with ft.no_grad():
        assert not Exp.apply(variable(1)).requires_grad
    assert Exp.apply(variable(1), rate=1).grad_fn.name() == "ExpBackward0"


def test_a_backward_pass_can_run_inside_another():
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    def backward(ctx, g):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with ft.enable_grad():
            x.sin().backward(g)
        return x.grad

    check_op(function(forward, backward), np.sin, sample(3))


def test_the_context_is_freed_with_the_output_even_if_it_holds_it():
    contexts = []

    def forward(ctx, x):
        contexts.append(weakref.ref(ctx))
        ctx.result = x.exp()
        ctx.save_for_backward(x, ctx.result)
        return ctx.result

    y = function(forward, None)(variable(2))
    assert contexts[0]() is not None
    del y
    assert contexts[0]() is None


def test_a_changed_saved_tensor_is_refused():
    y = Exp.apply(variable(1))
    y.detach().zero_()
    with pytest.raises(RuntimeError, match="changed in place"):
        y.backward()


@pytest.mark.parametrize(
    ("backward", "error", "message"),
    [
        (lambda ctx, g: (g, g), RuntimeError, "2 gradients"),
        (lambda ctx, g: g[:2], RuntimeError, "shape"),
        (lambda ctx, g: 1.0, TypeError, "Tensor"),
        (lambda ctx, g: {}["mine"], KeyError, "mine"),
    ],
)
def test_a_faulty_backward_is_reported(backward, error, message):
    with pytest.raises(error, match=message):
        function(lambda ctx, x: x * 1, backward)(variable(3)).sum().backward()


def test_once_differentiable_refuses_create_graph():
    x = variable(1)
    op = function(lambda ctx, x: x * 2, once_differentiable(lambda ctx, g: g * 2))
    assert grad(op(x), x)[0].item() == 2
    with pytest.raises(RuntimeError, match="once_differentiable"):
        grad(op(x), x, create_graph=True)


def test_gradcheck_passes_right_gradients_and_restores_its_inputs(device):
    a, b = variable(2, 3).to(device).t().detach().requires_grad_(), variable(2).to(device)
    before = a.tolist()
    assert gradcheck(ScaledProduct.apply, (a, 2, b))
    assert gradgradcheck(ScaledProduct.apply, (a, 2, b))
    assert gradcheck(lambda x: (x.max(0), x)[0], a)
    assert gradcheck(lambda x: x, a)
    assert (a.tolist(), a.grad) == (before, None)


def test_gradcheck_finds_a_wrong_first_or_second_derivative():
    wrong = function(lambda ctx, x: x * 2, lambda ctx, g: g * 2.01)
    with pytest.raises(GradcheckError, match="3 of 9"):
        gradcheck(wrong, variable(3))
    assert not gradcheck(wrong, variable(3), raise_exception=False)

    def forward(ctx, x):
        ctx.slope = 2 * x
        return x * x

    frozen_slope = function(forward, lambda ctx, g: g * ctx.slope)
    assert gradcheck(frozen_slope, variable(3))
    assert not gradgradcheck(frozen_slope, variable(3), raise_exception=False)
    with pytest.raises(AssertionError, match="wrong gradient"):
        check_op(frozen_slope, np.square, sample(3), order=2)


def test_the_suites_own_check_finds_one_wrong_element_among_many():
    def backward(ctx, g):
        return ft.cat([g[:-1], g[-1:] * 0])

    with pytest.raises(AssertionError, match="wrong gradient"):
        check_op(function(lambda ctx, x: x * 1, backward), np.copy, sample(100_000))


def test_gradcheck_warns_of_float32():
    with pytest.warns(UserWarning, match="float64"):
        gradcheck(ft.exp, ft.ones(1, requires_grad=True), raise_exception=False)
