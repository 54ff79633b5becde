"""What some operators need to know of the file, and cannot see in the values that they get."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx

from faltung.onnx._operators.elementwise import DTYPES
from faltung.onnx._read import Stored, dense_part, read_attributes
from faltung.onnx._scopes import Scope, ScopedNode

# The position of the zero point, whose type is that of the result.
_RESULT_ZERO_POINTS = {"QuantizeLinear": 2, "QLinearConv": 7, "QLinearMatMul": 7}
_TYPED_BY_ATTRIBUTE = ("Cast", "Constant", "ConstantOfShape")
# The unsigned types that int64 holds with bits to spare, and their greatest values.
_UNSIGNED_MAXIMA: dict[int, int] = {
    onnx.TensorProto.UINT16: 2**16 - 1,
    onnx.TensorProto.UINT32: 2**32 - 1,
}


class Declarations:
    def __init__(self, outermost: Scope) -> None:
        # By name, ONNX's element types, of which several share one dtype here.
        self._types: dict[str, int] = {}
        # The values that are used other than by being dequantised.
        self._needed_as_integers: set[str] = set()
        self._follow(outermost, [])

    def _follow(self, scope: Scope, arguments: Sequence[str]) -> None:
        """An input that declares no type has that of its argument."""
        passed = (self._types.get(name, 0) for name in arguments)
        for x in scope.inputs:
            argument = next(passed, 0)
            self._types[x.name] = x.type.tensor_type.elem_type or argument
        self._types |= {name: dense_part(x).data_type for name, x in scope.stored.items()}
        self._needed_as_integers.update(scope.outputs)
        for step in scope.steps:
            node = step.message
            for body in step.bodies.values():
                self._follow(body, node.input)
            for position, name in enumerate(node.output):
                self._types[name] = self._result_type(step, position) if name else 0
            self._needed_as_integers.update(node.input[node.op_type == "DequantizeLinear" :])

    def attributes_for(self, step: ScopedNode) -> dict[str, Any]:
        """Those to give a valid node, unless it has them."""
        node, added = step.message, dict[str, Any]()
        if position := _RESULT_ZERO_POINTS.get(node.op_type):
            added["output_dtype"] = self._types.get("".join(node.input[position:][:1]), 0)
        if node.op_type == "QuantizeLinear":
            added["keeps_floats"] = node.output[0] not in self._needed_as_integers
        elif node.op_type == "BitwiseNot":
            added["all_ones"] = _UNSIGNED_MAXIMA.get(self._types.get(node.input[0], 0))
        elif node.op_type == "Loop":
            scans = step.bodies["body"].graph.output[len(node.input) - 1 :]
            added["empty_scans"] = [_none_of(value.type.tensor_type) for value in scans]
        return added

    def _result_type(self, step: ScopedNode, position: int) -> int:
        """The element type of one of the node's outputs, or 0 if it is not known."""
        node = step.message
        if step.bodies:
            # A loop's body gives its condition first.
            first = position + (node.op_type == "Loop")
            results = [name for body in step.bodies.values() for name in body.outputs[first:][:1]]
            return self._common_type(results)
        if not onnx.defs.has(node.op_type):  # The checker will refuse the node.
            return 0
        schema = onnx.defs.get_schema(node.op_type)
        for output in schema.outputs[: position + 1][-1:]:
            inputs = zip(node.input, schema.inputs, strict=False)
            alike = [name for name, input in inputs if name and input.type_str == output.type_str]
            if alike and output.is_homogeneous:
                return self._common_type(alike)
        attributes = read_attributes(node) if node.op_type in _TYPED_BY_ATTRIBUTE else {}
        if isinstance(value := attributes.get("value"), Stored):
            return int(dense_part(value).data_type)
        return to if isinstance(to := attributes.get("to"), int) else 0

    def _common_type(self, names: Iterable[str]) -> int:
        """That of values which must all have one type, or 0 if none is known."""
        return next(filter(None, map(self._types.get, names)), 0)


def _none_of(declared: onnx.TypeProto.Tensor) -> Any:
    """A stack of no such tensors, with 0 for each size that is left open."""
    if declared.elem_type not in DTYPES or not declared.HasField("shape"):
        return None
    sizes = (max(size.dim_value, 0) for size in declared.shape.dim)
    return np.zeros((0, *sizes), DTYPES[declared.elem_type].name)
