"""A size reaches the graph as the formula that forward used."""

import contextlib
import functools
import io
import json
import logging
import math
import sys

import numpy as np
import pytest

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from support import assert_close
from support.deploy import Forward
from support.recorded import (
    RefusedError,
    along,
    assert_right,
    assert_right_or_refused,
    frozen_file,
    onnx_file,
    values,
)


def mean_of_a_crop(x):
    y = x[..., :40]
    return y.sum(-1) / y.shape[-1]


def crop_or_pad(x, length=20):
    y = x[..., :length]
    return F.pad(y, (0, length - y.shape[-1]))


def crop_or_pad_by_max(x):
    return F.pad(x, (0, max(20 - x.shape[-1], 0)))[..., :20]


def same_padding(x):
    total = max((math.ceil(x.shape[2] / 2) - 1) * 2 + 3 - x.shape[2], 0)
    return F.max_pool1d(F.pad(x, (total // 2, total - total // 2)), 3, 2)


def write_to_a_crop(x):
    y = x.clone()
    y[..., 3:20] = 0
    y[..., -30:] *= 2
    return y


def prints(x):
    print(f"got {x.shape},", x.shape[2])
    return x / x.shape[2]


def logs(x):
    logging.getLogger("model").error("got %s", x.shape)
    sys.stderr.write(f"{x.shape}\n")
    if x.ndim: print(x.shape, file=sys.stderr)  # fmt: skip # noqa: E701
    return x / x.shape[2]


def reads_what_it_prints(x):
    text = io.StringIO()
    print(x.shape[2], file=text)
    return x * len(text.getvalue())


def keeps_what_it_prints(x):
    print(text := str(x.shape[2]))
    return x * len(text)


def length_of(view):
    return lambda x: (y := view(x), x * y.shape[-1])


def test_the_mean_of_a_crop(record):
    assert record(mean_of_a_crop, ft.randn(1, 1, 64))(ft.ones(1, 1, 10))[0].item() == 1


@pytest.mark.parametrize("length", [8000, 16000, 16001])
def test_one_second_of_audio_is_one_second_long(record, length):
    one_second = functools.partial(crop_or_pad, length=16000)
    assert_right(record(one_second, ft.randn(1, 1, 16000)), one_second, values(1, 1, length))


# Each takes (N, C, L) for any L.
FOLLOWED = {
    "divide": lambda x: x * (x.shape[2] / 3),
    "divide by a size": lambda x: x * (1 / x.shape[2]) + x.shape[1] / x.shape[2],
    "ceil": lambda x: x[..., : math.ceil(x.shape[2] / 3)],
    "ceil of a coarse step": lambda x: x * math.ceil(x.shape[2] / 500),
    "ceil below zero": lambda x: x * math.ceil((8 - x.shape[2]) / 3),
    "ceil beyond float32": lambda x: x.long() + math.ceil((x.shape[2] * 2**26 + 1) / 2),
    "floor": lambda x: F.pad(x, (0, math.floor(x.shape[2] / 4))),
    "floor below zero": lambda x: x * math.floor((8 - x.shape[2]) / 3),
    "floor of a rounded product": lambda x: x * math.floor(x.shape[2] / 49 * 49),
    "coarse division": lambda x: x * (1 + x.shape[2] // 500),
    "remainder below zero": lambda x: x * ((8 - x.shape[2]) % 3) + (8 - x.shape[2]) // 3,
    "min": lambda x: x[..., : min(x.shape[2], 20)] / min(20, x.shape[2]),
    "max": lambda x: F.pad(x, (max(x.shape[2] - 20, 0), max(0, 20 - x.shape[2]))),
    "min of several": lambda x: x * min(x.shape) + max(x.shape[1], x.shape[2], 7),
    "round": lambda x: x * round(x.shape[2] / 2),
    "int of a share": lambda x: x[..., : int(x.shape[2] * 0.3)],
    "int of a share that float32 rounds up": lambda x: x[..., : int(0.7 * x.shape[2])],
    "int below zero": lambda x: x * int((8 - x.shape[2]) / 3),
    "float": lambda x: x / float(x.shape[2]),
    "root": lambda x: x * x.shape[2] ** 0.5,
    "inverse root": lambda x: x * x.shape[2] ** -0.5,
    "integers times a float": lambda x: ft.arange(x.shape[2]) * (1 / x.shape[2]),
    "integers below a float": lambda x: ft.arange(x.shape[2]) < x.shape[2] / 2,
    "choice of a float": lambda x: ft.where(x > 0, x.shape[2] / 3, 1),
    "alpha of elu": lambda x: F.elu(x, x.shape[2] / 10),
    "negative power": lambda x: x * x.shape[2] ** -1 + 2 ** -x.shape[1],
    "abs": lambda x: x * abs(x.shape[2] - 10),
    "floor division of a float": lambda x: x * (x.shape[2] // 2.5) + x.shape[2] % 2.5,
    "head": length_of(lambda x: x[..., :20]),
    "tail": length_of(lambda x: x[..., -20:]),
    "middle": length_of(lambda x: x[..., 4:20]),
    "steps": length_of(lambda x: x[..., 1:30:4]),
    "all but the ends": length_of(lambda x: x[..., 3:-3]),
    "slice of a slice": length_of(lambda x: x[..., :30][..., -20:][..., 1:]),
    "bound that changes sign": length_of(lambda x: x[..., x.shape[2] - 10 :]),
    "long stride": length_of(lambda x: F.max_pool1d(x, 1, 100)),
    "reshape of a crop": lambda x: (y := x[..., :20]).reshape(y.shape[0], y.shape[1] * y.shape[2]),
    "like a crop": lambda x: ft.ones_like(x[..., :20]).cumsum(2),
    "flip of a crop": lambda x: x[..., :20].flip(2),
    "resize to a crop": lambda x: F.interpolate(x[..., :3], x[..., :20].shape[2:], mode="linear"),
    "tensor_split": lambda x: x.tensor_split(3, 2),
    "tensor_split at places": lambda x: x.tensor_split([2, 20], 2),
    "split by sizes": lambda x: x.split([x.shape[2] // 3, x.shape[2] - x.shape[2] // 3], 2),
    "linspace": lambda x: x + ft.linspace(-1, 1, x.shape[2]),
    "linspace to a size": lambda x: x[..., :1] + ft.linspace(0, x.shape[2] - 1, 5),
    "arange": lambda x: x + ft.arange(x.shape[2]) / x.shape[2],
    "arange in steps": lambda x: x[..., ::3] + ft.arange(0, x.shape[2], 3),
    "arange down": lambda x: x + ft.arange(x.shape[2] - 1, -1, -1),
    "arange of floats": lambda x: x + ft.arange(0.5, x.shape[2]),
    "roll back": lambda x: x.roll(-8, -1),
    "roll on": lambda x: x.roll(20, -1),
    "roll by a size": lambda x: x.roll(x.shape[2] // 2, -1),
    **{
        f.__name__: f
        for f in [mean_of_a_crop, crop_or_pad, crop_or_pad_by_max, same_padding, write_to_a_crop]
    },
    "print": prints,
    "log": logs,
}
SHAPES = [(2, 3, length) for length in (16, 64, 1, 2, 3, 5, 7, 10, 11, 19, 20, 21, 49, 90)]
SHAPES += [(1, 4, 33), (5, 2, 601)]


@pytest.mark.parametrize("length", [16, 64])
@pytest.mark.parametrize("name", FOLLOWED)
def test_a_formula_holds_for_any_size(record, name, length):
    run = record(FOLLOWED[name], values(2, 3, length))
    for shape in SHAPES:
        assert_right(run, FOLLOWED[name], values(*shape))


# Python's own conversions may leave a guard in place of a formula.
CONVERTED = {
    "round to digits": lambda x: x * round(x.shape[2] / 7, 1) + round(x.shape[2], -1),
    "math.sqrt": lambda x: x / math.sqrt(x.shape[2]),
    "math.log2": lambda x: x * math.ceil(math.log2(x.shape[2])),
    "numpy.ceil": lambda x: x * int(np.ceil(x.shape[2] / 100)),
    "comparison of a float": lambda x: x.sin() if x.shape[2] / 100 > 0.5 else x.cos(),
    "is_integer": lambda x: x * (x.shape[2] / 8).is_integer(),
    "sorted": lambda x: x * sorted([x.shape[2], 20, 80])[1],
    "tensor of sizes": lambda x: x[..., :1] * ft.tensor(x.shape),
    "tensor of a float": lambda x: x * ft.tensor([x.shape[2] / 2]) + ft.tensor(1 / x.shape[2]),
    "power that may be a fraction": lambda x: x * 2 ** (x.shape[2] % 20 - 10),
    "scale factor": lambda x: F.interpolate(x, scale_factor=32 / x.shape[2], mode="linear"),
    "slope": lambda x: F.leaky_relu(x, 1 / x.shape[2]),
    "eps": lambda x: F.group_norm(x, 1, eps=x.shape[2] / 100),
    "step of a slice": lambda x: x[..., :: x.shape[2] // 100 + 1],
    "str": lambda x: x * len(str(x.shape[2])),
    "repr": lambda x: x * len(repr(x.shape[2])),
    "format": lambda x: x * len(f"{x.shape[2]:d}"),
    "percent": lambda x: x * len("%d" % x.shape[2]),  # noqa: UP031
    "text of a float": lambda x: x * len(f"{x.shape[2] / 10:.0f}"),
    "text of a shape": lambda x: x * len(str(x.shape)),
    "text and back": lambda x: x * int(f"{x.shape[2]}"),
    "json": lambda x: x * len(json.dumps(x.shape[2], default=int)),
    "printed and read back": reads_what_it_prints,
    "printed and kept": keeps_what_it_prints,
    "key": lambda x: x * {16: 2, 601: 3}.get(x.shape[2], 5),
    "key of a float": lambda x: x * {8.0: 2, 300.5: 3}.get(x.shape[2] / 2, 5),
    "key of a shape": lambda x: x * {(2, 3, 16): 2, (5, 2, 601): 3}.get(x.shape, 5),
    "key of text": lambda x: x * {"601": 3}.get(str(x.shape[2]), 5),
    "member": lambda x: x * (2 + (x.shape[2] in {1, 601})),
    "index of a list": lambda x: x * [2, 3, 5][x.shape[2] // 300],
}


@pytest.mark.parametrize("name", CONVERTED)
def test_a_size_made_a_number_or_text_or_a_key_is_right_or_refused(record, name):
    model, example = CONVERTED[name], values(2, 3, 16)
    assert_right(along(record)(model, example), model, example)
    with contextlib.suppress(RefusedError):
        run = record(model, example)
        assert_right(run, model, example)
        for shape in SHAPES:
            assert_right_or_refused(run, model, values(*shape))


@pytest.mark.parametrize("name", CONVERTED)
def test_a_frozen_module_records_what_its_graph_refuses(name):
    model = Forward(lambda m, x: CONVERTED[name](x))
    frozen = ft.freeze(model, values(2, 3, 16))
    for shape in (2, 3, 5), (2, 3, 90), (5, 2, 601), (2, 3, 16):
        assert_close(frozen(values(*shape)), model(values(*shape)))


@pytest.mark.parametrize(
    "cut",
    [lambda x: x.chunk(2, 2), lambda x: x.chunk(3, 2), lambda x: x.split(9, 2)],
    ids=["halves", "thirds", "nines"],
)
def test_pieces_follow_the_size_for_as_long_as_there_are_as_many(record, cut):
    example = values(2, 3, 16)
    run = record(cut, example)
    for x in (values(1, 2, length) for length in [*range(1, 21), 601]):
        if len(cut(x)) == len(cut(example)):
            assert_right(run, cut, x)
        else:
            with pytest.raises(RefusedError):
                run(x)


@pytest.mark.parametrize(("recorded", "other"), [(16, 1), (1, 16)])
@pytest.mark.parametrize("squeeze", [lambda x: x.squeeze(-1), ft.squeeze], ids=["one", "all"])
def test_squeeze_never_keeps_the_rank_of_the_example(record, squeeze, recorded, other):
    run = along(record, 0)(squeeze, values(2, 4, recorded))
    assert_right(run, squeeze, values(3, 4, recorded))
    with contextlib.suppress(RefusedError):
        assert_right(record(squeeze, values(2, 4, recorded)), squeeze, values(2, 4, other))


@pytest.mark.parametrize(
    "options",
    [{"pad_mode": "constant"}, {"pad_mode": "reflect"}, {"center": False, "hop_length": 100}],
    ids=str,
)
def test_a_spectrogram_of_another_length(record, options):
    def magnitudes(x):
        return ft.stft(x, 512, window=ft.hann_window(512), return_complex=True, **options).abs()

    run = record(magnitudes, values(1, 16000))
    for shape in (1, 48000), (3, 777), (2, 512):
        assert_right(run, magnitudes, values(*shape))


@pytest.mark.parametrize("pool", [F.adaptive_avg_pool2d, F.adaptive_max_pool2d])
@pytest.mark.parametrize("size", [(None, 1), (1, None), (None, None), (None, 3)], ids=str)
def test_an_adaptive_pool_keeps_the_axis_that_is_none(record, pool, size):
    def forward(x):
        return pool(x[:, :, :20], size)

    # ONNX has no adaptive pool, so an axis that is cut into several windows stays fixed there.
    run = (along(record, 0, 1, 2) if 3 in size else record)(forward, values(1, 2, 24, 6))
    width = 6 if 3 in size and record is onnx_file else 11
    for shape in (1, 2, 24, 6), (3, 1, 1, width), (2, 3, 7, width), (1, 2, 40, width):
        assert_right(run, forward, values(*shape))


def test_same_padding_before_a_strided_convolution(record):
    def same(m, x):
        total = (math.ceil(x.shape[2] / 2) - 1) * 2 + 3 - x.shape[2]
        return m.conv(F.pad(x, (total // 2, total - total // 2)))

    model = Forward(same, conv=nn.Conv1d(2, 2, 3, 2))
    run = along(record, 0, 2)(model, values(1, 2, 16))
    for length in 1, 2, 11, 16, 40:
        assert_right(run, model, values(3, 2, length))


def test_a_size_that_weights_decide_pins_nothing(record):
    def forward(m, x):
        y = m.conv(x)
        return sum(y[:, channel] for channel in range(y.shape[1])) / math.sqrt(y.shape[1])

    model = Forward(forward, conv=nn.Conv1d(2, 3, 3))
    assert_right(along(record, 0, 2)(model, values(1, 2, 16)), model, values(4, 2, 7))


def test_a_loop_over_blocks_takes_sizes_with_as_many():
    def peaks(x):
        return ft.stack([x[..., start : start + 8].amax(2) for start in range(1, x.shape[2], 8)])

    run = frozen_file(peaks, values(1, 2, 20))
    for length in 18, 25:
        assert_right(run, peaks, values(3, 2, length))
    for length in 17, 26:
        with pytest.raises(RefusedError, match="loops over a size"):
            run(values(3, 2, length))


def test_a_convolution_by_a_second_input():
    seen = set()

    def correlate(image, template):
        seen.add((image.detach().nbytes == 4 * 3 * 16 * 16, template.nbytes == 4 * 4 * 3 * 3 * 3))
        return F.conv2d(image, template)

    ft.freeze(correlate, (values(1, 3, 16, 16), values(4, 3, 3, 3)))
    assert seen == {(True, True)}
    run = frozen_file(F.conv2d, values(1, 3, 16, 16), values(4, 3, 3, 3))
    assert_right(run, F.conv2d, values(2, 3, 9, 20), values(4, 3, 3, 3))
    assert_right_or_refused(run, F.conv2d, values(2, 5, 9, 20), values(2, 5, 4, 2))
