"""Reading what PyTorch saved. The script in pytorch/ wrote the files."""

import argparse
import dataclasses
import datetime
import enum
import io
import os
import pickle
import struct
import time
import tracemalloc
import zipfile
from collections import Counter, OrderedDict, defaultdict, deque
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import faltung as ft
from faltung import nn
from faltung.serialization import Record
from support import assert_close, assert_equal, run_python

FILES = Path(__file__).parent / "pytorch"
ZIP, STREAM, TAR = ((FILES / f"{name}.pth").read_bytes() for name in ("zip", "stream", "tar"))


def load(data, **options):
    return ft.load(io.BytesIO(data), **options)


def repacked(change=lambda name, data: data, compression=zipfile.ZIP_STORED, **more):
    """The zip file, with each member passed through `change`, which drops it by giving None."""
    with zipfile.ZipFile(io.BytesIO(ZIP)) as old:
        members = {name.removeprefix("zip/"): old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as new:
        for name, data in (members | more).items():
            if (data := change(name, data)) is not None:
                new.writestr(f"zip/{name}", data)
    return buffer.getvalue()


def with_pickle(data):
    return repacked(**{"data.pkl": data})


def one_tensor(offset=0, shape=(6,), strides=(1,), count=6):
    """A file with one view of a storage that has the bytes of 6 floats."""

    def literal(*values):
        return b"".join(pickle.dumps(value, 2)[2:-1] for value in values)

    storage = b"(%bctorch\nFloatStorage\n%btQ" % (literal("storage"), literal("0", "cpu", count))
    view = literal(offset, shape, strides)
    return with_pickle(b"ctorch._utils\n_rebuild_tensor\n(" + storage + view + b"tR.")


@pytest.fixture(params=["zip", "stream", "protocol_5_without_checksums", "deflated"])
def checkpoint(request):
    if request.param == "deflated":
        return load(repacked(compression=zipfile.ZIP_DEFLATED))
    return ft.load(FILES / f"{request.param}.pth")


def test_strides_offsets_and_shared_storage(checkpoint):
    turned, tail, expanded, empty = checkpoint["views"]
    assert_equal(turned, [[0, 3], [1, 4], [2, 5]])
    assert_equal(tail, [4, 5])
    assert_equal(expanded, [[2, 2], [2, 2]])
    assert empty.shape == (0, 3)
    tail[0] = 9
    assert turned[1, 1] == 9


def test_dtypes_are_kept_or_widened(checkpoint):
    signed = [0, 1, 96, -2]
    assert {name: (t.dtype, t.tolist()) for name, t in checkpoint["dtypes"].items()} == {
        "bool": (ft.bool, [False, True, True, True]),
        "uint8": (ft.uint8, [0, 1, 96, 254]),
        **dict.fromkeys(["int8", "int16", "int32", "int64"], (ft.int64, signed)),
        **dict.fromkeys(["float16", "bfloat16", "float32"], (ft.float32, signed)),
        "float64": (ft.float64, signed),
    }


def test_what_checkpoints_hold_besides_weights(checkpoint):
    parameter = checkpoint["parameter"]
    assert (type(parameter), parameter.item(), parameter.requires_grad) == (nn.Parameter, 1.5, True)
    assert_equal(checkpoint["tagged"], [1])
    score, table, text = checkpoint["numpy"]
    assert (score, table.tolist(), text.tolist()) == (0.25, [[1, 2], [3, 4]], ["é"])
    assert checkpoint["torch"] == [ft.Size([2, 3]), ft.float32, ft.device("cuda:1")]
    assert checkpoint["plain"] == [
        *(None, True, -(2**70), 0.1, "größe", b"\xff", (1, (2,)), {3}, 1j, {(1, 2): 3}),
        *(
            Counter([30]),
            argparse.Namespace(lr=0.1),
            Path("a/b") if os.name == "posix" else PurePosixPath("a/b"),
        ),
    ]


def test_training_goes_on_from_a_checkpoint(checkpoint):
    model = nn.Sequential(nn.Conv1d(1, 2, 2), nn.BatchNorm1d(2))
    optimizer = ft.optim.Adam(model.parameters())
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    for parameter in model.parameters():
        parameter.grad = ft.ones_like(parameter)
    optimizer.step()
    # With a constant gradient, each of the two steps moves by the learning rate of 0.5.
    assert_close(ft.cat([p.flatten()[:1] for p in model.parameters()]), [0, 1, 2, 3])


def test_the_tar_container():
    assert {name: t.tolist() for name, t in load(TAR).items()} == {
        "turned": [[0, 3], [1, 4], [2, 5]],
        "tail": [4, 5],
    }


def test_batch_norm_state_from_before_the_counter():
    norm = nn.BatchNorm1d(1)
    norm.load_state_dict(ft.load(FILES / "batch_norm_without_counter.pth"), strict=True)
    assert (norm.running_var.item(), norm.num_batches_tracked.item()) == (2, 0)


def test_a_big_endian_file():
    swapped = {"byteorder": b"big", "data/0": np.arange(6, dtype=">f4").tobytes()}
    assert_equal(load(repacked(**swapped))["views"][1], [4, 5])


@pytest.mark.parametrize("data", [ZIP, STREAM], ids=["zip", "stream"])
def test_map_location(data, device):
    turned, tail, *_ = load(data, map_location=device)["views"]
    assert (tail.device.type, tail.tolist()) == (device, [4, 5])
    assert turned._storage_id == tail._storage_id


def test_a_file_from_a_gpu():
    data = repacked(lambda name, data: data.replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:0"))
    assert_equal(load(data, map_location="cpu")["views"][1], [4, 5])
    if not ft.cuda.is_available():
        with pytest.raises(RuntimeError, match="map_location"):
            load(data)


@pytest.mark.parametrize(
    ("name", "message"),
    [("whole_module", r"torch\.nn.*Sequential.*state_dict\(\)"), ("sparse", "kind or dtype")],
)
def test_files_that_need_pytorch(name, message):
    with pytest.raises(ValueError, match=rf"{name}\.pth.*{message}"):
        ft.load(FILES / f"{name}.pth")
    assert isinstance(ft.load(FILES / f"{name}.pth", weights_only=False), Record)


NOON = datetime.datetime(2024, 2, 29, 12, 0, 1, 5)
PLAIN_VALUES = [
    *(NOON, NOON.date(), NOON.time(), NOON - NOON.min, NOON.replace(tzinfo=datetime.UTC)),
    NOON.replace(tzinfo=datetime.timezone(datetime.timedelta(hours=-3), "BRT")),
    *(NOON.replace(tzinfo=ZoneInfo("Europe/Berlin")), time.gmtime(0), UUID(int=7)),
    *(Decimal("0.10"), Fraction(1, 3), range(1, 9, 2), slice(None, 3), ..., bytearray(b"\xff")),
    *(Path("runs/ü"), PurePosixPath("/a"), PureWindowsPath("C:/a"), deque([1, 2], 3), deque()),
    *(defaultdict(kind, a=1) for kind in (None, int, float, str, list, dict, set, OrderedDict)),
    *(SimpleNamespace(a=[1]), {((1, 2), "a"): frozenset([3])}, Counter(), float, np.float32),
    *(
        np.dtype("f4"),
        np.dtype(">i2"),
        np.bool_(True),
        np.str_(""),
        np.bytes_(b"a"),
        np.cdouble(1j),
    ),
    *(np.datetime64("2024-02-29"), np.datetime64("NaT", "s"), np.timedelta64(3, "10ms")),
    *(np.array([None, {"a": 1}, "b", 2]).reshape(2, 2).T, np.zeros((0, 2))),
    np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2),
    np.array([(1, (2, 3))], [("step", ">i4"), ("box", "f4", 2)]),
]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("value", PLAIN_VALUES, ids=lambda value: type(value).__name__)
def test_plain_values_come_back_as_such(value, protocol):
    data = pickle.dumps([value, value], protocol)
    first, second = load(with_pickle(data))
    assert repr([first, second]) == repr(pickle.loads(data))
    assert type(first) is type(value)
    assert first is second


def test_plain_values_that_cannot_be_built_here_become_records():
    moment = NOON.replace(tzinfo=ZoneInfo("Europe/Berlin"))
    rows = np.array([(1, "cat")], [("step", "i4"), ("label", "O")])
    data = pickle.dumps([moment, rows], 2).replace(b"Berlin", b"Nowhen")
    moment, rows = load(with_pickle(data), weights_only=False)
    assert (moment.name, moment.args[1].args[0]) == ("datetime.datetime", "Europe/Nowhen")
    assert (rows.name, rows.state[-1]) == ("numpy.ndarray", [(1, "cat")])


@pytest.mark.parametrize("container", ["zip", "stream"])
def test_a_version_and_rare_tensors(container):
    version, *tensors = ft.load(FILES / f"rare_{container}.pth")
    assert version.startswith("2.13")
    assert [t.tolist() for t in tensors] == [[-1], [60000], [60000], [60000]]


@pytest.mark.parametrize("container", ["zip", "stream"])
def test_unknown_classes_become_records(container, tmp_path):
    path = FILES / f"classes_{container}.pth"
    with pytest.raises(ValueError, match=r"__main__\.Config.*weights_only=False"):
        ft.load(path)
    ft.save(ft.load(path, weights_only=False), tmp_path / "again")
    for run in ft.load(path, weights_only=False), ft.load(tmp_path / "again"):
        config, data = run["config"], run["config"].state["data"]
        assert (config.name, config.args) == ("__main__.Config", ())
        assert (data.name, data.state) == ("__main__.Config.Data", {"size": 32})
        assert run["options"].dict_items == {"lr": 0.1}
        assert (run["activation"].name[-5:], run["activation"].args) == (".ReLU", None)
        assert_equal(run["foreign"][0].args[0].args[0], [1, 2])
        assert_equal(run["picture"], [1, 1])
        model = nn.Sequential(nn.Conv1d(1, 2, 2), nn.BatchNorm1d(2))
        model.load_state_dict(run["model"].state_dict())
        assert [p.flatten()[0].item() for p in model.parameters()] == [1, 2, 3, 4]
    with pytest.raises(AttributeError, match=r"Sequential has no attribute 'eval'.*state_dict"):
        run["model"].eval()


class Stage(enum.Enum):
    LATE = 2


@dataclasses.dataclass(frozen=True)
class Config:
    @dataclasses.dataclass
    class Data:
        size: int

    stage: Stage
    data: Data


def test_the_classes_that_are_given_are_built():
    config = ft.load(FILES / "config.pth", classes=[Config, Config.Data, Stage])
    assert config == Config(Stage.LATE, Config.Data(32))


def test_code_in_a_file_does_not_run(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(ValueError, match="mkdir, which only running its code"):
        load(with_pickle(pickle.dumps(Call())))
    record = load(with_pickle(pickle.dumps(Call())), weights_only=False)
    assert (record.name, record.args) == (f"{os.name}.mkdir", (str(tmp_path / "ran"),))
    assert not (tmp_path / "ran").exists()


BAD_FILES = {
    "TorchScript": repacked(**{"constants.pkl": b""}),
    "not one of torch.save": repacked(lambda name, data: None if name == "data.pkl" else data),
    "lacks data/0": repacked(lambda name, data: None if name == "data/0" else data),
    "24 bytes are due, 20 left": repacked(**{"data/0": bytes(20)}),
    "4 bytes too many": repacked(**{"data/0": bytes(28)}),
    "CRC": ZIP.replace(struct.pack("<2f", 4, 5), struct.pack("<2f", 4, 6)),
    "over 100 times": repacked(compression=zipfile.ZIP_DEFLATED, padding=bytes(10**7)),
    "reaches element 7 ": one_tensor(offset=1),
    "reaches element 8 ": one_tensor(shape=(2, 2), strides=(6, 1)),
    "sensible shape": one_tensor(offset=5, strides=(-1,)),
    "impossible shape": one_tensor(shape=(2**40, 2**40), strides=(0, 0)),
    "more bytes than it has": one_tensor(count=2**40),
    "1099511627776 bytes are due": with_pickle(b"\x8e" + struct.pack("<q", 2**40)),
    "nested tuple": with_pickle(b"})" + b"\x85" * 100_000 + b"Ns."),
    "NumPy data of type 'f4,O'": with_pickle(b"cnumpy\ndtype\n\x8c\4f4,O\x85R."),
    "invalid literal": with_pickle(b"cfractions\nFraction\n\x8c\v1e999999999\x85R."),
    "gives a state to a type": with_pickle(b"ccollections\nOrderedDict\n}b."),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_refused_without_allocating_what_it_claims(message):
    assert_equal(load(one_tensor()), range(6))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            load(BAD_FILES[message])
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("data", [ZIP, STREAM, TAR.rstrip(b"\0")], ids=["zip", "stream", "tar"])
def test_a_file_cut_anywhere_says_so(data):
    for size in [*range(16, len(data), 53), len(data) - 1]:
        with pytest.raises(ValueError, match="cut short"):
            load(data[:size])


@settings(max_examples=10 * settings.default.max_examples)
@given(st.sampled_from([ZIP, STREAM, TAR]), st.randoms(), st.binary(min_size=1, max_size=3))
def test_damage_gives_a_value_error_or_nothing(data, random, noise):
    place = random.randrange(len(data.rstrip(b"\0")))
    try:
        load(data[:place] + noise + data[place + len(noise) :], map_location="cpu")
    except ValueError as error:
        message = str(error)
    else:
        return
    assert message.startswith("load: cannot read")


@pytest.mark.pytorch
def test_what_the_installed_pytorch_writes(tmp_path):
    script = """
        import torch
        values = torch.arange(3_000_000, dtype=torch.int32).reshape(-1, 3).t()
        torch.save(values, "zip")
        torch.save(values, "stream", _use_new_zipfile_serialization=False)
        torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)).save("program")
    """
    run_python(script, python=os.environ["FALTUNG_TEST_PYTORCH"], cwd=tmp_path)
    for name in ("zip", "stream"):
        assert_equal(ft.load(tmp_path / name), np.arange(3_000_000).reshape(-1, 3).T)
    with pytest.raises(ValueError, match="TorchScript"):
        ft.load(tmp_path / "program")
