"""Damaged copies of the project's own files. Most get past the checksums, to the code behind."""

import copy
import functools
import gzip
import io
import json
import struct
import tarfile
import tempfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
import safetensors.numpy

import faltung as ft
from faltung import _native
from faltung._capture.frozen import Frozen

TESTS = Path(__file__).parents[1]
_NUMBERS = [0, 1, 2, 3, -1, 65, 255, 2**31 - 1, 2**32, 2**40, 2**58, 2**62, 2**63 - 1, -(2**63)]
_VALUES = [*_NUMBERS, 10**30, 0.5, 1e300, None, True, "", "x", [], {}, [2**40, 2**40], [1] * 70]
_VALUES += [{"type": "range", "items": [0, 2**40, 1]}, {"type": "reference", "to": 0}]


def damaged_bytes(data, random):
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 1, 2, 4])):
        at, other, length = (random.randrange(n) for n in (len(data) + 1, len(data) + 1, 40))
        match random.randrange(8):
            case 0 | 1 | 2:
                data[at : at + 1] = random.randbytes(1)
            case 3 | 4:
                width, order = random.choice([1, 4, 8]), random.choice(["little", "big"])
                data[at : at + width] = (random.choice(_NUMBERS) % 256**width).to_bytes(
                    width, order
                )
            case 5:
                data[at : at + 8] = struct.pack(
                    "<d", random.choice([*_NUMBERS, 0.5, ft.inf, ft.nan])
                )
            case 6:
                data[at : at + length] = data[other : other + length]
            case _:
                data[at : random.choice([at, at + length, len(data)])] = data[other:][:length]
    return bytes(data)


def damaged_json(tree, random):
    """Drops a part, or puts an awkward value or another part in its place."""

    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from places(node[key]) if isinstance(node[key], dict | list) else ()

    tree = json.loads(json.dumps(tree))
    for _ in range(random.choice([1, 1, 2])):
        everywhere = list(places(tree)) or [([0], 0)]
        node, key = random.choice(everywhere)
        alike = [n[k] for n, k in everywhere if k == key or type(n[k]) is type(node[key])]
        node[key] = copy.deepcopy(random.choice(random.choice([_VALUES, alike])))
        if random.random() < 0.1:
            del node[key]
    return tree


def split(data):
    """The header and the arrays of a safetensors file."""
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def joined(header, arrays):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + arrays


def saved(value):
    ft.save(value, file := io.BytesIO())
    return file.getvalue()


def redescribed(data, change):
    """A file of `ft.save`, with `change` applied to its description's text and a valid checksum."""
    header, arrays = split(data)
    metadata = header["__metadata__"]
    text = metadata["faltung.description"] = change(metadata["faltung.description"])
    checksum = f"{zlib.crc32(text.encode()):08x}"
    metadata["faltung.checksums"] = checksum + metadata["faltung.checksums"][8:]
    return joined(header, arrays)


def load(data, **options):
    return ft.load(io.BytesIO(data), map_location="cpu", **options)


@functools.cache
def _fixtures(pattern):
    return [path.read_bytes() for path in sorted(TESTS.glob(pattern))]


@functools.cache
def _parts_of_version_1():
    contents = load(*_fixtures("files/version1.safetensors")).values()
    tables = (part.values() if isinstance(part, dict) else [part] for part in contents)
    files = [saved(value) for table in tables for value in table]
    return [data for data in files if len(data) < 20_000]


def own(random):
    data = random.choice(_parts_of_version_1())
    load(redescribed(data, lambda text: json.dumps(damaged_json(json.loads(text), random))))


def container(random):
    arrays = {kind: np.ones((2, 1, 3), kind) for kind in ("?", "u1", "i2", "u8", "f2", "f4")}
    others = *_fixtures("deploy/*.safetensors"), saved([ft.ones(2), ft.ones(0, 3)])
    data = random.choice([safetensors.numpy.save(arrays)] * 3 + [*others])
    header, body = split(data)
    is_parsed = random.random() < 0.7
    load(joined(damaged_json(header, random), body) if is_parsed else damaged_bytes(data, random))


def frozen(random):
    """Enters behind the checksum, and also runs the model, since ops check their own settings."""
    data = random.choice(_fixtures("deploy/*.safetensors"))
    graph = json.loads(split(data)[0]["__metadata__"]["faltung.graph"])
    constants = [(name, ft.tensor(array)) for name, array in safetensors.numpy.load(data).items()]
    x, text = ft.ones(graph["nodes"][0]["shape"]), json.dumps(damaged_json(graph, random))
    try:
        model = _native.Frozen(text, constants, x.device)
        if random.random() < 0.5:
            return Frozen(model, None)(x)
        stream = model.stream(2)
        return stream.push(x), stream.flush()
    except (TypeError, IndexError, NotImplementedError, MemoryError) as error:
        raise ValueError(error) from error


def torch7(random):
    repr(load(damaged_bytes(random.choice(_fixtures("torch7/reference/t7/*.t7")), random)))


def pytorch(random):
    data = damaged_bytes(random.choice(_fixtures("files/pytorch/*.pth")), random)
    load(data, weights_only=random.random() < 0.5)


def pytorch_zip_members(random):
    data = random.choice([data for data in _fixtures("files/pytorch/*.pth") if data[:2] == b"PK"])
    with (
        zipfile.ZipFile(io.BytesIO(data)) as old,
        zipfile.ZipFile(file := io.BytesIO(), "w") as new,
    ):
        for info in old.infolist():
            info.CRC = None  # one fixture has none
            member = old.read(info)
            is_hit = info.filename.endswith(".pkl") or random.random() < 0.02
            new.writestr(info.filename, damaged_bytes(member, random) if is_hit else member)
    load(file.getvalue(), weights_only=random.random() < 0.5)


def pytorch_tar_members(random):
    (data,), file = _fixtures("files/pytorch/tar.pth"), io.BytesIO()
    with tarfile.open(fileobj=io.BytesIO(data)) as old:
        hit = random.choice(old.getmembers())
        for info in old:
            member = old.extractfile(info).read()
            member = damaged_bytes(member, random) if info is hit else member
            info.size = len(member) if random.random() < 0.95 else random.choice([*_NUMBERS, -512])
            file.write(info.tobuf(tarfile.GNU_FORMAT) + member + bytes(-len(member) % 512))
    load(file.getvalue() + bytes(1024))


def read_idx(data):
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        return ft.data.read_idx(file.name)


def idx(random):
    shape = [random.choice([0, 1, 2, 3]) for _ in range(random.randrange(5))]
    code, width = random.choice([(8, 1), (9, 1), (11, 2), (12, 4), (13, 4), (14, 8)])
    data = struct.pack(f">HBB{len(shape)}I", 0, code, len(shape), *shape)
    data += bytes(width * int(np.prod(shape)))
    match random.randrange(3):
        case 0:
            read_idx(damaged_bytes(data, random))
        case 1:
            read_idx(gzip.compress(damaged_bytes(data, random)))
        case _:
            read_idx(damaged_bytes(gzip.compress(data, mtime=0), random))


READERS = [own, container, frozen, torch7, pytorch, pytorch_zip_members, pytorch_tar_members, idx]
