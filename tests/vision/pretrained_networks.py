"""Published networks as functions of their weights, for PyTorch and faltung alike.

As a script, `pretrained_networks.py FUNCTION WEIGHTS INPUT OUTPUT` runs one under PyTorch.
"""

import json
import sys
from itertools import count, takewhile
from pathlib import Path

import numpy as np


def resnet(lib, weights, x):
    """Written apart from `faltung.models`, so that it checks the architecture too."""
    F = lib.nn.functional

    def unit(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        state = (weights[f"{norm}.{n}"] for n in ("running_mean", "running_var", "weight", "bias"))
        return F.batch_norm(F.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2), *state)

    x = F.max_pool2d(unit(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    depth = 3 if "layer1.0.conv3.weight" in weights else 2
    for stage in (1, 2, 3, 4):
        names = (f"layer{stage}.{block}" for block in count())
        for name in takewhile(lambda name: f"{name}.bn1.bias" in weights, names):
            stride = 2 if stage > 1 and name.endswith(".0") else 1
            branch = x
            for n in range(1, depth + 1):
                step = stride if n == depth - 1 else 1
                branch = unit(branch, f"{name}.conv{n}", f"{name}.bn{n}", step)
                branch = branch.relu() if n < depth else branch
            if f"{name}.downsample.0.weight" in weights:
                x = unit(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
            x = (x + branch).relu()
    return F.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


def _loaded(module, weights, prefix):
    own = {key.removeprefix(prefix): t for key, t in weights.items() if key.startswith(prefix)}
    module.load_state_dict(own)
    return module


def whisper(lib, weights, samples):
    """From 16 kHz samples through an 80-band log spectrogram to the input of the transformer."""
    nn = lib.nn
    power = lib.stft(samples, 400, 160, window=lib.hann_window(400), return_complex=True).abs() ** 2
    edges = 700 * (np.geomspace(1, 1 + 8000 / 700, 82) - 1)
    bands = [np.interp(np.arange(201) * 40, edges[n : n + 3], [0, 1, 0]) for n in range(80)]
    levels = (lib.tensor(np.array(bands, np.float32)) @ power).clamp(min=1e-10).log10()
    x = (lib.maximum(levels, levels.max() - 8) + 4) / 4
    first = _loaded(nn.Conv1d(80, 384, 3, padding=1), weights, "model.encoder.conv1.")
    second = _loaded(nn.Conv1d(384, 384, 3, 2, padding=1), weights, "model.encoder.conv2.")
    return nn.Sequential(first, nn.GELU(), second, nn.GELU())(x)


def wav2vec2(lib, weights, samples):
    """The seven strided convolutions, the projection and the convolutional position embedding."""
    nn, F = lib.nn, lib.nn.functional
    x = samples[:, None]
    for n, (size, stride) in enumerate([(10, 5), *[(3, 2)] * 4, *[(2, 2)] * 2]):
        prefix = f"wav2vec2.feature_extractor.conv_layers.{n}."
        conv = nn.Conv1d(x.shape[1], 512, size, stride, bias=False)
        x = _loaded(conv, weights, prefix + "conv.")(x)
        if n == 0:
            x = _loaded(nn.GroupNorm(512, 512), weights, prefix + "layer_norm.")(x)
        x = F.gelu(x)
    prefix = "wav2vec2.feature_projection."
    x = _loaded(nn.LayerNorm(512), weights, prefix + "layer_norm.")(x.transpose(1, 2))
    x = _loaded(nn.Linear(512, 768), weights, prefix + "projection.")(x).transpose(1, 2)
    position = nn.utils.weight_norm(nn.Conv1d(768, 768, 128, padding=64, groups=16), dim=2)
    position = _loaded(position, weights, "wav2vec2.encoder.pos_conv_embed.conv.")
    return x + F.gelu(position(x)[..., :-1])


def _float_arrays(path):
    """Reads safetensors without the code under test."""
    with Path(path).open("rb") as file:
        header, data = json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.read()
    for name, entry in header.items():
        if entry.get("dtype") == "F32":
            start, end = entry["data_offsets"]
            yield name, np.frombuffer(data[start:end], "<f4").reshape(entry["shape"])


if __name__ == "__main__":
    import torch

    function, weights_path, input_path, output_path = sys.argv[1:]
    state = {name: torch.tensor(array) for name, array in _float_arrays(weights_path)}
    with torch.no_grad():
        np.save(output_path, globals()[function](torch, state, torch.tensor(np.load(input_path))))
