"""One rank's copy of a model: what has happened to it, and making it like the others again."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from faltung import _native
from faltung._core.tensor import Tensor
from faltung._torch7.protocol import Transient
from faltung.distributed._buckets import broadcast_all, buckets
from faltung.distributed._group import Group
from faltung.distributed._nccl import Nccl
from faltung.nn._module import Module
from faltung.nn._module.nested import all_parameters, reachable
from faltung.optim.optimizer import Optimizer, living_optimizers

# Processors with different instruction sets round a step differently, but by far less.
_DRIFT_TOLERANCE = 1e-4


class Mark(NamedTuple):
    """Shows later whether a tensor was written or replaced. Holding it keeps its id taken."""

    tensor: Tensor | None
    version: int

    @classmethod
    def of(cls, tensor: Tensor | None) -> Mark:
        return cls(None, 0) if tensor is None else cls(_native.detach(tensor), tensor._version)

    def differs_from(self, now: Tensor | None) -> bool:
        if self.tensor is None or now is None:
            return self.tensor is not now
        return (self.tensor._storage_id, self.version) != (now._storage_id, now._version)


class Report(NamedTuple):
    """What a rank tells the others about its replica. Sets of positions are the bits of an int."""

    weight: int
    used_parameters: int
    changed_buffers: int
    checksum: float


Gradients: TypeAlias = Mapping[Tensor, Tensor | None]


@dataclass(eq=False)
class Replica(Transient):
    """A module, and the settings with which it is kept equal on all ranks."""

    module: Module
    bucket_bytes: float
    broadcast_buffers: bool
    weigh_by_samples: bool
    nccl: Nccl | None = None
    # False within `no_sync`.
    averages: bool = True
    # Whether a forward pass was recorded since the last backward pass, and on how many samples.
    called: bool = False
    samples: int = 1
    # What has gone into `.grad` since it was last averaged.
    pending_weight: int = 0
    pending_parameters: int = 0
    _buffer_marks: list[Mark] = field(default_factory=list)
    _has_drifted: bool = False

    def parameters(self) -> Sequence[Tensor]:
        return all_parameters(self.module)

    def buffers(self, unsaved_too: bool = False) -> list[Tensor]:
        found = {
            buffer: None
            for module in reachable(self.module)
            for name, buffer in module._present("_buffer_names")
            if unsaved_too or name not in module._unsaved_buffers
        }
        return list(found)

    def tensors(self) -> list[Tensor]:
        return [*self.parameters(), *self.buffers(unsaved_too=True)]

    def start_from_rank_0(self, world: Group) -> None:
        broadcast_all(world, self.tensors(), 0, self.bucket_bytes)
        self._buffer_marks = [Mark.of(buffer) for buffer in self.buffers()]

    def weight(self, idle: bool) -> int:
        """How much the latest batch counts."""
        return 0 if idle else self.samples if self.weigh_by_samples else 1

    def report(self, parameters: Sequence[Tensor], weight: int, used: int) -> Report:
        changed = 0
        if self.broadcast_buffers:
            marked = zip(self._buffer_marks, self.buffers(), strict=False)
            changed = bits(mark.differs_from(buffer) for mark, buffer in marked)
        last = next((p for p in reversed(parameters) if p.requires_grad), None)
        checksum = 0.0 if last is None else float(_native.detach(last).norm())
        return Report(weight, used, changed, checksum)

    def average(
        self, group: Group, reports: Mapping[int, Report], grads: Gradients, everyone: bool
    ) -> Iterable[tuple[Tensor, Tensor]]:
        """Yields each parameter that some rank used, with the weighted mean of its gradients.

        `reports` are by rank within `group`, and `grads` has every parameter, in order.
        """
        self._check_drift([report.checksum for report in reports.values()])
        used = changed = total = 0
        for report in reports.values():
            used |= report.used_parameters
            changed |= report.changed_buffers
            total += report.weight
        if not total:
            return
        own = reports[group.rank].weight if group.rank in reports else 0
        nccl = self.nccl if everyone else None

        device = nccl.device if nccl else None
        for bucket in buckets(chosen(grads, used), self.bucket_bytes, device):
            for parameter, slot in bucket.slots:
                grad = grads[parameter]
                # Not a product with 0: the gradient of an empty batch may be NaN.
                _native.copy_(slot, _native.detach(grad) if own and grad is not None else 0)
            bucket.flat.mul_(own / total)
            (nccl or group).reduce_(bucket.flat)
            yield from bucket.slots

        if changed:
            source = min(reports, key=lambda rank: not reports[rank].weight)
            broadcast_all(group, chosen(self.buffers(), changed), source, self.bucket_bytes)
            self._buffer_marks = [Mark.of(buffer) for buffer in self.buffers()]

    def _check_drift(self, checksums: Sequence[float]) -> None:
        least, most = min(checksums), max(checksums)
        if most - least > _DRIFT_TOLERANCE * most and math.isfinite(most) and not self._has_drifted:
            self._has_drifted = True
            warnings.warn(
                "DataParallel: the ranks' parameters have come to differ. Every rank must load the "
                "same weights and take the same steps, at the same learning rate; if they have "
                "different numbers of batches, loop over ft.distributed.in_step(loader)",
                RuntimeWarning,
                stacklevel=1,
            )

    def _optimizers(self) -> dict[tuple[str, int], Optimizer]:
        """The latest optimiser of each class and part of the model, by a key that ranks share."""
        parameters, found = self.parameters(), {}
        for optimizer in list(living_optimizers.values()):
            if part := bits(map(set(optimizer._parameters()).__contains__, parameters)):
                found[type(optimizer).__name__, part] = optimizer
        return found

    def progress(self) -> dict[str, Any]:
        """All that steps change: the values, Torch7's momentum and the optimisers' state."""
        return {
            "tensors": self.tensors(),
            "momentum": [vars(m).get("mom_grad_params") for m in reachable(self.module)],
            "optimizers": {key: each.state_dict() for key, each in self._optimizers().items()},
        }

    def adopt(self, progress: Mapping[str, Any]) -> None:
        """Takes over the `progress` of a rank that went on without this one."""
        for tensor, values in zip(self.tensors(), progress["tensors"], strict=True):
            _native.copy_(_native.detach(tensor), values)
        for module, momentum in zip(reachable(self.module), progress["momentum"], strict=True):
            if momentum is not None:
                vars(module)["mom_grad_params"] = momentum
        for key, optimizer in self._optimizers().items():
            if state := progress["optimizers"].get(key):
                optimizer.load_state_dict(state)


def bits(flags: Iterable[bool]) -> int:
    return sum(1 << position for position, flag in enumerate(flags) if flag)


def chosen(tensors: Iterable[Tensor], positions: int) -> list[Tensor]:
    return [tensor for position, tensor in enumerate(tensors) if positions >> position & 1]
