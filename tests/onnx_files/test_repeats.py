"""Arithmetic on sizes that a file repeats is done once."""

import numpy as np
import pytest
from onnx.helper import make_empty_tensor_value_info, make_graph
from onnx.helper import make_node as node

import faltung as ft
from faltung.onnx._run import Interpreter
from onnx_files.onnx_support import assert_as_in_runtime, noise, save


def size_of(axis, name, **attributes):
    return [
        node("Constant", [], [f"{name}_axis"], value_int=axis),
        node("Shape", ["x"], [f"{name}_shape"], **attributes),
        node("Gather", [f"{name}_shape", f"{name}_axis"], [name]),
    ]


@pytest.fixture
def path(tmp_path):
    """`a`, `b` and `kept` are the same size. The others differ in a constant or an attribute."""
    nodes = [*size_of(1, "a"), *size_of(1, "b"), *size_of(1, "kept"), *size_of(0, "c")]
    nodes += [*size_of(1, "d", start=1), node("Mul", ["a", "b"], ["e"])]
    nodes += [node("Sub", ["c", "d"], ["f"]), node("Sub", ["d", "c"], ["g"])]
    outputs = ["e", "f", "g", "kept"]
    return save(tmp_path / "model.onnx", nodes, {"x": noise(2, 3, 7)}, outputs=outputs)


def test_the_results_are_those_of_every_node(path):
    assert_as_in_runtime(path, noise(2, 3, 7))


def test_a_branch_may_use_a_size_that_is_a_repeat(tmp_path):
    branches = {
        side: make_graph([node(op, ["b"], [side])], side, [], [make_empty_tensor_value_info(side)])
        for side, op in [("then_branch", "Neg"), ("else_branch", "Abs")]
    }
    nodes = [*size_of(1, "a"), *size_of(1, "b"), *size_of(0, "c")]
    nodes += [node("Less", ["a", "c"], ["is_tall"]), node("If", ["is_tall"], ["y"], **branches)]
    path = save(tmp_path / "model.onnx", nodes, {"x": noise(2, 3)})
    for shape in (2, 3), (5, 4):
        assert_as_in_runtime(path, noise(*shape))


@pytest.mark.parametrize(
    ("op", "source", "attributes"),
    [("Neg", "x", {}), ("ConstantOfShape", "shape", {}), ("Cast", "shape", {"to": 1})],
)
def test_equal_outputs_do_not_share_memory(op, source, attributes, tmp_path):
    nodes = [node("Shape", ["x"], ["shape"])]
    for name in "hc":
        nodes += [node(op, [source], [f"{name}0"], **attributes)]
        nodes += [node("Identity", [f"{name}0"], [name])]
    path = save(tmp_path / "model.onnx", nodes, {"x": noise(2, 3)}, outputs="hc")
    first, second = ft.onnx.load(path)(ft.ones(2, 3))
    assert not np.shares_memory(first.numpy(), second.numpy())


def test_each_size_is_worked_out_once(path, monkeypatch):
    model, ops, run_step = ft.onnx.load(path), [], Interpreter.run_step

    def counting(interpreter, step, *rest):
        ops.append(step.node["op"])
        return run_step(interpreter, step, *rest)

    monkeypatch.setattr(Interpreter, "run_step", counting)
    model(ft.ones(2, 3, 7))
    assert (ops.count("Shape"), ops.count("Gather")) == (2, 4)
