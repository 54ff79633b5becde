"""Checks and conversions of arguments that several layers and functions take."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from faltung._core.sizes import as_index
from faltung._core.tensor import Tensor

Ints: TypeAlias = int | Sequence[int]
Padding: TypeAlias = str | int | Sequence[int | Sequence[int]]


def checked_int(op: str, name: str, value: Any, least: int | None = None) -> int:
    """`value` as an int, which must be `least` or more."""
    try:
        number = value if type(value) is int else as_index(value)
    except TypeError:
        raise TypeError(f"{op}: {name} must be an integer, but got {value!r}") from None
    if least is not None and number < least:
        raise ValueError(f"{op}: {name} must be at least {least}, but got {number}")
    return number


def layer_count(op: str, value: Any, least: int) -> int:
    """Like `checked_int`. More layers than any network has would fill the memory, and slowly."""
    if (count := checked_int(op, "num_layers", value, least)) > 10_000:
        raise ValueError(f"{op}: num_layers must be at most 10000, but got {count}")
    return count


def is_several(value: Any) -> bool:
    """False for a number, also in the form of a tensor or array without dimensions."""
    if type(value) in (int, float, tuple):  # Asking an abstract class is slow.
        return type(value) is tuple
    return isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0


def each_axis(op: str, name: str, value: Any, count: int) -> tuple[Any, ...]:
    """One value for all `count` axes, or one for each, as a tuple of `count`."""
    values = tuple(value) if is_several(value) else (value,)
    if len(values) not in (1, count):
        expected = "one entry" if count == 1 else f"one entry or {count}"
        raise ValueError(f"{op}: {name} must have {expected}, but got {value!r}")
    return values * (count // len(values))


def per_axis(op: str, name: str, value: Any, count: int, least: int | None) -> tuple[int, ...]:
    """Like `each_axis`, for integers of at least `least`."""
    return tuple(checked_int(op, name, item, least) for item in each_axis(op, name, value, count))


def one_of(op: str, name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{op}: {name} must be one of {listed}, but got {value!r}")


def shape_of(op: str, tensor: object, *ranks: int) -> tuple[int, ...]:
    """The shape of a tensor that has one of `ranks` dimensions, if any are given."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{op}: expected a tensor, but got {type(tensor).__name__}")
    shape = tensor._shape
    if ranks and len(shape) not in ranks:
        expected = " or ".join(map(str, ranks))
        raise ValueError(f"{op}: expected an input of {expected} dimensions, but got shape {shape}")
    return shape


def refuse(op: str, **options: object) -> None:
    """Raises if any of these unsupported options is switched on."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"{op}: {name} is not supported")
