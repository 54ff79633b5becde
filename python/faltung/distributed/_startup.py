"""Joining a job, and this rank's share of its machine."""

import math
import os
from collections import Counter
from collections.abc import Sequence, Set

from faltung import _native, cuda
from faltung._core import runtime
from faltung.distributed import _ending, _job
from faltung.distributed._group import Group


def init(*, timeout: float | None = None) -> None:
    """Joins the job. Every rank calls it before the rest of this module; a repeat does nothing.

    Ranks on one machine divide its cores, unless the number of threads was set. From here on, an
    uncaught exception on one rank ends all of them. A script that is run without a launcher is a
    job of one rank.

    Args:
        timeout: seconds to wait for the other ranks before raising `TimeoutError`, which turns a
            rank that is stuck into a job that ends. By default there is no limit.
    """
    if timeout is not None and not timeout > 0:
        raise ValueError(f"init: timeout must be a positive number of seconds, but got {timeout}")
    if _job.current is not None:
        return
    world = Group.of_all(timeout or math.inf)
    if world.size == 1 and (launched := _job.launch().size) > 1:
        raise RuntimeError(
            f"init: {launched} processes were started, but MPI sees each alone. Use the mpiexec "
            "of the MPI that mpi4py loads, or under Slurm srun --mpi=pmix or --mpi=pmi2"
        )
    machine = world.on_this_machine()
    _job.current = _job.Job(world, machine.rank)
    if world.size > 1:
        _ending.watch(_job.current)
    cpus = machine.gather(_usable_cpus())
    if not runtime.threads_were_chosen:
        _native.set_num_threads(fair_threads(_native.get_num_threads(), machine.rank, cpus))
    machine.dissolve()


def _usable_cpus() -> Set[int]:
    affinity = getattr(os, "sched_getaffinity", None)
    return affinity(0) if affinity else set(range(os.cpu_count() or 1))


def fair_threads(alone: int, rank: int, cpus: Sequence[Set[int]]) -> int:
    """A rank's part of the threads that it would have alone, given the CPUs each rank may use."""
    users = Counter(cpu for usable in cpus for cpu in usable)
    claims = sum(users[cpu] for cpu in cpus[rank])
    return max(1, alone * len(cpus[rank]) // claims)


def is_initialized() -> bool:
    """Whether `init` has been called."""
    return _job.current is not None


def rank() -> int:
    """The number of this process, from 0. A worker of a `DataLoader` gets that of its rank."""
    return _job.launch().rank if _job.current is None else _job.current.world.rank


def world_size() -> int:
    """The number of ranks."""
    return _job.launch().size if _job.current is None else _job.current.world.size


def local_rank() -> int:
    """The number of this process among the ranks on its machine."""
    job = _job.with_others("local_rank")
    return 0 if job is None else job.local_rank


def device() -> _native.device:
    """Where this rank should compute. A machine's ranks take its GPUs in turn, or else the CPU."""
    count = cuda.device_count()
    return _native.device("cuda", local_rank() % count) if count else _native.device("cpu")
