"""Scaled dot-product attention."""

import numpy as np
import pytest

import faltung as ft
import faltung.nn.functional as F
from support import check_op, sample

SEES = np.array([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 1, 0]], bool)
BIAS = np.where(SEES, np.arange(4) / 3, -np.inf)


def attention(query, key, value, bias=0.0, scale=5**-0.5):
    key, value = (x.repeat(len(query[0]) // len(x[0]), 1) for x in (key, value))
    weights = np.exp(query @ key.swapaxes(-1, -2) * scale + bias)
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ value


@pytest.mark.parametrize(
    ("options", "meaning"),
    [
        ({}, {}),
        ({"scale": 0.3}, {"scale": 0.3}),
        ({"enable_gqa": True}, {}),
        ({"is_causal": True}, {"bias": np.where(np.tri(3, 4), 0, -np.inf)}),
        ({"attn_mask": SEES}, {"bias": np.where(SEES, 0, -np.inf)}),
        ({"attn_mask": BIAS}, {"bias": BIAS}),
    ],
)
def test_values_and_gradients(options, meaning, device):
    def attend(query, key, value):
        given = dict(options)
        if (mask := given.get("attn_mask")) is not None:
            dtype = ft.bool if mask.dtype == bool else query.dtype
            given["attn_mask"] = ft.tensor(mask, dtype=dtype, device=query.device)
        return F.scaled_dot_product_attention(query, key, value, **given)

    heads = 2 if "enable_gqa" in options else 4
    inputs = sample(2, 4, 3, 5), sample(2, heads, 4, 5), sample(2, heads, 4, 6)
    check_op(attend, lambda *x: attention(*x, **meaning), *inputs, device=device)


def test_dropout_drops_weights():
    query, values = ft.zeros(500, 2), ft.eye(2)
    weights = F.scaled_dot_product_attention(query, query[:2], values, dropout_p=0.5)
    assert weights.unique().tolist() == [0, 1]


def test_a_causal_mask_excludes_another():
    x = ft.ones(2, 2)
    with pytest.raises(ValueError, match="either"):
        F.scaled_dot_product_attention(x, x, x, x, is_causal=True)


def test_each_head_attends_to_its_own_features(device):
    def ours(x, weight, out):
        layer = ft.nn.MultiheadAttention(10, 2, bias=False, batch_first=True)
        del layer.in_proj_weight, layer.out_proj.weight
        layer.in_proj_weight, layer.out_proj.weight = weight, out
        return layer(x, x, x)[0]

    def expected(x, weight, out):
        heads = (x @ weight.T).reshape(2, 3, 3, 2, 5).transpose(2, 0, 3, 1, 4)
        return attention(*heads).swapaxes(1, 2).reshape(2, 3, 10) @ out.T

    check_op(ours, expected, sample(2, 3, 10), sample(30, 10) / 3, sample(10, 10), device=device)


def test_a_transformer_is_saved_whole(tmp_path):
    model = ft.nn.TransformerEncoder(ft.nn.TransformerEncoderLayer(4, 2, 8, activation="gelu"), 2)
    ft.save(model.eval(), tmp_path / "model")
    x = ft.randn(5, 2, 4)
    assert ft.equal(ft.load(tmp_path / "model")(x), model(x))
