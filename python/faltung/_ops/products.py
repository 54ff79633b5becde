"""Products of matrices and vectors, and Einstein summation."""

from __future__ import annotations

import math
import string
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from faltung import _native
from faltung._core.precision import autocast_downcast, autocast_float32_on_cpu, computed_in_float32
from faltung._core.sizes import truncated
from faltung._ops.arguments import dim_indices, public_op, require_ndim
from faltung._ops.views import broadcast_shapes

if TYPE_CHECKING:
    from faltung._core.tensor import Tensor
    from faltung._core.types import Number

__all__ = [
    "addmm",
    "baddbmm",
    "bmm",
    "dot",
    "einsum",
    "matmul",
    "mm",
    "mv",
    "outer",
    "tensordot",
    "trace",
]

# A letter, or for a dimension under `...` its distance from the end of those.
_Label: TypeAlias = str | int
_Term: TypeAlias = "tuple[Tensor, list[_Label]]"


@public_op
def matmul(input: Tensor, other: Tensor) -> Tensor:
    """The matrix product. Leading dimensions broadcast, and a vector is a row or a column."""
    return _native.matmul(input, other)


@public_op
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """The product of the matrices `input` and `mat2`."""
    require_ndim("mm", 2, input, mat2)
    return _native.matmul(input, mat2)


@public_op
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """The products of two equally long batches of matrices, `(N, I, K)` and `mat2` `(N, K, J)`."""
    require_ndim("bmm", 3, input, mat2)
    if input.size(0) != mat2.size(0):
        raise ValueError(f"bmm: the batches of {input._shape} and {mat2._shape} differ in length")
    return _native.matmul(input, mat2)


@public_op
def mv(input: Tensor, vec: Tensor) -> Tensor:
    """The product of the matrix `input` and the vector `vec`."""
    require_ndim("mv", 2, input)
    require_ndim("mv", 1, vec)
    return _native.matmul(input, vec)


@public_op
@computed_in_float32
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """The inner product of two vectors."""
    require_ndim("dot", 1, input, tensor)
    return _native.matmul(input, tensor)


@public_op
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """The matrix of all products of the elements of the vectors `input` and `vec2`."""
    require_ndim("outer", 1, input, vec2)
    return input.unsqueeze(1) * vec2


def _scaled_sum(input: Tensor, product: Tensor, beta: Number, alpha: Number) -> Tensor:
    base = autocast_downcast(input).expand(product._shape)
    if not product.dtype.is_floating_point:
        beta, alpha = truncated(beta), truncated(alpha)
    return product * alpha if beta == 0 else (base * beta).add(product, alpha=alpha)


@public_op
def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`beta * input + alpha * mm(mat1, mat2)`."""
    return _scaled_sum(input, mm(mat1, mat2), beta, alpha)


@public_op
def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`beta * input + alpha * bmm(batch1, batch2)`."""
    return _scaled_sum(input, bmm(batch1, batch2), beta, alpha)


@public_op
@autocast_float32_on_cpu
def trace(input: Tensor) -> Tensor:
    """The sum of a matrix's diagonal."""
    require_ndim("trace", 2, input)
    return input.diagonal().sum()


@public_op
def einsum(equation: str, *operands: Tensor | Sequence[Tensor]) -> Tensor:
    """Sums products of the elements of `operands` as `equation` says.

    The equation has a letter for each dimension, and sums over the letters that its result lacks.
    Operands are multiplied from left to right, each pair as one batched matrix product.

    Examples:
        >>> ft.einsum("nct,oc->not", ft.ones(2, 3, 5), ft.ones(4, 3)).shape
        faltung.Size([2, 4, 5])
    """
    if not isinstance(equation, str):
        raise NotImplementedError("einsum: the equation must be a string, not lists of indices")
    tensors = [x for item in operands for x in (item if isinstance(item, Sequence) else [item])]
    inputs, output = _parse(equation, tensors)
    terms = [_take_diagonals(*term) for term in zip(tensors, inputs, strict=True)]
    _check_sizes("einsum", terms)
    result, labels = terms[0]
    for position, term in enumerate(terms[1:], start=2):
        needed = {label for _, later in terms[position:] for label in later} | set(output)
        result, labels = _contract((result, labels), term, needed)
    result, labels = _sum_unless((result, labels), set(output))
    return result.permute([labels.index(label) for label in output])


@public_op
def tensordot(a: Tensor, b: Tensor, dims: int | Sequence[Sequence[int]] = 2) -> Tensor:
    """Sums products over the last `dims` of `a` and the first of `b`, or over two lists of them."""
    if isinstance(dims, int) and not 0 <= dims <= min(a.ndim, b.ndim):
        raise ValueError(f"tensordot: cannot sum {dims} dimensions of {a._shape} and {b._shape}")
    if isinstance(dims, Sequence) and len(dims) != 2:
        raise ValueError(f"tensordot: `dims` must be a number or two lists, but got {dims}")
    left, right = dims if isinstance(dims, Sequence) else ([*range(-dims, 0)], [*range(dims)])
    left, right = dim_indices("tensordot", left, a.ndim), dim_indices("tensordot", right, b.ndim)
    if len(left) != len(right):
        raise ValueError(f"tensordot: the two lists in `dims` must be equally long, but got {dims}")
    partners = dict(zip(right, left, strict=True))
    a_labels: list[_Label] = [*range(a.ndim)]
    b_labels: list[_Label] = [partners.get(dim, a.ndim + dim) for dim in range(b.ndim)]
    _check_sizes("tensordot", [(a, a_labels), (b, b_labels)])
    return _contract((a, a_labels), (b, b_labels), set(a_labels) ^ set(b_labels))[0]


def _parse(equation: str, tensors: list[Tensor]) -> tuple[list[list[_Label]], list[_Label]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(left.split(",")) != len(tensors):
        raise ValueError(
            f"einsum: {equation!r} needs one comma-separated term for each of the {len(tensors)} "
            "operands"
        )
    inputs = []
    for text, tensor in zip(left.split(","), tensors, strict=True):
        inputs.append(_labels(text, tensor.ndim - len(text.replace("...", ""))))
        if len(inputs[-1]) != tensor.ndim:
            raise ValueError(
                f"einsum: the term {text!r} needs one letter for each dimension of its operand, "
                f"which has shape {tensor._shape}"
            )
    counts = Counter(label for labels in inputs for label in labels)
    if not arrow:
        once = [label for label, n in counts.items() if n == 1 and isinstance(label, str)]
        right = "..." + "".join(sorted(once))
    output = _labels(right, sum(isinstance(label, int) for label in counts))
    if len(set(output)) < len(output) or not set(output) <= set(counts):
        raise ValueError(
            f"einsum: each letter in the output of {equation!r} must occur there only once, and "
            "must also occur in an input"
        )
    return inputs, output


def _labels(text: str, hidden: int) -> list[_Label]:
    before, dots, after = text.partition("...")
    if not set(before + after) <= set(string.ascii_letters):
        raise ValueError(f"einsum: {text!r} may hold only letters and one '...'")
    return [*before, *range(hidden if dots else 0, 0, -1), *after]


def _take_diagonals(tensor: Tensor, labels: list[_Label]) -> _Term:
    for label, count in Counter(labels).items():
        for _ in range(count - 1):
            first = labels.index(label)
            second = labels.index(label, first + 1)
            if tensor._shape[first] != tensor._shape[second]:
                raise ValueError(f"einsum: {label!r} has two sizes in the shape {tensor._shape}")
            tensor = tensor.diagonal(0, first, second)
            labels = [x for i, x in enumerate(labels) if i not in (first, second)] + [label]
    return tensor, labels


def _check_sizes(op: str, terms: list[_Term]) -> None:
    sizes: dict[_Label, int] = {}
    for tensor, labels in terms:
        for label, size in zip(labels, tensor._shape, strict=True):
            try:
                (sizes[label],) = broadcast_shapes(sizes.get(label, 1), size)
            except ValueError:
                name = repr(label) if isinstance(label, str) else "a shared dimension"
                raise ValueError(f"{op}: {name} has the sizes {sizes[label]} and {size}") from None


def _sum_unless(term: _Term, needed: set[_Label]) -> _Term:
    tensor, labels = term
    dims = [dim for dim, label in enumerate(labels) if label not in needed]
    return tensor.sum(dims) if dims else tensor, [label for label in labels if label in needed]


def _contract(left: _Term, right: _Term, needed: set[_Label]) -> _Term:
    """The product of two terms, summed over all labels that are not needed later."""
    a, a_labels = _sum_unless(left, needed | set(right[1]))
    b, b_labels = _sum_unless(right, needed | set(left[1]))
    sizes = dict(zip(a_labels, a._shape, strict=True))
    for label, size in zip(b_labels, b._shape, strict=True):
        (sizes[label],) = broadcast_shapes(sizes.get(label, 1), size)
    batch = [label for label in a_labels if label in b_labels and label in needed]
    inner = [label for label in a_labels if label not in needed]
    rows = [label for label in a_labels if label not in b_labels]
    columns = [label for label in b_labels if label not in a_labels]

    def matrices(tensor: Tensor, labels: list[_Label], *groups: list[_Label]) -> Tensor:
        order = [label for group in groups for label in group]
        tensor = tensor.permute([labels.index(x) for x in order]).expand([sizes[x] for x in order])
        return tensor.reshape([math.prod(sizes[x] for x in group) for group in groups])

    a, b = matrices(a, a_labels, batch, rows, inner), matrices(b, b_labels, batch, inner, columns)
    labels = batch + rows + columns
    product = _native.matmul(a, b) if inner else a * b
    return product.reshape([sizes[label] for label in labels]), labels
