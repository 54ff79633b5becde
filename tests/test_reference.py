"""The docstrings explain every parameter, list only those that exist, and their examples run.

A docstring explains a parameter under `Args:`, by naming it in backticks, or by referring to
another callable that explains it: "The arguments are those of `Conv2d`", or "`add` in place".
"""

import doctest
import importlib
import inspect
import pkgutil
import re

import pytest

import faltung as ft
from faltung import nn
from faltung.data import transforms

# These mean the same everywhere, so the package's docstring explains them once.
COMMON = set(re.findall(r"^- `(\w+)`", ft.__doc__, re.MULTILINE))
# The data that a callable works on, which its summary is about.
SUBJECTS = {"input", "tensor", "img", "pic", "image", "x", "module", "model"}
# The names that the examples may use.
IMPORTS = {"ft": ft, "nn": nn, "F": nn.functional, "transforms": transforms}


def public_modules(package):
    yield package
    for child in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if not child.name.startswith("_"):
            yield from public_modules(importlib.import_module(f"{package.__name__}.{child.name}"))


def is_ours(member):
    is_python = inspect.isfunction(member) or inspect.isclass(member)
    home = getattr(member, "__module__", None) or ""
    return is_python and home.startswith("faltung.") and home != "faltung._native"


def methods(cls):
    """Those that it does not inherit from a public class, which lists them itself."""
    inherited = {name for base in cls.__mro__[1:] if base in EXPORTED for name in dir(base)}
    for name in dir(cls):
        member = inspect.getattr_static(cls, name)
        member = getattr(member, "__func__", member)
        is_own = name not in inherited or name in vars(cls) or name == "forward"
        if not name.startswith("_") and is_own and inspect.isfunction(member) and is_ours(member):
            yield name, member


EXPORTS = {
    f"{module.__name__}.{name}": member
    for module in public_modules(ft)
    for name in getattr(module, "__all__", dir(module))
    if not name.startswith("_") and is_ours(member := getattr(module, name))
}
EXPORTED = set(EXPORTS.values())
PUBLIC = EXPORTS | {
    f"{path}.{name}": member
    for path, cls in EXPORTS.items()
    if inspect.isclass(cls)
    for name, member in methods(cls)
}


def docstring(path):
    """A method may rely on the one that it overrides, and `forward` on its class."""
    owner, _, name = path.rpartition(".")
    own = PUBLIC[path].__doc__ or ""
    if owner not in EXPORTS:
        return inspect.cleandoc(own)
    others = [getattr(base, name, None) for base in EXPORTS[owner].__mro__]
    others += [EXPORTS[owner]] * (name == "forward")
    return "\n\n".join(inspect.cleandoc(x.__doc__ or "") for x in others if x is not None).strip()


def parameters(path):
    member = PUBLIC[path]
    if inspect.isclass(member):
        member = next(filter(is_ours, (member.__init__, member.__new__)), None)
        if member is None:
            return []
    found = inspect.signature(member).parameters.values()
    return [p for p in found if p.name not in ("self", "cls")]


def listed(text, section="Args"):
    bodies = re.findall(rf"^{section}:\n((?:    .*\n?)+)", text, re.MULTILINE)
    return set(re.findall(r"^    \**(\w+):", "".join(bodies), re.MULTILINE))


def referred_to(path, text):
    """The public callables that its sentences on arguments name, looked up from near to far."""
    sentences = re.split(r"(?<=\.)\s+", " ".join(text.split()))
    for sentence in filter(re.compile("arguments|in place").search, sentences):
        for name in re.findall(r"`([\w.]+)`", sentence):
            scopes = (path.rsplit(".", up)[0] for up in range(1, path.count(".") + 1))
            paths = [*(f"{scope}.{name}" for scope in scopes), name]
            yield from [other for other in paths if other in PUBLIC and other != path][:1]


def explained(path, seen=()):
    text = docstring(path)
    prose = text.partition("Examples:")[0]
    names = listed(text) | listed(text, "Attributes")
    names |= set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", prose))))
    for other in set(referred_to(path, prose)) - set(seen):
        names |= explained(other, (*seen, path))
    return names


def unexplained(path):
    found = [p for p in parameters(path) if p.name not in SUBJECTS and p.name[0] != "_"]
    is_alone = len(parameters(path)) == 1 and not inspect.isclass(PUBLIC[path])
    if len(found) == 1 and (is_alone or path.startswith("faltung.Tensor.")):
        # The summary of `set_num_threads(count)` can only be about `count`.
        found = [p for p in found if p.default is not p.empty]
    # The keywords of the factories are all common ones.
    names = [p.name for p in found if "Options" not in str(p.annotation)]
    return [name for name in names if name not in COMMON | explained(path)]


def test_every_public_callable_has_a_docstring():
    assert len(PUBLIC) > 900
    assert [path for path in PUBLIC if not docstring(path)] == []


def test_every_parameter_is_explained():
    assert {path: names for path in PUBLIC if (names := unexplained(path))} == {}


def test_args_sections_list_only_parameters():
    strays = {
        path: listed(inspect.cleandoc(member.__doc__ or "")) - {p.name for p in parameters(path)}
        for path, member in PUBLIC.items()
    }
    assert {path: names for path, names in strays.items() if names} == {}


def test_a_parameter_that_is_left_out_is_noticed(monkeypatch):
    monkeypatch.setattr(nn.Conv2d, "__doc__", nn.Conv2d.__doc__.replace("padding_mode", "mode"))
    assert unexplained("faltung.nn.Conv2d") == unexplained("faltung.nn.Conv3d") == ["padding_mode"]


WITH_EXAMPLES = {
    member: path
    for path, member in [*((m.__name__, m) for m in public_modules(ft)), *PUBLIC.items()][::-1]
    if ">>>" in (member.__doc__ or "")
}


@pytest.mark.parametrize("member", WITH_EXAMPLES, ids=WITH_EXAMPLES.get)
def test_the_example_gives_what_it_shows(member, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name, report = WITH_EXAMPLES[member], []
    example = doctest.DocTestParser().get_doctest(member.__doc__, IMPORTS, name, None, None)
    result = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert result.attempted
    assert not result.failed, "".join(report)
