"""Gives mkdocstrings the public API as a program sees it after `import faltung`.

Reading the source is not enough. Many names are imported on first use, made by decorators,
attached to `Tensor` or defined in Rust, and nearly all are defined in private modules.
"""

import functools
import importlib
import inspect
import pkgutil
import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import griffe

import faltung

# Classes that users get from a function and never import. They are listed under `RETURNED`.
RETURNED = "faltung.returned"
RETURNED_CLASSES = (
    "faltung._capture.frozen:Frozen",
    "faltung._capture.streaming:Stream",
    "faltung._core.profile:Profile",
    "faltung._core.profile:Step",
    "faltung._ops.complex_pair:ComplexPair",
)
DOCTEST = re.compile(r"^( *)>>> .*(?:\n\1.*\S.*)*", re.MULTILINE)


@functools.cache
def modules() -> dict[str, ModuleType]:
    """The public modules by name, each before its children."""

    def walk(name: str) -> Iterator[tuple[str, ModuleType]]:
        module = importlib.import_module(name)
        yield name, module
        # A module that stands for another has no children of its own.
        if module.__name__ == name:
            for child in pkgutil.iter_modules(getattr(module, "__path__", [])):
                if not child.name.startswith("_"):
                    yield from walk(f"{name}.{child.name}")

    returned = ModuleType(RETURNED, "The classes of objects that functions return.")
    vars(returned).update({c.__name__: c for c in map(pkgutil.resolve_name, RETURNED_CLASSES)})
    return dict(walk("faltung")) | {RETURNED: returned}


def exports(module: ModuleType) -> dict[str, Any]:
    """The public names of a module other than modules, in alphabetical order."""
    names = getattr(module, "__all__", [name for name in dir(module) if name[0] != "_"])
    found = {name: getattr(module, name) for name in sorted(names, key=str.lower)}
    return {name: value for name, value in found.items() if not inspect.ismodule(value)}


def is_value(value: Any) -> bool:
    """Whether something is neither a class nor a function, as a dtype is."""
    return not (inspect.isclass(value) or (inspect.isroutine(value) and callable(value)))


def home(value: Any) -> str | None:
    """The one path under which a class or function has its full description, if it is public."""
    return _homes().get(_identity(value))


def _identity(value: Any) -> tuple[int, str | None]:
    # A wrapper is the same function to a reader, unless it has a docstring of its own.
    return id(inspect.unwrap(value) if inspect.isfunction(value) else value), value.__doc__


@functools.cache
def _homes() -> dict[tuple[int, str | None], str]:
    ranked = []
    for path, module in modules().items():
        for name, value in exports(module).items():
            if not is_value(value):
                is_inside = module is not faltung and f"{value.__module__}.".startswith(f"{path}.")
                rank = (name != value.__name__, not is_inside, path.count("."))
                ranked.append((rank, f"{path}.{name}", _identity(value)))
    return {identity: path for _, path, identity in sorted(ranked, reverse=True)}


def summary(value: Any) -> str:
    """The first paragraph of a docstring, on one line."""
    return " ".join(inspect.cleandoc(value.__doc__ or "").split("\n\n")[0].split())


def _docstring(text: str | None) -> griffe.Docstring | None:
    if not text:
        return None
    # Markdown would take the prompts of an example for quotation marks.
    text = re.sub(r"^Examples:$", "Example:", inspect.cleandoc(text), flags=re.MULTILINE)
    return griffe.Docstring(DOCTEST.sub(r"\1```pycon\n\g<0>\n\1```", text))


def _function(name: str, function: Any, *, skip_first: bool = False) -> griffe.Function:
    try:
        parameters = list(inspect.signature(function).parameters.values())[skip_first:]
    except ValueError:  # Some built-in methods have no signature.
        parameters = []
    kinds = list(griffe.ParameterKind)  # in the order of `inspect`'s
    described = [
        griffe.Parameter(p.name, kind=kinds[p.kind], default=_default(p.default))
        for p in parameters
    ]
    return griffe.Function(name, parameters=griffe.Parameters(*described))


def _default(value: Any) -> str | None:
    if value is inspect.Parameter.empty:
        return None
    return repr(value) if is_value(value) else value.__name__


def _add_constructor(described: griffe.Class, cls: type) -> None:
    constructors = (getattr(cls, name) for name in ("__init__", "__new__"))
    written = next((each for each in constructors if inspect.isfunction(each)), None)
    if written or cls.__text_signature__:
        constructor = _function("__init__", written or cls, skip_first=written is not None)
        described.set_member("__init__", constructor)


def _add_members(described: griffe.Class, cls: type) -> None:
    """Adds the methods and properties of a class, but for those that a public base describes."""
    bases = [base for base in cls.__mro__[1:] if home(base)]
    if bases and described.docstring:
        described.docstring.value += f"\n\nIt is a subclass of {_link(home(bases[0]))}."
    for name in sorted(dir(cls), key=str.lower):
        owner = next((base for base in cls.__mro__ if name in vars(base)), object)
        is_ours = owner.__module__.startswith("faltung")
        is_public = name[0] != "_" or name == "__call__"
        if not (is_ours and is_public) or any(owner in base.__mro__ for base in bases):
            continue
        stored, value = vars(owner)[name], getattr(cls, name)
        if not value.__doc__ and any(hasattr(base, name) for base in bases):
            continue  # such as `forward`, which the class itself describes
        if not is_value(value):
            is_bound = isinstance(stored, staticmethod) or hasattr(value, "__self__")
            member: griffe.Object = _function(name, value, skip_first=not is_bound)
            member.docstring = _docstring(_description(value, f"{described.path}.{name}"))
        else:
            member = griffe.Attribute(name)
            member.docstring = _docstring(value.__doc__ if hasattr(stored, "__get__") else None)
        described.set_member(name, member)


def _description(value: object, path: str) -> str | None:
    if (first := home(value)) and first != path:
        return f"{summary(value)} See {_link(first)}."
    return value.__doc__


def _link(path: str | None) -> str:
    return f"[`{path}`][{path}]"


def _add(module: griffe.Module, name: str, value: Any) -> None:
    if is_value(value):
        module.set_member(name, griffe.Attribute(name))
        return
    described = griffe.Class(name) if inspect.isclass(value) else _function(name, value)
    module.set_member(name, described)
    described.docstring = _docstring(_description(value, described.path))
    if isinstance(described, griffe.Class):
        _add_constructor(described, value)
        if home(value) == described.path:
            _add_members(described, value)


class PublicApi(griffe.Extension):
    """Replaces what Griffe read from the source with the objects of the imported package."""

    def on_package(self, *, pkg: griffe.Module, **kwargs: Any) -> None:
        pkg.members.clear()
        for path, module in modules().items():
            described = pkg
            if module is not faltung:
                described = griffe.Module(path.rpartition(".")[2], filepath=pkg.filepath)
                pkg.set_member(path.split(".")[1:], described)
            described.docstring = _docstring(module.__doc__)
            for name, value in exports(module).items():
                _add(described, name, value)
