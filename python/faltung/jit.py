"""TorchScript's decorators and questions, for model files that use them. None changes anything."""

from collections.abc import Callable
from typing import Any, Final, TypeVar

__all__ = [
    "Final",
    "annotate",
    "export",
    "ignore",
    "interface",
    "is_scripting",
    "is_tracing",
    "script",
    "script_if_tracing",
    "unused",
]

T = TypeVar("T")


def script(obj: T, *_args: Any, **_kwargs: Any) -> T:
    """Returns the function, class or module as it is. To leave Python, use `freeze`."""
    return obj


export = interface = script_if_tracing = unused = script


def ignore(drop: Callable[..., Any] | bool = False, **_kwargs: Any) -> Any:
    """Returns the function as it is, as `@ignore` and as `@ignore()`."""
    return drop if callable(drop) else script


def annotate(the_type: object, the_value: T) -> T:
    """Returns the value."""
    return the_value


def is_scripting() -> bool:
    """False."""
    return False


def is_tracing() -> bool:
    """False, also while `freeze` records a model: that follows sizes by itself."""
    return False
