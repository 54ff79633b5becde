"""What passes between nodes: a tensor, or a NumPy array that stays on the host.

Integer constants and sizes are arrays, so that working out a shape neither waits for a GPU nor
hides the sizes from a trace. An array of objects holds Python numbers, which may have formulas.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from faltung import _native, _ops
from faltung._core.tensor import Tensor


@dataclass(frozen=True)
class Comparison:
    """A bool that follows sizes. It leaves a guard only if something branches on it."""

    # 0 or 1, with its formula.
    outcome: Any

    def __bool__(self) -> bool:
        return bool(self.outcome)


def _holds(kind: type, value: Any) -> bool:
    is_on_host = isinstance(value, np.ndarray) and value.dtype == object
    return is_on_host and any(isinstance(number, kind) for number in value.flat)


def holds_floats(value: Any) -> bool:
    return _holds(float, value)


def holds_comparisons(value: Any) -> bool:
    return _holds(Comparison, value)


def as_number(item: Any) -> Any:
    return item.outcome if isinstance(item, Comparison) else item


def as_tensor(value: Any, device: _native.device) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if value.dtype != object:
        return _ops.from_numpy(value).to(device, copy=True)
    if all(type(size) is int for size in value.flat):
        return as_tensor(value.astype(np.int64), device)
    # A recording follows sizes into `full`, and would take any other tensor of them as constant.
    dtype = _native.float32 if holds_floats(value) else _native.int64
    sizes = [_ops.full((), as_number(size), dtype=dtype, device=device) for size in value.flat]
    tensor = _ops.stack(sizes).reshape(value.shape)
    return tensor != 0 if holds_comparisons(value) else tensor
