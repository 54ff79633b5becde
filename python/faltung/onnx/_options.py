"""The arguments of PyTorch's exporter, in terms of what faltung's does."""

import enum
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import MethodType
from typing import Any

import numpy as np

from faltung._core.nests import tensors_in, with_tensors
from faltung._core.tensor import Tensor
from faltung._ops.interop import from_numpy


class TrainingMode(enum.Enum):
    """For `export(training=)`, which writes the `eval()` mode only."""

    EVAL = 0
    PRESERVE = 1
    TRAINING = 2


class OperatorExportTypes(enum.Enum):
    """For `export(operator_export_type=)`, which writes ONNX's own operators only."""

    ONNX = 0
    ONNX_ATEN = 1
    ONNX_ATEN_FALLBACK = 2
    ONNX_FALLTHROUGH = 3


_EITHER = (None, False, True)
# The values that ask for what `export` does, or for another way to a file that computes the same.
_SUPPORTED: dict[str, Sequence[Any]] = {
    **dict.fromkeys(["dynamo", "fallback", "optimize", "do_constant_folding"], _EITHER),
    **dict.fromkeys(["external_data", "autograd_inlining"], _EITHER),
    **dict.fromkeys(["report", "verify", "profile", "dump_exported_program"], (None, False)),
    **dict.fromkeys(["custom_opsets", "custom_translation_table"], (None, {})),
    "export_modules_as_functions": (None, False),
    "export_params": (True,),
    "training": (None, False, TrainingMode.EVAL),
    # The last two only permit other operators.
    "operator_export_type": (
        *(None, OperatorExportTypes.ONNX),
        *(OperatorExportTypes.ONNX_ATEN_FALLBACK, OperatorExportTypes.ONNX_FALLTHROUGH),
    ),
}


def either(op: str, **spellings: Any) -> Any:
    """The value of an argument that has two names."""
    given = [value for value in spellings.values() if value is not None]
    if len(given) > 1:
        raise TypeError(f"{op}: give {' or '.join(spellings)}, not both")
    return given[0] if given else None


def check(options: Mapping[str, Any], model: object) -> None:
    for name, value in options.items():
        if name == "artifacts_dir":  # for the reports, which are refused
            continue
        if name not in _SUPPORTED:
            raise TypeError(f"onnx.export: got an unexpected keyword argument {name!r}")
        is_eval = value is TrainingMode.PRESERVE and not getattr(model, "training", False)
        if value not in _SUPPORTED[name] and not is_eval:
            raise NotImplementedError(f"onnx.export: {name}={value} is not supported; leave it out")


def _arguments(example: Any, kwargs: Mapping[str, Any] | None) -> tuple[list[Any], dict[str, Any]]:
    args = list(example) if isinstance(example, tuple | list) else [example] * (example is not None)
    # As in PyTorch, a dict at the end of a tuple holds keyword arguments.
    if kwargs is None and isinstance(example, tuple) and args and isinstance(args[-1], dict):
        return args[:-1], args[-1]
    return args, dict(kwargs or {})


def _as_input(value: Any) -> Any:
    return from_numpy(value) if isinstance(value, np.ndarray) else value


def over_tensors(
    model: Callable[..., Any], example: Any, kwargs: Mapping[str, Any] | None
) -> tuple[Callable[..., Any], Any]:
    """A model that takes only a row of tensors, and its example."""
    args, named = _arguments(example, kwargs)
    if not named and all(isinstance(arg, Tensor | np.ndarray) for arg in args):
        return model, tuple(args)
    args = list(map(_as_input, args))
    named = {name: _as_input(value) for name, value in named.items()}

    def call(_owner: object, *tensors: Tensor) -> Any:
        given, given_by_name = with_tensors((args, named), tensors)
        return model(*given, **given_by_name)

    # As a method of the module, it has the names of that one's weights, and its mode.
    return MethodType(call, getattr(model, "__self__", model)), tuple(tensors_in((args, named)))


def as_axes(
    shapes: Mapping[str, Any] | Sequence[Any],
    model: Callable[..., Any],
    example: Any,
    kwargs: Mapping[str, Any] | None,
    input_names: Sequence[str] | None,
) -> dict[str, dict[int, str]]:
    """`dynamic_shapes` as `dynamic_axes`."""
    args, named = _arguments(example, kwargs)
    values = [*args, *named.values()]
    if isinstance(shapes, Mapping):
        parameters = list(inspect.signature(getattr(model, "forward", model)).parameters)
        keys = [*parameters[: len(args)], *named]
        if unknown := sorted(shapes.keys() - keys):
            raise ValueError(
                f"onnx.export: dynamic_shapes has {unknown}, but the model takes {keys}"
            )
        shapes = [shapes.get(key) for key in keys]
    if len(shapes) != len(values):
        raise ValueError(f"onnx.export: dynamic_shapes needs {len(values)} entries, not {shapes}")
    tables: list[dict[int, str]] = []
    for value, entry in zip(values, shapes, strict=True):
        if not isinstance(value, Tensor | np.ndarray) and not entry:
            tables += [{}] * len(tensors_in(value))
            continue
        table = dict(enumerate(entry or ())) if not isinstance(entry, Mapping) else entry
        is_plain = all(isinstance(label, str | int | None) for label in table.values())
        if not is_plain or not isinstance(value, Tensor | np.ndarray):
            raise NotImplementedError(
                f"onnx.export: {entry} in dynamic_shapes is not supported; give a tensor's axes "
                "names, as in {0: 'batch'}, or use dynamic_axes"
            )
        tables.append({axis: label for axis, label in table.items() if isinstance(label, str)})
    numbered = [f"input_{n}" for n in range(len(tables))] if len(tables) > 1 else ["input"]
    names = [input_names] if isinstance(input_names, str) else input_names or numbered
    return {name: table for name, table in zip(names, tables, strict=False) if table}
