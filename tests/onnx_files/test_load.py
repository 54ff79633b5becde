"""Loading ONNX files: beside ONNX Runtime, in training, and when they are bad."""

import copy
import io
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from onnx.helper import make_node as node

import faltung as ft
from faltung import nn
from onnx_files.onnx_support import assert_as_in_runtime, noise, run_in_runtime, save
from support import assert_close, assert_equal, run_python

more_examples = settings(max_examples=3 * settings.default.max_examples)


@st.composite
def windows(draw):
    """An input, and attributes with any padding that ONNX Runtime takes."""
    rank = draw(st.integers(1, 2))

    def each(low, high):
        return draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    kernel = each(1, 4)
    attributes = {"kernel_shape": kernel, "strides": each(1, 3)}
    auto_pad = draw(st.sampled_from(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]))
    if auto_pad == "NOTSET":
        attributes["pads"] = [draw(st.integers(0, k - 1)) for k in kernel * 2]
        attributes["dilations"] = each(1, 2)
    elif auto_pad != "VALID":  # where ONNX Runtime crops if the stride is the larger
        attributes["strides"] = np.minimum(attributes["strides"], kernel).tolist()
    return noise(2, 4, *each(7, 11)), attributes | {"auto_pad": auto_pad}


@more_examples
@given(windows(), st.sampled_from(["Conv", "ConvTranspose"]), st.sampled_from([1, 2]))
def test_convolutions(tmp_path, device, window, op, group):
    x, attributes = window
    weights = {"w": noise(4, 4 // group, *attributes["kernel_shape"]), "b": noise(4)}
    if op == "ConvTranspose":
        attributes["output_padding"] = [stride - 1 for stride in attributes["strides"]]
    nodes = [node(op, ["x", "w", "b"], ["y"], group=group, **attributes)]
    assert_as_in_runtime(save(tmp_path / "m", nodes, {"x": x}, weights), x, device=device)


@more_examples
@given(windows(), st.sampled_from(["MaxPool", "AveragePool"]), st.booleans(), st.booleans())
def test_pools(tmp_path, device, window, op, ceil, flag):
    x, attributes = window
    attributes["ceil_mode"] = int(ceil and attributes["auto_pad"] == "NOTSET")
    attributes["storage_order" if op == "MaxPool" else "count_include_pad"] = int(flag)
    outputs = ["y", "i"] if op == "MaxPool" else ["y"]
    nodes = [node(op, ["x"], outputs, **attributes)]
    assert_as_in_runtime(save(tmp_path / "m", nodes, {"x": x}, {}, outputs, 22), x, device=device)


@more_examples
@given(
    st.sampled_from(["nearest", "linear", "cubic"]),
    st.sampled_from(["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]),
    st.sampled_from(["floor", "round_prefer_floor", "round_prefer_ceil"]),
    st.lists(st.sampled_from([0.125, 0.5, 0.75, 1.0, 1.5, 2.0, 4.0]), min_size=2, max_size=2),
    st.booleans(),
)
def test_resize(tmp_path, mode, coordinates, rounding, scales, by_size):
    # There a tie between two pixels is decided by the rounding of a quotient.
    assume((mode, coordinates) != ("nearest", "align_corners"))
    x, scales = noise(2, 3, 8, 16), np.array([1, 1, *scales], np.float32)
    settings = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    nodes = [node("Resize", ["x", "", *[""] * by_size, "s"], ["y"], mode=mode, **settings)]
    target = (scales * x.shape).astype(np.int64) if by_size else scales
    assert_as_in_runtime(save(tmp_path / "m", nodes, {"x": x}, {"s": target}), x)


SCALES = {"s": np.array([1, 1, 2, 1.5], np.float32)}


@pytest.mark.parametrize(
    ("opset", "step", "weights"),
    [
        (9, node("Softmax", ["x"], ["y"]), {}),
        (11, node("LogSoftmax", ["x"], ["y"], axis=2), {}),
        (9, node("Clip", ["x"], ["y"], min=-0.5), {}),
        (9, node("Pad", ["x"], ["y"], pads=[0, 1, 2, 0, 0, 0, -1, 3], value=2.0), {}),
        (9, node("Slice", ["x"], ["y"], starts=[1, -3], ends=[99, -1], axes=[3, 1]), {}),
        (11, node("Unsqueeze", ["x"], ["y"], axes=[-1, 0]), {}),
        (11, node("Split", ["x"], ["unused", "y"], axis=1, split=[1, 3]), {}),
        (11, node("ReduceSum", ["x"], ["y"], axes=[1, -1], keepdims=0), {}),
        (9, node("TopK", ["x"], ["y", "unused"], k=2), {}),
        (9, node("Dropout", ["x"], ["y", "unused"], ratio=0.3), {}),
        (9, node("Upsample", ["x", "s"], ["y"], mode="linear"), SCALES),
        (10, node("Resize", ["x", "s"], ["y"]), SCALES),
        (10, node("Resize", ["x", "s"], ["y"]), {"s": np.array([1, 1, 0.7, 0.4], np.float32)}),
        (10, node("Resize", ["x", "s"], ["y"]), {"s": np.array([1, 1, 0.7, 1.5], np.float32)}),
        (10, node("Resize", ["x", "s"], ["y"]), {"s": np.array([1, 1, 2, 0.4], np.float32)}),
        (9, node("GlobalLpPool", ["x"], ["y"], p=3), {}),
        (
            18,
            node("GroupNormalization", ["x", "w", "b"], ["y"], num_groups=2),
            {"w": noise(2), "b": noise(2, seed=1)},
        ),
    ],
    ids=lambda value: getattr(value, "op_type", ""),
)
def test_operators_of_older_opsets(tmp_path, opset, step, weights):
    x = noise(2, 4, 10, 6)
    path = save(tmp_path / "m", [step], {"x": x}, weights, opset=opset)
    if step.op_type == "GroupNormalization":  # which ONNX Runtime dropped in this version
        groups = x.reshape(2, 2, -1)
        normal = (groups - groups.mean(2, keepdims=True)) / groups.std(2, keepdims=True)
        expected = (normal * weights["w"][:, None] + weights["b"][:, None]).reshape(x.shape)
        assert_close(ft.onnx.load(path)(ft.tensor(x)), expected)
    else:
        assert_as_in_runtime(path, x)


@pytest.fixture
def classifier(tmp_path):
    """As exporters write it: equal tensors stored once, and a reshape by the batch size."""
    weights = {
        "conv.weight": noise(3, 2, 3),
        "norm.weight": np.ones(3, np.float32),
        "norm.bias": np.zeros(3, np.float32),
        "limit": np.float32(6),
        "onnx::MatMul_7": noise(2, 12),
        **{"first": np.int64(0), "axes": [0], "rest": [-1]},
    }
    nodes = [
        node("Identity", ["norm.weight"], ["norm.running_var"]),
        node("Constant", [], ["head.bias"], value=numpy_helper.from_array(noise(2))),
        node("Constant", [], ["gain"], value_floats=[2.0]),
        node("Conv", ["x", "conv.weight"], ["a"]),
        node(
            "BatchNormalization",
            ["a", "norm.weight", "norm.bias", "norm.bias", "norm.running_var"],
            ["b"],
        ),
        node("Clip", ["b", "", "limit"], ["c"]),
        node("Shape", ["c"], ["shape"]),
        node("Gather", ["shape", "first"], ["n"]),
        node("Unsqueeze", ["n", "axes"], ["ns"]),
        node("Concat", ["ns", "rest"], ["flat"], axis=0),
        node("Reshape", ["c", "flat"], ["d"]),
        node("Transpose", ["onnx::MatMul_7"], ["turned"]),
        node("Gemm", ["d", "turned", "head.bias"], ["e"]),
        node("Mul", ["e", "gain"], ["y"]),
    ]
    return save(tmp_path / "classifier.onnx", nodes, {"x": noise(1, 2, 6)}, weights)


def test_a_loaded_model_trains_like_the_same_layers(classifier, device):
    model = ft.onnx.load(classifier).to(device)
    assert not model.training
    assert (model.input_names, model.output_names) == (["x"], ["y"])
    assert_as_in_runtime(classifier, noise(5, 2, 6), device=device)
    names = ["conv.weight", "norm.weight", "norm.bias", "onnx::MatMul_7", "head.bias"]
    assert sorted(dict(model.named_parameters())) == sorted(names)

    conv, norm, head = nn.Conv1d(2, 3, 3, bias=False), nn.BatchNorm1d(3), nn.Linear(12, 2)
    twin = nn.Sequential(conv, norm, nn.Hardtanh(-1e9, 6), nn.Flatten(), head).to(device)
    for name, parameter in zip(names, twin.parameters(), strict=True):
        parameter.data = model.get_parameter(name).detach().clone()
    x = ft.tensor(noise(8, 2, 6), device=device)
    for network, gain in [(model, 1), (twin, 2)]:
        optimizer = ft.optim.SGD(network.train().parameters(), 0.01)
        for _ in range(3):
            optimizer.zero_grad()
            (network(x) * gain).square().mean().backward()
            optimizer.step()
    assert_close(model.norm.running_var, norm.running_var)
    assert_close(model.eval()(x=x), 2 * twin.eval()(x))


def test_a_loaded_model_can_be_copied_converted_and_saved(classifier, tmp_path):
    model, x = ft.onnx.load(classifier), ft.tensor(noise(3, 2, 6))
    assert_close(model(x), copy.deepcopy(model).double()(x.double()))
    ft.save({"model": model, "x": x, "y": model(x)}, tmp_path / "saved")
    without_onnx = f"""
        import sys
        sys.modules["onnx"] = None
        import faltung as ft
        saved = ft.load(r"{tmp_path / "saved"}")
        assert ft.equal(saved["model"](saved["x"]), saved["y"])
    """
    run_python(without_onnx)


def test_a_model_that_the_first_release_saved_still_runs():
    saved = ft.load(Path(__file__).parent / "loaded_v1.safetensors")
    assert_close(saved["model"](saved["x"]), saved["y"])
    assert_close(ft.freeze(saved["model"], saved["x"][:1])(saved["x"]), saved["y"])


@pytest.mark.parametrize("exported_in_training", [False, True])
def test_dropout_follows_the_mode(tmp_path, exported_in_training):
    weights = {"p": np.float32(0.75), "on": np.bool_(exported_in_training)}
    nodes = [node("Dropout", ["x", "p", "on"], ["y"])]
    model = ft.onnx.load(save(tmp_path / "m", nodes, {"x": noise(1)}, weights))
    assert model.training == exported_in_training
    assert set(model.train()(ft.ones(99)).tolist()) == {0, 4}
    assert_equal(model.eval()(ft.ones(99)), np.ones(99))


def test_any_names_and_tied_weights(tmp_path):
    names = ["forward", "training.x", "a", "a.b", "..", "größe/0", "a_"]
    weights = {name: np.float32([2**n]) for n, name in enumerate(names)}
    nodes = [node("Sum", ["input.1", *names, "a"], ["y"])]
    model = ft.onnx.load(save(tmp_path / "m", nodes, {"input.1": noise(1)}, weights))
    output = model(**{"input.1": ft.zeros(1)})
    output.backward()
    assert output.item() == 127 + 4
    assert sorted(p.grad.item() for p in model.parameters()) == [1] * 6 + [2]


def test_functions_are_inlined_and_half_floats_widened(tmp_path):
    body = [node("Mul", ["a", "b"], ["c"])]
    function = helper.make_function(
        "custom", "Times", "ab", "c", body, [helper.make_opsetid("", 19)]
    )
    nodes = [node("Times", ["x", "w"], ["y"], domain="custom")]
    half = {"w": np.float16([0.5, 3])}
    path = save(tmp_path / "m", nodes, {"x": half["w"]}, half, functions=[function])
    assert_equal(ft.onnx.load(path)(ft.ones(2)), [0.5, 3])


def test_wrong_arguments_and_the_node_that_fails_are_named(classifier):
    model = ft.onnx.load(classifier)
    for arguments, error, message in [
        ((), TypeError, r"takes the inputs \['x'\]"),
        ((noise(1, 2, 6),), TypeError, "must be a tensor"),
        ((ft.ones(2, 6),), ValueError, "must have 3 dimensions"),
        ((ft.ones(1, 2, 7),), ValueError, "in the Gemm node 'e'"),
    ]:
        with pytest.raises(error, match=message):
            model(*arguments)


def test_one_error_lists_all_that_is_unsupported(tmp_path):
    result = helper.make_empty_tensor_value_info("d")
    branch = helper.make_graph([node("Det", ["x"], ["d"])], "branch", [], [result])
    nodes = [
        node("Unique", ["x"], ["a"]),
        node("Unique", ["a"], ["b"]),
        node("Magic", ["b"], ["c"], domain="custom"),
        node("MaxPool", ["c"], ["e"], kernel_shape=[2, 2, 2, 2]),
        node("Relu", ["e"], ["r"], leak=1),
        node("Add", ["r", "z"], ["f"]),
        node("If", ["f"], ["y"], then_branch=branch, else_branch=branch),
    ]
    path = save(tmp_path / "m", nodes, {"x": noise(1)}, {"z": np.complex64(1)}, opset=8)
    with pytest.raises(NotImplementedError) as caught:
        ft.onnx.load(path)
    assert str(caught.value).split("support: ")[1] == (
        "Det, MaxPool (4-D), Relu (attribute leak), Unique, custom.Magic, tensors of complex64"
    )


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("Relu", ["a"], ["y"]), node("Relu", ["y"], ["a"])], "depends on itself"),
        ([node("Relu", ["x"], ["y"])] * 2, "'y' twice"),
        ([node("Conv", ["x"], ["y"])], "not valid ONNX.*Conv"),
        ([], "'y' before defining"),
    ],
)
def test_invalid_graphs(tmp_path, nodes, message):
    with pytest.raises(ValueError, match=f"bad.onnx.*{message}"):
        ft.onnx.load(save(tmp_path / "bad.onnx", nodes, {"x": noise(1)}))


def test_files_that_are_cut_short_or_something_else(classifier):
    data = classifier.read_bytes()
    for content in [b"junk", *(data[:size] for size in range(1, len(data) - 20, 17))]:
        classifier.write_bytes(content)
        with pytest.raises(ValueError, match=r"classifier\.onnx.*cut short"):
            ft.onnx.load(classifier)


@pytest.fixture
def external(tmp_path):
    """Writes models/m.onnx, whose weight lies where the given entries say."""
    (tmp_path / "models/parts").mkdir(parents=True)
    for name in ("models/parts/w.bin", "secret.bin"):
        (tmp_path / name).write_bytes(np.float32([1, 2, 3, 4]).tobytes())
    (tmp_path / "models/link.bin").symlink_to(tmp_path / "secret.bin")

    def write(**entries):
        nodes, path = [node("Add", ["x", "w"], ["y"])], tmp_path / "models/m.onnx"
        model = onnx.load(save(path, nodes, {"x": noise(2)}, {"w": noise(2)}))
        (weight,) = model.graph.initializer
        weight.ClearField("raw_data")
        weight.data_location = onnx.TensorProto.EXTERNAL
        for key, value in entries.items():
            weight.external_data.add(key=key, value=str(value))
        path.write_bytes(model.SerializeToString())
        return path

    return write


def test_external_data(external, tmp_path):
    path = external(location="parts/w.bin", offset=4, length=8)
    assert_equal(ft.onnx.load(path).w, [2, 3])
    # A hub's cache holds links to the model and to its data, which lie side by side elsewhere.
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/model.onnx").symlink_to(external(location="data", offset=8))
    (tmp_path / "snapshot/data").symlink_to(tmp_path / "models/parts/w.bin")
    assert_equal(ft.onnx.load(tmp_path / "snapshot/model.onnx").w, [3, 4])


def test_external_data_stays_in_the_folder_and_within_its_file(external, tmp_path):
    for location in (
        "../secret.bin",
        "parts/../../secret.bin",
        "link.bin",
        tmp_path / "secret.bin",
    ):
        with pytest.raises(ValueError, match="outside the model's folder"):
            ft.onnx.load(external(location=location, length=8))
    for entries, message in [
        ({"length": 2**60}, "cut short"),
        ({"offset": -8}, "offset and length"),
        ({"length": 12}, "does not fit"),
    ]:
        with pytest.raises(ValueError, match=message):
            ft.onnx.load(external(location="parts/w.bin", **entries))
    (tmp_path / "models/large.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match=r"large\.bin.*Git LFS"):
        ft.onnx.load(external(location="large.bin", length=8))
    with pytest.raises(FileNotFoundError, match=r"'gone\.bin'"):
        ft.onnx.load(external(location="gone.bin"))


def test_files_bytes_protos_and_text_formats(classifier, tmp_path):
    x, proto, data = noise(2, 2, 6), onnx.load(classifier), classifier.read_bytes()
    onnx.save(proto, tmp_path / "m.json")
    (tmp_path / "binary.json").write_bytes(data)
    models = [
        *map(ft.onnx.load, [data, io.BytesIO(data), proto, *tmp_path.glob("*.json")]),
        ft.onnx.load(io.BytesIO(str(proto).encode()), "textproto"),
        ft.onnx.load(f=classifier, load_external_data=False),
    ]
    for model in models:
        assert_close(model(ft.tensor(x)), run_in_runtime(classifier, x)[0])
    assert proto.SerializeToString() == data
    with pytest.raises(TypeError, match="binary file, but got int"):
        ft.onnx.load(3)


def test_external_data_needs_a_path(external):
    path = external(location="parts/w.bin", length=8)
    with path.open("rb") as file:
        assert_equal(ft.onnx.load(file).w, [1, 2])
    for arguments in [path.read_bytes()], [path, None, False]:
        with pytest.raises(ValueError, match="by its path, with load_external_data"):
            ft.onnx.load(*arguments)


def test_a_missing_package_is_named(classifier, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match="pip install 'onnx"):
        ft.onnx.load(classifier)


def test_a_loaded_gather_nd_can_be_exported_again(tmp_path):
    x, indices = noise(3, 4, 2), np.array([[2, -1], [0, 1]])
    path = save(tmp_path / "a.onnx", [node("GatherND", ["x", "i"], ["y"])], {"x": x, "i": indices})
    ft.onnx.export(ft.onnx.load(path), (ft.tensor(x), ft.tensor(indices)), tmp_path / "b.onnx")
    assert_equal(*run_in_runtime(tmp_path / "b.onnx", x, indices), x[[2, 0], [-1, 1]])
