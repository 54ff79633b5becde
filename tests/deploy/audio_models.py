"""Small models of the kinds that people stream. `MODELS` gives each with its example and `dim`."""

import math

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from support.deploy import trained


class Amplifier(nn.Module):
    """A WaveNet with knobs. If `padded_once`, its layers crop a signal with a padded start."""

    def __init__(self, padded_once=False, width=8):
        super().__init__()
        padding, self.reach = (0, 2 * (1 + 4 + 64)) if padded_once else ("causal", 0)
        self.first, self.last = nn.Conv1d(1, width, 1), nn.Conv1d(width, 1, 1)
        self.film = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, width))
        self.convs = nn.ModuleList(nn.Conv1d(width, width, 3, 1, padding, d) for d in (1, 4, 64))
        self.mixes = nn.ModuleList(nn.Conv1d(1, width, 1) for _ in self.convs)
        self.outs = nn.ModuleList(nn.Conv1d(width, width, 1) for _ in self.convs)

    def forward(self, audio, knobs):
        length, audio = audio.shape[-1], F.pad(audio, (self.reach, 0))
        x, skips = self.first(audio), 0
        for conv, mix, out in zip(self.convs, self.mixes, self.outs, strict=True):
            y = conv(x)
            z = (y + mix(audio)[..., -y.shape[-1] :]).tanh()
            x, skips = x[..., -y.shape[-1] :] + out(z), skips + z[..., -length:]
        return self.last(skips * self.film(knobs)[..., None])


class Denoiser(nn.Module):
    """Masks a spectrogram, with one GRU along frequency and one along time."""

    def __init__(self, n_fft=64, hop=16, center=True):
        super().__init__()
        self.settings = {"n_fft": n_fft, "hop_length": hop, "center": center}
        self.register_buffer("window", ft.hamming_window(n_fft))
        self.down = nn.Sequential(
            nn.ZeroPad2d((2, 0, 0, 0)),
            nn.Conv2d(2, 6, 3, (2, 1), (1, 0)),
            nn.BatchNorm2d(6),
            nn.PReLU(6),
            nn.Conv2d(6, 6, 3, padding=1, groups=6),
        )
        features = 6 * (n_fft // 4 + 1)
        self.across = nn.GRU(6, 3, batch_first=True, bidirectional=True)
        self.along = nn.GRU(features, features, batch_first=True)
        self.up = nn.ConvTranspose2d(12, 1, (3, 1), (2, 1), (1, 0))

    def forward(self, audio):
        spectrum = ft.stft(audio, window=self.window, return_complex=True, **self.settings)
        low = self.down(ft.stack([spectrum.abs().log1p(), spectrum.real], 1))
        batch, channels, bins, frames = low.shape
        y = self.across(low.permute(0, 3, 2, 1).reshape(batch * frames, bins, channels))[0]
        y = self.along(y.reshape(batch, frames, -1))[0]
        y = y.reshape(batch, frames, bins, channels).permute(0, 3, 2, 1)
        masked = spectrum * self.up(ft.cat([y, low], 1))[:, 0].sigmoid()
        return ft.istft(masked, window=self.window, length=audio.shape[-1], **self.settings)


class ToWholeHops(nn.Conv1d):
    """Causal by reflection, and padded at the end so that no sample is left out."""

    def forward(self, x):
        (kernel,), (stride,), length = self.kernel_size, self.stride, x.shape[-1]
        rest = math.ceil(length / stride) * stride - length
        return super().forward(F.pad(x, (kernel - stride, rest), "reflect"))


class Codec(nn.Module):
    """Strided layers around an LSTM and a residual vector quantiser. It gives audio and codes."""

    def __init__(self, width=8):
        super().__init__()
        down = [ToWholeHops(width, width, 2 * stride, stride) for stride in (2, 5)]
        self.encoder = nn.Sequential(ToWholeHops(1, width, 7), down[0], nn.ELU(), down[1])
        self.lstm, self.books = nn.LSTM(width, width, 2), nn.Parameter(ft.randn(2, 16, width) / 4)
        self.ups = nn.ModuleList(nn.ConvTranspose1d(width, width, 2 * s, s) for s in (5, 2))
        self.last = ToWholeHops(width, 1, 7)

    def forward(self, audio):
        x = self.encoder(audio).permute(2, 0, 1)
        rest, sound, codes = x + self.lstm(x)[0], 0, []
        for book in self.books:
            codes.append((2 * rest @ book.T - book.square().sum(1)).argmax(-1))
            entry = F.embedding(codes[-1], book)
            rest, sound = rest - entry, sound + entry
        y = sound.permute(1, 2, 0)
        for up in self.ups:
            y = up(F.elu(y))[..., : -up.stride[0]]
        return self.last(y)[..., : audio.shape[-1]], ft.stack(codes).permute(2, 0, 1)


MODELS = {
    "amplifier": lambda: (Amplifier(), (ft.randn(1, 1, 64), ft.randn(1, 2)), (2, None)),
    "padded once": lambda: (Amplifier(True), (ft.randn(1, 1, 64), ft.randn(1, 2)), (2, None)),
    "denoiser": lambda: (trained(Denoiser()), (ft.randn(1, 300),), (1,)),
    "uneven hop": lambda: (trained(Denoiser(60, 25, False)), (ft.randn(1, 300),), (1,)),
    "codec": lambda: (Codec(), (ft.randn(1, 1, 203),), (2,)),
}
