"""Complex values, kept as pairs of floats since there is no complex dtype."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from faltung import _native
from faltung._ops.arguments import public_op

if TYPE_CHECKING:
    from faltung._core.tensor import Tensor
    from faltung._core.types import Size

__all__ = ["angle", "imag", "real", "view_as_complex", "view_as_real"]

# Tensor methods that only move elements about, and so apply to each part by itself.
_REARRANGEMENTS = frozenset(
    "clone contiguous cpu cuda detach flatten movedim narrow permute reshape squeeze "  # noqa: SIM905
    "transpose unflatten unsqueeze view".split()
)


class ComplexPair:
    """What `stft` returns: `real` and `imag` tensors that act as one complex tensor.

    It has `abs`, `angle`, `shape`, indexing, and the methods that change the shape.
    """

    __slots__ = ("imag", "real")

    def __init__(self, real: Tensor, imag: Tensor) -> None:
        self.real = real
        self.imag = imag

    @property
    def shape(self) -> Size:
        """The shape of either part."""
        return self.real.shape

    def abs(self) -> Tensor:
        """The magnitude. Its gradient at zero is zero."""
        return _native.l2_norm(view_as_real(self), -1, False)

    def angle(self) -> Tensor:
        """The phase, from -pi to pi."""
        silent = (self.real == 0) & (self.imag == 0)
        return self.imag.masked_fill(silent, 0).atan2(self.real.masked_fill(silent, 1))

    __abs__ = abs

    def __getitem__(self, key: Any) -> ComplexPair:
        return ComplexPair(self.real[key], self.imag[key])

    def __getattr__(self, name: str) -> Any:
        if name in ("device", "dim", "ndim", "numel", "requires_grad", "size"):
            return getattr(self.real, name)
        if name not in _REARRANGEMENTS:
            raise AttributeError(
                f"faltung has no complex tensors, so a spectrum has no {name!r}; "
                "take its .abs(), .angle(), .real or .imag first"
            )
        return lambda *args, **kwargs: ComplexPair(
            *(getattr(part, name)(*args, **kwargs) for part in (self.real, self.imag))
        )

    def __repr__(self) -> str:
        return f"ComplexPair(\nreal={self.real!r},\nimag={self.imag!r})"


def _spectrum(op: str, input: object) -> ComplexPair:
    if not isinstance(input, ComplexPair):
        raise TypeError(f"{op}: takes a spectrum from stft, but got {type(input).__name__}")
    return input


def real(input: ComplexPair | Tensor) -> Tensor:
    """The real part of a spectrum."""
    return input.real if isinstance(input, ComplexPair) else input


def imag(input: ComplexPair) -> Tensor:
    """The imaginary part of a spectrum."""
    return _spectrum("imag", input).imag


def angle(input: ComplexPair) -> Tensor:
    """The phase of a spectrum, from -pi to pi."""
    return _spectrum("angle", input).angle()


def view_as_real(input: ComplexPair) -> Tensor:
    """A copy of a spectrum with the real and imaginary parts in a last dimension of size 2."""
    pair = _spectrum("view_as_real", input)
    return _native.cat([pair.real[None], pair.imag[None]], 0).movedim(0, -1)


@public_op
def view_as_complex(input: Tensor) -> ComplexPair:
    """The spectrum whose real and imaginary parts are in the last dimension."""
    if input._shape[-1:] != (2,):
        raise ValueError(f"view_as_complex: the last size must be 2, but got {input._shape}")
    return ComplexPair(*input.unbind(-1))
