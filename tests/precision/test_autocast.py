"""Which ops autocast changes, where it holds, and training under it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from faltung.data import DataLoader, TensorDataset
from support import assert_close, assert_equal, run_pytorch

BF16 = ft.bfloat16

# Expressions of a bfloat16 `x` and a float32 `w`, by where autocast gives them float32 results.
INPUTS = "x = torch.rand(2, 4, 6, 6).to(device, torch.bfloat16); w = x.float(); v = w[0, :, 0, 0]"
NOWHERE = """
    F.conv2d(w, w); F.conv1d(x[0], w[0], v)
    F.conv_transpose2d(w[:, :2], w); F.linear(w, w[0, 0], w[0, 0, 0]); w @ w; w[0].bmm(x[0])
    torch.addmm(w[0, 0], w[0, 0], w[0, 0]); torch.einsum('ij,jk', w[0, 0], w[0, 0]); F.prelu(w, v)
    F.batch_norm(x, v.clone(), v.clone(), v, v, True); F.instance_norm(x, weight=v); F.relu(x)
    F.max_pool2d(x, 2); F.avg_pool2d(x, 2); F.adaptive_avg_pool2d(x, 1); F.dropout(x); x + x
    x.mean(); x.var(); x.std(); x.sqrt(); x.sigmoid(); F.mish(x); F.gelu(x, approximate='tanh')
    x.softmax(1, dtype=x.dtype); x.sum(dtype=x.dtype); x.clone().exp_(); x[0, 0, 0].dot(x[0, 0, 0])
"""
EVERYWHERE = """
    F.cross_entropy(x, x[:, 0].long(), v); F.cross_entropy(x, x); F.nll_loss(x, x[:, 0].long())
    F.mse_loss(x, x); F.l1_loss(x, x); F.huber_loss(x, x); F.smooth_l1_loss(x, x)
    F.binary_cross_entropy_with_logits(x, x); F.kl_div(x, x, reduction='sum'); x.prod()
    torch.cdist(x, x); x + w; torch.cat([x, w]); w.relu(); v.dot(v)
    w.index_copy(0, v[:2].long(), x)
"""
ONLY_ON = {
    "cpu": "F.pad(x, (1, 1, 1, 1), 'reflect'); x.quantile(0.5); x[0, 0].trace()",
    "cuda": """
        x.softmax(1); F.log_softmax(x, 1); x.sum(); x.cumsum(1); x.cumprod(1); x.norm(); x.norm(1)
        x.exp(); x.log(); x**2; x.rsqrt(); F.softplus(x); x.logsumexp(1); F.group_norm(x, 2, v)
        F.layer_norm(x, (6,)); F.cosine_similarity(x, x); F.normalize(x); F.interpolate(x, 9)
    """,
}


def expected_dtypes(device):
    texts = [(NOWHERE, False), (EVERYWHERE, True), *((ONLY_ON[d], d == device) for d in ONLY_ON)]
    return {
        expression.strip(): "float32" if is_full else "bfloat16"
        for text, is_full in texts
        for expression in text.strip().replace("\n", ";").split(";")
    }


def test_the_dtypes_of_results(device):
    scope, expected = {"torch": ft, "F": F, "device": device}, expected_dtypes(device)
    exec(INPUTS, scope)
    with ft.autocast(device):
        assert {code: eval(code, scope).dtype.name for code in expected} == expected


@pytest.mark.pytorch
def test_pytorch_has_the_same_lists(tmp_path):
    script = f"""
import torch, torch.nn.functional as F
device = "cpu"; {INPUTS}
with torch.autocast(device):
    for code, dtype in {expected_dtypes("cpu")}.items():
        assert eval(code).dtype == getattr(torch, dtype), code
"""
    run_pytorch(script, tmp_path)


def product(dtype=ft.float32):
    return (ft.ones(2, 2, dtype=dtype) @ ft.ones(2, 2, dtype=dtype)).dtype


def test_it_nests_and_ends_with_its_block():
    region = ft.autocast("cpu", dtype=BF16)
    with region:
        with ft.amp.autocast("cpu", enabled=False):
            assert (product(), ft.is_autocast_enabled("cpu")) == (ft.float32, False)
            with region:
                assert product() == BF16
        assert (product(), ft.is_autocast_enabled("cpu")) == (BF16, True)
        assert (product(ft.float64), product(ft.int64)) == (ft.float64, ft.int64)
    with pytest.raises(ValueError, match="huber_loss"), region:
        F.huber_loss(ft.ones(1), ft.ones(1), delta=0)
    assert region(product)() == BF16
    assert product() == ft.float32


def test_it_holds_for_one_thread_and_one_type_of_device():
    with ft.autocast("cpu"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(product).result() == ft.float32
        assert not ft.is_autocast_enabled()
    with ft.cuda.amp.autocast():
        assert ft.is_autocast_enabled()
        assert ft.get_autocast_dtype("cuda") == BF16
        assert product() == ft.float32


def test_bad_arguments():
    with pytest.raises(NotImplementedError, match="bfloat16"):
        ft.autocast("cuda", dtype=ft.float16)
    with pytest.raises(TypeError, match="int64"):
        ft.autocast("cpu", dtype=ft.int64)
    with pytest.raises(ValueError, match="mps"):
        ft.autocast("mps")
    with ft.autocast("cuda", dtype=ft.float16, enabled=False):
        assert not ft.is_autocast_enabled()
    with pytest.warns(UserWarning, match="off"), ft.autocast("cpu", dtype=ft.float32):
        assert product() == ft.float32


def test_ops_that_are_made_of_products_stay_exact():
    signal, layer = ft.randn(2, 3, 64), nn.Conv1d(3, 4, 3)
    frozen = ft.freeze(layer, signal)
    ops = [
        lambda: ft.stft(signal[0], 16, return_complex=False),
        lambda: ft.data.transforms.functional.gaussian_blur(signal, 3),
        lambda: frozen(signal),
    ]
    for op in ops:
        assert_equal(ft.autocast("cpu")(op)(), op())


@pytest.mark.parametrize("mixed", [False, True])
def test_a_frozen_model_keeps_the_precision_that_it_was_frozen_in(mixed):
    class Branching(nn.Conv1d):
        def forward(self, x):
            return super().forward(x if x.shape[-1] == 9 else -x)

    with ft.autocast("cpu", enabled=mixed):
        frozen = ft.freeze(Branching(1, 1, 3), ft.ones(1, 1, 9))
    with ft.autocast("cpu", enabled=not mixed):
        dtypes = {frozen(ft.ones(1, 1, length)).dtype for length in (9, 12)}
    assert dtypes == {BF16 if mixed else ft.float32}


def test_an_op_sees_weights_that_changed_within_the_block():
    layer, x = nn.Linear(2, 1, bias=False), ft.ones(2)
    with ft.autocast("cpu"):
        for value in 1, 2:
            nn.init.constant_(layer.weight, value)
            assert layer(x).item() == 2 * value


def small_network(classes=10):
    def block(inputs, outputs):
        conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return conv, nn.BatchNorm2d(outputs), nn.ReLU()

    layers = *block(1, 16), *block(16, 32), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(32 * 4 * 4, classes))


def test_weights_gradients_and_statistics_stay_float32(device):
    model, x = small_network().to(device), ft.randn(4, 1, 8, 8, device=device)
    target, gradients = ft.arange(4, device=device), []
    for enabled in False, True:
        model.zero_grad()
        with ft.autocast(device, enabled=enabled):
            scores = model(x)
            loss = F.cross_entropy(scores, target)
        loss.backward()
        gradients.append(ft.cat([p.grad.flatten() for p in model.parameters()]))
    assert (scores.dtype, loss.dtype, gradients[1].dtype) == (BF16, ft.float32, ft.float32)
    assert {t.dtype for t in model.state_dict().values()} == {ft.float32, ft.int64}
    assert 0 < (gradients[1] - gradients[0]).norm() < 0.1 * gradients[0].norm()


def test_fit_reaches_the_accuracy_of_float32():
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    images, labels = ft.tensor(digits.images).float().unsqueeze(1) / 16, ft.tensor(digits.target)
    train, test = (TensorDataset(images[part::2], labels[part::2]) for part in (0, 1))

    def accuracy():
        ft.manual_seed(0)
        model, loader = small_network(), DataLoader(train, 32, shuffle=True)
        optimizer = ft.optim.AdamW(model.parameters())
        schedule = ft.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, 6 * len(loader))
        ft.fit(model, loader, F.cross_entropy, optimizer, 6, scheduler=schedule, progress=False)
        return ft.train.evaluate(model, DataLoader(test, 256), metrics=["accuracy"])["accuracy"]

    assert ft.autocast("cpu")(accuracy)() >= max(accuracy() - 0.005, 0.97)


@pytest.mark.parametrize("cast_inputs", [None, ft.float32])
def test_custom_functions(cast_inputs):
    seen = []

    class Gram(ft.autograd.Function):
        @staticmethod
        @ft.amp.custom_fwd(device_type="cpu", cast_inputs=cast_inputs)
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x @ x.t()

        @staticmethod
        @ft.amp.custom_bwd(device_type="cpu")
        def backward(ctx, grad):
            seen.append(ft.is_autocast_enabled("cpu"))
            return (grad + grad.t()) @ ctx.saved_tensors[0]

    x = ft.ones(2, 3, requires_grad=True)
    with ft.autocast("cpu"):
        y = Gram.apply(x.bfloat16() if cast_inputs else x)
    y.sum().backward()
    assert (y.dtype, seen) == (cast_inputs or BF16, [cast_inputs is None])
    assert (x.grad == 4).all()


@pytest.mark.parametrize("enabled", [False, True])
def test_a_scaled_step_is_the_plain_one(enabled, device):
    weight = nn.Parameter(ft.tensor([1.0, 2.0], device=device))
    optimizer, scaler = ft.optim.SGD([weight], 0.1), ft.amp.GradScaler(device, enabled=enabled)
    scaler.scale(weight.square().sum()).backward()
    assert weight.grad[0].item() == 2 * scaler.get_scale() == (2**17 if enabled else 2)
    scaler.unscale_(optimizer)
    assert weight.grad.tolist() == [2, 4]
    scaler.step(optimizer)
    scaler.update()
    assert_close(weight, [0.8, 1.6])


def test_the_scaler_skips_bad_steps_and_adapts():
    weight = nn.Parameter(ft.zeros(1))
    optimizer, scales = ft.optim.SGD([weight], 1), []
    scaler = ft.cuda.amp.GradScaler(init_scale=8, growth_interval=2)
    for slope in 1, ft.inf, 1, ft.nan, 1, 1, 1:
        optimizer.zero_grad()
        scaler.scale(weight * slope).backward()
        scaler.step(optimizer)
        with pytest.raises(RuntimeError, match="update"):
            scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    assert (weight.item(), scales) == (-5, [8, 4, 4, 2, 2, 4, 4])
    resumed = ft.GradScaler()
    resumed.load_state_dict(scaler.state_dict())
    assert resumed.state_dict() == scaler.state_dict() != ft.GradScaler().state_dict()
