"""What some operators need to know of the file, and cannot see in the values that they get."""

from typing import Any

import numpy as np
import onnx

from faltung.onnx._operators.elementwise import DTYPES
from faltung.onnx._read import Stored, dense_part, read_attributes
from faltung.onnx._scopes import Scope, Step

# The position of the zero point, whose type is that of the result.
_RESULT_ZERO_POINTS = {"QuantizeLinear": 2, "QLinearConv": 7, "QLinearMatMul": 7}
# These give the type of their first input.
_MOVES = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Slice", "Gather", "Expand", "Transpose")


class Declarations:
    def __init__(self, outermost: Scope) -> None:
        # By name, ONNX's element types, of which several share one dtype here.
        self._types: dict[str, int] = {}
        # The values that are used other than by being dequantised.
        self._needed_as_integers: set[str] = set()
        for scope in outermost.with_nested():
            self._types |= {x.name: x.type.tensor_type.elem_type for x in scope.inputs}
            self._types |= {name: dense_part(x).data_type for name, x in scope.stored.items()}
            self._needed_as_integers.update(scope.outputs)
            for node, *_ in scope.steps:
                self._types |= dict.fromkeys(node.output[:1], self._result_type(node))
                self._needed_as_integers.update(node.input[node.op_type == "DequantizeLinear" :])

    def attributes_for(self, step: Step) -> dict[str, Any]:
        """Those to give a valid node, unless it has them."""
        node, added = step.message, dict[str, Any]()
        if position := _RESULT_ZERO_POINTS.get(node.op_type):
            added["output_dtype"] = self._types.get("".join(node.input[position:][:1]), 0)
        if node.op_type == "QuantizeLinear":
            added["keeps_floats"] = node.output[0] not in self._needed_as_integers
        elif node.op_type == "Loop":
            scans = step.bodies["body"].graph.output[len(node.input) - 1 :]
            added["empty_scans"] = [_none_of(value.type.tensor_type) for value in scans]
        return added

    def _result_type(self, node: onnx.NodeProto) -> int:
        """0 if it is not known."""
        if node.op_type in _MOVES and node.input:
            return self._types.get(node.input[0], 0)
        attributes = read_attributes(node) if node.op_type in ("Constant", "Cast") else {}
        if isinstance(value := attributes.get("value"), Stored):
            return int(dense_part(value).data_type)
        return to if isinstance(to := attributes.get("to"), int) else 0


def _none_of(declared: onnx.TypeProto.Tensor) -> Any:
    """A stack of no such tensors, with 0 for each size that is left open."""
    if declared.elem_type not in DTYPES or not declared.HasField("shape"):
        return None
    sizes = (max(size.dim_value, 0) for size in declared.shape.dim)
    return np.zeros((0, *sizes), DTYPES[declared.elem_type].name)
