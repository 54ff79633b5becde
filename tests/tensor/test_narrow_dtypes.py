"""int8, int16, int32 and float16."""

import io
import pickle

import numpy as np
import pytest

import faltung as ft
import faltung.nn.functional as F
from support import assert_close, assert_equal, sample

INTEGERS = ["int8", "int16", "int32"]
NAMES = [*INTEGERS, "float16"]


def narrow(array, device="cpu"):
    return ft.tensor(array, dtype=getattr(ft, array.dtype.name), device=device)


def check(tensor, array):
    assert tensor.dtype.name == array.dtype.name
    np.testing.assert_array_equal(tensor.cpu().numpy(), array)


@pytest.mark.parametrize("name", INTEGERS)
def test_integers_wrap_as_numpys_do(name, device):
    limits = np.iinfo(name)
    a = np.array([[limits.min, -7, 0], [5, 100, limits.max]], name)
    x = narrow(a, device)
    check(x * x + 3, a * a + 3)
    check(~x // 4 - abs(x), ~a // 4 - abs(a))
    check(x.sum(0), a.sum(0, np.int64))
    check(x.amin(1), a.min(1))
    check(x.flatten().flip(0).sort().values, a.ravel())
    check(x.t().contiguous(), a.T)
    assert_close(x / 2, a / 2)


def test_float16_rounds_as_numpy_does(device):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    check(narrow(halves, device).float(), halves.astype(np.float32))
    finite = np.sort(halves[np.isfinite(halves)]).astype(np.float32)
    ties = np.append((finite[1:] + finite[:-1]) / 2, np.float32([65519, 65520, 1e9]))
    with np.errstate(over="ignore"):
        check(ft.tensor(ties, device=device).half(), ties.astype(np.float16))
    assert (ft.full((1,), 0.1, dtype=ft.half, device=device) == 0.1).item()


def test_float16_gives_the_float32_result_rounded_once(device):
    x, weight = (narrow(sample(*s).astype(np.float16), device) for s in [(2, 4, 9), (3, 4, 2)])
    for op in (
        F.conv1d,
        lambda x, _: x.softmax(1),
        lambda x, _: x.var(2),
        lambda x, w: x.mean() * w,
    ):
        result = op(x.requires_grad_(), weight)
        assert result.dtype is ft.autograd.grad(result, x, result)[0].dtype is ft.float16
        assert_close(result.float(), op(x.float(), weight.float()), 2**-10)


def test_promotion():
    def mixed(*dtypes):
        tensors = [ft.ones(1, dtype=dtype) for dtype in dtypes]
        assert ft.cat(tensors).dtype is (tensors[0] * tensors[1]).dtype
        return ft.result_type(*tensors)

    assert mixed(ft.uint8, ft.int8) is mixed(ft.int16, ft.uint8) is ft.int16
    assert mixed(ft.float16, ft.bfloat16) is ft.float32
    assert mixed(ft.int64, ft.float16) is ft.float16
    assert (ft.ones(1, dtype=ft.int8) + ft.tensor(1)).dtype is ft.int8


def test_what_was_widened_still_is():
    assert ft.ones(1).int().dtype is ft.from_numpy(np.ones(1, np.int32)).dtype is ft.int64
    assert ft.tensor(np.ones(1, np.float16)).dtype is ft.float32


def test_int32_serves_as_an_index(device):
    x, index = ft.arange(6.0, device=device).view(3, 2), narrow(np.int32([2, 0]), device)
    for picked in (x[index], x.index_select(0, index), F.embedding(index, x)):
        assert_equal(picked, [[4, 5], [0, 1]])
    assert_equal(x[:, 0].scatter(0, index, 9.0), [9, 2, 9])


@pytest.mark.parametrize("dtype", [ft.float16, ft.bfloat16, ft.float32, ft.float64])
def test_rounding_takes_no_random_integer_out_of_its_range(dtype):
    start = int(8 / ft.finfo(dtype).eps)  # From here on, the dtype holds every eighth integer.
    assert ft.randint(start + 1, start + 24, (500,), dtype=dtype).unique().tolist() == [
        start + 8,
        start + 16,
    ]
    assert ft.randint(-start - 15, -start, (500,), dtype=dtype).unique().tolist() == [-start - 8]


def test_numbers_must_fit():
    for make in (
        lambda: ft.tensor([128], dtype=ft.int8),
        lambda: ft.full((1,), 2**15, dtype=ft.int16),
        lambda: ft.randint(2**31 + 1, (1,), dtype=ft.int32),
        lambda: ft.randint(100_000, (1,), dtype=ft.float16),
        lambda: ft.randint(-70_000, 0, (1,), dtype=ft.float16),
        lambda: ft.randint(4097, 4099, (1,), dtype=ft.float16),
        lambda: ft.randperm(129, dtype=ft.int8),
        lambda: ft.randperm(2050, dtype=ft.float16),
    ):
        with pytest.raises(ValueError, match="does not fit"):
            make()
    assert ft.randint(-128, 128, (2000,), dtype=ft.int8).unique().numel() == 256
    assert ft.randperm(2049, dtype=ft.float16).sort().values.tolist() == [*range(2049)]
    assert ft.rand(50_000, dtype=ft.float16).max() < 1


@pytest.mark.parametrize("name", NAMES)
def test_files_pickles_and_dlpack_keep_them(name, device):
    array = np.arange(-3, 3).astype(name)
    x, files = narrow(array, device), [io.BytesIO(), io.BytesIO()]
    ft.save({"x": x, "dtype": x.dtype}, files[0])
    ft.save(ft.freeze(lambda y: y.to(x.dtype) + x, ft.ones(6, device=device)), files[1])
    loaded, frozen = (ft.load(io.BytesIO(file.getvalue())) for file in files)
    for copy in (
        loaded["x"],
        frozen.to(device)(ft.zeros(6, device=device)),
        pickle.loads(pickle.dumps(x)),
        ft.from_dlpack(x),
    ):
        check(copy, array)
    assert loaded["dtype"] is x.dtype
    assert x.numpy(force=True).dtype == name


@pytest.mark.parametrize("name", NAMES)
def test_a_frozen_model_takes_them_as_tensors_and_as_arrays(name):
    array = np.arange(-3, 3).astype(name)
    frozen = ft.freeze(lambda x: x * 2, narrow(array))
    check(frozen(narrow(array)), array * 2)
    np.testing.assert_array_equal(frozen(array), array * 2, strict=True)


@pytest.mark.parametrize("name", NAMES)
def test_a_list_of_such_tensors_keeps_their_dtype(name):
    array = np.array([3, -4], name)
    check(ft.tensor(list(narrow(array))), array)


def test_autocast_widens_float16_that_meets_float32():
    with ft.autocast("cpu"):
        sums = ft.ones(2).scatter_add(0, ft.tensor([1]), ft.ones(1).half())
    check(sums, np.float32([1, 2]))


def test_images_of_narrow_integers_saturate():
    transforms = ft.data.transforms.functional
    edge = narrow(np.int8([[[-128, -128, 127, 127]]]))
    expected = transforms.resize(edge.float(), [1, 9], "bicubic").round().clamp(-128, 127)
    assert_equal(transforms.resize(edge, [1, 9], "bicubic").float(), expected)
    levels = narrow(np.int16([[[100, 30_000]]]))
    check(transforms.adjust_brightness(levels, 2), np.int16([[[200, 32_767]]]))


def test_float16_is_ordered_and_summed(device):
    array = np.float16([[0.5, -3, 2], [np.inf, 0.25, -1]])
    x = narrow(array, device)
    check(x.sort(1).values, np.sort(array, 1))
    check(x.argmax(1), array.argmax(1))
    check(x.amin(0), array.min(0))
    check(x.sum(0), array.sum(0))
    check(x.cumsum(1), array.cumsum(1))
