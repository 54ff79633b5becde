"""The numbers that a PyTorch model computes from its inputs while it is being converted."""

import types
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from faltung._core.sizes import TracedSize, present
from faltung._pytorch.trace_builder import Reference, TraceBuilder
from faltung._pytorch.traces import SIZE_OPS


@dataclass
class _Formula:
    """Does for a trace what the core's formulas do for a frozen graph."""

    builder: TraceBuilder
    reference: Reference
    value: Any
    # Whether it comes from the values of an input, and not only from sizes.
    is_data: bool

    def pin(self, reason: str) -> Any:
        if self.is_data:
            self.builder.refuse("forward turns the values of a tensor into a branch or a number")
        elif self.builder.is_open:
            self.builder.expect(self.reference, self.value, reason)
        return self.value

    holds = pin


class Symbol(TracedSize):
    """PyTorch takes it for a number only because it is also a `SymInt` or a `SymFloat`."""

    _formula: Any

    @staticmethod
    def _derive(name: str, operands: Sequence[Any]) -> Any:
        formulas = [x._formula for x in operands if isinstance(x, Symbol) and x.is_live]
        value = SIZE_OPS[name](*map(present, operands))
        if not formulas:
            return value
        args = [x.template if isinstance(x, Symbol) else x for x in operands]
        reference = formulas[0].builder.query(f"size.{name}", *args)
        return symbol(formulas[0].builder, reference, value, any(f.is_data for f in formulas))

    def __hash__(self) -> int:
        if self.is_live and not self._formula.builder.may_hash():
            raise TypeError("unhashable type: a size that is being followed")
        return super().__hash__()  # type: ignore[no-any-return]

    @property
    def is_live(self) -> bool:
        """False once its pass is over. A model may have kept it."""
        return self._formula.builder.is_open  # type: ignore[no-any-return]

    @property
    def template(self) -> Any:
        return self._formula.reference if self.is_live else self._formula.value

    @property
    def node(self) -> Any:
        """What PyTorch's C++ code asks for a number where no mode sees the call."""
        value = self._formula.pin("forward hands a size to a constructor of PyTorch")
        answers = {
            **dict.fromkeys(["guard_int", "guard_float", "int_", "maybe_as_int"], value),
            **dict.fromkeys(["is_bool", "is_nested_int", "is_symbolic"], False),
            **{"is_int": isinstance(value, int), "is_float": isinstance(value, float)},
        }
        return types.SimpleNamespace(**{n: lambda *_, a=a: a for n, a in answers.items()})


class _Int(Symbol, torch.SymInt):  # type: ignore[misc]
    pass


class _Float(Symbol, torch.SymFloat):  # type: ignore[misc]
    pass


def symbol(
    builder: TraceBuilder, reference: Reference, value: float, is_data: bool = False
) -> Symbol:
    formula: Any = _Formula(builder, reference, value, is_data)
    return (_Float if isinstance(value, float) else _Int)(formula)


def without_symbols(value: Any) -> Any:
    """Arguments for the real op."""
    if isinstance(value, slice):
        return slice(*without_symbols((value.start, value.stop, value.step)))
    if type(value) is dict:
        return {name: without_symbols(item) for name, item in value.items()}
    if type(value) in (tuple, list, torch.Size):
        return type(value)(map(without_symbols, value))
    return present(value)
