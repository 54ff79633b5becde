"""Tensors share memory exactly where PyTorch's do, whichever layout the kernels chose.

In PyTorch every result in `RESULTS` is row-major, so a row-major NumPy array predicts it.
"""

import copy
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import faltung as ft
import faltung.nn.functional as F
from support import as_array, assert_close, assert_equal, sample


def values(*shape):
    return ft.tensor(sample(*shape))


def features(x=None):
    """A convolution's result, of shape (2, 4, 4, 6)."""
    return F.conv2d(values(2, 3, 4, 6) if x is None else x, values(4, 3, 3, 3), padding=1)


# Each takes a convolution's result.
RESULTS = {
    "conv2d": lambda y: y,
    "conv1d": lambda y: F.conv1d(y.sum(2), values(4, 4, 3)),
    "conv_transpose2d": lambda y: F.conv_transpose2d(y, values(4, 4, 2, 2)),
    "max_pool2d": lambda y: F.max_pool2d(y, 2),
    "avg_pool2d": lambda y: F.avg_pool2d(y, 2),
    "adaptive_avg_pool2d": lambda y: F.adaptive_avg_pool2d(y, 3),
    "batch_norm": lambda y: F.batch_norm(y, None, None, training=True),
    "batch_norm in eval mode": lambda y: F.batch_norm(y, values(4), values(4).exp()),
    "group_norm": lambda y: F.group_norm(y, 2),
    "instance_norm": F.instance_norm,
    "layer_norm": lambda y: F.layer_norm(y, (6,)),
    "nearest": lambda y: F.interpolate(y, scale_factor=2),
    "bilinear": lambda y: F.interpolate(y, (3, 5), mode="bilinear"),
    "pad": lambda y: F.pad(y, (1, 0)),
    "reflect": lambda y: F.pad(y, (1, 1, 0, 1), "reflect"),
    "cat": lambda y: ft.cat([y, -y], 1),
    "pixel_shuffle": lambda y: F.pixel_shuffle(ft.cat([y, -y, 2 * y], 1), 2),
    "activation": F.silu,
    "sum": lambda y: y + y.cos(),
    "gate": lambda y: y * y.mean((2, 3), keepdim=True),
    "clone": lambda y: y.clone(),
    "double": lambda y: y.double(),
}
SHARING = {
    "view": lambda y: y.view(2, -1),
    "reshape": lambda y: y.reshape(2, -1),
    "flatten": lambda y: y.flatten(1),
    "ravel": lambda y: y.ravel(),
    "contiguous": lambda y: y.contiguous(),
    "batch with channels": lambda y: y.flatten(0, 1),
    "of a sample": lambda y: y[1].flatten(),
    "of some channels": lambda y: y[:, 1:].flatten(1),
    "contiguous channel": lambda y: y[1, 2].contiguous(),
    "slice of a reshape": lambda y: y.reshape(-1)[3::5],
    "there and back": lambda y: y.movedim(1, -1).movedim(-1, 1).reshape(-1, 2),
}
DETACHED = {
    "data": lambda y: y.data.view(-1),
    "detach": lambda y: y.detach().flatten(1),
    "shallow copy": lambda y: copy.copy(y).flatten(1),
    "data of a reshape": lambda y: y.reshape(2, -1).data,
}
COPYING = {
    "channels last, contiguous": lambda y: y.movedim(1, -1).contiguous(),
    "channels last, reshape": lambda y: y.movedim(1, -1).reshape(-1, y.shape[1]),
    "channels last, ravel": lambda y: y.movedim(1, -1).ravel(),
    "tokens": lambda y: y.flatten(2).transpose(1, 2).contiguous(),
    "some channels, contiguous": lambda y: y[:, 1:].contiguous(),
    "some columns, flatten": lambda y: y[..., 1:].flatten(1),
    "clone": lambda y: y.clone().flatten(),
}
each_result = pytest.mark.parametrize("result", RESULTS)


def places(view, y):
    """The row-major position in `y` of each element of `view(y)`."""
    return as_array(view(ft.arange(y.numel()).view(y.shape)))


def copy_of(y):
    """Its values, read without handing out its memory."""
    return np.array(y.tolist())


@each_result
@pytest.mark.parametrize("name", SHARING | DETACHED)
def test_a_write_to_either_side_is_seen_through_the_other(result, name, device):
    view, y = (SHARING | DETACHED)[name], RESULTS[result](features()).to(device)
    expected, index = copy_of(y), places(view, y)
    earlier, other = y[1:], view(y)
    other.neg_()
    expected.flat[index] *= -1
    assert_equal(copy_of(y), expected)
    y[:, 1] = expected[:, 1] = 3
    earlier[..., 0] = expected[1:, ..., 0] = 4
    assert_equal(copy_of(other), expected.take(index))
    assert_equal(copy_of(earlier), expected[1:])


@each_result
@pytest.mark.parametrize("name", COPYING)
def test_a_copy_and_its_source_go_their_own_ways(result, name):
    y = RESULTS[result](features())
    expected, other = copy_of(y), COPYING[name](y)
    other.neg_()
    assert_equal(copy_of(y), expected)
    y.zero_()
    assert_equal(copy_of(other), -expected.take(places(COPYING[name], y)))


@pytest.mark.parametrize("shuffle", [F.pixel_shuffle, F.pixel_unshuffle])
def test_a_shuffle_that_moves_nothing_is_a_copy(shuffle):
    y = features()
    shuffle(y, 1).zero_()
    assert_equal(y, features())


def test_asking_for_channels_last_copies_once():
    y = features()
    expected, last = copy_of(y), y.contiguous(memory_format=ft.channels_last)
    last.contiguous(memory_format=ft.channels_last).zero_()
    assert not last.any()
    assert_equal(y, expected)


def test_a_result_follows_an_input_that_was_made_channels_last():
    y = features(values(2, 3, 4, 6).contiguous(memory_format=ft.channels_last))
    expected = copy_of(y)
    y.contiguous().zero_(), y.flatten(1).zero_()
    assert_equal(copy_of(y), expected)
    y.permute(0, 2, 3, 1).contiguous().zero_()
    assert not y.any()


@pytest.mark.parametrize("flat", ["view", "reshape", "flatten"])
def test_a_mask_is_filled_through_its_flat_form(flat):
    y, flat = features(), SHARING[flat]
    mask = ft.zeros_like(y)
    flat(mask).scatter_(1, flat(y).argmax(1, keepdim=True), 1.0)
    assert_equal(mask, y == y.amax((1, 2, 3), keepdim=True))


def test_two_reshapes_see_each_other_after_their_source_is_gone():
    y = features()
    rows, flat = y.reshape(8, -1), y.flatten()
    del y
    rows[1] = 7
    assert flat[24:48].tolist() == [7] * 24


@each_result
@pytest.mark.parametrize("name", ["view", "reshape", "contiguous", "of a sample"])
@pytest.mark.parametrize("is_taken_before", [True, False])
def test_numpy_arrays_of_both_sides_share_too(result, name, is_taken_before):
    y = RESULTS[result](features())
    expected, index = copy_of(y), places(SHARING[name], y)
    array = y.numpy() if is_taken_before else None
    other = SHARING[name](y)
    other_array, array = other.numpy(), array if is_taken_before else y.numpy()
    array[:, 0] = expected[:, 0] = 5
    other_array *= -1
    other.mul_(2)
    expected.flat[index] *= -2
    y[..., 1] = expected[..., 1] = 6
    for whole, part in (array, other_array), (copy_of(y), copy_of(other)):
        assert_equal(whole, expected)
        assert_equal(part, expected.take(index))


@pytest.mark.parametrize("export", [lambda y: y.numpy(), np.from_dlpack], ids=["numpy", "dlpack"])
def test_an_array_of_a_part_stays_a_view_when_the_whole_is_reshaped(export):
    y = features()
    channel = export(y[:, 1])
    y.view(2, -1)[:, 24:48] = 9
    assert (channel == 9).all()


def test_numpys_own_reshape_shares():
    y = features()
    y.numpy().reshape(2, -1)[:, :24] = 9
    assert (y[:, 0] == 9).all()


@each_result
@pytest.mark.parametrize("name", SHARING | COPYING)
def test_gradients_follow_the_writes(result, name):
    view, gradients = (SHARING | COPYING)[name], []
    for writes in True, False:
        x, gain = values(2, 3, 4, 6).requires_grad_(), ft.tensor(3.0, requires_grad=True)
        y = RESULTS[result](features(x))
        index = places(view, y)
        if writes:
            other = view(y)
            other.add_(gain).mul_(2)
            y[:, 1] = 0
        else:
            moved, kept = np.zeros(y.shape, bool), np.ones(y.shape, np.float32)
            moved.flat[index], kept[:, 1] = name in SHARING, 0
            changed = (y + gain) * 2
            y = ft.where(ft.tensor(moved), changed, y) * ft.tensor(kept)
            other = (y if name in SHARING else changed).take(ft.tensor(index))
        ((y * values(*y.shape)).sum() + (other * values(*other.shape).cos()).sum()).backward()
        gradients.append((x.grad, gain.grad))
    for got, expected in zip(*gradients, strict=True):
        assert_close(got, expected)


@pytest.mark.parametrize("mode", [ft.enable_grad, ft.no_grad])
def test_a_write_through_a_reshape_spares_a_value_that_backward_needs(mode):
    x = features().requires_grad_()
    loss = (y := x * 1).square().sum()
    with mode():
        y.flatten(1).zero_()
    loss.backward()
    assert not y.any()
    assert_equal(x.grad, 2 * features())


def test_a_write_to_a_copy_spoils_no_value_that_backward_needs():
    y = features().requires_grad_() * 1
    y.retain_grad()
    loss = y.square().sum()
    y.permute(0, 2, 3, 1).contiguous().zero_()
    loss.backward()
    assert_equal(y.grad, 2 * features())


@each_result
def test_as_strided_takes_row_major_strides(result):
    y = RESULTS[result](features())
    expected, (n, c, *rest) = copy_of(y), y.shape
    plane, rows = math.prod(rest), expected.reshape(n, c, -1)
    corners = y.as_strided((n, c), (c * plane, plane))
    assert_equal(copy_of(corners), rows[..., 0])
    assert_equal(copy_of(y.as_strided((3, 2), (1, 2), 1)), expected.take([[1, 3], [2, 4], [3, 5]]))
    assert_equal(copy_of(y[1, 1:].as_strided((plane,), (1,))), rows[1, 1])
    corners.zero_()
    rows[..., 0] = 0
    assert_equal(copy_of(y), expected)


def test_as_strided_has_the_gradient_of_the_elements_that_it_shows():
    x = values(2, 3, 4, 6).requires_grad_()
    got = ft.autograd.grad(features(x).as_strided((2, 4), (96, 24), 1).square().sum(), x)
    assert_close(got[0], ft.autograd.grad(features(x)[:, :, 0, 1].square().sum(), x)[0])


@each_result
@pytest.mark.parametrize("between", [lambda y: None, lambda y: y.flatten(1)], ids=["", "reshaped"])
def test_as_strided_takes_the_strides_that_stride_gave(result, between):
    y = RESULTS[result](features())
    expected, part = copy_of(y), y[1, 1:]
    strides, offset = y.stride(), part.storage_offset()
    _alive = between(y)
    assert_equal(copy_of(y.as_strided(y.shape, strides)), expected)
    assert_equal(copy_of(y.detach().as_strided(part.shape, strides[1:], offset)), expected[1, 1:])


def test_a_reshape_shares_even_after_the_strides_were_read():
    y = features()
    strides = y.stride()
    y.flatten(1)[:, :24] = 9
    assert (y[:, 0] == 9).all()
    assert (y.as_strided((2, 4, 6), (strides[0], *strides[2:])) == 9).all()


def _reshape(t, a, number):
    first = [n for n in range(1, a.size + 1) if a.size % n == 0]
    shape = (first[number % len(first)], -1)
    return t.reshape(shape), a.reshape(shape)


def _flatten(t, a, number):
    start = number % a.ndim
    return t.flatten(start), a.reshape(*a.shape[:start], -1)


def _slice(t, a, number):
    axis = number % a.ndim
    cut = [slice(a.shape[axis] // 2, None), slice(0, None, 2), slice(1)][number // 4 % 3]
    return t[(slice(None),) * axis + (cut,)], a[(slice(None),) * axis + (cut,)]


# Each takes a tensor, its twin in NumPy and any number, and gives another such pair.
STEPS = {
    "reshape": _reshape,
    "flatten": _flatten,
    "slice": _slice,
    "select": lambda t, a, n: (t[n % len(a)], a[n % len(a)]) if a.ndim > 1 else (t, a),
    "move": lambda t, a, n: (t.movedim(n % a.ndim, -1), np.moveaxis(a, n % a.ndim, -1)),
    "ravel": lambda t, a, n: (t.ravel(), a.ravel()),
    "contiguous": lambda t, a, n: (t.contiguous(), np.ascontiguousarray(a)),
    "detach": lambda t, a, n: (t.detach() if n % 2 else t.data, a),
    "numpy": lambda t, a, n: (ft.from_numpy(t.numpy()), a),
    "negate": lambda t, a, n: (t.neg_(), np.multiply(a, -1, out=a)),
    "fill": lambda t, a, n: (t[..., -1:].fill_(n), (a[..., -1:].fill(n), a[..., -1:])[1]),
}
numbers = st.integers(0, 11)
programs = st.lists(st.tuples(st.sampled_from([*STEPS, "forget"]), numbers, numbers), max_size=10)


@settings(max_examples=15 * settings().max_examples)
@given(st.sampled_from(list(RESULTS)), programs)
def test_any_chain_of_views_and_writes_does_what_numpy_does_on_a_row_major_array(result, program):
    live = [(y := RESULTS[result](features()), copy_of(y))]
    del y
    for name, back, number in program:
        place = -1 - back % len(live)
        if name != "forget":
            live.append(STEPS[name](*live[place], number))
        elif len(live) > 1:
            del live[place]
    # A write to each shows what it shares with each other one.
    for number, (tensor, array) in enumerate(live):
        for pair in live:
            assert_equal(copy_of(pair[0]), pair[1])
        tensor.fill_(number), array.fill(number)
    for tensor, array in live:
        assert_equal(tensor, array)


# The rest read only the side that they wrote to, so a copy serves them as well as a view.


@pytest.mark.parametrize("name", ["reshape", "flatten", "ravel", "contiguous", *COPYING])
def test_a_reshape_may_be_written_while_its_source_lives_on_unread(name):
    view, y = (SHARING | COPYING)[name], features()
    expected, _alive = copy_of(y).take(places(view, y)), (y[0], y.numpy())
    assert_equal(view(y).relu_(), np.maximum(expected, 0))


def test_a_source_may_be_written_while_its_reshape_lives_on_unread():
    y = features()
    expected, _alive = copy_of(y), (y.flatten(1), y.contiguous())
    y += y
    assert_equal(y, 2 * expected)


@pytest.mark.parametrize("name", SHARING)
def test_reshaping_a_value_that_backward_needs_is_no_write(name):
    x, gradients = values(2, 3, 4, 6).requires_grad_(), []
    for view in SHARING[name], lambda y: y.take(ft.tensor(places(SHARING[name], y))):
        y = F.batch_norm(features(x), None, None, training=True).relu()
        loss = F.max_pool2d(F.conv2d(y, values(2, 4, 1, 1)), 2).square().sum()
        gradients += ft.autograd.grad(loss + view(y).square().sum(), x)
    assert_close(*gradients)


def test_a_write_may_read_a_reshape_of_its_own_target():
    y = features()
    expected = copy_of(y)
    y.copy_(y.flatten(1).softmax(1).view_as(y))
    assert_close(y, ft.tensor(expected).flatten(1).softmax(1).view(y.shape))


def test_a_gradient_may_be_reshaped_and_then_added_to():
    x = features().requires_grad_()
    for count in 1, 2:
        F.avg_pool2d(x, 2).sum().backward()
        assert x.grad.view(-1).tolist() == [count / 4] * x.numel()


def test_view_takes_strides_that_pytorch_refuses():
    y = features()
    expected = copy_of(y).transpose(0, 2, 3, 1).reshape(-1, 4)
    assert_equal(y.permute(0, 2, 3, 1).view(-1, 4), expected)
    assert_equal(features().permute(0, 2, 3, 1).view(-1, 4).neg_(), -expected)


def test_memory_that_numpy_has_given_back_does_not_undo_later_writes():
    y = features()
    y.stride()  # so that NumPy gets the memory as it is stored
    row, lent = y[0], y.numpy()
    flat = y.view(-1)
    del lent
    flat.zero_()
    assert not flat.numpy().any()
    assert not row.numpy().any()


def test_a_source_that_only_backward_keeps_does_not_undo_writes_to_its_copied_view():
    x = values(2, 3).requires_grad_()
    y = x.exp()
    loss, flat = y.sum(), y.detach().t().view(-1)
    del y
    flat.zero_()
    assert not flat.numpy().any()
    loss.backward()
    assert_close(x.grad, x.exp())


@pytest.mark.parametrize("copied", [ft.Tensor.contiguous, ft.flatten])
def test_a_gradient_reads_a_copy_whose_source_was_written_since(copied):
    y = features()
    expected = as_array(y).transpose(0, 2, 3, 1).copy()
    z = copied(y.permute(0, 2, 3, 1))
    weight = ft.ones(z.shape, requires_grad=True)
    loss = (z * weight).sum()
    y.zero_()
    loss.backward()
    assert_equal(weight.grad, expected.reshape(z.shape))


def test_a_gradient_that_numpy_can_see_is_not_added_to():
    arrays = []

    class Mirrored(ft.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)

        @staticmethod
        def backward(ctx, grad):
            y = features().fill_(3)
            arrays.append(y.numpy())
            return y.view(-1)

    x = ft.ones(192, requires_grad=True)
    (x.sum() + Mirrored.apply(x).sum()).backward()
    assert (arrays[0] == 3).all()
    assert_equal(x.grad, np.full(192, 4))
