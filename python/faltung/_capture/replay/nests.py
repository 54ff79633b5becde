"""Arguments and results as a list of tensors, and a hashable form that says the rest."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

from faltung import _native
from faltung._core.tensor import Tensor

Form: TypeAlias = tuple[Hashable, ...]

CONSTANTS = (type(None), bool, int, float, complex, str, bytes, _native.dtype, _native.device)


def flatten(value: Any, tensors: list[Tensor]) -> Form:
    """Appends each distinct tensor in `value` to `tensors`."""
    if isinstance(value, Tensor):
        place = next((i for i, known in enumerate(tensors) if known is value), len(tensors))
        tensors[place:] = tensors[place:] or [value]
        return Tensor, place, value._shape, value._strides, value.dtype, value.device
    if isinstance(value, list | tuple):
        return list, type(value), *[flatten(item, tensors) for item in value]
    if isinstance(value, dict):
        return dict, type(value), *[flatten(pair, tensors) for pair in value.items()]
    if isinstance(value, CONSTANTS):
        return None, value, repr(value)  # 1 equals True, and 0.0 equals -0.0
    raise TypeError(
        "cuda.graph: a step takes and returns tensors, numbers and strings, in tuples, lists and "
        f"dicts, but got a {type(value).__name__}"
    )


def rebuild(form: Any, tensors: Sequence[Tensor]) -> Any:
    kind, detail, *parts = form
    if kind is Tensor:
        return tensors[detail]
    if kind is None:
        return detail
    return getattr(detail, "_make", detail)([rebuild(part, tensors) for part in parts])
