"""The packages that only some features need."""

import importlib
from types import ModuleType


def require(module: str, *, extra: str, needed_by: str) -> ModuleType:
    """Imports `module`, or raises an `ImportError` that names the extra which installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{needed_by} needs {module}, which comes with: pip install 'faltung[{extra}]'",
            name=module,
        ) from error
