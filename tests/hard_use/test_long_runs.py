"""Memory stays flat over many steps with inputs of ever new lengths."""

import gc
import itertools
import random
import threading

import pytest

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from hard_use.limits import MIB, is_thorough, linux, memory, run_alone

pytestmark = linux


def _network():
    return nn.Sequential(
        nn.Conv1d(1, 8, 5, padding=2, padding_mode="reflect"),
        nn.BatchNorm1d(8),
        nn.ReLU(inplace=True),
        nn.MaxPool1d(2),
        nn.Conv1d(8, 8, 3, padding="causal", dilation=2),
        nn.Upsample(scale_factor=2),
    )


def _eager():
    model = nn.Sequential(_network(), nn.GroupNorm(2, 8), nn.Dropout(0.1))
    optimizer = ft.optim.Adam(model.parameters())
    schedule = ft.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)

    def step(x):
        optimizer.zero_grad()
        model(x).view(1, -1).square().mean().backward()
        optimizer.step()
        schedule.step()

    return step


def _frozen():
    return ft.freeze(_network(), ft.ones(1, 1, 64))


def _streamed():
    model = _network()
    model[0].padding_mode = "zeros"
    return ft.stream(model, ft.ones(1, 1, 64))


def _run(kind, steps):
    ft.set_num_threads(2)
    step, lengths, sizes = globals()[f"_{kind}"](), random.Random(0), []
    # The collector must not be needed: it cannot see how much memory a tensor holds.
    gc.disable()
    # The latest 64 index tables are kept. The longest inputs take those to their bound at once.
    for length in range(1900, 2000):
        step(ft.randn(1, 1, length))
    for _ in range(4):
        for _ in range(steps // 4):
            step(ft.randn(1, 1, lengths.randrange(8, 2000)))
        sizes.append(memory("RssAnon"))
    print(*sizes)
    # A leak shows in every quarter, while a new peak is a rare small step.
    assert min(later - earlier for earlier, later in itertools.pairwise(sizes)) < MIB / 16, sizes
    assert sizes[-1] - sizes[0] < 0.5 * MIB, sizes


@pytest.mark.parametrize("kind", ["eager", "frozen", "streamed"])
def test_memory_stays_flat(kind):
    print(run_alone(_run, kind, 100_000 if is_thorough() else 2000))


def _long_recordings():
    signal = ft.ones(1, 1, 300_000)
    for length in range(600_000, 600_020):
        F.interpolate(signal, length, mode="linear")
    assert memory("VmHWM") < 200 * MIB


def test_tables_for_resizing_are_bounded_in_bytes():
    run_alone(_long_recordings)


def _come_and_go():
    def work():
        x = ft.ones(4, requires_grad=True)
        sum(x * 2 for _ in range(1000)).sum().backward()

    sizes = []
    for _ in range(60):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        sizes.append(memory("VmRSS"))
    # Each keeps about 1 MiB of freed allocations for as long as it lives.
    assert sizes[-1] - sizes[10] < 12 * MIB


def test_a_thread_that_ends_leaves_no_memory_behind():
    run_alone(_come_and_go, MALLOC_ARENA_MAX="1")
