"""Learning-rate schedules against their formulas."""

import copy
import math

import pytest

import faltung as ft
from faltung import nn, optim
from faltung.optim import lr_scheduler as schedules


def wave(share):
    return (1 + math.cos(math.pi * share)) / 2


def warm_up_then_decay(optimizer):
    parts = [schedules.LinearLR(optimizer, 0.25, 1, 3), schedules.ExponentialLR(optimizer, 0.5)]
    return schedules.SequentialLR(optimizer, parts, [3])


CASES = [
    (lambda o: schedules.StepLR(o, 3, 0.5), lambda t: 0.5 ** (t // 3)),
    (lambda o: schedules.MultiStepLR(o, [7, 2, 7]), lambda t: 0.1 ** ((t >= 2) + 2 * (t >= 7))),
    (lambda o: schedules.ExponentialLR(o, 0.9), lambda t: 0.9**t),
    (lambda o: schedules.LambdaLR(o, lambda t: 1 / (1 + t)), lambda t: 1 / (1 + t)),
    (lambda o: schedules.ConstantLR(o, 0.5, 6), lambda t: 0.5 if t < 6 else 1),
    (lambda o: schedules.LinearLR(o, 0.2, 0.8, 6), lambda t: min(0.2 + 0.1 * t, 0.8)),
    (lambda o: schedules.CosineAnnealingLR(o, 4, 0.1), lambda t: 0.1 + 0.9 * wave(t / 4)),
    (lambda o: schedules.CosineAnnealingWarmRestarts(o, 4), lambda t: wave(t % 4 / 4)),
    (
        lambda o: schedules.CosineAnnealingWarmRestarts(o, 3, 3),
        lambda t: wave(t / 3 if t < 3 else (t - 3) / 9),
    ),
    (
        lambda o: schedules.OneCycleLR(o, 2, 12, pct_start=0.25, div_factor=2, final_div_factor=5),
        lambda t: 2 - wave(t / 2) if t <= 2 else 0.2 + 1.8 * wave((t - 2) / 9),
    ),
    (warm_up_then_decay, lambda t: 0.25 * (1 + t) if t < 3 else 0.5 ** (t - 3)),
]


def new_optimizer(kind=optim.SGD):
    return kind([nn.Parameter(ft.ones(1))], lr=1)


@pytest.mark.parametrize(("make", "formula"), CASES)
def test_rates_follow_the_formula_across_a_resume(make, formula):
    optimizer = new_optimizer()
    scheduler = make(optimizer)
    for epoch in range(12):
        if epoch == 5:
            saved = copy.deepcopy((optimizer.state_dict(), scheduler.state_dict()))
            optimizer = new_optimizer()
            scheduler = make(optimizer)
            optimizer.load_state_dict(saved[0])
            scheduler.load_state_dict(saved[1])
        assert optimizer.param_groups[0]["lr"] == pytest.approx(formula(epoch))
        assert scheduler.get_last_lr() == [optimizer.param_groups[0]["lr"]]
        scheduler.step()


@pytest.mark.parametrize(("make", "formula"), CASES[:-1])
def test_a_schedule_steps_to_a_given_epoch_and_on_from_there(make, formula):
    optimizer = new_optimizer()
    scheduler = make(optimizer)
    for given, epoch in (7, 7), (None, 8), (2, 2), (2, 2), (0, 0), (None, 1), (6, 6):
        scheduler.step(given)
        assert scheduler.last_epoch == epoch
        assert optimizer.param_groups[0]["lr"] == pytest.approx(formula(epoch))


def test_which_other_schedules_take_an_epoch():
    plateau = schedules.ReduceLROnPlateau(new_optimizer())
    plateau.step(1.0, 7)
    assert plateau.last_epoch == 7
    with pytest.raises(NotImplementedError, match="epoch"):
        warm_up_then_decay(new_optimizer()).step(0)


def test_schedules_multiply_and_serve_each_group():
    optimizer = new_optimizer()
    optimizer.add_param_group({"params": [nn.Parameter(ft.ones(1))], "lr": 8})
    both = schedules.ExponentialLR(optimizer, 0.5), schedules.StepLR(optimizer, 2, 0.25)
    for scheduler in both * 2:
        scheduler.step()
    assert [group["lr"] for group in optimizer.param_groups] == [1 / 16, 1 / 2]


def test_one_cycle_moves_momentum_the_other_way_and_ends():
    optimizer, betas = new_optimizer(optim.Adam), []
    scheduler = schedules.OneCycleLR(optimizer, 1, None, 3, 2, 0.5, "linear")
    for _ in range(6):
        betas.append(optimizer.param_groups[0]["betas"][0])
        scheduler.step()
    assert betas == pytest.approx([0.95, 0.9, 0.85, 0.85 + 0.1 / 3, 0.85 + 0.2 / 3, 0.95])
    with pytest.raises(ValueError, match="total_steps is 6"):
        scheduler.step()


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_a_plateau_lowers_the_rate(mode, sign):
    scheduler = schedules.ReduceLROnPlateau(
        new_optimizer(), mode, 0.5, 1, threshold=0.1, threshold_mode="abs", cooldown=1, min_lr=0.2
    )
    rates = []
    for loss in 5, 4, 3.95, math.nan, 4, 4, 4, 1, 4, 4:
        scheduler.step(ft.tensor(sign * loss))
        rates += scheduler.get_last_lr()
    assert rates == [1, 1, 1, 0.5, 0.5, 0.5, 0.25, 0.25, 0.25, 0.2]
