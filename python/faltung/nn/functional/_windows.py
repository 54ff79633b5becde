"""Sliding windows as the columns of a matrix, and back."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from faltung import _native
from faltung._core.sizes import present
from faltung._core.tensor import Tensor
from faltung.nn._arguments import Ints, per_axis, shape_of

Pair = tuple[int, ...]


def unfold(
    input: Tensor, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1
) -> Tensor:
    """The `L` windows of `(N, C, H, W)` as the columns of `(N, C * KH * KW, L)`.

    The batch dimension may be missing. A convolution is a matrix product with the result. The
    arguments are those of `nn.Unfold`.
    """
    shape = shape_of("unfold", input, 3, 4)
    return _Windows.checked("unfold", shape[-2:], kernel_size, dilation, padding, stride).cut(input)


def fold(
    input: Tensor,
    output_size: Ints,
    kernel_size: Ints,
    dilation: Ints = 1,
    padding: Ints = 0,
    stride: Ints = 1,
) -> Tensor:
    """The adjoint of `unfold`: adds the columns of `(N, C * KH * KW, L)` into `(N, C, H, W)`.

    `output_size` is `(H, W)`. The other arguments are those of `nn.Unfold`.
    """
    shape, size = shape_of("fold", input, 2, 3), per_axis("fold", "output_size", output_size, 2, 0)
    windows = _Windows.checked("fold", size, kernel_size, dilation, padding, stride)
    taps, count = math.prod(windows.kernel), math.prod(windows.counts)
    if shape[-2] % taps or shape[-1] != count:
        raise ValueError(
            f"fold: expected {count} columns whose length is a multiple of {taps}, "
            f"but got shape {shape}"
        )
    return windows.add_up(input)


@dataclass(frozen=True)
class _Windows:
    """Each field has an entry for the height and one for the width."""

    size: Pair
    kernel: Pair
    dilation: Pair
    padding: Pair
    stride: Pair
    counts: Pair

    @classmethod
    def checked(
        cls, op: str, size: Pair, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints
    ) -> "_Windows":
        given = {"kernel_size": kernel, "dilation": dilation, "padding": padding, "stride": stride}
        k, d, p, s = (per_axis(op, n, v, 2, int(n != "padding")) for n, v in given.items())
        counts = tuple((size[i] + 2 * p[i] - d[i] * (k[i] - 1) - 1) // s[i] + 1 for i in (0, 1))
        if min(map(present, counts)) < 1:
            raise ValueError(
                f"{op}: a kernel {k} with dilation {d} does not fit size {size} with padding {p}"
            )
        return cls(size, k, d, p, s, counts)

    def _view(self, padded: Tensor) -> Tensor:
        """`(..., C, KH, KW, rows, columns)`."""
        view, first = padded, padded.ndim - 2
        for axis, (size, dilation) in enumerate(zip(self.kernel, self.dilation, strict=True)):
            view = _native.unfold(view, first + axis, dilation * (size - 1) + 1, self.stride[axis])
            view = _native.narrow(view, -1, 0, size, dilation)
        return _native.permute(view, (*range(first), first + 2, first + 3, first, first + 1))

    def cut(self, image: Tensor) -> Tensor:
        def run(values: Tensor) -> Tensor:
            if any(self.padding):
                values = _native.constant_pad(values, [(p, p) for p in self.padding], 0)
            view = self._view(values)
            columns = _native.empty(view._shape, values.dtype, values.device)
            _native.copy_(columns, view)
            rows = math.prod(view._shape[-5:-2])
            return _native.view(columns, (*view._shape[:-5], rows, math.prod(self.counts)))

        return _linear_op("unfold", image, run, self.add_up)

    def add_up(self, columns: Tensor) -> Tensor:
        def run(values: Tensor) -> Tensor:
            *batch, rows, _ = values._shape
            leading = *batch, rows // math.prod(self.kernel)
            padded = (n + 2 * p for n, p in zip(self.size, self.padding, strict=True))
            image = _native.full((*leading, *padded), 0, values.dtype, values.device)
            target = self._view(image)
            source = _native.reshape(values, target._shape)
            runs = map(self._separate_taps, (0, 1)) if image.numel() else [[], []]
            for taps in itertools.product(*runs):
                target[..., *taps, :, :].add_(source[..., *taps, :, :])
            sides = [(-p, -p) for p in self.padding]
            return _native.constant_pad(image, sides, 0) if any(self.padding) else image

        return _linear_op("fold", columns, run, self.cut)

    def _separate_taps(self, axis: int) -> list[slice]:
        """Runs of taps within which no two windows meet, so that one addition serves them all."""
        run = -(-self.stride[axis] // self.dilation[axis])
        return [slice(first, first + run) for first in range(0, self.kernel[axis], run)]


def _linear_op(
    name: str, input: Tensor, run: Callable[[Tensor], Tensor], adjoint: Callable[[Tensor], Tensor]
) -> Tensor:
    if not (input.requires_grad and _native.is_grad_enabled()):
        return run(input)

    def rule(grads: list[Tensor | None], _needed: object) -> list[Tensor]:
        return [adjoint(grad) for grad in grads if grad is not None]

    return _native.record_function(name, [input], [run(_native.detach(input))], rule)[0]
