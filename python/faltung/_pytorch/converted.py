"""The module that a PyTorch model becomes. docs/with-pytorch.md specifies what it saves."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, Self, TypedDict

from faltung import _native, nn
from faltung._core import sizes
from faltung._core.grad_mode import no_grad
from faltung._core.nests import fold, tensors_in
from faltung._core.precision import autocast_dtype
from faltung._core.tensor import Tensor
from faltung._core.types import CPU
from faltung._pytorch.steps import Step, Template, builder, last_reads, numbers_in
from faltung._pytorch.table import table
from faltung.nn._module.hooks import Hook, RemovableHandle

# The numbers of the first values. The input tensors follow, and then the result of each node.
MODEL, DEVICE, FIRST_INPUT = range(3)


class Node(TypedDict):
    op: str
    args: list[Template]
    kwargs: dict[str, Template]
    no_grad: bool


class Recording(TypedDict):
    """What `forward` does while the modules that it asks are in these `modes`."""

    modes: dict[str, bool]
    nodes: list[Node]
    result: Template
    # Why it could not be converted, in which case there are no nodes.
    refusal: str | None


class Program(TypedDict):
    """Plain data, which `faltung.save` writes as it is."""

    # By name, each argument of `forward` as `form_of` gives it.
    arguments: dict[str, Any]
    recordings: list[Recording]
    # For `eval()` and for `train()`, the modules that the model leaves in the other mode.
    contrary: list[list[str]]


def form_of(value: Any) -> Any:
    """An argument with the number of dimensions in the place of each tensor."""

    def join(container: Any, items: list[Any]) -> Any:
        return dict(zip(container, items, strict=True)) if isinstance(container, dict) else items

    def other(item: Any) -> Any:
        is_foreign = hasattr(item, "__dlpack__")
        return f"<{type(item).__module__}.{type(item).__name__}>" if is_foreign else item

    return fold(value, lambda tensor: f"<{tensor.ndim}-D faltung.Tensor>", other, join)


def _at(model: nn.Module, path: str, kind: type = nn.Module) -> Any:
    member: Any = model
    for name in path.split(".") if path else ():
        member = vars(member).get(name) if isinstance(member, nn.Module) else None
    if not isinstance(member, kind):
        raise AttributeError(f"forward needs a {kind.__name__} at {path!r}, which is gone")
    return member


def _assign(model: nn.Module, path: str, value: Tensor) -> None:
    owner, _, name = path.rpartition(".")
    _at(model, owner)._buffers[name] = value


def _check_part(model: nn.Module, path: str) -> None:
    if not isinstance(_at(model, path), Part):
        raise NotImplementedError(
            f"{path!r} was replaced, but its code is a fixed part of the converted model; "
            "replace it before from_torch"
        )


def _dtype(tensor: Tensor) -> _native.dtype:
    """The dtype that it would have without autocast."""
    is_lowered = tensor.dtype is autocast_dtype(tensor.device.type)
    return _native.float32 if is_lowered else tensor.dtype


def _expect(value: Any, recorded: Any, reason: str) -> None:
    if sizes.is_traced(value):  # Freezing passes the reason on.
        formula, why = value._formula, f"{reason}, in a converted model that runs"
        value = formula.holds(why) if isinstance(recorded, bool) else formula.pin(why)
    if value != recorded:
        found = "" if isinstance(recorded, bool) else f", for {recorded} and not {value!s:.200}"
        raise ValueError(f"the converted model cannot follow this call: {reason}{found}")


# Ops that compute sizes, by the names that `sizes.derive` gives them.
SIZE_OPS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "mod", "pow")},
    **{
        name: functools.partial(sizes.derive, name, getattr(operator, name))
        for name in ("eq", "lt")
    },
    **{"div": operator.floordiv, "true_div": operator.truediv, "round": round},
    **{"floor": math.floor, "ceil": math.ceil, "trunc": sizes.truncated},
    **{"min": sizes.minimum, "max": sizes.maximum},
}


@functools.cache
def ops() -> Mapping[str, Callable[..., Any]]:
    """PyTorch's, and those with which a recording reaches its model and checks its sizes."""
    return {
        **table(),
        **{f"size.{name}": function for name, function in SIZE_OPS.items()},
        "member": lambda model, path: _at(model, path, Tensor),
        "layer": lambda model, path, /, *args, **kwargs: _at(model, path)(*args, **kwargs),
        "part": _check_part,
        "dtype": _dtype,
        "is_grad_enabled": _native.is_grad_enabled,
        "assign": _assign,
        "assign_data": Tensor._set_data,
        "count": len,
        "expect": _expect,
    }


class _Runner:
    def __init__(self, recording: Recording) -> None:
        if unknown := {node["op"] for node in recording["nodes"]} - ops().keys():
            raise NotImplementedError(f"the model needs {sorted(unknown)}; upgrade faltung")
        self._steps = []
        for node in recording["nodes"]:
            function = no_grad()(ops()[node["op"]]) if node["no_grad"] else ops()[node["op"]]
            self._steps.append(Step(function, node["args"], node["kwargs"]))
        kept = set(numbers_in(recording["result"]))
        self._freed = last_reads([step.reads for step in self._steps], kept)
        self._result = builder(recording["result"])

    def __call__(self, values: list[Any]) -> Any:
        for step, freed in zip(self._steps, self._freed, strict=True):
            values.append(step(values))
            for number in freed:
                values[number] = None
        return self._result(values)


class Part(nn.Module):
    """Holds the members of one of the model's own modules. The whole model runs its code."""

    def __init__(self, class_name: str) -> None:
        super().__init__()
        self._class_name = class_name

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            f"{self._class_name} runs only as a part of its converted model; "
            "to call it alone, give it to from_torch"
        )

    def _add_hook(self, hook: Hook, prepend: bool) -> RemovableHandle:
        if type(self) is Part:
            raise NotImplementedError(
                f"{self._class_name} is not called in its converted model, so a hook would never "
                "run; put it on a standard layer, or on the PyTorch module before from_torch"
            )
        return super()._add_hook(hook, prepend)

    def __getitem__(self, key: int | str) -> nn.Module:
        """A child by its position or name, as in the `Sequential` or `ModuleDict` that it was."""
        return _at(self, self._name_of(key))  # type: ignore[no-any-return]

    def __setitem__(self, key: int | str, child: nn.Module) -> None:
        self._modules[self._name_of(key)] = child

    def _name_of(self, key: int | str) -> str:
        return key if isinstance(key, str) else list(self._modules)[key]

    def _get_name(self) -> str:
        return self._class_name


class Converted(Part):
    """A model from `faltung.from_torch`."""

    _program: Program

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_runners"}

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for path in self._program["contrary"][mode]:
            _at(self, path).training = not mode
        return self

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs = self._inputs(args, kwargs)
        device: _native.device = inputs[0].device if inputs else CPU
        return self._runner()([self, device, *inputs])

    def _inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        forms = self._program["arguments"]
        given = dict(zip(forms, args, strict=False)) | kwargs
        if len(given) < len(args) + len(kwargs) or given.keys() != forms.keys():
            raise TypeError(
                f"the model takes the arguments {list(forms)}, but got {len(args)} by position "
                f"and {list(kwargs)} by name"
            )
        for name, form in forms.items():
            if (found := form_of(given[name])) != form:
                raise ValueError(
                    f"the model was converted for {name}={form}, but got {found!s:.200}"
                )
        return tensors_in([given[name] for name in forms])

    def _runner(self) -> _Runner:
        runners: dict[int, _Runner] = vars(self).setdefault("_runners", {})
        for number, recording in enumerate(self._program["recordings"]):
            if all(_at(self, path).training is mode for path, mode in recording["modes"].items()):
                if recording["refusal"] is not None:
                    raise NotImplementedError(recording["refusal"])
                if number not in runners:
                    runners[number] = _Runner(recording)
                return runners[number]
        asked = {path for recording in self._program["recordings"] for path in recording["modes"]}
        others = sorted(path for path in asked if _at(self, path).training is not self.training)
        raise NotImplementedError(
            f"the model was not converted with only {others[:5]} in "
            f"{'eval' if self.training else 'training'} mode; set those modes before from_torch"
        )
