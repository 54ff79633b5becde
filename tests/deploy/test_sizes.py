"""A size reaches the graph as the formula that forward used, or leaves a guard that says where."""

import contextlib
import functools
import inspect
import io
import itertools
import json
import logging
import math
import re
import sys

import numpy as np
import pytest
from onnx.helper import make_node as node

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from hard_use.limits import linux, memory, run_alone
from onnx_files.onnx_support import run_in_runtime, save
from support import assert_close, sample
from support.deploy import Forward
from support.recorded import RefusedError, assert_same, eager, frozen_file, onnx_file


@pytest.fixture(params=[frozen_file, onnx_file])
def record(request):
    """Runs a test on each kind of file."""
    return request.param


def along(record, *axes):
    """ONNX needs to be told which axes stay open, when weights or the model fix the others."""
    return functools.partial(record, axes=axes) if record is onnx_file else record


def values(*shape):
    return ft.tensor(sample(*shape))


def assert_right(run, model, *inputs):
    assert_same(run(*inputs), eager(model, *inputs))


def assert_right_or_refused(run, model, *inputs):
    with contextlib.suppress(RefusedError):
        assert_right(run, model, *inputs)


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


# Each leads from `x`, of shape (N, 4, L), to `y`. `shape` and `length` are given.
FLOAT, INT64 = 1, 7
IMPORTED = {
    "expand": [
        node("ReduceL2", ["x", "one"], ["norm"]),
        node("Expand", ["norm", "shape"], ["norms"]),
        node("Div", ["x", "norms"], ["y"]),
    ],
    "reshape": [
        node("Slice", ["shape", "zero", "one"], ["batch"]),
        node("Mul", ["length", "two"], ["double"]),
        node("Concat", ["batch", "two", "double"], ["target"], axis=0),
        node("Reshape", ["x", "target"], ["y"]),
    ],
    "half": [
        node("Add", ["length", "one"], ["more"]),
        node("Div", ["more", "two"], ["half"]),
        node("Slice", ["x", "zero", "half", "two"], ["y"]),
    ],
    "division towards zero": [
        node("Sub", ["ten", "length"], ["rest"]),
        node("Div", ["rest", "three"], ["third"]),
        node("Cast", ["third"], ["factor"], to=FLOAT),
        node("Mul", ["x", "factor"], ["y"]),
    ],
    "pad to a multiple": [
        node("Cast", ["length"], ["real"], to=FLOAT),
        node("Div", ["real", "eight"], ["blocks"]),
        node("Ceil", ["blocks"], ["whole"]),
        node("Mul", ["whole", "eight"], ["padded"]),
        node("Cast", ["padded"], ["total"], to=INT64),
        node("Sub", ["total", "length"], ["extra"]),
        node("Concat", [*["zero"] * 5, "extra"], ["pads"], axis=0),
        node("Pad", ["x", "pads"], ["y"]),
    ],
    "crop or pad": [
        node("Min", ["length", "ten"], ["kept"]),
        node("Slice", ["x", "zero", "kept", "two"], ["crop"]),
        node("Sub", ["ten", "length"], ["rest"]),
        node("Max", ["rest", "zero"], ["extra"]),
        node("Concat", [*["zero"] * 5, "extra"], ["pads"], axis=0),
        node("Pad", ["crop", "pads"], ["y"]),
    ],
    "pad by a clipped float": [
        node("Cast", ["length"], ["real"], to=FLOAT),
        node("Sub", ["eight", "real"], ["rest"]),
        node("Clip", ["rest", "nothing"], ["clipped"]),
        node("Cast", ["clipped"], ["extra"], to=INT64),
        node("Concat", [*["zero"] * 5, "extra"], ["pads"], axis=0),
        node("Pad", ["x", "pads"], ["y"]),
    ],
    "join a part that may be empty": [
        node("Slice", ["x", "ten", "length", "two"], ["tail"]),
        node("Concat", ["tail", "x"], ["y"], axis=2),
    ],
    "resize by a fraction": [node("Resize", ["x", "", "scales"], ["y"], mode="linear")],
    "resize": [
        node("Slice", ["shape", "zero", "two"], ["leading"]),
        node("Mul", ["length", "three"], ["triple"]),
        node("Concat", ["leading", "triple"], ["sizes"], axis=0),
        node("Resize", ["x", "", "", "sizes"], ["y"], mode="linear"),
    ],
    "positions": [
        node("Squeeze", ["length"], ["count"]),
        node("Squeeze", ["zero"], ["start"]),
        node("Squeeze", ["one"], ["step"]),
        node("Range", ["start", "count", "step"], ["places"]),
        node("Cast", ["places"], ["positions"], to=FLOAT),
        node("Add", ["x", "positions"], ["y"]),
    ],
    "mean by the count": [
        node("ReduceProd", ["shape"], ["count"]),
        node("Cast", ["count"], ["real"], to=FLOAT),
        node("ConstantOfShape", ["shape"], ["zeros"]),
        node("Add", ["zeros", "real"], ["counts"]),
        node("Div", ["x", "counts"], ["y"]),
    ],
    "expand as PyTorch writes it": [
        node("Neg", ["one"], ["any"]),
        node("Concat", ["any", "any", "length"], ["wanted"], axis=0),
        node("Equal", ["wanted", "any"], ["is_kept"]),
        node("Where", ["is_kept", "one", "wanted"], ["target"]),
        node("ReduceMean", ["x", "two"], ["mean"]),
        node("Expand", ["mean", "target"], ["y"]),
    ],
    "split": [
        node("Div", ["length", "three"], ["first"]),
        node("Sub", ["length", "first"], ["second"]),
        node("Concat", ["first", "second"], ["sizes"], axis=0),
        node("Split", ["x", "sizes"], ["a", "b"], axis=2),
        node("Concat", ["b", "a"], ["y"], axis=2),
    ],
}


@pytest.mark.parametrize("name", IMPORTED)
def test_the_shape_arithmetic_of_an_imported_graph(record, name, tmp_path):
    start = [node("Shape", ["x"], ["shape"]), node("Gather", ["shape", "two"], ["length"])]
    numbers = {"zero": [0], "one": [1], "two": [2], "three": [3], "ten": [10]}
    floats = {"nothing": 0, "eight": 8, "scales": [1, 1, 1.3]}
    numbers |= {key: np.float32(value) for key, value in floats.items()}
    path = save(tmp_path / "in.onnx", start + IMPORTED[name], {"x": sample(1, 4, 16)}, numbers)
    run = along(record, 0, 2)(ft.onnx.load(path), values(1, 4, 16))
    for shape in (1, 4, 16), (3, 4, 16), (2, 4, 5), (1, 4, 1), (3, 4, 41):
        assert_same(run(values(*shape)), run_in_runtime(path, sample(*shape)))


def guarded(x):
    if x.shape[0] > 4:  # batch
        x = -x
    x = sum(x[:, channel] for channel in range(x.shape[1]))  # channels
    x = x * {5: 2}.get(x.shape[1], 3)  # height
    return ft.stack(x.split(4, 2)[:1])  # width


def lines_named(error):
    """The comments of the lines of `guarded` that a message points to."""
    lines, first = inspect.getsourcelines(guarded)
    comments = {first + place: line.partition("# ")[2].strip() for place, line in enumerate(lines)}
    places = re.findall(r"(\w+\.py):(\d+)", str(error))
    assert {file for file, _ in places} == {"test_sizes.py"}
    return [comments.get(int(line)) for _, line in places]


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ((5, 3, 5, 8), "batch"),
        ((2, 4, 5, 8), "channels"),
        ((2, 3, 6, 8), "height"),
        ((2, 3, 5, 13), "width"),
    ],
)
def test_a_refusal_gives_one_reason_and_the_line_of_forward(shape, cause):
    run = frozen_file(guarded, values(2, 3, 5, 8))
    assert_right(run, guarded, values(4, 3, 5, 7))
    with pytest.raises(RefusedError, match=re.escape(str(shape))) as refusal:
        run(values(*shape))
    assert lines_named(refusal.value) == [cause]
    assert ", or " not in str(refusal.value)


def test_a_refusal_names_a_method_as_its_caller_does():
    with pytest.raises(RefusedError, match=": split gives a number of pieces"):
        frozen_file(lambda x: x.split(4), values(8))(values(9))


@pytest.mark.parametrize(("axis", "cause"), [(0, "batch"), (1, "channels"), (2, "height")])
def test_onnx_gives_the_line_too_when_it_exports_or_when_it_runs(axis, cause):
    shape = [2, 3, 5, 8]
    example, shape[axis] = values(*shape), 7
    with pytest.raises(RefusedError) as refusal:
        onnx_file(guarded, example, axes=[axis])(values(*shape))
    assert set(lines_named(refusal.value)) == {cause}


def grid(height, width):
    rows, columns = ft.meshgrid(ft.arange(height), ft.arange(width), indexing="ij")
    return ft.stack([columns, rows], 2).float() + 0.5


class Detector(nn.Module):
    """Adds each cell's position to its prediction, at two scales."""

    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Conv2d(3, 2, 3, stride, 1) for stride in (2, 4))


class RemembersTheShape(Detector):
    shape = anchors = None

    def forward(self, x):
        maps = [head(x) for head in self.heads]
        if self.shape != maps[0].shape:
            self.anchors = ft.cat([grid(*y.shape[2:]).view(-1, 2) for y in maps]).T
            self.shape = maps[0].shape
        return ft.cat([y.view(y.shape[0], 2, -1) for y in maps], 2) + self.anchors


class ComparesItsGrids(Detector):
    def __init__(self):
        super().__init__()
        self.grids = [ft.empty(0) for _ in self.heads]

    def forward(self, x):
        boxes = []
        for level, head in enumerate(self.heads):
            y = head(x).permute(0, 2, 3, 1)
            if self.grids[level].shape[1:3] != y.shape[1:3]:
                self.grids[level] = grid(*y.shape[1:3])[None]
            boxes.append((y + self.grids[level]).view(y.shape[0], -1, 2))
        return ft.cat(boxes, 1)


# The last two have as many cells as the first, so a stale grid would fit them.
IMAGES = [(1, 3, 16, 32), (2, 3, 16, 32), (1, 3, 24, 40), (1, 3, 32, 16), (1, 3, 8, 64)]


@pytest.fixture(params=[None, IMAGES[0], IMAGES[2]], ids=["cold", "warm", "warm at another size"])
def earlier(request):
    """The shape of a call before the recording."""
    return request.param


@pytest.fixture(params=[RemembersTheShape, ComparesItsGrids])
def detectors(request, earlier):
    """A model to record, and a twin that gives the right results."""
    model, twin = request.param(), request.param()
    twin.load_state_dict(model.state_dict())
    if earlier:
        model(values(*earlier))
    return model, twin


def test_a_model_that_caches_a_grid_freezes(detectors):
    model, twin = detectors
    frozen = ft.freeze(model, values(*IMAGES[0]))
    for x in (values(*shape) for shape in IMAGES * 2):
        assert_close(frozen(x), twin(x))
        assert_close(model(x), twin(x))


def test_the_file_of_a_cached_grid_never_uses_a_stale_one(detectors, record):
    model, twin = detectors
    run = along(record, 0, 2, 3)(model, values(*IMAGES[0]))
    assert_right(run, twin, values(*IMAGES[0]))
    for shape in IMAGES:
        assert_right_or_refused(run, twin, values(*shape))
        assert_close(model(values(*shape)), twin(values(*shape)))


def test_the_file_of_a_remembered_shape_takes_any_size(earlier, record):
    model = RemembersTheShape()
    if earlier:
        model(values(*earlier))
    run = along(record, 0, 2, 3)(model, values(*IMAGES[0]))
    for shape in IMAGES:
        assert_right(run, model, values(*shape))


def test_a_shape_that_is_set_only_once_is_not_set_again(record):
    def forward(m, x):
        m.first = m.first or x.shape
        return F.interpolate(x, m.first[2:], mode="linear")

    model = Forward(forward, first=None)
    model(values(2, 3, 16))
    assert_right(record(model, values(2, 3, 16)), model, values(1, 2, 5))


def test_a_model_that_alternates_is_refused(record):
    signs = itertools.cycle([1, -1])
    with pytest.raises(RefusedError, match="something else on each call"):
        record(lambda x: x * next(signs), values(2, 3))


@pytest.mark.parametrize("axes", [None, {}], ids=["batch", "fixed"])
def test_a_model_that_caches_a_grid_exports(detectors, axes, tmp_path):
    (model, twin), x = detectors, values(*IMAGES[0])
    ft.onnx.export(model, x, tmp_path / "model.onnx", dynamic_axes=axes)
    assert_same(run_in_runtime(tmp_path / "model.onnx", x.numpy()), eager(twin, x))


@pytest.mark.parametrize("is_module", [False, True])
def test_a_model_frozen_for_fixed_shapes_refuses_all_others(is_module, tmp_path):
    module = Forward(lambda m, x, y: m.conv(x) / math.sqrt(x.shape[2]) + y, conv=nn.Conv1d(2, 3, 1))
    model, example = module if is_module else lambda x, y: module(x, y), (2, 2, 9)
    frozen = ft.freeze(model, (values(*example), values(3, 1)), dynamic=False)
    frozen.save(tmp_path / "model")
    for run in frozen, ft.load(tmp_path / "model"), frozen.to("cpu"):
        x, y = ft.randn(example), ft.randn(3, 1)
        assert_close(run(x, y), model(x, y))
        for other in (x[:1], y), (x[..., :8], y), (x[0], y), (x, y[:1]), (x, y.expand(3, 9)):
            with pytest.raises(ValueError, match="shape"):
                run(*other)


@pytest.mark.parametrize("feature", ["freeze", "fixed", "export", "stream"])
def test_forward_runs_three_times_at_most_and_only_on_the_examples_shape(feature, tmp_path):
    shapes = []

    def forward(m, x):
        shapes.append(x.shape)
        return m.conv(x.view(len(x), int(x.size(1)), -1)).relu()

    model, x = Forward(forward, conv=nn.Conv1d(2, 3, 3, 2)), ft.randn(2, 2, 9)
    {
        "freeze": lambda: ft.freeze(model, x)(ft.randn(3, 2, 40)),
        "fixed": lambda: ft.freeze(model, x, dynamic=False)(x),
        "export": lambda: ft.onnx.export(model, x, tmp_path / "m", dynamic_axes={"input": [0, 2]}),
        "stream": lambda: ft.stream(model, x)(x),
    }[feature]()
    assert 1 <= len(shapes) <= 3
    assert {tuple(map(int, shape)) for shape in shapes} == {(2, 2, 9)}


def _print_growth_and_weights(freezes):
    """The model is deep, so that a recording that kept every activation would show."""
    ft.set_num_threads(1)
    layers = [(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(8)]
    model = nn.Sequential(nn.Conv2d(3, 16, 1), *(layer for block in layers for layer in block))
    ft.freeze(nn.ReLU(), ft.ones(1))  # for its imports
    x, before = ft.randn(1, 3, 512, 512), memory("VmRSS")
    if freezes:
        ft.freeze(model, x)
    else:
        ft.no_grad()(model.eval())(x)
    print(memory("VmHWM") - before, sum(weight.nbytes for weight in model.parameters()))


@linux
def test_freezing_peaks_under_twice_an_eager_call_plus_the_weights():
    (call, weights), (freezing, _) = (
        map(int, run_alone(_print_growth_and_weights, freezes).split()) for freezes in (False, True)
    )
    assert freezing < 2 * call + weights


def doubling(part):
    def forward(x):
        y = x + 1
        part(y).mul_(2)
        return y

    return forward


@pytest.mark.parametrize(
    "part",
    [
        lambda y: y[:, :2].contiguous(),
        lambda y: y[:, :2].reshape(-1),
        lambda y: y.transpose(0, 1).flatten(),
        lambda y: y[..., :4].contiguous(),
    ],
)
def test_a_write_to_memory_that_only_some_sizes_share_is_a_branch(part):
    model = doubling(part)
    run = frozen_file(model, values(1, 3, 4))
    assert_right(run, model, values(1, 3, 4))
    with pytest.raises(RefusedError, match="shares for some sizes"):
        run(values(2, 3, 5))


@pytest.mark.parametrize(
    "model",
    [
        doubling(lambda y: y.reshape(-1)),
        doubling(lambda y: y.contiguous()[:, 0]),
        doubling(lambda y: y[:, :2].flatten(1)),
        doubling(lambda y: y.transpose(1, 2).reshape(y.shape[0], -1, y.shape[1])),
        lambda x: (x + 1)[:, :2].contiguous().mul_(2),
    ],
)
def test_a_write_that_does_the_same_for_all_sizes_fixes_none(model):
    assert_right(frozen_file(model, values(1, 3, 4)), model, values(2, 3, 5))


def test_a_write_to_one_of_several_repeats_is_refused_by_name():
    with pytest.raises(NotImplementedError, match="through the result of expand"):
        ft.freeze(doubling(lambda y: y.expand(3, -1, -1)[0]), values(2, 4))
