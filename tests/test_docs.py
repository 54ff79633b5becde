"""The Python in the docs runs, and the API reference is that of the code."""

import importlib.util
import operator
import re
from pathlib import Path

import pytest

import faltung as ft
from support import run_python

ROOT = Path(__file__).parents[1]
# A block that needs a GPU, a download or the reader's files follows `<!-- not run: why -->`.
# One that follows `<!-- needs PyTorch -->` is run by bridge/test_docs.py.
BLOCK = re.compile(r"^(<!-- .+ -->\n+)?```python\n((?s:.*?))^```$", re.MULTILINE)
PAGES = {
    page.name: blocks
    for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := BLOCK.findall(page.read_text(encoding="utf-8")))
}


@pytest.mark.parametrize("page", PAGES)
def test_the_code_of_a_page_runs_from_top_to_bottom(page, tmp_path):
    for _, code in PAGES[page]:
        compile(code, page, "exec")
    script = "\n".join(code for excuse, code in PAGES[page] if not excuse)
    run_python(script, cwd=tmp_path, MPLBACKEND="agg")


def test_what_is_listed_as_missing_is_missing():
    section = (ROOT / "docs" / "from-pytorch.md").read_text(encoding="utf-8").split("## Missing")[1]
    owners = {"ft": ft, "nn": ft.nn, "F": ft.nn.functional, "optim": ft.optim, "Tensor": ft.Tensor}
    names = re.findall(rf"`({'|'.join(owners)})\.([\w.]+)`", section)
    assert len(names) > 50
    for owner, path in names:
        with pytest.raises(AttributeError):
            operator.attrgetter(path)(owners[owner])


def test_the_api_reference_is_current():
    spec = importlib.util.spec_from_file_location("build_api", ROOT / "docs" / "build_api.py")
    build_api = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(build_api)
    built = build_api.pages()
    written = {
        page.name: page.read_text(encoding="utf-8") for page in build_api.DIRECTORY.iterdir()
    }
    stale = [name for name in built | written if built.get(name) != written.get(name)]
    assert not stale, "run `python docs/build_api.py`"
