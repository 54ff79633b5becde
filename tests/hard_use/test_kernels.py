"""No kernel touches memory beyond its tensors and buffers. `.ci/valgrind` looks more closely."""

import ctypes

import pytest

import faltung as ft
from hard_use import kernels
from hard_use.limits import is_thorough, linux, run_alone

pytestmark = linux
SIDES = ["start", "end"]


def test_ragged_shapes_between_fences_give_the_usual_bits():
    seeds = 400 if is_thorough() else 12
    usual = run_alone(kernels.run, seeds).splitlines()
    for side in SIDES:
        assert run_alone(kernels.run, seeds, FALTUNG_CHECK_MEMORY=side).splitlines() == usual


def _read_one_beyond(side):
    values = ft.ones(5001)
    ctypes.string_at(values.data_ptr() + (-1 if side == "start" else values.nbytes), 1)


@pytest.mark.parametrize("side", SIDES)
def test_a_fence_catches_a_single_byte(side):
    with pytest.raises(AssertionError, match="Segmentation fault"):
        run_alone(_read_one_beyond, side, FALTUNG_CHECK_MEMORY=side)
