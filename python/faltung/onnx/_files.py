"""The entry points, which can be imported without the `onnx` package."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from faltung._core.atomic import replacing
from faltung._core.extras import require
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


def export(
    model: Callable[..., Any],
    example: Any,
    path: str | os.PathLike[str],
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
) -> None:
    """Writes what `model` does in `eval()` mode as an ONNX file of opset 18.

    What ONNX cannot express raises a `NotImplementedError`, and leaves an existing file as it was.

    Args:
        example: a tensor or an array, or a tuple of them, that the model takes.
        input_names: by default `"input"`, or with several `"input_0"` and so on; likewise
            `output_names`, for the returned tensors in order.
        dynamic_axes: for each input by name, the axes that may have any size, as a list or with
            a name for each. By default that is the first axis, called `"batch"`.
    """
    require("onnx", extra="onnx", needed_by="faltung.onnx.export")
    from faltung.onnx._export import export_model

    proto = export_model(model, example, input_names, output_names, dynamic_axes)
    with replacing(path) as file:
        file.write(proto.SerializeToString())
