import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import faltung as ft
from support import LAYOUTS, arrays, assert_equal, check_op, floats, lay_out, sample

sides = st.sampled_from([3, 1, 2, 7, 16, 17, 50, 130, 0])


@pytest.mark.parametrize(
    "batches", [((), ()), ((3,), (3,)), ((3,), ()), ((), (2,)), ((2, 1), (3,)), ((0,), ())], ids=str
)
@given(m=sides, k=sides, n=sides, dtype=floats, data=st.data())
def test_matmul_broadcasts_and_matches_numpy(batches, m, k, n, dtype, data, device):
    a, b = (
        data.draw(arrays((*batches[0], m, k), dtype)),
        data.draw(arrays((*batches[1], k, n), dtype)),
    )
    check_op(ft.matmul, np.matmul, a, b, device=device)


@pytest.mark.parametrize(
    "shapes", [((5,), (5,)), ((2, 3, 5), (5,)), ((5,), (2, 5, 3)), ((3, 5), (5, 2))], ids=str
)
def test_matmul_takes_vectors_and_has_second_derivatives(shapes, device):
    a, b = (sample(*shape, seed=seed) for seed, shape in enumerate(shapes))
    check_op(lambda a, b: a @ b, np.matmul, a, b, device=device, order=2)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_instruction_set_multiplies_across_its_tiles(isa, layout, dtype):
    a, b = (lay_out(sample(*shape, dtype=dtype), layout, 3) for shape in [(45, 600), (600, 83)])
    check_op(ft.mm, np.matmul, a, b)


def test_integers_multiply_exactly():
    a = np.array([[2**40 + 1, 3], [-5, 7]])
    check_op(ft.matmul, np.matmul, a, np.array([[2**15 + 1], [1]]), order=0)


def test_named_products_match_numpy(device):
    a, b, v = sample(2, 3, 4), sample(2, 4, 3), sample(4)
    check_op(
        lambda a, b, v: (
            a.bmm(b),
            a[0].mv(v),
            v.dot(v),
            v.outer(v),
            a[0].trace(),
            ft.addmm(v[:3], a[0], b[0], beta=2, alpha=3),
            v[:3].baddbmm(a, b),
        ),
        lambda a, b, v: (
            a @ b,
            a[0] @ v,
            v @ v,
            np.outer(v, v),
            a[0].trace(),
            2 * v[:3] + 3 * a[0] @ b[0],
            v[:3] + a @ b,
        ),
        a,
        b,
        v,
        device=device,
    )


@pytest.mark.parametrize("dims", [0, 1, ([1, -1], [2, 0])], ids=str)
def test_tensordot_matches_numpy(dims, device):
    a, b = sample(2, 3, 4), sample(4, 5, 3)
    check_op(ft.tensordot, np.tensordot, a, b, dims, device=device)


def _distances(a, b, p=2):
    return np.linalg.norm(a[..., None, :] - b[..., None, :, :], p, axis=-1)


@pytest.mark.parametrize("p", [1, 2, 3])
@pytest.mark.parametrize("rows", [3, 27])
def test_cdist_matches_numpy(p, rows, device):
    a, b = sample(2, rows, 4), sample(5, 4)
    check_op(
        lambda a, b: ft.cdist(a, b, p),
        lambda a, b: _distances(a, b, p),
        a,
        b,
        device=device,
        order=2,
    )


@pytest.mark.parametrize("mode", ["use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist"])
def test_cdist_of_close_rows_far_from_zero_has_their_gradient(mode):
    x = (ft.randn(300, 20) + 1000).requires_grad_()
    wide = x.detach().double().requires_grad_()
    found, wanted = ft.cdist(x, x, compute_mode=mode), (wide[:, None] - wide).norm(2, -1)
    (found.sum() + wanted.sum()).backward()
    np.testing.assert_allclose(found.detach(), wanted.detach(), rtol=1e-6)
    np.testing.assert_allclose(x.grad, wide.grad, atol=1e-3)


def test_cdist_keeps_its_inputs_for_the_gradient():
    x, others = ft.zeros(1, 2, requires_grad=True), ft.tensor([[1.0, -1.0]])
    distance = ft.cdist(x, others, 1)
    others.neg_()
    distance.backward()
    assert_equal(x.grad, [[-1, 1]])


def test_cdist_is_zero_between_equal_rows():
    x = ft.randn(300, 20) + 1000
    assert_equal(ft.cdist(x, x).diagonal(), np.zeros(300))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bct,oc->bot", [(2, 3, 5), (4, 3)]),
        ("bchw, bdhw -> bcd", [(2, 3, 4, 2), (2, 5, 4, 2)]),
        ("ij,jk", [(2, 3), (3, 4)]),
        ("ba", [(2, 3)]),
        ("ii", [(3, 3)]),
        ("iji->ji", [(3, 2, 3)]),
        ("i,j->ij", [(2,), (3,)]),
        ("i,->", [(3,), ()]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("i...j->j...", [(2, 3, 4, 5)]),
        ("ij,ij->i", [(3, 1), (3, 4)]),
        ("bn,anm,bm->ba", [(2, 3), (4, 3, 5), (2, 5)]),
        ("ij,jk->ik", [(2, 0), (0, 3)]),
        ("aB,Bc", [(2, 3), (3, 4)]),
    ],
)
def test_einsum_matches_numpy(equation, shapes, device):
    operands = [sample(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    check_op(
        lambda *xs: ft.einsum(equation, *xs),
        lambda *xs: np.einsum(equation, *xs),
        *operands,
        device=device,
        order=2,
    )


@given(terms=st.lists(st.text("abcd", max_size=3), min_size=1, max_size=3), data=st.data())
def test_any_equation_matches_numpy(terms, data, device):
    letters = data.draw(st.permutations(sorted(set("".join(terms)))))
    equation = f"{','.join(terms)}->{''.join(letters[: data.draw(st.integers(0, 4))])}"
    operands = [
        data.draw(arrays(tuple(2 + "abcd".index(c) for c in term), np.float64)) for term in terms
    ]
    check_op(
        lambda *xs: ft.einsum(equation, xs),
        lambda *xs: np.einsum(equation, *xs),
        *operands,
        device=device,
    )


def test_cdist_that_counts_differences_has_no_gradient():
    x = ft.tensor([[1.0, 2.0], [1.0, 3.0]], requires_grad=True)
    assert not ft.cdist(x, x, 0).requires_grad
    assert_equal(ft.cdist(x, x, 0), [[0, 1], [1, 0]])


def test_the_factors_of_an_integer_product_are_truncated():
    x = ft.tensor([[1, 2], [3, 4]])
    for result in x.addmm(x, x, beta=1.5, alpha=2.5), x.baddbmm(x[None], x[None], alpha=2.5)[0]:
        assert result.dtype is ft.int64
        assert_equal(result, [[15, 22], [33, 48]])
