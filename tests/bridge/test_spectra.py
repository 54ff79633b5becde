"""The backend computes with complex tensors, and they cross in both directions."""

import pytest
import torch
import torch.nn.functional as F
from agreement import Net, assert_close, check_compiled, compiled, step
from torch import nn


def spectrum(net, x):
    return torch.stft(net.conv(x).flatten(0, 1), 16, window=net.window, return_complex=True)


def masked(net, x):
    z = spectrum(net, x)
    z = F.pad(z[:, :-1] * z.abs()[:, 1:].sigmoid() * 1j, (0, 0, 0, 1))
    return torch.istft(z.conj(), 16, window=net.window, length=x.shape[-1])


def around_pytorch(net, x):
    z = spectrum(net, x)
    return (torch.sgn(z[:, 1:]) * z[:, 1:].conj() + z[:, :1]).real * 2


def writing_to_the_pairs(net, x):
    z = spectrum(net, x) * 2
    torch.view_as_real(z)[..., 0].mul_(3)
    return z.abs()


def writing_to_the_source(net, x):
    y = net.conv(x) * 2
    z = y + 1j
    y.mul_(3)
    return z.abs() + y


def scaled_in_place(net, x):
    z = spectrum(net, x)
    z /= net.window.square().sum().sqrt()
    z *= net.conv.bias[0]
    return z.abs()


def writing_under_a_conjugate(net, x):
    z = spectrum(net, x) * 2
    mirrored = z.conj()
    z *= 1j
    return mirrored.imag + z.real


def model_of(forward):
    return Net(forward, conv=nn.Conv1d(2, 3, 3, padding=1), window=torch.hann_window(16))


def signals(length=40):
    return torch.randn(2, 2, length)


@pytest.mark.parametrize(
    "forward",
    [
        masked,
        scaled_in_place,
        lambda net, x: torch.view_as_real(spectrum(net, x)).permute(0, 3, 1, 2),
        lambda net, x: torch.cat([(z := spectrum(net, x)).real, z.imag], 1),
        lambda net, x: torch.fft.irfft(torch.fft.rfft(net.conv(x)) * torch.fft.rfft(x[:, :1])),
        lambda net, x: spectrum(net, x * 0).sub(spectrum(net, x * 0)).abs() + net.conv.bias[0],
    ],
)
def test_nothing_falls_back(forward):
    check_compiled(model_of(forward), signals())


@pytest.mark.parametrize(
    "forward",
    [around_pytorch, writing_to_the_pairs, writing_to_the_source, writing_under_a_conjugate],
)
def test_some_ops_run_in_pytorch(forward):
    check_compiled(model_of(forward), signals(), fallback=True)


def test_other_lengths():
    run = compiled(model := model_of(masked))
    for x in map(signals, (40, 52, 61)):
        assert_close(step(run, model, x), step(model, model, x))


def test_an_input_and_a_result_that_the_caller_writes_to():
    def outcome(run):
        z = start.clone().requires_grad_()
        result = run(z.conj())
        result.mul_(2j)
        (result.real.sum() + result.abs().sum()).backward()
        return result.stride(), [torch.view_as_real(y.clone()) for y in (result, z.grad)]

    model = model_of(lambda net, z: torch.fft.fft(net.conv(z.imag)) * z[:, :1])
    start = torch.randn(2, 2, 12, dtype=torch.complex64)
    (strides, got), (wanted_strides, wanted) = outcome(compiled(model)), outcome(model)
    assert strides == wanted_strides
    assert_close(got, wanted)


def reading_a_conjugate_after_a_write(z):
    mirrored = z.conj()
    z *= 1j
    return mirrored * 2


def reading_a_negative_view_after_a_write(z):
    negative = z.conj().imag
    z *= 1j
    return negative * 2


def writing_through_a_negative_view(z):
    z.conj().imag.mul_(3)
    return z * 2


@torch.no_grad()
@pytest.mark.parametrize(
    "function",
    [
        reading_a_conjugate_after_a_write,
        reading_a_negative_view_after_a_write,
        writing_through_a_negative_view,
    ],
)
def test_a_conjugate_stays_a_view(function):
    model, x = model_of(lambda net, x: function(spectrum(net, x))), signals()
    torch.testing.assert_close(compiled(model, fallback=True)(x), model(x))


def test_a_conjugate_after_the_last_write_needs_no_fallback():
    check_compiled(model_of(lambda net, x: spectrum(net, x).mul_(2).conj().imag * 2), signals())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_result_is_no_view(mode):
    with mode():
        z = compiled(model_of(spectrum))(signals())
    z *= torch.ones((), requires_grad=True)
    assert z._base is None
    assert not z.detach_().requires_grad


@pytest.mark.parametrize(
    "function",
    [
        lambda z, y: z @ z.mT,
        lambda z, y: torch.einsum("abc,adc->abd", z, z),
        lambda z, y: y * 0.3j,
        lambda z, y: y + 0.3j,
        lambda z, y: y / (3 + 1j),
        lambda z, y: z[0, 0, 0] / y,
        lambda z, y: z[0, 0, 0] * y,
        lambda z, y: z[0, 0, 0] ** y,
    ],
)
def test_complex_arithmetic_is_never_in_16_bits(function):
    z, y = torch.randn(2, 3, 4, dtype=torch.complex64), torch.rand(5).bfloat16() + 1
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(compiled(function)(z, y), function(z, y))


@pytest.mark.parametrize("exponent", [0, 1, 2, 3])
def test_a_whole_power_has_derivatives_at_zero(exponent):
    def derivatives(run):
        x = torch.tensor([0.0, 1.5], requires_grad=True)
        (first,) = torch.autograd.grad(run(x).sum(), x, create_graph=True)
        return first, torch.autograd.grad((first * x + first).sum(), x)

    def function(x):
        return ((x * (1 + 2j)) ** exponent).real + x * x

    torch.testing.assert_close(derivatives(compiled(function)), derivatives(function))
