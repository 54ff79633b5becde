"""Comparison of the GPU with the CPU, which the rest of the suite compares with NumPy."""

import numpy as np

import faltung as ft
from support.arrays import as_array, as_tensor, sample
from support.compare import assert_close


def run_with_gradients(op, inputs, device, backward=True):
    """The results of `op` as arrays, then the gradients of a whole-number weighting of them."""
    tensors = [as_tensor(x, device, backward and x.dtype.kind == "f") for x in inputs]
    outputs = op(*tensors)
    outputs = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
    assert all(output.device.type == device for output in outputs)
    gradients = []
    if backward:
        ends = [y for y in outputs if y.requires_grad]
        weights = [ft.tensor(np.round(sample(*y.shape))).to(device, y.dtype) for y in ends]
        gradients = ft.autograd.grad(ends, [x for x in tensors if x.requires_grad], weights)
    return [as_array(tensor) for tensor in [*outputs, *gradients]]


def check_against_cpu(op, *inputs, backward=True, tolerance=None):
    """Compares the results of `op`, and their gradients, on the two devices."""
    actual = run_with_gradients(op, inputs, "cuda", backward)
    with ft.conv_algorithm("direct"):
        expected = run_with_gradients(op, inputs, "cpu", backward)
    for got, wanted in zip(actual, expected, strict=True):
        assert got.dtype == wanted.dtype
        assert_close(got, wanted, tolerance)
