"""Each convolution kernel of the GPU, in all three passes.

Small whole numbers are exact in TF32 and in any order of summation, so most checks allow no error.
"""

from functools import partial

import numpy as np
import pytest

import faltung as ft
import faltung.nn.functional as F
from support import as_tensor, assert_equal, lay_out, sample
from support.devices import check_against_cpu, run_with_gradients

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]

# The input's shape, the weight's shape and the options.
DENSE = {
    "ragged": ((3, 36, 7, 10), (136, 36, 3, 2), {"padding": (1, 0)}),
    "wide": ((4, 128, 14, 15), (128, 128, 1, 1), {}),
    "uneven_strides": (
        (2, 40, 17, 13),
        (24, 40, 5, 3),
        {"stride": (2, 3), "padding": [(1, 0), (2, 3)], "dilation": (1, 2)},
    ),
    "empty_phases": ((2, 24, 9, 12), (68, 24, 1, 3), {"stride": 2, "dilation": (1, 2)}),
    "stride_beyond_input": ((2, 8, 3, 4), (8, 8, 2, 2), {"stride": (7, 100), "padding": 5}),
    "one_pixel": ((1, 8, 3, 3), (8, 8, 3, 3), {}),
    "thin": ((3, 3, 19, 27), (64, 3, 5, 7), {"stride": (2, 3), "padding": (1, 2)}),
    "odd_channels": ((2, 7, 9, 8), (9, 7, 3, 3), {"padding": "same"}),
    "groups": ((2, 24, 8, 9), (60, 8, 3, 3), {"groups": 3, "stride": (1, 2), "padding": 1}),
    "multiplier": ((2, 5, 8, 9), (10, 1, 3, 3), {"groups": 5}),
    "many_pixels": ((2, 8, 1, 3000), (16, 8, 1, 3), {"dilation": (1, 50)}),
    "long_filter": ((2, 1, 1, 700), (1, 1, 1, 257), {}),
    "huge_steps": ((1, 4, 2, 3), (4, 4, 2, 1), {"stride": 2**30, "padding": 2**30}),
}
DEPTHWISE = {
    "3x3": ((3, 40, 13, 11), (3, 3), {"padding": 1}),
    "strided": ((2, 144, 13, 12), (3, 3), {"stride": 2, "padding": [(0, 1), (3, 1)]}),
    "uneven": ((2, 6, 9, 20), (4, 5), {"stride": (1, 3), "padding": (0, 2)}),
    "gaps": ((2, 4, 11, 14), (1, 2), {"stride": (2, 4), "padding": (1, 5)}),
    "dilated": ((2, 5, 15, 9), (3, 3), {"dilation": (2, 12), "padding": (3, 11)}),
    "7x7": ((1, 6, 10, 9), (7, 7), {"padding": 3}),
    "long": ((4, 18, 1, 900), (1, 31), {"padding": (0, 15)}),
    "one_channel": ((2, 1, 30, 30), (5, 5), {"stride": 2}),
}


def whole(*shape, dtype=np.float32):
    return np.round(sample(*shape, dtype=dtype))


def check_exactly(shape, weight_shape, options, dtype=np.float32, layout="contiguous"):
    weight = lay_out(whole(*weight_shape, dtype=dtype), layout)
    inputs = whole(*shape, dtype=dtype), weight, whole(weight_shape[0], dtype=dtype)
    check_against_cpu(partial(F.conv2d, **options), *inputs, tolerance=0)


@pytest.mark.parametrize("precision", ["tf32", "float32", "float64"])
@pytest.mark.parametrize("name", DENSE)
def test_implicit_products(name, precision):
    ft.cuda.set_tf32(precision == "tf32")
    check_exactly(*DENSE[name], dtype=np.float64 if precision == "float64" else np.float32)


def test_ordinary_cores_with_enough_tiles_for_the_largest():
    batch = ft.cuda.get_device_properties().multi_processor_count
    check_exactly((batch, 40, 13, 15), (120, 40, 3, 3), {"padding": 1})


@pytest.mark.parametrize("name", DEPTHWISE)
def test_depthwise(name):
    shape, kernel, options = DEPTHWISE[name]
    check_exactly(shape, (shape[1], 1, *kernel), options | {"groups": shape[1]})


@pytest.mark.parametrize("layout", ["channels_last", "offset"])
def test_weights_in_other_layouts(layout):
    ft.cuda.set_tf32(True)
    check_exactly(*DENSE["groups"], layout=layout)


@pytest.mark.parametrize("groups", [1, 8])
def test_an_input_that_is_not_aligned_for_vectors(groups):
    def op(memory, weight):
        return F.conv1d(memory[1:].view(2, 30, 8).transpose(1, 2), weight, groups=groups)

    ft.cuda.set_tf32(True)
    check_against_cpu(op, whole(481), whole(8, 8 // groups, 3), tolerance=0)


@pytest.mark.parametrize("groups", [1, 2, 8])
@pytest.mark.parametrize("tf32", [False, True])
def test_transposed_with_a_bias(groups, tf32):
    ft.cuda.set_tf32(tf32)
    op = partial(F.conv_transpose2d, stride=(2, 3), padding=1, output_padding=(1, 2), groups=groups)
    check_against_cpu(op, whole(2, 8, 5, 6), whole(8, 8 // groups, 4, 2), whole(8), tolerance=0)


def test_tf32_rounds_to_nearest_and_can_be_switched_off():
    if ft.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no TF32")
    inputs = [sample(2, 32, 9, 9, low=0), sample(32, 32, 3, 3, low=0)]
    exact = run_with_gradients(F.conv2d, [x.astype(np.float64) for x in inputs], "cpu")
    for tf32, (least, most) in [(True, (5e-6, 5e-4)), (False, (0, 1e-6))]:
        ft.cuda.set_tf32(tf32)
        results = run_with_gradients(F.conv2d, inputs, "cuda")
        for result, again, wanted in zip(
            results, run_with_gradients(F.conv2d, inputs, "cuda"), exact, strict=True
        ):
            assert_equal(result, again)
            assert least <= np.linalg.norm(result - wanted) / np.linalg.norm(wanted) < most
        # Truncated operands would shrink every sum by 7e-4.
        assert abs(results[0].sum(dtype=float) / exact[0].sum() - 1) < 1e-4


@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize("tf32", [False, True])
def test_nan_stays_within_its_windows(groups, tf32):
    ft.cuda.set_tf32(tf32)
    x = whole(1, 8, 9, 9)
    x[0, 3, 8, 8] = np.nan
    op = partial(F.conv2d, groups=groups)
    check_against_cpu(op, x, whole(8, 8 // groups, 3, 3), tolerance=0)


@pytest.mark.parametrize("tf32", [False, True])
def test_an_output_does_not_depend_on_the_batch_or_the_length(tf32):
    ft.cuda.set_tf32(tf32)
    x, weight = (as_tensor(sample(*shape), "cuda") for shape in [(3, 16, 400), (72, 16, 5)])
    whole_batch = F.conv1d(x, weight, padding="causal")
    assert_equal(F.conv1d(x[1:2, :, :9], weight, padding="causal"), whole_batch[1:2, :, :9])
