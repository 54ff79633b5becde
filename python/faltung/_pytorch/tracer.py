"""Writes down the ops that a PyTorch model runs on real tensors, and tries each in faltung."""

import inspect
import linecache
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from faltung._core import callers
from faltung._core.grad_mode import no_grad
from faltung._core.types import CPU
from faltung._pytorch.custom_gradients import running_function
from faltung._pytorch.steps import BoundCall, Template
from faltung._pytorch.symbols import symbol, without_symbols
from faltung._pytorch.table import METHOD, table, written
from faltung._pytorch.traces import DEVICE, MODEL, ops
from faltung._pytorch.values import ValueTable
from faltung._pytorch.vocabulary import (
    dtype_of,
    keyword_templates,
    mismatch,
    name_of,
    template_of,
    torch_tensors,
)

# By the last part of their names, the calls that ask something of a tensor. Any other that gives
# no tensor is taken to read its values.
_SIZES = ("shape", "size", "__len__", "numel", "nelement")
_RANK = ("dim", "ndim", "ndimension")
_DTYPE = (
    *("dtype", "type", "is_floating_point", "is_complex", "element_size", "result_type"),
    "_parse_to",
)
_IGNORED = (
    *("__hash__", "_version", "_base", "data_ptr", "device", "get_device", "grad", "grad_fn"),
    *("layout", "names", "requires_grad", "_is_view", "stride", "storage_offset"),
    "_has_compatible_shallow_copy_type",
)
# They are left out where they change nothing, as `requires_grad_(False)` on a table of positions.
# On a parameter they are always recorded: its flag outlasts the call, so the other mode may have
# changed it.
_SETS_FLAG = (f"{METHOD}requires_grad_", f"{METHOD}requires_grad.__set__")
_TEXT = ("__repr__", "__format__")


class Tracer(TorchFunctionMode):  # type: ignore[misc]
    """`converted` has the layers on which it tries the calls of standard layers."""

    def __init__(self, values: ValueTable, model: torch.nn.Module, converted: Any) -> None:
        super().__init__()
        self.values, self.builder = values, values.builder
        self._model, self._converted = model, converted
        # By path, the modes that the trace depends on.
        self.modes: dict[str, bool] = {}
        # Set while the tracer itself uses PyTorch.
        self.is_busy = False
        # After a `squeeze`, the number of dimensions can depend on the sizes.
        self._has_squeezed = False

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.is_busy:
            return function(*args, **kwargs)
        name = name_of(function)
        is_composed = inspect.isfunction(function) and not name.startswith(METHOD)
        if name not in table() and is_composed and hasattr(torch.overrides, "redispatch_function"):
            with self:
                return torch.overrides.redispatch_function(function, types, args, kwargs)
        return self.busily(self._call, name, function, args, kwargs)

    def busily(self, function: Callable[..., Any], *args: Any) -> Any:
        self.is_busy = True
        try:
            return function(*args)
        finally:
            self.is_busy = False

    def layer(self, path: str, forward: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Records the call of a standard layer as one node."""
        result = forward(*without_symbols(args), **without_symbols(kwargs))
        known = [self.builder.first[MODEL], path]
        label = type(self._converted.get_submodule(path)).__name__
        return self._record("layer", label, result, args, kwargs, known, is_data=True)

    def _call(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given, random_state = torch_tensors([args, kwargs]), torch.get_rng_state()
        short = name.rpartition(".")[2]
        if short in ("__array__", "numpy"):  # It would refuse a tensor with history.
            args = (args[0].detach(), *args[1:])
        plain_args, plain_kwargs = without_symbols(args), without_symbols(kwargs)
        if name in _SETS_FLAG:
            flag = [True, *kwargs.values(), *args[1:]][-1]
            if args[0].requires_grad is not flag or isinstance(args[0], torch.nn.Parameter):
                self.builder.add("requires_grad", [self.values.template(args[0]), flag])
            return function(*args, **kwargs)
        self.values.prepare(written(name, args, kwargs))
        result = function(*plain_args, **plain_kwargs)
        if name == f"{METHOD}data.__set__":
            if args[0] is args[1]:  # `Module.to`, with nothing to do
                return result
            name = "assign_data"
        elif short in _IGNORED or not (torch_tensors(result) or (given and result is None)):
            return self._answer(short, given, args, kwargs, result) if given else result
        self._has_squeezed |= short in ("squeeze", "squeeze_")
        is_random = not torch.equal(random_state, torch.get_rng_state())
        is_data = is_random or self.values.has_data([args, kwargs])
        return self._record(name, name, result, args, kwargs, [], is_data)

    def _record(
        self,
        op: str,
        label: str,
        result: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        known: list[Template],
        is_data: bool,
    ) -> Any:
        out, kwargs = kwargs.get("out"), {k: v for k, v in kwargs.items() if k != "out"}
        target = args[0] if op == "assign_data" else written(op, args, kwargs)
        is_write, ours = target is not None and op != "layer", None
        try:
            if op not in ops():
                raise NotImplementedError("faltung lacks it")
            templates = [*known, *template_of(tuple(args), self.values.template)]
            named = keyword_templates(kwargs, self.values.template)
            reference = self.builder.add(op, templates, named, self._is_without_grad())
            if torch.is_tensor(out):
                copy = [self.values.template(out), reference]
                self.builder.add(f"{METHOD}copy_", copy, no_grad=True)
            ours = self._try(BoundCall(ops()[op], templates, named), None if is_write else result)
        except NotImplementedError as error:
            self.builder.refuse(f"{label}: {error}")
            reference = self.builder.add(op, [])
        if is_write or torch.is_tensor(out):
            target = target if out is None else out
            self.values.note_write(target, reference if result is target else None, is_data)
            return result
        return self.values.enter(result, reference, ours, is_data)

    def _is_without_grad(self) -> bool:
        if name := running_function():
            action = f"{name} computes its own gradient in Python"
            if self.modes.setdefault("", self._model.training):
                self.builder.refuse(action)
            self.builder.query("refuse_gradients", action)
        return not torch.is_grad_enabled()

    def _try(self, step: BoundCall, result: Any) -> Any:
        """Runs a node on copies of its arguments. Raises if that does not give `result`'s like."""
        fixed = {MODEL: self._converted, DEVICE: CPU}
        values: Any = {n: fixed[n] if n in fixed else self.values.ours(n) for n in step.reads}
        if any(value is None for value in values.values()):  # That problem has been listed.
            return None
        for tensor in torch_tensors(result):
            if dtype_of(tensor.dtype) is None and not tensor.is_complex():
                raise NotImplementedError(f"faltung lacks {tensor.dtype}")
        try:
            with no_grad():
                ours = step(values)
        except MemoryError:
            raise
        except Exception as error:
            raise NotImplementedError(str(error)) from None
        if result is not None and (reason := mismatch(ours, result)):
            raise NotImplementedError(reason)
        return ours

    def _answer(
        self, short: str, given: list[Any], args: Sequence[Any], kwargs: Any, result: Any
    ) -> Any:
        """What the model is told about a tensor, with the conditions under which that holds."""
        if short in _IGNORED or (short.startswith("is_") and short not in (*_DTYPE, "is_nonzero")):
            return result
        if short in _DTYPE:
            for tensor in filter(self.values.varies, given):
                if (dtype := dtype_of(tensor.dtype)) is not None:
                    asked = self.builder.query("dtype", self.values.template(tensor))
                    self.builder.expect(asked, dtype, "forward reads a dtype")
            return result
        if short in _SIZES or short in _RANK:
            axis = args[1] if len(args) > 1 else kwargs.get("dim")
            return self._sizes(short, given[0], axis) if self.values.varies(given[0]) else result
        return self._read(short, given, result)

    def _sizes(self, short: str, tensor: torch.Tensor, axis: int | None) -> Any:
        reference = self.values.template(tensor)
        if self._has_squeezed:
            asked = self.builder.query(f"{METHOD}ndim", reference)
            self.builder.expect(asked, tensor.ndim, "forward counts dimensions after a squeeze")
        if short in _RANK:
            return tensor.ndim
        if short in ("numel", "nelement"):
            return symbol(
                self.builder, self.builder.query(f"{METHOD}numel", reference), tensor.numel()
            )
        shape = torch.Size(
            symbol(self.builder, self.builder.query(f"{METHOD}size", reference, position), size)
            for position, size in enumerate(tensor.shape)
        )
        return shape[0] if short == "__len__" else shape if axis is None else shape[axis]

    def _read(self, short: str, given: list[Any], result: Any) -> Any:
        is_data = self.values.has_data(given)
        if (short in _TEXT and callers.only_reports()) or (is_data and _is_assertion()):
            return result
        if short == "item":
            reference = self.builder.add(f"{METHOD}item", [self.values.template(given[0])])
            return symbol(self.builder, reference, result, is_data)
        if is_data:
            action = "branches on" if short == "__bool__" else f"reads ({short})"
            self.builder.refuse(f"forward {action} the values of a tensor")
            return result
        for tensor in given:
            asked = self.builder.add(f"{METHOD}tolist", [self.values.template(tensor)])
            self.builder.expect(asked, tensor.tolist(), "forward reads the values of a tensor")
        return result


def _is_assertion() -> bool:
    """Assertions on values are left out, as Python's -O does."""
    frame = callers.user_frame()
    line = "" if frame is None else linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    return line.lstrip().startswith("assert ")
