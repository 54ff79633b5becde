"""Pickling and deep copies, which keep strides and which tensors share memory.

Saved files name `rebuild_storage` and `rebuild_tensor`, so those must keep their place and
their arguments.
"""

from __future__ import annotations

import copy
import weakref
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from faltung import _native
from faltung._ops.interop import from_stored, to_stored
from faltung._ops.interop import tensor as new_tensor

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from faltung._core.tensor import Tensor

T = TypeVar("T", bound="Tensor")


class _Storage:
    """All of a tensor's memory. Its views find the same object, which pickle then writes once."""

    _live: ClassVar[weakref.WeakValueDictionary[int, _Storage]] = weakref.WeakValueDictionary()

    def __init__(self, tensor: Tensor) -> None:
        self.elements = _native.as_strided(tensor.detach(), [tensor._storage_len], [1], 0)

    @classmethod
    def of(cls, tensor: Tensor) -> _Storage:
        _native.rearrange(tensor)
        return cls._live.setdefault(tensor._storage_id, cls(tensor))

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuild_storage, (to_stored(self.elements), str(self.elements.device))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.elements.clone()


def substitute_storage(memo: dict[int, Any], tensor: Tensor, dtype: _native.dtype) -> None:
    """Has a deep copy with this memo convert the tensor's memory, or share it if it has `dtype`."""
    storage = _Storage.of(tensor)
    if id(storage) not in memo:
        memo[id(storage)] = _native.to(storage.elements, dtype, tensor.device)
        memo.setdefault(id(memo), []).append(storage)  # as deepcopy keeps its sources alive


def rebuild_storage(elements: NDArray[Any], device: str) -> Tensor:
    return new_tensor(from_stored(elements), device=device)


def rebuild_tensor(
    cls: type[T],
    storage: Tensor,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    offset: int,
    requires_grad: bool,
) -> T:
    view = _native.detach(_native.as_strided(storage, shape, strides, offset))
    result = _native.TensorBase.__new__(cls, view)
    result.requires_grad = requires_grad
    return result


def _layout(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], int, bool]:
    return tensor._shape, tensor._strides, tensor.storage_offset(), tensor.requires_grad


def attributes_of(tensor: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if name != "_last_grad"}


def reduce(tensor: Tensor) -> tuple[Any, ...]:
    arguments = type(tensor), _Storage.of(tensor), *_layout(tensor)
    return rebuild_tensor, arguments, attributes_of(tensor) or None


def shallow_copy(tensor: T) -> T:
    result = _native.TensorBase.__new__(type(tensor), _native.detach(tensor))
    result.requires_grad = tensor.requires_grad
    vars(result).update(attributes_of(tensor))
    return result


def deep_copy(tensor: T, memo: dict[int, Any]) -> T:
    if not tensor.is_leaf:
        raise RuntimeError(
            "deepcopy: the tensor is the result of an op that recorded its gradient; copy "
            "tensor.detach(), or use tensor.clone()"
        )
    storage: Any = copy.deepcopy(_Storage.of(tensor), memo)
    result = memo[id(tensor)] = rebuild_tensor(type(tensor), storage, *_layout(tensor))
    vars(result).update(copy.deepcopy(attributes_of(tensor), memo))
    if tensor._copies_grad and tensor.grad is not None:
        result.grad = copy.deepcopy(tensor.grad.detach(), memo)
    return result
