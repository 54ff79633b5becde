"""A nesting of tensors as a list, and a description from which it can be put together again."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from faltung._core.nests import fold
from faltung._core.tensor import Tensor

# The description in frozen files. An int is the place of a tensor among the outputs. Others are
# None, {"tuple": [nestings]}, {"list": [nestings]} or {"dict": [[key, nesting]]}.
Nesting: TypeAlias = Any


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
