"""The shape arithmetic of an ONNX file stays a formula when the model is recorded again."""

import numpy as np
import pytest
from onnx.helper import make_node as node

import faltung as ft
from onnx_files.onnx_support import run_in_runtime, save
from support import sample
from support.recorded import along, assert_same, values

# Each leads from `x`, of shape (N, 4, L), to `y`. `shape` and `length` are given.
FLOAT, INT64 = 1, 7
IMPORTED = {
    "expand": [
        node("ReduceL2", ["x", "one"], ["norm"]),
        node("Expand", ["norm", "shape"], ["norms"]),
        node("Div", ["x", "norms"], ["y"]),
    ],
    "reshape": [
        node("Slice", ["shape", "zero", "one"], ["batch"]),
        node("Mul", ["length", "two"], ["double"]),
        node("Concat", ["batch", "two", "double"], ["target"], axis=0),
        node("Reshape", ["x", "target"], ["y"]),
    ],
    "half": [
        node("Add", ["length", "one"], ["more"]),
        node("Div", ["more", "two"], ["half"]),
        node("Slice", ["x", "zero", "half", "two"], ["y"]),
    ],
    "division towards zero": [
        node("Sub", ["ten", "length"], ["rest"]),
        node("Div", ["rest", "three"], ["third"]),
        node("Cast", ["third"], ["factor"], to=FLOAT),
        node("Mul", ["x", "factor"], ["y"]),
    ],
    "pad to a multiple": [
        node("Cast", ["length"], ["real"], to=FLOAT),
        node("Div", ["real", "eight"], ["blocks"]),
        node("Ceil", ["blocks"], ["whole"]),
        node("Mul", ["whole", "eight"], ["padded"]),
        node("Cast", ["padded"], ["total"], to=INT64),
        node("Sub", ["total", "length"], ["extra"]),
        node("Concat", [*["zero"] * 5, "extra"], ["pads"], axis=0),
        node("Pad", ["x", "pads"], ["y"]),
    ],
    "crop or pad": [
        node("Min", ["length", "ten"], ["kept"]),
        node("Slice", ["x", "zero", "kept", "two"], ["crop"]),
        node("Sub", ["ten", "length"], ["rest"]),
        node("Max", ["rest", "zero"], ["extra"]),
        node("Concat", [*["zero"] * 5, "extra"], ["pads"], axis=0),
        node("Pad", ["crop", "pads"], ["y"]),
    ],
    "pad by a clipped float": [
        node("Cast", ["length"], ["real"], to=FLOAT),
        node("Sub", ["eight", "real"], ["rest"]),
        node("Clip", ["rest", "nothing"], ["clipped"]),
        node("Cast", ["clipped"], ["extra"], to=INT64),
        node("Concat", [*["zero"] * 5, "extra"], ["pads"], axis=0),
        node("Pad", ["x", "pads"], ["y"]),
    ],
    "join a part that may be empty": [
        node("Slice", ["x", "ten", "length", "two"], ["tail"]),
        node("Concat", ["tail", "x"], ["y"], axis=2),
    ],
    "resize by a fraction": [node("Resize", ["x", "", "scales"], ["y"], mode="linear")],
    "resize": [
        node("Slice", ["shape", "zero", "two"], ["leading"]),
        node("Mul", ["length", "three"], ["triple"]),
        node("Concat", ["leading", "triple"], ["sizes"], axis=0),
        node("Resize", ["x", "", "", "sizes"], ["y"], mode="linear"),
    ],
    "positions": [
        node("Squeeze", ["length"], ["count"]),
        node("Squeeze", ["zero"], ["start"]),
        node("Squeeze", ["one"], ["step"]),
        node("Range", ["start", "count", "step"], ["places"]),
        node("Cast", ["places"], ["positions"], to=FLOAT),
        node("Add", ["x", "positions"], ["y"]),
    ],
    "mean by the count": [
        node("ReduceProd", ["shape"], ["count"]),
        node("Cast", ["count"], ["real"], to=FLOAT),
        node("ConstantOfShape", ["shape"], ["zeros"]),
        node("Add", ["zeros", "real"], ["counts"]),
        node("Div", ["x", "counts"], ["y"]),
    ],
    "expand as PyTorch writes it": [
        node("Neg", ["one"], ["any"]),
        node("Concat", ["any", "any", "length"], ["wanted"], axis=0),
        node("Equal", ["wanted", "any"], ["is_kept"]),
        node("Where", ["is_kept", "one", "wanted"], ["target"]),
        node("ReduceMean", ["x", "two"], ["mean"]),
        node("Expand", ["mean", "target"], ["y"]),
    ],
    "split": [
        node("Div", ["length", "three"], ["first"]),
        node("Sub", ["length", "first"], ["second"]),
        node("Concat", ["first", "second"], ["sizes"], axis=0),
        node("Split", ["x", "sizes"], ["a", "b"], axis=2),
        node("Concat", ["b", "a"], ["y"], axis=2),
    ],
}


@pytest.mark.parametrize("name", IMPORTED)
def test_the_shape_arithmetic_of_an_imported_graph(record, name, tmp_path):
    start = [node("Shape", ["x"], ["shape"]), node("Gather", ["shape", "two"], ["length"])]
    numbers = {"zero": [0], "one": [1], "two": [2], "three": [3], "ten": [10]}
    floats = {"nothing": 0, "eight": 8, "scales": [1, 1, 1.3]}
    numbers |= {key: np.float32(value) for key, value in floats.items()}
    path = save(tmp_path / "in.onnx", start + IMPORTED[name], {"x": sample(1, 4, 16)}, numbers)
    run = along(record, 0, 2)(ft.onnx.load(path), values(1, 4, 16))
    for shape in (1, 4, 16), (3, 4, 16), (2, 4, 5), (1, 4, 1), (3, 4, 41):
        assert_same(run(values(*shape)), run_in_runtime(path, sample(*shape)))
