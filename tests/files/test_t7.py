"""Files of Torch7: those that it wrote itself, and others made here."""

import io
import json
import struct
from pathlib import Path

import numpy as np
import pytest

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from support import assert_close, assert_equal, sample

FOLDER = Path(__file__).parents[1] / "torch7" / "reference" / "t7"
NAMES = sorted(path.stem for path in FOLDER.glob("*.t7"))
RENAMED = {
    "SpatialBatchNormalization": ["BatchNorm2d"],
    "SpatialMaxPooling": ["MaxPool2d"],
    "SpatialAveragePooling": ["AvgPool2d"],
    "SpatialFullConvolution": ["ConvTranspose2d"],
    "SpatialConvolutionMM": ["SpatialConvolutionFast"],
    "Dropout": ["Dropout", "Torch7Dropout"],
    "SoftMax": ["Torch7SoftMax"],
    "LogSoftMax": ["Torch7SoftMax"],
}


def check_output(model, name, device="cpu"):
    case = json.loads((FOLDER / f"{name}.json").read_bytes())
    input = ft.tensor(case["input"], dtype=getattr(ft, case["dtype"]), device=device)
    assert_close(model.eval()(input), case["output"], 1e-10 if "double" in name else 1e-5)
    return case, input


@pytest.mark.parametrize("name", NAMES)
def test_networks_load_run_train_and_save(name, device, tmp_path):
    state = ft.get_rng_state()
    model = ft.load(FOLDER / f"{name}.t7", map_location=device)
    assert_equal(ft.get_rng_state(), state)
    case, input = check_output(model, name, device)
    ft.save(model, tmp_path / "converted")
    check_output(ft.load(tmp_path / "converted"), name, device)
    for module, original in zip(model.modules(), case["layers"], strict=True):
        assert type(module).__name__ in RENAMED.get(original[3:], [original[3:]])
    assert sum(p.numel() for p in model.parameters()) == case["num_parameters"]

    before = model.update_output(input)
    model.backward(input, 2 * before)
    assert all(p.grad is not None for p in model.parameters())
    model.update_parameters(1e-4)
    assert model(input).square().sum() < before.square().sum()
    assert model.train()(input).shape == before.shape


def test_flattened_parameters_stay_flat():
    model = ft.load(FOLDER / "flattened_float.t7")
    address = next(model.parameters()).data_ptr()
    assert model.get_parameters()[0].data_ptr() == address


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data + b"\n\n",
        lambda data: data.rstrip(),
        lambda data: data.replace(b"\n", b" \n"),
        lambda data: data.replace(b"\n", b"\r"),
    ],
    ids=["crlf", "bom", "blank lines", "no last line end", "trailing spaces", "cr"],
)
def test_text_files_as_windows_and_editors_leave_them(resave):
    data = resave((FOLDER / "ascii_double.t7").read_bytes())
    check_output(ft.load(io.BytesIO(data)), "ascii_double")


@pytest.mark.parametrize("name", ["tied_double", "ascii_double"])
def test_a_cut_file_is_refused(name):
    data = (FOLDER / f"{name}.t7").read_bytes()
    for length in range(1, len(data) - 1, 37):
        with pytest.raises(ValueError, match="cut short"):
            ft.load(io.BytesIO(data[:length]))


def test_a_damaged_file_loads_or_is_refused():
    data, refused = (FOLDER / "lenet_double.t7").read_bytes(), 0
    for place in range(0, len(data), 29):
        try:
            ft.load(io.BytesIO(data[:place] + b"\x7f" + data[place + 1 :]))
        except ValueError:
            refused += 1
    assert refused > 50


class Lua:
    """An object of a Lua class, or with `raw` its bytes."""

    def __init__(self, name, raw=None, **fields):
        self.name, self.raw, self.fields = name, raw, fields


def dump(value, long="q"):
    numbers = iter(range(1, 10**6))

    def string(text):
        return struct.pack("<i", len(text.encode())) + text.encode()

    def instance(name):
        return struct.pack("<ii", 4, next(numbers)) + string("V 1") + string(name)

    def write(value):
        match value:
            case bytes():
                return value
            case bool():
                return struct.pack("<ii", 5, value)
            case int() | float():
                return struct.pack("<id", 1, value)
            case str():
                return struct.pack("<i", 2) + string(value)
            case list():
                return write(dict(enumerate(value, 1)))
            case dict():
                head = struct.pack("<iii", 3, next(numbers), len(value))
                return head + b"".join(write(x) for pair in value.items() for x in pair)
            case Lua():
                return instance(value.name) + (value.raw or write(value.fields))
        kind = {"float32": "Cuda", "float64": "Double", "int32": "Int", "int64": "Long"}[
            value.dtype.name
        ]
        strides = [stride // value.itemsize for stride in value.strides]
        layout = struct.pack(f"<i{2 * value.ndim + 1}{long}", value.ndim, *value.shape, *strides, 1)
        stored = value.astype(long) if kind == "Long" else value
        elements = struct.pack(f"<{long}", value.size) + stored.tobytes()
        return (
            instance(f"torch.{kind}Tensor") + layout + instance(f"torch.{kind}Storage") + elements
        )

    return io.BytesIO(write(value))


def test_tables_tensors_and_functions():
    function = struct.pack("<iii", 8, 999, 4) + b"\x1bLua" + struct.pack("<i", 0)
    labels = np.arange(6, dtype=np.int32).reshape(2, 3)
    data = {"näme": ["a", 1.5, True], "epoch": 3, "labels": labels, "hook": function}
    loaded = ft.load(dump(data))
    assert_equal(loaded.pop("labels"), labels)
    assert loaded == {"näme": ["a", 1.5, True], "epoch": 3, "hook": None}


def test_a_file_whose_sizes_have_32_bits():
    weight, x = sample(2, 6), ft.randn(4, 2, 3)
    layers = [Lua("nn.View", size=np.int64([-1, 6])), Lua("nn.Linear", weight=weight)]
    data = dump(Lua("nn.Sequential", modules=layers), long="i").read()
    assert_close(ft.load(io.BytesIO(data))(x), x.flatten(1) @ ft.tensor(weight).t())
    storage = dump(Lua("torch.FloatStorage", raw=struct.pack("<q2f", 2, 1, 2))).read()
    for cut in data[:-4], storage[:-4]:
        with pytest.raises(ValueError, match="cut short"):
            ft.load(io.BytesIO(cut))


@pytest.mark.parametrize(
    ("layer", "same"),
    [
        (Lua("nn.PixelShuffle", upscaleFactor=2), lambda x: F.pixel_shuffle(x, 2)),
        (Lua("nn.PReLU", weight=np.float32([1, 2, 3, 4])),
         lambda x: ft.where(x > 0, x, x * ft.arange(1, 5).view(4, 1, 1))),
        (Lua("nn.SpatialUpSamplingBilinear", scale_factor=2),
         lambda x: F.interpolate(x, (6, 10), mode="bilinear", align_corners=True)),
        (Lua("nn.SpatialUpSamplingBilinear", oheight=4, owidth=7),
         lambda x: F.interpolate(x, (4, 7), mode="bilinear", align_corners=True)),
        (Lua("nn.SpatialAdaptiveMaxPooling", W=1, H=3), lambda x: x.amax(3, True)),
        (Lua("nn.SpatialAdaptiveAveragePooling", W=5, H=1), lambda x: x.mean(2, True)),
        (Lua("nn.SpatialSoftMax"), lambda x: x.softmax(1)),
        (Lua("cudnn.SpatialLogSoftMax"), lambda x: x.log_softmax(1)),
        (Lua("nn.LogSigmoid"), lambda x: x.sigmoid().log()),
    ],
    ids=lambda value: getattr(value, "name", ""),
)  # fmt: skip
def test_layers_of_upscalers_and_segmenters(layer, same):
    x = ft.randn(2, 4, 3, 5)
    assert_close(ft.load(dump(layer))(x), same(x))


def test_layers_of_cudnn_and_inception():
    weight, x = sample(4, 2, 1, 3), ft.randn(2, 4, 5, 5)
    sizes = {"nInputPlane": 4, "nOutputPlane": 4, "kW": 3, "kH": 1, "dW": 1, "dH": 1, "padW": 1}
    branches = [
        Lua("cudnn.SpatialConvolution", weight=weight, groups=2, wdFactor=0.5, **sizes),
        Lua("nn.SpatialCrossMapLRN", size=3, alpha=0.5, beta=0.75, k=2),
        Lua("nn.SpatialDropout", p=0.25, train=False),
        Lua("nn.SpatialBatchNormalization", running_mean=weight[:, 0, 0, 0].copy(), eps=0.01,
            running_std=np.full(4, 0.5, np.float32), momentum=0.1, train=False),
        Lua("cudnn.SoftMax"),
    ]  # fmt: skip
    model = ft.load(dump(Lua("nn.Concat", dimension=2, modules=branches)))
    expected = [
        F.conv2d(x, ft.tensor(weight), padding=(0, 1), groups=2),
        F.local_response_norm(x, 3, 0.5, 0.75, 2),
        x * 0.75,
        (x - ft.tensor(weight[:, :1, :, :1]).view(4, 1, 1)) * 0.5,
        x.softmax(1),
    ]
    assert_close(model(x), ft.cat(expected, 1))
    assert model[0][0].wd_factor == 0.5


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (Lua("nn.Sequential", modules=[Lua("nn.Bilinear")]), "class nn.Bilinear"),
        (Lua("tds.Hash", raw=b"\xff" * 16), "class tds.Hash"),
        (Lua("torch.FloatStorage", raw=struct.pack("<q", 2**60)), "should follow"),
        (Lua("torch.FloatTensor", raw=struct.pack("<iqqqi", 1, 5, 1, 1, 0)), "has no storage"),
        (Lua("nn.Linear"), "nn.Linear.*no weight"),
        (Lua("nn.TemporalConvolution", weight=sample(2, 2), inputFrameSize=2**40,
             outputFrameSize=2, kW=1, dW=1), "weight has shape"),
        (struct.pack("<i", 3) + b"".join(struct.pack("<iii", n, 1, 3) for n in range(1, 5000)),
         "nested too deeply"),
    ],
    ids=range(7),
)  # fmt: skip
def test_refusals_name_their_cause(content, cause):
    with pytest.raises(ValueError, match=cause):
        ft.load(dump(content))


def test_view_and_reshape_follow_torch7():
    x = ft.zeros(1, 2, 3)
    assert nn.View(6)(x).shape == (6,)
    assert nn.View(6, num_input_dims=2)(x).shape == (1, 6)
    assert nn.View(3)(x).shape == (2, 3)
    assert nn.View(-1)(ft.zeros(4, 2, 3)).shape == (24,)
    assert nn.View(-1, 2, num_input_dims=2)(ft.zeros(4, 2, 3)).shape == (4, 3, 2)
    assert nn.Reshape(6)(x).shape == (1, 6)
    assert nn.Reshape(6)(x[0]).shape == (6,)
    assert nn.Reshape(6, batch_mode=False)(x).shape == (6,)
    with pytest.raises(ValueError, match="does not divide"):
        nn.View(4)(x)
