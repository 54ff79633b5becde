"""The random operators, by their distributions."""

from statistics import NormalDist

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node as node

import faltung as ft
from onnx_files.onnx_support import save
from support import assert_equal

SHAPE = (50, 40)
NORMAL, UNIFORM = {"mean": 3.0, "scale": 2.0}, {"low": -1.0, "high": 4.0}


def drawing(path, op, constant=None, **attributes):
    """Its input is constant, which must not make the result so."""
    weights = {} if constant is None else {"c": constant}
    return ft.onnx.load(save(path, [node(op, [*weights], ["y"], **attributes)], {}, weights))


@pytest.mark.parametrize(
    ("op", "like", "attributes", "share_below", "dtype"),
    [
        ("RandomNormal", None, {"shape": SHAPE}, NormalDist().cdf, ft.float32),
        (
            "RandomNormal",
            None,
            {"shape": SHAPE, "dtype": TensorProto.DOUBLE, **NORMAL},
            NormalDist(3, 2).cdf,
            ft.float64,
        ),
        ("RandomNormalLike", np.zeros(SHAPE), NORMAL, NormalDist(3, 2).cdf, ft.float64),
        ("RandomUniform", None, {"shape": SHAPE, **UNIFORM}, lambda x: (x + 1) / 5, ft.float32),
        (
            "RandomUniformLike",
            np.zeros(SHAPE, "i8"),
            {"dtype": TensorProto.FLOAT, "seed": 1.0, **UNIFORM},
            lambda x: (x + 1) / 5,
            ft.float32,
        ),
    ],
)
def test_real_numbers(tmp_path, op, like, attributes, share_below, dtype):
    model = drawing(tmp_path / "m", op, like, **attributes)
    ft.manual_seed(1)
    first, second = model(), model()
    assert (first.shape, first.dtype, list(model.parameters())) == (SHAPE, dtype, [])
    shares = [share_below(x) for x in sorted(first.flatten().tolist())]
    # Kolmogorov's bound at the level of 1%
    assert abs(shares - np.linspace(0, 1, len(shares))).max() < 1.63 / len(shares) ** 0.5
    assert not ft.equal(first, second)
    ft.manual_seed(1)
    assert_equal(model(), first)


def test_bernoulli(tmp_path):
    chances = np.tile(np.float32([0, 0.2, 1]), (4000, 1))
    y = drawing(tmp_path / "m", "Bernoulli", chances, dtype=TensorProto.BOOL)()
    assert y.dtype == ft.bool
    np.testing.assert_allclose(y.numpy().mean(0), chances[0], rtol=0.1)


def test_multinomial(tmp_path):
    logits = np.float32([[500, 500 + np.log(3), -np.inf], [-np.inf, -np.inf, 0]])
    y = drawing(tmp_path / "m", "Multinomial", logits, sample_size=4000)()
    shares = [np.bincount(row, minlength=3) / 4000 for row in y.numpy()]
    np.testing.assert_allclose(shares, [[0.25, 0.75, 0], [0, 0, 1]], rtol=0.1)


def test_freezing_is_refused(tmp_path):
    x = np.zeros(SHAPE, "f4")
    model = ft.onnx.load(save(tmp_path / "m", [node("RandomNormalLike", ["x"], ["y"])], {"x": x}))
    with pytest.raises(NotImplementedError, match="draws random numbers"):
        ft.freeze(model, x)
