"""Each op on bfloat16 gives its float32 result, rounded once."""

import numpy as np
import pytest

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from support import LAYOUTS, as_array, as_tensor, assert_close, assert_equal, lay_out, sample

BF16 = ft.bfloat16
# The distance between neighbouring values is at most this share of them.
STEP = 2.0**-7
IMAGES, CHANNELS = (2, 8, 6, 7), (8,)


def classes(x):
    return ft.arange(len(x), device=x.device) % 3


def batch_norm(training):
    def op(x, weight, bias):
        running = [x.new_full(CHANNELS, value) for value in (0.25, 1.5)]
        return F.batch_norm(x, *running, weight, bias, training), *running

    return op


def seeded(op):
    def call(*inputs):
        ft.manual_seed(1)
        return op(*inputs)

    return call


# The op, and the shapes of its inputs. Those of `ON_BOTH` have kernels of their own on a GPU.
ON_BOTH = {
    "broadcast": (lambda a, b: a * b, IMAGES, (6, 1)),
    "in_place": (lambda a, b: a.clone().addcmul_(a, b, value=0.3), (3, 12), (12,)),
    "silu": (F.silu, IMAGES),
    "sum": (lambda x: (x.sum(), x.sum((0, 2, 3))), IMAGES),
    "long_sum": (lambda x: (x.abs().sum(), x.abs().sum(0)), (3000, 4)),
    "mean": (lambda x: x.abs().mean((2, 3)), IMAGES),
    "norm": (lambda x: x.norm(dim=1), IMAGES),
    "extremes": (lambda x: (*x.max(1), x.amin(0), x.argmin()), IMAGES),
    "cumsum": (lambda x: x.abs().cumsum(1), (2, 700)),
    "sort": (lambda x: tuple(x.sort(1)), (3, 50)),
    "repeated_index": (lambda x: x[ft.zeros(600, dtype=ft.int64, device=x.device)], (2, 3)),
    "transposed_copy": (lambda x: x.t().contiguous(), (40, 33)),
    "softmax": (lambda x: (x.softmax(1), x.log_softmax(1)), (5, 37)),
    "matmul": (ft.matmul, (2, 9, 300), (300, 5)),
    "linear": (F.linear, (5, 24), (16, 24), (16,)),
    "conv": (lambda *x: F.conv2d(*x, padding=1), IMAGES, (8, 8, 3, 3), CHANNELS),
    "depthwise": (lambda *x: F.conv2d(*x, groups=8), IMAGES, (8, 1, 3, 3), CHANNELS),
    "transposed": (lambda *x: F.conv_transpose1d(*x, 2), (2, 3, 9), (3, 2, 4), (2,)),
    "local": (F.local_conv2d, (2, 3, 4, 4), (2, 2, 5, 3, 3, 3)),
    "max_pool": (lambda x: F.max_pool2d(x, 3, 2, 1), IMAGES),
    "max_pool_indices": (lambda x: F.max_pool1d(x, 2, return_indices=True), (2, 3, 9)),
    "avg_pool": (lambda x: F.avg_pool2d(x, 3, 1), IMAGES),
    "batch_norm": (batch_norm(True), IMAGES, CHANNELS, CHANNELS),
    "batch_norm_eval": (batch_norm(False), IMAGES, CHANNELS, CHANNELS),
    "response_norm": (lambda x: F.local_response_norm(x, 3, 0.5), IMAGES),
    "dropout": (seeded(lambda x: F.dropout(x, 0.3)), IMAGES),
}
COMPOSED = {
    "spread": (lambda x: (x.var(1), x.std(1), *ft.std_mean(x, 1), *ft.var_mean(x, 1)), (4, 50)),
    "p_norm": (lambda x: (x.norm(3, 1), x.norm(1, 1), x.dist(x.flip(0))), (4, 50)),
    "logsumexp": (lambda x: (x.logsumexp(1), x.nanmean(1)), (4, 50)),
    "products": (lambda x: (x.prod(1), x.cumprod(1), x.trace(), x[0].dot(x[1])), (6, 6)),
    "special": (lambda x: (x.sinc(), (x / 4).atanh(), ft.logaddexp(x, -x)), (60,)),
    "quantile": (lambda x: (x.quantile(0.3, 1), x.median(), x.histc(300)), (4, 50)),
    "cdist": (ft.cdist, (4, 30), (5, 30)),
    "stft": (lambda x: ft.stft(x, 16, return_complex=False), (2, 50)),
    "activations": (lambda x: (F.gelu(x, "tanh"), F.mish(x), F.relu6(x), F.gelu(x)), IMAGES),
    "prelu": (F.prelu, IMAGES, CHANNELS),
    "group_norm": (lambda x, *rest: F.group_norm(x, 2, *rest), IMAGES, CHANNELS, CHANNELS),
    "instance_norm": (lambda x, weight: F.instance_norm(x, weight=weight), IMAGES, CHANNELS),
    "layer_norm": (lambda x, weight: F.layer_norm(x, (7,), weight), IMAGES, (7,)),
    "cosine": (F.cosine_similarity, IMAGES, IMAGES),
    "bicubic": (lambda x: F.interpolate(x, (9, 11), mode="bicubic"), IMAGES),
    "nearest": (lambda x: F.interpolate(x, scale_factor=20), (2, 3, 4)),
    "pads": (lambda x: (F.pad(x, (2, 1), "reflect"), F.pad(x, (1, 1), value=0.3)), (2, 3, 4)),
    "adaptive": (lambda x: (F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x, 4)), IMAGES),
    "prob_pool": (seeded(lambda x: F.prob_max_pool2d(x, 2, 2)), IMAGES),
    "given_noise": (lambda x: F.prob_max_pool2d(x, 2, noise=x.float().sin()), IMAGES),
    "cross_entropy": (lambda x, w: F.cross_entropy(x, classes(x), w.abs()), (300, 5), (5,)),
    "soft_targets": (lambda x, y: F.cross_entropy(x, y.abs()), (30, 5), (30, 5)),
    "distances": (lambda *x: (F.mse_loss(*x), F.l1_loss(*x), F.huber_loss(*x)), IMAGES, IMAGES),
    "with_logits": (lambda x, y: F.binary_cross_entropy_with_logits(x, y.abs() / 2), (90,), (90,)),
}


def leaf(array, dtype, device):
    """The array's values, rounded to bfloat16, with its strides."""
    x = as_tensor(array, device)
    memory = x.as_strided([x._storage_len], [1]).bfloat16().to(dtype)
    return memory.as_strided(x.shape, x.stride()).detach().requires_grad_()


def run(op, arrays, dtype, device):
    """The outputs, and the gradient that each of them gives each input."""
    inputs = [leaf(x, dtype, device) for x in arrays]
    outputs = op(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    gradients = []
    for y in filter(lambda y: y.requires_grad, outputs):
        weights = ft.tensor(sample(*y.shape, low=0, seed=9), device=device).bfloat16().to(dtype)
        gradients += ft.autograd.grad(y, inputs, weights, retain_graph=True)
    return outputs, gradients


def check(op, arrays, device):
    outputs, gradients = run(op, arrays, BF16, device)
    wide_outputs, wide_gradients = run(op, arrays, ft.float32, "cpu")
    for output, wide in zip(outputs, wide_outputs, strict=True):
        expected = wide.bfloat16() if wide.is_floating_point() else wide
        assert output.dtype == expected.dtype
        # A GPU adds in another order, which can tip a rounding.
        wrong = as_array(output) != as_array(expected)
        assert wrong.mean() <= (0 if device == "cpu" else 0.01)
        assert_close(output, expected, STEP)
    for gradient, wide in zip(gradients, wide_gradients, strict=True):
        assert gradient.dtype == BF16
        assert_close(gradient, wide, STEP)


def samples(shapes):
    return [sample(*shape, seed=seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("name", ON_BOTH)
def test_kernels(name, device):
    op, *shapes = ON_BOTH[name]
    check(op, samples(shapes), device)


@pytest.mark.parametrize("name", COMPOSED)
def test_composed_ops(name):
    op, *shapes = COMPOSED[name]
    check(op, samples(shapes), "cpu")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["broadcast", "sum", "matmul", "conv", "local", "batch_norm"])
def test_any_strides(name, layout):
    op, *shapes = ON_BOTH[name]
    check(op, [lay_out(x, layout) for x in samples(shapes)], "cpu")


def test_elementwise_formulas_on_every_value(isa):
    x = ft.tensor((np.arange(2**16, dtype=np.uint32) << 16).view(np.float32))
    for op in ft.neg, ft.rsqrt, ft.exp, ft.log1p, ft.sin, ft.erf, ft.sigmoid, ft.tanh, ft.round:
        assert_equal(op(x.bfloat16()), op(x).bfloat16())
    y = x.roll(300)
    for op in ft.add, ft.mul, ft.div, ft.pow, ft.remainder, ft.maximum, ft.atan2, ft.lt, ft.eq:
        assert_equal(op(x.bfloat16(), y.bfloat16()), op(x, y).bfloat16())


def test_empty_tensors(device):
    x = ft.zeros(0, 8, 5, dtype=BF16, device=device, requires_grad=True)
    model = nn.Sequential(nn.Conv1d(8, 4, 3), nn.BatchNorm1d(4), nn.MaxPool1d(2)).to(device, BF16)
    model(x).sum().backward()
    assert not model[0].weight.grad.any()
    assert x.mean().isnan()


def test_second_derivatives():
    def penalty(x, weight, scale):
        y = F.batch_norm(F.conv1d(x, weight), None, None, scale, training=True).tanh()
        (slope,) = ft.autograd.grad(y.square().sum(), x, create_graph=True)
        return slope.square().mean()

    arrays = samples([(4, 3, 12), (5, 3, 3), (5,)])
    results = [run(penalty, arrays, dtype, "cpu")[1] for dtype in (BF16, ft.float32)]
    for gradient, wide in zip(*results, strict=True):
        assert (gradient - wide).norm() < 0.03 * wide.norm()


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_keeps_float32_parameters_and_statistics(training, device):
    x = ft.tensor(sample(*IMAGES) + 20, device=device).bfloat16()
    results = []
    for dtype in BF16, ft.float32:
        layer = nn.BatchNorm2d(8).to(device).train(training)
        y = layer(x.to(dtype))
        y.backward(x.to(dtype) - 20)
        assert (y.dtype, layer.weight.grad.dtype) == (dtype, ft.float32)
        results.append([layer.running_mean, layer.running_var, layer.weight.grad, layer.bias.grad])
    for narrow, wide in zip(*results, strict=True):
        assert_close(narrow, wide)
    with pytest.raises(TypeError, match="bfloat16 but the weight is float64"):
        layer.double()(x)


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("activation", [F.relu, lambda x: F.hardtanh(x, -0.1, 0.7)])
def test_fusion_does_not_skip_a_rounding(activation, residual, device):
    def block(x, skip, weight, separate):
        y = F.batch_norm(x, None, None, weight, training=True)
        y = y.clone() if separate else y
        return activation(y + skip if residual else y) + 0 * skip

    arrays = samples([(8, 8, 9, 9), (8, 8, 9, 9), CHANNELS])
    arrays[:2] = (lay_out(x, "channels_last") for x in arrays[:2])
    fused, separate = (run(lambda *x, s=s: block(*x, s), arrays, BF16, device) for s in (0, 1))
    for got, expected in zip([*fused[0], *fused[1]], [*separate[0], *separate[1]], strict=True):
        assert_equal(got, expected)
