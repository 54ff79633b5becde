"""Averaging the gradients of every replica that a backward pass reaches."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from weakref import WeakValueDictionary

from faltung import _native
from faltung._core import exchange
from faltung._core.tensor import Tensor
from faltung.distributed._job import BACKWARD, Job
from faltung.distributed._replica import Gradients, Mark, Replica, Report, bits


class Averaging(exchange.Exchange):
    """Knows the replicas of a job, by numbers that are the same on every rank."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._replicas = WeakValueDictionary[int, Replica]()
        self._numbers = itertools.count()
        self._threads_in_backward: set[int] = set()
        job.catch_up = self._catch_up

    @classmethod
    def of(cls, job: Job) -> Averaging:
        """The one that takes part in every backward pass from now on."""
        if not isinstance(exchange.current, Averaging):
            exchange.current = cls(job)
        return exchange.current

    def add(self, replica: Replica) -> None:
        self._replicas[next(self._numbers)] = replica

    def _living(self) -> dict[int, Replica]:
        """None in a forked child, which works on its own."""
        # By items, since the collector may take a replica between its key and a look-up.
        return dict(self._replicas.items()) if os.getpid() == self._job.process else {}

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        thread = threading.get_ident()
        if thread in self._threads_in_backward:  # a gradient rule that runs a pass of its own
            yield
            return
        replicas = self._living()
        marks = {
            number: {p: Mark.of(p._grad) for p in replica.parameters()}
            for number, replica in replicas.items()
        }
        self._threads_in_backward.add(thread)
        try:
            yield
        finally:
            self._threads_in_backward.remove(thread)

        reports = {}
        for number, replica in replicas.items():
            used = bits(mark.differs_from(p._grad) for p, mark in marks[number].items())
            if not (used or replica.called):
                continue
            replica.called = False
            weight = replica.pending_weight + replica.weight(self._job.idle)
            used |= replica.pending_parameters
            if replica.averages:
                reports[number] = replica.report(list(marks[number]), weight, used)
                weight = used = 0
            replica.pending_weight, replica.pending_parameters = weight, used

        grads = {number: {p: p._grad for p in marked} for number, marked in marks.items()}
        for parameter, mean in self._average(replicas, reports, grads):
            if parameter._grad is None:
                parameter._grad = _native.empty_like(parameter, parameter.dtype, parameter.device)
            _native.copy_(_native.detach(parameter._grad), mean)

    def applying(self, grads: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
        replicas, given = self._living(), dict(grads)
        own = {n: {p: given.get(p) for p in replicas[n].parameters()} for n in replicas}
        reports = {}
        for number, replica in replicas.items():
            used = bits(grad is not None for grad in own[number].values())
            if used or replica.called:
                replica.called = False
                weight = replica.weight(self._job.idle)
                reports[number] = replica.report(list(own[number]), weight, used)
        for parameter, mean in self._average(replicas, reports, own):
            given[parameter] = mean.to(parameter.device, parameter.dtype)
        return list(given.items())

    def _average(
        self,
        replicas: Mapping[int, Replica],
        reports: Mapping[int, Report],
        grads: Mapping[int, Gradients],
    ) -> Iterator[tuple[Tensor, Tensor]]:
        if not reports:
            return
        present = self._job.meet(BACKWARD, reports)
        group = self._job.group_of(tuple(present))
        for number in sorted({number for theirs in present.values() for number in theirs}):
            by_rank = {
                rank: theirs[number]
                for rank, theirs in enumerate(present.values())
                if number in theirs
            }
            everyone = group is self._job.world
            yield from replicas[number].average(group, by_rank, grads[number], everyone)

    def _catch_up(self, source: int) -> None:
        world, replicas = self._job.world, self._living()
        own = {n: each.progress() for n, each in replicas.items()} if world.rank == source else None
        for number, progress in world.gather(own)[source].items():
            if world.rank != source and number in replicas:
                replicas[number].adopt(progress)
