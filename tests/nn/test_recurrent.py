"""The kernels of recurrent layers, and the same sweep in ordinary ops."""

from functools import partial

import numpy as np
import pytest

import faltung as ft
from faltung import _native, nn
from faltung.nn.utils import rnn
from support import assert_close, assert_equal, assert_same_bits_on_any_threads, check_op, sample

# The mode, its gates, and the size of a projection.
KINDS = {
    "tanh": ("RNN_TANH", 1, 0),
    "relu": ("RNN_RELU", 1, 0),
    "gru": ("GRU", 3, 0),
    "lstm": ("LSTM", 4, 0),
    "projected": ("LSTM", 4, 3),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def next_states(mode, given, fed_back, hidden, cell=None):
    if mode == "LSTM":
        enter, keep, new, leave = np.split(given + fed_back, 4, -1)
        cell = sigmoid(keep) * cell + sigmoid(enter) * np.tanh(new)
        return [sigmoid(leave) * np.tanh(cell), cell]
    if mode == "GRU":
        reset, update, _ = np.split(sigmoid(given + fed_back), 3, -1)
        new = np.tanh(np.split(given, 3, -1)[2] + reset * np.split(fed_back, 3, -1)[2])
        return [update * hidden + (1 - update) * new]
    return [np.tanh(given + fed_back) if mode == "RNN_TANH" else np.maximum(given + fed_back, 0)]


def reference(mode, reverse, counts, given, hidden, cell, weight, bias, projection):
    steps = list(given) if counts is None else np.split(given, np.cumsum(counts)[:-1])
    states, outputs = [state.copy() for state in (hidden, cell) if state is not None], []
    for step in steps[::-1] if reverse else steps:
        old = [state[: len(step)] for state in states]
        new = next_states(mode, step, old[0] @ weight.T + (0 if bias is None else bias), *old)
        new[0] = new[0] if projection is None else new[0] @ projection.T
        outputs.append(new[0])
        for state, values in zip(old, new, strict=True):
            state[:] = values
    join = np.stack if counts is None else np.concatenate
    return join(outputs[::-1] if reverse else outputs), *states


def operands(kind, units, batch, leading, dtype=np.float32, projected=None):
    mode, gates, projection = KINDS[kind]
    width = (projected or projection) if projection else units
    draw = partial(sample, dtype=dtype)
    return [
        draw(*leading, gates * units),
        draw(batch, width, seed=1),
        draw(batch, units, seed=2) if mode == "LSTM" else None,
        draw(gates * units, width, seed=3) / dtype(2 * width**0.5),
        draw(gates * units, seed=4),
        draw(width, units, seed=5) / dtype(units**0.5) if projection else None,
    ]


def check(kind, inputs, reverse=False, counts=None, **options):
    def ours(*tensors):
        return tuple(_native.sweep(KINDS[kind][0], reverse, counts, *tensors))

    check_op(ours, partial(reference, KINDS[kind][0], reverse, counts), *inputs, **options)


@each_kind
@pytest.mark.parametrize(
    ("units", "batch"), [(1, 1), (5, 2), (24, 1), (37, 7), (70, 1), (75, 2), (131, 5)]
)
def test_a_sweep_and_its_gradients(kind, units, batch, isa):
    check(kind, operands(kind, units, batch, (4, batch)), reverse=batch > 2)


@each_kind
@pytest.mark.parametrize(("units", "batch"), [(400, 1), (9, 75)])
def test_long_sums_and_tall_batches_in_float64(kind, units, batch):
    check(kind, operands(kind, units, batch, (5, batch), np.float64, projected=units - 3))


@each_kind
@pytest.mark.parametrize("reverse", [False, True])
def test_packed_sequences_keep_their_states_while_they_wait(kind, reverse):
    counts = [7, 7, 3, 2, 2, 1]
    check(kind, operands(kind, 6, 7, (sum(counts),)), reverse, counts, order=2)


@pytest.mark.parametrize("kind", ["gru", "projected"])
def test_a_sweep_on_each_device(kind, device):
    check(kind, operands(kind, 4, 2, (3,)), True, [2, 1], device=device)


@each_kind
def test_any_strides_no_bias_and_second_derivatives(kind):
    inputs = [x if x is None else np.asfortranarray(x) for x in operands(kind, 5, 3, (4, 3))]
    inputs[4] = None
    check(kind, inputs, order=2)


@each_kind
def test_one_step_of_a_large_layer(kind):
    check(kind, operands(kind, 260, 2, (1, 2), projected=100))


def both_passes(layer, x):
    output, states = layer(x)
    results = [output.data if isinstance(output, rnn.PackedSequence) else output, *states]
    loss = sum((y * ft.linspace(-1, 2, y.size(-1)).to(y.dtype)).sum() for y in results)
    return [*results, *ft.autograd.grad(loss, list(layer.parameters()))]


@pytest.mark.parametrize("kind", [nn.GRU, partial(nn.LSTM, proj_size=150), nn.LSTM])
@pytest.mark.parametrize(("units", "batch"), [(151, 5), (300, 1), (300, 2), (300, 14), (300, 49)])
def test_the_bits_do_not_depend_on_how_threads_share_a_sweep(kind, units, batch):
    def compute():
        lengths = [6 - 4 * place // batch for place in range(batch)]
        packed = rnn.pack_padded_sequence(ft.randn(6, batch, 3), lengths)
        return both_passes(kind(3, units, bidirectional=True), packed)

    assert_same_bits_on_any_threads(compute)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN])
@pytest.mark.parametrize("units", [16, 20, 24, 80])
def test_the_bits_of_a_narrow_last_panel_do_not_depend_on_threads(kind, units, isa):
    assert_same_bits_on_any_threads(lambda: both_passes(kind(32, units), ft.randn(60, 4, 32)))


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_bfloat16_is_rounded_only_at_the_end(kind):
    mode, layer = kind.mode, kind(1, 9)
    inputs = [x if x is None else ft.tensor(x) for x in operands(mode.lower(), 9, 2, (50, 2))]
    narrow, wide = (
        [x if x is None else x.bfloat16().to(dtype).requires_grad_() for x in inputs]
        for dtype in (ft.bfloat16, ft.float32)
    )
    results = []
    for tensors in narrow, wide:
        outputs = _native.sweep(mode, False, None, *tensors)
        leaves = [x for x in tensors if x is not None]
        results.append([*outputs, *ft.autograd.grad(outputs[0].sum(), leaves)])
    for got, expected in zip(*results, strict=True):
        assert got.dtype is ft.bfloat16
        assert_equal(got.float(), expected.bfloat16().float())
    with ft.autocast("cpu", dtype=ft.bfloat16):
        output, *_, gradient = both_passes(layer, ft.ones(5, 2, 1))
    assert (output.dtype, gradient.dtype) == (ft.bfloat16, ft.float32)


@pytest.mark.parametrize("kind", ["LSTMCell", "GRUCell"])
def test_a_gated_cell_keeps_its_state_in_float32_under_autocast(kind):
    cell, x = getattr(nn, kind)(2, 5), ft.randn(3, 2)
    with ft.autocast("cpu", dtype=ft.bfloat16):
        states = cell(x, cell(x))
    for got, expected in zip(states, cell(x, cell(x)), strict=True):
        assert got.dtype is ft.float32
        assert_close(got, expected, 4 * ft.finfo(ft.bfloat16).eps)


def test_float16_follows_float32():
    layer, x = nn.LSTM(2, 5).half(), ft.randn(9, 3, 2).half()
    narrow = [result.clone() for result in both_passes(layer, x)]
    for got, expected in zip(narrow, both_passes(layer.float(), x.float()), strict=True):
        assert got.dtype is ft.float16
        assert_close(got.float(), expected, 4 * ft.finfo(ft.float16).eps)


def test_a_nan_stays_in_its_sequence_and_an_empty_batch_has_zero_gradients():
    layer, x = nn.LSTM(2, 5), ft.randn(4, 3, 2)
    x[2, 1, 0] = np.nan
    spoilt = layer(x)[0].isnan().all(2)
    assert spoilt.tolist() == [[step >= 2 and row == 1 for row in range(3)] for step in range(4)]
    output, _, _, *gradients = both_passes(layer, x[:, :0])
    assert output.shape == (4, 0, 5)
    assert not any(gradient.any() for gradient in gradients)


def test_a_sequence_without_steps_is_refused():
    with pytest.raises(ValueError, match="gru: a sequence needs at least one step"):
        nn.GRU(2, 4)(ft.ones(0, 3, 2))


def test_a_compiled_layer_gives_the_same():
    layer, x = nn.LSTM(16, 40, 2, batch_first=True), ft.randn(8, 30, 16)
    for got, expected in zip(both_passes(ft.compile(layer), x), both_passes(layer, x), strict=True):
        assert_close(got, expected)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("weight_hh_l0", (16, 4), r"recurrent weight has shape \(16, 4\), not \(16, 3\)"),
        ("bias_hh_l0", (1,), r"recurrent bias has shape \(1,\), not \(16,\)"),
        ("weight_hr_l0", (3, 5), r"projection has shape \(3, 5\), not \(3, 4\)"),
        ("weight_hr_l0", (), r"hidden state has shape \(2, 3\), not \(2, 4\)"),
    ],
)
def test_a_weight_of_the_wrong_shape_is_named(name, shape, message):
    layer = nn.LSTM(2, 4, proj_size=3)
    setattr(layer, name, nn.Parameter(ft.ones(shape)))
    with pytest.raises(ValueError, match=message):
        layer(ft.ones(5, 2, 2))


@pytest.mark.parametrize(
    ("counts", "message"),
    [([1, 2], "must not grow"), ([3, 0], "positive"), ([2, 2], "add up to 4")],
)
def test_batch_sizes_must_describe_the_rows(counts, message):
    with pytest.raises(ValueError, match=message):
        nn.GRU(2, 4)(rnn.PackedSequence(ft.ones(3, 2), ft.tensor(counts)))
