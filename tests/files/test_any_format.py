"""What all writers have in common, and what all readers say about a file of another kind."""

import bz2
import gzip
import io
import lzma
import os
import pickle
import stat
import sys
import tarfile
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest

import faltung as ft
from faltung._core.atomic import replacing

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files")

WRITERS = {
    "save": lambda target: ft.save(ft.ones(3), target),
    "frozen": ft.freeze(ft.relu, ft.ones(3)).save,
    "onnx": lambda target: ft.onnx.export(ft.relu, ft.ones(3), target),
}


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


@pytest.fixture(params=WRITERS)
def write(request):
    return WRITERS[request.param]


def assert_whole(data, write):
    """A frozen model's header lists its entries in any order."""
    assert sorted(data) == sorted(written(write))
    (ft.onnx.load if write is WRITERS["onnx"] else ft.load)(io.BytesIO(data))


class Narrow(io.RawIOBase):
    """Takes seven bytes at a time, and none once it is full."""

    def __init__(self, room):
        self.data, self.room = b"", room

    def write(self, data):
        part = bytes(data[:7])[: self.room - len(self.data)]
        self.data += part
        return len(part) or None


def test_short_writes_are_continued_or_raise(write):
    write(file := Narrow(10**6))
    assert_whole(file.data, write)
    with pytest.raises(OSError, match="did not take the last"):
        write(Narrow(20))


def test_a_writer_that_does_not_count(write):
    parts = []
    write(types.SimpleNamespace(write=parts.append))
    assert_whole(b"".join(parts), write)


@posix
def test_a_pipe_is_written_to_through_a_link(write, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (tmp_path / "link").symlink_to(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write(tmp_path / "link")
        assert_whole(reader.read(), write)
    assert stat.S_ISFIFO(pipe.stat().st_mode)


@posix
def test_the_name_of_an_open_descriptor_reaches_its_holder(write, tmp_path):
    with (tmp_path / "output").open("w+b") as file:
        write(f"/dev/fd/{file.fileno()}")
        file.seek(0)
        assert_whole(file.read(), write)


@posix
def test_links_stay_links(write, tmp_path):
    (link := tmp_path / "latest").symlink_to("not yet there")
    write(link)
    assert_whole((tmp_path / "not yet there").read_bytes(), write)
    (loop := tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OSError, match=r"symbolic links.*loop"):
        write(loop)
    with pytest.raises(IsADirectoryError):
        write(tmp_path)


def test_only_abandoned_drafts_are_removed(write, tmp_path):
    old, recent, other = (tmp_path / n for n in (".faltung-0.tmp", ".faltung-1.tmp", "notes.tmp"))
    for path in old, recent, other:
        path.write_text("of another machine or program")
    for path in old, other:
        os.utime(path, (0, 0))
    with replacing(tmp_path / "slow") as file:
        write(tmp_path / "quick")
        file.write(b"whole")
    assert (tmp_path / "slow").read_bytes() == b"whole"
    assert {path.name for path in tmp_path.iterdir()} == {"slow", "quick", recent.name, other.name}


def as_zip(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("model/weights.pth", b"weights")


def as_tar(file):
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("weights.pth"))


OTHER_KINDS = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "git-annex pointer": b"/annex/objects/SHA256E-s9--00.pth\n",
    "web page": b"\n<!DOCTYPE html><title>Quota exceeded</title>",
    "JSON": b'{"error": "Repository not found"}',
    r"NumPy \.npy": written(lambda file: np.save(file, np.ones(3))),
    r"NumPy \.npz": written(lambda file: np.savez(file, weight=np.ones(3))),
    "gzip; unpack": gzip.compress(b"weights"),
    "bzip2; unpack": bz2.compress(b"weights"),
    "xz; unpack": lzma.compress(b"weights"),
    "zip archive.*unpack": written(as_zip),
    "tar archive.*unpack": written(as_tar),
    "plain pickle": pickle.dumps({"weight": [1, 2]}),
    "HDF5": b"\x89HDF\r\n\x1a\n" + bytes(9),
    "blank": bytes(4096),
    "empty": b"",
}


@pytest.mark.parametrize("read", [ft.load, ft.onnx.load, ft.models.resnet18])
@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_a_file_of_another_kind_is_called_what_it_is(read, kind, tmp_path):
    (path := tmp_path / "model").write_bytes(OTHER_KINDS[kind])
    with pytest.raises(ValueError, match=f"model: it is .*{kind}") as caught:
        read(path)
    assert "corrupt" not in str(caught.value)


def test_a_file_for_the_other_reader_says_so():
    with pytest.raises(ValueError, match=r"ONNX model, for faltung\.onnx\.load"):
        ft.load(io.BytesIO(written(WRITERS["onnx"])))
    names = "version1.safetensors", "pytorch/zip.pth", "pytorch/stream.pth"
    for name in *names, "../torch7/reference/t7/tied_double.t7":
        with pytest.raises(ValueError, match=r"for faltung\.load"):
            ft.onnx.load(Path(__file__).parent / name)
