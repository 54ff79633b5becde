"""Each expression means the same for faltung's complex tensors as for NumPy's arrays."""

import copy

import numpy as np
import pytest

import faltung as ft
import faltung.nn.functional as F
from support import assert_close, assert_equal, check_op, sample

EXPRESSIONS = """
    z + w - 2, x - z, 1.5 + z, x + 1j, (2 - 1j) * x, -z * w, z * x, np.float32(2) * z
    z / w, x / z, z / x, 1j / z, z / (1 + 2j), x / 2j
    z**2, z**-1.5, z**w, 2**z, lib.exp(1j * x), lib.log(z), lib.sqrt(z), lib.square(z)
    z @ w.T, x @ z.T, lib.matmul(z, x.T), lib.einsum("ab,cb->ac", z, w.conj())
    z.sum(0), lib.mean(z, 1), lib.cumsum(z, 1), lib.reshape(z, (3, 2)), lib.swapaxes(z, 0, 1)
    lib.stack([z, w]), lib.roll(z, 1, 1), lib.where(x > 0, z, w), z[[1, 0], 1:]
    abs(z) + lib.angle(z) * 1j, lib.conj(z), lib.reciprocal(z), lib.multiply(x, z)
    lib.zeros_like(z) + w, lib.ones_like(z) * w
"""


@pytest.mark.parametrize("line", EXPRESSIONS.strip().splitlines())
def test_values_and_gradients(line, device):
    def evaluate(lib, make, a, b, c, d, x):
        names = {"np": np, "lib": lib, "z": make(a, b), "w": make(c, d), "x": x}
        results = eval(line.strip(), names)
        return tuple(part for result in results for part in (result.real, result.imag))

    check_op(
        lambda *parts: evaluate(ft, ft.complex, *parts),
        lambda *parts: evaluate(np, lambda real, imag: real + 1j * imag, *parts),
        *sample(5, 2, 3, dtype=np.float64),
        device=device,
    )


def test_dtypes_follow_the_parts():
    z = ft.tensor([1 + 2j, 3])
    assert (z.dtype, z.tolist(), ft.is_complex(z), ft.is_tensor(z)) == (
        ft.cfloat,
        [1 + 2j, 3],
        1,
        1,
    )
    assert (z + ft.ones(2, dtype=ft.float64)).imag.dtype is ft.float64
    assert z.to(ft.complex128).dtype is ft.ones(2).to(ft.cdouble).dtype is ft.complex128
    assert ft.cat([z, ft.ones(1)]).tolist() == [1 + 2j, 3, 1]
    assert ft.zeros(2, dtype=ft.complex64).tolist() == [0, 0]
    assert ft.full((1,), 2j).tolist() == [2j]
    assert_equal(z == ft.tensor([1 + 2j, 3j]), [True, False])
    assert_close(ft.angle(ft.tensor([-1.0, 0, 2])), [np.pi, 0, 0])


def test_division_does_not_overflow_before_its_result():
    assert abs((ft.tensor(3e30j) / ft.tensor(1e30 + 1e30j)).item() - (1.5 + 1.5j)) < 1e-6


@pytest.mark.parametrize(
    ("dtype", "exponents"), [(ft.float32, range(-149, 125)), (ft.float64, range(-1074, 1021))]
)
def test_abs_holds_over_the_whole_range_of_floats(dtype, exponents, device):
    units = ft.tensor([2.0**n for n in exponents], dtype=dtype, device=device)
    z = ft.complex(3 * units, -4 * units)
    np.testing.assert_allclose(z.abs().cpu(), 5 * units.cpu(), rtol=2 * ft.finfo(dtype).eps)


def test_abs_of_extreme_values_has_its_gradient_and_freezes():
    real = ft.tensor([3e30, 3e-25, 0, 3], requires_grad=True)
    imag = ft.tensor([4e30, 4e-25, 0, 4])

    def magnitude(real, imag):
        return ft.complex(real, imag).abs()

    magnitude(real, imag).sum().backward()
    assert_close(real.grad, [0.6, 0.6, 0, 0.6])
    frozen = ft.freeze(magnitude, (ft.ones(4), ft.ones(4)))
    np.testing.assert_allclose(frozen(real.detach(), imag), [5e30, 5e-25, 0, 5], rtol=1e-6)
    assert ft.tensor([complex(np.inf, 1)]).abs().item() == np.inf


@pytest.mark.parametrize(
    ("call", "meaning"),
    [
        ("ft.add(z, w, alpha=2)", "z + 2 * w"),
        ("x.sub(z, alpha=1j)", "x - 1j * z"),
        ("x.add(x, alpha=1j)", "x + 1j * x"),
        ("z.clone().add_(w, alpha=3).sub_(x, alpha=2)", "z + 3 * w - 2 * x"),
        ("z.add(ft.tensor([200, 3], dtype=ft.uint8), alpha=2)", "z + [400, 6]"),
        ("z.sub(ft.tensor([6e4, 1], dtype=ft.float16), alpha=-2)", "z + [12e4, 2]"),
        ("z.clone().add_(ft.tensor([2**40 + 1, 0]), alpha=0.5)", "z + [2**39 + 0.5, 0]"),
        ("z.clone().div_(w, rounding_mode=None)", "z / w"),
        ("ft.add(z, w, out=None)", "z + w"),
        ("ft.sum(input=z, axis=0, keepdims=True)", "z.sum(keepdims=True)"),
        ("ft.mul(input=x, other=z)", "x * z"),
        ("ft.pow(2, z)", "2**z"),
        ("ft.sub(2, z)", "2 - z"),
        ("ft.div(1j, x)", "1j / x"),
        ("x.where(x > 0, z)", "np.where(x > 0, x, z)"),
        ("z.where(x > 0, 2)", "np.where(x > 0, z, 2)"),
        ("ft.where(x > 0, z, other=x)", "np.where(x > 0, z, x)"),
    ],
)
def test_functions_take_a_complex_value_in_any_place(call, meaning):
    arrays = {"z": np.array([1 + 2j, -1j]), "w": np.array([3j, 2]), "x": np.array([-1.0, 2])}
    result = eval(call, {"ft": ft} | {name: ft.tensor(array) for name, array in arrays.items()})
    np.testing.assert_allclose(result.numpy(), eval(meaning, {"np": np} | arrays), rtol=1e-12)


def test_views_and_numpy_share_memory():
    array = np.zeros(4, np.complex128)
    z = ft.from_numpy(array)
    z.view(2, 2)[0] = 1j
    z[2:] += 2
    z *= 1j
    assert array.tolist() == np.asarray(z).tolist() == [-1, -1, 2j, 2j]
    pairs = ft.zeros(2, 2)
    ft.view_as_complex(pairs)[1] = 1 + 2j
    assert pairs.tolist() == [[0, 0], [1, 2]]


def test_a_leaf_gets_the_gradient_of_both_parts():
    z = ft.tensor([3 + 4j], requires_grad=True)
    (z * z.conj()).real.sum().backward()
    assert z.grad.tolist() == [6 + 8j]


def test_writing_in_place_keeps_the_gradient():
    def scaled(x, y):
        z = ft.complex(x, y)
        z *= ft.complex(y, x)
        z /= 2
        return z.real, z.imag

    check_op(scaled, lambda x, y: (0 * x, (x * x + y * y) / 2), *sample(2, 3))


def test_padding():
    z = ft.polar(ft.ones(1, 2), ft.zeros(1, 2)) * 1j
    assert F.pad(z, (1, 0), value=2).tolist() == [[2, 1j, 1j]]
    assert F.pad(z, (0, 1), "replicate").tolist() == [[1j, 1j, 1j]]


@pytest.mark.parametrize(
    "call",
    [
        *(ft.relu, ft.max, ft.var, lambda z: z.to(ft.float32), lambda z: z < 1),
        *(lambda z: z.real.index_select(0, z), lambda z: z.sum(1j)),
        *(lambda z: ft.div(z, 2, rounding_mode="floor"), lambda z: ft.neg(z, out=z)),
    ],
)
def test_what_has_no_complex_form_says_so(call):
    with pytest.raises(TypeError, match="omplex"):
        call(ft.tensor([1j, 2]))


def test_it_equals_nothing_but_tensors_and_numbers():
    z = ft.tensor([1j, 2])
    assert z not in (None, "auto")
    assert (z != "auto") is True


def test_a_complex_power_of_zero_is_zero():
    z = ft.tensor([1 + 2j, 3 + 0j])
    assert ft.pow(0, z).tolist() == ft.pow(z * 0, z).tolist() == [0, 0]


def test_a_small_whole_exponent_may_be_a_complex_number():
    z = ft.tensor([0j, 1 + 2j])
    assert (z**0j).tolist() == [1, 1]
    assert (z ** (2 + 0j)).tolist() == [0, -3 + 4j]


def test_abs_takes_keywords():
    z, out = ft.tensor([3 + 4j]), ft.zeros(1)
    assert ft.abs(input=z).tolist() == ft.abs(z, out=out).tolist() == out.tolist() == [5]


def test_a_copy_of_a_dtype_serves_too():
    z = ft.ones(1).to(copy.deepcopy(ft.complex64))
    z.requires_grad = True
    z.imag.sum().backward()
    assert z.grad.tolist() == [1j]


def test_a_product_in_place_has_a_gradient():
    x = ft.tensor([3.0], requires_grad=True)
    z = x * (1 + 2j)
    z *= z
    z *= x
    z.imag.sum().backward()
    assert x.grad.tolist() == [4 * 3 * 3**2]
