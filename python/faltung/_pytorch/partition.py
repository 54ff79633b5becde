"""A run of consecutive nodes that faltung computes in one go.

Only tensors with memory of their own leave it. PyTorch takes views of them again, so that what
would share memory there still does. A complex tensor crosses as a real one of pairs.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from faltung._core.tensor import Tensor
from faltung._core.types import Size
from faltung._ops.complex_pair import ComplexPair
from faltung._ops.complex_parts import view_as_complex, view_as_real
from faltung._pytorch.crossing import Allocator, cross, from_pairs
from faltung._pytorch.nodes import DynamoNode, Placement
from faltung._pytorch.steps import Values, last_reads, leaves
from faltung._pytorch.vocabulary import mismatch, torch_tensors

_OURS = Tensor, ComplexPair


@dataclass
class Failure:
    """faltung did not compute this node, but all before it."""

    position: int
    reason: str


class Partition:
    """The nodes from `start` on, as far as faltung can go. `last_use` is by value."""

    def __init__(self, nodes: Sequence[DynamoNode], start: int, last_use: Sequence[int]) -> None:
        self._nodes, self._last_use, self.start = nodes, last_use, start
        self.stop = next((n for n in range(start, len(nodes)) if not self._takes(n)), len(nodes))
        own = nodes[start : self.stop]
        self._imports = sorted({n for node in own for n in node.reads if n < start})
        self._written = [(n, root) for n in range(start, self.stop) for root in self._writes_to(n)]
        self._exports = self._needed_after(self.stop)
        # A base outlives its views, which may have to be taken again after a failure.
        reads = [[n for read in node.reads for n in self._sources(read)] for node in own]
        self._freed = last_reads(reads, set(self._exports))

    def _takes(self, number: int) -> bool:
        """PyTorch does the writes that change the history of one of its own tensors."""
        node = self._nodes[number]
        if node.place is Placement.PYTORCH or any(map(self._is_watched, node.reads)):
            return False
        written = [self._nodes[root].example for root in self._writes_to(number)]
        return not (
            torch.is_grad_enabled() and any(x.requires_grad for x in torch_tensors(written))
        )

    def _is_watched(self, number: int) -> bool:
        """The user gets it, and may ask for its gradient. So PyTorch must see each of its uses.

        Not so a weight that a norm stores in its layer, or each layer would be a partition.
        """
        if number < self.start or not self._nodes[number].follows_input:
            return False
        is_result = self._last_use[number] == len(self._nodes)
        return is_result and any(
            x.requires_grad for x in torch_tensors(self._nodes[number].example)
        )

    def _writes_to(self, number: int) -> list[int]:
        """The values from before the partition whose memory this node changes."""
        pending, found = [self._nodes[number].target], []
        while pending:
            if (value := pending.pop()) is not None and value < self.start:
                found.append(value)
            elif value is not None:
                pending += self._nodes[value].bases
        return found

    def _sources(self, number: int) -> set[int]:
        """The value, and all that PyTorch needs in order to take it again if it is a view."""
        found, pending = set(), [number]
        while pending:
            found.add(number := pending.pop())
            node = self._nodes[number]
            if number >= self.start and node.bases:
                sources = node.reads if node.target is None else [node.target]
                pending += [source for source in sources if source not in found]
        return found

    def _needed_after(self, stop: int) -> list[int]:
        alive = [n for n in range(self.start, stop) if self._last_use[n] >= stop]
        return sorted({n for value in alive for n in self._sources(value) if n >= self.start})

    def run(self, values: Values) -> Failure | None:
        """Enters into `values` those that are needed afterwards."""
        ours: Values = [None] * self.stop
        failure, exports = None, self._exports

        def compute(tensors: list[Tensor]) -> list[tuple[Tensor, Allocator]]:
            nonlocal failure, exports
            remaining = iter(tensors)
            for number in self._imports:
                ours[number] = _replaced(values[number], remaining, view_as_complex)
            if failure := self._compute(ours):
                exports = self._needed_after(failure.position)
            for number, root in self._written:
                if failure is None or number < failure.position:
                    torch.autograd.graph.increment_version(torch_tensors(values[root]))
            owners = [number for number in exports if not self._nodes[number].bases]
            found = [x for n in owners for x in leaves(ours[n]) if isinstance(x, _OURS)]
            results = [view_as_real(x) if isinstance(x, ComplexPair) else x for x in found]
            allocators = [make for number in owners for make in self._nodes[number].allocators]
            return list(zip(results, allocators, strict=True))

        given = torch_tensors([values[number] for number in self._imports])
        inputs = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in given]
        outputs = iter(cross(compute, inputs))
        for number in exports:
            node = self._nodes[number]
            if not node.bases:
                value = _replaced(ours[number], outputs, from_pairs)
                values[number] = _like(node.example, value)
            elif node.target is not None:
                values[number] = values[node.target]
            else:
                values[number] = node.run_in_pytorch(values)
        return failure

    def _compute(self, ours: Values) -> Failure | None:
        for number, freed in enumerate(self._freed, self.start):
            node = self._nodes[number]
            try:
                ours[number] = (node.step or node.run_in_pytorch)(ours)
            except MemoryError:
                raise
            except Exception as error:  # If the fault is the user's, PyTorch will raise its own.
                return Failure(number, str(error))
            if not node.is_checked:
                if node.target is None and (reason := _difference(node, ours[number], ours)):
                    return Failure(number, reason)
                node.is_checked = True
            for value in freed:
                ours[value] = None
        return None


def _difference(node: DynamoNode, result: Any, ours: Values) -> str | None:
    """Whether a `reshape` or its like copies depends on the layout, and a write would show it."""
    if (reason := mismatch(result, node.example)) or not node.precedes_write:
        return reason
    is_view = not _memory(result).isdisjoint(_memory([ours[number] for number in node.reads]))
    if is_view == bool(node.bases):
        return None
    return f"faltung gives a {'view' if is_view else 'copy'}, which a later write would show"


def _memory(value: Any) -> set[int]:
    found = leaves([(x.real, x.imag) if isinstance(x, ComplexPair) else x for x in leaves(value)])
    return {leaf._storage_id for leaf in found if isinstance(leaf, Tensor)}


def _replaced(value: Any, tensors: Iterator[Any], as_complex: Callable[[Any], Any]) -> Any:
    """`value` with the other library's tensors."""
    if isinstance(value, (torch.Tensor, *_OURS)):
        return as_complex(next(tensors)) if value.is_complex() else next(tensors)
    if isinstance(value, tuple | list) and not isinstance(value, Size | torch.Size):
        return tuple(_replaced(item, tensors, as_complex) for item in value)
    return value


def _like(example: Any, value: Any) -> Any:
    """`value` in the class of tuple that PyTorch gives."""
    if isinstance(value, Size):
        return torch.Size(value)
    return type(example)(value) if hasattr(example, "n_fields") else value
