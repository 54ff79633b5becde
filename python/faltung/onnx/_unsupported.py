"""Finding all that a file needs and faltung lacks."""

from collections.abc import Iterator

import onnx

from faltung.onnx._operators import OPERATORS
from faltung.onnx._operators.elementwise import DTYPES
from faltung.onnx._read import (
    CONSTANT_DTYPES,
    STANDARD_DOMAINS,
    Stored,
    dense_part,
    read_attributes,
    type_name,
)
from faltung.onnx._scopes import Scope

# The last is the newest whose changes have been gone through.
_OPSETS = range(1, 30)


def unsupported(outermost: Scope, opset: int) -> Iterator[str]:
    used, element_types = outermost.used, set[int]()
    for scope in outermost.with_nested():
        for name, tensor in scope.stored.items():
            if name in used:
                element_types.add(dense_part(tensor).data_type)
        for value in scope.inputs:
            # The inputs of a loop's body need not declare their types.
            if value.type.tensor_type.elem_type or (
                scope is outermost and value.type.HasField("tensor_type")
            ):
                element_types.add(value.type.tensor_type.elem_type)
            elif scope is outermost:
                yield f"an input of {value.type.WhichOneof('value')}"
        for node, *_ in scope.steps:
            tensors = (x for x in read_attributes(node).values() if isinstance(x, Stored))
            element_types.update(dense_part(tensor).data_type for tensor in tensors)
            yield from _objections(node, opset)
    yield from (f"tensors of {type_name(kind)}" for kind in element_types - DTYPES.keys())


def _objections(node: onnx.NodeProto, opset: int) -> Iterator[str]:
    op, attributes = node.op_type, read_attributes(node)
    if node.domain not in STANDARD_DOMAINS:
        yield f"{node.domain}.{op}"
    elif op == "Constant":
        yield from (f"Constant ({name})" for name in attributes.keys() - CONSTANT_DTYPES.keys())
    elif op not in OPERATORS:
        yield op
    elif (opset not in _OPSETS and not _is_unchanged(op, opset)) or (op == "Tile" and opset < 6):
        yield f"{op} (opset {opset})"
    else:
        yield from (f"{op} ({reason})" for reason in OPERATORS[op].objections(attributes))


def _is_unchanged(op: str, opset: int) -> bool:
    """Whether the installed package knows that opset, and has nothing new in it for `op`."""
    known = opset <= onnx.defs.onnx_opset_version() and onnx.defs.has(op, opset)
    return known and onnx.defs.get_schema(op, opset).since_version in range(_OPSETS.stop)
