"""How an operator is declared.

It is a function whose parameters are the node's inputs in order, and its attributes by name. So
one function serves the opsets in which `axes`, say, is an attribute and those in which it is an
input. An attribute without a parameter makes a node unsupported, and is never ignored.
"""

import enum
import inspect
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias, TypeVar, get_args

from faltung import _native
from faltung._core.tensor import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Role(enum.Enum):
    """What an operator does with an input, which its annotation tells."""

    DATA = enum.auto()
    # Trained, however the file supplies it.
    WEIGHT = enum.auto()
    # Updated in training, but not by a gradient.
    STATISTIC = enum.auto()
    # A tensor that is never trained, such as the scale of a quantisation.
    FIXED = enum.auto()
    # Data as it comes: a tensor, or an array on the host.
    PASSED = enum.auto()
    # A number if it is constant, and otherwise a tensor.
    OPERAND = enum.auto()
    # Python numbers or lists of them: any parameter that is not annotated as a tensor.
    SETTING = enum.auto()


Weight: TypeAlias = Annotated[Tensor, Role.WEIGHT]
Bias: TypeAlias = Annotated[Tensor | None, Role.WEIGHT]
Statistic: TypeAlias = Annotated[Tensor, Role.STATISTIC]
Fixed: TypeAlias = Annotated[Tensor, Role.FIXED]
OptionalFixed: TypeAlias = Annotated[Tensor | None, Role.FIXED]
Passed: TypeAlias = Annotated[Any, Role.PASSED]
NumberOrTensor: TypeAlias = Annotated[Any, Role.OPERAND]
Ints: TypeAlias = Sequence[int]


@dataclass(frozen=True)
class Context:
    """What an operator gets if it has a parameter `context`."""

    opset: int
    device: _native.device
    # The names of the node's outputs, empty for those that nothing uses.
    outputs: Sequence[str]
    # The module's mode, or None if the graph's inputs decide this node's.
    training: bool | None
    # Whether a pass is being recorded, and the node's inputs depend on what the model's hold.
    is_recording_values: bool


class Operator:
    def __init__(self, function: Callable[..., Any], choices: Mapping[str, Container[Any]]) -> None:
        self.function, self._choices = function, choices
        self._parameters = inspect.signature(function).parameters
        self.wants_context = "context" in self._parameters
        inputs = (p for p in self._parameters.values() if p.kind != p.KEYWORD_ONLY)
        self._roles = [_role(parameter.annotation) for parameter in inputs]

    def role(self, position: int) -> Role:
        return self._roles[min(position, len(self._roles) - 1)]

    def objections(self, attributes: Mapping[str, Any]) -> Iterator[str]:
        """The attributes that this implementation cannot honour."""
        for name, value in attributes.items():
            if name not in self._parameters:
                yield f"attribute {name}"
            elif name in self._choices and value not in self._choices[name]:
                yield f"{name}={value}"
            elif name == "kernel_shape" and len(value) > 3:
                yield f"{len(value)}-D"


def _role(annotation: Any) -> Role:
    if annotation in (Tensor, Tensor | None, inspect.Parameter.empty):
        return Role.DATA
    return next((part for part in get_args(annotation) if isinstance(part, Role)), Role.SETTING)


OPERATORS: dict[str, Operator] = {}


def operator(name: str, **choices: Container[Any]) -> Callable[[_Function], _Function]:
    """Enters a function in the table. `choices` limit the values of attributes."""

    def enter(function: _Function) -> _Function:
        OPERATORS[name] = Operator(function, choices)
        return function

    return enter


def single(setting: Any) -> Any:
    """Exporters write a vector of one where ONNX asks for a scalar."""
    return setting[0] if isinstance(setting, list) and len(setting) == 1 else setting


def several(setting: Any) -> Any:
    """And the other way round."""
    return setting if setting is None or isinstance(setting, Sequence) else [setting]
