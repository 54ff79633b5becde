"""Each family of convolution kernels, on the kind of layer that it is for."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import faltung as ft
import faltung.nn.functional as F
from support import arrays, as_tensor, assert_same_bits_on_any_threads, check_op
from support import layers as reference

wide, narrow, one = st.integers(14, 70), st.integers(1, 5), st.just(1)
planar = st.sampled_from([(3, 3), (3, 3), (5, 5), (1, 7), (7, 2), (3,), (7,)])

# Groups, inputs and outputs per group, and kernels.
LAYERS = {
    "auto": (one, wide, wide, planar),
    "direct": (one, wide, wide, planar),
    "depthwise": (wide, one, one, planar),
    "thin": (one, wide, narrow, planar),
    "winograd": (st.integers(1, 2), wide, wide, planar),
    "toeplitz": (narrow, narrow, narrow, st.tuples(st.integers(16, 150))),
}


@st.composite
def cases(draw, algorithm):
    groups, inputs, outputs, kernel = map(draw, LAYERS[algorithm])
    rank = len(kernel)
    stride, dilation = (
        draw(st.sampled_from([(1, 1), (1, 1), (2, 2), (1, 3)]))[-rank:] for _ in "sd"
    )
    padding = draw(st.just("same") | st.tuples(*[st.tuples(*[st.integers(0, 3)] * 2)] * rank))
    extra = st.integers(1, 16 if rank == 2 else 300)
    sizes = [(k - 1) * d + draw(extra) for k, d in zip(kernel, dilation, strict=True)]
    # Half of the inputs are positive, like those that follow a ReLU.
    shape, low = (draw(st.integers(1, 3)), groups * inputs, *sizes), draw(st.sampled_from([-2, 0]))
    x = draw(arrays(shape, np.float32, low))
    weight = draw(arrays((groups * outputs, inputs, *kernel), np.float32))
    return (
        x,
        weight,
        draw(arrays((groups * outputs,), np.float32)),
        stride,
        padding,
        dilation,
        groups,
    )


@pytest.mark.parametrize("algorithm", LAYERS)
@settings(max_examples=settings().max_examples // 3)
@given(st.data())
def test_values_gradients_and_bits(isa, algorithm, data):
    case = data.draw(cases(algorithm))
    conv = F.conv1d if case[0].ndim == 3 else F.conv2d

    def compute():
        inputs = [as_tensor(values, requires_grad=True) for values in case[:3]]
        y = conv(*inputs, *case[3:])
        return [y, *ft.autograd.grad(y, inputs, y.detach())]

    with ft.conv_algorithm(algorithm):
        check_op(conv, reference.conv, *case)
        assert_same_bits_on_any_threads(compute)
