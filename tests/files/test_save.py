"""What `save` takes, and that `load` gives it back."""

import argparse
import collections
import dataclasses
import datetime
import enum
import io
import math
import pickle
import random
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from uuid import UUID

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from faltung._io import names
from support import arrays, as_tensor, assert_equal, shapes


def saved(value):
    file = io.BytesIO()
    ft.save(value, file)
    file.seek(0)
    return file


def again(value, **options):
    return ft.load(saved(value), **options)


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(names, "registered", {})


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.binary() | st.text()
nestings = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(scalars | st.tuples(scalars), inner)
    ),
)


@given(nestings)
def test_plain_data(value):
    assert repr(again(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        [math.nan, -math.inf, -0.0, 1.0, 1, True, -(10**400), 2**53 + 1, 1 - 2j],
        ["\ud83d\ude00"[:1] + "\ude00", "😀", '\0\r\n"', {"type": "reference", "to": 0}],
        [collections.OrderedDict(b=1, a=2), collections.Counter([3, 3]), collections.deque([1], 2)],
        [{1}, frozenset("a"), range(1, 9, 2), slice(None, 3), Path("runs/ü 1"), ft.Size([2, 3])],
        [ft.float64, ft.device("cpu"), F.relu, ft.tanh, nn.BatchNorm2d],
        [np.float64(0.1), np.float32("nan"), np.int8(-3), np.bool_(True), np.str_("ü")],
        [np.arange(6, dtype=np.uint16).reshape(2, 3).T, np.float16([]), np.array(2.5)],
        [np.array([["cat", "ü"]]), argparse.Namespace(lr=0.1, out=Path())],
        random.Random(0).getstate(),
        [datetime.datetime(2024, 2, 29, 1, tzinfo=datetime.UTC, fold=1), datetime.date.min],
        [datetime.time(3), datetime.timedelta(-1, 5), Decimal("0.10"), Fraction(1, 3), UUID(int=7)],
    ],
    ids=range(11),
)
def test_each_kind_of_value(value):
    assert repr(again(value)) == repr(value)


@given(arrays(shapes(large=False), st.sampled_from([np.float32, np.float64, np.int64, np.bool_])))
def test_tensors_of_any_layout(device, array):
    tensor = as_tensor(array, device, requires_grad=array.dtype.kind == "f")
    loaded = again(tensor)
    assert_equal(loaded, array)
    for name in "dtype", "device", "requires_grad":
        assert getattr(loaded, name) == getattr(tensor, name)


@pytest.mark.parametrize(
    "views",
    [
        lambda a: [a.t(), a[1, 1:]],
        lambda a: [a[:, 0], a[:, 2]],
        lambda a: [a[:3], a[3:], a.view(-1)],
        lambda a: [a[0].expand(1000, 4), a[0]],
        lambda a: [a.view(-1)[i : i + 12] for i in range(12)],
        lambda a: [a.view(-1).unfold(0, 3, 2), a[:1]],
        lambda a: [a.detach(), a.detach(), a[:0]],
    ],
)
def test_shared_memory_stays_shared(views):
    originals = views(ft.arange(24.0).view(6, 4))
    loaded = again(originals)
    for tensors in originals, loaded:
        tensors[1].add_(100)
    for pair in zip(loaded, originals, strict=True):
        assert_equal(*pair)


def test_a_slice_leaves_the_rest_behind():
    large = ft.randn(1000, 100)
    assert len(saved([large[0], large[-1]]).read()) < 2000
    assert len(saved(large[:, 0]).read()) < 5000
    assert len(saved([large.detach() for _ in range(9)]).read()) < 410_000


def test_identity_and_cycles():
    tensor, loop = nn.Parameter(ft.ones(2)), []
    tensor.lr_scale = 0.5
    loop += [loop, {"a": tensor, "b": (tensor, loop)}]
    loaded = again(loop)
    assert loaded[0] is loaded is loaded[1]["b"][1]
    assert loaded[1]["a"] is loaded[1]["b"][0]
    assert (type(loaded[1]["a"]), loaded[1]["a"].lr_scale) == (nn.Parameter, 0.5)


def test_names_that_collide():
    state = {"a.b": 0, "a": {"b": 1}, 1: 2, "1": 3, "__metadata__": 4, "\ud800": 5, "": 6}
    values = {k: {"b": ft.tensor(1)} if k == "a" else ft.tensor(v) for k, v in state.items()}
    assert again(values) == state


def test_training_resumes_to_the_bit():
    def start():
        model = nn.Sequential(nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3), nn.Dropout())
        optimizer = ft.optim.AdamW(model.parameters())
        return model, optimizer, ft.optim.lr_scheduler.MultiStepLR(optimizer, [3])

    def train(model, optimizer, schedule):
        for _ in range(2):
            optimizer.zero_grad()
            model(ft.randn(4, 2, 9)).square().sum().backward()
            optimizer.step()
            schedule.step()
        return model[0].weight

    train(*(first := start()))
    file = saved({"parts": [part.state_dict() for part in first], "random": ft.get_rng_state()})
    expected, second, state = train(*first), start(), ft.load(file)
    for part, own in zip(second, state["parts"], strict=True):
        part.load_state_dict(own)
    ft.set_rng_state(state["random"])
    assert_equal(train(*second), expected)


def test_a_generator_continues():
    generator = ft.Generator().manual_seed(-1)
    ft.rand(1, generator=generator)
    assert_equal(ft.rand(3, generator=again(generator)), ft.rand(3, generator=generator))


class Kind(enum.Enum):
    WIDE = "wide"


@dataclasses.dataclass(frozen=True, slots=True)
class Config:
    kind: Kind


Shape = collections.namedtuple("Shape", "inputs outputs")


def double(x):
    return 2 * x


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.config, self.shape, self._act = Config(Kind.WIDE), Shape(2, 3), double
        self.output = nn.utils.weight_norm(nn.Linear(2, 3))
        self.register_buffer("offset", ft.randn(3), persistent=False)
        self.others = [self, {"frozen": nn.Linear(1, 1).dont_backward()}]

    def forward(self, x):
        return self._act(self.output(x)) + self.offset


def test_a_users_module():
    net, x = Net().eval(), ft.randn(4, 2)
    loaded = again(net, classes=[Net, Config, Kind, Shape, double])
    assert_equal(loaded(x), net(x))
    assert (repr(loaded), loaded.training) == (repr(net), False)
    assert list(loaded.state_dict()) == list(net.state_dict())
    assert (loaded.config, loaded.shape.outputs) == (net.config, 3)
    assert loaded.others[0] is loaded
    assert not loaded.others[1]["frozen"](ft.ones(1)).requires_grad


class Small(nn.Module):
    pass


def test_users_classes_are_given_or_registered():
    file = saved(Small()).read()
    with pytest.raises(ValueError, match=r"classes=\[Small\]"):
        ft.load(io.BytesIO(file))
    assert type(ft.load(io.BytesIO(file), weights_only=False)) is Small
    assert type(ft.load(io.BytesIO(file), classes={"Small": nn.Identity})) is nn.Identity
    with pytest.raises(ValueError, match="to be a Module"):
        ft.load(io.BytesIO(file), classes={"Small": double})
    ft.serialization.add_safe_globals([Small])
    ft.serialization.register(Small, "lab.Small2")
    assert b"lab.Small2" in saved(Small()).read()
    assert type(ft.load(io.BytesIO(file))) is type(again(Small())) is Small


class Encoder(nn.Module):
    class Block(nn.Module):
        pass


class Decoder(nn.Module):
    class Block(nn.Module):
        pass


@pytest.mark.parametrize(
    "classes",
    [
        [Encoder.Block, Decoder.Block],
        [type("Stem", (nn.Module,), {"__module__": module}) for module in ("audio", "video")],
    ],
    ids=["nested", "of two modules"],
)
def test_two_classes_of_one_name(classes):
    modules = [cls() for cls in classes]
    assert list(map(type, again(modules, classes=classes[::-1]))) == classes
    assert list(map(type, again(modules, weights_only=False))) == classes
    with pytest.raises(ValueError, match="it needs"):
        again(modules, classes=classes[:1])
    ft.serialization.add_safe_globals(classes)
    assert list(map(type, again(modules))) == classes
    assert [type(again(module)) for module in modules] == classes


def test_a_nested_class_still_answers_to_its_bare_name():
    early = saved(type("Block", (nn.Module,), {})()).read()
    assert type(ft.load(io.BytesIO(early), classes=[Encoder.Block])) is Encoder.Block
    with pytest.raises(ValueError, match=r"any of .*Decoder\.Block.*Encoder\.Block"):
        ft.load(io.BytesIO(early), classes=[Encoder.Block, Decoder.Block])
    assert type(again(Encoder.Block(), classes={"Block": Encoder.Block})) is Encoder.Block
    assert type(again(Encoder.Block(), classes={"Block": Small})) is Small


def test_a_module_chooses_its_own_state():
    class Logged(nn.Module):
        def __getstate__(self):
            return {k: v for k, v in vars(self).items() if k != "log"}

    module = Logged().profile()
    module.log, module.steps = io.StringIO(), 3
    loaded = again(module, classes=[Logged])
    assert (loaded.steps, hasattr(loaded, "log")) == (3, False)


def test_models_need_no_registration():
    model = ft.models.mobilenet_v2(width_mult=0.25, num_classes=2).eval()
    x = ft.randn(1, 3, 32, 32)
    assert_equal(again(model)(x), model(x))


def test_refusals_say_where():
    hooked = nn.Sequential(nn.ReLU())
    hooked[0].register_forward_hook(double)
    for value, message in [
        ({"a": [1, lambda: 0]}, "'a.1'.*lambda"),
        ({"opt": ft.optim.SGD([nn.Parameter(ft.ones(1))], 1)}, "'opt'.*state_dict"),
        (hooked, "'0'.*hook"),
        ([np.array([None])], "'0'.*object"),
        ([Small(), type("Small", (nn.Module,), {})()], "two different things"),
    ]:
        with pytest.raises(TypeError, match=message):
            saved(value)
    with pytest.raises(TypeError, match="binary file"):
        ft.save(1, io.StringIO())
    with pytest.raises(NotImplementedError, match="pickle_protocol"):
        ft.save(1, io.BytesIO(), pickle_protocol=4)


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: {1: x}, nn.Sequential])
def test_the_limit_of_nesting(wrap):
    value = nn.Identity()
    for _ in range(100):
        value = wrap(value)
    assert type(again(value)) is type(value)
    with pytest.raises(ValueError, match="100 levels"):
        saved(wrap(value))


def test_map_location():
    for where in "cpu", ft.device("cpu"), {"cuda:0": "cpu"}, lambda values, _: values:
        assert again(ft.ones(2), map_location=where).tolist() == [1, 1]


def test_a_pickle_is_not_run():
    with pytest.raises(ValueError, match="cannot read"):
        ft.load(io.BytesIO(pickle.dumps(Small(), 0)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: ft.audio.MelSpectrogram(n_fft=32, n_mels=4),
        lambda: ft.audio.Resample(3, 2),
        lambda: ft.optim.swa_utils.AveragedModel(nn.Linear(64, 2)),
    ],
)
def test_modules_from_outside_nn_are_saved_whole(make, tmp_path):
    module, x = make(), ft.randn(2, 64)
    ft.save(module, tmp_path / "module")
    assert_equal(ft.load(tmp_path / "module")(x), module(x))


def test_a_file_can_name_every_module_class_of_the_package():
    def subclasses(cls):
        return [cls, *(other for child in cls.__subclasses__() for other in subclasses(child))]

    for name in dir(ft):
        getattr(ft, name)  # which imports the subpackages
    own = [cls for cls in subclasses(nn.Module) if cls.__module__.startswith("faltung.")]
    # A compiled module is saved as the plain one.
    unnamed = [cls for cls in own if names.name_of(cls) is None and not hasattr(cls, "_uncompiled")]
    assert unnamed == []
