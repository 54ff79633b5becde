"""The container that saves a network in another dtype."""

from typing import Any

from faltung._core.types import as_dtype
from faltung._native import dtype as DType
from faltung._torch7.serial import Serialization, is_being_copied, with_dtype
from faltung.nn._module import Module


class Serial(Module):
    """Runs its child `module`. Saves and pickles hold that child's floats in `dtype`, if given.

    The live module keeps its own dtype, and so do copies.
    """

    module: Module

    def __init__(self, module: Module, dtype: DType | None = None) -> None:
        super().__init__()
        self.add_module("module", module)
        self.dtype = None if dtype is None else as_dtype(dtype)
        if self.dtype is not None and not self.dtype.is_floating_point:
            raise TypeError(f"Serial: expected a floating-point dtype, but got {dtype}")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Calls `module(*args, **kwargs)`."""
        return self.module(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if self.dtype is None or is_being_copied():
            return state
        # Its own results are converted along with the child, by a module that holds them all.
        holder = Module()
        vars(holder)["contents"] = {n: state[n] for n in self._converted if n in state}
        return state | dict(with_dtype(holder, self.dtype).contents)

    _converted = ("module", "output", "grad_input")

    def extra_repr(self) -> str:
        return "" if self.dtype is None else f"dtype={self.dtype}"


Serialization._serial_class = Serial
