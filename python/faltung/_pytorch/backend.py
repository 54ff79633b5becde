"""`torch.compile(model, backend="faltung")`. PyTorch finds `compile_graph` by its entry point."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from faltung._pytorch.nodes import Node, Place, link
from faltung._pytorch.steps import Values
from faltung._pytorch.stretch import Stretch

_log = logging.getLogger("faltung")


def compile_graph(
    module: GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Runs one of Dynamo's graphs in faltung. The modes are for Inductor, and change nothing."""
    if unknown := sorted({*(options or ())} - {"fallback"}):
        raise ValueError(f"the only option of faltung's backend is 'fallback', but got {unknown}")
    return _Graph(module, (options or {}).get("fallback", True)).compiled()


class _Graph:
    def __init__(self, module: GraphModule, may_fall_back: bool) -> None:
        self._module, self._may_fall_back = module, may_fall_back
        *nodes, self._output = module.graph.nodes
        nodes.sort(key=lambda node: node.op != "placeholder")
        self._numbers = {node: number for number, node in enumerate(nodes)}
        self._nodes = [Node(module, node, self._numbers) for node in nodes]
        link(self._nodes)
        self._calls = [
            node
            for node, source in zip(self._nodes, nodes, strict=True)
            if source.op not in ("placeholder", "get_attr")
        ]
        self._last_use = [
            max((self._numbers.get(user, len(nodes)) for user in node.users), default=number)
            for number, node in enumerate(nodes)
        ]
        self._stretches: dict[int, Stretch] = {}

    def compiled(self) -> Callable[..., Any]:
        upsetting = [node for node in self._calls if node.is_upsetting]
        for node in upsetting:
            node.obstacle = "the whole graph goes with it"
        self._report(upsetting or [node for node in self._calls if node.obstacle])
        ours = [node for node in self._calls if node.place is Place.FALTUNG]
        # A graph break often leaves a few light ops, which gain less than the copies would cost.
        if upsetting or not any(node.is_heavy or not self._may_fall_back for node in ours):
            return self._module.forward  # type: ignore[no-any-return]
        return self._run

    def _report(self, nodes: Sequence[Node]) -> None:
        listed = "; ".join(dict.fromkeys(f"{node.name} ({node.obstacle})" for node in nodes))
        if listed and not self._may_fall_back:
            raise NotImplementedError(f"fallback is off, but these would run in PyTorch: {listed}")
        if listed:
            _log.warning("faltung leaves these to PyTorch: %s", listed)

    def _run(self, *inputs: Any) -> Any:
        values: Values = [*inputs, *[None] * (len(self._nodes) - len(inputs))]
        position = len(inputs)
        while position < len(self._nodes):
            start, position = position, self._advance(position, values)
            for number in {n for node in self._nodes[start:position] for n in node.reads}:
                if self._last_use[number] < position:
                    values[number] = None
        return torch.fx.node.map_arg(self._output.args[0], lambda x: values[self._numbers[x]])

    def _advance(self, position: int, values: Values) -> int:
        """Computes at least one value, and gives the position of the next."""
        failure = None
        if self._nodes[position].place is Place.FALTUNG:
            if (stretch := self._stretches.get(position)) is None:
                stretch = self._stretches[position] = Stretch(self._nodes, position, self._last_use)
            if stretch.stop > position:
                if (failure := stretch.run(values)) is None:
                    return stretch.stop
                position = failure.position
        node = self._nodes[position]
        values[position] = node.run_in_pytorch(values)
        if failure is not None:
            node.obstacle = failure.reason
            self._report([node])
            node.place, self._stretches = Place.PYTORCH, {}
        return position + 1
