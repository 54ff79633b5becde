"""Under a memory cap, what does not fit is a `MemoryError`, and the process carries on."""

import contextlib
import io

import numpy as np
import pytest

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from hard_use.limits import MIB, attempting, cap_memory, is_thorough, linux, run_alone

pytestmark = linux


def _fill_up(make):
    ft.set_num_threads(1)
    make = eval(f"lambda last: {make}", {"ft": ft})
    last = ft.ones(4, requires_grad=True)
    cap_memory(60 * MIB)
    for _ in range(2):
        attempting("filling the memory", 60)
        kept = [last]
        # Python may be the first to run out, and then has no room for `pytest.raises`.
        try:
            while True:
                kept.append(make(kept[-1]))
        except MemoryError:
            del kept
        assert (last * 2).sum().item() == 8
        # In pieces, since the few blocks that malloc caches can lie anywhere in what was freed.
        assert sum(map(np.sum, [np.ones(MIB, np.uint8) for _ in range(24)])) == 24 * MIB


@pytest.mark.parametrize("make", ["ft.ones(100_000)", "ft.ones(100)", "last * 2", "last[:]"])
def test_tensors_and_graphs_that_pile_up(make):
    run_alone(_fill_up, make)


def _convolve(algorithm, x, weight, **options):
    def work():
        with ft.conv_algorithm(algorithm):
            y = (F.conv1d if x.ndim == 3 else F.conv2d)(x, weight, **options)
            return [y, *ft.autograd.grad(y, [x, weight], y)]

    return work


def _saved_and_loaded(value):
    ft.save(value, file := io.BytesIO())
    file.seek(0)
    return ft.load(file)


def _workloads():
    def leaf(*shape):
        return ft.randn(shape, requires_grad=True)

    images, signal = leaf(4, 32, 64, 64), leaf(1, 1, 300_000)
    model = nn.Sequential(nn.Conv2d(32, 16, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2))
    frozen, local = ft.freeze(model, images[:1].detach()), leaf(8, 8, 8, 32, 8, 8)
    return {
        "gemm": _convolve("gemm", leaf(1, 512, 3, 3), leaf(256, 512, 3, 3)),
        "winograd": _convolve("winograd", leaf(1, 256, 12, 12), leaf(256, 256, 3, 3)),
        "depthwise": _convolve("depthwise", images, leaf(32, 1, 3, 3), groups=32),
        "thin": _convolve("thin", images, leaf(1, 32, 3, 3)),
        "toeplitz": _convolve("toeplitz", signal, leaf(1, 1, 65)),
        "long kernel": _convolve("depthwise", leaf(1, 1, 100_003), leaf(1, 1, 100_000)),
        "local": lambda: [F.local_conv2d(images, local, stride=8)],
        "layers": lambda: ft.autograd.grad(model(images).square().sum(), [images]),
        "frozen": lambda: [frozen(images.detach())],
        "resize": lambda: [F.interpolate(signal, scale_factor=1.5, mode="linear")],
        "product": lambda: [images.view(512, -1) @ images.view(512, -1)[:64].t()],
        "file": lambda: [_saved_and_loaded(images.detach())],
    }


def _squeeze(thorough):
    ft.set_num_threads(1)
    workloads = _workloads()
    expected = {name: [float(y.detach().sum()) for y in work()] for name, work in workloads.items()}
    for name, work in workloads.items():
        for spare in range(0, 300 * MIB, MIB // 4 if thorough else 5 * MIB):
            # What the pool still has room for is taken, so that the cap is all there is.
            cap_memory(0)
            ballast = []
            with contextlib.suppress(MemoryError):
                while True:
                    ballast.append(ft.empty(MIB // 16))
            attempting(f"{name} with {spare} bytes")
            ft.set_num_threads(2 + spare % 7)
            cap_memory(spare)
            with contextlib.suppress(MemoryError):
                assert [float(y.detach().sum()) for y in work()] == expected[name]
                break
            cap_memory(None)
        else:
            pytest.fail(f"{name} never fitted")
        cap_memory(None)


def test_outputs_and_scratch_buffers_at_every_margin():
    run_alone(_squeeze, is_thorough())


def _threads_at_every_margin():
    x = ft.ones(200_000)
    for spare in range(0, 100 * MIB, MIB):
        attempting(f"{spare} bytes")
        cap_memory(spare)
        ft.set_num_threads(16 + spare % 3)
        assert x.sum().item() == 200_000
    ft.set_num_threads(1024)
    assert x.sum().item() == 200_000


def test_threads_that_cannot_start_leave_the_work_to_the_caller():
    run_alone(_threads_at_every_margin)
