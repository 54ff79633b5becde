"""A model that Rust trained and froze, with `examples/train_and_freeze.rs`, runs in Python."""

from pathlib import Path

import numpy as np

import faltung as ft


def test_a_file_that_rust_wrote_tells_stripes_apart():
    model = ft.load(Path(__file__).with_name("stripes_from_rust.safetensors"))
    rows, columns = np.indices((20, 28))
    scores = model(np.sin([[rows], [columns], [columns + 1]]))
    assert scores.shape == (3, 2)
    assert scores.argmax(1).tolist() == [0, 1, 1]
