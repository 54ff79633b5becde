"""The command buffer of `compile` and `fit`: launches that wait for a graph give the same bits."""

import random
import threading

import numpy as np
import pytest

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from faltung._core.runtime import buffering_step
from faltung._native import cuda_graph_launches

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]


@pytest.fixture(autouse=True)
def _without_earlier_graphs(gpu):
    ft.cuda.empty_cache()


def check(scenario):
    """Runs `scenario(wrap)` with and without buffering. Returns how many graphs were launched."""
    before, outcomes = cuda_graph_launches(), []
    for wrap in (lambda step: step, buffering_step()):
        ft.manual_seed(1)
        random.seed(1)
        outcomes.append([value.tolist() for value in [*scenario(wrap), ft.rand(3)]])
    assert outcomes[0] == outcomes[1]
    return cuda_graph_launches() - before


def unsteady_steps(device):
    """Steps that depend on the host, or make it wait."""
    on_cpu, numbers, state = ft.ones(3), np.zeros(3, np.float32), [ft.ones(3, device=device)]
    optimizer = ft.optim.SGD([ft.ones(1, device=device, requires_grad=True)])

    def rebind(x):
        state[0] = state[0] + x
        return state[0]

    def upload(x):
        numbers[0] += 1
        return x + ft.tensor(numbers, device="cuda")

    return {
        "item": lambda x: x / x.sum().item(),
        "mask": lambda x: x[x > 0],
        "wait": lambda x: ft.cuda.synchronize() or x,
        "export": lambda x: ft.from_dlpack(x),
        "upload": lambda x: x + on_cpu.add_(1).cuda(),
        "changing_upload": upload,
        "host_noise": lambda x: x * ft.rand(1).item(),
        "python_noise": lambda x: x * random.random(),
        "branch": lambda x: x.exp() if random.random() < 0.5 else x + 1,
        "seed": lambda x: ft.manual_seed(0) and x + ft.rand_like(x),
        "rebinding": rebind,
        "closure": lambda x: optimizer.step(lambda: x),
    }


@pytest.mark.parametrize("name", unsteady_steps("cpu"))
def test_a_step_that_involves_the_host(name):
    def scenario(wrap):
        middle = unsteady_steps("cuda")[name]
        step = wrap(lambda x: middle(x * 2 + 1) * 3 + 1)
        return [step(ft.randn(3).cuda()) for _ in range(6)]

    assert check(scenario) >= 4


def test_one_graph_serves_other_sizes_and_numbers():
    def scenario(wrap):
        step = wrap(lambda x, scale: F.dropout(x * scale) + 1)
        return [step(ft.randn(4 * size).cuda(), size / 2) for size in (1, 900, 3, 2000, 2)]

    assert check(scenario) == 4


def test_an_upload_into_a_recycled_block_waits_for_its_last_reader():
    def scenario(wrap):
        @wrap
        def step(x):
            y = (x + 1) * 2 * 3
            return y + ft.tensor([5.0, 6.0, 7.0], device="cuda") * 2

        return [step(ft.randn(3).cuda()) for _ in range(4)]

    assert check(scenario) == 6


def test_a_step_that_raises_has_done_its_work_so_far():
    counter = ft.zeros(1, device="cuda")

    @buffering_step()
    def step():
        counter.add_(1).add_(1)
        raise KeyError("from the step")

    for _ in range(3):
        with pytest.raises(KeyError, match="from the step"):
            step()
    before = cuda_graph_launches()
    assert [counter.add_(1).add_(1).item() for _ in range(2)] == [8, 10]
    assert cuda_graph_launches() == before


def test_another_thread_works_on_the_tensors_of_an_open_step():
    counter, seen = ft.zeros(1, device="cuda"), []

    @buffering_step()
    def step(x):
        counter.add_(x).add_(x)
        thread = threading.Thread(target=lambda: seen.append(counter.mul_(2).item()))
        thread.start()
        thread.join()
        return counter + 1

    assert [step(ft.ones(1, device="cuda")).item() for _ in range(4)] == [5, 13, 29, 61]
    assert seen == [4, 12, 28, 60]


def test_threads_that_buffer_and_threads_that_replay():
    results = {}

    def count(start):
        wrap = ft.cuda.graph if start % 2 else buffering_step()
        step, x = wrap(lambda x: x + 2 - 1), ft.full((100,), start, device="cuda")
        for _ in range(50):
            x = step(x)
        results[start] = x.sum().item()

    threads = [threading.Thread(target=count, args=(start,)) for start in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {start: 100 * (start + 50) for start in range(4)}


def test_a_replay_takes_its_turn_among_buffered_launches():
    def scenario(wrap):
        replayed = ft.cuda.graph(lambda x: x * 2 + 1)
        step = wrap(lambda x: replayed(x + 1 + 1) * 3 * 4)
        yield from (step(ft.randn(3).cuda()) for _ in range(6))
        assert replayed.replays == 3

    check(scenario)


def test_a_compiled_model_has_graphs_for_both_passes():
    def scenario(compiled):
        ft.manual_seed(1)
        layers = nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout(0.3), nn.Flatten()
        model = nn.Sequential(*layers).cuda()
        optimizer = ft.optim.AdamW(model.parameters(), lr=0.1)
        forward = ft.compile(model) if compiled else model
        for _ in range(4):
            optimizer.zero_grad()
            x, y = ft.randn(4, 2, 10).cuda(), ft.randint(3, (4,)).cuda()
            before = cuda_graph_launches()
            F.cross_entropy(forward(x), y).backward()
            optimizer.step()
        state = [value.tolist() for value in model.state_dict().values()]
        return cuda_graph_launches() - before, state

    (none, expected), (graphs, actual) = scenario(False), scenario(True)
    assert (none, graphs) == (0, 2)
    assert actual == expected
