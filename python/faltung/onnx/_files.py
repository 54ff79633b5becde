"""The entry points, which can be imported without the `onnx` package."""

import os
from pathlib import Path

from faltung._extras import require
from faltung._io.reading import BadFile
from faltung.onnx._model import Model


def load(path: str | os.PathLike[str]) -> Model:
    """Reads an ONNX file of opset 9 or later as a module that can be trained.

    It comes in the mode that the file was exported in, as a rule `eval()`. Weights that are stored
    apart must lie in the file's folder. One `NotImplementedError` lists all that is unsupported,
    and a file that is cut short or invalid raises a `ValueError`.
    """
    require("onnx", extra="onnx", needed_by="faltung.onnx.load")
    from faltung.onnx._import import import_model

    try:
        return import_model(Path(path))
    except BadFile as error:
        raise ValueError(f"onnx.load: cannot read {path}: {error}") from error.__cause__
