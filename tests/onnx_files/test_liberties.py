"""What exporters write and ONNX Runtime runs, at the edge of the specification or beyond it."""

import itertools
import math
from fractions import Fraction

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.helper import make_node as node

import faltung as ft
from onnx_files.onnx_support import assert_as_in_runtime, noise, run_in_runtime, save, single
from support import assert_close, assert_equal

IMAGE, ROW, WHOLE = noise(2, 2, 3, 4), noise(3), np.int32([[3, 5, -1], [1, 2, 7]])
ONE, LARGEST = np.float32([1]), 2**63 - 1
STATISTICS = [noise(2, 3, 4), noise(2, 3, 4, seed=1), noise(2, 3, 4, seed=2), noise(2, 3, 4) ** 2]


@pytest.mark.parametrize(
    ("opset", "op", "x", "constants", "attributes"),
    [
        (19, "Slice", ROW, [[-9], [-99], [0], [-1]], {}),
        (19, "Slice", ROW, [[-9], [-3], [0], [-2]], {}),
        (19, "Slice", ROW, [[1], [LARGEST], [0], [-1]], {}),
        (19, "Slice", ROW, [[LARGEST], [-LARGEST - 1], [0], [-2]], {}),
        (19, "Pad", IMAGE, [[0, 3, 7, 5, 0, 0, 1, 9]], {"mode": "wrap"}),
        (19, "Pad", ROW, [[-1, 3]], {"mode": "wrap"}),
        (19, "Pad", ROW, [[2, -1]], {"mode": "edge"}),
        (19, "Pad", IMAGE, [[1, 1, 0, -1, 0, 1, 2, 2]], {"mode": "reflect"}),
        (19, "Pad", WHOLE, [[1, 0, 0, 2]], {"mode": "reflect"}),
        (19, "Pad", ROW, [[1, 1], ONE], {}),
        (15, "BatchNormalization", ROW, [2 * ONE, ONE, ONE, 4 * ONE], {}),
        (8, "BatchNormalization", IMAGE, [s[:, 0, 0] for s in STATISTICS], {"spatial": 1}),
        (7, "BatchNormalization", IMAGE, STATISTICS, {"spatial": 0}),
        *((13, f"Reduce{name}", abs(WHOLE), [], {"axes": [1]})
          for name in ("L1", "L2", "LogSum", "LogSumExp", "Mean", "Prod", "SumSquare")),
        (19, "ReduceSum", IMAGE, [[1, -3]], {}),
        (19, "Pow", WHOLE, [np.int32(-1)], {}),
        (19, "Pow", WHOLE, [np.int32([2, 0, -3])], {}),
        (19, "Clip", ROW[:1].reshape(()), [ONE, 2 * ONE], {}),
        (19, "Squeeze", IMAGE[:1], [np.int64([])], {}),
        (19, "Squeeze", IMAGE[:1], [[0, 0]], {}),
        (19, "Unsqueeze", ROW, [1], {}),
        (19, "Expand", ONE, [3], {}),
        (19, "Range", ONE, [5 * ONE, 2 * ONE], {}),
        (19, "Split", ROW, [np.int64([])], {}),
        (19, "Concat", IMAGE, [np.zeros((1, 0, 1, 1), "f4")], {"axis": 1}),
        (19, "Relu", ROW, [], {"__exporter": "a note"}),
        (13, "LayerNormalization", IMAGE, [noise(4)], {}),
        (19, "MaxPool", IMAGE, [], {"kernel_shape": [2, 2], "auto_pad": ""}),
        (19, "MaxPool", IMAGE, [], {"kernel_shape": [2, 2], "auto_pad": "VALID", "pads": [1] * 4}),
        *((19, op, IMAGE, [], {"kernel_shape": kernel, "strides": [2, 2]})
          for op in ("MaxPool", "AveragePool", "LpPool") for kernel in ([4, 3], [4, 5])),
        (7, "Upsample", IMAGE, [], {"scales": [1.0, 1.0, 2.0, 1.5]}),
        (8, "Upsample", IMAGE, [], {"scales": [1.0, 1.0, 2.0, 3.0], "mode": "linear"}),
        (7, "Gemm", noise(2, 3), [noise(4, 3), noise(4)], {"transB": 1}),
        (7, "PRelu", IMAGE, [noise(2, 1, 1)], {}),
        (16, "PRelu", IMAGE, [noise(1)], {}),
        (16, "PRelu", IMAGE, [noise(*IMAGE.shape)], {}),
        (7, "Dropout", IMAGE, [], {"ratio": 0.2}),
        (6, "Conv", IMAGE, [noise(3, 2, 2, 2)], {"pads": [1, 0, 0, 1]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_one_operator(tmp_path, device, opset, op, x, constants, attributes):
    assert_as_in_runtime(
        single(tmp_path / "m", opset, op, x, constants, attributes), x, device=device
    )


PAIR = np.float32([2, 4])
PLANES = PAIR[:, None, None]


@pytest.mark.parametrize(
    ("opset", "op", "constants", "attributes", "expected"),
    [
        (6, "Add", [PAIR], {"broadcast": 1, "axis": 1}, IMAGE + PLANES),
        (6, "Div", [PAIR], {"broadcast": 1, "axis": 0}, IMAGE / PLANES[:, None]),
        (6, "PRelu", [PAIR], {}, np.where(IMAGE > 0, IMAGE, IMAGE * PLANES)),
        (6, "Dropout", [], {"is_test": 1}, IMAGE),
        (6, "BatchNormalization", [PAIR, PAIR, PAIR, PAIR**2], {"is_test": 1}, IMAGE),
        (1, "Relu", [], {"consumed_inputs": [0]}, IMAGE.clip(0)),
        (1, "Reshape", [], {"shape": [0, -1]}, IMAGE.reshape(2, -1)),
        (1, "Pad", [], {"paddings": [1] * 8}, np.pad(IMAGE, 1)),
        (1, "Concat", [IMAGE], {}, np.concatenate([IMAGE, IMAGE], 1)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_the_opsets_that_runtimes_have_dropped(
    tmp_path, opset, op, constants, attributes, expected
):
    path = single(tmp_path / "m", opset, op, IMAGE, constants, attributes)
    assert_close(ft.onnx.load(path)(ft.tensor(IMAGE)), expected)


def test_a_batch_norm_of_each_position_trains_its_statistics(tmp_path):
    path = single(tmp_path / "m", 7, "BatchNormalization", IMAGE, STATISTICS, {"spatial": 0})
    model = ft.onnx.load(path).train()
    model(ft.tensor(IMAGE))
    assert_close(model.c2, 0.9 * STATISTICS[2] + 0.1 * IMAGE.mean(0))


def test_nodes_in_any_order(tmp_path):
    nodes = [
        node("Constant", [], ["two"], value_float=2.0),
        node("Mul", ["x", "two"], ["a"]),
        node("Relu", ["a"], ["b"]),
        node("Sub", ["a", "b"], ["y"]),
    ]
    for order in itertools.permutations(nodes):
        assert_as_in_runtime(save(tmp_path / "m", order, {"x": ROW}), ROW)


def test_what_no_output_needs_may_be_unsupported(tmp_path):
    nodes = [node("Det", ["x"], ["d"]), node("Neg", ["d"], ["e"]), node("Abs", ["x"], ["y"])]
    path = save(tmp_path / "m", nodes, {"x": noise(2, 2)}, {"labels": np.array(["cat"], object)})
    assert_as_in_runtime(path, noise(2, 2))


def test_outputs_that_no_node_makes_and_an_input_of_unknown_rank(tmp_path):
    nodes, inputs = [node("Neg", ["x"], ["y"])], {"x": np.float32(0)}
    assert_as_in_runtime(save(tmp_path / "m", nodes, inputs, {"w": ROW}, ["w", "x", "y"]), IMAGE)


@pytest.mark.parametrize("places", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_weights(tmp_path, places):
    parts = numpy_helper.from_array(PAIR, "w"), numpy_helper.from_array(np.int64(places))
    sparse = helper.make_sparse_tensor(*parts, [2, 3])
    nodes = [node("Constant", [], ["c"], sparse_value=sparse), node("Sum", ["x", "c", "w"], ["y"])]
    model = onnx.load(save(tmp_path / "m", nodes, {"x": ROW}))
    model.graph.sparse_initializer.append(sparse)
    assert_close(ft.onnx.load(model)(ft.tensor(ROW)), ROW + np.float32([[0, 4, 0], [0, 0, 8]]))


def test_a_function_of_another_opset(tmp_path):
    body = [node("Neg", ["a"], ["b"]), node("Relu", ["b"], ["c"])]
    function = helper.make_function("custom", "F", "a", "c", body, [helper.make_opsetid("", 17)])
    nodes = [node("F", ["x"], ["y"], domain="custom")]
    path = save(tmp_path / "m", nodes, {"x": ROW}, functions=[function])
    assert_as_in_runtime(path, ROW)


HALF = Fraction(1, 2)
PLACES = {
    "asymmetric": lambda i, old, new: Fraction(i * old, new),
    "half_pixel": lambda i, old, new: (i + HALF) * old / new - HALF,
    "align_corners": lambda i, old, new: Fraction(i * (old - 1), new - 1),
}
ROUNDINGS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda place: math.ceil(place - HALF),
    "round_prefer_ceil": lambda place: math.floor(place + HALF),
}


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("places", PLACES)
def test_nearest_resize_to_a_size_is_exact(tmp_path, device, places, rounding):
    modes = {"coordinate_transformation_mode": places, "nearest_mode": rounding}
    inputs = {"x": noise(1, 1, 1), "s": np.int64([1, 1, 1])}
    nodes = [node("Resize", ["x", "", "", "s"], ["y"], **modes)]
    model = ft.onnx.load(save(tmp_path / "m", nodes, inputs))
    for old, new in [*itertools.product([14, 26, 39], [2, 22, 33, 46]), (4801, 4410)]:
        y = model(ft.arange(old, device=device).view(1, 1, -1), ft.tensor([1, 1, new]))
        sources = [ROUNDINGS[rounding](PLACES[places](i, old, new)) for i in range(new)]
        assert_equal(y.flatten(), np.clip(sources, 0, old - 1))


@pytest.mark.parametrize("dtype", ["u1", "i1", "i4"])
@pytest.mark.parametrize("places", ["half_pixel", "asymmetric"])
def test_linear_resize_of_integers(tmp_path, device, dtype, places):
    x = (noise(1, 2, 3, 4) * 50).astype(np.int32).astype(dtype)
    modes = {"mode": "linear", "coordinate_transformation_mode": places}
    path = single(tmp_path / "m", 19, "Resize", x, [None, None, [1, 2, 6, 16]], modes)
    y = ft.onnx.load(path)(ft.tensor(x, device=device))
    assert y.dtype == (ft.uint8 if dtype == "u1" else ft.int64)
    assert_equal(y, run_in_runtime(path, x)[0])


def test_resized_bytes_keep_a_flat_colour_and_do_not_wrap(tmp_path):
    x = np.uint8([255] * 7 + [0] * 7).reshape(1, 1, 1, -1)
    path = single(tmp_path / "m", 19, "Resize", x, [None, None, [1, 1, 3, 46]], {"mode": "cubic"})
    y = ft.onnx.load(path)(ft.tensor(x))
    assert (y[..., :21].min().item(), y[..., 25:].max().item()) == (255, 0)


@pytest.mark.parametrize(
    ("op", "constants", "attributes"),
    [
        ("Resize", [None, None, [2, 2, 5, 9]], {"nearest_mode": "ceil"}),
        ("Resize", [None, np.float32([1, 1, 1.5, 0.5])], {"mode": "linear"}),
        ("Pad", [[0, 0, 9, 0, 0, 0, 0, 11]], {"mode": "wrap"}),
    ],
)
def test_a_frozen_model_follows_the_sizes(tmp_path, op, constants, attributes):
    path, x = single(tmp_path / "m", 19, op, IMAGE, constants, attributes), noise(2, 2, 8, 7)
    ft.freeze(ft.onnx.load(path), IMAGE).save(tmp_path / "frozen")
    assert_close(ft.load(tmp_path / "frozen")(x), run_in_runtime(path, x)[0])


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "int8", "int16", "int32"])
def test_bitwise_not_flips_only_the_bits_of_the_files_type(dtype, tmp_path):
    nodes = [
        node("Split", ["x"], ["a", "b"], num_outputs=2),
        node("BitwiseOr", ["b", "a"], ["either"]),
        node("BitwiseNot", ["either"], ["y"]),
    ]
    x = np.array([0, 1, 100, 0, 6, np.iinfo(dtype).max], dtype)
    model = ft.onnx.load(save(tmp_path / "model.onnx", nodes, {"x": x}))
    assert model(ft.tensor(x)).tolist() == (~(x[:3] | x[3:])).tolist()
