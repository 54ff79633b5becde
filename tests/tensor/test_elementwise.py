import math
import operator
from statistics import NormalDist

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import faltung as ft
from support import (
    LAYOUTS,
    arrays,
    as_tensor,
    assert_close,
    assert_equal,
    check_op,
    floats,
    lay_out,
    sample,
    shapes,
)

ANY, POSITIVE, UNIT = (-3, 3), (0.2, 3), (-0.9, 0.9)
UNARY = {
    "abs": (np.abs, ANY),
    "acos": (np.arccos, UNIT),
    "asin": (np.arcsin, UNIT),
    "atan": (np.arctan, ANY),
    "atanh": (np.arctanh, UNIT),
    "ceil": (np.ceil, ANY),
    "cos": (np.cos, ANY),
    "cosh": (np.cosh, ANY),
    "deg2rad": (np.deg2rad, ANY),
    "erf": (np.vectorize(math.erf, otypes=[float]), ANY),
    "exp": (np.exp, ANY),
    "exp2": (np.exp2, ANY),
    "expm1": (np.expm1, ANY),
    "floor": (np.floor, ANY),
    "frac": (lambda x: x - np.trunc(x), ANY),
    "log": (np.log, POSITIVE),
    "log10": (np.log10, POSITIVE),
    "log1p": (np.log1p, POSITIVE),
    "log2": (np.log2, POSITIVE),
    "logit": (lambda p: np.log(p / (1 - p)), (0.1, 0.9)),
    "nan_to_num": (np.nan_to_num, ANY),
    "neg": (np.negative, ANY),
    "rad2deg": (np.rad2deg, ANY),
    "reciprocal": (np.reciprocal, POSITIVE),
    "relu": (lambda x: np.maximum(x, 0), ANY),
    "round": (np.round, ANY),
    "rsqrt": (lambda x: 1 / np.sqrt(x), POSITIVE),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), ANY),
    "sign": (np.sign, ANY),
    "sin": (np.sin, ANY),
    "sinc": (np.sinc, ANY),
    "sinh": (np.sinh, ANY),
    "sqrt": (np.sqrt, POSITIVE),
    "square": (np.square, ANY),
    "tan": (np.tan, UNIT),
    "tanh": (np.tanh, ANY),
    "trunc": (np.trunc, ANY),
}
# With the ranges of both operands.
BINARY = {
    "add": (np.add, ANY, ANY),
    "atan2": (np.arctan2, ANY, POSITIVE),
    "clamp_max": (np.minimum, ANY, ANY),
    "clamp_min": (np.maximum, ANY, ANY),
    "div": (np.divide, ANY, POSITIVE),
    "fmod": (np.fmod, ANY, POSITIVE),
    "logaddexp": (np.logaddexp, ANY, ANY),
    "maximum": (np.maximum, ANY, ANY),
    "minimum": (np.minimum, ANY, ANY),
    "mul": (np.multiply, ANY, ANY),
    "pow": (np.power, POSITIVE, ANY),
    "remainder": (np.remainder, ANY, POSITIVE),
    "sub": (np.subtract, ANY, ANY),
    "xlogy": (lambda x, y: x * np.log(y), ANY, POSITIVE),
}
TERNARY = {
    "addcdiv": (lambda x, a, b: x.addcdiv(a, b, value=0.5), lambda x, a, b: x + 0.5 * a / b),
    "addcmul": (lambda x, a, b: x.addcmul(a, b, value=-2), lambda x, a, b: x - 2 * a * b),
    "clamp": (ft.clamp, np.clip),
    "lerp": (ft.lerp, lambda a, b, t: a + t * (b - a)),
    "where": (lambda c, a, b: ft.where(c > 0, a, b), lambda c, a, b: np.where(c > 0, a, b)),
}
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
BITWISE = [operator.and_, operator.or_, operator.xor]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 1e-30, 1e30, -1e30, 80, -80, np.inf, -np.inf, np.nan]


@st.composite
def broadcastable(draw, *ranges, dtype=floats):
    """An array per range. Some lack leading dimensions, and some have sizes of 1."""
    shape = draw(shapes())
    dtype = draw(dtype) if isinstance(dtype, st.SearchStrategy) else dtype
    operands = []
    for position, (low, high) in enumerate(ranges):
        own = shape
        if draw(st.booleans()):
            own = tuple(draw(st.sampled_from([n, 1])) for n in shape[draw(st.integers(0, 2)) :])
        values = sample(*own, dtype=dtype, low=low, high=high, seed=position)
        operands.append(lay_out(values, draw(st.sampled_from(LAYOUTS)), position))
    return operands


@pytest.mark.parametrize("name", UNARY)
@given(data=st.data())
def test_unary_ops_and_two_derivatives_match_numpy(name, data, device):
    reference, (low, high) = UNARY[name]
    x = data.draw(arrays(shapes(large=False), low=low, high=high))
    check_op(getattr(ft, name), reference, x, device=device, order=2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_instruction_set_computes_vectors_tails_and_strides(isa, dtype):
    for layout in ("contiguous", "sliced"):
        for name, (reference, *ranges) in (UNARY | BINARY).items():
            operands = [
                lay_out(sample(3, 67, dtype=dtype, low=low, high=high, seed=seed), layout)
                for seed, (low, high) in enumerate(ranges)
            ]
            check_op(getattr(ft, name), reference, *operands)


@pytest.mark.parametrize("name", UNARY)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_unary_ops_treat_extremes_as_numpy_does(name, dtype, device):
    x = np.array([v for v in SPECIAL if name != "sinc" or abs(v) < 9], dtype)
    with np.errstate(all="ignore"):
        expected = UNARY[name][0](x if name == "nan_to_num" else x.astype(float)).astype(dtype)
    if name == "sign":
        expected[-1] = 0
    actual = getattr(ft, name)(as_tensor(x, device)).numpy(force=True)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-7 if name == "sinc" else 1e-37)


@pytest.mark.parametrize("name", [name for name in UNARY if hasattr(ft.Tensor, f"{name}_")])
def test_unary_ops_in_place_match_numpy(name, device):
    reference, (low, high) = UNARY[name]

    def in_place(x):
        y = x.clone()
        assert getattr(y, f"{name}_")() is y
        return y

    check_op(in_place, reference, sample(3, 5, low=low, high=high), device=device, order=2)


@pytest.mark.parametrize("name", BINARY)
@given(data=st.data())
def test_binary_ops_broadcast_and_match_numpy(name, data, device):
    reference, *ranges = BINARY[name]
    operands = data.draw(broadcastable(*ranges))
    order = 2 if max(x.size for x in operands) < 1000 else 1
    check_op(getattr(ft, name), reference, *operands, device=device, order=order)


@pytest.mark.parametrize("name", [name for name in BINARY if hasattr(ft.Tensor, f"{name}_")])
def test_binary_ops_in_place_match_numpy(name, device):
    reference, (low, high), (other_low, other_high) = BINARY[name]
    x, y = sample(3, 5, low=low, high=high), sample(5, low=other_low, high=other_high)
    for order in (0, 2):
        in_place = getattr(ft.Tensor, f"{name}_")
        check_op(
            lambda a, b, op=in_place: op(a.clone(), b), reference, x, y, device=device, order=order
        )


@pytest.mark.parametrize("shape", [(16,), (3, 1024), (5, 1000), (70001,)])
def test_whole_vectors_and_their_rest_are_overwritten_once(shape):
    values, other = sample(*shape, dtype=np.float32), sample(shape[-1], seed=1, dtype=np.float32)
    x = ft.tensor(values)
    x.add_(x).mul_(ft.tensor(other)).neg_().relu_().sub_(1)
    assert_equal(x, np.maximum(-((values + values) * other), 0) - 1)


def test_a_kernel_that_reads_its_input_twice_works_in_place():
    values = sample(1024, low=1e6, high=1e7, dtype=np.float32)
    assert_close(ft.tensor(values).sin_(), np.sin(values.astype(float)))


@pytest.mark.parametrize("name", TERNARY)
@given(operands=broadcastable(ANY, ANY, POSITIVE))
def test_ternary_ops_broadcast_and_match_numpy(name, operands, device):
    check_op(*TERNARY[name], *operands, device=device)


def test_scaled_forms_match_numpy_in_and_out_of_place(device):
    x, a, b = sample(4, 3), sample(3), sample(4, 1, low=1, high=2)

    def ops(x, a, b):
        return (
            ft.add(x, a, alpha=3),
            ft.sub(x, a, alpha=3),
            x.clone().add_(a, alpha=3).sub_(b, alpha=0.5),
            x.clone().addcmul_(a, b, value=2).addcdiv_(a, b),
            x.clone().lerp_(a, 0.25).clamp_(-1, 0.5),
        )

    def reference(x, a, b):
        lerped = np.clip(0.75 * x + 0.25 * a, -1, 0.5)
        return x + 3 * a, x - 3 * a, x + 3 * a - 0.5 * b, x + 2 * a * b + a / b, lerped

    check_op(ops, reference, x, a, b, device=device, order=2)


@pytest.mark.parametrize("op", [*ARITHMETIC, operator.truediv, operator.pow, *COMPARISONS])
@pytest.mark.parametrize("number", [2, 0.5, -0.5, 3.0, np.float32(1.5), np.int64(-1)])
def test_operators_take_numbers_on_either_side(op, number, device):
    x = sample(4, 9, low=0.5, high=3)
    check_op(
        lambda x: op(x, number),
        lambda x: op(x, number),
        x,
        device=device,
        order=1 - (op in COMPARISONS),
    )
    if number > 0:
        check_op(
            lambda x: op(number, x),
            lambda x: op(number, x),
            x,
            device=device,
            order=1 - (op in COMPARISONS),
        )


@pytest.mark.parametrize("op", ARITHMETIC + COMPARISONS + BITWISE)
@given(operands=broadcastable((-50, 50), (1, 7), dtype=st.sampled_from([np.int64, np.uint8])))
def test_integer_operators_match_numpy(op, operands, device):
    check_op(op, op, *operands, device=device, order=0)


@pytest.mark.parametrize("op", COMPARISONS)
@given(operands=broadcastable(ANY, ANY))
def test_comparisons_of_floats_match_numpy(op, operands, device):
    check_op(op, op, *operands, device=device, order=0)


@given(operands=broadcastable(ANY, ANY, dtype=np.bool_))
def test_logic_matches_numpy(operands, device):
    def logic(library):
        names = [
            "logical_and",
            "logical_or",
            "logical_xor",
            "bitwise_and",
            "bitwise_or",
            "bitwise_xor",
        ]
        return lambda a, b: (
            ~a,
            library.logical_not(a),
            a + b,
            a * b,
            *(getattr(library, n)(a, b) for n in names),
        )

    check_op(logic(ft), logic(np), *operands, device=device, order=0)


def test_the_factor_may_come_first_as_in_older_optimisers():
    x, y = ft.zeros(1), ft.full((1,), 2.0)
    assert x.add_(100, y).addcmul_(10, y, y).addcdiv_(3, y, y).item() == 243


def test_comparisons_in_place_keep_the_dtype():
    assert ft.tensor([1.0, 2.0]).gt_(1).tolist() == [0.0, 1.0]
    assert ft.tensor([True, True]).logical_and_(ft.tensor([0, 3])).tolist() == [False, True]


def test_augmented_assignment_keeps_the_object_and_its_memory():
    values = np.array([8, 9, 10])
    x = original = ft.from_numpy(values)
    expected = values.copy()
    for name in ["iadd", "isub", "imul", "ipow", "ifloordiv", "ior", "ixor", "imod", "iand"]:
        x, expected = getattr(operator, name)(x, 3), getattr(operator, name)(expected, 3)
        assert x is original
        assert_equal(values, expected)


def test_division_rounds_as_asked(device):
    a, b = ft.tensor([7, -7, 7, -7], device=device), ft.tensor([2, 2, -2, -2], device=device)
    assert (a / b).tolist() == [3.5, -3.5, -3.5, 3.5]
    for x in (a, a.float()):
        assert (
            x.div(b, rounding_mode="floor").tolist() == x.floor_divide(b).tolist() == [3, -4, -4, 3]
        )
        assert x.clone().div_(b, rounding_mode="trunc").tolist() == [3, -3, -3, 3]
        assert (x % b).tolist() == [1, 1, -1, -1]
        assert x.fmod(b).tolist() == [1, -1, 1, -1]


def test_large_integers_stay_exact(device):
    x = ft.tensor([2**62 + 1], device=device)
    assert ((x + 2).item(), (x // 3).item(), (x == 2**62).item()) == (
        2**62 + 3,
        (2**62 + 1) // 3,
        False,
    )


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (ft.ones(2), ft.ones(2).double(), ft.float64),
        (ft.ones(2), ft.tensor(1.0).double(), ft.float32),
        (ft.ones(2), np.float64(1), ft.float32),
        (ft.ones(2).long(), 0.5, ft.float32),
        (ft.ones(2).long(), ft.tensor(1.0).double(), ft.float64),
        (ft.ones(2).byte(), 7, ft.uint8),
        (ft.ones(2).byte(), ft.tensor(7), ft.uint8),
        (ft.ones(2).byte(), ft.tensor([7]), ft.int64),
        (ft.ones(2).bool(), True, ft.bool),
        (ft.ones(2).bool(), 1, ft.int64),
    ],
)
def test_promotion_follows_pytorch(a, b, expected):
    assert (a * b).dtype == (b * a).dtype == ft.result_type(a, b) == expected


def test_gradients_come_back_in_the_dtype_of_each_input():
    a, b = ft.ones(2, requires_grad=True), ft.ones(2, dtype=ft.float64, requires_grad=True)
    (a * b).sum().backward()
    assert (a.grad.dtype, b.grad.dtype) == (ft.float32, ft.float64)


def test_nan_passes_through_clamps_and_extremes(device):
    x, one = ft.tensor([math.nan, 2.0], device=device), ft.ones(2, device=device)
    for result in (x.clamp(0, 1), x.clamp(max=1), x.minimum(one), one.minimum(x)):
        assert_equal(result, [math.nan, 1])
    for result in (x.relu(), x.clamp(min=1), x.maximum(one), one.maximum(x)):
        assert_equal(result, [math.nan, 2])


@pytest.mark.parametrize(
    ("op", "at", "expected"),
    [
        (ft.abs, 0.0, 0),
        (ft.relu, 0.0, 0),
        (ft.sinc, 0.0, 0),
        (lambda x: x.clamp(0, 1), 0.0, 1),
        (lambda x: x.clamp(0, 1), 1.0, 1),
        (lambda x: x**0, 0.0, 0),
        (lambda x: x**3, 0.0, 0),
        (lambda x: ft.zeros(()) ** x, 2.0, 0),
        (lambda x: x.maximum(ft.ones(())), 1.0, 0.5),
        (lambda x: x.logaddexp(ft.ones(())), 1.0, 0.5),
        (lambda x: ft.xlogy(ft.zeros(()), x), 0.0, 0),
    ],
)
def test_gradients_at_kinks_are_pytorchs(op, at, expected):
    x = ft.tensor(at, requires_grad=True)
    op(x).backward()
    assert x.grad.item() == expected


def test_special_values_are_told_and_replaced(device):
    x = ft.tensor([1.0, math.nan, math.inf, -math.inf], device=device)
    assert x.isnan().tolist() == [False, True, False, False]
    assert x.isinf().tolist() == [False, False, True, True]
    assert x.isfinite().tolist() == [True, False, False, False]
    assert x.nan_to_num(2, 3, 4).tolist() == [1, 2, 3, 4]
    assert x.isclose(x).tolist() == [True, False, True, True]
    assert x.allclose(x + 1e-6, equal_nan=True)
    assert not x.allclose(x + 1e-4, equal_nan=True)
    assert x[2:].equal(x[2:])
    assert not x[:1].equal(x[0])
    assert_equal(x.logaddexp(x)[2:], x[2:])


def test_round_takes_decimals():
    assert_close(ft.tensor([1.2345, 1250.0]).round(decimals=2), [1.23, 1250])
    assert ft.tensor([1.2345, 1250.0]).round(decimals=-2).tolist() == [0, 1200]


def test_operators_accept_arrays_and_leave_strangers_alone():
    x = ft.ones(2)
    assert (x + np.ones(2)).tolist() == (np.ones(2) + x).tolist() == [2, 2]
    assert operator.eq(x, None) is False
    assert operator.ne(x, "text") is True
    with pytest.raises(TypeError, match="unsupported operand"):
        x + "text"


def test_out_receives_the_result():
    x, out, unsized = ft.tensor([1.0, 4.0]), ft.zeros(2), ft.empty(0)
    assert ft.sqrt(x, out=out) is out
    ft.maximum(x, out + 1, out=unsized)
    assert (out.tolist(), unsized.tolist()) == ([1, 2], [2, 4])
    values, indices = ft.zeros(()), ft.tensor(0)
    ft.max(x, 0, out=(values, indices))
    assert (values.item(), indices.item()) == (4, 1)


def test_logit_of_bytes_does_not_wrap_round():
    assert_equal(ft.tensor([0, 1, 2], dtype=ft.uint8).logit(), [-math.inf, math.inf, math.nan])


def test_round_to_decimals_rounds_bfloat16_once():
    x = ft.tensor([0.03662109375]).bfloat16()
    assert x.round(decimals=3).item() == ft.tensor(0.037).bfloat16().item()


def test_sinc_has_an_exact_gradient_near_zero():
    x = ft.linspace(0.001, 0.3, 500, requires_grad=True)
    x.sinc().sum().backward()
    wide = x.detach().double().numpy()
    assert_close(x.grad, (np.cos(np.pi * wide) - np.sinc(wide)) / wide, 2e-6)
    assert_close(ft.tensor(wide).sinc(), np.sinc(wide), 3e-16)


@np.vectorize
def inverse_erf(x):
    return math.copysign(NormalDist().inv_cdf((1 - abs(x)) / 2) / math.sqrt(2), x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_erfinv(dtype):
    x = np.linspace(-0.95, 0.95, 12, dtype=dtype)
    check_op(ft.erfinv, inverse_erf, x, order=2)
    check_op(lambda x: x.clone().erfinv_(), inverse_erf, x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_erfinv_keeps_its_digits_at_both_ends(dtype):
    eps = np.finfo(dtype).eps
    large = (1 - np.geomspace(eps / 2, 0.5, 200)).astype(dtype)
    np.testing.assert_allclose(ft.tensor(large).erfinv(), inverse_erf(large.astype(float)), 5 * eps)
    small = np.geomspace(1e-30, 1e-9, 50).astype(dtype)
    np.testing.assert_allclose(ft.tensor(small).erfinv(), small * (math.sqrt(math.pi) / 2), 2 * eps)


def test_erfinv_at_and_beyond_its_limits():
    result = ft.tensor([-2, -1, 0, 1, 2]).erfinv()
    assert result.dtype is ft.float32
    assert_equal(result, [math.nan, -math.inf, 0, math.inf, math.nan])
    with pytest.raises(TypeError, match="cannot hold"):
        ft.tensor([0]).erfinv_()


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_a_huge_argument_of_a_wave_leaves_its_neighbours_bits_alone(isa, name):
    wave, x = getattr(ft, name), (sample(300) * 40).astype(np.float32)
    mixed = np.append(x, np.float32([65537, -1e9, 3e38]))
    assert_equal(wave(ft.tensor(mixed))[:300], wave(ft.tensor(x)))
    assert_close(wave(ft.tensor(mixed)), getattr(np, name)(mixed.astype(np.float64)))


@pytest.mark.parametrize("exponent", [0, ft.zeros(2)])
def test_the_zeroth_power_has_no_curvature_at_zero(exponent):
    x = ft.tensor([0.0, 2.0], requires_grad=True)
    (slope,) = ft.autograd.grad((x**exponent + x * x).sum(), x, create_graph=True)
    assert_equal(ft.autograd.grad(slope.sum(), x)[0], [2, 2])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_cube_has_the_gradients_of_any_power(device, dtype):
    x = np.array([-2.5, -0.0, 0.3, 7], dtype)
    check_op(lambda x: x**3, lambda x: x**3, x, device=device, order=2)


@pytest.mark.parametrize(("ours", "exact"), [(ft.pow, np.power), (ft.atan2, np.arctan2)])
def test_powers_and_angles_of_special_values(isa, ours, exact):
    values = np.float32([0, 0.5, 1, 2, 3, 1e30, np.inf, np.nan])
    a, b = np.meshgrid(*[np.concatenate([values, -values])] * 2)
    with np.errstate(all="ignore"):
        expected = exact(a.astype(float), b.astype(float)).astype(np.float32)
    got = ours(ft.tensor(a), ft.tensor(b)).numpy()
    np.testing.assert_allclose(got, expected, rtol=4e-7)
    assert (np.signbit(got) == np.signbit(expected))[~np.isnan(expected)].all()
