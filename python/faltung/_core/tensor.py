"""The tensor class: its properties, and Python's protocols."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self, overload

from faltung import _native
from faltung._core import copying, printing
from faltung._core.methods import Methods
from faltung._core.types import CPU, DeviceLike, Layout, Size, get_default_dtype, strided
from faltung._ops import assemble, compare, convert, factories, gradients, interop, subscript, views


@dataclass(frozen=True, repr=False)
class GradFn:
    """Names the op that made a tensor. The graph itself is in the core, and cannot be walked."""

    op: str

    def name(self) -> str:
        return self.op.replace("_", " ").title().replace(" ", "") + "Backward0"

    def __repr__(self) -> str:
        return f"<{self.name()}>"


class Tensor(Methods):
    """An array of numbers on a device, which can record how it was computed for autograd.

    Make one with `tensor`, `from_numpy` or a factory such as `zeros`. The class itself takes `args`
    as older PyTorch scripts give them: `Tensor(2, 3)` is zeros of that shape, and `Tensor([1, 2])`
    has those values, both in the default dtype.
    """

    # The object that `grad` last returned, so that asking again gives the same one.
    _last_grad: weakref.ref[Tensor] | None = None
    _copies_grad: ClassVar[bool] = True

    def __new__(cls, *args: Any, device: DeviceLike | None = None) -> Self:
        return super().__new__(cls, factories.legacy_new(args, get_default_dtype(), device))

    # Shape and memory

    @property
    def shape(self) -> Size:
        """The size of each dimension."""
        return Size(self._shape)

    @overload
    def size(self, dim: None = None) -> Size: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> Size | int:
        """The shape, or the size of one dimension."""
        return Size(self._shape) if dim is None else _entry("size", self._shape, dim)

    @overload
    def stride(self, dim: None = None) -> tuple[int, ...]: ...
    @overload
    def stride(self, dim: int) -> int: ...
    def stride(self, dim: int | None = None) -> tuple[int, ...] | int:
        """How many elements apart in memory neighbours are, along each dimension or along one."""
        strides = self._disclose_strides()
        return strides if dim is None else _entry("stride", strides, dim)

    def dim(self) -> int:
        """The number of dimensions."""
        return self.ndim

    def element_size(self) -> int:
        """The bytes per element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes that the elements take up when they lie densely."""
        return self.numel() * self.dtype.itemsize

    @property
    def is_cuda(self) -> bool:
        """Whether the tensor is on a GPU."""
        return self.device != CPU

    @property
    def is_cpu(self) -> bool:
        """Whether the tensor is in the host's memory."""
        return self.device == CPU

    @property
    def is_meta(self) -> bool:
        """False: all tensors have values."""
        return False

    @property
    def is_quantized(self) -> bool:
        """False: there is no quantised dtype."""
        return False

    @property
    def layout(self) -> Layout:
        """`strided`: all tensors are dense."""
        return strided

    @property
    def is_sparse(self) -> bool:
        """False: all tensors are dense."""
        return False

    def is_complex(self) -> bool:
        """False: a complex tensor is of another class."""
        return False

    @property
    def real(self) -> Tensor:
        """The tensor itself."""
        return self

    @property
    def T(self) -> Tensor:
        """A view with the order of all dimensions reversed."""
        return _native.permute(self, tuple(reversed(range(self.ndim))))

    @property
    def mT(self) -> Tensor:
        """A view with the last two dimensions swapped."""
        return _native.transpose(self, -2, -1)

    ndimension = dim
    nelement = convert.numel

    # Autograd

    @property
    def grad(self) -> Tensor | None:
        """The gradient that `backward` has added up, or None."""
        grad = self._grad
        if grad is None:
            return None
        last = None if self._last_grad is None else self._last_grad()
        if last is not None and last._is(grad):
            return last
        self._last_grad = weakref.ref(grad)
        return grad

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        self._grad = grad
        if grad is not None:
            self._last_grad = weakref.ref(grad)

    @grad.deleter
    def grad(self) -> None:
        self._grad = None

    @property
    def data(self) -> Tensor:
        """The values without history, as from `detach`. Assigning points the tensor at others."""
        return _native.detach(self)

    @data.setter
    def data(self, data: Tensor) -> None:
        self._set_data(data)

    @property
    def grad_fn(self) -> GradFn | None:
        """The op that made this tensor, or None if no history was recorded."""
        op = self._op_name
        return None if op is None else GradFn(op)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Sets whether a gradient is wanted for this tensor, and returns it."""
        self.requires_grad = requires_grad
        return self

    def backward(
        self,
        gradient: Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: gradients.Tensors | None = None,
    ) -> None:
        """Adds this tensor's gradient into `.grad` of the tensors that it was computed from.

        Args:
            gradient: the gradient of the loss with respect to this tensor. A tensor of one element
                needs none.
            retain_graph: keeps the graph for another backward pass. It defaults to `create_graph`.
            create_graph: records the backward pass too, so that gradients can be differentiated.
            inputs: the tensors that get a gradient. By default all leaves that require one do.

        Examples:
            >>> x = ft.tensor([1.0, 2.0], requires_grad=True)
            >>> (x * x).sum().backward()
            >>> x.grad
            tensor([2., 4.])
        """
        gradients.backward(self, gradient, retain_graph, create_graph, inputs=inputs)

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> _native.HookHandle:
        """Calls `hook(grad)` whenever this tensor's gradient is computed; it may return another.

        The result's `remove()` ends that.
        """
        return self._add_hook(hook)

    # Python's protocols

    def __len__(self) -> int:
        if self.ndim == 0:
            raise TypeError("a tensor without dimensions has no length; use .item()")
        return self._shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        if self.ndim == 0:
            raise TypeError("cannot iterate over a tensor without dimensions; use .item()")
        return iter(views.unbind(self))

    def __reversed__(self) -> Tensor:
        return assemble.flip(self, 0)

    def __contains__(self, value: Any) -> bool:
        return bool(compare.eq(self, value).any())

    def __bool__(self) -> bool:
        if self.numel() != 1:
            raise ValueError(
                f"a tensor of shape {self._shape} is ambiguous as a condition; use any() or all()"
            )
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        if self.dtype.is_floating_point or self.numel() != 1:
            raise TypeError(
                f"only a tensor of one integer can be used as an index, but this is {self.dtype} "
                f"of shape {self._shape}"
            )
        return int(self.item())

    def __format__(self, spec: str) -> str:
        if self.ndim == 0 or (spec and self.numel() == 1):
            return format(self.item(), spec)
        return super().__format__(spec)

    def __pos__(self) -> Self:
        return self

    __repr__ = printing.describe
    __reduce__ = copying.reduce
    __copy__ = copying.shallow_copy
    __deepcopy__ = copying.deep_copy
    __getitem__ = subscript.getitem
    __setitem__ = subscript.setitem
    __array__ = interop.to_array
    __array_wrap__ = interop.wrap_array
    # Makes NumPy leave `array * tensor` to the tensor.
    __array_priority__ = 1000
    __dlpack__ = interop.to_dlpack
    __dlpack_device__ = interop.dlpack_device


def _entry(op: str, values: tuple[int, ...], dim: int) -> int:
    try:
        return values[dim]
    except IndexError:
        raise IndexError(
            f"{op}: dimension {dim} is out of range for a tensor of {len(values)} dimensions"
        ) from None


_native.set_tensor_class(Tensor)
