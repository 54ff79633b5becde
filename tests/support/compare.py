"""Comparison of ops, and of their gradients, with NumPy in float64."""

import numpy as np

import faltung as ft
from support.arrays import as_array, as_tensor

# The error allowed, as a share of the largest expected value (or of 1, if that is more).
TOLERANCE = {np.dtype(np.float32): 2e-5, np.dtype(np.float64): 1e-11}
# Finite differences lose half the digits of a float64.
STEP = 1e-6
DIFFERENCE_TOLERANCE = 1e-6


def assert_equal(actual, expected):
    """The same shape and exactly the same values, NaN included."""
    actual, expected = as_array(actual), as_array(expected)
    assert actual.shape == expected.shape
    np.testing.assert_array_equal(actual, expected)


def assert_close(actual, expected, tolerance=None):
    """The same shape, and the same values up to the rounding of `actual`'s dtype."""
    actual, expected = as_array(actual), as_array(expected)
    if actual.dtype.kind != "f":
        return assert_equal(actual, expected)
    assert actual.shape == expected.shape
    tolerance = TOLERANCE[actual.dtype] if tolerance is None else tolerance
    scale = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def check_op(op, reference, *inputs, device="cpu", order=1, tolerance=None):
    """Compares `op(*tensors)` with `reference(*arrays)`, which gets float64 for any float.

    Arrays among `inputs` become tensors with the same strides; the rest is passed as it is. Either
    function may return a tuple. With `order` 1 the gradient of each float array is compared with
    finite differences of `reference`, and with 2 the gradient of that gradient too.
    """
    variables = [i for i, x in enumerate(inputs) if _is_float(x)]
    wide = [x.astype(np.float64) if _is_float(x) else x for x in inputs]
    tensors = _as_tensors(inputs, device, requires_grad=order > 0)
    outputs, expected = _as_list(op(*tensors)), _evaluate(reference, wide)

    dtypes = {inputs[i].dtype for i in variables}
    for output, values in zip(outputs, expected, strict=True):
        assert_close(output, values, tolerance)
        if len(dtypes) == 1 and output.is_floating_point():
            assert as_array(output).dtype in dtypes
    for tensor, original in zip(tensors, inputs, strict=True):
        if isinstance(original, np.ndarray):
            assert_equal(tensor, original)

    for index in variables if order > 0 else []:
        limit = max(DIFFERENCE_TOLERANCE, 5 * (tolerance or max(TOLERANCE[d] for d in dtypes)))
        _check_gradient(outputs, tensors[index], reference, wide, index, limit)
    if order > 1:
        _check_second_order(op, inputs, variables, device, tolerance)


def _check_gradient(outputs, tensor, reference, inputs, index, limit):
    """Checks <gradient, v> against <weights, (f(x + hv) - f(x - hv)) / 2h>, both drawn at random.

    A wrong element of the gradient shows in that sum, at the cost of three calls for any size.
    """
    rng = np.random.default_rng(index)
    # In coarse steps, so that tied elements move alike, or far enough apart to show their kink.
    direction = rng.integers(128, 256, tensor.shape) / 256 * rng.choice([-1, 1], tensor.shape)

    def shifted(step):
        moved = np.asarray(inputs[index] + step * direction)
        return _evaluate(reference, [*inputs[:index], moved, *inputs[index + 1 :]])

    loss, terms, noise = None, [], 0
    around = zip(outputs, shifted(-STEP), shifted(0), shifted(STEP), strict=True)
    for output, before, here, after in around:
        if not output.is_floating_point():
            continue
        with np.errstate(invalid="ignore"):
            slope, bend = (after - before) / (2 * STEP), (after - 2 * here + before) / STEP
            # An output with a kink inside the step has no derivative to compare with.
            smooth = np.abs(bend) <= 1e-4 * (1 + np.abs(slope)) + 1e-8 * np.abs(here)
        weights = np.asarray(rng.uniform(-1, 1, output.shape) * smooth, as_array(output).dtype)
        terms.append(np.ravel(weights * np.where(smooth, slope, 0)))
        noise += 1e-8 * np.linalg.norm(np.where(smooth, here, 0).ravel())
        part = (output * ft.tensor(weights, device=output.device)).sum()
        loss = part if loss is None else loss + part

    gradient = None
    if loss.requires_grad:
        (gradient,) = ft.autograd.grad(loss, tensor, retain_graph=True, allow_unused=True)
    gradient = ft.zeros_like(tensor) if gradient is None else gradient
    assert (gradient.shape, gradient.dtype) == (tensor.shape, tensor.dtype)
    actual, expected = np.ravel(as_array(gradient) * direction), np.concatenate(terms)
    allowed = limit * max(np.linalg.norm(actual), np.linalg.norm(expected), 1) + noise
    assert abs(actual.sum() - expected.sum()) <= allowed, f"wrong gradient of input {index}"


def _check_second_order(op, inputs, variables, device, tolerance):
    """Treats the gradient as an op. Its float64 form, already checked, is the reference."""

    def gradients(*tensors):
        outputs = [y for y in _as_list(op(*tensors)) if y.is_floating_point()]
        # The sine makes the incoming gradient depend on the inputs as well.
        loss = sum(y.sin().sum() for y in outputs)
        wanted = [tensors[i] for i in variables]
        return ft.autograd.grad(loss, wanted, create_graph=True, materialize_grads=True)

    def reference(*arrays):
        return [as_array(g) for g in gradients(*_as_tensors(arrays, device, requires_grad=True))]

    wide = [x.astype(np.float64) if _is_float(x) else x for x in inputs]
    check_op(gradients, reference, *wide, device=device, tolerance=tolerance)


def _is_float(value):
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _as_tensors(inputs, device, requires_grad):
    return [
        as_tensor(x, device, requires_grad and _is_float(x)) if isinstance(x, np.ndarray) else x
        for x in inputs
    ]


def _as_list(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def _evaluate(reference, inputs):
    with np.errstate(all="ignore"):
        return [np.asarray(result) for result in _as_list(reference(*inputs))]
