"""Runs layers, losses, optimisers and schedules under the library named on the command line.

It writes what it saw as a pickle, so that faltung's can be compared with PyTorch's.
"""

import importlib
import inspect
import pickle
import sys
import warnings
from pathlib import Path

import numpy as np

lib = importlib.import_module(sys.argv[1])
nn, optim, F = lib.nn, lib.optim, lib.nn.functional
schedules = optim.lr_scheduler
warnings.simplefilter("ignore")
rng = np.random.default_rng(0)


def noise(*shape, low=-2.0):
    return lib.tensor(rng.uniform(low, 2, shape), dtype=lib.float32)


def plain(tensors):
    return [t.detach().numpy().copy() for t in tensors]


def series_layers():
    yield from (nn.Conv1d(4, 6, 4, padding="same", padding_mode=m) for m in ("zeros", "circular"))
    yield nn.ConvTranspose1d(4, 6, 3, 2, 1, 1, groups=2, dilation=2)
    yield nn.utils.weight_norm(nn.Conv1d(4, 2, 3), dim=2)
    yield nn.utils.weight_norm(nn.ConvTranspose1d(4, 2, 3), dim=None)
    yield from (nn.BatchNorm1d(4, momentum=None), nn.InstanceNorm1d(4, track_running_stats=True))
    yield from (nn.Linear(9, 2), nn.LayerNorm((4, 9)), nn.LayerNorm(9, bias=False), nn.GLU(1))
    yield from (nn.MaxPool1d(3, 2, 1, 2, ceil_mode=True), nn.AvgPool1d(4, 3, 1, True, False))
    yield from (nn.AdaptiveAvgPool1d(4), nn.AdaptiveMaxPool1d(4), nn.Unflatten(2, (3, 3)))
    yield from (nn.Fold((7, 4), 2, 1, (0, 1), 2), nn.LocalResponseNorm(3, 0.5))
    yield from (nn.ReflectionPad1d((-2, 3)), nn.CircularPad1d((3, -2)), nn.ConstantPad1d(2, 0.5))
    # No factor keeps the size: there PyTorch's gradient is not that of its own forward pass.
    for factor in 0.3, 0.7, 1.2, 2, 2.6:
        for mode in "nearest", "nearest-exact", "linear", "area":
            yield nn.Upsample(scale_factor=factor, mode=mode)
    yield from (nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(), nn.PReLU(4), nn.ELU(), nn.SELU(), nn.Mish())
    yield from (nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Hardswish(), nn.Hardsigmoid(), nn.Tanh())
    yield from (nn.Hardtanh(), nn.Softplus(), nn.LogSigmoid(), nn.Softmax(1), nn.LogSoftmax())
    yield from (nn.Dropout(0), nn.Dropout1d(1), nn.Identity(), nn.Flatten(), nn.Sigmoid())


def image_layers():
    yield nn.Conv2d(4, 6, (3, 2), 2, (2, 1), 2, 2, False, "reflect")
    yield nn.ConvTranspose2d(4, 3, 4, (2, 3), 1, (1, 2))
    yield from (nn.BatchNorm2d(4), nn.InstanceNorm2d(4, affine=True), nn.GroupNorm(2, 4))
    yield from (nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(3, 2, 1, True), nn.AdaptiveAvgPool2d((None, 3)))
    yield from (nn.ZeroPad2d(1), nn.ReplicationPad2d((1, 2, 3, 0)), nn.CircularPad2d(2))
    yield from (nn.PixelShuffle(2), nn.PixelUnshuffle(2), nn.UpsamplingBilinear2d((5, 13)))
    yield nn.UpsamplingNearest2d((14, 82))
    yield from (nn.Unfold((2, 3), (2, 1), 1, (1, 2)), nn.LocalResponseNorm(2, 0.5, 0.6, 2))
    for mode in "bilinear", "bicubic":
        for corners in False, True:
            for factors in (1.7, 0.6), (1.1, 2):
                yield nn.Upsample(None, factors, mode, corners)


def volume_layers():
    yield nn.Conv3d(4, 6, (3, 2, 3), (2, 1, 2), (2, 1, 0), (2, 1, 1), 2, False, "reflect")
    yield from (nn.Conv3d(4, 4, 2, padding="same", groups=4), nn.Conv3d(4, 3, 1, 2))
    yield nn.ConvTranspose3d(4, 3, (4, 2, 3), (3, 2, 1), 1, (2, 1, 0))
    yield from (nn.BatchNorm3d(4), nn.InstanceNorm3d(4, 0.1, 0.2, True, True), nn.GroupNorm(2, 4))
    yield from (nn.MaxPool3d(3, 2, 1, ceil_mode=True), nn.AvgPool3d(3, 2, 1, True), nn.Dropout3d(1))
    yield from (nn.AdaptiveAvgPool3d((3, None, 3)), nn.AdaptiveMaxPool3d((2, 4, 3)))
    yield from (nn.ZeroPad3d(1), nn.ConstantPad3d(1, 2.0), nn.ReplicationPad3d((1, 2, 3, 0, -1, 2)))
    yield from (nn.ReflectionPad3d(2), nn.CircularPad3d(2))
    for mode in "nearest", "nearest-exact", "area", "trilinear":
        yield nn.Upsample(None, (1.7, 0.6, 2), mode)
    yield nn.Upsample((3, 9, 4), None, "trilinear", True)


def run_layer(layer, shape):
    keys = list(layer.state_dict())
    layer.load_state_dict({name: noise(*p.shape) for name, p in layer.named_parameters()}, False)
    x = noise(*shape).requires_grad_()
    y = layer(x)
    y.backward(noise(*y.shape))
    gradients = [t.grad for t in (x, *layer.parameters())]
    return repr(layer), keys, plain([y, *gradients, layer.eval()(x), *layer.buffers()])


def run_losses():
    weight, odds = noise(5, low=0.5), noise(3, 5, 2, low=0) / 2
    classes = lib.tensor([[0, 4], [1, 2], [2, 2]])
    for loss, target in (
        (nn.CrossEntropyLoss(weight, ignore_index=1, label_smoothing=0.1), classes),
        (nn.CrossEntropyLoss(weight, label_smoothing=0.1), odds),
        (nn.NLLLoss(weight, reduction="sum"), classes),
        (nn.BCEWithLogitsLoss(weight[:2], pos_weight=weight[3:]), odds),
        *((kind(), odds) for kind in (nn.BCELoss, nn.MSELoss, nn.L1Loss, nn.KLDivLoss)),
        *((loss, odds) for loss in (nn.HuberLoss(delta=0.3), nn.SmoothL1Loss(beta=0.3))),
    ):
        x = (noise(3, 5, 2, low=0) / 2).requires_grad_()
        value = loss(x, target)
        value.backward()
        yield repr(loss), list(loss.state_dict()), plain([value, x.grad])


def run_optimizer(kind, options, schedule=lambda optimizer: schedules.StepLR(optimizer, 99)):
    parameter = nn.Parameter(noise(7))
    optimizer = kind([parameter], **options)
    scheduler, rates = schedule(optimizer), []
    for _ in range(12):
        parameter.grad = noise(7)
        nn.utils.clip_grad_norm_([parameter], 3)
        optimizer.step()
        scheduler.step(*[1.0][: isinstance(scheduler, schedules.ReduceLROnPlateau)])
        rates += scheduler.get_last_lr()
    saved = optimizer.state_dict()
    state = dict(sorted(saved["state"].get(0, {}).items()))
    keys = [*state, *sorted(saved["param_groups"][0])]
    label = f"{kind.__name__} {options} {type(scheduler).__name__}"
    return label, keys, [np.array(rates), *plain([parameter, *state.values()])]


def run_optimizers():
    for kind in optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adadelta, optim.Adagrad:
        yield run_optimizer(kind, {})
        yield run_optimizer(kind, {"lr": 0.1, "weight_decay": 0.1, "maximize": True})
    yield run_optimizer(optim.Adam, {"lr": 0.1, "amsgrad": True, "betas": (0.5, 0.5)})
    yield run_optimizer(optim.RMSprop, {"centered": True, "momentum": 0.5})
    for schedule in (
        lambda o: schedules.MultiStepLR(o, [0, 3]),
        lambda o: schedules.CosineAnnealingLR(o, 5, 0.01),
        lambda o: schedules.CosineAnnealingWarmRestarts(o, 2, 2),
        lambda o: schedules.OneCycleLR(o, 0.5, 13),
        lambda o: schedules.OneCycleLR(o, 0.5, 12, anneal_strategy="linear", three_phase=True),
        lambda o: schedules.ReduceLROnPlateau(o, patience=2, cooldown=1),
        lambda o: schedules.SequentialLR(
            o,
            [
                schedules.LinearLR(o, 0.1),
                schedules.ConstantLR(o),
                schedules.CosineAnnealingLR(o, 6),
            ],
            [3, 6],
        ),
    ):
        yield run_optimizer(optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True}, schedule)


def signatures():
    """The names and plain defaults of the arguments of everything public that Python can see."""
    found = {}
    for space in nn, F, nn.init, nn.utils, optim, schedules, lib.utils.data:
        for name in dir(space):
            try:
                arguments = inspect.signature(getattr(space, name)).parameters.values()
            except (TypeError, ValueError):
                continue
            found[space.__name__.rpartition(".")[2], name] = [
                (a.name, a.default if isinstance(a.default, int | float | str | tuple) else None)
                for a in arguments
                if a.kind not in (a.VAR_POSITIONAL, a.VAR_KEYWORD)
            ]
    return found


results = [
    *(run_layer(layer, (3, 4, 9)) for layer in series_layers()),
    *(run_layer(layer, (2, 4, 6, 8)) for layer in image_layers()),
    *(run_layer(layer, (2, 4, 5, 6, 7)) for layer in volume_layers()),
    *run_losses(),
    *run_optimizers(),
]
Path(sys.argv[2]).write_bytes(pickle.dumps((results, signatures())))
