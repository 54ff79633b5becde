"""Models and transforms beside torchvision's, where the Python with PyTorch also has that."""

import textwrap

import numpy as np
import pytest
from PIL import Image
from skimage import data

import faltung as ft
from faltung.data import transforms
from support import assert_close, run_pytorch

pytestmark = pytest.mark.pytorch


MODELS = [
    ("resnet18", {}),
    ("resnet50", {"groups": 2, "width_per_group": 16}),
    ("resnet50", {"replace_stride_with_dilation": [False, True, True]}),
    ("mobilenet_v2", {}),
    ("mobilenet_v2", {"width_mult": 0.35}),
]


@pytest.mark.parametrize(("name", "options"), MODELS)
def test_models_have_the_same_keys_outputs_and_gradients(name, options, tmp_path):
    script = f"""
        import torch, torchvision
        model = torchvision.models.{name}(**{options})
        torch.save(model.state_dict(), "weights.pth")
        model.double()
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.eval()
        images = torch.randn(2, 3, 64, 48).double().requires_grad_()
        scores = model(images)
        scores.sin().sum().backward()
        torch.save([images, scores, images.grad, model.state_dict()], "results.pth")
    """
    run_pytorch(script, tmp_path, "torchvision")
    images, expected, gradient, state = ft.load(tmp_path / "results.pth")
    model = getattr(ft.models, name)(tmp_path / "weights.pth", **options).double()
    for module in model.modules():
        if isinstance(module, ft.nn.Dropout):
            module.eval()
    scores = model(images)
    scores.sin().sum().backward()
    assert_close(scores, expected, 1e-9)
    assert_close(images.grad, gradient, 1e-9)
    assert list(model.state_dict()) == list(state)
    for key, value in model.state_dict().items():
        assert_close(value, state[key], 1e-9)


CALLS = [
    "T.Resize(50)(x)",
    "T.Resize(200, T.InterpolationMode.BICUBIC, 250)(x)",
    "T.Resize((31, 77), T.InterpolationMode.NEAREST)(x)",
    "T.Resize((31, 77), antialias=False)(x)",
    "T.CenterCrop((33, 64))(x)",
    "T.CenterCrop((105, 63))(x)",
    "T.Pad((1, 2, 3, 4), 1)(x)",
    "T.Pad((5, 2), padding_mode='reflect')(x)",
    "T.Grayscale(3)(x)",
    "TF.resized_crop(x, 3, 9, 40, 50, [64, 64])",
    "TF.adjust_brightness(x, 1.3)",
    "TF.adjust_contrast(x, 0.6)",
    "TF.adjust_saturation(x, 1.7)",
    "TF.adjust_hue(x, -0.13)",
    "TF.gaussian_blur(x, [5, 3])",
]
# On tensors torchvision blends the border with the background, and Pillow does not.
PILLOW_CALLS = [
    "TF.rotate(x, 17, T.InterpolationMode.BILINEAR, True, fill=[1, 2, 3])",
    "TF.affine(x, 17, [3, -4], 1.2, [10, -5], T.InterpolationMode.BILINEAR)",
    "TF.affine(x, -40, [0, 0], 0.7, 8, center=[10, 20])",
    "T.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.4])(T.ToTensor()(x))",
]


def test_transforms_give_the_same_pixels(tmp_path):
    Image.fromarray(data.chelsea()[::3, ::3]).save(tmp_path / "cat.png")
    script = f"""
        import numpy as np, PIL.Image
        TF = T.functional
        image = PIL.Image.open(r"{tmp_path / "cat.png"}").copy()
        results = {{}}
        for kind, x, calls in [
            ("pillow", image, {CALLS + PILLOW_CALLS}),
            ("tensor", TF.to_tensor(image), {CALLS}),
        ]:
            for call in calls:
                results[kind + " " + call] = np.asarray(eval(call))
    """
    theirs = "\n        from torchvision import transforms as T" + script
    run_pytorch(theirs + '    np.savez("results.npz", **results)', tmp_path, "torchvision")
    ours = {"T": transforms}
    exec(textwrap.dedent(script), ours)
    with np.load(tmp_path / "results.npz") as expected:
        for call, result in ours["results"].items():
            # A blur that ends on a half may round either way.
            error = int("blur" in call) if result.dtype == np.uint8 else 2e-5
            np.testing.assert_allclose(result / 1, expected[call], 0, error, err_msg=call)
