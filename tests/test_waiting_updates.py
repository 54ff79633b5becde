"""Under `compile`, updates of running statistics and gradients wait, and no program can tell."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from support import assert_close, run_python
from support.compiled import SHAPE, assert_alike, images, stack


def normalised(x, mean, variance):
    return F.batch_norm(x.sin(), mean, variance, training=True, momentum=0.3)


STATISTICS = {
    "read": lambda x, mean, var: normalised(x, mean, var) * (mean + var)[:, None, None],
    "read before": lambda x, mean, var: x * mean[:, None, None] + normalised(x, mean, var),
    "written": lambda x, mean, var: (normalised(x, mean, var), mean.mul_(2), var[:3].zero_()),
    "twice": lambda x, mean, var: normalised(normalised(x, mean, var), mean, var),
    "then used": lambda x, mean, var: F.batch_norm(normalised(x, mean, var), mean, var),
    "unused result": lambda x, mean, var: [normalised(x, mean, var), x][1],
    "through NumPy": lambda x, mean, var: (normalised(x, mean, var), ft.tensor(mean.numpy())),
    "one storage": lambda x, mean, var: (
        normalised(x, *(both := ft.stack([mean, var])).unbind()),
        both,
    ),
}


@pytest.mark.parametrize("is_lent", [False, True])
@pytest.mark.parametrize("name", STATISTICS)
def test_running_statistics_move_at_once_for_all_who_look(name, is_lent):
    def scenario(wrap):
        arrays = [np.linspace(1, top, 8, dtype=np.float32) for top in (2, 3)]
        running = [(ft.from_numpy if is_lent else ft.tensor)(array) for array in arrays]
        return wrap(STATISTICS[name])(images(), *running), running, [*map(ft.tensor, arrays)]

    assert_alike(scenario)


def test_running_statistics_move_even_if_the_call_fails():
    def scenario(wrap):
        norm = nn.BatchNorm2d(8)
        with pytest.raises(ZeroDivisionError):
            wrap(lambda x: (norm(x.sin()), 1 / 0))(images())
        return [*norm.buffers()]

    assert_alike(scenario)


def test_no_thread_loses_an_update_of_the_running_statistics():
    norm, x = nn.BatchNorm2d(8, momentum=0.01), images() + 5
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(ft.compile(norm), [x] * 100))
    assert_close(norm.running_mean, x.mean((0, 2, 3)) * (1 - 0.99**100))


READING_THREADS = """
    from concurrent.futures import ThreadPoolExecutor
    import faltung as ft

    norm, x = ft.nn.BatchNorm2d(8), ft.randn(4, 8, 20, 18)
    forward = ft.compile(lambda x: norm(norm(x.sin()) * norm.running_mean[:, None, None]).sum())
    with ft.no_grad(), ThreadPoolExecutor(4) as pool:
        print(sum(y.isfinite().item() for y in pool.map(forward, [x] * 4000)))
"""


def test_threads_may_read_the_running_statistics_that_others_move():
    assert run_python(READING_THREADS).stdout.strip() == "4000"


def test_no_thread_sees_the_running_statistics_half_moved():
    norm, x = nn.BatchNorm2d(4096, momentum=0.5), ft.ones(2, 4096, 1, 2)
    norm.running_mean.fill_(1)
    forward, rows = ft.compile(norm), ft.ones(16, 4096)

    def move_and_read(turn):
        if turn % 4 == 0:
            forward(x)
        return (rows * norm.running_mean).min().item()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(move_and_read, range(8000))) == {1}


def test_an_infinite_running_variance_stays_so():
    norm = nn.BatchNorm2d(8)
    norm.running_var.fill_(np.inf)
    ft.compile(norm)(images())
    assert norm.running_var.tolist() == [np.inf] * 8


def test_a_batch_norm_does_not_make_the_queue_run():
    model, x = stack(), images()
    with ft.profile() as profile:
        seen = []
        ft.compile(lambda x: (model(x), seen.extend(step.name for step in profile.steps)))(x)
    assert any("conv" in step.name for step in profile.steps)
    assert not any("conv" in name for name in seen)


def test_adding_to_gradients_leaves_the_fusion_as_it_is():
    model, x = stack(), images()

    def convolutions():
        with ft.profile() as profile:
            ft.compile(model)(x).sum().backward()
        return [step.name for step in profile.steps if "conv" in step.name]

    assert convolutions() == convolutions()


@pytest.mark.parametrize("is_lent", [False, True])
def test_gradients_add_up_at_once_for_all_who_look(is_lent):
    def scenario(wrap):
        model, seen = stack(), []
        last, run = model[6].weight, wrap(model)
        run(images()).square().mean().backward()
        before = last.grad.clone()
        shown = ft.from_numpy(last.grad.numpy()) if is_lent else last.grad
        model[3].weight.register_hook(lambda _: seen.append(shown.clone()))
        for seed in (1, 2):
            run(images(seed)).square().mean().backward()
        return before, seen, [layer.weight.grad for layer in model if hasattr(layer, "weight")]

    assert_alike(scenario)


def test_terms_of_gradients_do_not_pile_up():
    model, gain = stack(), ft.ones(*SHAPE, requires_grad=True)
    # Each hook makes the queue run. The term of `gain` is one that stays queued even so.
    for layer in (model[3], model[0]):
        layer.weight.register_hook(lambda grad: grad * grad.isfinite().all().item())
    for _ in range(2):
        loss = ft.compile(lambda x: (model(x) * gain).sum())(images())
        with ft.profile() as profile:
            loss.backward()
    names = [step.name for step in profile.steps]
    last_run = max(index for index, name in enumerate(names) if "weight_grad" in name)
    assert "add on (8, 16, 1, 1)" in names[:last_run]


def test_no_thread_loses_a_gradient():
    model, x = stack(), images()
    model(x).square().mean().backward()
    once = model[6].weight.grad.clone()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda x: ft.compile(model)(x).square().mean().backward(), [x] * 63))
    assert_close(model[6].weight.grad / 64, once)
