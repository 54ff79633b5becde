"""Writes the API reference in docs/api from the docstrings. Run it after changing any."""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import faltung

DIRECTORY = Path(__file__).parent / "api"
NOTICE = "<!-- Written by docs/build_api.py from the docstrings. Edit those instead. -->"


def pages() -> dict[str, str]:
    """The text of each file of the reference, by name."""
    texts, rows, seen = {}, ["| Module | Contents |", "| --- | --- |"], set()
    for module in public_modules(faltung):
        name, contents = module.__name__, exports(module)
        # A module that only repeats earlier ones is there for the sake of PyTorch's import paths.
        if identities := {id(member) for member in contents.values()} - seen:
            seen |= identities
            texts[f"{name}.md"] = page(module, contents)
            rows.append(f"| [`{name}`]({name}.md) | {docstring(module).splitlines()[0]} |")
    return texts | {"README.md": joined(["# API reference", "\n".join(rows)])}


def public_modules(package: ModuleType) -> Iterator[ModuleType]:
    yield package
    for child in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if not child.name.startswith("_"):
            yield from public_modules(importlib.import_module(f"{package.__name__}.{child.name}"))


def exports(module: ModuleType) -> dict[str, Any]:
    names = getattr(module, "__all__", [n for n in dir(module) if not n.startswith("_")])
    found = {name: getattr(module, name) for name in sorted(names, key=lambda n: (n.lower(), n))}
    return {name: member for name, member in found.items() if not inspect.ismodule(member)}


def docstring(member: Any) -> str:
    return inspect.cleandoc(member.__doc__ or "")


def joined(paragraphs: list[str]) -> str:
    return "\n\n".join(filter(None, [NOTICE, *paragraphs])) + "\n"


def page(module: ModuleType, contents: dict[str, Any]) -> str:
    parts, values = [f"# `{module.__name__}`", docstring(module)], []
    for name, member in contents.items():
        if inspect.isclass(member) or is_function(member):
            parts += [f"## `{name}{signature(member, is_method=False)}`", docstring(member)]
            parts += members(member) if inspect.isclass(member) else []
        else:
            values.append(f"`{name}`")
    return joined([*parts, "## Values", ", ".join(values)] if values else parts)


def members(cls: type) -> list[str]:
    """The documented methods and properties of a class, with those of its private bases."""
    found: dict[str, Any] = {}
    for base in cls.__mro__:
        if base is not cls and not is_private(base):
            break
        found = dict(vars(base)) | found
    parts, shared = [], []
    for name, attribute in sorted(found.items()):
        member = getattr(attribute, "__func__", attribute)
        is_api = is_function(member) or inspect.isdatadescriptor(member)
        if name.startswith("_") or not is_api or not member.__doc__:
            continue
        if inspect.isfunction(member) and getattr(faltung, name, None) is member:
            shared.append(f"`{name}`")
        else:
            title = f"### `{cls.__name__}.{name}{signature(member, is_method=True)}`"
            parts += [title, docstring(member)]
    if shared:
        parts.insert(0, f"These functions are methods too: {', '.join(shared)}.")
    return parts


def is_function(member: Any) -> bool:
    return inspect.isroutine(member) and callable(member)


@functools.cache
def is_private(cls: type) -> bool:
    """Whether a class is faltung's own, but has no entry in the reference."""
    modules = public_modules(faltung)
    is_public = any(cls.__name__ in getattr(module, "__all__", ()) for module in modules)
    return cls.__module__.startswith("faltung") and not is_public and cls is not faltung.Tensor


def signature(member: Any, is_method: bool) -> str:
    """The parameters and their defaults, without annotations."""
    if inspect.isclass(member):
        constructors = [member.__init__, member.__new__]
        member, is_method = next(filter(inspect.isfunction, constructors), None), True
    if not is_function(member):
        return ""
    parameters = list(inspect.signature(member).parameters.values())
    # A tensor's methods call the tensor `input`.
    if is_method and parameters and parameters[0].name in ("self", "cls", "input"):
        del parameters[0]
    plain = [p.replace(annotation=p.empty, default=shown(p.default)) for p in parameters]
    return str(inspect.Signature(plain))


class Named(str):
    """A default that prints as its name rather than its address."""

    __repr__ = str.__str__


def shown(default: Any) -> Any:
    is_named = callable(default) and default is not inspect.Parameter.empty
    return Named(default.__name__) if is_named else default


if __name__ == "__main__":
    DIRECTORY.mkdir(exist_ok=True)
    for stale in DIRECTORY.glob("*.md"):
        stale.unlink()
    for file_name, text in pages().items():
        (DIRECTORY / file_name).write_text(text, encoding="utf-8")
