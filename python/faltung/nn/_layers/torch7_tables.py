"""Torch7's containers for branching networks, and its layers that PyTorch has no twin for."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from faltung import _native
from faltung._core.tensor import Tensor
from faltung.nn import functional as F
from faltung.nn._arguments import checked_int, per_axis, shape_of
from faltung.nn._layers.base import Layer
from faltung.nn._layers.containers import Chain
from faltung.nn._module import Module


class ConcatTable(Chain):
    """Gives one input to each of the modules `args`, and returns the list of their outputs."""

    def forward(self, input: Any) -> list[Any]:
        return [child(input) for child in self]


class ParallelTable(Chain):
    """Applies each of the modules `args` to the matching entry of a list."""

    def forward(self, input: Sequence[Any]) -> list[Any]:
        if len(input) != len(self):
            raise ValueError(f"ParallelTable: expected {len(self)} inputs, but got {len(input)}")
        return [child(entry) for child, entry in zip(self, input, strict=True)]


class CAddTable(Module):
    """The sum of a list of tensors."""

    def forward(self, input: Sequence[Tensor]) -> Tensor:
        if isinstance(input, Tensor) or len(input) == 0:
            raise ValueError("CAddTable: expected a list of at least one tensor")
        return functools.reduce(operator.add, input)


class JoinTable(Layer):
    """Concatenates a list of tensors along `dim`, which counts from 0.

    For inputs of more than `num_input_dims` dimensions, `dim` does not count the batch.
    """

    _repr_fields = ("dim", "num_input_dims")

    def __init__(self, dim: int, num_input_dims: int | None = None) -> None:
        super().__init__()
        self.dim = checked_int("JoinTable", "dim", dim)
        self.num_input_dims = num_input_dims

    def forward(self, input: Sequence[Tensor]) -> Tensor:
        rank = len(shape_of("JoinTable", input[0])) if len(input) else 0
        batched = self.num_input_dims is not None and rank > self.num_input_dims
        return _native.cat(input, self.dim + (batched and self.dim >= 0))


class MulConstant(Layer):
    """Multiplies its input by the number `constant`."""

    _repr_fields = ("constant",)

    def __init__(self, constant: float) -> None:
        super().__init__()
        self.constant = constant

    def forward(self, input: Tensor) -> Tensor:
        return input * self.constant


def _sizes(op: str, sizes: tuple[Any, ...], least: int) -> tuple[int, ...]:
    given = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes
    return tuple(checked_int(op, "a size", size, least) for size in given)


class View(Layer):
    """Gives each sample the shape `size`, and makes a batch dimension of any surplus.

    A batch of one is left out, unless the input has more dimensions than `num_input_dims`. A -1 in
    `size` takes up the rest of the last `num_input_dims` dimensions, by default of all.
    """

    _repr_fields = ("size", "num_input_dims")

    def __init__(self, *size: int | Sequence[int], num_input_dims: int | None = None) -> None:
        super().__init__()
        self.size = _sizes("View", size, -1)
        self.num_input_dims = num_input_dims

    def forward(self, input: Tensor) -> Tensor:
        shape = shape_of("View", input)
        leading = max(len(shape) - (self.num_input_dims or len(shape)), 0)
        known, sample = abs(math.prod(self.size)), math.prod(shape[leading:])
        if not known or sample % known:
            raise ValueError(f"View: an input of shape {shape} does not divide into {self.size}")
        size = [sample // known if n == -1 else n for n in self.size]
        batch = input.numel() // max(math.prod(size), 1)
        return _native.reshape(input, size if batch == 1 and not leading else [batch, *size])


class Reshape(Layer):
    """Gives each sample of a batch the shape `size`.

    The input is one sample if `batch_mode` is false, or if that is None and the input has just the
    elements of one, and a first size other than 1.
    """

    _repr_fields = ("size", "batch_mode")

    def __init__(self, *size: int | Sequence[int], batch_mode: bool | None = None) -> None:
        super().__init__()
        self.size = _sizes("Reshape", size, 0)
        self.batch_mode = batch_mode

    def forward(self, input: Tensor) -> Tensor:
        batch, batched = shape_of("Reshape", input)[:1], self.batch_mode
        if batched is None:
            batched = input.numel() != math.prod(self.size) or batch == (1,)
        return _native.reshape(input, batch + self.size if batched else self.size)


class TemporalMaxPooling(Layer):
    """The largest value of each feature in windows of frames, for `(T, I)` or `(N, T, I)`.

    A window has `kw` frames. One starts every `dw` frames, which defaults to `kw`.
    """

    _repr_fields = ("kw", "dw")

    def __init__(self, kw: int, dw: int | None = None) -> None:
        super().__init__()
        window = kw, kw if dw is None else dw
        self.kw, self.dw = per_axis("TemporalMaxPooling", "kw and dw", window, 2, 1)

    def forward(self, input: Tensor) -> Tensor:
        shape_of("TemporalMaxPooling", input, 2, 3)
        pooled = F.max_pool1d(_native.transpose(input, -1, -2), self.kw, self.dw)
        return _native.transpose(pooled, -1, -2)


class Torch7Dropout(Layer):
    """The dropout of older files: of elements or whole `maps`, and scaled in evaluation instead."""

    _repr_fields = ("p", "maps")

    def __init__(self, p: float, maps: bool) -> None:
        super().__init__()
        self.p, self.maps = p, maps

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return input * (1 - self.p)
        shape = (*input._shape[:-2], 1, 1) if self.maps else input._shape
        return input * (input.new_empty(shape).uniform_() >= self.p)


class Torch7SoftMax(Layer):
    """The softmax of files, or its logarithm: over a vector's entries or an image's channels."""

    _repr_fields = ("log",)

    def __init__(self, log: bool) -> None:
        super().__init__()
        self.log = log

    def forward(self, input: Tensor) -> Tensor:
        dim = -1 if len(shape_of("SoftMax", input, 1, 2, 3, 4)) <= 2 else -3
        return (_native.log_softmax if self.log else _native.softmax)(input, dim)
