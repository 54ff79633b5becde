"""`fit` on all ranks against `fit` on one."""

import os
from pathlib import Path

import numpy as np
from common import (
    LOSS,
    RANK,
    WORLD,
    assert_close,
    assert_trained_alike,
    data,
    run_checks,
    twins,
)

import faltung as ft
from faltung import distributed as dist
from faltung.data import DataLoader, TensorDataset

# The last batch has one sample, so that two ranks have none. One has nothing to validate on.
TRAINING, VALIDATION = TensorDataset(*data(25)), TensorDataset(*data(2, seed=1))


def fit(model, ranks, epochs=3, **options):
    def loader(dataset):
        sampler = dist.DistributedSampler(dataset, ranks, RANK % ranks, pad=False)
        return DataLoader(dataset, 12 // ranks, sampler=sampler)

    optimizer = ft.optim.AdamW(model.parameters())
    history = ft.fit(
        model,
        loader(TRAINING),
        LOSS,
        optimizer,
        epochs,
        validation=loader(VALIDATION),
        metrics="accuracy",
        scheduler=ft.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=9),
        max_grad_norm=1.0,
        keep_best=True,
        **{"progress": False} | options,
    )
    return history, ft.train.evaluate(model, loader(TRAINING), LOSS)


def assert_same_record(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        assert list(ours) == list(theirs)
        np.testing.assert_allclose([*ours.values()], [*theirs.values()], 0, 1e-9)


def check_history_and_weights():
    model, alone = twins()
    assert_same_record(fit(model, WORLD, progress=True), fit(alone, 1))
    assert_trained_alike(model, alone)


def check_only_rank_0_needs_the_checkpoint():
    Path(f"machine {RANK}").mkdir()
    os.chdir(f"machine {RANK}")
    expected = fit(alone := twins()[1], 1)
    fit(twins()[0], WORLD, 1, checkpoint=None if RANK else "run.ft")
    assert Path("run.ft").exists() == (RANK == 0)
    assert_same_record(fit(model := twins()[0], WORLD, checkpoint="run.ft"), expected)
    assert_trained_alike(model, alone)


def check_checkpoints_suit_any_number_of_ranks():
    expected, path = fit(alone := twins()[1], 1), f"own {RANK}.ft"
    fit(network_of_rank_0 := twins()[1], 1, 1, checkpoint=path)
    fit(twins()[0], WORLD, 2, checkpoint=path)
    if RANK == 0:
        assert_same_record(fit(network_of_rank_0, 1, checkpoint=path), expected)
        assert_close(network_of_rank_0.parameters(), alone.parameters())


def check_one_rank_can_evaluate_alone():
    model, alone = twins()
    if RANK == 0:
        loader = DataLoader(TRAINING, 8)
        assert ft.train.evaluate(model, loader, LOSS) == ft.train.evaluate(alone, loader, LOSS)


run_checks(globals())
