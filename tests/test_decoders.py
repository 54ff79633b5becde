"""Upsampling and group norm inside frozen and compiled models, against plain arithmetic."""

import numpy as np
import pytest

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from support import assert_close, assert_equal
from support.arrays import channels_last
from support.plans import check, in_both_modes


def steps_of(function, *inputs):
    """The result of a frozen function, and the names of its steps."""
    frozen = ft.freeze(function, inputs)
    frozen(*inputs)
    with ft.profile() as profile:
        result = frozen(*inputs)
    return result, " ".join(step.name for step in profile.steps)


class Decoder(nn.Module):
    def __init__(self, channels, factor, merge):
        super().__init__()
        self.down = nn.Conv2d(5, channels, factor, factor)
        self.skip, self.factor, self.merge = nn.Conv2d(5, channels, 1), factor, merge
        self.head = nn.Conv2d(channels * (2 if merge == "cat" else 1), 7, 3, padding=1)

    def forward(self, x):
        up, skip = F.interpolate(self.down(x).tanh(), scale_factor=self.factor), self.skip(x)
        return (self.head(ft.cat([up, skip], 1) if self.merge == "cat" else up * skip + up),)


@in_both_modes
@pytest.mark.parametrize("merge", ["cat", "arithmetic"])
@pytest.mark.parametrize(
    ("channels", "factor"), [(8, (2, 2)), (21, (3, 1)), (70, (1, 4)), (3, (2, 3))]
)
def test_whole_factors_of_nearest_upsampling(channels, factor, merge, is_training):
    names = check(
        Decoder(channels, factor, merge), channels_last(2, 5, 42, 60), is_training=is_training
    )
    if not is_training:
        assert ("interpolate" in " ".join(names)) == (channels == 3), names


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("factor", [2, 3, 2.02, 1.5])
@pytest.mark.parametrize("shape", [(2, 9, 500), (1, 9, 21, 20), (1, 9, 6, 8, 10)])
def test_a_frozen_resize_picks_the_plain_samples(shape, factor, mode):
    def resize(x):
        return F.interpolate(x, scale_factor=factor, mode=mode)

    x = channels_last(*shape)
    assert_equal(steps_of(resize, x)[0], resize(x))


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("kind", ["repeats", "same", "tiles", "uneven"])
def test_an_index_that_only_repeats_is_a_copy(kind, axis):
    x = ft.randn(10, 30, 40)
    each = np.arange(x.shape[axis])
    places = {
        "repeats": each.repeat(3),
        "same": each,
        "tiles": np.tile(each, 2),
        "uneven": np.r_[each.repeat(2)[:-1], 0],
    }[kind]
    index = ft.tensor(places)
    result, names = steps_of(lambda x: x.index_select(axis, index), x)
    assert_equal(result, x.numpy().take(places, axis))
    assert ("gather" not in names) == (kind == "same" or (kind == "repeats" and axis < 2)), names


def test_an_index_that_is_an_input_counts_anew_on_each_call():
    x, repeats = ft.randn(10, 900), ft.arange(20) // 2
    frozen = ft.freeze(lambda x, index: x.index_select(0, index), (x, repeats))
    for index in (repeats, repeats.flip(0)):
        assert_equal(frozen(x, index), x.numpy()[index.numpy()])


class Normed(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.before, self.norm, self.after = nn.Conv2d(5, 24, 3), norm, nn.Conv2d(24, 7, 1)
        for parameter in norm.parameters():
            nn.init.normal_(parameter)

    def forward(self, x):
        return (self.after(F.silu(self.norm(self.before(x)))),)


NORMS = {
    "one group": lambda: nn.GroupNorm(1, 24),
    "groups": lambda: nn.GroupNorm(8, 24),
    "no weights": lambda: nn.GroupNorm(2, 24, affine=False),
    "instance": lambda: nn.InstanceNorm2d(24, affine=True),
    "whole sample": lambda: nn.LayerNorm((24, 88, 68), elementwise_affine=False),
}


@in_both_modes
@pytest.mark.parametrize("samples", [1, 2])
@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_the_norm_of_one_sample_rides_on_its_neighbours(norm, samples, is_training):
    names = check(Normed(norm()), channels_last(samples, 5, 90, 70), is_training=is_training)
    assert ("moments" in " ".join(names)) == (samples == 1), names


def test_groups_keep_their_spread_beside_a_large_mean_and_a_bad_neighbour():
    x = channels_last(1, 12, 50, 40) + 3000
    x[0, 0, 7, 7] = float("nan")
    result, names = steps_of(lambda x: F.group_norm(x, 3), x)
    groups = x.double().numpy().reshape(3, -1)
    expected = (groups - groups.mean(1, keepdims=True)) / groups.std(1, keepdims=True)
    assert "moments" in names
    # The mean is rounded to float32, whose steps are 2.4e-4 there.
    assert_close(result.reshape(3, -1), expected, 1e-4)


@pytest.mark.parametrize("channels", [1, 3, 24, 100])
def test_operands_that_repeat_along_a_short_axis(channels):
    coarse, fine = ft.randn(5, 1, 33, 1, channels), ft.randn(5, 2, 33, 3, channels)
    assert_equal(coarse * fine, coarse.numpy() * fine.numpy())
    fused, _ = steps_of(lambda a, b: a * b - a, coarse, fine)
    assert_equal(fused, coarse.numpy() * fine.numpy() - coarse.numpy())
