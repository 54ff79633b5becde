import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import faltung as ft
from support import as_tensor, assert_close, check_op, sample


def tone(hertz, rate, count):
    return np.sin(2 * np.pi * hertz * np.arange(count) / rate).astype(np.float32)


@pytest.mark.parametrize(("power", "normalized"), [(2, False), (1, True), (0.5, "frame_length")])
def test_a_spectrogram_matches_numpy(power, normalized, device):
    window = np.hanning(17)[:-1]
    scale = {False: 1, True: np.linalg.norm(window), "frame_length": 4}[normalized]

    def reference(x):
        frames = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (3, 3)]), 16, -1)[..., ::8, :]
        return np.abs(np.fft.rfft(frames * window / scale)).swapaxes(-1, -2) ** power

    def layer(x):
        options = {"wkwargs": {"dtype": x.dtype}, "center": False}
        return ft.audio.Spectrogram(16, pad=3, power=power, normalized=normalized, **options).to(
            device
        )(x)

    check_op(layer, reference, sample(2, 1, 50), device=device)


@pytest.mark.parametrize(("scale", "mels"), [("htk", 999.99), ("slaney", 15)])
def test_a_tone_lands_in_the_band_of_its_mels(scale, mels):
    top = {"htk": 2840.02, "slaney": 45.2456}[scale]
    layer = ft.audio.MelSpectrogram(n_fft=1024, n_mels=40, mel_scale=scale)
    bands = layer(as_tensor(tone(1000, 16000, 4000)))
    assert bands.shape == (40, 8)
    assert bands[:, 4].argmax().item() == round(mels / top * 41) - 1
    assert list(layer.state_dict()) == ["spectrogram.window", "mel_scale.fb"]


def test_triangles_add_up_to_one_or_have_unit_area():
    plain, even = (ft.audio.MelScale(10, n_stft=8001, norm=norm).fb for norm in (None, "slaney"))
    assert_close(plain[500:6000].sum(1), np.ones(5500))
    assert_close(even.sum(0), np.ones(10), 1e-4)


@pytest.mark.parametrize("method", ["sinc_interp_hann", "sinc_interp_kaiser"])
@pytest.mark.parametrize("rates", [(44100, 16e3), (8000, 24000), (8000, 8000)])
def test_resampling_keeps_a_low_tone(rates, method):
    result = ft.audio.Resample(*rates, method)(as_tensor(tone(440, rates[0], 1001)))
    expected = tone(440, rates[1], int(np.ceil(1001 * rates[1] / rates[0])))
    assert result.shape == expected.shape
    assert_close(result[30:-30], expected[30:-30], 2e-3)


def test_resampling_removes_what_the_new_rate_cannot_hold():
    result = ft.audio.Resample(48000, 16000)(as_tensor(tone(15000, 48000, 1000)))
    assert result[30:-30].abs().max() < 2e-3


def test_a_front_end_freezes_for_any_length(tmp_path):
    model = ft.nn.Sequential(ft.audio.Resample(3, 2), ft.audio.MelSpectrogram(n_fft=32, n_mels=5))
    ft.save(ft.freeze(model.eval(), ft.ones(2, 100)), tmp_path / "model")
    x = ft.randn(3, 257)
    assert_close(ft.load(tmp_path / "model")(x), model(x))
