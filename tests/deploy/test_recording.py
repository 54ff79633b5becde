"""What recording a model costs in calls and memory, and recording for fixed shapes."""

import math

import pytest

import faltung as ft
from faltung import nn
from hard_use.limits import linux, memory, run_alone
from support import assert_close
from support.deploy import Forward
from support.recorded import values


@pytest.mark.parametrize("is_module", [False, True])
def test_a_model_frozen_for_fixed_shapes_refuses_all_others(is_module, tmp_path):
    module = Forward(lambda m, x, y: m.conv(x) / math.sqrt(x.shape[2]) + y, conv=nn.Conv1d(2, 3, 1))
    model, example = module if is_module else lambda x, y: module(x, y), (2, 2, 9)
    frozen = ft.freeze(model, (values(*example), values(3, 1)), dynamic=False)
    frozen.save(tmp_path / "model")
    for run in frozen, ft.load(tmp_path / "model"), frozen.to("cpu"):
        x, y = ft.randn(example), ft.randn(3, 1)
        assert_close(run(x, y), model(x, y))
        for other in (x[:1], y), (x[..., :8], y), (x[0], y), (x, y[:1]), (x, y.expand(3, 9)):
            with pytest.raises(ValueError, match="shape"):
                run(*other)


@pytest.mark.parametrize("feature", ["freeze", "fixed", "export", "stream"])
def test_forward_runs_three_times_at_most_and_only_on_the_examples_shape(feature, tmp_path):
    shapes = []

    def forward(m, x):
        shapes.append(x.shape)
        return m.conv(x.view(len(x), int(x.size(1)), -1)).relu()

    model, x = Forward(forward, conv=nn.Conv1d(2, 3, 3, 2)), ft.randn(2, 2, 9)
    {
        "freeze": lambda: ft.freeze(model, x)(ft.randn(3, 2, 40)),
        "fixed": lambda: ft.freeze(model, x, dynamic=False)(x),
        "export": lambda: ft.onnx.export(model, x, tmp_path / "m", dynamic_axes={"input": [0, 2]}),
        "stream": lambda: ft.stream(model, x)(x),
    }[feature]()
    assert 1 <= len(shapes) <= 3
    assert {tuple(map(int, shape)) for shape in shapes} == {(2, 2, 9)}


def _print_growth_and_weights(freezes):
    """The model is deep, so that a recording that kept every activation would show."""
    ft.set_num_threads(1)
    layers = [(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(8)]
    model = nn.Sequential(nn.Conv2d(3, 16, 1), *(layer for block in layers for layer in block))
    ft.freeze(nn.ReLU(), ft.ones(1))  # for its imports
    x, before = ft.randn(1, 3, 512, 512), memory("VmRSS")
    if freezes:
        ft.freeze(model, x)
    else:
        ft.no_grad()(model.eval())(x)
    print(memory("VmHWM") - before, sum(weight.nbytes for weight in model.parameters()))


@linux
def test_freezing_peaks_under_twice_an_eager_call_plus_the_weights():
    (call, weights), (freezing, _) = (
        map(int, run_alone(_print_growth_and_weights, freezes).split()) for freezes in (False, True)
    )
    assert freezing < 2 * call + weights
