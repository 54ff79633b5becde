"""Evaluates expressions, and prints what came of them as JSON."""

import json

import torch
from prelude import draw, initialise


def describe(value):
    if isinstance(value, torch.Tensor):
        kind = f"{value.dtype} {tuple(value.shape)} requires_grad={value.requires_grad}"
        return {"kind": kind, "values": value.detach().double().flatten().tolist()}
    return {"kind": repr(value), "values": []}


def layer(name, *args, **kwargs):
    return initialise(getattr(torch.nn, name)(*args, **kwargs))


def flat(*nest):
    for part in nest:
        yield from flat(*part) if isinstance(part, tuple | list) else [part]


def outcome(expression, names):
    results = eval(f"[{expression}]", {"torch": torch, "F": torch.nn.functional, **names})
    outputs = [y for y in results if isinstance(y, torch.Tensor) and y.requires_grad]
    if outputs:
        loss = sum((y.flatten() * torch.arange(1, 1 + y.numel()).cos()).sum() for y in outputs)
        leaves = [names[name] for name in "xyvs"]
        results += torch.autograd.grad(loss, leaves, materialize_grads=True)
    return [describe(value) for value in results]


def report(expressions):
    values = {"x": draw(2, 3, 4), "y": draw(3, 4), "v": draw(40), "s": draw()}
    outcomes = {}
    for expression in expressions:
        names = {name: value.clone().requires_grad_() for name, value in values.items()}
        names["i"] = torch.tensor([[2, 0, 1, 1], [0, 2, 2, 1], [1, 1, 0, 2]])
        names["u"] = torch.tensor([[0, 7, 200, 255]], dtype=torch.uint8)
        names["m"] = values["y"] > 0
        names["c"] = values["x"].clone()
        names |= {"layer": layer, "rnn": torch.nn.utils.rnn, "flat": flat}
        try:
            outcomes[expression] = outcome(expression, names)
        except Exception as error:
            outcomes[expression] = [{"kind": f"{torch.__name__} raised {error!r}", "values": []}]
    print(json.dumps(outcomes))
