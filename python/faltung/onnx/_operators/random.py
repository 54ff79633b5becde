"""Random numbers. They come from faltung's generator: no two runtimes agree on a `seed`."""

from typing import Any

from faltung import _native, _ops
from faltung._core.tensor import Tensor
from faltung.onnx._operators.elementwise import DTYPES
from faltung.onnx._operators.table import Context, Fixed, Ints, operator

# These give other results on each call, even for constant inputs.
RANDOM = {
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    *("Bernoulli", "Multinomial"),
}
_FLOATS = [kind for kind, dtype in DTYPES.items() if dtype.is_floating_point]
_FLOAT, _INT32, _INT64 = 1, 6, 7


def _like(x: Tensor, dtype: int | None) -> Tensor:
    return _ops.empty(x.shape, dtype=DTYPES[dtype] if dtype else x.dtype, device=x.device)


@operator("RandomNormal", dtype=_FLOATS)
def normal(
    *,
    shape: Ints,
    dtype: int = _FLOAT,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: Any = None,
    context: Context,
) -> Tensor:
    return _ops.empty(shape, dtype=DTYPES[dtype], device=context.device).normal_(mean, scale)


@operator("RandomNormalLike", dtype=_FLOATS)
def normal_like(
    x: Fixed, *, dtype: int | None = None, mean: float = 0.0, scale: float = 1.0, seed: Any = None
) -> Tensor:
    return _like(x, dtype).normal_(mean, scale)


@operator("RandomUniform", dtype=_FLOATS)
def uniform(
    *,
    shape: Ints,
    dtype: int = _FLOAT,
    low: float = 0.0,
    high: float = 1.0,
    seed: Any = None,
    context: Context,
) -> Tensor:
    return _ops.empty(shape, dtype=DTYPES[dtype], device=context.device).uniform_(low, high)


@operator("RandomUniformLike", dtype=_FLOATS)
def uniform_like(
    x: Fixed, *, dtype: int | None = None, low: float = 0.0, high: float = 1.0, seed: Any = None
) -> Tensor:
    return _like(x, dtype).uniform_(low, high)


@operator("Bernoulli", dtype=DTYPES)
def bernoulli(chances: Fixed, *, dtype: int | None = None, seed: Any = None) -> Tensor:
    return _ops.bernoulli(chances.detach()).to(DTYPES[dtype] if dtype else chances.dtype)


@operator("Multinomial", dtype=[_INT32, _INT64])
def multinomial(
    logits: Fixed, *, dtype: int = _INT32, sample_size: int = 1, seed: Any = None
) -> Tensor:
    return _ops.multinomial(_native.softmax(logits.double(), -1), sample_size, True)
