"""TorchScript's decorators and questions, for model files that use them. None changes anything."""

import builtins
from collections.abc import Callable
from types import UnionType
from typing import Any, Final, TypeVar, Union, get_args, get_origin

__all__ = [
    "Final",
    "TracerWarning",
    "annotate",
    "export",
    "ignore",
    "interface",
    "is_scripting",
    "is_tracing",
    "isinstance",
    "script",
    "script_if_tracing",
    "unused",
]

T = TypeVar("T")


class TracerWarning(Warning):
    """For the filters that name it. Nothing here issues it."""


def script(obj: T, *_args: Any, **_kwargs: Any) -> T:
    """Returns `obj`, a function, class or module, as it is. To leave Python, use `freeze`."""
    return obj


export = interface = script_if_tracing = unused = script


def ignore(drop: Callable[..., Any] | bool = False, **_kwargs: Any) -> Any:
    """Returns the function as it is, as `@ignore` or as `@ignore(drop=True)`."""
    return drop if callable(drop) else script


def annotate(the_type: object, the_value: T) -> T:
    """Returns `the_value`, and ignores `the_type`."""
    return the_value


def is_scripting() -> bool:
    """False."""
    return False


def is_tracing() -> bool:
    """False, also while `freeze` records a model: that follows sizes by itself."""
    return False


def isinstance(obj: object, target_type: Any) -> bool:
    """`isinstance(obj, target_type)`, also for types such as `list[Tensor]` and `Optional[int]`."""
    origin, parts = get_origin(target_type), get_args(target_type)
    if origin in (Union, UnionType) or type(target_type) is tuple:
        return any(isinstance(obj, option) for option in parts or target_type)
    if origin is None:
        return target_type is Any or builtins.isinstance(obj, target_type)
    if origin not in (list, tuple, dict) or not parts:
        raise TypeError(
            "jit.isinstance: takes lists, tuples and dicts with the types of their items, "
            f"such as list[int], but got {target_type}"
        )
    items: Any = obj
    if not builtins.isinstance(obj, origin):
        return False
    if origin is dict:
        return all(isinstance(k, parts[0]) and isinstance(v, parts[1]) for k, v in items.items())
    if origin is list or parts[-1] is ...:
        return all(isinstance(item, parts[0]) for item in items)
    return len(items) == len(parts) and all(map(isinstance, items, parts))
