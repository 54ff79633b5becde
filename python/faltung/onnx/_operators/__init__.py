"""ONNX's operators in terms of faltung's ops. Importing a family fills the table."""

from faltung.onnx._operators import elementwise, layers, resize, shapes, windows  # noqa: F401
from faltung.onnx._operators.table import OPERATORS, Context, Role

__all__ = ["OPERATORS", "Context", "Role"]
