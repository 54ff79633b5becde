"""Data sets, samplers and loading within one process."""

from collections import namedtuple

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
    assert len(loader) == 3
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


def test_a_stream_is_batched():
    class Count(data.IterableDataset):
        def __iter__(self):
            return iter(range(5))

    assert [batch.tolist() for batch in DataLoader(Count(), 2)] == [[0, 1], [2, 3], [4]]
    assert list(DataLoader(Count(), 2, drop_last=True, collate_fn=sum)) == [1, 5]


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
