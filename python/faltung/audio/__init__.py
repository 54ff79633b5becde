"""Audio front ends as modules, with the arguments, keys and results of torchaudio's transforms."""

from faltung.audio._resample import Resample
from faltung.audio._spectrograms import MelScale, MelSpectrogram, Spectrogram

__all__ = ["MelScale", "MelSpectrogram", "Resample", "Spectrogram"]
