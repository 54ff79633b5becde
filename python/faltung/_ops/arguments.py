"""The argument conventions that ops share."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, cast

import numpy as np

from faltung import _native
from faltung._ops.complex_calls import call_with_complex, has_complex

if TYPE_CHECKING:
    from faltung._core.tensor import Tensor
    from faltung._core.types import Dims

P = ParamSpec("P")
Op = TypeVar("Op", bound=Callable[..., Any])


def public_op(op: Op) -> Op:
    """Gives `op` the conventions of every PyTorch function.

    It takes `out=`, and NumPy's `axis=` and `keepdims=` for `dim=` and `keepdim=`. If an argument
    turns out to be no tensor, that is a `TypeError`, and if a number is too large, a `ValueError`.
    If it fails on a complex argument, `call_with_complex` takes over.
    """

    @functools.wraps(op)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return _call_with_keywords(op, args, kwargs) if kwargs else op(*args)
        except (AttributeError, OverflowError, TypeError, ValueError) as error:
            if has_complex(args, kwargs):
                return call_with_complex(op, args, _with_own_names(kwargs))
            _explain(op.__name__, error, [*args, *kwargs.values()])
            raise

    return cast("Op", call)


def bare(op: Op) -> Op:
    """A `public_op` without those conventions, for a method that must be quick."""
    return cast("Op", vars(op)["__wrapped__"])


def _explain(op: str, error: Exception, arguments: list[Any]) -> None:
    """Raises a clearer error, if there is one."""
    if isinstance(error, OverflowError):
        raise ValueError(f"{op}: an argument is too large ({error})") from error
    if not isinstance(error, AttributeError):
        return
    if _lacks_tensor_attribute(error, arguments):
        raise TypeError(f"{op}: expected a tensor, but got {type(error.obj).__name__}") from error
    # An array has enough of a tensor's attributes to fail further on.
    if any(isinstance(value, np.ndarray) for value in arguments):
        raise TypeError(f"{op}: expected a tensor, but got ndarray") from error


def _lacks_tensor_attribute(error: AttributeError, arguments: list[Any]) -> bool:
    """Whether one of the arguments, or an item of one, failed for being no tensor."""
    items = [item for value in arguments if isinstance(value, (list, tuple)) for item in value]
    is_given = any(value is error.obj for value in (*arguments, *items))
    return is_given and error.name is not None and not isinstance(error.obj, _native.TensorBase)


def _with_own_names(kwargs: dict[str, Any]) -> dict[str, Any]:
    """A copy in which NumPy's keywords have PyTorch's names."""
    kwargs = dict(kwargs)
    if "axis" in kwargs and "dim" not in kwargs:
        kwargs["dim"] = kwargs.pop("axis")
    if "keepdims" in kwargs and "keepdim" not in kwargs:
        kwargs["keepdim"] = kwargs.pop("keepdims")
    return kwargs


def _call_with_keywords(
    op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    kwargs = _with_own_names(kwargs)
    out = kwargs.pop("out", None)
    result = op(*args, **kwargs)
    if out is None:
        return result
    pairs = zip(out, result, strict=True) if isinstance(result, tuple) else [(out, result)]
    for target, values in pairs:
        if target._shape != values._shape and not target.numel():
            target._set_data(_native.empty(values._shape, target.dtype, target.device))
        _write(op.__name__, target, values)
    return out


def _write(op: str, out: Tensor, result: Tensor) -> None:
    if result.dtype.is_floating_point and not out.dtype.is_floating_point:
        raise TypeError(
            f"{op}: the result is {result.dtype}, which `out` of {out.dtype} cannot hold"
        )
    if out._shape != result._shape:
        raise ValueError(
            f"{op}: the result has shape {result._shape}, but `out` has shape {out._shape}"
        )
    _native.copy_(out, result)


def factor_first(op: Op, keyword: str, operands: int) -> Op:
    """Also accepts the old `x.add_(0.1, y)` for `x.add_(y, alpha=0.1)`, as PyTorch still does."""

    @functools.wraps(op)
    def call(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if len(args) > operands:
            return op(input, *args[1:], **{keyword: args[0]}, **kwargs)
        return op(input, *args, **kwargs)

    return cast("Op", call)


def in_place(
    op: Callable[Concatenate[Tensor, P], Tensor],
) -> Callable[Concatenate[Tensor, P], Tensor]:
    """The in-place form of a composed op, whose gradient must not need the input's values."""

    def update(input: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> Tensor:
        _write(update.__name__, input, op(input, *args, **kwargs))
        return input

    vars(update)["__wrapped__"] = op  # for its signature
    return _named_in_place(update, op.__name__)


def unary_in_place(name: str) -> Callable[[Tensor], Tensor]:
    """The in-place form of an elementwise kernel."""
    kernel = _native.Pointwise(name)

    def update(input: Tensor) -> Tensor:
        kernel.update(input)
        return input

    return _named_in_place(update, name)


def _named_in_place(update: Op, name: str) -> Op:
    update.__name__ = update.__qualname__ = f"{name}_"
    update.__doc__ = f"`{name}` in place."
    return update


def int_list(values: tuple[Dims, ...], keyword: Sequence[int] | None = None) -> Sequence[int]:
    """Integers that were passed one by one, as one sequence, or by keyword."""
    if keyword is not None:
        if values:
            raise TypeError(f"got sizes both by position, {values}, and by keyword, {keyword}")
        return keyword
    if len(values) == 1 and isinstance(values[0], (tuple, list)):
        return values[0]
    return values  # type: ignore[return-value]


def dim_index(op: str, dim: int, ndim: int) -> int:
    """`dim` counted from the front. A scalar counts as having one dimension."""
    dim, count = operator.index(dim), ndim or 1
    if not -count <= dim < count:
        raise IndexError(f"{op}: got dimension {dim}, but it must be from {-count} to {count - 1}")
    return dim % count


def dim_indices(op: str, dims: Dims, ndim: int) -> list[int]:
    """One or several distinct dimensions, counted from the front."""
    indices = [dim_index(op, dim, ndim) for dim in int_list((dims,))]
    if len(set(indices)) < len(indices):
        raise ValueError(f"{op}: the dimensions {dims} name one of them twice")
    return indices


def require_room(op: str, count: int, things: str, bytes_each: int) -> None:
    """Fails at once where making that many things one by one would fail in the end."""
    try:
        np.empty((count, bytes_each), np.uint8)
    except (MemoryError, ValueError):
        raise MemoryError(f"{op}: {count} {things} do not fit in memory") from None


def require_ndim(op: str, ndim: int, *tensors: Tensor) -> None:
    if any(tensor.ndim != ndim for tensor in tensors):
        shapes = " and ".join(str(tensor._shape) for tensor in tensors)
        raise ValueError(f"{op}: takes {ndim}-D tensors, but got {shapes}")
