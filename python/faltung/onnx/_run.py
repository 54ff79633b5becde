"""Running nodes."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict

import numpy as np

from faltung import _native
from faltung._core.tensor import Tensor
from faltung.onnx._operators import OPERATORS, Context, Role
from faltung.onnx._size_operators import LONGEST, on_host
from faltung.onnx._values import as_tensor, holds_floats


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


@dataclass
class Interpreter:
    """One pass through a model."""

    opset: int
    device: _native.device
    training: bool = False
    # The parameters, buffers and constants, which nodes at any depth may use.
    stored: Mapping[str, Any] = field(default_factory=dict)
    # While a pass is recorded, the names of the tensors that depend on what the inputs hold.
    varying: set[str] = field(default_factory=set)

    def run(
        self, nodes: Sequence[ImportedNode], values: dict[str, Any], outputs: Sequence[str]
    ) -> list[Any]:
        """`values` starts with the inputs, and is used up."""
        uses = Counter(name for node in nodes for name in operands(node))
        uses.update(outputs)
        for node in nodes:
            arguments = self._arguments(node["inputs"], values)
            bodies = self._bodies(node, values) if "bodies" in node else {}
            for name in operands(node):
                uses[name] -= 1
                if not uses[name]:  # so that inference holds only the live activations
                    values.pop(name, None)
            results = self.run_node(node, arguments, **bodies)
            made = {name: x for name, x in zip(node["outputs"], results, strict=False) if name}
            if self._varies(operands(node)):
                self.varying.update(name for name, x in made.items() if isinstance(x, Tensor))
            values |= made
        return [self._find(name, values) for name in outputs]

    def run_node(self, node: ImportedNode, inputs: Sequence[Any], **bodies: Any) -> Sequence[Any]:
        """The node's outputs, perhaps without trailing ones that are not used."""
        try:
            results = on_host(node["op"], inputs, node["attributes"])
            if results is None:
                results = self._on_device(node, inputs, bodies)
            results = results if isinstance(results, tuple) else (results,)
            if any(node["outputs"][len(results) :]):
                raise NotImplementedError(f"only {len(results)} outputs are supported")
        except Exception as error:
            error.add_note(f"in the {node['op']} node {node['name'] or node['outputs'][0]!r}")
            raise
        return results

    def _find(self, name: str, values: Mapping[str, Any]) -> Any:
        return values[name] if name in values else self.stored[name]

    def _varies(self, names: Sequence[str]) -> bool:
        return not self.varying.isdisjoint(names)

    def _arguments(self, names: Sequence[str], values: Mapping[str, Any]) -> list[Any]:
        arguments: list[Any] = [self._find(name, values) if name else None for name in names]
        if any(map(holds_floats, arguments)):  # so their factors must be on the host too
            for position, x in enumerate(arguments):
                is_member = isinstance(x, Tensor) and names[position] in self.stored
                if is_member and x.numel() <= LONGEST:
                    arguments[position] = x.numpy(force=True)
        return arguments

    def _bodies(
        self, node: ImportedNode, values: Mapping[str, Any]
    ) -> dict[str, Callable[..., list[Any]]]:
        """Each as a function from its inputs to its outputs."""
        captured = {name: values[name] for name in node["captured"]}

        def call(body: Body, *inputs: Any) -> list[Any]:
            given = dict(zip(body["inputs"], inputs, strict=True))
            if self._varies(operands(node)):
                self.varying.update(name for name, x in given.items() if isinstance(x, Tensor))
            return self.run(body["nodes"], captured | given, body["outputs"])

        return {name: functools.partial(call, body) for name, body in node["bodies"].items()}

    def _on_device(
        self, node: ImportedNode, inputs: Sequence[Any], bodies: Mapping[str, Any]
    ) -> Any:
        operator = OPERATORS[node["op"]]
        arguments: list[Any] = []
        for position, value in enumerate(inputs):
            role = operator.role(position)
            if value is None or role is Role.PASSED:
                arguments.append(value)
            elif role is Role.SETTING or (role is Role.OPERAND and _is_number(value)):
                arguments.append(value.tolist())
            else:
                arguments.append(as_tensor(value, self.device))
        extra = {"context": self._context(node)} if operator.wants_context else {}
        return operator.function(*arguments, **node["attributes"], **bodies, **extra)

    def _context(self, node: ImportedNode) -> Context:
        mode = self.training if node["follows_mode"] else None
        return Context(self.opset, self.device, node["outputs"], mode, self._varies(node["inputs"]))


def _is_number(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 0
