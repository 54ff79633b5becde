"""Speaks a sentence into a WAV file, with a Piper voice that is loaded from its ONNX file.

    python examples/speak.py "Hello, world." [--voice VOICE.onnx] [--out out/speech.wav]

It needs `pip install onnx`, and the program espeak-ng unless the text is given as --phonemes.
Without --voice it downloads en_US-ljspeech-medium (64 MB), with `huggingface_hub`.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import unicodedata
import wave
from pathlib import Path

import faltung as ft

REPOSITORY = "rhasspy/piper-voices"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
START, GAP, END = "^", "_", "$"


def download_voice() -> Path:
    from huggingface_hub import hf_hub_download

    hf_hub_download(REPOSITORY, f"{VOICE}.json")
    return Path(hf_hub_download(REPOSITORY, VOICE))


def to_phonemes(text: str, language: str) -> str:
    """Clause by clause, since espeak-ng drops the punctuation that the voice needs for pauses."""
    if shutil.which("espeak-ng") is None:
        sys.exit("install espeak-ng, or give the text as --phonemes")
    command, clauses = ["espeak-ng", "-q", "--ipa", "-v", language, "--stdin"], []
    for words, mark in re.findall(r"(.+?)([,.:;!?](?=\s|$)|$)", " ".join(text.split())):
        sounds = subprocess.check_output(command, input=words, encoding="utf-8")
        clauses.append(" ".join(sounds.split()) + mark)
    return " ".join(clauses)


def to_ids(phonemes: str, table: dict[str, list[int]]) -> list[int]:
    symbols = unicodedata.normalize("NFD", phonemes)
    if unknown := sorted(set(symbols) - table.keys()):
        sys.exit(f"the voice has no phonemes {unknown}")
    return [number for symbol in GAP.join([START, *symbols, END]) for number in table[symbol]]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("text")
    parser.add_argument("--phonemes", action="store_true", help="the text is IPA already")
    parser.add_argument("--voice", type=Path, help="a voice's .onnx file, beside its .onnx.json")
    parser.add_argument("--out", type=Path, default=Path("out/speech.wav"))
    args = parser.parse_args()
    voice = args.voice or download_voice()
    try:
        config = json.loads(Path(f"{voice}.json").read_text(encoding="utf-8"))
        model = ft.onnx.load(voice)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot read the voice: {error}")

    phonemes = args.text if args.phonemes else to_phonemes(args.text, config["espeak"]["voice"])
    ids = to_ids(phonemes, config["phoneme_id_map"])
    scales = [config["inference"][key] for key in ("noise_scale", "length_scale", "noise_w")]
    inputs = [ft.tensor([ids]), ft.tensor([len(ids)]), ft.tensor(scales, dtype=ft.float32)]
    if "sid" in model.input_names:  # a voice with several speakers
        inputs.append(ft.tensor([0]))
    ft.manual_seed(0)
    with ft.no_grad():
        samples = model(*inputs).flatten().numpy()

    rate = config["audio"]["sample_rate"]
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(args.out), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((samples.clip(-1, 1) * 32767).round().astype("i2").tobytes())
    print(f"wrote {len(samples) / rate:.1f} s of /{phonemes}/ to {args.out}")


if __name__ == "__main__":
    main()
