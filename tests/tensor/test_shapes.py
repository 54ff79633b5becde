import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

import faltung as ft
from support import arrays, as_tensor, assert_equal, check_op, floats, sample, shapes

SHAPE = (2, 3, 1, 4)
VIEWS = {
    "permute": (lambda x: x.permute(3, 0, -2, 1), lambda x: x.transpose(3, 0, 2, 1)),
    "transpose": (lambda x: x.transpose(0, -1), lambda x: x.swapaxes(0, -1)),
    "T": (lambda x: (x[0].T, x.mT, x[0, :, 0].t()), lambda x: (x[0].T, x.mT, x[0, :, 0].T)),
    "movedim": (lambda x: x.movedim((0, 3), (2, 0)), lambda x: np.moveaxis(x, (0, 3), (2, 0))),
    "squeeze": (
        lambda x: (x.squeeze(), x.squeeze(1), x.squeeze(dim=(1, 2))),
        lambda x: (x.squeeze(), x, x.squeeze(2)),
    ),
    "unsqueeze": (lambda x: x.unsqueeze(-2), lambda x: np.expand_dims(x, -2)),
    "unflatten": (lambda x: x.unflatten(-1, (-1, 2)), lambda x: x.reshape(2, 3, 1, 2, 2)),
    "expand": (lambda x: x.expand(2, -1, 3, 5, 4), lambda x: np.broadcast_to(x, (2, 2, 3, 5, 4))),
    "narrow": (lambda x: x.narrow(3, -3, 2), lambda x: x[..., 1:3]),
    "select": (lambda x: x.select(1, -1), lambda x: x[:, -1]),
    "split": (
        lambda x: x.split(3, -1) + x.split([1, 0, 2], 1),
        lambda x: np.split(x, [3], -1) + np.split(x, [1, 1], 1),
    ),
    "chunk": (
        lambda x: x.chunk(3, 3) + x.chunk(2, 1),
        lambda x: np.split(x, 2, 3) + np.split(x, [2], 1),
    ),
    "tensor_split": (
        lambda x: x.tensor_split(3, 3) + x.tensor_split([1, 9], 1),
        lambda x: np.array_split(x, 3, 3) + np.array_split(x, [1, 9], 1),
    ),
    "unbind": (lambda x: (*x.unbind(1), *x), lambda x: (*np.unstack(x, axis=1), *x)),
    "diagonal": (
        lambda x: (x.diagonal(), x.diagonal(1, 1, 3), x.diagonal(-2, 3, 0)),
        lambda x: (x.diagonal(), x.diagonal(1, 1, 3), x.diagonal(-2, 3, 0)),
    ),
}
COPIES = {
    "clone": (ft.clone, np.copy),
    "contiguous": (lambda x: (x.contiguous(), x.contiguous(ft.channels_last)), lambda x: (x, x)),
    "flatten": (
        lambda x: (x.flatten(1), x.flatten(0, 1), x.ravel()),
        lambda x: (x.reshape(2, 12), x.reshape(6, 1, 4), x.ravel()),
    ),
    "repeat": (lambda x: x.repeat(2, 1, 2, 3, 1), lambda x: np.tile(x, (2, 1, 2, 3, 1))),
    "tile": (lambda x: x.tile((0, 2)), lambda x: np.tile(x, (0, 2))),
    "repeat_interleave": (
        lambda x: (x.repeat_interleave(2, 1), x.repeat_interleave(3)),
        lambda x: (x.repeat(2, 1), x.repeat(3)),
    ),
    "repeat_each": (
        lambda x: x.repeat_interleave(ft.tensor([2, 0, 1], device=x.device), 1),
        lambda x: x.repeat([2, 0, 1], 1),
    ),
    "flip": (
        lambda x: (x.flip(1, 3), x.fliplr(), x.flipud()),
        lambda x: (np.flip(x, (1, 3)), np.fliplr(x), np.flipud(x)),
    ),
    "rot90": (
        lambda x: [x.rot90(k, (3, 1)) for k in range(-1, 4)],
        lambda x: [np.rot90(x, k, (3, 1)) for k in range(-1, 4)],
    ),
    "roll": (
        lambda x: (x.roll((1, -6), (1, 3)), x.roll(5)),
        lambda x: (np.roll(x, (1, -6), (1, 3)), np.roll(x, 5)),
    ),
    "diff": (
        lambda x: (x.diff(2), x.diff(dim=1, prepend=x)),
        lambda x: (np.diff(x, 2), np.diff(x, axis=1, prepend=x)),
    ),
    "triangles": (
        lambda x: (x[:, :, 0].tril(), x[:, :, 0].clone().triu_(1)),
        lambda x: (np.tril(x[:, :, 0]), np.triu(x[:, :, 0], 1)),
    ),
    "diag": (
        lambda x: (x[0, :, 0].diag(1), x[0, 0, 0].diag(-1)),
        lambda x: (np.diag(x[0, :, 0], 1), np.diag(x[0, 0, 0], -1)),
    ),
    "diag_embed": (
        lambda x: x.diag_embed(dim1=0, dim2=2),
        lambda x: np.moveaxis(x[..., None] * np.eye(4), (3, 4), (0, 2)),
    ),
    "fill_diagonal": (
        lambda x: x[0, :, 0].clone().fill_diagonal_(5),
        lambda x: np.where(np.eye(3, 4), 5, x[0, :, 0]),
    ),
    "stacks": (
        lambda x: (ft.hstack([x, x]), ft.vstack([x[0, 0, 0]] * 2)),
        lambda x: (np.hstack([x, x]), np.vstack([x[0, 0, 0]] * 2)),
    ),
    "meshgrid": (
        lambda x: ft.meshgrid(x[0, :, 0, 0], x[1, 0, 0], indexing="xy"),
        lambda x: np.meshgrid(x[0, :, 0, 0], x[1, 0, 0]),
    ),
    "broadcast": (
        lambda x: ft.broadcast_tensors(x, x[0, :, 0]),
        lambda x: np.broadcast_arrays(x, x[0, :, 0]),
    ),
}


@pytest.mark.parametrize("name", VIEWS | COPIES)
@given(x=arrays(SHAPE))
def test_rearrangements_and_two_derivatives_match_numpy(name, x, device):
    check_op(*(VIEWS | COPIES)[name], x, device=device, order=2)


@pytest.mark.parametrize("name", VIEWS)
def test_views_see_later_writes(name, device):
    (op, reference), x = VIEWS[name], ft.zeros(SHAPE, device=device)
    views, values = op(x), sample(*SHAPE)
    x.copy_(as_tensor(values))
    check_op(lambda _: views, reference, values, order=0)


@pytest.mark.parametrize(
    "op",
    [
        ft.clone,
        lambda x: x.repeat(1, 1),
        lambda x: x.flip(()),
        lambda x: x.roll(0),
        lambda x: ft.cat([x]),
        lambda x: x.repeat_interleave(1, 0),
        lambda x: x.to(copy=True),
        lambda x: x.cumprod(0),
    ],
)
def test_copies_never_share_memory_even_when_nothing_moves(op):
    x = ft.ones(1, 3)
    op(x).zero_()
    assert x.tolist() == [[1, 1, 1]]


@given(x=arrays(), data=st.data())
def test_reshape_and_view_work_on_any_layout(x, data, device):
    shape = data.draw(st.permutations([*x.shape, 1]))
    check_op(
        lambda x: (x.reshape(shape), x.view(*shape)),
        lambda x: [x.reshape(shape)] * 2,
        x,
        device=device,
    )


@given(x=arrays(shapes(1)), data=st.data())
def test_cat_and_stack_match_numpy(x, data, device):
    axis = data.draw(st.integers(-x.ndim, x.ndim - 1))
    y = data.draw(arrays(x.shape, x.dtype.type))
    check_op(
        lambda x, y: (ft.cat([x, y, x], axis), ft.stack((x, y), axis=axis)),
        lambda x, y: (np.concatenate([x, y, x], axis), np.stack((x, y), axis)),
        x,
        y,
        device=device,
    )


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.int64])
@pytest.mark.parametrize("shape", [(2, 40_003), (7, 5003, 3), (3, 2, 20_001), (301, 67, 5)])
def test_flips_whose_rows_straddle_the_tasks(shape, dtype, device):
    x = sample(*shape, dtype=dtype, high=99)
    for axis in range(len(shape)):
        assert_equal(as_tensor(x, device).flip(axis), np.flip(x, axis))


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
@pytest.mark.parametrize("plane", [(2, 3), (4, 16), (17, 5), (3, 85)])
def test_copies_of_many_small_planes(plane, dtype):
    x = sample(3, 701, *plane, dtype=dtype, high=99)
    for view in [lambda a: a.swapaxes(2, 3), lambda a: a[:, ::2, 1:, 1:], lambda a: a[..., ::2]]:
        assert_equal(view(as_tensor(x)).contiguous(), view(x))
        assert_equal(view(as_tensor(x)).to(ft.int32), view(x).astype(np.int32))


def test_cat_promotes_and_grows_from_an_empty_vector():
    assert ft.cat([ft.tensor([1]), ft.tensor([0.5])]).tolist() == [1, 0.5]
    grown = ft.cat([ft.tensor([]), ft.ones(2, 3, dtype=ft.int64)], 1)
    assert (grown.shape, grown.dtype) == ((2, 3), ft.float32)


@given(x=arrays(shapes(1, 3, min_side=1, large=False)), data=st.data())
def test_unfold_matches_sliding_windows(x, data, device):
    axis = data.draw(st.integers(0, x.ndim - 1))
    size, step = data.draw(st.integers(1, x.shape[axis])), data.draw(st.integers(1, 4))

    def reference(x):
        return sliding_window_view(x, size, axis)[
            (slice(None),) * axis + (slice(None, None, step),)
        ]

    check_op(lambda x: x.unfold(axis, size, step), reference, x, device=device, order=2)


def test_as_strided_adds_up_the_gradient_of_overlaps(device):
    check_op(
        lambda x: x.as_strided((3, 3), (1, 1), 1),
        lambda x: sliding_window_view(x[1:], 3),
        sample(6),
        device=device,
    )


@given(x=arrays(dtype=floats | st.sampled_from([np.uint8, np.int64, np.bool_]), low=0, high=200))
def test_conversions_match_numpy(x, device):
    t = as_tensor(x, device)
    for converted in (t.float(), t.double(), t.long(), t.int(), t.byte(), t.bool()):
        assert_equal(converted, x.astype(converted.dtype.name))


def test_conversions_that_change_nothing_return_the_tensor_itself():
    x = ft.ones(2, 3)
    for same in (x.float(), x.cpu(), x.to("cpu"), x.to(x), x.contiguous(), x.type(ft.float32), +x):
        assert same is x


def test_to_takes_all_of_pytorchs_forms():
    x = ft.ones(1, 2, 3, 4)
    for result in (
        x.to(ft.float64),
        x.to("cpu", ft.float64, True),
        x.to(device=ft.device("cpu"), dtype=float, non_blocking=True),
        x.to(x.double()),
        x.type_as(x.double()),
        x.type(ft.DoubleTensor),
        x.type("torch.DoubleTensor"),
    ):
        assert result.dtype == ft.float64
    assert x.to(memory_format=ft.channels_last).stride() == (24, 1, 8, 2)


def test_shapes_change_in_place_without_history():
    x = ft.zeros(2, 3)
    assert x.unsqueeze_(0).transpose_(0, 2).squeeze_().t_() is x
    assert x.shape == (2, 3)


def test_a_tensor_describes_its_shape():
    x = ft.zeros(2, 3, 4)[:, 1:]
    assert x.shape == x.size() == (2, 2, 4)
    assert (x.size(-1), x.stride(), x.stride(0), x.storage_offset()) == (4, (12, 4, 1), 12, 4)
    assert (x.dim(), len(x), ft.numel(x), x.element_size(), x.nbytes) == (3, 2, 16, 4, 64)
    assert (x.shape[1:] + (2,)).numel() == 16  # noqa: RUF005
    assert not x.is_contiguous()


def test_one_element_acts_as_a_number():
    x = ft.tensor([[2]])
    assert (int(x), float(x), bool(x), "abc"[x], list(range(x))) == (2, 2.0, True, "c", [0, 1])
    assert ft.zeros(x, np.int64(3)).view(x, -1).shape == (2, 3)
    assert 2 in x
    assert reversed(ft.arange(3)).tolist() == [2, 1, 0]
    assert len({x, x, x.clone()}) == 2


def test_tensor_split_takes_its_cuts_from_a_tensor():
    assert [len(part) for part in ft.arange(7).tensor_split(ft.tensor([1, 5]))] == [1, 4, 2]
    assert [len(part) for part in ft.arange(7).tensor_split(ft.tensor(2))] == [4, 3]


def test_cartesian_prod():
    def reference(*vectors):
        return np.array(list(itertools.product(*vectors)))

    check_op(ft.cartesian_prod, reference, sample(2), sample(3, seed=1), sample(2, seed=2))
    assert ft.cartesian_prod(ft.ones(3)).shape == (3,)
    assert ft.cartesian_prod(ft.ones(3), ft.ones(0)).shape == (0, 2)
    with pytest.raises(TypeError, match="one dtype"):
        ft.cartesian_prod(ft.ones(3), ft.arange(3))


@pytest.mark.parametrize("r", [1, 3, 5])
@pytest.mark.parametrize("repeats", [False, True])
def test_combinations(r, repeats):
    choose = itertools.combinations_with_replacement if repeats else itertools.combinations
    check_op(
        lambda x: ft.combinations(x, r, repeats),
        lambda x: np.array(list(choose(x, r))).reshape(-1, r),
        sample(4),
    )


def test_too_many_combinations_are_refused_at_once():
    with pytest.raises(MemoryError, match="combinations"):
        ft.combinations(ft.ones(1000), 20)


@pytest.mark.parametrize(
    "name",
    ["float", "double", "half", "bfloat16", "long", "int", "short", "char", "byte", "bool", "cpu"],
)
def test_shorthand_conversions_take_a_memory_format(name):
    x = ft.arange(24.0).reshape(1, 2, 3, 4)
    plain, last = getattr(x, name)(), getattr(x, name)(memory_format=ft.channels_last)
    assert (last.dtype, last.stride()[1:], last.tolist()) == (
        plain.dtype,
        (1, 8, 2),
        plain.tolist(),
    )
    assert getattr(last, name)(memory_format=ft.preserve_format) is last
    assert getattr(last, name)(memory_format=ft.contiguous_format).is_contiguous()
