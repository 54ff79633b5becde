"""Writes the frozen files here, each with the inputs and outputs of its model at two sizes.

Release 0.1.0 (commit e8613c4) ran this. The files stand for what its users have saved, so a later
release must never write them again.
"""

import functools
from pathlib import Path

import faltung as ft
import faltung.nn.functional as F
from faltung import nn

HERE = Path(__file__).parent


class Model(nn.Module):
    def __init__(self, function, layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def pointwise(m, x, y):
    size, whole, other = x.abs() + 0.5, (x * 4).long(), (y * 3).long() * 2 + 1
    unary = "neg abs sign square floor ceil round trunc exp expm1 sin cos tan atan sinh cosh erf"
    results = {name: getattr(ft, name)(x) for name in unary.split()}
    for name in "reciprocal", "sqrt", "rsqrt", "log", "log1p", "log2", "log10":
        results[name] = getattr(ft, name)(size)
    for name in "add", "sub", "mul", "div", "maximum", "minimum", "atan2", "remainder", "fmod":
        results[name] = getattr(ft, name)(x, y)
    for name in "eq", "ne", "lt", "le", "gt", "ge", "floor_divide", "remainder", "fmod":
        results[f"whole {name}"] = getattr(ft, name)(whole, other)
    for name in "and", "or", "xor":
        results[f"logical {name}"] = getattr(ft, f"logical_{name}")(x > 0, y > 0)
        results[f"bitwise {name}"] = getattr(ft, f"bitwise_{name}")(whole, other)
    odd = x.floor().log() / y.round()
    return results | {
        "tests": [odd.isnan(), odd.isinf(), odd.isfinite(), whole.logical_not(), ~whole],
        "arcs": [(x / 2).asin(), (x / 2).acos()],
        "scaled": [x.add(y, alpha=3), x.addcmul(x, y, value=0.5), x.addcdiv(y, size, value=2)],
        "powers": [size**y, 2**x, size**1.5],
        "clamps": [x.clamp(-1, 0.5), x.clamp(min=y), x.clamp(max=0.25)],
        "others": [ft.where(x > y, x, 2), x.lerp(y, 0.3), whole.div(other, rounding_mode="trunc")],
        "position": m.table.weight[whole % 3 - 1, other % 2],
    }


ACTIVATIONS = [
    *(F.relu, F.sigmoid, F.tanh, F.silu, F.gelu, F.hardsigmoid, F.hardswish, F.logsigmoid),
    lambda x: F.hardtanh(x, -0.5, 1.5),
    lambda x: F.leaky_relu(x, 0.2),
    lambda x: F.elu(x, 0.7),
    lambda x: F.softplus(x, 2, 3),
    lambda x: F.huber_loss(x, x * 0.5, reduction="none", delta=0.8),
]


def activations(m, x):
    return [*(activate(x * 2) for activate in ACTIVATIONS), F.glu(ft.cat([x, x.cos()], 1), 1)]


def in_place(m, x):
    """Each target keeps its dtype, which the operands alone would not give."""
    small = (x.abs() * 100).byte()
    return [
        x.clone().add_(x.double() / 3),
        x.clone().gt_(0.25),
        x.clone().logical_and_(x > 0),
        x.long().eq_(0),
        small.clone().mul_(small.long() + 3),
        x.bfloat16().mul_(x),
        (x > 0).add_(x < -1),
    ]


def numbers(m, x):
    values = ft.inf, -ft.inf, ft.nan, 0.1, -3, True
    return [
        [x.masked_fill(x > 0, value) for value in values],
        [ft.full_like(x, value) for value in values],
        [F.pad(x, (1, 0), value=value) for value in values[:-1]],
        [(x > 0) ^ True, F.pad(x > 0, (0, 1), value=True), ft.full(x.shape[:1], True)],
        [x.long() + (2**53 + 1), x.double() * 1e-300, x.double().float(), x.bool(), x.abs().byte()],
    ]


def reductions(m, x):
    results = {}
    for name in "sum", "prod", "amax", "amin", "mean", "var", "norm":
        reduce = functools.partial(getattr(ft, name), x)
        results[name] = [reduce(), reduce(dim=2), reduce(dim=1, keepdim=True)]
        results[name] += [] if name == "prod" else [reduce(dim=(0, 2))]
    for name in "argmax", "argmin":
        reduce = functools.partial(getattr(ft, name), x)
        results[name] = [reduce(), reduce(2), reduce(1, keepdim=True)]
    return results | {
        "corrections": [x.var(2, correction=0), x.var(2, correction=1.5)],
        "of bools": [(x > 0).sum(2), (x > 0).any(1), (x > 0).all(1)],
        "scans": [x.cumsum(2), (x > 0).cumsum(1), x.argsort(2), x.argsort(1, descending=True)],
        "softmax": [x.softmax(1), x.log_softmax(2)],
    }


def movement(m, x):
    y, order = x.clone(), x.argsort(2)
    y[..., 1::2] = x[..., 1::2] * 2
    y[:, 0] = -1
    y.transpose(1, 2)[:, -1] += 5
    return {
        "writes": y,
        "views": [x.flatten(1), x.permute(2, 0, 1), x[:, :1].expand(-1, 3, -1), x.unfold(2, 3, 2)],
        "slices": [x[..., 1:-1], x[..., ::3], x[..., -2:], x[..., 1], x[..., -1], x[..., 2:2]],
        "cat": [ft.cat([x, y], 0), ft.cat([x, y[..., :2], x.double()], 2)],
        "picks": [x.gather(2, order), x.index_select(2, order[0, 0]), x.flip(2)],
        "scatter": [x.scatter(2, order, y), x.scatter_add(2, order // 2, y)],
        "number": x.scatter(2, order[..., :1], 7.0),
        "products": [x @ x.mT, x[0, 0] @ x[0, 1], m.dense(x.mT), F.linear(x.mT, m.dense.weight)],
    }


def padding(m, x):
    modes = "constant", "reflect", "replicate", "circular"
    results = {mode: [F.pad(x, (2, 1, 0, 1), mode), F.pad(x[0], (1, 2), mode)] for mode in modes}
    return results | {"crop": F.pad(x, (-1, 2, 1, -1, 1, 0), value=0.5)}


def resizing(m, x):
    results = {}
    for mode in "nearest", "nearest-exact", "bilinear", "bicubic":
        resize = functools.partial(F.interpolate, x, mode=mode)
        results[mode] = [
            resize((3, 7)),
            resize((x.size(2) + 1, x.size(3) * 2)),
            resize(scale_factor=(0.7, 1.7)),
            resize(scale_factor=(0.7, 1.7), recompute_scale_factor=True),
        ]
        results[mode] += [resize((3, 7), align_corners=True)] if mode.startswith("bi") else []
    lines = [F.interpolate(x[0], scale_factor=1.5, mode=mode) for mode in ("nearest", "linear")]
    return results | {"lines": lines}


def convolutions(m, x):
    line, w1, w2 = x[:, :, 0], m.one.weight, m.two.weight
    with ft.conv_algorithm("direct"):
        direct = [m.one(line), m.two(x), F.conv_transpose1d(line, w1), F.conv_transpose2d(x, w2)]
    return {
        "direct": direct,
        "1d": [F.conv1d(line, w1, None, 2, side) for side in (0, 2, "same", "causal", [(0, 3)])],
        "2d": [F.conv2d(x, w2, None, 2, side) for side in (0, "same", [(0, 1), (2, 0)])],
        "others": [F.conv2d(x, w2[:, :1], m.two.bias, (1, 2), 1, (2, 1), 2), m.two(x[0])],
        "by an input": F.conv1d(line, line[:1, :, :2]),
        "transposed": [
            F.conv_transpose1d(line, w1, m.one.bias, 3, 1, 2, 1, 2),
            F.conv_transpose2d(x, w2[:, :1], m.two.bias, (1, 2), (1, 0), (0, 1), 2),
        ],
    }


def pools(m, x):
    line, half = x[0], (x.size(2) // 2, x.size(3) - 1)
    return {
        "max": [
            F.max_pool1d(line, 2, 1, 1, 2, return_indices=True),
            F.max_pool2d(x, (2, 3), 2, (1, 0), ceil_mode=True, return_indices=True),
            F.max_pool2d(x, 2, dilation=(1, 2)),
            F.max_pool2d(x, half),
        ],
        "average": [
            F.avg_pool1d(line, 3, 2, 1, True, False),
            F.avg_pool2d(x, 3, 2, 1),
            F.avg_pool2d(x, 3, 2, 1, True, False),
            F.avg_pool2d(x, 2, divisor_override=3),
            F.avg_pool2d(x, half),
        ],
        "adaptive": [
            F.adaptive_max_pool1d(line, 3, True),
            F.adaptive_max_pool2d(x, (3, 2), True),
            F.adaptive_max_pool2d(x, half),
            F.adaptive_avg_pool1d(line, 3),
            F.adaptive_avg_pool2d(x, (None, 2)),
            F.adaptive_avg_pool2d(x, 1),
        ],
    }


def norms(m, x):
    weight, bias, last = m.norm.weight, m.norm.bias, x.permute(0, 2, 3, 1)
    statistics = m.norm.running_mean, m.norm.running_var
    pairs = last.unflatten(3, (2, 2))
    return {
        "batch": [
            m.norm(x),
            F.batch_norm(x, *statistics, eps=0.1),
            F.batch_norm(x, None, None, weight, bias, True),
            F.batch_norm(x[:, :, 0], None, None, training=True),
        ],
        "group": [F.group_norm(x, 2, weight, bias, 0.1), F.group_norm(x, 1, bias=bias)],
        "instance": [F.instance_norm(x), F.instance_norm(x[:, :, 0], weight=weight, bias=bias)],
        "layer": [
            F.layer_norm(last, (4,), weight, bias, 0.1),
            F.layer_norm(pairs, (2, 2), weight.view(2, 2)),
            F.layer_norm(x, x.shape[1:]),
        ],
    }


def formulas(m, x):
    n, _, length = x.shape
    return [
        [x * (length + n), x * (n - length), x * (n * length)],
        [x + (n - length) // 4, x + (n - length) % 4, x + length % -4],
        [ft.full((n + 1, length // 2), length), x[..., length // 2], x[..., length // 3 : -1]],
        [F.pad(x, (length % 3, -length % 4), value=length), x.reshape(length, n * x.size(1))],
    ]


def guards(m, x, y):
    """It takes equal batches, two channels, and odd lengths from 5 to 19."""
    if x.size(2) < 20 and x.size(2) >= 5 and x.size(2) % 2 == 1 and x.size(0) != 3:
        return sum(x[:, channel] for channel in range(x.size(1))) + y
    return x


def bfloat16(m, x):
    y = m.norm(m.conv(x)).relu()
    return [y, F.max_pool1d(y, 2).float(), y.mean(2), m.dense(y.mT), x * 0.1]


def autocast(m, x):
    with ft.autocast("cpu", ft.bfloat16):
        y = m.conv(x)
        return [y, m.dense(y.mT), y + x]


def nested(m, tokens, mask, pixels, gain):
    y = m.table(tokens).double() * gain[..., None]
    return {
        "y": y,
        3: (mask & (tokens > 0), [None, pixels + 1, {}]),
        "as is": [tokens, m.table.weight.data],
    }


def streams(m, x):
    y = m.norm(m.causal(x)).relu()
    y = y.tanh() * m.centred(F.pad(y, (2, 2), "reflect")).sigmoid() + y
    y = F.layer_norm(m.up(F.avg_pool1d(y, 2)).mT, (3,)).mT
    return F.interpolate(y, scale_factor=2)[..., :-1]


def uniform(*shape):
    return ft.rand(shape) * 4 - 2


def of_shapes(*shapes):
    return [(uniform(*shape),) for shape in shapes]


def mixed(*shape):
    return (
        ft.randint(3, shape),
        uniform(*shape) > 0,
        ft.randint(256, shape).byte(),
        uniform(*shape).double(),
    )


def write(function, cases, dtype=ft.float32, **layers):
    model = Model(function, layers).to(dtype).eval()
    with ft.no_grad():
        if "norm" in layers:
            for values in model.norm.weight, model.norm.bias, model.norm.running_mean:
                values.uniform_(-1, 1)
            model.norm.running_var.uniform_(0.5, 2)
        results = [{"inputs": inputs, "outputs": model(*inputs)} for inputs in cases]
    ft.freeze(model, cases[0]).save(HERE / f"{function.__name__}.safetensors")
    ft.save(results, HERE / f"{function.__name__}.results.safetensors")


def main():
    if any(HERE.glob("*.safetensors")):
        raise SystemExit("the files of version 1 exist, and must stay as they are")
    ft.manual_seed(0)
    rows, lines = of_shapes((2, 3), (3, 5)), of_shapes((2, 2, 7), (1, 2, 10))
    images, planes = of_shapes((1, 2, 4, 5), (2, 2, 5, 6)), of_shapes((1, 1, 4, 5), (1, 1, 6, 3))
    write(pointwise, [(x, uniform(*x.shape)) for (x,) in rows], table=nn.Embedding(3, 2))
    for function in activations, in_place, numbers:
        write(function, rows)
    write(reductions, lines)
    write(formulas, lines)
    write(movement, lines, dense=nn.Linear(2, 3))
    write(padding, planes)
    write(resizing, planes)
    write(convolutions, images, one=nn.Conv1d(2, 2, 3), two=nn.Conv2d(2, 2, (2, 3)))
    write(pools, images)
    write(norms, of_shapes((1, 4, 2, 3), (2, 4, 3, 2)), norm=nn.BatchNorm2d(4))
    write(guards, [(uniform(n, 2, size), uniform(n, 1)) for n, size in [(2, 7), (4, 11)]])
    write(autocast, lines, conv=nn.Conv1d(2, 2, 1), dense=nn.Linear(2, 3))
    layers = {"conv": nn.Conv1d(2, 3, 3), "norm": nn.BatchNorm1d(3), "dense": nn.Linear(3, 2)}
    write(bfloat16, [(x.bfloat16(),) for (x,) in lines], ft.bfloat16, **layers)
    write(nested, [mixed(2, 3), mixed(3, 5)], table=nn.Embedding(3, 2))
    write(
        streams,
        of_shapes((1, 1, 16), (2, 1, 37)),
        causal=nn.Conv1d(1, 3, 3, padding="causal", dilation=2),
        norm=nn.BatchNorm1d(3),
        centred=nn.Conv1d(3, 3, 5),
        up=nn.ConvTranspose1d(3, 3, 4, 2, 1),
    )


if __name__ == "__main__":
    main()
