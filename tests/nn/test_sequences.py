"""Recurrent layers, packed sequences and the CTC loss."""

import itertools

import numpy as np
import pytest

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from faltung.nn.utils import rnn
from support import assert_close, check_op, sample


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def lstm(given, fed_back, _, cell):
    enter, keep, new, leave = np.split(given + fed_back, 4, -1)
    cell = sigmoid(keep) * cell + sigmoid(enter) * np.tanh(new)
    return sigmoid(leave) * np.tanh(cell), cell


def gru(given, fed_back, hidden, _):
    reset, update = np.split(sigmoid(given + fed_back)[:, :4], 2, -1)
    return update * hidden + (1 - update) * np.tanh(given[:, 4:] + reset * fed_back[:, 4:]), None


def plain(given, fed_back, *_):
    return np.tanh(given + fed_back), None


@pytest.mark.parametrize(
    ("kind", "rows", "step"), [(nn.LSTM, 8, lstm), (nn.GRU, 6, gru), (nn.RNN, 2, plain)]
)
def test_a_layer_follows_its_recurrence(kind, rows, step, device):
    def ours(x, weight_ih, weight_hh):
        layer = kind(3, 2, bias=False)
        del layer.weight_ih_l0, layer.weight_hh_l0
        layer.weight_ih_l0, layer.weight_hh_l0 = weight_ih, weight_hh
        return layer(x)[0]

    def expected(x, weight_ih, weight_hh):
        hidden, cell, outputs = np.zeros((2, 2)), 0, []
        for frame in x:
            hidden, cell = step(frame @ weight_ih.T, hidden @ weight_hh.T, hidden, cell)
            outputs.append(hidden)
        return np.stack(outputs)

    check_op(ours, expected, sample(4, 2, 3), sample(rows, 3), sample(rows, 2), device=device)


def test_a_packed_batch_gives_what_each_sequence_gives_alone(device):
    layer = nn.GRU(3, 4, 2, bidirectional=True).to(device)
    sequences = [ft.randn(length, 3, device=device) for length in (2, 5, 1, 5)]
    outputs, states = layer(rnn.pack_sequence(sequences, enforce_sorted=False))
    for x, y, state in zip(sequences, rnn.unpack_sequence(outputs), states.unbind(1), strict=True):
        assert_close(y, layer(x)[0])
        assert_close(state, layer(x)[1])


def test_a_packed_batch_moves_with_its_order(device):
    packed = rnn.pack_sequence([ft.ones(1), ft.zeros(2)], enforce_sorted=False).to(device).cpu()
    assert [x.tolist() for x in packed] == [[0, 1, 0], [2, 1], [1, 0], [1, 0]]
    assert {x.device.type for x in packed} == {"cpu"}


def test_the_weights_are_listed_by_layer_and_direction():
    layer = nn.LSTM(3, 4, 2, bias=False, bidirectional=True, proj_size=2)
    own = [*map(id, layer.parameters())]
    assert [[*map(id, unit)] for unit in layer.all_weights] == [
        own[i : i + 3] for i in (0, 3, 6, 9)
    ]


def test_a_state_of_the_wrong_shape_is_not_broadcast():
    with pytest.raises(ValueError, match=r"states of the shapes \[\(1, 2, 4\)\]"):
        nn.GRU(3, 4)(ft.ones(5, 2, 3), ft.ones(1, 1, 4))


@pytest.mark.parametrize("target", [[], [1], [2, 2], [1, 2, 1]])
def test_the_ctc_loss_sums_over_all_paths_that_spell_the_target(target, device):
    def ours(x):
        labels = ft.tensor(target, dtype=ft.int64)
        return F.ctc_loss(x.log_softmax(1), labels, [4], [len(target)], reduction="sum")

    def expected(x):
        chances, total = np.exp(x) / np.exp(x).sum(1, keepdims=True), 0
        for path in itertools.product(range(3), repeat=4):
            if [label for label, _ in itertools.groupby(path) if label] == target:
                total += chances[range(4), path].prod()
        return -np.log(total)

    check_op(ours, expected, sample(4, 3), device=device, order=2)


def test_ctc_treats_each_sample_of_a_ragged_batch_as_if_alone(isa):
    frames, lengths, targets = [50, 31, 0, 1, 44], [20, 9, 0, 1, 0], ft.randint(1, 4, (5, 20))
    x = ft.randn(50, 5, 4).log_softmax(2).requires_grad_()
    losses = F.ctc_loss(x, targets, frames, lengths, reduction="none")
    (grad,) = ft.autograd.grad(losses.sum(), [x])
    for n, (count, length) in enumerate(zip(frames, lengths, strict=True)):
        alone = F.ctc_loss(x[:count, n], targets[n, :length], [count], [length], reduction="sum")
        assert_close(losses[n], alone)
        # A recorded gradient comes from ordinary ops, and not from the kernel.
        (recorded,) = ft.autograd.grad(alone, [x], create_graph=True)
        assert_close(grad[:, n], recorded[:, n])


def test_ctc_lets_the_lengths_change_before_the_backward_pass():
    x, frames = ft.randn(6, 1, 3).log_softmax(2).requires_grad_(), ft.tensor([6])
    losses = [F.ctc_loss(x, ft.tensor([[1, 2]]), each, [2]) for each in (frames, [6])]
    frames.fill_(3)
    assert_close(*(ft.autograd.grad(loss, [x])[0] for loss in losses))


def test_ctc_keeps_the_digits_of_its_gradient_over_many_frames():
    scores, targets = ft.randn(200, 1, 15).log_softmax(2), ft.randint(1, 15, (1, 30))
    narrow, wide = (scores.clone().to(d).requires_grad_() for d in (ft.float32, ft.float64))
    for x in narrow, wide:
        F.ctc_loss(x, targets, [200], [30], reduction="sum").backward()
    assert_close(narrow.grad, wide.grad, 1e-6)
