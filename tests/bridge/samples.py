"""Running one of PyTorch's test inputs in both libraries, and judging what faltung gives."""

import collections
import functools
import warnings

import numpy as np
import torch

import faltung as ft
from faltung._ops.complex_pair import ComplexPair

DTYPES = [
    *(torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.complex128),
    *(torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool),
]
TOLERANCES = {"float64": 1e-9, "float32": 1e-5, "bfloat16": 2**-6, "float16": 2**-8}
TOLERANCES |= {"complex128": TOLERANCES["float64"], "complex64": TOLERANCES["float32"]}


class NotOfferedError(Exception):
    """The input needs a dtype or a layout that faltung lacks."""


# Any other error, such as an AttributeError, fails the test.
REFUSALS = ValueError, TypeError, IndexError, NotImplementedError, NotOfferedError


def find(root, path):
    try:
        return functools.reduce(getattr, path.split("."), root)
    except AttributeError:
        return None


def name_of(constant):
    return str(constant).rpartition(".")[2]


def mapped(function, value):
    if isinstance(value, dict):
        return {key: mapped(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [mapped(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value)


def leaves(value):
    found = []
    mapped(found.append, value)
    return found


def is_tensor(value):
    return isinstance(value, torch.Tensor | ft.Tensor | ComplexPair)


def array(tensor):
    tensor = tensor.detach().clone()  # which carries out a conjugation that PyTorch has put off
    return (tensor.float() if name_of(tensor.dtype) == "bfloat16" else tensor).numpy()


class Side:
    """A library, and PyTorch's values in its terms. With `widens`, all floats become float64."""

    def __init__(self, library, widens=False):
        self.library, self.widens = library, widens

    def copy(self, value):
        return mapped(self._leaf, value)

    def _leaf(self, value):
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, torch.dtype) and self.widens and value.is_floating_point:
            return self.library.float64
        if isinstance(value, torch.dtype | torch.memory_format | torch.layout):
            if not hasattr(self.library, name_of(value)):
                raise NotOfferedError(value)
            return getattr(self.library, name_of(value))
        if isinstance(value, torch.device):
            return self.library.device(str(value))
        if callable(value) and value in vars(torch.nn.functional).values():
            return getattr(self.library.nn.functional, value.__name__)
        return value

    def _tensor(self, value):
        """It keeps its strides and the memory around it, which `as_strided` can reach."""
        if value.dtype not in DTYPES or value.layout != torch.strided:
            raise NotOfferedError(value.dtype, value.layout)
        if value.is_complex():
            pairs = self._tensor(torch.view_as_real(value.detach().resolve_conj()))
            return self.library.view_as_complex(pairs)
        count = value.untyped_storage().nbytes() // value.element_size()
        memory = self.library.tensor(array(value.detach().as_strided((count,), (1,), 0)))
        memory = memory.to(self._leaf(value.dtype))
        view = memory.as_strided(tuple(value.shape), value.stride(), value.storage_offset())
        return view.detach().requires_grad_(value.requires_grad)

    def real(self, result):
        """Each complex tensor as the pairs of its parts."""

        def parts(y):
            is_complex = is_tensor(y) and y.is_complex()
            return self.library.view_as_real(y.clone()) if is_complex else y

        return mapped(parts, result)

    def gradients(self, result, inputs):
        outputs = [y for y in leaves(result) if is_tensor(y) and y.requires_grad]
        inputs = [x for x in inputs if is_tensor(x) and x.requires_grad]
        if not outputs or not inputs:
            return [self.library.zeros_like(x) for x in inputs]
        # Whole numbers, which every dtype holds exactly.
        draw = functools.partial(np.random.default_rng(0).choice, [-3.0, -1.0, 1.0, 2.0])
        seeds = [self.library.tensor(draw(tuple(y.shape))).to(y.dtype) for y in outputs]
        grads = self.library.autograd.grad(outputs, inputs, seeds, materialize_grads=True)
        # Nothing has a derivative at NaN. PyTorch's vector and scalar loops disagree there.
        return [grad.masked_fill(x.isnan(), 0) for x, grad in zip(inputs, grads, strict=True)]


OURS, THEIRS, PRECISE = Side(ft), Side(torch), Side(torch, widens=True)


class Tally:
    """The outcomes of one test's samples."""

    def __init__(self, is_elementwise=False):
        self.is_elementwise = is_elementwise
        self.compared, self.faults, self.refusals = 0, [], collections.Counter()

    def compare(self, label, given, run, undefined=()):
        """`run(side)` yields the name and the value of each part of an outcome in turn.

        Of the parts that are `undefined`, only dtypes and shapes count.
        """
        with warnings.catch_warnings(action="ignore"):
            wanted, _ = _until_raised(run(THEIRS), (*REFUSALS, RuntimeError))
            if not wanted:
                return
            got, refusal = _until_raised(run(OURS), REFUSALS)
            if refusal:
                self.refusals[repr(refusal)] += 1
            self.compared += bool(got)
            precise = functools.cache(lambda: _until_raised(run(PRECISE), RuntimeError)[0])
            for part in filter(wanted.__contains__, got):
                fault = _unlike(got[part], wanted[part])
                if not fault and part not in undefined:
                    fault = self._wrong_values(part, got, wanted, precise)
                if fault:
                    self.faults.append(f"{label} {_summary(given)}: the {part} has {fault}")
                    return

    def _wrong_values(self, part, got, wanted, precise):
        for index, (ours, theirs) in enumerate(zip(got[part], wanted[part], strict=True)):
            if not is_tensor(theirs):
                if repr(ours) != repr(theirs):
                    return f"{ours!r} for {theirs!r}"
                continue
            tolerance = TOLERANCES.get(name_of(theirs.dtype), 0)
            ours, theirs = array(ours), array(theirs)
            # A sum is only as exact as its terms. The largest result stands in for them, and in a
            # gradient the seeds too.
            largest = np.abs(theirs[np.isfinite(theirs)] * 1.0).max(initial=0.1)
            scale = max(0.01 if self.is_elementwise else largest, part == "gradient")
            wrong = _apart(ours, theirs, tolerance, scale)
            if part == "gradient":  # With NaN, PyTorch says that there is no derivative.
                wrong &= ~np.isnan(theirs)
            if wrong.any() and tolerance and part in precise():
                # Where the two round differently, it is no fault to be nearer to the truth.
                truth = array(precise()[part][index]).astype(ours.dtype)
                wrong &= _apart(ours, truth, tolerance, scale)
            if wrong.any():
                places = np.argwhere(wrong)[:3].tolist()
                return f"{ours[wrong][:3]} for {theirs[wrong][:3]} at {places} of item {index}"
        return None


def _apart(got, wanted, tolerance, scale):
    if not tolerance:
        return np.asarray(got != wanted)
    return np.asarray(~np.isclose(got, wanted, tolerance, tolerance * scale, equal_nan=True))


def _until_raised(parts, errors):
    found = {}
    try:
        for name, value in parts:
            found[name] = leaves(value)
    except errors as error:
        return found, error
    return found, None


def _unlike(got, wanted):
    ours, theirs = (
        [(name_of(x.dtype), tuple(x.shape)) if is_tensor(x) else type(x) for x in items]
        for items in (got, wanted)
    )
    return None if ours == theirs else f"{ours} for {theirs}"


def _summary(value):
    def brief(x):
        if not is_tensor(x):
            return x
        return f"{name_of(x.dtype)} {x.tolist() if x.numel() < 4 else tuple(x.shape)}"

    return repr(mapped(brief, value))[:300]
