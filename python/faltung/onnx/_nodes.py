"""The nodes of a loaded graph, as data and as steps that are ready to run."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict

from faltung.onnx._operators import OPERATORS, Role
from faltung.onnx._operators.table import Operator


class ImportedNode(TypedDict):
    """Plain data, which `faltung.save` writes as it is. An empty name is a value left out."""

    op: str
    name: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    # Whether the module's `training` decides what it does.
    follows_mode: bool
    # The attributes that are graphs, and the values from outside that those use, weights apart.
    bodies: NotRequired[dict[str, "Body"]]
    captured: NotRequired[list[str]]


class Body(TypedDict):
    """A branch, or what a loop repeats. Its names occur nowhere else in the model."""

    inputs: list[str]
    outputs: list[str]
    nodes: list[ImportedNode]


def operands(node: ImportedNode) -> list[str]:
    return [*node["inputs"], *node.get("captured", ())]


def with_nested(nodes: Sequence[ImportedNode]) -> Iterator[ImportedNode]:
    for node in nodes:
        yield node
        for body in node.get("bodies", {}).values():
            yield from with_nested(body["nodes"])


@dataclass(frozen=True, slots=True)
class Step:
    """A node, with what each pass would otherwise work out again.

    The nodes of a large graph do not fit the cache, so a usual pass does not read `node`.
    """

    node: ImportedNode
    op: str
    operator: Operator
    attributes: dict[str, Any]
    inputs: tuple[str, ...]
    # One for each input.
    roles: tuple[Role, ...]
    # Up to the last that is used.
    outputs: tuple[str, ...]
    # The values that nothing needs after it, so that inference holds only the live activations.
    last_reads: tuple[str, ...]
    bodies: Mapping[str, list["Step"]]


# Shared, so that it stays in the cache. Nothing writes to it.
_NOTHING: dict[str, Any] = {}


def schedule(nodes: Sequence[ImportedNode], outputs: Sequence[str]) -> list[Step]:
    steps, read_later = [], set(outputs)
    for node in reversed(nodes):
        operator, reads = OPERATORS[node["op"]], set(operands(node))
        bodies = node.get("bodies", {}).items()
        needed = max((n for n, name in enumerate(node["outputs"], 1) if name), default=0)
        step = Step(
            node,
            sys.intern(node["op"]),
            operator,
            node["attributes"] or _NOTHING,
            inputs=_interned(node["inputs"]),
            roles=tuple(map(operator.role, range(len(node["inputs"])))),
            outputs=_interned(node["outputs"][:needed]),
            last_reads=_interned(reads - read_later),
            bodies={name: schedule(b["nodes"], b["outputs"]) for name, b in bodies} or _NOTHING,
        )
        steps.append(step)
        read_later |= reads
    return steps[::-1]


def _interned(names: Iterable[str]) -> tuple[str, ...]:
    """Dictionaries then find these long names by identity."""
    return tuple(map(sys.intern, names))
