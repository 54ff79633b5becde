"""Frozen and compiled models, whose kernels run fused and tile by tile, against the plain ones."""

import hashlib
import re

import numpy as np
import pytest

import faltung as ft
import faltung.nn.functional as F
from faltung import _native, nn
from hard_use.limits import is_thorough, linux, run_alone
from support import as_array, assert_close, assert_equal
from support.arrays import channels_last
from support.networks import Network
from support.plans import check, in_both_modes, infer, train

ALGORITHMS = ["auto", "direct", "auto", "gemm", "depthwise", "thin", "winograd", "toeplitz"]


@in_both_modes
def test_random_networks(is_training, isa):
    count, names = 100 if is_thorough() else 12, []
    first = count * _native.available_isas().index(isa)
    for seed in range(first, first + count):
        model = Network(seed, smooth=is_training, elements=40_000)
        options = {"algorithm": ALGORITHMS[seed % 8], "thread_counts": [(2, 5, 16)[seed % 3]]}
        names += check(model, model.example, is_training=is_training, **options)
    assert any(name.endswith("bands") for name in names)


class Inverted(nn.Sequential):
    """A block of MobileNet."""

    def __init__(self, channels, wide):
        super().__init__(
            *(nn.Conv2d(channels, wide, 1), nn.BatchNorm2d(wide), nn.SiLU()),
            *(nn.Conv2d(wide, wide, 3, padding=1, groups=wide), nn.SiLU()),
            nn.Conv2d(wide, channels, 1),
        )

    def forward(self, x):
        return (x + super().forward(x),)


# Channels, widened channels, and the shape of a batch that is cut in that way.
CUTS = {"bands": (4, 50, (1, 161, 31)), "slices": (160, 970, (2, 7, 9))}


def block_for(cut):
    channels, wide, (batch, *size) = CUTS[cut]
    return Inverted(channels, wide), ft.randn(batch, channels, *size)


@in_both_modes
@pytest.mark.parametrize("cut", CUTS)
def test_large_images_are_cut_into_bands_and_large_weights_into_slices(cut, is_training):
    names = check(*block_for(cut), is_training=is_training, thread_counts=(2, 5, 16))
    assert any(name.endswith(cut) and "depthwise" in name for name in names), names


class Heads(nn.ModuleList):
    def forward(self, x):
        return tuple(head(x) for head in self)


@pytest.mark.parametrize(("channels", "widths"), [(512, [24, 12]), (1280, [48, 48, 48])])
def test_slices_of_several_weight_gradients_leave_their_biases_to_the_first(channels, widths):
    heads = Heads(nn.Conv2d(channels, width, 1) for width in widths)
    names = check(heads, channels_last(2, channels, 7, 7), is_training=True)
    assert any(name.count("weight_grad") > 1 and name.endswith("slices") for name in names), names


def test_bands_reach_from_a_window_across_activations():
    names = check(Inverted(8, 50), ft.randn(1, 8, 97, 83), is_training=False)
    assert any(name.count("conv") == 3 and name.endswith("bands") for name in names), names


ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "hardswish": F.hardswish}


class Activated(nn.Module):
    """`use` makes the results from the convolution's output and from its activation."""

    def __init__(self, conv, activation, use=lambda _, activated: (activated,)):
        super().__init__()
        self.conv, self.activation, self.use = conv, ACTIVATIONS[activation], use

    def forward(self, x):
        y = self.conv(x)
        return self.use(y, self.activation(y))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("algorithm", ["gemm", "winograd", "depthwise", "thin"])
def test_a_convolution_applies_the_activation_that_alone_reads_it(activation, algorithm, isa):
    outputs, groups = {"depthwise": (21, 21), "thin": (3, 1)}.get(algorithm, (83, 1))
    model = Activated(nn.Conv2d(21, outputs, 3, groups=groups), activation)
    names = check(model, 4 * ft.randn(1, 21, 19, 23), is_training=False, algorithm=algorithm)
    assert any(re.search(rf"conv [^,]*\+{activation}", name) for name in names), names


@in_both_modes
@pytest.mark.parametrize(
    "use",
    [
        lambda y, activated: (activated, y),
        lambda y, activated: (activated * y,),
        lambda y, activated: (F.gelu(activated),),
        lambda y, activated: (F.silu(y[:, :20]),),
        lambda y, activated: (ft.cat([activated, activated.sin()], 1),),
    ],
    ids=["returned", "read again", "two activations", "a part", "joined"],
)
def test_other_readers_of_a_convolution_get_it_without_the_activation(use, is_training):
    model = Activated(nn.Conv2d(21, 37, 1), "silu", use)
    check(model, 4 * ft.randn(1, 21, 19, 23), is_training=is_training)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_inside_a_convolution_has_the_plain_extremes(activation, isa):
    model = Activated(nn.Conv2d(1, 19, 1, bias=False), activation).eval()
    nn.init.ones_(model.conv.weight)
    extremes = [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e-40, 0.0, -3.0, 3.0, -90.0, 90.0]
    x = ft.tensor(np.resize(np.float32(extremes), (1, 1, 97, 101)))
    frozen = ft.freeze(model, x)
    with ft.profile() as profile:
        (actual,) = infer(frozen, x)
    assert any(f">19+{activation}" in step.name for step in profile.steps)
    # A convolution takes subnormal numbers for zero, and so the factor in `silu(-90)`.
    np.testing.assert_allclose(actual, infer(model, x)[0], rtol=0, atol=90 * np.finfo("f").tiny)


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_value_stays_in_its_windows(cut, bad):
    model, x = block_for(cut)
    frozen, middle = ft.freeze(model.eval(), x), x.shape[2] // 2
    x[0, 1, middle, 4] = bad
    spoilt = np.zeros(x.shape, bool)
    spoilt[0, :, middle - 1 : middle + 2, 3:6] = True
    assert_equal(~np.isfinite(infer(frozen, x)[0]), spoilt)


POOLS = {
    "max": nn.MaxPool2d(3, 2, 1),
    "max that hangs over": nn.MaxPool2d((2, 3), (3, 2), ceil_mode=True),
    "dilated max": nn.MaxPool2d(3, 1, 1, dilation=4),
    "max of one": nn.MaxPool2d(1),
    "mean": nn.AvgPool2d(3, 2, 1),
    "mean inside": nn.AvgPool2d(5, 3, 2, ceil_mode=True, count_include_pad=False),
    "fixed divisor": nn.AvgPool2d(2, divisor_override=7),
    "max along time": nn.MaxPool1d(4, 3, 2, ceil_mode=True),
    "mean along time": nn.AvgPool1d(4, 2, 1),
}


class Pooled(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.pool, self.is_line = pool, isinstance(pool, nn.MaxPool1d | nn.AvgPool1d)
        self.conv = (nn.Conv1d if self.is_line else nn.Conv2d)(3, 21, 3)
        self.example = ft.randn(1, 3, 30_000) if self.is_line else ft.randn(1, 3, 203, 150)

    def forward(self, x):
        return (self.pool(self.conv(x).tanh()).sin(),)


@pytest.mark.parametrize("pool", POOLS.values(), ids=POOLS)
def test_a_pool_runs_band_by_band_with_its_neighbours(pool):
    model = Pooled(pool)
    names = check(model, model.example, is_training=False)
    assert any("_pool" in name and name.endswith("bands") for name in names), names


@pytest.mark.parametrize("pool", POOLS.values(), ids=POOLS)
def test_a_pool_in_bands_has_the_plain_gradient(pool):
    shape = (2, 21, 20_000) if Pooled(pool).is_line else (2, 21, 151, 130)
    x = channels_last(*shape).requires_grad_()

    def step(wrap):
        y = wrap(lambda x: 2 * pool(-x))(x)
        return y, *ft.autograd.grad(y, x, y.detach())

    with ft.profile() as profile:
        fused = step(ft.compile)
    assert any("_pool" in step.name and "neg" in step.name for step in profile.steps)
    for got, wanted in zip(fused, step(lambda plain: plain), strict=True):
        assert_equal(got, wanted)


def test_a_mean_that_counts_part_of_its_padding_knows_the_whole_image():
    model = Pooled(nn.AvgPool2d(4, 3, 1, ceil_mode=True))
    check(model, model.example, is_training=False)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.left = nn.Conv2d(8, 40, 1), nn.Conv2d(17, 24, 3, padding=1)
        self.right, self.head = nn.Conv2d(23, 23, 3, padding=1, groups=23), nn.Conv2d(47, 8, 1)

    def forward(self, x):
        left, right = F.silu(self.stem(x)).split([17, 23], 1)
        return (self.head(ft.cat([F.silu(self.left(left)), self.right(right)], 1)),)


def test_splitting_and_joining_channels_cost_no_copy():
    model, x = Branches(), ft.randn(2, 40, 50, 8).movedim(-1, 1)
    frozen, compiled = ft.freeze(model.eval(), x), ft.compile(model)
    for fused in (frozen, compiled):
        fused(x)
        with ft.no_grad(), ft.profile() as profile:
            fused(x)
        names = " ".join(step.name for step in profile.steps)
        assert (names.count("conv"), names.count("copy"), names.count("cat")) == (4, 0, 0), names
    check(model, x, is_training=False)
    check(model, x, is_training=True)


class Standardised(nn.Conv2d):
    def forward(self, x):
        rows = self.weight.reshape(1, len(self.weight), -1)
        weight = F.batch_norm(rows, rows.mean((0, 2)), rows.var((0, 2)))
        return (F.silu(F.conv2d(x, weight.view_as(self.weight))),)


def test_a_weight_that_comes_from_a_batch_norm_is_fused_like_any_other():
    names = check(Standardised(64, 64, 3), ft.randn(1, 64, 60, 60), is_training=False)
    assert any("conv 3x3" in name for name in names), names


class Switch(nn.Conv1d):
    def forward(self, x):
        return (super().forward(ft.where(x.sum() > 0, x, 2 * x)),)


def test_a_large_value_may_come_from_a_single_number():
    check(Switch(16, 16, 3), ft.randn(1, 16, 2560), is_training=False)


def test_statistics_keep_the_spread_beside_a_large_mean():
    x = ft.randn(4, 64, 64, 24).movedim(-1, 1) + 1e4
    norm = nn.BatchNorm2d(24, momentum=1.0)
    with ft.profile() as profile:
        ft.compile(lambda x: norm(x.abs()))(x)
    assert any("statistics" in step.name for step in profile.steps)
    assert_close(norm.running_var, as_array(x).astype(float).var((0, 2, 3), ddof=1))


def print_digests(count):
    ft.manual_seed(0)
    cases = [block_for(cut) for cut in CUTS]
    networks = (Network(1000 + seed, smooth=False, elements=40_000) for seed in range(count))
    for model, x in cases + [(network, network.example) for network in networks]:
        results = train(model, x) + infer(ft.freeze(model.eval(), x), x)
        print(hashlib.sha256(b"".join(y.tobytes() for y in results)).hexdigest(), flush=True)


@linux
def test_plans_between_fences_give_the_usual_bits():
    count = 200 if is_thorough() else 5
    usual = run_alone(print_digests, count).splitlines()
    assert len(set(usual)) == count + len(CUTS)
    for side in ["start", "end"]:
        assert run_alone(print_digests, count, FALTUNG_CHECK_MEMORY=side).splitlines() == usual
