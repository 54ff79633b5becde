"""A frozen model runs a sum of convolutions of one input as one convolution."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from support import assert_close
from support.deploy import Forward, trained


def normed(*args, **options):
    conv = nn.Conv2d(*args, **options)
    return nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels))


def kernels_of(forward, shape=(2, 8, 9, 9), **layers):
    """Also compares the results, at the example's size and at another."""
    model = trained(Forward(forward, **layers)).eval()
    frozen = ft.freeze(model, ft.randn(shape))
    for sizes in shape[2:], [size + 5 for size in shape[2:]]:
        x = ft.randn(*shape[:2], *sizes)
        with ft.no_grad():
            assert_close(frozen(x), model(x))
    return frozen._native.kernels


@pytest.mark.parametrize("groups", [1, 2, 8])
@pytest.mark.parametrize("order", ["abn", "ban", "nab", "bna"])
def test_three_branches_become_one(order, groups):
    def forward(m, x):
        first, second, third = (getattr(m, name)(x) for name in order)
        return (first + second + third).relu()

    a, b = normed(8, 8, 3, padding=1, groups=groups), normed(8, 8, 1, groups=groups, bias=False)
    assert kernels_of(forward, a=a, b=b, n=nn.BatchNorm2d(8)) == ["conv2d"]


def test_a_norm_after_the_sum_is_folded_in_too():
    layers = {"a": normed(8, 8, 3, padding=1, groups=8), "b": nn.Conv2d(8, 8, 1, groups=8)}
    kernels = kernels_of(lambda m, x: m.n(m.a(x) + m.b(x) + x), n=nn.BatchNorm2d(8), **layers)
    assert kernels == ["conv2d"]


@pytest.mark.parametrize(
    ("forward", "count"),
    [
        (lambda m, x: m.a(x) + m.b(x).relu(), 2),
        (lambda m, x: m.a(x).relu() + m.b(x), 2),
        (lambda m, x: m.a(x) + m.b(x.sin()), 2),
        (lambda m, x: (m.a(x) + (y := m.b(x))) * y, 2),
        (lambda m, x: m.a(x) + (m.b(x) + x.sin()), 2),
        (lambda m, x: m.a(x) + x.sin() + m.b(x), 1),
        (lambda m, x: m.a(x) + m.c(x), 2),
        (lambda m, x: m.a(x) + m.transposed(x), 1),
    ],
)
def test_other_sums_keep_their_values(forward, count):
    layers = {
        "a": nn.Conv2d(8, 8, 3, padding=1),
        "b": nn.Conv2d(8, 8, 1),
        "c": nn.Conv2d(8, 8, 3, padding=1, groups=2),
        "transposed": nn.ConvTranspose2d(8, 8, 3, padding=1),
    }
    assert kernels_of(forward, **layers).count("conv2d") == count


WINDOWS = st.tuples(st.integers(1, 4), st.integers(1, 2), st.integers(0, 3))


@given(WINDOWS, WINDOWS, st.integers(1, 2))
def test_any_two_windows(first, second, stride):
    """Each has its taps, dilation and left padding, and is padded to keep the length."""
    first, second = (
        (*window, (window[0] - 1) * window[1] - window[2]) for window in (first, second)
    )
    a, b = (nn.Conv1d(3, 4, taps, stride, dilation=gap) for taps, gap, *_ in (first, second))

    def forward(m, x):
        return m.a(F.pad(x, first[2:])) + m.b(F.pad(x, second[2:]))

    def reads(taps, gap, before, _):
        return {tap * gap - before for tap in range(taps)}

    count = kernels_of(forward, (2, 3, 12), a=a, b=b).count("conv1d")
    assert count == 2 or reads(*first) <= reads(*second) or reads(*second) <= reads(*first)
