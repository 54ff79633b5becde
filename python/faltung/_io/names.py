"""The names that files know classes and functions under.

A name is only ever looked up among what is already defined. faltung's own have names such as
`faltung.nn.Conv2d`, which say nothing of the private module that holds them.
"""

import argparse
import importlib
import types
from collections.abc import Callable
from functools import cache
from typing import Any

from faltung import _ops
from faltung._core.subclasses import with_subclasses
from faltung._io.plain import Record, full_name
from faltung._io.reading import BadFile, LoadOptions
from faltung.nn import Module, functional

_PACKAGES_WITH_MODULES = tuple(
    f"faltung.{name}"
    for name in ("_pytorch", "audio", "data", "distributed", "models", "nn", "onnx", "optim")
)
OWN_PREFIX = "faltung."

# The user's, in the order of registration.
registered: dict[str, Any] = {}


@cache
def _built_in() -> dict[str, Any]:
    table = {f"faltung.nn.functional.{n}": getattr(functional, n) for n in functional.__all__}
    for name, value in vars(importlib.import_module("faltung")).items():
        if isinstance(value, types.FunctionType) and value.__module__.startswith(_ops.__name__):
            table[OWN_PREFIX + name] = value
    return table | {
        "faltung.serialization.Record": Record,
        "argparse.Namespace": argparse.Namespace,
        "types.SimpleNamespace": types.SimpleNamespace,
    }


def name_of(thing: Any) -> str | None:
    """The name of a class or function, or None if it cannot have one."""
    for table in (_built_in(), registered):
        for name, known in reversed(table.items()):
            if known is thing:
                return name
    return default_name(thing)


def default_name(thing: Any) -> str | None:
    package = ".".join(thing.__module__.split(".")[:2])
    if package.startswith(OWN_PREFIX):
        is_module = isinstance(thing, type) and issubclass(thing, Module)
        known = is_module and package in _PACKAGES_WITH_MODULES
        return f"{package}.{thing.__name__}" if known else None
    return thing.__qualname__.rpartition("<locals>.")[2] if thing.__name__.isidentifier() else None


def enter(table: dict[str, Any], thing: Any, name: str) -> None:
    """Its full name is entered too, which tells it from a namesake that is entered later."""
    is_default = hasattr(thing, "__qualname__") and name == default_name(thing)
    for key in [full_name(thing), name] if is_default else [name]:
        table.pop(key, None)
        table[key] = thing


def given_for_pickle(name: str, options: LoadOptions) -> Any:
    """The user's class or function that a pickle means by `module.name`, or None."""
    parts, table = name.split(".", 16), {**registered, **options.classes}
    endings = (".".join(parts[start:]) for start in range(len(parts)))
    return next((table[ending] for ending in endings if ending in table), None)


def look_up(name: str, options: LoadOptions) -> Any:
    """The class or function of that name."""
    for table in (options.classes, registered, _built_in()):
        if name in table:
            return table[name]
    is_own = name.startswith(OWN_PREFIX)
    for package in _PACKAGES_WITH_MODULES:
        if name.startswith(f"{package}."):
            importlib.import_module(package)
    given = {**registered, **options.classes}
    # An alias may go by the bare name of a nested class, which is all that early files have.
    alias = given.get(bare := name.rpartition(".")[2])
    if alias is not None and not is_own and getattr(alias, "__name__", None) != bare:
        return alias
    known = [thing for thing in given.values() if hasattr(thing, "__qualname__")]
    for things in known, list(with_subclasses(Module)) if is_own or options.any_module else []:
        for spell in default_name, full_name, lambda thing: thing.__name__:
            # A class that was defined again, as happens in notebooks, counts once: the latest.
            found = {full_name(thing): thing for thing in things if _is_named(thing, spell, name)}
            if len(found) == 1:
                return found.popitem()[1]
            if found:
                raise BadFile(
                    f"it needs {name!r}, which could be any of {sorted(found)}; say which, as in "
                    f"load(path, classes={{{name!r}: ...}})"
                )
    if is_own:
        raise BadFile(f"it holds a {name}, which this version of faltung lacks; upgrade faltung")
    raise BadFile(
        f"it needs {name!r}, which is not part of faltung; pass it in, as in "
        f"load(path, classes=[{name}]), or register it with faltung.serialization.register"
    )


def _is_named(thing: Any, spell: Callable[[Any], str | None], name: str) -> bool:
    """A user's `Linear` is not faltung's."""
    is_own = thing.__module__.startswith(OWN_PREFIX)
    return spell(thing) == name and is_own == name.startswith(OWN_PREFIX)
