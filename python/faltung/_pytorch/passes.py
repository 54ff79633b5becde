"""Records what a PyTorch model does in its present modes, and checks that it always does that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from faltung._capture import stand_ins
from faltung._core.sizes import present
from faltung._pytorch.sandbox import Snapshot, outside_random_state
from faltung._pytorch.skeleton import Skeleton
from faltung._pytorch.steps import leaves
from faltung._pytorch.trace_builder import TraceBuilder, is_same
from faltung._pytorch.tracer import Tracer
from faltung._pytorch.traces import MODEL, Trace
from faltung._pytorch.values import ValueTable
from faltung._pytorch.vocabulary import torch_tensors
from faltung._pytorch.watch import StandardForward, watching

# The positional arguments of `forward`, and those by name.
Arguments = tuple[Sequence[Any], Mapping[str, Any]]


@dataclass
class _Outcome:
    # With the buffers, and how often each standard layer ran.
    results: list[Any]
    attributes: dict[str, list[Any]]


@dataclass
class Pass:
    trace: Trace
    # Those that the model's code read.
    modes: dict[str, bool]
    problems: list[str]


@dataclass(frozen=True)
class TracingAids:
    """They let a pass follow more sizes, and count as long as the model does the same."""

    places: stand_ins.Namespaces
    forgets_shapes: bool
    allows_keys: bool = True


class Passes:
    """Runs the model on one example. It leaves the model to be restored."""

    def __init__(self, model: torch.nn.Module, skeleton: Skeleton, call: Arguments) -> None:
        self._model, self._skeleton, self._call = model, skeleton, call
        self._layers = []
        for module in filter(skeleton.is_layer, model.modules()):
            self._layers.append(StandardForward(module, skeleton))
            vars(module)["forward"] = self._layers[-1]
        self._snapshot = Snapshot(model)
        # Where stand-ins might have kept the sizes of the passes so far from turning plain.
        self._wanted: stand_ins.Namespaces = {}
        self._has_keys = False
        # After a call on other values, which shows if the model keeps anything of them.
        self._run(_copy(call, _varied))
        self._snapshot.restore_members()
        self._plain = self._outcome(self._run(_copy(call)))

    def _run(self, call: Arguments) -> Any:
        torch.default_generator.manual_seed(0)
        for layer in self._layers:
            layer.calls = 0
        with torch.enable_grad():
            return self._model(*call[0], **call[1])

    def _outcome(self, result: Any) -> _Outcome:
        effects = leaves([result, [*self._model.buffers()], [x.calls for x in self._layers]])
        found = [x.detach().clone() if torch.is_tensor(x) else present(x) for x in effects]
        plain = [x for x in found if isinstance(x, torch.Tensor | int | float)]
        return _Outcome(plain, self._snapshot.attributes())

    def checked(self, aids: TracingAids | None) -> tuple[Pass, TracingAids]:
        """Without `aids`, it finds out which help."""
        best, aids = (self._trace(aids), aids) if aids else self._best()
        if not best.problems:
            other = self._trace(aids, _varied)
            if self._has_keys:  # The first pass may have filled a cache that later ones find.
                best = self._trace(aids)
            if not (best.problems or is_same(best.trace, other.trace)):
                best.problems = [
                    "forward runs different ops for other input values, or uses threads"
                ]
        return best, aids

    def _best(self) -> tuple[Pass, TracingAids]:
        self._snapshot.restore()
        aids = TracingAids({}, forgets_shapes=True)
        if not (self._remembered_shapes() and (best := self._aided(aids))):
            aids = TracingAids({}, forgets_shapes=False)
            best = self._trace(aids)
        if self._has_keys and (better := self._aided(more := replace(aids, allows_keys=False))):
            best, aids = better, more
        while not best.problems and self._wanted.keys() - aids.places.keys():
            if (better := self._aided(more := replace(aids, places=dict(self._wanted)))) is None:
                break
            best, aids = better, more
        return best, aids

    def _aided(self, aids: TracingAids) -> Pass | None:
        try:
            traced = self._trace(aids)
        except Exception:  # Code that asks for `type(n) is int` may raise anything.
            return None
        return None if traced.problems else traced

    def _remembered_shapes(self) -> list[tuple[dict[str, Any], str]]:
        """Those by which a layer would find a grid in its cache."""
        spaces = [module.__dict__ for module in self._model.modules()]
        return [
            (space, name) for space in spaces for name in space if type(space[name]) is torch.Size
        ]

    def _trace(self, aids: TracingAids, make: Any = torch.clone) -> Pass:
        """From the model as it was given, on the inputs that `make` gives for the example's."""
        self._snapshot.restore()
        call = _copy(self._call, make)
        for space, name in self._remembered_shapes() if aids.forgets_shapes else []:
            space[name] = torch.Size([0] * len(space[name]))
        builder = TraceBuilder(len(inputs := torch_tensors(call)), aids.allows_keys)
        values, random_state = ValueTable(builder, self._model, inputs), outside_random_state()
        tracer = Tracer(values, self._model, self._skeleton.root)
        try:
            with (
                stand_ins.in_place(aids.places),
                stand_ins.noting(self._wanted),
                watching(self._model, tracer),
            ):
                result = self._run(call)
            for path, name, _, tensor in self._snapshot.assigned_buffers():
                member = f"{path}.{name}".lstrip(".")
                builder.add("assign", [builder.first[MODEL], member, values.template(tensor)])
            template = values.result(result)
        finally:
            builder.is_open = False
        self._has_keys |= builder.has_keys
        problems = [f"{problem} ({place})" for problem, place in builder.problems.items()]
        if outside_random_state() != random_state:
            problems.append("forward draws random numbers from Python or NumPy")
        problems = problems or self._differences(self._outcome(result))
        return Pass(Trace(nodes=builder.nodes, result=template), tracer.modes, problems)

    def _differences(self, traced: _Outcome) -> list[str]:
        """How a first call differs from a second."""
        changing = [
            f"forward changes the attribute {path!r} on each call; only buffers can hold state"
            for path, content in self._plain.attributes.items()
            if not _is_close(content, traced.attributes.get(path, []))
        ]
        if changing or _is_close(self._plain.results, traced.results):
            return changing
        return [
            "a second call of forward gives other results than the first; "
            "if the first sets the model up, call it once before from_torch"
        ]


def _copy(call: Arguments, make: Any = torch.clone) -> Arguments:
    """`forward` may write to its inputs."""
    return tree_map_only(torch.Tensor, lambda tensor: make(tensor.detach()), call)  # type: ignore[no-any-return]


def _varied(tensor: torch.Tensor) -> torch.Tensor:
    """Other values, which stay between -1 or 0 and 1 if they were."""
    if not tensor.is_floating_point():
        return tensor.clone()
    noise = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(1))
    return tensor.clone().mul_(15 / 16).add_(noise / 16)


def _is_close(first: list[Any], second: list[Any]) -> bool:
    """PyTorch may choose other kernels while it is being watched."""

    def agree(a: Any, b: Any) -> bool:
        if not (torch.is_tensor(a) and torch.is_tensor(b)):
            return is_same(a, b)
        if a.shape != b.shape or a.dtype != b.dtype or not a.numel():
            return a.shape == b.shape  # type: ignore[no-any-return]
        scale = float(a.abs().nan_to_num(0, 0, 0).max()) if a.is_floating_point() else 0
        return torch.allclose(a, b, rtol=0, atol=1e-3 * scale, equal_nan=True)  # type: ignore[no-any-return]

    return len(first) == len(second) and all(map(agree, first, second))
