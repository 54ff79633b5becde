"""MkDocs hooks that add the pages which are not in docs/: the README, source files, the reference.

Links are written to work on GitHub. Those that leave docs/ are pointed at the added pages.
"""

import posixpath
import re
import sys
from collections import defaultdict
from pathlib import Path
from types import ModuleType

import public_api
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[2]
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")
OUTSIDE_PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md"}
# These have so many methods that each gets a page.
LARGE_CLASSES = ("faltung.Tensor", "faltung.nn.Module")
# The sections of the long pages, with the files that define their contents.
LONG_PAGES = ("faltung", "faltung.nn", "faltung.nn.functional")
SECTIONS = {
    "Models": "compiled frozen streaming pytorch profile",
    "Building blocks": "module parameter containers",
    "Making tensors": "tensor factories interop convert",
    "Random numbers": "random",
    "Elementwise functions": "unary arithmetic inverse_erf arguments",
    "Comparisons": "compare",
    "Reductions and sorting": "reduce ordering",
    "Products and distances": "products distances",
    "Shapes and indexing": "views assemble picking",
    "Complex numbers and spectra": "complex_parts spectral",
    "Gradient modes and settings": "grad_mode autocast runtime printing types faltung",
    "Convolutions and linear layers": "conv linear windows",
    "Pooling": "pooling",
    "Activations": "activations",
    "Normalisation and dropout": "normalization dropout",
    "Padding, resizing and reshaping": "shaping resampling grids",
    "Recurrent layers and attention": "recurrent attention transformer",
    "Losses": "losses ctc",
    "Torch7, dpnn and deepnet": "torch7_conv torch7_tables reinforce serial deepnet",
}
OTHER, ALIASES, VALUES = "Other", "Other names", "Constants"
# MkDocs loads this file with its folder on the path, but Griffe imports the extension later.
sys.modules.setdefault("public_api", public_api)


def on_config(config: MkDocsConfig) -> None:
    """Lists the reference in the navigation, without the modules that only repeat others."""
    paths = [path for path, module in public_api.modules().items() if _has_own_names(path, module)]
    for path in LARGE_CLASSES:
        paths.insert(paths.index(path.rpartition(".")[0]) + 1, path)
    section = next(item["Reference"] for item in config.nav or () if "Reference" in item)
    section += [{_title(path): f"reference/{path}.md"} for path in paths]


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Adds the pages."""

    def add(uri: str, text: str) -> None:
        level = InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, uri, content=text, inclusion=level))

    for source, uri in OUTSIDE_PAGES.items():
        add(uri, (ROOT / source).read_text(encoding="utf-8"))
    linked = {
        _resolved(link, file)
        for file in files.documentation_pages()
        for link in LINK.findall(file.content_string)
    }
    for source in sorted(linked):
        if _uri(source).startswith("source/") and (ROOT / source).is_file():
            code = (ROOT / source).read_text(encoding="utf-8")
            add(_uri(source), f"# {source}\n\n````{Path(source).suffix[1:]}\n{code}````\n")
    for path, module in public_api.modules().items():
        add(f"reference/{path}.md", _module_page(path, module))
    for path in LARGE_CLASSES:
        add(f"reference/{path}.md", _entry(path, heading_level=1, show_root_full_path=True))


def on_page_markdown(markdown: str, page: Page, **kwargs: object) -> str:
    """Points links at the pages of the site, and ends the reference's index with its modules."""
    uri = page.file.src_uri
    if uri == "reference/README.md":
        rows = [
            f"| [{_title(path)}]({path}.md) | {public_api.summary(module)} |"
            for path, module in public_api.modules().items()
        ]
        markdown += "\n".join(["\n## Modules\n", "| Module | Contents |", "| --- | --- |", *rows])
    if uri.startswith("source/"):
        return markdown
    folder = posixpath.dirname(uri) or "."
    return LINK.sub(
        lambda link: posixpath.relpath(_uri(_resolved(link[0], page.file)), folder), markdown
    )


def _resolved(link: str, file: File) -> str:
    """The path in the repository that a link of a page leads to."""
    is_outside = file.src_uri in OUTSIDE_PAGES.values()
    folder = "" if is_outside else posixpath.dirname(f"docs/{file.src_uri}")
    return posixpath.normpath(posixpath.join(folder, link))


def _uri(source: str) -> str:
    """The place in the site of a file of the repository."""
    if source.startswith("docs/"):
        return source.removeprefix("docs/")
    return OUTSIDE_PAGES.get(source, f"source/{source.lstrip('.')}.md")


def _title(path: str) -> str:
    return "Returned objects" if path == public_api.RETURNED else path


def _section(page: str, name: str, value: object) -> str:
    if public_api.is_value(value):
        return VALUES
    if public_api.home(value) != f"{page}.{name}":
        return ALIASES
    if page not in LONG_PAGES:
        return "Classes" if isinstance(value, type) else "Functions"
    file = value.__module__.rpartition(".")[2].lstrip("_")
    return next((title for title, files in SECTIONS.items() if file in files.split()), OTHER)


def _has_own_names(path: str, module: ModuleType) -> bool:
    return any(_section(path, *item) != ALIASES for item in public_api.exports(module).items())


def _entry(path: str, **options: object) -> str:
    return f"::: {path}\n    options: {options}"


def _module_page(path: str, module: ModuleType) -> str:
    sections = defaultdict(list)
    for name, value in public_api.exports(module).items():
        sections[_section(path, name, value)].append(name)
    parts = [f"# {_title(path)}", _entry(path, members=False, show_root_heading=False)]
    for title in [*SECTIONS, "Classes", "Functions", OTHER, ALIASES, VALUES]:
        if names := sections.get(title):
            parts += [f"## {title}", " · ".join(f"[`{name}`][{path}.{name}]" for name in names)]
            parts += [_entry(f"{path}.{n}") for n in names if f"{path}.{n}" not in LARGE_CLASSES]
    return "\n\n".join(parts)
