"""Random numbers. A seed gives the same ones on every device and for any number of threads."""

from __future__ import annotations

import math
import operator
import os
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np

from faltung import _native
from faltung._core.types import (
    HALVES,
    Layout,
    as_device,
    as_dtype,
    bfloat16,
    bool_,
    check_layout,
    finfo,
    float32,
    float64,
    int64,
    uint8,
)
from faltung._ops.arguments import public_op
from faltung._ops.factories import LikeOptions, Options, empty, empty_like
from faltung._ops.interop import tensor
from faltung._ops.ordering import searchsorted
from faltung._ops.views import broadcast_shapes

if TYPE_CHECKING:
    from faltung._core.tensor import Tensor
    from faltung._core.types import DeviceLike, Dims, DTypeLike, Operand

__all__ = [
    "Generator",
    "bernoulli",
    "default_generator",
    "get_rng_state",
    "initial_seed",
    "manual_seed",
    "multinomial",
    "normal",
    "rand",
    "rand_like",
    "randint",
    "randint_like",
    "randn",
    "randn_like",
    "randperm",
    "seed",
    "set_rng_state",
]

_STATE = struct.Struct("<QQ")
# The integers from 0 up to this, exclusive, are exact in the dtype.
_INTEGER_LIMITS = {
    bool_: 2,
    uint8: 2**8,
    _native.int8: 2**7,
    _native.int16: 2**15,
    _native.int32: 2**31,
    _native.float16: 2**11,
    bfloat16: 2**8,
    float32: 2**24,
    float64: 2**53,
    int64: 2**63 - 1,
}


class Generator:
    """A stream of random numbers, for the `generator=` of random ops. It serves any device."""

    def __init__(self, device: DeviceLike = "cpu") -> None:
        self.device = as_device(device)
        self._core = _native.Generator(0)

    def manual_seed(self, seed: int) -> Self:
        """Restarts the stream from `seed`."""
        seed = operator.index(seed)
        if not -(2**63) <= seed < 2**64:
            raise ValueError(f"manual_seed: got {seed}, but a seed must fit in 64 bits")
        self._core.state = seed % 2**64, 0
        return self

    def seed(self) -> int:
        """Restarts the stream from an unpredictable seed, and returns that."""
        return self.manual_seed(int.from_bytes(os.urandom(8))).initial_seed()

    def initial_seed(self) -> int:
        """The seed that the stream started from."""
        return self._core.state[0]

    def get_state(self) -> Tensor:
        """The position in the stream, as a uint8 tensor for `set_state`."""
        return tensor(np.frombuffer(_STATE.pack(*self._core.state), np.uint8))

    def set_state(self, new_state: Tensor) -> Self:
        """Returns to a position that `get_state` gave."""
        new_state = tensor(new_state)
        if new_state.dtype != uint8 or new_state._shape != (_STATE.size,):
            raise ValueError(
                f"set_state: takes the {_STATE.size} bytes that get_state gave, "
                f"but got {new_state.dtype} of shape {new_state._shape}"
            )
        self._core.state = _STATE.unpack(bytes(new_state.tolist()))
        return self

    def __getstate__(self) -> tuple[str, tuple[int, int]]:
        return str(self.device), self._core.state

    def __setstate__(self, state: tuple[str, tuple[int, int]]) -> None:
        self.device, self._core = as_device(state[0]), _native.Generator(0)
        self._core.state = state[1]


default_generator = Generator()
default_generator._core = _native.default_generator


def _core(generator: Generator | None) -> _native.Generator | None:
    if generator is not None and not isinstance(generator, Generator):
        raise TypeError(f"`generator` must be a faltung.Generator, but got {generator!r}")
    return None if generator is None else generator._core


def manual_seed(seed: int) -> Generator:
    """Seeds the default generator, and returns it. The numbers are not PyTorch's."""
    return default_generator.manual_seed(int(seed))


def seed() -> int:
    """Seeds the default generator unpredictably, and returns the seed."""
    return default_generator.seed()


def initial_seed() -> int:
    """The seed of the default generator."""
    return default_generator.initial_seed()


def get_rng_state() -> Tensor:
    """The state of the default generator, as a uint8 tensor."""
    return default_generator.get_state()


def set_rng_state(new_state: Tensor) -> None:
    """Returns the default generator to a state that `get_rng_state` gave."""
    default_generator.set_state(new_state)


def uniform_(
    input: Tensor, from_: float = 0, to: float = 1, *, generator: Generator | None = None
) -> Tensor:
    """Fills the tensor with numbers drawn uniformly from `[from_, to)`."""
    _native.uniform_(input, from_, to, _core(generator))
    return input


def normal_(
    input: Tensor, mean: float = 0, std: float = 1, *, generator: Generator | None = None
) -> Tensor:
    """Fills the tensor from the normal distribution with this `mean` and deviation `std`."""
    _native.normal_(input, mean, std, _core(generator))
    return input


def random_(
    input: Tensor,
    low: int | None = None,
    to: int | None = None,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """Fills the tensor with integers from `[low, to)`. One bound alone is the upper one."""
    if to is None:
        low, to = 0, _INTEGER_LIMITS[input.dtype] if low is None else low
    bounds = _rounded_inwards(low or 0, to - 1, input.dtype)
    _native.randint_(input, low or 0, to, _core(generator))
    return input if bounds is None else input.clamp_(*bounds)


def _rounded_inwards(first: int, last: int, dtype: _native.dtype) -> tuple[float, float] | None:
    """The ends of a range as a float dtype holds them, if rounding could take a draw outside."""
    exact = _INTEGER_LIMITS[dtype]
    if not dtype.is_floating_point or first > last or max(-first, last) <= exact:
        return None

    def rounded_down(number: int) -> int:
        lost_bits = max(number.bit_length() - exact.bit_length() + 1, 0)
        return number >> lost_bits << lost_bits

    least, most = -rounded_down(-operator.index(first)), rounded_down(operator.index(last))
    if max(-first, last) > finfo(dtype).max or least > most:
        raise ValueError(f"randint: {first} to below {last + 1} does not fit {dtype.name}")
    return float(least), float(most)


def exponential_(input: Tensor, lambd: float = 1, *, generator: Generator | None = None) -> Tensor:
    """Fills the tensor with exponentially distributed numbers of rate `lambd`."""
    if not lambd > 0:
        raise ValueError(f"exponential_: got the rate {lambd}, but it must be positive")
    dtype = float32 if input.dtype in HALVES else input.dtype
    return input.copy_(
        rand_like(input, dtype=dtype, generator=generator).neg_().log1p_().div_(-lambd)
    )


def bernoulli_(input: Tensor, p: Operand = 0.5, *, generator: Generator | None = None) -> Tensor:
    """Fills the tensor with 1 at probability `p`, and otherwise 0."""
    valid = ((p >= 0) & (p <= 1)).all() if isinstance(p, _native.TensorBase) else 0 <= p <= 1
    if not valid:
        raise ValueError("bernoulli: probabilities must be from 0 to 1")
    dtype = float64 if input.dtype == float64 else float32
    return input.copy_(rand_like(input, dtype=dtype, generator=generator) < p)


@public_op
def bernoulli(
    input: Tensor, p: float | None = None, *, generator: Generator | None = None
) -> Tensor:
    """Ones and zeros, with the probabilities of a one in `input`, or all `p` if that is given."""
    return bernoulli_(empty_like(input), input if p is None else p, generator=generator)


def _uniform(out: Tensor, generator: Generator | None) -> Tensor:
    _native.uniform_(_native.detach(out), 0, 1, _core(generator))
    return out


def _normal(out: Tensor, generator: Generator | None) -> Tensor:
    _native.normal_(_native.detach(out), 0, 1, _core(generator))
    return out


def rand(
    *sizes: Dims,
    size: Sequence[int] | None = None,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """A tensor of numbers drawn uniformly from `[0, 1)`. The arguments are those of `empty`."""
    return _uniform(empty(*sizes, size=size, **options), generator)


def randn(
    *sizes: Dims,
    size: Sequence[int] | None = None,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """A tensor of numbers from the standard normal distribution.

    The arguments are those of `empty`.
    """
    return _normal(empty(*sizes, size=size, **options), generator)


def rand_like(
    input: Tensor, *, generator: Generator | None = None, **options: Unpack[LikeOptions]
) -> Tensor:
    """`rand` with the shape, layout, dtype and device of `input`."""
    return _uniform(empty_like(input, **options), generator)


def randn_like(
    input: Tensor, *, generator: Generator | None = None, **options: Unpack[LikeOptions]
) -> Tensor:
    """`randn` with the shape, layout, dtype and device of `input`."""
    return _normal(empty_like(input, **options), generator)


def randint(
    low: int = 0,
    high: Any = None,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """A tensor of integers from `[low, high)`. `randint(high, size)` draws from 0 on."""
    if size is None:
        size, high = high, None
    if not isinstance(size, Sequence):
        raise TypeError(f"randint: `size` must be a sequence such as (3,), but got {size!r}")
    out = empty(size, **options | {"dtype": as_dtype(options.get("dtype"), int64)})
    random_(_native.detach(out), low, high, generator=generator)
    return out


def randint_like(
    input: Tensor,
    low: int = 0,
    high: int | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[LikeOptions],
) -> Tensor:
    """Integers from `[low, high)`, with the shape, layout, dtype and device of `input`.

    One bound alone is the upper one.
    """
    out = empty_like(input, **options)
    random_(_native.detach(out), low, high, generator=generator)
    return out


def randperm(
    n: int,
    *,
    generator: Generator | None = None,
    dtype: DTypeLike | None = None,
    layout: Layout | None = None,
    device: DeviceLike | None = None,
) -> Tensor:
    """The integers from 0 to `n - 1` in random order."""
    check_layout(layout)
    dtype = as_dtype(dtype, int64)
    # A float holds its limit too.
    if dtype is not int64 and n > _INTEGER_LIMITS[dtype] + dtype.is_floating_point:
        raise ValueError(f"randperm: {n - 1} does not fit in {dtype.name}")
    order = _native.randperm(n, as_device(device), _core(generator))
    return _native.to(order, dtype, order.device)


def normal(
    mean: Operand = 0.0,
    std: Operand = 1.0,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Normally distributed numbers, in the shape `size` or that of the tensors `mean` and `std`."""
    if not ((std >= 0).all() if isinstance(std, _native.TensorBase) else std >= 0):
        raise ValueError("normal: `std` cannot be negative")
    tensors = [x for x in (mean, std) if isinstance(x, _native.TensorBase)]
    if tensors:
        size = broadcast_shapes(*(x._shape for x in tensors)) if size is None else size
        like: Options = {"dtype": _native.result_type(*tensors), "device": tensors[0].device}
        options = like | options
    elif size is None:
        raise TypeError("normal: needs `size` when `mean` and `std` are both numbers")
    out = randn(size, generator=generator, **options)
    mean, std = (x.detach() if isinstance(x, _native.TensorBase) else x for x in (mean, std))
    out.detach().mul_(std).add_(mean)
    return out


@public_op
def multinomial(
    input: Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """Draws `num_samples` indices in proportion to the weights in `input`.

    The weights are a vector, or a matrix that gives a row of indices for each row. Without
    `replacement` no index is drawn twice.
    """
    if input.ndim not in (1, 2) or num_samples < 1:
        raise ValueError(
            "multinomial: takes 1-D or 2-D weights and at least one sample, "
            f"but got shape {input._shape} and {num_samples}"
        )
    weights = input.detach().double()
    if not ((weights >= 0) & (weights < math.inf)).all() or not (weights > 0).any(-1).all():
        raise ValueError("multinomial: weights must be finite, not negative and not all zero")
    if replacement:
        edges = weights.cumsum(-1)
        shape = (*input._shape[:-1], num_samples)
        draws = rand(shape, generator=generator, dtype=float64, device=input.device)
        return searchsorted(edges / edges[..., -1:], draws, right=True)
    if num_samples > input._shape[-1]:
        raise ValueError(
            f"multinomial: cannot draw {num_samples} of {input._shape[-1]} without replacement"
        )
    # A race of exponential clocks: each rings first in proportion to its rate.
    times = exponential_(empty_like(weights), generator=generator) / weights
    return times.argsort(-1)[..., :num_samples].contiguous()
