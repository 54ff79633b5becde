"""Faults that convolution libraries have shipped, each on a small input with known answers."""

import math

import numpy as np
import pytest

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from support import as_array, as_tensor, assert_close, assert_equal, sample, threads
from support import layers as reference

NAN = math.nan
pytestmark = pytest.mark.usefixtures("isa")


@pytest.fixture
def leaf(device):
    return lambda values: ft.tensor(np.array(values, np.float32), device=device).requires_grad_()


def test_pixels_that_a_stride_skips_get_no_gradient(leaf):
    for turn in np.asarray, np.transpose:
        x, weight = leaf([[turn(np.ones((4, 7)))]]), leaf([[turn(np.ones((3, 2)))]])
        y = F.conv2d(x, weight, stride=(2, 3) if turn is np.asarray else (3, 2))
        y.sum().backward()
        assert_equal(y[0, 0], turn([[6, 6]]))
        assert_equal(x.grad[0, 0], turn([[1, 1, 0, 1, 1, 0, 0]] * 3 + [[0] * 7]))
        assert_equal(weight.grad[0, 0], turn(np.full((3, 2), 2)))


def test_an_unused_last_sample_adds_nothing_to_the_kernel_gradient(leaf):
    for last in 5, NAN:
        x, weight = leaf([[[1, 2, 3, 4, last], [10, 20, 30, 40, 10 * last]]]), leaf([[[1, 1]]] * 2)
        F.conv1d(x, weight, stride=2, groups=2).sum().backward()
        assert_equal(weight.grad, [[[4, 6]], [[40, 60]]])


@pytest.mark.parametrize("per_group", [16, 1, 17])
def test_a_kernel_may_overhang_both_ends_at_once(leaf, per_group):
    weight = leaf(np.ones((2 * per_group, 1, 9)))
    y = F.conv1d(leaf([[[1, 2], [10, 20]]]), weight, padding=4, groups=2)
    assert_equal(y[0], [[3, 3]] * per_group + [[30, 30]] * per_group)


def test_same_padding_puts_the_odd_zero_at_the_end(leaf):
    x, weight = leaf([[[1, 2, 3]]]), leaf([[[1, 10]]])
    assert_equal(F.conv1d(x, weight, padding="same"), [[[21, 32, 3]]])
    assert_equal(F.conv1d(x, weight, padding="same", stride=2), [[[21, 3]]])
    assert_equal(F.conv2d(x[..., None], weight[..., None], padding="same")[..., 0], [[[21, 32, 3]]])


def test_a_kernel_wider_than_the_input_names_both_sizes(leaf):
    x, weight = leaf(np.ones((1, 1, 6))), leaf(np.ones((1, 1, 3)))
    for call in (
        lambda: F.conv1d(x, weight, dilation=3, stride=4),
        lambda: F.conv2d(x[None], weight[None], dilation=3, stride=4),
        lambda: F.max_pool1d(x, 3, dilation=3, stride=4),
        lambda: F.avg_pool1d(x, 7, stride=4),
    ):
        with pytest.raises(ValueError, match=r"\b6\b.*\b7\b"):
            call()


def test_an_empty_batch_trains_nothing(device):
    conv, norm = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3)
    y = nn.Sequential(conv, norm, nn.MaxPool2d(2)).to(device)(ft.zeros(0, 2, 6, 6, device=device))
    y.sum().backward()
    assert y.shape == (0, 3, 2, 2)
    for parameter in *conv.parameters(), *norm.parameters():
        assert_equal(parameter.grad, np.zeros(parameter.shape))
    assert_equal(norm.running_mean, [0, 0, 0])
    assert_equal(norm.running_var, [1, 1, 1])


@pytest.mark.huge
def test_no_index_wraps_beyond_two_billion_elements():
    x = ft.zeros(1, 33 * 2**25, 2).transpose(1, 2)  # channels last, or a copy would take 9 GB more
    x[0, 1, -1] = 1
    y = F.conv1d(x, ft.ones(1, 2, 1))
    assert y[0, 0, -1].item() == 1
    assert y[0, 0, :-1].amax().item() == y.amin().item() == 0


def test_a_slice_of_a_weight_is_honoured_both_ways(leaf):
    weight = leaf(np.arange(12).reshape(2, 3, 2))
    y = F.conv1d(leaf(np.ones((1, 2, 2))), weight[:, 1:])
    y.sum().backward()
    assert_equal(y, [[[14], [38]]])
    assert_equal(weight.grad, [[[0, 0], [1, 1], [1, 1]]] * 2)


def test_the_stride_of_a_unit_axis_says_nothing_about_layout(leaf):
    weight = leaf(np.arange(8).reshape(2, 2, 2, 1)).permute(0, 3, 1, 2)
    assert_equal(F.conv2d(leaf([[[[1, 2], [3, 4]]]]), weight).flatten(), [20, 60])


def test_view_flattens_the_result_of_any_layer(device):
    y = ft.randn(2, 3, 9, 8, device=device)
    for layer in (
        nn.Conv2d(3, 5, 3),
        nn.BatchNorm2d(5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.GroupNorm(1, 5),
    ):
        y = layer.to(device)(y)
        assert_equal(y.view(2, -1), as_array(y).reshape(2, -1))


@pytest.mark.parametrize("channels", [1, 19])
@pytest.mark.parametrize("place", [0, 1, 2])
def test_nan_wins_a_max_pool_wherever_it_is(leaf, place, channels):
    values = np.array([2.0, 9, 7, 1, 4, 3])
    values[place] = NAN
    x = leaf([[values] * channels])
    y = F.max_pool1d(x, 3)
    y.sum().backward()
    assert_equal(y[0], [[NAN, 4]] * channels)
    assert_equal(x.grad[0], [np.eye(6)[place] + np.eye(6)[4]] * channels)
    assert F.adaptive_max_pool1d(x, 1).isnan().all()


@pytest.mark.parametrize("inplace", [False, True])
def test_relu_keeps_nan(leaf, inplace):
    def convolved(values):
        return F.conv1d(leaf([[values * 11]]), leaf([[[1]]]))

    assert_equal(F.relu(convolved([NAN, -2, 3]), inplace), [[[NAN, 0, 3] * 11]])
    assert_equal(F.relu6(convolved([NAN, -2, 7]), inplace), [[[NAN, 0, 6] * 11]])


@pytest.mark.parametrize("channels", [63, 64, 65, 128])
def test_the_error_stays_small_whichever_algorithm_runs(channels):
    rng = np.random.default_rng(0)
    x, weight = (rng.normal(size=s) for s in [(2, channels, 16, 16), (channels, channels, 3, 3)])
    y = F.conv2d(ft.tensor(x).float(), ft.tensor(weight).float(), padding=1)
    assert_close(y, reference.conv(x, weight, None, (1, 1), (1, 1), (1, 1), 1), 2e-5)


@pytest.mark.parametrize("padding_mode", ["zeros", "replicate"])
@pytest.mark.parametrize("kernel", [3, 7, 65])
def test_a_causal_output_ignores_the_future_to_the_bit(device, kernel, padding_mode):
    layer = nn.Conv1d(32, 32, kernel, padding="causal", padding_mode=padding_mode, device=device)
    x = ft.randn(1, 32, 64, device=device)
    before = layer(x)
    x[..., 41:] = 1e6
    assert_equal(layer(x)[..., :41], before[..., :41])


@pytest.mark.parametrize("poison", [NAN, math.inf])
@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (64, 1), (32, 32)])
def test_a_bad_value_spoils_only_its_own_windows(device, channels, groups, poison):
    x = sample(1, channels, 16, 16)
    x[0, 0, 6, 9] = poison
    y = nn.Conv2d(channels, channels, 3, padding=1, groups=groups, device=device)(
        as_tensor(x, device)
    )
    expected = np.zeros(x.shape, bool)
    expected[0, : channels // groups, 5:8, 8:11] = True
    assert_equal(~y.isfinite(), expected)


def test_an_overhang_is_not_in_the_divisor(leaf):
    x = leaf([[[3, 6, 9, 12]]])
    y = F.avg_pool1d(x, 3, stride=2, ceil_mode=True)
    y.sum().backward()
    assert_close(y, [[[6, 10.5]]])
    assert_close(x.grad, [[[1 / 3, 1 / 3, 5 / 6, 1 / 2]]])


def test_padding_never_wins_and_overlaps_add_up(leaf):
    x = leaf([[[-5, -1, -4, -3, -2]]])
    y = F.max_pool1d(x, 3, stride=2, padding=1)
    y.sum().backward()
    assert_equal(y, [[[-1, -1, -2]]])
    assert_equal(x.grad, [[[0, 2, 0, 0, 1]]])


@pytest.mark.parametrize("value", [1, -math.inf])
def test_the_first_of_equals_takes_the_whole_gradient(leaf, value):
    x = leaf(np.full((1, 17, 2, 2), value))
    F.max_pool2d(x, 2).sum().backward()
    assert_equal(x.grad[0], [[[1, 0], [0, 0]]] * 17)


@pytest.mark.parametrize("repeats", [1, 50_000])
def test_batch_norm_keeps_its_digits_under_a_large_mean(leaf, device, repeats):
    y = nn.BatchNorm1d(1, device=device)(leaf([[20000], [20001], [20002], [20003]] * repeats))
    np.testing.assert_allclose(as_array(y)[-4:, 0], [-1.342, -0.447, 0.447, 1.342], atol=2e-3)


def test_batch_norm_refuses_one_value_and_keeps_its_statistics(leaf, device):
    layer = nn.BatchNorm1d(1, device=device)
    assert_close(layer(leaf([[1], [5]])), [[-1], [1]])
    with pytest.raises(ValueError, match="value"):
        layer(leaf([[2]]))
    assert_close(layer.running_mean, [0.3])
    assert_close(layer.running_var, [1.7])
    assert layer.num_batches_tracked.item() == 1
    assert_close(layer.eval()(leaf([[2]])), [[math.sqrt(1.7)]])


def test_a_layer_used_twice_is_stepped_once(device):
    conv = nn.Conv2d(1, 1, 1, bias=False, device=device)
    nn.init.constant_(conv.weight, 3)
    model = nn.Sequential(conv, conv)
    model(ft.ones(1, 1, 1, 1, device=device)).backward()
    ft.optim.SGD(model.parameters(), lr=0.1).step()
    assert len(list(model.parameters())) == 1
    assert list(model.state_dict()) == ["0.weight", "1.weight"]
    assert conv.weight.grad.item() == 6
    assert_close(conv.weight.flatten(), [2.4])


@pytest.mark.parametrize("count", [1, 2])
def test_tiny_weights_leave_the_callers_floating_point_flags_alone(count):
    tiny = np.float32(1e-40)
    x = ft.randn(4, 32, 24, 24, requires_grad=True)
    weight = ft.tensor(sample(32, 32, 3, 3) * tiny, requires_grad=True)
    with threads(count):
        y = F.conv2d(x, weight)
        y.sum().backward()
    assert y.abs().max().item() < 1e-36
    # Either flag, flush-to-zero or denormals-are-zero, would turn this product into 0.
    assert (tiny * np.float32(2)).view(np.uint32) == 2 * tiny.view(np.uint32) != 0
