"""Explains the integers of a forward pass by the shapes of its values.

Sizes reach the ops as plain numbers. So the pass is recorded for several shapes, and a number that
changes gets a formula that gives it every time.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import reduce
from typing import Any

from faltung._capture.trace import Trace, dims
from faltung._core.sizes import Formula

# The settings in which a graph takes formulas.
_SIZES = {"sizes", "start", "stop", "index", "sides", "value", "kernel"}


class UnexplainedError(Exception):
    """The passes differ in a way that no formula covers."""


class Fit:
    """The settings of the first trace's nodes, with formulas that hold for all the traces."""

    def __init__(self, traces: Sequence[Trace]) -> None:
        self.traces, self.first = traces, traces[0]
        # What forward computed, by the numbers that it came to.
        self.computed: dict[tuple[int, ...], list[Formula]] = {}
        for formula in self.first.formulas:
            self.computed.setdefault(self._values(formula), []).append(formula)
        self.attrs: dict[int, dict[str, Any]] = {}
        self.used: list[Formula] = []
        self.guards = self._guards()
        wanted = [*self.first.outputs, *self._measured(list(self.guards))]
        while missing := [index for index in self.first.needed(wanted) if index not in self.attrs]:
            self.attrs |= {index: self._settings(index) for index in missing}
            wanted += self._measured(self.used)

    @staticmethod
    def _measured(formulas: Sequence[Formula]) -> list[int]:
        return [value for formula in formulas for value, _ in dims(formula)]

    def _values(self, formula: Formula) -> tuple[int, ...]:
        return tuple(trace.evaluate(formula) for trace in self.traces)

    def _guards(self) -> dict[Formula, str]:
        guards = dict(self.first.guards)
        # Such as `length // 1000`: it passed for a constant here, but is none.
        for values, formulas in self.computed.items():
            for formula in formulas if len(set(values)) == 1 else []:
                if isinstance(formula, tuple) and formula[0] in ("div", "mod"):
                    guards["eq", formula, values[0]] = "forward divides a size"
        for dim in self.unmoved():
            guards["eq", dim, self.first.evaluate(dim)] = "the example is small for the strides"
        return {guard: why for guard, why in guards.items() if not self._is_settled(guard)}

    def unmoved(self) -> list[Formula]:
        """Sizes that a stride kept the same in all traces, and that would pass for constants."""
        found: list[Formula] = []
        for index, node in enumerate(self.first.nodes):
            is_strided = node.op in ("conv", "max_pool", "avg_pool", "unfold")
            if is_strided and all(trace.nodes[index].attrs == node.attrs for trace in self.traces):
                own, sources = self._varying(index), self._varying(node.inputs[0] or 0)
                axes = [axis for source in sources for _, axis in dims(source)]
                found += [("dim", index, a) for a in axes if ("dim", index, a) not in own]
        return found

    def _is_settled(self, guard: Formula) -> bool:
        """Whether a guard is about sizes that weights decide, such as a number of channels."""
        nodes = self.first.nodes
        return all(
            nodes[value].op == "constant"
            or (nodes[value].op == "conv" and len(nodes[value].shape) - axis == self._rank(value))
            for value, axis in dims(guard)
        )

    def _rank(self, conv: int) -> int:
        """The dimensions of a convolution's result, from its channels on."""
        return len(self.first.nodes[conv].attrs["stride"]) + 1

    def _settings(self, index: int) -> dict[str, Any]:
        node = self.first.nodes[index]
        return {
            key: self._merge(
                index,
                [trace.nodes[index].attrs[key] for trace in self.traces],
                key in _SIZES or (key == "stride" and "kernel" in node.attrs),
            )
            for key in node.attrs
        }

    def _merge(self, index: int, seen: list[Any], is_size: bool) -> Any:
        if all(other == seen[0] for other in seen):
            return seen[0]
        if is_size and all(type(x) is list and len(x) == len(seen[0]) for x in seen):
            return [self._merge(index, list(items), True) for items in zip(*seen, strict=True)]
        if is_size and all(type(x) is int for x in seen):
            for formula in self._candidates(index, tuple(seen)):
                if self._values(formula) == tuple(seen):
                    self.used.append(formula)
                    return formula
        node = self.first.nodes[index]
        name = "a number in forward" if node.op == "number" else f"a setting of {node.op}"
        raise UnexplainedError(f"{name} changes with it in a way that is not followed")

    def _candidates(self, index: int, seen: tuple[int, ...]) -> Iterator[Formula]:
        """Formulas for a setting of a node, the likeliest first."""
        node = self.first.nodes[index]
        own = [value for value in node.inputs if value is not None]
        if node.op == "reshape":
            yield from self._products(own[0], seen[0])
        latest_first = reversed(self.computed.get(seen, []))
        for formula in sorted(latest_first, key=lambda f: any(v not in own for v, _ in dims(f))):
            if all(value < index for value, _ in dims(formula)):
                yield formula
        earlier = [*own, *reversed(range(index))]
        for value in earlier:
            yield from self._varying(value)
        for value in earlier:
            yield from self._products(value, seen[0])
        for value in earlier:
            for dim in self._varying(value):
                yield "add", dim, seen[0] - self.first.evaluate(dim)
                yield "sub", seen[0] + self.first.evaluate(dim), dim

    def _varying(self, value: int) -> list[Formula]:
        each = [("dim", value, axis) for axis in range(len(self.first.nodes[value].shape))]
        return [dim for dim in each if len(set(self._values(dim))) > 1]

    def _products(self, value: int, wanted: int) -> Iterator[Formula]:
        """Multiples of products of a value's sizes that come to `wanted` in the first trace."""
        varying = self._varying(value)
        for count in range(1, len(varying) + 1):
            for factors in itertools.combinations(varying, count):
                if size := math.prod(map(self.first.evaluate, factors)):
                    ratio = Fraction(wanted, size)
                    scaled = [*factors, ratio.numerator] if ratio.numerator != 1 else factors
                    product = reduce(lambda a, b: ("mul", a, b), scaled)
                    yield product if ratio.denominator == 1 else ("div", product, ratio.denominator)
