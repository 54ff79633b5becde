"""DFT and STFT beside NumPy."""

import numpy as np
import pytest

import faltung as ft
from onnx_files.onnx_support import assert_as_in_runtime, noise, single
from support import assert_close, check_op


def as_complex(x):
    return x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]


def as_parts(z):
    return np.stack([z.real, z.imag], -1) if np.iscomplexobj(z) else z[..., None]


@pytest.mark.parametrize("length", [None, 1, 4, 7, 14])
@pytest.mark.parametrize("axis", [0, -2])
@pytest.mark.parametrize(
    ("transform", "parts", "attributes"),
    [
        (np.fft.fft, 1, {}),
        (np.fft.fft, 2, {}),
        (np.fft.ifft, 1, {"inverse": 1}),
        (np.fft.ifft, 2, {"inverse": 1}),
        (np.fft.rfft, 1, {"onesided": 1}),
        (np.fft.irfft, 2, {"onesided": 1, "inverse": 1}),
    ],
)
def test_dft_and_its_gradient(tmp_path, transform, parts, attributes, axis, length):
    x = noise(5, 2, 6, parts)
    model = ft.onnx.load(single(tmp_path / "m", 20, "DFT", x, [length, axis], attributes))
    check_op(model, lambda x: as_parts(transform(as_complex(x), length, axis + (axis < 0))), x)


@pytest.mark.parametrize(("parts", "onesided"), [(1, 1), (1, 0), (2, 0)])
@pytest.mark.parametrize(("window", "length"), [(noise(10), None), (None, 9), (noise(8), 8)])
def test_stft_freezes_for_any_length(tmp_path, window, length, parts, onesided):
    x, other = noise(1, 30, parts), noise(3, 47, parts)
    path = single(tmp_path / "m", 17, "STFT", x, [3, window, length], {"onesided": onesided})
    ft.freeze(ft.onnx.load(path), x).save(tmp_path / "frozen")
    frames = np.lib.stride_tricks.sliding_window_view(as_complex(other), length or 10, 1)[:, ::3]
    spectra = (np.fft.rfft if onesided else np.fft.fft)(frames * (1 if window is None else window))
    assert_close(ft.load(tmp_path / "frozen")(other), as_parts(spectra))


def test_stft_of_a_signal_without_an_axis_of_parts(tmp_path):
    x = noise(2, 40)
    assert_as_in_runtime(single(tmp_path / "m", 17, "STFT", x, [4, noise(16), 16], {}), x)


def test_the_faint_bins_of_a_constant_signal_have_a_phase(tmp_path):
    window, x = ft.hann_window(20).numpy(), np.repeat(noise(200, 1, 1), 20, 1)
    y = ft.onnx.load(single(tmp_path / "m", 17, "STFT", x, [5, window], {}))(ft.tensor(x))
    exact = np.fft.rfft(x[..., 0].astype("f8") * window)
    np.testing.assert_allclose(as_complex(y.detach().numpy())[:, 0], exact, rtol=1e-4)


@pytest.mark.parametrize(
    ("op", "shape", "constants", "attributes", "message"),
    [
        ("DFT", (2, 4, 3), [], {}, "last axis of 1 or 2"),
        ("DFT", (2, 4, 2), [None, -1], {}, "along axis -1"),
        ("DFT", (2, 4, 1), [0], {}, "must be positive"),
        ("DFT", (2, 4, 2), [], {"onesided": 1}, "no one-sided spectrum"),
        ("STFT", (1, 9, 1), [2, noise(1), 4], {}, "does not suit frames of 4"),
        ("STFT", (1, 3, 1), [2, None, 4], {}, "in the STFT node"),
    ],
)
def test_bad_arguments(tmp_path, op, shape, constants, attributes, message):
    path = single(tmp_path / "m", 20, op, noise(*shape), constants, attributes)
    with pytest.raises(ValueError, match=message):
        ft.onnx.load(path)(ft.ones(shape))
