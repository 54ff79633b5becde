"""Frozen files: they open for ever, and a damaged one is an error."""

import json
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import faltung as ft
import faltung.nn.functional as F
from faltung import _native, nn
from faltung._capture.record import record
from support import assert_close, assert_equal
from support.deploy import Forward, trained

# Written by the first release from `every_op`, and never to be written again.
VERSION_1 = Path(__file__).with_name("every_op_v1.safetensors")


def every_op(m, x):
    y = m.norm(m.conv(F.pad(x, (1, 2), "reflect"))).relu()
    y = m.up(F.max_pool1d(y, 2))[..., : x.shape[2]] + ft.ones_like(x[:, :1]).expand(-1, 4, -1)
    y[:, 0] = y[:, 1].clamp(max=float("inf")) / x.size(2)
    y = F.interpolate(F.avg_pool1d(y, 3, 1, 1), scale_factor=2, mode="linear").softmax(1).cumsum(2)
    order = y.argsort(1)
    y = y.gather(1, order).scatter_add(1, order, y).index_select(1, m.picks).unfold(2, 2, 2).mean(3)
    y = ft.cat([F.adaptive_avg_pool1d(y, 2), F.adaptive_max_pool1d(y, 2)], 2)
    return m.head((y @ y.mT).view(x.size(0), -1)).double()


def every_op_model():
    layers = {"conv": nn.Conv1d(2, 4, 3), "norm": nn.BatchNorm1d(4), "head": nn.Linear(4, 3)}
    model = trained(Forward(every_op, up=nn.ConvTranspose1d(4, 4, 3, 2), **layers))
    model.register_buffer("picks", ft.tensor([3, 0]))
    return model.eval()


@pytest.fixture
def saved(tmp_path):
    frozen = ft.freeze(every_op_model(), ft.randn(1, 2, 12))
    frozen.save(tmp_path / "model")
    return frozen, tmp_path / "model"


def test_version_1_still_gives_what_its_model_gave(device):
    model, x = every_op_model(), ft.randn(3, 2, 21)
    with safe_open(VERSION_1, "np") as file, ft.no_grad():
        for name, value in model.state_dict().items():
            if name != "norm.num_batches_tracked":
                value.copy_(ft.tensor(file.get_tensor(name)))
        expected = model(x)
    assert_close(ft.load(VERSION_1, device)(x.to(device)), expected, 2e-5)


def test_files_pickles_and_moves_keep_every_bit(saved, device):
    (frozen, path), x = saved, ft.randn(2, 2, 30)
    for copy in ft.load(path), pickle.loads(pickle.dumps(frozen)), frozen.to(device).to("cpu"):
        assert_equal(copy(x), frozen(x))


def test_damage_is_an_error_that_names_the_file(saved):
    path = saved[1]
    data = path.read_bytes()
    for damaged, cause in [
        (data[:-1], "cut short"),
        (data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (data.replace(b"reflect", b"reflecd"), "checksum"),
        (data.replace(b'"faltung.frozen":"1"', b'"faltung.frozen":"2"'), "version 2.*upgrade"),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=f"cannot read .*model: .*{cause}"):
            ft.load(path)


def test_a_graph_with_any_wrong_number_is_an_ordinary_error():
    x = ft.randn(1, 2, 12)
    graph = record(every_op_model(), [x], "freeze")
    text, refused = graph.text, 0
    for number in re.finditer(r"(?<=[:,\[])\d+(?=[,\]}])", text):
        for wrong in 0, int(number[0]) + 1, 2**63 - 1:
            changed = f"{text[: number.start()]}{wrong}{text[number.end() :]}"
            try:
                _native.Frozen(changed, [*graph.constants.items()], x.device).run([x])
            except (ValueError, TypeError, IndexError, MemoryError, NotImplementedError):
                refused += 1
    assert refused > len(json.loads(text)["nodes"])


def test_a_graph_must_count_its_axes_from_the_front():
    x = ft.randn(1, 2, 12)
    graph = record(lambda x: x.softmax(2), [x], "freeze")
    with pytest.raises(ValueError, match=r"damaged.*negative axis"):
        _native.Frozen(graph.text.replace('"axis":2', '"axis":-1'), [], x.device)


def test_the_example_trains_and_streams_a_wav_file(tmp_path):
    script = Path(__file__).parents[2] / "examples" / "stream_wav.py"
    command = [sys.executable, script, "--steps", "60"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    before, after = map(float, re.findall(r"([\d.]+) dB", process.stdout))
    assert after > before + 3
    assert ft.load(tmp_path / "out/denoiser.safetensors")(np.zeros((2, 1, 5))).shape == (2, 1, 5)
