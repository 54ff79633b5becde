"""Loading in worker processes."""

import multiprocessing
import os
import random
import time

import numpy as np
import pytest

import faltung as ft
from faltung.data import DataLoader, IterableDataset, TensorDataset, get_worker_info
from support import run_python

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


class Computed:
    def __init__(self, sample, length=8):
        self.sample, self.length = sample, length

    def __getitem__(self, index):
        return self.sample(index)

    def __len__(self):
        return self.length


def loader_of(dataset, batch_size=2, **options):
    return DataLoader(dataset, batch_size, num_workers=2, multiprocessing_context="fork", **options)


@pytest.fixture(autouse=True)
def _no_worker_outlives_its_loader():
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before


def test_workers_give_the_same_batches_as_none():
    dataset, epochs = TensorDataset(ft.randn(21, 30_000), ft.arange(21)), []
    for loader in DataLoader(dataset, 4, shuffle=True), loader_of(dataset, 4, shuffle=True):
        ft.manual_seed(0)
        epochs.append([t.numpy().tobytes() for _ in range(2) for batch in loader for t in batch])
    assert epochs[0] == epochs[1]


def test_a_view_travels_without_the_data_set_behind_it():
    rows = ft.randn(4, 6, 3).transpose(1, 2)
    for (sample,), row in zip(loader_of(TensorDataset(rows), None), rows, strict=True):
        assert sample._storage_len == 18
        assert ft.equal(sample.add_(1), row + 1)


def test_random_samples_repeat_by_seed_and_differ_by_worker_and_epoch():
    dataset = Computed(lambda _: np.array([ft.rand(()).item(), np.random.rand(), random.random()]))

    def draws(**options):
        ft.manual_seed(0)
        loader = loader_of(dataset, **options)
        return ft.cat([*loader, *loader]).flatten().tolist()

    assert draws() == draws(prefetch_factor=1) == draws(persistent_workers=True)
    assert len(set(draws())) == 48


def test_persistent_workers_stay_and_survive_an_abandoned_epoch():
    loader = loader_of(Computed(lambda index: (index, os.getpid())), persistent_workers=True)
    first, second = ([pids.tolist() for _, pids in loader] for _ in range(2))
    assert first == second
    next(iter(loader))
    assert ft.cat([indices for indices, _ in loader]).tolist() == list(range(8))


def test_each_worker_of_a_stream_takes_its_share():
    class Shared(IterableDataset):
        def __iter__(self):
            worker = get_worker_info()
            return iter(range(self.start, 7, worker.num_workers))

    def init(number):
        get_worker_info().dataset.start = number

    batches = [batch.tolist() for batch in loader_of(Shared(), 3, worker_init_fn=init)]
    assert batches == [[0, 2, 4], [1, 3, 5], [6]]
    assert get_worker_info() is None


def test_an_error_arrives_in_its_turn_with_its_class_and_origin():
    batches = iter(loader_of(Computed(lambda index: 1 / (index - 4))))
    assert len([next(batches), next(batches)]) == 2
    with pytest.raises(ZeroDivisionError) as caught:
        next(batches)
    assert "1 / (index - 4)" in str(caught.value.__cause__)


def test_an_error_that_cannot_be_pickled_keeps_its_message():
    class Local(Exception):
        pass

    def fail(_):
        raise Local("no such recording")

    with pytest.raises(RuntimeError, match="Local: no such recording"):
        list(loader_of(range(4), worker_init_fn=fail))


def test_a_dead_or_stuck_worker_is_reported():
    with pytest.raises(RuntimeError, match="exit code 3"):
        list(loader_of(Computed(lambda _: os._exit(3))))
    with pytest.raises(RuntimeError, match=r"within 0\.1 s"):
        list(loader_of(Computed(lambda _: time.sleep(600)), timeout=0.1))


def test_spawned_workers():
    loader = DataLoader(
        TensorDataset(ft.arange(3)), 2, num_workers=1, multiprocessing_context="spawn"
    )
    assert [batch.tolist() for (batch,) in loader] == [[0, 1], [2]]


def test_workers_end_when_their_parent_is_killed():
    # They hold the output pipe open, so this returns only once they have gone.
    code = """
        import os, faltung as ft
        batches = iter(ft.data.DataLoader(range(99), num_workers=2, multiprocessing_context="fork"))
        next(batches)
        os.kill(os.getpid(), 9)
    """
    assert run_python(code, check=False).returncode == -9
