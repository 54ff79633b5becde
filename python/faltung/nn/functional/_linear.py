"""Convolutions, dense layers and table look-ups."""

from faltung import _native, _ops
from faltung._core.tensor import Tensor
from faltung.nn._arguments import Ints, Padding, checked_int, refuse, shape_of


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
    for `ceil(L / stride)` outputs, or `"causal"` so that no output sees a later input. The other
    arguments are those of `conv2d`.

    Examples:
        >>> F.conv1d(ft.tensor([[1.0, 2.0, 4.0]]), ft.tensor([[[-1.0, 1.0]]]), padding="causal")
        tensor([[1., 1., 2.]])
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
    """Slides filters over images, without flipping them.

    Args:
        input: the images, `(N, C, H, W)` or `(C, H, W)`.
        weight: the `O` filters, `(O, C / groups, KH, KW)`.
        bias: a number to add to each output channel, `(O,)`.
        stride: how far a filter moves from one output to the next, as one number or a pair.
        padding: the number of zeros at both ends of each axis, as one number or a pair. It may also
            be `[(top, bottom), (left, right)]`, `"valid"` for none, or `"same"` for
            `ceil(size / stride)` outputs.
        dilation: the distance between neighbouring taps of a filter, as one number or a pair.
        groups: splits the channels into this many groups, each with filters of its own.

    Returns:
        A tensor `(N, O, H_out, W_out)`, with the sizes that `nn.Conv2d` gives.

    Examples:
        >>> F.conv2d(ft.ones(1, 1, 3, 3), ft.ones(1, 1, 2, 2))
        tensor([[[[4., 4.],
                  [4., 4.]]]])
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

    The arguments are those of `conv2d`, for three axes.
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
    """The transposed convolution of `(N, C, L)` or `(C, L)`, which its stride lengthens.

    `weight` is `(C, O / groups, K)` and `bias` is `(O,)`. The other arguments and the size of the
    output are those of `nn.ConvTranspose2d`.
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
    """The transposed convolution of `(N, C, H, W)` or `(C, H, W)`, which its stride enlarges.

    `weight` is `(C, O / groups, KH, KW)` and `bias` is `(O,)`. The other arguments and the size of
    the output are those of `nn.ConvTranspose2d`.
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
    """The transposed convolution of `(N, C, D, H, W)` or `(C, D, H, W)`.

    `weight` is `(C, O / groups, KD, KH, KW)` and `bias` is `(O,)`. The other arguments and the size
    of the output are those of `nn.ConvTranspose2d`.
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
    """The rows of `weight` at the indices in `input`.

    The other arguments are those of `nn.Embedding`.
    """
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
    if not -count <= checked_int(op, "padding_idx", padding_idx) < count:
        raise IndexError(f"{op}: padding_idx {padding_idx} is out of range for {count} rows")
    return padding_idx % count


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Adds a last dimension that is 1 at each class index and 0 elsewhere.

    Its size is `num_classes`, or for -1 one more than the largest index.

    Examples:
        >>> F.one_hot(ft.tensor([2, 0]), num_classes=3)
        tensor([[0, 0, 1],
                [1, 0, 0]])
    """
    shape = shape_of("one_hot", tensor)
    _check_indices("one_hot", tensor)
    if checked_int("one_hot", "num_classes", num_classes, -1) == -1:
        if not tensor.numel():
            raise ValueError("one_hot: an empty tensor needs num_classes")
        num_classes = max(int(_native.amax(tensor, None, False).item()) + 1, 0)
    zeros = _native.full((*shape, num_classes), 0, _native.int64, tensor.device)
    return _native.scatter(zeros, -1, tensor.unsqueeze(-1), 1, False)
