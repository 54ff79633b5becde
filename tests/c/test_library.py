"""C programs against the installed C library. `.ci/c` builds it, and sets `FALTUNG_TEST_C`."""

import os
import re
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest

import faltung as ft
from deploy.audio_models import MODELS
from deploy.every_op import compiled
from deploy.test_stream_every_op import EXAMPLE, streaming_expressions

ROOT = Path(__file__).parents[2]
PREFIX = Path(os.environ.get("FALTUNG_TEST_C", "")).resolve()
VALGRIND = ["valgrind", "--quiet", "--error-exitcode=9", "--leak-check=full"]
VALGRIND += ["--show-leak-kinds=definite", "--errors-for-leak-kinds=definite"]

pytestmark = pytest.mark.skipif("FALTUNG_TEST_C" not in os.environ, reason="run .ci/c")


def run(*command, **variables):
    paths = {"PKG_CONFIG_PATH": PREFIX / "lib/pkgconfig", "LD_LIBRARY_PATH": PREFIX / "lib"}
    environment = os.environ | {name: str(path) for name, path in paths.items()} | variables
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def build(source, folder, *options, static=False):
    flags = run("pkg-config", "--cflags", "--libs", *["--static"] * static, "faltung")
    flags = flags.replace("-lfaltung", "-l:libfaltung.a") if static else flags
    program = folder / Path(source).stem
    strict = ["-std=c11", "-g", "-O1", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    run("cc", *strict, *options, ROOT / source, "-o", program, *flags.split())
    return program


@pytest.fixture(params=["shared under AddressSanitizer", "static under valgrind"])
def checked(request, tmp_path):
    """Gives the command that runs a source file. Only valgrind sees inside the library."""
    if request.param.startswith("shared"):
        options = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
        return lambda source: [build(source, tmp_path, *options)]
    return lambda source: [*VALGRIND, build(source, tmp_path, static=True)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("amplifier")
    run(sys.executable, ROOT / "examples/train_amplifier.py", "--out", folder, "--steps", "60")
    return folder


def samples(path):
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15


def test_the_example_turns_a_knob_as_python_does(checked, trained, tmp_path):
    model, dry = trained / "amplifier.safetensors", samples(trained / "dry.wav")
    files = model, trained / "dry.wav", tmp_path / "wet.wav"
    run(*checked("examples/stream_wav.c"), *files, "0", "1")

    def in_python(last_knob):
        stream = ft.stream(ft.load(model), dim=(2, None))
        blocks = [
            stream(dry[None, None, start : start + 64], np.array([[last_knob * start / len(dry)]]))
            for start in range(0, len(dry), 64)
        ]
        return np.concatenate(blocks, -1).ravel().clip(-1, 1)

    np.testing.assert_allclose(samples(tmp_path / "wet.wav"), in_python(1), rtol=0, atol=2**-15)
    assert abs(in_python(1) - in_python(0)).max() > 0.02


def test_mistakes_get_errors(checked, trained):
    output = run(*checked("tests/c/misuse.c"), trained / "amplifier.safetensors")
    assert output == "all mistakes were caught\n"


def test_the_header_is_also_c_plus_plus():
    run("c++", "-fsyntax-only", "-Wall", "-Werror", "-x", "c++", PREFIX / "include/faltung.h")


def test_the_shared_library_exports_the_header_and_needs_no_python():
    library = PREFIX / "lib/libfaltung.so"
    declared = re.findall(r"\b(faltung_\w+)\([^)]", (PREFIX / "include/faltung.h").read_text())
    symbols = run("nm", "--dynamic", "--defined-only", "--format=just-symbols", library)
    assert set(symbols.split()) == set(declared)
    assert "python" not in run("ldd", library).lower()


@pytest.fixture(scope="module")
def assert_real_time(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real_time")
    program = build("tests/c/real_time.c", folder, "-pthread")

    def check(frozen, dims):
        frozen.save(folder / "model")
        output = run(program, folder / "model", *(str(-1 if dim is None else dim) for dim in dims))
        assert re.fullmatch(r"0 allocations, 0 failures, [1-9]\d* frames\n", output), output

    return check


@pytest.mark.parametrize("name", MODELS)
def test_an_audio_model_makes_no_allocation_and_no_system_call(name, assert_real_time):
    model, example, dims = MODELS[name]()
    assert_real_time(ft.freeze(model, example), dims)


def test_no_op_makes_an_allocation_or_a_system_call(assert_real_time):
    expressions = list(streaming_expressions(3))
    for expression in expressions:
        function, inputs = compiled(expression)
        assert_real_time(ft.freeze(function, inputs(EXAMPLE)), [3] * len(inputs(EXAMPLE)))
    assert len(expressions) > 300
