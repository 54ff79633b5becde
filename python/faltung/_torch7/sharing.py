"""Clones that share memory, and parameters as one flat vector."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from faltung import _native
from faltung._core import copying
from faltung._core.memory import Span, ViewLayout, spans
from faltung._core.tensor import Tensor
from faltung._core.types import get_default_dtype
from faltung._ops.factories import zeros_like
from faltung._torch7.serial import WITH_GRADIENTS
from faltung.nn._module.nested import all_parameters, own_parameters, reachable
from faltung.nn._module.tree import Tree

if TYPE_CHECKING:
    from faltung.nn._module import Module

# The modules whose `custom_shared_clone` is running, by `id`.
_in_hook: ContextVar[frozenset[int]] = ContextVar("in_hook", default=frozenset())


class Sharing(Tree):
    """`shared_clone` and `get_parameters`."""

    _names_may_be_shadowed = True

    def shared_clone(
        self, share_params: bool = True, share_grad_params: bool = True, step_clone: bool = False
    ) -> Self:
        """A deep copy that shares memory with this module. Outputs and momentum are copied.

        A module that defines `custom_shared_clone()` is replaced by what that returns. Within that
        method, `self.shared_clone(...)` does the standard thing.

        Args:
            share_params: whether to share the parameters' values and the running statistics.
            share_grad_params: whether to share the gradients. With both, the copy holds the very
                same `Parameter` objects.
            step_clone: whether a module whose `is_step_clone` is true is reused as it is.
        """
        memo: dict[int, Any] = {WITH_GRADIENTS: True}

        def is_replaced(module: Module) -> bool:
            if id(module) in memo:
                return True
            if step_clone and getattr(module, "is_step_clone", False):
                memo[id(module)] = module
            elif hasattr(module, "custom_shared_clone") and id(module) not in _in_hook.get():
                token = _in_hook.set(_in_hook.get() | {id(module)})
                try:
                    memo[id(module)] = module.custom_shared_clone()
                finally:
                    _in_hook.reset(token)
            return id(module) in memo

        for module in reachable(self, stop=is_replaced):
            if id(module) not in memo:
                _share(module, memo, share_params, share_grad_params)
        return copy.deepcopy(self, memo)

    def get_parameters(self) -> tuple[Tensor, Tensor]:
        """Makes all parameters views of one vector and all gradients of another, and returns both.

        `flat.add_(flat_grad, alpha=-lr)` is then a step of SGD. The order is that of `parameters()`
        and then of hidden modules, and shared memory appears once. Another call gives the same
        memory, unless the parameters were moved since, as by `to` or by flattening a part.
        """
        parameters: list[Tensor] = list(all_parameters(self))
        kinds = {(parameter.dtype, parameter.device) for parameter in parameters}
        if len(kinds) > 1:
            listed = ", ".join(sorted(f"{dtype} on {device}" for dtype, device in kinds))
            raise ValueError(f"get_parameters: needs one dtype and one device, but got {listed}")
        if not kinds:
            dtype = get_default_dtype()
            return _native.empty((0,), dtype, None), _native.empty((0,), dtype, None)

        grads = [zeros_like(p) if p._grad is None else _native.detach(p._grad) for p in parameters]
        size, places = _flat_layout(parameters)
        if (size, places) != _flat_layout(grads):
            raise ValueError(
                "get_parameters: the parameters' values share memory in another way than their "
                "gradients do, so the two flat vectors would not match; share both, or neither"
            )
        flat, flat_grad = (_flattened(t, size, places) for t in (parameters, grads))
        for parameter, place in zip(parameters, places, strict=True):
            if parameter._storage_id != flat._storage_id:
                parameter._set_data(place.within(flat))
            parameter._pin_grad(place.within(flat_grad))
        return flat, flat_grad


def _share(module: Module, memo: dict[int, Any], values: bool, gradients: bool) -> None:
    """Prepares the memo of a deep copy for what the module's own tensors are to share."""
    for parameter in own_parameters(module):
        if values:
            copying.substitute_storage(memo, parameter, parameter.dtype)
        if gradients and parameter.requires_grad and parameter._grad is None:
            parameter._grad = zeros_like(parameter)
        if gradients and (grad := parameter.grad) is not None:
            parameter._pin_grad(grad)
            memo[id(grad)] = grad
        if values and gradients:
            memo[id(parameter)] = parameter
    for _, buffer in module._present("_buffer_names") if values and module._owns_buffers else ():
        copying.substitute_storage(memo, buffer, buffer.dtype)
        memo[id(buffer)] = buffer


def _flat_layout(tensors: Sequence[Tensor]) -> tuple[int, list[ViewLayout]]:
    """The size of a vector for these tensors, and the place of each in it."""
    span_of = {t: s for s in spans(tensors, join_neighbours=False) for t in s.tensors}
    overlapping = {id(s) for s in {id(s): s for s in span_of.values()}.values() if _overlaps(s)}
    starts: dict[object, int] = {}
    size, places = 0, []
    for tensor in tensors:
        span = span_of[tensor]
        # Different views of the same elements keep their arrangement; all else becomes row-major.
        if id(span) in overlapping:
            key, length, place = (id(span), None), len(span), span.place(tensor)
        else:
            shape = tensor._shape
            strides = tuple(int(np.prod(shape[axis + 1 :])) for axis in range(len(shape)))
            key, length = (id(span), span.place(tensor)), tensor.numel()  # type: ignore[assignment]
            place = ViewLayout(shape, strides, 0)
        if key not in starts:
            starts[key], size = size, size + length
        places.append(place._replace(offset=starts[key] + place.offset))
    return size, places


def _overlaps(span: Span) -> bool:
    """Whether two different views have an element in common. Interleaved ones do not."""
    places = set(map(span.place, span.tensors))
    if len(places) == 1:
        return False
    memory = np.empty(len(span), np.uint8)  # never touched
    views = [np.ndarray(p.shape, np.uint8, memory, p.offset, p.strides) for p in places]
    return any(np.shares_memory(*pair) for pair in itertools.combinations(views, 2))


def _flattened(tensors: Sequence[Tensor], size: int, places: Sequence[ViewLayout]) -> Tensor:
    """The vector that holds the tensors at these places: their own, if there is one."""
    first = _native.detach(tensors[0])
    pairs = list(zip(tensors, places, strict=True))
    if first._storage_len == size and all(
        tensor._storage_id == first._storage_id and ViewLayout.of(tensor) == place
        for tensor, place in pairs
        if tensor.numel()
    ):
        return _native.detach(_native.as_strided(first, [size], [1], 0))
    flat = _native.full([size], 0, first.dtype, first.device)
    for tensor, place in pairs:
        _native.copy_(place.within(flat), _native.detach(tensor))
    return flat
