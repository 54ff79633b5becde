"""`torch.compile(model, backend="faltung")` changes nothing that PyTorch's user can observe."""

import copy
import gc
import logging
import weakref

import pytest
import torch
import torch.nn.functional as F
from agreement import Net, assert_close, check_compiled, compiled, loss_of, step
from torch import nn

import faltung as ft
from faltung._pytorch import partition
from support import run_python


def block():
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)
    return nn.Sequential(*layers)


def pictures(count=4, size=8):
    return torch.randn(count, 3, size, size)


def write_through_a_view(net, x):
    y = net.block[0](x)
    y[:, :2] = 0
    y.view(len(y), -1).mul_(2)
    return y


def with_a_frozen_branch(net, x):
    with torch.no_grad():
        scale = net.block(x).mean()
    return net.block(x) * scale, scale


def update_a_buffer(net, x):
    y = net.block(x)
    net.level.mul_(0.5).add_(y.detach().mean((0, 2, 3)))
    return y - net.level[:, None, None].clone()


def break_the_graph(net, x):
    y = net.block(x)
    return y.flatten(1) if y.sum() > 0 else y


FORWARDS = {
    "plain": lambda net, x: net.block(x),
    "view of a convolution": lambda net, x: net.block(x).view(4, -1),
    "nested results": lambda net, x: {"y": [net.block(x), x.shape[0]], "x": (x.argmax(1), None)},
    "the same result twice": lambda net, x: (y := net.block(x), y, y[:, 1:3].transpose(1, 2)),
    "named results": lambda net, x: net.block(x).max(1).values + net.block(x).topk(2, 1)[0][:, 1],
    "transposes": lambda net, x: net.block(x).mT[0, 0].T,
    "a device": lambda net, x: net.block(x) + torch.arange(8, device=x.device).to(x.dtype),
    "attention": lambda net, x: F.scaled_dot_product_attention(*[net.block(x)] * 3, is_causal=True),
    "a write by keyword": lambda net, x: F.leaky_relu(input=net.block[0](x), inplace=True),
    "a write through a view": write_through_a_view,
    "a frozen branch": with_a_frozen_branch,
    "a buffer": update_a_buffer,
    "a graph break": break_the_graph,
}


@pytest.mark.parametrize("forward", FORWARDS.values(), ids=FORWARDS)
def test_results_gradients_buffers_and_strides_are_pytorchs(forward):
    check_compiled(Net(forward, block=block(), level=torch.zeros(8)), pictures())


@pytest.mark.parametrize("settings", [{}, {"batch_first": True, "bidirectional": True}])
@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_recurrent_layers_run_in_faltung_once_pytorch_traces_them(kind, settings):
    model, x = Net(lambda net, x: net.rnn(x), rnn=kind(2, 5, 2, **settings)), torch.randn(4, 3, 2)
    with torch._dynamo.config.patch(allow_rnn=True):
        check_compiled(model, x)
        with torch.profiler.profile(acc_events=True) as profile:
            step(compiled(model), model, x)
    names = " ".join(event.name for event in profile.events())
    assert "Crossing" in names
    assert not [op for op in ("lstm", "gru", "rnn") if f"aten::{op}" in names]


def test_channels_last_stays_channels_last():
    last = {"memory_format": torch.channels_last}
    check_compiled(block().to(**last), pictures().contiguous(**last))


@pytest.mark.parametrize(
    "arrange", [lambda y: y.flatten(1), lambda y: y.permute(0, 2, 3, 1).contiguous()]
)
def test_a_write_reaches_what_it_does_in_pytorchs_layout(arrange):
    def forward(net, x):
        y = net.conv(x)
        return arrange(y).add_(1) * 2, y * 2

    model = Net(forward, conv=nn.Conv2d(3, 4, 3)).to(memory_format=torch.channels_last)
    check_compiled(model, pictures(), fallback=True)


def test_pytorch_runs_no_convolution():
    run = compiled(model := block())
    step(run, model, pictures())
    with torch.profiler.profile(acc_events=True) as profile:
        step(run, model, pictures())
    names = [event.name for event in profile.events()]
    assert any("Crossing" in name for name in names)
    assert not [name for name in names if "conv" in name or "batch_norm" in name]


@pytest.mark.parametrize(("op", "is_ours"), [(torch.mul, False), (torch.matmul, True)])
def test_a_graph_of_light_ops_alone_stays_in_pytorch(op, is_ours):
    y = compiled(lambda x: op(x, x), fallback=True)(torch.ones(2, 2, requires_grad=True))
    assert ("Crossing" in y.grad_fn.name()) == is_ours


def test_training_with_pytorchs_optimiser_gives_the_same_weights():
    first, x = block(), pictures()
    models = first, copy.deepcopy(first)
    for model, run in zip(models, (first, compiled(models[1])), strict=True):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for _ in range(4):
            optimizer.zero_grad()
            run(x).square().mean().backward()
            optimizer.step()
    assert_close(models[1].state_dict(), first.state_dict())


LACKING = {
    "an op": (lambda y: torch.special.i0(y), "i0"),
    "a dtype": (lambda y: (y * 4).to(torch.int16).float() + y, "int16"),
    "an argument": (lambda y: y / torch.linalg.norm(y + 1, 1, (2, 3), True), "linalg.norm"),
    "a spectrum": (lambda y: torch.fft.ihfft(y).abs(), "ihfft"),
}


@pytest.mark.parametrize(("lacking", "word"), LACKING.values(), ids=LACKING)
def test_what_is_lacking_runs_in_pytorch_and_is_named(lacking, word, caplog):
    model = Net(lambda net, x: net.b(lacking(net.a(x))), a=block(), b=nn.Conv2d(8, 2, 1))
    with caplog.at_level(logging.WARNING, "faltung"):
        check_compiled(model, pictures(), fallback=True)
    (line,) = [record.message for record in caplog.records if record.name == "faltung"]
    assert word in line
    assert "conv2d" not in line
    torch.compiler.reset()
    with pytest.raises(Exception, match=f"fallback is off.*{word}"):
        compiled(model)(pictures())


def test_tensors_on_another_device_stay_with_pytorch():
    assert compiled(block().to("meta"), fallback=True)(pictures().to("meta")).is_meta


def test_an_unknown_option_is_refused():
    with pytest.raises(Exception, match="only option"):
        torch.compile(block(), backend="faltung", options={"fall_back": False})(pictures())


def test_an_assertion_on_values_holds_or_raises():
    def forward(net, x):
        assert (x < 9).all(), "too large"
        return net.block(x)

    check_compiled(model := Net(forward, block=block()), pictures())
    with pytest.raises((RuntimeError, AssertionError), match="too large"):
        compiled(model)(pictures() + 20)


def test_the_users_own_error_is_pytorchs():
    run = compiled(lambda table, rows: table[rows] @ table[:1], fallback=True)
    with pytest.raises(IndexError, match="out of bounds"):
        run(torch.randn(3), torch.tensor([5]))


def test_another_view_of_the_running_mean_sees_it_move():
    def forward(x, mean, variance, alias):
        y = F.conv2d(x, torch.ones(4, 3, 1, 1))
        return F.batch_norm(y, mean, variance, training=True) * alias

    def run(function):
        mean = torch.ones(4)
        return function(x, mean, torch.ones(4), mean.detach()[:, None, None]), mean

    x = torch.randn(4, 3, 32, 32) + 3
    for got, expected in zip(run(compiled(forward)), run(forward), strict=True):
        torch.testing.assert_close(got, expected)


def test_results_share_memory_as_in_pytorch():
    x = pictures()
    same, part, y, row = compiled(lambda x: (x, x[1:], y := x.relu(), y[0]))(x)
    assert same is x
    assert part.data_ptr() == x[1:].data_ptr()
    row.fill_(-1)
    assert (y[0] == -1).all()


def test_a_write_to_an_input_raises_its_version():
    x, weight = torch.ones(3), torch.ones(3, requires_grad=True)
    earlier = (x * weight).sum()
    compiled(lambda x: x.mul_(2) + 1)(x)
    assert x.tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="inplace"):
        earlier.backward()


def test_a_write_between_the_passes_is_noticed_only_where_it_matters():
    x, weight, bias = torch.randn(3), *(torch.ones(3, requires_grad=True) for _ in range(2))
    run = compiled(lambda x: x * weight + bias)
    y = run(x)
    with torch.no_grad():
        bias += 1
    y.mul_(2).sum().backward()
    assert_close(weight.grad, 2 * x)
    y = run(x)
    x += 1
    with pytest.raises(RuntimeError, match=r"in.?place"):
        y.sum().backward()


def test_an_unused_input_gets_no_gradient_and_two_gradients_share_no_memory():
    a, b, c = (torch.ones(3, requires_grad=True) for _ in range(3))
    compiled(lambda a, b, c: (a + b, c * 2))(a, b, c)[0].backward(seed := torch.ones(3))
    a.grad += 1
    assert (b.grad.tolist(), seed.tolist(), c.grad) == ([1, 1, 1], [1, 1, 1], None)


def test_a_hooked_activation_gets_its_whole_gradient():
    model, x, seen = nn.Sequential(block(), nn.Conv2d(8, 2, 3)), pictures(), []
    model[0].register_forward_hook(lambda module, inputs, output: seen.append(output))
    losses = [loss_of(run(x)) + seen[-1].square().sum() for run in (compiled(model), model)]
    assert_close(*map(torch.autograd.grad, losses, seen))


def test_the_graph_is_kept_only_when_asked():
    loss = compiled(model := block())(pictures()).square().sum()
    loss.backward(retain_graph=True)
    once = model[0].weight.grad.clone()
    loss.backward()
    assert_close(model[0].weight.grad, 2 * once)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_a_gradient_penalty_has_pytorchs_gradient():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 1, 3))
    x, found = pictures().requires_grad_(), []
    for run in compiled(model), model:
        (slope,) = torch.autograd.grad((y := run(x)).sum(), x, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum() + y.sum(), [*model.parameters()]))
    assert_close(*found)


def test_a_second_derivative_reaches_what_came_before():
    weight = torch.tensor([0.5, 2.0], requires_grad=True)
    y = compiled(lambda x: x**3)(2 * weight)
    (slope,) = torch.autograd.grad(y.sum(), weight, create_graph=True)
    assert torch.autograd.grad(slope.sum(), weight)[0].tolist() == [24, 96]


@pytest.mark.parametrize(
    ("use", "expected"),
    [(torch.sgn, [0, 0]), (lambda y: F.embedding(torch.tensor([1, 1]), y, sparse=True), [0, 4])],
)
def test_a_gradient_need_not_have_dense_memory(use, expected):
    x = torch.ones(2, 1, requires_grad=True)
    use(compiled(lambda x: x * 2)(x)).sum().backward()
    assert x.grad.flatten().tolist() == expected


@pytest.mark.parametrize("has_history", [False, True])
def test_the_graph_is_freed_when_backward_never_comes(has_history):
    x = pictures().requires_grad_(has_history).clone()
    y = compiled(block())(x)
    x += y[:, :3]
    tape = weakref.ref(y.grad_fn.tape)
    gc.disable()
    try:
        del x, y
        assert tape() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_keeps_no_history(mode):
    model, x = block().eval(), pictures()
    with mode():
        y = compiled(model)(x)
    assert not y.requires_grad
    assert_close(y, model(x))


def test_autocast_gives_pytorchs_dtypes():
    def forward(net, x):
        with torch.autocast("cpu", enabled=False):
            exact = net.conv(x)
        return exact, net.conv(x)

    model, x = Net(forward, conv=nn.Conv2d(3, 4, 3)), pictures()
    with torch.autocast("cpu"):
        actual, expected = compiled(model)(x), model(x)
    assert [y.dtype for y in actual] == [torch.float32, torch.bfloat16]
    assert_close(actual[0], expected[0])
    assert_close(actual[1], expected[1], 2e-2)
    loss_of(actual).backward()
    assert model.conv.weight.grad.dtype is torch.float32


def test_pytorchs_seed_decides_dropout():
    run, x, own = compiled(nn.Dropout()), torch.ones(200), ft.get_rng_state()
    draws = []
    for seed in 1, 1, 2:
        torch.manual_seed(seed)
        draws.append([run(x).tolist(), run(x).tolist()])
    assert draws[0] == draws[1] != draws[2]
    assert draws[0][0] != draws[0][1]
    assert ft.equal(ft.get_rng_state(), own)


def test_checkpointing_draws_the_same_dropout_again():
    x = torch.ones(200, requires_grad=True)
    y = torch.utils.checkpoint.checkpoint(compiled(nn.Dropout()), x, use_reentrant=True)
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_new_sizes_share_one_graph():
    model = Net(lambda net, x: net.block(x).view(x.shape[0], -1) / x.shape[2], block=block())
    run = compiled(model)
    for size in range(2, 9):
        with torch.compiler.set_stance("default" if size < 4 else "fail_on_recompile"):
            assert_close(run(x := pictures(size + 3, size + 10)), model(x))


def test_it_follows_pytorchs_number_of_threads(monkeypatch):
    seen, mismatch, before = [], partition.mismatch, (torch.get_num_threads(), ft.get_num_threads())
    monkeypatch.setattr(
        partition, "mismatch", lambda *a: seen.append(ft.get_num_threads()) or mismatch(*a)
    )
    torch.set_num_threads(3)
    try:
        check_compiled(block(), pictures(size=64))
    finally:
        torch.set_num_threads(before[0])
    assert (set(seen), ft.get_num_threads()) == ({3}, before[1])


def test_installing_faltung_is_all_it_takes():
    run_python(
        """
        import sys, torch
        assert torch.compile(torch.relu, backend="faltung")(torch.ones(1)) == 1
        assert "faltung" in sys.modules
        """
    )


def test_faltung_does_not_import_pytorch():
    run_python(
        """
        import sys, faltung
        [getattr(faltung, name) for name in dir(faltung) if name != "onnx"]
        assert "torch" not in sys.modules
        """
    )
