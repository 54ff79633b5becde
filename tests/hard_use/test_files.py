"""A damaged file loads or is refused by name, and one past a stated limit is refused at once."""

import gzip
import pickle
import random
import struct
import zipfile
from io import BytesIO

import numpy as np
import pytest

import faltung as ft
from faltung import _native
from hard_use import damage
from hard_use.damage import joined, load, read_idx, redescribed, saved
from hard_use.limits import MIB, attempting, cap_memory, is_thorough, linux, run_alone


def _fuzz(count):
    cap_memory(200 * MIB)
    for reader in damage.READERS:
        causes = set()
        for seed in range(count):
            attempting(f"damage.{reader.__name__}(random.Random({seed}))", 5)
            try:
                reader(random.Random(seed))
            except ValueError as error:
                causes.add(str(error))
        assert len(causes) >= 10
        if reader is not damage.frozen:
            assert all(c.startswith(("load: cannot read", "read_idx: /")) for c in causes)


@linux
def test_damaged_files():
    run_alone(_fuzz, 5000 if is_thorough() else 120)


def own_lists(depth):
    nested = '{"type":"list","items":[' * depth + "]}" * depth
    return redescribed(saved(None), lambda text: text.replace("null", nested))


def torch7_tables(depth):
    key = struct.pack("<id", 1, 1)
    tables = b"".join(struct.pack("<iii", 3, number, 1) + key for number in range(depth))
    return tables + key


def pytorch_pickle(data):
    with zipfile.ZipFile(file := BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", data)
    return file.getvalue()


def pytorch_tuples(depth):
    return pytorch_pickle(b"N" + b"\x85" * depth + b".")


@pytest.mark.parametrize(
    ("nested", "limit"), [(own_lists, 100), (torch7_tables, 300), (pytorch_tuples, 1000)]
)
def test_the_limits_of_nesting(nested, limit):
    assert len(load(nested(limit))) == 1
    for depth in limit + 5, 300_000:
        with pytest.raises(ValueError, match=f"nested .* {limit} levels"):
            load(nested(depth))


def test_a_frozen_size_has_a_limit_of_nesting():
    guard = '{"add":[1,' * 100_000 + "1" + "]}" * 100_000
    with pytest.raises(ValueError, match="recursion limit"):
        _native.Frozen(f'{{"guards":[{{"holds":{guard}}}]}}', [], ft.device("cpu"))


def safetensors_of_rank(rank):
    return load(joined({"x": {"dtype": "U8", "shape": [1] * rank, "data_offsets": [0, 1]}}, b"1"))[
        "x"
    ]


def idx_of_rank(rank):
    return read_idx(struct.pack(f">HBB{rank}I", 0, 8, rank, *[1] * rank) + b"1")


@linux
@pytest.mark.parametrize("of_rank", [safetensors_of_rank, idx_of_rank])
def test_the_limit_of_dimensions(of_rank):
    assert of_rank(64).shape == (1,) * 64
    with pytest.raises(ValueError, match="65 dimensions, over the limit of 64"):
        of_rank(65)


def test_a_header_over_the_limit_is_not_read():
    with pytest.raises(ValueError, match="over the limit of 100000000"):
        load((10**8 + 1).to_bytes(8, "little") + b"{")


@linux
def test_an_idx_file_is_not_unpacked_if_it_cannot_hold_its_shape():
    with pytest.raises(ValueError, match="more than the file can hold"):
        read_idx(gzip.compress(struct.pack(">HBBI", 0, 8, 1, 2**31) + bytes(10**6)))
    assert read_idx(gzip.compress(struct.pack(">HBBI", 0, 8, 1, 10**6) + bytes(10**6))).sum() == 0


def test_a_pickle_cannot_have_one_value_converted_without_end():
    arrays = [np.full(10_000, number, np.uint8) for number in range(9)]
    assert load(pytorch_pickle(pickle.dumps(arrays, 2)))[8].sum() == 80_000
    call = b"c_codecs\nencode\nq\0" + pickle.dumps(("x" * 100_000,), 2)[2:-3].replace(b"q\0", b"")
    with pytest.raises(ValueError, match="expands to over 8 times"):
        load(pytorch_pickle(call + b"q\1" + b"h\0h\1R" * 100_000 + b"."))
    with pytest.raises(ValueError, match="runs for over"):
        load(pytorch_pickle(b"c" + bytes(10**6)))
