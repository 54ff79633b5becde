"""ONNX's operators in terms of faltung's ops. Importing a family fills the table."""

from faltung.onnx._operators import (  # noqa: F401
    control,
    elementwise,
    indexing,
    layers,
    quantised,
    random,
    recurrent,
    regions,
    resize,
    shapes,
    spectral,
    windows,
)
from faltung.onnx._operators.table import OPERATORS, Context, Role

__all__ = ["OPERATORS", "Context", "Role"]
