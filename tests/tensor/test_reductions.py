import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import faltung as ft
from support import arrays, as_tensor, assert_close, assert_equal, check_op, lay_out, sample, shapes


def p_norm(p):
    return lambda x, **how: np.sum(np.abs(x) ** p, **how) ** (1 / p)


def log_sum_exp(x, **how):
    return np.log(np.sum(np.exp(x), **how))


# Each takes `axis` and `keepdims` in both libraries.
REDUCTIONS = {
    "sum": (ft.sum, np.sum),
    "mean": (ft.mean, np.mean),
    "nansum": (ft.nansum, np.nansum),
    "nanmean": (ft.nanmean, np.nanmean),
    "amax": (ft.amax, np.max),
    "amin": (ft.amin, np.min),
    "var": (lambda x, **how: x.var(unbiased=False, **how), np.var),
    "std": (lambda x, **how: x.std(correction=0, **how), np.std),
    "logsumexp": (ft.logsumexp, log_sum_exp),
    "norm": (ft.norm, p_norm(2)),
    "norm_1": (lambda x, **how: x.norm(1, **how), p_norm(1)),
    "norm_3": (lambda x, **how: ft.linalg.vector_norm(x, 3, **how), p_norm(3)),
    "norm_inf": (lambda x, **how: x.norm(math.inf, **how), lambda x, **how: np.abs(x).max(**how)),
}


@st.composite
def with_axes(draw, arrays):
    x = draw(arrays)
    axes = draw(st.sets(st.integers(0, x.ndim - 1), min_size=1)) if x.ndim else ()
    signed = tuple(axis - x.ndim * draw(st.booleans()) for axis in axes)
    return x, {
        "axis": draw(st.sampled_from([signed or None, None])),
        "keepdims": draw(st.booleans()),
    }


@st.composite
def with_axis(draw, min_side=1, large=True, **options):
    x = draw(arrays(shapes(1, min_side=min_side, large=large), **options))
    return x, draw(st.integers(-x.ndim, x.ndim - 1))


UNTIED = ("contiguous", "channels_last", "permuted", "sliced", "offset")


@pytest.mark.parametrize("name", REDUCTIONS)
@given(case=with_axes(arrays(shapes(min_side=1))))
def test_reductions_match_numpy(name, case, device):
    (op, reference), (x, how) = REDUCTIONS[name], case
    order = 2 if x.size < 1000 and name != "std" else 1
    if name == "std" and 0 in x.strides:
        order = 0  # Equal elements are a kink that rounding hides.
    if name in ("amax", "amin", "norm_inf") and 0 in x.strides:
        order = 1  # The gradient jumps at a tie, so it has no derivative there.
    check_op(lambda x: op(x, **how), lambda x: reference(x, **how), x, device=device, order=order)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "sliced"])
@pytest.mark.parametrize("axis", [None, 0, 1, 2, (0, 2)])
def test_every_instruction_set_reduces_along_any_axes(isa, layout, axis):
    x = lay_out(sample(3, 37, 70), layout)
    for name in ("sum", "amax", "amin", "var", "norm"):
        op, reference = REDUCTIONS[name]
        check_op(lambda x, f=op: f(x, axis=axis), lambda x, f=reference: f(x, axis=axis), x)


@given(case=with_axes(arrays(shapes(large=False), low=0.5, high=1.5)))
def test_prod_matches_numpy(case, device):
    x, how = case
    check_op(lambda x: x.prod(**how), lambda x: x.prod(**how), x, device=device)


def test_products_have_gradients_at_zeros(device):
    x = np.array([[2.0, 0, 3], [0, 0, 5], [1, 2, 3]])
    check_op(
        lambda x: (x.prod(1), x.cumprod(1)), lambda x: (x.prod(1), x.cumprod(1)), x, device=device
    )


@given(
    case=with_axes(arrays(dtype=st.sampled_from([np.bool_, np.uint8, np.int64]), low=-1, high=200))
)
def test_integers_and_bools_reduce_exactly(case, device):
    x, how = case

    def reductions(x):
        return x.sum(**how), x.any(**how), x.all(**how), *([x.prod(**how)] if x.ndim < 2 else [])

    check_op(reductions, lambda x: reductions(x.astype(np.int64)), x, device=device, order=0)
    assert_equal(as_tensor(x, device).count_nonzero(how["axis"]), np.count_nonzero(x, how["axis"]))


def test_long_float32_sums_keep_their_digits(device):
    x = ft.full((3_000_000,), 0.1, device=device)
    assert x.sum().item() == pytest.approx(300_000, rel=1e-6)
    assert_close(x.view(-1, 3).mean(0), [0.1] * 3, tolerance=1e-7)
    assert x.cumsum(0)[-1].item() == pytest.approx(300_000, rel=1e-6)


def test_variance_survives_a_large_mean_and_is_unbiased_by_default(device):
    x = ft.arange(20000.0, 20004.0, device=device)
    assert x.var().item() == pytest.approx(5 / 3)
    assert x.var(False).item() == pytest.approx(5 / 4)
    assert_close(ft.stack(ft.std_mean(x, 0)), [math.sqrt(5 / 3), 20001.5], tolerance=1e-9)
    assert math.isnan(x[:1].var().item())


@pytest.mark.parametrize("op", [ft.std, ft.norm, lambda x: x.norm(3), lambda x: x.norm(0.5)])
def test_roots_have_a_zero_gradient_at_zero(op):
    x = ft.zeros(3, requires_grad=True)
    op(x).backward()
    assert x.grad.tolist() == [0, 0, 0]


def test_reductions_of_nothing_give_their_neutral_element(device):
    x = ft.zeros(2, 0, device=device)
    assert (x.sum().item(), x.prod().item(), x.norm().item()) == (0, 1, 0)
    assert (x.any().item(), x.all().item()) == (False, True)
    assert_equal(x.mean(1), [math.nan] * 2)
    assert_equal(x.logsumexp(1), [-math.inf] * 2)
    assert x.amax(0).shape == x.max(0).values.shape == (0,)


def test_logsumexp_and_softmax_take_huge_and_infinite_values(device):
    x = ft.tensor([[1000, 1000], [-math.inf, 0], [-math.inf, -math.inf]], device=device)
    assert_close(x.logsumexp(1), [1000 + math.log(2), 0, -math.inf], tolerance=1e-7)
    assert_equal(x[:2].softmax(1), [[0.5, 0.5], [0, 1]])


def test_dtype_converts_before_reducing():
    x = ft.tensor([200, 100], dtype=ft.uint8)
    assert (x.sum().item(), x.sum(dtype=ft.uint8).item(), x.mean(dtype=float).item()) == (
        300,
        44,
        150,
    )


@given(case=with_axis())
def test_softmax_matches_numpy(case, device):
    x, axis = case

    def reference(x):
        logs = x - log_sum_exp(x, axis=axis, keepdims=True)
        return np.exp(logs), logs

    order = 2 if x.size < 1000 else 1
    check_op(
        lambda x: (x.softmax(axis), x.log_softmax(axis)), reference, x, device=device, order=order
    )


@given(case=with_axis(min_side=0, large=False, low=0.5, high=1.5))
def test_scans_match_numpy(case, device):
    x, axis = case

    def scans(x):
        return x.cumsum(axis), x.cumprod(axis)

    check_op(scans, scans, x, device=device, order=2)


@given(case=with_axis(layouts=UNTIED), keep=st.booleans())
def test_extremes_along_a_dimension_come_with_their_indices(case, keep, device):
    x, axis = case
    how = {"axis": axis, "keepdims": keep}
    check_op(
        lambda x: (*x.max(**how), *x.min(**how), x.argmax(**how), x.argmin(), x.max(), x.min()),
        lambda x: (
            x.max(**how),
            x.argmax(**how),
            x.min(**how),
            x.argmin(**how),
            x.argmax(**how),
            x.argmin(),
            x.max(),
            x.min(),
        ),
        x,
        device=device,
    )


def test_ties_go_to_the_first_index_or_share_the_gradient(device):
    x = ft.tensor([1.0, 3, 3], device=device, requires_grad=True)
    assert ft.autograd.grad(x.max(0).values, x)[0].tolist() == [0, 1, 0]
    assert ft.autograd.grad(x.max(), x)[0].tolist() == [0, 0.5, 0.5]


@pytest.mark.parametrize("position", [0, 17, 99])
def test_nan_wins_every_extreme(position, isa):
    x = ft.arange(100.0)
    x[position] = math.nan
    assert all(math.isnan(value) for value in (x.max(), x.min(), x.median(), x.quantile(0.1)))
    assert x.argmax() == x.argmin() == x.argsort()[-1] == x.topk(1).indices == position


@given(case=with_axis(layouts=UNTIED, large=False), descending=st.booleans(), data=st.data())
def test_sorting_and_ranks_match_numpy(case, descending, data, device):
    x, axis = case
    k = data.draw(st.integers(1, x.shape[axis]))

    def ops(x):
        return (
            *x.sort(axis, descending),
            *x.topk(k, axis, descending),
            x.kthvalue(k, axis).values,
            x.median(axis).values,
            x.median(),
        )

    def reference(x):
        order = np.argsort(-x if descending else x, axis, stable=True)
        values, rising = np.take_along_axis(x, order, axis), np.sort(x, axis)
        top = values.take(range(k), axis), order.take(range(k), axis)
        medians = rising.take((x.shape[axis] - 1) // 2, axis), np.sort(x, None)[(x.size - 1) // 2]
        return values, order, *top, rising.take(k - 1, axis), *medians

    check_op(ops, reference, x, device=device)


@given(case=with_axis(dtype=np.int64, min_side=0))
def test_sorting_keeps_the_order_of_ties(case, device):
    x, axis = case
    assert_equal(as_tensor(x, device).argsort(axis), x.argsort(axis, stable=True))
    assert_equal(
        as_tensor(x, device).argsort(axis, descending=True), (-x).argsort(axis, stable=True)
    )


@given(
    case=with_axis(layouts=UNTIED, large=False),
    q=st.sampled_from([0, 0.3, 1, [0.1, 0.85]]),
    method=st.sampled_from(["linear", "lower", "higher", "midpoint", "nearest"]),
    whole=st.booleans(),
    keep=st.booleans(),
)
def test_quantiles_match_numpy(case, q, method, whole, keep, device):
    x, axis = case[0], None if case[1] == 0 and whole else case[1]
    check_op(
        lambda x: x.quantile(q, axis, keep, interpolation=method),
        lambda x: np.quantile(x, q, axis, method=method, keepdims=keep),
        x,
        device=device,
    )


@given(x=arrays(shapes(large=False), np.int64, 0, 9), edges=st.lists(st.integers(0, 9)))
def test_searching_and_counting_match_numpy(x, edges, device):
    edges = np.array(sorted(edges), np.int64)
    check_op(
        lambda x, edges: (
            ft.bucketize(x, edges),
            ft.searchsorted(edges, x, side="right"),
            x.flatten().bincount(minlength=3),
            *x.unique(return_inverse=True, return_counts=True),
        ),
        lambda x, edges: (
            edges.searchsorted(x),
            edges.searchsorted(x, "right"),
            np.bincount(x.ravel(), minlength=3),
            *np.unique(x, return_inverse=True, return_counts=True),
        ),
        x,
        edges,
        device=device,
    )


def test_histograms_and_membership_match_numpy(device):
    x, known = np.float32([[0, 1, 2.5], [4, 4, -1]]), np.float32([4, np.nan, 0])
    check_op(
        lambda x, known: (
            x.histc(5),
            x.histc(2, 0, 3),
            ft.isin(x, known),
            ft.isin(x, known[:0], invert=True),
        ),
        lambda x, known: (
            np.histogram(x, 5)[0],
            np.histogram(x, 2, (0, 3))[0],
            np.isin(x, known),
            np.isin(x, [], invert=True),
        ),
        x,
        known,
        device=device,
        order=0,
    )


def test_bincount_sums_weights(device):
    index = np.array([2, 0, 2])
    check_op(ft.bincount, np.bincount, index, sample(3), device=device)


def test_renorm_scales_only_the_long_slices(device):
    def reference(x):
        norms = np.sqrt((x * x).sum((0, 2), keepdims=True))
        return x * np.where(norms > 1, 1 / (norms + 1e-7), 1)

    x = sample(2, 4, 3) * np.float32([[0.1], [1], [0], [3]])
    check_op(lambda x: x.renorm(2, 1, 1), reference, x, device=device)
    check_op(lambda x: x.clone().renorm_(2, -2, 1), reference, x, device=device)


def test_numpy_reductions_accept_a_tensor():
    assert np.mean(ft.tensor([1.0, 2.0])) == 1.5


def test_a_zero_leaves_a_norm_of_negative_order_without_a_gradient():
    x = ft.tensor([[0.0, 2.0], [1.0, 1.0]], requires_grad=True)
    norms = x.norm(-1, 1)
    norms.sum().backward()
    assert_close(norms, [0, 0.5])
    assert_close(x.grad, [[0, 0], [0.25, 0.25]])


def test_searchsorted_with_a_sorter():
    edges, values = sample(9), sample(5, seed=1)
    found = ft.searchsorted(ft.tensor(edges), ft.tensor(values), sorter=ft.tensor(edges.argsort()))
    assert_equal(found, np.searchsorted(edges, values, sorter=edges.argsort()))
    with pytest.raises(ValueError, match="sorter"):
        ft.searchsorted(ft.tensor(edges), 0.0, sorter=ft.arange(3))
    assert ft.bucketize(0.0, ft.arange(3), out_int32=True).dtype is ft.int32
