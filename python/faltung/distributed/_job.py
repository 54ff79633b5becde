"""How the ranks stay in step.

MPI hangs, or mixes up messages, when ranks make different calls. So every exchange starts with a
*meeting*, at which each rank says what it has come for. Ranks that came to average gradients may
go ahead without the others, who wait on: they have run out of batches. Any other disagreement is
an error, on every rank.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from faltung.distributed._group import Group

BACKWARD = "backward"
END = "the end of the script"
EXIT = "sys.exit"


class Launch(NamedTuple):
    rank: int
    size: int


# The variables in which MPICH and its relatives, Open MPI and Slurm give a rank and the size.
_LAUNCHERS = (
    ("PMI_RANK", "PMI_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def launch() -> Launch:
    """What the launcher says about this process, which needs no MPI."""
    for names in _LAUNCHERS:
        if all(name in os.environ for name in names):
            return Launch(*(int(os.environ[name]) for name in names))
    return Launch(0, 1)


class Job:
    """This process's part in a run of `mpiexec`."""

    def __init__(self, world: Group, local_rank: int) -> None:
        self.world, self.local_rank = world, local_rank
        self.process = os.getpid()
        # Whether this rank is repeating a batch, only to take the same steps as the others.
        self.idle = False
        # Brings every rank up to date with the one given, when those that waited are rejoined.
        self.catch_up: Callable[[int], None] = lambda source: None
        self._furthest: int | None = None
        self._parts: dict[tuple[int, ...], Group] = {}

    def meet(self, purpose: str, value: Any = None) -> dict[int, Any]:
        """The values of the ranks that came for `purpose`: all of them, unless it is BACKWARD."""
        if os.getpid() != self.process:
            raise RuntimeError(
                f"{purpose}: a forked child process cannot communicate with the other ranks; call "
                "this in the process that mpiexec started"
            )
        while True:
            purposes, values = zip(*self.world.gather((purpose, value)), strict=True)
            present = {rank: values[rank] for rank, p in enumerate(purposes) if p == purpose}
            if {*purposes} <= {END, EXIT}:
                return present
            if len(present) == self.world.size:
                break
            if BACKWARD not in purposes or EXIT in purposes:
                raise RuntimeError(_disagreement(purposes))
            self._furthest = purposes.index(BACKWARD)
            if purpose == BACKWARD:
                return present
        if self._furthest is not None:
            furthest, self._furthest = self._furthest, None
            while self._parts:
                self._parts.popitem()[1].dissolve()
            self.catch_up(furthest)
        return present

    def group_of(self, ranks: tuple[int, ...]) -> Group:
        """The group of the ranks that were present at a meeting."""
        if len(ranks) == self.world.size:
            return self.world
        if ranks not in self._parts:
            self._parts[ranks] = self.world.part(ranks)
        return self._parts[ranks]


def _disagreement(purposes: Sequence[str]) -> str:
    ranks = defaultdict(list)
    for rank, purpose in enumerate(purposes):
        ranks[purpose].append(str(rank))
    places = [
        f"rank{'s' * (len(those) > 1)} {', '.join(those)} reached {purpose}"
        for purpose, those in ranks.items()
    ]
    return (
        f"the ranks are out of step: {'; '.join(places)}. All must make the same calls; if they "
        "have different numbers of batches, loop over ft.distributed.in_step(loader)"
    )


current: Job | None = None


def with_others(op: str) -> Job | None:
    """The job, or None if this process is the only rank."""
    if current is None and launch().size > 1:
        raise RuntimeError(f"{op}: call ft.distributed.init() first")
    return current if current is not None and current.world.size > 1 else None
