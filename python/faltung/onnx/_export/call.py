"""What the translation of one recorded op has to go on."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from faltung._capture.record import Graph
from faltung._capture.trace import Node
from faltung._core.sizes import OPERATORS
from faltung.onnx._export.builder import Builder, Size, Value


@dataclass
class Translation:
    """A recorded graph on its way to ONNX."""

    graph: Graph
    builder: Builder
    only_batch_varies: bool
    # For each node so far, its value. A Python number stays one until its dtype is known.
    values: list[Any] = field(default_factory=list)
    # Sizes that must be 1 when the graph runs, each with the reason.
    checks: list[tuple[Value, str]] = field(default_factory=list)

    def size(self, formula: Any) -> Size:
        if isinstance(formula, int):
            return formula
        ((name, (first, second)),) = formula.items()
        if name == "dim":
            value: Value = self.values[first]
            return value.size(second)
        a: Any = self.size(first)
        b: Any = self.size(second)
        if name == "eq" and Value in (type(a), type(b)):
            if (
                isinstance(a, Value)
                and a.axis_name
                and a.axis_name == getattr(b, "axis_name", None)
            ):
                return 1
            return self.builder.op("Equal", [a], [b]).to("int64")
        result: Any = OPERATORS[name](a, b)
        return result.to("int64") if isinstance(result, Value) else int(result)

    def example(self, formula: Any) -> int:
        """What a size is for the example's inputs."""
        if isinstance(formula, int):
            return formula
        ((name, (a, b)),) = formula.items()
        if name == "dim":
            return int(self.graph.nodes[a].shape[b])
        return int(OPERATORS[name](self.example(a), self.example(b)))

    def require(self, formula: Any, reason: str) -> None:
        if isinstance(holds := self.size(formula), Value):
            self.checks.append((holds, reason))


@dataclass
class Call:
    """A node, whose settings read as attributes."""

    translation: Translation
    node: Node

    def __getattr__(self, name: str) -> Any:
        return self.node.attrs[name]

    @property
    def builder(self) -> Builder:
        return self.translation.builder

    def size(self, formula: Any) -> Size:
        return self.translation.size(formula)

    def each(self, formulas: list[Any]) -> list[Size]:
        return list(map(self.size, formulas))

    def dim(self, axis: int) -> Any:
        """The formula for the size of the first input along an axis."""
        source = self.node.inputs[0]
        assert source is not None
        return {"dim": [source, axis % len(self.translation.graph.nodes[source].shape)]}

    def fixed(self, formula: Any) -> int:
        """A size that ONNX takes only as a number."""
        example = self.translation.example(formula)
        if isinstance(self.size(formula), Value):
            reason = f"ONNX needs fixed sizes for this {self.node.op}"
            if not self.translation.only_batch_varies:
                raise NotImplementedError(f"{reason}, so its axis cannot be dynamic")
            self.translation.require({"eq": [formula, example]}, reason)
        return example

    def number(self, value: Any) -> Any:
        """A Python number, or a scalar of the graph if it follows a size."""
        if isinstance(value, dict):
            size = self.size(value)
            return self.builder.scalar(size) if isinstance(size, Value) else size
        return float(value) if isinstance(value, str) else value

    def typed(self, operand: Any, dtype: str) -> Value:
        is_value = isinstance(operand, Value)
        value: Value = operand.to(dtype) if is_value else self.builder.literal(operand, dtype)
        return value


def product(sizes: list[Size]) -> Any:
    factors: list[Any] = sizes
    return math.prod(factors[1:], start=factors[0]) if factors else 1


# For each recorded op, a function of the call and its inputs.
RULES: dict[str, Callable[..., Any]] = {}


def rule(function: Callable[..., Any]) -> Callable[..., Any]:
    RULES[function.__name__.removesuffix("_")] = function
    return function
