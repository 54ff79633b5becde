import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import faltung as ft
from support import arrays, as_tensor, assert_equal, check_op, sample, shapes

SMALL = shapes(1, min_side=1, large=False)


def forwards(key):
    items = key if isinstance(key, tuple) else (key,)
    return all(not isinstance(item, slice) or (item.step or 1) > 0 for item in items)


@st.composite
def advanced_keys(draw, shape):
    """Keys of slices, Nones and arrays. They hold no integers, which NumPy counts as arrays."""
    key, axis, count = [], 0, draw(st.integers(0, 4))
    while axis < len(shape) and (not key or draw(st.integers(0, 4))):
        kind = draw(st.sampled_from(["index", "index", "mask", "slice", "new"]))
        seed, size = draw(st.integers(0, 99)), shape[axis]
        if kind == "index":
            own = draw(st.sampled_from([(count,), (1,), (2, count), (2, 1)]))
            key.append(sample(*own, dtype=np.int64, low=-size, high=size - 1, seed=seed))
        elif kind == "mask":
            sizes = shape[axis : axis + draw(st.integers(1, 2))]
            ranks = np.random.default_rng(seed).permutation(np.prod(sizes)).reshape(sizes)
            key.append(ranks < (count if count <= ranks.size else 1))
            axis += len(sizes) - 1
        else:
            key.append(slice(draw(st.integers(0, 1)), None) if kind == "slice" else None)
        axis += kind != "new"
    return tuple(key)


def keys(shape):
    return basic_indices(shape, allow_newaxis=True).filter(forwards) | advanced_keys(shape)


def with_tensors(key, device):
    if not isinstance(key, tuple):
        return key
    return tuple(as_tensor(item, device) if isinstance(item, np.ndarray) else item for item in key)


def assigned(x, key, value):
    result = x.clone() if isinstance(x, ft.Tensor) else x.copy()
    result[key] = value
    return result


@pytest.mark.parametrize("batch", range(4))
@given(x=arrays(SMALL), data=st.data())
def test_reading_matches_numpy(batch, x, data, device):
    key = data.draw(keys(x.shape), f"key {batch}")
    check_op(lambda x: x[with_tensors(key, device)], lambda x: x[key], x, device=device, order=2)


@pytest.mark.parametrize("order", [0, 2])
@pytest.mark.parametrize("dropped_dims", [0, 1, 9])
@given(x=arrays(SMALL), data=st.data())
def test_assignment_matches_numpy(order, dropped_dims, x, data, device):
    key = data.draw(keys(x.shape))
    value = data.draw(arrays(x[key].shape[dropped_dims:], x.dtype.type))
    check_op(
        lambda x, value: assigned(x, with_tensors(key, device), value),
        lambda x, value: assigned(x, key, value),
        x,
        value,
        device=device,
        order=order,
    )


@given(x=arrays(shapes(1)))
def test_masks_read_and_write_large_tensors(x, device):
    mask = sample(*x.shape, dtype=np.bool_)
    check_op(
        lambda x, m: (
            x[m],
            x.masked_select(m),
            assigned(x, m, 7),
            x.masked_fill(m, 7),
            m.nonzero(),
            *ft.where(m),
        ),
        lambda x, m: (
            x[m],
            x[m],
            assigned(x, m, 7),
            np.where(m, 7, x),
            np.argwhere(m),
            *np.where(m),
        ),
        x,
        mask,
        device=device,
    )


@pytest.mark.parametrize(
    "key",
    [
        [1, 0],
        [],
        [True, False],
        np.array([1, 0], np.int32),
        np.int64(1),
        range(2),
        True,
        False,
        (..., [0, -1]),
        (slice(None), (0, 2)),
        slice(np.int64(1), 99),
        slice(0, None, 10**30),
    ],
    ids=str,
)
def test_lists_arrays_and_bools_index_as_in_numpy(key):
    x = sample(2, 3, 4)
    assert_equal(as_tensor(x)[key], x[key])


def test_integers_apply_before_tensors_as_in_pytorch():
    x = sample(2, 3, 4)
    assert_equal(as_tensor(x)[1, :, [0, 2]], x[1][:, [0, 2]])
    assert_equal(as_tensor(x)[ft.tensor(1), :, [0, 2]], x[1][:, [0, 2]])


def test_a_list_of_slices_is_read_as_a_tuple():
    assert ft.zeros(2, 3)[[slice(None), 0]].shape == (2,)


def test_a_tensor_on_the_host_indexes_any_device(device):
    assert ft.arange(5, device=device)[ft.tensor([4, -5])].tolist() == [4, 0]


def test_assignment_converts_its_value():
    x = ft.zeros(4, 2, dtype=ft.int64)
    x[0], x[1], x[[2]], x[[3]] = 1.9, np.array([2.5, 3]), ft.tensor([[[4.0, 5]]]), [6, 7]
    assert x.tolist() == [[1, 1], [2, 3], [4, 5], [6, 7]]


def test_augmented_assignment_reaches_the_tensor():
    x = ft.zeros(2, 3)
    x[0] += 1
    x[:, [0, 2]] += 2
    x[x > 2] *= 10
    assert x.tolist() == [[30, 1, 30], [2, 0, 2]]


def test_assignment_from_an_overlapping_source_reads_first(device):
    x, y = ft.arange(50_000, device=device), ft.arange(4, device=device)
    x[1:] = x[:-1]
    y[[3, 2, 1, 0]] = y
    assert_equal(x[1:], np.arange(49_999))
    assert y.tolist() == [3, 2, 1, 0]


def test_a_bad_index_leaves_the_tensor_as_it_was():
    x = ft.zeros(3)
    with pytest.raises(IndexError, match="index 3 is out of range"):
        x[[0, 3]] = 1
    assert x.tolist() == [0, 0, 0]


def test_index_put_accumulates_repeats(device):
    x, rows = ft.zeros(2, 2, device=device), ft.tensor([0, 0, 1], device=device)
    x.index_put_((rows, rows), ft.ones(3, device=device), accumulate=True)
    assert x.tolist() == [[2, 0], [0, 1]]


@st.composite
def with_index(draw):
    x = draw(arrays(shapes(1, min_side=1)))
    axis = draw(st.integers(0, x.ndim - 1))
    shape = (*x.shape[:axis], draw(st.integers(0, 5)), *x.shape[axis + 1 :])
    index = draw(arrays(shape, np.int64, 0, x.shape[axis] - 1))
    return x, axis, index, draw(arrays(shape, x.dtype.type))


def added_at(x, key, values):
    result = x.copy()
    np.add.at(result, key, values)
    return result


@given(case=with_index())
def test_gather_and_scatter_match_numpy(case, device):
    x, axis, index, source = case
    key = list(np.indices(index.shape, sparse=True))
    key[axis] = index
    key = tuple(key)
    check_op(
        lambda x, i, s: (
            x.gather(axis, i),
            x.take_along_dim(i, axis),
            x.scatter(axis, i, s),
            x.clone().scatter_(axis, i, value=2),
            x.scatter_add(axis, i, s),
        ),
        lambda x, i, s: (
            x[key],
            x[key],
            assigned(x, key, s),
            assigned(x, key, 2),
            added_at(x, key, s),
        ),
        x,
        index,
        source,
        device=device,
        order=2 if x.size < 1000 else 1,
    )


@given(case=with_index())
def test_ops_on_indexed_slices_match_numpy(case, device):
    x, axis, _, source = case
    index = sample(source.shape[axis], dtype=np.int64, low=0, high=x.shape[axis] - 1)
    key = (slice(None),) * axis + (index,)
    check_op(
        lambda x, i, s: (
            x.index_select(axis, i),
            x.take(i),
            x.clone().index_add_(axis, i, s, alpha=2),
            x.index_copy(axis, i, s),
            x.index_fill(axis, i, 5),
        ),
        lambda x, i, s: (
            x[key],
            x.take(i),
            added_at(x, key, 2 * s),
            assigned(x, key, s),
            assigned(x, key, 5),
        ),
        x,
        index,
        source,
        device=device,
    )


def test_masked_fill_keeps_the_dtype():
    mask = ft.tensor([True, False])
    assert ft.tensor([1, 2]).masked_fill(mask, 0.5).tolist() == [0, 2]
    assert mask.masked_fill(mask, 0).dtype == ft.bool
    assert ft.ones(2).masked_fill_(mask, ft.tensor(-ft.inf).double()).tolist() == [-ft.inf, 1]


@pytest.mark.parametrize(
    "write",
    [
        lambda x, index: x.index_add_(0, index, ft.ones(2, 3)),
        lambda x, index: x.index_copy_(0, index, ft.ones(2, 3)),
        lambda x, index: x.index_fill_(0, index, 1),
        lambda x, index: x.scatter_(0, index[:, None].expand(2, 3), 1),
        lambda x, index: x.scatter_add_(0, index[:, None].repeat(1, 3), ft.ones(2, 3)),
    ],
)
def test_a_write_by_index_is_whole_or_does_not_happen(write):
    x = ft.zeros(4, 3)
    with pytest.raises(IndexError):
        write(x, ft.tensor([1, 4]))
    assert not x.any()
    assert write(x, ft.tensor([1, 3])) is x
    assert_equal(x.sum(1), [0, 3, 0, 3])
