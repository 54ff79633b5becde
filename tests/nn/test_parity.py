"""One script under faltung and under PyTorch: the same reprs, keys, defaults and numbers."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import faltung as ft

pytestmark = pytest.mark.pytorch


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    if not os.environ.get("FALTUNG_TEST_PYTORCH"):
        pytest.skip("needs PyTorch")
    script, seen = Path(__file__).with_name("parity_script.py"), []
    for python, name in (sys.executable, "faltung"), (os.environ["FALTUNG_TEST_PYTORCH"], "torch"):
        output = tmp_path_factory.mktemp(name) / "seen"
        subprocess.run([python, script, name, output], check=True)
        seen.append(pickle.loads(output.read_bytes()))
    return seen


def test_results(both):
    (ours, _), (theirs, _) = both
    assert [case[:2] for case in ours] == [case[:2] for case in theirs]
    differing = [
        (label, place)
        for (label, _, actual), (_, _, expected) in zip(ours, theirs, strict=True)
        for place, (a, b) in enumerate(zip(actual, expected, strict=True))
        if a.shape != b.shape or not np.allclose(a, b, rtol=1e-4, atol=2e-5 * abs(b).max())
    ]
    assert differing == []


def test_arguments_and_defaults(both):
    (_, ours), (_, theirs) = both
    spaces = ft.nn, ft.nn.functional, ft.nn.init, ft.nn.utils, ft.optim, ft.optim.lr_scheduler
    public = {name for space in (*spaces, ft.data) for name in space.__all__}
    public.remove("default_convert")  # Programs may name its argument, which is `sample` here.
    # Beyond these, PyTorch has only deprecated arguments.
    lengths = {"Hardtanh": 3}
    shared = [key for key in ours.keys() & theirs.keys() if key[1] in public and theirs[key]]
    assert len(shared) > 100
    assert {key: ours[key] for key in shared} == {
        key: theirs[key][: lengths.get(key[1])] for key in shared
    }
