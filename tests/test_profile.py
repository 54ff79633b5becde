"""`profile` lists the kernels that its own thread runs."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import faltung as ft
from faltung import nn
from faltung._core.profile import Profile, Step


def names(times):
    return [step.name for step in times.steps]


def test_it_lists_the_kernels_of_its_block_in_order():
    x = ft.ones(3, 4, requires_grad=True)
    with ft.profile() as times:
        y = (x + 1).tanh().view(12)
    y.exp()
    assert names(times) == ["add on (3, 4)", "tanh on (3, 4)"]
    assert 0 < sum(step.seconds for step in times.steps) <= times.seconds


def test_it_sees_the_backward_pass():
    y, grad = ft.ones(3, requires_grad=True).relu(), ft.ones(3)
    with ft.profile() as times:
        y.backward(grad)
    assert names(times) == ["relu_grad on (3,)"]


def test_a_fused_step_is_one_entry_beside_the_ops_that_no_plan_knows():
    x = ft.ones(2, 4, 8, 8).to(memory_format=ft.channels_last)
    frozen = ft.freeze(nn.Sequential(nn.AdaptiveMaxPool2d(2), nn.Tanh(), nn.Softplus()), x)
    frozen(x)
    with ft.profile() as times:
        frozen(x)
    assert [name.split(" on ")[0] for name in names(times)] == [
        "adaptive_max_pool2d",
        "tanh+softplus",
    ]


def test_each_thread_has_its_own():
    x = ft.ones(2)

    def other():
        with ft.profile() as times:
            x.sin()
        x.exp()
        return times

    with ThreadPoolExecutor(1) as pool, ft.profile() as own:
        others = pool.submit(other).result()
        x.cos()
    assert (names(own), names(others)) == (["cos on (2,)"], ["sin on (2,)"])


def test_a_second_one_is_refused():
    x = ft.ones(2)
    with ft.profile() as times:
        with pytest.raises(RuntimeError, match="profiled already"), ft.profile():
            pass
        x.sin()
    assert names(times) == ["sin on (2,)"]


def test_an_error_ends_it():
    x = ft.ones(2)
    with pytest.raises(IndexError), ft.profile() as times:
        x.sin()[2]
    with ft.profile() as later:
        x.cos()
    assert (names(times), names(later)) == (["sin on (2,)"], ["cos on (2,)"])


def test_the_table_ranks_steps_and_accounts_for_all_time():
    steps = [Step("a", 0.001), Step("b", 0.003), Step("a", 0.004), Step("c", 0.0005)]
    assert Profile(steps, 0.01).table(rows=1).splitlines() == [
        "       ms  share  calls  step",
        "    5.000  50.0%      2  a",
        "    3.500  35.0%      2  other steps",
        "    1.500  15.0%         between the steps",
    ]
    assert str(Profile()).splitlines()[1:] == ["    0.000   0.0%         between the steps"]
