import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

import faltung as ft
from support import arrays, as_tensor, assert_close, assert_equal, check_op, sample

PAD_MODES = {"reflect": "reflect", "constant": "constant", "replicate": "edge", "circular": "wrap"}


def numpy_stft(x, window, n_fft, hop, pad_mode="reflect", onesided=True):
    if pad_mode:
        x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(n_fft // 2,) * 2], PAD_MODES[pad_mode])
    spare = n_fft - len(window)
    frames = sliding_window_view(x, n_fft, -1)[..., ::hop, :] * np.pad(
        window, (spare // 2, spare - spare // 2)
    )
    return (np.fft.rfft if onesided else np.fft.fft)(frames).swapaxes(-1, -2)


@given(
    n_fft=st.sampled_from([16, 1, 2, 7, 12, 25, 64, 400]),
    hop=st.integers(1, 20),
    batch=st.sampled_from([(), (1,), (3,)]),
    pad_mode=st.sampled_from([*PAD_MODES, None]),
    onesided=st.booleans(),
    data=st.data(),
)
def test_stft_and_its_gradients_match_numpy(n_fft, hop, batch, pad_mode, onesided, data, device):
    x = data.draw(arrays((*batch, n_fft + data.draw(st.integers(0, 40)))))
    window = sample(data.draw(st.integers(1, n_fft)), dtype=x.dtype.type, low=0.1, high=1)

    def parts(x, window):
        spectrum = ft.stft(
            x,
            n_fft,
            hop,
            len(window),
            window,
            bool(pad_mode),
            pad_mode,
            True,
            onesided,
            return_complex=True,
        )
        return spectrum.real, spectrum.imag

    def reference(x, window):
        spectrum = numpy_stft(x, window, n_fft, hop, pad_mode, onesided) / n_fft**0.5
        return spectrum.real, spectrum.imag

    check_op(parts, reference, x, window, device=device)


@pytest.mark.parametrize("n_fft", [32, 2048])
def test_a_spectral_loss_matches_numpy(n_fft, device):
    def magnitude(x):
        return ft.stft(
            x,
            n_fft,
            window=ft.hann_window(n_fft, dtype=x.dtype, device=device),
            return_complex=True,
        ).abs()

    def reference(x):
        return np.abs(numpy_stft(x, np.hanning(n_fft + 1)[:-1], n_fft, n_fft // 4))

    check_op(magnitude, reference, sample(2, 2 * n_fft), device=device)


def test_silence_has_a_zero_gradient_instead_of_nan():
    x = ft.zeros(64, requires_grad=True)
    spectrum = ft.stft(x, 16, return_complex=True)
    (spectrum.abs().sum() + spectrum.angle().sum()).backward()
    assert_equal(x.grad, np.zeros(64))


def test_a_spectrum_acts_like_a_complex_tensor():
    x = sample(2, 40, dtype=np.float64)
    expected = numpy_stft(x, np.ones(8), 8, 2)
    spectrum = ft.stft(as_tensor(x), 8, return_complex=True)
    pairs = ft.stft(as_tensor(x), 8, return_complex=False)
    assert spectrum.shape == spectrum.size() == expected.shape
    assert_close(pairs, np.stack([expected.real, expected.imag], -1))
    assert_equal(ft.view_as_real(spectrum), pairs)
    assert_equal(ft.imag(ft.view_as_complex(pairs)), spectrum.imag)
    assert_close(
        ft.abs(spectrum[..., :-1].transpose(1, 2)), np.abs(expected[..., :-1].swapaxes(1, 2))
    )
    assert_close(ft.angle(spectrum).cos() * abs(spectrum), expected.real)
    with pytest.raises(AttributeError, match="a complex tensor has no 'relu'"):
        spectrum.relu()


@pytest.mark.parametrize(("n_fft", "hop", "length"), [(8, 2, None), (9, 4, 30), (12, 12, 50)])
@pytest.mark.parametrize("center", [False, True])
def test_istft_and_its_gradients_match_numpy(n_fft, hop, length, center, device):
    def signal(real, imag, window):
        spectrum = ft.complex(real, imag)
        return ft.istft(spectrum, n_fft, hop, None, window, center, length=length)

    def reference(real, imag, window):
        frames = np.fft.irfft(real + 1j * imag, n_fft, axis=1) * window[:, None]
        total, weights = np.zeros((2, 3 * hop + n_fft)), np.zeros(3 * hop + n_fft)
        for frame in range(4):
            total[:, frame * hop :][:, :n_fft] += frames[..., frame]
            weights[frame * hop :][:n_fft] += window**2
        start = n_fft // 2 * center
        kept = (total / weights)[:, start : start + length if length else -start or None]
        return np.pad(kept, [(0, 0), (0, length - kept.shape[1] if length else 0)])

    window = sample(n_fft, low=0.5, high=1)
    check_op(signal, reference, *sample(2, 2, n_fft // 2 + 1, 4), window, device=device)


@pytest.mark.parametrize("return_complex", [False, True])
def test_istft_undoes_a_two_sided_stft(return_complex):
    x, options = ft.randn(40), {"win_length": 6, "window": ft.hann_window(6), "normalized": True}
    spectrum = ft.stft(x, 8, **options, onesided=False, return_complex=True)
    assert_close(ft.istft(spectrum, 8, **options, return_complex=return_complex).real, x)
    with pytest.raises(ValueError, match="no window covers"):
        ft.istft(spectrum, 8, 6, **options)


def test_windows_are_periodic_unless_asked():
    assert_close(ft.hann_window(4), [0, 0.5, 1, 0.5])
    assert_close(ft.hann_window(3, periodic=False), [0, 1, 0])
    assert_close(ft.hamming_window(4), [0.08, 0.54, 1, 0.54])
    assert_close(ft.blackman_window(4), [0, 0.34, 1, 0.34])
    assert_close(ft.bartlett_window(4), [0, 0.5, 1, 0.5])
    assert_close(ft.kaiser_window(5, False, 3.0), np.kaiser(5, 3.0))
    for window in (ft.hann_window, ft.hamming_window, ft.kaiser_window):
        assert (window(0).tolist(), window(1).tolist(), window(1).dtype) == ([], [1], ft.float32)
