"""Convolutions on the GPU against the CPU, in both of its fast dtypes.

Small whole numbers are exact in any order of summation, so the only error is one rounding.
"""

from functools import partial

import numpy as np
from hypothesis import settings

import faltung as ft
import faltung.nn.functional as F
from support.arrays import as_array, sample
from support.compare import assert_equal
from support.devices import run_with_gradients

DTYPES = [ft.float32, ft.bfloat16]


def dtypes_for(turn):
    """The emulator compiles slowly, so there the dtypes take turns, unless told to be thorough."""
    is_quick = "emulator" in ft.cuda.get_device_name() and settings().max_examples < 100
    return [DTYPES[turn % 2]] if is_quick else DTYPES


def whole(*shape):
    return np.round(sample(*shape, dtype=np.float32))


def check_exactly(op, dtype, *inputs):
    with ft.conv_algorithm("direct"):
        expected = run_with_gradients(op, inputs, "cpu")
    actual = run_with_gradients(lambda *xs: op(*(x.to(dtype) for x in xs)), inputs, "cuda")
    for got, wanted in zip(actual, expected, strict=True):
        assert_equal(got, as_array(ft.tensor(wanted).to(dtype)))


def check_layer(shape, weight_shape, options, dtype):
    inputs = whole(*shape), whole(*weight_shape), whole(weight_shape[0])
    check_exactly(partial(F.conv2d if len(shape) == 4 else F.conv1d, **options), dtype, *inputs)
