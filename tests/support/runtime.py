"""Running code on a given number of threads, or in a fresh interpreter."""

import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager

import pytest

import faltung as ft
from support.arrays import as_array


@contextmanager
def threads(count):
    """Runs the block on `count` threads."""
    previous = ft.get_num_threads()
    ft.set_num_threads(count)
    try:
        yield
    finally:
        ft.set_num_threads(previous)


def assert_same_bits_on_any_threads(compute):
    """`compute()` returns a list of tensors, and starts from the same seed each time."""
    results = []
    for count in (1, 2, 5):
        ft.manual_seed(0)
        with threads(count):
            results.append([as_array(tensor).tobytes() for tensor in compute()])
    assert results[0] == results[1] == results[2]


def run_python(code, *, check=True, python=sys.executable, cwd=None, **environment):
    """Runs `code` in a new interpreter, and returns the finished process with its output."""
    process = subprocess.run(
        [python, "-c", textwrap.dedent(code)],
        env=os.environ | environment,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert not check or process.returncode == 0, process.stderr
    return process


def run_pytorch(code, folder, *needed):
    """Runs `code` in the Python that has PyTorch. Skips if that lacks a `needed` package."""
    python = os.environ["FALTUNG_TEST_PYTORCH"]
    found = f"from importlib.util import find_spec; assert all(map(find_spec, {needed}))"
    if run_python(found, python=python, check=False).returncode:
        pytest.skip(f"{python} needs {', '.join(needed)}")
    run_python(code, python=python, cwd=folder)
