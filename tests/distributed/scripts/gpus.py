"""Training on two emulated GPUs, with each state that NCCL can be in."""

import ctypes
import os
import warnings
from pathlib import Path

from common import RANK, assert_trained_alike, data, run_checks, share, step, twins

import faltung as ft
from faltung import distributed as dist
from faltung import nn
from faltung._core.runtime import buffering_step
from faltung.distributed import _nccl

# The stand-in, even where a real NCCL is installed.
NCCL = ctypes.CDLL(_library := str(Path("libnccl.so.2").resolve()))
_nccl._LIBRARY = _library


def make(device=None):
    return nn.Sequential(nn.Flatten(), nn.Linear(72, 4)).to(device or dist.device())


def sums_by_nccl_in_training(**environment):
    os.environ.update({"FALTUNG_NCCL": "", "NCCL_FAULT": ""} | environment)
    model, alone = twins(make)
    before = NCCL.emulated_sums()
    for net, batch in (model, share(data(7))), (alone, data(7)):
        optimizer = ft.optim.SGD(net.parameters(), 0.1)
        # The last step is rank 1's alone.
        for last in False, False, True:
            if last and net is alone:
                batch = [part[1::2] for part in batch]
            if not (last and net is model and RANK == 0):
                step(net, optimizer, *(part.to(dist.device()) for part in batch))
        dist.barrier()
    assert_trained_alike(model, alone)
    _nccl._connections.clear()
    return NCCL.emulated_sums() - before


def check_each_rank_has_its_own_gpu():
    assert dist.device() == ft.device("cuda", RANK)


def check_through_the_host():
    assert sums_by_nccl_in_training(FALTUNG_NCCL="0") == 0


def check_through_nccl():
    assert sums_by_nccl_in_training() == 2


def check_through_nccl_while_launches_are_buffered():
    with buffering_step():
        assert sums_by_nccl_in_training() == 2


def check_a_faulty_nccl_is_left_out():
    for fault, cause in ("join", "ncclCommInitRank: invalid usage"), ("sum", "came out wrong"):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert sums_by_nccl_in_training(NCCL_FAULT=fault) == 0
        assert [cause in str(warning.message) for warning in caught] == [True] * (RANK == 0)


def check_crowding_onto_one_gpu_is_noticed():
    os.environ["FALTUNG_NCCL"] = "0"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        dist.DataParallel(make("cuda"))
    assert ["moves it to cuda:1" in str(warning.message) for warning in caught] == [True] * RANK


run_checks(globals())
