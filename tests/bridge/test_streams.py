"""Public audio models, converted from PyTorch, stream from saved files."""

import sys
import types

import numpy as np
import pytest

import faltung as ft
from support import assert_close

torch = pytest.importorskip("torch")


def streamed_from_a_file(model, example, x, folder):
    ft.freeze(ft.from_torch(model, example).eval(), example.numpy()).save(folder / "model")
    stream = ft.stream(ft.load(folder / "model"))
    cuts = np.sort(np.random.default_rng(0).integers(0, x.shape[-1], 30))
    return np.concatenate([*map(stream, np.split(x.numpy(), cuts, -1)), stream.flush()], -1)


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
def test_causal_encodec(tmp_path, monkeypatch):
    # The package imports it only to resample files.
    monkeypatch.setitem(sys.modules, "torchaudio", types.ModuleType("torchaudio"))
    codec = pytest.importorskip("encodec").EncodecModel.encodec_model_24khz(pretrained=False).eval()
    codec.set_target_bandwidth(3.0)
    for layer in codec.quantizer.vq.layers:
        layer._codebook.embed.normal_(std=0.01)
        layer._codebook.inited.fill_(1)

    class Whole(torch.nn.Module):
        """The package's own forward loops over the length, in order to cut it into segments."""

        def __init__(self):
            super().__init__()
            self.codec = codec

        def forward(self, x):
            return self.codec._decode_frame(self.codec._encode_frame(x))[..., : x.shape[-1]]

    x = torch.randn(1, 1, 9001)
    with torch.no_grad():
        expected = codec(x).numpy()
    assert_close(streamed_from_a_file(Whole().eval(), x[..., :3000], x, tmp_path), expected, 1e-4)
