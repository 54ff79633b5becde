"""`fit` launches its steps as graphs, with the same results whatever state the model keeps."""

import itertools
import math
import random

import numpy as np
import pytest

import faltung as ft
import faltung.nn.functional as F
from faltung import _native, nn

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("experimental")]

CALLS = 0


class Net(nn.Module):
    """A user's model. `twist(self, x)` is applied in the middle."""

    def __init__(self, twist):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Linear(4, 3)
        self.twist, self.calls, self.width = twist, 0, int(np.sqrt(16))

    def forward(self, x):
        parts = []
        parts.append(F.dropout(self.norm(self.conv(x)).relu(), 0.3, self.training))
        return self.head(self.twist(self, parts[0]).mean(2) / math.sqrt(self.width))


def check(build, sizes=(4,) * 6, **options):
    """Fits with and without graphs, which must end alike. Returns the graphs launched."""
    before, outcomes = _native.cuda_graph_launches(), []
    for enabled in (False, True):
        ft.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        model = build().cuda()
        batches = [(ft.randn(size, 2, 10), ft.randint(3, (size,))) for size in sizes]
        optimizer = ft.optim.AdamW(model.parameters())
        schedule = ft.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=30)
        _native.cuda_set_experimental(enabled)
        history = ft.fit(model, batches, F.cross_entropy, optimizer, scheduler=schedule, **options)
        weights = [value.tolist() for value in model.state_dict().values()]
        outcomes.append((dict(history), weights, model.calls))
        assert enabled or _native.cuda_graph_launches() == before
    assert outcomes[0] == outcomes[1]
    return _native.cuda_graph_launches() - before


def test_each_step_of_a_plain_model_is_one_graph():
    options = {"epochs": 2, "metrics": "accuracy", "max_grad_norm": 0.5, "sizes": [4] * 6 + [3]}
    ft.cuda.empty_cache()
    # One for each of the 14 steps, but for the first with each list of kernels.
    assert 11 <= check(lambda: Net(lambda net, x: x), **options) <= 13


def counting(net, x):
    net.calls += 1
    return x * 2 if net.calls > 5 else x


def counting_globally(net, x):
    global CALLS
    CALLS += 1
    return x * 2 if CALLS % 6 == 0 else x


def with_attribute(name, make, twist):
    net = Net(twist)
    setattr(net, name, make())
    return net


def with_hook(on_tensor):
    net, seen = Net(lambda net, x: x), []

    def hook(*args):
        seen.append(1)
        return args[-1] * 2 if len(seen) > 5 else None

    net.conv.weight.register_hook(hook) if on_tensor else net.conv.register_forward_hook(hook)
    return net


# Most of them do the very same work in their first steps.
STATEFUL = {
    "counter": lambda: Net(counting),
    "global": lambda: Net(counting_globally),
    "random": lambda: Net(lambda net, x: x * 2 if random.random() < 0.3 else x),
    "numpy": lambda: Net(lambda net, x: x * 2 if np.random.rand() < 0.5 else x),
    "generator": lambda: with_attribute(
        "rng", lambda: np.random.default_rng(0), lambda net, x: x * (net.rng.random() < 0.8)
    ),
    "iterator": lambda: with_attribute(
        "count", itertools.count, lambda net, x: x * (1 + next(net.count) // 5)
    ),
    "host_noise": lambda: Net(lambda net, x: x * 2 if ft.rand(1).item() < 0.1 else x),
    "read_back": lambda: Net(lambda net, x: x / x.max().item()),
    "host_counter": lambda: with_attribute(
        "seen", lambda: ft.zeros(()), lambda net, x: x * (1 + (net.seen.add_(1).item() > 5))
    ),
    "module_hook": lambda: with_hook(False),
    "tensor_hook": lambda: with_hook(True),
}


@pytest.mark.parametrize("name", STATEFUL)
def test_state_on_the_host_is_never_frozen(name):
    assert check(STATEFUL[name]) >= 2
