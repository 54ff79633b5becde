"""Convolutions, transposed convolutions and linear layers against NumPy."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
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

CONV = {1: F.conv1d, 2: F.conv2d}
TRANSPOSED = {1: F.conv_transpose1d, 2: F.conv_transpose2d}
many = settings(max_examples=3 * settings().max_examples)

# Around the widths of vectors and of register tiles.
widths = st.sampled_from([1, 2, 3, 5, 8, 15, 16, 17, 24, 33, 48, 67])


def per_axis(rank, values):
    return st.tuples(*[st.sampled_from(values)] * rank)


@st.composite
def geometries(draw, transposed=False, small=False):
    """An input, a weight, a bias or None, and then stride, padding, dilation and groups."""
    rank, dtype = draw(st.sampled_from([2, 1])), draw(floats)
    width = st.integers(1, 3) if small else widths
    groups, inputs, outputs = draw(
        st.tuples(st.just(1), width, width)
        | st.tuples(st.integers(2, 4), width, width)
        | st.tuples(width, st.just(1), st.sampled_from([1, 1, 2]))
    )
    kernel = draw(per_axis(rank, [3, 1, 2, 3, 4, 5, 7 if rank == 2 else 19]))
    stride, dilation = draw(per_axis(rank, [1, 1, 2, 3, 5])), draw(per_axis(rank, [1, 1, 2, 3]))
    amount = st.integers(0, 4)
    names = st.sampled_from(["same", "valid", "causal"][: 4 - rank])
    padding = st.tuples(*[amount] * rank) | st.tuples(*[st.tuples(amount, amount)] * rank)
    padding = draw(padding if transposed else padding | names)

    sizes = []
    sides = reference.sides_of(padding, [1] * rank, kernel, stride, dilation)
    for k, s, d, side in zip(kernel, stride, dilation, sides, strict=True):
        lacking = (k - 1) * d + 1 - sum(side)
        least = max(1, 1 - (lacking - 1) // s if transposed else lacking)
        sizes.append(least + draw(st.integers(0, 4 if small else 70 if rank == 1 else 12)))
    batch = draw(st.sampled_from([(2,), (1,), (3,), (), (0,)]))
    channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    x = draw(arrays((*batch, groups * inputs, *sizes), dtype))
    weight = draw(arrays((*channels, *kernel), dtype))
    bias = draw(st.none() | arrays((groups * outputs,), dtype))
    return x, weight, bias, stride, padding, dilation, groups


@st.composite
def transposed_geometries(draw, small=False):
    x, weight, bias, stride, padding, dilation, groups = draw(geometries(True, small))
    extra = tuple(
        draw(st.integers(0, max(pair) - 1)) for pair in zip(stride, dilation, strict=True)
    )
    return x, weight, bias, stride, padding, extra, groups, dilation


@many
@given(geometries())
def test_convolution(isa, device, case):
    check_op(CONV[case[1].ndim - 2], reference.conv, *case, device=device)


@many
@given(transposed_geometries())
def test_transposed_convolution(isa, device, case):
    check_op(TRANSPOSED[case[1].ndim - 2], reference.conv_transpose, *case, device=device)


def _tamed(case):
    """Smaller weights, so that finite differences of a second derivative stay accurate."""
    return case[0], case[1] / 8, *case[2:]


@given(geometries(small=True), transposed_geometries(small=True))
def test_second_derivatives(device, plain, transposed):
    check_op(CONV[plain[1].ndim - 2], reference.conv, *_tamed(plain), device=device, order=2)
    op = TRANSPOSED[transposed[1].ndim - 2]
    check_op(op, reference.conv_transpose, *_tamed(transposed), device=device, order=2)


@settings(max_examples=settings().max_examples // 4)
@given(geometries())
def test_any_number_of_threads_gives_the_same_bits(case):
    x, weight, _, *options = case
    x = np.concatenate([x.reshape(-1, *x.shape[1 - weight.ndim :])] * 8)

    def compute():
        inputs = as_tensor(x, requires_grad=True), as_tensor(weight, requires_grad=True)
        y = CONV[weight.ndim - 2](*inputs, None, *options)
        return [y, *ft.autograd.grad(y, inputs, y.detach())]

    assert_same_bits_on_any_threads(compute)


@given(geometries(small=True), st.sampled_from(["zeros", "reflect", "replicate", "circular"]))
def test_layer_with_each_padding_mode(device, case, mode):
    x, weight, bias, stride, padding, dilation, groups = case
    kernel, sizes = weight.shape[2:], x.shape[2 - weight.ndim :]
    sides = reference.sides_of(padding, sizes, kernel, stride, dilation)
    if mode in ("reflect", "circular"):
        assume(all(max(side) < n for side, n in zip(sides, sizes, strict=True)))
    kind = nn.Conv1d if len(kernel) == 1 else nn.Conv2d
    options = stride, padding, dilation, groups
    layer = kind(weight.shape[1] * groups, len(weight), kernel, *options, bias is not None, mode)
    assert layer.weight.shape == weight.shape
    numpy_mode = {"zeros": "constant", "replicate": "edge", "circular": "wrap"}.get(mode, mode)

    def expected(*tensors):
        return reference.conv(*tensors, *options, numpy_mode)

    check_op(layer._conv_forward, expected, x, weight, bias, device=device)


def test_sizes_may_come_from_numpy_or_tensors():
    layer = nn.Conv2d(np.int64(2), 3, ft.tensor(3), np.array([1, 2]), np.array(1))
    assert repr(layer) == repr(nn.Conv2d(2, 3, 3, (1, 2), 1))


def test_transposed_layer_reaches_a_requested_size():
    layer, x = nn.ConvTranspose2d(4, 6, 3, (2, 3), 1, groups=2), sample(2, 4, 5, 4)
    weight, bias = as_array(layer.weight), as_array(layer.bias)
    expected = reference.conv_transpose(x, weight, bias, (2, 3), (1, 1), (1, 2), 2, (1, 1))
    assert layer(ft.tensor(x)).shape == (2, 6, 9, 10)
    assert_close(layer(ft.tensor(x), output_size=(10, 12)), expected)
    assert_close(layer(ft.tensor(x), output_size=expected.shape), expected)
    with pytest.raises(ValueError, match=r"from \(9, 10\) to \(10, 12\)"):
        layer(ft.tensor(x), output_size=(11, 12))


@given(st.data(), floats, st.sampled_from([(3,), (), (0,), (2, 5), (37,), (130,)]), widths, widths)
def test_linear(isa, device, data, dtype, leading, inputs, outputs):
    x = data.draw(arrays((*leading, inputs), dtype))
    weight = data.draw(arrays((outputs, inputs), dtype)) / 4
    bias = data.draw(st.none() | arrays((outputs,), dtype))

    def expected(x, weight, bias):
        return x @ weight.T + (0 if bias is None else bias)

    check_op(F.linear, expected, x, weight, bias, device=device, order=2 if x.size < 99 else 1)


def test_embedding_sums_gradients_and_spares_the_padding_row(device):
    table = nn.Embedding(4, 2, padding_idx=-1, device=device)
    indices = np.array([[0, 3, 0], [2, 0, 3]])
    rows = table(ft.tensor(indices, device=device))
    rows.sum().backward()
    assert_equal(rows, as_array(table.weight)[indices])
    assert_equal(table.weight[3], [0, 0])
    assert_equal(table.weight.grad[:, 0], [3, 0, 1, 0])
    for bad in 4, -1:
        with pytest.raises(IndexError):
            table(ft.tensor([bad], device=device)).tolist()


def test_one_hot(device):
    indices = np.array([[0, 2], [1, 0]])
    assert_equal(F.one_hot(ft.tensor(indices, device=device)), np.eye(3)[indices])
    assert_equal(F.one_hot(ft.tensor(1, device=device), 4), [0, 1, 0, 0])
    assert F.one_hot(ft.zeros(0, dtype=ft.int64, device=device), 4).shape == (0, 4)


def test_a_call_sees_weights_written_through_numpy():
    layer, x = nn.Conv2d(16, 16, 3, bias=False), ft.ones(1, 16, 8, 8)
    layer(x)
    layer.weight.detach().numpy()[:] = 2
    assert_close(layer(x), np.full((1, 16, 6, 6), 288))


def test_the_bias_has_a_gradient_even_without_input_channels(device):
    weight = ft.ones(2, 0, 3, device=device, requires_grad=True)
    bias = ft.ones(2, device=device, requires_grad=True)
    F.conv1d(ft.ones(4, 0, 7, device=device), weight, bias).sum().backward()
    assert bias.grad.tolist() == [20, 20]
