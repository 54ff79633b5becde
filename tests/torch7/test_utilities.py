"""The small methods of `Module`, and profiling."""

import copy
import io
import itertools
import types

import pytest

import faltung as ft
from faltung import nn
from faltung.nn._module import profiling


def test_outside_leaves_no_trace(device):
    layers = nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3), nn.ReinforceNormal(1, stochastic=True)
    net, state = nn.Sequential(*layers).to(device, ft.float64), ft.get_rng_state()
    assert net.outside((1, 2, 3)) == (1, 3, 1)
    assert ft.equal(ft.get_rng_state(), state)
    assert (net.output, net[1].training, net[1].num_batches_tracked) == (None, True, 0)
    assert nn.Linear(4, 2).outside(4) == (2,)
    branches = nn.ParallelTable(nn.Linear(4, 2), nn.Flatten(0))
    assert branches.outside([(4,), (2, 3)]) == [(2,), (6,)]


def test_accept_and_evaluate():
    net = nn.Sequential(nn.ReLU())
    assert net.accept(types.SimpleNamespace(visit=lambda module: [module])) == [net]
    assert not net.evaluate()[0].training


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_check_parameters(device, value):
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).to(device)
    net.check_parameters()
    net[1].bias.data[1] = value
    with pytest.raises(FloatingPointError, match=r"'1\.bias'"):
        net.check_parameters()


def test_extrapolate_type():
    net = nn.Sequential(nn.Linear(1, 1).double(), nn.Linear(9, 9))
    assert net.extrapolate_type() == ft.float64
    assert net.add(nn.PReLU()).extrapolate_type() == ft.float32
    assert nn.ReLU().extrapolate_type() is None


def test_contiguous_input():
    module, x = nn.Module(), ft.randn(2, 3)
    assert module.contiguous_input(x) is x
    copied = module.contiguous_input(x.t(), backward=True)
    assert copied.is_contiguous()
    assert ft.equal(copied, x.t())


@pytest.mark.parametrize("module", [nn.Module(), nn.MSELoss()])
def test_to_batch_and_back(module):
    x = ft.zeros(2, 3)
    assert module.to_batch(x, 2, 1).shape == (2, 1, 3)
    assert module.from_batch(ft.zeros(4, 1), 1).shape == (4,)
    with pytest.raises(ValueError, match="size 1"):
        module.from_batch(x)
    assert module.to_batch(x, 1) is x
    assert module.from_batch(x[:1]).shape == (1, 3)


def test_names_of_torch7_give_way_to_layers():
    names = ["output", "reset", "backward", "profile", "add", "get", "serial"]
    net = nn.Sequential({name: nn.Linear(1, 1) for name in names})
    nn.Sequential(net).reset(0).light_serial()
    assert net.update_output(ft.ones(1)).item() == 0
    assert list(net.get_serial_state()["output"]["weight"].shape) == [1, 1]


class Slow(nn.Linear):
    """Takes one second of a pretended clock forward, and ten backward."""

    clock = 0

    def forward(self, x):
        Slow.clock += 1
        y = super().forward(x)
        y.register_hook(lambda _: setattr(Slow, "clock", Slow.clock + 10))
        return y


def test_profile(device, monkeypatch):
    monkeypatch.setattr(profiling, "time", types.SimpleNamespace(perf_counter=lambda: Slow.clock))
    net = nn.Sequential(Slow(2, 2), nn.ReLU(inplace=True), Slow(2, 2)).to(device).profile()
    x = ft.ones(2, device=device)
    net(x).sum().backward()
    net.backward(x, net.update_output(x))
    copy.deepcopy(net)(x)
    net.profile(False)(x)
    seconds = {"": (4, 40), "0": (2, 20), "1": (0, 0), "2": (2, 20)}
    keys = list(itertools.product(["forward_", "backward_"], ["calls", "seconds"]))
    assert net.profile_stats() == {
        name: dict(zip(map("".join, keys), (2, forward, 2, backward), strict=True))
        for name, (forward, backward) in seconds.items()
    }


def test_timers_are_not_saved():
    ft.save(nn.Linear(1, 1).profile(), file := io.BytesIO())
    assert ft.load(io.BytesIO(file.getvalue())).profile_stats() == {}
