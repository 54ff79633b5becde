"""Quantised files: the same integers as in ONNX Runtime, and training through them."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnx.helper import make_node as node
from onnxruntime import quantization

import faltung as ft
from faltung import nn
from onnx_files.onnx_support import assert_as_in_runtime, noise, run_in_runtime, save, single
from support import assert_close, assert_equal


def levels(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, True)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2"])
@pytest.mark.parametrize("per_axis", [False, True])
def test_there_and_back(tmp_path, dtype, per_axis):
    x = np.float32([[0.25, 0.75, -0.25, -1.25], [1e6, -1e6, np.inf, -np.inf], [3, -3, 63, -70]])
    scale, zero = np.float32([0.5, 0.1, 2]), np.array([3, 100, 0], dtype)
    weights = {"s": scale, "z": zero} if per_axis else {"s": scale[0], "z": zero[0]}
    nodes = [
        node("QuantizeLinear", ["x", "s", "z"], ["q"], axis=0),
        node("DequantizeLinear", ["q", "s", "z"], ["y"], axis=0),
    ]
    for outputs in ["y"], ["q", "y"]:
        assert_as_in_runtime(save(tmp_path / "m", nodes, {"x": x}, weights, outputs, 21), x)


def test_the_type_of_a_zero_point_is_followed_or_refused(tmp_path):
    x, weights = np.float32([-300, 300]), {"s": np.float32(1)}
    start = node("Constant", [], ["c"], value=numpy_helper.from_array(np.int8(1)))
    end = node("QuantizeLinear", ["x", "s", "z"], ["y"])
    cast = node("Cast", ["c"], ["z"], to=TensorProto.INT16)
    for middle in node("Identity", ["c"], ["z"]), node("Neg", ["c"], ["z"]), cast:
        assert_as_in_runtime(
            save(tmp_path / "m", [start, middle, end], {"x": x}, weights, opset=21), x
        )
    unknown = node("Bernoulli", ["s"], ["z"], dtype=TensorProto.INT8)
    path = save(tmp_path / "m", [unknown, end], {"x": x}, weights)
    with pytest.raises(NotImplementedError, match="must declare a zero point"):
        ft.onnx.load(path)(ft.tensor(x))


def test_sums_beyond_the_digits_of_float32_are_exact(tmp_path, device):
    a, b = levels("u1", 2, 3001) | 128, levels("u1", 3001, 3) | 128
    path = single(tmp_path / "m", 19, "MatMulInteger", a, [b, np.uint8(1), np.uint8([0, 7, 9])], {})
    y = ft.onnx.load(path).to(device)(ft.tensor(a, device=device))
    assert_equal(y, (a.astype("i8") - 1) @ (b.astype("i8") - [0, 7, 9]))


@pytest.mark.parametrize("attributes", [{"pads": [1, 1, 1, 1]}, {"strides": [2, 1], "group": 2}])
def test_integer_convolutions(tmp_path, attributes):
    x, w = levels("u1", 2, 64, 12, 12), levels("u1", 64, 64 // attributes.get("group", 1), 3, 3)
    zeros = [np.uint8(9), np.uint8(200)]
    assert_as_in_runtime(single(tmp_path / "m", 19, "ConvInteger", x, [w, *zeros], attributes), x)


def test_scales_must_suit_their_axis(tmp_path):
    path = single(tmp_path / "m", 19, "QuantizeLinear", noise(2, 1), [np.float32([1, 2])], {})
    with pytest.raises(ValueError, match=r"scales have shape \(2,\).*along axis 1"):
        ft.onnx.load(path)(ft.ones(2, 1))


def quantised(folder, form):
    """A small network, after ONNX Runtime's own quantiser."""
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 4, 3, stride=2)
    source, target = folder / "float.onnx", folder / "quantised.onnx"
    ft.onnx.export(
        nn.Sequential(*layers), ft.ones(1, 3, 8, 8), source, dynamic_axes={"input": [0, 2, 3]}
    )
    if form == "dynamic":
        quantization.quantize_dynamic(source, target, weight_type=quantization.QuantType.QUInt8)
        return target

    class Samples(quantization.CalibrationDataReader):
        left = iter([{"input": noise(4, 3, 8, 8)}])

        def get_next(self):
            return next(self.left, None)

    # With 7 bits for the weights, no processor's integer products saturate.
    options = {"per_channel": True, "reduce_range": True, "op_types_to_quantize": ["Conv", "Relu"]}
    form = quantization.QuantFormat[form]
    quantization.quantize_static(source, target, Samples(), quant_format=form, **options)
    return target


@pytest.mark.parametrize(
    ("form", "op"),
    [("QDQ", "QuantizeLinear"), ("QOperator", "QLinearConv"), ("dynamic", "ConvInteger")],
)
def test_a_quantised_network_runs_and_freezes(tmp_path, form, op):
    path = quantised(tmp_path, form)
    assert op in {step.op_type for step in onnx.load(path).graph.node}
    frozen = ft.freeze(ft.onnx.load(path), noise(1, 3, 8, 8))
    for x in noise(1, 3, 8, 8), noise(2, 3, 5, 7):
        assert_as_in_runtime(path, x)
        assert_close(frozen(x), run_in_runtime(path, x)[0])


def test_weights_train_through_the_rounding_and_scales_do_not(tmp_path):
    model, x = ft.onnx.load(quantised(tmp_path, "QDQ")), ft.tensor(noise(4, 3, 8, 8))
    assert sorted(p.shape for p in model.parameters()) == [(4,), (4, 8, 3, 3), (8,), (8, 3, 3, 3)]
    with ft.no_grad():
        before = model(x)
    assert_equal(model(x), before)
    optimizer = ft.optim.Adam(model.parameters(), 0.01)
    for _ in range(20):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    assert all(p.grad.abs().max() > 0 for p in model.parameters())
    assert model(x).square().mean() < before.square().mean() / 4
