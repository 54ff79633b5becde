"""Running nodes. A file can have thousands of tiny ones, so the work for each counts."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from faltung import _native
from faltung._core.sizes import is_recording
from faltung._core.tensor import Tensor
from faltung.onnx._nodes import ImportedNode, Step, operands
from faltung.onnx._operators import Context, Role
from faltung.onnx._size_operators import LONGEST, on_host
from faltung.onnx._values import as_tensor, holds_floats

# Looking up a member of an enum takes a call.
_SETTING = Role.SETTING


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
    is_recorded: bool = field(default_factory=is_recording)

    def run(
        self, steps: Sequence[Step], values: dict[str, Any], outputs: Sequence[str]
    ) -> list[Any]:
        """`values` starts with the inputs, and is used up."""
        for step in steps:
            arguments = self._find(step.inputs, values)
            if self.is_recorded and any(map(holds_floats, arguments)):
                self._move_factors_to_host(step.inputs, arguments)
            bodies = self._bodies(step, values) if step.bodies else {}
            for name in step.last_reads:
                values.pop(name, None)
            results = self.run_step(step, arguments, bodies)
            for position, name in enumerate(step.outputs):
                if name:
                    values[name] = results[position]
            if self.is_recorded:
                self._pass_on_varying(step.node, step.outputs, results)
        return self._find(outputs, values)

    def run_step(self, step: Step, inputs: Sequence[Any], bodies: Mapping[str, Any]) -> Any:
        """The node's outputs, perhaps without trailing ones that are not used."""
        try:
            results = on_host(step.op, inputs, step.attributes, self.is_recorded)
            if results is None:
                results = self._on_device(step, inputs, bodies)
            results = results if isinstance(results, tuple) else (results,)
            if len(results) < len(step.outputs):
                raise NotImplementedError(f"only {len(results)} outputs are supported")
        except Exception as error:
            node = step.node
            error.add_note(f"in the {step.op} node {node['name'] or node['outputs'][0]!r}")
            raise
        return results

    def _find(self, names: Sequence[str], values: Mapping[str, Any]) -> list[Any]:
        stored = self.stored
        return [values[n] if n in values else stored[n] if n else None for n in names]

    def _varies(self, names: Sequence[str]) -> bool:
        return not self.varying.isdisjoint(names)

    def _pass_on_varying(
        self, node: ImportedNode, names: Sequence[str], values: Sequence[Any]
    ) -> None:
        if self._varies(operands(node)):
            pairs = zip(names, values, strict=False)
            self.varying.update(name for name, x in pairs if name and isinstance(x, Tensor))

    def _move_factors_to_host(self, names: Sequence[str], arguments: list[Any]) -> None:
        """Floats that follow sizes stay on the host, so what they meet must be there too."""
        for position, x in enumerate(arguments):
            is_member = isinstance(x, Tensor) and names[position] in self.stored
            if is_member and x.numel() <= LONGEST:
                arguments[position] = x.numpy(force=True)

    def _bodies(self, step: Step, values: Mapping[str, Any]) -> dict[str, Callable[..., list[Any]]]:
        """Each as a function from its inputs to its outputs."""
        node = step.node
        captured = {name: values[name] for name in node["captured"]}

        def call(name: str, *inputs: Any) -> list[Any]:
            body = node["bodies"][name]
            given = dict(zip(body["inputs"], inputs, strict=True))
            self._pass_on_varying(node, body["inputs"], inputs)
            return self.run(step.bodies[name], captured | given, body["outputs"])

        return {name: functools.partial(call, name) for name in step.bodies}

    def _on_device(self, step: Step, inputs: Sequence[Any], bodies: Mapping[str, Any]) -> Any:
        operator, arguments = step.operator, map(self._argument_for, step.roles, inputs)
        wants_context = operator.wants_context
        extra = {**bodies, "context": self._context(step.node)} if wants_context else bodies
        return operator.function(*arguments, **step.attributes, **extra)

    def _argument_for(self, role: Role, value: Any) -> Any:
        if role is _SETTING:
            return None if value is None else value.tolist()
        if isinstance(value, Tensor) or value is None or role is Role.PASSED:
            return value
        is_number = role is Role.OPERAND and value.ndim == 0
        return value.tolist() if is_number else as_tensor(value, self.device)

    def _context(self, node: ImportedNode) -> Context:
        mode = self.training if node["follows_mode"] else None
        return Context(self.opset, self.device, node["outputs"], mode, self._varies(node["inputs"]))
