"""Calls whose arguments are the numbered results of earlier ones.

Arguments are described by *templates*, which are plain data. A tuple, a list or a slice holds
templates, and anything else but a dict stands for itself. The dicts are:

- `{"value": number}`, an earlier result;
- `{"name": name}`, one of `NAMED`;
- `{"keys": keys, "items": templates, "kind": kind}`, a `dict`, an `OrderedDict`, or else a named
  tuple whose class is called `kind`.
"""

import functools
import operator
from collections import OrderedDict, namedtuple
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from faltung._core.types import MemoryFormat

Template: TypeAlias = Any
Values: TypeAlias = list[Any]

NAMED: dict[str, Any] = {"ellipsis": ..., **MemoryFormat.__members__}


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def _parts(template: Template) -> Sequence[Template]:
    if isinstance(template, slice):
        return template.start, template.stop, template.step
    if isinstance(template, dict):
        return template.get("items", ())  # type: ignore[no-any-return]
    return template if isinstance(template, tuple | list) else ()


def _is_result(template: Template) -> bool:
    return isinstance(template, dict) and "value" in template


def numbers_in(template: Template) -> Iterator[int]:
    if _is_result(template):
        yield template["value"]
    for part in _parts(template):
        yield from numbers_in(part)


@functools.cache
def _container(kind: str, *keys: Any) -> Callable[[list[Any]], Any]:
    if kind in ("dict", "OrderedDict"):
        mapping = dict if kind == "dict" else OrderedDict
        return lambda items: mapping(zip(keys, items, strict=True))
    return namedtuple(kind, keys)._make  # type: ignore[attr-defined, no-any-return]


def compile_template(template: Template) -> Callable[[Values], Any]:
    """A function that makes the described value from the results so far."""
    join: Callable[[list[Any]], Any]
    match template:
        case {"value": number}:
            return operator.itemgetter(number)
        case {"name": name}:
            return lambda _: NAMED[name]
        case {"keys": keys, "kind": kind}:
            join = _container(kind, *keys)
        case slice():
            join = lambda bounds: slice(*bounds)  # noqa: E731
        case tuple() | list():
            join = tuple if isinstance(template, tuple) else list
        case _:
            return lambda _: template
    parts = list(map(compile_template, _parts(template)))
    return lambda values: join([part(values) for part in parts])


class BoundCall:
    """One call. What is constant in its arguments is built only once."""

    __slots__ = ("_args", "_function", "_kwargs", "_open_args", "_open_kwargs", "reads")

    def __init__(
        self, function: Callable[..., Any], args: Sequence[Template], kwargs: Mapping[str, Template]
    ) -> None:
        self._function = function
        self.reads = list(numbers_in([*args, *kwargs.values()]))
        constants, self._open_args = _split(dict(enumerate(args)))
        self._args = list(constants.values())
        self._kwargs, self._open_kwargs = _split(kwargs)

    def __call__(self, values: Values) -> Any:
        args, kwargs = self._args.copy(), self._kwargs
        for position, build in self._open_args:
            args[position] = build(values)
        if self._open_kwargs:
            kwargs = kwargs | {name: build(values) for name, build in self._open_kwargs}
        return self._function(*args, **kwargs)


def _split(
    templates: Mapping[Any, Template],
) -> tuple[dict[Any, Any], list[tuple[Any, Callable[[Values], Any]]]]:
    """The constants, with None for the others, and what builds those."""
    builders = {key: compile_template(part) for key, part in templates.items()}
    unknown = {key: builders[key] for key, part in templates.items() if [*numbers_in(part)]}
    return {key: None if key in unknown else builders[key]([]) for key in builders}, [
        *unknown.items()
    ]


def flat_call(
    function: Callable[..., Any],
    args: Sequence[Template],
    kwargs: Mapping[str, Template],
    constants: dict[int, Any],
) -> tuple[Callable[..., Any], Callable[[Any], Sequence[Any]]]:
    """A function, and what fetches its arguments from the results and the `constants` together.

    Kernels leave nothing in the caches, so each object that a call touches costs a cache miss. The
    usual call needs only an `itemgetter`, for which its constants get negative numbers.
    """

    def number_of(template: Template) -> int:
        if _is_result(template):
            return template["value"]  # type: ignore[no-any-return]
        constants[number := ~len(constants)] = compile_template(template)([])
        return number

    nested = [*(arg for arg in args if not _is_result(arg)), *kwargs.values()]
    if len(args) < 2 or [*numbers_in(nested)]:
        return BoundCall(function, args, kwargs), lambda values: (values,)
    named, _ = _split(kwargs)
    fetch = operator.itemgetter(*map(number_of, args))
    return functools.partial(function, **named) if named else function, fetch


def last_reads(reads: Sequence[Sequence[int]], kept: Collection[int]) -> list[list[int]]:
    """For each step, the values that can be freed after it."""
    last = {number: position for position, numbers in enumerate(reads) for number in numbers}
    freed: list[list[int]] = [[] for _ in reads]
    for number, position in last.items():
        if number not in kept:
            freed[position].append(number)
    return freed
