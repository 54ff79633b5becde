"""The explicit protocol and dpnn's training methods, beyond what the reference values cover."""

import gc
import math
import weakref

import pytest

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from support import assert_close, assert_equal


class Gated(nn.Module):
    """A user's module with nested inputs and outputs, and a layer called `output`."""

    def __init__(self):
        super().__init__()
        self.output, self.table = nn.Linear(3, 3), nn.Embedding(4, 3)

    def forward(self, input):
        x, (indices, gate, _unused) = input
        return [self.output(self.output(x)) * gate, {"rows": self.table(indices)}]


def test_a_users_module_with_nested_inputs(device):
    net = Gated().to(device)
    x, gate, unused, g, h = ft.randn(5, 2, 3, device=device)
    indices = ft.tensor([1, 1], device=device)
    with ft.no_grad():
        input = [x, [indices, gate, unused]]
        assert not net.update_output(input)[0].requires_grad
        grad_x, (none, grad_gate, zeros) = net.backward(input, [g, {"rows": h}], scale=0.5)

    leaves = [x.clone().requires_grad_(), gate.clone().requires_grad_(), *net.parameters()]
    y, rest = net([leaves[0], [indices, leaves[1], unused]])
    expected = ft.autograd.grad((y * g).sum() + (rest["rows"] * h).sum(), leaves)
    actual = [grad_x, grad_gate, *(2 * p.grad for p in net.parameters())]
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair)
    assert (none, zeros.abs().sum()) == (None, 0)
    assert isinstance(net.output, nn.Linear)
    with pytest.raises(ValueError, match="nested in the same way"):
        net.backward(input, g)


def test_backward_calls_see_the_mask_of_the_forward_pass(device):
    layer, x = nn.Dropout(), ft.ones(2, 50, device=device)
    output = layer.update_output(x[0])
    for _ in range(2):
        assert_equal(layer.update_grad_input(x[0], x[1]), output)
    assert layer.output is output
    state = ft.get_rng_state()
    with pytest.raises(RuntimeError, match="update_output"):
        layer.backward(x[1], x[1])
    assert_equal(ft.get_rng_state(), state)
    assert_equal(layer.backward(x[0], x[1]), output)
    x += 1
    with pytest.raises(RuntimeError, match="update_output"):
        layer.backward(x[0], x[1])


@pytest.mark.parametrize(
    "change",
    [
        lambda net, x: x * 2,
        lambda net, x: x.mul_(2),
        lambda net, x: (net[0].weight.data.mul_(2), x)[1],
        lambda net, x: (setattr(net[0], "weight", nn.Parameter(ft.randn(3, 3))), x)[1],
        lambda net, x: (net.get_parameters()[0].add_(0.5), x)[1],
    ],
)
def test_a_stale_forward_pass_is_rerun_without_touching_statistics(change):
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.BatchNorm1d(3))
    x, g = ft.randn(5, 3), ft.randn(5, 3)
    output = net.update_output(x)
    statistics = [buffer.clone() for buffer in net.buffers()]
    x = change(net, x)
    grad_input = net.backward(x, g)
    assert net.output is output
    assert all(map(ft.equal, net.buffers(), statistics))
    leaf = x.clone().requires_grad_()
    assert_close(grad_input, ft.autograd.grad(net(leaf), leaf, g)[0])


def test_results_are_fresh_and_a_first_layer_may_work_in_place():
    x, g = ft.tensor([-1.0, 2.0]), ft.ones(2)
    nn.Identity().backward(x, g).zero_()
    first, second = nn.CAddTable().backward([x, x], g)
    first.zero_()
    assert g.tolist() == second.tolist() == [1, 1]
    layer = nn.ReLU(inplace=True)
    layer.update_output(x)
    assert layer.backward(x, g).tolist() == [0, 1]
    with pytest.raises(ValueError, match=r"shape \(1,\), but the output has \(2,\)"):
        layer.backward(x, ft.ones(1))


@pytest.mark.parametrize(
    "make", [lambda: nn.TemporalConvolution(4, 2, 2), lambda: nn.ConvTranspose1d(3, 2, 2)]
)
def test_an_input_gradient_that_is_read_late_is_that_of_its_time(device, make):
    layer, x = make().to(device), ft.randn(2, 3, 4, device=device, requires_grad=True)
    g = ft.randn_like(layer(x))
    (expected,) = ft.autograd.grad(layer(x), x, g)
    first, second = layer.backward(x, g.clone()), layer.backward_update(x, g, 1.0)
    g.zero_()
    assert_equal(first, expected)
    assert_equal(second, expected)


def test_losses_take_a_target_and_both_styles_add_up(device):
    net, loss = nn.Linear(3, 4).to(device), nn.CrossEntropyLoss()
    x, target = ft.randn(5, 3, device=device), ft.tensor([0, 1, 2, 3, 0], device=device)
    value = loss(net(x), target)
    value.backward()
    once = net.weight.grad.clone()
    assert_equal(loss.update_output(net.update_output(x), target), value)
    net.backward(x, loss.backward(net.output, target))
    assert_close(net.weight.grad, 2 * once)


def test_dont_backward():
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2).dont_backward(), nn.Linear(2, 2))
    x = ft.ones(2)
    assert net.backward(x, x).tolist() == [0, 0]
    assert [layer.weight.grad is None for layer in net] == [True, True, False]
    assert net[1].backward(x, x) is net[1].update_grad_input(x, x) is None
    net.zero_grad_parameters()
    net.weight_decay(0.5)
    assert_equal(net[1].weight.grad, net[1].weight / 2)


def test_a_kept_graph_does_not_keep_its_module():
    net = nn.Sequential(nn.Linear(2, 2), nn.ReinforceNormal(1.0)).profile()
    net.update_output(ft.ones(1, 2))
    parts = [weakref.ref(part) for part in (*net.modules(), net[0].weight)]
    del net
    gc.collect()
    assert [part() for part in parts] == [None] * 4


def with_unit_gradients(net):
    for parameter in net.parameters():
        parameter.detach().fill_(1)
        parameter.grad = ft.ones_like(parameter)
    return net


def test_whatever_is_shared_is_handled_once(device):
    layer = nn.Linear(2, 2, bias=False).to(device)
    same, other_values = layer.shared_clone(), layer.shared_clone(share_params=False)
    net = with_unit_gradients(nn.Sequential(layer, same, other_values, layer))
    assert net.grad_param_clip(1, module_local=True) == 2
    net.update_grad_parameters(0.5, 0)
    net.weight_decay(0.125)  # once for each of the two values
    net.update_parameters(0.25)
    assert_close(layer.weight.grad, ft.ones(2, 2))
    assert_close(layer.weight, ft.full((2, 2), 0.75))
    assert_equal(other_values.weight, layer.weight)
    first, second = net.momentum_grad_parameters()
    assert first is second
    assert list(layer.state_dict()) == ["weight"]


def test_omitted_arguments_descend_to_overrides():
    net = with_unit_gradients(nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(2))))
    net[1].cutoff_norm, net[1].wd_factor, net[1].max_out_norm = 1, 0.5, 0.5
    net[1].mom_factor, net[1].mom_damp = 0.5, 0
    assert net.grad_param_clip() == pytest.approx(math.sqrt(8))
    net.weight_decay()
    net.update_grad_parameters()
    net.max_param_norm()
    assert [layer.weight.grad[0, 0] for layer in net] == [1, 1.5]
    assert_close(net[0].weight.norm(dim=1), [math.sqrt(2)] * 2)
    assert_close(net[1].weight.norm(dim=1), [0.5] * 2)
    assert net.grad_param_clip(0) == pytest.approx(math.sqrt(13))
    assert net[1].weight.grad[0, 0] == 1.5


def test_frozen_parameters_and_missing_gradients_are_skipped():
    net = with_unit_gradients(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))
    net[0].requires_grad_(False)
    net[1].zero_grad()
    assert net.grad_param_clip(1) == 0
    net.update_grad_parameters(0.9)
    net.weight_decay(1)
    net.update_parameters(1)
    net[0].max_param_norm(0.1)
    assert all((parameter == 1).all() for parameter in net.parameters())
    assert nn.ReLU().momentum_grad_parameters() == []


@pytest.mark.parametrize(
    ("layer", "dims"),
    [
        (nn.Conv1d(3, 4, 2), (0, 1)),
        (nn.ConvTranspose2d(3, 4, 2), (1, 0)),
        (nn.Embedding(3, 4), (1, 0)),
    ],
)
def test_the_dimensions_of_max_norm(layer, dims):
    for limits, dim in zip([(0.5, 0), (-1, 0.5)], dims, strict=True):
        with_unit_gradients(layer).max_param_norm(*limits)
        norms = layer.weight.movedim(dim, 0).flatten(1).norm(dim=1)
        assert_close(norms, ft.full_like(norms, 0.5))


def test_momentum_follows_a_conversion():
    layer = with_unit_gradients(nn.Linear(1, 1))
    layer.update_grad_parameters(0.5, 0)
    with_unit_gradients(layer.double()).update_grad_parameters(0.5, 0)
    assert (layer.weight.grad.item(), layer.momentum_grad_parameters()[0].dtype) == (
        1.75,
        ft.float64,
    )


def test_sparse_parameters_may_be_views_of_rows():
    class Rows(nn.Embedding):
        def sparse_parameters(self):
            return [self.weight[1]], [self.weight.grad[1]], [2]

    net = with_unit_gradients(nn.Sequential(Rows(3, 1), nn.Linear(1, 1)))
    assert net.sparse_parameters()[2] == [2, 1, 1]
    assert net[1].sparse_parameters()[2] is None
    net.update_parameters(0.25)
    net.zero_grad_parameters()
    assert net[0].weight.flatten().tolist() == [1, 0.5, 1]
    assert net[0].weight.grad.flatten().tolist() == [1, 0, 1]
    assert net[1].weight.item() == 0.75


def test_spatial_convolution_gives_width_first(device):
    layer, x = (
        nn.SpatialConvolution(2, 3, 4, 2, 3, 1, 2, 0).to(device),
        ft.randn(2, 5, 7).to(device),
    )
    assert layer.weight.shape == (3, 2, 2, 4)
    assert_equal(layer(x), F.conv2d(x, layer.weight, layer.bias, (1, 3), (0, 2)))
    assert nn.SpatialConvolution(1, 1, 3, 3, pad_w=2).pad_h == 2


@pytest.mark.parametrize(
    ("make", "fan_in"),
    [
        (lambda: nn.TemporalConvolution(4, 900, 3), 12),
        (lambda: nn.SpatialConvolutionFast(2, 900, 3, 2), 12),
        (lambda: nn.SpatialConvolution(2, 900, 3, 2), 12),
        (lambda: nn.SpatialConvolutionLocal(2, 100, 5, 4, 3, 2), 12),
        (lambda: nn.ConvolveUp(2, 900, 2), 8),
        (lambda: nn.Linear(5, 900), 5),
    ],
)
def test_reset(make, fan_in):
    net = nn.Sequential().add(make()).add(nn.ReLU())
    flat, _ = net.get_parameters()
    for stdv, bound in (None, fan_in**-0.5), (2, 2 * math.sqrt(3)), (None, fan_in**-0.5):
        net.reset(stdv)
        for parameter in *net.get(0).parameters(), flat:
            assert 0.98 * bound < parameter.abs().max() <= bound * (1 + 1e-6)


def test_bad_sizes_of_layers():
    for call, message in [
        (lambda: nn.TemporalConvolution(3, 2, 4)(ft.zeros(3, 3)), "at least 4 frames"),
        (lambda: nn.TemporalConvolution(3, 2, 4)(ft.zeros(9, 6)), "of size 3"),
        (lambda: nn.TemporalConvolution(3, 2, 0), "kw must be at least 1"),
        (lambda: nn.SpatialConvolutionLocal(1, 1, 4, 5, 3, 3)(ft.zeros(1, 4, 5)), r"\(1, 5, 4\)"),
        (lambda: nn.SpatialConvolutionLocal(1, 1, 2, 5, 3, 3), "does not fit"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_weight_decay_takes_a_gradient_of_another_dtype():
    layer = nn.Linear(2, 1)
    layer.weight.grad = ft.ones(1, 2)
    layer.weight.data = ft.tensor([[2, 4]], dtype=ft.float64)
    layer.weight_decay(0.5)
    assert layer.weight.grad.tolist() == [[2, 3]]
