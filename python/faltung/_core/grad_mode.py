"""Switching the recording of gradients on and off, for the current thread."""

import functools
import inspect
import threading
from collections.abc import Callable, Generator
from typing import Any, ParamSpec, Self, TypeVar, cast, overload

from faltung import _native

P = ParamSpec("P")
R = TypeVar("R")


def is_grad_enabled() -> bool:
    """Whether ops on this thread record their gradients."""
    return _native.is_grad_enabled()


class _GradMode:
    """A context manager and decorator. One object may be nested, and used by several threads."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._previous: dict[int, list[bool]] = {}

    def __enter__(self) -> None:
        previous = _native.set_grad_enabled(self._enabled)
        self._previous.setdefault(threading.get_ident(), []).append(previous)

    def __exit__(self, *exception: object) -> None:
        _native.set_grad_enabled(self._previous[threading.get_ident()].pop())

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        if inspect.isgeneratorfunction(function):
            return cast("Callable[P, R]", _decorate_generator(function, self._enabled))
        return functools.wraps(function)(_in_mode(function, self._enabled))


def _in_mode(function: Callable[P, R], enabled: bool) -> Callable[P, R]:
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        previous = _native.set_grad_enabled(enabled)
        try:
            return function(*args, **kwargs)
        finally:
            _native.set_grad_enabled(previous)

    return call


def _decorate_generator(
    function: Callable[P, Generator[Any, Any, R]], enabled: bool
) -> Callable[P, Generator[Any, Any, R]]:
    """The mode holds while the generator runs, and not while its consumer does."""

    @functools.wraps(function)
    def generate(*args: P.args, **kwargs: P.kwargs) -> Generator[Any, Any, R]:
        generator = function(*args, **kwargs)
        resume: Callable[[Any], Any] = generator.send
        message = None
        while True:
            try:
                item = _in_mode(resume, enabled)(message)
            except StopIteration as stop:
                return cast("R", stop.value)
            try:
                resume, message = generator.send, (yield item)
            except BaseException as error:
                resume, message = generator.throw, error

    return generate


class _FixedMode(_GradMode):
    """A mode that also decorates without parentheses."""

    @overload
    def __new__(cls, mode: bool = ..., /) -> Self: ...
    @overload
    def __new__(cls, function: Callable[P, R], /) -> Callable[P, R]: ...  # type: ignore[misc]
    def __new__(cls, function: Any = None, /, **options: bool) -> Any:
        return cls()(function) if callable(function) else super().__new__(cls)


class no_grad(_FixedMode):
    """A context manager or decorator inside which no gradients are recorded.

    Examples:
        >>> weight = ft.ones(2, requires_grad=True)
        >>> with ft.no_grad():
        ...     (weight * 2).requires_grad
        False
    """

    def __init__(self) -> None:
        super().__init__(False)


class enable_grad(_FixedMode):
    """A context manager or decorator that records gradients, even inside `no_grad`."""

    def __init__(self) -> None:
        super().__init__(True)


class inference_mode(_FixedMode):
    """The same as `no_grad`, or with `mode=False` as `enable_grad`.

    Its results are ordinary tensors, which autograd may use later.
    """

    def __init__(self, mode: bool = True) -> None:
        super().__init__(not mode)


class set_grad_enabled(_GradMode):
    """Switches the recording of gradients on or off at once, as `mode` says.

    As a context manager or decorator, it also restores the old mode afterwards.
    """

    def __init__(self, mode: bool) -> None:
        super().__init__(bool(mode))
        self._before: bool | None = _native.set_grad_enabled(self._enabled)

    def _undo(self) -> None:
        if self._before is not None:
            _native.set_grad_enabled(self._before)
            self._before = None

    def __enter__(self) -> None:
        self._undo()
        super().__enter__()

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        self._undo()
        return super().__call__(function)
