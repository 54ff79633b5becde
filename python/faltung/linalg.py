"""Norms, under the names that `torch.linalg` gives them."""

from faltung._core.tensor import Tensor
from faltung._core.types import Dims, DTypeLike
from faltung._ops import reduce
from faltung._ops.arguments import public_op

__all__ = ["norm", "vector_norm"]


@public_op
def vector_norm(
    x: Tensor,
    ord: float = 2,
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """The `ord`-norm of the elements along `dim`, taken as one vector."""
    return reduce.norm(x, ord, dim, keepdim, dtype=dtype)


@public_op
def norm(
    A: Tensor,
    ord: float | str | None = None,
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """The norm of `A` along one dimension, or its Frobenius norm over two.

    `ord` is the order of a vector norm, and defaults to 2. The only matrix norm is `"fro"`.
    """
    count = A.ndim if dim is None else 1 if isinstance(dim, int) else len(dim)
    if ord not in (None, "fro") and count != 1:
        raise NotImplementedError(f"linalg.norm: the only matrix norm is 'fro', but got {ord!r}")
    return reduce.norm(A, ord, dim, keepdim, dtype=dtype)
