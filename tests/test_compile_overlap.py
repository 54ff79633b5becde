"""The pool runs a compiled model's kernels while its Python goes on, and nobody can tell."""

import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from support import assert_equal, assert_same_bits_on_any_threads, threads
from support.compiled import assert_alike, images

# Enough for the queue to be handed over several times in each pass.
DEPTH = 12


@pytest.fixture(autouse=True, params=[1, 3])
def any_threads(request):
    """With one thread, work that was handed over has not even begun."""
    with threads(request.param):
        yield


def blocks():
    """Every third has layers that no plan can fuse."""

    def block(index):
        norm = (
            [nn.GroupNorm(2, 8), nn.AvgPool2d(3, 1, 1)] if index % 3 == 2 else [nn.BatchNorm2d(8)]
        )
        return nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, bias=False), *norm, nn.Tanh())

    ft.manual_seed(0)
    return nn.Sequential(*map(block, range(DEPTH)))


def interrupted(model, depth, interruption):
    """Calls `interruption(results so far)` after so many blocks."""

    def forward(x):
        results = [x]
        for index, block in enumerate(model):
            if index == depth:
                interruption(results)
            results.append(results[-1] + block(results[-1]))
        return results[-1]

    return forward


def on_another_thread(action):
    def call(results):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(action, results).result()

    return call


def training_step(model):
    x = images().requires_grad_()
    y = model(x)
    y.backward(images(1))
    return [y, x.grad, *(p.grad.clone() for p in model.parameters()), *model.buffers()]


def test_two_steps_add_up_their_gradients():
    def scenario(wrap):
        model = wrap(blocks())
        training_step(model)
        return training_step(model)

    assert_alike(scenario)


def test_the_bits_depend_on_neither_the_threads_nor_a_profile():
    assert_same_bits_on_any_threads(lambda: training_step(ft.compile(blocks())))
    with ft.profile():
        profiled = training_step(ft.compile(blocks()))
    for got, expected in zip(training_step(ft.compile(blocks())), profiled, strict=True):
        assert_equal(got, expected)


def convolutions_in(work):
    with ft.profile() as times:
        work()
    return sum(step.name.count("conv 3x3") for step in times.steps)


def convolutions_left(x):
    """Those that have not run when the model's Python comes to its last block."""
    left = []

    def ask(results):
        left.append(convolutions_in(lambda: results[-1].sum().item()))

    with threads(1):
        ft.compile(interrupted(blocks(), DEPTH - 1, ask))(x)
    return left[0]


def test_python_waits_for_no_layer_of_a_small_step():
    assert convolutions_left(images()) == DEPTH - 1


def test_python_is_never_more_than_a_few_large_layers_ahead():
    assert 0 < convolutions_left(ft.randn(2, 8, 400, 400)) < DEPTH // 2


UNFUSED = {
    "max_pool2d": lambda x: F.max_pool2d(x, 2),
    "max_pool2d with indices": lambda x: F.max_pool2d(x, 3, 2, return_indices=True)[0],
    "avg_pool2d": lambda x: F.avg_pool2d(x, 2),
    "group_norm": lambda x: F.group_norm(x, 2),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "softmax": lambda x: x.softmax(-1),
    "interpolate": lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
    "dropout": F.dropout,
    "sum": lambda x: x.sum().expand(x.shape) * x / 1e4,
    "pad": lambda x: F.pad(x, (1, 2), value=1.0),
    "slice": lambda x: x[:, 1:, ::2, 3],
    "diagonal": lambda x: x.diagonal(0, 2, 3),
    "where": lambda x: ft.where((x > 0) & (x < 0.5), x, 2 * x),
    "mask as numbers": lambda x: x * (x > 0).float(),
    "float64": lambda x: (x.double() * 3).float(),
    "linear": lambda x: F.linear(x.flatten(1), ft.ones(3, x[0].numel())),
}


@pytest.mark.parametrize("op", UNFUSED.values(), ids=UNFUSED)
def test_an_op_that_cannot_be_fused_waits_in_both_passes(op):
    def step(x):
        with ft.profile() as times:
            y = op(x.tanh()).sin()
            (gradient,) = ft.autograd.grad(y, x, y.detach())
        ran.append([step.name for step in times.steps if "tanh" in step.name])
        return [y, gradient]

    def scenario(wrap):
        ft.manual_seed(0)
        return wrap(step)(images().requires_grad_())

    ran = []
    with threads(1):
        assert_alike(scenario)
    compiled, plain = ran
    assert plain
    assert not compiled


def test_a_recording_does_not_see_an_op_that_has_waited():
    def scenario(wrap):
        def forward(x):
            # No other test has left the tables for this size in the cache.
            constant = F.interpolate(x * 2, size=(37, 59), mode="bilinear")
            return ft.freeze(lambda y: y + constant, ft.ones(59))(ft.ones(59))

        return wrap(forward)(images())

    assert_alike(scenario)


def test_the_gradient_of_a_weight_norm_follows_that_of_its_layer():
    def scenario(wrap):
        ft.manual_seed(0)
        convs = [nn.utils.parametrizations.weight_norm(nn.Conv2d(8, 8, 1)) for _ in range(3)]
        return training_step(wrap(nn.Sequential(*convs)))

    assert_alike(scenario)


@pytest.mark.parametrize("written", range(DEPTH - 1))
def test_a_write_makes_no_layer_run_twice(written):
    model = blocks()
    forward = interrupted(model, DEPTH - 1, lambda _: model[written][0].weight.zero_())
    with ft.no_grad():
        assert convolutions_in(lambda: ft.compile(forward)(images())) == DEPTH


@pytest.mark.parametrize("elsewhere", [False, True])
@pytest.mark.parametrize("write", [ft.Tensor.zero_, lambda x: x.numpy().fill(0)])
@pytest.mark.parametrize("depth", range(1, DEPTH))
def test_a_write_misses_the_layers_before_it(depth, write, elsewhere):
    def scenario(wrap):
        model = blocks()

        def overwrite(results):
            for block in model[:depth]:
                write(block[0].weight.detach())

        forward = interrupted(
            model, depth, on_another_thread(overwrite) if elsewhere else overwrite
        )
        with ft.no_grad():
            return [wrap(forward)(images()), *model.buffers()]

    assert_alike(scenario)


@pytest.mark.parametrize("elsewhere", [False, True])
@pytest.mark.parametrize("depth", range(1, DEPTH))
def test_earlier_results_can_be_read_and_written(depth, elsewhere):
    def scenario(wrap):
        seen = []

        def touch(results):
            seen.extend(ft.tensor(result.tolist()) for result in results[depth // 2 :: 3])
            results[-2].zero_()

        forward = interrupted(blocks(), depth, on_another_thread(touch) if elsewhere else touch)
        with ft.no_grad():
            return [wrap(forward)(images()), *seen]

    assert_alike(scenario)


@pytest.mark.parametrize("depth", range(1, 7))
def test_a_write_waits_for_another_thread_that_computes_the_same_values(depth):
    def scenario(wrap):
        model, later, jobs = blocks(), blocks(), []
        has_queued, has_written = threading.Event(), threading.Event()

        def wait(_):
            has_queued.set()
            assert has_written.wait(60)

        def share_and_write(results):
            # By then it has handed the pool its first part, and not yet its second.
            go_on = ft.no_grad()(wrap(interrupted(later, 5, wait)))
            jobs.append(pool.submit(go_on, results[1]))
            assert has_queued.wait(60)
            model[0][0].weight.detach().zero_()
            has_written.set()

        # With gradients on, the result of each convolution is stored.
        with ThreadPoolExecutor(1) as pool:
            return [wrap(interrupted(model, depth, share_and_write))(images()), jobs[0].result()]

    assert_alike(scenario)


@pytest.mark.parametrize("depth", range(1, DEPTH))
def test_an_exception_loses_no_result(depth):
    def scenario(wrap):
        model, kept = blocks(), []

        def fail(results):
            kept.extend(results)
            raise KeyError("mine")

        with pytest.raises(KeyError, match="mine"):
            wrap(interrupted(model, depth, fail))(images())
        return [*kept, *model.buffers()]

    assert_alike(scenario)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("depth", range(1, DEPTH))
def test_a_forked_child_finds_the_results_and_no_lock(depth):
    model, exits = blocks(), []

    def in_child(results):
        for parameter in model.parameters():
            parameter.detach().zero_()
        sys.exit(not ft.allclose(results[-1], expected[-1], atol=1e-3))

    def fork(results):
        context = multiprocessing.get_context("fork")
        child = context.Process(target=in_child, args=[results], daemon=True)
        child.start()
        child.join(60)
        exits.append(child.exitcode)

    # So large that the pool is still at work when the fork comes.
    expected, x = [], ft.randn(2, 8, 256, 256)
    with ft.no_grad():
        interrupted(model, depth, expected.extend)(x)
        ft.compile(interrupted(model, depth, fork))(x)
    assert exits == [0]
