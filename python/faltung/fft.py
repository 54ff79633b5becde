"""Discrete Fourier transforms, with gradients.

Examples:
    >>> ft.fft.rfft(ft.tensor([1.0, 0, -1, 0])).abs().tolist()
    [0.0, 2.0, 0.0]
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, Unpack

from faltung import _native, _ops
from faltung._core.precision import upcast
from faltung._core.sizes import as_index, present
from faltung._core.tensor import Tensor
from faltung._core.types import Dims, float64, get_default_dtype
from faltung._ops.arguments import dim_index, dim_indices, public_op
from faltung._ops.complex_pair import ComplexPair, as_pair
from faltung._ops.factories import Options, from_doubles

__all__ = [
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
]

_Signal: TypeAlias = Tensor | ComplexPair
_Sizes: TypeAlias = Sequence[int] | None
_NORMS = ("backward", "forward", "ortho")


def _transform(op: str, kind: str, input: Any, n: int | None, dim: int, norm: str | None) -> Any:
    if norm is not None and norm not in _NORMS:
        raise ValueError(f"{op}: got norm {norm!r}; use one of {_NORMS}")
    if not isinstance(input, Tensor | ComplexPair):
        raise TypeError(f"{op}: expected a tensor, but got {type(input).__name__}")
    if not input.ndim:
        raise ValueError(f"{op}: takes a tensor with at least one dimension")
    if kind != "from_real":
        pair = as_pair(input)
        parts = [pair.real, pair.imag]
    elif isinstance(input, ComplexPair):
        raise TypeError(f"{op}: takes a real tensor, but got {input.dtype}")
    else:
        parts = [upcast(input) if input.dtype.is_floating_point else input.to(get_default_dtype())]
    dim = dim_index(op, dim, input.ndim)
    size = parts[0]._shape[dim]
    length = as_index(n) if n is not None else 2 * (size - 1) if kind == "to_real" else size
    if present(length) < 1:
        raise ValueError(f"{op}: a signal needs at least one sample, but would have {length}")
    parts = [part.transpose(dim, -1) for part in parts]
    if n is not None:
        extra = (length // 2 + 1 if kind == "to_real" else length) - size
        if type(extra) is not int or extra:
            parts = [_native.constant_pad(part, [(0, extra)], 0) for part in parts]
    imag = parts[1] if parts[1:] else None
    result = _native.fourier(kind, parts[0], imag, length, kind == "to_real")
    if norm == "ortho":
        result = result * length**-0.5
    elif (norm == "forward") == (kind in ("forward", "from_real")):
        result = result / length
    if kind == "to_real":
        return result.transpose(dim, -1)
    return ComplexPair(*(part.transpose(dim, -1) for part in result.unbind(0)))


def fft(input: _Signal, n: int | None = None, dim: int = -1, norm: str | None = None) -> Any:
    """The discrete Fourier transform along one dimension.

    Args:
        input: a real or complex tensor.
        n: the length of the signal. The input is cut to it, or filled up with zeros.
        dim: the dimension to transform.
        norm: which direction is divided by the length. It is `"backward"` (the default) or
            `"forward"`, or `"ortho"` to divide both by its root.

    Returns:
        A complex tensor.
    """
    return _transform("fft", "forward", input, n, dim, norm)


def ifft(input: _Signal, n: int | None = None, dim: int = -1, norm: str | None = None) -> Any:
    """The inverse of `fft`, with the same arguments."""
    return _transform("ifft", "inverse", input, n, dim, norm)


def rfft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Any:
    """The `n // 2 + 1` frequencies of a real signal that are not negative.

    The arguments are those of `fft`.
    """
    return _transform("rfft", "from_real", input, n, dim, norm)


def irfft(input: _Signal, n: int | None = None, dim: int = -1, norm: str | None = None) -> Any:
    """The inverse of `rfft`. A signal of odd length needs its `n`.

    The arguments are those of `fft`.
    """
    return _transform("irfft", "to_real", input, n, dim, norm)


def _axes(op: str, input: Any, s: _Sizes, dim: Dims | None) -> list[tuple[int | None, int]]:
    """The length, if one is given, and the dimension of each transform."""
    if not isinstance(input, Tensor | ComplexPair):
        raise TypeError(f"{op}: expected a tensor, but got {type(input).__name__}")
    if dim is None:
        dim = list(range(-(input.ndim if s is None else len(s)), 0))
    dims = dim_indices(op, dim, input.ndim)
    if not dims or (s is not None and len(s) != len(dims)):
        raise ValueError(f"{op}: got the sizes {s} for the dimensions {dim}")
    return [(None if n == -1 else n, d) for n, d in zip(s or [-1] * len(dims), dims, strict=True)]


def _in_turn(transform: Callable[..., Any], input: Any, axes: list[Any], norm: str | None) -> Any:
    for n, dim in axes:
        input = transform(input, n, dim, norm)
    return input


def fftn(input: _Signal, s: _Sizes = None, dim: Dims | None = None, norm: str | None = None) -> Any:
    """The discrete Fourier transform along several dimensions.

    Args:
        input: a real or complex tensor.
        s: the length of the signal along each of them. The input is cut to it, or filled up with
            zeros.
        dim: the dimensions to transform. By default they are all, or the last `len(s)`.
        norm: which direction is divided by the length. It is `"backward"` (the default) or
            `"forward"`, or `"ortho"` to divide both by its root.
    """
    return _in_turn(fft, input, _axes("fftn", input, s, dim), norm)


def ifftn(
    input: _Signal, s: _Sizes = None, dim: Dims | None = None, norm: str | None = None
) -> Any:
    """The inverse of `fftn`, with the same arguments."""
    return _in_turn(ifft, input, _axes("ifftn", input, s, dim), norm)


def rfftn(input: Tensor, s: _Sizes = None, dim: Dims | None = None, norm: str | None = None) -> Any:
    """`fftn` of a real signal, without the negative frequencies of the last dimension.

    The arguments are those of `fftn`.
    """
    *others, last = _axes("rfftn", input, s, dim)
    return _in_turn(fft, rfft(input, *last, norm), others, norm)


def irfftn(
    input: _Signal, s: _Sizes = None, dim: Dims | None = None, norm: str | None = None
) -> Any:
    """The inverse of `rfftn`. The arguments are those of `fftn`."""
    *others, last = _axes("irfftn", input, s, dim)
    return irfft(_in_turn(ifft, input, others, norm), *last, norm)


def fft2(input: _Signal, s: _Sizes = None, dim: Dims = (-2, -1), norm: str | None = None) -> Any:
    """`fftn` with the same arguments, but by default over the last two dimensions."""
    return fftn(input, s, dim, norm)


def ifft2(input: _Signal, s: _Sizes = None, dim: Dims = (-2, -1), norm: str | None = None) -> Any:
    """The inverse of `fft2`. The arguments are those of `fftn`."""
    return ifftn(input, s, dim, norm)


def rfft2(input: Tensor, s: _Sizes = None, dim: Dims = (-2, -1), norm: str | None = None) -> Any:
    """`rfftn` of images. The arguments are those of `fftn`."""
    return rfftn(input, s, dim, norm)


def irfft2(input: _Signal, s: _Sizes = None, dim: Dims = (-2, -1), norm: str | None = None) -> Any:
    """The inverse of `rfft2`. The arguments are those of `fftn`."""
    return irfftn(input, s, dim, norm)


def _shifted(op: str, input: Any, dim: Dims | None, sign: int) -> Any:
    dims = [d for _, d in _axes(op, input, None, dim)]
    return input.roll([sign * (input.shape[d] // 2) for d in dims], dims)


def fftshift(input: _Signal, dim: Dims | None = None) -> Any:
    """Moves the zero frequency to the middle, along all dimensions by default."""
    return _shifted("fftshift", input, dim, 1)


def ifftshift(input: _Signal, dim: Dims | None = None) -> Any:
    """The inverse of `fftshift`."""
    return _shifted("ifftshift", input, dim, -1)


def _samples(op: str, n: int) -> int:
    if present(as_index(n)) < 0:
        raise ValueError(f"{op}: got {n} samples, but the number cannot be negative")
    return as_index(n)


@public_op
def fftfreq(n: int, d: float = 1.0, **options: Unpack[Options]) -> Tensor:
    """The frequencies of `fft`, for `n` samples that are `d` apart."""
    counts = _ops.arange(_samples("fftfreq", n), dtype=float64)
    return from_doubles(counts.where(2 * counts < n, counts - n) / (n * d), options)


@public_op
def rfftfreq(n: int, d: float = 1.0, **options: Unpack[Options]) -> Tensor:
    """The frequencies of `rfft`, for `n` samples that are `d` apart."""
    counts = _ops.arange(_samples("rfftfreq", n) // 2 + 1, dtype=float64)
    return from_doubles(counts / (n * d), options)
