"""At ten times the size, memory and the number of calls grow no faster than the work.

Time is in benches/scaling.py.
"""

import copy
import io
import sys
import tempfile
from pathlib import Path

import pytest

import faltung as ft
from faltung import nn
from hard_use.limits import MIB, linux, memory, run_alone


def _network(depth):
    def block():
        return nn.Sequential(nn.Conv1d(8, 8, 3, padding="causal"), nn.BatchNorm1d(8), nn.ReLU())

    return nn.Sequential(*(block() for _ in range(depth)))


def _step(model, x):
    optimizer = ft.optim.Adam(model.parameters())
    model(x).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()


def _save_and_load(model, _):
    ft.save(model, file := io.BytesIO())
    model.load_state_dict(ft.load(io.BytesIO(file.getvalue())).state_dict())


def _convert_a_copy(model, _):
    copy.deepcopy(model).double()


def _calls(work, depth):
    count, model, x = 0, _network(depth), ft.randn(2, 8, 16)

    def tally(*_):
        nonlocal count
        count += 1

    sys.setprofile(tally)
    try:
        work(model, x)
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize(
    "work",
    [_step, _save_and_load, ft.freeze, ft.stream, _convert_a_copy],
)
def test_calls_grow_with_the_depth(work):
    _calls(work, 1)  # imports
    assert _calls(work, 40) <= 10.5 * _calls(work, 4)


def _step_memory(batch, length, depth):
    _step(_network(1), ft.randn(2, 8, 16))
    before = memory("VmRSS")
    _step(_network(depth), ft.randn(batch, 8, length))
    print(memory("VmHWM") - before)


@linux
def test_the_memory_of_a_step_grows_with_batch_length_and_depth():
    usual = int(run_alone(_step_memory, 4, 4000, 8))
    for sizes in (40, 4000, 8), (4, 40_000, 8), (4, 4000, 80):
        assert int(run_alone(_step_memory, *sizes)) <= 11 * usual


def _checkpoint_memory():
    state = {str(number): ft.ones(MIB) for number in range(25)}
    with tempfile.TemporaryDirectory() as folder:
        ft.save(0, path := Path(folder) / "checkpoint")
        before = memory("VmRSS")
        ft.save(state, path)
        assert memory("VmHWM") - before < 10 * MIB
        assert ft.load(path).keys() == state.keys()
        assert memory("VmHWM") - before < 110 * MIB


@linux
def test_saving_takes_no_copy_of_a_checkpoint_and_loading_one():
    run_alone(_checkpoint_memory)


# A job, what it starts from, and the most memory that it may take besides, in MiB.
JOBS = {
    "(w @ x).sum().backward()": ("w, x = learned(512, 512), ft.randn(400, 512, 2)", 24),
    "(x @ w).sum().backward()": ("w, x = learned(512, 512), ft.randn(400, 2, 512)", 24),
    "ft.einsum('oc,bct->bot', w, x).sum().backward()": (
        "w, x = learned(512, 512), ft.randn(400, 512, 2)",
        24,
    ),
    "ft.cdist(x, x).sum().backward()": ("x = learned(500, 256)", 24),
    "ft.cdist(x, x, 1).sum().backward()": ("x = learned(500, 256)", 48),
    "F.interpolate(x, scale_factor=2, mode='linear').sum().backward()": (
        "x = learned(1, 1, 4 * MIB)",
        112,
    ),
    **dict.fromkeys(
        [
            "x.index_add_(0, index, rows)",
            "x.index_copy_(0, index, rows)",
            "x.index_fill_(0, index, 1)",
            "x.scatter_(0, index[:, None], 1)",
            "x.scatter_add_(0, index[:, None], rows)",
            "x[index] += rows",
        ],
        ("x, index, rows = ft.ones(16_000, 1024), ft.tensor([0, 1]), ft.ones(2, 1024)", 8),
    ),
}


def _extra_memory(job):
    names = {"ft": ft, "F": nn.functional, "MIB": MIB}
    names["learned"] = lambda *shape: ft.randn(shape, requires_grad=True)
    exec(JOBS[job][0], names)
    before = memory("VmRSS")
    exec(job, names)
    print(memory("VmHWM") - before)


@linux
@pytest.mark.parametrize("job", JOBS)
def test_memory_follows_the_job(job):
    assert int(run_alone(_extra_memory, job, FALTUNG_NUM_THREADS="2")) < JOBS[job][1] * MIB
