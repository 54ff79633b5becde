"""Reading and writing ONNX files, which needs `pip install onnx`."""

from faltung.onnx._files import ONNXProgram, export, is_in_onnx_export, load
from faltung.onnx._model import Model
from faltung.onnx._options import OperatorExportTypes, TrainingMode

__all__ = [
    "Model",
    "ONNXProgram",
    "OperatorExportTypes",
    "TrainingMode",
    "export",
    "is_in_onnx_export",
    "load",
]
