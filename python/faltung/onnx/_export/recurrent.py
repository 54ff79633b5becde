"""A sweep of a recurrent layer, as ONNX's LSTM, GRU or RNN."""

from typing import Any

import numpy as np

from faltung.onnx._export.builder import Value
from faltung.onnx._export.call import Call, rule

# For each cell: the operator, its attributes, and which of our gates it takes in each place.
_OPERATORS: dict[str, tuple[str, dict[str, Any], list[int]]] = {
    "rnn_tanh": ("RNN", {"activations": ["Tanh"]}, [0]),
    "rnn_relu": ("RNN", {"activations": ["Relu"]}, [0]),
    "gru": ("GRU", {"linear_before_reset": 1}, [1, 0, 2]),
    "lstm": ("LSTM", {}, [0, 3, 1, 2]),
}


@rule
def sweep(call: Call, _given: Value, *operands: Any) -> Value:
    """Each result is a node of its own, but one operator gives them all."""
    key, known = (call.cell, call.reverse, *call.node.inputs), call.translation.shared
    if key not in known:
        known[key] = _results(call, *operands)
    result: int = call.node.attrs.get("result", 0)
    return known[key][result]


def _results(
    call: Call,
    hidden: Value,
    cell: Value | None,
    weight_hh: Value,
    bias_hh: Value | None,
    weight_hr: Value | None,
) -> list[Value]:
    x, weight_ih, bias_ih = _linear_operands(call)
    if weight_hr is None:
        return _operator(call, x, [weight_ih, weight_hh], [bias_ih, bias_hh], [hidden, cell])
    # ONNX has no projection. It becomes a factor of the recurrent weight and of the results, and
    # the first hidden state, which is projected already, enters as more features of the first step.
    before, after = (x.size(0) - 1, 0) if call.reverse else (0, x.size(0) - 1)
    first = hidden.then("Unsqueeze", [0]).then("Pad", [before, 0, 0, after, 0, 0])
    features = call.builder.op("Concat", x, first.shaped([*x.shape[:2], hidden.shape[1]]), axis=2)
    weights = [weight_ih.then("Concat", weight_hh, axis=1), weight_hh.then("MatMul", weight_hr)]
    *results, cell = _operator(call, features, weights, [bias_ih, bias_hh], [None, cell])
    return [*(result.then("MatMul", weight_hr.then("Transpose")) for result in results), cell]


def _linear_operands(call: Call) -> list[Any]:
    """Those of the product that gave the gates, which ONNX's operators do themselves."""
    translation, source = call.translation, call.node.inputs[0]
    if source is None or translation.nodes[source].op != "linear":
        raise NotImplementedError(f"the gates of {call.cell} must come from a linear layer")
    inputs = translation.nodes[source].inputs
    return [None if index is None else translation.values[index] for index in inputs]


def _operator(
    call: Call,
    x: Value,
    weights: list[Value],
    biases: list[Value | None],
    states: list[Value | None],
) -> list[Value]:
    """The output and the last states, without an axis for the direction."""
    builder, (op, attributes, order) = call.builder, _OPERATORS[call.cell]
    rows = call.fixed(call.dim(-1))
    places = np.arange(rows).reshape(len(order), -1)[order].ravel()
    reordered = builder.literal(places[None], "int64")
    given = [x.like(np.zeros(rows)) if bias is None else bias for bias in biases]
    inputs = [
        *(weight.then("Gather", reordered) for weight in weights),
        builder.op("Concat", *(bias.then("Gather", reordered) for bias in given), axis=1),
        None,
        *(state and state.then("Unsqueeze", [0]) for state in states),
    ]
    units, direction = rows // len(order), "reverse" if call.reverse else "forward"
    count = 3 if op == "LSTM" else 2
    output = x.then(op, *inputs, count=count, hidden_size=units, direction=direction, **attributes)
    (steps, batch, _), names = x.shape, builder.nodes[-1].output[1:]
    last_states = [Value(builder, name, x.dtype, [1, batch, units]) for name in names]
    output = output.shaped([steps, 1, batch, units]).then("Squeeze", [1])
    return [output, *(state.then("Squeeze", [0]) for state in last_states)]
