"""Records a model's forward pass as a graph that holds for as many input shapes as it can."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from faltung import _native, _ops
from faltung._capture import stand_ins
from faltung._capture.graph import Axis, RecordedGraph
from faltung._capture.nesting import flatten
from faltung._core import callers
from faltung._core.tensor import Tensor
from faltung._core.types import Size
from faltung.nn import Module

Model: TypeAlias = Callable[..., Any]


def record(
    model: Model,
    inputs: Sequence[Tensor],
    feature: str,
    fixed: Sequence[Axis] = (),
    ops: Sequence[str] | None = None,
) -> RecordedGraph:
    """Runs `model` in eval mode two or three times, on the shapes of `inputs`.

    `feature` is the name in error messages. The `fixed` axes keep their size. An op whose name is
    not among `ops` is recorded as its decomposition.
    """
    passes = _Passes(model, inputs, feature, fixed, ops)
    with evaluating(model):
        agreeing = passes.agreeing()
    if not agreeing:
        raise NotImplementedError(
            f"{feature}: forward does something else on each call, so it keeps state, draws "
            "numbers outside faltung, or computes on another thread"
        )
    return min(reversed(agreeing), key=RecordedGraph.restrictions)


def all_axes(inputs: Sequence[Tensor]) -> list[Axis]:
    return [(place, axis) for place, tensor in enumerate(inputs) for axis in range(tensor.ndim)]


def _owner(model: Model) -> Module:
    """A module, the module of a method, or an empty one."""
    owner = getattr(model, "__self__", model)
    return owner if isinstance(owner, Module) else Module()


@contextmanager
def evaluating(model: Model) -> Iterator[None]:
    modes = [(part, part.training) for part in _owner(model).modules()]
    try:
        _owner(model).eval()
        yield
    finally:
        for part, training in modes:
            part.training = training


def _weights(model: Model) -> list[tuple[str, Tensor]]:
    return [*_owner(model).named_parameters(), *_owner(model).named_buffers()]


def example_inputs(model: Model, example: Any, feature: str) -> list[Tensor]:
    """As tensors. An array goes where the weights are, and its floats take their precision."""
    if not callable(model):
        raise TypeError(f"{feature}: the model must be callable, but got {type(model).__name__}")
    weight = next((w for _, w in _weights(model) if w.dtype.is_floating_point), None)
    inputs = []
    for item in example if isinstance(example, tuple | list) and example else [example]:
        if not isinstance(item, Tensor | np.ndarray):
            raise TypeError(
                f"{feature}: the example must be a tensor, a NumPy array or a tuple of them, but "
                f"got {type(item).__name__}"
            )
        tensor = _ops.as_tensor(item).detach()
        if isinstance(item, np.ndarray) and weight is not None:
            dtype = weight.dtype if tensor.dtype.is_floating_point else tensor.dtype
            tensor = _native.to(tensor, dtype, weight.device)
        if not tensor.numel():
            raise ValueError(f"{feature}: the example has no elements, with shape {tensor._shape}")
        inputs.append(tensor)
    return inputs


@dataclass
class _Passes:
    """Two passes on different data must compute the same, or the graph would miss something."""

    model: Model
    inputs: Sequence[Tensor]
    feature: str
    fixed: Sequence[Axis]
    ops: Sequence[str] | None
    count: int = 0
    # Where stand-ins might have kept the sizes of the passes so far from turning plain.
    wanted: stand_ins.Namespaces = field(default_factory=dict)

    def agreeing(self) -> list[RecordedGraph]:
        """Later passes get aids that follow more sizes, and count if a pass without them agrees."""
        first = self._run()
        places, caches = dict(self.wanted), self._remembered_shapes()
        second = self._aided(places, caches)
        if second and second.digest == first.digest:
            if self.wanted.keys() <= places.keys():
                return [first, second]
            # A pinned size hides the escapes behind it, and this is the last chance.
            third = self._aided(self.wanted | stand_ins.of_layers(_owner(self.model)), caches)
            return [
                graph for graph in (first, second, third) if graph and graph.digest == first.digest
            ]
        # The aids changed what forward does, or the first call filled a cache.
        third = self._aided(places if caches and not second else {}, [])
        earlier = [first, second] if places or caches else [second]
        others = [graph for graph in earlier if graph and third and graph.digest == third.digest]
        return [*others, third] if others and third else []

    def _remembered_shapes(self) -> list[tuple[dict[str, Any], str]]:
        spaces = map(vars, _owner(self.model).modules())
        return [(space, name) for space in spaces for name in space if type(space[name]) is Size]

    def _aided(
        self, places: stand_ins.Namespaces, caches: list[tuple[dict[str, Any], str]]
    ) -> RecordedGraph | None:
        """With stand-ins, and without the shapes by which a layer would find a grid in its cache.

        None if forward fails for that, or does not set a shape again, which then was no key.
        """
        kept = [(space, name, space[name], Size([0] * len(space[name]))) for space, name in caches]
        for space, name, _, zeros in kept:
            space[name] = zeros
        try:
            with stand_ins.in_place(places):
                graph = self._run()
            return (
                None if any(space.get(name) is zeros for space, name, _, zeros in kept) else graph
            )
        except Exception:  # Code that asks for `type(n) is int` may raise anything.
            if places or caches:
                return None
            raise
        finally:
            for space, name, shape, zeros in kept:
                if space.get(name) is zeros:
                    space[name] = shape

    def _run(self) -> RecordedGraph:
        inputs = [_varied(x, self.count) if self.count else x.clone() for x in self.inputs]
        self.count += 1
        callbacks = callers.place, callers.library_op
        recorder = _native.Recorder(self.feature, inputs, self.fixed, self.ops, *callbacks)
        with stand_ins.noting(self.wanted):
            result = recorder.run(lambda: self.model(*inputs))
        outputs: list[Tensor] = []
        nesting = json.dumps(flatten(self.feature, result, outputs))
        text, constants, digest = recorder.finish(outputs, nesting, _weights(self.model))
        return RecordedGraph(text, dict(constants), digest, inputs[0].device)


def _varied(tensor: Tensor, seed: int) -> Tensor:
    """The same values and layout, shuffled and with some noise if they are floats."""
    random = np.random.default_rng(seed)
    values = random.permutation(_native.to_numpy(tensor).ravel())
    if tensor.dtype.is_floating_point:
        values += random.random(len(values), np.promote_types(values.dtype, "float32")) / 64
    return tensor.clone().copy_(_ops.from_numpy(values.reshape(tensor._shape)))
