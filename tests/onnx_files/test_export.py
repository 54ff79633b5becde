"""Exported files pass ONNX's checker, and give the model's results in ONNX Runtime and loaded."""

import io

import numpy as np
import onnx
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import faltung as ft
from faltung import nn
from faltung.models.resnet import BasicBlock
from faltung.nn import functional as F
from onnx_files.onnx_support import noise, run_in_runtime
from support import as_array, assert_close

ALL_AXES = {"input": [0, 2, 3]}


def check(model, path, first, *others, device="cpu", **options):
    """`first`, the example, and each of `others` is a shape of the one input."""
    ft.onnx.export(model, ft.tensor(noise(*first), device=device), path, **options)
    onnx.checker.check_model(path, full_check=True)
    loaded = ft.onnx.load(path)
    for x in (noise(*shape, seed=1) for shape in (first, *others)):
        runs = model(ft.tensor(x, device=device)), run_in_runtime(path, x), loaded(ft.tensor(x))
        lists = (run if isinstance(run, tuple | list) else [run] for run in runs)
        for expected, in_runtime, reloaded in zip(*lists, strict=True):
            assert in_runtime.dtype == as_array(expected).dtype
            assert_close(in_runtime, expected)
            assert_close(reloaded, expected)
    return loaded


def with_statistics(model, *shape):
    for _ in range(3):
        model(ft.randn(*shape))
    return model.eval()


@pytest.mark.parametrize(
    "make",
    [
        lambda: ft.models.ResNet(BasicBlock, [1, 1, 1, 1], 5),
        lambda: ft.models.mobilenet_v2(num_classes=5, width_mult=0.25),
    ],
    ids=["resnet", "mobilenet"],
)
def test_classifiers_keep_their_state_and_take_any_batch(make, tmp_path):
    model = with_statistics(make(), 4, 3, 32, 32)
    loaded = check(model, tmp_path / "m.onnx", (1, 3, 32, 32), (7, 3, 32, 32))
    assert dict(loaded.named_parameters()).keys() == dict(model.named_parameters()).keys()
    graph = onnx.load(tmp_path / "m.onnx").graph
    dims = [
        [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.output)
    ]
    assert dims == [["batch", 3, 32, 32], ["batch", 5]]


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.causal = nn.Conv1d(2, 8, 3, dilation=2, padding="causal")
        self.down = nn.utils.weight_norm(nn.Conv1d(4, 4, 4, 3, "same", 2))
        self.norm, self.up = nn.GroupNorm(2, 4), nn.ConvTranspose1d(4, 2, 5, 3, 1, 1)

    def forward(self, x):
        hidden = F.dropout(F.glu(self.causal(x), 1), 0.5, self.training)
        out = self.up(F.gelu(self.norm(self.down(hidden))))[..., : x.shape[-1]]
        out += x
        return out, out.view(out.size(0), -1).mean(1)


def test_a_dynamic_length_and_several_outputs(tmp_path, device):
    shapes = (2, 2, 30), (1, 2, 17), (5, 2, 100)
    axes = {"input": {0: "n", 2: "time"}}
    check(Gated().eval().to(device), tmp_path / "m", *shapes, dynamic_axes=axes, device=device)


def written_into(x):
    y = x.clone()
    y[:, 1] = 3
    y[..., 1::2] *= x[..., :1]
    return y


ANY_SIZE = {
    "activations": lambda x: [
        f(x)
        for f in (
            *(F.relu6, F.leaky_relu, F.elu, F.selu, F.silu, F.mish, F.softplus, F.logsigmoid),
            *(F.hardswish, F.hardsigmoid, ft.expm1, ft.trunc, ft.square, ft.isfinite),
        )
    ],
    "arithmetic": lambda x: [
        *(1 - x / 3, x % -0.7, x // 0.3, x.abs() ** 1.5, x.abs().log1p(), x.clamp(min=x.mean())),
        *(ft.lerp(x, x.exp(), 0.3), ft.atan2(x, x.flip(1)), ft.where((x > 0) & (x != 1), x, 2)),
        *((x * 9).long() // -2, (x > 0) * 2 + (x < 1), x / x.shape[2], x.double().sqrt().isnan()),
    ],
    "reductions": lambda x: [
        *(x.sum((0, 2)), x.var(3), x.std(), x.amax(1, True), x.norm(dim=2), x.argmax(2)),
        *((x > 0).any(1), (x > 0).sum(), x.cumsum(3), x.log_softmax(1), x.topk(2, 1)[1]),
    ],
    "views": lambda x: [
        *(x.flatten(1), x.permute(2, 0, 3, 1)[1:, :, ::2], x[..., -1], x.unfold(3, 3, 2)),
        *(ft.cat([x, ft.ones_like(x)], 2), x[:, :1].expand(-1, 3, -1, -1), written_into(x)),
        *(F.pixel_shuffle(x, 2), x[:, [2, 0]], x.gather(1, x.argmin(1, True)), x @ x.mT),
    ],
    "padding": lambda x: [
        F.pad(x, sides, mode)
        for mode in ("constant", "reflect", "replicate", "circular")
        for sides in [(1, 2, 3, 0), (2, -1, -1, 1)]
    ],
    "resizing": lambda x: [
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, scale_factor=1.7, mode="bilinear"),
        F.interpolate(x, scale_factor=0.7, mode="bilinear", align_corners=True),
        F.interpolate(x[..., ::2], x.shape[2:], mode="bicubic"),
    ],
    "norms": lambda x: [
        *(F.layer_norm(x, x.shape[2:], x[0, 0], x[0, 1]), F.group_norm(x, 1)),
        *(F.huber_loss(x, x.flip(2), "none", 0.5), F.glu(ft.cat([x, -x], 1), 1)),
        *(F.instance_norm(x), F.batch_norm(x, None, None, training=True), F.normalize(x)),
        *(F.local_response_norm(x, 3), F.avg_pool2d(x, x.shape[2:]), F.adaptive_max_pool2d(x, 1)),
    ],
}


@pytest.mark.parametrize("name", ANY_SIZE)
def test_ops_on_any_size(name, tmp_path):
    check(ANY_SIZE[name], tmp_path / "m", (2, 4, 7, 10), (3, 4, 12, 9), dynamic_axes=ALL_AXES)


def test_ops_that_need_fixed_sizes(tmp_path):
    def model(x):
        pools = F.adaptive_avg_pool2d(x, (3, 5)), F.adaptive_max_pool2d(x, (4, 6))
        return [*pools, F.interpolate(x, (21, 14)), F.interpolate(x, 5, mode="nearest-exact")]

    check(model, tmp_path / "m", (2, 3, 7, 10), (1, 3, 7, 10))
    with pytest.raises(NotImplementedError, match="adaptive_avg_pool"):
        check(model, tmp_path / "m", (2, 3, 7, 10), dynamic_axes=ALL_AXES)


@example(kernel=3, stride=2, padding=1, dilation=2, ceil=True)
@given(st.integers(1, 4), st.integers(1, 3), st.integers(0, 2), st.integers(1, 2), st.booleans())
def test_pools(tmp_path, kernel, stride, padding, dilation, ceil):
    window = kernel, stride, min(padding, kernel // 2)

    def model(x):
        return [
            *F.max_pool2d(x, *window, dilation, ceil, return_indices=True),
            *(F.avg_pool2d(x, *window, ceil, *how) for how in [(True,), (False,), (True, 3)]),
            F.max_pool1d(x[0, 0], *window, dilation, ceil),
        ]

    check(model, tmp_path / "m", (2, 2, 8, 9), (1, 2, 10, 7), dynamic_axes=ALL_AXES)


def test_names_and_several_inputs(tmp_path):
    path, names = tmp_path / "m", {"input_names": ["größe", "b"], "output_names": ["sum", "same"]}
    ft.onnx.export(lambda a, b: {"s": a + b, "a": a}, (ft.ones(2, 3), ft.ones(2, 1)), path, **names)
    loaded = ft.onnx.load(path)
    assert (loaded.input_names, loaded.output_names) == tuple(names.values())
    assert_close(run_in_runtime(path, noise(4, 3), noise(4, 1))[0], noise(4, 3) + noise(4, 1))
    with pytest.raises(ValueError, match="input_names needs 1"):
        ft.onnx.export(ft.relu, ft.ones(2), path, **names)
    with pytest.raises(ValueError, match="dynamic_axes has"):
        ft.onnx.export(ft.relu, ft.ones(2), path, dynamic_axes={"x": [0]})


def test_a_loaded_model_can_be_frozen_and_exported_again(tmp_path):
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU6(), nn.Flatten(), nn.Linear(12, 2)
    model = with_statistics(nn.Sequential(*layers), 4, 2, 4, 4)
    loaded = check(model, tmp_path / "first", (2, 2, 4, 4))
    check(loaded, tmp_path / "second", (2, 2, 4, 4), (5, 2, 4, 4))
    x = ft.randn(7, 2, 4, 4)
    assert_close(ft.freeze(loaded, x[:2])(x), model(x))


def test_a_branch_on_the_batch_size_is_checked_when_the_file_runs(tmp_path):
    check(lambda x: x + 1 if x.shape[0] < 6 else x, tmp_path / "m", (2, 3, 1), (5, 3, 1))
    with pytest.raises(Exception, match="branches on a size"):
        run_in_runtime(tmp_path / "m", noise(6, 3, 1))


def test_refusals_leave_the_old_file_and_the_mode(tmp_path):
    (path := tmp_path / "m").write_text("old")
    for model, message in [
        (lambda x: x if x.sum() > 0 else -x, "onnx.export"),
        (lambda x: x.view(2, 3), "dimension 0 of 'input' cannot be dynamic"),
    ]:
        with pytest.raises(NotImplementedError, match=message):
            ft.onnx.export(model, ft.ones(2, 3, 1), path)
    assert path.read_text() == "old"
    check(lambda x: x.view(2, 3), path, (2, 3, 1), dynamic_axes={})
    ft.onnx.export(norm := nn.BatchNorm1d(3), np.ones((2, 3), np.float32), path)
    assert norm.training
    assert not norm.running_mean.any()


@pytest.mark.parametrize("opset", [11, 12, 13, 15, 17, 18, 21])
def test_other_opsets(tmp_path, opset):
    conv, norm = nn.Conv2d(2, 3, 3), with_statistics(nn.BatchNorm2d(3), 4, 3, 2, 2)

    def forward(x):
        y = F.interpolate(norm(conv(F.pad(x, (1, 1)))).relu(), scale_factor=2, mode="bilinear")
        return y.sum(2).flatten(1).softmax(1), y.mean((2, 3)).unsqueeze(1)

    check(forward, tmp_path / "m", (2, 2, 5, 4), (3, 2, 5, 4), opset_version=opset)
    assert onnx.load(tmp_path / "m").opset_import[0].version == opset


def test_pytorchs_arguments_and_targets(tmp_path, capsys):
    model, x, file = nn.Conv1d(1, 2, 3), noise(1, 1, 5), io.BytesIO()
    usual = {"export_params": True, "do_constant_folding": True, "dynamo": False}
    ft.onnx.export(model, args=(x,), f=file, training=ft.onnx.TrainingMode.EVAL, **usual)
    assert_close(run_in_runtime(file.getvalue(), x)[0], model(ft.tensor(x)))
    ft.onnx.export(model, x).save(tmp_path / "m")
    assert (tmp_path / "m").read_bytes() == file.getvalue()
    proto = ft.onnx.export(model, x, keep_initializers_as_inputs=True, verbose=True).model_proto
    assert [value.name for value in proto.graph.input] == ["input", "weight", "bias"]
    assert "Conv(input, weight, bias)" in capsys.readouterr().out


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(2)

    def forward(self, x, gain, shift=None):
        return self.norm(x) * gain + shift


@pytest.mark.parametrize("shapes", [{"x": {0: "n", 2: "t"}}, [["n", None, "t"], None, None]])
def test_constant_and_named_arguments_and_dynamic_shapes(shapes):
    model, x, shift = Mixer(), noise(3, 2, 9), noise(2, 1)
    for args, kwargs in [((3,), {"shift": ft.ones(2, 1)}), ((3, {"shift": ft.ones(2, 1)}), None)]:
        example = noise(1, 2, 4), *args
        proto = ft.onnx.export(model, example, kwargs=kwargs, dynamic_shapes=shapes).model_proto
        assert "norm.weight" in [weight.name for weight in proto.graph.initializer]
        assert_close(run_in_runtime(proto.SerializeToString(), x, shift)[0], 3 * x + shift, 1e-4)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"opset_version": 9}, NotImplementedError, "opset_version=9"),
        ({"opset_version": 11}, NotImplementedError, "opset_version=11.*softmax"),
        ({"export_params": False}, NotImplementedError, "export_params=False"),
        ({"training": ft.onnx.TrainingMode.PRESERVE}, NotImplementedError, "training=.*PRESERVE"),
        ({"dynamic_shapes": {"x": {}}}, ValueError, r"the model takes \['input'\]"),
        ({"opset": 18}, TypeError, "'opset'"),
        ({"f": "other"}, TypeError, "path or f, not both"),
    ],
)
def test_what_is_not_supported_is_named(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        ft.onnx.export(nn.Softmax(1), ft.ones(2, 3, 4), tmp_path / "m", **options)
    assert not (tmp_path / "m").exists()


def test_int32_is_summed_and_compared_as_int64(tmp_path):
    class Model(nn.Module):
        def forward(self, x):
            return x.sum(0), x > 2**32 + 1, x + 1, x.amax(0)

    x, path = np.int32([[2**31 - 1, 5], [2**31 - 2, -7]]), tmp_path / "model.onnx"
    ft.onnx.export(Model(), ft.tensor(x, dtype=ft.int32), path)
    expected = x.sum(0, np.int64), np.zeros((2, 2), bool), x + 1, x.max(0)
    for result, wanted in zip(run_in_runtime(path, x), expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


def test_volumes_come_back_at_any_size(tmp_path):
    model = nn.Sequential(
        nn.Conv3d(2, 4, 3, (2, 1, 1), 1),
        nn.BatchNorm3d(4),
        nn.MaxPool3d(2, ceil_mode=True),
        nn.ConvTranspose3d(4, 2, 3, 2, 1, 1),
        nn.AvgPool3d(3, 1, 1),
        nn.Upsample(scale_factor=2, mode="trilinear"),
    )
    shapes = (2, 2, 6, 6, 8), (1, 2, 9, 5, 4)
    model, axes = with_statistics(model, *shapes[0]), {"input": [0, 2, 3, 4]}
    loaded = check(model, tmp_path / "model.onnx", *shapes, dynamic_axes=axes)
    example, other = (ft.tensor(noise(*shape)) for shape in shapes)
    assert_close(ft.freeze(loaded, example)(other), model(other))


def test_a_model_can_ask_whether_it_is_being_exported(tmp_path):
    def model(x):
        return x + 1 if ft.onnx.is_in_onnx_export() else x - 1

    x = noise(2, 3)
    ft.onnx.export(model, ft.tensor(x), tmp_path / "model.onnx")
    assert_close(run_in_runtime(tmp_path / "model.onnx", x)[0], x + 1)
    with pytest.raises(ZeroDivisionError):
        ft.onnx.export(lambda _: 1 / 0, ft.tensor(x))
    assert not ft.onnx.is_in_onnx_export()
