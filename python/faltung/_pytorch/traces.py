"""What a converted model runs: calls from the table, and conditions under which they hold."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NotRequired, TypedDict

from faltung import _native, nn
from faltung._core import sizes
from faltung._core.grad_mode import no_grad
from faltung._core.precision import autocast_dtype
from faltung._core.tensor import Tensor
from faltung._pytorch.part import Part, member_at
from faltung._pytorch.steps import Template, compile_template, flat_call, last_reads, numbers_in
from faltung._pytorch.table import table

# The numbers of the first values. The other input tensors follow.
MODEL, DEVICE, FIRST_INPUT = range(3)


class TraceNode(TypedDict):
    # Of its result.
    number: int
    op: str
    args: list[Template]
    kwargs: dict[str, Template]
    no_grad: bool
    # For the op "expect", what runs instead of the rest if it finds another value.
    otherwise: NotRequired["Trace"]


class Trace(TypedDict):
    nodes: list[TraceNode]
    result: Template


def reads_of(node: TraceNode) -> Iterator[int]:
    """The earlier values that it needs, or that its alternative does."""
    yield from numbers_in([*node["args"], *node["kwargs"].values()])
    if other := node.get("otherwise"):
        later = [*numbers_in(other["result"]), *(n for x in other["nodes"] for n in reads_of(x))]
        yield from (number for number in later if number < node["number"])


class UnexpectedInput(ValueError):
    is_branch = False


def _expect(value: Any, recorded: Any, reason: str) -> None:
    is_branch = isinstance(recorded, bool)
    if sizes.is_traced(value):  # Freezing passes the reason on.
        formula, why = value._formula, f"{reason}, in a converted model that runs"
        value = formula.holds(why) if is_branch else formula.pin(why)
    if value != recorded:
        found = "" if is_branch else f", and had {recorded!s:.100} instead of {value!s:.100}"
        error = UnexpectedInput(
            f"the model was not converted for such an input: {reason}{found}. "
            "Give one to from_torch among its other_examples"
        )
        error.is_branch = is_branch
        raise error


def _check_part(model: nn.Module, path: str) -> None:
    if not isinstance(member_at(model, path), Part):
        raise NotImplementedError(
            f"{path!r} was replaced, but its code is a fixed part of the converted model; "
            "replace it before from_torch"
        )


def _refuse_gradients(reason: str) -> None:
    if _native.is_grad_enabled():
        raise NotImplementedError(f"{reason}, so the converted model runs only under no_grad()")


def _assign(model: nn.Module, path: str, value: Tensor) -> None:
    owner, _, name = path.rpartition(".")
    member_at(model, owner)._buffers[name] = value


def _dtype(tensor: Tensor) -> _native.dtype:
    """The dtype that it would have without autocast."""
    is_autocast = tensor.dtype is autocast_dtype(tensor.device.type)
    return _native.float32 if is_autocast else tensor.dtype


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
        "member": lambda model, path: member_at(model, path, Tensor),
        "layer": lambda model, path, /, *args, **kwargs: member_at(model, path)(*args, **kwargs),
        "part": _check_part,
        "dtype": _dtype,
        "refuse_gradients": _refuse_gradients,
        "requires_grad": Tensor.requires_grad_,
        "assign": _assign,
        "assign_data": Tensor._set_data,
        "count": len,
        "expect": _expect,
    }


class TraceRunner:
    """Called with the first values, it gives the trace's result."""

    def __init__(self, trace: Trace) -> None:
        nodes = trace["nodes"]
        if unknown := {node["op"] for node in nodes} - ops().keys():
            raise NotImplementedError(f"the model needs {sorted(unknown)}; upgrade faltung")
        freed = last_reads([[*reads_of(node)] for node in nodes], {*numbers_in(trace["result"])})
        self._constants: dict[int, Any] = {}
        self._steps = []
        for node, unneeded in zip(nodes, freed, strict=True):
            function = no_grad()(ops()[node["op"]]) if node["no_grad"] else ops()[node["op"]]
            other = TraceRunner(node["otherwise"]) if "otherwise" in node else None
            call = flat_call(function, node["args"], node["kwargs"], self._constants)
            self._steps.append((node["number"], *call, tuple(unneeded), other))
        self._result = compile_template(trace["result"])

    def __call__(self, first: Sequence[Any]) -> Any:
        return self._run(dict(enumerate(first)))

    def _run(self, values: Any) -> Any:
        values |= self._constants
        for number, function, fetch, unneeded, other in self._steps:
            try:
                values[number] = function(*fetch(values))
            except UnexpectedInput:
                if other is None:
                    raise
                break
            for each in unneeded:
                values[each] = None
        else:
            return self._result(values)
        return other._run(values)
