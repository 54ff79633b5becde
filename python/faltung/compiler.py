"""What model files ask of PyTorch's compiler, which never runs here. None changes anything."""

from collections.abc import Callable
from typing import Any

__all__ = ["disable", "is_compiling", "is_dynamo_compiling", "is_exporting"]


def disable(
    fn: Callable[..., Any] | None = None, recursive: bool = True, *, reason: str | None = None
) -> Any:
    """Returns `fn` as it is, as `@disable` or `@disable()`. It ignores `recursive` and `reason`."""
    return disable if fn is None else fn


def is_compiling() -> bool:
    """False, also within `compile` and `freeze`: those run a model's Python as it is."""
    return False


is_dynamo_compiling = is_exporting = is_compiling
