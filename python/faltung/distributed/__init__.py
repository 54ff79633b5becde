"""Data-parallel training in several processes, on MPI. It needs `pip install mpi4py`.

Start a script with `mpiexec -n 4 python train.py`. Each process is a *rank*, and runs all of it.
"""

from faltung.distributed._collectives import (
    ReduceOp,
    all_gather,
    all_reduce,
    barrier,
    broadcast,
    in_step,
)
from faltung.distributed._parallel import DataParallel
from faltung.distributed._sampler import DistributedSampler
from faltung.distributed._startup import device, init, is_initialized, local_rank, rank, world_size

__all__ = [
    "DataParallel",
    "DistributedSampler",
    "ReduceOp",
    "all_gather",
    "all_reduce",
    "barrier",
    "broadcast",
    "device",
    "in_step",
    "init",
    "is_initialized",
    "local_rank",
    "rank",
    "world_size",
]
