"""Loading in worker processes."""

import multiprocessing
import os
import random
import signal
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

    def listed(batches):
        return [[field.tolist() for field in batch] for batch in batches]

    first = listed(loader)
    assert [indices for indices, _ in first] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    next(iter(loader))
    next(paused := iter(loader))
    assert listed(loader) == first
    assert listed(paused) == first[1:]


def test_persistent_workers_start_once_and_are_replaced_after_one_died():
    def init(_):
        get_worker_info().dataset.length += 1

    dataset = Computed(lambda _: get_worker_info().dataset.length, 4)
    loader = loader_of(dataset, None, persistent_workers=True, worker_init_fn=init)
    before = set(multiprocessing.active_children())
    assert [*loader, *loader] == [5] * 8
    victim = (set(multiprocessing.active_children()) - before).pop()
    victim.kill()
    victim.join()
    with pytest.raises(RuntimeError, match="exit code -9"):
        list(loader)
    assert list(loader) == [5] * 4


@pytest.mark.parametrize("workers", [0, 2])
def test_an_epoch_goes_on_after_a_sample_that_raised(workers):
    class Stream(IterableDataset):
        def __iter__(self):
            worker = get_worker_info()
            return map(samples.__getitem__, range(0 if worker and worker.id else 5))

    samples = Computed(lambda index: 12 // (index - 2), 5)
    for dataset in samples, Stream():
        batches = iter(DataLoader(dataset, num_workers=workers, multiprocessing_context="fork"))
        assert [next(batches).item(), next(batches).item()] == [-6, -12]
        with pytest.raises(ZeroDivisionError):
            next(batches)
        assert [batch.item() for batch in batches] == [12, 6]


def test_a_slow_batch_can_be_overtaken_or_waited_for_again():
    released = multiprocessing.get_context("fork").Event()
    dataset = Computed(lambda index: (index or released.wait(), index)[1], 2)
    unordered = iter(loader_of(dataset, None, in_order=False))
    assert next(unordered) == 1
    ordered = iter(loader_of(dataset, None, timeout=2))
    with pytest.raises(RuntimeError, match="no batch within"):
        next(ordered)
    released.set()
    assert (list(unordered), list(ordered)) == ([0], [0, 1])


@pytest.mark.parametrize("stalls_in", ["an answer", "a request"])
def test_the_timeout_covers_a_message_that_stalls_half_way(stalls_in):
    def sample(index):
        if index:  # by now the thread that sends has begun on the first batch
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGSTOP)
        return np.zeros(2_000_000)

    requests = [[0], [1], *([[2] * 2_000_000] if stalls_in == "a request" else [])]
    loader = DataLoader(
        Computed(sample),
        batch_sampler=requests,
        num_workers=1,
        prefetch_factor=3,
        timeout=0.5,
        multiprocessing_context="fork",
    )

    def read_once_it_has_stopped():
        before, batches = set(multiprocessing.active_children()), iter(loader)
        (worker,) = set(multiprocessing.active_children()) - before
        os.waitpid(worker.pid, os.WUNTRACED)
        next(batches)

    with pytest.raises(RuntimeError, match="no batch within"):
        read_once_it_has_stopped()


def test_what_workers_print_is_not_lost():
    code = """
        import faltung as ft
        list(ft.data.DataLoader(range(2), None, collate_fn=print, num_workers=1))
    """
    assert run_python(code, PYTHONUNBUFFERED="").stdout == "0\n1\n"


def test_a_stream_that_every_worker_repeats_is_pointed_out():
    class Pair(IterableDataset):
        def __iter__(self):
            return iter("ab")

        def __len__(self):
            return 2

    with pytest.warns(UserWarning, match="more than its length of 2"):
        assert list(loader_of(Pair(), None)) == list("aabb")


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
    assert [batch.tolist() for batch in batches] == [[1 / 2, 1 / 3]]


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
