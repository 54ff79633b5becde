"""Schedules for the learning rate. Call `step()` after each epoch, unless the class says otherwise.

Schedules that multiply the current rate can be combined, by stepping several on one optimiser.
"""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any, SupportsFloat

from faltung._core.live import keep_step_live
from faltung.nn._arguments import checked_int, one_of, refuse
from faltung.optim.optimizer import Optimizer

__all__ = [
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "OneCycleLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]


class LRScheduler:
    """The base of schedules. A subclass defines `get_lr`, from `last_epoch` and `base_lrs`.

    Creating one sets the first rates. To resume a run, load its `state_dict()`.

    Args:
        optimizer: the optimiser whose learning rates are set.
        last_epoch: the last epoch that is already done, or -1 for a new run. Any other value needs
            the optimiser's state to be loaded first.
    """

    # Whether the constructor is taking the first step, which repeats no multiplication.
    _is_initial = False

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self._attach(optimizer)
        for group in optimizer.param_groups:
            if last_epoch == -1:
                group.setdefault("initial_lr", group["lr"])
            elif "initial_lr" not in group:
                raise ValueError(
                    f"{type(self).__name__}: last_epoch={last_epoch} resumes a run, "
                    "but the optimiser has no 'initial_lr'; load its state first"
                )
        self.base_lrs: list[float] = [group["initial_lr"] for group in optimizer.param_groups]
        self.last_epoch = last_epoch
        self._initial_step()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        keep_step_live(cls)

    def _attach(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"{type(self).__name__}: expected an optimiser, but got {type(optimizer).__name__}"
            )
        self.optimizer = optimizer
        self._last_lr = self._rates()

    def _initial_step(self) -> None:
        self._step_count = 0
        self._is_initial = True
        self.step()
        self._is_initial = False

    def _rates(self, factor: float = 1) -> list[float]:
        return [group["lr"] * factor for group in self.optimizer.param_groups]

    def _set_rates(self, rates: Iterable[float]) -> None:
        # A group that was added after the schedule keeps its rate.
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            group["lr"] = rate
        self._last_lr = self._rates()

    def _per_group(self, name: str, value: Any) -> list[Any]:
        count = len(self.optimizer.param_groups)
        values = list(value) if isinstance(value, Sequence) else [value] * count
        if len(values) != count:
            raise ValueError(
                f"{type(self).__name__}: {name} has {len(values)} entries for {count} groups"
            )
        return values

    def get_lr(self) -> list[float]:
        """Computes the rate of each group for `last_epoch`. To look, use `get_last_lr`."""
        raise NotImplementedError(f"{type(self).__name__} does not define get_lr()")

    def get_last_lr(self) -> list[float]:
        """The rate that the schedule last gave each group."""
        return self._last_lr

    def step(self, epoch: Any = None) -> None:
        """Moves on by one step, or to `epoch`, and sets the optimiser's rates.

        With `epoch` they follow from the initial rates, so other schedules' changes are lost.
        """
        self._step_count += 1
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self._set_rates(self.get_lr() if epoch is None else self._get_closed_form_lr())

    def _get_closed_form_lr(self) -> list[float]:
        """A schedule whose `get_lr` builds on the current rates does without them here."""
        return self.get_lr()

    def _initial_rates(self, factor: float) -> list[float]:
        return [base * factor for base in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        """The settings and the position. The rates themselves are in the optimiser's state."""
        return {
            name: dict(value) if isinstance(value, Counter) else value
            for name, value in vars(self).items()
            if name not in ("optimizer", "lr_lambdas")
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continues from a `state_dict()`."""
        state = {name: value for name, value in state_dict.items() if name != "lr_lambdas"}
        vars(self).update(deepcopy(state))


keep_step_live(LRScheduler)

# The name that older scripts subclass.
_LRScheduler = LRScheduler


def _cosine(start: float, end: float, share: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * share)) / 2


def _linear(start: float, end: float, share: float) -> float:
    return start + (end - start) * share


class LambdaLR(LRScheduler):
    """Sets the rate to the initial one times `lr_lambda(epoch)`.

    A list gives each group a function of its own. The functions are not part of the saved state.
    The other arguments are those of `LRScheduler`.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        self.lr_lambdas = self._per_group("lr_lambda", lr_lambda)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        pairs = zip(self.base_lrs, self.lr_lambdas, strict=True)
        return [base * factor(self.last_epoch) for base, factor in pairs]


class StepLR(LRScheduler):
    """Holds the rate for `step_size` epochs at a time, and then multiplies it by `gamma`.

    Args:
        optimizer: the optimiser whose learning rates are set.
        step_size: the number of calls of `step()` between two changes.
        gamma: the factor of each change.
        last_epoch: the last epoch that is already done, or -1 for a new run. Any other value needs
            the optimiser's state to be loaded first.

    Examples:
        >>> optimizer = ft.optim.SGD(nn.Linear(2, 2).parameters(), lr=1.0)
        >>> schedule = ft.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)
        >>> for epoch in range(4):
        ...     schedule.step()
        >>> schedule.get_last_lr()
        [0.25]
    """

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.step_size = checked_int("StepLR", "step_size", step_size, 1)
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        due = self.last_epoch > 0 and self.last_epoch % self.step_size == 0
        return self._rates(self.gamma if due else 1)

    def _get_closed_form_lr(self) -> list[float]:
        return self._initial_rates(self.gamma ** (self.last_epoch // self.step_size))


class MultiStepLR(LRScheduler):
    """Multiplies the rate by `gamma` at each of the epochs in `milestones`.

    The other arguments are those of `LRScheduler`.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        self.milestones: Mapping[int, int] = Counter(milestones)
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._rates(math.prod([self.gamma] * self.milestones.get(self.last_epoch, 0)))

    def _get_closed_form_lr(self) -> list[float]:
        passed = sum(count for epoch, count in self.milestones.items() if epoch <= self.last_epoch)
        return self._initial_rates(self.gamma**passed)


class ExponentialLR(LRScheduler):
    """Multiplies the rate by `gamma` every epoch.

    The other arguments are those of `LRScheduler`.
    """

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._rates(1 if self._is_initial else self.gamma)

    def _get_closed_form_lr(self) -> list[float]:
        return self._initial_rates(self.gamma**self.last_epoch)


class ConstantLR(LRScheduler):
    """Multiplies the rate by `factor` for the first `total_iters` epochs.

    The other arguments are those of `LRScheduler`.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not 0 < factor <= 1:
            raise ValueError(f"ConstantLR: factor must be in (0, 1], but got {factor}")
        self.factor = factor
        self.total_iters = total_iters
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self.last_epoch == 0:
            return self._rates(self.factor)
        return self._rates(1 / self.factor if self.last_epoch == self.total_iters else 1)

    def _get_closed_form_lr(self) -> list[float]:
        return self._initial_rates(self.factor if self.last_epoch < self.total_iters else 1)


class LinearLR(LRScheduler):
    """Multiplies the rate by a factor that moves in a straight line, as for a warm-up.

    Args:
        optimizer: the optimiser whose learning rates are set.
        start_factor: the first factor, above 0 and at most 1.
        end_factor: the final factor, from 0 to 1.
        total_iters: the number of steps from the first to the final one.
        last_epoch: the last epoch that is already done, or -1 for a new run. Any other value needs
            the optimiser's state to be loaded first.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not (0 < start_factor <= 1 and 0 <= end_factor <= 1):
            raise ValueError(
                "LinearLR: start_factor must be in (0, 1] and end_factor in [0, 1], "
                f"but got {start_factor} and {end_factor}"
            )
        self.start_factor = start_factor
        self.end_factor = end_factor
        self.total_iters = total_iters
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self.last_epoch == 0:
            return self._rates(self.start_factor)
        if self._is_initial or self.last_epoch > self.total_iters:
            return self._rates()
        before, now = (
            _linear(self.start_factor, self.end_factor, epoch / self.total_iters)
            for epoch in (self.last_epoch - 1, self.last_epoch)
        )
        return self._rates(now / before)

    def _get_closed_form_lr(self) -> list[float]:
        share = min(self.last_epoch / self.total_iters, 1)
        return self._initial_rates(_linear(self.start_factor, self.end_factor, share))


class CosineAnnealingLR(LRScheduler):
    """Lowers the rate along half a cosine wave. If it is stepped further, the rate rises again.

    Args:
        optimizer: the optimiser whose learning rates are set.
        T_max: the number of steps to the lowest rate.
        eta_min: the lowest rate.
        last_epoch: the last epoch that is already done, or -1 for a new run. Any other value needs
            the optimiser's state to be loaded first.

    Examples:
        >>> optimizer = ft.optim.SGD(nn.Linear(2, 2).parameters(), lr=1.0)
        >>> schedule = ft.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=2)
        >>> schedule.step()
        >>> schedule.get_last_lr()
        [0.5]
    """

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        if not T_max > 0:
            raise ValueError(f"CosineAnnealingLR: T_max must be positive, but got {T_max}")
        self.T_max = T_max
        self.eta_min = eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self._is_initial:
            return self._rates()
        low, epoch = self.eta_min, self.last_epoch
        before, now = (_cosine(1, 0, step / self.T_max) for step in (epoch - 1, epoch))
        if (epoch - 1 - self.T_max) % (2 * self.T_max) == 0:  # no ratio leads up from the bottom
            pairs = zip(self._rates(), self.base_lrs, strict=False)
            return [rate + (base - low) * now for rate, base in pairs]
        return [low + (rate - low) * now / before for rate in self._rates()]

    def _get_closed_form_lr(self) -> list[float]:
        return [_cosine(base, self.eta_min, self.last_epoch / self.T_max) for base in self.base_lrs]


class CosineAnnealingWarmRestarts(LRScheduler):
    """Lowers the rate along half a cosine wave, and then starts again from the initial rate.

    Args:
        optimizer: the optimiser whose learning rates are set.
        T_0: the number of epochs of the first descent.
        T_mult: how many times longer each descent is than the one before.
        eta_min: the lowest rate.
        last_epoch: the last epoch that is already done, or -1 for a new run. Any other value needs
            the optimiser's state to be loaded first.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        self.T_0 = self.T_i = checked_int(type(self).__name__, "T_0", T_0, 1)
        self.T_mult = checked_int(type(self).__name__, "T_mult", T_mult, 1)
        self.T_cur: float = last_epoch
        self.eta_min = eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [_cosine(base, self.eta_min, self.T_cur / self.T_i) for base in self.base_lrs]

    def step(self, epoch: float | None = None) -> None:
        """Moves on by one epoch, or to `epoch`, which may be a fraction."""
        position = self.last_epoch + 1 if epoch is None else epoch
        if position < 0:
            raise ValueError(f"{type(self).__name__}: the epoch must not be negative: {epoch}")
        self.last_epoch = math.floor(position)
        self.T_i = self.T_0
        self.T_cur = position % self.T_0 if self.T_mult == 1 else position
        while self.T_cur >= self.T_i:
            self.T_cur -= self.T_i
            self.T_i *= self.T_mult
        self._set_rates(self.get_lr())


class OneCycleLR(LRScheduler):
    """Raises the rate to `max_lr` and then lowers it to almost nothing. Step after each batch.

    Args:
        optimizer: the optimiser whose learning rates are set.
        max_lr: the highest rate, or a list with one for each group.
        total_steps: the number of batches in the whole run. Give this, or the next two.
        epochs: the number of epochs.
        steps_per_epoch: the number of batches in an epoch.
        pct_start: the share of the run during which the rate rises.
        anneal_strategy: the curve of each phase, `"cos"` or `"linear"`.
        cycle_momentum: whether the momentum, or Adam's first beta, falls while the rate rises and
            rises while it falls.
        base_momentum: the momentum at the highest rate.
        max_momentum: the momentum at the start and at the end.
        div_factor: the first rate is `max_lr` divided by this.
        final_div_factor: the last rate is the first one divided by this.
        three_phase: whether the rate returns to its first value as fast as it rose, before it falls
            to the last.
        last_epoch: the last step that is already done, or -1 for a new run.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        op = "OneCycleLR"
        self._attach(optimizer)
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise ValueError(f"{op}: give total_steps, or epochs and steps_per_epoch")
            total_steps = checked_int(op, "epochs", epochs, 1) * steps_per_epoch
        self.total_steps = checked_int(op, "total_steps", total_steps, 1)
        if not 0 <= pct_start <= 1:
            raise ValueError(f"{op}: pct_start must be from 0 to 1, but got {pct_start}")
        if not (div_factor and final_div_factor):
            raise ValueError(f"{op}: div_factor and final_div_factor must not be 0")
        one_of(op, "anneal_strategy", anneal_strategy, ("cos", "linear"))
        self._anneal_func_type = anneal_strategy
        self.cycle_momentum = cycle_momentum
        self.use_beta1 = "betas" in optimizer.defaults
        if cycle_momentum and not self.use_beta1 and "momentum" not in optimizer.defaults:
            raise ValueError(f"{op}: this optimiser has no momentum; pass cycle_momentum=False")

        # Each phase ends at a step, and names the settings of a group that it moves between.
        low, high = ("initial_lr", "max_momentum"), ("max_lr", "base_momentum")
        phases = [(pct_start * total_steps - 1, low, high)]
        if three_phase:
            phases.append((2 * pct_start * total_steps - 2, high, low))
        phases.append((total_steps - 1, phases[-1][2], ("min_lr", "max_momentum")))
        self._schedule_phases: list[dict[str, Any]] = [
            {
                "end_step": end_step,
                "start_lr": start[0],
                "end_lr": end[0],
                "start_momentum": start[1],
                "end_momentum": end[1],
            }
            for end_step, start, end in phases
        ]

        peaks = self._per_group("max_lr", max_lr)
        least = self._per_group("base_momentum", base_momentum)
        most = self._per_group("max_momentum", max_momentum)
        for i, group in enumerate(optimizer.param_groups if last_epoch == -1 else ()):
            first = peaks[i] / div_factor
            group.update(initial_lr=first, max_lr=peaks[i], min_lr=first / final_div_factor)
            if cycle_momentum:
                group.update(max_momentum=most[i], base_momentum=least[i])
        super().__init__(optimizer, last_epoch)

    def _values(self, setting: str) -> list[float]:
        step, start = self.last_epoch, 0.0
        for phase in self._schedule_phases:
            if step <= phase["end_step"] or phase is self._schedule_phases[-1]:
                break
            start = phase["end_step"]
        share = (step - start) / (phase["end_step"] - start) if phase["end_step"] != start else 1
        curve = _cosine if self._anneal_func_type == "cos" else _linear
        first, last = phase[f"start_{setting}"], phase[f"end_{setting}"]
        return [curve(group[first], group[last], share) for group in self.optimizer.param_groups]

    def get_lr(self) -> list[float]:
        if self.last_epoch > self.total_steps:
            raise ValueError(
                f"OneCycleLR: at step {self.last_epoch}, but total_steps is {self.total_steps}"
            )
        return self._values("lr")

    def step(self, epoch: Any = None) -> None:
        """Moves on by one batch, and sets the optimiser's rates and momenta."""
        super().step(epoch)
        if not self.cycle_momentum:
            return
        for group, value in zip(self.optimizer.param_groups, self._values("momentum"), strict=True):
            if self.use_beta1:
                group["betas"] = (value, *group["betas"][1:])
            else:
                group["momentum"] = value


class SequentialLR(LRScheduler):
    """Runs schedules one after another.

    Args:
        optimizer: the optimiser, which all the schedules must have.
        schedulers: the schedules, in order.
        milestones: the epoch at which each schedule but the first takes over.
        last_epoch: must be -1. To resume a run, load its `state_dict()`.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Sequence[int],
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        if last_epoch != -1:
            raise NotImplementedError(
                "SequentialLR: last_epoch must be -1; to resume a run, call load_state_dict()"
            )
        if len(milestones) != len(schedulers) - 1:
            raise ValueError(
                f"SequentialLR: {len(schedulers)} schedules need {len(schedulers) - 1} milestones, "
                f"but got {len(milestones)}"
            )
        if any(
            s.optimizer is not optimizer or isinstance(s, ReduceLROnPlateau) for s in schedulers
        ):
            raise ValueError(
                "SequentialLR: every schedule must have the same optimiser as this one, and none "
                "may be a ReduceLROnPlateau"
            )
        self._schedulers = list(schedulers)
        self._milestones = list(milestones)
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        current = self._schedulers[bisect_right(self._milestones, self.last_epoch)]
        if self.last_epoch in (0, *self._milestones):
            self._set_rates(current.base_lrs)
            current.last_epoch = -1
            current._initial_step()
        else:
            current.step()
        return current.get_last_lr()

    def step(self, epoch: None = None) -> None:
        """Moves on by one step. Its schedules cannot jump to an `epoch`."""
        refuse("SequentialLR.step", epoch=epoch is not None)
        super().step()

    def state_dict(self) -> dict[str, Any]:
        """The position, and the state of each schedule."""
        return super().state_dict() | {"_schedulers": [s.state_dict() for s in self._schedulers]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continues from a `state_dict()`."""
        state = dict(state_dict)
        for scheduler, saved in zip(self._schedulers, state.pop("_schedulers"), strict=True):
            scheduler.load_state_dict(saved)
        super().load_state_dict(state)


class ReduceLROnPlateau(LRScheduler):
    """Watches a metric that `step` is given, and cuts the rate after too long without progress.

    Args:
        optimizer: the optimiser whose learning rates are set.
        mode: `"min"` if the metric should fall, and `"max"` if it should rise.
        factor: what the rate is multiplied by.
        patience: the number of epochs without improvement that are tolerated.
        threshold: the margin by which a value must beat the best one to count as an improvement.
        threshold_mode: whether that margin is a share of the best value (`"rel"`) or an amount
            (`"abs"`).
        cooldown: the number of epochs after a change that do not count.
        min_lr: the lowest rate, or a list with one for each group.
        eps: a change of no more than this is not made.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        op = "ReduceLROnPlateau"
        self._attach(optimizer)
        one_of(op, "mode", mode, ("min", "max"))
        one_of(op, "threshold_mode", threshold_mode, ("rel", "abs"))
        if not 0 <= factor < 1:
            raise ValueError(f"{op}: factor must be in [0, 1), but got {factor}")
        self.mode, self.factor, self.patience = mode, factor, patience
        self.threshold, self.threshold_mode = threshold, threshold_mode
        self.cooldown, self.eps = cooldown, eps
        self.min_lrs = self._per_group("min_lr", min_lr)
        self.default_min_lr = None if isinstance(min_lr, list | tuple) else min_lr
        self.best = math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0

    def _improves(self, value: float) -> bool:
        margin = self.threshold if self.mode == "max" else -self.threshold
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        return value > bar if self.mode == "max" else value < bar

    def step(self, metrics: SupportsFloat, epoch: int | None = None) -> None:  # type: ignore[override]
        """Takes `metrics`, the value in this epoch. `epoch` only sets `last_epoch`."""
        value = float(metrics)
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self.num_bad_epochs += 1
        if self._improves(value):
            self.best, self.num_bad_epochs = value, 0
        if self.cooldown_counter > 0:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        rates = self._rates()
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            floors = self.min_lrs if self.default_min_lr is None else self.default_min_lr
            for i, floor in enumerate(self._per_group("min_lr", floors)):
                lowered = max(rates[i] * self.factor, floor)
                if rates[i] - lowered > self.eps:
                    rates[i] = lowered
        self._set_rates(rates)
