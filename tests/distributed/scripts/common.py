"""What the scripts share. Each rank checks itself against one process that has all the data."""

from contextlib import contextmanager

import numpy as np

import faltung as ft
from faltung import distributed as dist
from faltung import nn

dist.init()
ft.set_default_dtype(ft.float64)
RANK, WORLD = dist.rank(), dist.world_size()
LOSS = nn.CrossEntropyLoss()


def network():
    return nn.Sequential(
        nn.Conv2d(2, 6, 3, padding=1),
        nn.GroupNorm(2, 6),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(6 * 9, 4),
    )


def twins(make=network, **options):
    """A model that trains on all ranks, and a copy of what rank 0 started from."""
    ft.manual_seed(0)
    alone = make()
    ft.manual_seed(RANK)
    return dist.DataParallel(make(), **options), alone


def data(count, seed=0):
    rng = np.random.default_rng(seed)
    return ft.tensor(rng.normal(size=(count, 2, 6, 6))), ft.tensor(rng.integers(4, size=count))


def share(batch):
    return [part[RANK::WORLD] for part in batch]


def step(model, optimizer, x, y):
    optimizer.zero_grad()
    LOSS(model(x), y).backward()
    optimizer.step()


def assert_close(got, expected, tolerance=1e-9):
    for a, b in zip(got, expected, strict=True):
        assert (a is None) == (b is None)
        if a is not None:
            np.testing.assert_allclose(a.numpy(force=True), b.numpy(force=True), 0, tolerance)


def assert_same_bits_on_all_ranks(tensors):
    own = [tensor.numpy(force=True).tobytes() for tensor in tensors]
    assert dist.all_gather(own) == [own] * WORLD


def assert_trained_alike(model, alone):
    assert_close(model.parameters(), alone.parameters())
    assert_same_bits_on_all_ranks(model.state_dict().values())


def grads(model):
    return [parameter.grad for parameter in model.parameters()]


@contextmanager
def raises(kind, text):
    """As in pytest, which takes each rank too long to import. Warnings are errors here."""
    try:
        yield
    except kind as error:
        message = str(error)
    else:
        message = f"no {kind.__name__}"
    assert text in message, message


def run_checks(namespace):
    for name, check in list(namespace.items()):
        if name.startswith("check_"):
            check()
    if RANK == 0:
        print("all checks ran")
