"""Watches the Python state that a function can reach, which is found without running it.

The search follows closures, containers, and all attributes of modules. Of other objects, classes
and globals it follows the names that the user's code mentions. faltung's own code is trusted to
depend on nothing else.
"""

import dis
import functools
import operator
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from enum import Enum
from itertools import chain
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from types import SimpleNamespace as Namespace
from typing import Any

from faltung._capture.replay.form import CONSTANTS
from faltung._core.tensor import Tensor
from faltung.nn._module import Module
from faltung.optim import Optimizer
from faltung.optim.lr_scheduler import LRScheduler

_VALUES = (*CONSTANTS, slice, range, Enum, type(...))
# Their state is not watched.
_SEALED_PACKAGES = sys.stdlib_module_names | {"numpy"}
# Of a class, what no step runs.
_BETWEEN_STEPS = {"__init__", "__new__", "__repr__", "extra_repr", "reset_parameters", "train"}
_MISSING = object()


class StateWatch:
    """A snapshot of what `function` can reach.

    Attributes:
        tensors: all that it found.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.tensors: list[Tensor] = []
        self._containers: list[Collection[Any]] = []
        self._slots: list[Callable[[], Any]] = []
        self._names: set[str] = set()
        self._namespaces: list[tuple[Mapping[str, Any], set[str]]] = []
        self._visited: dict[int, object] = {}
        self._waiting: list[Any] = [function]
        while self._waiting:
            while self._waiting:
                self._visit(self._waiting.pop())
            for namespace, followed in self._namespaces:
                for name in sorted((self._names - followed).intersection(namespace)):
                    followed.add(name)
                    self._follow(functools.partial(namespace.get, name, _MISSING))
        self._snapshot = self._contents()

    def is_unchanged(self) -> bool:
        now, then = self._contents(), self._snapshot
        return len(now) == len(then) and (
            all(map(operator.is_, now, then)) or all(map(_is_alike, now, then))
        )

    def _contents(self) -> list[Any]:
        containers = self._containers
        slots = map(operator.call, self._slots)
        return [*map(len, containers), *chain.from_iterable(containers), *slots]

    def _follow(self, read: Callable[[], Any]) -> None:
        self._slots.append(read)
        self._waiting.append(read())

    def _follow_all(self, items: Collection[Any]) -> None:
        self._containers.append(items)
        self._waiting.extend(items)

    def _visit(self, value: Any) -> None:
        if isinstance(value, _VALUES) or value is _MISSING or id(value) in self._visited:
            return
        self._visited[id(value)] = value
        match value:
            case Tensor():
                self.tensors.append(value)
            case dict():
                self._containers.append(value.keys())
                self._follow_all(value.values())
            case list() | tuple() | set() | frozenset():
                self._follow_all(value)
            case MethodType():
                self._waiting += value.__func__, value.__self__
            case staticmethod() | classmethod():
                self._waiting.append(value.__func__)
            case property():
                self._waiting += value.fget, value.fset
            case functools.partial():
                self._waiting += value.func, value.args, value.keywords
            case ModuleType():
                if _package(value.__name__) != "faltung":
                    self._namespaces.append((vars(value), set()))
            case Optimizer() | LRScheduler():
                self._visit_live(value)
            case type() | FunctionType() | BuiltinFunctionType():
                self._visit_code(value)
            case _:
                self._visit_object(value)

    def _visit_live(self, live: Optimizer | LRScheduler) -> None:
        """Its `step` runs in every replay, so its state may change."""
        if isinstance(live, Optimizer):
            self._slots.append(lambda: len(live.param_groups))
            self._waiting += [group["params"] for group in live.param_groups]
            self._waiting.append(type(live).zero_grad)

    def _visit_code(self, value: Any) -> None:
        package = _package(value.__module__)
        if isinstance(value, BuiltinFunctionType) and not isinstance(
            value.__self__, ModuleType | type(None)
        ):
            self._waiting.append(value.__self__)
        elif package in _SEALED_PACKAGES:
            return
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, type) and package != "faltung":
            self._visit_class(value)

    def _visit_function(self, function: FunctionType) -> None:
        for cell in function.__closure__ or ():
            self._follow(functools.partial(_in_cell, cell))
        self._waiting += function.__defaults__, function.__kwdefaults__
        # A wrapper has the `__module__` of what it wraps.
        if _package(function.__globals__.get("__name__")) == "faltung":
            return
        self._namespaces.append((vars(function), set()))
        global_names, names = _mentioned(function.__code__)
        self._names |= names
        for name in global_names:
            self._follow(functools.partial(function.__globals__.get, name, _MISSING))

    def _visit_class(self, cls: type) -> None:
        self._waiting += cls.__bases__
        self._namespaces.append((vars(cls), set()))
        ours = [base for base in cls.__mro__ if _package(base.__module__) == "faltung"]
        # Python and faltung call some methods that the user's code never names.
        for name, member in vars(cls).items():
            is_called = name.startswith("__") or any(hasattr(base, name) for base in ours)
            is_method = isinstance(member, FunctionType | staticmethod | classmethod | property)
            if is_called and is_method and name not in _BETWEEN_STEPS:
                self._follow(functools.partial(vars(cls).get, name, _MISSING))

    def _visit_object(self, value: object) -> None:
        cls = type(value)
        package = _package(cls.__module__)
        is_plain = cls.__new__ is object.__new__ and package not in _SEALED_PACKAGES
        if package == "faltung" and "__wrapped__" in getattr(value, "__dict__", ()):
            self._waiting.append(vars(value)["__wrapped__"])
        elif isinstance(value, Module) or package == "faltung":
            self._waiting += cls, getattr(value, "__dict__", None)
        elif hasattr(value, "__dict__") and (is_plain or _is_namespace(cls)):
            self._waiting.append(cls if is_plain else None)
            self._containers.append(vars(value).keys())
            self._namespaces.append((vars(value), set()))


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _is_namespace(cls: type) -> bool:
    return cls is Namespace or (cls.__module__, cls.__name__) == ("argparse", "Namespace")


def _in_cell(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _is_alike(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, CONSTANTS) and repr(a) == repr(b))


@functools.lru_cache(maxsize=1024)
def _mentioned(code: CodeType) -> tuple[list[str], set[str]]:
    """The globals that it loads, and the attributes that it names."""
    steps = [step for part in _with_nested(code) for step in dis.get_instructions(part)]
    return (
        sorted({step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}),
        {step.argval for step in steps if step.opname.endswith(("_ATTR", "_METHOD"))},
    )


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
