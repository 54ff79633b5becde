"""Complex tensors, kept as pairs of float tensors."""

from __future__ import annotations

import builtins
import cmath
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from faltung import _native
from faltung._core.precision import autocast_as, upcast
from faltung._core.types import (
    COMPLEX_PARTS,
    MissingDType,
    bfloat16,
    complex64,
    complex128,
    float32,
    float64,
)

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from faltung._core.tensor import Tensor

# Methods that move or add up elements, and so apply to each part by itself.
PARTWISE = frozenset(
    "broadcast_to chunk clone contiguous cpu cuda cumsum detach diagonal expand flatten flip "  # noqa: SIM905
    "gather index_select masked_select mean movedim narrow neg permute repeat repeat_interleave "
    "reshape roll select split squeeze sum swapaxes t tile transpose unbind unflatten unfold "
    "unsqueeze view".split()
)
# What both parts agree on.
_SHARED = ("device", "dim", "is_cuda", "is_leaf", "ndim", "numel", "shape", "size")
_NUMBERS = (int, float, builtins.complex, np.number)
_HYPOT = _native.Pointwise("hypot")


def _is_operand(value: object) -> bool:
    return isinstance(value, (ComplexPair, _native.TensorBase, *_NUMBERS))


def _arithmetic(function: Callable[[Any, Any], Any]) -> tuple[Any, Any, Any]:
    """The operator, its reflected form, and its form in place."""

    def forward(first: Any, second: Any) -> Any:
        is_known = _is_operand(first) and _is_operand(second)
        return function(first, second) if is_known else NotImplemented

    def in_place(pair: ComplexPair, other: Any) -> ComplexPair:
        old = pair.clone()  # The gradient may need it.
        return pair.copy_(function(old, old if other is pair else other))

    return forward, lambda pair, other: forward(other, pair), in_place


def is_complex_value(value: object) -> bool:
    return isinstance(value, (ComplexPair, builtins.complex, np.complexfloating))


def parts(value: Any) -> tuple[Any, Any]:
    """The real and the imaginary part of any tensor or number."""
    if is_complex_value(value):
        return value.real, value.imag
    value = upcast(value)
    return value, 0.0 if isinstance(value, _NUMBERS) else value.new_zeros(value._shape)


def as_pair(value: ComplexPair | Tensor) -> ComplexPair:
    """A real tensor becomes complex64, or complex128 if it is float64."""
    if isinstance(value, ComplexPair):
        return value
    dtype = float64 if value.dtype is float64 else float32
    return ComplexPair(*parts(_native.to(value, dtype, value.device)))


def _add(first: Any, second: Any) -> ComplexPair:
    return ComplexPair(*map(operator.add, parts(first), parts(second)))


def _sub(first: Any, second: Any) -> ComplexPair:
    return ComplexPair(*map(operator.sub, parts(first), parts(second)))


def _scaled(value: Any, alpha: Any, partner: Any) -> Any:
    if alpha == 1:
        return value
    if isinstance(value, _native.TensorBase) and value.dtype is not float64:
        # In its own dtype the product could wrap around or overflow.
        value = _native.to(value, partner.real.dtype, value.device)
    return alpha * value


def _product(first: Any, second: Any, times: Callable[[Any, Any], Any]) -> ComplexPair:
    if not is_complex_value(first):
        return ComplexPair(*(times(upcast(first), part) for part in parts(second)))
    if not is_complex_value(second):
        return ComplexPair(*(times(part, upcast(second)) for part in parts(first)))
    (a, b), (c, d) = parts(first), parts(second)
    return ComplexPair(times(a, c) - times(b, d), times(a, d) + times(b, c))


def _mul(first: Any, second: Any) -> ComplexPair:
    return _product(first, second, operator.mul)


def contraction(first: Any, second: Any, times: Callable[[Any, Any], Any]) -> ComplexPair:
    with autocast_as((None, None)):
        return _product(first, second, times)


def _div(first: Any, second: Any) -> ComplexPair:
    if not is_complex_value(second):
        return ComplexPair(*(part / upcast(second) for part in parts(first)))
    if not isinstance(second, ComplexPair):
        return _mul(first, 1 / second)
    # Without the scale, the squares would leave the range of floats long before the result does.
    scale = second.real.detach().abs().maximum(second.imag.detach().abs())
    unit = _div(second, scale)
    return _div(_mul(first, unit.conj()), (unit.real.square() + unit.imag.square()) * scale)


def _refuse_rounding(mode: str | None) -> None:
    if mode is not None:
        raise TypeError("div: a complex quotient cannot be rounded; leave out rounding_mode")


def _pow(base: Any, exponent: Any) -> ComplexPair:
    if isinstance(base, _NUMBERS):
        return _exp_of_log(_mul(exponent, cmath.log(base) if base else -cmath.inf))
    base = as_pair(base)
    # The polar form would lose the derivatives of these powers at zero.
    if isinstance(exponent, _NUMBERS) and exponent in (0, 1, 2):
        if exponent == 0:
            return _add(_mul(base, 0), 1)
        return _mul(base, base if exponent == 2 else 1)
    if is_complex_value(exponent):
        return _exp_of_log(_mul(base.log(), exponent))
    exponent = upcast(exponent)
    return from_polar(base.abs() ** exponent, base.angle() * exponent)


def _exp_of_log(log: ComplexPair) -> ComplexPair:
    """For a base of zero the phase is infinite or NaN, which must not spoil the magnitude 0."""
    return from_polar(log.real.exp(), log.imag.masked_fill(log.real == -cmath.inf, 0))


def from_polar(magnitude: Tensor, angle: Tensor) -> ComplexPair:
    return ComplexPair(magnitude * angle.cos(), magnitude * angle.sin())


class ComplexPair:
    """A complex tensor: `real` and `imag` tensors of one shape, dtype and device.

    It has arithmetic, indexing, gradients, and the methods of a tensor that move or add up
    elements. A view of it is a view of each part.
    """

    __slots__ = ("imag", "real")
    # Makes NumPy leave `scalar * pair` to the pair.
    __array_ufunc__ = None

    def __init__(self, real: Tensor, imag: Tensor) -> None:
        self.real: Tensor = upcast(real)
        self.imag: Tensor = upcast(imag)

    @property
    def dtype(self) -> MissingDType:
        return complex128 if self.real.dtype is float64 else complex64

    def is_complex(self) -> bool:
        return True

    def is_floating_point(self) -> bool:
        return False

    def _each(self, function: Callable[[Tensor], Any]) -> Any:
        real, imag = function(self.real), function(self.imag)
        if isinstance(real, tuple):
            return tuple(map(ComplexPair, real, imag))
        if real.dtype is not self.real.dtype:
            raise TypeError(f"a complex tensor cannot become {real.dtype}; take its real part")
        return ComplexPair(real, imag)

    def __getattr__(self, name: str) -> Any:
        if name in _SHARED:
            return getattr(self.real, name)
        if name in ("T", "mT", "data"):
            return self._each(operator.attrgetter(name))
        if name in PARTWISE:
            return lambda *args, **kwargs: self._each(operator.methodcaller(name, *args, **kwargs))
        raise AttributeError(
            f"a complex tensor has no {name!r}; take its .abs(), .angle(), .real or .imag first"
        )

    # Arithmetic

    __add__, __radd__, __iadd__ = _arithmetic(_add)
    __sub__, __rsub__, __isub__ = _arithmetic(_sub)
    __mul__, __rmul__, __imul__ = _arithmetic(_mul)
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic(_div)
    __pow__, __rpow__, __ipow__ = _arithmetic(_pow)
    __matmul__, __rmatmul__, _ = _arithmetic(lambda a, b: contraction(a, b, operator.matmul))
    mul, pow, matmul = _mul, _pow, __matmul__
    mul_ = __imul__
    del _

    def add(self, other: Any, *, alpha: Any = 1) -> ComplexPair:
        """`self + alpha * other`."""
        return _add(self, _scaled(other, alpha, self))

    def add_(self, other: Any, *, alpha: Any = 1) -> Any:
        """`add` in place."""
        return self.__iadd__(_scaled(other, alpha, self))

    def sub(self, other: Any, *, alpha: Any = 1) -> ComplexPair:
        """`self - alpha * other`."""
        return _sub(self, _scaled(other, alpha, self))

    def sub_(self, other: Any, *, alpha: Any = 1) -> Any:
        """`sub` in place."""
        return self.__isub__(_scaled(other, alpha, self))

    def div(self, other: Any, *, rounding_mode: str | None = None) -> ComplexPair:
        """`self / other`. There is no `rounding_mode` for complex numbers."""
        _refuse_rounding(rounding_mode)
        return _div(self, other)

    def div_(self, other: Any, *, rounding_mode: str | None = None) -> Any:
        """`div` in place."""
        _refuse_rounding(rounding_mode)
        return self.__itruediv__(other)

    def where(self, condition: Tensor, other: Any) -> ComplexPair:
        """This tensor where `condition` holds, and `other` elsewhere."""
        real, imag = parts(other)
        return ComplexPair(self.real.where(condition, real), self.imag.where(condition, imag))

    def __neg__(self) -> ComplexPair:
        return ComplexPair(-self.real, -self.imag)

    def __eq__(self, other: Any) -> Any:
        if not _is_operand(other):
            return NotImplemented
        real, imag = parts(other)
        return (self.real == real) & (self.imag == imag)

    def __ne__(self, other: Any) -> Any:
        return ~(self == other) if _is_operand(other) else NotImplemented

    __hash__ = object.__hash__

    def abs(self) -> Tensor:
        """The magnitude. Its gradient at zero is zero."""
        return _HYPOT(self.real, self.imag)

    __abs__ = abs

    def angle(self) -> Tensor:
        """The phase, from -pi to pi."""
        silent = (self.real == 0) & (self.imag == 0)
        return self.imag.masked_fill(silent, 0).atan2(self.real.masked_fill(silent, 1))

    def conj(self) -> ComplexPair:
        """The conjugate, in new memory."""
        return ComplexPair(self.real.clone(), -self.imag)

    def exp(self) -> ComplexPair:
        return from_polar(self.real.exp(), self.imag)

    def log(self) -> ComplexPair:
        return ComplexPair(self.abs().log(), self.angle())

    def sqrt(self) -> ComplexPair:
        return _pow(self, 0.5)

    def square(self) -> ComplexPair:
        return _mul(self, self)

    def reciprocal(self) -> ComplexPair:
        return _div(1, self)

    def isnan(self) -> Tensor:
        return self.real.isnan() | self.imag.isnan()

    def isfinite(self) -> Tensor:
        return self.real.isfinite() & self.imag.isfinite()

    # Elements

    def __len__(self) -> int:
        return len(self.real)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __iter__(self) -> Iterator[ComplexPair]:
        return map(ComplexPair, self.real, self.imag)

    def __getitem__(self, key: Any) -> ComplexPair:
        return ComplexPair(self.real[key], self.imag[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        self.real[key], self.imag[key] = parts(value)

    def copy_(self, source: Any) -> ComplexPair:
        for own, part in zip((self.real, self.imag), parts(source), strict=True):
            _native.copy_(own, part)
        return self

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """As `Tensor.to`, for a complex dtype."""

        def of_parts(argument: Any) -> Any:
            if isinstance(argument, _native.dtype | _native.TensorBase):
                raise TypeError("to: a complex tensor stays complex; take its .real or .abs()")
            if isinstance(argument, ComplexPair):
                return argument.real
            return COMPLEX_PARTS.get(argument, argument)

        given, named = [*map(of_parts, args)], {k: of_parts(v) for k, v in kwargs.items()}
        return ComplexPair(self.real.to(*given, **named), self.imag.to(*given, **named))

    def numpy(self, *, force: bool = False) -> NDArray[Any]:
        """A copy of the values."""
        array = np.empty(self.real._shape, self.dtype.name)
        array.real, array.imag = (
            (part.float() if part.dtype is bfloat16 else part).numpy(force=force)
            for part in (self.real, self.imag)
        )
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a complex tensor cannot share its memory with NumPy")
        return np.asarray(self.numpy(), dtype)

    def tolist(self) -> Any:
        return self.numpy(force=True).tolist()

    def item(self) -> builtins.complex:
        return builtins.complex(self.real.item(), self.imag.item())

    __complex__ = item

    def __repr__(self) -> str:
        return f"ComplexPair(\nreal={self.real!r},\nimag={self.imag!r})"

    # Autograd

    @property
    def requires_grad(self) -> bool:
        return self.real.requires_grad or self.imag.requires_grad

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.real.requires_grad = self.imag.requires_grad = requires_grad

    def requires_grad_(self, requires_grad: bool = True) -> ComplexPair:
        self.requires_grad = requires_grad
        return self

    @property
    def grad(self) -> ComplexPair | None:
        """The gradients of the two parts, as one complex tensor."""
        if self.real.grad is None and self.imag.grad is None:
            return None
        real, imag = (
            part.new_zeros(part._shape) if part.grad is None else part.grad
            for part in (self.real, self.imag)
        )
        return ComplexPair(real, imag)

    @grad.setter
    def grad(self, grad: ComplexPair | None) -> None:
        self.real.grad, self.imag.grad = (None, None) if grad is None else parts(grad)
