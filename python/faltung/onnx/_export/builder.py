"""Collects ONNX nodes, and knows as much of each value's shape as holds for all inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

OPSET = 18

# A number, the name of a dynamic axis, or None for a size that is not known.
Dim: TypeAlias = int | str | None
# An integer that is known now, or a vector of one that the graph computes.
Size: TypeAlias = "int | Value"


def element_type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _binary(op: str, swapped: bool = False) -> Any:
    def apply(self: Value, other: Any) -> Value:
        pair = self, self.like(other)
        return self.builder.op(op, *(pair[::-1] if swapped else pair))

    return apply


@dataclass(eq=False)
class Value:
    """A tensor of the graph. Arithmetic on it adds nodes, and `//` and `%` round down."""

    builder: Builder
    name: str
    dtype: str
    dims: list[Dim] | None
    # Its elements, if it is a literal.
    known: Any = None
    # The dynamic axis that it is the size of.
    axis_name: str | None = None

    __add__, __radd__ = _binary("Add"), _binary("Add", True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", True)
    __lt__, __gt__ = _binary("Less"), _binary("Greater")

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    def __mod__(self, other: Any) -> Any:
        if not self.is_float:
            return self.then("Mod", self.like(other))
        rest = self.then("Mod", self.like(other), fmod=1)
        return (rest * other < 0).then("Where", rest + other, rest)

    def __rmod__(self, other: Any) -> Any:
        return self.like(other) % self

    def __floordiv__(self, other: Any) -> Any:
        quotient = (self - self % other) / other
        return quotient.then("Round") if self.is_float else quotient

    def __rfloordiv__(self, other: Any) -> Any:
        return self.like(other) // self

    def like(self, other: Any) -> Value:
        return other if isinstance(other, Value) else self.builder.literal(other, self.dtype)

    def then(self, op: str, *others: Any, **attributes: Any) -> Value:
        """`op` with this as its first input."""
        return self.builder.op(op, self, *others, **attributes)

    def to(self, dtype: str) -> Value:
        if dtype == self.dtype:
            return self
        if self.known is not None:
            return self.builder.literal(self.known, dtype)
        return self.then("Cast", to=element_type(dtype))

    @property
    def shape(self) -> list[Dim]:
        assert self.dims is not None
        return self.dims

    def size(self, axis: int) -> Size:
        axis = range(len(self.shape))[axis]
        if isinstance(dim := self.shape[axis], int):
            return dim
        size = self.then("Shape", start=axis, end=axis + 1)
        size.axis_name = dim
        return size

    def sizes(self) -> list[Size]:
        return [self.size(axis) for axis in range(len(self.shape))]

    def shaped(self, sizes: Sequence[Size | Dim]) -> Value:
        """Records a shape that ONNX's inference cannot see, because the graph computes it."""
        self.dims = [size.axis_name if isinstance(size, Value) else size for size in sizes]
        return self

    def info(self) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(self.name, element_type(self.dtype), self.dims)


class Builder:
    def __init__(self, reserved: Sequence[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._reserved = set(reserved)

    def _emit(
        self, op: str, inputs: Sequence[str], count: int, **attributes: Any
    ) -> onnx.NodeProto:
        names = [f"{op}_{len(self.nodes)}" + "_second" * output for output in range(count)]
        while self._reserved.intersection(names):
            names = [f"{name}_" for name in names]
        self.nodes.append(helper.make_node(op, inputs, names, names[0], **attributes))
        return self.nodes[-1]

    def literal(self, elements: Any, dtype: str) -> Value:
        with np.errstate(over="ignore"):  # a float64 beyond float32 is infinite there too
            array = np.asarray(elements).astype(dtype)
        node = self._emit("Constant", [], 1, value=numpy_helper.from_array(array))
        return Value(self, node.output[0], dtype, list(array.shape), array)

    def vector(self, sizes: Sequence[Size]) -> Value:
        if not any(isinstance(size, Value) for size in sizes):
            return self.literal(sizes, "int64")
        parts = [size if isinstance(size, Value) else [size] for size in sizes]
        return self.op("Concat", *parts, axis=0)

    def scalar(self, size: Size) -> Value:
        return size.then("Squeeze") if isinstance(size, Value) else self.literal(size, "int64")

    def op(
        self, op: str, *inputs: Any, output: int = 0, count: int = 1, **attributes: Any
    ) -> Value:
        """One of the `count` outputs of a new node. Inputs are values, None or lists of sizes."""
        values = [self.vector(x) if isinstance(x, list) else x for x in inputs]
        while values and values[-1] is None:
            values.pop()
        node = self._emit(op, [x.name if x else "" for x in values], count, **attributes)
        given = [x for x in values if x]
        types = shape_inference.infer_node_outputs(
            onnx.defs.get_schema(op, OPSET),
            node,
            {x.name: x.info().type for x in given},
            {x.name: numpy_helper.from_array(x.known) for x in given if x.known is not None},
            opset_imports=[helper.make_opsetid("", OPSET)],
        )
        kind = types[node.output[output]].tensor_type
        dims: list[Dim] = [
            dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None
            for dim in kind.shape.dim
        ]
        dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type).name
        return Value(self, node.output[output], dtype, dims if kind.HasField("shape") else None)
