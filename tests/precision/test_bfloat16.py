"""bfloat16 as a dtype: its rounding, its promotion, and its ways in and out."""

import copy
import io
import pickle
from pathlib import Path

import numpy as np
import pytest

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from faltung.data import DataLoader, TensorDataset
from support import as_array, assert_close, assert_equal, run_pytorch, sample

BF16 = ft.bfloat16


def every_value():
    """All 65,536 of them, as float32."""
    return (np.arange(2**16, dtype=np.uint32) << 16).view(np.float32)


def nearest(values):
    """Rounds normal numbers to 8 significant bits by arithmetic, with ties to even."""
    fraction, exponent = np.frexp(np.asarray(values, np.float64))
    return np.ldexp(np.rint(fraction * 256), exponent - 8)


def test_every_value_survives_float32(device):
    values = every_value()
    again = as_array(ft.tensor(values, device=device).bfloat16())
    assert_equal(again, values)
    assert_equal(np.signbit(again[values == 0]), [False, True])


def test_rounding_is_to_nearest_with_ties_to_even(device):
    normal = np.arange(0x0080, 0x7F7F, 3, dtype=np.uint32)[:, None] << 16
    values = (normal | np.array([1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)).view(np.float32)
    for signed in values, -values:
        assert_equal(ft.tensor(signed, device=device).bfloat16(), nearest(signed))


def test_rounding_at_the_ends_of_the_range(device):
    bits = np.array([0x7F7F7FFF, 0x7F7F8000, 0x7F800001, 0xFFFFFFFF, 0x8000, 0x18000], np.uint32)
    expected = [ft.finfo(BF16).max, np.inf, np.nan, np.nan, 0, 2.0**-132]
    assert_equal(ft.tensor(bits.view(np.float32), device=device).bfloat16(), expected)


def test_conversions_with_the_other_dtypes(device):
    x = ft.tensor([-2.5, 0, 0.5, 255], dtype=BF16, device=device)
    assert x.long().tolist() == [-2, 0, 0, 255]
    assert x[1:].byte().tolist() == [0, 0, 255]
    assert x.bool().tolist() == [True, False, True, True]
    assert x.double().tolist() == x.tolist()
    assert_equal(ft.tensor([257, 259, -(2**40)], device=device).bfloat16(), [256, 260, -(2**40)])
    assert x.bool().bfloat16().tolist() == [1, 0, 1, 1]
    assert x.double().add(0.001).bfloat16()[0].item() == -2.5


def test_the_dtype_describes_itself():
    assert (BF16.itemsize, BF16.is_floating_point, repr(BF16)) == (2, True, "faltung.bfloat16")
    assert pickle.loads(pickle.dumps(BF16)) is BF16
    info, finite = ft.finfo(BF16), every_value()[np.isfinite(every_value())]
    assert (info.bits, info.max, info.min) == (16, finite.max(), finite.min())
    assert (info.eps, info.tiny) == (finite[finite > 1].min() - 1, ft.finfo(ft.float32).tiny)
    x = ft.BFloat16Tensor([0.1, 2])
    assert (x.type(), x.nbytes, x[0].item()) == ("faltung.BFloat16Tensor", 4, 0.10009765625)
    assert repr(x) == "tensor([0.1001, 2.0000], dtype=faltung.bfloat16)"


def test_promotion():
    x, lone = ft.ones(2, dtype=BF16), ft.tensor(1.0, dtype=BF16)
    for other in 2, 2.5, True, ft.tensor(1.0), ft.tensor(1.0).double(), x.long(), x.byte(), x > 0:
        assert (x * other).dtype == (other / x).dtype == ft.result_type(x, other) == BF16
    assert (x.long() + lone).dtype == ft.cat([x, x.long()]).dtype == x.exp().dtype == BF16
    assert (
        (x + x.float()).dtype == (lone + x.float()).dtype == (lone + lone.float()).dtype == ft.float
    )
    assert (x + x.double()).dtype == ft.stack([x, x.double()]).dtype == ft.float64
    assert x.add_(x.double()).dtype == ft.tensor([lone, lone, 1.0]).dtype == BF16
    assert ft.tensor([lone, lone.float()]).dtype == ft.float32
    with pytest.raises(TypeError, match="bfloat16 but the weight is float32"):
        F.linear(x, ft.ones(3, 2))


def test_numbers_keep_their_digits_in_arithmetic_and_are_rounded_in_comparisons(device):
    assert (ft.full([1], 3, dtype=BF16, device=device) * 1.003).item() == 3.015625
    for number in 0.1, 0.7:  # one rounds up, and one down
        x = ft.full([4], number, dtype=BF16, device=device)
        for same in number, ft.tensor(number), ft.tensor(number, device=device):
            assert (x == same).all()
            assert (x <= same).all()
            assert not (x < same).any()
        beyond = ft.ones(4, dtype=BF16, device=device, requires_grad=True)
        F.hardtanh(beyond, 0, number).sum().backward()
        assert not beyond.grad.any()


def test_factories(device):
    options = {"dtype": BF16, "device": device}
    made = [
        (ft.arange(250, 262, **options), nearest(np.arange(250, 262))),
        (ft.linspace(0, 1, 7, **options), nearest(np.linspace(0, 1, 7))),
        (ft.hann_window(9, False, **options), nearest(np.hanning(9))),
        (ft.eye(2, **options), np.eye(2)),
        (ft.zeros(2, **options).new_full([2], 0.3), nearest([0.3, 0.3])),
    ]
    for tensor, expected in made:
        assert tensor.dtype == BF16
        assert_equal(tensor, expected)


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-0.7, 0.7), (0.7, 0.8), (-3, -1)])
def test_uniform_draws_stay_inside_their_range(low, high, device):
    draws = as_array(ft.empty(20_000, dtype=BF16, device=device).uniform_(low, high))
    assert low <= draws.min()
    assert draws.max() < high
    assert abs(draws.mean() - (low + high) / 2) < 0.01 * (high - low) + 0.002


def test_other_draws_are_those_of_float32_rounded(device):
    for draw in ft.Tensor.normal_, ft.Tensor.exponential_, ft.Tensor.bernoulli_:
        ft.manual_seed(1)
        expected = draw(ft.empty(500, device=device)).bfloat16()
        ft.manual_seed(1)
        assert_equal(draw(ft.empty_like(expected)), expected)


def test_numpy_is_refused_with_advice():
    x = ft.ones(2, dtype=BF16)
    for export in x.numpy, lambda: x.numpy(force=True), lambda: np.asarray(x):
        with pytest.raises(TypeError, match=r"no bfloat16; use .float\(\)"):
            export()


def test_dlpack_shares_memory(device):
    x = ft.zeros(2, 3, dtype=BF16, device=device)
    shared = ft.from_dlpack(x.t())
    x[0, 1] = 0.3
    assert shared.dtype == BF16
    assert_equal(shared, x.t())


@pytest.mark.pytorch
def test_pytorch_rounds_alike_and_shares_memory(tmp_path):
    script = f"""
import sys; sys.path.append({str(Path(ft.__file__).parents[1])!r})
import faltung as ft, torch
x = torch.randn(10_000) * torch.logspace(-40, 37, 10_000)
ours = ft.from_dlpack(x).bfloat16()
assert torch.equal(torch.from_dlpack(ours), x.bfloat16())
assert ft.from_dlpack(x.bfloat16()).equal(ours)
"""
    run_pytorch(script, tmp_path)


def saved_and_loaded(value):
    ft.save(value, file := io.BytesIO())
    return ft.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_and_loaded]
)
def test_copies_keep_the_dtype_the_values_and_shared_memory(duplicate, device):
    x = ft.tensor(every_value(), dtype=BF16, device=device).view(256, 256)
    originals = [x, x[1:, ::3].t(), x.new_ones(()), x.new_ones(0, 2), BF16]
    *copies, dtype = duplicate(originals)
    for again, original in zip(copies, originals, strict=False):
        assert (again.dtype, again.device, dtype) == (BF16, x.device, BF16)
        assert_equal(again, original)
    copies[0].fill_(2)
    assert (copies[1] == 2).all()


def test_a_file_takes_two_bytes_an_element():
    ft.save(ft.ones(10_000, dtype=BF16), file := io.BytesIO())
    assert b'"BF16"' in file.getvalue()
    assert len(file.getvalue()) < 21_000


def test_workers_hand_over_batches():
    x = ft.randn(6, 3, dtype=BF16)
    batches = [batch for (batch,) in DataLoader(TensorDataset(x), 4, num_workers=1)]
    assert ft.cat(batches).dtype == BF16
    assert_equal(ft.cat(batches), x)


def network():
    layers = [nn.Conv1d(2, 8, 3), nn.BatchNorm1d(8), nn.ReLU(), nn.Conv1d(8, 4, 3, dilation=2)]
    return nn.Sequential(*layers, nn.Tanh(), nn.AvgPool1d(2))


def test_a_module_converts_and_is_saved_whole(device):
    model, x = network().to(device), ft.randn(4, 2, 20, device=device)
    expected = model(x)
    assert model.bfloat16() is model
    assert {t.dtype for t in model.state_dict().values()} == {BF16, ft.int64}
    assert_close(model(x.bfloat16()), expected, 0.03)
    assert_equal(saved_and_loaded(model.eval())(x.bfloat16()), model(x.bfloat16()))


def test_white_stays_white_in_images():
    transforms, image = ft.data.transforms.functional, ft.ones(3, 2, 2, dtype=BF16)
    assert (transforms.convert_image_dtype(image, ft.uint8) == 255).all()
    assert transforms.to_pil_image(image).getpixel((0, 0)) == (255, 255, 255)


def test_as_the_default_dtype():
    ft.set_default_dtype(BF16)
    try:
        assert network()(ft.randn(2, 2, 9)).dtype == ft.tensor([0.5]).dtype == BF16
        assert ft.data.transforms.ToTensor()(np.zeros((2, 2, 3), np.uint8)).dtype == BF16
    finally:
        ft.set_default_dtype(ft.float32)


@pytest.mark.parametrize(
    ("name", "options", "tolerance"),
    [
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}, 0),
        ("AdamW", {"amsgrad": True}, 0),
        ("RMSprop", {}, 2**-7),
        ("Adagrad", {}, 2**-7),
    ],
)
def test_an_optimizer_step_is_that_of_float32_rounded(name, options, tolerance, device):
    results = []
    for dtype in BF16, ft.float32:
        values, grad = (ft.tensor(sample(40, seed=n), device=device).bfloat16() for n in (0, 1))
        parameter, other = nn.Parameter(values.to(dtype)), nn.Parameter(values.float())
        parameter.grad, other.grad = grad.to(dtype), grad.float()
        optimizer = getattr(ft.optim, name)([parameter, other], lr=0.05, **options)
        optimizer.step()
        assert {s.dtype for s in optimizer.state[parameter].values() if getattr(s, "ndim", 0)} == {
            dtype
        }
        results.append(ft.cat([parameter.bfloat16(), other]))
    assert_close(*results, tolerance)


@pytest.mark.parametrize("mixed", [False, True])
def test_frozen_and_streamed_models(mixed, device):
    model, x = network().to(device).eval(), ft.randn(1, 2, 40, device=device)
    if not mixed:
        model, x = model.bfloat16(), x.bfloat16()
    with ft.autocast(device, enabled=mixed):
        expected, frozen, stream = model(x), ft.freeze(model, x), ft.stream(model, x)
    chunks = [*map(stream, x.split(7, -1)), stream.flush()]
    for result in frozen(x), saved_and_loaded(frozen)(x.cpu()), ft.cat(chunks, -1):
        assert result.dtype == BF16
        assert_close(result, expected, 2**-7)
    assert_equal(frozen(as_array(x)), frozen(x))


def test_onnx_export_is_refused_by_name(tmp_path):
    pytest.importorskip("onnx")
    with pytest.raises(NotImplementedError, match="bfloat16"):
        ft.onnx.export(network().bfloat16(), ft.randn(1, 2, 20).bfloat16(), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
