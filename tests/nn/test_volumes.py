"""The layers for volumes against NumPy."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from faltung._core.runtime import conv_algorithm
from support import (
    arrays,
    as_array,
    as_tensor,
    assert_close,
    assert_equal,
    assert_same_bits_on_any_threads,
    check_op,
    floats,
    sample,
)
from support import layers as reference

ONES = 1, 1, 1
NUMPY_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
many = settings(max_examples=4 * settings().max_examples)


@st.composite
def convolutions(draw, transposed=False, widths=(1, 2, 3, 5, 16, 17)):
    """The arguments of `F.conv3d`, or of its transpose."""
    width, dtype, amount = st.sampled_from(widths), draw(floats), st.integers(0, 3)
    groups, inputs, outputs = draw(
        st.tuples(st.sampled_from([1, 1, 2]), width, width) | st.tuples(width, *[st.just(1)] * 2)
    )
    steps = st.sampled_from([1, 1, 2, 3, 4]), st.sampled_from([1, 1, 2, 3])
    window = st.tuples(st.sampled_from([3, 1, 2, 4]), *steps, st.tuples(amount, amount))
    plain = st.just((1, 1, 1, (0, 0)))
    forms = [window] * 3, [window] * 3, [plain, window, window], [window, plain, plain]
    axes = draw(st.tuples(*draw(st.sampled_from(forms))))
    kernel, stride, dilation, padding = zip(*axes, strict=True)
    sizes = []
    for k, s, d, sides in axes:
        lacking = (k - 1) * d + 1 - sum(sides)
        least = max(1, 1 - (lacking - 1) // s if transposed else lacking)
        sizes.append(least + draw(st.integers(0, 4)))
    batch = draw(st.sampled_from([(2,), (1,), (3,), (), (0,)]))
    channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    x = draw(arrays((*batch, groups * inputs, *sizes), dtype))
    weight = draw(arrays((*channels, *kernel), dtype)) / 8
    bias = draw(st.none() | arrays((groups * outputs,), dtype))
    if transposed:
        extra = [draw(st.integers(0, max(s, d) - 1)) for _, s, d, _ in axes]
        return x, weight, bias, stride, padding, extra, groups, dilation
    return (
        x,
        weight,
        bias,
        stride,
        draw(st.sampled_from([padding] * 3 + ["same"])),
        dilation,
        groups,
    )


@many
@given(convolutions())
def test_convolution(case):
    check_op(F.conv3d, reference.conv, *case)


@many
@given(convolutions(transposed=True))
def test_transposed_convolution(case):
    check_op(F.conv_transpose3d, reference.conv_transpose, *case)


@given(convolutions(widths=(1, 2)), convolutions(True, (1, 2)))
def test_second_derivatives(plain, transposed):
    check_op(F.conv3d, reference.conv, *plain, order=2)
    check_op(F.conv_transpose3d, reference.conv_transpose, *transposed, order=2)


@pytest.mark.parametrize(
    ("shape", "stride", "groups"),
    [
        ((2, 8, 13, 32, 32), 1, 1),
        ((1, 8, 27, 32, 32), 2, 1),
        ((5, 8, 4, 32, 32), 1, 1),
        ((1, 16, 15, 32, 32), 1, 16),
    ],
)
def test_a_volume_of_several_slabs(shape, stride, groups):
    x, weight = sample(*shape), sample(16, shape[1] // groups, 3, 2, 1) / 4
    check_op(F.conv3d, reference.conv, x, weight, sample(16), (stride, 1, 1), ONES, ONES, groups)


def test_slabs_give_the_same_bits_on_any_number_of_threads():
    x, weight = sample(1, 8, 27, 32, 32), sample(16, 8, 3, 2, 1)

    def compute():
        inputs = as_tensor(x, requires_grad=True), as_tensor(weight, requires_grad=True)
        y = F.conv3d(*inputs, None, (2, 1, 1), 1)
        return [y, *ft.autograd.grad(y, inputs, y.detach())]

    assert_same_bits_on_any_threads(compute)


@pytest.mark.parametrize("algorithm", ["winograd", "direct"])
def test_an_algorithm_can_be_forced(algorithm):
    case = sample(1, 16, 5, 12, 13), sample(24, 16, 3, 3, 3) / 8, sample(24), ONES, ONES, ONES, 1
    with ft.conv_algorithm(algorithm):
        check_op(F.conv3d, reference.conv, *case)


@pytest.mark.parametrize(
    ("kernel", "stride", "groups"),
    [((3, 2, 2), ONES, 1), ((3, 2, 1), (2, 1, 1), 4), ((1, 2, 2), ONES, 1), ((2, 1, 1), ONES, 2)],
)
def test_each_form_of_convolution_on_each_device(device, kernel, stride, groups):
    x, weight, bias = sample(2, 4, 3, 3, 2), sample(4, 4 // groups, *kernel), sample(4)
    padding = [(k - 1) // 2 for k in kernel]
    check_op(
        F.conv3d, reference.conv, x, weight, bias, stride, padding, ONES, groups, device=device
    )


@pytest.mark.parametrize("mode", NUMPY_MODES)
def test_padding_modes(mode):
    x, layer = sample(2, 2, 4, 5, 3), nn.Conv3d(2, 3, (2, 3, 3), 1, "same", padding_mode=mode)

    def convolved(*tensors):
        return reference.conv(*tensors, ONES, "same", ONES, 1, NUMPY_MODES[mode])

    check_op(layer._conv_forward, convolved, x, as_array(layer.weight), as_array(layer.bias))


def test_a_transposed_layer_reaches_a_requested_size():
    layer, x = nn.ConvTranspose3d(2, 3, 3, 2, 1), sample(1, 2, 3, 2, 4)
    settings = (2, 2, 2), ONES, (1, 0, 1), 1, ONES
    expected = reference.conv_transpose(x, as_array(layer.weight), as_array(layer.bias), *settings)
    assert_close(layer(ft.tensor(x), output_size=(6, 3, 8)), expected)


class Block(nn.Module):
    """All that a frozen convolution absorbs: padding, a norm, a residual and a clamp."""

    def __init__(self, make):
        super().__init__()
        self.conv, self.other, self.norm = make(), make(), nn.BatchNorm3d(8)

    def forward(self, x):
        x = F.pad(x, (0, 0, 0, 0, 1, 0))
        return F.relu6(self.norm(self.conv(x)) + self.other(x).tanh())


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv3d(8, 8, 3, (2, 1, 1), 1),
        lambda: nn.Conv3d(8, 8, 3, 1, 1, groups=8),
        lambda: nn.Conv3d(8, 8, (1, 3, 3), (1, 2, 2), (0, 1, 1)),
        lambda: nn.Conv3d(8, 8, (3, 1, 1), (2, 1, 1)),
        lambda: nn.Conv3d(8, 8, 1),
        lambda: nn.ConvTranspose3d(8, 8, 3, 2, 1, 1),
        lambda: nn.ConvTranspose3d(8, 8, (4, 2, 2), 2, groups=8),
        lambda: nn.ConvTranspose3d(8, 8, 2, (3, 1, 1)),
        lambda: nn.ConvTranspose3d(8, 8, (2, 1, 1), (3, 1, 1)),
    ],
)
def test_compiled_and_frozen_blocks_agree_with_plain_calls(make):
    block, x = Block(make), ft.randn(2, 8, 6, 14, 15, requires_grad=True)

    def step(run):
        y = run(x)
        # Small and smooth near the clamp's bounds, where rounding could switch a gradient off.
        return y, *ft.autograd.grad((y * (6 - y)).square().mean(), [x, *block.parameters()])

    for actual, expected in zip(step(ft.compile(block)), step(block), strict=True):
        assert_close(actual, expected)
    frozen = ft.freeze(block.eval(), x.detach())
    for shape in x.shape, (1, 8, 9, 5, 4), x.shape:
        other = ft.randn(shape)
        assert_close(frozen(other), block(other))


@pytest.mark.parametrize("dtype", [ft.bfloat16, ft.float16])
def test_16_bit_results_are_rounded_once(dtype):
    """Float32 holds the sums of these whole numbers in any order, and 16 bits do not."""
    x = (30 * ft.randn(2, 4, 5, 6, 7)).round().to(dtype)
    for op in (
        lambda x: F.conv3d(x, x[0, :, None, :3, :3, :3], groups=4),
        lambda x: F.avg_pool3d(x, 3, 1),
        lambda x: F.interpolate(x, (7, 9, 4), mode="trilinear"),
    ):
        assert_equal(op(x).float(), op(x.float()).to(dtype).float())


@pytest.mark.parametrize("dtype", [ft.bfloat16, ft.float16])
@pytest.mark.parametrize("groups", [1, 4])
def test_16_bit_convolutions_of_whole_numbers_are_rounded_once_in_each_pass(dtype, groups):
    """Float32 holds these sums exactly, in any order. The volume has several slabs in float32."""
    x, weight = (
        ft.randint(-9, 10, (1, 8, 12, 48, 48)),
        ft.randint(-60, 61, (8, 8 // groups, 3, 3, 3)),
    )
    grad, outcomes = ft.randint(-9, 10, x.shape), []
    for precision in dtype, ft.float32:
        inputs = [tensor.to(precision).requires_grad_() for tensor in (x, weight)]
        with conv_algorithm("direct"):
            y = F.conv3d(*inputs, padding=1, groups=groups)
            outcomes.append([y.detach(), *ft.autograd.grad(y, inputs, grad.to(precision))])
    for actual, exact in zip(*outcomes, strict=True):
        assert_equal(actual.float(), exact.to(dtype).float())


@st.composite
def volumes(draw):
    batch = draw(st.sampled_from([(2,), (1,), (), (0,)]))
    sizes = draw(st.tuples(*[st.integers(1, 6)] * 3))
    return draw(arrays((*batch, draw(st.sampled_from([3, 1, 17])), *sizes)))


@st.composite
def sliding(draw, dilations):
    """An input, its windows, and the kernel size, stride, padding, dilation and ceil mode."""
    x, ceil_mode, axes = draw(volumes()), draw(st.booleans()), []
    for size in x.shape[-3:]:
        dilation = draw(st.sampled_from(dilations))
        kernel = draw(st.integers(1, min(3, (size - 1) // dilation + 1)))
        axes.append(
            (size, kernel, draw(st.integers(1, 3)), draw(st.integers(0, kernel // 2)), dilation)
        )
    windows = [reference.sliding_windows(*axis, ceil_mode) for axis in axes]
    for size, axis in zip(x.shape[-3:], windows, strict=True):
        assume(all(any(0 <= p < size for p in window) for window in axis))
    return x, windows, *list(zip(*axes, strict=True))[1:], ceil_mode


@given(sliding([1, 1, 2]))
def test_max_pool(case):
    x, windows, *options, ceil_mode = case
    with_indices, plain = (nn.MaxPool3d(*options, given, ceil_mode) for given in (True, False))
    # Rounding makes equals, of which the first must win.
    check_op(with_indices, lambda x: reference.max_pool(x, windows), x.round(), order=0)
    check_op(plain, lambda x: reference.max_pool(x, windows)[0], x)


@given(sliding([1]), st.booleans(), st.sampled_from([None, None, 3]))
def test_average_pool(case, count_padding, divisor):
    x, windows, *options, _, ceil_mode = case

    def mean(values, places, taps):
        return values.sum(-1) / (divisor or (taps if count_padding else len(places)))

    layer = nn.AvgPool3d(*options, ceil_mode, count_padding, divisor)
    check_op(layer, lambda x: reference.pool(x, windows, mean), x)


def _check_adaptive_pools(x, counts, **options):
    wanted = [count or size for count, size in zip(counts, x.shape[-3:], strict=True)]
    windows = list(map(reference.adaptive_windows, x.shape[-3:], wanted))

    def means(x):
        return reference.pool(x, windows, lambda values, *_: values.mean(-1))

    check_op(nn.AdaptiveAvgPool3d(counts), means, x, **options)
    layer = nn.AdaptiveMaxPool3d(counts, return_indices=True)
    check_op(layer, lambda x: reference.max_pool(x, windows), x, **options)


@given(volumes(), st.tuples(*[st.sampled_from([1, 1, 2, 3, 7, None])] * 3))
def test_adaptive_pools(x, counts):
    _check_adaptive_pools(x, counts)


def test_pools_on_each_device(device):
    _check_adaptive_pools(sample(2, 2, 3, 4, 3), (2, 3, 2), device=device)


def test_pools_have_second_derivatives():
    _check_adaptive_pools(sample(2, 2, 3, 4, 3), (2, 3, 2), order=2)


@pytest.mark.parametrize("counts", [(0, 2, 2), (2, 0, 2)])
def test_an_adaptive_pool_may_have_no_windows(counts):
    x = ft.ones(2, 3, 4, 4, 4, requires_grad=True)
    results = F.adaptive_avg_pool3d(x, counts), *F.adaptive_max_pool3d(x, counts, True)
    assert [y.shape for y in results] == [(2, 3, *counts)] * 3
    assert_equal(ft.autograd.grad(results[0].sum() + results[1].sum(), x)[0], np.zeros(x.shape))


def test_unpooling_puts_the_maxima_back():
    def expected(x):
        blocks = x.reshape(2, 3, 2, 2, 1, 2, 3, 2)
        return (blocks * (blocks == blocks.max((3, 5, 7), keepdims=True))).reshape(x.shape)

    def unpooled(x):
        return nn.MaxUnpool3d(2)(*F.max_pool3d(x, 2, return_indices=True))

    check_op(unpooled, expected, sample(2, 3, 4, 2, 6))


@pytest.mark.parametrize(
    ("layer", "axes"),
    [
        (nn.BatchNorm3d(4), (0, 2, 3, 4)),
        (nn.InstanceNorm3d(4), (2, 3, 4)),
        (nn.GroupNorm(1, 4), (1, 2, 3, 4)),
    ],
)
def test_norms(layer, axes):
    check_op(layer, lambda x: reference.standardize(x, axes), sample(2, 4, 3, 2, 5))


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (nn.ZeroPad3d, {}),
        (lambda sides: nn.ConstantPad3d(sides, 0.5), {"constant_values": 0.5}),
        (nn.ReflectionPad3d, {"mode": "reflect"}),
        (nn.ReplicationPad3d, {"mode": "edge"}),
        (nn.CircularPad3d, {"mode": "wrap"}),
    ],
)
@given(x=arrays((2, 3, 3, 4, 3)) | arrays((3, 3, 4, 3)))
@settings(max_examples=settings().max_examples // 4)
def test_padding_layers(make, options, x):
    sides = [(0, 0)] * (x.ndim - 3) + [(2, 1), (0, 3), (1, 2)]
    check_op(make((1, 2, 0, 3, 2, 1)), lambda x: np.pad(x, sides, **options), x)


def _resized(x, sizes, mode, align_corners):
    for axis, (old, new) in enumerate(zip(x.shape[2:], sizes, strict=True), 2):
        if mode == "nearest":
            x = x.take(np.arange(new) * old // new, axis)
            continue
        centres = (np.arange(new) + 0.5) * old / new - 0.5
        places = np.linspace(0, old - 1, new) if align_corners else centres.clip(0, old - 1)
        shares = (1 - abs(places[:, None] - np.arange(old))).clip(0)
        x = np.moveaxis(np.tensordot(shares, x, (1, axis)), 0, axis)
    return x


@pytest.mark.parametrize("method", [("nearest", None), ("trilinear", False), ("trilinear", True)])
@given(x=arrays((2, 3, 3, 4, 5)), sizes=st.tuples(*[st.sampled_from([1, 3, 4, 8])] * 3))
@settings(max_examples=settings().max_examples // 2)
def test_resizing(method, x, sizes):
    check_op(nn.Upsample(sizes, None, *method), lambda x: _resized(x, sizes, *method), x)


@pytest.mark.parametrize("shape", [(4, 16, 2, 3, 2), (64, 2, 3, 2)])
def test_dropout_drops_whole_channels(shape):
    channels = as_array(nn.Dropout3d()(ft.ones(shape))).reshape(64, 12)
    assert set(channels[:, 0]) == {0, 2}
    assert (channels == channels[:, :1]).all()


def test_channels_last_3d():
    x = ft.randn(2, 3, 4, 5, 6)
    y = x.to(memory_format=ft.channels_last_3d)
    assert y.stride() == (360, 1, 90, 18, 3)
    assert y.is_contiguous(memory_format=ft.channels_last_3d)
    assert not x.is_contiguous(memory_format=ft.channels_last_3d)
    assert not ft.ones(1, 1, 1, 1).is_contiguous(memory_format=ft.channels_last_3d)
    assert_equal(x, y)
    # As in PyTorch, a result keeps that layout, so asking for it again makes no copy.
    z = nn.Conv3d(3, 2, 2)(y)
    assert z.contiguous(memory_format=ft.channels_last_3d) is z


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.Conv3d(3, 1, 1)(x), "conv3d: the input has 2 channels, but 3"),
        (lambda x: nn.Conv3d(2, 1, (4, 1, 1))(x), "conv3d: the padded input has size 3"),
        (lambda x: nn.ConvTranspose3d(2, 1, 1)(x[0, 0]), "conv_transpose3d: .* 5 dimensions"),
        (lambda x: F.conv3d(x, x, padding="causal"), "conv3d: causal padding is for 1-D"),
        (lambda x: F.max_pool3d(x, (4, 1, 1)), "max_pool3d: the padded input has size 3"),
        (lambda x: F.avg_pool3d(x, (2, 2)), "avg_pool3d: kernel_size has 2 values"),
        (lambda x: F.adaptive_max_pool3d(x[0, 0], 1), "adaptive_max_pool3d: .* 5 dimensions"),
        (lambda x: nn.BatchNorm3d(2)(x[0]), "BatchNorm3d: .* 5 dimensions"),
        (lambda x: F.interpolate(x[0], 2, mode="trilinear"), "trilinear.* 5 dimensions"),
        (lambda x: x[0].contiguous(ft.channels_last_3d), "channels_last_3d needs 5"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(ft.ones(1, 2, 3, 4, 5))


def test_dirac_makes_a_convolution_of_volumes_the_identity():
    layer, x = nn.Conv3d(2, 2, 3, padding=1, bias=False), ft.randn(1, 2, 3, 4, 5)
    nn.init.dirac_(layer.weight)
    assert_close(layer(x), x)


@pytest.mark.parametrize("kind", [nn.Conv3d, nn.ConvTranspose3d])
def test_a_batch_norm_folds_into_a_convolution_of_volumes(kind):
    conv, norm, x = kind(2, 3, 2), nn.BatchNorm3d(3), ft.randn(2, 2, 3, 4, 5)
    norm(conv(x) * 3 + 1)
    fused = nn.utils.fuse_conv_bn_eval(conv.eval(), norm.eval(), conv.transposed)
    assert_close(fused(x), norm(conv(x)))
