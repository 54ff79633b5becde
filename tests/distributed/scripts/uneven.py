"""Ranks with different numbers of batches."""

from common import (
    LOSS,
    RANK,
    WORLD,
    assert_close,
    assert_trained_alike,
    data,
    run_checks,
    step,
    twins,
)

import faltung as ft
from faltung import distributed as dist


def batches_of(rank, counts):
    return [data(3 + rank, 10 * rank + index) for index in range(counts[rank])]


def joined(counts):
    """What one process would get in each step."""
    for index in range(max(counts)):
        parts = [batches_of(rank, counts)[index] for rank in range(WORLD) if index < counts[rank]]
        yield [ft.cat(column) for column in zip(*parts, strict=True)]


def check_in_step_keeps_schedules_together():
    for counts in (2, 4, 3), (0, 2, 0):
        model, alone = twins()
        for net in model, alone:
            optimizer = ft.optim.Adam(net.parameters(), 1e-2)
            schedule = ft.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
            for _ in range(2):
                for x, y in (
                    joined(counts) if net is alone else dist.in_step(batches_of(RANK, counts))
                ):
                    step(net, optimizer, x, y)
                    schedule.step()
        assert_trained_alike(model, alone)


def check_a_rank_that_waited_catches_up():
    counts = 1, 4, 2
    model, alone = twins()
    for net in model, alone:
        optimizer = ft.optim.Adam(net.parameters(), 1e-2)
        for _ in range(2):
            for x, y in joined(counts) if net is alone else batches_of(RANK, counts):
                step(net, optimizer, x, y)
            dist.barrier()
    assert_trained_alike(model, alone)


def check_so_does_the_momentum_of_torch7():
    counts = 0, 3, 1
    model, alone = twins()
    for net in model, alone:
        for _ in range(2):
            for x, y in joined(counts) if net is alone else batches_of(RANK, counts):
                net.zero_grad_parameters()
                net.backward(x, LOSS.backward(net.update_output(x), y))
                net.update_grad_parameters(0.9)
                net.update_parameters(0.1)
            dist.barrier()
    assert_trained_alike(model, alone)


run_checks(globals())

# Those that reach the end of the script do not hold up the last one.
model, alone = twins()
for net, batches in (alone, joined((1, 2, 4))), (model, batches_of(RANK, (1, 2, 4))):
    optimizer = ft.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    for x, y in batches:
        step(net, optimizer, x, y)
if RANK == 2:
    assert_close(model.parameters(), alone.parameters())
    print("the last rank finished")
