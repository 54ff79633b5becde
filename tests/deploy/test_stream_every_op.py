"""Every public op, streamed along each of its last two axes, is right or refused."""

import contextlib
import itertools

import pytest

import faltung as ft
from deploy.every_op import ELEMENTWISE, EXPRESSIONS, compiled, lines
from support import assert_close

EXAMPLE = (3, 4, 6, 8)

# These must stream along the last axis, like all elementwise ops.
MUST_STREAM = lines("""
    x.cumsum(2); x.softmax(2); x.log_softmax(2); x.sort(2); x.var((0, 2), keepdim=True); b.any(1)
    x.topk(1, 1, largest=False); F.normalize(x); x.diff(); x.unfold(3, 2, 2); x.flatten(1, 2)
    x.repeat_interleave(2, 3); x[:, [0, -1]]; ft.stack([x, y], 4); ft.arange(x.shape[3])
    F.conv2d(x, w(3, 4, 3, 2), w(3), 2, "same"); F.conv2d(x[0], w(2, 2, 1, 1), groups=2)
    nn.Conv2d(4, 2, 3, 2, 1)(x); nn.ConvTranspose2d(4, 2, 3, 2, 1, 1)(x); nn.BatchNorm2d(4)(x)
    F.max_pool2d(x, 3, 2, 1, ceil_mode=True); F.avg_pool2d(x, 3, 2, 1, ceil_mode=True)
    F.avg_pool2d(x, 3, 2, 1, True, False); F.avg_pool2d(x, 2, divisor_override=3)
    F.pad(x, (2, 1, 0, 1), "reflect"); F.pad(x, (-1, 2, 1, -1)); F.pixel_shuffle(x, 2)
    F.pixel_unshuffle(x, 2); F.interpolate(x, scale_factor=2, mode="bilinear")
    F.interpolate(x, scale_factor=2, mode="nearest"); F.local_response_norm(x, 3, 0.5)
    ft.stft(m, 4, 1, pad_mode="constant", return_complex=True).abs()
    ft.istft(ft.stft(m, 4, 1, pad_mode="constant", return_complex=True) * 1j, 4, 1)
""")
# These halve the axis, or take only its first frame.
EXCEPTIONS = ["F.glu(x, 3)", "x + y[:, :1, :, :1]"]


def leaves(result):
    return [result] if isinstance(result, ft.Tensor) else [x for y in result for x in leaves(y)]


def stream_of(function, inputs, dim):
    """None if it is refused."""
    with contextlib.suppress(NotImplementedError):
        return ft.stream(function, inputs(EXAMPLE), dim=dim)


def streaming_expressions(dim):
    return (expression for expression in EXPRESSIONS if stream_of(*compiled(expression), dim))


def in_chunks(stream, inputs, dim):
    parts, start, length = [], 0, inputs[0].shape[dim]
    for size in itertools.cycle([0, 1, 5, 2]):
        parts.append(
            leaves(stream(*(x.narrow(dim, start, min(size, length - start)) for x in inputs)))
        )
        if (start := start + size) >= length:
            break
    # The first chunk was empty, so its results show where time is.
    outputs = zip(*parts, leaves(stream.flush()), strict=True)
    return [ft.cat(pieces, list(pieces[0].shape).index(0)) for pieces in outputs]


@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_an_op_is_right_or_refused(expression, dim):
    function, make = compiled(expression)
    if (stream := stream_of(function, make, dim)) is None:
        assert dim == 2 or expression in EXCEPTIONS or expression not in MUST_STREAM + ELEMENTWISE
        return
    for length in EXAMPLE[dim], 24, 13:
        inputs = make((*EXAMPLE[:dim], length, *EXAMPLE[dim + 1 :]))
        try:
            expected = leaves(ft.freeze(function, make(EXAMPLE))(*inputs))
        except ValueError:
            with pytest.raises(ValueError, match="does not take"):
                in_chunks(stream, inputs, dim)
            continue
        for actual, wanted in zip(in_chunks(stream, inputs, dim), expected, strict=True):
            assert actual.dtype == wanted.dtype
            assert_close(actual, wanted)


def test_the_list_names_real_expressions():
    assert set(MUST_STREAM + EXCEPTIONS) <= set(EXPRESSIONS)
