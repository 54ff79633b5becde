"""Records what a PyTorch model does in its present modes, and checks that it always does that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from faltung._capture import stand_ins
from faltung._core.sizes import present
from faltung._core.tensor import Tensor
from faltung._pytorch.converted import MODEL, Recording
from faltung._pytorch.sandbox import Snapshot, outside_random_state
from faltung._pytorch.skeleton import Skeleton
from faltung._pytorch.tracer import Tracer
from faltung._pytorch.values import Values
from faltung._pytorch.vocabulary import leaves, torch_tensors
from faltung._pytorch.watch import in_eval, watching

# The positional arguments of `forward`, and those by name.
Call = tuple[Sequence[Any], Mapping[str, Any]]


@dataclass
class _Outcome:
    results: list[Any]
    attributes: dict[str, list[Any]]


def record(model: torch.nn.Module, skeleton: Skeleton, call: Call) -> tuple[Recording, list[str]]:
    """The recording, and what cannot be converted. It leaves the model to be restored."""
    for module in model.modules():
        if skeleton.is_layer(module):
            vars(module)["forward"] = in_eval(module)
    with torch.enable_grad():
        return _Passes(model, skeleton, call).checked()


class _Passes:
    def __init__(self, model: torch.nn.Module, skeleton: Skeleton, call: Call) -> None:
        self._model, self._skeleton, self._call = model, skeleton, call
        self._snapshot = Snapshot(model)
        # After a call on other values, which shows if the model keeps anything of them.
        self._run(_copy(call, _varied))
        self._snapshot.restore_members()
        self._plain = self._outcome(self._run(_copy(call)))

    def _run(self, call: Call) -> Any:
        torch.default_generator.manual_seed(0)
        return self._model(*call[0], **call[1])

    def _outcome(self, result: Any) -> _Outcome:
        found = [x.detach().clone() if torch.is_tensor(x) else present(x) for x in leaves(result)]
        plain = [x for x in found if isinstance(x, torch.Tensor | int | float)]
        return _Outcome(plain, self._snapshot.attributes())

    def checked(self) -> tuple[Recording, list[str]]:
        """Aids let a pass follow more sizes. They count as long as the model does the same."""
        wanted: stand_ins.Places = {}
        places: stand_ins.Places = {}
        forgets = any(self._remembered_shapes()) and self._aided(places, True, wanted) is not None
        recording, problems = self._trace(_copy(self._call), places, forgets, wanted)
        while not problems and wanted.keys() - places.keys():
            if (better := self._aided(more := dict(wanted), forgets, wanted)) is None:
                break
            recording, places = better, more
        if not problems:
            other, _ = self._trace(_copy(self._call, _varied), places, forgets, {})
            if not is_same(recording, other):
                problems = ["forward does other things for other values, or uses another thread"]
        return recording, problems

    def _aided(
        self, places: stand_ins.Places, forgets: bool, wanted: stand_ins.Places
    ) -> Recording | None:
        try:
            recording, problems = self._trace(_copy(self._call), places, forgets, wanted)
        except Exception:  # Code that asks for `type(n) is int` may raise anything.
            return None
        return None if problems else recording

    def _remembered_shapes(self) -> list[tuple[dict[str, Any], str]]:
        """Those by which a layer would find a grid in its cache."""
        self._snapshot.restore()
        spaces = [module.__dict__ for module in self._model.modules()]
        return [
            (space, name) for space in spaces for name in space if type(space[name]) is torch.Size
        ]

    def _trace(
        self, call: Call, places: stand_ins.Places, forgets: bool, wanted: stand_ins.Places
    ) -> tuple[Recording, list[str]]:
        for space, name in self._remembered_shapes() * forgets:
            space[name] = torch.Size([0] * len(space[name]))
        values, random_state = Values(self._model, torch_tensors(call)), outside_random_state()
        draft = values.draft
        tracer = Tracer(values, self._skeleton.root, self._model.training)
        try:
            with (
                stand_ins.in_place(places),
                stand_ins.noting(wanted),
                watching(self._model, self._skeleton, tracer) as modes,
            ):
                result = self._run(call)
            for path, name, _, tensor in self._snapshot.assigned_buffers():
                member = f"{path}.{name}".lstrip(".")
                draft.add("assign", [draft.first[MODEL], member, values.template(tensor)])
            template = values.result(result)
        finally:
            draft.is_open = False
        problems = [f"{problem} ({place})" for problem, place in draft.problems.items()]
        if outside_random_state() != random_state:
            problems.append("forward draws random numbers from Python or NumPy")
        problems = problems or self._differences(self._outcome(result))
        nodes = draft.finished(template)
        return Recording(modes=modes, nodes=nodes, result=template, refusal=None), problems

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


def _copy(call: Call, make: Any = torch.clone) -> Call:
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


def is_same(first: Any, second: Any) -> bool:
    """For nestings of plain data, arrays and faltung's tensors."""

    def key(leaf: Any) -> Any:
        array = leaf.double().numpy() if isinstance(leaf, Tensor) else leaf
        return (array.shape, array.tobytes()) if isinstance(array, np.ndarray) else repr(leaf)

    return list(map(key, leaves(first))) == list(map(key, leaves(second)))
