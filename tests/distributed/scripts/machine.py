"""Prints each rank's threads, and what its loader's workers take for their rank."""

import json
import sys

import faltung as ft
from faltung import distributed as dist


class Whose(ft.data.IterableDataset):
    def __iter__(self):
        yield f"{dist.rank()} of {dist.world_size()}"


if __name__ == "__main__":
    alone = ft.get_num_threads()
    if dist.rank() == 1:
        ft.set_num_threads(5)
    dist.init()
    start = ["fork", "spawn"][dist.rank()]
    (worker,) = ft.data.DataLoader(Whose(), None, num_workers=1, multiprocessing_context=start)
    everyone = dist.all_gather([alone, ft.get_num_threads(), worker])
    if dist.rank() == 0:
        print(json.dumps(everyone))
    sys.modules["mpi4py"].MPI.Finalize()  # as programs that use MPI themselves may
