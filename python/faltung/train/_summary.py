"""A table of a model's layers."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from faltung import _native, _ops
from faltung._core.nests import tensors_in
from faltung._core.tensor import Tensor
from faltung._ops.random import get_rng_state, set_rng_state
from faltung.nn._module import Module
from faltung.nn._module.hooks import Hook, Hooks
from faltung.train._evaluate import device_of, evaluating

_Input = Sequence[int] | Tensor


@dataclass(frozen=True)
class LayerSummary:
    """One call of a layer.

    Attributes:
        name: the layer's dotted path.
        kind: the name of its class.
        output_shapes: the shape of each tensor that it returned.
        parameters: the elements of those parameters that no earlier call has used.
        multiply_adds: the work of a convolution or a linear layer, and otherwise 0.
    """

    name: str
    kind: str
    output_shapes: list[tuple[int, ...]]
    parameters: int
    multiply_adds: int


@dataclass(frozen=True)
class Summary:
    """What `summary` found. `str` gives the table.

    Attributes:
        layers: a row for each call of a layer.
        parameters: the number of elements of all parameters.
        trainable_parameters: the number of those that require a gradient.
        multiply_adds: the sum over the rows.
    """

    layers: list[LayerSummary] = field(repr=False)
    parameters: int
    trainable_parameters: int
    multiply_adds: int

    def __str__(self) -> str:
        heading = ("Layer", "Type", "Output", "Parameters", "Multiply-adds")
        body = [
            (
                layer.name or "(model)",
                layer.kind,
                " ".join(map(str, layer.output_shapes)),
                *(f"{n:,}" if n else "" for n in (layer.parameters, layer.multiply_adds)),
            )
            for layer in self.layers
        ]
        totals = [("Total", "", "", f"{self.parameters:,}", f"{self.multiply_adds:,}")]
        if self.trainable_parameters != self.parameters:
            totals.append(("Trainable", "", "", f"{self.trainable_parameters:,}", ""))
        widths = [max(map(len, column)) for column in zip(heading, *body, *totals, strict=True)]
        rule = tuple("-" * width for width in widths)
        return "\n".join(
            "  ".join(map("{:{}{}}".format, row, "<<<>>", widths)).rstrip()
            for row in (heading, rule, *body, rule, *totals)
        )


def summary(model: Module, input_shape: _Input | Sequence[_Input]) -> Summary:
    """Prints each layer's output shape, parameters and multiply-adds, and returns them.

    `input_shape` includes the batch, and a model of several inputs takes a list of them. The model
    runs once, on zeros or on a tensor given in place of a shape, and is left as it was. Operations
    are those of convolution and linear layers.
    """
    layers: list[LayerSummary] = []
    counted: set[Tensor] = set()
    calls_before: list[int] = []

    def leave(name: str, module: Module, args: tuple[Any, ...], output: Any) -> None:
        is_leaf = calls_before.pop() == len(layers)
        own = set(module.parameters(recurse=is_leaf)) - counted
        counted.update(own)
        count = getattr(module, "_multiply_adds", None)
        if is_leaf or own:
            operations = count(args[0], output) if count and args else 0
            shapes = [tensor._shape for tensor in tensors_in(output)]
            size = sum(p.numel() for p in own)
            layers.append(LayerSummary(name, type(module).__name__, shapes, size, operations))

    enter = Hook("forward_pre", lambda *_: calls_before.append(len(layers)))
    with ExitStack() as undo, evaluating(model):
        undo.callback(set_rng_state, get_rng_state())
        for name, module in model.named_modules():
            # The base's method, since a module that is never called may refuse hooks.
            for hook in enter, Hook("forward", partial(leave, name)):
                undo.enter_context(Hooks._add_hook(module, hook, prepend=False))
        model(*_inputs(model, input_shape))

    result = Summary(
        layers,
        sum(p.numel() for p in model.parameters()),
        sum(p.numel() for p in model.parameters() if p.requires_grad),
        sum(layer.multiply_adds for layer in layers),
    )
    print(result)
    return result


def _inputs(model: Module, given: Any) -> list[Tensor]:
    if isinstance(given, Tensor) or not (given and isinstance(given[0], Sequence | Tensor)):
        given = [given]
    floats = (p.dtype for p in model.parameters() if p.dtype.is_floating_point)
    dtype, device = next(floats, _native.float32), device_of(model)
    return [
        item.to(device)
        if isinstance(item, Tensor)
        else _ops.zeros(item, dtype=dtype, device=device)
        for item in given
    ]
