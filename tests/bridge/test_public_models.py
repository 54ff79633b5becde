"""Other people's models match eager PyTorch through both routes. Absent ones are skipped."""

import copy

import pytest
import torch
from agreement import assert_close, assert_same_step, compiled, ours, step
from public_models import AUDIO, VISION, VOLUMES

import faltung as ft

# For a small batch, and for one of other sizes.
VOLUME_SHAPES = {
    "r2plus1d_18": [(2, 3, 4, 24, 24), (1, 3, 7, 18, 33)],
    "residual_unet_3d": [(2, 1, 16, 16, 32), (1, 1, 32, 48, 16)],
    "seg_res_net": [(2, 1, 8, 8, 16), (1, 1, 16, 24, 8)],
}
MODELS = VISION | AUDIO | {name: VOLUMES[name] for name in VOLUME_SHAPES}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(params=MODELS)
def case(request):
    """A model in float64, where a ReLU seldom falls on the other side, and a batch for it."""
    if not (source := MODELS[request.param]).is_installed:
        pytest.skip(f"needs {source.module}")
    model = source.build().double()
    for module in model.modules():  # The libraries draw other random numbers.
        if "Dropout" in type(module).__name__ or "StochasticDepth" in type(module).__name__:
            module.p = 0.0
    shape = (2, 3, 64, 64) if request.param in VISION else (2, *source.shape[1:])
    if request.param in VOLUMES:
        shape = VOLUME_SHAPES[request.param][0]
    return request.param, model, torch.randn(shape, dtype=torch.float64)


def test_compiled(case):
    name, model, x = case
    twin = MODELS[name].build().double() if name in AUDIO else copy.deepcopy(model)
    twin.load_state_dict(model.state_dict())
    run = compiled(twin)
    assert_same_step(step(run, twin, x), step(model, model, x), 1e-6)
    with torch.no_grad():
        assert_close(run.eval()(x), model.eval()(x), 1e-6)


def test_converted(case):
    name, model, x = case
    converted = ft.from_torch(model, x[:1])
    assert_same_step(step(converted, converted, ours(x)), step(model, model, x), 1e-6)
    if name in VISION:
        x = torch.randn(3, 3, 128, 192, dtype=x.dtype)
    elif name in VOLUMES:
        x = torch.randn(VOLUME_SHAPES[name][1], dtype=x.dtype)
    expected = model.eval()(x)
    assert_close(converted.eval()(ours(x)), expected, 1e-6)
    assert_close(ft.freeze(converted, ours(x))(ours(x)), expected, 1e-6)
