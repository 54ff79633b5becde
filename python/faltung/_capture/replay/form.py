"""The form of a step's arguments or results: their classes, constants and tensors' layouts."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias, cast

from faltung import _native
from faltung._core.nests import fold
from faltung._core.tensor import Tensor

Form: TypeAlias = tuple[Hashable, ...]

CONSTANTS = (type(None), bool, int, float, complex, str, bytes, _native.dtype, _native.device)


def form_of(value: Any, tensors: list[Tensor]) -> Form:
    """Appends each distinct tensor in `value` to `tensors`."""

    def layout(tensor: Tensor) -> Form:
        place = next((i for i, known in enumerate(tensors) if known is tensor), len(tensors))
        tensors[place:] = tensors[place:] or [tensor]
        return Tensor, place, tensor._shape, tensor._strides, tensor.dtype, tensor.device

    def join(container: Any, forms: list[Form]) -> Form:
        if isinstance(container, dict):
            pairs = zip(container, forms, strict=True)
            forms = [(list, tuple, form_of(key, tensors), form) for key, form in pairs]
        return list, type(container), *forms

    return cast("Form", fold(value, layout, _constant, join))


def _constant(value: object) -> Form:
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
