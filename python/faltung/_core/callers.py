"""Whose code is running: the user's line, and the op of the library that it called."""

import ast
import functools
import inspect
import linecache
import sys
from collections.abc import Iterator
from types import FrameType

_LIBRARIES = {"faltung", "numpy", *sys.stdlib_module_names}
# These call ops and layers, and are none themselves.
_RUNNERS = ("faltung.nn._module", "faltung._capture", "faltung.onnx._run")
_REPORTERS = {"print", "warn", "debug", "info", "warning"}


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
            name = own
    return name


def only_reports() -> bool:
    """Whether the user's statement prints or logs, so that nothing is computed from its text."""
    frame = user_frame()
    return frame is not None and frame.f_lineno in _reporting_lines(
        "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    )


@functools.lru_cache(maxsize=8)
def _reporting_lines(source: str) -> set[int]:
    lines: set[int] = set()
    others: set[int] = set()
    for statement in ast.walk(ast.parse(source)):
        match statement:
            case ast.Expr(ast.Call(ast.Name(name) | ast.Attribute(attr=name))) if (
                name in _REPORTERS
            ):
                lines.update(range(statement.lineno, (statement.end_lineno or 0) + 1))
            case ast.stmt():
                others.add(statement.lineno)
    return lines - others
