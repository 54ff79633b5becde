"""Members, containers, state dicts and conversion."""

import copy
import gc
import pickle
import typing
import weakref
from collections import OrderedDict

import numpy as np
import pytest

import faltung as ft
from faltung import nn
from support import as_array, assert_equal


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3))
        self.gain = nn.Parameter(ft.ones(()))
        self.register_buffer("offset", ft.zeros(1))
        self.register_buffer("cache", ft.zeros(1), persistent=False)
        self.plain = ft.zeros(1)

    def forward(self, x):
        return self.body(x) * self.gain + self.offset


def names(pairs):
    return [name for name, _ in pairs]


def test_members_are_found_in_order():
    net = Net()
    weights = ["body.0.weight", "body.0.bias", "body.1.weight", "body.1.bias"]
    statistics = ["body.1.running_mean", "body.1.running_var", "body.1.num_batches_tracked"]
    assert names(net.named_parameters()) == ["gain", *weights]
    assert names(net.named_parameters("net", recurse=False)) == ["net.gain"]
    assert names(net.named_buffers()) == ["offset", "cache", *statistics]
    assert names(net.named_modules()) == ["", "body", "body.0", "body.1"]
    assert list(net.state_dict()) == ["gain", "offset", *weights, *statistics]
    assert next(reversed(net.body._modules.items())) == ("1", net.body[1])
    assert net.get_parameter("body.1.bias") is net.get_submodule("body.1").bias
    visited = []
    net.apply(visited.append)
    assert visited == [*net.body, net.body, net]


def test_members_can_be_replaced_emptied_and_deleted():
    net = Net()
    net.offset = ft.ones(1)
    net.gain = None
    net._modules["body"] = nn.Identity()
    assert isinstance(net.body, nn.Identity)
    assert {key: value.tolist() for key, value in net.state_dict().items()} == {"offset": [1]}
    del net.offset
    net.plain = nn.Parameter(net.plain)
    assert list(net.state_dict()) == ["plain"]
    assert not hasattr(net, "offset")


def test_members_keep_their_kind():
    net = Net()
    for name, value in ("gain", ft.ones(1)), ("body", abs), ("offset", 3):
        with pytest.raises(TypeError, match=name):
            setattr(net, name, value)
    for name in "a.b", "", "forward", "plain":
        with pytest.raises(KeyError):
            net.add_module(name, nn.ReLU())
    with pytest.raises(AttributeError, match=r"super\(\).__init__"):
        nn.Module.__new__(nn.Module).layer = nn.ReLU()


def test_a_module_is_freed_without_the_collector():
    gc.disable()
    try:
        net = Net()
        net(ft.ones(2, 2, 5)).sum().backward()
        alive = weakref.ref(net.body[0])
        del net
        assert alive() is None
    finally:
        gc.enable()


def test_modes_freezing_and_clearing_reach_the_whole_tree():
    net = Net()
    net.body[0].requires_grad_(False)
    net.eval()(ft.ones(2, 2, 5)).sum().backward()
    assert not any(module.training for module in net.modules())
    assert [p.grad is None for p in net.parameters()] == [False, True, True, False, False]
    net.zero_grad(set_to_none=False)
    assert net.gain.grad.item() == 0
    net.zero_grad()
    assert all(p.grad is None for p in net.parameters())


def test_a_pinned_gradient_is_zeroed_in_place():
    layer, buffer = nn.Linear(2, 1), ft.ones(1, 2)
    layer.weight._pin_grad(buffer)
    for owner in layer, ft.optim.SGD(layer.parameters()):
        layer(ft.ones(1, 2)).backward()
        assert buffer.all()
        owner.zero_grad()
        assert_equal(buffer, [[0, 0]])


def test_state_dict_round_trip(device):
    source, target, x = Net(), Net().to(device).double(), ft.randn(4, 2, 6)
    source(x)
    weight = target.body[0].weight
    assert str(target.load_state_dict(source.state_dict())) == "<All keys matched successfully>"
    assert target.body[0].weight is weight
    assert weight.dtype == ft.float64
    for key, value in source.state_dict().items():
        assert not value.requires_grad
        assert_equal(target.state_dict()[key], value)


def test_a_state_dict_that_does_not_fit_is_described_and_changes_nothing():
    net, state = Net(), Net().state_dict()
    before = copy.deepcopy(net.state_dict())
    state["extra"], state["offset"] = state.pop("gain"), ft.zeros(2)
    message = r'(?s)Missing.*"gain".*Unexpected.*"extra".*offset.*\(2,\).*\(1,\)'
    for error in ValueError, RuntimeError:
        with pytest.raises(error, match=message):
            net.load_state_dict(state)
    with pytest.raises(ValueError, match="size mismatch"):
        net.load_state_dict(state, strict=False)
    assert_equal(net.body[0].weight, before["body.0.weight"])
    del state["offset"]
    assert net.load_state_dict(state, strict=False) == (["gain", "offset"], ["extra"])


def test_batch_norm_state_may_lack_the_counter():
    layer, state = nn.BatchNorm2d(2), dict(nn.BatchNorm2d(2).state_dict())
    del state["num_batches_tracked"]
    assert layer.load_state_dict(state) == ([], [])
    assert layer.num_batches_tracked.item() == 0
    assert "num_batches_tracked" not in state


def test_extra_state_is_saved_and_restored():
    class Labelled(nn.Module):
        def get_extra_state(self):
            return ["cat", "dog"]

        def set_extra_state(self, state):
            self.labels = state

    model = nn.Sequential(Labelled())
    model.load_state_dict(model.state_dict())
    assert model[0].labels == ["cat", "dog"]


def test_conversion_keeps_parameters_gradients_and_counters(device):
    net, mine = Net(), ft.zeros(1)
    net.offset = mine
    net(ft.randn(2, 2, 5)).square().sum().backward()
    parameters, grad = list(net.parameters()), as_array(net.gain.grad)
    assert net.to(device, ft.float64) is net
    assert all(a is b for a, b in zip(net.parameters(), parameters, strict=True))
    assert {t.dtype for p in parameters for t in (p, p.grad)} == {ft.float64}
    assert {t.device.type for t in net.state_dict().values()} == {device}
    assert_equal(net.gain.grad, grad)
    assert net.body[1].num_batches_tracked.dtype == ft.int64
    assert (net.offset.dtype, mine.dtype) == (ft.float64, ft.float32)
    assert net.type(ft.FloatTensor).gain.dtype == ft.float32
    with pytest.raises(TypeError, match="floating"):
        net.to(ft.int64)


def test_conversion_keeps_shared_memory_shared():
    encoder, decoder, grad = nn.Linear(3, 2), nn.Linear(2, 3), ft.zeros(2, 3)
    decoder.weight = nn.Parameter(encoder.weight.t())
    encoder.weight._pin_grad(grad)
    decoder.weight._pin_grad(grad.t())
    nn.Sequential(encoder, decoder).double()
    nn.init.normal_(encoder.weight)
    decoder(ft.randn(2, dtype=ft.float64)).sum().backward()
    assert_equal(decoder.weight, encoder.weight.t())
    assert_equal(decoder.weight.grad, encoder.weight.grad.t())
    assert encoder.weight.grad.any()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_independent_and_keeps_its_ties(duplicate):
    net, x = Net().eval(), ft.randn(2, 2, 5)
    net.tied = net.gain
    twin = duplicate(net)
    assert twin.tied is twin.gain
    assert isinstance(twin.gain, nn.Parameter)
    assert_equal(twin(x), net(x))
    nn.init.zeros_(twin.gain)
    assert net.gain.item() == 1


def test_repr():
    model = nn.Sequential(
        OrderedDict(conv=nn.Conv2d(1, 2, 3, padding=1, bias=False), rest=nn.ModuleList())
    )
    model.rest += [nn.ReLU(True), nn.ReLU(True), nn.Linear(2, 3)]
    assert repr(model).splitlines() == [
        "Sequential(",
        "  (conv): Conv2d(1, 2, kernel_size=(3, 3), stride=(1, 1), padding=(1, 1), bias=False)",
        "  (rest): ModuleList(",
        "    (0-1): 2 x ReLU(inplace=True)",
        "    (2): Linear(in_features=2, out_features=3, bias=True)",
        "  )",
        ")",
    ]


@pytest.mark.parametrize("make", [lambda items: nn.Sequential(*items), nn.ModuleList])
def test_containers_behave_like_lists(make):
    a, b, c, d = (nn.Identity() for _ in range(4))
    items = make([a, b]).append(c)
    assert (len(items), items[-1], list(items[1:])) == (3, c, [b, c])
    assert list(items[1:].append(d)) == [b, c, d]
    items.insert(1, d)
    del items[0]
    items[2] = a
    assert list(items.named_children()) == [("0", d), ("1", b), ("2", a)]
    assert items.pop(1) is b
    assert list(items + make([c])) == [d, a, c]
    with pytest.raises(IndexError, match="index 2"):
        items[2]


def test_dicts_and_lists_of_parameters_register_their_items():
    model = nn.ModuleDict({"head": nn.Linear(1, 1, bias=False), "output": nn.ReLU()})
    model["list"] = nn.ParameterList([ft.ones(2), nn.Parameter(ft.ones(3))])
    model.update({"dict": nn.ParameterDict({"b": ft.ones(1), "a": ft.ones(1)})})
    assert names(model.named_parameters()) == [
        "head.weight",
        "list.0",
        "list.1",
        "dict.a",
        "dict.b",
    ]
    assert model["list"][-1].shape == (3,)
    assert isinstance(model.pop("output"), nn.ReLU)
    assert list(model) == list(model.keys()) == ["head", "list", "dict"]
    assert "output" not in model


def test_a_residual_block_trains_the_same_in_place(device):
    def gradients(inplace):
        ft.manual_seed(0)
        layers = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace)
        block = nn.Sequential(*layers, nn.Conv2d(4, 4, 1)).to(device)
        x = ft.randn(2, 4, 5, 5, device=device, requires_grad=True)
        out = block(x)
        if inplace:
            out += x
        nn.ReLU(inplace)(out if inplace else out + x).square().sum().backward()
        return np.concatenate([as_array(t.grad).ravel() for t in (x, *block.parameters())])

    assert_equal(gradients(True), gradients(False))


class Versioned(nn.Linear):
    _version = 2

    def _load_from_state_dict(self, state_dict, prefix, local_metadata, *rest):
        self.told = local_metadata
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)


@pytest.mark.parametrize("options", [None, {}, {"format": "torch"}], ids=["memory", "own", "torch"])
def test_a_module_is_told_the_version_that_wrote_its_state(options, tmp_path):
    old, new = (nn.Sequential(Versioned(1, 1), nn.Sequential(Versioned(1, 1))) for _ in range(2))
    old[0]._version = 1
    state = old.state_dict()
    if options is not None:
        ft.save({"model": state}, tmp_path / "file", **options)
        state = ft.load(tmp_path / "file")["model"]
    new.load_state_dict(state)
    assert [new[0].told, new[1][0].told] == [{"version": 1}, {"version": 2}]
    new.load_state_dict(dict(state))
    assert new[0].told == {}


def test_the_annotations_of_a_layer_resolve_in_any_namespace():
    """fastai asks for those of each loss that it wraps."""
    for layer in nn.Module(), nn.MSELoss(), nn.CrossEntropyLoss(), nn.Conv2d(1, 1, 1):
        assert typing.get_type_hints(layer, {}, {})
