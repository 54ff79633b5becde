"""Distances between all rows of two matrices."""

from __future__ import annotations

from typing import TYPE_CHECKING

from faltung import _native
from faltung._core.grad_mode import enable_grad
from faltung._core.precision import autocast_float32
from faltung._core.sizes import is_traced
from faltung._core.types import float32
from faltung._ops.arguments import public_op

if TYPE_CHECKING:
    from faltung._core.tensor import Tensor

__all__ = ["cdist"]

# For each `compute_mode`, the most rows for which Euclidean distances come from differences.
_FEW_ROWS = {
    "use_mm_for_euclid_dist_if_necessary": 25,
    "use_mm_for_euclid_dist": -1,
    "donot_use_mm_for_euclid_dist": None,
}
_DIFFERENCES_AT_ONCE = 2**20
# Takes a product's rounding error off the squared lengths, so that equal rows are 0 apart.
_JUST_UNDER_ONE = 1 - 2**-48


@public_op
@autocast_float32
def cdist(
    x1: Tensor,
    x2: Tensor,
    p: float = 2.0,
    compute_mode: str = "use_mm_for_euclid_dist_if_necessary",
) -> Tensor:
    """The `p`-norm distance from each row of `x1` to each row of `x2`.

    With over 25 float32 rows, Euclidean distances come from one product in float64. The
    `compute_mode` `"use_mm_for_euclid_dist"` does so for any number of rows, and
    `"donot_use_mm_for_euclid_dist"` never does.
    """
    if min(x1.ndim, x2.ndim) < 2 or x1._shape[-1] != x2._shape[-1]:
        raise ValueError(
            "cdist: needs two matrices, or batches of them, with the same last size, but got the "
            f"shapes {x1._shape} and {x2._shape}"
        )
    if compute_mode not in _FEW_ROWS:
        raise ValueError(f"cdist: compute_mode is {compute_mode!r}, not one of {[*_FEW_ROWS]}")
    few, counts = _FEW_ROWS[compute_mode], (x1._shape[-2], x2._shape[-2])
    is_euclidean = p == 2 and few is not None and x1.dtype is x2.dtype is float32
    if is_euclidean and any(is_traced(count) or count > (few or 0) for count in counts):
        return _by_product(x1.double(), x2.double())
    if is_traced(x1.numel()) or is_traced(x2.numel()):
        return _by_differences(x1, x2, p)
    # All differences at once would be as many times larger than the result as a row is long.
    rows, others = max(1, _DIFFERENCES_AT_ONCE // max(1, x2.numel())), x2.clone()
    return _native.cat([_forgetting(part.clone(), others, p) for part in x1.split(rows, -2)], -2)


def _by_product(a: Tensor, b: Tensor) -> Tensor:
    a_squares, b_squares = (x.square().sum(-1, keepdim=True) * _JUST_UNDER_ONE for x in (a, b))
    left = _native.cat([a * -2, a_squares, a.new_ones(a_squares._shape)], -1)
    right = _native.cat([b, b.new_ones(b_squares._shape), b_squares], -1)
    return _native.matmul(left, right.transpose(-1, -2)).float().relu_().sqrt()


def _by_differences(a: Tensor, b: Tensor, p: float) -> Tensor:
    return (a.unsqueeze(-2) - b.unsqueeze(-3)).norm(p, -1)


def _forgetting(a: Tensor, b: Tensor, p: float) -> Tensor:
    """`_by_differences` of two tensors that nobody else has. Its gradient takes them again."""
    if p == 0 or not (_native.is_grad_enabled() and (a.requires_grad or b.requires_grad)):
        return _by_differences(a, b, p)

    def rule(grads: list[Tensor | None], needed: list[bool]) -> list[Tensor | None]:
        twice, wanted = _native.is_grad_enabled(), [x for x in (a, b) if x.requires_grad]
        with enable_grad():
            found = iter(_native.grad([_by_differences(a, b, p)], grads, wanted, twice, twice))
        return [next(found) if x.requires_grad else None for x in (a, b)]

    distances = _by_differences(a.detach(), b.detach(), p)
    return _native.record_function("cdist", [a, b], [distances], rule)[0]
