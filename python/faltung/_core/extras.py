"""The packages that only some features need."""

import importlib
from types import ModuleType

# What each extra of pyproject.toml installs. Errors name this, since installing it works in any
# folder and does not build faltung again.
REQUIREMENTS = {
    "hub": "huggingface_hub>=1",
    "mpi": "mpi4py>=4.1",
    "onnx": "onnx>=1.18",
    "vision": "pillow>=11",
}


def require(module: str, *, extra: str, needed_by: str) -> ModuleType:
    """Imports `module`, or raises an `ImportError` with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{needed_by} needs {module}. Install it with: pip install '{REQUIREMENTS[extra]}'",
            name=module,
        ) from error
