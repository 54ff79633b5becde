"""Replays what Torch7, dpnn and deepnet computed."""

import json
from pathlib import Path

import numpy as np
import pytest

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from support import as_array

SCRIPTS = (
    "temporal_convolution",
    "spatial_convolution_fast",
    "spatial_convolution_local",
    "training",
    "sharing",
)


def cases(*names):
    files = {n: Path(__file__).with_name("reference") / f"{n}.json" for n in names}
    found = [(n, case) for n in names for case in json.loads(files[n].read_bytes())["cases"]]
    return pytest.mark.parametrize(
        "case", [pytest.param(c, id=f"{n}-{c['name']}") for n, c in found]
    )


class Precision:
    def __init__(self, dtype, device):
        self.dtype, self.device = dtype, device

    def tensor(self, values):
        return ft.tensor(values, dtype=self.dtype, device=self.device)

    def check(self, actual, expected):
        if isinstance(actual, list | tuple):
            for pair in zip(actual, expected, strict=True):
                self.check(*pair)
            return
        tolerance = 1e-10 if self.dtype == ft.float64 else 1e-5
        assert as_array(actual).shape == np.shape(expected)
        np.testing.assert_allclose(as_array(actual), expected, rtol=tolerance, atol=tolerance)


@pytest.fixture(params=[ft.float64, ft.float32], ids=str)
def precision(request, device):
    return Precision(request.param, device)


def build(model, precision):
    children = [build(child, precision) for child in model.get("modules", [])]
    module = getattr(nn, model["type"])(*model.get("args", []), *children)
    module.to(precision.device, precision.dtype)
    for name in {"weight", "bias"} & model.keys():
        assert getattr(module, name).shape == np.shape(model[name])
        getattr(module, name).detach().copy_(precision.tensor(model[name]))
    for name, value in model.get("set", {}).items():
        setattr(module, name, value)
    if "lr_scales" in model:
        module.sparse_parameters = lambda: (*module.parameters_and_grads(), model["lr_scales"])
    return module


@cases(*SCRIPTS)
def test_script(case, precision):
    named = {"net": build(case["model"], precision)}
    tensors = {name: precision.tensor(values) for name, values in case["tensors"].items()}
    flat = flat_grad = None
    for step in case["steps"]:
        op, module = step["op"], named[step.get("on", "net")]
        args = {k: tensors[v] if isinstance(v, str) else v for k, v in step.get("args", {}).items()}
        if op == "check":
            for key, actual in zip(("params", "grads"), module.parameters_and_grads(), strict=True):
                if key in step:
                    precision.check(actual, step[key])
        elif op == "flat_step":
            flat -= args["lr"] * flat_grad
        elif op == "sequential":
            named[step["as"]] = nn.Sequential(*(named[name] for name in step["of"]))
        else:
            result = named[step.get("as")] = getattr(module, op)(**args)
            if op == "get_parameters":
                flat, flat_grad = result
            if "returns" in step:
                precision.check(result, step["returns"])


@cases("convolve_up")
def test_convolve_up(case, precision):
    input, weight = precision.tensor(case["input"]), precision.tensor(case["weight"])
    noise = precision.tensor(case["noise"]) if "noise" in case else None
    precision.check(F.convolve_up(input, weight, noise=noise, **case["args"]), case["output"])

    side = int((input.shape[1] // case["args"]["num_colors"]) ** 0.5)
    layer = nn.ConvolveUp(image_size=side, **case["args"]).to(precision.device, precision.dtype)
    layer.load_state_dict({"weight": weight})
    images = input.view(len(input), -1, side, side)
    precision.check(layer(images, noise).flatten(1), case["output"])


@cases("reinforce")
def test_reinforce(case, precision):
    is_list = case["name"] not in ("bernoulli", "normal", "categorical")
    input = (
        list(map(precision.tensor, case["input"])) if is_list else precision.tensor(case["input"])
    )
    if case["type"] == "VRClassReward":
        agent, target = nn.ReinforceBernoulli(), ft.tensor(case["target"], device=precision.device)
        loss = nn.VRClassReward(agent, case["scale"], size_average=case["size_average"])
        precision.check(loss.update_output(input, target), case["loss"])
        precision.check(agent.reward, case["reward"])
        precision.check(loss.backward(input, target), case["grad_input"])
        return
    layer = getattr(nn, case["type"])(*case.get("args", []))
    layer._sample = lambda *_: precision.tensor(case["sample"])
    output = layer.update_output(input)
    layer.reinforce(precision.tensor(case["reward"]))
    precision.check(layer.backward(input, ft.randn_like(output)), case["grad_input"])
