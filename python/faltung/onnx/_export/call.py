"""What the translation of one recorded op has to go on."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from faltung import _native
from faltung.onnx._export.builder import Builder, Size, Value
from faltung.onnx._export.formulas import computed


@dataclass
class RecordedNode:
    """An op, the values that it reads, and the shape and dtype of its result for the example."""

    op: str
    inputs: list[int | None]
    shape: list[int]
    dtype: str
    attrs: dict[str, Any]

    @classmethod
    def from_json(cls, form: dict[str, Any]) -> "RecordedNode":
        return cls(form["op"], form["inputs"], form["shape"], form["dtype"], form)


@dataclass
class Translation:
    """A recorded graph on its way to ONNX."""

    nodes: list[RecordedNode]
    builder: Builder
    only_batch_varies: bool
    # For each node so far, its value. A Python number stays one until its dtype is known.
    values: list[Any] = field(default_factory=list)
    # All results of the ops that have several, by settings and inputs.
    shared: dict[tuple[Any, ...], list[Value]] = field(default_factory=dict)
    # Sizes that must be 1 when the graph runs, each with the reason.
    checks: list[tuple[Value, str]] = field(default_factory=list)

    def size(self, formula: Any) -> Any:
        return _evaluated(formula, lambda value, axis: self.values[value].size(axis))

    def example(self, formula: Any) -> Any:
        """What a size is for the example's inputs."""
        return _evaluated(formula, lambda value, axis: self.nodes[value].shape[axis])

    def require(self, formula: Any, reason: str) -> None:
        if isinstance(holds := self.size(formula), Value):
            self.checks.append((holds, reason))


def _evaluated(formula: Any, measure: Callable[[int, int], Size]) -> Any:
    if not isinstance(formula, dict):
        return float(formula) if isinstance(formula, str) else formula
    ((name, parts),) = formula.items()
    if name == "dim":
        return measure(*parts)
    operands = [_evaluated(part, measure) for part in parts]
    if any(isinstance(operand, Value) for operand in operands):
        return computed(name, operands)
    return _native.size_arithmetic(name, operands)


@dataclass
class Call:
    """A node, whose settings read as attributes."""

    translation: Translation
    node: RecordedNode

    def __getattr__(self, name: str) -> Any:
        return self.node.attrs[name]

    @property
    def builder(self) -> Builder:
        return self.translation.builder

    def size(self, formula: Any) -> Any:
        return self.translation.size(formula)

    def each(self, formulas: list[Any]) -> list[Size]:
        return list(map(self.size, formulas))

    def dim(self, axis: int) -> Any:
        """The formula for the size of the first input along an axis."""
        source = self.node.inputs[0]
        assert source is not None
        return {"dim": [source, axis % len(self.translation.nodes[source].shape)]}

    def fixed(self, formula: Any) -> int:
        """A size that ONNX takes only as a number."""
        example: int = self.translation.example(formula)
        if isinstance(self.size(formula), Value):
            reason = f"ONNX needs fixed sizes for this {self.node.op}"
            if not self.translation.only_batch_varies:
                raise NotImplementedError(f"{reason}, so its axis cannot be dynamic")
            self.translation.require({"eq": [formula, example]}, reason)
        return example

    def number(self, value: Any) -> Any:
        """A Python number, or a scalar of the graph if it follows a size."""
        size = self.size(value)
        return self.builder.scalar(size) if isinstance(size, Value) else size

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
