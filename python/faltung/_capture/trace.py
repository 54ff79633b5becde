"""One recorded forward pass, with the sizes that it happened to have."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from faltung import _native
from faltung._capture.nesting import flatten
from faltung._core.sizes import OPERATORS, Formula, SizeWatch
from faltung._core.tensor import Tensor
from faltung._ops.interop import exported

Model: TypeAlias = Callable[..., Any]


@dataclass
class Node:
    """An op, the values that it reads, and the shape and dtype of its result for the example."""

    op: str
    inputs: list[int | None]
    shape: list[int]
    dtype: str
    attrs: dict[str, Any]

    @classmethod
    def from_json(cls, form: dict[str, Any]) -> "Node":
        return cls(form.pop("op"), form.pop("inputs"), form.pop("shape"), form.pop("dtype"), form)

    def to_json(self) -> dict[str, Any]:
        fields = {"op": self.op, "inputs": self.inputs, "shape": self.shape, "dtype": self.dtype}
        return fields | self.attrs


class Trace:
    """Runs `model` on `inputs`, which it may write to, and keeps what happened."""

    def __init__(self, feature: str, model: Model, inputs: Sequence[Tensor]) -> None:
        recorder = _native.Recorder(feature, inputs)
        watch = SizeWatch(recorder)
        with watch:
            result = recorder.run(lambda: model(*inputs))
        tensors: list[Tensor] = []
        self.nesting = flatten(feature, result, tensors)
        nodes, self.outputs, self.constants = recorder.finish(tensors)
        self.nodes = [Node.from_json(node) for node in json.loads(nodes)]
        self.formulas, self.guards = list(watch.formulas), dict(watch.guards)
        self.escapes = watch.escapes

    def evaluate(self, formula: Formula) -> int:
        if isinstance(formula, int):
            return formula
        name, a, b = formula
        if name == "dim":
            return int(self.nodes[a].shape[b])
        return int(OPERATORS[name](self.evaluate(a), self.evaluate(b)))

    def needed(self, values: Sequence[int]) -> list[int]:
        """These values and all that they are computed from, in order."""
        needed = set(values)
        for index in reversed(range(len(self.nodes))):
            if index in needed:
                needed.update(value for value in self.nodes[index].inputs if value is not None)
        return sorted(needed)

    def ran_like(self, other: "Trace") -> bool:
        """Whether both ran the same ops on the same weights, whatever their sizes and settings."""

        def outline(trace: Trace) -> list[Any]:
            ops = [(node.op, node.inputs, node.dtype, len(node.shape)) for node in trace.nodes]
            return [ops, trace.outputs, trace.nesting]

        if outline(self) != outline(other):
            return False
        nodes = (self.nodes[index] for index in self.needed(self.outputs))
        places = (int(node.attrs["name"]) for node in nodes if node.op == "constant")
        return all(_equal(self.constants[place], other.constants[place]) for place in places)


def place_in_memory(tensor: Tensor) -> tuple[Any, ...]:
    return tensor._storage_id, tensor.storage_offset(), tensor._shape, tensor._strides


def _equal(a: Tensor, b: Tensor) -> bool:
    return place_in_memory(a) == place_in_memory(b) or np.array_equal(
        exported(a), exported(b), equal_nan=True
    )


def dims(formula: Formula) -> Iterator[tuple[int, int]]:
    """The values and axes that a formula depends on."""
    if isinstance(formula, tuple):
        name, a, b = formula
        yield from [(a, b)] if name == "dim" else [*dims(a), *dims(b)]
