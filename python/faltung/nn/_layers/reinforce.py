"""dpnn's stochastic layers, which learn by REINFORCE, and the losses that reward them."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from faltung import _native, _ops
from faltung._core.tensor import Tensor
from faltung._torch7.protocol import Criterion
from faltung.nn._arguments import shape_of
from faltung.nn._gamma import digamma, log_gamma_sample
from faltung.nn._layers.base import Layer
from faltung.nn._layers.losses import MSELoss
from faltung.nn._module import Module

_EPSILON = 1e-8


class _Reinforce(Layer):
    """The base of layers that sample their output: in training, or always if `stochastic`.

    The backward pass ignores the gradient that arrives. Each input gets `-reward` times the
    derivative of the sample's log-probability, with the reward that `reinforce` last gave.
    """

    _repr_fields: ClassVar[tuple[str, ...]] = ("stochastic",)
    reward: Tensor | None = None

    def __init__(self, stochastic: bool = False) -> None:
        super().__init__()
        self.stochastic = stochastic

    def reinforce(self, reward: Tensor) -> None:
        """Keeps the reward `(N,)` for the backward pass."""
        shape_of("reinforce", reward, 1)
        self.reward = _native.detach(reward)
        super().reinforce(reward)

    def forward(self, input: Any) -> Tensor:
        inputs = self._inputs(input)
        values = [_native.detach(tensor) for tensor in inputs]
        samples = self.training or self.stochastic
        output = self._sample(*values) if samples else self._expectation(*values)
        if not (_native.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)):
            return output
        scores, name = self._scores(output, *values), self._get_name()
        # Weak, since the module may keep its graph, and the collector cannot see into that.
        module = weakref.ref(self)

        def rule(_grads: object, _needed: object) -> list[Tensor]:
            reward = getattr(module(), "reward", None)
            return [_weighted(name, score, reward) for score in scores]

        return _native.record_function(name, inputs, [output], rule)[0]

    def _inputs(self, input: Any) -> list[Tensor]:
        shape_of(self._get_name(), input)
        return [input]

    # Each gets the inputs without their history; `_scores` gets the output first.
    _sample: Callable[..., Tensor]
    _scores: Callable[..., list[Tensor]]

    def _expectation(self, *values: Tensor) -> Tensor:
        return _native.clone(values[0])


def _weighted(op: str, score: Tensor, reward: Tensor | None) -> Tensor:
    if reward is None:
        raise RuntimeError(f"{op}: there is no reward; call reinforce() before the backward pass")
    if reward._shape not in (score._shape[:1], (1,)):
        raise ValueError(
            f"{op}: got a reward of shape {reward._shape} for a sample of shape {score._shape}"
        )
    weights = _native.to(reward, score.dtype, score.device)
    return score * -_native.reshape(weights, [-1] + [1] * (score.ndim - 1))


class ReinforceBernoulli(_Reinforce):
    """Samples 1 with the probability in its input, and otherwise 0.

    In `eval()` mode it passes the probability on, unless `stochastic` is set. The backward pass
    ignores the gradient that arrives, and uses the reward that `reinforce` gave.
    """

    def _sample(self, p: Tensor) -> Tensor:
        return _ops.bernoulli(p)

    def _scores(self, y: Tensor, p: Tensor) -> list[Tensor]:
        # A sample never has probability 0, so this is finite where the usual quotient is 0 / 0.
        sampled = self.training or self.stochastic
        return [1 / (p - (1 - y)) if sampled else _ops.zeros_like(p)]


class ReinforceCategorical(_Reinforce):
    """Samples a one-hot row for each row of probabilities `(N, K)`.

    In `eval()` mode it passes the probabilities on, unless `stochastic` is set.
    """

    def _sample(self, p: Tensor) -> Tensor:
        shape_of("ReinforceCategorical", p, 1, 2)
        chosen = _ops.multinomial(p, 1, replacement=True)
        return _native.scatter(_ops.zeros_like(p), -1, chosen, 1, False)

    def _scores(self, y: Tensor, p: Tensor) -> list[Tensor]:
        return [y / (p + _EPSILON)]


class _TwoParameters(_Reinforce):
    """Its second parameter is fixed or, if that is None, the second entry of its input."""

    def _fixed(self) -> Any:
        return getattr(self, self._repr_fields[0])

    def _inputs(self, input: Any) -> list[Tensor]:
        op, name, fixed = self._get_name(), self._repr_fields[0], self._fixed()
        is_pair = isinstance(input, list | tuple) and len(input) == 2
        if is_pair != (fixed is None):
            expected = (
                f"a list of two tensors, the second for {name}" if fixed is None else "a tensor"
            )
            raise TypeError(f"{op}: with {name}={fixed} the input must be {expected}")
        first, second = input if is_pair else (input, fixed)
        shape = shape_of(op, first)
        second = _ops.as_tensor(second, first.dtype, first.device)
        return [first, _native.expand(second, shape)]


class ReinforceNormal(_TwoParameters):
    """Samples from a normal distribution around the mean in its input.

    Args:
        stdev: the standard deviation. With None the input is `[mean, stdev]`, and both are learned.
        stochastic: whether to sample in `eval()` mode too, which otherwise gives the mean.
    """

    _repr_fields = ("stdev", "stochastic")

    def __init__(self, stdev: float | Tensor | None = None, stochastic: bool = False) -> None:
        super().__init__(stochastic)
        self.stdev = stdev

    def _sample(self, mean: Tensor, stdev: Tensor) -> Tensor:
        return mean + stdev * _ops.randn_like(mean)

    def _scores(self, y: Tensor, mean: Tensor, stdev: Tensor) -> list[Tensor]:
        error, variance = y - mean, stdev.square()
        return [error / variance, (error.square() - variance) / (variance * stdev + _EPSILON)]


class ReinforceGamma(_TwoParameters):
    """Samples from the gamma distribution whose shape parameter is its input.

    Args:
        scale: the scale parameter. With None the input is `[shape, scale]`, and both are learned.
        stochastic: whether to sample in `eval()` mode too, which otherwise gives the mean.
    """

    _repr_fields = ("scale", "stochastic")

    def __init__(self, scale: float | Tensor | None = None, stochastic: bool = False) -> None:
        super().__init__(stochastic)
        self.scale = scale

    def _sample(self, shape: Tensor, scale: Tensor) -> Tensor:
        if not ((shape > 0) & shape.isfinite() & (scale > 0)).all():
            raise ValueError("ReinforceGamma: shape and scale must be positive and finite")
        # Small shapes give samples that round to 0, whose logarithm the score needs.
        tiny = 1e-307 if shape.dtype == _native.float64 else 1e-37
        return (log_gamma_sample(shape).exp() * scale).clamp(min=tiny)

    def _expectation(self, *values: Tensor) -> Tensor:
        return values[0] * values[1]

    def _scores(self, y: Tensor, shape: Tensor, scale: Tensor) -> list[Tensor]:
        return [y.log() - digamma(shape) - scale.log(), (y / scale - shape) / scale]


class _Reward(Criterion, Module):
    def __init__(
        self,
        module: Module,
        scale: float = 1,
        criterion: Module | None = None,
        size_average: bool = True,
    ) -> None:
        super().__init__()
        # Not a child: the loss neither owns the network's parameters nor sets its mode.
        vars(self)["module"] = module
        self.scale = scale
        self.criterion = MSELoss() if criterion is None else criterion
        self.size_average = size_average

    def _predictions(self, scores: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, input: Sequence[Tensor], target: Tensor) -> Tensor:
        op = self._get_name()
        if not (isinstance(input, list | tuple) and len(input) == 2):
            raise TypeError(f"{op}: the input must be [scores, baseline]")
        scores, baseline = input
        predictions = self._predictions(_native.detach(scores))
        count = predictions.numel()
        if any(math.prod(shape_of(op, each)) != count for each in (target, baseline)):
            raise ValueError(
                f"{op}: needs a target and a baseline for each of {count} samples, but got shapes "
                f"{target._shape} and {baseline._shape}"
            )
        reward = (predictions == target.reshape(count)).to(baseline.dtype) * self.scale
        divisor = count if self.size_average else 1
        self.module.reinforce((reward - baseline.detach().reshape(count)) / divisor)

        value = -reward.sum() / divisor
        fit = self.criterion(baseline, reward.reshape(baseline._shape))
        shape, dtype, device = scores._shape, scores.dtype, scores.device

        # The zeros make the backward pass reach the stochastic layers.
        def rule(grads: list[Tensor | None], _needed: object) -> list[Tensor | None]:
            return [_native.full(shape, 0, dtype, device), grads[0]]

        return _native.record_function(op, [scores, fit.sum()], [value], rule)[0]


class VRClassReward(_Reward):
    """A loss that rewards a network's stochastic layers for each right class.

    Its input is `[scores (N, K), baseline (N, 1)]`, and its `target` holds class indices `(N,)`. It
    hands the reward less the baseline to `module.reinforce`. Its value is minus the reward.

    Args:
        module: the network that holds the `Reinforce*` layers.
        scale: the reward for a right class.
        criterion: the loss that teaches the baseline to predict the reward. It defaults to
            `MSELoss`.
        size_average: whether the reward is the mean over the batch, instead of the sum.
    """

    def _predictions(self, scores: Tensor) -> Tensor:
        shape_of("VRClassReward", scores, 1, 2)
        return _native.argmax(scores, -1, False).reshape(-1)


class BinaryClassReward(_Reward):
    """A reward for scores `(N,)`, which predict class 1 where they are above 0.5.

    The arguments and the `target` are those of `VRClassReward`.
    """

    def _predictions(self, scores: Tensor) -> Tensor:
        return (scores > 0.5).reshape(-1)
