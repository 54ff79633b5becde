"""Writes the files in this folder. It needs PyTorch; version 2.13 made them."""

import argparse
import collections
import dataclasses
import enum
import io
import os
import pickle
import struct
import tarfile
import warnings
from pathlib import Path

import numpy as np
import torch

INTEGERS = ["bool", "uint8", "int8", "int16", "int32", "int64"]
DTYPES = [*INTEGERS, "float16", "bfloat16", "float32", "float64"]


def network():
    model = torch.nn.Sequential(torch.nn.Conv1d(1, 2, 2), torch.nn.BatchNorm1d(2))
    for number, parameter in enumerate(model.parameters(), 1):
        torch.nn.init.constant_(parameter, number)
    return model


def checkpoint():
    a = torch.arange(6.0).reshape(2, 3)
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 0.5)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    tagged = torch.ones(1)
    tagged.note = "an attribute"
    return {
        "views": [a.t(), a[1, 1:], a[0, 2].expand(2, 2), a[2:]],
        "dtypes": {n: torch.tensor([0, 1, 96, -2]).to(getattr(torch, n)) for n in DTYPES},
        "parameter": torch.nn.Parameter(torch.tensor(1.5)),
        "tagged": tagged,
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "numpy": [np.float64(0.25), np.asfortranarray([[1, 2], [3, 4]], ">u4"), np.array(["é"])],
        "torch": [torch.Size([2, 3]), torch.float32, torch.device("cuda", 1)],
        "plain": [
            *(None, True, -(2**70), 0.1, "größe", b"\xff", (1, (2,)), {3}, 1j, {(1, 2): 3}),
            *(collections.Counter([30]), argparse.Namespace(lr=0.1), Path("a/b")),
        ],
    }


class Stage(enum.Enum):
    LATE = 2


class Options(dict):
    pass


@dataclasses.dataclass
class Config:
    @dataclasses.dataclass
    class Data:
        size: int

    stage: Stage
    data: Data


class Picture(torch.Tensor):
    pass


def run_of_a_framework():
    """Weights among much that only PyTorch or the script could rebuild."""
    with warnings.catch_warnings(action="ignore"):
        quantised = torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)
    return {
        "config": Config(Stage.LATE, Config.Data(32)),
        "options": Options(lr=0.1),
        "activation": torch.nn.ReLU,
        "foreign": [torch.tensor([1 + 2j]), quantised, torch.empty(2, device="meta")],
        "generator": np.random.default_rng(0),
        "texts": np.array(["a"], np.dtypes.StringDType()),
        "picture": torch.ones(2).as_subclass(Picture),
        "model": network(),
    }


def write_tar(path):
    """No PyTorch of today writes this container, but it still reads it, which checks the result."""

    def pickles(*objects):
        return b"".join(pickle.dumps(item, 2) for item in objects)

    def integers(*numbers):
        return struct.pack(f"<{len(numbers)}q", *numbers)

    class Referring(pickle.Pickler):
        def persistent_id(self, item):
            return str(item) if isinstance(item, int) else None

    Referring(main := io.BytesIO(), 2).dump(collections.OrderedDict(turned=21, tail=22))
    members = {
        "sys_info": pickles({"protocol_version": 1000, "little_endian": True}),
        "pickle": main.getvalue(),
        "tensors": pickles(2, (21, 11, torch.FloatTensor))
        + integers(2, 3, 2, 1, 3, 0)
        + pickles((22, 12, torch.FloatTensor))
        + integers(1, 2, 1, 1),
        "storages": pickles(1, (11, "cpu", torch.FloatStorage))
        + integers(6)
        + np.arange(6, dtype="<f4").tobytes()
        + pickles([(12, 11, 3, 3)]),
    }
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(data), 0.5
            archive.addfile(info, io.BytesIO(data))
    loaded = torch.load(path, weights_only=False)
    assert [t.tolist() for t in loaded.values()] == [[[0, 3], [1, 4], [2, 5]], [4, 5]]


os.chdir(Path(__file__).parent)
torch.save(checkpoint(), "zip.pth")
torch.save(checkpoint(), "stream.pth", _use_new_zipfile_serialization=False)
write_tar("tar.pth")
old_norm = {name: torch.tensor([2.0]) for name in ("weight", "bias", "running_mean", "running_var")}
torch.save(old_norm, "batch_norm_without_counter.pth", _use_new_zipfile_serialization=False)
torch.save(network(), "whole_module.pth")
torch.save(torch.eye(2).to_sparse(), "sparse.pth")
# The older format would otherwise hold the source code of each module's class, and its path.
torch.serialization.get_source_lines_and_file = lambda _: ([], 0, "")
torch.save(run_of_a_framework(), "classes_zip.pth")
torch.save(run_of_a_framework(), "classes_stream.pth", _use_new_zipfile_serialization=False)
torch.save(Config(Stage.LATE, Config.Data(32)), "config.pth")
rare = [torch.tensor([1, 60000], dtype=d)[1:] for d in (torch.uint16, torch.uint32, torch.uint64)]
rare = [torch.__version__, torch.ones(1)._neg_view(), *rare]
torch.save(rare, "rare_zip.pth")
torch.save(rare, "rare_stream.pth", _use_new_zipfile_serialization=False)
torch.serialization.set_crc32_options(False)
torch.save(checkpoint(), "protocol_5_without_checksums.pth", pickle_protocol=5)
