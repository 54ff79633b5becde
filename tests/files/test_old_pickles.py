"""version1.pickle was written by faltung 0.1.0. Every release must open it.

Never write it again. It names private modules by the paths that they had then.
"""

import importlib
import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest

import faltung as ft
from faltung import nn
from faltung._core import moved
from support import assert_close

PATH = Path(__file__).with_name("version1.pickle")


@pytest.fixture
def contents() -> dict[str, Any]:
    return pickle.loads(PATH.read_bytes())


def test_it_opens_before_faltung_is_imported():
    script = "import pickle, sys; pickle.loads(sys.stdin.buffer.read())"
    subprocess.run([sys.executable, "-c", script], input=PATH.read_bytes(), check=True)


def test_values(contents):
    expected = [
        *(ft.tensor([[True]]), ft.tensor(3), ft.ones(2).bfloat16(), nn.Parameter(ft.ones(2))),
        *(ft.Size([2, 3]), ft.float64, ft.float16, ft.device("cpu"), ft.channels_last),
        *(ft.FloatTensor, ft.finfo(ft.float32)),
    ]
    # float16 was a placeholder then, which stands for the dtype.
    half = contents["values"].pop(6)
    assert half == expected.pop(6) == ft.ones(1, dtype=half).dtype
    assert {ft.float16: True}[half]
    assert [(type(v), repr(v)) for v in contents["values"]] == [
        (type(v), repr(v)) for v in expected
    ]
    assert list(map(type, contents["modes"])) == [ft.no_grad, ft.autocast]
    for name, value in contents["public"].items():
        assert value is getattr(ft, name) or repr(value) == f"faltung.{name}"
    whole, turned = contents["views"]
    whole += 1
    assert turned.tolist() == [[1, 4], [2, 5], [3, 6]]


def test_training_goes_on(contents):
    """The network has both kinds of weight norm, and a shared clone."""
    (net, optimizer, schedule), x = contents["training"], contents["x"]
    assert_close(net(x), contents["outputs"]["net"])
    optimizer.zero_grad()
    net(x).square().mean().backward()
    optimizer.step()
    schedule.step()
    assert_close(net(x), contents["outputs"]["net_after_a_step"], 1e-3)
    assert net[2].weight.data_ptr() == net[4].weight.data_ptr()
    assert schedule.get_last_lr() == [optimizer.param_groups[0]["lr"]] == [0.1 / 8]


def test_dpnn_state(contents):
    x, outputs = contents["x"], contents["outputs"]
    assert_close(contents["stopped"](x), outputs["stopped"])
    assert not contents["stopped"](x).requires_grad
    assert_close(contents["serial"](x.double()).float(), outputs["serial"])
    first, second = contents["light"]
    assert first.weight.grad.data_ptr() == second.weight.grad.data_ptr()
    layer, weights, grads = contents["flat"]
    assert_close(layer.output, outputs["flat"])
    weights.zero_()
    layer(x).sum().backward()
    assert grads.any()
    assert not layer.weight.any()


def test_frozen_model(contents):
    result, expected = contents["frozen"](contents["x"]), contents["frozen_output"]
    assert_close(result["y"][0], expected["y"][0])
    assert_close(result[1][0], expected[1][0])
    assert result["y"][1] is None


def test_each_earlier_path_leads_somewhere():
    for path in moved._MOVED:
        assert importlib.import_module(path).__getattr__("__name__") != path
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("faltung._deploy.missing")
