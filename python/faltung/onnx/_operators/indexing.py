"""Reading and writing elements by tensors of indices."""

import math
from typing import Any

from faltung import _native, _ops
from faltung._core.tensor import Tensor
from faltung.onnx._operators.table import operator

operator("NonZero")(lambda x: x.nonzero().t())


def _from_start(indices: Tensor, length: Any) -> Tensor:
    return _ops.where(indices < 0, indices + length, indices)


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = range(x.ndim)[axis]
    picked = x.index_select(axis, _from_start(indices, x.shape[axis]).flatten())
    return picked.reshape([*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_start(indices, x.shape[axis]))


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batch, end = x.shape[:batch_dims], batch_dims + indices.shape[-1]
    if (
        not batch_dims < min(indices.ndim, end)
        or end > x.ndim
        or indices.shape[:batch_dims] != batch
    ):
        raise ValueError(
            f"indices of shape {indices._shape} do not suit {x._shape} with batch_dims={batch_dims}"
        )
    rows = _ops.arange(math.prod(batch), device=x.device)
    rows = rows.reshape([*batch, *[1] * (indices.ndim - 1 - batch_dims)])
    for index, size in zip(indices.unbind(-1), x.shape[batch_dims:end], strict=True):
        index = _from_start(index, size)
        # An index beyond its axis would name another row. -1 names none, and so is an error.
        rows = _ops.where((rows >= 0) & (index >= 0) & (index < size), rows * size + index, -1)
    picked = x.flatten(0, end - 1).index_select(0, rows.flatten())
    return picked.reshape([*rows.shape, *x.shape[end:]])


@operator("ScatterElements", reduction=["none", "add"])
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    return _native.scatter(
        x, axis, _from_start(indices, x.shape[axis]), updates, reduction == "add"
    )


@operator("ScatterND", reduction=["none"])
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    y = x.clone()
    y[tuple(indices.unbind(-1))] = updates
    return y
