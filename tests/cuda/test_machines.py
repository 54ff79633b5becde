"""What faltung does on machines that it cannot choose: each test describes one to the emulator."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import emulator
from support import run_python

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="the emulator needs Linux and g++"
)

REPORT = """
    import faltung as ft
    from faltung.__main__ import main

    main()
    try:
        print(ft.cuda.is_available(), (ft.ones(3, device="cuda") * 2).tolist())
    except RuntimeError as error:
        print(ft.cuda.is_available(), error)
"""
WORKS = "True [2.0, 2.0, 2.0]"


def run(code, **machine):
    return run_python(code, **emulator.environment() | machine).stdout.splitlines()


def test_without_a_driver():
    *_, gpu, outcome = run(REPORT, LD_LIBRARY_PATH="")
    if outcome == WORKS:
        pytest.skip("this machine has a driver")
    assert gpu.startswith("GPU: none: no NVIDIA driver")
    assert outcome.startswith("False cuda:0 is not available: no NVIDIA driver")


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        ({"EMULATED_DRIVER": "11080"}, "supports CUDA 11.8, but 12.0 is needed"),
        ({"EMULATED_DEVICES": "0"}, "finds no GPU"),
        ({"FALTUNG_NVRTC": "/no/such/file"}, "FALTUNG_NVRTC names /no/such/file"),
        ({"FALTUNG_NVRTC": __file__}, "pip install 'faltung[cuda]'"),
        ({"EMULATED_CAPABILITY": "37"}, "capability 3.7, which is too old"),
    ],
)
def test_an_unusable_gpu_says_why(machine, reason):
    *_, gpu, outcome = run(REPORT, **machine)
    assert gpu.startswith("GPU: none")
    assert outcome.startswith("False")
    assert reason in gpu
    assert reason in outcome


@pytest.mark.parametrize(
    "machine",
    [{"EMULATED_POOLS": "0"}, {"EMULATED_CAPABILITY": "75"}, {"EMULATED_CAPABILITY": "130"}],
)
def test_unusual_gpus_work(machine):
    *_, gpu, outcome = run(REPORT, **machine)
    assert gpu.startswith("GPU: CPU emulator (sm_")
    assert outcome == WORKS


def test_the_cache_survives_races_damage_and_a_folder_it_cannot_make(tmp_path):
    def attempt(folder):
        return run(REPORT, FALTUNG_CACHE_DIR=str(folder))[-1]

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(attempt, [tmp_path] * 3)) == [WORKS] * 3
    entries = {path: path.read_bytes() for path in (tmp_path / "kernels").iterdir()}
    assert len(entries) == 2
    for path, content in entries.items():
        path.write_bytes(content[:-100])
    assert attempt(tmp_path) == attempt(path / "below a file") == WORKS
    assert {path: path.read_bytes() for path in (tmp_path / "kernels").iterdir()} == entries


def test_training_neither_waits_nor_compiles_for_new_lengths(tmp_path):
    """Without running them, the emulator notes each kernel that is loaded."""
    loaded = tmp_path / "loaded"
    lines = run(
        f"""
        import ctypes, pathlib
        import faltung as ft
        from faltung import nn

        model = nn.Sequential(
            nn.Conv1d(1, 32, 9, 2, "same"), nn.BatchNorm1d(32), nn.ReLU(), nn.MaxPool1d(2),
            nn.Conv1d(32, 32, 5, groups=32), nn.Dropout(), nn.Conv1d(32, 64, 3),
            nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 10),
        ).cuda()
        optimizer = ft.optim.AdamW(model.parameters())
        for first in (4, 40):
            for batch in range(first, first + 12):
                x, y = ft.randn(batch, 1, 3000 + 37 * batch).cuda(), ft.zeros(batch).long().cuda()
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()
            print(len(pathlib.Path({str(loaded)!r}).read_text().split()))
        print(ctypes.CDLL("libcuda.so").emulated_waits())
        """,
        EMULATED_DRY_RUN=str(loaded),
    )
    assert lines[0] == lines[1]
    assert lines[2] == "0"
