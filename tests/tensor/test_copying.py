import copy
import pickle

import pytest
from hypothesis import given

import faltung as ft
from support import arrays, as_tensor, assert_equal

COPIERS = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "pickle_5": lambda value: pickle.loads(pickle.dumps(value, protocol=5)),
}


@pytest.fixture(params=COPIERS)
def duplicate(request):
    return COPIERS[request.param]


@given(array=arrays())
def test_a_copy_has_the_same_values_and_strides(duplicate, array, device):
    x = as_tensor(array, device, requires_grad=True)
    y = duplicate(x)
    assert_equal(y, x)
    assert (y.stride(), y.dtype, y.device) == (x.stride(), x.dtype, x.device)
    assert y.requires_grad
    assert y.is_leaf


def test_copies_share_memory_with_each_other_but_not_with_the_originals(duplicate):
    x = ft.zeros(2, 3)
    turned, row, again, same = duplicate([x.t(), x[1, 1:], x, x])
    row.fill_(1)
    assert again is same
    assert turned.tolist() == [[0, 0], [0, 1], [0, 1]]
    assert not x.any()


def test_class_and_attributes_survive(duplicate):
    x = ft.nn.Parameter(ft.ones(2), requires_grad=False)
    x.notes = [x, "frozen"]
    y = duplicate(x)
    assert (type(y), y.requires_grad, y.notes[1]) == (ft.nn.Parameter, False, "frozen")
    assert y.notes[0] is y


def test_only_a_deep_copy_of_a_plain_tensor_takes_the_gradient_along():
    x, parameter = ft.ones(2, requires_grad=True), ft.nn.Parameter(ft.ones(2))
    (x * parameter).sum().backward()
    copy.deepcopy(x).grad.zero_()
    assert x.grad.tolist() == [1, 1]
    assert copy.deepcopy(parameter).grad is None
    assert COPIERS["pickle"](x).grad is None


def test_a_shallow_copy_shares_the_memory():
    x = ft.zeros(2)
    copy.copy(x).add_(1)
    assert x.tolist() == [1, 1]


def test_a_history_cannot_be_deep_copied():
    with pytest.raises(RuntimeError, match="detach"):
        copy.deepcopy(ft.ones(2, requires_grad=True) * 2)


def test_shapes_dtypes_and_devices_pickle(duplicate):
    values = ft.Size([2, 3]), ft.float32, ft.device("cpu"), ft.channels_last
    assert repr(duplicate(values)) == repr(values)
    assert duplicate(values) == values
