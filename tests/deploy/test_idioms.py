"""What a model spells out is one kernel when frozen, and what only looks like it is left alone."""

import io
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from support import LAYOUTS, as_tensor, assert_close, assert_equal, lay_out, sample
from support.recorded import assert_same, eager, leaves

EXAMPLE, OTHER = (2, 4, 6, 6), (3, 4, 9, 6)


def centred(x, *axes):
    return x - x.mean(axes, keepdim=True)


def normed(x, *axes, eps=1e-3):
    return centred(x, *axes) / (x.var(axes, correction=0, keepdim=True) + eps).sqrt()


def check(expression, dtype=np.float32):
    """Compares it with its frozen file at two sizes, and gives the kernels of that."""

    def w(*shape):
        return ft.tensor(sample(*shape, dtype=dtype))

    names = {"ft": ft, "F": F, "w": w, "centred": centred, "normed": normed, "r2": math.sqrt(2)}
    names["conv"] = lambda x: F.conv2d(x, w(4, 4, 3, 3), w(4), padding=1)
    forward = eval(f"lambda x: {expression}", names)
    ft.save(ft.freeze(forward, w(*EXAMPLE)), file := io.BytesIO())
    frozen = ft.load(io.BytesIO(file.getvalue()))
    for x in w(*EXAMPLE), w(*OTHER), w(*OTHER).to(memory_format=ft.channels_last):
        assert_same(leaves(frozen(x)), eager(forward, x))
    return frozen._native.kernels


RECOGNISED = {
    "x * 0.5 * (1 + (x / r2).erf())": "gelu",
    "((x * (1 / r2)).erf() + 1) * x / 2": "gelu",
    "x * x.sigmoid()": "silu",
    "normed(x, 3)": "layer_norm",
    "normed(x, -2, -1)": "layer_norm",
    "normed(x, 1)": "layer_norm",
    "normed(x, 3) * w(6) + w(6)": "layer_norm",
    "w(6) + normed(x, 3)": "layer_norm",
    "(c := centred(x, 3)) * ((c * c).mean(3, True) + 0.1).rsqrt()": "layer_norm",
    "(c := centred(x, 1)) / (0.1 + c.pow(2).mean(1, True)).sqrt()": "layer_norm",
    "F.instance_norm(x.reshape(x.size(0), 2, -1), None, None, w(2), w(2)).view_as(x)": "group_norm",
    "F.group_norm(x.reshape(x.size(0), 4, -1), 2, w(4)).view_as(x)": "group_norm",
    "F.instance_norm(x.reshape(x.size(0), 3, -1), None, None, w(3)).view_as(x)": "group_norm",
    "F.instance_norm(x.reshape(1, -1, 6)).view_as(x)": "group_norm",
    "((conv(x) * w(4, 1, 1) - 2) / w(1, 4, 1, 1) + w(1)).relu()": "conv2d",
    "x @ w(6, 5) * w(5) + 1": "linear",
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("expression", RECOGNISED)
def test_an_idiom_is_one_kernel(expression, dtype):
    assert check(expression, dtype) == [RECOGNISED[expression]]


@pytest.mark.parametrize(
    "expression",
    [
        "x * 0.5 * (1 + (x / 1.414).erf())",
        "x * 0.5 * (1.01 + (x / r2).erf())",
        "x * 0.51 * (1 + (x / r2).erf())",
        "x * 0.5 * (1 + (r2 / x).erf())",
        "x.sin() * 0.5 * (1 + (x / r2).erf())",
        "x * ft.full((1,) * 5, 0.5) * (1 + (x / r2).erf())",
        "x * ft.full((1,), 0.5, dtype=ft.float64) * (1 + (x / r2).erf())",
        "(d := x.double()) * 0.5 * (1 + (d / 1.4142135).erf())",
        "centred(x, 3) / (x.var(3, keepdim=True) + 0.1).sqrt()",
        "centred(x, 3) / (x.var(2, correction=0, keepdim=True) + 0.1).sqrt()",
        "centred(x, 3) / (x.sin().var(3, correction=0, keepdim=True) + 0.1).sqrt()",
        "centred(x, 3) / (x.var(3, correction=0, keepdim=True).sqrt() + 0.1)",
        "centred(x, 3) / (centred(x, 2).square().mean(3, True) + 0.1).sqrt()",
        "centred(x, 3) / (centred(x, 3).pow(4).mean(3, True) + 0.1).sqrt()",
        "normed(x, 1, 3)",
        "normed(x, 3, eps=w(6).abs())",
        "normed(x, 3, eps=ft.ones(1, 1, 1, 1, 1))",
        "normed(x, 3, eps=1 / x.size(0))",
        "normed(x.sum(), 0)",
    ],
)
def test_a_likeness_is_left_alone(expression):
    assert not {"gelu", "layer_norm"} & set(check(expression))


@pytest.mark.parametrize(
    ("expression", "kernels"),
    [
        ("normed(x, 3) * w(4, 1, 1)", "layer_norm mul"),
        ("(normed(x, 3) + w(6)) * w(6)", "layer_norm mul"),
        ("(normed(x, 3) * w(6).double()).float()", "layer_norm mul cast"),
        ("normed(x, 1) * w(6)", "layer_norm mul"),
        ("(s := x.sigmoid(), x * s)", "sigmoid mul"),
        ("(c := centred(x, 3), c / (c.square().mean(3, True) + 1).sqrt())", "mean sub layer_norm"),
        ("(y := conv(x), y * 2)", "conv2d mul"),
        ("conv(x) * w(6)", "conv2d mul"),
        ("conv(x) * w(1, 1, 4, 1, 1)", "conv2d mul"),
        ("conv(x) * x.size(0)", "conv2d mul"),
        ("conv(x) * float('inf')", "conv2d mul"),
        ("conv(x) / 0", "conv2d div"),
        ("2 - conv(x)", "conv2d sub"),
        ("conv(x).relu() * -2", "conv2d mul"),
        ("(conv(x) + x) * 2", "conv2d mul"),
    ],
)
def test_what_cannot_join_stays_apart(expression, kernels):
    assert check(expression) == kernels.split()


@pytest.mark.parametrize(
    "expression",
    [
        "(z := x.sin(), z[:, 1:3].copy_(z[:, :2] * 2), z.cos())[2]",
        "(z := x.sin(), z[..., 1:4].copy_(x[..., :3] * 2), z.cos())[::2]",
        "(z := x.sin(), z[:, 1:3].mul_(3), z + 1)[::2]",
        "(z := x.sin(), z.gt_(0), z + 1)[2]",
        "ft.cat([ft.ones(x.size(0), 1, x.size(2), 6), x.sin(), (x > 0).long()], 1) * 2",
        "ft.arange(x.size(2)).float().view(-1, 1).expand_as(x).contiguous() + x.sin()",
        "F.pad(x.sin(), (1, -2, 0, 1), value=3).cos()",
        "conv(x).view(x.size(0), 2, 2, -1, 6).transpose(1, 2).reshape(x.shape).sin()",
        "conv(x.sin().bfloat16().float()) + x.bfloat16().softmax(1)",
        "x[:, :0].sin().sum(1) + x.amax(1)",
    ],
)
def test_a_plan_keeps_the_order_of_ops(expression):
    assert check(expression)


def test_a_spelled_out_norm_streams():
    conv, x = nn.Conv1d(4, 4, 3), ft.randn(2, 4, 40)

    def forward(x):
        y = normed(conv(x) * 2, 1)
        y = normed(y.transpose(1, 2), 2).transpose(1, 2)
        return y * 0.5 * (1 + (y / math.sqrt(2)).erf())

    stream = ft.stream(forward, x)
    assert_close(ft.cat([stream(chunk) for chunk in x.split(8, 2)], 2), forward(x))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_outputs_share_nothing_whatever_the_layout_of_the_input(layout):
    weight = ft.ones(3)

    def forward(x):
        y = x.sin()
        return x, x[1:], y, y, y[:1], weight, x.flip(0), x.clone()

    x = as_tensor(lay_out(sample(*EXAMPLE), layout))
    frozen, expected = ft.freeze(forward, ft.zeros(EXAMPLE)), eager(forward, x)
    for _ in range(2):
        for got, wanted in zip(frozen(x), expected, strict=True):
            assert_equal(got, wanted)
            got.zero_()


@pytest.mark.parametrize(
    ("forward", "error"),
    [
        (lambda x, i: x.sin()[i + 3].cos(), IndexError),
        (lambda x, i: x * (6 // (i - 1)), ValueError),
    ],
)
def test_an_error_that_depends_on_values_comes_with_those_values_alone(forward, error):
    x, good, bad = ft.randn(4, 2), ft.tensor([0, -1]), ft.tensor([0, 1])
    frozen = ft.freeze(forward, (x, good))
    for _ in range(2):
        with pytest.raises(error):
            frozen(x, bad)
        assert_close(frozen(x, good), forward(x, good))


def test_threads_make_and_run_plans_at_once():
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.GELU(), nn.MaxPool2d(2), nn.Conv2d(8, 4, 1))
    frozen = ft.freeze(model, ft.zeros(EXAMPLE))
    inputs = [ft.randn(2, 4, 20 + index % 11, 20) for index in range(44)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(frozen, inputs), strict=True):
            assert_close(y, model(x))


def test_a_long_model_needs_no_deep_stack():
    def forward(x):
        for _ in range(3000):
            x = x.sin()
        return x

    x, previous = ft.randn(5), threading.stack_size(256 << 10)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert_close(pool.submit(ft.freeze(forward, x), x).result(), forward(x))
    finally:
        threading.stack_size(previous)
