"""The kernels for small groups and for long filters, in all three passes."""

from functools import partial

import numpy as np
import pytest

import faltung as ft
import faltung.nn.functional as F
from support.exact import check_exactly, check_layer, dtypes_for, whole

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("experimental")]

# The input's shape, the weight's shape and the options.
LAYERS = {
    "fours": ((3, 20, 9, 11), (20, 4, 3, 3), {"groups": 5, "padding": 1}),
    "uneven": (
        (2, 32, 10, 19),
        (8, 8, 2, 3),
        {"groups": 4, "stride": (2, 3), "padding": [(1, 0), (2, 3)], "dilation": (1, 2)},
    ),
    "multiplier": ((2, 6, 40), (48, 1, 5), {"groups": 6, "stride": 2}),
    "long": ((2, 1, 1300), (1, 1, 523), {"padding": [(261, 100)]}),
    "long_with_channels": ((2, 3, 2, 300), (3, 1, 1, 88), {"groups": 3}),
    "longer_than_its_input": ((1, 2, 20), (2, 1, 100), {"groups": 2, "padding": "causal"}),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    for dtype in dtypes_for(list(LAYERS).index(name)):
        check_layer(*LAYERS[name], dtype)


@pytest.mark.parametrize(("weight_shape", "groups"), [((20, 4, 3), 5), ((2, 1, 90), 2)])
def test_transposed_with_a_bias(weight_shape, groups):
    inputs = whole(2, weight_shape[0], 30), whole(*weight_shape), whole(weight_shape[1] * groups)
    check_exactly(partial(F.conv_transpose1d, padding=1, groups=groups), ft.float32, *inputs)


@pytest.mark.parametrize("name", ["fours", "long"])
def test_nan_stays_within_its_windows(name):
    shape, weight_shape, options = LAYERS[name]
    x = whole(*shape)
    x.flat[[777, -1]] = np.nan
    op = partial(F.conv2d if len(shape) == 4 else F.conv1d, **options)
    check_exactly(op, ft.float32, x, whole(*weight_shape), whole(weight_shape[0]))
