"""Extremes, sorting, searching and counting."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple, overload

from faltung import _native
from faltung._core.precision import autocast_float32_on_cpu, computed_in_float32
from faltung._core.types import float64, int64
from faltung._ops.arguments import dim_index, public_op, require_ndim
from faltung._ops.arithmetic import maximum, minimum
from faltung._ops.factories import arange, zeros
from faltung._ops.interop import as_tensor

if TYPE_CHECKING:
    from faltung._core.tensor import Tensor
    from faltung._core.types import Operand

__all__ = [
    "argmax",
    "argmin",
    "argsort",
    "bincount",
    "bucketize",
    "histc",
    "isin",
    "kthvalue",
    "max",
    "median",
    "min",
    "quantile",
    "searchsorted",
    "sort",
    "topk",
    "unique",
]


class Selection(NamedTuple):
    """Values picked along a dimension, and where they were."""

    values: Tensor
    indices: Tensor


def _pick(input: Tensor, dim: int, indices: Tensor, keepdim: bool = True) -> Selection:
    if input.ndim == 0:
        return Selection(input.clone(), indices.reshape(()))
    values = _native.gather(input, dim, indices)
    if keepdim:
        return Selection(values, indices)
    return Selection(_native.squeeze(values, (dim,)), _native.squeeze(indices, (dim,)))


@public_op
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first greatest element along `dim`, or in the flattened tensor."""
    return _native.argmax(input, dim, keepdim)


@public_op
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first smallest element along `dim`, or in the flattened tensor."""
    return _native.argmin(input, dim, keepdim)


@overload
def max(input: Tensor, dim: Tensor | None = None, *, other: Tensor | None = None) -> Tensor: ...
@overload
def max(input: Tensor, dim: int, keepdim: bool = False) -> Selection: ...
@public_op
def max(
    input: Tensor,
    dim: Tensor | int | None = None,
    keepdim: bool = False,
    *,
    other: Tensor | None = None,
) -> Tensor | Selection:
    """The greatest element; with `dim`, `(values, indices)` along it; with a tensor, `maximum`."""
    if isinstance(dim, _native.TensorBase):
        return maximum(input, dim)
    if dim is None:
        return _native.amax(input, None, keepdim) if other is None else maximum(input, other)
    return _pick(input, dim, _native.argmax(input, dim, True), keepdim)


@overload
def min(input: Tensor, dim: Tensor | None = None, *, other: Tensor | None = None) -> Tensor: ...
@overload
def min(input: Tensor, dim: int, keepdim: bool = False) -> Selection: ...
@public_op
def min(
    input: Tensor,
    dim: Tensor | int | None = None,
    keepdim: bool = False,
    *,
    other: Tensor | None = None,
) -> Tensor | Selection:
    """The smallest element; with `dim`, `(values, indices)` along it; with a tensor, `minimum`."""
    if isinstance(dim, _native.TensorBase):
        return minimum(input, dim)
    if dim is None:
        return _native.amin(input, None, keepdim) if other is None else minimum(input, other)
    return _pick(input, dim, _native.argmin(input, dim, True), keepdim)


@public_op
def argsort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
    """The indices that sort along `dim`, in rising order or with `descending` in falling order.

    NaN is the greatest value. Ties always keep their order, whatever `stable` says.
    """
    return _native.argsort(input, dim, descending)


@public_op
def sort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Selection:
    """The sorted values and their indices, as a pair. The arguments are those of `argsort`."""
    return _pick(input, dim, _native.argsort(input, dim, descending))


def _ranks(op: str, input: Tensor, dim: int, first: int, count: int, descending: bool) -> Tensor:
    """The indices of `count` elements along `dim`, from the `first` in sorted order."""
    rows = input if input.ndim else input.reshape(1)
    order = _native.partial_argsort(rows, dim, descending, first + count)
    length = order.size(dim)
    if first < 0 or count < 0 or first + count > length:
        raise ValueError(
            f"{op}: k={first + count} is out of range for a dimension of {length} elements"
        )
    return order.narrow(dim, first, count).contiguous()


@public_op
def topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Selection:
    """The `k` greatest elements along `dim` and their indices, as a pair `(values, indices)`.

    With `largest=False` they are the smallest. They always come in order, whatever `sorted` says.

    Examples:
        >>> values, indices = ft.tensor([0.1, 0.7, 0.2]).topk(2)
        >>> indices
        tensor([1, 2])
    """
    if k == 1 and largest:
        return _pick(input, dim, _native.argmax(input, dim, True))
    return _pick(input, dim, _ranks("topk", input, dim, 0, k, largest))


@public_op
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Selection:
    """`(values, indices)` of the `k`-th smallest element along `dim`, counting from 1."""
    return _pick(input, dim, _ranks("kthvalue", input, dim, k - 1, 1, False), keepdim)


@overload
def median(input: Tensor) -> Tensor: ...
@overload
def median(input: Tensor, dim: int, keepdim: bool = False) -> Selection: ...
@public_op
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor | Selection:
    """The middle element, or the lower of two; with `dim`, `(values, indices)` along it."""
    if dim is None:
        return median(input.flatten(), 0).values if input.numel() else input.mean()
    length = input.size(dim) if input.ndim else 1
    if not length:
        raise ValueError(f"median: dimension {dim} is empty in a tensor of shape {input._shape}")
    middle = _ranks("median", input, dim, (length - 1) // 2, 1, False)
    nan = input.isnan()
    return _pick(
        input, dim, nan.byte().argmax(dim, True).where(nan.any(dim, True), middle), keepdim
    )


@public_op
@autocast_float32_on_cpu
def quantile(
    input: Tensor,
    q: Operand,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    """The `q`-quantiles along `dim`, or of all elements. A vector `q` adds a first dimension.

    `interpolation` says what a quantile between two elements is: `"linear"`, `"lower"`, `"higher"`,
    `"nearest"` or `"midpoint"`.
    """
    levels = as_tensor(q, float64, input.device)
    if levels.ndim > 1 or not ((levels >= 0) & (levels <= 1)).all() or input.numel() == 0:
        raise ValueError(
            "quantile: the input must not be empty, and `q` must be a number or a vector from 0 "
            f"to 1, but got shape {input._shape} and q={q}"
        )
    if dim is None or input.ndim == 0:
        rows = input.reshape(*[1] * (input.ndim if keepdim else 0), -1)
    else:
        dim = dim_index("quantile", dim, input.ndim)
        rows = input.unsqueeze(-1).transpose(dim, -1) if keepdim else input.movedim(dim, -1)
    ordered = sort(rows).values.movedim(-1, 0)
    rank = levels.flatten() * (ordered.size(0) - 1)
    below, above = rank.floor(), rank.ceil()
    ranks = {
        "linear": rank,
        "lower": below,
        "higher": above,
        "nearest": rank.round(),
        "midpoint": (below + above) / 2,
    }
    if interpolation not in ranks:
        raise ValueError(f"quantile: got interpolation {interpolation!r}; use one of {[*ranks]}")
    rank = ranks[interpolation]
    weight = rank.frac().to(input.dtype).reshape(-1, *[1] * (rows.ndim - 1))
    result = ordered[rank.floor().long()].lerp(ordered[rank.ceil().long()], weight)
    result = ordered[-1].where(ordered[-1].isnan(), result)
    return result if levels.ndim else result[0]


@public_op
def searchsorted(
    sorted_sequence: Tensor,
    input: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """For each value, the index at which inserting it would keep a sequence sorted.

    Args:
        sorted_sequence: a rising vector, or one such row for each row of `input`.
        input: the values to look for.
        out_int32: whether the result is int32 instead of int64.
        right: whether a value goes after its equals, instead of before them.
        side: `"right"` is another way to say `right=True`, and `"left"` changes nothing.
        sorter: the indices that sort the sequence, if it is not sorted.
    """
    if sorter is not None:
        if sorter._shape != sorted_sequence._shape:
            raise ValueError(
                f"searchsorted: the sequence has shape {sorted_sequence._shape}, "
                f"but `sorter` {sorter._shape}"
            )
        sorted_sequence = _native.gather(sorted_sequence, -1, sorter)
    if side not in (None, "left", "right"):
        raise ValueError(f"searchsorted: got side {side!r}; use 'left' or 'right'")
    edges, after = sorted_sequence.detach(), right or side == "right"
    if not isinstance(input, _native.TensorBase):
        input = as_tensor(input, _native.result_type(edges, input), edges.device)
    if edges.ndim == 0 or (edges.ndim > 1 and edges._shape[:-1] != input._shape[:-1]):
        raise ValueError(
            "searchsorted: the sequence must be a vector, or have a row for each row of the "
            f"values, but it has shape {edges._shape} and the values have {input._shape}"
        )
    values = input.detach().flatten() if edges.ndim == 1 else input.detach()
    length = edges._shape[-1]
    # A binary search on all values at once: `passed` gains one bit a round.
    passed = zeros(values._shape, dtype=int64, device=edges.device)
    for bit in reversed(range(length.bit_length())):
        trial = (passed + 2**bit).clamp_max(length)
        edge = _native.gather(edges, -1, trial - 1)
        passed = passed.where(edge > values if after else edge >= values, trial)
    return passed.reshape(input._shape).to(_native.int32 if out_int32 else int64)


@public_op
def bucketize(
    input: Operand, boundaries: Tensor, *, out_int32: bool = False, right: bool = False
) -> Tensor:
    """For each value, the index of its bucket between the sorted `boundaries`.

    The other arguments are those of `searchsorted`.
    """
    require_ndim("bucketize", 1, boundaries)
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


@public_op
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each integer from 0 on occurs in a vector, or the sum of its `weights`.

    The result has at least `minlength` entries.
    """
    require_ndim("bincount", 1, input)
    if input.dtype.is_floating_point:
        raise TypeError(f"bincount: takes integers, but got {input.dtype}")
    if minlength < 0 or (input < 0).any():
        raise ValueError("bincount: neither the values nor `minlength` may be negative")
    if weights is not None and weights._shape != input._shape:
        raise ValueError(
            f"bincount: needs one weight for each value, but the values have shape {input._shape} "
            f"and the weights have {weights._shape}"
        )
    if weights is not None and not weights.dtype.is_floating_point:
        weights = weights.double()
    needed = int(input.max()) + 1 if input.numel() else 0
    dtype = int64 if weights is None else weights.dtype
    counts = zeros(needed if needed > minlength else minlength, dtype=dtype, device=input.device)
    return _native.scatter(counts, 0, input.long(), 1 if weights is None else weights, True)


@public_op
@computed_in_float32
def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Counts the elements in `bins` equal bins from `min` to `max`.

    If the two are equal, as by default, the bins span the range of the elements.
    """
    values = input.detach().flatten()
    if min == max and values.numel():
        min, max = values.min().item(), values.max().item()
    if min == max:
        min, max = min - 1, max + 1
    if bins < 1 or not -math.inf < min < max < math.inf:
        raise ValueError(f"histc: cannot make {bins} bins from {min} to {max}")
    inside = values[(values >= min) & (values <= max)]
    positions = ((inside - min) * bins / (max - min)).long().clamp_max(bins - 1)
    return bincount(positions, minlength=bins).to(input.dtype)


@public_op
def isin(elements: Tensor, test_elements: Operand, *, invert: bool = False) -> Tensor:
    """Where `elements` occur among `test_elements`, or with `invert` where they do not."""
    candidates = as_tensor(test_elements, device=elements.device)
    known = sort(candidates[~candidates.isnan()]).values
    if known.numel() == 0:
        return elements.new_full(elements._shape, invert, dtype=bool)
    nearest = known[searchsorted(known, elements).clamp_max(len(known) - 1)]
    return nearest != elements if invert else nearest == elements


@public_op
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct values of a tensor, in rising order.

    Args:
        sorted: has no effect.
        return_inverse: also returns, for each element of the input, its index among those values.
        return_counts: also returns how often each value occurs.
        dim: is not supported, and must be None.
    """
    if dim is not None:
        raise NotImplementedError("unique: `dim` is not supported; use numpy.unique with `axis`")
    ordered, order = sort(input.detach().flatten())
    is_new = (ordered != ordered.roll(1)) | (arange(len(order), device=input.device) == 0)
    groups = is_new.cumsum(0) - 1
    results = [ordered[is_new]]
    if return_inverse:
        results.append(_native.scatter(groups, 0, order, groups, False).reshape(input._shape))
    if return_counts:
        results.append(bincount(groups))
    return tuple(results) if len(results) > 1 else results[0]
