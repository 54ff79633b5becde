"""Every public op as an expression, so that a failing one can be pasted and run.

An expression may use the names in `INPUTS`, which all have one shape (N, C, H, W), those in
`DERIVED`, and `w(*shape)` for a weight. One that starts with `nn.` makes its layer only once.
"""

import ast
import functools
import inspect
import math
import re

import numpy as np

import faltung as ft
import faltung.nn.functional as F
from faltung import nn


def _spread(shape, seed):
    """Values between 0 and 1, none of them equal or nearly so, which keeps sorting well defined."""
    count = math.prod(shape)
    order = np.random.default_rng([seed, *shape]).permutation(count).reshape(shape)
    return ((order + 0.15 + seed / 13) / count).astype(np.float32)


INPUTS = {
    "x": lambda shape: _spread(shape, 0) * 4 - 2,
    "y": lambda shape: _spread(shape, 1) * 4 - 2,
    "p": lambda shape: _spread(shape, 2) * 0.8 + 0.1,
    "i": lambda shape: (_spread(shape, 3) * 4).astype(np.int64),
    "b": lambda shape: _spread(shape, 4) < 0.5,
    "c": lambda shape: _spread(shape, 5) < 0.5,
}
DERIVED = {
    "z": "x * 1",  # to write to
    "q": "p * 1",
    "s": "x[:, :, 0]",  # a signal
    "vol": "x[:, :, None] * y[0, 0, :, 0, None, None]",  # a volume, as deep as it is high
    "m": "x[0, 0]",  # a matrix
    "v": "x[0, 0, 0]",
    "order": "y.argsort(3)",
    "labels": "y.argmax(1)",
    "last": "y[0, 0, 0].argsort()[:1]",  # one index into the last axis
}


@functools.cache
def w(*shape):
    return ft.tensor(_spread(shape, 6) - 0.4)


@functools.cache
def _array(name, shape):
    return INPUTS[name](shape)


def compiled(expression):
    """The expression as a function, and a function that gives its inputs for a shape."""
    namespace = {"ft": ft, "F": F, "nn": nn, "w": w}
    if expression.startswith("nn."):
        call = ast.parse(expression, mode="eval").body
        namespace["layer"] = eval(ast.unparse(call.func), namespace).eval()
        expression = f"layer({', '.join(map(ast.unparse, call.args))})"
    steps = [f"{name} = {code}" for name, code in DERIVED.items() if name in _names(expression)]
    names = [name for name in INPUTS if name in _names("\n".join([*steps, expression]))]
    exec(
        f"def forward({', '.join(names)}): {'; '.join([*steps, f'return {expression}'])}", namespace
    )
    return namespace["forward"], lambda shape: [ft.tensor(_array(name, shape)) for name in names]


def _names(code):
    return {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}


def each(template, names):
    return [template.replace("@@", name) for name in names.split()]


def lines(text):
    return [part.strip() for line in text.strip().splitlines() for part in line.split(";")]


_UNARY = "abs atan ceil cos cosh erf exp expm1 floor frac neg round sigmoid sign sin sinh square"
_UNARY += " tanh trunc relu nan_to_num"
_POSITIVE = "acos asin log log10 log1p log2 reciprocal rsqrt sqrt tan"
_BINARY = "add sub mul eq ne lt le gt ge"
_OPERATORS = "add sub mul truediv floordiv mod"
_POOLS = ["2", "3, 2, 1", "3, 2, 1, ceil_mode=True"]

ELEMENTWISE = [
    *each("x.@@()", f"{_UNARY} deg2rad rad2deg exp2 sinc isfinite isinf isnan __abs__ __neg__"),
    *each("z.@@_()", _UNARY),
    *each("p.@@()", f"{_POSITIVE} atanh erfinv logit"),
    *each("q.@@_()", f"{_POSITIVE} erfinv"),
    *each("x.@@(y)", f"{_BINARY} atan2 maximum minimum max min logaddexp isclose"),
    *each("z.@@_(y)", f"{_BINARY} clamp_min clamp_max"),
    *each("x.@@(p)", "div floor_divide fmod remainder xlogy clamp_min clamp_max"),
    *each("z.@@_(p)", "div fmod remainder"),
    *each("x.__@@__(p)", _OPERATORS),
    *each("p.__r@@__(1.7)", f"{_OPERATORS} pow"),
    *each("z.__i@@__(p)", _OPERATORS),
    *each("x.__@@__(y)", "eq ne lt le gt ge"),
    *each("b.@@(c)", "logical_and logical_or logical_xor __and__ __or__ __xor__"),
    *each("b.clone().@@(c)", "logical_and_ logical_or_ logical_xor_ __iand__ __ior__ __ixor__"),
    *each("i.@@(6)", "bitwise_and bitwise_or bitwise_xor __rand__ __ror__ __rxor__"),
    *each("F.@@(x)", "elu gelu hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu"),
    *each("F.@@(x)", "celu relu6 selu sigmoid silu softplus tanh"),
    *each("nn.@@()(x)", "ELU GELU SELU Hardsigmoid Hardswish Hardtanh Identity LeakyReLU Mish"),
    *each("nn.@@()(x)", "CELU LogSigmoid PReLU ReLU ReLU6 SiLU Sigmoid Softplus Tanh"),
    *lines("""
        x.__pos__(); b.__invert__(); b.logical_not(); b.clone().logical_not_(); i.bitwise_not()
        p.pow(x); q.pow_(x); p.__pow__(x); q.__ipow__(x); x.round(decimals=1); x.add(y, alpha=2)
        x.div(p, rounding_mode="trunc"); x.div(p, rounding_mode="floor"); x + y[:, :1, :, :1]
        x.clamp(-1, 1); z.clamp_(-1, 1); z.clip_(max=1); ft.clamp_(z, 0); x.lerp(y, p)
        z.lerp_(y, 0.3); x.addcmul(y, p); z.addcmul_(y, p); x.addcdiv(y, p); z.addcdiv_(y, p)
        ft.where(b, x, y); x.where(b, 0.5); x.masked_fill(b, 3); z.masked_fill_(b[:1], 3)
        F.relu_(z); F.leaky_relu_(z); F.gelu(x, approximate="tanh"); F.prelu(x, w(4))
        F.glu(x, 3); nn.GLU(1)(x); nn.MulConstant(3)(x); z.fill_(2); z.zero_(); z.copy_(y[:1])
    """),
]
CONVERSIONS = [
    *each("x.@@()", "bool clone contiguous cpu detach double float int long pin_memory"),
    *each("x * x.@@()", "numel nelement dim ndimension element_size is_floating_point"),
    *lines("""
        x.half().float(); (i.short() * i.char()).long(); i.to(ft.int32).long() + 1
        x.bfloat16().float(); i.byte(); x.to(ft.float64); x.type(ft.int64); i.type_as(x); x.data
        z.detach_(); x.contiguous(memory_format=ft.channels_last); ft.as_tensor(x); ft.tensor(x)
        x * ft.numel(x); x * x.size(2); x * x.shape[3]; x * x.ndim; x * x.nbytes; x * len(x)
        x * x.__len__(); x * x.stride(1); x * x[1:].storage_offset(); x * x.is_contiguous()
        ft.real(x)
        x.new_zeros(ft.broadcast_shapes(x.shape[2:], (2, 1, 1))); x * ft.Size(x.shape).numel()
    """),
]
FACTORIES = [
    *each("v * ft.@@_window(v.shape[0])", "bartlett blackman hamming hann kaiser"),
    *lines("""
        ft.zeros(x.shape); ft.ones(x.shape[1:]); ft.full(x.shape, 3); ft.empty(x.shape).fill_(1)
        ft.zeros_like(x); ft.ones_like(x); ft.full_like(x, 3); ft.empty_like(x).fill_(1)
        x.new_zeros(x.shape); x.new_ones(x.shape); x.new_full(x.shape, 2); x * x.new_tensor([2])
        x.new_empty(x.shape).zero_(); x.new(*x.shape).zero_(); ft.eye(x.shape[2], x.shape[3])
        ft.arange(x.shape[3]); ft.arange(1, x.shape[3] + 3, 2); ft.arange(0.5, x.shape[3])
        ft.linspace(0, 1, x.shape[3]); ft.logspace(0, 1, x.shape[3])
        ft.meshgrid(v, m[:, 0], indexing="ij"); ft.meshgrid(v, m[:, 0], indexing="xy")
    """),
]
REDUCTIONS = [
    *each("x.@@()", "mean amax amin max min argmax argmin norm std var median nanmean"),
    *each("p.@@()", "sum nansum"),
    *each("x.@@(3)", "sum mean prod amax amin max min argmax argmin std var median logsumexp"),
    *each("x.@@(2)", "cumsum cumprod softmax log_softmax sort argsort nansum nanmean"),
    *each("x.@@((0, 2), keepdim=True)", "sum mean amax var"),
    *each("b.@@", "all() any() all(3) any(1) count_nonzero() count_nonzero(2)"),
    *lines("""
        ft.std_mean(x, 3); ft.var_mean(x, (2, 3), correction=0); x.norm(1, 2); x.norm(3, (1, 3))
        x.dist(y); ft.linalg.norm(x, dim=3); ft.linalg.norm(m); ft.linalg.vector_norm(x, ft.inf)
        x.topk(2); x.topk(1, 1, largest=False); x.kthvalue(2, 2); x.quantile(0.3, 3); x.diff()
        x.diff(2, 2, prepend=y); x.renorm(2, 1, 1); z.renorm_(2, 0, 1); m.trace()
        F.softmax(x, 1); F.log_softmax(x, 3); nn.Softmax(1)(x); nn.LogSoftmax(2)(x)
        F.normalize(x); F.cosine_similarity(x, y); nn.CosineSimilarity(3)(x, y)
        F.scaled_dot_product_attention(x, y, y)
        nn.RNN(8, 2)(s); nn.GRU(8, 2, 2, bidirectional=True)(s); nn.LSTM(8, 3, proj_size=2)(s)
        nn.RNNCell(8, 2)(m); nn.GRUCell(8, 2)(m); nn.LSTMCell(8, 2)(m); nn.RNNBase("GRU", 8, 2)(m)
        nn.MultiheadAttention(8, 2)(s, s, s); nn.TransformerEncoderLayer(8, 2, 4)(s)
        nn.MultiheadAttention(8, 2, batch_first=True, add_bias_kv=True)(s, s, s * 2, s[..., 0] > 9)
        nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 4, norm_first=True), 2)(m)
        F.scaled_dot_product_attention(x, y, x, is_causal=True)
        ft.cdist(m, y[0, 0]); ft.cdist(s, s, 1); ft.bucketize(x, w(5).sort()[0])
        ft.searchsorted(v.sort()[0], y); ft.isin(i, i[0, 0, 0, :2]); x.histc(4, -2, 2)
    """),
]
SHAPES = [
    *each("x.@@()", "flatten ravel fliplr flipud rot90 squeeze tril triu"),
    *each("ft.@@([x, y])", "cat stack hstack vstack"),
    *lines("""
        x.view(-1); x.view(x.size(0), -1); x.reshape(-1, x.shape[3]); x.flatten(1, 2); x.mT; m.T
        x.flatten().view_as(y); x.mT.reshape_as(y); x.unflatten(3, (2, -1)); x.unsqueeze(2)
        z.unsqueeze_(0); x.squeeze(2); x[:, :1].squeeze(1); z[:, :1].squeeze_(1); m.t()
        z[0, 0].t_(); x.transpose(1, 3); z.transpose_(0, 2); x.permute(2, 0, 3, 1); x.movedim(1, 3)
        x.expand(2, -1, -1, -1, -1); x[:, :1].expand_as(y); v.broadcast_to(y.shape)
        ft.broadcast_tensors(v, y[..., :1]); ft.atleast_1d(v[0]); ft.atleast_2d(v)
        x.repeat(2, 1, 1, 3); x.tile(2, 1); x.repeat_interleave(2, 3); x.repeat_interleave(2)
        x.flip(1, 3); x.roll(3, 3); x.roll((-7, 1), (2, 3)); x.roll(5); x.rot90(3, (2, 3))
        ft.cat([x, y[..., :3]], 3); ft.stack([x, y], 4); x.unbind(1); list(x.__iter__())
        x.chunk(2, 3); x.chunk(3, 2); x.split(5, 3); ft.split(x, [1, x.size(2) - 1], 2)
        x.tensor_split(3, 3); x.tensor_split([1, 4], 2); x.__reversed__()
        x.narrow(3, 1, 2); x.narrow(3, -2, 2); x.select(2, -1); x.select(3, 1); x.unfold(3, 2, 2)
        x.diagonal(1, 2, 3); m.diag(); v.diag(); s.diag_embed(); z.tril_(-1); z.triu_(1)
        z[0, 0].fill_diagonal_(5); x.as_strided((1, 1), (1, 1))
        ft.cartesian_prod(v, m[:, 0]); ft.combinations(v)
        nn.Flatten()(x); nn.Unflatten(3, (-1, 2))(x); nn.View(-1, num_input_dims=3)(x)
        nn.Reshape(4, 48)(x); nn.JoinTable(1)([x, y]); nn.CAddTable()([x, y])
        nn.Sequential(nn.ReLU(), nn.Flatten(2))(x); nn.ConcatTable(nn.ReLU(), nn.Tanh())(x)
        nn.ParallelTable(nn.ReLU(), nn.Tanh())([x, y]); nn.Serial(nn.ReLU())(x)
    """),
]
INDEXING = lines("""
    x.__getitem__(-1); x[..., 1:]; x[..., :5]; x[..., -5:]; x[:, :, 1:-1]; x[..., ::2]
    x[:, :, 1:7:3, None]; x[:, [0, -1]]; x[:, :, [0, -1], [-1, 0]]; x[..., last]; w(4, 3)[i]
    (z.__setitem__((..., slice(1, 5)), 0), z)[1]; (z.__setitem__((..., -1), y[..., 0]), z)[1]
    (z.__setitem__(b, 0), z)[1]; (z.__setitem__((..., [0, -1]), 3), z)[1]
    x.gather(3, order); x.take_along_dim(order, 3); x.take(order); x.index_select(3, last)
    x.scatter(3, order, y); z.scatter_(3, order[..., :2], 2.0); x.scatter_add(3, order // 2, y)
    z.scatter_add_(3, order, y); x.index_add(3, last, y[..., :1]); x.index_fill(3, last, 2)
    z.index_add_(3, last, y[..., :1]); z.index_fill_(3, last, 2); x.index_copy(3, last, y[..., :1])
    z.index_copy_(3, last, y[..., :1]); z.index_put_((ft.tensor([-1]),), y[:1])
    F.embedding(i, w(4, 3)); nn.Embedding(4, 2)(i); F.one_hot(i, 4)
""")
PRODUCTS = lines("""
    x.matmul(y.mT); x.__matmul__(v); m.__rmatmul__(y[0, 0].T); m.mm(m.T); m.mv(v); v.dot(v)
    s.bmm(s.mT); v.outer(m[:, 0]); m[:, :1].addmm(m, m.T); s[..., :1].baddbmm(s, s.mT, alpha=2)
    ft.einsum("nchw,ndhw->ncd", x, y); ft.einsum("...hw,w->h...", x, v)
    ft.tensordot(x, y[0], 3); F.linear(x, w(3, 8), w(3)); F.linear(x, m); nn.Linear(8, 3)(x)
""")
CONVOLUTIONS = lines("""
    F.conv1d(s, w(3, 4, 3), w(3), 2, 1); F.conv1d(s, w(4, 1, 2), None, 1, "causal", 2, 4)
    F.conv2d(x, w(3, 4, 3, 2), w(3), 2, "same"); F.conv2d(x[0], w(2, 2, 1, 1), groups=2)
    F.conv2d(x, y[:1, :, :2, :2]); F.conv_transpose1d(s, w(4, 2, 3), w(2), 2, 1, 1)
    F.conv_transpose2d(x, w(4, 2, 2, 3), None, (2, 1)); nn.Conv1d(4, 2, 3, padding="same")(s)
    nn.Conv2d(4, 2, 3, 2, 1)(x); nn.Conv2d(4, 2, 3, padding=1, padding_mode="circular")(x)
    nn.ConvTranspose1d(4, 2, 2, 2)(s); nn.ConvTranspose2d(4, 2, 3, 2, 1, 1)(x)
    nn.SpatialConvolution(4, 2, 3, 2)(x); nn.SpatialConvolutionFast(4, 2, 3, 2)(x)
    nn.TemporalConvolution(4, 2, 3)(s.mT); nn.SpatialConvolutionLocal(4, 2, 8, 6, 3, 3)(x)
    nn.LocalConv2d(4, 2, (6, 8), 3)(x); F.local_conv2d(x, w(4, 6, 2, 4, 3, 3))
    nn.ConvolveUp(4, 2, 2, max_pool=True, pool_size=2, rnorm=True, norm_size=3)(x)
    F.convolve_up(x, w(2, 16), num_colors=4, num_filters=2, size=2)
    F.unfold(x, 2, 1, 1, 2); nn.Unfold((1, 2))(x); F.fold(s, (3, 5), 2); nn.Fold((3, 5), 2)(s)
    F.fold(x.flatten(2), (x.size(2) + 1, x.size(3) + 1), 2)
""")
POOLS = [
    *(f"F.{kind}_pool1d(s, {window})" for kind in ("max", "avg") for window in _POOLS),
    *(f"F.{kind}_pool2d(x, {window})" for kind in ("max", "avg") for window in _POOLS),
    *each("F.adaptive_@@_pool1d(s, 3)", "avg max"),
    *each("F.adaptive_@@_pool2d(x, 1)", "avg max"),
    *each("F.adaptive_@@_pool2d(x, (None, 1))", "avg max"),
    *each("F.@@_pool2d(x, x.shape[2:])", "avg max"),
    *each("nn.@@(2)(s)", "AvgPool1d MaxPool1d AdaptiveAvgPool1d AdaptiveMaxPool1d"),
    *each("nn.@@(2)(x)", "AvgPool2d MaxPool2d AdaptiveAvgPool2d AdaptiveMaxPool2d ProbMaxPool2d"),
    *lines("""
        F.max_pool2d(x, 2, 1, 0, (1, 2), return_indices=True); F.adaptive_max_pool2d(x, 2, True)
        F.max_pool1d(s, 2, return_indices=True); F.avg_pool2d(x, 3, 2, 1, True, False)
        F.avg_pool2d(x, 2, divisor_override=3); F.prob_max_pool2d(x, 2, training=False)
        F.max_unpool1d(*F.max_pool1d(s, 2, return_indices=True), 2)
        F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape)
        nn.MaxUnpool1d(2)(*F.max_pool1d(s, 2, return_indices=True))
        nn.MaxUnpool2d(2)(*F.max_pool2d(x, 2, return_indices=True))
        F.prob_max_pool2d(x, 2, noise=y); nn.TemporalMaxPooling(2)(s)
    """),
]
NORMS = lines("""
    F.batch_norm(x, w(4), w(4).exp(), w(4), w(4)); F.batch_norm(x, None, None, training=True)
    F.rms_norm(x, (8,)); nn.RMSNorm(8)(x)
    F.group_norm(x, 2); F.group_norm(x, 1, w(4), w(4)); F.instance_norm(x)
    F.layer_norm(x, x.shape[2:]); F.layer_norm(x, (8,), w(8), w(8)); nn.BatchNorm1d(4)(s)
    nn.BatchNorm2d(4)(x); nn.GroupNorm(2, 4)(x); nn.InstanceNorm1d(4)(s); nn.LayerNorm(8)(x)
    nn.InstanceNorm2d(4, affine=True)(x); F.local_response_norm(x, 3, 0.5)
    nn.LocalResponseNorm(2, 0.5)(x); F.response_norm(x, 3, 0.5); nn.ResponseNorm(2, 0.5)(x)
    F.response_norm(x, 3, 0.5, cross_map=True); F.response_norm(x, 3, cross_map=True, blocked=True)
    F.dropout(x, training=False); F.dropout1d(s, training=False); F.dropout2d(x, training=False)
    nn.Dropout()(x); nn.Dropout1d()(s); nn.Dropout2d()(x); nn.ReinforceBernoulli()(p)
    nn.ReinforceCategorical()(p[0, 0]); nn.ReinforceGamma(1.0)(p); nn.ReinforceNormal(1.0)(x)
""")
RESAMPLING = [
    *each('F.pad(x, (2, 1, 0, 1), "@@")', "constant reflect replicate circular"),
    *each("nn.@@Pad1d((1, 2))(s)", "Circular Reflection Replication Zero"),
    *each("nn.@@Pad2d(1)(x)", "Circular Reflection Replication Zero"),
    *each('F.interpolate(x, (5, 11), mode="@@")', "nearest nearest-exact bilinear bicubic area"),
    *each('F.interpolate(x, scale_factor=2, mode="@@")', "nearest nearest-exact bilinear area"),
    *each('F.interpolate(s, scale_factor=1.5, mode="@@")', "nearest linear"),
    *lines("""
        F.pad(x, (-1, 2, 1, -1)); nn.ConstantPad1d(1, 2.0)(s); nn.ConstantPad2d(1, 2.0)(x)
        F.interpolate(x[..., ::2], x.shape[2:], mode="bilinear", align_corners=True)
        F.interpolate(x, scale_factor=0.6, mode="bilinear", recompute_scale_factor=True)
        F.interpolate(x, (2, 11), mode="bilinear", antialias=True)
        F.interpolate(x, scale_factor=0.6, mode="bicubic", antialias=True)
        nn.Upsample(scale_factor=3)(s); nn.UpsamplingBilinear2d(scale_factor=2)(x)
        nn.UpsamplingNearest2d(scale_factor=2)(x); F.pixel_shuffle(x, 2); nn.PixelShuffle(2)(x)
        F.pixel_unshuffle(x, 2); nn.PixelUnshuffle(2)(x); F.channel_shuffle(x, 2)
        nn.ChannelShuffle(2)(s); F.affine_grid(x[:, :2, 0, :3], x.shape, True)
        F.grid_sample(x, y[..., :2]); F.grid_sample(x, y[..., :2], "bicubic", "reflection", True)
        F.grid_sample(x, y[..., :2], "nearest", "border")
        ft.view_as_real(x.flatten(1).stft(8, return_complex=True))
        ft.istft(ft.stft(m, 4, 1, pad_mode="constant", return_complex=True) * 1j, 4, 1)
        ft.fft.irfft(ft.fft.rfft(m, 6).conj()) + ft.fft.ifft(ft.polar(m, m), 6).imag
        (ft.complex(m, m.cos()) ** 2).angle() + m.conj().angle() + m.real
        ft.stft(m, 4, 1, pad_mode="constant", return_complex=True).abs()
        ft.stft(m, 4, 2, window=w(4), center=False, normalized=True, return_complex=False)
        ft.angle(ft.view_as_complex(ft.stack([x, y], 4)))
        ft.imag(ft.view_as_complex(ft.stack([x, y], 4)))
    """),
]
VOLUMES = [
    *each("F.@@_pool3d(vol, 3, 2, 1, ceil_mode=True)", "avg max"),
    *each("F.adaptive_@@_pool3d(vol, (1, None, 1))", "avg max"),
    *each("nn.@@(2)(vol)", "AvgPool3d MaxPool3d"),
    *each("nn.Adaptive@@Pool3d(1)(vol)", "Avg Max"),
    *each("nn.@@Pad3d(1)(vol)", "Circular Reflection Replication Zero"),
    *each('F.interpolate(vol, scale_factor=2, mode="@@")', "nearest trilinear"),
    *lines("""
        F.conv3d(vol, w(3, 4, 3, 2, 1), w(3), 2, "same"); nn.Conv3d(4, 2, (1, 3, 3), 1, 1)(vol)
        F.conv3d(vol[0], w(4, 1, 2, 1, 1), groups=4); nn.ConvTranspose3d(4, 2, 2, 2)(vol)
        F.conv_transpose3d(vol, w(4, 2, 3, 1, 2), None, (2, 1, 1)); nn.BatchNorm3d(4)(vol)
        nn.InstanceNorm3d(4)(vol); F.dropout3d(vol, training=False); nn.Dropout3d()(vol)
        F.max_pool3d(vol, 2, 3, (1, 1, 0), (1, 1, 2), True, True); nn.ConstantPad3d(1, 2.0)(vol)
        F.max_unpool3d(*F.max_pool3d(vol, 2, return_indices=True), 2)
        nn.MaxUnpool3d(2)(*F.max_pool3d(vol, 2, return_indices=True))
    """),
]
LOSSES = [
    *each("F.@@_loss(x, y)", "huber l1 mse smooth_l1"),
    *each("nn.@@Loss()(x, p)", "Huber L1 MSE SmoothL1 BCEWithLogits"),
    *each("nn.@@Loss()(x, labels)", "CrossEntropy NLL"),
    *lines("""
        F.binary_cross_entropy(p, b.float()); nn.BCELoss()(p, b.float()); F.nll_loss(x, labels)
        F.binary_cross_entropy_with_logits(x, p); F.kl_div(x, p, reduction="batchmean")
        nn.KLDivLoss(reduction="sum")(x, p); F.cross_entropy(x, labels, label_smoothing=0.1)
        F.cross_entropy(x, p); F.cross_entropy(x, labels, w(4).exp(), reduction="none")
    """),
]
# A graph has no random numbers, and no sizes or branches that values decide.
UNRECORDABLE = [
    *each("x + ft.@@_like(x)", "rand randn"),
    *each("x + ft.@@(x.shape)", "rand randn"),
    *each("z.@@_()", "bernoulli exponential normal uniform"),
    *each("x * v[0].@@()", "item tolist __float__ __int__ __bool__"),
    *lines("""
        ft.randint(5, x.shape); ft.randint_like(x, 5); ft.randperm(x.shape[3]); ft.normal(x, p)
        z.random_(5); p.bernoulli(); p[0, 0].multinomial(1); F.dropout(x); x * x.equal(y)
        x * x.allclose(y); x * x.__contains__(1); x * i[0, 0, 0, 0].__index__(); b.nonzero()
        b.argwhere(); x[b]; x.masked_select(b); i.unique(); i.flatten().bincount(); F.one_hot(i)
        F.ctc_loss(m, i[0, 0, 0, :2], [2], [2]); nn.CTCLoss()(m, i[0, 0, 0, :2], [2], [2])
        ft.from_numpy(x.numpy()); ft.tensor(x.__array__()); ft.from_dlpack(x)
        ft.frombuffer(x.numpy(), dtype=ft.float32)
    """),
]
EXPRESSIONS = [
    *ELEMENTWISE,
    *CONVERSIONS,
    *FACTORIES,
    *REDUCTIONS,
    *SHAPES,
    *INDEXING,
    *PRODUCTS,
    *CONVOLUTIONS,
    *POOLS,
    *NORMS,
    *RESAMPLING,
    *VOLUMES,
    *LOSSES,
]

LEFT_OUT = {
    "they read or change a setting": """
        ft.autocast ft.conv_algorithm ft.enable_grad ft.get_autocast_dtype ft.get_default_dtype
        ft.get_num_threads ft.get_rng_state ft.inference_mode ft.initial_seed ft.is_autocast_enabled
        ft.is_grad_enabled ft.manual_seed ft.no_grad ft.seed ft.set_default_dtype
        ft.set_num_threads ft.set_printoptions ft.set_rng_state ft.use_deterministic_algorithms
        ft.set_grad_enabled ft.profile
    """,
    "they take models or files": """
        ft.compile ft.fit ft.freeze ft.from_torch ft.load ft.save ft.stream ft.summary
    """,
    "they are types, not ops": """
        ft.BFloat16Tensor ft.BoolTensor ft.ByteTensor ft.DoubleTensor ft.FloatTensor ft.LongTensor
        ft.CharTensor ft.HalfTensor ft.IntTensor ft.ShortTensor
        ft.Generator ft.GradScaler ft.Tensor ft.device ft.dtype ft.finfo ft.iinfo nn.Parameter
    """,
    "they depend on no size and no value": """
        ft.is_tensor ft.result_type Tensor.device Tensor.dtype Tensor.is_complex Tensor.is_cuda
        Tensor.is_sparse Tensor.data_ptr ft.is_complex Tensor.is_cpu Tensor.is_meta
        Tensor.is_quantized Tensor.layout
    """,
    "a graph has no gradients": """
        Tensor.backward Tensor.grad Tensor.grad_fn Tensor.is_leaf Tensor.register_hook
        Tensor.requires_grad Tensor.requires_grad_ Tensor.retain_grad
    """,
    "they have no forward": """
        nn.Module nn.ModuleDict nn.ModuleList nn.ParameterDict nn.ParameterList
    """,
    "they reward the modules of another network": "nn.BinaryClassReward nn.VRClassReward",
    "it needs a GPU": "Tensor.cuda",
}
_OWNERS = {"ft.linalg": ft.linalg, "ft": ft, "F": F, "nn": nn, "Tensor": ft.Tensor}
_OPERATOR = re.compile(
    "__([ri]?(add|sub|mul|matmul|truediv|floordiv|mod|pow|and|or|xor|lshift|rshift)|abs|neg|pos"
    "|invert|eq|ne|lt|le|gt|ge|[gs]etitem|contains|iter|reversed|len|bool|int|float|index|round)__"
)


def _bare(op):
    """Some methods are a function without its wrapper."""
    inner = getattr(op, "__wrapped__", None)
    return inner if inner and inner is getattr(ft.Tensor, inner.__name__, None) else op


def public_ops():
    """Each by its name. An alias, or a method that is also a function, is the same object."""
    for path, owner in _OWNERS.items():
        for name in getattr(owner, "__all__", None) or dir(owner):
            member = getattr(owner, name)
            is_op = path == "Tensor" or (callable(member) and not inspect.ismodule(member))
            if is_op and (not name.startswith("_") or _OPERATOR.fullmatch(name)):
                yield f"{path}.{name}", _bare(member)


def ops_in(expression):
    for node in ast.walk(ast.parse(expression)):
        if isinstance(node, ast.Attribute):
            yield _bare(getattr(_OWNERS.get(ast.unparse(node.value), ft.Tensor), node.attr, None))
