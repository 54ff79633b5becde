"""Each part of the Python package may import only those below it.

An import inside a function counts. One under `TYPE_CHECKING` does not.
"""

import ast
import graphlib
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import faltung

# From the bottom up. Parts on one level do not know each other. A module belongs to the longest
# name that it starts with, and "faltung" is the package's own `__init__`.
LEVELS = [
    "_native",
    "_core",
    "_ops",
    "_core.copying _core.printing _core.typed_tensors",
    "_core.methods",
    "_core.tensor",
    "_core.memory _core.nests",
    "amp autograd fft jit linalg random nn._arguments nn._gamma nn._packed nn.parameter",
    "nn.functional nn.init nn._module.tree",
    "nn._module.conversion nn._module.hooks nn._module.nested nn._module.state",
    "_torch7",
    "nn._module",
    "nn._layers",
    "nn.modules nn.utils",
    "nn",
    "audio optim",
    "_capture",
    "cuda",
    "_io _pytorch backends",
    "data onnx serialization",
    "distributed models utils",
    "train",
    "faltung __main__",
]
LEVEL_OF = {part: level for level, parts in enumerate(LEVELS) for part in parts.split()}
# This import uses nothing. It only fixes the order in which Python runs the two packages.
ORDER_ONLY = ("_torch7", "nn")

ROOT = Path(faltung.__file__).parent
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    .replace(".__init__", "")
    .replace("__init__", "faltung"): path
    for path in [*ROOT.rglob("*.py"), ROOT / "_native.pyi"]
}


def names_imported(node: ast.AST) -> Iterator[str]:
    children = list(ast.iter_child_nodes(node))
    match node:
        case ast.Import(names):
            yield from (alias.name for alias in names)
        case ast.ImportFrom(module, names, level):
            assert level == 0, "imports are absolute"
            yield from (f"{module}.{alias.name}" for alias in names)
        case ast.If(ast.Name("TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING")):
            children = [*node.orelse]
    for child in children:
        yield from names_imported(child)


def longest_prefix(name: str, among: dict[str, object]) -> str | None:
    while name and name not in among:
        name = name.rpartition(".")[0]
    return name or None


def imports() -> dict[str, set[str]]:
    """The modules of the package that each of them imports."""
    found = {}
    for module, path in FILES.items():
        if path.suffix == ".pyi":
            continue
        names = names_imported(ast.parse(path.read_text(encoding="utf-8")))
        own = (name.partition(".")[2] for name in names if name.split(".")[0] == "faltung")
        used = {longest_prefix(name, FILES) or "faltung" for name in own}
        found[module] = {other for other in used if (module, other) != ORDER_ONLY}
    return found


def test_dependencies_run_one_way():
    part = {module: longest_prefix(module, LEVEL_OF) for module in FILES}
    assert set(part.values()) == set(LEVEL_OF), "each module needs a level, and each name a module"
    assert [
        f"{module} imports {other}"
        for module, others in imports().items()
        for other in others
        if part[other] != part[module] and LEVEL_OF[part[other]] >= LEVEL_OF[part[module]]
    ] == []


def test_no_part_has_a_circle_within():
    graphlib.TopologicalSorter(imports()).prepare()


def test_only_imports_that_can_run_count():
    source = """
if TYPE_CHECKING: import a
else: import b
if not TYPE_CHECKING: import c
def f(): from d import e
"""
    assert list(names_imported(ast.parse(source))) == ["b", "c", "d.e"]


def test_a_torch7_mixin_can_be_imported_before_nn():
    """A pickle may name one first."""
    subprocess.run([sys.executable, "-c", "import faltung._torch7.serial"], check=True)
