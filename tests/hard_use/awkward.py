"""Awkward arguments for each kind of parameter, and what may come of them."""

import contextlib
import dis
import functools
import io
import re
import warnings
from pathlib import Path

import faltung as ft
from hard_use.calls import run

# A size either fits easily under the memory cap, or is far beyond it.
INTEGERS = ["0", "-1", "1", "3", "-7", "2**31 - 1", "2**40", "2**63 - 1", "-2**63", "10**30"]
REALS = ["0.5", "-1e300", "1e300", "nan", "inf"]
SEQUENCES = ["()", "(0, 0)", "(-1, -1)", "(1, 2, 3)", "(2**62, 2**62)", "(1, 10**30)", "(2**40, 0)"]
TENSORS = [
    *(f"floats({shape})" for shape in ("", "0", "3", "3, 5", "4, 0", "4, 1, 1", "3, 5, 2")),
    *(f"floats({shape})" for shape in ("0, 4, 4, 4", "4, 0, 4, 4", "4, 4, 0, 4", "1, 2, 1, 2, 3")),
    *(f"floats(4, 4, 4, 4).{dtype}()" for dtype in ("double", "long", "byte", "bool")),
    *(f"floats({shape}).bfloat16()" for shape in ("4, 4, 4, 4", "4, 4, 4", "4, 4", "4")),
    *("floats(4, 4, 4).long()", "floats(4, 4).double()", "floats(4).long()", "floats(4) * nan"),
    *("indices(4) - 9", "indices(4) + 2**62", "indices(0)", "indices()"),
    "ft.empty(0, 2**40)",
]
NOT_TENSORS = ["None", "np.ones((4, 4, 4, 4))", "[1.0]", "3"]
LISTS = ["[]", "[floats(4), floats(3, 5)]", "[floats(4), indices(4)]", "[floats(), floats()]"]
KEYS = [f"np.s_[{key}]" for key in ("::0", "::-1", "-10**30:10**30:10**30", "..., ...", "0.5:")]
KEYS += ["[0, 10**30]", "[[0], [1, 2]]", "(indices(4), indices(3))", "(indices(4) + 2**62,) * 4"]
_BY_WORD = {
    r"Tensor|Operand|\b_T\b|Any|Picture": TENSORS + NOT_TENSORS,
    r"(Sequence|Iterable)\[(Tensor|Any|typing)|Tensors": LISTS,
    r"Picture|Image": ["picture()", "picture('L', (0, 3))", "picture('I;16')", "picture('P')"],
    r"\bint\b|Dims|float|Number|Operand|Ints|Padding|Fill|Interpolation": INTEGERS,
    r"float|Number|Operand|Fill": REALS,
    r"Dims|Ints|Padding|Fill|(Sequence|tuple|Iterable)\[(int|float)": SEQUENCES,
    r"DType|dtype": [
        "ft.bool",
        "ft.uint8",
        "ft.int64",
        "ft.float64",
        "ft.bfloat16",
        "ft.float16",
        "'float'",
    ],
    r"Device|device": ["'tpu'", "'cuda:-1'", "'cuda:99'", "-1", "10**30"],
    r"\bstr\b|Padding": ["''", "'same'", "'none'", "'reflect'", "'bicubic'"],
    r"Key": [*INTEGERS, *SEQUENCES, *KEYS],
    r"bool": ["True", "False"],
}
# Large values of these ask for that much work, or that many processes.
_AMOUNTS = {"epochs", "num_workers"}
_MEANINGS = {"img": " Picture", "pic": " Picture", "key": " Key", "other": " Operand"}
_NOT_VALUES = "Callable|Mapping|PathLike|dict"


@functools.cache
def values_for(slot):
    if slot.is_receiver:
        return TENSORS
    if slot.name in _AMOUNTS:
        return ["0", "-1"]
    annotation = slot.annotation + _MEANINGS.get(slot.name, "")
    if re.search(_NOT_VALUES, annotation):
        return []
    kinds = [values for words, values in _BY_WORD.items() if re.search(words, annotation)]
    return list(dict.fromkeys(value for values in kinds for value in values))


_PACKAGE = Path(ft.__file__).parent
_DOCUMENTED = (ValueError, TypeError, IndexError, MemoryError, NotImplementedError)
# `RuntimeError` is for devices and autograd. The others are PyTorch's and DLPack's conventions.
_EXCUSED = {
    RuntimeError: r"CUDA|GPU|cuda:|grad|backward|reward|in place",
    AttributeError: r"has no (child|parameter|buffer)",
    KeyError: r"the name of a parameter, buffer or submodule",
    BufferError: r"__dlpack__",
}


@contextlib.contextmanager
def quietly():
    with (
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        yield


def fault(code):
    """What is wrong with the outcome of running `code`, or None."""
    threads = ft.get_num_threads()
    try:
        with quietly():
            run(code)
    except BaseException as error:  # a panic is no `Exception`
        excuses = [words for kind, words in _EXCUSED.items() if isinstance(error, kind)]
        is_excused = any(re.search(words, str(error)) for words in excuses)
        if "internal error" in str(error) or not (isinstance(error, _DOCUMENTED) or is_excused):
            return f"undocumented {error!r}"
        # Python's own words will do for a lack of memory, and for an argument of the wrong class.
        if not (
            isinstance(error, MemoryError | TypeError) or "np.ones" in code or _is_worded(error)
        ):
            return f"obscure {error!r}"
    finally:
        ft.set_grad_enabled(True), ft.set_default_dtype(ft.float32), ft.set_num_threads(threads)
        ft.set_printoptions(profile="default")
    return None


def _is_worded(error):
    """Whether faltung worded it: in a `raise`, or in the core, which names the op or the value."""
    last = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    code = last.tb_frame.f_code
    if dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS":
        return Path(code.co_filename).is_relative_to(_PACKAGE)
    return bool(
        re.match(r"[\w ()]+: |cuda:\d|.* does not fit in 64 bits|index -?\d+ is out", str(error))
    )
