"""The site builds without warnings, and its reference has an entry for every public name."""

import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import faltung as ft

ROOT = Path(__file__).parents[1]


def public_names():
    """The path of each public module and of each name in one, with its value."""
    modules, found = ["faltung"], {}
    for path in modules:
        module = found[path] = importlib.import_module(path)
        # `faltung.utils.data` is another name for `faltung.data`, whose children are listed there.
        children = getattr(module, "__path__", []) if module.__name__ == path else []
        modules += [f"{path}.{m.name}" for m in pkgutil.iter_modules(children) if m.name[0] != "_"]
        for name in getattr(module, "__all__", dir(module)):
            if name[0] != "_" and not inspect.ismodule(getattr(module, name)):
                found[f"{path}.{name}"] = getattr(module, name)
    return found


def test_the_reference_is_complete(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    build = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert build.returncode == 0, build.stderr

    pages = {
        page.stem: page.read_text(encoding="utf-8") for page in tmp_path.glob("reference/*.html")
    }
    entries = {*pages, *re.findall(r'<h\d id="(faltung[\w.]+)"', "".join(pages.values()))}
    expected = set(public_names())
    # These get methods from Rust, from assignments or from private base classes.
    for path in ("Tensor", "Generator", "device", "dtype", "nn.Module", "optim.Optimizer"):
        members = dir(pkgutil.resolve_name(f"faltung.{path}"))
        expected |= {f"faltung.{path}.{name}" for name in members if name[0] != "_"}
    assert {"faltung.freeze", "faltung.Tensor.relu_", "faltung.Tensor.item"} <= expected
    assert sorted(expected - entries) == []

    # An entry has the docstring, whether that is written in Python or in Rust.
    text = " ".join(re.sub(r"<[^>]+>", "", pages["faltung.Tensor"]).split())
    for method in (ft.Tensor.backward, ft.Tensor.sum, ft.Tensor.item):
        assert re.search(r"(\w+ ){2}\w+", method.__doc__)[0] in text
