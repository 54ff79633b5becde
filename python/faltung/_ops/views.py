"""Views, which show a tensor's memory in another shape or order."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from faltung import _native
from faltung._core.sizes import as_index, is_traced, maximum, minimum, pin, present
from faltung._core.types import Size
from faltung._ops.arguments import dim_index, dim_indices, int_list, public_op, require_room

if TYPE_CHECKING:
    from faltung._core.tensor import Tensor
    from faltung._core.types import Dims

__all__ = [
    "as_strided",
    "atleast_1d",
    "atleast_2d",
    "broadcast_shapes",
    "broadcast_tensors",
    "broadcast_to",
    "chunk",
    "diagonal",
    "flatten",
    "meshgrid",
    "moveaxis",
    "movedim",
    "narrow",
    "permute",
    "ravel",
    "reshape",
    "select",
    "split",
    "squeeze",
    "swapaxes",
    "t",
    "tensor_split",
    "transpose",
    "unbind",
    "unflatten",
    "unsqueeze",
]

# At the least: the core's handle and Python's object.
_BYTES_OF_A_VIEW = 256


def view(input: Tensor, *sizes: Dims, size: Sequence[int] | None = None) -> Tensor:
    """The same elements in the shape `sizes` or `size`, in which one size may be -1.

    Where the library's choice of layout rules a view out, the result is a copy.
    """
    if sizes and isinstance(sizes[0], _native.dtype):
        raise NotImplementedError("view: cannot reinterpret the dtype; use .numpy().view(dtype)")
    return _native.view(input, int_list(sizes, size))


@public_op
def reshape(input: Tensor, *sizes: Dims, shape: Sequence[int] | None = None) -> Tensor:
    """The same elements in another shape: a view if possible, and otherwise a copy.

    The shape is `sizes`, one by one or as a sequence, or else the keyword `shape`. One size may be
    -1, and then takes up what is left.

    Examples:
        >>> ft.zeros(2, 3, 4).reshape(2, -1).shape
        faltung.Size([2, 12])
    """
    return _native.reshape(input, int_list(sizes, shape))


@public_op
def view_as(input: Tensor, other: Tensor) -> Tensor:
    """`view` with the shape of `other`."""
    return _native.view(input, other._shape)


@public_op
def reshape_as(input: Tensor, other: Tensor) -> Tensor:
    """`reshape` to the shape of `other`."""
    return _native.reshape(input, other._shape)


@public_op
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merges the dimensions from `start_dim` to `end_dim` into one."""
    return _native.flatten(input, start_dim, end_dim)


def ravel(input: Tensor) -> Tensor:
    """All elements as one contiguous vector."""
    return _native.contiguous(_native.flatten(input, 0, -1), False)


@public_op
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Splits `dim` into dimensions of these `sizes`, one of which may be -1."""
    dim, shape = dim_index("unflatten", dim, input.ndim), input._shape
    # A stand-in for that dimension checks the sizes, even if the tensor is empty.
    _native.reshape(
        _native.expand(_native.empty((), input.dtype, None), shape[dim : dim + 1]), sizes
    )
    parts = [shape[dim] // -math.prod(sizes) if present(n) == -1 else n for n in sizes]
    return _native.reshape(input, (*shape[:dim], *parts, *shape[dim + 1 :]))


@public_op
def squeeze(input: Tensor, *dims: Dims, dim: Dims | None = None) -> Tensor:
    """Drops the dimensions of size 1: all of them, or only those among `dims` or `dim`."""
    chosen = dims if dim is None else (*dims, dim)
    return _native.squeeze(input, int_list(chosen) if chosen else None)


@public_op
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """Inserts a dimension of size 1 at `dim`."""
    return _native.unsqueeze(input, dim)


def _reshaped_in_place(op: str, input: Tensor, result: Tensor) -> Tensor:
    if input.requires_grad and not input.is_leaf:
        raise NotImplementedError(
            f"{op}_: the tensor is the result of an op that recorded its gradient, so its shape "
            f"cannot change in place; use x = x.{op}(...)"
        )
    if input.requires_grad and _native.is_grad_enabled():
        raise RuntimeError(f"{op}_: cannot change a leaf that requires a gradient in place")
    input._set_data(_native.detach(result))
    return input


def squeeze_(input: Tensor, dim: Dims | None = None) -> Tensor:
    """`squeeze` in place, for a tensor without history."""
    return _reshaped_in_place("squeeze", input, squeeze(input, dim=dim))


def unsqueeze_(input: Tensor, dim: int) -> Tensor:
    """`unsqueeze` in place, for a tensor without history."""
    return _reshaped_in_place("unsqueeze", input, _native.unsqueeze(input, dim))


def transpose_(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """`transpose` in place, for a tensor without history."""
    return _reshaped_in_place("transpose", input, _native.transpose(input, dim0, dim1))


def t_(input: Tensor) -> Tensor:
    """`t` in place, for a tensor without history."""
    return _reshaped_in_place("t", input, t(input))


@public_op
def atleast_1d(input: Tensor) -> Tensor:
    """The tensor, with a dimension added if it has none."""
    return input if input.ndim else _native.unsqueeze(input, 0)


@public_op
def atleast_2d(input: Tensor) -> Tensor:
    """The tensor, with leading dimensions added until it has two."""
    return input if input.ndim > 1 else _native.unsqueeze(atleast_1d(input), 0)


@public_op
def permute(input: Tensor, *order: Dims, dims: Sequence[int] | None = None) -> Tensor:
    """A view with the dimensions in the given `order`, which may also be given as `dims`.

    Examples:
        >>> ft.zeros(8, 32, 24, 3).permute(0, 3, 1, 2).shape
        faltung.Size([8, 3, 32, 24])
    """
    return _native.permute(input, int_list(order, dims))


@public_op
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """A view with the dimensions `dim0` and `dim1` swapped."""
    return _native.transpose(input, dim0, dim1)


@public_op
def t(input: Tensor) -> Tensor:
    """The transpose of a matrix. Vectors and scalars stay as they are."""
    if input.ndim > 2:
        raise ValueError(f"t: takes at most 2 dimensions, but got {input._shape}; use transpose")
    return _native.permute(input, tuple(reversed(range(input.ndim))))


@public_op
def movedim(input: Tensor, source: Dims, destination: Dims) -> Tensor:
    """Moves the dimensions `source` to the positions `destination`. The others keep their order."""
    sources = dim_indices("movedim", source, input.ndim)
    places = dim_indices("movedim", destination, input.ndim)
    if len(sources) != len(places):
        raise ValueError(f"movedim: {source} and {destination} must have the same length")
    moved = dict(zip(places, sources, strict=True))
    others = (dim for dim in range(input.ndim) if dim not in sources)
    order = [moved[place] if place in moved else next(others) for place in range(input.ndim)]
    return _native.permute(input, order)


def expand(input: Tensor, *sizes: Dims, size: Sequence[int] | None = None) -> Tensor:
    """A view that repeats dimensions of size 1, to the shape `sizes` or `size`.

    A size of -1 keeps that dimension as it is.
    """
    return _native.expand(input, int_list(sizes, size))


@public_op
def expand_as(input: Tensor, other: Tensor) -> Tensor:
    """`expand` to the shape of `other`."""
    return _native.expand(input, other._shape)


@public_op
def broadcast_to(input: Tensor, size: Sequence[int]) -> Tensor:
    """`expand` to the shape `size`."""
    return _native.expand(input, size)


def broadcast_shapes(*shapes: Dims) -> Size:
    """The shape that tensors of these shapes broadcast to."""
    result = []
    for sizes in itertools.zip_longest(*(int_list((s,))[::-1] for s in shapes), fillvalue=1):
        others = [size for size in sizes if is_traced(size) or size != 1] or [1]
        common = others[0]
        # Without a branch on which is 1, so that a recorded graph holds for either.
        for size in others[1:]:
            if (common - 1) * (size - 1) * (common - size):
                raise ValueError(f"the shapes {', '.join(map(str, shapes))} do not broadcast")
            if is_traced(common):
                either = maximum(common, size) * minimum(minimum(common, size), 1)
                common = either if is_traced(size) else size
        result.append(common)
    return Size(reversed(result))


@public_op
def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The tensors, expanded to their common shape."""
    shape = broadcast_shapes(*(tensor._shape for tensor in tensors))
    return tuple(_native.expand(tensor, shape) for tensor in tensors)


@public_op
def meshgrid(*tensors: Tensor | Sequence[Tensor], indexing: str = "ij") -> tuple[Tensor, ...]:
    """A grid of coordinates for each of the vectors `tensors`.

    Each grid has an axis for each vector. With `indexing="xy"` the first two axes are swapped.
    """
    if indexing not in ("ij", "xy"):
        raise ValueError(f"meshgrid: got indexing {indexing!r}; use 'ij' or 'xy'")
    vectors = [v for item in tensors for v in (item if isinstance(item, Sequence) else [item])]
    if any(vector.ndim > 1 for vector in vectors):
        raise ValueError(f"meshgrid: takes vectors, but got {[v._shape for v in vectors]}")
    grids = broadcast_tensors(
        *(v.reshape(v.numel(), *[1] * (len(vectors) - 1 - i)) for i, v in enumerate(vectors))
    )
    swap = indexing == "xy" and len(grids) > 1
    return tuple(_native.transpose(grid, 0, 1) for grid in grids) if swap else grids


@public_op
def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    """`length` slices along `dim`, from `start` on."""
    return _native.narrow(input, dim, start, length, 1)


@public_op
def select(input: Tensor, dim: int, index: int) -> Tensor:
    """The slice at `index` along `dim`, without that dimension."""
    return _native.select(input, dim, index)


def _length(op: str, input: Tensor, dim: int) -> int:
    if input.ndim == 0:
        raise ValueError(f"{op}: the tensor needs at least one dimension, but is a scalar")
    return input._shape[dim_index(op, dim, input.ndim)]


def _pieces(op: str, count: int) -> int:
    """The number of results, which a graph cannot vary."""
    plain: int = pin(count, "gives a number of pieces that depends on a size")
    require_room(op, plain, "pieces", _BYTES_OF_A_VIEW)
    return plain


@public_op
def split(input: Tensor, split_size_or_sections: Dims, dim: int = 0) -> tuple[Tensor, ...]:
    """Cuts `dim` into views, whose sizes `split_size_or_sections` lists.

    One number is the size of every piece, except that the last may be shorter.
    """
    if isinstance(split_size_or_sections, Sequence):
        return tuple(_native.split(input, split_size_or_sections, dim))
    size, length = as_index(split_size_or_sections), _length("split", input, dim)
    if size < 0 or (size == 0 and length > 0):
        raise ValueError(f"split: got the size {size}, but it must be positive")
    return _cut("split", input, dim, length, size)


def _cut(op: str, input: Tensor, dim: int, length: int, size: int) -> tuple[Tensor, ...]:
    full = max(_pieces(op, -(-length // maximum(size, 1))) - 1, 0)
    return tuple(_native.split(input, [size] * full + [length - size * full], dim))


@public_op
def split_method(input: Tensor, split_size: Dims, dim: int = 0) -> tuple[Tensor, ...]:
    """`faltung.split`, whose list of sizes or single size is called `split_size` here."""
    return split(input, split_size, dim)


@public_op
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Cuts `dim` into at most `chunks` pieces of equal size, but for a shorter last one."""
    if chunks < 1:
        raise ValueError(f"chunk: got {chunks} chunks, but there must be at least one")
    length = _length("chunk", input, dim)
    if present(length):
        return _cut("chunk", input, dim, length, -(-length // as_index(chunks)))
    return split(input, [0] * _pieces("chunk", chunks), dim)


@public_op
def tensor_split(
    input: Tensor, indices_or_sections: Dims | Tensor, dim: int = 0
) -> tuple[Tensor, ...]:
    """Cuts `dim` at the indices that `indices_or_sections` lists.

    One number asks for exactly that many pieces of nearly equal size.
    """
    length = _length("tensor_split", input, dim)
    given: Any = indices_or_sections
    cuts = given.tolist() if isinstance(indices_or_sections, _native.TensorBase) else given
    if isinstance(cuts, Sequence):
        edges = itertools.pairwise([0, *cuts, length])
        return tuple(_native.slice(input, dim, start, stop, 1) for start, stop in edges)
    if cuts < 1:
        raise ValueError(f"tensor_split: got {cuts} sections; needs at least one")
    count = _pieces("tensor_split", cuts)
    return split(input, [(length + count - 1 - i) // count for i in range(count)], dim)


@public_op
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """All slices along `dim`, without that dimension."""
    length = _pieces("unbind", _length("unbind", input, dim))
    if input.requires_grad and length:
        # One split has one gradient to assemble, where each select would fill a whole tensor.
        return tuple(_native.squeeze(x, (dim,)) for x in _native.split(input, [1] * length, dim))
    return tuple(_native.select(input, dim, index) for index in range(length))


def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """Windows of `size` elements, one every `step` along `dimension`, in a new last dimension."""
    return _native.unfold(input, dimension, size, step)


@public_op
def as_strided(
    input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    """A view of the tensor's storage with the shape `size` and any `stride`.

    It starts at `storage_offset`, by default where the tensor does. Both are counted in elements.
    """
    return _native.as_strided_as_told(input, size, stride, storage_offset)


@public_op
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A view of the diagonal of `dim1` and `dim2`, as a new last dimension.

    `offset` is 0 for the main diagonal, and counts upwards from there.
    """
    moved = movedim(input, dim_indices("diagonal", (dim1, dim2), input.ndim), (-2, -1))
    return _native.diagonal(moved[..., maximum(-offset, 0) :, maximum(offset, 0) :], -2, -1)


moveaxis = movedim
swapaxes = transpose
