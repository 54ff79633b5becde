"""Keeps the passes of a conversion from leaving a trace on the user's model."""

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from faltung._core.sizes import present
from faltung._pytorch.steps import leaves
from faltung._pytorch.vocabulary import torch_tensors

_TREE = ("_parameters", "_buffers", "_modules")


class Snapshot:
    """The attributes of each module, and the values and flags of the tensors among them."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._modules = dict(model.named_modules())
        spaces = [vars(module) for module in self._modules.values()]
        attributes = [value for space in spaces for value in space.values()]
        held = [value for value in attributes if isinstance(value, dict | list | set)]
        self._containers = [(container, copy.copy(container)) for container in [*spaces, *held]]
        tensors = {id(x): x for x in torch_tensors(attributes) if x.layout is torch.strided}
        self._tensors = [(x, x.data, x.detach().clone(), x.requires_grad) for x in tensors.values()]
        self._members = {id(x) for x in [*model.parameters(), *model.buffers()]}
        self._buffers = {path: dict(module._buffers) for path, module in self._modules.items()}

    def restore(self) -> None:
        for container, content in self._containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)
        self._restore_values(members_only=False)

    def restore_members(self) -> None:
        for path, name, before, _ in self.assigned_buffers():
            self._modules[path]._buffers[name] = before
        self._restore_values(members_only=True)

    def _restore_values(self, members_only: bool) -> None:
        for tensor, memory, values, requires_grad in self._tensors:
            if id(tensor) in self._members or not members_only:
                tensor.data = memory
                # PyTorch has no way to take the history off a view.
                if not (requires_grad or tensor.is_leaf or tensor._is_view()):
                    tensor.detach_()
                if tensor.is_leaf and tensor.requires_grad != requires_grad:
                    tensor.requires_grad_(requires_grad)
                if not torch.equal(memory, values):
                    memory.copy_(values)

    def assigned_buffers(self) -> list[tuple[str, str, torch.Tensor, torch.Tensor]]:
        """Those that were replaced by their like, with both. One of another shape is a cache."""
        return [
            (path, name, before, now)
            for path, buffers in self._buffers.items()
            for name, before in buffers.items()
            if (now := self._modules[path]._buffers.get(name)) is not before
            and not (before is None or now is None)
            and now.shape == before.shape
        ]

    def attributes(self) -> dict[str, list[Any]]:
        """By its path, the leaves that each attribute now has, members aside."""
        return {
            f"{path}.{name}".lstrip("."): [
                leaf.detach().clone() if isinstance(leaf, torch.Tensor) else present(leaf)
                for leaf in leaves(value)
                if isinstance(leaf, torch.Tensor | np.ndarray | int | float | str)
            ]
            for path, module in self._modules.items()
            for name, value in vars(module).items()
            if name not in _TREE
        }


def outside_random_state() -> str:
    """Python's and NumPy's."""
    _, keys, *rest = np.random.get_state()
    return repr((random.getstate(), np.asarray(keys).tobytes(), rest))


@contextmanager
def sandbox(model: torch.nn.Module) -> Iterator[None]:
    snapshot, python, numpy = Snapshot(model), random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        snapshot.restore()
        random.setstate(python)
        np.random.set_state(numpy)
