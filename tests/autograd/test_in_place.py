import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import faltung as ft
from support import arrays, check_op, sample

# Each maps a square matrix to a square view of it, in NumPy as in faltung.
VIEWS = {
    "all": lambda x: x,
    "T": lambda x: x.T,
    "head": lambda x: x[: (len(x) + 1) // 2, : (len(x) + 1) // 2],
    "tail": lambda x: x[len(x) // 2 :, len(x) // 2 :],
    "even": lambda x: x[::2, ::2],
    "wrapped": lambda x: x[None, :, None][0, :, 0],
}
WRITES = {
    "add": operator.iadd,
    "multiply": operator.imul,
    "assign": lambda x, y: operator.setitem(x, ..., y),
    "assign_row": lambda x, y: operator.setitem(x, -1, y[0]),
    "assign_picked": lambda x, y: operator.setitem(x, ([0], [-1]), y[0, 0]),
    "clear_column": lambda x, y: operator.setitem(x, (slice(None), 0), 0),
    "scale": lambda x, y: operator.imul(x, 0.5),
}
slots = st.integers(0, 20)
steps = st.tuples(st.sampled_from([*VIEWS, *WRITES, "fresh", "forget"]), slots, slots)


def run(program, x, y):
    """Every step makes a view or a tensor, writes to one from another, or drops a name."""
    live = [x * 1, y * 1]
    for name, first, second in program:
        a, b = live[first % len(live)], live[second % len(live)]
        b = b[: len(a), : len(a)] if len(b) >= len(a) else b[:1, :1]
        if name in VIEWS:
            live.append(VIEWS[name](a))
        elif name in WRITES:
            # A product keeps its other operand, which a later step may overwrite.
            WRITES[name](a, b * 1 if name == "multiply" else b)
        elif name == "fresh":
            live.append(a - b)
        elif len(live) > 1:
            del live[first % len(live)]
        del a, b
    return live


@settings(max_examples=10 * settings().max_examples)
@given(program=st.lists(steps, min_size=3, max_size=10), data=st.data(), order=st.integers(0, 2))
def test_any_program_of_views_and_writes_has_numpys_values_and_their_gradient(
    program, data, order, device
):
    x, y = (data.draw(arrays((4, 4), np.float64, -1, 1)) for _ in range(2))
    check_op(
        lambda *xs: run(program, *xs),
        lambda *xs: run(program, *xs),
        x,
        y,
        device=device,
        order=order,
    )


def test_a_residual_block_in_place_has_the_gradient_of_the_plain_one(device):
    def block(x, w):
        out = x * w
        out += x
        out.relu_()
        out *= out
        return out

    check_op(
        block,
        lambda x, w: np.maximum(x * w + x, 0) ** 2,
        sample(3, 4),
        sample(4),
        device=device,
        order=2,
    )


def test_filling_a_constant_buffer_makes_it_differentiable(device):
    def fill(x):
        buffer = x.new_zeros(3, 2)
        early_view = buffer.t()
        for row in range(1, 3):
            buffer[row] = buffer[row - 1] + x
        return early_view

    check_op(fill, lambda x: np.outer(x, range(3)), sample(2), device=device, order=2)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.add_(1),
        lambda x: x[0].zero_(),
        lambda x: x.__setitem__([0], 1),
        lambda x: x.view(-1).relu_(),
    ],
)
def test_a_leaf_is_written_only_under_no_grad(write):
    x = ft.full((2, 2), -1.0, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf"):
        write(x)
    assert (x == -1).all()
    with ft.no_grad():
        write(x)
    assert x.is_leaf
    assert not (x == -1).all()


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.detach().add_(1),
        lambda x: x.data[0].zero_(),
        lambda x: x.detach().__setitem__([0], 1),
        lambda x: x.detach().normal_(),
    ],
)
def test_backward_refuses_a_saved_value_that_has_changed(write):
    x = ft.ones(2, requires_grad=True)
    for y, changed in [(x * x, x), (z := x.exp(), z)]:
        write(changed)
        with pytest.raises(RuntimeError, match="in place"):
            y.sum().backward()


def test_values_that_no_gradient_needs_may_change():
    x, factor = ft.ones(2, requires_grad=True), ft.full((2,), 3.0)
    y = x * factor + x
    x.detach().zero_()
    y.sum().backward()
    assert x.grad.tolist() == [4, 4]


def test_overwriting_with_random_numbers_ends_the_gradient():
    x = ft.ones(2, requires_grad=True)
    y = x * 2
    y[:1].uniform_()
    y.sum().backward()
    assert x.grad.tolist() == [0, 2]


def test_a_view_of_a_channels_last_result_never_misses_a_write():
    def channels_last():
        return ft.zeros(2, 3, 4, 5).contiguous(ft.channels_last)

    x = channels_last()
    x.view(2, -1).add_(1)
    assert (x == 1).all()

    x = channels_last()
    row = x[0]
    flat = x.view(2, -1)
    for write in (flat.zero_, row.zero_):
        with pytest.raises(ValueError, match="contiguous"):
            write()
