"""Moving a module to another dtype or device."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

from faltung import _native
from faltung._core.memory import ViewLayout
from faltung._core.tensor import Tensor
from faltung._ops.convert import parse_to
from faltung.nn._module.tree import Tree

Convert = Callable[[Tensor], Tensor]


class Conversion(Tree):
    """`to` and its short forms."""

    # A layer that made its buffers itself converts them in place, so that clones which share them
    # follow. Other buffers may be the caller's tensors, and are replaced instead.
    _owns_buffers: ClassVar[bool] = False

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Converts parameters, gradients and buffers in place, and returns the module.

        The arguments are those of `Tensor.to`. Only floating-point tensors change their dtype.
        Parameters remain the same objects, and tensors that shared memory still do.
        """
        kwargs.pop("memory_format", None)  # the library picks the strides
        device, dtype = parse_to(*args, **kwargs)
        if dtype is not None and not dtype.is_floating_point:
            raise TypeError(f"Module.to: expected a floating-point dtype, but got {dtype}")

        def convert(tensor: Tensor) -> Tensor:
            new_dtype = dtype if dtype and tensor.dtype.is_floating_point else tensor.dtype
            return _native.to(tensor, new_dtype, device or tensor.device)

        return self._apply(convert)

    def cpu(self) -> Self:
        """Moves the module to the CPU."""
        return self.to("cpu")

    def cuda(self, device: int | str | _native.device | None = None) -> Self:
        """Moves the module to a GPU."""
        return self.to(_native.device("cuda" if device is None else device))

    def float(self) -> Self:
        """Converts floating-point tensors to float32."""
        return self.to(_native.float32)

    def double(self) -> Self:
        """Converts floating-point tensors to float64."""
        return self.to(_native.float64)

    def bfloat16(self) -> Self:
        """Converts floating-point tensors to bfloat16. To train, prefer `autocast`."""
        return self.to(_native.bfloat16)

    def half(self) -> Self:
        """Converts floating-point tensors to float16, which saves memory but no time."""
        return self.to(_native.float16)

    def type(self, dst_type: Any) -> Self:
        """Converts floating-point tensors to a dtype, or to a class such as `DoubleTensor`."""
        if isinstance(dst_type, _native.dtype):
            return self.to(dst_type)
        return self.to(_native.empty((0,), _native.float32, None).type(dst_type))

    def _apply(self, fn: Convert) -> Self:
        """Replaces the values of every tensor by `fn` of them. If `fn` fails, nothing changes."""
        parameters = [(p, p._grad, p._grad_pinned) for p in self.parameters()]
        grads = [grad for _, grad, _ in parameters if grad is not None]
        buffers = [(m, *item) for m in self.modules() for item in m._present("_buffer_names")]
        tensors = [*(p for p, _, _ in parameters), *grads, *(buffer for _, _, buffer in buffers)]
        converted = _convert_together(tensors, fn)

        for parameter, grad, pinned in parameters:
            if id(parameter) not in converted:
                continue
            parameter._pin_grad(None)
            parameter._set_data(converted[id(parameter)])
            if grad is not None and pinned:
                parameter._pin_grad(converted[id(grad)])
            elif grad is not None:
                parameter._grad = converted[id(grad)]
        for module, name, buffer in buffers:
            if id(buffer) not in converted:
                continue
            if module._owns_buffers:
                buffer._set_data(converted[id(buffer)])
            else:
                module._buffers[name] = converted[id(buffer)]
        return self


def _convert_together(tensors: Iterable[Tensor], fn: Convert) -> dict[int, Tensor]:
    """By `id`, the new values of those tensors that `fn` changes. Shared memory stays shared."""
    groups: defaultdict[object, dict[int, Tensor]] = defaultdict(dict)
    for tensor in tensors:
        storage = tensor._storage_id if tensor.numel() else ("empty", id(tensor))
        groups[storage][id(tensor)] = tensor

    converted = {}
    for group in groups.values():
        views = [_native.detach(tensor) for tensor in group.values()]
        start = min(view.storage_offset() for view in views)
        old = views[0]
        if len(views) > 1:
            end = max(ViewLayout.of(view).end for view in views)
            old = _native.as_strided(old, (end - start,), (1,), start)
        new = fn(old)
        if new._is(old):
            continue
        for key, view in zip(group, views, strict=True):
            offset = new.storage_offset() + view.storage_offset() - start
            shared = len(views) > 1
            converted[key] = (
                _native.as_strided(new, view._shape, view._strides, offset) if shared else new
            )
    return converted
