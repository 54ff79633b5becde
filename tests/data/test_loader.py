"""Data sets, samplers and loading within one process."""

from collections import OrderedDict, UserDict, UserList, defaultdict, deque, namedtuple
from collections.abc import MutableMapping
from functools import partial
from types import MappingProxyType

import numpy as np
import pytest

import faltung as ft
from faltung import data
from faltung.data import DataLoader, TensorDataset
from support import assert_equal, run_python


def numbers(count=10):
    return TensorDataset(ft.arange(count * 2.0).reshape(count, 2), ft.arange(count))


def labels(loader):
    return [batch[1].tolist() for batch in loader]


def test_batches_come_in_order():
    loader = DataLoader(numbers(), 4)
    assert labels(loader) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert len(loader) == len(iter(loader)) == 3
    assert len(DataLoader(numbers(), 4, drop_last=True)) == 2
    assert labels(DataLoader(numbers(), 6, drop_last=True)) == [[0, 1, 2, 3, 4, 5]]
    assert labels(DataLoader(numbers(3), None)) == [0, 1, 2]
    assert labels(DataLoader(numbers(), batch_sampler=[[3], [-1, 0]])) == [[3], [9, 0]]
    assert labels(DataLoader(numbers(0), 4)) == []


def test_shuffling_differs_by_epoch_and_repeats_by_seed():
    def two_epochs(seed):
        loader = DataLoader(
            numbers(50), 50, shuffle=True, generator=ft.Generator().manual_seed(seed)
        )
        return labels(loader) + labels(loader)

    first, second = two_epochs(1)
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second
    assert two_epochs(1) == [first, second] != two_epochs(2)


def test_gathered_batches_equal_collated_ones_and_are_copies():
    base = numbers()
    subset = data.Subset(data.Subset(base, ft.tensor([9, 7, 5, 3])), np.array([3, 0, 1]))
    for dataset in subset, data.Subset(base, [3, 9, 7]), list(subset):
        [(x, y)] = DataLoader(dataset, 3)
        assert_equal(x, [[6, 7], [18, 19], [14, 15]])
        assert_equal(y, [3, 9, 7])
        x.zero_()
    assert_equal(base.tensors[0], numbers().tensors[0])


def test_a_subclass_that_transforms_its_samples_is_heeded():
    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return [2 * field for field in super().__getitem__(index)]

    assert labels(DataLoader(data.Subset(Doubled(*numbers().tensors), [1, 2]), 2)) == [[2, 4]]


def test_collation_follows_the_structure_of_a_sample():
    Point = namedtuple("Point", "x y")
    sample = {"image": np.ones((2, 3), np.float32)[::-1], "at": Point(1, 0.5), "tags": ("é", True)}
    batch = data.default_collate([sample, sample])
    assert (batch["image"].shape, batch["image"].dtype) == ((2, 2, 3), ft.float32)
    assert (batch["at"].x.dtype, batch["at"].y.dtype) == (ft.int64, ft.float64)
    assert (batch["tags"][0], batch["tags"][1].dtype) == (("é", "é"), ft.bool)


class Record(MutableMapping):
    """A shallow copy of it shares its entries."""

    def __init__(self, entries):
        self.entries = entries

    def __getitem__(self, key):
        return self.entries[key]

    def __setitem__(self, key, value):
        self.entries[key] = value

    def __delitem__(self, key):
        del self.entries[key]

    def __iter__(self):
        return iter(self.entries)

    def __len__(self):
        return len(self.entries)


@pytest.mark.parametrize(
    "make",
    [
        *(OrderedDict, UserDict, MappingProxyType, Record, partial(defaultdict, int)),
        *(lambda entries, kind=kind: kind(entries.values()) for kind in (list, deque, UserList)),
    ],
)
def test_containers_keep_their_class_and_samples_their_values(make):
    samples = [make({0: np.int64(n)}) for n in (3, 4)]
    batch, converted = data.default_collate(samples), data.default_convert(samples[0])
    assert type(batch) is type(converted) is type(samples[0])
    assert (batch[0].tolist(), converted[0].dtype) == ([3, 4], ft.int64)
    assert type(samples[0][0]) is np.int64


@pytest.mark.parametrize(
    ("samples", "dtype"),
    [
        ([1, 0.5], ft.float32),
        ([0.1, 1], ft.float64),
        ([True, 2], ft.int64),
        ([np.float32(1), 0.5], ft.float32),
        ([np.ones(1, "i8"), np.ones(1, "f4")], ft.float32),
        ([np.uint8(1), np.uint8(2)], ft.uint8),
        ([np.ones(1, "f2")] * 2, ft.float32),
        ([np.full(1, 60_000, ">u2")] * 2, ft.int64),
    ],
)
def test_the_dtype_of_a_batch(samples, dtype):
    batch = data.default_collate(samples)
    assert (batch.dtype, batch.tolist()) == (dtype, np.array(samples).tolist())


def test_a_stream_is_batched():
    class Count(data.IterableDataset):
        def __iter__(self):
            return iter(range(5))

    assert [batch.tolist() for batch in DataLoader(Count(), 2)] == [[0, 1], [2, 3], [4]]
    assert list(DataLoader(Count(), 2, drop_last=True, collate_fn=sum)) == [1, 5]
    assert list(DataLoader(Count() + Count(), 4, collate_fn=sum)) == [6, 7, 7]


@pytest.mark.parametrize(
    ("lengths", "sizes"), [([7, 0, 4], [7, 0, 4]), ([0.3, 0.3, 0.4], [4, 3, 4])]
)
def test_random_split_deals_every_sample_once(lengths, sizes):
    parts = data.random_split(range(11), lengths)
    assert list(map(len, parts)) == sizes
    joined = data.ConcatDataset(parts)
    assert sorted(joined) == list(range(11)) != list(joined)
    assert joined[-1] == parts[-1][-1]


def test_samplers_draw_as_asked():
    weighted = list(data.WeightedRandomSampler([0, 1, 0, 3, 0], 4000))
    np.testing.assert_allclose(np.bincount(weighted) / 4000, [0, 0.25, 0, 0.75], atol=0.03)
    assert list(data.WeightedRandomSampler([1, 0, 1e9], 2, replacement=False)) == [2, 0]
    assert sorted(data.SubsetRandomSampler([8, 3, 5])) == [3, 5, 8]
    assert sorted(data.RandomSampler(range(3), num_samples=6)) == [0, 0, 1, 1, 2, 2]
    assert set(data.RandomSampler(range(3), replacement=True, num_samples=99)) == {0, 1, 2}
    assert next(iter(data.RandomSampler(range(1), True, 10**100))) == 0


def test_pytorchs_import_paths_lead_here():
    run_python("""
        from faltung.utils.data.sampler import SubsetRandomSampler
        from faltung.utils.data import DataLoader
        import faltung as ft
        assert ft.utils.data is ft.data and DataLoader is ft.data.DataLoader
        assert SubsetRandomSampler is ft.data.SubsetRandomSampler
    """)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (TypeError, "ndarray", lambda: TensorDataset(np.zeros(3))),
        (ValueError, r"\(3,\), \(4,\)", lambda: TensorDataset(ft.zeros(3), ft.zeros(4))),
        (ValueError, "batch_size", lambda: DataLoader(numbers(), 0)),
        (ValueError, "only one", lambda: DataLoader(numbers(), shuffle=True, sampler=[0])),
        (ValueError, "empty", lambda: DataLoader(numbers(0), shuffle=True)),
        (ValueError, "10 samples", lambda: data.random_split(numbers(), [5, 6])),
        (IndexError, "10", lambda: list(DataLoader(numbers(), sampler=[10]))),
        (ValueError, r"\(2,\) and \(3,\)", lambda: data.default_collate([ft.ones(2), ft.ones(3)])),
        (TypeError, "NoneType", lambda: data.default_collate([None])),
    ],
)
def test_bad_input(error, message, call):
    with pytest.raises(error, match=message):
        call()
