"""Whose code is running: the user's line, and the op of the library that it called."""

import ast
import functools
import inspect
import linecache
import sys
from collections.abc import Iterator
from types import FrameType
from typing import TypeAlias

_LIBRARIES = {"faltung", "numpy", "torch", *sys.stdlib_module_names}
# These call ops and layers, and are none themselves.
_RUNNERS = ("faltung.nn._module", "faltung._capture", "faltung._pytorch", "faltung.onnx._run")
_REPORTERS = {"print", "pprint", "log", "debug", "info", "warn", "warning", "error", "critical"}
_CONSOLE = {"sys.stdout", "sys.stderr"}

# A line and a column.
Position: TypeAlias = tuple[int, int]


def _frames() -> Iterator[tuple[FrameType, str]]:
    """From the innermost outwards, each with the name of its module."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame, str(frame.f_globals.get("__name__"))


def user_frame() -> FrameType | None:
    return next((f for f, module in _frames() if module.split(".")[0] not in _LIBRARIES), None)


def place() -> str:
    """The user's file and line."""
    frame = user_frame()
    return "an unknown line" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def library_op() -> str | None:
    """The public function or method of faltung that is running, unless the user's code is."""
    name = None
    for frame, module in _frames():
        if not module.startswith("faltung.") or module.startswith(_RUNNERS):
            break
        own = frame.f_code.co_qualname
        if not (own.startswith("_") or "<" in own or module.startswith("faltung._core")):
            name = own.removesuffix("_method")
    return name


def only_reports() -> bool:
    """Whether the user's statement prints or logs, so that nothing is computed from its text."""
    if any(module == "logging" for _, module in _frames()):  # whose handlers may be anybody's
        return True
    if (frame := user_frame()) is None:
        return False
    line, _, column, _ = list(frame.f_code.co_positions())[frame.f_lasti // 2]
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    return any(start <= (line or 0, column or 0) < end for start, end in _reports(source))


@functools.lru_cache(maxsize=8)
def _reports(source: str) -> list[tuple[Position, Position]]:
    """Where each statement that only prints or logs starts and ends."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # The file has changed since it was imported.
        return []
    return [
        ((node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0))
        for node in ast.walk(tree)
        if isinstance(node, ast.Expr)
        and isinstance(node.value, ast.Call)
        and _is_report(node.value)
    ]


def _is_report(call: ast.Call) -> bool:
    """Text that is assigned on the way, or goes to another file, could be read back."""
    owner, _, name = ast.unparse(call.func).rpartition(".")
    files = [ast.unparse(keyword.value) for keyword in call.keywords if keyword.arg == "file"]
    assigns = any(isinstance(node, ast.NamedExpr) for node in ast.walk(call))
    writes = name in _REPORTERS or (name == "write" and owner in _CONSOLE)
    return writes and _CONSOLE.issuperset(files) and not assigns
