import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import faltung as ft
from support import as_tensor, assert_close, assert_equal, check_op, sample

NORMS = [None, "backward", "forward", "ortho"]


def on_parts(function, make, **options):
    """The transform from real arrays to real arrays."""

    def transform(real, imag):
        is_real = function.__name__.startswith("rfft")
        result = function(real + imag if is_real else make(real, imag), **options)
        return result if function.__name__.startswith("irfft") else (result.real, result.imag)

    return transform


def check(name, shape, dtype, device, ours, theirs, order=1):
    check_op(
        on_parts(getattr(ft.fft, name), ft.complex, **ours),
        on_parts(getattr(np.fft, name), lambda real, imag: real + 1j * imag, **theirs),
        *sample(2, *shape, dtype=dtype),
        device=device,
        order=order,
    )


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
@given(
    size=st.sampled_from([2, 3, 7, 12, 16, 37]),
    n=st.sampled_from([None, 1, 2, 5, 20]),
    dim=st.sampled_from([-1, 0]),
    norm=st.sampled_from(NORMS),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_one_dimension(name, size, n, dim, norm, dtype, device):
    shape, options = (3, size)[:: 1 if dim else -1], {"n": n, "norm": norm}
    check(name, shape, dtype, device, options | {"dim": dim}, options | {"axis": dim}, order=2)


@pytest.mark.parametrize("name", ["fft2", "ifft2", "rfft2", "irfft2", "fftn", "irfftn"])
@pytest.mark.parametrize(("s", "dims"), [(None, (-2, -1)), ((5, 7), (2, 0))])
def test_several_dimensions(name, s, dims):
    options = {"s": s, "norm": "ortho"}
    check(name, (3, 4, 6), np.float32, "cpu", options | {"dim": dims}, options | {"axes": dims})


@pytest.mark.parametrize("length", [2048, 4093, 48_000])
def test_long_signals_keep_their_digits_on_any_number_of_threads(length):
    x, threads = sample(9, length), ft.get_num_threads()
    spectrum = ft.fft.rfft(as_tensor(x))
    assert_close(spectrum.imag, np.fft.rfft(x.astype(np.float64)).imag, 2e-6)
    assert_close(ft.fft.irfft(spectrum, length), x, 2e-6)
    ft.set_num_threads(1)
    try:
        assert ft.equal(ft.fft.rfft(as_tensor(x[5:])), spectrum[5:])
    finally:
        ft.set_num_threads(threads)


def test_frequencies_and_shifts():
    for n in (1, 4, 5):
        assert_close(ft.fft.fftfreq(n, 0.5), np.fft.fftfreq(n, 0.5))
        assert_close(ft.fft.rfftfreq(n, 0.5), np.fft.rfftfreq(n, 0.5))
    x = sample(3, 4)
    assert_equal(ft.fft.fftshift(as_tensor(x)), np.fft.fftshift(x))
    assert_equal(ft.fft.ifftshift(as_tensor(x), 0), np.fft.ifftshift(x, 0))


def test_integers_become_floats_and_an_empty_batch_stays_empty():
    assert ft.fft.fft(ft.tensor([1, 1])).tolist() == [2, 0]
    assert ft.fft.rfft(ft.tensor([1, 1])).dtype is ft.complex64
    assert ft.fft.irfft(ft.fft.rfft(ft.ones(0, 6))).shape == (0, 6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ft.fft.fft(x, 0), "at least one sample"),
        (lambda x: ft.fft.irfft(x[:, :1]), "at least one sample"),
        (lambda x: ft.fft.fft(x, norm="unit"), "got norm 'unit'"),
        (lambda x: ft.fft.rfft(x * 1j), "takes a real tensor"),
        (lambda x: ft.fft.fft(x.numpy()), "expected a tensor"),
        (lambda x: ft.fft.fftn(x, (2,), (0, 1)), "got the sizes"),
        (lambda x: ft.fft.fft2(x, dim=(1, -1)), "twice"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(ft.ones(2, 4))


def test_a_frozen_transform_takes_any_length(tmp_path):
    def smooth(x):
        return ft.fft.irfft(ft.fft.rfft(x)[:, :4], x.shape[1])

    ft.save(ft.freeze(smooth, ft.ones(2, 10)), tmp_path / "model")
    x = ft.randn(3, 25)
    assert_close(ft.load(tmp_path / "model")(x), smooth(x))
