"""The one function of `torch.fx` that model files call as they are imported."""

from typing import TypeVar

__all__ = ["wrap"]

T = TypeVar("T")


def wrap(fn_or_name: T) -> T:
    """Returns the function or name as it is. There is no symbolic tracer to hide it from."""
    return fn_or_name
