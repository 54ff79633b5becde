"""Running a model over batches and averaging its loss and metrics."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

from faltung import _native
from faltung._core.grad_mode import no_grad
from faltung._core.nests import map_tensors, tensors_in
from faltung._core.tensor import Tensor
from faltung.distributed import DistributedSampler
from faltung.nn._arguments import one_of
from faltung.nn._module import Module
from faltung.train._checkpoint import samplers_of
from faltung.train._team import Team

# From a batch's output and target to its mean.
Measure: TypeAlias = Callable[[Any, Any], Any]
Metrics: TypeAlias = str | Iterable[str | Measure] | Mapping[str, Measure]


def accuracy(output: Tensor, target: Tensor) -> Tensor:
    """The share of right answers.

    `output` has a score for each class in dimension 1, and `target` has class indices or
    probabilities. A single score per sample is a logit, and means yes where it is positive.
    """
    if output.ndim < 2 or output._shape[1] == 1:
        predicted, target = output.flatten() > 0, target.flatten() > 0.5
    else:
        predicted = output.argmax(1)
        target = target.argmax(1) if target._shape == output._shape else target
    if predicted._shape != target._shape:
        raise ValueError(f"accuracy: output {output._shape} does not match target {target._shape}")
    return (predicted == target).to(_native.float64).mean()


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


class Gauge(NamedTuple):
    """A model with what it is measured by."""

    model: Module
    loss: Measure | None
    metrics: Mapping[str, Measure]

    def read(self, *batch: Any) -> dict[str, Any]:
        """The loss and the metrics of a batch that is on the model's device."""
        *inputs, target = batch
        output = self.model(*inputs)
        values = {} if self.loss is None else {"loss": self.loss(output, target)}
        if self.metrics:
            with no_grad():
                values |= {name: metric(output, target) for name, metric in self.metrics.items()}
        for name, value in values.items():
            if isinstance(value, Tensor) and value.numel() != 1:
                raise ValueError(f"{name} must be one number a batch, but has shape {value._shape}")
        return values


class Meter:
    """Averages the loss and the metrics over the samples of batches."""

    def __init__(self, model: Module) -> None:
        self.device = device_of(model)
        # Values wait here until somebody asks, since reading one makes a GPU stop for the host.
        self._unread: list[tuple[str, Any, int]] = []
        self._sums: dict[str, float] = {}
        self.samples = 0

    def run(self, read: Callable[..., dict[str, Any]], batch: Any, counted: bool = True) -> None:
        """Moves a batch to the model's device, and notes what `read(*batch)` gives."""
        if not isinstance(batch, list | tuple) or len(batch) < 2:
            raise TypeError(
                f"a batch must be (input, target) or (*inputs, target), but got {_kind(batch)}"
            )
        batch = map_tensors(lambda t: _native.to(t, t.dtype, self.device), list(batch))
        size = next((len(t) for t in tensors_in(batch) if t.ndim), 1) if counted else 0
        for name, value in read(*batch).items():
            detached = _native.detach(value) if isinstance(value, Tensor) else value
            self._unread.append((name, detached, size))
        self.samples += size
        if len(self._unread) >= 1024:
            self.means()

    def means(self) -> dict[str, float]:
        for name, value, size in self._unread:
            self._sums[name] = self._sums.get(name, 0.0) + (float(value) * size if size else 0)
        self._unread.clear()
        return {name: total / max(self.samples, 1) for name, total in self._sums.items()}

    def result(self, op: str, team: Team) -> dict[str, float]:
        """The means over the samples of all ranks."""
        self.means()
        parts = team.gather(f"the end of a pass of {op}", (self.samples, self._sums))
        samples, sums = 0, dict[str, float]()
        for count, theirs in parts:
            samples += count
            sums |= {name: sums.get(name, 0.0) + total for name, total in theirs.items()}
        if not samples:
            raise ValueError(f"{op}: the loader gave no samples")
        return {name: total / samples for name, total in sums.items()}


def _kind(value: Any) -> str:
    length = f" of {len(value)}" if isinstance(value, list | tuple) else ""
    return f"a {type(value).__name__}{length}"


def device_of(model: Module) -> _native.device:
    first = next(chain(model.parameters(), model.buffers()), None)
    return _native.device("cpu") if first is None else first.device


@contextmanager
def evaluating(model: Module) -> Iterator[None]:
    """Runs the block in `eval()` mode without gradients, then gives each layer its mode back."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with no_grad():
            yield
    finally:
        model.train(modes[model])
        for module, training in modes.items():
            module.training = training


def evaluate(
    model: Module, loader: Iterable[Any], loss: Measure | None = None, metrics: Metrics = ()
) -> dict[str, float]:
    """The mean of `"loss"` and of each metric over the samples of `loader`, in `eval()` mode.

    The arguments are those of `fit`. The model is left as it was. With a `DataParallel` model and a
    `DistributedSampler`, every rank must call it, and gets the means over the samples of all.
    """
    dealt_out = any(isinstance(part, DistributedSampler) for part in samplers_of(loader))
    team = Team(model if dealt_out else None)
    return measure(Gauge(model, loss, named_metrics(metrics)), loader, team)


def measure(gauge: Gauge, loader: Iterable[Any], team: Team) -> dict[str, float]:
    meter = Meter(gauge.model)
    with evaluating(gauge.model):
        for batch in loader:
            meter.run(gauge.read, batch)
    return meter.result("evaluate", team)
