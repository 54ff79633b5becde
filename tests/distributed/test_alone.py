"""What needs no second rank."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import faltung as ft
from faltung import distributed as dist
from faltung import nn
from faltung.distributed._startup import fair_threads
from support import assert_equal, run_python


@given(st.integers(0, 30), st.integers(1, 7), st.booleans())
def test_the_sampler_deals_out_every_index(size, ranks, shuffle):
    def dealt(**options):
        parts = [
            dist.DistributedSampler(range(size), ranks, rank, shuffle, **options)
            for rank in range(ranks)
        ]
        assert all(len(part) == len(list(part)) for part in parts)
        return {len(part) for part in parts}, sorted(index for part in parts for index in part)

    lengths, indices = dealt(pad=False)
    assert indices == list(range(size))
    assert max(lengths) - min(lengths) <= 1
    lengths, indices = dealt()
    assert (lengths, set(indices)) == ({-(-size // ranks)}, set(range(size)))
    lengths, indices = dealt(drop_last=True)
    assert (lengths, len(set(indices))) == ({size // ranks}, len(indices))


def test_the_order_depends_on_seed_and_epoch_alone():
    sampler = dist.DistributedSampler(range(50), 2, 1)
    first = list(sampler)
    ft.manual_seed(7)
    assert list(sampler) == first
    sampler.set_epoch(1)
    assert list(sampler) != first
    assert list(dist.DistributedSampler(range(5), 3, 2, shuffle=False)) == [2, 0]


@pytest.mark.parametrize(
    ("alone", "cpus", "threads"),
    [
        (16, [range(16)] * 4, 4),
        (2, [range(2)] * 3, 1),
        (8, [range(8), range(8, 16)], 8),  # bound by the launcher
        (8, [range(8), range(8, 16)] * 2, 4),  # two to a socket
        (8, [range(64)] * 4, 2),  # under a quota
    ],
)
def test_a_rank_takes_its_part_of_the_cores(alone, cpus, threads):
    assert fair_threads(alone, 0, [set(each) for each in cpus]) == threads


def test_a_script_also_runs_without_a_launcher():
    assert (dist.rank(), dist.world_size(), dist.local_rank()) == (0, 1, 0)
    model = dist.DataParallel(nn.Linear(2, 1))
    with model.no_sync():
        for x in dist.in_step([ft.ones(3, 2)]):
            model(x).sum().backward()
    dist.barrier()
    dist.all_reduce(model.module.bias.grad)
    assert_equal(model.module.bias.grad, ft.tensor([3.0]))
    assert dist.all_gather("x") == ["x"]


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: dist.init(timeout=0), ValueError),
        (lambda: dist.DataParallel(abs), TypeError),
        (lambda: dist.DataParallel(nn.ReLU(), bucket_cap_mb=0), ValueError),
        (lambda: dist.DistributedSampler([], 2, 2), ValueError),
        (lambda: dist.DistributedSampler([], 0), ValueError),
        (lambda: dist.all_reduce([1.0]), TypeError),
        (lambda: dist.all_reduce(ft.ones(1), "median"), ValueError),
        (lambda: dist.all_reduce(ft.tensor(1), "avg"), TypeError),
        (lambda: dist.broadcast(ft.ones(1), 1), ValueError),
    ],
)
def test_bad_arguments(call, error):
    with pytest.raises(error):
        call()


def test_a_launched_rank_must_call_init(monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "1")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    assert (dist.rank(), dist.world_size()) == (1, 4)
    with pytest.raises(RuntimeError, match=r"call ft\.distributed\.init\(\) first"):
        dist.DataParallel(nn.ReLU())


def test_a_launcher_that_mpi_does_not_know_is_noticed():
    pytest.importorskip("mpi4py")
    code = """
        import os, faltung, mpi4py.MPI
        os.environ.update(SLURM_PROCID="0", SLURM_STEP_NUM_TASKS="4")
        faltung.distributed.init()
    """
    assert "4 processes were started, but MPI sees each" in run_python(code, check=False).stderr


def test_the_missing_package_is_named():
    code = "import sys, faltung; sys.modules['mpi4py'] = None; faltung.distributed.init()"
    assert "pip install 'mpi4py" in run_python(code, check=False).stderr
