"""version1.safetensors was written in the first format version. Every release must open it.

Never write it again. It holds each kind of value, a trained network in which memory is shared and
flattened, and each layer with its arguments, an input, and the output that it gave in evaluation.
"""

import argparse
import collections
import math
from pathlib import Path

import numpy as np
import pytest

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from support import assert_close

VALUES = [
    *(None, True, -7, 2**70, 0.1, -math.inf, math.nan, 1 - 2j, "ü😀", "\udcff", b"\0\xff"),
    *((1, [2]), {(1, 2): {3}}, frozenset([4]), collections.OrderedDict(b=1, a=2)),
    *(collections.Counter("aab"), collections.deque([1], 3), range(3), slice(1, None)),
    *(Path("a/b"), ft.Size([2]), ft.float64, ft.device("cpu"), F.relu, nn.ReLU),
    *(np.arange(3, dtype=np.int16), np.array(["cat"]), np.float32(0.5), argparse.Namespace(lr=1)),
    *(ft.tensor([[True]]), ft.tensor(3), ft.tensor([255], dtype=ft.uint8), ft.ones(0, 2).double()),
]


@pytest.fixture(scope="module")
def contents():
    return ft.load(Path(__file__).with_name("version1.safetensors"))


def test_values(contents):
    assert list(map(repr, contents["values"])) == list(map(repr, VALUES))
    assert contents["generator"].initial_seed() == 5
    whole, turned, part = contents["views"]
    whole += 1
    assert (turned.tolist(), part.tolist()) == ([[1, 4], [2, 5], [3, 6]], [5, 6])


def test_layers_give_their_old_outputs(contents):
    assert len(contents["layers"]) > 100
    for case in contents["layers"]:
        output = case["layer"](*case["inputs"])
        assert_close(ft.stack(output) if isinstance(output, list) else output, case["output"])
        assert repr(case["layer"])


def test_layers_lack_no_attribute_of_new_ones(contents):
    """An attribute that a layer has gained since needs a default on its class."""
    for case in contents["layers"]:
        if "arguments" in case:
            new = type(case["layer"])(*case["arguments"])
            assert [name for name in vars(new) if not hasattr(case["layer"], name)] == []


def test_training_goes_on(contents):
    net, flat, x = contents["net"], contents["flat"], contents["x"]
    assert net[0].weight is net[2].weight
    assert net.get_parameters()[0].data_ptr() == flat.data_ptr()
    net.backward(x, net.update_output(x))
    net.update_grad_parameters(0.9)
    net.update_parameters(0.1)
    assert_close(flat, contents["flat after a step"])

    light = contents["light"]
    assert light[0].weight.grad.data_ptr() == light[1].weight.grad.data_ptr()
    assert light.get_serial_state()["grads"] == {}
