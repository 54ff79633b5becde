"""Reading and writing elements by masks and by tensors of indices."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, overload

from faltung import _native
from faltung._core.precision import autocast_promote
from faltung._core.types import bool_, uint8
from faltung._ops.arguments import dim_index, public_op
from faltung._ops.views import broadcast_shapes, broadcast_tensors

if TYPE_CHECKING:
    from faltung._core.tensor import Tensor
    from faltung._core.types import Number, Operand

__all__ = [
    "argwhere",
    "gather",
    "index_add",
    "index_copy",
    "index_fill",
    "index_select",
    "masked_fill",
    "masked_select",
    "nonzero",
    "scatter",
    "scatter_add",
    "take",
    "take_along_dim",
    "where",
]

_where = _native.Pointwise("where")


def _require_mask(op: str, mask: Tensor) -> Tensor:
    if not isinstance(mask, _native.TensorBase) or mask.dtype not in (bool_, uint8):
        got = mask.dtype if isinstance(mask, _native.TensorBase) else type(mask).__name__
        raise TypeError(f"{op}: the mask must be a tensor of bools, but got {got}")
    return _native.to(mask, bool_, mask.device)


@overload
def where(condition: Tensor) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Tensor, input: Operand, other: Operand) -> Tensor: ...
@public_op
def where(
    condition: Tensor, input: Operand | None = None, other: Operand | None = None
) -> Tensor | tuple[Tensor, ...]:
    """`input` where `condition` holds and `other` elsewhere. Alone, the indices where it holds."""
    if input is None and other is None:
        return nonzero(condition, as_tuple=True)
    if input is None or other is None:
        raise TypeError("where: takes both `input` and `other`, or neither")
    return _where(_require_mask("where", condition), input, other)


def where_else(input: Tensor, condition: Tensor, other: Operand) -> Tensor:
    """This tensor where `condition` holds, and `other` elsewhere."""
    return where(condition, input, other)


@public_op
def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """A copy with `value` wherever `mask` is true."""
    if isinstance(value, _native.TensorBase):
        if value.ndim:
            raise ValueError(f"masked_fill: takes one value, but got {value._shape}; use where")
        value = _native.to(value, input.dtype, input.device)
    elif not input.dtype.is_floating_point:
        value = _native.full((), value, input.dtype, input.device)
    return _where(_require_mask("masked_fill", mask), value, input)


@public_op
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """The elements where `mask` is true, as a vector."""
    input, mask = broadcast_tensors(input, _require_mask("masked_select", mask))
    return _native.index_select(input.flatten(), 0, _native.flat_nonzero(mask))


@overload
def nonzero(input: Tensor, *, as_tuple: Literal[False] = False) -> Tensor: ...
@overload
def nonzero(input: Tensor, *, as_tuple: Literal[True]) -> tuple[Tensor, ...]: ...
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Tensor | tuple[Tensor, ...]:
    """The indices of the nonzero elements: one row each, or `as_tuple` a vector per dimension."""
    indices = [_native.flat_nonzero(input)]
    for size in reversed(input._shape[1:]):
        outer = indices[0] // (size or 1)
        indices[:1] = outer, indices[0].sub(outer, alpha=size)
    if as_tuple:
        return tuple(indices)
    return _native.cat([index.unsqueeze(1) for index in indices], 1)[:, : input.ndim]


def argwhere(input: Tensor) -> Tensor:
    """The indices of the nonzero elements, one row each."""
    return nonzero(input)


@public_op
def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """Picks along `dim`: for `dim=1`, `out[i][j] = input[i][index[i][j]]`."""
    return _native.gather(input, dim, index)


@public_op
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """Picks `indices` along `dim` like `gather`, but the other dimensions broadcast.

    Without `dim`, both tensors are flattened.
    """
    if dim is None:
        return _native.gather(input.flatten(), 0, indices.flatten())
    if input.ndim != indices.ndim:
        raise ValueError(
            "take_along_dim: the input and the indices need the same number of dimensions, but "
            f"have the shapes {input._shape} and {indices._shape}"
        )
    dim = dim_index("take_along_dim", dim, input.ndim)
    shape = broadcast_shapes(*(_resized(x._shape, dim, 1) for x in (input, indices)))
    input, indices = (x.expand(_resized(shape, dim, -1)) for x in (input, indices))
    return _native.gather(input, dim, indices)


def _resized(shape: tuple[int, ...], dim: int, size: int) -> list[int]:
    return [size if d == dim else old for d, old in enumerate(shape)]


@public_op
def take(input: Tensor, index: Tensor) -> Tensor:
    """The elements at the positions `index` of the flattened tensor."""
    picked = input.flatten()[index]
    return picked if picked.ndim else picked.clone()  # A single position gives a view.


@public_op
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The slices along `dim` at the positions in the vector `index`."""
    return _native.index_select(input, dim, index if index.ndim else index.reshape(1))


def _source_and_sum(
    src: Operand | None, value: Number | None, reduce: str | None
) -> tuple[Operand, bool]:
    source = value if src is None else src
    if source is None:
        raise TypeError("scatter: needs `src` or `value`")
    if reduce not in (None, "add"):
        raise NotImplementedError(f"scatter: the only reduction is 'add', but got {reduce!r}")
    return source, reduce == "add"


def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Operand | None = None,
    *,
    value: Number | None = None,
    reduce: str | None = None,
) -> Tensor:
    """A copy with `src` written along `dim`: for `dim=1`, `out[i][index[i][j]] = src[i][j]`.

    A number to write everywhere may be given as `src` or as `value`. With `reduce="add"` the values
    are added, also where indices repeat.
    """
    return _native.scatter(input, dim, index, *_source_and_sum(src, value, reduce))


def scatter_(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Operand | None = None,
    *,
    value: Number | None = None,
    reduce: str | None = None,
) -> Tensor:
    """`scatter` in place."""
    _native.scatter_(input, dim, index, *_source_and_sum(src, value, reduce))
    return input


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """A copy with `src` added at `index` along `dim`.

    Like `scatter`, but repeated indices add up.
    """
    input, src = autocast_promote(input, src)
    return _native.scatter(input, dim, index, src, True)


def scatter_add_(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`scatter_add` in place."""
    return scatter_(input, dim, index, _stored_like(input, src), reduce="add")


def _stored_like(input: Tensor, source: Tensor) -> Tensor:
    """`source` in the dtype of `input`, if autocast lets the two meet."""
    wide, source = autocast_promote(input, source)
    return source.to(input.dtype) if wide is not input else source


def _slices(op: str, input: Tensor, dim: int, index: Tensor, source: Operand) -> Tensor:
    """The index with which `scatter` writes whole slices."""
    dim = dim_index(op, dim, input.ndim)
    shape = _resized(input._shape, dim, index.numel())
    if index.ndim > 1 or (isinstance(source, _native.TensorBase) and [*source._shape] != shape):
        raise ValueError(f"{op}: takes a vector of indices and a source of shape {tuple(shape)}")
    return index.reshape(_resized((1,) * input.ndim, dim, index.numel())).expand(shape)


@public_op
def index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Number = 1
) -> Tensor:
    """A copy with `alpha` times the slices of `source` added at `index` along `dim`."""
    spread = _slices("index_add", input, dim, index, source)
    return _native.scatter(input, dim, spread, source if alpha == 1 else source * alpha, True)


@public_op
def index_add_(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Number = 1
) -> Tensor:
    """`index_add` in place."""
    spread = _slices("index_add_", input, dim, index, source)
    return scatter_(input, dim, spread, source if alpha == 1 else source * alpha, reduce="add")


@public_op
def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """A copy with the slices of `source` at `index` along `dim`."""
    input, source = autocast_promote(input, source)
    return scatter(input, dim, _slices("index_copy", input, dim, index, source), source)


@public_op
def index_copy_(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """`index_copy` in place."""
    spread = _slices("index_copy_", input, dim, index, source)
    return scatter_(input, dim, spread, _stored_like(input, source))


@public_op
def index_fill(input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    """A copy with the slices at `index` along `dim` set to `value`."""
    return index_fill_(input.clone(), dim, index, value)


@public_op
def index_fill_(input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    """`index_fill` in place."""
    input.movedim(dim, 0)[index.flatten()] = value
    return input
