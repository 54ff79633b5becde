"""Clones, flat parameters, serial modes and copies."""

import copy
import io
import pickle

import pytest

import faltung as ft
from faltung import nn
from support import assert_equal


def network(device="cpu"):
    return nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).to(device)


def after_a_step(net):
    x = ft.randn(4, 3).to(next(net.parameters()))
    net.backward(x, net.update_output(x).sin())
    net.update_grad_parameters(0.9)
    return net


def shares(a, b):
    return a.data_ptr() == b.data_ptr()


@pytest.mark.parametrize("values", [False, True])
@pytest.mark.parametrize("grads", [False, True])
def test_what_a_clone_shares(device, values, grads):
    net = after_a_step(network(device))
    net[0].first_row, net.twice = net[0].weight[0], net[0]
    twin = net.shared_clone(values, grads)
    assert twin.twice is twin[0]
    assert (twin[0].weight is net[0].weight) == (values and grads)
    assert shares(twin[0].first_row, twin[0].weight)
    for get, is_shared in [
        (lambda m: m[0].weight, values),
        (lambda m: m[1].running_var, values),
        (lambda m: m[0].weight.grad, grads),
        (lambda m: m.output, False),
        (lambda m: m.momentum_grad_parameters()[0], False),
    ]:
        assert shares(get(twin), get(net)) == is_shared
        assert_equal(get(twin), get(net))
    twin.zero_grad()
    assert (twin[0].weight.grad is None) != grads
    assert net[0].weight.grad.any() != grads


def test_step_clones_and_hooks():
    class Counting(nn.Sequential):
        def custom_shared_clone(self):
            twin = self.shared_clone()
            twin.generation = self.generation + 1
            return twin

        generation = 0

    net = Counting(Counting(nn.Linear(1, 1)), nn.Linear(1, 1))
    twin = net.shared_clone(False, False)
    assert (net.generation, twin.generation, twin[0].generation) == (0, 1, 1)
    assert twin[1].weight is net[1].weight

    net[0].is_step_clone = True
    outer = nn.Sequential(net[0])
    assert outer.shared_clone(step_clone=True)[0] is net[0] is net[0].shared_clone(step_clone=True)
    assert outer.shared_clone()[0] is not net[0]


def test_flattening(device):
    net = nn.Sequential(nn.Linear(2, 2), nn.Conv1d(2, 2, 2)).to(device)
    hidden = nn.Linear(1, 1).to(device)
    net[0].steps = {"clones": [net[0].shared_clone(), (hidden, net)]}
    net[1].weight.data = net[1].weight.detach().mT
    parameters = [*net.parameters(), *hidden.parameters()]
    expected = ft.cat([p.flatten() for p in parameters])
    flat, flat_grad = net.get_parameters()
    assert_equal(flat, expected)
    assert_equal(flat_grad, ft.zeros(18))
    assert all(map(shares, net.get_parameters(), (flat, flat_grad)))

    flat.zero_()
    net.zero_grad()
    hidden.bias.grad = ft.full((1,), 3.0, device=device)
    net[0](ft.ones(2, device=device)).sum().backward()
    assert not any(p.any() for p in parameters)
    assert flat_grad.tolist() == [1] * 6 + [0] * 11 + [3]

    assert not shares(net[0].steps["clones"][0].get_parameters()[0], flat)
    assert [len(vector) for vector in nn.ReLU().get_parameters()] == [0, 0]


def test_flattening_views_of_one_storage():
    values, grads, net = ft.arange(6.0).view(2, 3), ft.ones(2, 3), nn.Module()
    net.left, net.right = nn.Parameter(values[:, :1]), nn.Parameter(values[:, 1:])
    assert net.get_parameters()[0].tolist() == [0, 3, 1, 2, 4, 5]

    net.left, net.right = nn.Parameter(values), nn.Parameter(values.t())
    with pytest.raises(ValueError, match="share memory in another way"):
        net.get_parameters()
    net.left.grad, net.right.grad = grads, grads.t()
    assert net.get_parameters()[0].neg_().shape == (6,)
    assert net.right.tolist() == [[0, -3], [-1, -4], [-2, -5]]


def test_flattening_refuses_mixtures():
    layer = nn.Linear(1, 1)
    with pytest.raises(ValueError, match="one dtype"):
        nn.Sequential(layer, nn.Linear(1, 1).double()).get_parameters()
    with pytest.raises(ValueError, match="share memory in another way"):
        nn.Sequential(layer, layer.shared_clone(share_grad_params=False)).get_parameters()


def through_a_file(module):
    ft.save(module, file := io.BytesIO())
    return ft.load(io.BytesIO(file.getvalue()))


def through_pickle(module):
    return pickle.loads(pickle.dumps(module))


saves = pytest.mark.parametrize("again", [through_a_file, through_pickle])


@saves
@pytest.mark.parametrize("mode", ["heavy", "medium", "light"])
def test_serial_modes(device, again, mode):
    net = after_a_step(network(device))
    net.hidden = [after_a_step(network(device))]
    assert getattr(net, f"{mode}_serial")() is net
    loaded = again(net)
    for copied, original in (loaded, net), (loaded.hidden[0], net.hidden[0]):
        assert all(map(ft.equal, copied.state_dict().values(), original.state_dict().values()))
        assert ft.equal(copied.output, original.output) == (mode == "heavy")
        assert bool(copied[0].mom_grad_params) == (mode == "heavy")
        assert (copied[0].weight.grad is None) == (mode == "light")
        assert original.grad_input.numel()
        assert original[0].weight.grad is not None
    assert_equal(net.shared_clone(False, False).output, net.output)
    assert_equal(copy.deepcopy(net).output, net.output)
    assert after_a_step(loaded)[0].weight.grad.any()


@pytest.mark.parametrize("again", [through_a_file, through_pickle, copy.deepcopy])
@pytest.mark.parametrize("mode", ["heavy", "light"])
def test_sharing_and_flattening_survive(again, mode):
    net = getattr(after_a_step(network()), f"{mode}_serial")()
    flat, flat_grad = net.get_parameters()
    family = [net, net.shared_clone(), net.shared_clone(True, False), net.shared_clone(False, True)]
    net, both, values, grads = again(nn.Sequential(*family))
    assert both[0].weight is net[0].weight
    assert shares(values[0].weight, net[0].weight)
    assert shares(values[1].running_mean, net[1].running_mean)
    assert shares(grads[0].weight.grad, net[0].weight.grad)
    assert not shares(grads[0].weight, net[0].weight)
    new, new_grad = net.get_parameters()
    assert shares(new, values[0].weight)
    assert not shares(new, flat)
    assert_equal(new, flat)
    assert_equal(new_grad, flat_grad * (mode == "heavy" or again is copy.deepcopy))


@saves
def test_named_attributes_are_saved_empty(again):
    layer = nn.Linear(1, 1)
    layer.cache, layer.history, layer.steps = ft.ones(3), [1], 4
    loaded = again(layer.serial_mode(["cache", "history", "steps", "absent"]))
    assert (loaded.cache.shape, loaded.history, loaded.steps) == ((0,), [], 4)


@saves
def test_serial_converts_on_saving_alone(again):
    net = network().double()
    net.get_parameters()
    wrapped = after_a_step(nn.Sequential(net, nn.Linear(2, 3).double(), net).serial(ft.float32))
    loaded = again(wrapped)
    inner = loaded.module[0]
    assert inner is loaded.module[2]
    tensors = [*loaded.parameters(), inner[0].weight.grad, inner[1].running_var, loaded.output]
    assert {t.dtype for t in [*tensors, inner[0].mom_grad_params["bias"]]} == {ft.float32}
    assert shares(inner[0].weight, inner.get_parameters()[0])
    assert_equal(inner[0].weight, net[0].weight.float())
    assert inner[1].num_batches_tracked.dtype == ft.int64
    assert wrapped.extrapolate_type() == copy.deepcopy(wrapped).extrapolate_type() == ft.float64


def test_get_serial_state():
    layer = nn.Linear(3, 3)
    net = after_a_step(nn.Sequential(layer, layer))
    layer.parents = [net]
    state = net.get_serial_state()
    assert (state["typename"], state["0"]["typename"]) == ("Sequential", "Linear")
    assert state["0"] is state["1"]
    assert state["0"]["parents"][0] is state
    assert state["0"]["weight"] is layer.weight
    assert state["0"]["grads"]["weight"] is layer.weight.grad
    light = net.light_serial().get_serial_state()
    assert (light["output"].numel(), light["0"]["grads"]) == (0, {})


def test_a_deep_copy_has_its_own_hooks_and_no_loose_gradients():
    net, calls = after_a_step(network()), []
    handle = net.register_forward_hook(lambda module, *_: calls.append(module))
    twin = copy.deepcopy(net)
    handle.remove()
    for module in net, twin:
        module(ft.ones(2, 3))
    assert (calls, twin[0].weight.grad) == ([twin], None)
