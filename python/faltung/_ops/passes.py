"""Backward passes, and the passes that a gradient rule runs within them.

A rule that recomputes its results, as a checkpoint's does, reaches tensors that are none of its
node's inputs: the parameters. The core cannot know that, and would skip the node in a pass that is
for chosen tensors. So such a node has an anchor, a leaf among its inputs that those passes ask for
too. Its rule calls `continued`, which hands on the gradients that the outer pass is for.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeAlias

from faltung import _native

if TYPE_CHECKING:
    from faltung._core.tensor import Tensor

Seeds: TypeAlias = "Sequence[Tensor | None]"

_anchors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
# The tensors that the running pass is for, if not for all leaves. And what inner passes have found
# for each of them, if it returns their gradients instead of adding to `.grad`.
_goal: ContextVar[tuple[Sequence[Tensor], list[Tensor | None] | None]] = ContextVar("goal")


def new_anchor() -> Tensor:
    """It counts for as long as it is held."""
    anchor = _native.empty((0,), _native.float32, None)
    anchor.requires_grad = True
    _anchors[id(anchor)] = anchor
    return anchor


def _living_anchors() -> list[Tensor]:
    # `valuerefs` takes them in one step, during which no other thread can add one.
    return [anchor for reference in _anchors.valuerefs() if (anchor := reference()) is not None]


def backward(
    roots: Sequence[Tensor], seeds: Seeds, inputs: Sequence[Tensor], retain: bool, twice: bool
) -> None:
    """`_native.backward`. With anchors it frees nothing, since they lead it beyond `inputs`."""
    anchors = _living_anchors() if inputs else []
    token = _goal.set((inputs, None))
    try:
        _native.backward(roots, seeds, [*inputs, *anchors], retain or bool(anchors), twice)
    finally:
        _goal.reset(token)


def grad(
    roots: Sequence[Tensor], seeds: Seeds, inputs: Sequence[Tensor], retain: bool, twice: bool
) -> list[Tensor | None]:
    """`_native.grad`, likewise."""
    anchors = _living_anchors()
    inner: list[Tensor | None] = [None] * len(inputs)
    token = _goal.set((inputs, inner))
    try:
        outer = _native.grad(roots, seeds, [*inputs, *anchors], retain or bool(anchors), twice)
    finally:
        _goal.reset(token)
    return list(map(_sum, outer, inner))


def continued(roots: Sequence[Tensor], seeds: Seeds, ends: Sequence[Tensor]) -> list[Tensor | None]:
    """Takes the running pass through a graph that a rule has made, from its new leaves `ends`.

    Returns their gradients. It frees nothing, as the graph may lead into that of the running pass.
    """
    inputs, found = _goal.get()
    if found is None:
        backward(roots, seeds, [*inputs, *ends] if inputs else [], True, False)
        return [end._grad for end in ends]
    grads = grad(roots, seeds, [*inputs, *ends], True, False)
    found[:] = list(map(_sum, found, grads))
    return grads[len(inputs) :]


def _sum(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a + b
