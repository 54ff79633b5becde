"""If and Loop: beside ONNX Runtime, in training, saved and frozen."""

import io

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node as node

import faltung as ft
from onnx_files.onnx_support import assert_as_in_runtime, noise, run_in_runtime, save
from support import assert_close, assert_equal
from support.recorded import RefusedError, assert_same, frozen_file, onnx_file

FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL
YES, NO = np.array(True), np.array(False)


def graph(nodes, outputs, inputs=(), **weights):
    """An input or an output is a name, or a name with a type and a shape."""

    def info(value):
        if isinstance(value, str):
            return helper.make_empty_tensor_value_info(value)
        return helper.make_tensor_value_info(*value)

    stored = [numpy_helper.from_array(np.asarray(a), name) for name, a in weights.items()]
    return helper.make_graph(nodes, "body", [*map(info, inputs)], [*map(info, outputs)], stored)


def choice(condition, then, otherwise, output="y"):
    return node("If", [condition], [output], then_branch=then, else_branch=otherwise)


def applying(op, *inputs, **weights):
    """Branches that are made here share the name of their result, as they may."""
    return graph([node(op, inputs, ["result"])], ["result"], **weights)


def exported(model, *example):
    options = {"input_names": ["x", "rate"], "dynamic_axes": {"x": [0]}}
    data = ft.onnx.export(model, example, **options).model_proto.SerializeToString()
    return lambda *inputs: run_in_runtime(data, *(x.numpy() for x in inputs))


@pytest.fixture
def by_rate(tmp_path):
    """Each branch has a weight called `w`, and uses a value and a weight from outside."""
    then, otherwise = (
        graph(
            [node("MatMul", ["a", "w"], ["b"]), node(op, ["b", "bias"], ["c"])],
            ["c"],
            w=noise(3, 2, seed=seed),
        )
        for seed, op in enumerate(["Add", "Sub"])
    )
    nodes = [
        choice("is_high", then, otherwise),
        node("Equal", ["rate", "high"], ["is_high"]),
        node("Tanh", ["x"], ["a"]),
    ]
    inputs = {"x": noise(1, 3), "rate": np.int64(0)}
    return save(tmp_path / "m", nodes, inputs, {"high": np.int64(16), "bias": noise(2)})


@pytest.mark.parametrize("rate", [8, 16])
def test_a_branch_runs_and_only_its_weights_get_gradients(by_rate, rate, device):
    x = noise(4, 3)
    assert_as_in_runtime(by_rate, x, np.array(rate), device=device)
    model = ft.onnx.load(by_rate).to(device)
    model(ft.tensor(x, device=device), rate).sum().backward()
    used, unused = (model.w_, model.w) if rate == 16 else (model.w, model.w_)
    assert_close(used.grad, np.tanh(x).T @ np.ones((4, 2)))
    assert_equal(model.bias.grad, [4 if rate == 16 else -4] * 2)
    assert unused.grad is None


def test_a_model_with_branches_is_saved(by_rate):
    ft.save(ft.onnx.load(by_rate), file := io.BytesIO())
    model, x = ft.load(io.BytesIO(file.getvalue())), noise(2, 3)
    for rate in 8, 16:
        assert_close(model(ft.tensor(x), rate), run_in_runtime(by_rate, x, np.array(rate))[0])


@pytest.mark.parametrize("record", [frozen_file, exported])
def test_a_branch_on_values_is_recorded_for_either_outcome(by_rate, record):
    run = record(ft.onnx.load(by_rate), ft.ones(1, 3), ft.tensor(16))
    for x, rate in (noise(4, 3), 8), (noise(2, 3), 16):
        assert_same(run(ft.tensor(x), ft.tensor(rate)), run_in_runtime(by_rate, x, np.array(rate)))


def test_a_frozen_model_runs_only_the_branch_that_a_single_input_picks(by_rate):
    run, x = ft.freeze(ft.onnx.load(by_rate), (ft.ones(4, 3), ft.tensor(16))), noise(4, 3)
    for rate in 8, 16, 9, 16:
        assert_close(run(x, np.array(rate)), run_in_runtime(by_rate, x, np.array(rate))[0])
        with ft.profile() as times:
            run(x, np.array(rate))
        names = " ".join(step.name for step in times.steps)
        assert "where" not in names
        assert names.count("conv") == 1


def test_a_condition_that_is_single_only_in_the_example_still_picks_for_each_sample():
    def model(x, level):
        return ft.where(level > 0, x, x.sum(1, keepdim=True)), ft.where(level > 1, x * 2, -1)

    run = ft.freeze(model, (ft.ones(1, 3), ft.ones(1, 1)))
    for levels in [2], [0], [1], [0, 2, 1]:
        x, level = ft.tensor(noise(len(levels), 3)), ft.tensor(levels).float()[:, None]
        results = run(x, level)
        for result, expected in zip(results, model(x, level), strict=True):
            assert_close(result, expected)
            assert result.data_ptr() != x.data_ptr()


def test_the_branch_not_taken_may_give_nan(tmp_path):
    nodes = [
        node("ReduceMin", ["x"], ["least"]),
        node("Greater", ["least", "zero"], ["is_positive"]),
        choice("is_positive", applying("Log", "x"), applying("Neg", "x")),
    ]
    path = save(tmp_path / "m", nodes, {"x": noise(3)}, {"zero": np.float32(0)})
    run = frozen_file(ft.onnx.load(path), ft.ones(3))
    for x in np.float32([1, 2]), np.float32([-1, 0, 2]):
        assert_same(run(ft.tensor(x)), run_in_runtime(path, x))


@pytest.mark.parametrize(
    ("other", "why"),
    [
        (applying("ReduceSum", "x"), r"they give .*\(2, 3\) and .*\(1, 1\)"),
        (applying("MatMul", "x", "x"), "one of them fails"),
    ],
)
def test_unlike_branches_freeze_only_for_a_number(tmp_path, other, why):
    nodes, x = [choice("c", applying("Neg", "x"), other)], noise(2, 3)
    model = ft.onnx.load(save(tmp_path / "m", nodes, {"x": x, "c": YES}))
    with pytest.raises(NotImplementedError, match=f"{why}.*as a Python number"):
        ft.freeze(model, (x, YES))
    assert_equal(ft.freeze(lambda x: model(x, True), x)(noise(4, 5)), -noise(4, 5))


def test_branches_that_agree_only_for_the_example_never_broadcast(tmp_path):
    nodes = [choice("c", applying("ReduceSum", "x"), applying("Neg", "x"))]
    model = ft.onnx.load(save(tmp_path / "m", nodes, {"x": noise(1), "c": YES}))
    with pytest.raises(RefusedError, match="branches on a size"):
        frozen_file(model, ft.ones(1), ft.tensor(True))(ft.ones(3), ft.tensor(True))


# Each makes `c` from `length`, which is 5 in the example. Then come lengths that agree, and differ.
ON_SIZES = {
    "unequal": ([node("Equal", ["length", "one"], ["c"])], [2, 9], 1),
    "greater": ([node("Greater", ["length", "four"], ["c"])], [6, 9], 4),
    "cast": (
        [node("Mod", ["length", "four"], ["r"]), node("Cast", ["r"], ["c"], to=BOOL)],
        [1, 7],
        8,
    ),
    "connectives": (
        [
            node("LessOrEqual", ["length", "four"], ["is_short"]),
            node("Not", ["is_short"], ["is_long"]),
            node("Equal", ["length", "one"], ["is_one"]),
            node("Or", ["is_long", "is_one"], ["either"]),
            node("GreaterOrEqual", ["length", "one"], ["has_any"]),
            node("And", ["either", "has_any"], ["both"]),
            node("Squeeze", ["both"], ["scalar"]),
            node("Cast", ["scalar"], ["c"], to=BOOL),
        ],
        [1, 9],
        4,
    ),
    "as a tensor": (
        [node("ReduceProd", ["length"], ["count"]), node("Less", ["four", "count"], ["c"])],
        [5],
        2,
    ),
}


def with_length(path, nodes):
    start = [node("Shape", ["x"], ["length"], start=1)]
    return save(path, start + nodes, {"x": noise(1, 1)}, {"one": [1], "four": [4]})


@pytest.mark.parametrize("name", ON_SIZES)
def test_a_branch_on_sizes_leaves_a_guard(tmp_path, name):
    nodes, agreeing, differing = ON_SIZES[name]
    branch = choice("c", applying("Transpose", "x"), applying("Neg", "x"))
    model = ft.onnx.load(path := with_length(tmp_path / "m", [*nodes, branch]))
    run, other = frozen_file(model, ft.ones(2, 5)), noise(3, differing)
    for x in (noise(3, length) for length in agreeing):
        assert_same(run(ft.tensor(x)), run_in_runtime(path, x))
    with pytest.raises(RefusedError, match="a size"):
        run(ft.tensor(other))
    assert_close(ft.freeze(model, ft.ones(2, 5))(other), run_in_runtime(path, other)[0])


@pytest.mark.parametrize("record", [frozen_file, onnx_file])
@pytest.mark.parametrize(
    "use",
    [
        [node("Identity", ["c"], ["y"])],
        [node("Cast", ["c"], ["y"], to=INT64)],
        [node("Cast", ["c"], ["y"], to=FLOAT)],
        [node("Where", ["c", "length", "one"], ["y"])],
        [node("Concat", ["c", "c"], ["y"], axis=0)],
        [node("Equal", ["c", "c"], ["y"])],
    ],
    ids=lambda use: use[0].op_type,
)
def test_a_comparison_of_sizes_is_data_without_a_guard(tmp_path, use, record):
    path = with_length(tmp_path / "m", [node("Less", ["length", "four"], ["c"]), *use])
    run = record(ft.onnx.load(path), ft.ones(2, 5))
    for x in noise(1, 3), noise(1, 4):
        assert_as_in_runtime(path, x)
        assert_same(run(ft.tensor(x)), run_in_runtime(path, x))


def test_a_branch_that_is_never_taken_may_be_wrong(tmp_path):
    wrong = applying("Reshape", "k", "five", k=[1, 2], five=[5])
    nodes = [choice("c", applying("Neg", "x"), wrong)]
    model = ft.onnx.load(save(tmp_path / "m", nodes, {"x": noise(2), "c": YES}))
    assert_equal(model(ft.ones(2), True), [-1, -1])
    with pytest.raises(ValueError, match="in the Reshape node 'result'\nin the If node 'y'"):
        model(ft.ones(2), False)


def test_layers_in_a_branch_follow_the_mode(tmp_path):
    ones, zeros = np.ones(3, "f4"), np.zeros(3, "f4")
    norm = applying("BatchNormalization", "x", "g", "b", "m", "v", g=ones, b=zeros, m=zeros, v=ones)
    nodes, x = [choice("c", norm, applying("Neg", "x"))], noise(8, 3)
    model = ft.onnx.load(save(tmp_path / "m", nodes, {"x": x}, {"c": YES})).train()
    assert_close(model(ft.tensor(x)).mean(0), zeros)
    assert_close(model.m, 0.1 * x.mean(0))


def doubling(path, trips="trips", condition="go", declared=(2,)):
    """Doubles `x` and adds the trip's number until the sum passes 100, and lists the sums."""
    nodes = [
        node("Cast", ["trip"], ["number"], to=FLOAT),
        node("Mul", ["x", "w"], ["twice"]),
        node("Add", ["twice", "number"], ["next"]),
        node("ReduceSum", ["next"], ["sum"], keepdims=0),
        node("Less", ["sum", "limit"], ["again"]),
        node("Neg", ["next"], ["listed"]),
    ]
    inputs = [("trip", INT64, []), ("was", BOOL, []), ("x", FLOAT, [2])]
    outputs = [("again", BOOL, []), ("next", FLOAT, [2]), ("listed", FLOAT, declared)]
    body = graph(nodes, outputs, inputs, w=np.float32([2, 2]))
    loop = node("Loop", [trips, condition, "x"], ["y", "all"], body=body)
    inputs = {"x": noise(2), "trips": np.int64(0), "go": YES}
    return save(path, [loop], inputs, {"limit": np.float32(100)}, ["y", "all"])


@pytest.mark.parametrize(("trips", "go"), [(3, YES), (50, YES), (0, YES), (-1, YES), (3, NO)])
@pytest.mark.parametrize("given", [("trips", "go"), ("", "go"), ("trips", "")], ids=str)
def test_a_loop_ends_by_its_count_or_its_condition(tmp_path, given, trips, go):
    assert_as_in_runtime(doubling(tmp_path / "m", *given), np.float32([1, 2]), np.array(trips), go)


def test_gradients_pass_through_every_trip(tmp_path, device):
    model = ft.onnx.load(doubling(tmp_path / "m")).to(device)
    x = ft.tensor([1.0, 2.0], device=device, requires_grad=True)
    model(x, 3, True)[0].sum().backward()  # x w³ + w + 2
    assert_equal(x.grad, [8, 8])
    assert_equal(model.w.grad, [13, 25])


def test_a_loop_without_trips_does_not_guess_a_shape(tmp_path):
    model = ft.onnx.load(doubling(tmp_path / "m", declared=None))
    with pytest.raises(NotImplementedError, match="does not declare the type of 'all'"):
        model(ft.ones(2), 0, True)


def test_a_loop_that_ends_by_values_does_not_freeze(tmp_path):
    model = ft.onnx.load(doubling(tmp_path / "m"))
    with pytest.raises(NotImplementedError, match=r"(?s)reads values.*in the Loop node"):
        ft.freeze(lambda x: model(x, 3, True), ft.ones(2))


def test_a_loop_over_a_size_with_a_branch_on_values_freezes(tmp_path):
    nodes = [
        node("Gather", ["x", "trip"], ["row"]),
        node("ReduceSum", ["total"], ["sum"]),
        node("Greater", ["sum", "zero"], ["is_up"]),
        choice("is_up", applying("Sub", "total", "row"), applying("Add", "total", "row"), "next"),
        node("Identity", ["was"], ["again"]),
    ]
    inputs = [("trip", INT64, []), ("was", BOOL, []), ("total", FLOAT, None)]
    body = graph(nodes, [("again", BOOL, []), ("next", FLOAT, None)], inputs)
    nodes = [node("Shape", ["x"], ["n"], end=1), node("Loop", ["n", "", "w"], ["y"], body=body)]
    weights = {"w": noise(3), "zero": np.float32(0)}
    model = ft.onnx.load(path := save(tmp_path / "m", nodes, {"x": noise(1, 3)}, weights))
    assert list(dict(model.named_parameters())) == ["w"]
    frozen = ft.freeze(model, noise(4, 3))
    for x in noise(4, 3, seed=1), noise(4, 3, seed=2), noise(7, 3):
        assert_close(frozen(x), run_in_runtime(path, x)[0])


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (choice("c", applying("Neg", "gone"), applying("Neg", "x")), "'gone' before defining"),
        (choice("c", applying("Neg", "w"), applying("Neg", "w", w=noise(1))), "'w' before defin"),
        (choice("c", applying("Neg", "y"), applying("Neg", "x")), "depends on itself"),
        (choice("c", graph([], ["x", "x"]), applying("Neg", "x")), "then_branch.*does not match"),
        (node("If", ["c"], ["y"], then_branch=applying("Neg", "x")), "else_branch"),
        (node("Loop", ["", "c", "x"], ["y"], body=applying("Neg", "x")), "body.*does not match"),
    ],
)
def test_invalid_inner_graphs(tmp_path, step, message):
    proto = onnx.load(save(tmp_path / "m", [step], {"x": noise(1), "c": YES}))
    with pytest.raises(ValueError, match=f"not valid ONNX.*{message}"):
        ft.onnx.load(proto)


def test_a_condition_has_one_element(by_rate):
    with pytest.raises(ValueError, match=r"one element, but has shape \(2,\)"):
        ft.onnx.load(by_rate)(ft.ones(1, 3), ft.tensor([8, 16]))


@pytest.mark.parametrize(
    "source",
    [
        choice("yes", applying("Identity", "x"), applying("Identity", "x"), "a"),
        node(
            "Loop",
            ["count", "yes", "x"],
            ["a"],
            body=graph([node("Identity", ["v"], ["w"])], ["more", "w"], ["step", "more", "v"]),
        ),
        node("ConstantOfShape", ["size"], ["a"], value=numpy_helper.from_array(np.uint16([5]))),
    ],
    ids=lambda source: source.op_type,
)
def test_an_unsigned_value_keeps_its_width_for_bitwise_not(source, tmp_path):
    x, weights = np.uint16([5, 5]), {"yes": YES, "count": np.int64(2), "size": np.int64([2])}
    path = save(tmp_path / "m", [source, node("BitwiseNot", ["a"], ["y"])], {"x": x}, weights)
    assert ft.onnx.load(path)(ft.tensor(x)).tolist() == [65530, 65530]
