"""From a file to a graph, and to the choice of what in it can be trained."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from faltung import nn
from faltung._core.tensor import Tensor
from faltung._core.types import CPU
from faltung._io.reading import BadFile
from faltung.onnx._model import Graph, Model
from faltung.onnx._operators import OPERATORS, Role
from faltung.onnx._operators.elementwise import DTYPES
from faltung.onnx._read import (
    STANDARD_DOMAINS,
    Stored,
    check_node,
    dense_part,
    needed_nodes,
    read_array,
    read_attributes,
    type_name,
)
from faltung.onnx._run import Node, as_tensor, run

# The last is the newest whose changes have been gone through.
_OPSETS = range(1, 30)
# How many of the dots in a name become levels of modules.
_MAX_DEPTH = 16
_CONSTANT_DTYPES = {
    "value": None,
    "sparse_value": None,
    "value_float": "f4",
    "value_floats": "f4",
    "value_int": "i8",
    "value_ints": "i8",
}


def import_model(proto: onnx.ModelProto, name: str, path: Path | None) -> Model:
    """External data is looked for beside `path`."""
    opset = max((o.version for o in proto.opset_import if o.domain in STANDARD_DOMAINS), default=0)
    nodes = needed_nodes(proto.graph)
    if unsupported := sorted(set(_unsupported(proto.graph, nodes, opset))):
        raise NotImplementedError(
            f"onnx.load: {name} needs what faltung does not support: {', '.join(unsupported)}"
        )
    return _Importer(proto, nodes, path, opset).model()


def _used(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> set[str]:
    return {*(value.name for value in graph.output), *(name for n in nodes for name in n.input)}


def _stored(graph: onnx.GraphProto) -> dict[str, Stored]:
    tensors: list[Stored] = [*graph.initializer, *graph.sparse_initializer]
    return {dense_part(tensor).name: tensor for tensor in tensors}


def _unsupported(
    graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto], opset: int
) -> Iterator[str]:
    stored, used = _stored(graph), _used(graph, nodes)
    element_types = {dense_part(stored[name]).data_type for name in used & stored.keys()}
    for value in (value for value in graph.input if value.name not in stored):
        if value.type.HasField("tensor_type"):
            element_types.add(value.type.tensor_type.elem_type)
        else:
            yield f"an input of {value.type.WhichOneof('value')}"
    for node in nodes:
        op, attributes = node.op_type, read_attributes(node)
        for value in attributes.values():
            if isinstance(value, Stored):
                element_types.add(dense_part(value).data_type)
            elif isinstance(value, onnx.GraphProto):
                yield from _unsupported(value, value.node, opset)
        if node.domain not in STANDARD_DOMAINS:
            yield f"{node.domain}.{op}"
        elif op == "Constant":
            yield from (
                f"Constant ({name})" for name in attributes.keys() - _CONSTANT_DTYPES.keys()
            )
        elif op not in OPERATORS:
            yield op
        elif (opset not in _OPSETS and not _is_unchanged(op, opset)) or (
            op == "Tile" and opset < 6
        ):
            yield f"{op} (opset {opset})"
        else:
            yield from (f"{op} ({reason})" for reason in OPERATORS[op].objections(attributes))
    yield from (f"tensors of {type_name(kind)}" for kind in element_types - DTYPES.keys())


def _is_unchanged(op: str, opset: int) -> bool:
    """Whether the installed package knows that opset, and has nothing new in it for `op`."""
    known = opset <= onnx.defs.onnx_opset_version() and onnx.defs.has(op, opset)
    return known and onnx.defs.get_schema(op, opset).since_version in range(_OPSETS.stop)


class _Importer:
    def __init__(
        self, proto: onnx.ModelProto, messages: list[onnx.NodeProto], path: Path | None, opset: int
    ) -> None:
        self._proto, self._messages, self._path, self._opset = proto, messages, path, opset
        self._used, stored = _used(proto.graph, messages), _stored(proto.graph)
        # Whatever is known before the inputs are, by name.
        self._known: dict[str, Any] = {
            name: read_array(tensor, path) for name, tensor in stored.items() if name in self._used
        }
        self._initialisers = set(self._known)
        # Exporters also write a shape without dimensions where they do not know it.
        self._inputs = {
            value.name: len(value.type.tensor_type.shape.dim) or None
            for value in proto.graph.input
            if value.name not in stored
        }
        self._outputs = [value.name for value in proto.graph.output]
        self._defined = {"", *stored, *self._inputs}
        self._nodes: list[Node] = []
        self._training = False

    def model(self) -> Model:
        for message in self._messages:
            self._add(self._node(message))
        self._check_defined(self._outputs)
        self._separate_statistics()
        roles = self._roles()
        graph = Graph(
            opset=self._opset,
            inputs=self._inputs,
            outputs=self._outputs,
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
            if Role.WEIGHT in roles[name] or (self._may_train(name) and Role.DATA in roles[name]):
                owner.register_parameter(key, nn.Parameter(tensor))
            else:
                is_state = name in self._initialisers or Role.STATISTIC in roles[name]
                owner.register_buffer(key, tensor, persistent=is_state)
        return model.train(self._training)

    def _node(self, message: onnx.NodeProto) -> Node:
        attributes = {
            name: read_array(value, self._path) if isinstance(value, Stored) else value
            for name, value in read_attributes(message).items()
        }
        check_node(message, self._proto, self._opset)
        if message.op_type == "Concat":
            attributes.setdefault("axis", 1)  # it was optional until opset 4
        self._check_defined(message.input)
        outputs = [name if name in self._used else "" for name in message.output]
        if again := self._defined.intersection(filter(None, outputs)):
            raise BadFile(f"it is not valid ONNX: it defines {again.pop()!r} twice")
        self._defined.update(outputs)
        node = Node(
            op=message.op_type,
            name=message.name,
            inputs=list(message.input),
            outputs=outputs,
            attributes=attributes,
            follows_mode=False,
        )
        self._tie_to_mode(node)
        return node

    def _check_defined(self, names: Any) -> None:
        for name in names:
            if name not in self._defined:
                raise BadFile(f"it is not valid ONNX: it uses {name!r} before defining it")

    def _tie_to_mode(self, node: Node) -> None:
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

    def _add(self, node: Node) -> None:
        inputs, outputs = node["inputs"], node["outputs"]
        if node["op"] == "Constant":
            if len(node["attributes"]) != 1:
                raise BadFile(f"it is not valid ONNX: the constant {outputs[0]!r} needs one value")
            ((kind, value),) = node["attributes"].items()
            self._known[outputs[0]] = np.asarray(value, _CONSTANT_DTYPES[kind])
        elif node["op"] == "Identity" and inputs[0] in self._initialisers:
            # Exporters store equal tensors once, such as the fresh scales of all batch norms.
            self._known[outputs[0]] = self._known[inputs[0]].copy()
            self._initialisers.add(outputs[0])
        elif self._is_constant(node):
            arguments = [self._known.get(name) for name in inputs]
            for name, value in zip(
                outputs, run(node, arguments, self._opset, CPU, False), strict=False
            ):
                # On the host again, so that each becomes a tensor of its own.
                self._known[name] = value.numpy() if isinstance(value, Tensor) else value
            self._known.pop("", None)
        else:
            self._nodes.append(node)

    def _is_constant(self, node: Node) -> bool:
        names = [name for name in node["inputs"] if name]
        fixed = all(name in self._known and not self._may_train(name) for name in names)
        return fixed and not node["follows_mode"]

    def _may_train(self, name: str) -> bool:
        """Scalars among the initialisers are constants of formulas, such as an epsilon."""
        return (
            name in self._initialisers
            and _is_float(self._known[name])
            and self._known[name].ndim > 0
        )

    def _slots(self) -> Iterator[tuple[Node, int, Role]]:
        for node in self._nodes:
            for position, name in enumerate(node["inputs"]):
                if name in self._known:
                    yield node, position, OPERATORS[node["op"]].role(position)

    def _roles(self) -> dict[str, set[Role]]:
        roles = defaultdict[str, set[Role]](set, {name: {Role.DATA} for name in self._outputs})
        for node, position, role in self._slots():
            roles[node["inputs"][position]].add(role)
        return roles

    def _separate_statistics(self) -> None:
        """Training writes into running statistics, so each needs a tensor that nothing shares."""
        taken = {name for name, roles in self._roles().items() if roles != {Role.STATISTIC}}
        for node, position, role in self._slots():
            if role is Role.STATISTIC:
                name = shared = node["inputs"][position]
                while name in taken or (name != shared and name in self._defined):
                    name = f"{shared}_{len(self._known)}" if name == shared else f"{name}_"
                self._known[name], node["inputs"][position] = self._known[shared], name
                taken.add(name)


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
