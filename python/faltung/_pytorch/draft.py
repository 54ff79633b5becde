"""A recording while it is being written."""

from collections.abc import Sequence
from typing import Any

from faltung._core import callers
from faltung._pytorch.converted import FIRST_INPUT, Node
from faltung._pytorch.steps import Template, numbers_in

# The template `{"value": number}`. There is one for each value, so it can be renumbered in place.
Reference = dict[str, int]


class Draft:
    def __init__(self, inputs: int) -> None:
        self.first = [{"value": number} for number in range(FIRST_INPUT + inputs)]
        self._nodes: list[tuple[Node, Reference]] = []
        self._queries: dict[str, Reference] = {}
        self._expected: set[int] = set()
        # What cannot be converted, and where the model first does it.
        self.problems: dict[str, str] = {}
        self.is_open = True

    def add(
        self,
        op: str,
        args: Sequence[Template],
        kwargs: dict[str, Template] | None = None,
        no_grad: bool = False,
    ) -> Reference:
        reference = {"value": len(self.first) + len(self._nodes)}
        node = Node(op=op, args=list(args), kwargs=kwargs or {}, no_grad=no_grad)
        self._nodes.append((node, reference))
        return reference

    def query(self, op: str, *args: Template) -> Reference:
        """A node without effects, which is computed once, and only if it is used."""
        if (key := repr((op, args))) not in self._queries:
            self._queries[key] = self.add(op, args)
        return self._queries[key]

    def expect(self, reference: Reference, value: Any, deed: str) -> None:
        """Limits the recording to inputs that give this value. `deed` says who needs that."""
        if reference["value"] not in self._expected:
            self._expected.add(reference["value"])
            self.add("expect", [reference, value, f"{deed} at {callers.place()}"])

    def refuse(self, problem: str) -> None:
        self.problems.setdefault(problem, callers.place())

    def finished(self, result: Template) -> list[Node]:
        """The nodes that are needed. Their references, and those in `result`, are renumbered."""
        optional = {reference["value"] for reference in self._queries.values()}
        needed, kept = set(numbers_in(result)), []
        for node, reference in reversed(self._nodes):
            if reference["value"] in needed or reference["value"] not in optional:
                needed.update(numbers_in([*node["args"], *node["kwargs"].values()]))
                kept.append((node, reference))
        for number, (_, reference) in enumerate(reversed(kept), len(self.first)):
            reference["value"] = number
        return [node for node, _ in reversed(kept)]
