"""Convolutions, dense layers and table look-ups."""

from faltung import _native, _ops
from faltung._core.tensor import Tensor
from faltung.nn._arguments import Ints, Padding, refuse, shape_of, whole


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Slides filters `(O, C / groups, K)` along `(N, C, L)` or `(C, L)`, without flipping them.

    `padding` is a number of zeros for both ends, `[(before, after)]`, `"valid"` for none, `"same"`
    for `ceil(L / stride)` outputs, or `"causal"` so that no output sees a later input.
    """
    return _native.conv(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Slides filters `(O, C / groups, KH, KW)` over `(N, C, H, W)` or `(C, H, W)`.

    `padding` is a number of zeros, one per axis, `[(top, bottom), (left, right)]`, `"valid"` for
    none, or `"same"` for `ceil(size / stride)` outputs.
    """
    return _native.conv(2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Slides filters `(O, C / groups, KD, KH, KW)` through `(N, C, D, H, W)` or `(C, D, H, W)`.

    `padding` is a number of zeros, one per axis, a pair `(before, after)` per axis, `"valid"` for
    none, or `"same"` for `ceil(size / stride)` outputs.
    """
    return _native.conv(3, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """The adjoint of `conv1d`, with a weight `(C, O / groups, K)`. A stride upsamples.

    `padding` crops the output, and `output_padding` lengthens its end.
    """
    return _native.conv_transpose(
        1, input, weight, bias, stride, padding, output_padding, dilation, groups
    )


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """The adjoint of `conv2d`, with a weight `(C, O / groups, KH, KW)`. A stride upsamples.

    `padding` crops the output, and `output_padding` extends its bottom and right.
    """
    return _native.conv_transpose(
        2, input, weight, bias, stride, padding, output_padding, dilation, groups
    )


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """The adjoint of `conv3d`, with a weight `(C, O / groups, KD, KH, KW)`. A stride upsamples.

    `padding` crops the output, and `output_padding` lengthens the end of each axis.
    """
    return _native.conv_transpose(
        3, input, weight, bias, stride, padding, output_padding, dilation, groups
    )


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`, for an input `(..., I)` and a weight `(O, I)`."""
    return _native.linear(input, weight, bias)


def _check_indices(op: str, tensor: Tensor) -> None:
    if tensor.dtype not in (_native.int64, _native.int32):
        raise TypeError(f"{op}: expected int64 indices, but got {tensor.dtype}; use long()")


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` at the indices in `input`. Row `padding_idx` gets no gradient."""
    refuse("embedding", max_norm=max_norm, scale_grad_by_freq=scale_grad_by_freq, sparse=sparse)
    shape, (count, width) = shape_of("embedding", input), shape_of("embedding", weight, 2)
    _check_indices("embedding", input)
    indices = _native.reshape(input, (-1,))
    rows = _native.index_select(weight, 0, indices)
    if padding_idx is not None:
        is_padding = indices == padding_row("embedding", padding_idx, count)
        rows = _ops.where(is_padding.unsqueeze(1), rows.detach(), rows)
    return _native.reshape(rows, (*shape, width))


def padding_row(op: str, padding_idx: int, count: int) -> int:
    if not -count <= whole(op, "padding_idx", padding_idx) < count:
        raise IndexError(f"{op}: padding_idx {padding_idx} is out of range for {count} rows")
    return padding_idx % count


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Adds a last dimension that is 1 at each class index and 0 elsewhere.

    By default the largest index decides the number of classes.
    """
    shape = shape_of("one_hot", tensor)
    _check_indices("one_hot", tensor)
    if whole("one_hot", "num_classes", num_classes, -1) == -1:
        if not tensor.numel():
            raise ValueError("one_hot: an empty tensor needs num_classes")
        num_classes = max(int(_native.amax(tensor, None, False).item()) + 1, 0)
    zeros = _native.full((*shape, num_classes), 0, _native.int64, tensor.device)
    return _native.scatter(zeros, -1, tensor.unsqueeze(-1), 1, False)
