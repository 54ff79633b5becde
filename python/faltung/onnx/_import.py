"""From a file to a graph, and to the choice of what in it can be trained."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from faltung import nn
from faltung._core.tensor import Tensor
from faltung._core.types import CPU
from faltung._io.reading import BadFile
from faltung.onnx._declared import Declarations
from faltung.onnx._model import ImportedGraph, Model
from faltung.onnx._nodes import Body, ImportedNode, operands, schedule, with_nested
from faltung.onnx._operators import OPERATORS, Role
from faltung.onnx._operators.random import RANDOM
from faltung.onnx._read import (
    CONSTANT_DTYPES,
    STANDARD_DOMAINS,
    Stored,
    check_node,
    read_array,
    read_attributes,
)
from faltung.onnx._run import Interpreter
from faltung.onnx._scopes import Scope, ScopedNode, outermost_scope
from faltung.onnx._unsupported import unsupported
from faltung.onnx._values import as_tensor

# How many of the dots in a name become levels of modules.
_MAX_DEPTH = 16


def import_model(proto: onnx.ModelProto, name: str, path: Path | None) -> Model:
    """External data is looked for beside `path`."""
    opset = max((o.version for o in proto.opset_import if o.domain in STANDARD_DOMAINS), default=0)
    scope = outermost_scope(proto.graph)
    if lacking := sorted(set(unsupported(scope, opset))):
        raise NotImplementedError(
            f"onnx.load: {name} needs what faltung does not support: {', '.join(lacking)}"
        )
    return _Importer(proto, scope, path, opset).model()


class _Importer:
    def __init__(self, proto: onnx.ModelProto, scope: Scope, path: Path | None, opset: int) -> None:
        self._proto, self._scope, self._path, self._opset = proto, scope, path, opset
        self._used, self._declarations = scope.used, Declarations(scope)
        # Whatever is known before the inputs are, by name.
        self._known: dict[str, Any] = {
            name: read_array(tensor, path)
            for inner in scope.with_nested()
            for name, tensor in inner.stored.items()
            if name in self._used
        }
        self._initialisers = set(self._known)
        # The names that the next node may use.
        self._defined = {""}
        self._nodes: list[ImportedNode] = []
        self._training = False

    def model(self) -> Model:
        self._nodes = self._body(self._scope)["nodes"]
        self._separate_statistics()
        roles = self._roles()
        graph = ImportedGraph(
            opset=self._opset,
            # Exporters also write a shape without dimensions where they do not know it.
            inputs={x.name: len(x.type.tensor_type.shape.dim) or None for x in self._scope.inputs},
            outputs=self._scope.outputs,
            nodes=self._nodes,
            constants={},
            members={},
        )
        model = Model(graph)
        for name, value in self._known.items():
            if name not in roles:
                continue
            if not _is_float(value) or roles[name] <= {Role.SETTING, Role.OPERAND}:
                graph["constants"][name] = (
                    value.astype(np.int64) if value.dtype == object else value
                )
                continue
            tensor = as_tensor(value, CPU)
            owner, key, graph["members"][name] = _place_for(model, name)
            is_data = not roles[name].isdisjoint({Role.DATA, Role.PASSED})
            if Role.WEIGHT in roles[name] or (self._may_train(name) and is_data):
                owner.register_parameter(key, nn.Parameter(tensor))
            else:
                is_state = name in self._initialisers or Role.STATISTIC in roles[name]
                owner.register_buffer(key, tensor, persistent=is_state)
        return model.train(self._training)

    def _body(self, scope: Scope) -> Body:
        inputs, around = [value.name for value in scope.inputs], self._defined
        self._defined = {*around, *scope.stored, *inputs}
        nodes = (self._node(step) for step in scope.steps)
        left = [node for node in nodes if not self._fold(node, scope is self._scope)]
        self._check_defined(scope.outputs)
        self._defined = around
        return Body(inputs=inputs, outputs=scope.outputs, nodes=left)

    def _node(self, step: ScopedNode) -> ImportedNode:
        message = step.message
        attributes = {
            name: read_array(value, self._path) if isinstance(value, Stored) else value
            for name, value in read_attributes(message).items()
            if name not in step.bodies
        }
        check_node(message, self._proto, self._opset)
        for name, value in self._declarations.attributes_for(step).items():
            attributes[name] = attributes.get(name) or value
        if message.op_type == "Concat":
            attributes.setdefault("axis", 1)  # it was optional until opset 4
        self._check_defined(message.input)
        outputs = [name if name in self._used else "" for name in message.output]
        if again := self._defined.intersection(filter(None, outputs)):
            raise BadFile(f"it is not valid ONNX: it defines {again.pop()!r} twice")
        node = ImportedNode(
            op=message.op_type,
            name=message.name,
            inputs=list(message.input),
            outputs=outputs,
            attributes=attributes,
            follows_mode=False,
        )
        if step.bodies:
            node["bodies"] = {name: self._body(scope) for name, scope in step.bodies.items()}
            node["captured"] = self._captured(node)
            _check_bodies(node)
        self._defined.update(outputs)
        self._tie_to_mode(node)
        return node

    def _captured(self, node: ImportedNode) -> list[str]:
        used: set[str] = set()
        for body in node["bodies"].values():
            used.update(body["outputs"], *map(operands, body["nodes"]))
        return sorted(used & self._defined - self._known.keys() - {""})

    def _check_defined(self, names: Any) -> None:
        for name in names:
            if name not in self._defined:
                raise BadFile(f"it is not valid ONNX: it uses {name!r} before defining it")

    def _tie_to_mode(self, node: ImportedNode) -> None:
        """Has `train()` and `eval()` switch the node, unless the graph's caller keeps its state."""
        inputs, attributes = node["inputs"], node["attributes"]
        if node["op"] == "BatchNormalization":
            # Before opset 14, more outputs are the only sign of training.
            training = attributes.setdefault("training_mode", int(len(node["outputs"]) > 1))
            is_state = all(name in self._known for name in inputs[3:])
            node["follows_mode"] = is_state and not any(node["outputs"][1:])
        elif node["op"] == "Dropout":
            switch = inputs[2] if len(inputs) > 2 else ""
            node["follows_mode"] = not switch or switch in self._known
            training = self._known.get(switch, False)
        self._training |= node["follows_mode"] and bool(training)

    def _fold(self, node: ImportedNode, always_runs: bool) -> bool:
        """Makes the node's results known, if they can be."""
        inputs, outputs = node["inputs"], node["outputs"]
        if node["op"] == "Constant":
            if len(node["attributes"]) != 1:
                raise BadFile(f"it is not valid ONNX: the constant {outputs[0]!r} needs one value")
            ((kind, value),) = node["attributes"].items()
            self._known[outputs[0]] = np.asarray(value, CONSTANT_DTYPES[kind])
        elif node["op"] == "Identity" and inputs[0] in self._initialisers:
            # Exporters store equal tensors once, such as the fresh scales of all batch norms.
            self._known[outputs[0]] = self._known[inputs[0]].copy()
            self._initialisers.add(outputs[0])
        elif self._is_constant(node):
            arguments = [self._known.get(name) for name in inputs]
            (step,) = schedule([node], outputs)
            try:
                results = Interpreter(self._opset, CPU).run_step(step, arguments, {})
            except (ValueError, IndexError):
                if always_runs:
                    raise
                return False  # A branch may be wrong for the sizes with which it is never taken.
            for name, value in zip(outputs, results, strict=False):
                # On the host again, so that each becomes a tensor of its own.
                self._known[name] = value.numpy() if isinstance(value, Tensor) else value
            self._known.pop("", None)
        else:
            return False
        return True

    def _is_constant(self, node: ImportedNode) -> bool:
        if node["follows_mode"] or "bodies" in node or node["op"] in RANDOM:
            return False
        role = OPERATORS[node["op"]].role
        return all(
            name in self._known and (role(position) is Role.FIXED or not self._may_train(name))
            for position, name in enumerate(node["inputs"])
            if name
        )

    def _may_train(self, name: str) -> bool:
        """Scalars among the initialisers are constants of formulas, such as an epsilon."""
        return (
            name in self._initialisers
            and _is_float(self._known[name])
            and self._known[name].ndim > 0
        )

    def _slots(self) -> Iterator[tuple[ImportedNode, int, Role]]:
        for node in with_nested(self._nodes):
            for position, name in enumerate(node["inputs"]):
                if name in self._known:
                    yield node, position, OPERATORS[node["op"]].role(position)

    def _roles(self) -> dict[str, set[Role]]:
        outputs = (name for scope in self._scope.with_nested() for name in scope.outputs)
        roles = defaultdict[str, set[Role]](set, {name: {Role.DATA} for name in outputs})
        for node, position, role in self._slots():
            roles[node["inputs"][position]].add(role)
        return roles

    def _separate_statistics(self) -> None:
        """Training writes into running statistics, so each needs a tensor that nothing shares."""
        taken = {name for name, roles in self._roles().items() if roles != {Role.STATISTIC}}
        for node, position, role in self._slots():
            if role is Role.STATISTIC:
                name = shared = node["inputs"][position]
                while name in taken or (name != shared and name in self._used):
                    name = f"{shared}_{len(self._known)}" if name == shared else f"{name}_"
                self._known[name], node["inputs"][position] = self._known[shared], name
                taken.add(name)


def _check_bodies(node: ImportedNode) -> None:
    inputs, outputs = len(node["inputs"]), len(node["outputs"])
    # A loop's body has one more output, its condition, and carries all inputs but two.
    wanted = (inputs, outputs + 1) if node["op"] == "Loop" else (0, outputs)
    for name, body in node["bodies"].items():
        if (len(body["inputs"]), len(body["outputs"])) != wanted or outputs < inputs - 2:
            raise BadFile(
                f"it is not valid ONNX: the {name} of the {node['op']} node "
                f"{node['name'] or node['outputs'][0]!r} does not match its inputs and outputs"
            )


def _is_float(array: Any) -> bool:
    return bool(array.dtype.kind == "f")


def _place_for(model: Model, name: str) -> tuple[nn.Module, str, str]:
    """The module and key under which a tensor gets `name` as its path, or else a similar one."""
    owner: nn.Module = model
    path = []
    *folders, key = (part or "_" for part in name.split(".", _MAX_DEPTH))
    for folder in folders:
        while folder not in owner._modules and owner._is_taken(folder):
            folder += "_"
        if folder not in owner._modules:
            owner.add_module(folder, nn.Module())
        owner = owner.get_submodule(folder)
        path.append(folder)
    key = key.replace(".", "_")
    while owner._is_taken(key):
        key += "_"
    return owner, key, ".".join([*path, key])
