"""`.data` may be swapped at any moment. An op then raises, or computes with what it saw.

Each scenario runs in a process of its own, so that a crash is only a failure.
"""

import contextlib
import functools
import itertools
import math
import sys
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import faltung as ft
import faltung.nn.functional as F
from hard_use.limits import attempting, is_thorough, linux, run_alone
from support import as_array, assert_close, sample

pytestmark = linux

IMAGE, SIGNAL, CHANNELS = (2, 8, 6, 6), (2, 8, 20), (8,)
# An op of each family of kernels, and the shapes of its inputs. A list stands for indices, and a
# first size of 2 for the batch.
OPS = {
    "unary": (F.silu, IMAGE),
    "binary": (ft.mul, IMAGE, (8, 1, 1)),
    "ternary": (ft.lerp, IMAGE, IMAGE, (6,)),
    "cast": (lambda x: x.to(ft.float64, copy=True), IMAGE),
    "sum": (lambda x: x.sum(1), IMAGE),
    "mean": (lambda x: x.mean(-1), IMAGE),
    "amax": (lambda x: x.amax(1), IMAGE),
    "var": (lambda x: x.var(1), IMAGE),
    "cumsum": (lambda x: x.cumsum(1), IMAGE),
    "argsort": (lambda x, keys: x * keys.argsort(1, stable=True), IMAGE, IMAGE),
    "softmax": (lambda x: x.softmax(1), IMAGE),
    "reshape": (lambda x: x.reshape(2, -1).clone(), IMAGE),
    "slice": (lambda x: x[:, 2:7].clone(), IMAGE),
    "unfold": (lambda x: x.unfold(2, 3, 2).clone(), SIGNAL),
    "flip": (lambda x: x.flip(1), IMAGE),
    "cat": (lambda a, b: ft.cat([a, b], 1), IMAGE, IMAGE),
    "pad": (lambda x: F.pad(x, (1, 2)), IMAGE),
    "reflect": (lambda x: F.pad(x, (2, 1, 1, 1), "reflect"), IMAGE),
    "interpolate": (lambda x: F.interpolate(x, (9, 9), mode="bilinear"), IMAGE),
    "gather": (lambda x, index: x.gather(1, index), SIGNAL, [2, 3, 20]),
    "index_select": (lambda x, index: x.index_select(1, index), SIGNAL, [5]),
    "scatter_add": (lambda x, i, y: x.scatter_add(1, i, y), SIGNAL, [2, 3, 20], (2, 3, 20)),
    "copy_": (lambda x: ft.zeros(IMAGE).copy_(x), IMAGE[1:]),
    "matmul": (ft.matmul, SIGNAL, (20, 9)),
    "linear": (F.linear, (5, 20), (8, 20), CHANNELS),
    "conv1d": (F.conv1d, SIGNAL, (8, 8, 3), CHANNELS),
    "conv2d": (F.conv2d, IMAGE, (8, 8, 3, 3), CHANNELS),
    "depthwise": (functools.partial(F.conv2d, groups=8), IMAGE, (8, 1, 3, 3), CHANNELS),
    "conv_transpose2d": (F.conv_transpose2d, IMAGE, (8, 8, 2, 2), CHANNELS),
    "local_conv2d": (F.local_conv2d, IMAGE, (4, 4, 3, 8, 3, 3), (3, 4, 4)),
    "max_pool2d": (lambda x: F.max_pool2d(x, 2), IMAGE),
    "avg_pool2d": (lambda x: F.avg_pool2d(x, 2), IMAGE),
    "adaptive_max_pool2d": (lambda x: F.adaptive_max_pool2d(x, 4), IMAGE),
    "adaptive_avg_pool2d": (lambda x: F.adaptive_avg_pool2d(x, 4), IMAGE),
    "prob_max_pool2d": (lambda x, noise: F.prob_max_pool2d(x, 2, noise=noise), IMAGE, IMAGE),
    "batch_norm": (lambda x, *a: F.batch_norm(x, None, None, *a, True), IMAGE, CHANNELS, CHANNELS),
    "running statistics": (lambda x, m, v: F.batch_norm(x, m.data, v.data), IMAGE, (8,), (8,)),
    "norm, add and relu": (
        lambda x, w, skip: (F.batch_norm(x, None, None, w, training=True) + skip).relu(),
        *(IMAGE, CHANNELS, IMAGE),
    ),
    "relu and pool": (lambda x: F.max_pool2d(x.relu(), 2), IMAGE),
    "group_norm": (lambda x, *affine: F.group_norm(x, 2, *affine), IMAGE, CHANNELS, CHANNELS),
    "layer_norm": (lambda x, *affine: F.layer_norm(x, (20,), *affine), SIGNAL, (20,), (20,)),
    "response_norm": (lambda x: F.response_norm(x, 3), IMAGE),
}


def whole_numbers(*shape):
    """Every dtype holds them exactly, and they are valid indices."""
    return sample(*shape, dtype=np.int64, low=1, high=3)


def fenced(array, dtype):
    """A tensor with poison behind it, for a kernel that reads too far."""
    memory = ft.full((array.size + 2000,), math.nan if dtype.is_floating_point else 99, dtype=dtype)
    return memory[: array.size].view(array.shape).copy_(ft.tensor(array))


def with_shape(change):
    return lambda x: fenced(whole_numbers(*change(tuple(x.shape))), x.dtype)


def with_dtype(dtype):
    return lambda x: fenced(as_array(x), dtype)


# Each makes a replacement for a tensor. Those that keep the number of elements keep the values.
SWAPS = {
    "shorter": with_shape(lambda shape: (*shape[:-1], shape[-1] // 2)),
    "fewer": with_shape(lambda shape: (1, *shape[1:])),
    "tiny": with_shape(lambda shape: [1] * len(shape)),
    "larger": with_shape(lambda shape: [2 * n + 1 for n in shape]),
    "lower rank": with_shape(lambda shape: shape[1:]),
    "scalar": with_shape(lambda shape: ()),
    "empty": with_shape(lambda shape: (0, *shape[1:])),
    "higher rank": lambda x: x.detach().clone()[None],
    "other strides": lambda x: x.detach().movedim(0, -1).contiguous().movedim(-1, 0),
    **{str(dtype): with_dtype(dtype) for dtype in (ft.float64, ft.bfloat16, ft.int64, ft.uint8)},
}


def inputs_of(name, batch=2):
    return [
        fenced(
            whole_numbers(batch if shape[0] == 2 else shape[0], *shape[1:]),
            ft.int64 if isinstance(shape, list) else ft.float32,
        )
        for shape in OPS[name][1:]
    ]


def forward(name):
    """The op's inputs as leaves, its result, and a gradient for that."""
    inputs = [x.requires_grad_(x.is_floating_point()) for x in inputs_of(name)]
    y = OPS[name][0](*inputs)
    return inputs, y, fenced(whole_numbers(*y.shape), y.dtype)


@functools.cache
def gradients(name):
    inputs, y, seed = forward(name)
    y.backward(seed)
    return [x.grad for x in inputs]


@contextlib.contextmanager
def may_raise():
    try:
        yield
    except (ValueError, TypeError, IndexError, RuntimeError) as error:
        assert "internal error" not in str(error)  # noqa: PT017


def assert_one_of(got, *options):
    # A gradient may have been rounded to a dtype that was swapped in.
    tolerance = 2**-7 if got is not None and got.dtype == ft.bfloat16 else None
    for option in options:
        with contextlib.suppress(AssertionError):
            assert (got is None) == (option is None)
            return got is None or assert_close(got, option, tolerance)
    raise AssertionError(f"garbage: {got!r}")


def assert_unharmed(name, inputs):
    for x, expected in zip(inputs, gradients(name), strict=True):
        assert_one_of(x.grad, expected)


def swap(tensor, replacement):
    tensor.data = replacement(tensor)


def inputs_before_backward(name, replacement):
    """The graph holds the values that forward saw."""
    for place in range(len(OPS[name]) - 1):
        inputs, y, seed = forward(name)
        with may_raise():
            swap(inputs[place], replacement)
            y.backward(seed)
            for x, expected in zip(inputs, gradients(name), strict=True):
                assert_one_of(x.grad, expected, *[None] * (x is inputs[place]))
                assert x.grad is None or (x.grad.shape, x.grad.dtype) == (x.shape, x.dtype)


def inputs_before_the_result_is_read(name, replacement):
    """Some results are computed only when they are needed."""
    for place in range(len(OPS[name]) - 1):
        y = OPS[name][0](*(inputs := inputs_of(name)))
        swap(inputs[place], replacement)
        assert_close(y.relu(), OPS[name][0](*inputs_of(name)).relu())


def result_before_backward(name, replacement):
    inputs, y, seed = forward(name)
    loss = (y * seed).sum()
    with may_raise():
        swap(y, replacement)
        loss.backward()
        assert_unharmed(name, inputs)


def gradient_in_a_hook(name, replacement):
    for hook in lambda grad: swap(grad, replacement), replacement:
        inputs, y, seed = forward(name)
        y.register_hook(hook)
        with may_raise():
            y.backward(seed)
            assert_unharmed(name, inputs)


def gradient_kept_for_a_later_hook(name, replacement):
    """The later hook is on the same tensor, on a branch that runs in between, or on an input."""
    for keeps, changes in itertools.product(("sum", "result"), ("result", "branch", "input")):
        (inputs, y, seed), kept = forward(name), []
        branch = ft.zeros_like(y, requires_grad=True) * 1
        tensors = {"sum": y + branch, "result": y, "branch": branch, "input": inputs[0]}
        tensors[keeps].register_hook(lambda g, kept=kept: (kept.append(g), g)[1])
        tensors[changes].register_hook(
            lambda _, kept=kept: swap(kept[0], replacement) if kept else None
        )
        with may_raise():
            tensors["sum"].backward(seed)
            assert_unharmed(name, inputs)


def seed_in_a_hook(name, replacement):
    """The other root's hook may run while the seed waits for its turn."""
    for step in 1, -1:
        (inputs, y, seed), other = forward(name), ft.ones((), requires_grad=True) * 1
        for tensor in y, other:
            tensor.register_hook(lambda _, seed=seed: swap(seed, replacement))
        with may_raise():
            ft.autograd.backward([y, other][::step], [seed, ft.ones(())][::step])
            assert_unharmed(name, inputs)


def gradient_of_a_function(name, replacement):
    """It is swapped before the function returns it, or by a hook after that."""
    for is_late in False, True:
        (inputs, y, seed), kept = forward(name), []

        class Passes(ft.autograd.Function):
            @staticmethod
            def forward(ctx, a, b):
                return a + b

            @staticmethod
            def backward(ctx, grad, kept=kept, is_late=is_late):
                kept.append(grad.clone())
                if not is_late:
                    swap(kept[0], replacement)
                return kept[0], grad

        branch = ft.zeros_like(y, requires_grad=True) * 1
        if is_late:
            branch.register_hook(lambda _, kept=kept: swap(kept[0], replacement))
        with may_raise():
            Passes.apply(y, branch).backward(seed)
            assert_unharmed(name, inputs)


def result_of_a_function(name, replacement):
    class Swaps(ft.autograd.Function):
        @staticmethod
        def forward(ctx, y):
            ctx.result = y.clone()
            ctx.save_for_backward(ctx.result)
            return ctx.result

        @staticmethod
        def backward(ctx, grad):
            for tensor in ctx.result, *ctx.saved_tensors:
                swap(tensor, replacement)
            return grad

    inputs, y, seed = forward(name)
    with may_raise():
        Swaps.apply(y).backward(seed)
        assert_unharmed(name, inputs)


def grad_before_it_is_added_to(name, replacement):
    for place, expected in enumerate(gradients(name)):
        inputs, y, seed = forward(name)
        if expected is not None:
            inputs[place].grad = ft.ones_like(expected)
            with may_raise():
                swap(inputs[place].grad, replacement)
                before = inputs[place].grad.clone()
                y.backward(seed)
                assert_one_of(inputs[place].grad, before + expected)


OPTIMIZERS = {
    "SGD": functools.partial(ft.optim.SGD, momentum=0.5),
    "Adam": functools.partial(ft.optim.Adam, amsgrad=True),
    "AdamW": ft.optim.AdamW,
    "RMSprop": functools.partial(ft.optim.RMSprop, momentum=0.5),
    "Adagrad": ft.optim.Adagrad,
    "Adadelta": ft.optim.Adadelta,
}


def stepped(name):
    """An optimiser after one step, and all the tensors that its next one takes."""
    weight = fenced(whole_numbers(8, 30), ft.float32).requires_grad_()
    weight.grad = fenced(whole_numbers(8, 30), ft.float32)
    (optimizer := OPTIMIZERS[name]([weight], lr=0.01)).step()
    state = [value for value in optimizer.state[weight].values() if ft.is_tensor(value)]
    return optimizer, [weight, weight.grad, *state]


def assert_is_no_garbage(tensors):
    """A step makes nothing as large as the poison, and no NaN."""
    for tensor in tensors:
        assert (np.abs(as_array(tensor)) < 50).all()


def optimizer_state(name, replacement):
    for place in range(len(stepped(name)[1])):
        optimizer, tensors = stepped(name)
        with may_raise():
            swap(tensors[place], replacement)
            optimizer.step()
        assert_is_no_garbage(tensors)


SCENARIOS = [
    inputs_before_backward,
    inputs_before_the_result_is_read,
    result_before_backward,
    gradient_in_a_hook,
    gradient_kept_for_a_later_hook,
    seed_in_a_hook,
    gradient_of_a_function,
    result_of_a_function,
    grad_before_it_is_added_to,
    optimizer_state,
]


def _each_swap_then_random_ones(scenario, step, examples):
    ft.set_num_threads(1)
    run, names = globals()[scenario], list(OPTIMIZERS if scenario == "optimizer_state" else OPS)
    for name, kind in [*itertools.product(names, SWAPS)][::step]:
        attempting(f"{name}, {kind}")
        run(name, SWAPS[kind])

    @settings(max_examples=examples, deadline=None, derandomize=True, database=None)
    @given(st.sampled_from(names), st.lists(st.integers(0, 9), min_size=1, max_size=5))
    def check(name, shape):
        attempting(f"{name}, {shape}")
        run(name, with_shape(lambda _: shape))

    check()


@pytest.mark.parametrize("scenario", [scenario.__name__ for scenario in SCENARIOS])
def test_a_swap_is_an_error_or_does_no_harm(scenario):
    run_alone(
        _each_swap_then_random_ones, scenario, 1 if is_thorough() else 3, settings().max_examples
    )


RACED = ["shorter", "lower rank", "empty", "faltung.uint8"]


def race(job, tensor, other, rounds):
    """The results of `job`, while another thread gives `tensor` its data and `other` in turns.

    A call counts as a round if it returns and that thread ran meanwhile, which takes a free core.
    """
    own, stop, swaps, results = tensor.data, threading.Event(), 0, []

    def work():
        nonlocal swaps
        while not stop.is_set():
            with contextlib.suppress(RuntimeError, TypeError):
                tensor.data = other
                tensor.data = own
            swaps += 1

    (thread := threading.Thread(target=work)).start()
    try:
        for _ in range(20 * rounds):
            before = swaps
            with may_raise():
                results.append(job())
                rounds -= swaps > before
            if not rounds:
                break
    finally:
        stop.set(), thread.join()
    return results


def distinct(tensors):
    return {(x.shape, as_array(x).tobytes()): x for x in tensors}.values()


def _race_ops(rounds):
    ft.set_num_threads(1), sys.setswitchinterval(1e-5)
    for name, (op, *shapes) in OPS.items():
        # Large, so that the other thread has time to act while the op runs.
        expected = op(*inputs_of(name, 32))
        for place, kind in itertools.product(range(len(shapes)), RACED):
            attempting(f"{name}, input {place}, {kind}", 60)
            inputs, options = inputs_of(name, 32), [expected]
            other = SWAPS[kind](inputs[place])
            with may_raise():
                options.append(op(*inputs[:place], other, *inputs[place + 1 :]))
            for y in distinct(race(functools.partial(op, *inputs), inputs[place], other, rounds)):
                assert_one_of(y, *options)


def _race_backward(rounds):
    ft.set_num_threads(1), sys.setswitchinterval(1e-5)
    for name, kind in itertools.product(OPS, RACED):
        attempting(f"{name}, {kind}", 60)
        inputs, y, seed = forward(name)
        job = functools.partial(ft.autograd.grad, y, inputs[0], seed, retain_graph=True)
        for got in distinct(grad for (grad,) in race(job, seed, SWAPS[kind](seed), rounds)):
            assert_one_of(got, gradients(name)[0])


def _race_steps(rounds):
    ft.set_num_threads(1), sys.setswitchinterval(1e-5)
    for name, kind in itertools.product(OPTIMIZERS, RACED):
        for place in range(len(stepped(name)[1])):
            attempting(f"{name}, tensor {place}, {kind}", 60)
            optimizer, tensors = stepped(name)
            # Tiny, since state that is swapped for zeros rightly makes a step of 1 / eps.
            optimizer.param_groups[0]["lr"] = 1e-12
            race(optimizer.step, tensors[place], SWAPS[kind](tensors[place]), rounds)
            assert_is_no_garbage(tensors[:1])


@pytest.mark.parametrize("races", [_race_ops, _race_backward, _race_steps])
def test_swaps_from_another_thread(races):
    run_alone(races, 200 if is_thorough() else 15)


def _shrink_a_large_gradient():
    y = ft.nn.Conv2d(8, 8, 3)(ft.randn(16, 8, 256, 256))
    y.register_hook(lambda grad: swap(grad, lambda grad: grad.data[:1, :, :4, :4].clone()))
    with pytest.raises(RuntimeError, match="shape") as refusal:
        y.sum().backward()
    assert "internal error" not in str(refusal.value)


def test_a_hook_that_shrinks_its_gradient_is_an_error():
    run_alone(_shrink_a_large_gradient)
