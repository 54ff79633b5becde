"""Files that PyTorch exports, with either of its exporters."""

import pytest

import faltung as ft
from support import assert_close, run_pytorch

pytestmark = pytest.mark.pytorch

SCRIPT = """
import torch, torchvision
import torch.nn.functional as F
from torch import nn

def block(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(outputs),
        nn.ReLU(), nn.Conv2d(outputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.SiLU(),
    )

class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([block(3, 8), block(8, 16), block(16, 32)])
        self.grow, self.up = nn.ConvTranspose2d(32, 16, 2, 2), block(32, 8)
        self.last = nn.Sequential(block(16, 8), nn.Conv2d(8, 2, 1))

    def forward(self, x):
        fine = self.down[0](x)
        middle = self.down[1](F.max_pool2d(fine, 2))
        x = self.grow(self.down[2](F.max_pool2d(middle, 2)))
        x = F.pad(x, [0, middle.shape[3] - x.shape[3], 0, middle.shape[2] - x.shape[2]])
        x = F.interpolate(self.up(torch.cat([middle, x], 1)), fine.shape[2:], mode="bilinear")
        return self.last(torch.cat([fine, x], 1))

torch.manual_seed(0)
model = UNet() if NAME == "unet" else getattr(torchvision.models, NAME)(num_classes=10)
for module in model.modules():
    if isinstance(module, nn.BatchNorm2d):
        module.momentum = 1
model(torch.randn(8, 3, 64, 64))  # statistics that keep the activations from vanishing
model.eval()
axes = {0: "batch", 2: "height", 3: "width"} if NAME == "unet" else {0: "batch"}
options = {"dynamic_shapes": [axes]} if DYNAMO else {"dynamic_axes": {"x": axes}}
example = torch.randn(2, 3, 46, 46)
torch.onnx.export(model, (example,), "model.onnx", input_names=["x"], dynamo=DYNAMO, **options)
x = torch.randn(3, 3, *((37, 50) if NAME == "unet" else (46, 46)), requires_grad=True)
y = model.double()(x.double())
y.sin().sum().backward()
torch.save([x, y, x.grad], "expected.pth")
"""


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2", "unet"])
def test_outputs_gradients_and_training(name, dynamo, tmp_path):
    needed = ["torchvision", "onnxscript" if dynamo else "onnx"]
    run_pytorch(f"NAME, DYNAMO = {name!r}, {dynamo}\n{SCRIPT}", tmp_path, *needed)
    x, expected, gradient = ft.load(tmp_path / "expected.pth")
    model = ft.onnx.load(tmp_path / "model.onnx")
    assert_close(model(x), expected, 1e-4)
    # In float64, so that rounding flips hardly any ReLU.
    loss = model.double()(x.double()).sin().sum()
    loss.backward()
    assert (x.grad - gradient).norm() <= 1e-2 * gradient.norm()
    assert all(parameter.grad is not None for parameter in model.parameters())
    size = sum(parameter.grad.square().sum() for parameter in model.parameters()).item()
    ft.optim.SGD(model.parameters(), 1e-4 / size).step()
    assert (loss - model(x.double()).sin().sum()).item() == pytest.approx(1e-4, rel=0.1)
