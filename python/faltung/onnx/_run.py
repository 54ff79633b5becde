"""Running one node.

A value is a tensor, or a NumPy array that stays on the host. Integer constants and sizes are
arrays, so that working out a shape neither waits for a GPU nor hides the sizes from a trace.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import numpy as np

from faltung import _native, _ops
from faltung._core.tensor import Tensor
from faltung.onnx._operators import OPERATORS, Context, Role
from faltung.onnx._operators.elementwise import DTYPES
from faltung.onnx._operators.shapes import slices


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
        results = _on_host(node, inputs)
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
    sizes = [_ops.full((), size, dtype=_native.int64, device=device) for size in value.flat]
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


def _on_host(node: Node, inputs: Sequence[Any]) -> Any:
    """The result if this is arithmetic on sizes, and otherwise None."""
    given = [value for value in inputs if value is not None]
    if node["op"] not in _SIZE_OPERATORS or not all(
        isinstance(value, np.ndarray) and value.dtype.kind in "iO" for value in given
    ):
        return None
    operands = (None if value is None else value.astype(object) for value in inputs)
    result = _SIZE_OPERATORS[node["op"]](*operands, **node["attributes"])
    return None if result is None else np.asarray(result, object)


def _slice(x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    lists = (None if values is None else list(values) for values in (starts, ends, axes, steps))
    key = [slice(None)] * x.ndim
    for axis, part in slices(*lists):  # type: ignore[arg-type]
        key[axis] = part
    return x[tuple(key)]


def _truncated_quotient(a: Any, b: Any) -> Any:
    return a // b if (a < 0) == (b < 0) else -(-a // b)


_SIZE_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.frompyfunc(_truncated_quotient, 2, 1),
    "Mod": lambda a, b, fmod=0: None if fmod else a % b,
    "Neg": np.negative,
    "Identity": lambda x: x,
    "Cast": lambda x, to, **_: x if DTYPES[to] == _native.int64 else None,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Gather": lambda x, indices, axis=0: x.take(indices.astype(np.int64), axis),
    "Slice": _slice,
    "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else tuple(axes)),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes)),
    "Reshape": lambda x, sizes, allowzero=0: x.reshape(tuple(sizes)) if all(sizes) else None,
    "Transpose": lambda x, perm=None: x.transpose(perm),
}
