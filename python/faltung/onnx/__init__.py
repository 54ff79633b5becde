"""Reading and writing ONNX files, which needs `faltung[onnx]`."""

from faltung.onnx._files import export, load
from faltung.onnx._model import Model

__all__ = ["Model", "export", "load"]
