"""The implicit products over three axes against NumPy, in all three passes.

Small whole numbers are exact in TF32, in bfloat16 and in any order of summation, so no check allows
an error.
"""

import itertools

import numpy as np
import pytest

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from support import as_tensor, assert_equal, lay_out, sample

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]

ONES = 1, 1, 1
# The input's shape, the weight's shape, the stride, the padding and the dilation.
LAYERS = {
    "cube": ((2, 8, 4, 5, 6), (16, 8, 3, 3, 3), ONES, ONES, ONES),
    "uneven": ((2, 12, 8, 7, 9), (20, 12, 3, 2, 4), (3, 1, 2), (2, 0, 1), (2, 3, 1)),
    "empty_phases": ((1, 8, 7, 5, 4), (8, 8, 2, 1, 2), (4, 2, 2), (0, 0, 1), (2, 1, 2)),
    "stride_beyond_input": ((2, 4, 2, 3, 2), (4, 4, 2, 2, 1), (9, 1, 5), (4, 0, 0), ONES),
    "thin": ((2, 3, 5, 6, 7), (40, 3, 3, 3, 3), (1, 2, 2), ONES, ONES),
    "groups": ((2, 12, 4, 3, 5), (18, 4, 2, 3, 2), (2, 1, 1), (1, 1, 0), ONES),
    "many_pixels": ((2, 4, 9, 10, 11), (8, 4, 2, 2, 2), ONES, (0, 0, 0), ONES),
    "depthwise": ((2, 4, 4, 5, 3), (4, 1, 3, 2, 2), (2, 1, 1), ONES, ONES),
}
DTYPES = {"tf32": ft.float32, "float32": ft.float32, "float64": ft.float64, "bfloat16": ft.bfloat16}


def whole(*shape):
    return np.round(sample(*shape)).astype(np.float64)


def reference(x, weight, bias, stride, padding, dilation):
    """The output, a gradient for it, and the gradients of the three operands."""
    groups, kernel = x.shape[1] // weight.shape[1], weight.shape[2:]
    padded = np.pad(x, [(0, 0), (0, 0), *((side, side) for side in padding)])
    padded = padded.reshape(len(x), groups, -1, *padded.shape[2:])
    grouped = weight.reshape(groups, -1, *weight.shape[1:])
    axes = list(zip(padded.shape[3:], kernel, stride, dilation, strict=True))
    sizes = [(n - (k - 1) * d - 1) // s + 1 for n, k, s, d in axes]
    grad = whole(len(x), *grouped.shape[:2], *sizes)
    y, of_x, of_weight = np.zeros_like(grad), np.zeros_like(padded), np.zeros_like(grouped)
    for tap in itertools.product(*map(range, kernel)):
        steps = zip(tap, sizes, stride, dilation, strict=True)
        window = ..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, n, s, d in steps)
        y += np.einsum("ngcdhw,goc->ngodhw", padded[window], grouped[..., *tap])
        of_x[window] += np.einsum("ngodhw,goc->ngcdhw", grad, grouped[..., *tap])
        of_weight[..., *tap] = np.einsum("ngcdhw,ngodhw->goc", padded[window], grad)
    inside = (slice(side, side + n) for side, n in zip(padding, x.shape[2:], strict=True))
    y, grad = (values.reshape(len(x), -1, *sizes) for values in (y, grad))
    gradients = of_x[..., *inside].reshape(x.shape), of_weight.reshape(weight.shape)
    return y + bias[:, None, None, None], grad, *gradients, grad.sum((0, 2, 3, 4))


def check(shape, weight_shape, *options, dtype=ft.float32, layout="contiguous"):
    arrays = whole(*shape), whole(*weight_shape), whole(weight_shape[0])
    y, grad, *gradients = reference(*arrays, *options)
    inputs = [as_tensor(lay_out(x, layout), "cuda").to(dtype).requires_grad_() for x in arrays]
    output = F.conv3d(*inputs, *options, shape[1] // weight_shape[1])
    results = output, *ft.autograd.grad(output, inputs, ft.tensor(grad).to("cuda", dtype))
    for actual, expected in zip(results, [y, *gradients], strict=True):
        assert_equal(actual.detach().cpu().double(), ft.tensor(expected).to(dtype).double())


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, precision):
    ft.cuda.set_tf32(precision == "tf32")
    check(*LAYERS[name], dtype=DTYPES[precision])


def test_operands_that_are_channels_last():
    check(*LAYERS["groups"], dtype=ft.float64, layout="channels_last")


def test_transposed_with_a_bias():
    shape, weight_shape, stride, padding, dilation = LAYERS["uneven"]
    weight, bias = whole(*weight_shape), whole(shape[1])
    _, x, expected, *_ = reference(whole(*shape), weight, whole(20), stride, padding, dilation)
    tensors = (as_tensor(array, "cuda").float() for array in (x, weight, bias))
    y = F.conv_transpose3d(*tensors, stride, padding, (1, 0, 1), 1, dilation)
    assert_equal(y.double(), expected + bias[:, None, None, None])


def test_no_copy_of_the_input_is_made():
    x = ft.ones(1, 16, 16, 16, 8, device="cuda").movedim(-1, 1)
    weight = ft.ones(8, 8, 3, 3, 3, device="cuda")
    ft.cuda.reset_peak_memory_stats()
    before, y = ft.cuda.memory_allocated(), F.conv3d(x, weight, padding=1)
    assert ft.cuda.max_memory_allocated() - before == y.nbytes + weight.nbytes


def test_a_frozen_layer_with_a_residual_and_a_clamp():
    class Block(nn.Conv3d):
        def forward(self, x):
            return F.relu6(super().forward(x) + x)

    x, weight, bias = whole(2, 4, 3, 4, 5), whole(4, 4, 3, 3, 3), whole(4)
    block, given = Block(4, 4, 3, padding=1), as_tensor(x, "cuda").float()
    block.load_state_dict({"weight": ft.tensor(weight), "bias": ft.tensor(bias)})
    y = reference(x, weight, bias, ONES, ONES, ONES)[0]
    assert_equal(ft.freeze(block.cuda().eval(), given)(given).double(), np.clip(y + x, 0, 6))


@pytest.mark.parametrize("step", [1 << 24, (1 << 31) - 1])
def test_large_steps_wrap_no_index(step):
    """Of the one window, only the middle tap meets the input."""
    x, weight = whole(2, 4, 1, 1, 1), whole(4, 4, 3, 3, 3)
    inputs = [as_tensor(array, "cuda").float().requires_grad_() for array in (x, weight)]
    y = F.conv3d(*inputs, None, step, step, step)
    of_x, of_weight = ft.autograd.grad(y.sum(), inputs)
    middle, expected = weight[:, :, 1, 1, 1], np.zeros_like(weight)
    expected[:, :, 1, 1, 1] = x.sum(0).ravel()
    assert_equal(y.detach().flatten(1).double(), x.reshape(2, 4) @ middle.T)
    assert_equal(of_x.flatten(1).double(), np.tile(middle.sum(0), (2, 1)))
    assert_equal(of_weight.double(), expected)


def test_an_empty_batch_and_a_strided_bias():
    weight, bias = ft.ones(4, 4, 2, 2, 2, device="cuda"), ft.arange(8.0).cuda()[::2]
    y = F.conv3d(ft.ones(1, 4, 2, 2, 2, device="cuda"), weight.requires_grad_(), bias)
    assert y.flatten().tolist() == [32, 34, 36, 38]
    F.conv3d(ft.ones(0, 4, 3, 3, 3, device="cuda"), weight, bias).sum().backward()
    assert_equal(weight.grad, np.zeros(weight.shape, np.float32))
