import math
import textwrap

import pytest

import faltung as ft


@pytest.fixture(autouse=True)
def _default_options():
    yield
    ft.set_printoptions(profile="default")


@pytest.mark.parametrize(
    ("tensor", "text"),
    [
        (ft.tensor(1.0), "tensor(1.)"),
        (ft.tensor([1.5, -2]), "tensor([ 1.5000, -2.0000])"),
        (ft.tensor([1e9, 1]), "tensor([1.0000e+09, 1.0000e+00])"),
        (ft.tensor(1e-5), "tensor(1.0000e-05)"),
        (ft.tensor([1001.5, 0.5]), "tensor([1.0015e+03, 5.0000e-01])"),
        (ft.tensor([math.nan, 1, math.inf]), "tensor([nan, 1., inf])"),
        (ft.tensor([math.nan, 1.5]), "tensor([   nan, 1.5000])"),
        (ft.tensor([0.0, -0.0]), "tensor([0., -0.])"),
        (ft.tensor([True, False]), "tensor([ True, False])"),
        (ft.tensor([1, -20]), "tensor([  1, -20])"),
        (ft.ones(1).byte(), "tensor([1], dtype=faltung.uint8)"),
        (ft.zeros(0), "tensor([])"),
        (ft.zeros(0, 3).long(), "tensor([], size=(0, 3), dtype=faltung.int64)"),
        (ft.ones(1, requires_grad=True), "tensor([1.], requires_grad=True)"),
        (ft.ones(1, requires_grad=True) * 2, "tensor([2.], grad_fn=<MulBackward0>)"),
        (ft.arange(2000), "tensor([   0,    1,    2,  ..., 1997, 1998, 1999])"),
        (ft.ones(2, 3).shape[1:], "faltung.Size([3])"),
    ],
)
def test_one_format_suits_all_elements(tensor, text):
    assert repr(tensor) == str(tensor) == text


def assert_prints(tensor, text):
    assert repr(tensor) == textwrap.dedent(text).strip()


def test_higher_dimensions_get_more_blank_lines():
    assert_prints(
        ft.arange(8).view(2, 2, 2),
        """
        tensor([[[0, 1],
                 [2, 3]],

                [[4, 5],
                 [6, 7]]])
        """,
    )


def test_long_rows_and_notes_wrap():
    assert_prints(
        ft.arange(27.0, dtype=ft.float64, requires_grad=True),
        """
        tensor([ 0.,  1.,  2.,  3.,  4.,  5.,  6.,  7.,  8.,  9., 10., 11., 12., 13.,
                14., 15., 16., 17., 18., 19., 20., 21., 22., 23., 24., 25., 26.],
               dtype=faltung.float64, requires_grad=True)
        """,
    )


def test_options_set_precision_and_how_much_is_left_out():
    ft.set_printoptions(precision=1, threshold=5, edgeitems=1)
    assert_prints(
        ft.arange(12).view(3, 4) / 2,
        """
        tensor([[0.0,  ..., 1.5],
                ...,
                [4.0,  ..., 5.5]])
        """,
    )
    ft.set_printoptions(profile="full", sci_mode=False)
    assert "..." not in repr(ft.zeros(2000))
    assert repr(ft.tensor(1e-5)) == "tensor(0.0000)"


def test_a_single_value_formats_as_a_number():
    assert (
        f"{ft.tensor(0.5, requires_grad=True):.2f} {ft.tensor(3)} {ft.tensor([3]):03}"
        == "0.50 3 003"
    )
    assert f"{ft.tensor([0.5])}" == "tensor([0.5000])"
