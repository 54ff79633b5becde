"""The training loop."""

import copy
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Literal

from faltung import _native
from faltung._core.grad_mode import enable_grad
from faltung._core.nests import tensors_in
from faltung._core.runtime import buffering_step, queueing
from faltung.nn._arguments import checked_int, one_of
from faltung.nn._module import Module
from faltung.nn.utils import clip_grad_norm_
from faltung.optim import Optimizer
from faltung.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau
from faltung.train._checkpoint import Run, samplers_of
from faltung.train._evaluate import Measure, Meter, Metrics, Reading, Scorer, measure, set_modes
from faltung.train._history import History
from faltung.train._progress import Progress
from faltung.train._ranks import Ranks

# The elements of an activation from which fusion saves time, and not only memory.
_LARGE = 1 << 23


def fit(
    model: Module,
    loader: Iterable[Any],
    loss: Measure,
    optimizer: Optimizer,
    epochs: int = 1,
    *,
    validation: Iterable[Any] | None = None,
    keys: Sequence[Any] | None = None,
    metrics: Metrics = (),
    scheduler: LRScheduler | None = None,
    schedule_every: Literal["epoch", "batch"] | None = None,
    max_grad_norm: float | None = None,
    monitor: str | None = None,
    mode: Literal["min", "max"] | None = None,
    patience: int | None = None,
    keep_best: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    callback: Callable[[History], object] | None = None,
    progress: bool = True,
) -> History:
    """Trains `model` for `epochs` passes over `loader`, and returns the history.

    A batch is `(input, target)`, several inputs and then the target, or a dict of them, and is
    moved to the model's device. Each takes one optimiser step on `loss(model(input), target)`. If
    the model is a `distributed.DataParallel`, the history covers the samples of all ranks, and rank
    0 alone reports and holds the checkpoint. Large batches on the CPU run as under `compile`.

    Args:
        optimizer: takes a step after each batch. It must hold the parameters to train.
        validation: batches to measure the model on after each epoch, in `eval()` mode.
        keys: for batches that are dicts, the keys of the inputs and then of the target. By default
            the target is `"target"`, `"label"`, their plural or `"y"`, or else the last entry, and
            the other entries that hold tensors are the inputs.
        metrics: `"accuracy"`, or functions that give the mean of a batch from `(output, target)`,
            in a list or by name in a dict. Accuracy leaves out the labels that `loss` ignores.
        scheduler: a learning-rate schedule. `ReduceLROnPlateau` gets the monitored quantity.
        schedule_every: when it steps; by default each batch for `OneCycleLR`, else each epoch.
        max_grad_norm: clips the gradients to this joint norm.
        monitor: the key of the history that decides the best epoch; by default `"val_loss"`, or
            without validation `"loss"`.
        mode: whether that should fall or rise. Losses and accuracy need not say.
        patience: stops after this many epochs without a new best.
        keep_best: ends with the weights of the best epoch instead of the last.
        checkpoint: a file that is rewritten after each epoch. If it exists the run goes on from
            there, with the file's learning rate and other settings, and ends with the same bits as
            one that was never stopped.
        callback: called with the history after each epoch.
        progress: reports on standard error.
    """
    checked_int("fit", "epochs", epochs, 0)
    if patience is not None:
        checked_int("fit", "patience", patience, 1)
    if epochs > 1 and (isinstance(loader, Iterator) or isinstance(validation, Iterator)):
        raise TypeError("fit: an iterator is used up after one epoch; pass a DataLoader or a list")
    scorer = Scorer("fit", model, loss, metrics, keys)
    quantities = ["loss", *scorer.metrics]
    quantities += [] if validation is None else [f"val_{name}" for name in quantities]
    monitor = monitor or ("loss" if validation is None else "val_loss")
    one_of("fit", "monitor", monitor, quantities)
    sign = _sign(monitor, mode)
    per_batch = _steps_per_batch(scheduler, schedule_every, sign)

    ranks = Ranks(model)
    run = Run(model, loss, optimizer, scheduler, [loader, validation], ranks)
    path = ranks.gather("the start of fit", None if checkpoint is None else Path(checkpoint))[0]
    if path is not None:
        run.resume(path, {*quantities, "lr"}, progress)
    history = run.history
    history.best_epoch = _best(history.get(monitor, []), sign)
    if not model.training:  # otherwise layers that were frozen with eval() stay so
        set_modes(model, True, {})

    for epoch in range(history.epochs, epochs):
        last_gain = 0 if history.best_epoch is None else history.best_epoch + 1
        if patience is not None and epoch - last_gain >= patience:
            history.stopped_early = True
            break
        report = Progress(epoch, epochs, loader, progress and ranks.rank == 0)
        rate = float(optimizer.param_groups[0].get("lr", math.nan))
        for sampler in samplers_of(loader):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        try:
            values = _train(run, loader, scorer, report, max_grad_norm, per_batch)
            if validation is not None:
                measured = measure(scorer, validation, ranks)
                values |= {f"val_{name}": value for name, value in measured.items()}
        finally:
            report.erase()
        report.finish(values)

        history._append(values | {"lr": rate})
        history.best_epoch = _best(history[monitor], sign)
        if history.best_epoch == epoch:
            run.best_model = copy.deepcopy(run.network.state_dict()) if keep_best else None
        if isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step(values[monitor])
        elif scheduler is not None and not per_batch:
            scheduler.step()
        if callback is not None:
            callback(history)
        if path is not None:
            run.save(path)

    if keep_best and run.best_model is not None:
        run.network.load_state_dict(run.best_model)
    return history


def _train(
    run: Run,
    loader: Iterable[Any],
    scorer: Scorer,
    report: Progress,
    max_grad_norm: float | None,
    per_batch: bool,
) -> dict[str, float]:
    """One epoch. Returns the means of the loss and the metrics."""
    meter = Meter(scorer.model)
    width = _first_width(scorer.model)
    step: Callable[..., Reading] = partial(_step, scorer, run.optimizer, max_grad_norm, width)
    if meter.device.type == "cuda" and _native.cuda_experimental():
        step = buffering_step()(step)
    with enable_grad():
        for batch in run.ranks.batches(loader):
            meter.run(step, scorer.fields(batch), counted=not run.ranks.idle)
            if per_batch and run.scheduler is not None:
                run.scheduler.step()
            report.advance(meter)
    return meter.result("fit", run.ranks)


def _step(
    scorer: Scorer, optimizer: Optimizer, max_grad_norm: float | None, width: int, *batch: Any
) -> Reading:
    optimizer.zero_grad()
    with queueing() if _outgrows_caches(width, batch[:-1]) else nullcontext():
        values, shares = scorer.read(*batch)
    values["loss"].backward()
    if max_grad_norm is not None:
        clip_grad_norm_(optimizer._parameters(), max_grad_norm)
    optimizer.step()
    return values, shares


def _first_width(model: Module) -> int:
    """The channels of the first convolution, or 0 if there is none on the CPU."""
    weights = (x for name, x in model.named_parameters() if x.ndim > 2 and "weight" in name)
    weight = next(weights, None)
    return weight._shape[0] if weight is not None and weight.device.type == "cpu" else 0


def _outgrows_caches(width: int, inputs: Sequence[Any]) -> bool:
    """Whether a step gains from `compile`, judging by the first convolution without its stride."""
    positions = (x.numel() // max(x._shape[1], 1) for x in tensors_in(list(inputs)) if x.ndim > 1)
    return width > 0 and max(positions, default=0) * width >= _LARGE


def _sign(monitor: str, mode: str | None) -> int:
    """1 if more of the monitored quantity is better, else -1."""
    mode = mode or {"loss": "min", "accuracy": "max"}.get(monitor.removeprefix("val_"))
    one_of("fit", f"to monitor '{monitor}', mode", mode, ("min", "max"))
    return 1 if mode == "max" else -1


def _best(values: Sequence[float], sign: int) -> int | None:
    """The first position of the best value that is a number."""
    numbers = (i for i, value in enumerate(values) if not math.isnan(value))
    return max(numbers, key=lambda i: sign * values[i], default=None)


def _steps_per_batch(scheduler: LRScheduler | None, every: str | None, sign: int) -> bool:
    if isinstance(scheduler, ReduceLROnPlateau):
        one_of("fit", "with ReduceLROnPlateau, schedule_every", every or "epoch", ("epoch",))
        if (scheduler.mode == "max") != (sign > 0):
            raise ValueError(
                f"fit: the scheduler's mode '{scheduler.mode}' is against the monitor's"
            )
    if every is None:
        return isinstance(scheduler, OneCycleLR)
    one_of("fit", "schedule_every", every, ("epoch", "batch"))
    return every == "batch"
