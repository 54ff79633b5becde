"""The Rust core. Every function checks its arguments, releases the GIL and records its gradient."""

from collections.abc import Callable, Sequence
from typing import Literal, Self, TypeAlias, final

from typing_extensions import CapsuleType, disjoint_base

from faltung._tensor import Tensor

_Number: TypeAlias = bool | int | float
_Operand: TypeAlias = TensorBase | _Number
_Ints: TypeAlias = int | Sequence[int]
_Padding: TypeAlias = str | int | Sequence[int | Sequence[int]]
_Reduction: TypeAlias = str
_DType: TypeAlias = dtype
_Device: TypeAlias = device

__version__: str

# Types

@final
class dtype:
    @property
    def name(self) -> str: ...
    @property
    def itemsize(self) -> int: ...
    @property
    def is_floating_point(self) -> bool: ...

bool_: dtype
uint8: dtype
int64: dtype
float32: dtype
float64: dtype

def result_type(*operands: _Operand) -> dtype: ...

@final
class device:
    def __new__(cls, type: str | int | device, index: int | None = None) -> Self: ...
    @property
    def type(self) -> Literal["cpu", "cuda"]: ...
    @property
    def index(self) -> int | None: ...

@disjoint_base
class TensorBase:
    # The same tensor, gradient and history included, as an object of another class.
    def __new__(cls, tensor: TensorBase, /) -> Self: ...
    @property
    def dtype(self) -> _DType: ...
    @property
    def device(self) -> _Device: ...
    @property
    def ndim(self) -> int: ...
    @property
    def is_leaf(self) -> bool: ...
    requires_grad: bool
    def numel(self) -> int: ...
    def item(self) -> _Number: ...
    def data_ptr(self) -> int: ...
    def storage_offset(self) -> int: ...
    def retain_grad(self) -> None: ...
    @property
    def _shape(self) -> tuple[int, ...]: ...
    @property
    def _strides(self) -> tuple[int, ...]: ...
    # The name of the op that made it, if that was recorded.
    @property
    def _op_name(self) -> str | None: ...
    # Rises whenever faltung changes its values.
    @property
    def _version(self) -> int: ...
    # Equal for live tensors that view one storage.
    @property
    def _storage_id(self) -> int: ...
    # The elements in its storage, shown or not.
    @property
    def _storage_len(self) -> int: ...
    # Assigning to a pinned gradient copies into it, and assigning None zeroes it.
    _grad: Tensor | None
    @property
    def _grad_pinned(self) -> bool: ...
    # Makes `buffer` the gradient for good, or with None drops the gradient and the pin.
    def _pin_grad(self, buffer: TensorBase | None, /) -> None: ...
    # Points this tensor at the values of another, of any shape, dtype and device.
    def _set_data(self, data: TensorBase, /) -> None: ...
    def _is(self, other: TensorBase, /) -> bool: ...
    def _is_contiguous(self, channels_last: bool, /) -> bool: ...
    def _add_hook(self, hook: Callable[[Tensor], Tensor | None], /) -> HookHandle: ...

# Names the subclass that every function returns.
def set_tensor_class(cls: type[TensorBase], /) -> None: ...

# Runtime

def get_num_threads() -> int: ...
def set_num_threads(count: int, /) -> None: ...
def get_isa() -> str: ...
def set_isa(name: str, /) -> None: ...
def available_isas() -> list[str]: ...

# For this thread. Returns the previous name.
def set_conv_algorithm(name: str, /) -> str: ...

# Creation. A device of None is the CPU.

def empty(shape: Sequence[int], dtype: dtype, device: device | None, /) -> Tensor: ...
def empty_like(input: TensorBase, dtype: dtype, device: device, /) -> Tensor: ...
def full(shape: Sequence[int], value: _Number, dtype: dtype, device: device | None, /) -> Tensor: ...
def arange(
    start: _Number, end: _Number, step: _Number, dtype: dtype, device: device | None, /
) -> Tensor: ...

# Both share memory. Misaligned data and negative strides raise BufferError, other dtypes TypeError.
def from_dlpack(capsule: CapsuleType, /) -> Tensor: ...
def to_dlpack(input: TensorBase, versioned: bool, /) -> CapsuleType: ...

# Random numbers

@final
class Generator:
    def __new__(cls, seed: int, /) -> Self: ...
    # The seed, and the number of random ops since.
    state: tuple[int, int]

default_generator: Generator

def uniform_(out: TensorBase, low: float, high: float, generator: Generator | None, /) -> None: ...
def normal_(out: TensorBase, mean: float, std: float, generator: Generator | None, /) -> None: ...
def randint_(out: TensorBase, low: int, high: int, generator: Generator | None, /) -> None: ...
def randperm(count: int, device: device | None, generator: Generator | None, /) -> Tensor: ...

# Views. Dimensions, starts and indices may count from the end.

def detach(input: TensorBase, /) -> Tensor: ...
def view(input: TensorBase, shape: Sequence[int], /) -> Tensor: ...
def reshape(input: TensorBase, shape: Sequence[int], /) -> Tensor: ...
def flatten(input: TensorBase, start: int, end: int, /) -> Tensor: ...
def permute(input: TensorBase, dims: Sequence[int], /) -> Tensor: ...
def transpose(input: TensorBase, first: int, second: int, /) -> Tensor: ...
def expand(input: TensorBase, shape: Sequence[int], /) -> Tensor: ...
def unsqueeze(input: TensorBase, dim: int, /) -> Tensor: ...
def squeeze(input: TensorBase, dims: Sequence[int] | None, /) -> Tensor: ...
def narrow(input: TensorBase, dim: int, start: int, length: int, step: int, /) -> Tensor: ...
def select(input: TensorBase, dim: int, index: int, /) -> Tensor: ...
def split(input: TensorBase, sizes: Sequence[int], dim: int, /) -> list[Tensor]: ...
def unfold(input: TensorBase, dim: int, size: int, step: int, /) -> Tensor: ...

# The offset counts from the start of the storage.
def as_strided(
    input: TensorBase, shape: Sequence[int], strides: Sequence[int], offset: int, /
) -> Tensor: ...

# Copies. These two return `input` itself if it is already as asked.

def to(input: TensorBase, dtype: dtype, device: device, /) -> Tensor: ...
def contiguous(input: TensorBase, channels_last: bool, /) -> Tensor: ...
def clone(input: TensorBase, /) -> Tensor: ...
def cat(inputs: Sequence[TensorBase], dim: int, /) -> Tensor: ...

# `(before, after)` for each of the last dimensions, in their order; negative amounts crop.
def constant_pad(
    input: TensorBase, sides: Sequence[tuple[int, int]], value: _Number, /
) -> Tensor: ...

# Broadcasts and converts, across devices too. Differentiable, also when `out` is a view.
def copy_(out: TensorBase, source: _Operand, /) -> None: ...

# Elementwise: the rows of the table in rust/src/backend/pointwise.rs, by name. Operands broadcast
# and promote, any may be a number (NumPy's too), and all are differentiable. Others raise TypeError.

@final
class Pointwise:
    def __new__(cls, name: str, /) -> Self: ...
    def __call__(self, *operands: _Operand) -> Tensor: ...
    # In place: `out` is the first operand and gets the result.
    def update(self, out: TensorBase, /, *others: _Operand) -> None: ...

# Reductions. Dimensions of None, or none at all, mean all of them.

def sum(input: TensorBase, dims: _Ints | None, keepdim: bool, /) -> Tensor: ...
def mean(input: TensorBase, dims: _Ints | None, keepdim: bool, /) -> Tensor: ...
def prod(input: TensorBase, dims: _Ints | None, keepdim: bool, /) -> Tensor: ...
def amax(input: TensorBase, dims: _Ints | None, keepdim: bool, /) -> Tensor: ...
def amin(input: TensorBase, dims: _Ints | None, keepdim: bool, /) -> Tensor: ...
def any(input: TensorBase, dims: _Ints | None, keepdim: bool, /) -> Tensor: ...
def all(input: TensorBase, dims: _Ints | None, keepdim: bool, /) -> Tensor: ...
def l2_norm(input: TensorBase, dims: _Ints | None, keepdim: bool, /) -> Tensor: ...
def var(input: TensorBase, dims: _Ints | None, correction: float, keepdim: bool, /) -> Tensor: ...
def argmax(input: TensorBase, dim: int | None, keepdim: bool, /) -> Tensor: ...
def argmin(input: TensorBase, dim: int | None, keepdim: bool, /) -> Tensor: ...
def cumsum(input: TensorBase, dim: int, /) -> Tensor: ...
def argsort(input: TensorBase, dim: int, descending: bool, /) -> Tensor: ...

# Indexing by int64 tensors, out of place. A negative index is out of range.

def gather(input: TensorBase, dim: int, index: TensorBase, /) -> Tensor: ...
def index_select(input: TensorBase, dim: int, index: TensorBase, /) -> Tensor: ...
def scatter(
    input: TensorBase, dim: int, index: TensorBase, source: _Operand, accumulate: bool, /
) -> Tensor: ...

# In place. Without a gradient to record, it touches only the elements that it writes.
def scatter_(
    out: TensorBase, dim: int, index: TensorBase, source: _Operand, accumulate: bool, /
) -> None: ...

# The row-major positions of the elements that are not zero, as a 1-D tensor.
def flat_nonzero(input: TensorBase, /) -> Tensor: ...

# Layers. `rank` is the number of spatial dimensions, 1 or 2; inputs may lack the batch.

def matmul(a: TensorBase, b: TensorBase, /) -> Tensor: ...
def linear(input: TensorBase, weight: TensorBase, bias: TensorBase | None, /) -> Tensor: ...
def conv(
    rank: int,
    input: TensorBase,
    weight: TensorBase,
    bias: TensorBase | None,
    stride: _Ints,
    padding: _Padding,
    dilation: _Ints,
    groups: int,
    /,
) -> Tensor: ...
def conv_transpose(
    rank: int,
    input: TensorBase,
    weight: TensorBase,
    bias: TensorBase | None,
    stride: _Ints,
    padding: _Padding,
    output_padding: _Ints,
    dilation: _Ints,
    groups: int,
    /,
) -> Tensor: ...
def max_pool(
    rank: int,
    input: TensorBase,
    kernel: _Ints,
    stride: _Ints | None,
    padding: _Ints,
    dilation: _Ints,
    ceil_mode: bool,
    return_indices: bool,
    /,
) -> tuple[Tensor, Tensor | None]: ...
def avg_pool(
    rank: int,
    input: TensorBase,
    kernel: _Ints,
    stride: _Ints | None,
    padding: _Ints,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
    /,
) -> Tensor: ...
def adaptive_max_pool(rank: int, input: TensorBase, size: _Ints, /) -> tuple[Tensor, Tensor]: ...
def adaptive_avg_pool(rank: int, input: TensorBase, size: _Ints, /) -> Tensor: ...
def batch_norm(
    input: TensorBase,
    running_mean: TensorBase | None,
    running_var: TensorBase | None,
    weight: TensorBase | None,
    bias: TensorBase | None,
    training: bool,
    momentum: float,
    eps: float,
    /,
) -> Tensor: ...
def softmax(input: TensorBase, dim: int, /) -> Tensor: ...
def log_softmax(input: TensorBase, dim: int, /) -> Tensor: ...
def dropout(input: TensorBase, p: float, /) -> Tensor: ...

# Class indices against `(C)`, `(N, C)` or `(N, C, ...)`: scores if `logits`, else log-probabilities.
def class_loss(
    logits: bool,
    input: TensorBase,
    target: TensorBase,
    weight: TensorBase | None,
    ignore_index: int,
    reduction: _Reduction,
    label_smoothing: float,
    /,
) -> Tensor: ...

# Autograd

@final
class HookHandle:
    def remove(self) -> None: ...

def is_grad_enabled() -> bool: ...

# For this thread. Returns the previous mode.
def set_grad_enabled(enabled: bool, /) -> bool: ...

# Adds into `.grad`: that of `inputs`, or of every leaf if there are none.
def backward(
    outputs: Sequence[TensorBase],
    grads: Sequence[TensorBase | None],
    inputs: Sequence[TensorBase],
    retain_graph: bool,
    create_graph: bool,
    /,
) -> None: ...

# Touches no `.grad`. An input that the outputs do not depend on gets None.
def grad(
    outputs: Sequence[TensorBase],
    grads: Sequence[TensorBase | None],
    inputs: Sequence[TensorBase],
    retain_graph: bool,
    create_graph: bool,
    /,
) -> list[Tensor | None]: ...

# Returns `outputs` as the results of one op on `inputs`. `rule(grads, needed)` gets a gradient or
# None per output and a flag per input, and returns a gradient or None per input. It is dropped
# with the graph, and must not hold the returned tensors: the garbage collector cannot see that cycle.
def record_function(
    name: str,
    inputs: Sequence[TensorBase],
    outputs: Sequence[TensorBase],
    rule: Callable[[list[Tensor | None], list[bool]], Sequence[TensorBase | None]],
    /,
) -> list[Tensor]: ...

# Optimisers: one fused pass over all parameters. State of any layout is taken.

# Returns the velocities, with new ones where there were none and there is momentum.
def sgd_step(
    params: Sequence[TensorBase],
    grads: Sequence[TensorBase],
    velocities: Sequence[TensorBase | None],
    lr: float,
    momentum: float,
    dampening: float,
    weight_decay: float,
    nesterov: bool,
    maximize: bool,
    /,
) -> list[Tensor | None]: ...

# `steps` count from 1. `max_mean_squares` is None without amsgrad.
def adam_step(
    params: Sequence[TensorBase],
    grads: Sequence[TensorBase],
    means: Sequence[TensorBase],
    mean_squares: Sequence[TensorBase],
    max_mean_squares: Sequence[TensorBase] | None,
    steps: Sequence[int],
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    decoupled: bool,
    maximize: bool,
    /,
) -> None: ...
