"""Running a model over batches and averaging its loss and metrics."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any, TypeAlias

from faltung import _native
from faltung._core.grad_mode import no_grad
from faltung._core.nests import map_tensors, tensors_in
from faltung._core.tensor import Tensor
from faltung.distributed import DataParallel, DistributedSampler
from faltung.nn._arguments import one_of
from faltung.nn._module import Module
from faltung.train._checkpoint import samplers_of
from faltung.train._ranks import Ranks

# From a batch's output and target to its mean.
Measure: TypeAlias = Callable[[Any, Any], Any]
Metrics: TypeAlias = str | Iterable[str | Measure] | Mapping[str, Measure]
# The means of a batch by name, and for those that leave out labels, the share that they count.
Reading: TypeAlias = tuple[dict[str, Any], dict[str, Tensor]]

_TARGET_KEYS = ("target", "targets", "label", "labels", "y")


def accuracy(output: Tensor, target: Tensor, ignore_index: int = -100) -> Tensor:
    """The share of right answers.

    `output` has a score for each class in dimension 1, and `target` has class indices or
    probabilities. A single score per sample is a logit, and means yes where it is positive.
    Targets that are `ignore_index`, or the index of no class, are left out.
    """
    return _accuracy(output, target, ignore_index)[0]


def _accuracy(output: Tensor, target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """With the share of the targets that count."""
    if output.ndim < 2 or output._shape[1] == 1:
        counts = target.flatten() != ignore_index
        predicted, target = output.flatten() > 0, target.flatten() > 0.5
    else:
        predicted = output.argmax(1)
        if target._shape == output._shape:
            target, ignore_index = target.argmax(1), -1
        counts = (target != ignore_index) & (target >= 0) & (target < output._shape[1])
    if predicted._shape != target._shape:
        raise ValueError(f"accuracy: output {output._shape} does not match target {target._shape}")
    counted = _share(counts)
    return _share((predicted == target) & counts) / counted, counted


def _share(mask: Tensor) -> Tensor:
    return mask.to(_native.float64).mean()


def named_metrics(metrics: Metrics) -> dict[str, Measure]:
    if isinstance(metrics, Mapping):
        pairs = list(metrics.items())
    else:
        pairs = [_named(metric) for metric in ([metrics] if isinstance(metrics, str) else metrics)]
    names = [name for name, _ in pairs]
    for name in names:
        if names.count(name) > 1 or name in ("loss", "lr") or name.startswith("val_"):
            raise ValueError(f"the metric name '{name}' is taken; pass a dict to choose another")
    return dict(pairs)


def _named(metric: str | Measure) -> tuple[str, Measure]:
    if isinstance(metric, str):
        one_of("metrics", "a name", metric, ("accuracy",))
        return metric, accuracy
    return getattr(metric, "__name__", type(metric).__name__), metric


def _setting(loss: Any, name: str) -> Any:
    """An attribute of a module, or an argument's value in a function or a `partial`."""
    with suppress(KeyError, TypeError, ValueError):
        if (default := inspect.signature(loss).parameters[name].default) != inspect.Parameter.empty:
            return default
    return getattr(loss, name, None)


class Scorer:
    """A model with what it is measured by."""

    def __init__(
        self, op: str, model: Module, loss: Measure | None, metrics: Metrics, keys: Any
    ) -> None:
        if keys is not None and (not isinstance(keys, list | tuple) or len(keys) < 2):
            raise TypeError(f"{op}: keys must list the inputs and then the target, not {keys!r}")
        self.model, self.loss, self.metrics, self.keys = model, loss, named_metrics(metrics), keys
        ignored = _setting(loss, "ignore_index")
        self._ignored = ignored if isinstance(ignored, int) else -100
        self._loss_ignores = isinstance(ignored, int) and _setting(loss, "reduction") == "mean"

    def fields(self, batch: Any) -> list[Any]:
        """The inputs and then the target."""
        if isinstance(batch, Mapping):
            keys = self.keys or self._usual_keys(batch)
            if missing := [key for key in keys if key not in batch]:
                raise ValueError(f"a batch has the keys {list(batch)}, and not {missing}")
            batch = [batch[key] for key in keys]
        elif self.keys or not isinstance(batch, list | tuple) or len(batch) < 2:
            forms = (
                "with keys, a dict" if self.keys else "(input, target), (*inputs, target) or a dict"
            )
            raise TypeError(f"a batch must be {forms}, but got {_kind(batch)}")
        return [_walkable(field) for field in batch]

    def _usual_keys(self, batch: Mapping[Any, Any]) -> list[Any]:
        keys = [key for key in batch if tensors_in(_walkable(batch[key]))]
        targets = [key for key in keys if key in _TARGET_KEYS] or keys[-1:]
        inputs = [key for key in keys if key not in targets]
        network = self.model.module if isinstance(self.model, DataParallel) else self.model
        signature = inspect.signature(network.forward)
        names = list(signature.parameters)[: len(inputs)]
        with suppress(TypeError):
            if inputs and len(targets) == 1 and signature.bind(*inputs):
                return [*(names if set(names) == set(inputs) else inputs), *targets]
        raise ValueError(
            f"cannot tell the model's inputs and the target among the keys {list(batch)} of a "
            "batch; name them, as in keys=('image', 'label')"
        )

    def read(self, *batch: Any) -> Reading:
        """The loss and the metrics of a batch that is on the model's device."""
        *inputs, target = batch
        output = self.model(*inputs)
        values, shares = {} if self.loss is None else {"loss": self.loss(output, target)}, {}
        if self._loss_ignores and isinstance(target, Tensor) and not target.is_floating_point():
            shares["loss"] = _share(target != self._ignored)
        for name, metric in self.metrics.items():
            with no_grad():
                if metric is accuracy:
                    values[name], shares[name] = _accuracy(output, target, self._ignored)
                else:
                    values[name] = metric(output, target)
        for name, value in values.items():
            if isinstance(value, Tensor) and value.numel() != 1:
                raise ValueError(f"{name} must be one number a batch, but has shape {value._shape}")
        return values, shares


def _walkable(value: Any) -> Any:
    """Collation keeps classes such as `UserDict`, whose tensors `map_tensors` would not find."""
    return {k: _walkable(value[k]) for k in value} if isinstance(value, Mapping) else value


class Meter:
    """Averages the loss and the metrics over the samples of batches."""

    def __init__(self, model: Module) -> None:
        self.device = device_of(model)
        # Values wait here until somebody asks, since reading one makes a GPU stop for the host.
        self._unread: list[tuple[str, Any, int, Any]] = []
        # For each name, the weighted sum and the sum of the weights.
        self._sums: dict[str, tuple[float, float]] = {}
        self.samples = 0

    def run(self, read: Callable[..., Reading], batch: list[Any], counted: bool = True) -> None:
        """Moves a batch to the model's device, and notes what `read(*batch)` gives."""
        batch = map_tensors(lambda t: _native.to(t, t.dtype, self.device), batch)
        size = next((len(t) for t in tensors_in(batch) if t.ndim), 1) if counted else 0
        values, shares = read(*batch)
        for name, value in values.items():
            detached = _native.detach(value) if isinstance(value, Tensor) else value
            self._unread.append((name, detached, size, shares.get(name, 1)))
        self.samples += size
        if len(self._unread) >= 1024:
            self.means()

    def means(self) -> dict[str, float]:
        for name, value, size, share in self._unread:
            weight = size and size * float(share)
            _add(self._sums, name, weight and weight * float(value), weight)
        self._unread.clear()
        return _ratios(self._sums)

    def result(self, op: str, ranks: Ranks) -> dict[str, float]:
        """The means over the samples of all ranks."""
        self.means()
        parts = ranks.gather(f"the end of a pass of {op}", (self.samples, self._sums))
        if not any(samples for samples, _ in parts):
            raise ValueError(f"{op}: the loader gave no samples")
        sums: dict[str, tuple[float, float]] = {}
        for name, pair in chain.from_iterable(theirs.items() for _, theirs in parts):
            _add(sums, name, *pair)
        return _ratios(sums)


def _add(sums: dict[str, tuple[float, float]], name: str, total: float, weight: float) -> None:
    before = sums.get(name, (0.0, 0.0))
    sums[name] = before[0] + total, before[1] + weight


def _ratios(sums: dict[str, tuple[float, float]]) -> dict[str, float]:
    return {name: total / weight if weight else math.nan for name, (total, weight) in sums.items()}


def _kind(value: Any) -> str:
    length = f" of {len(value)}" if isinstance(value, list | tuple) else ""
    return f"a {type(value).__name__}{length}"


def device_of(model: Module) -> _native.device:
    first = next(chain(model.parameters(), model.buffers()), None)
    return _native.device("cpu") if first is None else first.device


def set_modes(model: Module, training: bool, each: Mapping[Module, bool]) -> None:
    """`model.train(training)`, then the modes in `each`. Ctrl-C does not leave that half done."""

    def apply() -> None:
        model.train(training)
        for module, mode in each.items():
            module.training = mode

    try:
        apply()
    except KeyboardInterrupt:
        apply()
        raise


@contextmanager
def evaluating(model: Module) -> Iterator[None]:
    """Runs the block in `eval()` mode without gradients, then gives each layer its mode back."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with no_grad():
            yield
    finally:
        set_modes(model, modes[model], modes)


def evaluate(
    model: Module,
    loader: Iterable[Any],
    loss: Measure | None = None,
    metrics: Metrics = (),
    *,
    keys: Sequence[Any] | None = None,
) -> dict[str, float]:
    """The mean of `"loss"` and of each metric over the samples of `loader`, in `eval()` mode.

    The arguments are those of `fit`. The model is left as it was. With a `DataParallel` model and a
    `DistributedSampler`, every rank must call it, and gets the means over the samples of all.
    """
    dealt_out = any(isinstance(part, DistributedSampler) for part in samplers_of(loader))
    ranks = Ranks(model if dealt_out else None)
    return measure(Scorer("evaluate", model, loss, metrics, keys), loader, ranks)


def measure(scorer: Scorer, loader: Iterable[Any], ranks: Ranks) -> dict[str, float]:
    meter = Meter(scorer.model)
    with evaluating(scorer.model):
        for batch in loader:
            meter.run(scorer.read, scorer.fields(batch))
    return meter.result("evaluate", ranks)
