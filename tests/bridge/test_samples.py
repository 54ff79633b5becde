"""PyTorch's own test inputs give no wrong value, shape, dtype or gradient. Refusing is allowed.

Gradients are compared in float64 alone. Many are differences of large terms, of which float32
leaves only noise in either library.
"""

import functools
import operator
import random

import numpy as np
import pytest
import torch
from samples import DTYPES, THEIRS, Tally, find, is_tensor, leaves
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo

import faltung as ft
from support.runtime import threads

# Larger inputs repeat what smaller ones show, and would take most of the time.
MOST_ELEMENTS = 50_000
# For each dtype. A few ops have a sample for every combination of their options.
MOST_SAMPLES = 300
# Their samples have the arguments in another order than the function.
REORDERED = {
    "einsum": lambda tensors, equation: (equation, tensors),
    "nn.functional.embedding": lambda weight, indices: (indices, weight),
    "normal.number_mean": lambda std, mean: (mean, std),
    "where": lambda input, condition, other: (condition, input, other),
}
# Every sample needs what faltung lacks: a complex activation, or singular values.
ALL_REFUSED = "nn.functional.silu.complex norm.nuc"
UNSET = "empty empty_like new_empty"
# A seed gives other numbers than in PyTorch.
RANDOM = """
    bernoulli exponential multinomial normal rand_like randint randint_like randn randn_like uniform
"""
# PyTorch rounds a constant in their gradients to float32, whatever the dtype.
SINGLE_SLOPES = "nn.functional.celu", "nn.functional.hardsigmoid"
EVERYTHING = "result", "input", "gradient"


def has_singular_complex_values(arguments):
    """Whether complex arithmetic meets a value that is not finite. docs/from-pytorch.md has it."""
    kinds = torch.Tensor | complex | float
    values = [torch.as_tensor(x) for x in leaves(arguments) if isinstance(x, kinds)]
    return any(x.is_complex() for x in values) and not all(x.isfinite().all() for x in values)


def undefined_parts(op, sample):
    """The parts of the outcome whose values PyTorch leaves open for this sample."""
    x, options = sample.input, sample.kwargs
    drops = "dropout" in op.name and options.get("training", True) and options.get("p") != 0
    if op.name in f"{UNSET} {RANDOM}".split() or drops or options.get("dropout_p"):
        return EVERYTHING
    if op.name in ("byte", "char", "short", "int", "long") and x.is_floating_point():
        limits = torch.iinfo(getattr(x, op.name)().dtype)
        return () if ((x > limits.min - 1.0) & (x < limits.max + 1.0)).all() else EVERYTHING
    if has_singular_complex_values([x, sample.args]):
        return EVERYTHING
    if op.name == "polar" and (x <= 0).any():
        return ("gradient",)  # PyTorch's takes the magnitude to be that of the result.
    if op.name == "index_copy" and sample.args[1].unique().numel() < sample.args[1].numel():
        return EVERYTHING  # Any of the sources may be the last to write.
    if op.name in ("kthvalue", "sort", "topk") and x.unique().numel() < x.numel():
        return () if options.get("stable") else ("gradient",)  # It follows the order of ties.
    return ()


def comparable(op, args, kwargs, result):
    """The result, but for the differences that docs/from-pytorch.md records."""
    if op.name in ("all", "any"):
        return result.bool() if isinstance(result, torch.Tensor) else result
    if isinstance(result, torch.Tensor) and result.dtype is torch.complex32:
        return result.to(torch.complex64)
    if op.name == "int":
        return result.long() if isinstance(result, torch.Tensor) else result
    if op.name in ("argsort", "kthvalue", "sort", "topk") and not kwargs.get("stable"):
        return with_ties_in_any_order(op, args, kwargs, result)
    return result


def with_ties_in_any_order(op, args, kwargs, result):
    """In place of indices, the elements that they point at."""
    *values, indices = leaves(result)
    x, place = args[0].detach(), 1 if "sort" in op.name else 2
    if x.ndim == 0:
        return result
    dim = args[place] if len(args) > place else kwargs.get("dim", -1)
    kept = indices if indices.ndim == x.ndim else indices.unsqueeze(dim)
    return values, indices * 0, x.gather(dim, kept)


def spellings(op):
    """The paths of faltung's distinct functions for an op: its aliases, methods, and in place."""
    names = [op.name, *(alias.name for alias in op.aliases)]
    paths = [owner + name + end for name in names for owner in ("", "Tensor.") for end in ("", "_")]
    found = {}
    for path in paths:
        member = find(ft, path)
        if (callable(member) or isinstance(member, property)) and find(torch, path):
            found.setdefault(member, path)
    return found.values()


def samples_of(op, dtype):
    # The methods that wrap these functions inspect the stack, which takes longer than all the rest.
    random.seed(0), np.random.seed(0), torch.default_generator.manual_seed(0)
    few = functools.partial(op.sample_inputs_func, op, "cpu", dtype)
    many = functools.partial(op.reference_inputs_func or op.sample_inputs_func, op, "cpu", dtype)
    wants_gradient = dtype is torch.float64 and op.supports_autograd
    try:
        samples = list(many(wants_gradient))
    except ValueError:  # Some lists mix in integers, and would have those require a gradient too.
        samples = [*few(True), *many(False)]
    if dtype in (torch.float64, torch.float32) and "as_strided" not in op.name:
        samples += [sample.noncontiguous() for sample in few(wants_gradient)]
    if len(samples) > MOST_SAMPLES:
        samples = random.sample(samples, MOST_SAMPLES)
    return samples


def call(op, path, sample, side):
    args, kwargs = side.copy([(sample.input, *sample.args), sample.kwargs])
    inputs = [x for x in leaves([args, kwargs]) if is_tensor(x)]
    if op.full_name in REORDERED and not path.startswith("Tensor."):
        args = REORDERED[op.full_name](*args)
    if path.endswith("_") and not path.endswith("__") and args[0].requires_grad:
        args = (args[0].clone(), *args[1:])
    function = find(side.library, path)
    result = (function if callable(function) else operator.attrgetter(op.name))(*args, **kwargs)
    yield "result", comparable(op, args, kwargs, result)
    yield "input", inputs
    grads = side.gradients(side.real(result), inputs)
    yield "gradient", [grad.float() for grad in grads] if op.name in SINGLE_SLOPES else grads


def sweep_op(op):
    tally, paths = Tally(isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo)), spellings(op)
    for dtype in filter(op.supported_dtypes("cpu").__contains__, DTYPES):
        for number, sample in enumerate(samples_of(op, dtype)):
            given = [sample.input, sample.args, sample.kwargs]
            if any(is_tensor(x) and x.numel() > MOST_ELEMENTS for x in leaves(given)):
                continue
            for path in paths:
                is_method = path.startswith("Tensor.")
                if is_method and (not is_tensor(sample.input) or sample.input.is_complex()):
                    continue
                run = functools.partial(call, op, path, sample)
                tally.compare(f"{path} {dtype} #{number}", given, run, undefined_parts(op, sample))
    return tally


def built(side, kind, given):
    args, kwargs = side.copy([given.args, given.kwargs])
    if kind is torch.nn.TransformerEncoder:
        args = (encoder_layer(side, args[0]), *args[1:])
    return getattr(side.library.nn, kind.__name__)(*args, **kwargs)


def encoder_layer(side, layer):
    return side.library.nn.TransformerEncoderLayer(
        layer.self_attn.embed_dim,
        layer.self_attn.num_heads,
        layer.linear1.out_features,
        layer.dropout.p,
        side.copy(layer.activation),
        layer.norm1.eps,
        layer.self_attn.batch_first,
        layer.norm_first,
        layer.linear1.bias is not None,
    )


def step(kind, sample, dtype, training, side):
    torch.default_generator.manual_seed(0)
    state = built(THEIRS, kind, sample.constructor_input).to(dtype).state_dict()
    module = built(side, kind, sample.constructor_input).to(side.copy(dtype)).train(training)
    module.load_state_dict(side.copy(state))
    args, kwargs = side.copy([sample.forward_input.args, sample.forward_input.kwargs])
    yield "result", (result := module(*args, **kwargs))
    yield "state", list(module.state_dict().items())
    if dtype is torch.float64:
        yield "gradient", side.gradients(result, [*leaves([args, kwargs]), *module.parameters()])


def sweep_module(info):
    tally = Tally()
    for dtype in torch.float64, torch.float32:
        for training in [True, False] if info.train_and_eval_differ else [True]:
            samples = info.module_inputs_func(info, "cpu", dtype, True, training)
            for number, sample in enumerate(samples):
                given = [
                    (x.args, x.kwargs) for x in (sample.constructor_input, sample.forward_input)
                ]
                run = functools.partial(step, info.module_cls, sample, dtype, training)
                tally.compare(f"{dtype} training={training} #{number}", given, run)
    return tally


OPS = {op.full_name: op for op in op_db if spellings(op) and op.supported_dtypes("cpu")}
MODULES = {info.name: info for info in module_db if find(ft, info.name)}


@pytest.fixture(autouse=True)
def _one_thread():
    """The inputs are tiny, and threads that spin for them would starve the other workers."""
    previous = torch.get_num_threads()
    torch.set_num_threads(1)
    with threads(1):
        yield
    torch.set_num_threads(previous)


@pytest.mark.parametrize("name", [*OPS, *MODULES])
def test_no_sample_gives_a_wrong_result(name):
    tally = sweep_op(OPS[name]) if name in OPS else sweep_module(MODULES[name])
    assert not tally.faults, "\n".join(tally.faults[:10])
    assert bool(tally.compared) != (name in ALL_REFUSED.split()), tally.refusals
