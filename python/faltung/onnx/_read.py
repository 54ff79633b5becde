"""From the protobuf messages of a file to Python values."""

import os
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import inliner, numpy_helper

from faltung._core.atomic import binary
from faltung._io.reading import HEAD_BYTES, BadFile, describe_file_type
from faltung.onnx._operators.elementwise import DTYPES

Stored: TypeAlias = onnx.TensorProto | onnx.SparseTensorProto

STANDARD_DOMAINS = ("", "ai.onnx")
# The attributes that can hold the value of a Constant.
CONSTANT_DTYPES = {
    "value": None,
    "sparse_value": None,
    "value_float": "f4",
    "value_floats": "f4",
    "value_int": "i8",
    "value_ints": "i8",
}
# Hints and switches of the first opsets, which the inputs' shapes and the module's mode replace.
_OBSOLETE = ("consumed_inputs", "broadcast", "is_test", "spatial")
_RENAMED = {("Pad", "paddings"): "pads", ("Reshape", "shape"): "sizes"}


def read_model(source: Any, path: Path | None, format: str | None) -> onnx.ModelProto:
    """A model of our own to change, with its functions inlined. External data is not read yet."""
    if isinstance(source, onnx.ModelProto):
        model, cause = onnx.ModelProto(), None
        model.CopyFrom(source)
    else:
        if isinstance(source, str | os.PathLike):
            source = Path(source).read_bytes()
        elif not isinstance(source, bytes | bytearray | memoryview):
            source = binary("onnx.load", source, "read").read()
        data, formats = bytes(source), onnx.serialization.registry
        # The binary format starts with its version, whatever the file is called.
        if format is None and path is not None and not data.startswith(b"\x08"):
            format = formats.get_format_from_file_extension(path.suffix)
        cause = None if data.startswith(b"\x08") else describe_file_type(data)
        parser = formats.get(format or "protobuf")
        try:
            model = parser.deserialize_proto(data, onnx.ModelProto())
        except MemoryError:
            raise
        except Exception as error:  # each format's parser has classes of its own
            raise BadFile(cause or "it is cut short, corrupt, or not an ONNX file") from error
    if not model.graph.output or not model.opset_import:
        raise BadFile(cause or "it is cut short, or not an ONNX file: it lacks outputs or an opset")
    # The inliner passes over a function that names another opset, and runtimes do not.
    versions = {entry.domain: entry.version for entry in model.opset_import}
    for entry in (entry for function in model.functions for entry in function.opset_import):
        entry.version = versions.get(entry.domain, entry.version)
    try:
        return inliner.inline_local_functions(model) if model.functions else model
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise BadFile(f"its functions are corrupt: {error}") from error


def type_name(element_type: int) -> str:
    known = element_type in onnx.TensorProto.DataType.values()
    return onnx.TensorProto.DataType.Name(element_type).lower() if known else str(element_type)


def dense_part(tensor: Stored) -> onnx.TensorProto:
    """What has the name and the element type."""
    return tensor.values if isinstance(tensor, onnx.SparseTensorProto) else tensor


def read_array(tensor: Stored, model_path: Path | None) -> NDArray[Any]:
    """The values, in the dtype that holds them here."""
    if isinstance(tensor, onnx.SparseTensorProto):
        values, places = (read_array(part, model_path) for part in (tensor.values, tensor.indices))
        try:
            array = np.zeros(tensor.dims, values.dtype)
            (array if places.ndim == 2 else array.reshape(-1))[*np.atleast_2d(places.T)] = values
        except (ValueError, IndexError) as error:
            raise BadFile(f"it is corrupt: {tensor.values.name!r} does not fit: {error}") from None
        return array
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


def _external_data(tensor: onnx.TensorProto, model_path: Path | None) -> bytes:
    entries: dict[str, str] = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    subject = f"the data of {tensor.name!r}, {location!r},"
    if model_path is None:
        raise BadFile(
            f"{subject} is in a separate file; load the model by its path, with "
            "load_external_data=True"
        )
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
    with path.open("rb") as file:
        # Weights can start with any bytes, but hardly with the text of a pointer.
        if "pointer" in (kind := describe_file_type(file.read(HEAD_BYTES)) or ""):
            raise BadFile(f"{subject} is missing: {kind}")
        if offset + length > size:
            raise BadFile(
                f"{subject} is cut short: it has {size} bytes, and needs {offset + length}"
            )
        file.seek(offset)
        return file.read(length if "length" in entries else size - offset)


def read_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """In the terms of later opsets. Text is decoded, and tensors are left as messages."""
    try:
        values = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    except ValueError as error:
        raise BadFile(f"it is corrupt: {error}") from None
    if values.get("auto_pad") == b"":
        del values["auto_pad"]
    return {
        _RENAMED.get((node.op_type, name), name): _decoded(value)
        for name, value in values.items()
        # Two underscores mark an exporter's own notes.
        if name not in _OBSOLETE and not name.startswith("__")
    }


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_decoded, value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def check_node(node: onnx.NodeProto, model: onnx.ModelProto, opset: int) -> None:
    """Only nodes are checked: files that run anywhere fail the checker's rules for a model."""
    # Runtimes had some operators, such as LayerNormalization, before ONNX did.
    if not onnx.defs.has(node.op_type, opset):
        opset = onnx.defs.onnx_opset_version()
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = model.ir_version, {"": opset}
    node.domain = ""
    if any(attribute.type == attribute.GRAPH for attribute in node.attribute):
        node = _without_bodies(node)
    try:
        onnx.checker.check_node(node, context)
    except onnx.checker.ValidationError as error:
        # Runtimes still run what the checker calls deprecated.
        if "is deprecated" not in str(error):
            raise BadFile(f"it is not valid ONNX: {' '.join(str(error).split())}") from None


def _without_bodies(node: onnx.NodeProto) -> onnx.NodeProto:
    """The checker would hold them to its rules for a model, and miss the values around them."""
    bare = onnx.helper.make_node(node.op_type, node.input, node.output, node.name)
    for attribute in node.attribute:
        if attribute.type == attribute.GRAPH:
            attribute = onnx.helper.make_attribute(attribute.name, onnx.GraphProto(name="empty"))
        bare.attribute.append(attribute)
    return bare
