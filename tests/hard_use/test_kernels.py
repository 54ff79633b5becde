"""No kernel touches memory beyond its tensors and buffers. `.ci/valgrind` looks more closely."""

import ctypes

import pytest

import faltung as ft
from hard_use import kernels
from hard_use.limits import is_thorough, linux, run_alone

pytestmark = [linux, pytest.mark.parametrize("side", ["start", "end"])]


def test_ragged_shapes_between_fences(side):
    run_alone(kernels.run, 600 if is_thorough() else 12, FALTUNG_CHECK_MEMORY=side)


def _read_one_beyond(side):
    values = ft.ones(5001)
    ctypes.string_at(values.data_ptr() + (-1 if side == "start" else values.nbytes), 1)


def test_a_fence_catches_a_single_byte(side):
    with pytest.raises(AssertionError, match="Segmentation fault"):
        run_alone(_read_one_beyond, side, FALTUNG_CHECK_MEMORY=side)
