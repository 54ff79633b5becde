"""Ops that copy elements into a new arrangement."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from faltung import _native
from faltung._core.sizes import as_index, is_traced, maximum
from faltung._core.types import bool_
from faltung._ops.arguments import (
    dim_index,
    dim_indices,
    int_list,
    public_op,
    require_ndim,
    require_room,
)
from faltung._ops.factories import arange
from faltung._ops.interop import as_tensor
from faltung._ops.ordering import searchsorted
from faltung._ops.views import atleast_1d, atleast_2d, meshgrid

if TYPE_CHECKING:
    from faltung._core.tensor import Tensor
    from faltung._core.types import Dims

__all__ = [
    "cartesian_prod",
    "cat",
    "combinations",
    "concat",
    "concatenate",
    "diag",
    "diag_embed",
    "diff",
    "flip",
    "fliplr",
    "flipud",
    "hstack",
    "repeat_interleave",
    "roll",
    "rot90",
    "stack",
    "tile",
    "tril",
    "triu",
    "vstack",
]


def _require_sequence(op: str, tensors: object) -> None:
    if not isinstance(tensors, (list, tuple)):
        raise TypeError(f"{op}: takes a list or tuple of tensors, but got {type(tensors).__name__}")


@public_op
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins `tensors` along the existing dimension `dim`. Their other sizes must agree.

    A tensor of shape `(0,)` fits anywhere.

    Examples:
        >>> ft.cat([ft.zeros(2, 3), ft.ones(2, 5)], dim=1).shape
        faltung.Size([2, 8])
    """
    _require_sequence("cat", tensors)
    return _native.cat(tensors, dim)


@public_op
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins `tensors` of one shape along a new dimension at `dim`.

    Examples:
        >>> ft.stack([ft.zeros(3), ft.ones(3)]).shape
        faltung.Size([2, 3])
    """
    _require_sequence("stack", tensors)
    return _native.stack(tensors, dim)


@public_op
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Joins vectors end to end, and other tensors along dimension 1."""
    parts = [atleast_1d(tensor) for tensor in tensors]
    return cat(parts, 1 if parts and parts[0].ndim > 1 else 0)


@public_op
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Joins tensors along dimension 0, with vectors as rows."""
    return cat([atleast_2d(tensor) for tensor in tensors])


@public_op
def cartesian_prod(*tensors: Tensor) -> Tensor:
    """A row for each way to take one element from each vector. One vector stays as it is."""
    require_ndim("cartesian_prod", 1, *tensors)
    if len({tensor.dtype for tensor in tensors}) != 1:
        dtypes = [tensor.dtype for tensor in tensors]
        raise TypeError(f"cartesian_prod: takes vectors of one dtype, but got {dtypes}")
    return tensors[0] if len(tensors) == 1 else stack(meshgrid(*tensors), -1).flatten(0, -2)


@public_op
def combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    """A row for each way to choose `r` elements of a vector, in the order of `itertools`.

    `with_replacement` lets an element be chosen more than once.
    """
    require_ndim("combinations", 1, input)
    if (r := operator.index(r)) < 0:
        raise ValueError(f"combinations: cannot choose {r} elements")
    if r == 0:
        return input.new_empty(0)
    length = len(input)
    count = math.comb(length + r - 1 if with_replacement else length, r)
    require_room("combinations", count, "rows", 8 * r)
    if not count:
        return input[:0].unsqueeze(1).expand(0, r).clone()
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    places = np.fromiter(
        itertools.chain.from_iterable(choose(range(length), r)), np.int64, count * r
    )
    return input.index_select(0, as_tensor(places, device=input.device)).reshape(count, r)


def _reshaped_copy(input: Tensor, shape: Sequence[int]) -> Tensor:
    dense = _native.contiguous(input, False)
    return _native.reshape(_native.clone(input) if dense is input else dense, shape)


def repeat(input: Tensor, *sizes: Dims, repeats: Sequence[int] | None = None) -> Tensor:
    """Copies the whole tensor along each dimension, as often as `sizes` or `repeats` says."""
    counts = int_list(sizes, repeats)
    if len(counts) < input.ndim or any(count < 0 for count in counts):
        raise ValueError(
            f"repeat: shape {input._shape} needs {input.ndim} or more counts, "
            f"none negative, but got {tuple(counts)}"
        )
    shape = (1,) * (len(counts) - input.ndim) + input._shape
    pairs = list(zip(counts, shape, strict=True))
    # Counts of 1 get no dimension. Sizes of 1 do, so that a recorded graph holds for other sizes.
    spread = [
        pair for n, size in pairs for pair in [(1, n)] * (is_traced(n) or n != 1) + [(size, size)]
    ]
    copies = input.reshape([old for old, _ in spread]).expand([new for _, new in spread])
    return _reshaped_copy(copies, [math.prod(pair) for pair in pairs])


@public_op
def tile(input: Tensor, *sizes: Dims, dims: Sequence[int] | None = None) -> Tensor:
    """Copies the whole tensor along its last dimensions, as often as `sizes` or `dims` says."""
    counts = int_list(sizes, dims)
    return repeat(input, (*[1] * (input.ndim - len(counts)), *counts))


@public_op
def repeat_interleave(input: Tensor, repeats: Tensor | int, dim: int | None = None) -> Tensor:
    """Repeats each slice along `dim`, or without one each element, `repeats` times.

    `repeats` is one count for all, or a vector with a count for each.
    """
    if dim is None or input.ndim == 0:
        input, dim = input.flatten(), 0
    dim, shape = dim_index("repeat_interleave", dim, input.ndim), input._shape
    if isinstance(repeats, _native.TensorBase) and repeats.numel() != 1:
        if repeats._shape != (shape[dim],) or (repeats < 0).any():
            raise ValueError(
                f"repeat_interleave: needs {shape[dim]} counts, none negative, but got {repeats}"
            )
        positions = arange(repeats.sum(), device=input.device)
        return input.index_select(dim, searchsorted(repeats.cumsum(0), positions, right=True))
    if repeats < 0:
        raise ValueError(f"repeat_interleave: got the count {repeats}, which is negative")
    before, after, count = shape[:dim], shape[dim + 1 :], as_index(repeats)
    copies = input.unsqueeze(dim + 1).expand(*before, shape[dim], count, *after)
    return _reshaped_copy(copies, (*before, shape[dim] * count, *after))


@public_op
def flip(input: Tensor, *axes: Dims, dims: Dims | None = None) -> Tensor:
    """A copy with the order reversed along `axes`, which may also be given as `dims`."""
    result = input
    for dim in dim_indices("flip", int_list(axes) if dims is None else dims, input.ndim):
        result = _native.flip(result, dim)
    return _native.clone(input) if result is input else result


def fliplr(input: Tensor) -> Tensor:
    """`flip` along dimension 1."""
    return flip(input, 1)


def flipud(input: Tensor) -> Tensor:
    """`flip` along dimension 0."""
    return flip(input, 0)


@public_op
def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    """Turns the plane of the two `dims` by `k` quarters, from the first towards the second."""
    if len(dims) != 2:
        raise ValueError(f"rot90: takes two dimensions, but got {dims}")
    first, second = dim_indices("rot90", dims, input.ndim)
    flipped = flip(input, [(), (second,), (first, second), (first,)][k % 4])
    return flipped.transpose(first, second) if k % 2 else flipped


@public_op
def roll(input: Tensor, shifts: Dims, dims: Dims | None = None) -> Tensor:
    """Moves elements by `shifts` along `dims`, wrapping round at the end.

    Without `dims` they move through the flattened tensor.
    """
    if dims is None:
        return roll(input.flatten(), shifts, 0).reshape(input._shape)
    amounts, axes = int_list((shifts,)), int_list((dims,))
    if len(amounts) != len(axes) or not axes:
        raise ValueError(f"roll: needs one shift per dimension, but got {shifts} and {dims}")
    for amount, dim in zip(amounts, axes, strict=True):
        length = input.size(dim)
        wrapped = amount % maximum(length, 1)
        input = _native.cat(_native.split(input, [length - wrapped, wrapped], dim)[::-1], dim)
    return input


@public_op
def diff(
    input: Tensor,
    n: int = 1,
    dim: int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    """The differences of neighbours along `dim`, taken `n` times.

    `prepend` and `append` are joined to the ends first.
    """
    if n < 0:
        raise ValueError(f"diff: got the order {n}, which is negative")
    parts = (prepend, input, append) if n else (input,)
    result = cat([part for part in parts if part is not None], dim)
    before = (slice(None),) * dim_index("diff", dim, result.ndim)
    if not is_traced(result.numel()) and not result.numel():
        return result[*before, n:]
    for _ in range(n if is_traced(length := result.size(dim)) else min(n, length)):
        later, earlier = result[*before, 1:], result[*before, :-1]
        result = later != earlier if result.dtype == bool_ else later - earlier
    return result


def _diagonal_numbers(op: str, input: Tensor) -> Tensor:
    """For each position of a matrix, how far it is above the main diagonal."""
    if input.ndim < 2:
        raise ValueError(f"{op}: takes matrices, but got shape {input._shape}")
    rows, columns = (arange(size, device=input.device) for size in input._shape[-2:])
    return columns - rows.unsqueeze(1)


@public_op
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """The matrices with zeros above `diagonal`, which counts upwards from the main one."""
    return input.masked_fill(_diagonal_numbers("tril", input) > diagonal, 0)


@public_op
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """The matrices with zeros below `diagonal`, which counts upwards from the main one."""
    return input.masked_fill(_diagonal_numbers("triu", input) < diagonal, 0)


@public_op
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """The diagonal of a matrix, or the matrix that has a vector as its diagonal.

    `diagonal` is 0 for the main diagonal, and counts upwards from there.
    """
    if input.ndim == 2:
        return input.diagonal(diagonal).clone()
    require_ndim("diag", 1, input)
    return diag_embed(input, diagonal)


@public_op
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Matrices in `dim1` and `dim2` that have the last dimension of `input` as a diagonal.

    `offset` is 0 for the main diagonal, and counts upwards from there.
    """
    size = input.size(-1) + abs(offset)
    result = input.new_zeros(*input._shape[:-1], size, size)
    result.diagonal(offset, -2, -1).copy_(input)
    return result.movedim((-2, -1), (dim1, dim2))


def fill_diagonal_(input: Tensor, fill_value: float) -> Tensor:
    """Sets the main diagonal of a matrix."""
    require_ndim("fill_diagonal_", 2, input)
    input.diagonal().fill_(fill_value)
    return input


concat = concatenate = cat
