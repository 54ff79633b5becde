import gc
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import faltung as ft
from support import arrays, assert_equal, floats, run_python

DTYPES = floats | st.sampled_from([np.bool_, np.uint8, np.int64])


def misaligned():
    array = np.zeros(13, np.uint8)[1:].view(np.float32)
    array[:] = [1, 2, 3]
    return array


def field_of_records():
    records = np.array([(0, 1), (0, 2), (0, 3)], [("flag", "u1"), ("value", "f4")])
    return records["value"]


UNSHAREABLE = {
    "reversed": (np.array([3.0, 2, 1])[::-1], ft.float64),
    "misaligned": (misaligned(), ft.float32),
    "field": (field_of_records(), ft.float32),
    "byte-swapped": (np.array([1, 2, 3], np.dtype("f4").newbyteorder()), ft.float32),
    "float16": (np.array([1, 2, 3], np.float16), ft.float32),
    **{
        name: (np.array([1, 2, 3], name), ft.int64)
        for name in ("int8", "int16", "int32", "uint16", "uint32", "uint64")
    },
}


@given(array=arrays(dtype=DTYPES))
def test_numpy_and_dlpack_share_memory_both_ways(array):
    for x in (
        ft.from_numpy(array),
        ft.as_tensor(array),
        ft.from_dlpack(array),
        ft.from_dlpack(array.__dlpack__()),
    ):
        for back in (x.numpy(), np.asarray(x), np.from_dlpack(x), ft.from_dlpack(x).numpy()):
            assert back.dtype == array.dtype
            assert_equal(back, array)
            assert array.size == 0 or back.ctypes.data == array.ctypes.data


def test_writes_show_on_both_sides():
    array = np.zeros(3, np.float32)
    x = ft.from_numpy(array)
    x[0], array[1], x.numpy()[2] = 1, 2, 3
    assert x.tolist() == array.tolist() == [1, 2, 3]


def test_copying_calls_do_not_share():
    array = np.ones(2, np.float32)
    x = ft.from_numpy(array)
    copies = [
        ft.tensor(array),
        ft.tensor(x),
        ft.tensor(memoryview(array)),
        np.array(x),
        np.from_dlpack(x, copy=True),
    ]
    array[:] = 0
    assert all(copy.tolist() == [1, 1] for copy in copies)


@pytest.mark.parametrize("convert", [ft.tensor, ft.from_numpy, ft.as_tensor, ft.from_dlpack])
@pytest.mark.parametrize("name", UNSHAREABLE)
def test_arrays_that_cannot_be_shared_are_copied(convert, name):
    array, dtype = UNSHAREABLE[name]
    assert (convert(array).tolist(), convert(array).dtype) == ([1, 2, 3], dtype)


def test_a_read_only_array_is_shared_but_never_written():
    array = np.frombuffer(bytes([1, 2]), np.uint8)
    x = ft.from_numpy(array)
    assert x.data_ptr() == array.ctypes.data
    assert not x.numpy().flags.writeable
    for write in (x.zero_, lambda: x.add_(1), lambda: x.__setitem__([0], 1), x[:1].random_):
        with pytest.raises(ValueError, match="read-only"):
            write()
    assert ft.tensor(array).add_(1).tolist() == [2, 3]


def test_bools_with_stray_bits_count_as_true():
    x = ft.from_numpy(np.array([0, 2, 255], np.uint8).view(np.bool_))
    assert (x.sum().item(), (x & x.flip(0)).tolist(), x.float().tolist()) == (
        2,
        [False, True, False],
        [0, 1, 1],
    )


def test_shared_memory_lives_exactly_as_long_as_its_last_user():
    array = np.arange(4.0)
    alive = weakref.ref(array)
    back = ft.from_numpy(array)[1:].numpy()
    del array
    gc.collect()
    assert back.tolist() == [1, 2, 3]
    del back
    assert alive() is None


def test_a_capsule_is_used_once():
    capsule = ft.ones(2).__dlpack__()
    ft.from_dlpack(capsule)
    with pytest.raises((ValueError, TypeError), match="capsule"):
        ft.from_dlpack(capsule)


def test_only_tensors_without_a_gradient_are_exported():
    x = ft.ones(2, requires_grad=True)
    for export in (x.numpy, lambda: np.asarray(x)):
        with pytest.raises(RuntimeError, match="detach"):
            export()
    with pytest.raises(BufferError, match="detach"):
        np.from_dlpack(x)
    assert x.numpy(force=True).tolist() == x.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("data", "dtype", "values"),
    [
        (1.5, ft.float32, 1.5),
        ([], ft.float32, []),
        ([[True], [False]], ft.bool, [[True], [False]]),
        ((1, True), ft.int64, [1, 1]),
        ([1, 0.5], ft.float32, [1, 0.5]),
        (range(2), ft.int64, [0, 1]),
        ([2**62 + 1], ft.int64, [2**62 + 1]),
        (np.float64(0.1), ft.float64, 0.1),
        ([1.0, np.float64(0.1)], ft.float64, [1, 0.1]),
        ([1.0, np.float32(0.5)], ft.float32, [1, 0.5]),
        ([np.ones(2, np.uint8)] * 2, ft.uint8, [[1, 1], [1, 1]]),
        ([ft.ones((), requires_grad=True), ft.zeros(1)], ft.float32, [1, 0]),
    ],
    ids=repr,
)
def test_tensor_infers_the_dtype_as_pytorch_does(data, dtype, values, device):
    x = ft.tensor(data, device=device)
    assert (x.dtype, x.tolist(), x.device.type) == (dtype, values, device)


def test_python_floats_reach_float64_unrounded():
    assert ft.tensor([0.1], dtype=ft.float64).item() == 0.1


def test_as_tensor_keeps_history_and_tensor_drops_it():
    x = ft.ones(2, requires_grad=True)
    assert ft.as_tensor(x) is x
    assert ft.as_tensor(x, ft.float64).requires_grad
    assert not ft.tensor(x).requires_grad


def test_numpy_functions_give_tensors_back():
    assert repr(np.sqrt(ft.tensor([4.0]))) == "tensor([2.])"
    assert repr(np.float64(2) * ft.ones(1)) == "tensor([2.])"
    assert np.asarray(ft.ones(1), np.int32).dtype == np.int32


def test_a_long_chain_of_round_trips_is_freed():
    run_python("""
        import weakref, numpy as np, faltung as ft
        x = ft.from_numpy(first := np.zeros(4))
        first = weakref.ref(first)
        for _ in range(100_000):
            x = ft.from_numpy(x.numpy())
        del x
        assert first() is None
    """)


@pytest.mark.parametrize("name", ["uint8", "int64", "float32", "float64"])
def test_frombuffer_shares_the_memory(name):
    values = np.arange(6).astype(name)
    x = ft.frombuffer(values.data, dtype=getattr(ft, name), count=3, offset=values.itemsize)
    assert x.dtype.name == name
    assert_equal(x.add_(10), [11, 12, 13])
    assert_equal(values, [0, 11, 12, 13, 4, 5])


def test_frombuffer_of_bytes_is_read_only():
    x = ft.frombuffer(b"\x01\x02", dtype=ft.uint8)
    with pytest.raises(ValueError, match="read-only"):
        x.zero_()


def test_frombuffer_copies_what_it_cannot_share():
    assert_equal(
        ft.frombuffer(b"\0" + np.float32(1.5).tobytes(), dtype=ft.float32, offset=1), [1.5]
    )
    assert ft.frombuffer(np.uint16(0x3FC0).tobytes(), dtype=ft.bfloat16).tolist() == [1.5]


@pytest.mark.parametrize(
    "options",
    [{"dtype": ft.float32}, {"dtype": ft.bool}, {"dtype": ft.uint8, "count": 4}],
    ids=["a part of an element", "no bools", "too few"],
)
def test_frombuffer_refuses_bytes_that_do_not_fit(options):
    with pytest.raises(ValueError, match="frombuffer"):
        ft.frombuffer(bytes([0, 1, 2]), **options)
