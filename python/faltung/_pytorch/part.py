"""The modules that hold a converted model's members."""

import functools
import sys
from typing import Any

from faltung import nn
from faltung.nn._module.hooks import Hook, RemovableHandle


@functools.cache
def _names_in(path: str) -> tuple[str, ...]:
    """All paths share one copy of each name, which then stays in the cache."""
    return tuple(map(sys.intern, path.split("."))) if path else ()


def member_at(model: nn.Module, path: str, kind: type = nn.Module) -> Any:
    member: Any = model
    try:
        for name in _names_in(path):
            member = member.__dict__[name]
    except (AttributeError, KeyError):
        member = None
    if not isinstance(member, kind):
        raise AttributeError(
            f"forward needs a {kind.__name__} at {path!r}, but it was removed or replaced"
        )
    return member


class Part(nn.Module):
    """Holds the members of one of the model's own modules. The whole model runs its code."""

    def __init__(self, class_name: str) -> None:
        super().__init__()
        self._class_name = class_name

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            f"{self._class_name} runs only as a part of its converted model; "
            "to call it alone, give it to from_torch"
        )

    def _add_hook(self, hook: Hook, prepend: bool) -> RemovableHandle:
        if type(self) is Part:
            raise NotImplementedError(
                f"{self._class_name} is not called in its converted model, so a hook would never "
                "run; put it on a standard layer, or on the PyTorch module before from_torch"
            )
        return super()._add_hook(hook, prepend)

    def __getitem__(self, key: int | str) -> nn.Module:
        """A child by its position or name, as in the `Sequential` or `ModuleDict` that it was."""
        return member_at(self, self._name_of(key))  # type: ignore[no-any-return]

    def __setitem__(self, key: int | str, child: nn.Module) -> None:
        self._modules[self._name_of(key)] = child

    def _name_of(self, key: int | str) -> str:
        return key if isinstance(key, str) else list(self._modules)[key]

    def _get_name(self) -> str:
        return self._class_name
