"""NumPy arrays in awkward layouts, and tensors with the same strides."""

import numpy as np
from hypothesis import strategies as st

import faltung as ft

LAYOUTS = ("contiguous", "channels_last", "permuted", "sliced", "offset", "broadcast")

floats = st.sampled_from([np.float32, np.float64])


def sample(*shape, dtype=np.float32, low=-2, high=2, seed=0):
    """A contiguous array of uniform values from `low` to `high`."""
    rng = np.random.default_rng([seed, *shape])
    if dtype is np.bool_:
        return np.asarray(rng.random(shape) < 0.5)
    if np.issubdtype(dtype, np.integer):
        low = max(low, np.iinfo(dtype).min)
        return np.asarray(rng.integers(low, high, shape, endpoint=True), dtype)
    return np.asarray(rng.uniform(low, high, shape), dtype)


def lay_out(values, layout, seed=0):
    """`values` in one of `LAYOUTS`. Only "broadcast" changes them, by repeating one slice."""
    rng = np.random.default_rng(seed)
    if layout == "contiguous" or values.ndim == 0 or values.size == 0:
        return values
    if layout == "broadcast":
        first = values.take([0], axis=rng.integers(values.ndim))
        strides = [0 if n == 1 else s for n, s in zip(first.shape, first.strides, strict=True)]
        return np.lib.stride_tricks.as_strided(first, values.shape, strides)
    if layout in ("channels_last", "permuted"):
        order = rng.permutation(values.ndim)
        if layout == "channels_last" and values.ndim > 1:
            order = [0, *range(2, values.ndim), 1]
        return values.transpose(order).copy().transpose(np.argsort(order))
    steps = rng.integers(1, 3, values.ndim) if layout == "sliced" else [1] * values.ndim
    window = tuple(slice(1, 1 + n * s, s) for n, s in zip(values.shape, steps, strict=True))
    # A kernel that strays outside the view reads poison.
    poison = np.nan if values.dtype.kind == "f" else 99
    outer = np.full([axis.stop for axis in window], poison, values.dtype)
    outer[window] = values
    return outer[window]


@st.composite
def shapes(draw, min_dims=0, max_dims=4, min_side=0, large=True):
    """Mostly small shapes. Some have a side with a vector tail; a few fill several threads."""
    side = st.sampled_from([n for n in (2, 3, 1, 4, 5, 2, 3, 1, 4, 7, 0) if n >= min_side])
    shape = draw(st.lists(side, min_size=min_dims, max_size=max_dims))
    if shape and large:
        elements = draw(st.sampled_from([0, 0, 0, 0, 0, 300, 300, 2_000, 2_000, 150_000]))
        axis = draw(st.integers(0, len(shape) - 1))
        shape[axis] += elements * shape[axis] // max(int(np.prod(shape)), 1)
    return tuple(shape)


@st.composite
def arrays(draw, shape=None, dtype=floats, low=-2, high=2, layouts=LAYOUTS):
    """Arrays of uniform values in any of `layouts`. `shape` and `dtype` may be strategies."""
    shape = shapes() if shape is None else shape
    shape, dtype = (draw(x) if isinstance(x, st.SearchStrategy) else x for x in (shape, dtype))
    seed = draw(st.integers(0, 2**16))
    values = sample(*shape, dtype=dtype, low=low, high=high, seed=seed)
    return lay_out(values, draw(st.sampled_from(layouts)), seed)


def as_tensor(array, device="cpu", requires_grad=False):
    """A leaf tensor with the array's values and strides, in memory of its own."""
    strides = [stride // array.itemsize for stride in array.strides]
    span = 1 + sum((n - 1) * s for n, s in zip(array.shape, strides, strict=True))
    memory = np.lib.stride_tricks.as_strided(array, [span * (array.size > 0)], [array.itemsize])
    tensor = ft.tensor(memory, device=device).as_strided(array.shape, strides)
    return tensor.detach().requires_grad_(requires_grad)


def channels_last(*shape, device="cpu"):
    """A tensor of normal noise whose axis 1 is innermost."""
    return ft.randn(*shape, device=device).movedim(1, -1).contiguous().movedim(-1, 1).detach()


def as_array(value):
    """A tensor on any device, or anything else that NumPy takes, as an array.

    bfloat16 comes as float32.
    """
    if not isinstance(value, ft.Tensor):
        return np.asarray(value)
    return (value.detach().float() if value.dtype == ft.bfloat16 else value).numpy(force=True)
