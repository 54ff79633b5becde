"""From the protobuf messages of a file to Python values."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from numpy.typing import NDArray
from onnx import inliner, numpy_helper

from faltung._io.reading import BadFile
from faltung.onnx._operators.elementwise import DTYPES

STANDARD_DOMAINS = ("", "ai.onnx")


def read_model(path: Path) -> onnx.ModelProto:
    """The model with its own functions inlined. External data is not read yet."""
    try:
        model = onnx.ModelProto.FromString(path.read_bytes())
    except DecodeError as error:
        raise BadFile("it is cut short, corrupt, or not an ONNX file") from error
    if not model.graph.output or not model.opset_import:
        raise BadFile("it is cut short, or not an ONNX file: it lacks outputs or an opset")
    try:
        return inliner.inline_local_functions(model) if model.functions else model
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise BadFile(f"its functions are corrupt: {error}") from error


def type_name(element_type: int) -> str:
    known = element_type in onnx.TensorProto.DataType.values()
    return onnx.TensorProto.DataType.Name(element_type).lower() if known else str(element_type)


def read_array(tensor: onnx.TensorProto, model_path: Path) -> NDArray[Any]:
    """The values, in the dtype that holds them here."""
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        tensor.raw_data = _external_data(tensor, model_path)
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    try:
        array = numpy_helper.to_array(tensor)
    except (ValueError, TypeError) as error:
        raise BadFile(f"it is corrupt: the data of {tensor.name!r} does not fit: {error}") from None
    if array.dtype == np.uint64 and array.max(initial=0) >= 2**63:
        raise BadFile(f"{tensor.name!r} has values that are too large for int64")
    return array.astype(DTYPES[tensor.data_type].name)


def _external_data(tensor: onnx.TensorProto, model_path: Path) -> bytes:
    entries: dict[str, str] = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    subject = f"the data of {tensor.name!r}, {location!r},"
    # A hub's cache links both the model and its data to one other folder.
    folders = (model_path.parent.resolve(), model_path.resolve().parent)
    path: Path = (model_path.parent / location.replace("\0", "")).resolve()
    if Path(location).is_absolute() or not any(map(path.is_relative_to, folders)):
        raise BadFile(f"{subject} lies outside the model's folder")
    if not path.is_file():
        raise FileNotFoundError(f"onnx.load: {subject} must be a file beside {model_path}")
    size = path.stat().st_size
    numbers = entries.get("offset", "0"), entries.get("length", "0")
    if not all(number.isdecimal() and len(number) < 20 for number in numbers):
        raise BadFile(f"it is corrupt: {subject} has the offset and length {numbers}")
    offset, length = map(int, numbers)
    if offset + length > size:
        raise BadFile(f"{subject} is cut short: it has {size} bytes, and needs {offset + length}")
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(length if "length" in entries else size - offset)


def read_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """Text is decoded, and tensors are left as messages."""
    try:
        values = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    except ValueError as error:
        raise BadFile(f"it is corrupt: {error}") from None
    return {n: v.decode(errors="replace") if isinstance(v, bytes) else v for n, v in values.items()}


def check_node(node: onnx.NodeProto, model: onnx.ModelProto, opset: int) -> None:
    """Only nodes are checked: files that run anywhere fail the checker's rules for a model."""
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = model.ir_version, {"": opset}
    node.domain = ""
    try:
        onnx.checker.check_node(node, context)
    except onnx.checker.ValidationError as error:
        # The checker calls this version deprecated, and runtimes still run it.
        if not (node.op_type == "GroupNormalization" and "deprecated" in str(error)):
            raise BadFile(f"it is not valid ONNX: {' '.join(str(error).split())}") from None
