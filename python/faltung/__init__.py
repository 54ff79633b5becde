"""Train and run 1-D, 2-D and 3-D convolutional networks, with PyTorch's API.

The examples in this reference assume `import faltung as ft`, `from faltung import nn`,
`import faltung.nn.functional as F` and `from faltung.data import transforms`. In a shape, `N` is
the batch, `C` the channels, `L` a length, and `D`, `H` and `W` are depth, height and width.

Most functions of a tensor are also its methods, so `ft.sum(x)` is `x.sum()`. A name that ends in
an underscore changes its tensor in place. These arguments mean the same wherever they appear:

- `other`: the second operand. In elementwise functions it broadcasts against the first.
- `dim`: a dimension, counted from 0, or from the end if it is negative. Reductions such as `sum`
  also take several, or None for all.
- `keepdim`: whether a reduced dimension stays in the result, with size 1.
- `dtype`: the dtype of the result, or of a layer's parameters.
- `device`: where the result or a layer's parameters are kept, such as `"cpu"` or `"cuda:1"`.
- `requires_grad`: whether autograd computes a gradient for the tensor.
- `generator`: the `Generator` that random numbers are drawn from, in place of the default one.
- `inplace`: whether the result is written into the input.
- `memory_format`: the order of the elements in memory. faltung picks a fast one by itself.
- `layout`: must be `strided`, since all tensors are dense.
- `non_blocking`: has no effect.
"""

import importlib as _importlib
import sys as _sys
import typing as _typing
from math import e as e
from math import inf as inf
from math import nan as nan
from math import pi as pi

from faltung import amp as amp
from faltung import autograd as autograd
from faltung import cuda as cuda
from faltung._core import moved as _moved
from faltung._core import runtime as _runtime
from faltung._core import types as _types
from faltung._core.autocast import autocast as autocast
from faltung._core.autocast import get_autocast_dtype as get_autocast_dtype
from faltung._core.autocast import is_autocast_enabled as is_autocast_enabled
from faltung._core.grad_mode import enable_grad as enable_grad
from faltung._core.grad_mode import inference_mode as inference_mode
from faltung._core.grad_mode import is_grad_enabled as is_grad_enabled
from faltung._core.grad_mode import no_grad as no_grad
from faltung._core.grad_mode import set_grad_enabled as set_grad_enabled
from faltung._core.printing import set_printoptions as set_printoptions
from faltung._core.profile import profile as profile
from faltung._core.runtime import conv_algorithm as conv_algorithm
from faltung._core.runtime import get_num_threads as get_num_threads
from faltung._core.runtime import set_num_threads as set_num_threads
from faltung._core.runtime import use_deterministic_algorithms as use_deterministic_algorithms
from faltung._core.tensor import Tensor as Tensor
from faltung._core.typed_tensors import *
from faltung._core.types import Size as Size
from faltung._core.types import bfloat16 as bfloat16
from faltung._core.types import channels_last as channels_last
from faltung._core.types import channels_last_3d as channels_last_3d
from faltung._core.types import complex64 as complex64
from faltung._core.types import complex128 as complex128
from faltung._core.types import contiguous_format as contiguous_format
from faltung._core.types import finfo as finfo
from faltung._core.types import float16 as float16
from faltung._core.types import float32 as float32
from faltung._core.types import float64 as float64
from faltung._core.types import get_default_dtype as get_default_dtype
from faltung._core.types import iinfo as iinfo
from faltung._core.types import int8 as int8
from faltung._core.types import int16 as int16
from faltung._core.types import int32 as int32
from faltung._core.types import int64 as int64
from faltung._core.types import preserve_format as preserve_format
from faltung._core.types import set_default_dtype as set_default_dtype
from faltung._core.types import strided as strided
from faltung._core.types import uint8 as uint8
from faltung._native import __version__ as __version__
from faltung._native import device as device
from faltung._native import dtype as dtype
from faltung._ops.arithmetic import *
from faltung._ops.assemble import *
from faltung._ops.compare import *
from faltung._ops.complex_parts import *
from faltung._ops.convert import *
from faltung._ops.distances import *
from faltung._ops.factories import *
from faltung._ops.interop import *
from faltung._ops.inverse_erf import *
from faltung._ops.ordering import *
from faltung._ops.picking import *
from faltung._ops.products import *
from faltung._ops.random import *
from faltung._ops.reduce import *
from faltung._ops.spectral import *
from faltung._ops.unary import *
from faltung._ops.views import *
from faltung.amp import GradScaler as GradScaler

if _typing.TYPE_CHECKING:
    from faltung import audio as audio
    from faltung import backends as backends
    from faltung import compiler as compiler
    from faltung import data as data
    from faltung import distributed as distributed
    from faltung import fft as fft
    from faltung import fx as fx
    from faltung import jit as jit
    from faltung import linalg as linalg
    from faltung import models as models
    from faltung import nn as nn
    from faltung import onnx as onnx
    from faltung import optim as optim
    from faltung import random as random
    from faltung import serialization as serialization
    from faltung import train as train
    from faltung import utils as utils
    from faltung._capture.compiled import compile as compile
    from faltung._capture.frozen import freeze as freeze
    from faltung._capture.streaming import stream as stream
    from faltung._pytorch import from_torch as from_torch
    from faltung.nn.functional import avg_pool1d as avg_pool1d
    from faltung.nn.functional import conv1d as conv1d
    from faltung.nn.functional import conv2d as conv2d
    from faltung.nn.functional import conv3d as conv3d
    from faltung.nn.functional import conv_transpose1d as conv_transpose1d
    from faltung.nn.functional import conv_transpose2d as conv_transpose2d
    from faltung.nn.functional import conv_transpose3d as conv_transpose3d
    from faltung.nn.functional import cosine_similarity as cosine_similarity
    from faltung.nn.functional import max_pool1d as max_pool1d
    from faltung.nn.functional import max_pool2d as max_pool2d
    from faltung.nn.functional import max_pool3d as max_pool3d
    from faltung.nn.functional import pixel_shuffle as pixel_shuffle
    from faltung.serialization import load as load
    from faltung.serialization import save as save
    from faltung.train import fit as fit
    from faltung.train import summary as summary

# Imported on first use, which keeps `import faltung` quick: modules, and names within modules.
_MODULES = (
    "audio backends compiler data distributed fft fx jit linalg models nn onnx optim random "
    "serialization train utils"
)
_NAMES = {
    "_capture.compiled": "compile",
    "_capture.frozen": "freeze",
    "_capture.streaming": "stream",
    "_pytorch": "from_torch",
    "nn.functional": "avg_pool1d conv1d conv2d conv3d conv_transpose1d conv_transpose2d "
    "conv_transpose3d cosine_similarity max_pool1d max_pool2d max_pool3d pixel_shuffle",
    "serialization": "load save",
    "train": "fit summary",
}
_LAZY = {name: f"faltung.{name}" for name in _MODULES.split()}
_LAZY |= {name: f"faltung.{module}" for module, names in _NAMES.items() for name in names.split()}

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'faltung' has no attribute {name!r}")
        module = _importlib.import_module(_LAZY[name])
        globals()[name] = module if _LAZY[name] == f"faltung.{name}" else getattr(module, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})


bool = _types.bool_
int = long = int64
short = int16
half = float16
float = float32
double = float64
cfloat = complex64
cdouble = complex128

_sys.meta_path.append(_moved.Finder())
_runtime.apply_environment()
