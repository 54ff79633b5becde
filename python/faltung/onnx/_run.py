"""Running one node.

A value is a tensor, or a NumPy array that stays on the host. Integer constants and sizes are
arrays, so that working out a shape neither waits for a GPU nor hides the sizes from a trace.
"""

from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np

from faltung import _native, _ops
from faltung._core.tensor import Tensor
from faltung.onnx._operators import OPERATORS, Context, Role
from faltung.onnx._size_operators import holds_floats, on_host


class Node(TypedDict):
    """Plain data, which `faltung.save` writes as it is. An empty name is a value left out."""

    op: str
    name: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    # Whether the module's `training` decides what it does.
    follows_mode: bool


def run(
    node: Node, inputs: Sequence[Any], opset: int, device: _native.device, training: bool
) -> Sequence[Any]:
    """The node's outputs, perhaps without trailing ones that are not used."""
    try:
        results = on_host(node["op"], inputs, node["attributes"])
        if results is None:
            mode = training if node["follows_mode"] else None
            results = _on_device(node, inputs, Context(opset, device, node["outputs"], mode))
        results = results if isinstance(results, tuple) else (results,)
        if any(node["outputs"][len(results) :]):
            raise NotImplementedError(f"only {len(results)} outputs are supported")
    except Exception as error:
        error.add_note(f"in the {node['op']} node {node['name'] or node['outputs'][0]!r}")
        raise
    return results


def as_tensor(value: Any, device: _native.device) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if value.dtype != object:
        return _ops.tensor(value, device=device)
    if all(type(size) is int for size in value.flat):
        return _ops.tensor(value.astype(np.int64), device=device)
    # A recording follows sizes into `full`, and would take any other tensor of them as constant.
    dtype = _native.float32 if holds_floats(value) else _native.int64
    sizes = [_ops.full((), size, dtype=dtype, device=device) for size in value.flat]
    return _ops.stack(sizes).reshape(value.shape)


def _on_device(node: Node, inputs: Sequence[Any], context: Context) -> Any:
    operator = OPERATORS[node["op"]]
    arguments: list[Any] = []
    for position, value in enumerate(inputs):
        role = operator.role(position)
        if value is None:
            arguments.append(None)
        elif role is Role.SETTING or (role is Role.OPERAND and _is_number(value)):
            arguments.append(value.tolist())
        else:
            arguments.append(as_tensor(value, context.device))
    extra = {"context": context} if operator.wants_context else {}
    return operator.function(*arguments, **node["attributes"], **extra)


def _is_number(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 0
