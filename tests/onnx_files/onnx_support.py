"""Making small ONNX files, and running them in ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import faltung as ft
from support import assert_close


def save(path, nodes, inputs, weights=None, outputs=("y",), opset=19, **fields):
    """`inputs` and `weights` are arrays by name. The outputs' types are left to the runtime."""

    def info(name, dtype, rank):
        shape = [None] * rank
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)

    graph = helper.make_graph(
        nodes,
        "test",
        [info(name, array.dtype, array.ndim) for name, array in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(np.asarray(a), name) for name, a in (weights or {}).items()],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("custom", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10, **fields), path)
    return path


def single(path, opset, op, x, constants, attributes):
    """A file of one node. None among `constants` leaves an input out."""
    weights = {f"c{n}": value for n, value in enumerate(constants) if value is not None}
    names = [f"c{n}" * (value is not None) for n, value in enumerate(constants)]
    return save(
        path,
        [helper.make_node(op, ["x", *names], ["y"], **attributes)],
        {"x": x},
        weights,
        opset=opset,
    )


def run_in_runtime(path, *arrays):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [argument.name for argument in session.get_inputs()]
    return session.run(None, dict(zip(names, arrays, strict=True)))


def assert_as_in_runtime(path, *arrays, device="cpu"):
    outputs = ft.onnx.load(path).to(device)(*(ft.tensor(x, device=device) for x in arrays))
    outputs = outputs if isinstance(outputs, tuple) else [outputs]
    for output, expected in zip(outputs, run_in_runtime(path, *arrays), strict=True):
        assert_close(output, expected)


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
