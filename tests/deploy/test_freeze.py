"""A frozen model gives what the model gives, for any size, or says why it cannot."""

import copy
import io
import itertools
import math
import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from support import assert_close, assert_equal, assert_same_bits_on_any_threads, threads
from support.deploy import Forward, trained


def reloaded(frozen):
    """Without the model behind it, only the graph can give the result."""
    ft.save(frozen, file := io.BytesIO())
    return ft.load(io.BytesIO(file.getvalue()), frozen.device)


def eager(model, *inputs):
    with ft.no_grad():
        return model.eval()(*(x.clone() for x in inputs))


class Block(nn.Module):
    def __init__(self, c_in, c_out, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(c_in, c_out, 3, stride, 1), nn.BatchNorm2d(c_out)
        self.conv2, self.bn2 = nn.Conv2d(c_out, c_out, 3, 1, 1, bias=False), nn.BatchNorm2d(c_out)
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut = nn.Sequential(nn.Conv2d(c_in, c_out, 1, stride), nn.BatchNorm2d(c_out))

    def forward(self, x):
        out = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)), inplace=True)))
        out += self.shortcut(x)
        return F.relu(out)


def small_resnet():
    blocks = nn.Conv2d(3, 8, 3), nn.ReLU6(), Block(8, 8, 1), Block(8, 20, 2), nn.Dropout()
    return trained(nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(20, 5)))


def test_norms_adds_and_activations_vanish_into_the_convolutions(device):
    model = small_resnet().to(device)
    frozen = ft.freeze(model, ft.randn(1, 3, 12, 12, device=device))
    assert frozen._native.kernels == [*["conv2d"] * 6, "adaptive_avg_pool2d", "reshape", "linear"]
    for shape in (1, 3, 12, 12), (7, 3, 5, 31), (0, 3, 9, 9):
        x = ft.randn(shape, device=device)
        assert_close(reloaded(frozen)(x), eager(model, x))


@pytest.mark.parametrize("shape", [(1, 20), (3, 20), (0, 20), (50, 20)])
def test_norms_adds_and_activations_vanish_into_a_dense_layer(shape):
    layers = {"dense": nn.Linear(20, 20), "norm": nn.BatchNorm1d(20)}
    model = trained(Forward(lambda m, x: (m.norm(m.dense(x)) + x).relu(), **layers))
    frozen, x = ft.freeze(model, ft.randn(2, 20)), ft.randn(shape[::-1]).T
    assert frozen._native.kernels == ["linear"]
    assert_close(reloaded(frozen)(x), eager(model, x))


def test_a_dense_layer_keeps_to_the_last_axis():
    def forward(m, x, skip):
        return m.norm(m.dense(F.pad(x, (1, 0)))), (m.dense(F.pad(x, (0, 1))) + skip).relu()

    model = trained(Forward(forward, dense=nn.Linear(4, 5), norm=nn.BatchNorm1d(5)))
    frozen = ft.freeze(model, (ft.randn(2, 5, 3), ft.randn(2, 5, 5)))
    inputs = ft.randn(7, 5, 3), ft.randn(7, 5, 5)
    for got, expected in zip(reloaded(frozen)(*inputs), eager(model, *inputs), strict=True):
        assert_close(got, expected)


@pytest.mark.parametrize(
    ("forward", "kernels"),
    [
        (lambda a, b: a.tanh() * b.sigmoid(), ["tanh_gate"]),
        (lambda a, b: b.sigmoid() * a[:, :1], ["slice", "gate"]),
        (lambda a, b: a * a.sigmoid() + b, ["silu", "add"]),
        (lambda a, b: (s := b.sigmoid()) * a + s, ["sigmoid", "mul", "add"]),
        (lambda a, b: (t := a.tanh()) * b.sigmoid() + t, ["tanh", "gate", "add"]),
        (lambda a, b: a.double() * b.sigmoid(), ["cast", "sigmoid", "mul"]),
    ],
)
def test_a_gate_is_one_op_unless_its_parts_are_needed(forward, kernels, device):
    a, b = 5 * ft.randn(2, 2, 3, 20, device=device)
    frozen = ft.freeze(forward, (a, b))
    assert frozen._native.kernels == kernels
    assert_close(frozen(a, b), forward(a, b))


@pytest.mark.parametrize(("outputs", "size"), [(65, 5), (128, 9), (200, 14), (520, 23)])
def test_threads_share_the_outputs_of_a_wide_layer_on_a_small_image(isa, outputs, size):
    conv, x = nn.Conv2d(70, outputs, 3, padding=1), ft.randn(1, 70, size, size)
    model = nn.Sequential(conv, nn.ReLU()).eval()
    with ft.conv_algorithm("winograd"):
        frozen = ft.freeze(model, x)
        assert_same_bits_on_any_threads(lambda: [frozen(x)])
        result = frozen(x)
    with ft.conv_algorithm("direct"):
        assert_close(result, model(x))


@pytest.mark.parametrize("algorithm", ["auto", "gemm", "depthwise", "thin", "winograd", "toeplitz"])
@given(st.data())
def test_every_algorithm_fuses_and_keeps_its_weights(isa, algorithm, data):
    rank, transposed = data.draw(st.integers(1, 2)), data.draw(st.booleans())
    groups = data.draw(st.sampled_from([1, 1, 2, 11]))
    c_in, c_out = (groups * data.draw(st.sampled_from([1, 1, 3, 18])) for _ in range(2))
    kernel, stride = data.draw(st.integers(1, 5)), data.draw(st.integers(1, 3))
    layer = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
    conv = layer(c_in, c_out, kernel, stride, kernel // 2, groups=groups)
    activation = data.draw(st.sampled_from([nn.Identity(), nn.ReLU(), nn.Hardtanh(-0.3, 0.4)]))
    model = trained(nn.ModuleList([conv, getattr(nn, f"BatchNorm{rank}d")(c_out)]))
    adds = data.draw(st.booleans())

    def forward(x):
        y = model[1](conv(x))
        return activation(y + conv(x.cos()) if adds else y)

    model.eval()
    frozen = ft.freeze(forward, ft.randn(1, c_in, *[6] * rank))
    for _ in range(3):
        x = ft.randn(2, c_in, *(data.draw(st.integers(2, 90 // rank**2)) for _ in range(rank)))
        if data.draw(st.booleans()):
            x.view(-1)[3] = math.nan
        with ft.no_grad(), ft.conv_algorithm("direct"):
            expected = forward(x)
        with ft.conv_algorithm(algorithm):
            assert_close(frozen(x), expected)


def pad_to_the_skip(m, x):
    up = F.interpolate(F.max_pool2d(x, 2), scale_factor=2, mode="bilinear", align_corners=True)
    dy, dx = x.size(2) - up.size(2), x.size(3) - up.size(3)
    return ft.cat([x, F.pad(up, [dx // 2, dx - dx // 2, dy // 2, dy - dy // 2])], 1)


def shuffle_channels(m, x):
    n, c, h, w = x.shape
    return x.view(n, 2, c // 2, h, w).transpose(1, 2).contiguous().view(n, -1, h, w)


def write_through_views(m, x):
    y = m.conv(x)
    early = y[:, 1:]
    y[:, 0] *= 2
    y[..., 1:-1] += x[..., :-2]
    y.permute(0, 2, 3, 1)[..., -1] = 0.5
    y.flatten(2).tanh_()
    return early + y[:, :3]


def accumulate(m, x):
    total = ft.zeros_like(x)
    for _ in range(2):
        total += m.conv(x).relu_()
    return total / x.shape[-1]


def masked_weights(m, x):
    m.conv.weight.data *= ft.tensor([1.0, 1.0, 0.0], device=x.device)
    return m.conv(x)


class Doubled(ft.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


# Each takes (N, 4, H, W), and has a 3x3 convolution `m.conv` that keeps that shape.
ANY_SIZE = {
    "view by batch": lambda m, x: m.conv(x).view(x.size(0), -1),
    "view by len": lambda m, x: m.conv(x).view(len(x), 4, -1).mean(2),
    "view by int": lambda m, x: x.view(*map(int, x.shape[:2]), int(x.size(2)), -1).mean(3) * len(x),
    "mean by numel": lambda m, x: x.sum((2, 3)) / x.numel(),
    "int as a type": lambda m, x: x * np.ones(1, int).item() * len(x) * isinstance(len(x), int),
    "pool by size": lambda m, x: F.avg_pool2d(y := m.conv(x), y.shape[2:]).flatten(1),
    "resize to size": lambda m, x: F.interpolate(F.avg_pool2d(x, 3), x.shape[2:], mode="bicubic"),
    "resize by factor": lambda m, x: F.interpolate(x, scale_factor=1.7),
    "pad to a multiple": lambda m, x: m.conv(F.pad(x, (0, -x.shape[3] % 8)))[..., : x.shape[3]],
    "reflect": lambda m, x: m.conv(F.pad(x, (2, 1, 0, 3), "reflect")),
    "centre crop": lambda m, x: x[..., (x.shape[3] - 4) // 2 :][..., :4],
    "slices that clamp": lambda m, x: x[..., -40:, :40:3] * x[:, :, -1:, :1],
    "last step": lambda m, x: m.conv(x)[:, :, -1],
    "gate": lambda m, x: F.glu(m.conv(x), 1) * ft.where(x > 0, x, 0.1).chunk(2, 1)[1],
    "squeeze and excite": lambda m, x: m.conv(x) + x.mean((2, 3), keepdim=True).sigmoid(),
    "broadcast residual": lambda m, x: (m.conv(x) + x[:, :1]).relu(),
    "norms": lambda m, x: F.group_norm(x, 2) + F.instance_norm(x) + F.normalize(x),
    "batch statistics": lambda m, x: F.batch_norm(x, None, None, training=True),
    "pixel shuffle": lambda m, x: F.pixel_shuffle(m.conv(x), 2),
    "unpool": lambda m, x: F.max_pool2d(x, 2, return_indices=True)[1].float(),
    "positions": lambda m, x: x + ft.arange(x.shape[-1], device=x.device) / 100,
    "flip and scan": lambda m, x: x.flip(3).cumsum(2).softmax(1),
    "repeat": lambda m, x: x.repeat(1, 2, 1, 1) * ft.stack([x, -x], 2).flatten(1, 2),
    "classes": lambda m, x: m.conv(x).argmax(1),
    "attention": lambda m, x: (y := x.flatten(2)) @ y.transpose(1, 2) / y.shape[2],
    "custom function": lambda m, x: Doubled.apply(m.conv(x)).relu_(),
    "writes to its input": lambda m, x: m.conv(x.relu_()) + x,
    "the input itself": lambda m, x: x,
    **{
        f.__name__: f
        for f in [
            pad_to_the_skip,
            shuffle_channels,
            write_through_views,
            accumulate,
            masked_weights,
        ]
    },
}


@pytest.mark.parametrize("name", ANY_SIZE)
def test_a_graph_follows_other_sizes(name, device):
    model = Forward(ANY_SIZE[name], conv=nn.Conv2d(4, 4, 3, padding=1)).to(device)
    frozen = reloaded(ft.freeze(model, ft.randn(1, 4, 8, 8, device=device)))
    for shape in (1, 4, 8, 8), (4, 4, 7, 11), (2, 4, 50, 45):
        x = ft.randn(shape, device=device)
        before = x.clone()
        assert_close(frozen(x), eager(model, x))
        assert_equal(x, before)


@pytest.mark.parametrize("stride", [300, 100_000])
def test_a_size_that_a_long_stride_hides_is_not_taken_for_a_constant(stride):
    def forward(m, x):
        y = F.max_pool1d(x, 2, stride)
        return F.avg_pool1d(y, y.shape[2])

    model, x = Forward(forward), ft.randn(1, 2, 3 * stride)
    frozen = ft.freeze(model, ft.randn(1, 2, 8))
    assert_close((reloaded(frozen) if stride < 1000 else frozen)(x), eager(model, x))


# For these the graph of one length does not hold for all others.
BY_LENGTH = {
    "far threshold": lambda m, x: x.sin() if x.shape[-1] > 500 else x.cos(),
    "parity": lambda m, x: F.pad(x, (0, 1)) if x.size(-1) % 2 else x,
    "root": lambda m, x: x / math.sqrt(x.shape[-1]),
    "table": lambda m, x: x + ft.tensor(np.linspace(0, 1, x.shape[-1], dtype=np.float32)),
    "loop": lambda m, x: sum(x[..., i] for i in range(x.shape[-1])),
    "branch on len": lambda m, x: x.sin() if len(x[0, 0]) > 500 else x.cos(),
    "branch on int": lambda m, x: x.sin() if int(x.size(2)) > 500 else x.cos(),
    "branch on numel": lambda m, x: x.sin() if x.numel() > 1500 else x.cos(),
    "branch on bytes": lambda m, x: x.sin() if x.nbytes > 6000 else x.cos(),
    "branch on a stride": lambda m, x: x.sin() if x.stride(1) > 500 else x.cos(),
    "branch in NumPy": lambda m, x: x.sin() if np.prod(x.shape[1:]) > 1500 else x.cos(),
    "loop over blocks": lambda m, x: x * len(range(0, x.shape[-1], 500)),
    "lookup": lambda m, x: x * {601: 2}.get(x.shape[-1], 3),
    "bits": lambda m, x: x * (x.shape[-1].bit_length() > 9),
    "exact type": lambda m, x: x * (2 if type(n := int(x.size(2))) is int and n < 500 else 3),
    "pieces": lambda m, x: x.split(500, -1)[-1],
}


@pytest.mark.parametrize("name", BY_LENGTH)
def test_other_paths_are_recorded_afresh_and_a_file_refuses_them(name):
    model = Forward(BY_LENGTH[name])
    frozen, x = ft.freeze(model, ft.randn(2, 3, 16)), ft.randn(1, 3, 601)
    assert_close(frozen(x), eager(model, x))
    assert_close(reloaded(frozen)(x[..., :16]), eager(model, x[..., :16]))
    with pytest.raises(ValueError, match=r"does not take the shape \(1, 3, 601\)"):
        reloaded(frozen)(x)


def test_recording_leaves_the_built_ins_and_kept_sizes_as_plain_python():
    def forward(m, x):
        m.length = x.shape[-1]
        return x.view(len(x), int(x.size(1)), -1)

    ft.stream(model := Forward(forward), ft.randn(2, 3, 16))
    assert not {"len", "int"} & globals().keys()
    assert type(model.length + 1) is int
    assert type(copy.deepcopy(model).length) is int


def keep_in_a_buffer(m, x):
    m.state.copy_(x[0, 0, :1])
    return x + m.state


def keep_in_an_attribute(m, x):
    y, m.state = x + m.state, x.mean().reshape(1)
    return y


def swallow_the_error(m, x):
    try:
        return x * x.max().item()
    except NotImplementedError:
        return x


def on_another_thread(m, x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(x.sin).result()


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda m, x: x if x.sum() > 0 else -x, r"item\(\) or bool\(\)"),
        (lambda m, x: x / float(x.max()), r"item\(\)"),
        (lambda m, x: ft.tensor(np.sin(x.numpy())), r"numpy\(\)"),
        (lambda m, x: x[x > 0], "mask"),
        (lambda m, x: F.dropout(x), "dropout runs in training mode"),
        (lambda m, x: x + ft.randn_like(x), "random"),
        (lambda m, x: x * np.random.default_rng().random(), "something else on each call"),
        (lambda m, x: x.as_strided((2,), (2,)), "as_strided"),
        (lambda m, x: x.unfold(2, 2, 2).mul_(2), "write through the result of unfold"),
        (keep_in_a_buffer, "buffer"),
        (keep_in_an_attribute, "keeps state"),
        (swallow_the_error, r"item\(\)"),
        (on_another_thread, "another thread"),
    ],
)
def test_what_a_graph_cannot_carry_is_refused_by_name(forward, cause):
    model = Forward(forward)
    model.register_buffer("state", ft.zeros(1))
    with pytest.raises(NotImplementedError, match=f"freeze: .*{cause}"):
        ft.freeze(model, ft.randn(2, 3, 8))
    assert model.training
    assert model.state.item() == 0


def test_it_is_a_snapshot_that_leaves_the_model_alone():
    model, x = small_resnet(), ft.randn(2, 3, 9, 9)
    model[2].eval()
    state = {name: value.clone() for name, value in model.state_dict().items()}
    frozen = ft.freeze(model, x)
    assert [part.training for part in model[1:4]] == [True, False, True]
    for name, value in model.state_dict().items():
        assert_equal(value, state[name])
    expected, of_function = eager(model, x), ft.freeze(lambda x: model(x), x)
    for value in model.state_dict().values():
        value.zero_()
    for snapshot in frozen, of_function:
        assert_close(snapshot(x), expected)
        assert not snapshot(x.requires_grad_()).requires_grad


def test_an_output_shares_no_memory_with_a_weight_or_an_input():
    model = Forward(lambda m, x: (m.conv.bias, x, y := x + 1, y), conv=nn.Conv1d(1, 2, 1))
    frozen, x = ft.freeze(model, ft.ones(3)), ft.ones(3)
    bias, same, first, second = frozen(x)
    for output in bias, same, first:
        output.zero_()
    assert_equal(frozen(x)[0], model.conv.bias.detach())
    assert_equal(x + second, ft.full((3,), 3.0))


def test_several_inputs_and_nested_outputs():
    def forward(m, tokens, gain):
        y = m.table(tokens).transpose(1, 2) * gain
        return {"y": y, "more": [y.amax(2), None], 3: (y > 0,)}

    model = Forward(forward, table=nn.Embedding(10, 4))
    frozen = reloaded(ft.freeze(model, (ft.randint(10, (2, 6)), ft.randn(2, 4, 1))))
    inputs = ft.randint(10, (5, 9)), ft.randn(5, 4, 1)
    got, expected = frozen(*inputs), eager(model, *inputs)
    assert list(got) == ["y", "more", 3]
    assert got["more"][1] is None
    assert_close(got["more"][0], expected["more"][0])
    assert_equal(got[3][0], expected[3][0])


def test_arrays_in_give_arrays_out(device):
    model, x = small_resnet().to(device), np.random.default_rng(0).normal(size=(2, 3, 9, 9))
    result = ft.freeze(model, x)(x[::-1])
    assert (type(result), result.dtype) == (np.ndarray, np.float32)
    assert_close(result, eager(model, ft.tensor(x[::-1], dtype=ft.float32, device=device)))


ARRAY_FORMS = {
    "plain": lambda x: x,
    "read-only": lambda x: np.broadcast_to(x, x.shape),
    "reversed": lambda x: x[::-1].copy()[::-1],
    "transposed": np.asfortranarray,
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "misaligned": lambda x: np.frombuffer(b" " + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    "subclass": lambda x: x.view(np.recarray),
}


@pytest.mark.parametrize("form", ARRAY_FORMS)
@pytest.mark.parametrize("dtype", ["float32", "float16", "int32", "int64"])
def test_arrays_give_the_same_however_they_are_stored(form, dtype):
    x = np.arange(6, dtype=dtype).reshape(2, 3)
    frozen = ft.freeze(lambda x: (x + x, x[1]), ft.zeros(2, 3, dtype=getattr(ft, dtype)))
    doubled, row = frozen(given := ARRAY_FORMS[form](x))
    assert (type(doubled), doubled.dtype, doubled.tolist()) == (np.ndarray, dtype, (2 * x).tolist())
    row += 1
    assert (row.tolist(), given.tolist()) == ([4, 5, 6], [[0, 1, 2], [3, 4, 5]])


def test_double_precision_and_inputs_without_a_batch():
    model = trained(nn.Sequential(nn.Conv1d(3, 3, 2), nn.BatchNorm1d(3), nn.ReLU())).double()
    frozen = ft.freeze(model, ft.randn(2, 3, 9).double())
    # Without a batch, batch norm takes the length for the channels.
    for x in ft.randn(1, 3, 20).double(), ft.randn(3, 4).double():
        assert_close(frozen(x), eager(model, x))


def test_weight_norm_is_computed_once():
    model = nn.utils.weight_norm(nn.Conv1d(2, 3, 3))
    frozen, x = ft.freeze(model, ft.randn(1, 2, 8)), ft.randn(2, 2, 5)
    assert frozen._native.kernels == ["conv1d"]
    assert_close(frozen(x), eager(model, x))


def test_threads_share_a_model_and_the_count_changes_no_bit():
    frozen = ft.freeze(small_resnet(), ft.randn(1, 3, 9, 9))
    inputs = [ft.randn(n, 3, size, size) for n, size in itertools.product([1, 3], [8, 21, 64])] * 4
    with threads(3), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(frozen, inputs))
    with threads(1):
        for x, result in zip(inputs, results, strict=True):
            assert_equal(result, frozen(x))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")
def test_a_child_forked_during_a_recording_can_record():
    started, forked = threading.Event(), threading.Event()

    def forward(m, x):
        if x.shape[-1] > 500 and threading.current_thread() is not threading.main_thread():
            started.set()
            forked.wait()
        return x.sin()

    frozen, x = ft.freeze(Forward(forward), ft.randn(1, 2, 8)), ft.randn(1, 2, 600)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(frozen, x)
        started.wait()
        child = multiprocessing.get_context("fork").Process(target=frozen, args=[x], daemon=True)
        child.start()
        forked.set()
    child.join(60)
    assert child.exitcode == 0


def test_bad_calls():
    model, x = small_resnet(), ft.randn(1, 3, 9, 9)
    frozen = ft.freeze(model, x)
    for call, error, message in [
        (lambda: frozen(x, x), TypeError, "takes 1 inputs"),
        (lambda: frozen(x.tolist()), TypeError, "tensor or a NumPy array"),
        (lambda: frozen(x.double()), TypeError, "float32"),
        (lambda: frozen(x[:, :2]), ValueError, "2 channels"),
        (lambda: frozen(x[..., :2]), ValueError, "kernel spans 3"),
        (lambda: reloaded(frozen)(x[:, :2]), ValueError, "dimension 1 must have size 3"),
        (lambda: reloaded(frozen)(x[0, 0]), ValueError, "takes 4 dimensions"),
        (lambda: ft.freeze(model, (1, 3, 9, 9)), TypeError, "example"),
        (lambda: ft.freeze(model, x[:0]), ValueError, "no elements"),
        (lambda: ft.freeze("model", x), TypeError, "callable"),
        (lambda: ft.freeze(lambda x: 3, x), TypeError, "returned int"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("first", [ft.relu, lambda x: F.max_pool1d(x, 2, return_indices=True)[1]])
def test_neighbouring_ops_on_one_input_keep_their_own_results(first):
    def forward(x):
        return first(x), F.max_pool1d(x, 3, return_indices=True)[0]

    x = ft.randn(2, 3, 12)
    for got, expected in zip(ft.freeze(forward, x)(x), forward(x), strict=True):
        assert_equal(got, expected)
