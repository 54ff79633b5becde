"""The architectures, and loading weights into them."""

import sys
import types

import numpy as np
import pytest

import faltung as ft
from faltung import nn
from faltung.models.resnet import BasicBlock, Bottleneck
from support import assert_equal, run_pytorch


@pytest.mark.parametrize(
    ("name", "parameters", "keys"),
    [
        ("resnet18", 11_689_512, {"layer2.0.downsample.1.running_var": (128,)}),
        ("resnet34", 21_797_672, {"layer3.5.conv2.weight": (256, 256, 3, 3)}),
        ("resnet50", 25_557_032, {"layer1.0.downsample.0.weight": (256, 64, 1, 1)}),
        ("resnet101", 44_549_160, {"layer3.22.bn3.bias": (1024,), "fc.weight": (1000, 2048)}),
        ("mobilenet_v2", 3_504_872, {"features.2.conv.1.0.weight": (96, 1, 3, 3)}),
    ],
)
def test_published_sizes_and_keys(name, parameters, keys):
    model = getattr(ft.models, name)()
    assert sum(p.numel() for p in model.parameters()) == parameters
    state = model.state_dict()
    assert {key: state[key].shape for key in keys} == keys


@pytest.mark.parametrize("name", ["resnet18", "resnet50", "mobilenet_v2"])
def test_every_parameter_gets_a_gradient(name, device):
    model = getattr(ft.models, name)(num_classes=3).to(device)
    scores = model(ft.randn(2, 3, 33, 47, device=device))
    assert scores.shape == (2, 3)
    nn.functional.cross_entropy(scores, ft.tensor([0, 2], device=device)).backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in model.parameters())


def test_initialisation():
    resnet, mobile = ft.models.resnet18(zero_init_residual=True), ft.models.mobilenet_v2()
    assert resnet.layer4[0].conv1.weight.std().item() == pytest.approx((2 / 512 / 9) ** 0.5, 0.01)
    assert resnet.layer1[0].bn1.weight.eq(1).all()
    assert not resnet.layer1[0].bn2.weight.any()
    assert mobile.features[18][0].weight.std().item() == pytest.approx((2 / 1280) ** 0.5, 0.01)
    assert mobile.classifier[1].weight.std().item() == pytest.approx(0.01, 0.01)
    assert not mobile.classifier[1].bias.any()


def test_dilation_keeps_the_resolution():
    model = ft.models.ResNet(Bottleneck, [1, 1, 2, 2], replace_stride_with_dilation=[0, 1, 1])
    trunk = nn.Sequential(*list(model.children())[:-2])
    assert trunk(ft.randn(1, 3, 32, 32)).shape == (1, 2048, 4, 4)
    assert [block.conv2.dilation[0] for block in model.layer3 + model.layer4] == [1, 2, 2, 4]
    with pytest.raises(NotImplementedError, match="dilation"):
        ft.models.resnet18(replace_stride_with_dilation=[False, True, True])


def test_frozen_layers_stay_and_a_new_head_learns(device):
    model = ft.models.ResNet(BasicBlock, [1, 1, 1, 1]).requires_grad_(False).eval()
    model.fc = nn.Linear(model.fc.in_features, 2)
    model.to(device)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    images, labels = ft.randn(4, 3, 16, 16, device=device), ft.tensor([0, 1, 0, 1], device=device)
    optimizer = ft.optim.Adam(model.parameters(), 0.01)
    for _ in range(20):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    assert_equal(model(images).argmax(1), labels)
    changed = [key for key, value in model.state_dict().items() if not ft.equal(value, before[key])]
    assert changed == ["fc.weight", "fc.bias"]


SMALL = {"width_mult": 0.25, "inverted_residual_setting": [(1, 16, 1, 1), (6, 24, 2, 2)]}


@pytest.fixture
def trained():
    return ft.models.mobilenet_v2(num_classes=7, **SMALL)


def zeroed(model, prefix=""):
    return {key: ft.zeros_like(value) for key, value in model.state_dict(prefix=prefix).items()}


def assert_loads(weights, trained):
    state = ft.models.mobilenet_v2(weights, **SMALL).state_dict()
    for key, value in trained.state_dict().items():
        assert_equal(state[key], value)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model.state_dict(),
        lambda model: model,
        lambda model: {"epoch": 3, "model_state_dict": model.state_dict()},
        lambda model: {"state_dict": model.state_dict(prefix="module.")},
        lambda model: model.state_dict(prefix="_orig_mod.module."),
        lambda model: {k.replace(".", "._orig_mod.", 1): v for k, v in model.state_dict().items()},
        lambda model: {"state_dict": model.state_dict(prefix="model.") | {"loss.w": ft.ones(7)}},
        lambda model: {"ema": zeroed(model), "model": model.state_dict(), "step": ft.tensor(1)},
        lambda model: {"state_dict": zeroed(model, "ema.") | model.state_dict()},
        lambda model: [{"student": model.state_dict(prefix="backbone.")}, 3],
    ],
    ids=[
        "state dict",
        "module",
        "checkpoint",
        "data-parallel checkpoint",
        "compiled",
        "compiled in parts",
        "Lightning",
        "beside an average",
        "around an average",
        "any names",
    ],
)
def test_weights_from_a_file_bring_their_number_of_classes(trained, wrap, tmp_path):
    ft.save(wrap(trained), tmp_path / "weights")
    assert_loads(tmp_path / "weights", trained)


def test_weights_from_a_folder_even_if_it_is_named_like_a_repository(
    trained, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/best").mkdir(parents=True)
    with pytest.raises(FileNotFoundError, match="has neither"):
        ft.models.mobilenet_v2("runs/best")
    ft.save(trained.state_dict(), "runs/best/model.safetensors")
    assert_loads("runs/best", trained)


def test_weights_from_a_repository_that_has_only_the_older_file(trained, tmp_path, monkeypatch):
    ft.save(trained.state_dict(), tmp_path / "cached")
    asked = []

    def hf_hub_download(repository, name, revision):
        asked.append((repository, name, revision))
        if name == "model.safetensors":
            raise LookupError
        return str(tmp_path / "cached")

    errors = types.SimpleNamespace(EntryNotFoundError=LookupError)
    hub = types.SimpleNamespace(hf_hub_download=hf_hub_download, errors=errors)
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    assert_loads("someone/net.v1@abc123", trained)
    assert asked[-1] == ("someone/net.v1", "pytorch_model.bin", "abc123")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weights": "timm/resnet18.a1_in1k"}, ImportError, "pip install 'huggingface_hub"),
        ({"weights": "runs/best.pth"}, FileNotFoundError, "best.pth"),
        ({"weights": "IMAGENET1K_V1"}, NotImplementedError, "timm/resnet18"),
        ({"pretrained": True}, NotImplementedError, "timm/resnet18"),
        ({"weights": True}, TypeError, "timm/resnet18"),
    ],
)
def test_weights_that_cannot_be_had(options, error, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(error, match=message):
        ft.models.resnet18(**options)


@pytest.mark.pytorch
def test_weights_among_the_objects_of_a_pytorch_script(tmp_path):
    script = f"""
        import torch, torchvision
        class Settings: pass
        model = torchvision.models.mobilenet_v2(num_classes=7, **{SMALL})
        torch.save(model.state_dict(), "plain")
        torch.save(torch.nn.DataParallel(model), "whole")
        torch.save({{"net": torch.compile(model).state_dict(), "settings": Settings()}}, "run")
    """
    run_pytorch(script, tmp_path, "torchvision")
    for name in "whole", "run":
        assert_loads(tmp_path / name, ft.models.mobilenet_v2(tmp_path / "plain", **SMALL))


def test_weights_that_do_not_fit(trained, tmp_path):
    path = tmp_path / "weights"
    ft.save(trained.state_dict(), path)
    with pytest.raises(ValueError, match="7 classes, not num_classes=2"):
        ft.models.mobilenet_v2(path, num_classes=2, **SMALL)
    with pytest.raises(ValueError, match=r'(?s)Missing.*"conv1\.weight".*Unexpected.*"features'):
        ft.models.resnet18(path)
    ft.save({"teacher": trained.state_dict(), "student": zeroed(trained)}, path)
    with pytest.raises(ValueError, match=r"several networks.*teacher.*student"):
        ft.models.mobilenet_v2(path, **SMALL)
    ft.save(np.zeros(3), path)
    with pytest.raises(ValueError, match="not a state dict"):
        ft.models.resnet18(path)
