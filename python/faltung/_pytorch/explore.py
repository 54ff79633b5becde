"""Looks for input sizes at which a model takes other branches than for its example."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from faltung import nn
from faltung._core.grad_mode import no_grad
from faltung._core.types import CPU
from faltung._pytorch.passes import Arguments
from faltung._pytorch.steps import numbers_in
from faltung._pytorch.trace_builder import merge_branch, pruned
from faltung._pytorch.traces import Trace, TraceNode, TraceRunner, UnexpectedInput
from faltung._pytorch.vocabulary import copied, torch_tensors

# Branches can multiply without end, and each try runs the model.
_MAX_TRIES, _MAX_TRACES, _MAX_GROWTH = 40, 10, 16

Shapes = tuple[tuple[int, ...], ...]


def explore(
    trace: Trace, model: nn.Module, call: Arguments, record: Callable[[Arguments], Trace | None]
) -> None:
    """Merges into `trace` what `record` gives for sizes near those of `call`."""
    if not any(map(_is_branch, _nodes(trace))):
        return
    first = tuple(tuple(tensor.shape) for tensor in torch_tensors(call))
    pending, seen, found = deque(_neighbours(first, trace)), {first}, 0
    scratch, runner = copy.deepcopy(model), TraceRunner(pruned(trace))
    while pending and len(seen) <= _MAX_TRIES and found < _MAX_TRACES:
        if (shapes := pending.popleft()) in seen:
            continue
        seen.add(shapes)
        other = _resized(call, shapes)
        if (
            _lacks_branch(runner, scratch, other)
            and (new := record(other))
            and merge_branch(trace, new)
        ):
            pending += [*_further(first, shapes, found), *_neighbours(shapes, trace)]
            runner, found = TraceRunner(pruned(trace)), found + 1


def _nodes(trace: Trace) -> Iterator[TraceNode]:
    for node in trace["nodes"]:
        yield node
        yield from _nodes(node["otherwise"]) if "otherwise" in node else ()


def _is_branch(node: TraceNode) -> bool:
    return node["op"] == "expect" and isinstance(node["args"][1], bool)


def _lacks_branch(runner: TraceRunner, model: nn.Module, call: Arguments) -> bool:
    try:
        with no_grad():
            runner([model, CPU, *map(copied, torch_tensors(call))])
    except UnexpectedInput as error:
        return error.is_branch
    except Exception:  # The model does not take these sizes.
        return False
    return False


def _neighbours(shapes: Shapes, trace: Trace) -> Iterator[Shapes]:
    """One axis changes in all inputs that have its size, alone or with the others of that size."""
    divisors, bounds = _constants(trace, "size.mod", "size.div"), _constants(trace, "size.lt")
    axes = dict.fromkeys((a - len(shape), n) for shape in shapes for a, n in enumerate(shape))
    ranked = []
    for axis, size in reversed(axes):
        multiples = [(size // divisor + 1) * divisor for divisor in divisors]
        choices = [size + 1, *(n + step for n in bounds for step in (-1, 0, 1)), *multiples]
        if any(len(shape) == -axis and shape[0] == size for shape in shapes):
            choices = [1, size + 1]
        for rank, new in enumerate(n for n in choices if 0 < n <= _MAX_GROWTH * size):
            for alone in False, True:
                changed = tuple(
                    tuple(
                        new if n == size and (a - len(shape) == axis or not (alone or a < 2)) else n
                        for a, n in enumerate(shape)
                    )
                    for shape in shapes
                )
                ranked.append((rank, changed))
    return (changed for _, changed in sorted(ranked, key=lambda pair: pair[0]))


def _further(first: Shapes, changed: Shapes, count: int) -> Iterator[Shapes]:
    """Sizes without a pattern, on the axes that matter. They take the likeliest branches."""
    for factor in np.random.default_rng(count).uniform(1, 2, 3):
        yield tuple(
            tuple(n if n == new else round(n * factor) for n, new in zip(*pair, strict=True))
            for pair in zip(first, changed, strict=True)
        )


def _constants(trace: Trace, *ops: str) -> list[int]:
    """The numbers above 1 that these ops take on the way to a branch."""
    needed: set[int] = set()
    found: set[int] = set()
    for node in reversed(list(_nodes(trace))):
        if _is_branch(node) or (node["number"] in needed and node["op"].startswith("size.")):
            needed.update(numbers_in(node["args"]))
            found.update(n for n in node["args"] if node["op"] in ops and type(n) is int and n > 1)
    return sorted(found)


def _resized(call: Arguments, shapes: Shapes) -> Arguments:
    """Its tensors are cut or repeated."""
    remaining = iter(shapes)

    def resize(tensor: torch.Tensor) -> Any:
        for axis, size in enumerate(next(remaining)):
            if tensor.shape[axis] not in (0, size):
                tensor = tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
        return tensor

    return tree_map_only(torch.Tensor, resize, call)  # type: ignore[no-any-return]
