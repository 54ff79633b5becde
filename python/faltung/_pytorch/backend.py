"""`torch.compile(model, backend="faltung")`. PyTorch finds `compile_graph` by its entry point."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from faltung._pytorch.nodes import DynamoNode, Placement, link
from faltung._pytorch.partition import Partition
from faltung._pytorch.steps import Values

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
    return _PartitionedGraph(module, (options or {}).get("fallback", True)).compiled()


class _PartitionedGraph:
    def __init__(self, module: GraphModule, may_fall_back: bool) -> None:
        self._module, self._may_fall_back = module, may_fall_back
        *nodes, self._output = module.graph.nodes
        nodes.sort(key=lambda node: node.op != "placeholder")
        self._numbers = {node: number for number, node in enumerate(nodes)}
        self._nodes = [DynamoNode(module, node, self._numbers) for node in nodes]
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
        self._partitions: dict[int, Partition] = {}

    def compiled(self) -> Callable[..., Any]:
        forcing = [node for node in self._calls if node.forces_fallback]
        for node in forcing:
            node.obstacle = "PyTorch then has to run the whole graph"
        self._report(forcing or [node for node in self._calls if node.obstacle])
        ours = [node for node in self._calls if node.place is Placement.FALTUNG]
        # A graph break often leaves a few light ops, which gain less than the copies would cost.
        if forcing or not any(node.is_heavy or not self._may_fall_back for node in ours):
            return self._module.forward  # type: ignore[no-any-return]
        return self._run

    def _report(self, nodes: Sequence[DynamoNode]) -> None:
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
        if self._nodes[position].place is Placement.FALTUNG:
            if (partition := self._partitions.get(position)) is None:
                partition = self._partitions[position] = Partition(
                    self._nodes, position, self._last_use
                )
            if partition.stop > position:
                if (failure := partition.run(values)) is None:
                    return partition.stop
                position = failure.position
        node = self._nodes[position]
        values[position] = node.run_in_pytorch(values)
        if failure is not None:
            node.obstacle = failure.reason
            self._report([node])
            node.place, self._partitions = Placement.PYTORCH, {}
        return position + 1
