"""The two ways in which a recording leaves its model behind: a frozen file, and an ONNX file."""

import contextlib
import functools
import io
import tempfile
from pathlib import Path

import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

import faltung as ft
from support.arrays import as_array, sample
from support.compare import assert_close


class RefusedError(Exception):
    """A model could not be recorded, or its file does not take these sizes."""


def leaves(result):
    """The tensors or arrays in tuples and lists, in order."""
    if isinstance(result, tuple | list):
        return [leaf for item in result for leaf in leaves(item)]
    return [result]


def eager(model, *inputs):
    with ft.no_grad():
        return leaves(model(*(x.clone() for x in inputs)))


def assert_same(got, expected):
    assert len(got) == len(expected)
    for a, b in zip(got, expected, strict=True):
        assert as_array(a).dtype == as_array(b).dtype
        assert_close(a, b)


def frozen_file(model, *example):
    """A function that gives the `leaves` of the model, frozen, saved and loaded."""
    try:
        ft.save(ft.freeze(model, example), file := io.BytesIO())
    except NotImplementedError as error:
        raise RefusedError(error) from error
    frozen = ft.load(io.BytesIO(file.getvalue()))

    def run(*inputs):
        try:
            return leaves(frozen(*inputs))
        except ValueError as error:
            raise RefusedError(error) from error

    return run


def onnx_file(model, *example, axes=None):
    """Likewise in ONNX Runtime. The inputs' dynamic `axes` are by default all of them."""
    names = [f"input_{place}" for place in range(len(example))]
    dynamic = {
        name: list(range(x.ndim) if axes is None else axes)
        for name, x in zip(names, example, strict=True)
    }
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        try:
            ft.onnx.export(model, example, path, input_names=names, dynamic_axes=dynamic)
        except NotImplementedError as error:
            raise RefusedError(error) from error
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def run(*inputs):
        try:
            return session.run(None, dict(zip(names, map(as_array, inputs), strict=True)))
        except (runtime.Fail, runtime.InvalidArgument, runtime.RuntimeException) as error:
            raise RefusedError(error) from error

    return run


def along(record, *axes):
    """ONNX needs to be told which axes stay open, when weights or the model fix the others."""
    return functools.partial(record, axes=axes) if record is onnx_file else record


def values(*shape):
    return ft.tensor(sample(*shape))


def assert_right(run, model, *inputs):
    assert_same(run(*inputs), eager(model, *inputs))


def assert_right_or_refused(run, model, *inputs):
    with contextlib.suppress(RefusedError):
        assert_right(run, model, *inputs)
