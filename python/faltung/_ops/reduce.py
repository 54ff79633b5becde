"""Reductions and scans. `dim` is one dimension or several, and None means all."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from faltung import _native
from faltung._core.precision import autocast_float32_on_gpu, autocast_upcast, computed_in_float32
from faltung._core.types import int64
from faltung._ops.arguments import dim_index, public_op
from faltung._ops.convert import cast

if TYPE_CHECKING:
    from faltung._core.tensor import Tensor
    from faltung._core.types import Dims, DTypeLike

__all__ = [
    "all",
    "amax",
    "amin",
    "any",
    "count_nonzero",
    "cumprod",
    "cumsum",
    "dist",
    "log_softmax",
    "logsumexp",
    "mean",
    "nanmean",
    "nansum",
    "norm",
    "prod",
    "renorm",
    "softmax",
    "std",
    "std_mean",
    "sum",
    "var",
    "var_mean",
]


@public_op
def sum(
    input: Tensor, dim: Dims | None = None, keepdim: bool = False, *, dtype: DTypeLike | None = None
) -> Tensor:
    """The sum along `dim`, or of all elements. Bools and bytes are summed as int64."""
    if dtype is None:
        return _native.sum(input, dim, keepdim)
    return cast(_native.sum(cast(input, dtype), dim, keepdim), dtype)


@public_op
def mean(
    input: Tensor, dim: Dims | None = None, keepdim: bool = False, *, dtype: DTypeLike | None = None
) -> Tensor:
    """The mean along `dim`, or of all elements. They must be floats."""
    return _native.mean(cast(input, dtype), dim, keepdim)


@public_op
def prod(
    input: Tensor, dim: Dims | None = None, keepdim: bool = False, *, dtype: DTypeLike | None = None
) -> Tensor:
    """The product along `dim`, or of all elements."""
    return cast(_native.prod(cast(input, dtype), dim, keepdim), dtype)


@public_op
def nansum(input: Tensor, dim: Dims | None = None, keepdim: bool = False) -> Tensor:
    """The sum of the elements that are not NaN."""
    return _native.sum(input.masked_fill(input.isnan(), 0), dim, keepdim)


@public_op
@computed_in_float32
def nanmean(input: Tensor, dim: Dims | None = None, keepdim: bool = False) -> Tensor:
    """The mean of the elements that are not NaN."""
    return nansum(input, dim, keepdim) / _native.sum(~input.isnan(), dim, keepdim)


@public_op
def amax(input: Tensor, dim: Dims | None = None, keepdim: bool = False) -> Tensor:
    """The greatest value along `dim`. Ties share the gradient."""
    return _native.amax(input, dim, keepdim)


@public_op
def amin(input: Tensor, dim: Dims | None = None, keepdim: bool = False) -> Tensor:
    """The smallest value along `dim`. Ties share the gradient."""
    return _native.amin(input, dim, keepdim)


@public_op
def any(input: Tensor, dim: Dims | None = None, keepdim: bool = False) -> Tensor:
    """Whether any element along `dim` is nonzero."""
    return _native.any(input, dim, keepdim)


@public_op
def all(input: Tensor, dim: Dims | None = None, keepdim: bool = False) -> Tensor:
    """Whether every element along `dim` is nonzero."""
    return _native.all(input, dim, keepdim)


@public_op
def count_nonzero(input: Tensor, dim: Dims | None = None) -> Tensor:
    """The number of nonzero elements along `dim`."""
    return _native.sum(input != 0, dim, False)


@public_op
def var(
    input: Tensor,
    dim: Dims | None = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The variance along `dim`, or of all elements.

    The divisor is the count less `correction`. That defaults to 1 if `unbiased`, and otherwise to
    0.
    """
    if isinstance(dim, bool):
        return _native.var(input, None, float(dim), keepdim)
    return _native.var(input, dim, float(unbiased) if correction is None else correction, keepdim)


def root(power: Tensor, degree: float) -> Tensor:
    """`power ** (1 / degree)`, with a gradient of 0 at zero instead of an infinite one."""
    if not power.requires_grad:
        return power.sqrt() if degree == 2 else power ** (1 / degree)
    zero = power == 0
    safe = power.masked_fill(zero, 1)
    return (safe.sqrt() if degree == 2 else safe ** (1 / degree)).masked_fill(zero, 0)


@public_op
@computed_in_float32
def std(
    input: Tensor,
    dim: Dims | None = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The standard deviation, which is the square root of `var` with the same arguments."""
    return root(var(input, dim, unbiased, keepdim, correction=correction), 2)


@public_op
@computed_in_float32
def var_mean(
    input: Tensor,
    dim: Dims | None = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The variance and the mean, as a pair. The arguments are those of `var`."""
    variance = var(input, dim, unbiased, keepdim, correction=correction)
    return variance, _native.mean(input, None if isinstance(dim, bool) else dim, keepdim)


@public_op
@computed_in_float32
def std_mean(
    input: Tensor,
    dim: Dims | None = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The standard deviation and the mean, as a pair. The arguments are those of `var`."""
    variance, average = var_mean(input, dim, unbiased, keepdim, correction=correction)
    return root(variance, 2), average


@public_op
def norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """The `p`-norm of the elements along `dim`. The default is the Euclidean norm."""
    input = autocast_upcast(input, "cuda") if dtype is None else cast(input, dtype)
    if not input.dtype.is_floating_point:
        raise TypeError(f"norm: takes floats, but got {input.dtype}")
    if p is None or p in ("fro", 2):
        return cast(_native.l2_norm(input, dim, keepdim), dtype)
    if p == "nuc":
        raise NotImplementedError("norm: the nuclear norm is not supported")
    return _p_norm(input, float(p), dim, keepdim)


@computed_in_float32
def _p_norm(input: Tensor, p: float, dim: Dims | None, keepdim: bool) -> Tensor:
    if p == 0:
        return cast(_native.sum(input != 0, dim, keepdim), input.dtype)
    if math.isinf(p):
        return (amax if p > 0 else amin)(input.abs(), dim, keepdim)
    if p == 1:
        return _native.sum(input.abs(), dim, keepdim)
    if p < 0:
        # One zero makes the norm zero, but would fill the gradient with NaN on the way.
        zero = input == 0
        powers = input.abs().masked_fill(zero, 1) ** p
        others = _native.sum(powers, dim, keepdim) ** (1 / p)
        return others.masked_fill(_native.any(zero, dim, keepdim) & ~others.isnan(), 0)
    return root(_native.sum(root(input.abs(), 1 / p), dim, keepdim), p)


@public_op
@autocast_float32_on_gpu
def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    """The `p`-norm of `input - other`."""
    return norm(input - other, p)


@public_op
@autocast_float32_on_gpu
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """Scales down each slice along `dim` whose `p`-norm is over `maxnorm`, to that norm."""
    if input.ndim < 2 or p <= 0 or maxnorm < 0:
        raise ValueError(
            "renorm: needs 2 or more dimensions, p > 0 and maxnorm >= 0, "
            f"but got shape {input._shape}, {p} and {maxnorm}"
        )
    dim = dim_index("renorm", dim, input.dim())
    norms = norm(input, p, [d for d in range(input.ndim) if d != dim], True)
    return input * (maxnorm / (norms + 1e-7)).where(norms > maxnorm, 1)


def renorm_(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """`renorm` in place."""
    return input.copy_(renorm(input.clone(), p, dim, maxnorm))


@public_op
@autocast_float32_on_gpu
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """`log(sum(exp(input)))` along `dim`, without overflow."""
    if input.numel() == 0:
        return _native.sum(input.exp(), dim, keepdim).log()
    input = input if input.dtype.is_floating_point else input.float()
    peak = _native.amax(input.detach(), dim, True)
    peak = peak.masked_fill(peak.isinf(), 0)
    total = _native.sum((input - peak).exp(), dim, keepdim)
    return total.log() + peak.reshape(total._shape)


@public_op
def softmax(input: Tensor, dim: int, dtype: DTypeLike | None = None) -> Tensor:
    """`exp(input)`, scaled to sum to 1 along `dim`."""
    return cast(_native.softmax(cast(input, dtype), dim), dtype)


@public_op
def log_softmax(input: Tensor, dim: int, dtype: DTypeLike | None = None) -> Tensor:
    """The logarithm of `softmax`, computed without overflow."""
    return cast(_native.log_softmax(cast(input, dtype), dim), dtype)


@public_op
def cumsum(input: Tensor, dim: int, *, dtype: DTypeLike | None = None) -> Tensor:
    """The running sum along `dim`."""
    return cast(_native.cumsum(cast(input, dtype), dim), dtype)


@public_op
def cumprod(input: Tensor, dim: int, *, dtype: DTypeLike | None = None) -> Tensor:
    """The running product along `dim`."""
    input = autocast_upcast(input, "cuda") if dtype is None else cast(input, dtype)
    return cast(_running_product(input, dim_index("cumprod", dim, input.ndim)), dtype)


@computed_in_float32
def _running_product(input: Tensor, dim: int) -> Tensor:
    result = cast(input, None if input.dtype.is_floating_point else int64).clone()
    length = input._shape[dim] if input.ndim else 1
    # Each round doubles the run of factors that an element covers. Nothing divides, so zeros are
    # safe in the gradient.
    for reach in (2**bit for bit in range(max(length - 1, 0).bit_length())):
        done, rest = _native.split(result, [reach, length - reach], dim)
        result = _native.cat([done, rest * result.narrow(dim, 0, length - reach)], dim)
    return result
