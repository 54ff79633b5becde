"""Under `compile`, elementwise ops in a row are one kernel, with the bits of separate ones."""

import pytest

import faltung as ft
import faltung.nn.functional as F
from support import as_tensor, assert_equal, sample

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]


def gate(x, y, scale):
    return (x * scale + 0.3).tanh() * y.sigmoid() + x


def in_place(x, y, scale):
    z = x + y
    z *= scale
    return F.silu(z, inplace=True)


def many_numbers(x, y, scale):
    for number in range(1, 12):
        x = x * (1 + 1 / number) - y
    return x * scale


def other_dtypes(x, y, scale):
    return ft.where(x + y > 0, x * 2, y).t()[1:].t() * scale[1:]


@pytest.mark.parametrize("dtype", [ft.float32, ft.bfloat16])
@pytest.mark.parametrize("function", [gate, in_place, many_numbers, other_dtypes])
def test_values_and_gradients_keep_their_bits(function, dtype):
    shapes, outcomes = [(3, 8), (3, 8), (8,)], []
    inputs = [as_tensor(sample(*shape), "cuda").to(dtype).requires_grad_() for shape in shapes]
    for form in (function, ft.compile(function)):
        output = form(*inputs)
        outcomes.append([output, *ft.autograd.grad(output, inputs, output.detach())])
    for plain, fused in zip(*outcomes, strict=True):
        assert_equal(fused.float(), plain.float())


def test_a_later_write_to_an_input_is_not_seen():
    x = ft.ones(4, device="cuda")
    y = ft.compile(lambda: x * 2 + 1)()
    x += 1
    assert y.tolist() == [3] * 4


def test_values_in_between_take_no_memory():
    x = ft.ones(1024, device="cuda")
    ft.cuda.reset_peak_memory_stats()
    before = ft.cuda.memory_allocated()
    assert ft.compile(gate)(x, x, x).data_ptr()
    assert ft.cuda.max_memory_allocated() - before == 4 * len(x)


def test_a_graph_replays_them():
    step, x = ft.cuda.graph(ft.compile(gate)), ft.zeros(8, device="cuda")
    for _ in range(5):
        assert_equal(step(x.normal_(), x, x), gate(x, x, x))
    assert step.replays == 2


def test_the_gradient_of_a_leaf_keeps_none_of_its_terms():
    x = ft.ones(1024, device="cuda", requires_grad=True)
    before = ft.cuda.memory_allocated()
    (x * 2 + x * 3).sum().backward()
    assert ft.cuda.memory_allocated() - before == x.nbytes
    assert x.grad.tolist() == [5] * 1024
