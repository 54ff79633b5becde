"""A small network whose kernels are queued, and the comparison of compiled with plain code."""

import faltung as ft
from faltung import nn
from support import sample
from support.recorded import assert_same, leaves

# Kernels on fewer than 8192 elements run at once.
SHAPE = (4, 8, 20, 18)


def images(seed=0):
    return ft.tensor(sample(*SHAPE, seed=seed))


def stack():
    """The same weights each time. The activations are smooth, so rounding flips no gradient."""
    ft.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(8, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.SiLU(),
        nn.Conv2d(16, 16, 3, padding=1, groups=16, bias=False),
        nn.BatchNorm2d(16),
        nn.GELU(),
        nn.Conv2d(16, 8, 1),
    )


def assert_alike(scenario):
    """`scenario(wrap)` gives the same tensors whether `wrap` compiles or does nothing."""
    assert_same(leaves(scenario(ft.compile)), leaves(scenario(lambda model: model)))
