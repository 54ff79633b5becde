"""Reading IDX files."""

import gzip
import struct

import numpy as np
import pytest

from faltung.data import read_idx
from support import as_array, assert_equal


def idx_bytes(values, code=0x08):
    return (
        struct.pack(f">HBB{values.ndim}I", 0, code, values.ndim, *values.shape) + values.tobytes()
    )


GOOD = idx_bytes(np.arange(24, dtype=np.uint8).reshape(2, 3, 4))


@pytest.mark.parametrize("shape", [(2, 3, 4), (5,), (0, 3), ()])
@pytest.mark.parametrize(
    ("code", "stored", "dtype"),
    [
        (0x08, "u1", np.uint8),
        (0x09, "i1", np.int64),
        (0x0B, ">i2", np.int64),
        (0x0C, ">i4", np.int64),
        (0x0D, ">f4", np.float32),
        (0x0E, ">f8", np.float64),
    ],
)
def test_every_type(tmp_path, shape, code, stored, dtype):
    values = np.asarray(np.random.default_rng(0).integers(-(2**31), 2**31, shape)).astype(stored)
    (tmp_path / "values").write_bytes(idx_bytes(values, code))
    tensor = read_idx(tmp_path / "values")
    assert as_array(tensor).dtype == dtype
    assert_equal(tensor, values)
    assert not tensor.zero_().any()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("unpacked by a browser.gz", GOOD),
        ("packed-ubyte", gzip.compress(GOOD)),
        ("zwei Stücke.GZ", gzip.compress(GOOD[:9]) + gzip.compress(GOOD[9:])),
    ],
    ids=["plain", "gzip", "members"],
)
def test_compression_is_told_by_content(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert_equal(read_idx(str(tmp_path / name)), np.arange(24).reshape(2, 3, 4))


BAD = [
    (b"", "not an IDX file"),
    (b"<!DOCTYPE html>", "a web page"),
    (b"\0\0\x07\x01", "not an IDX file"),
    (GOOD[:10], "inside its header"),
    (GOOD[:-1], r"\(2, 3, 4\) needs 24 bytes.*only 23"),
    (GOOD + b"\0", "there are more"),
    (b"\0\0\x0e\x04" + b"\xff" * 20, "impossible shape"),
    (gzip.compress(b"\0\0\x08\x01" + b"\x7f" * 12), "more than the file can hold"),
    (gzip.compress(GOOD)[:-12], "damaged gzip"),
    (gzip.compress(GOOD)[:-8] + bytes(8), "damaged gzip"),
]


@pytest.mark.parametrize(("content", "message"), BAD, ids=range(len(BAD)))
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, message):
    (tmp_path / "images").write_bytes(content)
    with pytest.raises(ValueError, match=f"images.*{message}"):
        read_idx(tmp_path / "images")
