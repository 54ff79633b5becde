"""A compiled model gives what the plain model gives, whatever its Python does."""

import copy
import inspect
import io
import multiprocessing
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import faltung as ft
import faltung.nn.functional as F
from deploy.every_op import EXPRESSIONS
from deploy.every_op import compiled as parsed
from faltung import nn
from hard_use.limits import MIB, linux, memory, run_alone
from support import (
    LAYOUTS,
    as_tensor,
    assert_close,
    assert_equal,
    assert_same_bits_on_any_threads,
    lay_out,
    run_python,
    sample,
)
from support.compiled import SHAPE, assert_alike, images, stack
from support.recorded import assert_same, leaves


def with_gradients(outputs, inputs):
    outputs = leaves(outputs)
    terms = [(y * y.detach().cos()).mean() * 100 for y in outputs if y.requires_grad]
    grads = ft.autograd.grad(sum(terms), inputs, materialize_grads=True) if terms else ()
    return [*outputs, *grads]


def check_function(function, *arrays):
    def scenario(wrap):
        ft.manual_seed(0)
        inputs = [as_tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]
        return with_gradients(wrap(function)(*inputs), [x for x in inputs if x.requires_grad])

    assert_alike(scenario)


def steps(run):
    with ft.profile() as times:
        run()
    return [step.name for step in times.steps]


def test_elementwise_ops_run_as_one_step_in_both_passes():
    x = images().requires_grad_()
    function = ft.compile(lambda x: (x * 2 + 1).tanh() * 3)
    with ft.no_grad():
        assert steps(lambda: function(x)) == [f"mul+add+tanh+mul on ({x.numel()},)"]
    y, grad = function(x), images(1)
    assert len(steps(lambda: y.backward(grad))) == 1
    assert_close(x.grad, 6 * grad / (x * 2 + 1).cosh() ** 2)


def test_nothing_is_queued_after_the_call_even_if_that_fails():
    kept = []

    def failing(x):
        kept.append(x * 2 + 1)
        raise KeyError("mine")

    x = images()
    with pytest.raises(KeyError, match="mine"):
        ft.compile(failing)(x)
    assert len(steps(lambda: x * 2 + 1)) == 2
    assert_equal(kept[0], x * 2 + 1)


@pytest.mark.parametrize("dtype", [ft.float32, ft.bfloat16], ids=str)
def test_every_op_between_queued_values(dtype):
    def run(wrap, forward, inputs):
        def between(*inputs):
            results = forward(*(x * 1 if x.is_floating_point() else x for x in inputs))
            return [y * 1.5 if y.is_floating_point() else y for y in leaves(results)]

        ft.manual_seed(0)
        inputs = [x.to(dtype, copy=True) if x.is_floating_point() else x.clone() for x in inputs]
        variables = [x.requires_grad_() for x in inputs if x.is_floating_point()]
        return with_gradients(wrap(between)(*inputs), variables)

    checked = 0
    for expression in EXPRESSIONS:
        forward, inputs = parsed(expression)
        try:
            expected = run(lambda function: function, forward, inputs((3, 4, 28, 26)))
        except (ValueError, TypeError, RuntimeError):
            continue  # It needs another shape or dtype.
        try:
            assert_same(run(ft.compile, forward, inputs((3, 4, 28, 26))), expected)
        except AssertionError as error:
            raise AssertionError(expression) from error
        checked += 1
    assert checked > 0.8 * len(EXPRESSIONS)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dtype", [ft.float32, ft.float64], ids=str)
def test_training_steps(training, dtype):
    def scenario(wrap):
        model = wrap(stack().to(dtype)).train(training)
        optimizer = ft.optim.SGD(model.parameters(), 0.05, momentum=0.9)
        for step in range(3):
            optimizer.zero_grad()
            for part in range(2):
                model(images(2 * step + part).to(dtype)).square().mean().backward()
            optimizer.step()
        return [*model.state_dict().values(), *(p.grad for p in model.parameters())]

    assert_alike(scenario)


@pytest.mark.parametrize("rule", [ft.optim.SGD, ft.optim.Adam])
def test_a_whole_step_can_be_compiled(rule):
    def scenario(wrap):
        weight = nn.Parameter(images())
        optimizer = rule([weight], 0.1, weight_decay=0.1)

        def step(x):
            optimizer.zero_grad()
            y = (weight * x).tanh()
            y.sum().backward()
            optimizer.step()
            return y * weight

        return [wrap(step)(images(seed)) for seed in (1, 2, 3)]

    assert_alike(scenario)


def test_the_bits_do_not_depend_on_the_threads():
    def compute():
        model, x = stack(), ft.randn(8, 8, 56, 56, requires_grad=True)
        return with_gradients(ft.compile(model)(x), [x, *model.parameters()])

    assert_same_bits_on_any_threads(compute)


def test_statistics_far_from_zero():
    x = ft.tensor(sample(*SHAPE) + 1000)
    norm = ft.compile(lambda x: F.batch_norm(x * 1, None, None, training=True))
    assert_close(norm(x), norm(x.double()))


def test_weight_decay_and_momentum_leave_the_fusion_as_it_is():
    model, x = stack(), images()

    def steps():
        with ft.profile() as profile:
            ft.compile(model)(x).sum().backward()
        return [step.name for step in profile.steps]

    steps()
    before = steps()
    model.weight_decay(1e-4)
    model.update_grad_parameters(0.9)
    assert steps() == before


PEAK = """
    import os, pathlib, re
    import faltung as ft
    from faltung import nn

    def peak():
        return int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

    blocks = [(nn.Conv2d(32, 32, 1), nn.BatchNorm2d(32), nn.SiLU()) for _ in range(8)]
    model = nn.Sequential(*(layer for block in blocks for layer in block))
    x = ft.randn(4, 128, 128, 32).movedim(-1, 1).detach()
    before = peak()
    y = (ft.compile(model) if os.environ["COMPILED"] else model)(x)
    print((peak() - before) * 1024 / x.nbytes)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_block_keeps_one_tensor_instead_of_three():
    compiled, plain = (float(run_python(PEAK, COMPILED=flag).stdout) for flag in ("1", ""))
    assert compiled < 12 < 20 < plain


def _print_growth(step, rows):
    def forward(x):
        y = (x * 2)[:rows]
        for _ in range(200):
            y = step(y, ft.randn(1024, 1024))
        return y

    x = ft.randn(1024, 1024)
    before = memory("VmHWM")
    ft.compile(forward)(x)
    print(memory("VmHWM") - before)


def _print_growth_from_weights():
    _print_growth(lambda row, weight: (row @ weight).tanh(), 1)


def _print_growth_from_terms():
    _print_growth(ft.add, 1024)


@linux
@pytest.mark.parametrize("script", [_print_growth_from_weights, _print_growth_from_terms])
def test_the_temporary_inputs_of_waiting_ops_do_not_pile_up(script):
    growth = int(run_alone(script, FALTUNG_NUM_THREADS="2"))
    # Of 800 MiB, one full queue is with the pool and one is being filled. The rest is scratch.
    assert growth < 3 * 128 * MIB


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_adding_to_gradients_holds_one_queue_of_terms():
    code = """
        import pathlib, re
        import faltung as ft
        from faltung import nn

        blocks = [(nn.Conv2d(1024, 1024, 1), nn.BatchNorm2d(1024), nn.ReLU()) for _ in range(100)]
        model = ft.compile(nn.Sequential(*(layer for block in blocks for layer in block)))
        for _ in range(2):
            model(ft.randn(2, 1024, 4, 4)).sum().backward()
            print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
    """
    # Each thread has scratch memory of its own.
    peaks = run_python(code, FALTUNG_NUM_THREADS="2").stdout.split()
    first, second = (int(kib) >> 10 for kib in peaks)
    assert 800 < first < 1000
    assert second - first < 1.6 * 128


@given(
    layouts=st.tuples(*[st.sampled_from(LAYOUTS)] * 3),
    sizes=st.sampled_from([(200, 48, 33), (9000, 1, 1), (17, 500, 1), (300, 32, 32), (0, 9, 999)]),
)
def test_products_and_sums_take_any_strides(layouts, sizes):
    rows, depth, columns = sizes
    arrays = sample(rows, depth), sample(columns, depth) / 8, sample(columns)

    def forward(x, weight, bias):
        y = F.linear(x, weight, bias).tanh()
        normed = F.layer_norm(y * 2, [columns], None, bias, 0.1)
        return y, y.sum(0) / (rows + 1), y.T @ x / (rows + 1), normed.softmax(1)

    check_function(forward, *map(lay_out, arrays, layouts))


def test_nan_and_infinities():
    x = sample(*SHAPE)
    x[0, 0, 0, :3], x[1, 1, 5, 5] = (np.nan, np.inf, -np.inf), np.inf
    weight = ft.tensor(sample(8, 1, 1, 1))

    def forward(x):
        scaled = F.conv2d(x * 1, weight, groups=8)
        return scaled.relu(), (x * 0).clamp(-1, 1), (x + 1).softmax(3), (x * 2).sum((2, 3))

    assert_alike(lambda wrap: wrap(forward)(ft.tensor(x)))


WRITES = [
    "y = x * 2; z = y + 1; y += 5",
    "y = x * 2; z = y + 1; y[:, :3] = 0",
    "y = x * 2; z = y[1:]; y.tanh_()",
    "y = x * 2; z = y.view(4, -1); z[0] *= 3",
    "y = x * 2; y[1:] = y[:-1].clone() + 1; z = y * 3",
    "y = x.clone(); z = y.exp().sin(); y.zero_()",
    "y = x * 2; y[:, 2:5] += x[:, :3].sin(); z = y + 1",
    "y = ft.empty_like(x); y[:2] = x[2:] * 2; y[2:] = x[:2] + 1; z = y.sin()",
    "y = ft.cat([x * 2, (x > 0).long(), x + 1], 1); z = y.sin(); y[:, :8] = x",
    "y = F.conv2d(x, x[:, :, :3, :3] / 8); z = y.view(4, -1); y *= 2",
    "y = x * 2; z = y + 1 if y.sum() > 0 else y - 1; y.data.mul_(3)",
    "y = x * 1\nfor _ in range(300): y = y.sin() + x / 9\nz = y",
]


@pytest.mark.parametrize("recording", [True, False])
@pytest.mark.parametrize("program", WRITES)
def test_writes_and_views(program, recording):
    def forward(x):
        with ft.set_grad_enabled(recording):
            exec(program, names := {"ft": ft, "F": F, "x": x})
        return names["y"], names["z"]

    check_function(forward, sample(*SHAPE))


def test_a_write_through_numpy_misses_earlier_ops():
    def forward(array):
        x = ft.from_numpy(array)
        own = x * 2
        before = [x + 1, own + 1, ft.from_numpy(array[1:]) * 3]
        array += 1
        own.numpy()[:] = 7
        return *before, own * 2, x * 2

    assert_alike(lambda wrap: wrap(forward)(sample(*SHAPE)))


@pytest.mark.parametrize("write", [lambda x: x.zero_(), lambda x: x.numpy().fill(0)])
def test_a_value_that_is_computed_again_outlasts_a_write_to_its_source(write):
    def scenario(wrap):
        x, shift, weight = images(), ft.ones(18), images(1).requires_grad_()
        y = wrap(lambda: (x + shift).tanh() * weight)()
        write(shift), write(x)
        return with_gradients(y, [weight])

    assert_alike(scenario)


def test_a_step_between_forward_and_backward_is_refused():
    model = ft.compile(stack())
    model(images()).sum().backward()
    loss = model(images()).sum()
    ft.optim.SGD(model.parameters(), 0.1).step()
    with pytest.raises(RuntimeError, match="changed in place"):
        loss.backward()


class Cube(ft.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return ft.from_numpy(x.detach().numpy() ** 3)

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


def test_hooks_and_functions():
    def scenario(wrap):
        model, seen = stack(), []
        model[1].register_forward_hook(lambda _, args, y: seen.append(y) or Cube.apply(y / 3))
        model[3].register_full_backward_hook(lambda _, grads, of_output: seen.extend(grads))
        model[3].weight.register_hook(lambda grad: grad.mul_(2))
        model.register_forward_pre_hook(lambda _, args: args[0] + 1)
        x = images().requires_grad_()
        return with_gradients(wrap(model)(x), [x, model[3].weight]), seen

    assert_alike(scenario)


def test_a_graph_serves_twice_and_for_second_derivatives():
    def scenario(wrap):
        model, x = stack(), images().requires_grad_()
        loss = wrap(model)(x).square().mean()
        first = ft.autograd.grad(loss, x, retain_graph=True)
        (again,) = ft.autograd.grad(loss, x, create_graph=True)
        return first, with_gradients(again * 100, [x, model[0].weight])

    assert_alike(scenario)


def test_scopes_that_end_before_the_queue_runs():
    conv = nn.Conv2d(32, 32, 3)

    def forward(x):
        with ft.conv_algorithm("direct"):
            direct = conv(x)
        with ft.conv_algorithm("winograd"):
            winograd = conv(x)
        with ft.autocast("cpu"):
            narrow = conv(x * 2)
        return direct, winograd, narrow

    x = ft.randn(1, 32, 24, 24)
    for got, expected in zip(ft.compile(forward)(x), forward(x), strict=True):
        assert_equal(got, expected)


def test_threads_share_a_model_and_queued_values():
    model, x = stack().eval(), images()
    compiled, expected = ft.compile(model), model(x.sin())

    def forward(pool):
        y = x.sin()
        return list(pool.map(lambda _: compiled(y), range(8)))

    with ThreadPoolExecutor(4) as pool:
        for result in ft.compile(forward)(pool):
            assert_close(result, expected)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_finds_the_queued_values():
    def forward(x):
        y = x * 2 + 1
        check = lambda: assert_equal(y, x.numpy() * 2 + 1)  # noqa: E731
        child = multiprocessing.get_context("fork").Process(target=check)
        child.start()
        child.join(60)
        return child.exitcode

    assert ft.compile(forward)(images()) == 0


def test_both_forms_share_everything():
    model = stack()
    compiled = ft.compile(model).eval()
    assert isinstance(compiled, nn.Sequential)
    assert not model.training
    model[2] = nn.Tanh()
    compiled.append(nn.Sigmoid())
    assert repr(compiled) == repr(model)
    assert len(model) == 8
    assert_close(compiled(images()), model(images()))
    model.forward = lambda x: x + 1
    assert_equal(ft.compile(compiled)(images()), images() + 1)


class Scaled(nn.Module):
    __slots__ = ("factor",)

    def __init_subclass__(cls, *, kind):
        cls.kind = kind

    def forward(self, image, shift=0):
        return image * self.factor + shift


def test_a_class_with_slots_and_rules_for_subclasses():
    compiled = ft.compile(model := Scaled())
    compiled.factor = 3
    assert model.factor == compiled.factor == 3
    assert inspect.signature(compiled.forward) == inspect.signature(model.forward)
    assert_equal(compiled.forward(images(), shift=1), images() * 3 + 1)


class Doubled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __getattr__(self, name):
        if "inner" not in vars(self):
            raise AttributeError(name)
        return getattr(self.inner, name)

    def forward(self, x):
        return 2 * self.inner(x)


def saved(model):
    ft.save(model, file := io.BytesIO())
    return ft.load(io.BytesIO(file.getvalue()), classes=[Doubled])


@pytest.mark.parametrize("again", [ft.compile, saved])
def test_a_wrapper_of_a_compiled_module_is_not_taken_for_that(again):
    model = stack().eval()
    assert_close(again(Doubled(ft.compile(model)))(images()), 2 * model(images()))


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda x: x[:]],
    ids=["copy", "deepcopy", "pickle", "slice"],
)
def test_a_copy_is_compiled_too(duplicate):
    model, x = stack().eval(), images()
    compiled = ft.compile(model)
    other = duplicate(compiled)
    assert steps(lambda: other(x)) == steps(lambda: compiled(x)) != steps(lambda: model(x))
    assert_close(other(x), model(x))


def test_freezing_and_exporting_see_through_it(tmp_path):
    model, x = stack().eval(), images()
    compiled = ft.compile(model)
    ft.onnx.export(compiled, (x,), tmp_path / "model.onnx")
    for deployed in ft.freeze(compiled, x), ft.onnx.load(tmp_path / "model.onnx"):
        assert_close(deployed(images(1)[:3]), model(images(1)[:3]))


def test_a_model_is_frozen_with_a_weight_that_is_still_queued():
    def forward(x):
        weight = ft.tensor(sample(128, 8, 3, 3)) / 8
        frozen = ft.freeze(lambda x: F.conv2d(x, weight).tanh(), x)
        return frozen(x * 2), frozen(x[:2]), weight

    assert_alike(lambda wrap: wrap(forward)(images()))


def test_a_stream_runs_inside():
    model = nn.Sequential(nn.Conv1d(64, 64, 3), nn.Tanh(), nn.Conv1d(64, 64, 3, dilation=2))
    x = ft.randn(2, 64, 900)

    def forward(x):
        stream = ft.stream(ft.compile(model), x)
        return ft.cat([stream(chunk * 1) for chunk in x.split(150, 2)], 2)

    assert_close(ft.compile(forward)(x), model(x))


def test_too_large_a_tensor_is_refused_where_it_is_asked_for():
    def forward(x):
        with pytest.raises(MemoryError):
            x[0, 0, 0, 0].expand(2**29, 2**29) + 1
        return x + 1

    assert_equal(ft.compile(forward)(images()), images() + 1)


def test_only_what_can_be_called_is_compiled():
    with pytest.raises(TypeError, match="expected a module or a function, but got int"):
        ft.compile(3)


def test_it_takes_the_options_of_pytorch():
    assert ft.compile(mode="max-autotune", dynamic=True)(ft.neg)(ft.ones(1)).item() == -1
    assert ft.compile(ft.neg, disable=True) is ft.neg
    with pytest.raises(TypeError, match="fulgraph"):
        ft.compile(ft.neg, fulgraph=True)
