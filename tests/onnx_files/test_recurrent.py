"""RNN, GRU and LSTM with the options that ONNX's own cases leave out."""

import numpy as np
import pytest
from onnx.helper import make_node as node

import faltung as ft
from faltung import nn
from onnx_files.onnx_support import assert_as_in_runtime, noise, run_in_runtime, save
from support import assert_close

GATES, SIZE = {"RNN": 1, "GRU": 3, "LSTM": 4}, 3
KINDS = [
    ("RNN", {}),
    ("RNN", {"activations": ["Relu"]}),
    ("RNN", {"activations": ["LeakyRelu"], "activation_alpha": [0.3], "clip": 0.8}),
    ("GRU", {}),
    ("GRU", {"linear_before_reset": 1}),
    ("GRU", {"linear_before_reset": 1, "clip": 0.5}),
    ("GRU", {"activations": ["Sigmoid", "Softsign"]}),
    ("LSTM", {}),
    ("LSTM", {"clip": 0.4}),
    ("LSTM", {"input_forget": 1}),
    ("LSTM", {"peepholes": True}),
    (
        "LSTM",
        {
            "activations": ["HardSigmoid", "Tanh", "Elu"],
            "activation_alpha": [0.25, 0.7],
            "activation_beta": [0.4],
        },
    ),
]


def layer(path, op, x, lengths=None, direction="forward", peepholes=False, **attributes):
    """The file and its inputs, which are `x`, the lengths if there are any, and the states."""
    count, rows = 1 + (direction == "bidirectional"), GATES[op] * SIZE
    states = ["h", "c"] if op == "LSTM" else ["h"]
    weights = {
        "w": noise(count, rows, 4),
        "r": noise(count, rows, SIZE),
        "b": noise(count, 2 * rows),
    }
    weights |= {"p": noise(count, 3 * SIZE)} if peepholes else {}
    inputs = {"x": x} | ({} if lengths is None else {"n": np.int32(lengths)})
    inputs |= {name: noise(count, x.shape[1], SIZE, seed=ord(name)) for name in states}
    attributes = {k: v * count if isinstance(v, list) else v for k, v in attributes.items()}
    names = ["x", "w", "r", "b", "n" * ("n" in inputs), *states, *["p"] * peepholes]
    outputs = ["y", *(f"last_{name}" for name in states)]
    step = node(op, names, outputs, direction=direction, hidden_size=SIZE, **attributes)
    return save(path, [step], inputs, weights, outputs), *inputs.values()


@pytest.mark.parametrize(
    "lengths", [None, [5, 5, 5, 5], [2, 5, 1, 2], [3, 0, 4, 1], [0] * 4], ids=str
)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("op", "attributes"), KINDS, ids=str)
def test_as_in_the_runtime(tmp_path, op, attributes, direction, lengths):
    assert_as_in_runtime(
        *layer(tmp_path / "m", op, noise(5, 4, 4), lengths, direction, **attributes)
    )


@pytest.mark.parametrize("op", GATES)
def test_the_batch_may_come_first(tmp_path, op, device):
    path, *inputs = layer(tmp_path / "a", op, x := noise(3, 4, 4), None, "bidirectional")
    y, *last = run_in_runtime(path, *inputs)
    model = ft.onnx.load(layer(tmp_path / "b", op, x, None, "bidirectional", layout=1)[0])
    outputs = model.to(device)(*(ft.tensor(a.swapaxes(0, 1), device=device) for a in inputs))
    expected = [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in last)]
    for output, values in zip(outputs, expected, strict=True):
        assert_close(output, values)


@pytest.mark.parametrize(("op", "attributes"), KINDS, ids=str)
def test_frozen_for_other_batches_and_lengths(tmp_path, op, attributes):
    def made(steps, batch):
        return layer(
            tmp_path / "m", op, noise(steps, batch, 4), None, "bidirectional", **attributes
        )

    path, *example = made(3, 1)
    frozen = ft.freeze(ft.onnx.load(path), example)
    frozen.save(tmp_path / "frozen")
    for run, sizes in (ft.load(tmp_path / "frozen"), (3, 5)), (frozen, (6, 2)):
        inputs = made(*sizes)[1:]
        for output, expected in zip(run(*inputs), run_in_runtime(path, *inputs), strict=True):
            assert_close(output, expected)


@pytest.mark.parametrize("clip", [None, 1e9], ids=["plain", "with steps of its own"])
def test_an_lstm_has_the_gradients_of_the_layer(tmp_path, clip):
    path, x, lengths, *states = layer(tmp_path / "m", "LSTM", noise(5, 2, 4), [3, 5], clip=clip)
    model, twin = ft.onnx.load(path), nn.LSTM(4, SIZE)

    def as_in_pytorch(w, r, b):
        parts = w[0], r[0], *b[0].chunk(2)
        return [ft.cat([part.chunk(4)[gate] for gate in (0, 2, 3, 1)]) for part in parts]

    for parameter, values in zip(
        twin.parameters(), as_in_pytorch(model.w, model.r, model.b), strict=True
    ):
        parameter.data = values.detach()
    x, states = ft.tensor(x), tuple(map(ft.tensor, states))
    model(x, ft.tensor(lengths), *states)[0].square().sum().backward()
    packed = nn.utils.rnn.pack_padded_sequence(x, lengths.tolist(), enforce_sorted=False)
    twin(packed, states)[0].data.square().sum().backward()
    gradients = as_in_pytorch(model.w.grad, model.r.grad, model.b.grad)
    for gradient, parameter in zip(gradients, twin.parameters(), strict=True):
        assert_close(gradient, parameter.grad)


def test_bad_inputs_are_named(tmp_path):
    path, x, lengths, h = layer(tmp_path / "m", "GRU", noise(5, 2, 4), [5, 5])
    for inputs, message in [
        ((x, [6, 1], h), "2 lengths from 0 to 5"),
        ((x, [1], h), "2 lengths from 0 to 5"),
        ((x, lengths, h[:, :1]), r"initial_h must have shape \(1, 2, 3\)"),
        ((x[..., :3], lengths, h), r"W must have shape \(1, 9, 3\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            ft.onnx.load(path)(*map(ft.tensor, inputs))
    with pytest.raises(NotImplementedError, match=r"RNN \(activations=.*Affine"):
        ft.onnx.load(layer(tmp_path / "m", "RNN", x, activations=["Affine"])[0])
