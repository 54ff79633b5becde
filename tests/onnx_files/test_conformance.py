"""ONNX's own cases for single operators, and its whole networks, from the installed package."""

import importlib
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.case import node as node_cases

import faltung as ft
from faltung.onnx._operators import OPERATORS
from faltung.onnx._operators.random import RANDOM as RANDOM_OPERATORS
from support import as_array

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"
NETWORKS = [
    *("bvlc_alexnet", "densenet121", "inception_v1", "inception_v2", "resnet50", "shufflenet"),
    *("squeezenet", "vgg19", "zfnet512"),
]
DTYPES = {"float32", "float64", "bool", "uint8", "int8", "int16", "int32", "int64"}
# What the names of refused cases have in them, and what the error must mention.
REFUSED = {
    "crop_and_resize": "crop_and_resize",
    "scatter.*(mean|mul|max|min)|scatternd.*add": "reduction=",
    "reduce_(max|min)_empty_set": "no elements",
}
# These expect the random numbers of NumPy.
RANDOM = {
    f"test_training_dropout{kind}{mask}" for kind in ("", "_default") for mask in ("", "_mask")
}
# ONNX has no cases for these, or none but with NumPy's random numbers.
WITHOUT_CASES = {"GlobalLpPool", *RANDOM_OPERATORS}
# It expects the divisor to count what hangs over the padding, which ONNX Runtime leaves out too.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


def cases_of(op):
    """Importing a module makes its cases. ONNX's loader imports all, which takes a minute."""
    modules = {p.stem.replace("_", ""): p.stem for p in Path(node_cases.__file__).parent.iterdir()}
    stem = modules.get(op.lower()) or modules[f"{op.lower()}op"]
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        importlib.import_module(f"{node_cases.__name__}.{stem}")
    dtypes = (
        DTYPES | {"uint16"} if op.lower().endswith(("quantizelinear", "bitwisenot")) else DTYPES
    )
    for case in node_cases._NodeTestCases:
        arrays = [x for part in case.data_sets[0] for x in part]
        plain = all(isinstance(x, np.ndarray | np.generic | onnx.TensorProto) for x in arrays)
        is_single = [node.op_type for node in case.model.graph.node] == [op]
        if is_single and plain and {as_numpy(x).dtype.name for x in arrays} <= dtypes:
            yield case


def as_numpy(value):
    return (
        numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    )


def check(case, path, device, constant_from):
    """Runs a case with its inputs from position `constant_from` on as initialisers."""
    ((inputs, expected),) = case.data_sets
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for value, array in list(zip(model.graph.input, inputs, strict=True))[constant_from:]:
        model.graph.initializer.append(numpy_helper.from_array(as_numpy(array), value.name))
    onnx.save(model, path)
    tensors = [ft.tensor(as_numpy(x), device=device) for x in inputs[:constant_from]]
    outputs = ft.onnx.load(path).to(device)(*tensors)
    for output, values in zip(outputs if len(expected) > 1 else [outputs], expected, strict=True):
        actual, values = as_array(output), as_numpy(values)
        kind = "i" if values.dtype == np.uint16 else values.dtype.kind  # which int64 holds
        assert (actual.shape, actual.dtype.kind) == (values.shape, kind), case.name
        np.testing.assert_allclose(
            actual, values, case.rtol, max(case.atol, 1e-6), err_msg=case.name
        )


@pytest.mark.parametrize("op", sorted({*OPERATORS, "Constant"} - WITHOUT_CASES))
def test_operator(op, device, tmp_path):
    cases = [case for case in cases_of(op) if case.name not in RANDOM]
    assert cases
    for case in cases:
        if reasons := [why for mark, why in REFUSED.items() if re.search(mark, case.name)]:
            with pytest.raises((NotImplementedError, ValueError), match=reasons[0]):
                check(case, tmp_path / "case.onnx", device, 99)
            continue
        if case.name == DISPUTED:
            case.model.ir_version, ((inputs, _),) = 10, case.data_sets
            session = onnxruntime.InferenceSession(case.model.SerializeToString())
            case.data_sets = [(inputs, session.run(None, {"x": inputs[0]}))]
        for constant_from in (99, 1, 0):
            check(case, tmp_path / "case.onnx", device, constant_from)


def with_varied_weights(model):
    """A light network's weights are all equal, and so are its scores, whatever the layers do."""
    generator, graph, nodes = np.random.default_rng(0), model.graph, []
    constants = {tensor.name: as_numpy(tensor) for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type != "ConstantOfShape":
            nodes.append(node)
            continue
        # A short pattern that the graph repeats keeps the file small.
        (name,), shape, period = node.output, constants[node.input[0]], 10_007
        size, sides = int(shape.prod()), shape[shape.cumprod() > 1]
        pattern = generator.uniform(0.5, 1, period)  # positive, in case it is a variance
        if len(sides) > 1:
            pattern = generator.normal(0, np.sqrt(2 / sides[1:].prod()), period)
        for part, value in ("pattern", np.float32(pattern)), ("repeats", [size // period + 1]):
            value = numpy_helper.from_array(np.asarray(value), f"{name}.{part}")
            nodes.append(helper.make_node("Constant", [], [value.name], value=value))
        nodes += [
            helper.make_node("Tile", [f"{name}.pattern", f"{name}.repeats"], [f"{name}.long"]),
            helper.make_node("Slice", [f"{name}.long"], [f"{name}.flat"], starts=[0], ends=[size]),
            helper.make_node("Reshape", [f"{name}.flat", *node.input], [name]),
        ]
    if nodes[-1].op_type == "Softmax":  # which would hide all scores but the largest
        nodes[-1] = helper.make_node("Identity", nodes[-1].input, nodes[-1].output)
    parts = nodes, graph.name, graph.input, graph.output, graph.initializer
    return helper.make_model(
        helper.make_graph(*parts), ir_version=3, opset_imports=model.opset_import
    )


@pytest.mark.parametrize("name", NETWORKS)
def test_light_network(name, tmp_path):
    path = tmp_path / "network.onnx"
    onnx.save(with_varied_weights(onnx.load(LIGHT / f"light_{name}.onnx")), path)
    image = np.random.default_rng(1).normal(0, 50, (1, 3, 224, 224)).astype(np.float32)
    session = onnxruntime.InferenceSession(path)
    expected, of_another = (
        session.run(None, {session.get_inputs()[0].name: x})[0] for x in (image, -image)
    )
    del session
    error = 2e-5 * np.abs(expected).max()
    assert np.abs(expected - of_another).max() > 20 * error, "the first layers must matter"
    with ft.no_grad():
        output = ft.onnx.load(path)(ft.tensor(image))
    np.testing.assert_allclose(output.numpy(), expected, rtol=0, atol=error, equal_nan=False)
