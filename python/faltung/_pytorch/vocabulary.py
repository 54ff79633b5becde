"""PyTorch's functions, constants and tensors in faltung's terms."""

import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from faltung import _native
from faltung._core.tensor import Tensor
from faltung._core.types import complex64, complex128
from faltung._pytorch.steps import NAMED, Template, leaves
from faltung._pytorch.table import FUNCTIONAL, METHOD

DTYPES = {
    torch.bool: _native.bool_,
    torch.uint8: _native.uint8,
    torch.int64: _native.int64,
    torch.bfloat16: _native.bfloat16,
    torch.float32: _native.float32,
    torch.float64: _native.float64,
}
COMPLEX = {torch.complex64: complex64, torch.complex128: complex128}
# Keywords that change nothing with these values.
_IGNORED = {
    "layout": (None, torch.strided),
    "pin_memory": (None, False),
    "names": (None,),
    "align_to_window": (None,),
}
_MODULES = {"_operator": "operator.", "torch._C._nn": FUNCTIONAL, "torch.functional": "torch."}


def name_of(function: Any) -> str:
    """Its name in the table, such as `torch.Tensor.view`."""
    name: str | None = torch.overrides.resolve_name(function)
    if name is None:
        name = getattr(function, "__name__", None) or type(function).__name__
        if isinstance(function, types.MethodDescriptorType):
            return METHOD + name
        module = getattr(function, "__module__", None) or "builtins"
        return _MODULES.get(module, f"{module}.") + name
    return name.removesuffix(".__get__").replace("torch.functional.", "torch.")


def torch_tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def template_of(value: Any, known: Callable[[Any], Template | None]) -> Template:
    """Describes an argument. `known` describes the values that are no constants."""
    if (template := known(value)) is not None:
        return template
    if isinstance(value, tuple | list | range):
        items = [template_of(item, known) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if isinstance(value, slice):
        return slice(*template_of((value.start, value.stop, value.step), known))
    if isinstance(value, np.ndarray | np.generic):
        return value.copy() if isinstance(value, np.ndarray) else value.item()
    if value is None or isinstance(value, bool | int | float | complex | str):
        return value
    if value is Ellipsis:
        return {"name": "ellipsis"}
    if isinstance(value, torch.memory_format) and str(value).removeprefix("torch.") in NAMED:
        return {"name": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device) and value.type == "cpu":
        return _native.device("cpu")
    # The second is for a class such as `torch.FloatTensor`, and the third for `float` and its kin.
    for dtype in value, getattr(value, "dtype", None), _PYTHON_DTYPES.get(id(value)):
        if isinstance(dtype, torch.dtype) and dtype in DTYPES and not torch.is_tensor(value):
            return DTYPES[dtype]
    raise NotImplementedError(f"faltung has nothing like the argument {value!s:.60}")


_PYTHON_DTYPES = {id(bool): torch.bool, id(int): torch.int64, id(float): torch.float64}


def keyword_templates(
    kwargs: dict[str, Any], known: Callable[[Any], Template | None]
) -> dict[str, Template]:
    ignored = {
        name for name, value in kwargs.items() if any(value is x for x in _IGNORED.get(name, ()))
    }
    return {
        name: template_of(value, known) for name, value in kwargs.items() if name not in ignored
    }


def shared(tensor: torch.Tensor) -> Tensor:
    """A tensor of faltung in the same memory, without history."""
    return _native.from_dlpack(torch.utils.dlpack.to_dlpack(tensor.resolve_neg()))


def dtype_of(dtype: torch.dtype) -> _native.dtype | None:
    """The dtype that a converted model has in its place."""
    return _native.int64 if dtype is torch.int32 else DTYPES.get(dtype)


def copied(tensor: torch.Tensor) -> Tensor:
    """A tensor of a converted model with the same values."""
    dense = tensor.detach().to(torch.int64 if tensor.dtype is torch.int32 else tensor.dtype)
    return shared(dense.contiguous()).clone()


def mismatch(ours: Any, theirs: Any) -> str | None:
    """How a result of faltung differs from PyTorch's in its dtypes and known sizes, if it does."""
    results = [leaf for leaf in leaves(ours) if hasattr(leaf, "ndim")]
    if len(results) != len(wanted := torch_tensors(theirs)):
        return f"faltung gives {len(results)} tensors, not {len(wanted)}"
    for result, tensor in zip(results, wanted, strict=True):
        if result.ndim != tensor.ndim or any(
            type(size) is int and size != own
            for size, own in zip(tensor.shape, result.shape, strict=True)
        ):
            return f"faltung gives the shape {tuple(result.shape)}, not {tuple(tensor.shape)}"
        if result.dtype is not (DTYPES | COMPLEX).get(tensor.dtype, result.dtype):
            return f"faltung gives {result.dtype}, not {tensor.dtype}"
    return None
