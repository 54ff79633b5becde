from functools import partial

import numpy as np
import pytest

import faltung as ft
from support import assert_close, assert_equal


@pytest.fixture
def float64_by_default():
    ft.set_default_dtype(ft.float64)
    yield
    ft.set_default_dtype(ft.float32)


@pytest.mark.parametrize("factory", [ft.zeros, ft.ones, ft.empty, ft.rand, ft.randn])
def test_sizes_come_one_by_one_or_together(factory, device):
    for x in (factory(2, 3), factory((2, 3)), factory([2, 3]), factory(size=ft.Size([2, 3]))):
        assert (x.shape, x.dtype, x.requires_grad) == ((2, 3), ft.float32, False)
    x = factory((), dtype=ft.float64, device=device, requires_grad=True)
    assert (x.shape, x.dtype, x.device.type, x.is_leaf, x.requires_grad) == (
        (),
        ft.float64,
        device,
        True,
        True,
    )


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (True, ft.bool),
        (3, ft.int64),
        (0.5, ft.float32),
        (np.int32(3), ft.int64),
        (ft.tensor(0.5), ft.float32),
    ],
)
def test_full_takes_its_dtype_from_the_value(value, dtype, device):
    x = ft.full((2,), value, device=device)
    assert (x.tolist(), x.dtype) == ([value] * 2, dtype)


def test_like_and_new_forms_inherit_dtype_and_device(device):
    x = ft.ones(2, 3, dtype=ft.uint8, device=device)
    results = {
        0: [ft.zeros_like(x), x.new_zeros(2, 3), x.new(2, 3), x.clone().zero_()],
        1: [ft.ones_like(x), x.new_ones((2, 3)), ft.randint_like(x, 1, 2)],
        7: [
            ft.full_like(x, 7),
            x.new_full((2, 3), 7),
            x.new_tensor([[7] * 3] * 2),
            x.new_empty(2, 3).fill_(7),
        ],
    }
    for value, tensors in results.items():
        for tensor in tensors:
            assert (tensor.dtype, tensor.device) == (x.dtype, x.device)
            assert_equal(tensor, np.full((2, 3), value))
    assert ft.ones_like(x, dtype=ft.float32, requires_grad=True).is_leaf


def test_like_forms_keep_the_layout_unless_asked():
    x = ft.ones(2, 3, 4, 5).contiguous(ft.channels_last)
    assert ft.zeros_like(x).stride() == x.stride()
    assert ft.empty(x.shape, memory_format=ft.channels_last).stride() == x.stride()
    assert ft.zeros_like(x, memory_format=ft.contiguous_format).is_contiguous()


@pytest.mark.parametrize(
    "bounds", [(5,), (0,), (2, 9, 3), (5, -1, -2), (2.5,), (0, 1, 0.1), (2**60, 2**60 + 3)], ids=str
)
def test_arange_matches_numpy(bounds, device):
    x, expected = ft.arange(*bounds, device=device), np.arange(*bounds)
    assert x.dtype == (ft.float32 if expected.dtype.kind == "f" else ft.int64)
    assert_close(x, expected)


def test_spaced_numbers_and_identities_match_numpy(device):
    assert_close(ft.linspace(-1, ft.tensor(2), 7, device=device), np.linspace(-1, 2, 7))
    assert_close(ft.logspace(0, 3, 4, base=2, device=device), [1, 2, 4, 8])
    assert ft.linspace(0, 1, 1).dtype == ft.float32
    for shape in [(3,), (2, 4), (4, 2), (0,)]:
        assert_equal(ft.eye(*shape, device=device, requires_grad=True), np.eye(*shape))


def test_the_legacy_constructors_take_sizes_or_data():
    assert ft.Tensor().shape == (0,)
    assert ft.Tensor(2).shape == ft.Tensor(ft.Size([2])).shape == (2,)
    assert ft.Tensor(2, 3).shape == (2, 3)
    assert repr(ft.Tensor([2, 3])) == repr(ft.Tensor(np.array([2, 3]))) == "tensor([2., 3.])"
    labels = ft.LongTensor([1, 2])
    assert (labels.tolist(), labels.type()) == ([1, 2], "faltung.LongTensor")
    assert isinstance(labels, ft.LongTensor)
    assert not isinstance(labels, ft.FloatTensor)


@pytest.mark.usefixtures("float64_by_default")
def test_the_default_dtype_governs_new_floats():
    made = ft.tensor(0.1), ft.zeros(1), ft.full((1,), 0.5), ft.arange(2.0), ft.rand(1), ft.Tensor(1)
    assert {x.dtype for x in made} == {ft.get_default_dtype()} == {ft.float64}


def test_limits_are_python_numbers():
    info = ft.finfo(ft.float32)
    assert (info.eps, info.tiny, info.bits, type(info.max)) == (2.0**-23, 2.0**-126, 32, float)
    assert (ft.iinfo(ft.uint8).max, ft.iinfo(ft.int16).min) == (255, -32768)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("ft.linspace(0.9, 10.9, 4, dtype=ft.int64)", [0, 3, 6, 10]),
        ("ft.logspace(0.5, 2.7, 4, dtype=ft.int64)", [1, 4, 21, 100]),
        ("ft.arange(0.5, 4.2, 1.5, dtype=ft.int64)", [0, 1, 2, 3]),
        ("ft.arange(0.0, -8.000001, -4.0, dtype=ft.int64)", [0, -4]),
        ("ft.nn.functional.hardtanh(ft.tensor([-5, 1, 5]), -2.5, 2.5)", [-2, 1, 2]),
        ("ft.tensor([True, False]).square()", [1, 0]),
        ("ft.diff(ft.tensor([1, 2]), n=0, prepend=ft.tensor([0]))", [1, 2]),
    ],
)
def test_integer_results_are_pytorchs(code, expected):
    result = eval(code)
    assert (result.dtype, result.tolist()) == (ft.int64, expected)


def test_arange_of_bytes_steps_by_the_whole_part():
    assert_equal(ft.arange(-0.9, 2.1, 2.0, dtype=ft.uint8), [0, 2])
    assert_equal(ft.arange(1, 6, 1.5, dtype=ft.uint8), [1, 2, 3, 4])


def test_factories_take_the_one_layout():
    x = ft.ones(2)
    makers = [
        *(
            partial(f, 2)
            for f in (ft.empty, ft.zeros, ft.ones, ft.eye, ft.arange, ft.rand, ft.randn)
        ),
        *(partial(f, 2) for f in (ft.randperm, ft.hann_window, ft.fft.fftfreq, x.new_zeros)),
        *(partial(f, x) for f in (ft.empty_like, ft.zeros_like, ft.ones_like, ft.randn_like)),
        partial(ft.full, (2,), 3),
        partial(ft.full_like, x, 3),
        partial(ft.randint, 3, (2,)),
        partial(ft.linspace, 0, 1, 2),
        partial(x.new_tensor, [1, 2]),
    ]
    for make in makers:
        result = make(layout=x.layout)
        assert (result.layout, result.shape, result.dtype) == (
            ft.strided,
            make().shape,
            make().dtype,
        )
        with pytest.raises(TypeError, match="only layout"):
            make(layout="sparse")
