"""The two points at which `faltung.distributed` takes part in a backward pass."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from faltung._core.tensor import Tensor

_NOTHING = nullcontext()


class Exchange:
    """What is done with the gradients of parameters. A process on its own leaves them be."""

    def accumulating(self) -> AbstractContextManager[None]:
        """Surrounds whatever adds to `.grad`."""
        return _NOTHING

    def applying(self, grads: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
        """Gets the parameters and gradients of a step that bypasses `.grad`, and may amend them."""
        return grads


current = Exchange()
