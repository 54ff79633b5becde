"""Records a model's forward pass as a graph that holds for as many input shapes as it can."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from faltung import _native, _ops
from faltung._capture import stand_ins
from faltung._capture.fit import Fit, UnexplainedError
from faltung._capture.nesting import Nesting
from faltung._capture.trace import Model, Node, Trace, place_in_memory
from faltung._core.tensor import Tensor
from faltung._ops.interop import exported
from faltung.nn import Module

# An input, and one of its axes.
Axis: TypeAlias = tuple[int, int]
Shapes: TypeAlias = list[list[int]]

_OTHER_SIZES_PER_AXIS = 4
# Where strides dwarf the example, sizes grow about this far until every layer feels a change.
_LARGEST_TRIAL = 4096


@dataclass
class Graph:
    """A forward pass. Value `i` is the result of `nodes[i]`, and the first nodes are the inputs."""

    nodes: list[Node]
    outputs: list[int]
    nesting: Nesting
    # They share memory with the model.
    constants: dict[str, Tensor]
    # The axes that must keep the example's size, each with the reason. Guards enforce that too.
    fixed: dict[Axis, str]
    guards: list[dict[str, Any]]
    device: _native.device

    def to_json(self) -> str:
        nodes = [node.to_json() for node in self.nodes]
        fields = {"outputs": self.outputs, "guards": self.guards, "nesting": self.nesting}
        return json.dumps({"nodes": nodes, **fields})


def record(model: Model, example: Any, feature: str, *, any_size: bool = True) -> Graph:
    """Runs `model` in eval mode on `example`, and on inputs of other sizes if `any_size`.

    `feature` is the name in error messages.
    """
    if not callable(model):
        raise TypeError(f"{feature}: the model must be callable, but got {type(model).__name__}")
    inputs = _example_inputs(model, example, feature)
    with evaluating(model):
        search = _Search(feature, model, inputs)
        for axes in search.groups:
            if any_size:
                search.vary(axes)
            else:
                search.fixed |= dict.fromkeys(axes, "it was recorded for that size alone")
        search.vary_together()
    return search.graph()


@contextmanager
def evaluating(model: Model) -> Iterator[None]:
    """Puts a module, or the module of a method, in eval mode for a while."""
    owner = getattr(model, "__self__", model)
    modes = [(part, part.training) for part in owner.modules()] if isinstance(owner, Module) else []
    try:
        if isinstance(owner, Module):
            owner.eval()
        yield
    finally:
        for part, training in modes:
            part.training = training


def _weights(model: Model) -> dict[str, Tensor]:
    owner = getattr(model, "__self__", model)
    if not isinstance(owner, Module):
        return {}
    return dict([*owner.named_parameters(), *owner.named_buffers()])


def _example_inputs(model: Model, example: Any, feature: str) -> list[Tensor]:
    """As tensors. An array goes where the weights are, and its floats take their precision."""
    weight = next((w for w in _weights(model).values() if w.dtype.is_floating_point), None)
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


def _other_sizes(size: int, is_batch: bool) -> list[int]:
    """Sizes to try: odd and even ones, then those that strides are likely to divide."""
    if is_batch:
        return [other for other in (1, 2, 3, 5) if other != size][:3]
    return [size + 1, size * 2, size + 6, size + 19, size + 8, size + 32, size + 64, size * 3]


class _Search:
    """Finds the axes along which the inputs may change, by trying."""

    def __init__(self, feature: str, model: Model, inputs: Sequence[Tensor]) -> None:
        self.feature, self.model, self.inputs = feature, model, inputs
        self.shapes = [list(tensor._shape) for tensor in inputs]
        self.random = np.random.default_rng(0)
        self.stand_ins: stand_ins.Places = {}
        self.traces = [self._with_stand_ins(self._repeatable_trace())]
        self.fit = Fit(self.traces)
        self.fixed: dict[Axis, str] = {}
        # Axes of several inputs that have the same place and size change together.
        groups: dict[tuple[int, int], list[Axis]] = {}
        for place, shape in enumerate(self.shapes):
            for axis, size in enumerate(shape):
                groups.setdefault((axis, size), []).append((place, axis))
        self.groups = list(groups.values())
        # For each group that may change, a size that worked.
        self.changes: list[tuple[list[Axis], int]] = []

    def _repeatable_trace(self) -> Trace:
        """A first call may fill a cache. After that, other data must not change the graph."""
        trace = Trace(self.feature, self.model, [tensor.clone() for tensor in self.inputs])
        for _ in range(2):
            again = self._trace(self.shapes)
            if again.ran_like(trace) and again.nodes == trace.nodes:
                return trace
            trace = again
        raise NotImplementedError(
            f"{self.feature}: forward does something else on each call, so it keeps state, draws "
            "numbers outside faltung, or computes on another thread"
        )

    def _with_stand_ins(self, trace: Trace) -> Trace:
        """Follows sizes through `len` and `int` too, unless that changes what forward does."""
        while (more := self.stand_ins | stand_ins.wanted(trace.escapes)).keys() - self.stand_ins:
            try:
                with stand_ins.in_place(more):
                    again = self._trace(self.shapes)
            except Exception:  # Code that asks for `type(n) is int` may raise anything.
                break
            if not (again.ran_like(trace) and again.nodes == trace.nodes):
                break
            self.stand_ins, trace = more, again
        return trace

    def _trace(self, shapes: Shapes) -> Trace:
        """On the example's values, shuffled and with some noise if they are floats."""
        inputs = []
        for tensor, shape in zip(self.inputs, shapes, strict=True):
            values = self.random.choice(exported(tensor).ravel(), math.prod(shape))
            if tensor.dtype.is_floating_point:
                values += self.random.random(len(values), values.dtype) / 64
            inputs.append(
                _ops.tensor(values.reshape(shape), dtype=tensor.dtype, device=tensor.device)
            )
        with stand_ins.in_place(self.stand_ins):
            return Trace(self.feature, self.model, inputs)

    def _try(self, changes: Sequence[tuple[list[Axis], int]]) -> Trace | None:
        """None if the model does not take these sizes, or if a guard keeps them out anyway."""
        shapes = [list(shape) for shape in self.shapes]
        for axes, size in changes:
            for place, axis in axes:
                shapes[place][axis] = size
        try:
            trace = self._trace(shapes)
        except Exception:  # A model may turn a size down with any exception.
            return None
        first = self.traces[0]
        if list(trace.guards) != list(first.guards):
            return None
        if not trace.ran_like(first):
            raise UnexplainedError("forward runs other ops, or on other constants, when it changes")
        return trace

    def vary(self, axes: list[Axis]) -> None:
        place, axis = axes[0]
        shape = self.shapes[place]
        # A large batch would only slow the other trials down.
        small_batch = [(group, size) for group, size in self.changes if size < self._size(group)]
        found: dict[int, Trace] = {}
        try:
            for other in dict.fromkeys(_other_sizes(shape[axis], axis == 0 and len(shape) > 2)):
                if len(found) == _OTHER_SIZES_PER_AXIS:
                    break
                if trace := self._try([*small_batch, (axes, other)]):
                    found[other] = trace
            if len(found) < 2:
                raise UnexplainedError(self._why_alone())
            fit, other = Fit([*self.traces, *found.values()]), max(found)
            while len(fit.unmoved()) > len(self.fit.unmoved()) and other < _LARGEST_TRIAL:
                if trace := self._try([*small_batch, (axes, other := 4 * other)]):
                    found[other] = trace
                    fit = Fit([*self.traces, *found.values()])
            self.fit = fit
        except UnexplainedError as why:
            self.fixed |= dict.fromkeys(axes, str(why))
        else:
            self.traces += found.values()
            self.changes.append((axes, next(iter(found))))

    def _size(self, axes: list[Axis]) -> int:
        place, axis = axes[0]
        return self.shapes[place][axis]

    def _why_alone(self) -> str:
        reasons = dict.fromkeys(self.fit.guards.values())
        return ", or ".join(["the model takes hardly any other", *reasons])

    def vary_together(self) -> None:
        """Each axis was tried alone, which cannot tell a product of sizes from a sum."""
        try:
            if len(self.changes) > 1 and (trace := self._try(self.changes)):
                self.fit = Fit([*self.traces, trace])
        except UnexplainedError as why:
            self.fixed |= {axis: str(why) for axes, _ in self.changes for axis in axes}

    def _guards(self) -> Iterator[tuple[Any, str]]:
        for axes in self.groups:
            for place, axis in axes:
                dim, size = ("dim", place, axis), self.shapes[place][axis]
                subject = f"dimension {axis}" + f" of input {place}" * (len(self.inputs) > 1)
                if why := self.fixed.get((place, axis)):
                    yield ("eq", dim, size), f"{subject} must have size {size}, since {why}"
                elif (place, axis) != axes[0]:
                    why = f"{subject} must have the size that it has in input {axes[0][0]}"
                    yield ("eq", dim, ("dim", *axes[0])), why
        for guard, why in self.fit.guards.items():
            yield guard, f"{why}, and the recording holds only for sizes like the example's"

    def graph(self) -> Graph:
        """Leaves out the nodes that nothing needs, and names the constants."""
        trace = self.traces[0]
        attrs: dict[int, dict[str, Any]] = {place: {} for place in range(len(self.inputs))}
        attrs |= self.fit.attrs
        places = {old: new for new, old in enumerate(sorted(attrs))}

        def renumbered(item: Any) -> Any:
            match item:
                case tuple(("dim", value, axis)):
                    return {"dim": [places[value], axis]}
                case tuple((name, a, b)):
                    return {name: [renumbered(a), renumbered(b)]}
                case list():
                    return [renumbered(part) for part in item]
            return item

        names = {place_in_memory(weight): name for name, weight in _weights(self.model).items()}
        nodes, constants = [], {}
        for old, new in places.items():
            node = trace.nodes[old]
            settings = {key: renumbered(setting) for key, setting in attrs[old].items()}
            if node.op == "constant":
                tensor = trace.constants[int(settings["name"])]
                settings["name"] = names.get(place_in_memory(tensor), f"constant:{new}")
                constants[settings["name"]] = tensor
            inputs = [None if value is None else places[value] for value in node.inputs]
            nodes.append(Node(node.op, inputs, node.shape, node.dtype, settings))
        guards = [{"holds": renumbered(holds), "reason": why} for holds, why in self._guards()]
        outputs = [places[value] for value in trace.outputs]
        device = self.inputs[0].device
        return Graph(nodes, outputs, trace.nesting, constants, self.fixed, guards, device)
