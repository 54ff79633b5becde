"""The examples, run as a user runs them."""

import gzip
import re
import struct
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def accuracy_of(script, *arguments, cwd):
    command = [sys.executable, EXAMPLES / script, *arguments]
    process = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return float(re.search(r"test accuracy: ([\d.]+)%", process.stdout)[1])


def test_the_demo_learns_the_digits(tmp_path):
    assert accuracy_of("train_images.py", cwd=tmp_path) >= 98
    assert (tmp_path / "out/train_images.png").read_bytes().startswith(b"\x89PNG")


def test_the_demo_reads_a_folder_of_idx_files(tmp_path):
    rng = np.random.default_rng(0)
    for part, count in ("train", 300), ("t10k", 30):
        labels = rng.integers(3, size=count, dtype=np.uint8)
        images = rng.integers(50, size=(count, 19, 22), dtype=np.uint8)
        images[range(count), 6 * labels + 2] = 255
        for name, values in ("images-idx3", images), ("labels.idx1", labels):
            header = struct.pack(f">I{values.ndim}I", 0x800 + values.ndim, *values.shape)
            content = gzip.compress(header + values.tobytes())
            (tmp_path / f"{part}-{name}-ubyte").write_bytes(content)
    assert accuracy_of("train_images.py", ".", "--epochs", "10", cwd=tmp_path) == 100


@pytest.mark.skipif(not find_spec("aeon"), reason="pip install --no-deps aeon")
def test_the_dilated_network_learns_leaf_outlines(tmp_path):
    assert accuracy_of("train_series.py", "--epochs", "20", cwd=tmp_path) >= 80


@pytest.mark.skipif(not find_spec("aeon"), reason="pip install --no-deps aeon")
def test_the_explicit_protocol_learns_speakers(tmp_path):
    assert accuracy_of("torch7_vowels.py", "--epochs", "20", cwd=tmp_path) >= 94


def test_convolve_up_learns_the_digits(tmp_path):
    assert accuracy_of("convolve_up_images.py", "--epochs", "8", cwd=tmp_path) >= 95
