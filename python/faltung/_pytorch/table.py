"""The table from the names of PyTorch's ops to faltung's functions.

Saved models hold these names, so none may go. They are all that such a file can call.
"""

import functools
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from faltung import _ops, fft, linalg
from faltung._core.methods import Methods
from faltung._core.tensor import Tensor
from faltung._pytorch import adapters
from faltung.nn import functional as F

Function = Callable[..., Any]

METHOD, FUNCTIONAL = "torch.Tensor.", "torch.nn.functional."
# Their results depend on the memory or the random state of one library, and not on values.
_NO_COUNTERPARTS = (
    "as_strided cuda default_generator from_dlpack from_numpy frombuffer get_rng_state "
    "initial_seed is_contiguous manual_seed numpy pin_memory seed set_rng_state"
)
_OPERATORS = (
    "abs add and_ eq floordiv ge getitem gt iadd iand ifloordiv imod imul invert ior ipow isub "
    "itruediv ixor le lt matmul mod mul ne neg or_ pos pow setitem sub truediv xor"
)
_WRITING_OPERATORS = "iadd iand ifloordiv imod imul ior ipow isub itruediv ixor setitem"
_MORE_METHODS = "__getitem__ __setitem__ __reversed__ dim nelement numel size"
_PROPERTIES = "T data dtype imag mT ndim real shape"
# PyTorch has these in both namespaces, with the same arguments.
_SHARED = (
    "adaptive_avg_pool1d avg_pool1d conv1d conv2d conv3d conv_transpose1d conv_transpose2d "
    "conv_transpose3d cosine_similarity max_pool1d max_pool2d max_pool3d pixel_shuffle "
    "pixel_unshuffle prelu rms_norm selu"
)
_ALIASES = {
    "aten.mT": f"{METHOD}mT",
    "aten.numpy_T": f"{METHOD}T",
    "torch.absolute": "torch.abs",
    "torch.negative": "torch.neg",
    "torch.vdot": "torch.dot",
    "torch.arccos": "torch.acos",
    "torch.arcsin": "torch.asin",
    "torch.arctan": "torch.atan",
    "torch.special.erf": "torch.erf",
    "torch.special.expit": "torch.sigmoid",
    "torch.special.sinc": "torch.sinc",
    "torch.split_with_sizes": "torch.split",
    "torch.unsafe_chunk": "torch.chunk",
    "torch._C._autograd._get_data_attr": "torch.detach",
    f"{METHOD}__rdiv__": f"{METHOD}__rtruediv__",
    f"{METHOD}split_with_sizes": "torch.split",
    f"{METHOD}unsafe_chunk": "torch.chunk",
}


def _method(name: str) -> Function:
    """It is looked up on each call, since a complex tensor has methods of its own."""
    return lambda input, /, *args, **kwargs: getattr(input, name)(*args, **kwargs)


@functools.cache
def table() -> Mapping[str, Function]:
    left_out = set(_NO_COUNTERPARTS.split())
    functions = {n: f for n, f in vars(_ops).items() if isinstance(f, types.FunctionType)}
    methods = [name for name in vars(Methods) if callable(getattr(Tensor, name))]
    ops: dict[str, Function] = {
        **{f"torch.{name}": f for name, f in functions.items() if name not in left_out},
        **{f"torch.{name}": getattr(F, name) for name in _SHARED.split()},
        **{FUNCTIONAL + name: getattr(F, name) for name in F.__all__},
        **{f"torch.linalg.{name}": getattr(linalg, name) for name in linalg.__all__},
        **{f"torch.fft.{name}": getattr(fft, name) for name in fft.__all__},
        **{METHOD + n: _method(n) for n in methods + _MORE_METHODS.split() if n not in left_out},
        **{METHOD + name: operator.attrgetter(name) for name in _PROPERTIES.split()},
        **{f"operator.{name}": getattr(operator, name) for name in _OPERATORS.split()},
        **adapters.ADAPTERS,
    }
    return ops | {alias: ops[name] for alias, name in _ALIASES.items()}


def written(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The op's first argument if it changes its values, or else None."""
    if not _writes(name, args, kwargs):
        return None
    return args[0] if args else kwargs.get("input")


def _writes(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    short = name.rpartition(".")[2]
    if name.startswith("operator.") or short.startswith("__"):
        return short.strip("_") in _WRITING_OPERATORS.split()
    if short.endswith("_") or kwargs.get("inplace"):
        return True
    code = getattr(table().get(name), "__code__", None)
    parameters = code.co_varnames[: code.co_argcount] if code else ()
    return bool(dict(zip(parameters, args, strict=False)).get("inplace"))
