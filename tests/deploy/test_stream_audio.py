"""What a plug-in needs of a stream: saved models, controls, copies, and harmless errors."""

import copy
import inspect
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import faltung as ft
import faltung.nn.functional as F
from deploy.audio_models import MODELS
from deploy.test_stream import offline, streamed
from deploy.test_stream_every_op import leaves
from faltung import nn
from hard_use.limits import linux, memory, run_alone
from support import assert_close, assert_equal, assert_same_bits_on_any_threads
from support.deploy import Forward

each_model = pytest.mark.parametrize("name", MODELS)


def pieces(stream, x, controls, seed=0):
    """The results for chunks of random lengths."""
    cuts = np.random.default_rng(seed).integers(0, x.shape[-1], 20)
    return [leaves(stream(chunk, *controls)) for chunk in x.tensor_split(sorted(cuts.tolist()), -1)]


def joined(*parts):
    return [ft.cat(outputs, -1) for outputs in zip(*parts, strict=True)]


def whole(stream, x, controls, seed=0):
    return joined(*pieces(stream, x, controls, seed), leaves(stream.flush()))


def signal_for(example, length):
    return ft.randn(*example[0].shape[:-1], length)


@each_model
def test_a_saved_model_equals_its_offline_result(name, tmp_path, isa):
    model, example, dims = MODELS[name]()
    ft.freeze(model, example).save(tmp_path / "model")
    stream = ft.stream(ft.load(tmp_path / "model"), dim=dims)
    for seed, length in enumerate([1003, 640, 4999]):
        x = signal_for(example, length)
        with ft.no_grad():
            expected = leaves(model.eval()(x, *example[1:]))
        for actual, wanted in zip(whole(stream, x, example[1:], seed), expected, strict=True):
            assert_close(actual, wanted)


@each_model
def test_neither_chunks_nor_prepare_change_a_bit(name):
    model, example, dims = MODELS[name]()
    stream, x = ft.stream(model, example, dim=dims), signal_for(example, 900)
    expected = whole(stream, x, example[1:])
    first = pieces(stream, x[..., :450], example[1:], 1)
    stream.prepare(16)
    size = stream._native.buffered_bytes
    rest = pieces(stream, x[..., 450:], example[1:], 2)
    for actual, wanted in zip(joined(*first, *rest, leaves(stream.flush())), expected, strict=True):
        assert_equal(actual, wanted)
    assert stream._native.buffered_bytes == size


def test_threads_change_no_bit():
    model = nn.Sequential(nn.Conv1d(40, 150, 3), nn.Conv1d(150, 150, 9, groups=150))
    stream, x = ft.stream(model, ft.randn(1, 40, 16)), ft.randn(1, 40, 1500)
    assert_same_bits_on_any_threads(lambda: [streamed(stream, x, [700])])


@each_model
@pytest.mark.parametrize(
    "twin_of", [copy.copy, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))]
)
@pytest.mark.parametrize("start", [0, 3, 333])
def test_a_copy_goes_on_from_mid_signal(name, twin_of, start):
    model, example, dims = MODELS[name]()
    stream, x = ft.stream(model, example, dim=dims), signal_for(example, 700)
    stream(x[..., :start], *example[1:])
    twin = twin_of(stream)
    for _ in range(2):  # The second signal starts afresh.
        results = [whole(own, x[..., start:], example[1:]) for own in (stream, twin)]
        for ours, theirs in zip(*results, strict=True):
            assert_equal(theirs, ours)


def test_a_pickle_keeps_the_batch_the_controls_and_the_kind_of_results():
    conv, knob = nn.Conv1d(1, 1, 5, padding=2), np.full((2, 1, 1), 3.0)
    stream = ft.stream(
        lambda x, k: conv(x) * k, (ft.ones(1, 1, 9), ft.ones(1, 1, 1)), dim=(2, None)
    )
    stream.prepare(8)
    stream(np.ones((2, 1, 20)), knob)
    rest = pickle.loads(pickle.dumps(stream)).flush()
    assert isinstance(rest, np.ndarray)
    assert_close(rest, offline(conv, ft.ones(2, 1, 20))[..., -2:] * 3)


def test_a_state_that_is_damaged_or_for_another_model_is_refused():
    stream, other = (ft.stream(nn.Conv1d(1, 1, taps), ft.ones(1, 1, 9)) for taps in (3, 5))
    stream(ft.ones(1, 1, 9))
    resume, (model, state, _) = stream.__reduce__()
    for damaged in b"", state[:-1], state[:-1] + b"x", state.replace(b'"ticks":9', b'"ticks":1'):
        with pytest.raises(ValueError, match="damaged"):
            resume(model, damaged, False)
    with pytest.raises(ValueError, match="does not fit the model"):
        resume(other._model, state, False)


def _print_growth_of_eight_more_streams():
    frozen = ft.freeze(nn.Conv1d(512, 512, 8), ft.zeros(1, 512, 8))
    streams = [ft.stream(frozen)]
    before = memory("RssAnon")
    for batch in range(1, 5):
        streams += [ft.stream(frozen), copy.deepcopy(streams[0])]
        streams[-1](ft.zeros(batch, 512, 1))
    print(memory("RssAnon") - before)


@linux
def test_streams_share_the_weights_of_their_model():
    assert int(run_alone(_print_growth_of_eight_more_streams)) < 512 * 512 * 8 * 4


def test_streams_of_one_model_run_on_several_threads():
    model, example, dims = MODELS["denoiser"]()
    frozen, signals = ft.freeze(model, example), [signal_for(example, 800) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda x: whole(ft.stream(frozen, dim=dims), x, [])[0], signals)
    for x, result in zip(signals, results, strict=True):
        assert_close(result, offline(model, x))


def as_a_channel(m, x, knobs):
    return m.conv(ft.cat([x, knobs[..., None].expand(-1, -1, x.shape[-1])], 1))


CONTROLLED = {
    "as a channel": as_a_channel,
    "repeated": lambda m, x, k: m.conv(ft.cat([x, k[..., None].repeat(1, 1, x.shape[-1])], 1)),
    "as a gain": lambda m, x, k: m.conv(x.expand(-1, 3, -1) * m.dense(k).softmax(1)[..., None]),
    "as a matrix": lambda m, x, k: m.conv(m.dense(k)[..., None] @ x),
    "as an index": lambda m, x, k: m.conv(x * m.dense.weight.T[k.argmax(1)][..., None]),
}


@pytest.mark.parametrize("name", CONTROLLED)
def test_a_control_counts_from_its_own_chunk_on(name, device):
    layers = {"conv": nn.Conv1d(3, 2, 1), "dense": nn.Linear(2, 3)}
    inner, after = Forward(CONTROLLED[name], **layers).to(device), nn.Conv1d(2, 2, 4).to(device)
    example = ft.randn(1, 1, 16, device=device), ft.randn(1, 2, device=device)
    stream = ft.stream(lambda x, knobs: after(inner(x, knobs)), example, dim=(2, None))
    calls = [(ft.randn(2, 1, n, device=device), ft.randn(2, 2, device=device)) for n in (5, 1, 30)]
    with ft.no_grad():
        expected = after(ft.cat([inner(*call) for call in calls], 2))
    assert_close(ft.cat([stream(*call) for call in calls], 2), expected)


def test_a_control_sets_the_first_state_and_the_frames_before_a_signal(device):
    def forward(m, x, start):
        return m.gru(ft.cat([start.expand(2, -1, -1), x]), start)[0]

    model = Forward(forward, gru=nn.GRU(3, 3)).to(device)
    x, start = ft.randn(20, 2, 3, device=device), ft.randn(1, 2, 3, device=device)
    stream = ft.stream(model, (x, start * 0), dim=(0, None))
    assert_close(ft.cat([stream(chunk, start) for chunk in x.split(7)]), model(x, start))


def test_several_signals_keep_the_ratio_of_the_example(device):
    def forward(m, audio, features):
        return m.conv(audio) * F.interpolate(features.mT, scale_factor=4, mode="linear")

    model = Forward(forward, conv=nn.Conv1d(1, 3, 3, padding=1)).to(device)
    audio, features = ft.randn(1, 1, 40, device=device), ft.randn(1, 10, 3, device=device)
    stream = ft.stream(model, (audio[..., :8], features[:, :2]), dim=(2, 1))
    first = stream(audio[..., :12], features[:, :3])
    with pytest.raises(ValueError, match=r"multiple of \(4, 1\), .* but are \(8, 3\)"):
        stream(audio[..., :8], features[:, :3])
    rest = stream(audio[..., 12:], features[:, 3:])
    assert_close(ft.cat([first, rest, stream.flush()], 2), model(audio, features))


def test_inputs_of_one_length_need_no_dim_and_others_do():
    x, y = ft.randn(1, 2, 9), ft.randn(1, 1, 9)
    assert_equal(ft.stream(ft.mul, (x, y))(x[..., :4], y[..., :4]), (x * y)[..., :4])
    with pytest.raises(NotImplementedError, match=r"dim=\(2, None\)"):
        ft.stream(ft.mul, (x, ft.ones(1)))
    for dim, message in [((2,), "2 inputs"), ((None, None), "no input has a time axis")]:
        with pytest.raises(ValueError, match=message):
            ft.stream(ft.mul, (x, y), dim=dim)


def test_bad_controls_and_lengths_change_nothing():
    model, (x, knobs), dims = MODELS["amplifier"]()
    stream = ft.stream(model, (x, knobs), dim=dims)
    first = stream(x[..., :9], knobs)
    for call, error, message in [
        (lambda: stream(x), TypeError, "takes 2 inputs, but got 1"),
        (lambda: stream(x, knobs, knobs), TypeError, "takes 2 inputs, but got 3"),
        (lambda: stream(x, knobs[:, :1]), ValueError, r"control of shape \(1, 2\)"),
        (lambda: stream(x, knobs.long()), TypeError, "takes float32"),
        (lambda: stream.prepare(0), ValueError, "longest chunk"),
        (lambda: stream.prepare(1.5), TypeError, "integer"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert_close(ft.cat([first, stream(x[..., 9:], knobs)], 2), model(x, knobs))


@pytest.mark.parametrize(("code", "error"), [(99, IndexError), (0, ValueError)])
def test_a_chunk_that_fails_halfway_changes_nothing(code, error):
    def forward(m, codes):
        return m.conv(codes.cumsum(1).float()[:, None]) + m.table(codes).mT * (9 // codes)

    model = Forward(forward, conv=nn.Conv1d(1, 2, 3, padding="causal"), table=nn.Embedding(5, 2))
    codes = ft.randint(1, 5, (1, 30))
    stream = ft.stream(model, codes)
    stream.prepare(4)
    first = stream(codes[:, :7])
    with pytest.raises(error):
        stream(ft.cat([codes, ft.tensor([[code]])], 1))
    assert_close(ft.cat([first, stream(codes[:, 7:])], 2), offline(model, codes))


def test_an_oscillator_keeps_its_phase(device):
    def forward(pitch):
        return (pitch.cumsum(-1) + ft.arange(pitch.shape[-1], device=device) / 100).sin()

    pitch = ft.rand(2, 3, 500, device=device) / 10
    stream = ft.stream(forward, pitch[..., :9])
    assert (stream.receptive_field, stream.delay) == (sys.maxsize, 0)
    for _ in range(2):
        assert_close(streamed(stream, pitch, [1, 77]), forward(pitch))


pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))


@st.composite
def image_layers(draw):
    kernel, stride, dilation = draw(pairs), draw(pairs), draw(pairs)
    sides, half = [draw(pairs), (draw(st.integers(0, 4)), 0)], (kernel[0] // 2, kernel[1] // 2)
    extra = tuple(draw(st.integers(0, step - 1)) for step in stride)
    ceil, groups, width = draw(st.booleans()), draw(st.sampled_from([1, 2, 6])), 6
    padding = draw(st.sampled_from(["constant", "reflect", "replicate"]))
    choices = [
        lambda: nn.Conv2d(width, width, kernel, stride, sides, dilation, groups),
        lambda: nn.ConvTranspose2d(
            width, width, kernel, stride, half, extra, groups, True, dilation
        ),
        lambda: nn.MaxPool2d(kernel, stride, half, ceil_mode=ceil),
        lambda: nn.AvgPool2d(kernel, stride, half, ceil, draw(st.booleans())),
        lambda: nn.Upsample(
            scale_factor=stride, mode=draw(st.sampled_from(["nearest", "bilinear"]))
        ),
        lambda: Forward(lambda m, x: F.pad(x, (*kernel, *half), padding)),
    ]
    return draw(st.sampled_from(choices))()


@given(
    layers=st.lists(image_layers(), min_size=1, max_size=3),
    dim=st.sampled_from([0, 2, 3]),
    length=st.integers(1, 40),
    sizes=st.lists(st.integers(0, 9), min_size=1, max_size=4).filter(any),
    dtype=st.sampled_from([ft.float32, ft.float64]),
)
def test_random_networks_over_images(device, layers, dim, length, sizes, dtype):
    model = nn.Sequential(*layers).to(device, dtype)
    example, x = (
        ft.randn([n if axis == dim else size for axis, size in enumerate((2, 6, 17, 14))]).to(
            device, dtype
        )
        for n in (60, length)
    )
    try:
        expected, _ = offline(model, x), offline(model, example)
    except ValueError:
        assume(False)
    assert_close(streamed(ft.stream(model, example, dim=dim), x, sizes, dim), expected)


@pytest.mark.parametrize("channels", [(1, 1), (3, 5), (37, 1), (16, 2), (9, 20), (5, 41), (7, 150)])
@pytest.mark.parametrize("dtype", [ft.float32, ft.float64])
def test_filters_of_every_width(channels, dtype, isa):
    inputs, outputs = channels
    model = nn.Sequential(
        nn.Conv1d(inputs, outputs, 3, padding=2, dilation=2),
        nn.ReLU6(),
        nn.Conv1d(outputs, outputs, 4, padding="causal", groups=outputs),
        nn.ConvTranspose1d(outputs, inputs, 3, 2),
    ).to(dtype)
    x = ft.randn(1, inputs, 150, dtype=dtype)
    assert_close(streamed(ft.stream(model, x), x, [1, 2, 5, 9, 64]), offline(model, x))


@pytest.mark.parametrize("axis", [2, 3])
def test_a_1d_convolution_that_an_exporter_wrote_as_2d(axis, device):
    weight, x = ft.randn(3, 2, 4, device=device), ft.randn(1, 2, 50, device=device)

    def forward(x):
        padding = (0, 2) if axis == 2 else (2, 0)
        return F.conv2d(x.unsqueeze(axis), weight.unsqueeze(axis), padding=padding).squeeze(axis)

    assert_close(streamed(ft.stream(forward, x), x, [3]), F.conv1d(x, weight, padding=2))


def test_a_refusal_names_the_users_op_and_line_even_from_a_file(tmp_path):
    def forward(x):
        y = x.tanh()
        return F.normalize(y, dim=2) + y

    line = inspect.getsourcelines(forward)[1] + 2
    ft.freeze(forward, ft.ones(1, 2, 8)).save(tmp_path / "model")
    for model in forward, ft.load(tmp_path / "model"):
        with pytest.raises(NotImplementedError) as caught:
            ft.stream(model, ft.ones(1, 2, 8))
        assert str(caught.value).startswith("stream: in normalize, norm needs the whole signal")
        assert str(caught.value).endswith(f"(at test_stream_audio.py:{line})")


def test_a_file_does_not_depend_on_the_folder_of_the_models_code(tmp_path):
    def saved(folder):
        source = "lambda x: x.tanh() if x.shape[-1] > 2 else x"
        forward = eval(compile(source, str(tmp_path / folder / "model.py"), "eval"))
        ft.freeze(forward, ft.ones(1, 1, 8)).save(tmp_path / "model")
        return (tmp_path / "model").read_bytes()

    (contents,) = {saved(f"private{number}") for number in range(12)}
    # One is for the op, and one for the guard.
    assert contents.count(b"model.py:1") == 2
    assert b"private" not in contents
