"""The file as other tools see it, damaged files, and saves that fail."""

import io
import json
import os
import re
import signal
import stat
import sys

import numpy as np
import pytest
import safetensors.numpy

import faltung as ft
from faltung import nn
from support import assert_equal, run_python, sample

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files and signals")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ü model.ckpt"


def container(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def test_other_tools_read_the_tensors_by_their_names(path):
    net = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3))
    net.get_parameters()
    extras = {"mask": ft.tensor([True]), "turned": ft.randn(2, 3).t(), "none": ft.empty(0, 2)}
    for obj, expected in [
        (net.light_serial(), net.state_dict()),
        ({"a": extras}, {f"a.{name}": tensor for name, tensor in extras.items()}),
    ]:
        ft.save(obj, path)
        arrays = safetensors.numpy.load_file(path)
        assert arrays.keys() == expected.keys()
        for name, tensor in expected.items():
            assert_equal(arrays[name], tensor)


def test_a_file_that_another_tool_rewrote(path):
    ft.save([ft.ones(2), ft.arange(2), "text"], path)
    with safetensors.safe_open(path, "numpy") as file:
        data = safetensors.numpy.save({k: file.get_tensor(k) for k in file.keys()}, file.metadata())  # noqa: SIM118
    assert ft.load(io.BytesIO(data))[2] == "text"


@pytest.mark.parametrize(
    ("stored", "loaded"),
    [(t, t) for t in ("bool", "uint8", "int64", "float32", "float64")]
    + [("float16", "float32"), ("int8", "int64"), ("int32", "int64"), ("uint64", "int64")],
)
def test_plain_safetensors(device, path, stored, loaded):
    arrays = {"a": sample(2, 3, low=0).astype(stored), "b": np.ones((), stored)}
    safetensors.numpy.save_file(arrays, path, {"format": "pt"})
    for name, tensor in ft.load(path, device).items():
        assert (tensor.dtype.name, tensor.device.type) == (loaded, device)
        assert_equal(tensor, arrays.pop(name))
    assert not arrays


def test_bfloat16_becomes_float32():
    header = {"x": {"dtype": "BF16", "shape": [3], "data_offsets": [0, 6]}}
    loaded = ft.load(io.BytesIO(container(header, bytes.fromhex("803f 49c0 807f"))))["x"]
    assert (loaded.dtype, loaded.tolist()) == (ft.float32, [1, -3.140625, float("inf")])


def test_every_cut_and_every_flipped_bit_is_refused(path):
    ft.save({"w": ft.ones(3), "n": [ft.tensor(1), 0.5]}, path)
    data = path.read_bytes()
    for length in range(1, len(data)):
        with pytest.raises(ValueError, match="cut short"):
            ft.load(io.BytesIO(data[:length]))
    for place in range(len(data)):
        damaged = bytearray(data)
        damaged[place] ^= 1 << place % 5
        with pytest.raises(ValueError, match="cannot read"):
            ft.load(io.BytesIO(damaged))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:-1] + b"\0", "checksum of 'w'"),
        (lambda data: data + b"\n", "1 bytes follow"),
        (lambda data: data.replace(b"0.5", b"0.7"), "checksum of its description"),
        (lambda data: data.replace(b'version":"1"', b'version":"2"'), "version 2, which is newer"),
        (lambda data: b"epoch,loss\n1,0.5", "none of the formats.*epoch,loss"),
        (
            lambda _: container(
                {"x": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}}
            ),
            "cut short",
        ),
        (
            lambda _: container({"x": {"dtype": "F8_E5M2", "shape": [], "data_offsets": [0, 1]}}),
            "F8_E5M2",
        ),
    ],
)
def test_refusals_name_the_file_and_the_cause(path, damage, cause):
    ft.save({"w": ft.ones(3), "lr": 0.5}, path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"{re.escape(path.name)}: .*{cause}"):
        ft.load(path)


def test_loading_imports_nothing_that_a_file_names(path):
    ft.save(type("this", (nn.Module,), {})(), path)  # the name of a module that prints on import
    code = f"import faltung; faltung.load({str(path)!r}, weights_only=False)"
    process = run_python(code, check=False)
    assert process.stdout == ""
    assert "it needs 'this'" in process.stderr


def test_a_refused_save_leaves_the_old_file(path):
    ft.save("old", path)
    with pytest.raises(TypeError):
        ft.save([ft.ones(1), object()], path)
    with pytest.raises(FileNotFoundError, match="missing"):
        ft.save(1, path.with_name("missing") / "file")
    assert (ft.load(path), list(path.parent.iterdir())) == ("old", [path])


@posix
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_full_disk_or_a_kill_leaves_the_old_file(path, is_killed):
    ft.save("old", path)
    # A write past this limit fails as on a full disk, or by default kills the process.
    code = f"""
        import resource, signal, faltung as ft
        save, values = ft.save, ft.ones(100_000)
        signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if is_killed else "SIG_IGN"})
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        save(values, {str(path)!r})
    """
    process = run_python(code, check=False)
    assert process.returncode == (-signal.SIGXFSZ if is_killed else 1)
    assert ft.load(path) == "old"
    if is_killed:
        assert len(list(path.parent.iterdir())) == 2
        ft.save("new", path)
    else:
        assert path.name in process.stderr.splitlines()[-1]
    assert list(path.parent.iterdir()) == [path]


@posix
def test_links_permissions_and_pipes(path):
    ft.save("old", path)
    path.chmod(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    ft.save("new", link)
    assert (ft.load(path), link.is_symlink()) == ("new", True)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600

    source, sink = os.pipe()
    with os.fdopen(sink, "wb") as file:
        ft.save([1], file)
    with os.fdopen(source, "rb") as file:
        assert ft.load(file) == [1]
