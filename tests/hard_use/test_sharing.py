"""One model under eight Python threads, and forks in the middle of it."""

import copy
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from hard_use.limits import is_thorough, linux, run_alone
from support import assert_close, assert_equal, run_python, threads

THREADS = 8


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv1d(2, 24, 5, padding=2)
        self.second = nn.utils.weight_norm(nn.Conv1d(24, 24, 3, padding=2, dilation=2))
        self.norm, self.groups = nn.BatchNorm1d(24), nn.GroupNorm(3, 24)
        self.last = nn.Linear(24, 3)

    def forward(self, x):
        x = F.interpolate(self.first(x), scale_factor=2, mode="linear")
        x = F.relu(self.norm(self.second(x)) + x)
        return self.last(self.groups(F.max_pool1d(x, 2)).mean(2))


def on_each_thread(work):
    start = threading.Barrier(THREADS)
    with threads(3), ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(lambda number: (start.wait(), work(number))[1], range(THREADS)))


@pytest.fixture
def inputs():
    return [ft.randn(2, 2, 40 + 101 * number) for number in range(THREADS)]


@pytest.mark.parametrize("freezes", [False, True])
def test_inference_gives_each_thread_the_bits_that_it_gets_alone(inputs, freezes):
    model = Net().eval()
    run = ft.freeze(model, inputs[0]) if freezes else ft.no_grad()(model)
    for x, outputs in zip(inputs, on_each_thread(lambda n: [run(inputs[n]) for _ in range(20)])):  # noqa: B905
        for output in outputs:
            assert_equal(output, run(x))


def test_backward_passes_lose_no_gradient_and_no_count(inputs):
    model, rounds = Net().double(), 10
    alone = copy.deepcopy(model)

    def train(net, number):
        for _ in range(rounds):
            net(inputs[number].double()).square().sum().backward()

    on_each_thread(lambda number: train(model, number))
    for number in range(THREADS):
        train(alone, number)
    for shared, expected in zip(model.parameters(), alone.parameters(), strict=True):
        assert_close(shared.grad + 1, expected.grad + 1)
    assert model.norm.num_batches_tracked == THREADS * rounds


def test_a_step_by_one_thread_is_an_error_in_the_others_and_never_a_wrong_gradient():
    weight = nn.Parameter(ft.ones(8, 8, 3))

    def work(number):
        for _ in range(200):
            if number == 0:
                weight.detach().neg_()
                continue
            x = ft.ones(1, 8, 300, requires_grad=True)
            y = F.conv1d(x, weight)
            try:
                (grad,) = ft.autograd.grad(y.sum(), x)
            except RuntimeError as error:
                assert "in place" in str(error)  # noqa: PT017
            else:
                assert grad[0, 0, 9] == y[0, 0, 9]

    on_each_thread(work)


def _train(model, optimizer, x):
    optimizer.zero_grad()
    loss = model(x).square().sum()
    loss.backward()
    optimizer.step()
    return loss.item()


def _fork_while_training(forks):
    ft.set_num_threads(3)
    model, x, stop = Net(), ft.randn(8, 2, 500), threading.Event()
    pair = ft.zeros(2, 300_000)
    # A hook that waits for a fork must not hold that fork up.
    forked, hooked = threading.Semaphore(0), ft.ones(1, requires_grad=True)
    hooked.register_hook(lambda _: forked.acquire() and None)
    jobs = [
        lambda: model(x).sum().backward(),
        lambda: (model(x).sum().backward(), ft.rand(100_000)),
        lambda: pair.add_(1),
        lambda: (hooked * 2).backward(),
    ]

    def repeat(job):
        while not stop.is_set():
            job()

    with ThreadPoolExecutor(len(jobs)) as pool:
        running = [pool.submit(repeat, job) for job in jobs]
        try:
            for _ in range(forks):
                model(x)
                if not (child := os.fork()):
                    signal.alarm(200)
                    optimizer = ft.optim.SGD(model.parameters(), lr=1e-3)
                    losses = [_train(model, optimizer, x) for _ in range(2)]
                    is_whole = ft.equal(pair[0], pair[1]) and ft.rand(1) < 1
                    os._exit(0 if losses[1] < losses[0] and is_whole else 1)
                forked.release()
                assert os.waitpid(child, 0)[1] == 0
        finally:
            stop.set()
            forked.release(2)
        for job in running:
            job.result()


@linux
def test_a_child_forked_while_other_threads_compute_can_train():
    run_alone(_fork_while_training, 300 if is_thorough() else 6)


@pytest.mark.parametrize(
    "waiting",
    [
        "x.register_hook(lambda grad: time.sleep(0.001)); step = lambda: (x * 2).sum().backward()",
        "step = lambda: Slow.apply(x).sum().backward()",
    ],
    ids=["hook", "function"],
)
def test_the_program_ends_cleanly_while_a_daemon_thread_is_called_back(waiting):
    code = f"""
        import threading, time, faltung as ft
        class Slow(ft.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)
            backward = staticmethod(lambda ctx, grad: time.sleep(0.001) or grad)
        x = ft.ones(4, requires_grad=True)
        {waiting}
        threading.Thread(target=lambda: [step() for _ in range(10**9)], daemon=True).start()
        time.sleep(0.1)
    """
    assert [run_python(code).stderr for _ in range(3)] == [""] * 3
