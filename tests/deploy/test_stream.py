"""The chunks of a stream, joined, are the offline result."""

import contextlib
import itertools
import math

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from support import assert_close, assert_equal
from support.deploy import Forward, trained

WIDTH = 4


def offline(model, x):
    with ft.no_grad():
        return model.eval()(x)


def streamed(stream, x, sizes, dim=-1):
    """Feeds chunks of the sizes in turn."""
    outputs, start = [], 0
    for size in itertools.cycle(sizes):
        if start >= x.shape[dim]:
            return ft.cat([*outputs, stream.flush()], dim)
        outputs.append(stream(x.narrow(dim, start, min(size, x.shape[dim] - start))))
        start += size


small = st.integers(1, 4)
groups = st.sampled_from([1, 2, WIDTH])


@st.composite
def keeping_length(draw, depth=2):
    """A layer whose output is as long as its input, with any delay."""
    kernel, dilation = draw(small), draw(small)
    reach = (kernel - 1) * dilation
    before = draw(st.integers(0, reach))
    padding = draw(st.sampled_from(["same", "causal", [(before, reach - before)]]))
    mode = draw(st.sampled_from(["constant", "reflect", "replicate"]))

    def conv(padding, width=WIDTH):
        return nn.Conv1d(WIDTH, width, kernel, 1, padding, dilation, draw(groups))

    def branches(join):
        a, b = (nn.Sequential(*draw(st.lists(keeping_length(depth - 1), max_size=2))) for _ in "ab")
        return Forward(lambda m, x: join(m.a(x), m.b(x)), a=a, b=b)

    def down_and_up():
        layers = nn.MaxPool1d(dilation, ceil_mode=True), nn.Upsample(scale_factor=dilation)
        return Forward(lambda m, x: m.body(x)[..., : x.shape[-1]], body=nn.Sequential(*layers))

    choices = [
        lambda: conv(padding),
        lambda: nn.Sequential(conv(padding), nn.BatchNorm1d(WIDTH), nn.ReLU()),
        lambda: nn.Sequential(conv(padding, 2 * WIDTH), nn.GLU(1)),
        lambda: Forward(lambda m, x: m.c(F.pad(x, (before, reach - before), mode)), c=conv(0)),
        lambda: Forward(lambda m, x: m.c(x)[:, :, : -reach or None], c=conv(reach)),
        lambda: Forward(lambda m, x: m.n(x.mT).mT, n=nn.LayerNorm(WIDTH, eps=1e-2)),
        lambda: Forward(lambda m, x: m.f(x.mT).mT, f=nn.Linear(WIDTH, WIDTH)),
        lambda: draw(st.sampled_from([nn.Tanh(), nn.PReLU(WIDTH), nn.BatchNorm1d(WIDTH)])),
        down_and_up,
    ]
    mixing = ft.randn(WIDTH, WIDTH, 1)
    joins = [
        lambda a, b: F.relu6(F.conv1d(a, mixing.to(a.device)) + b),
        lambda a, b: (a + b).relu(),
        lambda a, b: a.tanh() * b.sigmoid(),
        lambda a, b: ft.cat([a, b], 1)[:, 1::2],
    ]
    if depth:
        choices += [lambda join=join: branches(join) for join in joins]
    return draw(st.sampled_from(choices))()


@st.composite
def changing_length(draw):
    kernel, stride, dilation = draw(small), draw(small), draw(small)
    sides = draw(st.tuples(st.integers(0, 5), st.integers(0, 5)))
    half, ceil_mode = draw(st.integers(0, kernel // 2)), draw(st.booleans())
    extra = draw(st.integers(0, max(stride, dilation) - 1))
    options = {"dilation": dilation, "groups": draw(groups)}
    choices = [
        lambda: nn.Conv1d(WIDTH, WIDTH, kernel, stride, [sides], **options),
        lambda: nn.Conv1d(WIDTH, WIDTH, kernel, stride, "causal", **options),
        lambda: nn.ConvTranspose1d(WIDTH, WIDTH, kernel, stride, sides[0], extra, **options),
        lambda: nn.MaxPool1d(kernel, stride, half, dilation, ceil_mode=ceil_mode),
        lambda: nn.AvgPool1d(kernel, stride, half, ceil_mode, draw(st.booleans())),
        lambda: nn.Upsample(scale_factor=stride, mode=draw(st.sampled_from(["nearest", "linear"]))),
        lambda: nn.ConstantPad1d((sides[0] - 2, sides[1] - 2), 0.5),
        lambda: Forward(lambda m, x: x[..., sides[0] : -sides[1] or None : stride]),
        lambda: Forward(lambda m, x: F.pad(x, (0, -x.shape[-1] % stride))),
        lambda: Forward(
            lambda m, x: (y := m.c(x)) + x[..., -y.shape[-1] :], c=nn.Conv1d(WIDTH, WIDTH, kernel)
        ),
    ]
    return draw(st.sampled_from(choices))()


@settings(max_examples=5 * settings.default.max_examples)
@given(
    layers=st.lists(keeping_length() | changing_length(), min_size=1, max_size=5),
    batch=st.integers(1, 3),
    length=st.integers(1, 300),
    sizes=st.lists(st.integers(0, 40), min_size=1, max_size=6).filter(any),
)
def test_random_networks_in_random_chunks(device, layers, batch, length, sizes):
    model = trained(nn.Sequential(*layers)).to(device)
    example, x = (
        ft.randn(n, WIDTH, size, device=device) for n, size in [(1, 600), (batch, length)]
    )
    try:
        expected = offline(model, x)
        assume(expected.numel() and offline(model, example).numel() and expected.isfinite().all())
    except ValueError:
        assume(False)
    stream = ft.stream(model, example)
    assert_close(streamed(stream, x, sizes), expected, 1e-4)
    assert_close(streamed(stream, x, [length]), expected, 1e-4)


def skips_into_zeros(m, x):
    total = ft.zeros_like(x)
    for conv in m.a, m.b:
        total += conv(x)
    return total


def front_by_cat(m, x):
    front = ft.ones(x.shape[0], WIDTH, 3, device=x.device).cumsum(2)
    return m.a(ft.cat([front, x, front], 2))


def scale_half(m, x):
    y = m.a(x)
    y[:, :2] *= 3
    return y


OWN_CODE = {
    **{f.__name__: f for f in [skips_into_zeros, front_by_cat, scale_half]},
    "classes": lambda m, x: m.a(x).log_softmax(1).argmax(1),
    "mixed down": lambda m, x: m.b(x).mean(1).unsqueeze(1),
    "grouped by view": lambda m, x: m.a(x).view(x.size(0), 2, 2, -1).amax(2),
    "shuffled": lambda m, x: m.a(x.unflatten(1, (2, 2)).transpose(1, 2).flatten(1, 2)),
    "mixed by a matrix": lambda m, x: m.a.weight[..., 0] @ x,
    "framed": lambda m, x: x.unfold(2, 8, 3).square().sum(3),
    "sub-pixel": lambda m, x: m.a(x).view(len(x), 2, 2, -1).mT.reshape(len(x), 2, -1),
    "repeated": lambda m, x: m.a(x.repeat_interleave(3, 2)),
    "difference": lambda m, x: x[..., 1:] - x[..., :-1],
    "resized to size": lambda m, x: F.interpolate(x, size=3 * x.shape[2], mode="linear"),
    "same with a stride": lambda m, x: F.conv1d(x, m.a.weight[..., :2], None, 2, "same"),
    "weights from the batch": lambda m, x: m.a(x) * x.shape[0],
    "the input itself": lambda m, x: x,
}


@pytest.mark.parametrize("name", OWN_CODE)
def test_own_forward_code(name, device):
    layers = {"a": nn.Conv1d(WIDTH, WIDTH, 3, 1, 1), "b": nn.Conv1d(WIDTH, WIDTH, 5, 1, 4, 2)}
    model = Forward(OWN_CODE[name], **layers).to(device)
    stream = ft.stream(model, ft.randn(1, WIDTH, 32, device=device))
    for batch, length, sizes in (1, 41, [1]), (3, 5000, [7, 4500]):
        x = ft.randn(batch, WIDTH, length, device=device)
        assert_close(streamed(stream, x, sizes), offline(model, x))


def test_time_first_layers():
    model = nn.Sequential(nn.TemporalConvolution(3, 5, 4, 2), nn.Tanh(), nn.TemporalMaxPooling(2))
    for shape in (2, 50, 3), (50, 3):
        stream, x = ft.stream(model, ft.randn(shape)), ft.randn(shape)
        assert_close(streamed(stream, x, [1, 6], dim=-2), offline(model, x))


def test_a_unet_with_two_outputs_on_arrays():
    def forward(m, x):
        low = m.down(x)
        return {"wave": m.out(ft.cat([x, m.up(low)], 1)), "code": low}

    layers = {"down": nn.Conv1d(1, 6, 8, 4, 2), "up": nn.ConvTranspose1d(6, 2, 8, 4, 2)}
    model = Forward(forward, out=nn.Conv1d(3, 1, 3, padding=1), **layers)
    stream, x = ft.stream(model, ft.randn(1, 1, 16)), np.random.default_rng(0).random((1, 1, 100))
    parts = [*map(stream, np.array_split(x, 9, -1)), stream.flush()]
    for key, expected in offline(model, ft.tensor(x).float()).items():
        assert_close(np.concatenate([part[key] for part in parts], -1), expected)
    stream(x[..., :99])
    with pytest.raises(ValueError, match="99 samples: branches of 96 and 99 frames meet"):
        stream.flush()


@pytest.mark.parametrize(
    ("layers", "field", "delay"),
    [
        (lambda: [nn.Conv1d(1, 1, 2, padding="causal", dilation=d) for d in (1, 2, 4)], 8, 0),
        (lambda: [nn.Conv1d(1, 1, 3, padding=d, dilation=d) for d in (1, 4)], 11, 5),
        (lambda: [nn.Conv1d(1, 1, 5)], 5, 4),
        (lambda: [nn.Conv1d(1, 1, 3, padding=2), Forward(lambda m, x: x[..., :-2])], 3, 0),
        (lambda: [nn.AvgPool1d(4), nn.Conv1d(1, 1, 3, padding=1)], 12, 7),
        (lambda: [nn.Conv1d(1, 1, 4, 2, "causal"), nn.Upsample(scale_factor=2)], 4, 0),
        (lambda: [nn.ConvTranspose1d(1, 1, 4, 2, 1)], 2, 1),
    ],
)
def test_receptive_field_and_delay(layers, field, delay):
    stream = ft.stream(nn.Sequential(*layers()), ft.randn(1, 1, 64))
    assert (stream.receptive_field, stream.delay) == (field, delay)


def test_frames_come_as_soon_as_they_are_settled():
    stream = ft.stream(nn.Conv1d(1, 2, 5, padding=2), ft.randn(1, 1, 16))
    counts = [stream(ft.randn(1, 1, size)).shape[-1] for size in (1, 0, 2, 4)]
    assert (counts, stream.flush().shape, stream.flush().shape) == (
        [0, 0, 1, 4],
        (1, 2, 2),
        (1, 2, 0),
    )


def test_memory_stays_flat_and_reset_forgets():
    down, up = nn.Conv1d(1, 8, 9, 3, 20, 5), nn.ConvTranspose1d(8, 1, 6, 3)
    model = Forward(lambda m, x: x + m.up(m.down(x))[..., : x.shape[-1]], down=down, up=up)
    stream, x = ft.stream(model, ft.randn(1, 1, 64)), ft.randn(1, 1, 50)
    sizes = [(stream(x), stream._native.buffered_bytes)[1] for _ in range(3000)]
    assert sizes[10] == sizes[-1] < 10_000
    stream.reset()
    assert_close(streamed(stream, x, [3]), offline(model, x))


def test_padding_may_be_all_that_is_left_of_a_signal():
    stream = ft.stream(lambda x: F.pad(x[..., 3:].tanh(), (1, 2), value=7.0), ft.ones(1, 1, 9))
    assert streamed(stream, ft.ones(1, 1, 2), [1]).tolist() == [[[7, 7, 7]]]


def test_a_crop_may_leave_nothing_of_a_frame(device):
    x = ft.randn(1, 2, 9, device=device)
    stream = ft.stream(lambda x: F.pad(x, (0, 0, -2, 3), value=7.0), x)
    assert streamed(stream, x, [2]).tolist() == [[[7] * 9] * 3]


@pytest.mark.parametrize("chunks", [[1], [3, 0, 16], [64]])
def test_a_crop_outlasts_the_other_readers_of_its_source(chunks):
    def forward(x):
        y = x.sin()
        first = y[..., 2:]
        second, late = first[..., 3:], F.avg_pool1d((y * 2).cos().exp(), 3, 1, 1).tanh()
        return first[..., :-3] * late[..., 5:] + second

    x = ft.randn(1, 4, 100)
    assert_close(streamed(ft.stream(forward, x), x, chunks), forward(x))


def to_whole_hops(x, hop):
    return F.pad(x, (0, -x.shape[-1] % hop), "reflect")


@pytest.mark.parametrize("hop", [6_000, 9_000, 48_000])
@pytest.mark.parametrize(
    ("function", "spare", "waits"),
    [
        (to_whole_hops, 1, False),
        (lambda x, hop: x[..., : x.shape[-1] // hop * hop], 1, True),
        (lambda x, hop: x.reshape(1, 1, -1, hop).amax(-1), 0, True),
    ],
)
def test_a_hop_may_be_long(function, spare, waits, hop):
    x = ft.randn(1, 1, 3 * hop + spare)
    stream = ft.stream(lambda x: function(x, hop), x[..., hop:], dim=2)
    stream.prepare(512)
    size = stream._native.buffered_bytes
    assert_equal(streamed(stream, x, [512]), function(x, hop))
    assert (stream.delay, stream._native.buffered_bytes) == (hop - 1 if waits else 0, size)


def in_frames(x, hop):
    weight = ft.ones(1, 1, hop)
    return F.conv_transpose1d(F.conv1d(x, weight, stride=hop), weight, stride=hop)


def in_whole_hops(x, hop):
    return x[..., : x.shape[-1] // hop * hop]


@pytest.mark.parametrize(
    ("function", "first", "second"), [(in_frames, 1024, 960), (in_whole_hops, 9000, 8000)]
)
def test_the_bounds_hold_for_hops_that_do_not_divide_each_other(function, first, second):
    period = math.lcm(first, second)
    x = ft.ones(1, 1, 2 * period)
    stream = ft.stream(lambda x: function(function(x, first), second), x, dim=2)
    lags = [ticks - ticks // first * first // second * second for ticks in range(period)]
    assert stream.delay == max(lags)
    stream.prepare(64)
    size = stream._native.buffered_bytes
    assert_equal(streamed(stream, x, [64]), function(function(x, first), second))
    assert stream._native.buffered_bytes == size


@pytest.mark.parametrize("spare", [0, 5])
def test_a_model_may_ask_for_whole_hops_that_are_long(spare):
    def forward(x):
        assert x.shape[-1] % 9000 == spare
        return -x

    x = ft.randn(1, 1, 18_000 + spare)
    stream = ft.stream(forward, x[..., 9000:], dim=2)
    assert_equal(streamed(stream, x, [512]), -x)
    with pytest.raises(ValueError, match="does not take a signal of 17"):
        streamed(stream, x[..., 100:], [512])


@pytest.mark.parametrize("hop", [7, 9000])
def test_a_length_that_falls_at_each_hop_is_refused(hop):
    with pytest.raises(NotImplementedError, match="needs the whole signal"):
        ft.stream(lambda x: F.pad(x, (0, x.shape[-1] % hop)), ft.ones(1, 1, 9001), dim=2)


def test_a_prepared_stream_has_room_for_the_widest_padding():
    def forward(x):
        return F.pad(x, (40_000, -(x.shape[-1] + 40_000) % 48_000))

    x = ft.randn(1, 1, 56_001)
    stream = ft.stream(lambda x: forward(x)[..., 40_000:].neg(), x, dim=2)
    stream.prepare(512)
    size = stream._native.buffered_bytes
    assert_equal(streamed(stream, x, [512]), -F.pad(x, (0, 47_999)))
    assert stream._native.buffered_bytes == size


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: to_whole_hops(x, 7), [0, 1, 2, 3, 4, 3, 2]),
        (lambda x: F.pad(x, (0, max(8 - x.shape[-1], 0)), "reflect"), [0, 1, 2, 3, 4, 3, 2, 1]),
    ],
)
def test_a_short_signal_is_reflected_as_far_as_it_needs(function, expected):
    stream = ft.stream(function, ft.ones(1, 1, 20))
    assert streamed(stream, ft.arange(5.0)[None, None], [1]).tolist() == [[expected]]
    with pytest.raises(ValueError, match="too short"):
        streamed(stream, ft.ones(1, 1, 3), [1])


def test_a_nan_leaves_with_its_window():
    model = nn.Sequential(nn.Conv1d(2, 16, 3, padding="causal"), nn.ReLU(), nn.Conv1d(16, 2, 3))
    x = ft.randn(1, 2, 400)
    x[0, 0, 100] = float("nan")
    result = streamed(ft.stream(model, ft.zeros(1, 2, 9)), x, [128])
    assert result[0, 0].isnan().nonzero().flatten().tolist() == [98, 99, 100, 101, 102]


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda x: x - x.mean(-1, keepdim=True), "mean needs the whole signal"),
        (lambda x: F.adaptive_avg_pool1d(x, 1), "adaptive_avg_pool1d needs"),
        (lambda x: F.max_pool1d(x, x.shape[2]), "max_pool1d needs"),
        (lambda x: F.group_norm(x, 2), "group_norm needs"),
        (lambda x: F.batch_norm(x, None, None, training=True), "batch_norm needs"),
        (lambda x: x.softmax(-1), "softmax needs"),
        (lambda x: x.flip(2), "flip.* needs"),
        (lambda x: x.flatten(1), "reshape needs"),
        (lambda x: F.linear(x, ft.ones(2, 16)), "linear needs"),
        (lambda x: x[..., -1], "select needs"),
        (lambda x: x[..., -4:], "slice from the end needs"),
        (lambda x: x[..., :4], "slice needs"),
        (lambda x: ft.cat([x, x], 2), "cat along time needs"),
        (lambda x: x.mT @ x, "matmul needs"),
        (lambda x: x / x.shape[-1], "length"),
        (lambda x: F.pad(x, (1, 1), "circular"), "circular padding needs"),
        (lambda x: F.interpolate(x, scale_factor=1.5), "interpolate streams only"),
        (lambda x: F.conv1d(x, ft.ones(1, 4, 3), None, 2, "same"), "padding='same' and a stride"),
        (lambda x: x if x.shape[-1] < 999 else -x, "branches on a size"),
        (lambda x: x if x.sum() > 0 else -x, r"bool\(\)"),
    ],
)
def test_what_cannot_stream_is_refused_by_name(forward, cause):
    with pytest.raises(NotImplementedError, match=f"stream: .*{cause}"):
        ft.stream(forward, ft.randn(1, 4, 16), dim=2)


def test_a_bad_chunk_changes_nothing():
    model, x = nn.Conv1d(2, 2, 3, padding=1), ft.randn(1, 2, 20)
    stream = ft.stream(model, x)
    first = stream(x[..., :7])
    for chunk, error in [
        (ft.randn(1, 3, 4), ValueError),
        (ft.randn(2, 2, 4), ValueError),
        (ft.randn(2, 4), ValueError),
        (x.double(), TypeError),
        ([0.0], TypeError),
    ]:
        with pytest.raises(error):
            stream(chunk)
    assert_close(ft.cat([first, streamed(stream, x[..., 7:], [5])], 2), offline(model, x))


def test_chunking_changes_no_bit_and_later_weights_do_not_count():
    model = nn.Sequential(nn.Conv1d(8, 32, 3, padding=1), nn.Tanh(), nn.Conv1d(32, 8, 3, 2))
    stream, x = ft.stream(model, ft.randn(1, 8, 16)), ft.randn(1, 8, 700)
    whole = streamed(stream, x, [700])
    nn.init.zeros_(model[0].weight)
    assert_equal(streamed(stream, x, [1, 64, 5]), whole)


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: x / min(x.shape[-1], 30),
        lambda x: x + ft.ones(min(x.shape[-1], 30)).sum(),
        lambda x: F.pad(x, (max(30 - x.shape[-1], 0), 0)),
    ],
)
def test_a_size_that_settles_only_for_long_signals_is_right_or_refused(forward):
    long, short = ft.randn(1, 4, 50), ft.randn(1, 4, 16)
    stream = ft.stream(forward, long, dim=2)
    assert_close(streamed(stream, long[..., :40], [7]), forward(long[..., :40]))
    with pytest.raises(ValueError, match="signal of 16 samples"):
        streamed(stream, short, [7])
    with contextlib.suppress(NotImplementedError):
        assert_close(streamed(ft.stream(forward, short, dim=2), long, [7]), forward(long))


def test_a_saved_model_streams_several_signals_at_once(tmp_path):
    model = nn.Sequential(nn.Conv1d(1, 4, 3, padding="causal"), nn.Tanh(), nn.Conv1d(4, 1, 5))
    ft.freeze(model, ft.zeros(1, 1, 16)).save(tmp_path / "model")
    frozen, x = ft.load(tmp_path / "model"), ft.randn(2, 1, 50)
    first, second = ft.stream(frozen), ft.stream(frozen, x)
    start = first(x[..., :20])
    assert_close(streamed(second, -x, [7]), offline(model, -x))
    assert_close(ft.cat([start, streamed(first, x[..., 20:], [3])], -1), offline(model, x))


def test_a_model_that_is_frozen_for_one_length_does_not_stream():
    frozen = ft.freeze(nn.Conv1d(1, 1, 3), ft.zeros(1, 1, 16), dynamic=False)
    with pytest.raises(NotImplementedError, match="stream"):
        ft.stream(frozen)


def test_a_module_needs_an_example():
    with pytest.raises(TypeError, match="example"):
        ft.stream(nn.Conv1d(1, 1, 3))


def test_a_frame_of_equal_values_normalises_to_zero():
    model = Forward(lambda _, x: F.layer_norm(x.transpose(1, 2), [96]).transpose(1, 2))
    chunk = ft.full((1, 96, 8), 1000.1)
    assert not ft.stream(model.eval(), chunk)(chunk).any()
