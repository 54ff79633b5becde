"""Which value of a trace each of PyTorch's tensors and traced numbers stands for."""

import dataclasses
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch

from faltung._pytorch.steps import Template, leaves
from faltung._pytorch.symbols import Symbol
from faltung._pytorch.table import METHOD
from faltung._pytorch.trace_builder import Reference, TraceBuilder
from faltung._pytorch.traces import DEVICE, FIRST_INPUT, MODEL
from faltung._pytorch.vocabulary import copied, dtype_of, template_of


class ValueTable:
    """It keeps every tensor alive, so that identities stay unique."""

    def __init__(
        self, builder: TraceBuilder, model: torch.nn.Module, inputs: Sequence[torch.Tensor]
    ) -> None:
        self.builder = builder
        members = [*model.named_parameters(), *model.named_buffers()]
        self._paths = {id(tensor): path for path, tensor in reversed(members)}
        self._member_memory = {_memory(tensor) for _, tensor in members}
        self._references: dict[int, Reference] = {}
        # By number: PyTorch's tensor or a plain number, and for a spectrum faltung's.
        self._theirs: dict[int, Any] = {}
        self._spectra: dict[int, Any] = {}
        # Members and constants, whose shapes are fixed.
        self._steady: set[int] = set()
        # The memory that follows from the values of inputs, or from random numbers.
        self._data: set[int] = set()
        self._before_write: tuple[Any, Any] = None, None
        self._alive: list[Any] = [members]
        for tensor, reference in zip(inputs, self.builder.first[FIRST_INPUT:], strict=True):
            self._bind(tensor, reference, is_data=True)

    def _bind(self, tensor: torch.Tensor, reference: Reference, is_data: bool) -> None:
        self._references[id(tensor)], self._theirs[reference["value"]] = reference, tensor
        self._alive.append((tensor, tensor.data))
        if is_data:
            self._data.add(_memory(tensor))

    def knows(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._references or id(tensor) in self._paths

    def varies(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._references and id(tensor) not in self._steady

    def has_data(self, arguments: Any) -> bool:
        return any(
            leaf._formula.is_data if isinstance(leaf, Symbol) else _memory(leaf) in self._data
            for leaf in leaves(arguments)
            if isinstance(leaf, Symbol | torch.Tensor)
        )

    def template(self, value: Any) -> Template | None:
        """None for plain values. A tensor that is new here is a member or a constant."""
        if isinstance(value, Symbol):
            if value.is_live:
                self._theirs[value.template["value"]] = value._formula.value
            return value.template
        if isinstance(value, torch.device) and value.type == "cpu":
            return self.builder.first[DEVICE]
        if value is torch.int32:
            return dtype_of(value)
        if not isinstance(value, torch.Tensor):
            return None
        if (path := self._paths.get(id(value))) is not None and id(value) not in self._references:
            self._bind(value, self.builder.query("member", self.builder.first[MODEL], path), False)
            self._steady.add(id(value))
        elif id(value) not in self._references:
            self.enter_constant(value, is_new=False)
        return self._references[id(value)]

    def enter_constant(self, tensor: torch.Tensor, is_new: bool) -> None:
        """A constant that forward made is copied on each call, since it may be written."""
        held = None
        if tensor.requires_grad or _memory(tensor) in self._member_memory:
            self.builder.refuse(
                "forward uses a tensor that is computed from the weights outside forward, or that "
                "requires a gradient but is no parameter"
            )
        elif dtype_of(tensor.dtype) is None or tensor.layout is not torch.strided:
            self.builder.refuse(f"forward uses a constant that is sparse or {tensor.dtype}")
        else:
            held = copied(tensor)
        reference = self.builder.add(
            f"{METHOD}to", [held, self.builder.first[DEVICE]], {"copy": is_new}
        )
        self._bind(tensor, reference, is_data=False)
        self._steady.add(id(tensor))

    def enter(self, result: Any, reference: Reference, ours: Any, is_data: bool) -> Any:
        """Gives what the model gets for an op's result. `ours` is that of the trial, if any."""
        if isinstance(result, tuple | list):
            if not hasattr(result, "n_fields"):
                count = self.builder.query("count", reference)
                self.builder.expect(count, len(result), "forward splits a tensor into its parts")
            parts = [None] * len(result) if ours is None else ours
            references = (
                self.builder.query("operator.getitem", reference, n) for n in range(len(parts))
            )
            return type(result)(
                [self.enter(*each, is_data) for each in zip(result, references, parts, strict=True)]
            )
        if not isinstance(result, torch.Tensor) or id(result) in self._paths:
            return result
        if self.knows(result):  # An op such as `float()` may give a new tensor for other inputs.
            result = result.view_as(result)
        self._bind(result, reference, is_data)
        if result.is_complex():
            self._spectra[reference["value"]] = ours
        return result

    def prepare(self, target: Any) -> None:
        """Before an op runs, which is about to change `target` if that is a tensor."""
        if isinstance(target, torch.Tensor):
            self.template(target)
            self._before_write = target, target.detach().clone()

    def note_write(self, target: torch.Tensor, reference: Reference | None, is_data: bool) -> None:
        """Later sizes are read through `reference`, in case the write has changed them."""
        self._before_write = None, None
        before: Any = self.template(target)
        self._bind(target, reference or before, is_data)
        if reference and before["value"] in self._spectra:
            self._spectra[reference["value"]] = self._spectra[before["value"]]

    def ours(self, number: int) -> Any:
        """A copy for a trial, or None if faltung cannot hold it."""
        if not isinstance(value := self._theirs[number], torch.Tensor):
            return value
        if dtype_of(value.dtype) is None or value.layout is not torch.strided:
            return self._spectra.get(number)
        return copied(self._before_write[1] if value is self._before_write[0] else value)

    def result(self, value: Any) -> Template:
        """The template of what forward returns."""

        def known(item: Any) -> Template | None:
            if isinstance(item, dict):
                kind, named = "OrderedDict" if isinstance(item, OrderedDict) else "dict", item
            elif dataclasses.is_dataclass(item) or hasattr(type(item), "__match_args__"):
                kind, named = (
                    type(item).__name__,
                    {n: getattr(item, n) for n in item.__match_args__},
                )
            else:
                return self.template(item)
            keys, items = template_of([list(named), list(named.values())], known)
            return {"keys": keys, "items": items, "kind": kind}

        try:
            return template_of(value, known)
        except NotImplementedError as error:
            self.builder.refuse(f"the result of forward: {error}")
            return None


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else id(tensor)
