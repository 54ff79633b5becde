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


def test_numbers_must_fit():
    for make in (
        lambda: ft.tensor([128], dtype=ft.int8),
        lambda: ft.full((1,), 2**15, dtype=ft.int16),
        lambda: ft.randint(2**31 + 1, (1,), dtype=ft.int32),
    ):
        with pytest.raises(ValueError, match="does not fit"):
            make()
    assert ft.randint(-128, 128, (2000,), dtype=ft.int8).unique().numel() == 256
    assert ft.rand(50_000, dtype=ft.float16).max() < 1


@pytest.mark.parametrize("name", NAMES)
def test_files_pickles_and_dlpack_keep_them(name):
    array = np.arange(-3, 3).astype(name)
    x, files = narrow(array), [io.BytesIO(), io.BytesIO()]
    ft.save({"x": x, "dtype": x.dtype}, files[0])
    ft.save(ft.freeze(lambda y: y.to(x.dtype) + x, ft.ones(6)), files[1])
    loaded, frozen = (ft.load(io.BytesIO(file.getvalue())) for file in files)
    for copy in (
        loaded["x"],
        frozen(ft.zeros(6)),
        pickle.loads(pickle.dumps(x)),
        ft.from_dlpack(x),
    ):
        check(copy, array)
    assert loaded["dtype"] is x.dtype
