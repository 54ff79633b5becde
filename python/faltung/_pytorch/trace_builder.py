"""A trace while it is being written, and how the traces of several inputs become one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from faltung._core import callers
from faltung._core.tensor import Tensor
from faltung._pytorch.steps import Template, leaves, numbers_in
from faltung._pytorch.table import METHOD
from faltung._pytorch.traces import FIRST_INPUT, Trace, TraceNode, reads_of

# The template `{"value": number}`.
Reference = dict[str, int]

# The starts of the names of ops that have no effect.
_QUERIES = (
    *("size.", "member", "count", "dtype", "operator.getitem"),
    *(METHOD + name for name in ("size", "ndim", "numel")),
)


class TraceBuilder:
    def __init__(self, inputs: int, allows_keys: bool) -> None:
        self._allows_keys, self.has_keys = allows_keys, False
        self.first = [{"value": number} for number in range(FIRST_INPUT + inputs)]
        self.nodes: list[TraceNode] = []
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
        number = len(self.first) + len(self.nodes)
        self.nodes.append(
            TraceNode(number=number, op=op, args=[*args], kwargs=kwargs or {}, no_grad=no_grad)
        )
        return {"value": number}

    def query(self, op: str, *args: Template) -> Reference:
        """A node that always gives the same, so it is added only once."""
        if (key := repr((op, args))) not in self._queries:
            self._queries[key] = self.add(op, args)
        return self._queries[key]

    def expect(self, reference: Reference, value: Any, action: str) -> None:
        """Limits the trace to inputs that give this value. `action` says who needs that."""
        if reference["value"] not in self._expected:
            self._expected.add(reference["value"])
            # It ends up in saved models, which must not name their author's folders.
            place = Path(callers.place()).name
            self.add("expect", [reference, value, f"{action} at {place}"])

    def may_hash(self) -> bool:
        """Code that is ready for PyTorch's symbolic sizes, like einops, can do without a cache."""
        self.has_keys = True
        return self._allows_keys

    def refuse(self, problem: str) -> None:
        self.problems.setdefault(problem, callers.place())


def merge_branch(trace: Trace, other: Trace) -> bool:
    """Adds what `other` does from the first condition on that it meets otherwise.

    False if the two part anywhere else, which no condition would tell.
    """
    for position, (node, its) in enumerate(zip(trace["nodes"], other["nodes"], strict=False)):
        if node["op"] == its["op"] == "expect" and node["args"][0] == its["args"][0]:
            if node["args"][1] != its["args"][1]:
                rest = Trace(nodes=other["nodes"][position:], result=other["result"])
                return node.setdefault("otherwise", rest) is rest or merge_branch(
                    node["otherwise"], rest
                )
        elif not is_same(node, its):
            return False
    return len(trace["nodes"]) == len(other["nodes"]) and is_same(trace["result"], other["result"])


def pruned(trace: Trace) -> Trace:
    """Without the queries that nothing needs."""
    needed, kept = set(numbers_in(trace["result"])), []
    for node in reversed(trace["nodes"]):
        if node["number"] in needed or not node["op"].startswith(_QUERIES):
            kept.append(node := node.copy())
            if "otherwise" in node:
                node["otherwise"] = pruned(node["otherwise"])
            needed.update(reads_of(node))
    return Trace(nodes=kept[::-1], result=trace["result"])


def is_same(first: Any, second: Any) -> bool:
    """For nestings of plain data, arrays and faltung's tensors."""

    def key(leaf: Any) -> Any:
        array = leaf.double().numpy() if isinstance(leaf, Tensor) else leaf
        return (array.shape, array.tobytes()) if isinstance(array, np.ndarray) else repr(leaf)

    return list(map(key, leaves(first))) == list(map(key, leaves(second)))
