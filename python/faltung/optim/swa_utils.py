"""Averages of a model's weights over the steps of its training."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from faltung import _ops
from faltung._core.grad_mode import no_grad
from faltung._core.tensor import Tensor
from faltung._core.types import DeviceLike
from faltung.nn._arguments import checked_int, one_of
from faltung.nn._layers.normalization import _BatchNorm
from faltung.nn._module import Module
from faltung.optim.lr_scheduler import LRScheduler
from faltung.optim.optimizer import Optimizer

__all__ = [
    "SWALR",
    "AveragedModel",
    "get_ema_avg_fn",
    "get_ema_multi_avg_fn",
    "get_swa_avg_fn",
    "get_swa_multi_avg_fn",
    "update_bn",
]

# From an average, a new value and how many came before it, the next average.
Average = Callable[[Tensor, Tensor, Tensor], Tensor]
# The same for lists, in place.
Averages = Callable[[Sequence[Tensor], Sequence[Tensor], Tensor], object]


def get_swa_avg_fn() -> Average:
    """An `avg_fn` that weighs all updates equally."""
    return lambda average, current, count: average + (current - average) / (count + 1)


def get_ema_avg_fn(decay: float = 0.999) -> Average:
    """An `avg_fn` that keeps `decay` of the average at each update."""
    if not 0 <= decay <= 1:
        raise ValueError(f"the decay must be from 0 to 1, but got {decay}")
    return lambda average, current, _: decay * average + (1 - decay) * current


def _for_lists(avg_fn: Average) -> Averages:
    def update(averages: Sequence[Tensor], currents: Sequence[Tensor], count: Tensor) -> None:
        with no_grad():
            for average, current in zip(averages, currents, strict=True):
                average.copy_(avg_fn(average, current, count))

    return update


def get_swa_multi_avg_fn() -> Averages:
    """`get_swa_avg_fn` as a `multi_avg_fn`."""
    return _for_lists(get_swa_avg_fn())


def get_ema_multi_avg_fn(decay: float = 0.999) -> Averages:
    """A `multi_avg_fn` that keeps `decay` of the average at each update."""
    return _for_lists(get_ema_avg_fn(decay))


class AveragedModel(Module):
    """Holds a copy of `model` as `module`, whose weights `update_parameters` averages.

    Args:
        model: the model to copy.
        device: where to keep the copy.
        avg_fn: gives the next average from `(average, current, count)`. By default all updates
            weigh the same.
        multi_avg_fn: does the same for lists of tensors, in place. Give at most one of the two.
        use_buffers: whether buffers are averaged too. Otherwise they are copied from the model.
    """

    n_averaged: Tensor

    def __init__(
        self,
        model: Module,
        device: DeviceLike | None = None,
        avg_fn: Average | None = None,
        multi_avg_fn: Averages | None = None,
        use_buffers: bool = False,
    ) -> None:
        super().__init__()
        if avg_fn is not None and multi_avg_fn is not None:
            raise ValueError("AveragedModel: give either avg_fn or multi_avg_fn")
        self.module = copy.deepcopy(model) if device is None else copy.deepcopy(model).to(device)
        self.register_buffer("n_averaged", _ops.tensor(0, device=device))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Calls `module(*args, **kwargs)`."""
        return self.module(*args, **kwargs)

    def update_parameters(self, model: Module) -> None:  # type: ignore[override]
        """Takes the model's present weights into the average."""
        averaged: list[tuple[Tensor, Tensor]] = [
            *zip(self.module.parameters(), model.parameters(), strict=True)
        ]
        copied = [*zip(self.module.buffers(), model.buffers(), strict=True)]
        if self.n_averaged.item() == 0:
            averaged, copied = [], averaged + copied
        elif self.use_buffers:
            averaged, copied = averaged + copied, []
        update = self.multi_avg_fn or _for_lists(self.avg_fn or get_swa_avg_fn())
        with no_grad():
            for own, current in copied:
                own.copy_(current)
            if averaged:
                currents = [current.to(own.device) for own, current in averaged]
                update(
                    [own for own, _ in averaged], currents, self.n_averaged.to(currents[0].device)
                )
            self.n_averaged += 1


def update_bn(loader: Iterable[Any], model: Module, device: DeviceLike | None = None) -> None:
    """Measures the running statistics of all batch norms anew, in one pass over `loader`.

    A batch is the model's input, or a list or tuple that starts with it.
    """
    momenta = {norm: norm.momentum for norm in model.modules() if isinstance(norm, _BatchNorm)}
    was_training = model.training
    try:
        for norm in momenta:
            norm.reset_running_stats()
            norm.momentum = None
        model.train()
        with no_grad():
            for batch in loader if momenta else ():
                input = batch[0] if isinstance(batch, list | tuple) else batch
                model(input if device is None else input.to(device))
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum
        model.train(was_training)


class SWALR(LRScheduler):
    """Moves each rate to `swa_lr` within `anneal_epochs`, and keeps it there.

    `anneal_strategy` is the curve, `"cos"` or `"linear"`. The other arguments are those of
    `optim.lr_scheduler.LRScheduler`.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: float | Sequence[float],
        anneal_epochs: int = 10,
        anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        rates = self._per_group("swa_lr", swa_lr)
        one_of("SWALR", "anneal_strategy", anneal_strategy, ("cos", "linear"))
        self.anneal_epochs = checked_int("SWALR", "anneal_epochs", anneal_epochs, 0)
        self._anneal_strategy = anneal_strategy
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["swa_lr"] = rate
        super().__init__(optimizer, last_epoch)

    def _gap(self, step: int) -> float:
        """The share of the way to `swa_lr` that is left after a step."""
        done = min(max(step, 0) / self.anneal_epochs, 1) if self.anneal_epochs else 1
        return (1 + math.cos(math.pi * done)) / 2 if self._anneal_strategy == "cos" else 1 - done

    def get_lr(self) -> list[float]:
        before, now = self._gap(self._step_count - 2), self._gap(self._step_count - 1)
        left = now / before if before else 0
        groups = self.optimizer.param_groups
        return [group["swa_lr"] + left * (group["lr"] - group["swa_lr"]) for group in groups]
