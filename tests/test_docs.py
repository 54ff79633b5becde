"""The Python in the docs runs, and what they say of missing names and packages is true."""

import operator
import re
import tomllib
from pathlib import Path

import pytest

import faltung as ft
from faltung._core.extras import REQUIREMENTS
from support import run_python

ROOT = Path(__file__).parents[1]
# A block that needs a GPU, a download or the reader's files follows `<!-- not run: why -->`.
# One that follows `<!-- needs PyTorch -->` is run by bridge/test_docs.py.
BLOCK = re.compile(r"^(<!-- .+ -->\n+)?```python\n((?s:.*?))^```$", re.MULTILINE)
TEXTS = {
    page.relative_to(ROOT).as_posix(): page.read_text(encoding="utf-8")
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}
PAGES = {name: blocks for name, text in TEXTS.items() if (blocks := BLOCK.findall(text))}


@pytest.mark.parametrize("page", PAGES)
def test_the_code_of_a_page_runs_from_top_to_bottom(page, tmp_path):
    for _, code in PAGES[page]:
        compile(code, page, "exec")
    script = "\n".join(code for excuse, code in PAGES[page] if not excuse)
    run_python(script, cwd=tmp_path, MPLBACKEND="agg")


def test_what_is_listed_as_missing_is_missing():
    section = TEXTS["docs/from-pytorch.md"].split("## Missing")[1]
    owners = {"ft": ft, "nn": ft.nn, "F": ft.nn.functional, "optim": ft.optim, "Tensor": ft.Tensor}
    names = re.findall(rf"`({'|'.join(owners)})\.([\w.]+)`", section)
    assert len(names) > 50
    for owner, path in names:
        with pytest.raises(AttributeError):
            operator.attrgetter(path)(owners[owner])


def test_no_page_installs_faltung_by_name():
    """The package is not on PyPI, so that would fail or fetch a stranger's."""
    by_name = re.compile(r"""pip install ['"]?faltung""")
    assert [name for name, text in TEXTS.items() if by_name.search(text)] == []


def test_errors_and_the_manual_name_the_packages_of_the_extras():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    for extra, requirement in REQUIREMENTS.items():
        assert extras[extra] == [requirement]
    for extra, (requirement,) in extras.items():
        package = re.match(r"[\w-]+", requirement)[0]
        assert f"| `pip install {package}` | `{extra}` |" in TEXTS["docs/install.md"]
