"""Files that other projects ship, beside ONNX Runtime."""

import json
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper

import faltung as ft
from onnx_files.onnx_support import noise, run_in_runtime
from support import assert_close
from support.recorded import assert_same, eager, frozen_file, leaves

pytestmark = pytest.mark.network

PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"
GREETING, QUESTION = "həlˈəʊ wˈɜːld.", "dˈʌz ðɪs vˈɔɪs ɹˈʌn hˈiə?"  # noqa: RUF001
# Samples come after more than a hundred layers, some of which amplify the rounding of float32.
SPEECH_TOLERANCE = 2e-4


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
    subprocess.run([*install, "silero-vad==6.3", "magika==1.0.3"], check=True)
    return folder


def tensors(arrays):
    return [ft.tensor(array) for array in arrays]


def tokens(limit, *shape):
    return np.random.default_rng(shape).integers(1, limit, shape)


def test_silero_takes_both_rates_from_one_frozen_file(packages):
    path = packages / "silero_vad/data/silero_vad.onnx"
    cases = [
        (noise(batch, length) / 4, noise(2, batch, 128) / 4, np.array(rate))
        for batch, length, rate in [(1, 576, 16_000), (3, 576, 16_000), (2, 288, 8_000)]
    ]
    model = ft.onnx.load(path)
    frozen = frozen_file(model, *tensors(cases[0]))
    for case in cases:
        expected = run_in_runtime(path, *case)
        assert_same(eager(model, *tensors(case)), expected)
        assert_same(frozen(*tensors(case)), expected)


def test_silero_on_sequences(packages):
    path = packages / "silero_vad/data/silero_vad_16k_sequence.onnx"
    model, states = ft.onnx.load(path), [noise(1, 1, 128, seed=seed) / 4 for seed in (0, 1)]
    frozen = ft.freeze(model, [noise(5, 576), *states])
    for case in ([noise(steps, 576) / 4, *states] for steps in (1, 5, 40)):
        expected = run_in_runtime(path, *case)
        assert_same(eager(model, *tensors(case)), expected)
        assert_same(leaves(frozen(*case)), expected)


def test_magika_frozen_from_one_sample_takes_three(packages):
    path, x = packages / "magika/models/standard_v3_3/model.onnx", tokens(257, 3, 2048)
    frozen = frozen_file(ft.onnx.load(path), ft.tensor(x[:1]))
    for batch in x[:1], x:
        assert_same(frozen(ft.tensor(batch)), run_in_runtime(path, batch.astype(np.int32)))


def with_the_runtimes_values(proto, nodes, cases):
    """The outputs and the results of `nodes`, here and in the runtime.

    What follows those nodes gets the runtime's results here too.
    """
    results = [proto.graph.output.add(name=node.output[0]) for node in nodes]
    expected = [run_in_runtime(proto.SerializeToString(), *case) for case in cases]
    for node, result in zip(nodes, results, strict=True):
        proto.graph.input.append(
            helper.make_tensor_value_info(result.name, TensorProto.FLOAT, None)
        )
        node.output[0] = result.name = f"{result.name}:own"
    model = ft.onnx.load(proto)
    for case, theirs in zip(cases, expected, strict=True):
        yield eager(model, *tensors([*case, *theirs[-len(nodes) :]])), theirs


def piper_inputs(*sentences):
    config = json.loads(Path(hf_hub_download(PIPER[0], f"{PIPER[1]}.json")).read_text("utf-8"))
    rows = [[config["phoneme_id_map"][x][0] for x in "_".join(f"^{s}$")] for s in sentences]
    lengths = np.array(list(map(len, rows)))
    ids = np.array([np.pad(row, (0, lengths.max() - len(row))) for row in rows])
    return ids, lengths, np.float32([0.667, 1, 0.333])


def test_piper_given_the_same_noise():
    proto = onnx.load(hf_hub_download(*PIPER))
    draws = [node for node in proto.graph.node if node.op_type == "RandomNormalLike"]
    for seed, node in enumerate(draws):
        node.attribute.append(helper.make_attribute("seed", float(seed)))
    cases = [piper_inputs(GREETING), piper_inputs(QUESTION, GREETING)]
    for ours, theirs in with_the_runtimes_values(proto, draws, cases):
        assert_close(ours[0], theirs[0], SPEECH_TOLERANCE)
        assert [x.shape for x in ours] == [x.shape for x in theirs]


def test_kokoro_between_the_steps_that_amplify_rounding():
    """It takes the sine of thousands of radians, and the phase of bins that are nearly zero."""
    proto = onnx.load(hf_hub_download(*KOKORO))
    cuts = [x for x in proto.graph.node if x.name.endswith(("l_sin_gen/Transpose_3", "/STFT"))]
    cases = [(tokens(100, 1, length), noise(1, 256) / 10, np.float32([1])) for length in (8, 19)]
    for ours, theirs in with_the_runtimes_values(proto, cuts, cases):
        samples, angles, spectra = ours
        assert_close(samples, theirs[0], SPEECH_TOLERANCE)
        assert_same([angles, spectra], theirs[1:])
        assert (spectra.square().sum(-1) > 0).all(), "or the phase would be 0 / 0"


def test_the_example_speaks(tmp_path):
    script, out = Path(__file__).parents[2] / "examples/speak.py", tmp_path / "speech.wav"
    subprocess.run([sys.executable, script, GREETING, "--phonemes", "--out", out], check=True)
    with wave.open(str(out)) as file:
        rate, samples = file.getframerate(), np.frombuffer(file.readframes(-1), "i2") / 2**15
    assert 0.5 < len(samples) / rate < 2
    power = abs(np.fft.rfft(samples)) ** 2
    assert samples.std() > 0.01
    assert power[np.fft.rfftfreq(len(samples), 1 / rate) < 2000].sum() > 0.8 * power.sum()
