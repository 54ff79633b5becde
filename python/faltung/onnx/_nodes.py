"""The nodes of a loaded graph, as data and as steps that are ready to run."""

from collections.abc import Iterator, Sequence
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
    """A node, with what each pass would otherwise work out again."""

    node: ImportedNode
    operator: Operator
    # One for each input.
    roles: list[Role]
    # The values that nothing needs after it, so that inference holds only the live activations.
    last_reads: list[str]
    # How many outputs it must give, up to the last that is used.
    needed: int
    bodies: dict[str, list["Step"]]


def schedule(nodes: Sequence[ImportedNode], outputs: Sequence[str]) -> list[Step]:
    steps, read_later = [], set(outputs)
    for node in reversed(nodes):
        operator, reads = OPERATORS[node["op"]], set(operands(node))
        bodies = node.get("bodies", {}).items()
        step = Step(
            node,
            operator,
            roles=list(map(operator.role, range(len(node["inputs"])))),
            last_reads=list(reads - read_later),
            needed=max((n for n, name in enumerate(node["outputs"], 1) if name), default=0),
            bodies={name: schedule(body["nodes"], body["outputs"]) for name, body in bodies},
        )
        steps.append(step)
        read_later |= reads
    return steps[::-1]
