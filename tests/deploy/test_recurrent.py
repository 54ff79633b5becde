"""Recurrent layers in frozen files, in ONNX and in streams."""

import re
import sys
from functools import partial

import pytest

import faltung as ft
from deploy.test_stream import offline, streamed
from faltung import _native, nn
from faltung._capture.record import record
from support import assert_close, assert_equal
from support.deploy import Forward
from support.recorded import assert_same, eager, frozen_file, onnx_file

LAYERS = {
    "tanh": lambda **settings: nn.RNN(3, 5, **settings),
    "relu": lambda **settings: nn.RNN(3, 5, 2, "relu", bias=False, **settings),
    "gru": lambda **settings: nn.GRU(3, 5, 2, **settings),
    "lstm": lambda **settings: nn.LSTM(3, 70, **settings),
    "projected": lambda **settings: nn.LSTM(3, 5, 2, proj_size=4, **settings),
}
each_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)


def from_the_first_frame(model, x):
    """Its first states are no zeros, and follow the input."""
    layer, level = model.layer, x[:1].mean(2, keepdim=True)
    sizes = layer.proj_size or layer.hidden_size, layer.hidden_size
    hidden, cell = (level.expand(2 * layer.num_layers, -1, size) for size in sizes)
    return layer(x, (hidden, -cell) if layer.mode == "LSTM" else hidden)


@each_layer
@pytest.mark.parametrize("kind", [frozen_file, partial(onnx_file, axes=[0, 1])], ids=["ft", "onnx"])
def test_a_file_takes_any_length_and_batch(make, kind):
    model = Forward(from_the_first_frame, layer=make(bidirectional=True))
    run = kind(model, ft.randn(4, 2, 3))
    for steps, batch in (4, 2), (1, 1), (33, 7):
        x = ft.randn(steps, batch, 3)
        assert_same(run(x), eager(model, x))


@pytest.mark.parametrize("cell", ["RNNCell", "GRUCell", "LSTMCell"])
@pytest.mark.parametrize("kind", [frozen_file, partial(onnx_file, axes=[0])], ids=["ft", "onnx"])
def test_a_file_of_a_cell_takes_any_batch(cell, kind):
    model = Forward(lambda m, x: m.cell(x.sin(), m.cell(x)), cell=getattr(nn, cell)(3, 5))
    x = ft.randn(7, 3)
    assert_same(kind(model, ft.randn(2, 3))(x), eager(model, x))


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("op", ["RNN", "GRU", "LSTM"])
def test_onnx_has_one_operator_for_each_layer(op, opset):
    exported = ft.onnx.export(
        getattr(nn, op)(3, 5, 2), ft.randn(4, 2, 3), opset_version=opset, dynamic_axes={}
    )
    kinds = [node.op_type for node in exported.model_proto.graph.node]
    assert (kinds.count(op), kinds.count("MatMul")) == (2, 0)


@each_layer
def test_an_exported_layer_loads_and_freezes_for_any_length(make, tmp_path):
    layer, example, x = make(bidirectional=True), ft.randn(4, 2, 3), ft.randn(9, 3, 3)
    ft.onnx.export(layer, example, tmp_path / "model.onnx", dynamic_axes={"input": [0, 1]})
    assert_same(frozen_file(ft.onnx.load(tmp_path / "model.onnx"), example)(x), eager(layer, x))


def test_a_frozen_layer_keeps_the_weights_that_it_found(device):
    layer, x = nn.LSTM(3, 5).to(device), ft.randn(3, 2, 3, device=device)
    frozen, expected = ft.freeze(layer, x[:2]), layer(x)[0]
    nn.init.zeros_(layer.weight_hh_l0)
    assert_close(frozen(x)[0], expected)


def test_weights_that_are_inputs_are_packed_for_each_call():
    def forward(given, weight):
        return _native.sweep("RNN_TANH", False, None, given, given[0], None, weight, None, None)

    run = frozen_file(forward, given := ft.randn(6, 2, 5), ft.randn(5, 5))
    for weight in ft.randn(2, 5, 5):
        assert_same(run(given, weight), forward(given, weight))


def test_a_damaged_sweep_is_an_ordinary_error():
    x = ft.randn(4, 2, 3)
    graph = record(nn.LSTM(3, 5, proj_size=4), [x], "freeze")

    def run(text):
        return _native.Frozen(text, [*graph.constants.items()], x.device).run([x])

    for other in "gru", "rnn_tanh", "peephole":
        with pytest.raises(ValueError, match="damaged"):
            run(graph.text.replace('"lstm"', f'"{other}"'))
    # Each input of the sweep in turn becomes the model's own input.
    inputs = re.search(r'"op":"sweep".*?"inputs":\[(.*?)\]', graph.text)[1]
    for place in range(6):
        wrong = ",".join("0" if n == place else x for n, x in enumerate(inputs.split(",")))
        with pytest.raises(ValueError, match="damaged"):
            run(graph.text.replace(inputs, wrong))


def around_a_layer(model, x):
    return model.head(model.layer(model.conv(x).transpose(1, 2))[0]).transpose(1, 2)


@each_layer
def test_a_stream_carries_the_states_and_each_signal_starts_afresh(make):
    layer = make(batch_first=True)
    head = nn.Linear(layer.proj_size or layer.hidden_size, 2)
    model = Forward(around_a_layer, conv=nn.Conv1d(1, 3, 4, 2), layer=layer, head=head)
    stream = ft.stream(model, ft.zeros(1, 1, 16))
    assert (stream.receptive_field, stream.delay) == (sys.maxsize, 3)
    assert repr(stream) == "<stream with receptive field unlimited and delay 3>"
    for batch in 1, 1, 3:
        x = ft.randn(batch, 1, 101)
        assert_close(chunked := streamed(stream, x, [1, 7, 0, 30]), offline(model, x))
    stream(x)
    stream.reset()
    assert_equal(streamed(stream, x, [1, 7, 0, 30]), chunked)


def test_a_layer_whose_time_comes_first_streams_along_that():
    model, x = Forward(lambda m, x: m.layer(x)[0], layer=nn.GRU(3, 5)), ft.randn(20, 2, 3)
    assert_close(streamed(ft.stream(model, x, dim=0), x, [3], 0), offline(model, x))
    with pytest.raises(NotImplementedError, match=r"gru must run along .* see dim="):
        ft.stream(model, x, dim=1)


@pytest.mark.parametrize(
    ("bidirectional", "result", "cause"),
    [(True, 0, "a bidirectional gru"), (False, 1, "the last state of gru")],
)
def test_what_needs_the_end_of_the_signal_does_not_stream(bidirectional, result, cause):
    layer = nn.GRU(3, 5, batch_first=True, bidirectional=bidirectional)
    with pytest.raises(NotImplementedError, match=f"{cause} needs the whole signal"):
        ft.stream(Forward(lambda m, x: m.layer(x)[result], layer=layer), ft.zeros(1, 8, 3))
