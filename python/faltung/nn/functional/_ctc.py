"""Connectionist temporal classification."""

import math
from collections.abc import Sequence

from faltung import _native, _ops
from faltung._core.precision import autocast_float32
from faltung._core.tensor import Tensor
from faltung.nn._arguments import one_of, shape_of
from faltung.nn.functional._resampling import pad

# Stands for the logarithm of 0, whose gradients would be NaN. It equals `NEVER` in `ctc.rs`.
_NEVER = -1e30

Lengths = Tensor | Sequence[int]


def _lengths(name: str, values: Lengths, batch: int, most: int) -> Tensor:
    lengths = _ops.as_tensor(values).flatten().cpu()
    if (
        lengths.is_floating_point()
        or len(lengths) != batch
        or ((lengths < 0) | (lengths > most)).any()
    ):
        raise ValueError(
            f"ctc_loss: {name} must be {batch} integers from 0 to {most}, not {lengths.tolist()}"
        )
    return lengths.long().clone()  # the caller may change its own before the backward pass


def _with_blanks(targets: Tensor, lengths: Tensor, blank: int) -> Tensor:
    """Each target with a blank around each of its labels, and padded with blanks."""
    is_label = _ops.arange(int(lengths.max())) < lengths.unsqueeze(1)
    labels = targets if targets.ndim == 1 else targets[:, : is_label.size(1)][is_label]
    if len(labels) != lengths.sum():
        raise ValueError(
            f"ctc_loss: target_lengths {lengths.tolist()} must add up to the number of labels in "
            f"targets, which is {len(labels)}"
        )
    symbols = _ops.full((len(lengths), 2 * is_label.size(1) + 1), blank)
    symbols[:, 1::2][is_label] = labels
    return symbols


def _log_likelihoods(scores: Tensor, symbols: Tensor, frames: Tensor, lengths: Tensor) -> Tensor:
    """Sums over all paths through the symbols, whose `scores` are `(N, T, symbols)`."""
    places = _ops.arange(symbols.size(1), device=scores.device)
    may_skip = (places % 2 == 1) & (symbols != pad(symbols, (2, 0), value=-1)[:, :-2])
    paths = _native.ctc_paths(scores, may_skip, frames)
    is_end = (places == 2 * lengths) | (places == 2 * lengths - 1)
    return _ops.where(is_end, paths, _NEVER).logsumexp(1)


@autocast_float32
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Minus the logarithm of the probability that the frames spell their targets.

    The arguments and shapes are those of `nn.CTCLoss`. A target that is too long for its frames
    gives no gradient.
    """
    one_of("ctc_loss", "reduction", reduction, ("none", "mean", "sum"))
    is_single = len(shape_of("ctc_loss", log_probs, 2, 3)) == 2
    log_probs = log_probs.unsqueeze(1) if is_single else log_probs
    (count, batch, classes), device = log_probs._shape, log_probs.device
    if (len(shape := shape_of("ctc_loss", targets, 1, 2)) == 2 and shape[0] != batch) or not batch:
        raise ValueError(
            "ctc_loss: log_probs (T, N, C) and targets (N, S) need the same batch size N, of at "
            f"least 1, but have the shapes {log_probs._shape} and {shape}"
        )
    frames = _lengths("input_lengths", input_lengths, batch, count).to(device).unsqueeze(1)
    lengths = _lengths("target_lengths", target_lengths, batch, shape[-1])
    symbols = _with_blanks(targets.long().cpu(), lengths, blank)
    if ((symbols < 0) | (symbols >= classes)).any():
        raise ValueError(f"ctc_loss: the labels and the blank must be from 0 to {classes - 1}")
    symbols, lengths = symbols.to(device), lengths.to(device)
    is_frame = _ops.arange(count, device=device).view(-1, 1, 1) < frames
    log_probs = _ops.where(is_frame, log_probs, _NEVER).clamp(min=_NEVER)
    scores = log_probs.gather(2, symbols.expand(count, -1, -1)).transpose(0, 1)
    likelihoods = _log_likelihoods(scores, symbols, frames, lengths.unsqueeze(1))
    losses = -likelihoods.to(scores.dtype)
    # PyTorch's gradient has this term, which that of `log_softmax` takes out again.
    mass = log_probs.exp().sum((0, 2))
    is_impossible = losses.detach() > -_NEVER / 2
    losses = _ops.where(
        is_impossible, 0.0 if zero_infinity else math.inf, losses + (mass - mass.detach())
    )
    if reduction == "mean":
        return (losses / lengths.clamp(min=1)).mean()
    return losses.sum() if reduction == "sum" or is_single else losses
