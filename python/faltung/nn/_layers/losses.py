"""Losses as modules. Each calls the function of the same name, which describes its arguments."""

from faltung._core.tensor import Tensor
from faltung._torch7.protocol import Criterion
from faltung.nn import functional as F
from faltung.nn._module import Module
from faltung.nn.functional._ctc import Lengths
from faltung.nn.functional._losses import reduction_name


class _Loss(Criterion, Module):
    def __init__(
        self, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
    ) -> None:
        super().__init__()
        self.reduction = reduction_name(size_average, reduce, reduction)


class _WeightedLoss(_Loss):
    weight: Tensor | None

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.register_buffer("weight", weight)


class CrossEntropyLoss(_WeightedLoss):
    """The loss for classification, computed from raw scores. Put no softmax before it.

    Args:
        weight: a factor for each class, `(C,)`. With class indices, the mean divides by the sum of
            the targets' weights.
        size_average: an older way to set `reduction`, which it overrides. False means `"sum"`.
        ignore_index: a class index whose targets count for nothing.
        reduce: an older way to set `reduction`, which it overrides. False means `"none"`.
        reduction: `"mean"` or `"sum"` for one number, or `"none"` for each loss by itself.
        label_smoothing: the share of each target that is spread evenly over all classes.

    Shape:
        - `input`: scores `(N, C)`, `(N, C, ...)` or `(C,)`, for `C` classes.
        - `target`: class indices in the input's shape without `C`, or probabilities in the input's
          shape.

    Examples:
        >>> scores, labels = ft.zeros(2, 10), ft.tensor([3, 7])
        >>> nn.CrossEntropyLoss()(scores, labels)  # log(10), for a guess among ten
        tensor(2.3026)
    """

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction)
        self.ignore_index = ignore_index
        self.label_smoothing = label_smoothing

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


class NLLLoss(_WeightedLoss):
    """The loss for classification, from log-probabilities such as those of `LogSoftmax`.

    The arguments and shapes are those of `CrossEntropyLoss`, but `target` must hold class indices.
    """

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction)
        self.ignore_index = ignore_index

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.nll_loss(
            input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction
        )


class BCELoss(_WeightedLoss):
    """The loss for yes-or-no targets, from probabilities. Logarithms are floored at -100.

    The arguments and `target` are as for `BCEWithLogitsLoss`, which is more accurate than a sigmoid
    followed by this loss.
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.binary_cross_entropy(input, target, self.weight, reduction=self.reduction)


class BCEWithLogitsLoss(_WeightedLoss):
    """The loss for yes-or-no targets, computed from raw scores. Put no sigmoid before it.

    `target` has the shape of `input`, and values from 0 to 1.

    Args:
        weight: a factor for each element's loss, which broadcasts to the input.
        size_average: an older way to set `reduction`, which it overrides. False means `"sum"`.
        reduce: an older way to set `reduction`, which it overrides. False means `"none"`.
        reduction: `"mean"` or `"sum"` for one number, or `"none"` for each loss by itself.
        pos_weight: a factor for the loss of positive targets, which broadcasts to the input.

    Examples:
        >>> nn.BCEWithLogitsLoss()(ft.zeros(2), ft.tensor([0.0, 1.0]))
        tensor(0.6931)
    """

    pos_weight: Tensor | None

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        pos_weight: Tensor | None = None,
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction)
        self.register_buffer("pos_weight", pos_weight)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class KLDivLoss(_Loss):
    """The Kullback-Leibler divergence, `target * (log(target) - input)`.

    `input` holds log-probabilities, and `target` holds probabilities.

    Args:
        size_average: an older way to set `reduction`, which it overrides. False means `"sum"`.
        reduce: an older way to set `reduction`, which it overrides. False means `"none"`.
        reduction: `"batchmean"` gives the divergence per sample. `"mean"`, `"sum"` and `"none"`
            treat each element as a loss of its own.
        log_target: whether the target holds log-probabilities too.
    """

    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        log_target: bool = False,
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.log_target = log_target

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.kl_div(input, target, reduction=self.reduction, log_target=self.log_target)


class MSELoss(_Loss):
    """The squared difference between `input` and `target`, which should have the same shape.

    Args:
        size_average: an older way to set `reduction`, which it overrides. False means `"sum"`.
        reduce: an older way to set `reduction`, which it overrides. False means `"none"`.
        reduction: `"mean"` or `"sum"` for one number, or `"none"` for each loss by itself.

    Examples:
        >>> nn.MSELoss()(ft.tensor([1.0, 2.0]), ft.tensor([1.0, 4.0]))
        tensor(2.)
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(input, target, reduction=self.reduction)


class L1Loss(_Loss):
    """The absolute difference between `input` and `target`.

    The arguments are those of `MSELoss`.
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.l1_loss(input, target, reduction=self.reduction)


class HuberLoss(_Loss):
    """Half the squared difference between `input` and `target`, but linear for large ones.

    Args:
        reduction: `"mean"` or `"sum"` for one number, or `"none"` for each loss by itself.
        delta: the difference from which the loss grows in a straight line.
    """

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.delta = delta

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.huber_loss(input, target, self.reduction, self.delta)


class SmoothL1Loss(_Loss):
    """`HuberLoss` of `input` and `target` with `delta=beta`, divided by `beta`.

    With `beta=0` it is `L1Loss`. The other arguments are those of `MSELoss`.
    """

    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        beta: float = 1.0,
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.beta = beta

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)


class CTCLoss(_Loss):
    """The loss for sequences of labels whose places among the frames are unknown.

    Args:
        blank: the class that stands for no label.
        reduction: `"mean"`, `"sum"` or `"none"`. The mean first divides each loss by the length of
            its target.
        zero_infinity: gives 0 instead of infinity for a target that is too long for its frames.

    Shape:
        - `log_probs`: `(T, N, C)` from a log-softmax, for `T` frames and `C` classes.
        - `targets`: `(N, S)` with padding, or all targets joined in one vector.
        - `input_lengths` and `target_lengths`: the frames and the labels that count, for each of
          the `N` samples.
    """

    def __init__(
        self, blank: int = 0, reduction: str = "mean", zero_infinity: bool = False
    ) -> None:
        super().__init__(reduction=reduction)
        self.blank = blank
        self.zero_infinity = zero_infinity

    def forward(
        self, log_probs: Tensor, targets: Tensor, input_lengths: Lengths, target_lengths: Lengths
    ) -> Tensor:
        settings = self.blank, self.reduction, self.zero_infinity
        return F.ctc_loss(log_probs, targets, input_lengths, target_lengths, *settings)
