"""`from_torch` gives a module that does what the PyTorch model does, or says why it cannot."""

import copy
import dataclasses
import functools
import math
import pickle
import random
from collections import OrderedDict, namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from agreement import Net, assert_close, assert_same_step, check_converted, compiled, ours, step
from torch import nn
from torch.nn.utils import parametrizations

import faltung as ft
from support import run_python


def block():
    return nn.Sequential(nn.Conv1d(2, 4, 3, padding=1), nn.BatchNorm1d(4), nn.ReLU(inplace=True))


def net(forward, **members):
    return Net(forward, block=block(), **members)


def signals(count=2, length=12):
    return torch.randn(count, 2, length)


def pad_to_a_multiple(net, x):
    if x.shape[-1] % 5:
        x = F.pad(x, (0, 5 - x.shape[-1] % 5), "reflect")
    return net.block(x).view(len(x), 4, -1, 5)


def crop_or_pad(net, x):
    length = x.size(-1)
    if length > 16:
        x = x[..., :16]
    elif length < 16:
        x = F.pad(x, (0, 16 - length))
    return net.block(x)


def write_through_views(net, x):
    y = net.block[0](x)
    y[:, :2] = 0
    y.view(len(y), -1).mul_(2)
    y[..., -1] += x[:, :1, 0]
    return y


def keep_a_level(net, x):
    y = net.block(x)
    with torch.no_grad():
        net.level = 0.5 * net.level + y.mean()
        net.calls += 1
    return y - net.level * net.calls.item()


def cache_a_grid(net, x):
    if getattr(net, "shape", None) != x.shape:
        net.grid, net.shape = torch.arange(x.shape[-1]) / x.shape[-1], x.shape
    return net.block(x) + net.grid


@functools.cache
def ramp(length):
    return torch.linspace(0, 1, length)


@pytest.fixture(autouse=True)
def _empty_cache():
    ramp.cache_clear()


def cache_unless_symbolic(net, x):
    """As einops does."""
    try:
        return ramp(x.shape[2]) * net.block(x)
    except TypeError:
        return ramp.__wrapped__(x.shape[2]) * net.block(x)


def write_to_a_new_constant(net, x):
    scale = torch.Tensor([1, 2, 3, 4])
    scale *= torch.from_numpy(np.ones(4, np.float32)) + 1
    return net.block(x) * scale[:, None]


def set_a_layer_up(net, x):
    net.block[0].padding = (3,)
    return net.block(x)


def assert_on_values(net, x):
    assert x.isfinite().all()
    print(f"{x.shape}, {x.mean():.1f}")
    return net.block(x)


def snake(x: torch.Tensor) -> torch.Tensor:
    return (x + x.sin().pow(2)).reshape(x.shape[0], -1)


def raise_a_flag(net, x):
    """As wav2vec 2.0 does, for the sake of checkpointing."""
    first = x.detach()[:, :]
    first.requires_grad = True
    return net.block(first) + net.block(x.detach().requires_grad_())


FORWARDS = {
    "sizes": lambda net, x: net.block(x).reshape(x.shape[0], -1) / x.size(2) ** 0.5 + x.numel(),
    "built-ins": lambda net, x: net.block(x)[..., : max(int(x.shape[2] * 0.4), min(len(x), 3))],
    "rounding": lambda net, x: F.interpolate(
        net.block(x), math.ceil(x.shape[2] / 5), mode="linear"
    ),
    "blocks": lambda net, x: torch.cat(
        [net.block(x[..., n : n + 99]) for n in range(0, x.shape[2], 99)]
    ),
    "a mode": lambda net, x: net.block(x) if net.training else net.block(x).softmax(1),
    "int32": lambda net, x: (
        net.block(x) * torch.arange(x.shape[2], dtype=torch.int32, device=x.device)
    ),
    "parts": lambda net, x: (
        F.glu(net.block(x), 1) * net.block(x).chunk(2, 1)[1].max(1, True).values
    ),
    "a number from values": lambda net, x: net.block(x) / x.abs().max().item(),
    "the model moved": lambda net, x: net.to(x).block(x),
    "padding by a branch": pad_to_a_multiple,
    "cropping by a branch": crop_or_pad,
    "keywords": lambda net, x: torch.relu_(input=torch.group_norm(net.block(x), 2, eps=0.1)),
    "a flag that is raised": raise_a_flag,
    "a flag that stays": lambda net, x: net.block(x) + x[:, :1].detach().requires_grad_(False),
    "a picked element": lambda net, x: (y := net.block[0](x)) + y.take(torch.tensor(0)).add_(1),
    "writes": write_through_views,
    "buffers": keep_a_level,
    "a cache": cache_a_grid,
    "a cache by key": cache_unless_symbolic,
    "a new constant": write_to_a_new_constant,
    "a changed mode": lambda net, x: net.block.train()(x),
    "a changed layer": set_a_layer_up,
    "an assertion": assert_on_values,
}


@pytest.mark.parametrize("forward", FORWARDS.values(), ids=FORWARDS)
def test_it_trains_and_runs_at_other_sizes(forward):
    model = net(forward, level=torch.zeros(()), calls=torch.tensor(0))
    check_converted(model, signals(), signals(3, 20), signals(1, 16), signals(5, 7))


def changed(layer, **attributes):
    vars(layer).update(attributes)
    return nn.Sequential(nn.Conv1d(2, 3, 1), layer)


LAYERS = {
    "a changed limit": lambda: changed(nn.ReLU6(), max_val=0.5),
    "a changed filling": lambda: changed(nn.ZeroPad1d(1), value=2.0),
    "one layer": lambda: nn.Conv1d(2, 3, 3, padding_mode="circular", padding=2),
    "weight norm": lambda: nn.Sequential(parametrizations.weight_norm(nn.Conv1d(2, 3, 3))),
    "the older weight norm": lambda: nn.Sequential(nn.utils.weight_norm(nn.Conv1d(2, 3, 3))),
    "spectral norm": lambda: nn.Sequential(parametrizations.spectral_norm(nn.Conv1d(2, 3, 3))),
    "the older spectral norm": lambda: nn.Sequential(nn.utils.spectral_norm(nn.Conv1d(2, 3, 3))),
    "a shared layer": lambda: nn.Sequential(shared := nn.Conv1d(2, 2, 1), nn.Tanh(), shared),
    "a plain average": lambda: nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3, momentum=None)),
    "LSTM": lambda: Net(lambda net, x: net.rnn(x.mT), rnn=nn.LSTM(2, 3, 2, True, True, 0, True)),
    "GRU": lambda: Net(lambda net, x: net.rnn(x.permute(2, 0, 1)), rnn=nn.GRU(2, 3)),
    "attention": lambda: Net(
        lambda net, x: net.layer(net.block(x).mT),
        block=block(),
        layer=nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True),
    ),
    "a cell": lambda: Net(lambda net, x: net.cell(x.mean(2)), cell=nn.LSTMCell(2, 3)),
    "unpooling": lambda: net(
        lambda net, x: F.max_unpool1d(*F.max_pool1d(net.block(x), 3, 1, return_indices=True), 3, 1)
    ),
    "places of maxima": lambda: net(lambda net, x: F.adaptive_max_pool2d(net.block(x), 2, True)),
    "RMS norm": lambda: net(lambda net, x: torch.rms_norm(net.block(x).mT, (4,))),
    "a compiled part": lambda: nn.Sequential(compiled(block())),
    "a scripted function": lambda: net(
        lambda net, x: net.f(net.block(x)), f=torch.jit.script(snake)
    ),
}


@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
def test_layers(make):
    check_converted(make(), signals(), signals(3, 20))


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_frozen_recurrent_layer_takes_other_lengths(kind, tmp_path):
    model, x = LAYERS[kind](), signals(3, 20)
    ft.save(ft.freeze(ft.from_torch(model, signals()), ours(signals())), tmp_path / "model")
    assert_close(ft.load(tmp_path / "model")(ours(x)), model(x))


def test_a_cell_keeps_its_settings():
    model = Net(lambda net, x: net.cell(x.mean(2)), cell=nn.GRUCell(2, 3, bias=False))
    assert repr(ft.from_torch(model, signals()).cell) == "GRUCell(2, 3, bias=False)"


@pytest.mark.parametrize("length", [None, 30, 64])
@pytest.mark.parametrize("normalized", [False, True])
def test_there_and_back_through_a_spectrum(length, normalized):
    def forward(net, x):
        settings = {"n_fft": 16, "window": torch.hamming_window(16), "normalized": normalized}
        spectrum = torch.stft(net.block(x).flatten(0, 1), **settings, return_complex=True)
        spectrum /= 3
        return torch.istft(F.pad(spectrum[:, :-1], (1, 7, 1, 0)), **settings, length=length)

    check_converted(net(forward), signals(2, 40), signals(3, 53))


Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass
class Scores:
    values: torch.Tensor


def test_results_keep_their_nesting():
    def forward(net, x):
        y = net.block(x)
        return OrderedDict(a=[y, None, 3], b=Pair({1: y}, x.shape), c=Scores(y), d=y.max(1))

    result = ft.from_torch(net(forward), signals())(ours(signals(3, 5)))
    assert (type(result), list(result), result["a"][1:]) == (OrderedDict, [*"abcd"], [None, 3])
    assert result["a"][0] is result["b"].left[1] is result["c"].values
    assert (result["b"].right, result["d"].indices.shape) == ((3, 2, 5), (3, 5))


class Several(nn.Module):
    def forward(self, x, others, gain=1.0, mask=None):
        return (x + others["a"][0]) * gain * (1 if mask is None else mask)


def test_arguments_may_be_nested_named_and_of_any_library():
    x = signals()
    converted = ft.from_torch(Several(), (x.numpy(), {"a": [ours(x)]}, 2.0), kwargs={"mask": x})
    y = ours(x := signals(1, 3))
    assert_close(converted(y, mask=y, gain=2.0, others={"a": [y]}), 4 * x * x)
    with pytest.raises(ValueError, match=r"converted for gain=2\.0, but got 3\.0"):
        converted(y, {"a": [y]}, 3.0, y)
    with pytest.raises(ValueError, match=r"but got <torch\.Tensor>"):
        converted(x, {"a": [y]}, 2.0, y)
    with pytest.raises(TypeError, match="takes the arguments"):
        converted(y, {"a": [y]})


def test_the_tensors_of_a_dict_go_by_their_keys():
    model, x = Net(lambda net, given: given["a"] - given["b"]), torch.ones(2)
    converted = ft.from_torch(model, {"a": x, "b": x})
    assert converted({"b": ft.ones(2), "a": ft.full((2,), 3.0)}).tolist() == [2, 2]
    with pytest.raises(ValueError, match="may differ only in the sizes"):
        ft.from_torch(model, {"a": x, "b": x}, other_examples=[{"b": x, "a": x}])


def test_a_layer_is_called_as_often_as_in_pytorch():
    def forward(net, x):
        try:
            return net.block(x) * ramp(x.shape[2])
        except TypeError:
            return net.block(x) * ramp.__wrapped__(x.shape[2])

    check_converted(net(forward), signals())


def test_the_model_and_all_random_states_are_left_alone():
    model = net(keep_a_level, level=torch.zeros(()), calls=torch.tensor(0), drop=nn.Dropout())
    model.block[1].eval()
    x, before = signals(), copy.deepcopy(model)
    states = torch.get_rng_state(), ft.get_rng_state()
    converted = ft.from_torch(model, x)
    assert torch.equal(states[0], torch.get_rng_state())
    assert ft.equal(states[1], ft.get_rng_state())
    for each in model, converted:
        assert_close(each.state_dict(), before.state_dict(), 0)
        assert [part.training for part in each.modules()] == [x.training for x in before.modules()]
    assert [vars(x).keys() for x in model.modules()] == [vars(x).keys() for x in before.modules()]
    assert "training" not in vars(nn.Module)
    converted.block[0].weight.data.zero_()
    assert model.block[0].weight.any()


def test_dropout_draws_anew_and_only_in_training():
    converted = ft.from_torch(Net(lambda net, x: F.dropout(x, 0.5, net.training)).eval(), signals())
    x = ft.ones(9, 2, 50)
    assert ft.equal(converted(x), x)
    assert not ft.equal(converted.train()(x), converted(x))


class FrozenNorm(Net):
    def train(self, mode=True):
        super().train(mode)
        self.block[1].eval()
        return self


def test_a_model_may_have_its_own_train():
    check_converted(FrozenNorm(lambda net, x: net.block(x), block=block()), signals())


def test_mixed_modes_work_for_layers_and_as_given_and_are_otherwise_refused():
    inner = net(FORWARDS["a mode"])
    model = Net(lambda net, x: net.inner(x) * (2 if net.training else 1), inner=inner)
    converted, x = ft.from_torch(model, signals()), signals()
    converted.inner.block[1].eval(), inner.block[1].eval()
    assert_same_step(step(converted, converted, ours(x)), step(model, model, x))
    converted.inner.eval(), inner.eval()
    with pytest.raises(NotImplementedError, match="set those modes before from_torch"):
        converted(ours(x))
    assert_close(ft.from_torch(model, x)(ours(x)), model(x))


def test_one_sample_is_enough_for_a_norm_over_the_batch():
    def forward(net, x):
        return F.batch_norm(net.block(x)[..., 0], net.mean, net.var, training=net.training)

    model = net(forward, mean=torch.zeros(4), var=torch.ones(4))
    converted, x = ft.from_torch(model, signals(1)), signals(5)
    assert_same_step(step(converted, converted, ours(x)), step(model, model, x))


def test_standard_layers_can_be_replaced_and_hooked_and_other_modules_say_that_they_cannot():
    converted, seen = ft.from_torch(net(FORWARDS["a mode"]), signals()), []
    converted.block[2] = ft.nn.Conv1d(4, 7, 1)
    converted.block[0].register_forward_hook(lambda *args: seen.append(args[2].shape))
    x = ours(signals())
    assert (converted(x).shape, seen) == ((2, 7, 12), [(2, 4, 12)])
    assert len(ft.summary(converted, x).layers) == 3
    with pytest.raises(NotImplementedError, match="hook would never run"):
        converted.block.register_forward_hook(print)
    with pytest.raises(NotImplementedError, match="only as a part"):
        converted.block(x)
    converted.block = ft.nn.Sequential(*converted.block, ft.nn.Tanh())
    with pytest.raises(NotImplementedError, match="'block' was replaced"):
        converted(x)


def test_a_size_that_is_not_followed_is_refused_with_its_line_or_comes_from_other_examples():
    model = net(lambda net, x: sum(net.block(x)[..., n] for n in range(x.shape[2])))
    converted = ft.from_torch(model, signals(), other_examples=[x := signals(3, 5)])
    assert_close(converted(ours(x)), model(x))
    with pytest.raises(
        ValueError, match=r"range\(\) does at .*test_from_torch.py:\d+.*not|instead of 6"
    ):
        converted(ours(signals(3, 6)))


GUARDED = {
    "a dtype": (lambda net, x: x / 255 if x.dtype == torch.uint8 else x, signals().byte()),
    "a key": (lambda net, x: x * ramp(x.shape[2]), signals(2, 5)),
    "a squeeze": (lambda net, x: x.squeeze().sum(x.squeeze().dim() - 1), signals(1)),
    "a count": (lambda net, x: torch.stack([row * 2 for row in x]), signals(3)),
    "a constructor": (lambda net, x: x.sum() + torch.FloatTensor(x.shape[0]).zero_(), signals(3)),
}


@pytest.mark.parametrize(("forward", "other"), GUARDED.values(), ids=GUARDED)
def test_what_python_has_seen_is_checked(forward, other):
    converted = ft.from_torch(model := Net(forward), x := signals())
    assert_close(converted(ours(x)), model(x))
    with pytest.raises(ValueError, match="not converted for such an input"):
        converted(ours(other))


class Rounding(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, grad: grad)


class Decorated(Rounding):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    @torch.enable_grad()
    def forward(ctx, x):
        return x.round()


class Nameless(Rounding):
    forward = staticmethod(functools.partial(lambda ctx, x: x.round()))


def differentiate(net, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(x.square().sum(), x)[0]


def count_calls(net, x):
    net.count = getattr(net, "count", 0) + 1
    return x


def remember_the_input(net, x):
    before, net.last = getattr(net, "last", x), x
    return x + before


def set_itself_up(net, x):
    if not hasattr(net, "is_ready"):
        net.is_ready, net.block[1].bias.data = True, torch.ones(4)
    return net.block(x)


def on_a_thread(net, x):
    with ThreadPoolExecutor() as pool:
        return pool.submit(torch.relu, x).result()


REFUSED = {
    "branches on the values": lambda net, x: x if x.sum() > 0 else -x,
    "turns the values": lambda net, x: x if x.sum().item() > 0 else -x,
    r"reads \(numpy\)": lambda net, x: torch.from_numpy(x.numpy() * 2),
    "Python or NumPy": lambda net, x: x if random.random() < 0.999 else -x,
    "branches on the values of": lambda net, x: x if torch.rand(()) < 2 else -x,
    "Rounding computes its own gradient": lambda net, x: Rounding.apply(x),
    "Decorated computes its own gradient": lambda net, x: Decorated.apply(x),
    "autograd.Function computes its own gradient": lambda net, x: Nameless.apply(x),
    "called from compiled code": differentiate,
    "attribute 'count'": count_calls,
    "other results": remember_the_input,
    "call it once": set_itself_up,
    "threads": on_a_thread,
    "the result of forward": lambda net, x: torch.distributions.Normal(x, 1, validate_args=False),
    "lacks torch.float16|nothing like the argument torch.float16": lambda net, x: x.half(),
}


@pytest.mark.parametrize(("words", "forward"), REFUSED.items(), ids=REFUSED)
def test_what_cannot_be_converted_is_refused(words, forward):
    with pytest.raises(NotImplementedError, match=words):
        ft.from_torch(net(forward), signals())


def test_one_error_lists_every_problem_with_its_line():
    def forward(net, x):
        y = torch.special.i0(x)
        y = torch.linalg.qr(y).Q
        return y if y.sum() > 0 else -y

    with pytest.raises(NotImplementedError) as error:
        ft.from_torch(Net(forward), signals())
    lines, first = str(error.value).splitlines()[1:], forward.__code__.co_firstlineno + 1
    for number, (line, word) in enumerate(zip(lines, ["i0", "qr", "branches"], strict=True), first):
        assert word in line
        assert f"{__file__}:{number}" in line


def test_a_problem_of_training_alone_does_not_stop_a_model_in_eval_mode():
    model, x = net(lambda net, x: Rounding.apply(net.block(x))).eval(), signals()
    with pytest.warns(UserWarning, match="in training mode cannot be converted"):
        converted = ft.from_torch(model, x)
    assert_close(ft.freeze(converted, ours(x))(ours(x)), model(x))
    with pytest.raises(NotImplementedError, match="only under no_grad"):
        converted(ours(x))
    with pytest.raises(NotImplementedError, match=r"Rounding.* \(test_from_torch.py:\d+\)"):
        converted.train()(ours(x))


def test_a_forward_that_freezes_a_weight_does_so_only_when_the_user_calls_it():
    def forward(net, x):
        net.block[1].bias.requires_grad = False
        return net.block(x)

    ft.from_torch(model := net(forward), signals())
    assert model.block[1].bias.requires_grad
    check_converted(model, signals())


def test_a_forward_thaws_the_weights_that_its_other_mode_froze():
    model = net(lambda net, x: net.block.requires_grad_(net.training)(x))
    converted, x = ft.from_torch(model, signals()), ours(signals())
    assert [converted.train(mode)(x).requires_grad for mode in (False, True)] == [False, True]


def test_a_raised_flag_reaches_the_result():
    converted = ft.from_torch(net(raise_a_flag), signals()).requires_grad_(False)
    assert converted(ours(signals())).requires_grad


@pytest.mark.parametrize("is_view", [False, True])
def test_a_buffer_that_gains_a_history_is_restored(is_view):
    def forward(net, x):
        y = net.block(x)
        net.level.copy_(y.mean())
        return y

    model = net(forward)
    model.register_buffer("level", torch.zeros(2)[0] if is_view else torch.zeros(()))
    ft.from_torch(model, signals())
    assert model.level == 0
    assert is_view or not model.level.requires_grad


def test_inference_mode_is_no_function_with_its_own_gradient():
    def forward(net, x):
        with torch.inference_mode():
            scale = x.abs().mean()
        return net.block(x) + scale

    check_converted(net(forward), signals(), signals(3, 20))


def with_a_gradient_hook():
    model = block()
    model[0].weight.register_hook(torch.neg)
    return model


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (with_a_gradient_hook, NotImplementedError, "0.weight has a hook"),
        (lambda: ft.nn.ReLU(), TypeError, "expected a torch.nn.Module"),
        (lambda: block().half(), NotImplementedError, "0.weight is torch.float16"),
        (lambda: nn.LazyConv1d(2, 1), NotImplementedError, "no values yet"),
        (lambda: torch.jit.script(block()), NotImplementedError, "TorchScript"),
        (lambda: nn.Conv1d(3, 3, 1), RuntimeError, "3 channels"),
    ],
)
def test_a_model_that_does_not_fit_gets_the_cause(make, error, words):
    with pytest.raises(error, match=words):
        ft.from_torch(make(), signals())


def test_it_freezes_and_exports_for_any_size_even_with_a_filled_cache(tmp_path):
    model, x = net(cache_a_grid).eval(), signals()
    model(x)
    converted, other = ft.from_torch(model, x), signals(3, 30)
    assert_close(ft.freeze(converted, ours(x))(ours(other)), model(other))
    ft.onnx.export(converted, ours(x), tmp_path / "net.onnx", dynamic_axes={"input": [0, 2]})
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    (y,) = session.run(None, {session.get_inputs()[0].name: other.numpy()})
    assert_close(ft.tensor(y), model(other))


def test_a_frozen_model_names_the_branch_of_the_original(tmp_path):
    ft.freeze(ft.from_torch(net(crop_or_pad), signals()), ours(signals())).save(tmp_path / "net")
    frozen = ft.load(tmp_path / "net")
    assert frozen(ours(signals(3, 5))).shape == (3, 4, 16)
    line = crop_or_pad.__code__.co_firstlineno + 2
    with pytest.raises(ValueError, match=f"branches on a size at test_from_torch.py:{line}"):
        frozen(ours(signals(3, 20)))


def test_it_streams():
    def forward(net, x):
        y = net.conv(F.pad(x, (4, 0)))
        return y.tanh() + x[..., -y.shape[-1] :]

    model, x = Net(forward, conv=nn.Conv1d(2, 2, 3, dilation=2)), signals(1, 40)
    stream = ft.stream(ft.from_torch(model, signals(1)), ours(signals(1)))
    assert_close(ft.cat([stream(chunk) for chunk in ours(x).split(7, -1)], -1), model(x))


def test_it_copies_and_loads_where_pytorch_cannot_be_imported(tmp_path):
    model, x = net(pad_to_a_multiple), signals(3, 20)
    converted = ft.from_torch(model, signals())
    for twin in copy.deepcopy(converted), pickle.loads(pickle.dumps(converted)):
        assert_close(twin(ours(x)), copy.deepcopy(model)(x))
    ft.save([converted, ours(x), ours(model(x))], tmp_path / "all")
    run_python(
        """
        import sys
        sys.modules["torch"] = None
        import faltung as ft
        model, x, y = ft.load("all")
        assert ft.allclose(model(x), y, atol=1e-5)
        """,
        cwd=tmp_path,
    )
