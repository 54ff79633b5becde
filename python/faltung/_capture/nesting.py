"""A nesting of tensors as a list, and a description from which it can be put together again."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias, cast

from faltung import _native
from faltung._core.nests import fold
from faltung._core.tensor import Tensor

# The description in frozen files. An int is the place of a tensor among the outputs. Others are
# None, {"tuple": [nestings]}, {"list": [nestings]} or {"dict": [[key, nesting]]}.
Nesting: TypeAlias = Any
# The description that chooses a CUDA graph. It keeps classes, constants and layouts.
Form: TypeAlias = tuple[Hashable, ...]

CONSTANTS = (type(None), bool, int, float, complex, str, bytes, _native.dtype, _native.device)


def flatten(feature: str, result: object, tensors: list[Tensor]) -> Nesting:
    """Appends each tensor in `result` to `tensors`. `feature` is the name in error messages."""

    def place(tensor: Tensor) -> int:
        tensors.append(tensor)
        return len(tensors) - 1

    def only_none(value: object) -> None:
        if value is not None:
            raise TypeError(
                f"{feature}: forward must return tensors, alone or in tuples, lists and dicts, but "
                f"returned {type(value).__name__}"
            )

    def join(container: Any, items: list[Nesting]) -> Nesting:
        if not isinstance(container, dict):
            return {"tuple" if isinstance(container, tuple) else "list": items}
        if any(type(key) not in (str, int) for key in container):
            only_none(container)
        return {"dict": [list(pair) for pair in zip(container, items, strict=True)]}

    return fold(result, place, only_none, join)


def nest(nesting: Nesting, outputs: Sequence[Any]) -> Any:
    """Arranges outputs as the model returned them."""
    match nesting:
        case int() if 0 <= nesting < len(outputs):
            return outputs[nesting]
        case {"tuple": [*items]}:
            return tuple(nest(item, outputs) for item in items)
        case {"list": [*items]}:
            return [nest(item, outputs) for item in items]
        case {"dict": [*pairs]}:
            return {key: nest(item, outputs) for key, item in pairs}
        case None:
            return None
    raise ValueError(f"the frozen model is damaged: its outputs cannot be arranged as {nesting}")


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
