"""Losses against NumPy."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from support import arrays, as_tensor, assert_close, assert_equal, check_op, floats, sample, shapes
from support.layers import log_softmax, per_channel

REDUCE = {"mean": np.mean, "sum": np.sum, "none": np.asarray}
reductions = st.sampled_from(list(REDUCE))
nonempty = shapes(min_side=1, large=False)


@st.composite
def scores(draw):
    """Scores `(N, C, ...)`, and a weight for each class or None."""
    dtype, classes = draw(floats), draw(st.sampled_from([3, 1, 2, 10, 17, 100]))
    sizes = draw(st.sampled_from([(), (), (5,), (4, 9)]))
    x = draw(arrays((draw(st.sampled_from([4, 1, 37])), classes, *sizes), dtype, -6, 6))
    return x, draw(st.none() | arrays((classes,), dtype, 0.5, 2))


def class_loss(logs, target, weight, ignored, reduction, smoothing=0):
    classes, counts = logs.shape[1], target != ignored
    weight = np.ones(classes) if weight is None else weight.astype(float)
    target = np.where(counts, target, 0)
    odds = np.moveaxis(np.eye(classes)[target], -1, 1) * (1 - smoothing) + smoothing / classes
    losses = -(odds * logs * per_channel(weight, logs.ndim)).sum(1) * counts
    if reduction == "mean":
        return losses.sum() / (weight[target] * counts).sum()
    return REDUCE[reduction](losses)


@given(scores(), reductions, st.sampled_from([0, 0.2]), st.sampled_from([-100, 1, 255]), st.data())
def test_losses_on_class_indices(isa, device, case, reduction, smoothing, ignored, data):
    x, weight = case
    target = data.draw(arrays((len(x), *x.shape[2:]), np.int64, 0, x.shape[1] - 1))
    target[sample(*target.shape, dtype=np.bool_)] = ignored
    target.flat[0] = 0
    options = {"ignore_index": ignored, "reduction": reduction}
    options["weight"] = None if weight is None else as_tensor(weight, device)
    check_op(
        nn.CrossEntropyLoss(label_smoothing=smoothing, **options),
        lambda x, t: class_loss(log_softmax(x, 1), t, weight, ignored, reduction, smoothing),
        x,
        target,
        device=device,
    )
    check_op(
        nn.NLLLoss(**options),
        lambda x, t: class_loss(x, t, weight, ignored, reduction),
        x,
        target,
        device=device,
    )


@given(scores(), reductions, st.sampled_from([0, 0.2]))
def test_cross_entropy_on_probabilities(device, case, reduction, smoothing):
    x, weight = case

    def expected(x, odds, weight):
        odds = odds * (1 - smoothing) + smoothing / x.shape[1]
        factor = 1 if weight is None else per_channel(weight, x.ndim)
        return REDUCE[reduction](-(odds * factor * log_softmax(x, 1)).sum(1))

    def loss(*tensors):
        return F.cross_entropy(*tensors, reduction=reduction, label_smoothing=smoothing)

    odds = sample(*x.shape, dtype=x.dtype, low=0, high=1)
    check_op(loss, expected, x, odds, weight, device=device)


def test_cross_entropy_of_one_sample_none_or_only_ignored_ones(device):
    x = ft.tensor([0.0, math.log(3)], device=device, requires_grad=True)
    assert_close(F.cross_entropy(x, ft.tensor(1, device=device)), np.log(4 / 3))
    ignored = ft.tensor([-100], device=device)
    assert F.cross_entropy(x[None][:0], ignored[:0]).isnan()
    assert F.cross_entropy(x[None][:0], ignored[:0], reduction="sum").item() == 0
    loss = F.cross_entropy(x[None], ignored)
    loss.backward()
    assert loss.isnan()
    assert_equal(x.grad, [0, 0])


def test_cross_entropy_takes_huge_and_masked_scores(isa, device):
    x = ft.tensor([[1e4, -1e4, 0], [0, 0, -math.inf]], device=device, requires_grad=True)
    losses = F.cross_entropy(x, ft.tensor([1, 0], device=device), reduction="none")
    losses.sum().backward()
    assert_close(losses[0], 2e4)
    assert_close(losses[1], np.log(2))
    assert_close(x.grad, [[1, -1, 0], [-0.5, 0.5, 0]])


def huber(error, delta):
    return np.where(abs(error) < delta, error**2 / 2, delta * (abs(error) - delta / 2))


@pytest.mark.parametrize(
    ("kind", "options", "formula"),
    [
        (nn.MSELoss, {}, np.square),
        (nn.L1Loss, {}, np.abs),
        (nn.HuberLoss, {"delta": 1.5}, lambda error: huber(error, 1.5)),
        (nn.SmoothL1Loss, {"beta": 0.5}, lambda error: huber(error, 0.5) / 0.5),
        (nn.SmoothL1Loss, {"beta": 0}, np.abs),
    ],
)
@given(arrays(nonempty), reductions)
def test_regression_losses(device, kind, options, formula, x, reduction):
    target = sample(*x.shape, dtype=x.dtype, seed=2**20)
    loss = kind(reduction=reduction, **options)
    check_op(loss, lambda x, y: REDUCE[reduction](formula(x - y)), x, target, device=device)


def test_huber_has_a_second_derivative(device):
    loss, x, target = nn.HuberLoss("none", 1.5), sample(30), sample(30, seed=1)
    check_op(loss, lambda x, y: huber(x - y, 1.5), x, target, device=device, order=2)


def test_huber_has_the_right_slope_at_its_joints():
    x = ft.tensor([-1.0, 0.0, 1.0], requires_grad=True)
    F.huber_loss(x, ft.zeros(3), reduction="sum").backward()
    assert_equal(x.grad, [-1, 0, 1])


def test_a_target_that_broadcasts_is_warned_of():
    with pytest.warns(UserWarning, match=r"broadcast to \(3, 3\)"):
        F.mse_loss(ft.zeros(3, 1), ft.zeros(3))


@given(arrays(nonempty, low=0.05, high=0.95), reductions)
def test_binary_cross_entropy(device, x, reduction):
    target, weight = (sample(*x.shape, dtype=x.dtype, low=0.1, high=0.9, seed=s) for s in (1, 2))

    def expected(p, y, positive=1):
        return REDUCE[reduction](-weight * (positive * y * np.log(p) + (1 - y) * np.log1p(-p)))

    options = {"weight": as_tensor(weight, device), "reduction": reduction}
    check_op(nn.BCELoss(**options), expected, x, target, device=device)
    check_op(
        nn.BCEWithLogitsLoss(pos_weight=ft.tensor(3.0, device=device), **options),
        lambda x, y: expected(1 / (1 + np.exp(-x)), y, 3),
        np.asarray(x * 8 - 4),
        target,
        device=device,
    )


def test_binary_cross_entropy_stays_finite_at_the_extremes(device):
    target = ft.tensor([0.0, 1, 1, 0], device=device)
    p = ft.tensor([0.0, 1, 0, 1], device=device, requires_grad=True)
    logits = ft.tensor([-1e4, 1e4, -1e4, 0], device=device, requires_grad=True)
    plain = F.binary_cross_entropy(p, target, reduction="none")
    from_logits = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
    (plain + from_logits).sum().backward()
    assert_equal(plain, [0, 0, 100, 100])
    assert_close(p.grad, [0, 0, -1e12, 1e12])
    assert_close(from_logits, [0, 0, 1e4, np.log(2)], 1e-7)
    assert_close(logits.grad, [0, 0, -1, 0.5])


def test_kl_divergence(device):
    logs, odds = log_softmax(sample(4, 5), 1), np.exp(log_softmax(sample(4, 5, seed=1), 1))
    loss = nn.KLDivLoss(reduction="batchmean")
    check_op(loss, lambda x, p: (p * (np.log(p) - x)).sum() / 4, logs, odds, device=device)
    loss = nn.KLDivLoss(log_target=True)
    check_op(loss, lambda x, t: (np.exp(t) * (t - x)).mean(), logs, np.log(odds), device=device)
    assert F.kl_div(ft.tensor([-1.0, -2.0]), ft.tensor([0.0, 1.0]), reduction="sum").item() == 2


def test_the_older_arguments_choose_the_reduction():
    x, y = ft.tensor([1.0, 3.0]), ft.zeros(2)
    assert F.l1_loss(x, y, size_average=False).item() == 4
    assert nn.L1Loss(reduce=False)(x, y).tolist() == [1, 3]
