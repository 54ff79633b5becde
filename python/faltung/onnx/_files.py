"""The entry points, which can be imported without the `onnx` package."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from faltung._core.atomic import PathOrFile, replacing
from faltung._core.extras import require
from faltung._io.reading import BadFile
from faltung.onnx import _options
from faltung.onnx._model import Model

if TYPE_CHECKING:
    from onnx import ModelProto

_exporting = ContextVar("exporting", default=False)


def load(
    path: "PathOrFile | bytes | ModelProto | None" = None,
    format: str | None = None,
    load_external_data: bool = True,
    *,
    f: "PathOrFile | bytes | ModelProto | None" = None,
) -> Model:
    """Reads an ONNX model as a module that can be trained.

    It comes in the mode that the file was exported in, as a rule `eval()`. One
    `NotImplementedError` lists all that is unsupported, and a file that is cut short or invalid
    raises a `ValueError`.

    Args:
        path: a path, a binary file, bytes or an `onnx.ModelProto`. `f` is ONNX's name for it.
        format: as for `onnx.load`, such as `"json"`. By default the file's extension tells.
        load_external_data: whether weights that are stored apart may be read. They must lie in
            the file's folder.
    """
    require("onnx", extra="onnx", needed_by="faltung.onnx.load")
    from faltung.onnx._import import import_model
    from faltung.onnx._read import read_model

    source = _options.either("onnx.load", path=path, f=f)
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    file = Path(name) if isinstance(name, str | os.PathLike) else None
    try:
        proto = read_model(source, file, format)
        return import_model(proto, str(file or "the model"), file if load_external_data else None)
    except BadFile as error:
        message = f"onnx.load: cannot read {file or 'the model'}: {error}"
        raise ValueError(message) from error.__cause__


@dataclass(repr=False)
class ONNXProgram:
    """What `export` returns. `model_proto` is an `onnx.ModelProto`."""

    model_proto: "ModelProto"

    def save(self, destination: PathOrFile) -> None:
        """Writes the model to a path or a binary file."""
        with replacing(destination, "onnx.export") as file:
            file.write(self.model_proto.SerializeToString())


def is_in_onnx_export() -> bool:
    """Whether `export` is running the model, on this thread."""
    return _exporting.get()


def export(
    model: Callable[..., Any],
    example: Any = None,
    path: PathOrFile | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset_version: int | None = None,
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
    dynamic_shapes: Mapping[str, Any] | Sequence[Any] | None = None,
    keep_initializers_as_inputs: bool | None = False,
    verbose: bool | None = None,
    **options: Any,
) -> ONNXProgram:
    """Writes what `model` does in `eval()` mode as an ONNX file.

    What ONNX cannot express raises a `NotImplementedError`, and leaves an existing file as it was.

    Args:
        example: a tensor or an array, or a tuple of the model's arguments, and `kwargs` those that
            go by name. Their tensors become the inputs, and all else is constant.
        path: a path or a binary file, or `None` to only return the result.
        input_names: by default `"input"`, or with several `"input_0"` and so on; likewise
            `output_names`, for the returned tensors in order.
        opset_version: 18 by default, or another from 11 on that has the operators the model needs.
        dynamic_axes: for each input by name, the axes that may have any size, as a list or with a
            name for each. By default that is the first axis, called `"batch"`.
        dynamic_shapes: the same for each argument, in order or by its name in `forward`.
        keep_initializers_as_inputs: whether the weights are listed among the graph's inputs too.
        verbose: whether to print the nodes.
        **options: PyTorch's other arguments, with `args` and `f` for `example` and `path`. A value
            that asks for what is not supported raises a `NotImplementedError` that names it.
    """
    onnx = require("onnx", extra="onnx", needed_by="faltung.onnx.export")
    from faltung.onnx._export import export_model
    from faltung.onnx._opsets import in_opset

    example = _options.either("onnx.export", example=example, args=options.pop("args", None))
    path = _options.either("onnx.export", path=path, f=options.pop("f", None))
    _options.check(options, model)
    if dynamic_shapes is not None:
        _options.either("onnx.export", dynamic_axes=dynamic_axes, dynamic_shapes=dynamic_shapes)
        dynamic_axes = _options.as_axes(dynamic_shapes, model, example, kwargs, input_names)
    model, example = _options.over_tensors(model, example, kwargs)
    token = _exporting.set(True)
    try:
        proto = export_model(model, example, input_names, output_names, dynamic_axes)
    finally:
        _exporting.reset(token)
    if opset_version is not None:
        proto = in_opset(proto, opset_version)
    if keep_initializers_as_inputs:
        for weight in proto.graph.initializer:
            info = onnx.helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims)
            proto.graph.input.append(info)
    for node in proto.graph.node if verbose else ():
        print(f"{', '.join(node.output)} = {node.op_type}({', '.join(node.input)})")
    program = ONNXProgram(proto)
    if path is not None:
        program.save(path)
    return program
