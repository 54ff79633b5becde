"""What has to do with PyTorch, and works without it. tests/bridge has the rest."""

import io
from pathlib import Path

import numpy as np
import pytest

import faltung as ft
from faltung import nn
from support import assert_close, assert_equal


def test_a_model_that_was_converted_in_the_first_version_gives_what_pytorch_gave():
    """Never write the file again. Its model branches on the length, and keeps running values."""
    saved = ft.load(Path(__file__).with_name("converted_v1.safetensors"))
    for training, x, frames, length in saved["cases"]:
        result = saved["model"].train(training)(x, gain=2.0)
        assert_close(result["frames"], frames.numpy())
        assert result["length"] == length


def test_from_torch_takes_only_pytorchs_modules():
    with pytest.raises(TypeError, match=r"expected a torch\.nn\.Module, but got ReLU"):
        ft.from_torch(nn.ReLU(), ft.ones(1))


def test_a_file_for_pytorch_loads_here_too():
    state, file = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3)).state_dict(), io.BytesIO()
    ft.save({"state": state, "epoch": 3}, file, format="torch")
    assert file.getvalue().startswith(b"PK")
    loaded = ft.load(io.BytesIO(file.getvalue()))
    assert (loaded["epoch"], list(loaded["state"])) == (3, list(state))
    for name, tensor in state.items():
        assert_equal(loaded["state"][name], tensor.numpy())


@pytest.mark.parametrize(
    ("value", "advice"),
    [(nn.ReLU(), "save its state_dict"), (np.ones(2), "convert it"), (Path(), "convert it")],
)
def test_what_pytorch_would_refuse_is_not_written(value, advice, tmp_path):
    with pytest.raises(TypeError, match=f"'run.1'.*{advice}"):
        ft.save({"run": [0, value]}, tmp_path / "file", format="torch")
    assert not list(tmp_path.iterdir())


def test_an_unknown_format_is_refused(tmp_path):
    with pytest.raises(ValueError, match="'faltung' or 'torch', but got 'pt'"):
        ft.save(1, tmp_path / "file", format="pt")
