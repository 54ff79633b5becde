import numpy as np
import pytest

import faltung as ft

X, INDEX = ft.ones(2, 3), ft.tensor([[0, 3]])
REFUSED = {
    ValueError: {
        "ft.ones(0, 2).median(0)": "dimension 0 is empty",
        "X + ft.ones(4)": r"add.*\(2, 3\).*\(4,\)",
        "X @ X": r"matmul.*\(2, 3\)",
        "X.view(4, -1)": r"view.*\(2, 3\)",
        "X.permute(0, 0)": "permute",
        "X.expand(3, 3)": "expand",
        "X.sum((0, -2))": "sum",
        "X[:0].max()": "no elements",
        "X.split([1, 1], 1)": "split",
        "X.chunk(0)": "chunk",
        "X.repeat(2)": "repeat",
        "X.unfold(1, 4, 1)": "unfold",
        "X.as_strided((7,), (1,))": "past a storage",
        "X.topk(4)": "topk",
        "X.clamp()": "clamp",
        "X.div(2, rounding_mode='up')": "rounding_mode",
        "X[::-1]": "flip",
        "X.item()": "item",
        "bool(X)": "ambiguous",
        "X[:1].clone().add_(X)": "add_",
        "X[:0, :1].clone().ge_(X[:1])": "ge_",
        "X[:1].expand(2, 3).zero_()": "share|broadcast|expand",
        "X.clone().__setitem__([0], ft.ones(2))": r"\(2,\)",
        "X.long() // 0": "division by zero",
        "X.long() ** -1": "negative powers",
        "X + 2**64": "64 bits",
        "ft.cat([X, X.t()])": "cat",
        "ft.cat([])": "cat",
        "ft.stack([X, X[0]])": "stack",
        "X.sum(range(2**40))": "a few integers",
        "ft.zeros(-1)": "negative",
        "ft.arange(0, 5, 0)": "arange",
        "ft.tensor([[1], [1, 2]])": "inhomogeneous",
        "ft.tensor([256], dtype=ft.uint8)": "256 does not fit",
        "ft.tensor([ft.nan], dtype=ft.int64)": "nan does not fit",
        "ft.full((1,), ft.inf, dtype=ft.int64)": "inf does not fit",
        "X.byte().fill_(300)": "300 does not fit",
        "X.byte().masked_fill(X > 0, 300)": "300 does not fit",
        "ft.tensor(np.array([2**63], np.uint64))": "too large",
        "ft.randint(3, 3, (1,))": "randint|random",
        "ft.bernoulli(X * 2)": "probabilities",
        "ft.multinomial(X * 0, 1)": "weights",
        "ft.einsum('ij,ij', X, X.t())": "'i' has the sizes 2 and 3",
        "ft.stft(X, 8, return_complex=True)": "too few",
        "ft.exp(X, out=ft.ones(3))": "shape",
        "ft.device('tpu')": "tpu",
        "ft.set_num_threads(0)": "set_num_threads",
        "ft.conv_algorithm('magic').__enter__()": "magic",
        "ft.set_rng_state(X)": "get_state",
    },
    TypeError: {
        "X.long().mean()": "mean",
        "X.long().add_(0.5)": "add_",
        "X.long().requires_grad_()": "floating-point",
        "X.bool() - X.bool()": "bools",
        "X & X": "integers or bools",
        "X.masked_fill(X, 0)": "bools",
        "X.gather(1, X)": "int64",
        "X @ X.t().double()": "float64",
        "X.view(2.0, 3)": "integer",
        "len(X.sum())": "no length",
        "[1, 2][X.sum()]": "integer",
        "ft.cat(X)": "list or tuple",
        "ft.flip([1, 2], [0])": "flip.*list",
        "ft.tensor('text')": "holds",
        "ft.tensor([1j], dtype=ft.float32)": "stays complex",
        "ft.from_numpy([1])": "NumPy array",
        "ft.zeros(1, dtype='float32')": "dtype",
        "ft.rand(1, generator=3)": "Generator",
    },
    IndexError: {
        "X[2]": "index 2",
        "X[0, -4]": "index -4",
        "X[[0, -3]]": "index -3",
        "X[[0], [3]]": "index 3",
        "X[[1], [-4]]": "index -4",
        "X[[2**62], [0]]": "out of range",
        "X[:0][[0]]": "size 0",
        "X[0, 0, 0]": "3 indices",
        "X[X[0] > 0]": "mask",
        "X[[0, 1], [0, 1, 2]]": "broadcast",
        "X[0.5]": "float",
        "X[X]": "float32",
        "X.size(2)": "dimension 2",
        "X.sum(2)": "sum",
        "X.narrow(1, 2, 2)": "narrow",
        "X.gather(1, INDEX)": "out of range",
        "X.scatter(1, -INDEX, 0)": "out of range",
    },
    MemoryError: {"ft.empty(2**58)": "", "X[0, 0].expand(2**29, 2**29).contiguous()": ""},
    NotImplementedError: {
        "X.view(ft.uint8)": "dtype",
        "(X.clone().requires_grad_() * 2).detach_()": "cannot be detached in place",
        "ft.autograd.set_detect_anomaly(True)": "register_hook",
        "X.norm('nuc')": "nuclear",
        "X.unique(dim=0)": "dim",
        "X.scatter(1, INDEX * 0, 2, reduce='multiply')": "multiply",
        "ft.linalg.norm(X, 2)": "matrix norm",
    },
}
CASES = [(code, error, text) for error, cases in REFUSED.items() for code, text in cases.items()]


@pytest.mark.parametrize(("code", "error", "message"), CASES, ids=[case[0] for case in CASES])
def test_bad_input_raises_an_error_that_names_the_cause(code, error, message):
    with pytest.raises(error, match=message or None):
        eval(code, {"ft": ft, "np": np, "X": X, "INDEX": INDEX})


def test_an_attribute_error_from_the_users_code_stays_what_it_is():
    class Lazy:
        def __index__(self):
            return "text".missing

    with pytest.raises(AttributeError, match="missing"):
        ft.roll(ft.ones(3), 1, Lazy())
