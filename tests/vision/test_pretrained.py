"""Published weights from Hugging Face, on real photographs and beside PyTorch."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from PIL import Image
from skimage import data

import faltung as ft
from faltung.data import transforms as T
from vision import pretrained_networks

pytestmark = pytest.mark.network

# ImageNet's classes: tabby, tiger and Egyptian cat; coffee mug, cup and espresso.
CATS, COFFEE = {281, 282, 285}, {504, 967, 968}


@pytest.fixture
def photos():
    normalize = T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    prepare = T.Compose([T.ToPILImage(), T.Resize(256), T.CenterCrop(224), T.ToTensor(), normalize])
    return ft.stack([prepare(data.chelsea()), prepare(data.coffee())])


def assert_matches_pytorch(result, function, repository, x, folder):
    np.save(folder / "input.npy", x.numpy())
    weights = hf_hub_download(repository, "model.safetensors")
    script = [os.environ["FALTUNG_TEST_PYTORCH"], pretrained_networks.__file__]
    subprocess.run([*script, function, weights, "input.npy", "output.npy"], cwd=folder, check=True)
    expected = np.load(folder / "output.npy")
    assert result.shape == expected.shape
    error = np.abs(result.numpy() - expected).max() / np.abs(expected).max()
    print(f"{repository}: the largest error is {error:.1e} of the largest output")
    assert error <= 1e-4


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_resnets_name_the_cat_and_the_coffee(name, photos, device):
    model = getattr(ft.models, name)(f"timm/{name}.a1_in1k").eval().to(device)
    with ft.no_grad():
        cat, coffee = model(photos.to(device)).argmax(1).tolist()
    assert cat in CATS
    assert coffee in COFFEE


@pytest.mark.pytorch
@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_resnet_logits_match_pytorch(name, photos, device, tmp_path):
    repository = f"timm/{name}.a1_in1k"
    with ft.no_grad():
        logits = getattr(ft.models, name)(repository).eval().to(device)(photos.to(device))
    assert_matches_pytorch(logits.cpu(), "resnet", repository, photos, tmp_path)


@pytest.mark.pytorch
@pytest.mark.parametrize(
    ("function", "repository"),
    [("whisper", "openai/whisper-tiny"), ("wav2vec2", "facebook/wav2vec2-base-960h")],
)
def test_speech_front_ends_match_pytorch(function, repository, tmp_path):
    seconds = ft.arange(32_000) / 16_000
    sweeps = ft.sin(ft.tensor([[900.0], [4000.0]]) * seconds * (1 + seconds))
    samples = 0.3 * sweeps * ft.sin(9 * seconds) + 0.02 * ft.randn(2, 32_000)
    weights = ft.load(hf_hub_download(repository, "model.safetensors"))
    with ft.no_grad():
        features = getattr(pretrained_networks, function)(ft, weights, samples)
    assert_matches_pytorch(features, function, repository, samples, tmp_path)


def test_the_example_learns_to_tell_faces_from_backgrounds(tmp_path):
    # The first 100 of these are faces from Labeled Faces in the Wild.
    for number, levels in enumerate(data.lfw_subset()):
        folder = tmp_path / ("face" if number < 100 else "background")
        folder.mkdir(exist_ok=True)
        Image.fromarray((levels * 255).astype(np.uint8)).save(folder / f"{number}.png")
    example = Path(__file__).parents[2] / "examples" / "finetune.py"
    command = [sys.executable, example, tmp_path, "--size", "64", "--epochs", "4"]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert float(re.search(r"test accuracy: ([\d.]+)%", output)[1]) >= 90
