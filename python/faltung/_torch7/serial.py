"""What a save, a pickle or a copy of a module holds."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, cast

from faltung import _native
from faltung._core import copying
from faltung._core.memory import identity
from faltung._core.tensor import Tensor
from faltung._ops.factories import zeros_like
from faltung._torch7.protocol import Protocol, without_transients
from faltung.nn._module.nested import BOOKKEEPING, held, own_parameters, reachable
from faltung.nn._module.tree import Tree
from faltung.nn.parameter import Parameter

if TYPE_CHECKING:
    from faltung.nn._layers.serial import Serial
    from faltung.nn._module import Module

# The key under which a module's state has its parameters' gradients.
GRADIENTS = "_gradients"
# What `serial_mode` and `get_serial_state` call them.
_GRADS = "grads"
# In a memo, it makes a deep copy keep all gradients. Otherwise only fixed ones come along.
WITH_GRADIENTS = -1

# Copies go through `__getstate__`, which users override, but the serial mode is not for them.
_is_copy = ContextVar("is_copy", default=False)


class DroppedGradient:
    """Stands for a shared gradient that is not saved, so that its users can share one again."""

    _live: ClassVar[weakref.WeakValueDictionary[object, Any]] = weakref.WeakValueDictionary()
    buffer: Tensor | None = None

    @classmethod
    def of(cls, grad: Tensor) -> DroppedGradient:
        token: DroppedGradient = cls._live.setdefault((identity(grad), grad._shape), cls())
        return token

    def zeros(self, parameter: Tensor) -> Tensor:
        if self.buffer is None:
            self.buffer = zeros_like(parameter)
        return self.buffer


class Gradient(NamedTuple):
    values: Tensor | DroppedGradient
    pinned: bool


def _emptied(value: Any) -> Any:
    if isinstance(value, Tensor):
        empty = _native.empty((0,), value.dtype, value.device)
        return Parameter(empty, value.requires_grad) if isinstance(value, Parameter) else empty
    return next((kind() for kind in (list, tuple, dict, set) if isinstance(value, kind)), value)


class Serialization(Protocol):
    """dpnn's serial modes, pickling and copying.

    A mode says what `faltung.save` and `pickle` leave out. It never changes the live module, its
    `state_dict()` or a copy. Each setter covers the whole tree, hidden modules too.
    """

    _names_may_be_shadowed = True
    _serial_mode: str | tuple[str, ...] = "heavy"
    # What the medium and light modes leave out. A subclass adds the names of its work buffers.
    medium_empty: ClassVar[tuple[str, ...]] = ("output", "grad_input", "mom_grad_params")
    _serial_class: ClassVar[type[Serial]]  # set where it is defined, since it derives from this

    def heavy_serial(self) -> Self:
        """Saves everything but autograd's graphs. This is the default."""
        return self._set_serial_mode("heavy")

    def medium_serial(self) -> Self:
        """Leaves out `output`, `grad_input`, momentum, and what else `medium_empty` names."""
        return self._set_serial_mode("medium")

    def light_serial(self) -> Self:
        """Leaves out the gradients as well."""
        return self._set_serial_mode("light")

    def serial_mode(self, names: Iterable[str]) -> Self:
        """Saves the tensors and collections of these names empty. `"grads"` are the gradients."""
        names = (names,) if isinstance(names, str) else tuple(names)
        if not all(isinstance(name, str) for name in names):
            raise TypeError(f"serial_mode: expected the names of attributes, but got {names!r}")
        return self._set_serial_mode(names)

    def serial(self, dtype: _native.dtype | None = None) -> Serial:
        """This module within an `nn.Serial`, which saves it in `dtype`."""
        return self._serial_class(cast("Module", self), dtype)

    def get_serial_state(self) -> dict[str, Any]:
        """What a save would hold, as a dict for each module. Tensors are not copied.

        A dict has the module's members and attributes, its class under `"typename"`, and its
        parameters' gradients by name under `"grads"`.
        """
        done: dict[int, tuple[Any, object]] = {}

        def plain(value: Any) -> Any:
            if id(value) in done:
                return done[id(value)][0]
            if type(value) is tuple:
                return tuple(map(plain, value))
            if type(value) is list:
                done[id(value)] = items, _ = list[Any](), value
                items.extend(map(plain, value))
                return items
            if not (isinstance(value, Serialization) or type(value) is dict):
                return value
            done[id(value)] = table, _ = dict[Any, Any](), value
            entries = value._plain_state() if isinstance(value, Serialization) else value
            table.update((key, plain(item)) for key, item in entries.items())
            return table

        return cast("dict[str, Any]", plain(self))

    def _plain_state(self) -> dict[str, Any]:
        state = self.__getstate__()
        grads = {n: g for n, (g, _) in state.pop(GRADIENTS, {}).items() if isinstance(g, Tensor)}
        public = {n: v for n, v in state.items() if n not in BOOKKEEPING and n != "_serial_mode"}
        return {_GRADS: grads, **public, "typename": type(self).__name__}

    def _set_serial_mode(self, mode: str | tuple[str, ...]) -> Self:
        for module in reachable(self):
            vars(module)["_serial_mode"] = mode
        return self

    def _left_out(self) -> Iterable[str]:
        mode = self._serial_mode
        if mode == "heavy" or _is_copy.get():
            return ()
        if not isinstance(mode, str):
            return mode
        names = [name for name in self.medium_empty if not self._is_member(name)]
        return [*names, _GRADS] if mode == "light" else names

    def __getstate__(self) -> dict[str, Any]:
        state = without_transients(vars(self)) | {"_hooks": without_transients(self._hooks)}
        left_out = self._left_out()
        emptied = [n for n in left_out if n in state and n not in BOOKKEEPING]
        state.update((name, _emptied(state[name])) for name in emptied)
        gradients = {}
        for name, parameter in self._present("_parameter_names"):
            if (grad := parameter.grad) is None or name in left_out:
                continue
            if _GRADS not in left_out:
                gradients[name] = Gradient(grad, parameter._grad_pinned)
            elif parameter._grad_pinned:
                gradients[name] = Gradient(DroppedGradient.of(grad), True)
        return state | {GRADIENTS: gradients} if gradients else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes = vars(self)
        attributes.update(state)
        for name, (grad, pinned) in attributes.pop(GRADIENTS, {}).items():
            parameter = attributes[name]
            if isinstance(grad, DroppedGradient):
                grad = grad.zeros(parameter)
            if pinned:
                parameter._pin_grad(grad)
            else:
                parameter.grad = grad

    def __copy__(self) -> Self:
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = type(self).__new__(type(self))
        token = _is_copy.set(True)
        try:
            state = self.__getstate__()
        finally:
            _is_copy.reset(token)
        if GRADIENTS in state and WITH_GRADIENTS not in memo:
            state[GRADIENTS] = {n: grad for n, grad in state[GRADIENTS].items() if grad.pinned}
        for tensor in _tensors_of(self):
            if not tensor.is_leaf and id(tensor) not in memo:
                memo[id(tensor)] = copy.deepcopy(_native.detach(tensor), memo)
        twin.__setstate__(copy.deepcopy(state, memo))
        return twin


def _tensors_of(module: Tree) -> list[Tensor]:
    grads = (parameter.grad for parameter in own_parameters(module))
    return [*held(Tensor, module), *(grad for grad in grads if grad is not None)]


def with_dtype(root: Module, dtype: _native.dtype) -> Module:
    """The tree with its floats in `dtype`, to be saved. It shares what needs no conversion."""
    tensors = [tensor for module in reachable(root) for tensor in _tensors_of(module)]
    dtypes = [dtype if tensor.dtype.is_floating_point else tensor.dtype for tensor in tensors]
    if dtypes == [tensor.dtype for tensor in tensors]:
        return root
    memo: dict[int, Any] = {WITH_GRADIENTS: True}
    for tensor, wanted in zip(tensors, dtypes, strict=True):
        copying.substitute_storage(memo, tensor, wanted)
    return copy.deepcopy(root, memo)


def is_being_copied() -> bool:
    """Whether `__getstate__` was called for a copy, and not for a save."""
    return _is_copy.get()
