"""The graphs of a file, which nest: what each of them needs, and in which order."""

import graphlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import onnx

from faltung._io.reading import BadFile
from faltung.onnx._read import Stored, dense_part


class ScopedNode(NamedTuple):
    message: onnx.NodeProto
    # Its attributes that are graphs.
    bodies: dict[str, "Scope"]
    # Its inputs, and all that those graphs use.
    used: set[str]


@dataclass
class Scope:
    graph: onnx.GraphProto
    # The nodes that the outputs depend on, in an order in which they can run.
    steps: list[ScopedNode]

    @property
    def stored(self) -> dict[str, Stored]:
        return {dense_part(tensor).name: tensor for tensor in _tensors(self.graph)}

    @property
    def inputs(self) -> list[onnx.ValueInfoProto]:
        """Those that have no initialiser."""
        stored = self.stored
        return [value for value in self.graph.input if value.name not in stored]

    @property
    def outputs(self) -> list[str]:
        return [value.name for value in self.graph.output]

    @property
    def used(self) -> set[str]:
        return set(self.outputs).union(*(step.used for step in self.steps))

    def with_nested(self) -> Iterator["Scope"]:
        yield self
        for step in self.steps:
            for body in step.bodies.values():
                yield from body.with_nested()


def outermost_scope(graph: onnx.GraphProto) -> Scope:
    """Renames values of inner graphs, so that each name stands for one value in the whole model."""
    taken = _defined(graph)
    for node in graph.node:
        for body in _subgraphs(node).values():
            _rename(body, {}, taken)
    return _scope(graph)


def _tensors(graph: onnx.GraphProto) -> list[Stored]:
    return [*graph.initializer, *graph.sparse_initializer]


def _subgraphs(node: onnx.NodeProto) -> dict[str, onnx.GraphProto]:
    return {a.name: a.g for a in node.attribute if a.type == onnx.AttributeProto.GRAPH}


def _defined(graph: onnx.GraphProto) -> set[str]:
    given = (value.name for value in [*graph.input, *map(dense_part, _tensors(graph))])
    return {*given, *(name for node in graph.node for name in node.output)} - {""}


def _rename(graph: onnx.GraphProto, outer: Mapping[str, str], taken: set[str]) -> None:
    own, names = _defined(graph), dict(outer)
    clashing = sorted(own & taken)
    taken |= own
    for name in clashing:
        names[name] = name
        while names[name] in taken:
            names[name] += "_"
        taken.add(names[name])
    for value in *graph.input, *graph.output, *map(dense_part, _tensors(graph)):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for body in _subgraphs(node).values():
            _rename(body, names, taken)


def _step(node: onnx.NodeProto) -> ScopedNode:
    bodies = {name: _scope(graph) for name, graph in _subgraphs(node).items()}
    return ScopedNode(node, bodies, set(node.input).union(*(body.used for body in bodies.values())))


def _scope(graph: onnx.GraphProto) -> Scope:
    nodes, makers = list(graph.node), dict[str, list[int]]()
    for place, node in enumerate(nodes):
        for name in filter(None, node.output):
            makers.setdefault(name, []).append(place)
    steps: dict[int, ScopedNode] = {}
    earlier: dict[int, list[int]] = {}
    pending = [place for value in graph.output for place in makers.get(value.name, ())]
    while pending:
        if (place := pending.pop()) not in earlier:
            steps[place] = step = _step(nodes[place])
            earlier[place] = sorted(other for name in step.used for other in makers.get(name, ()))
            pending += earlier[place]
    order = sorted(earlier)
    if any(other >= place for place in order for other in earlier[place]):
        try:
            order = list(graphlib.TopologicalSorter(earlier).static_order())
        except graphlib.CycleError as error:
            name = nodes[error.args[1][0]].output[0]
            raise BadFile(f"it is not valid ONNX: {name!r} depends on itself") from None
    return Scope(graph, [steps[place] for place in order])
