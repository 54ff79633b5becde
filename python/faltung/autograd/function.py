"""Ops whose forward and backward passes are written in Python."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from faltung import _native
from faltung._core.grad_mode import is_grad_enabled, no_grad
from faltung._core.tensor import Tensor
from faltung._ops import zeros

__all__ = ["Function", "FunctionCtx", "once_differentiable"]


class FunctionCtx:
    """What `Function.forward` leaves for `backward`. It takes any further attributes.

    `Function.apply` makes one, with the `name` of the function for its error messages.
    `needs_input_grad` has a flag for each argument of `forward`.
    """

    def __init__(self, name: str, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self._name = name
        self._saved: tuple[Tensor | None, ...] = ()
        self._versions: list[int | None] = []
        self._dirty: tuple[Tensor, ...] = ()
        self._constant: tuple[Tensor, ...] = ()
        self._materialize = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keeps tensors for `saved_tensors`, which checks that they have not changed since."""
        if not all(tensor is None or isinstance(tensor, Tensor) for tensor in tensors):
            raise TypeError("save_for_backward: takes tensors; keep other values as attributes")
        self._saved = tensors
        self._note_versions()

    def _note_versions(self) -> None:
        self._versions = [None if tensor is None else tensor._version for tensor in self._saved]

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        """What `save_for_backward` was given."""
        for tensor, version in zip(self._saved, self._versions, strict=True):
            if tensor is not None and tensor._version != version:
                raise RuntimeError(
                    f"{self._name}: a tensor of shape {tensor._shape} that was saved for the "
                    "backward pass has since been changed in place"
                )
        return self._saved

    def mark_dirty(self, *tensors: Tensor) -> None:
        """Declares the inputs that `forward` changed in place. It must return them."""
        self._dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        """Declares the outputs that have no gradient."""
        self._constant = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """With False, `backward` gets None instead of zeros for an output that was not used."""
        self._materialize = value


class Function:
    """An op with a gradient of your own. Subclass it, and call `apply`.

    The static method `forward(ctx, *args)` computes the result without recording anything.
    `backward(ctx, *grads)` gets a gradient for each output, and returns one for each argument, or
    None. If it is written in differentiable ops, gradients of gradients work too.

    Examples:
        >>> class RoundStraightThrough(ft.autograd.Function):
        ...     @staticmethod
        ...     def forward(ctx, x):
        ...         return x.round()
        ...
        ...     @staticmethod
        ...     def backward(ctx, grad):
        ...         return grad
        >>> x = ft.tensor(0.7, requires_grad=True)
        >>> RoundStraightThrough.apply(x).backward()
        >>> x.grad
        tensor(1.)
    """

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        """Computes the outputs from `args` and `kwargs`.

        Its first argument is the `ctx`, unless `setup_context` is defined.
        """
        raise NotImplementedError("a Function must define the static method `forward`")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> Any:
        """May be defined to fill `ctx` from the `inputs` and the `output`, after `forward`."""

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        """Computes the inputs' gradients from `grad_outputs`, and from what `ctx` has kept."""
        raise NotImplementedError("a Function must define the static method `backward`")

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        """Runs `forward` on `args` and `kwargs`, and records `backward` as its gradient."""
        separate = cls.setup_context is not Function.setup_context
        if separate or kwargs:
            hidden = () if separate else (None,)
            bound = inspect.signature(cls.forward).bind(*hidden, *args, **kwargs)
            if separate:
                bound.apply_defaults()
            args, kwargs = bound.args[len(hidden) :], bound.kwargs
        needed = tuple(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
        ctx = FunctionCtx(cls.__name__, needed)
        with no_grad():
            if separate:
                result = cls.forward(*args, **kwargs)
                cls.setup_context(ctx, args, result)
            else:
                result = cls.forward(ctx, *args, **kwargs)
        if not (is_grad_enabled() and any(needed)):
            return result
        outputs = _record(cls, ctx, args, result if isinstance(result, tuple) else (result,))
        return outputs if isinstance(result, tuple) else outputs[0]


def _position(tensor: object, among: tuple[Any, ...] | list[Tensor]) -> int | None:
    return next((i for i, other in enumerate(among) if other is tensor), None)


def _versions(inputs: list[Tensor]) -> list[int]:
    return [tensor._version for tensor in inputs if tensor.requires_grad]


def _record(
    function: type[Function], ctx: FunctionCtx, args: tuple[Any, ...], outputs: tuple[Any, ...]
) -> tuple[Any, ...]:
    """`outputs`, with the differentiable ones replaced by tensors that have a history."""
    if any(_position(tensor, outputs) is None for tensor in ctx._dirty):
        raise RuntimeError(f"{ctx._name}: forward must return the tensors that it marks dirty")
    rule = _Rule(function, ctx, args, outputs)
    inputs = [args[i] for i in rule.input_slots]
    dirty = [_position(outputs[i], ctx._dirty) is not None for i in rule.output_slots]
    values = [outputs[i].detach() for i in rule.output_slots]
    recorded = _native.record_function(ctx._name, inputs, values, rule)

    results = [x.detach() if isinstance(x, Tensor) and x.requires_grad else x for x in outputs]
    for slot, tensor, is_dirty in zip(rule.output_slots, recorded, dirty, strict=True):
        results[slot] = outputs[slot].copy_(tensor) if is_dirty else tensor
    rule.release(ctx, args, outputs)
    return tuple(results)


class _Rule:
    """Calls `backward` for the core. It never holds the recorded outputs, which hold it."""

    def __init__(
        self,
        function: type[Function],
        ctx: FunctionCtx,
        args: tuple[Any, ...],
        outputs: tuple[Any, ...],
    ) -> None:
        self.backward, self.ctx, self.arity = function.backward, ctx, len(args)
        # Those without a gradient too: the core copies an output that lies in any input's memory.
        self.input_slots = [i for i, arg in enumerate(args) if isinstance(arg, Tensor)]
        self.output_slots = [
            i
            for i, x in enumerate(outputs)
            if isinstance(x, Tensor)
            and x.is_floating_point()
            and _position(x, ctx._constant) is None
        ]
        self.output_kinds = [
            (x._shape, x.dtype, x.device) if isinstance(x, Tensor) else None for x in outputs
        ]
        # For each saved tensor that is an output, which one. A second derivative needs those with
        # their history, which is made anew from the inputs.
        self.saved_outputs: dict[int, int] = {}
        self.inputs: list[Tensor] = []
        self.input_versions: list[int] = []

    def release(self, ctx: FunctionCtx, args: tuple[Any, ...], outputs: tuple[Any, ...]) -> None:
        """Leaves in `ctx` only what cannot lead back to this rule."""
        differentiable = [outputs[i] for i in self.output_slots]
        saved = list(ctx._saved)
        for place, tensor in enumerate(saved):
            output = _position(tensor, differentiable)
            is_clean_input = (
                _position(tensor, args) is not None and _position(tensor, ctx._dirty) is None
            )
            if output is not None and not is_clean_input:
                self.saved_outputs[place] = output
                saved[place] = differentiable[output].detach()
        if self.saved_outputs and not ctx._dirty:
            self.inputs = [args[i] for i in self.input_slots]
            self.input_versions = _versions(self.inputs)
        ctx._saved, ctx._dirty, ctx._constant = tuple(saved), (), ()
        ctx._note_versions()

    def __call__(self, grads: list[Tensor | None], needed: list[bool]) -> list[Tensor | None]:
        ctx, plain = self.ctx, self.ctx._saved
        if self.saved_outputs and is_grad_enabled():
            ctx._saved = self._saved_with_history()
        try:
            result = self.backward(ctx, *self._all_grads(grads))
        finally:
            ctx._saved = plain
        results = result if isinstance(result, tuple) else (result,)
        if len(results) < self.arity or any(x is not None for x in results[self.arity :]):
            raise RuntimeError(
                f"{ctx._name}: backward returned {len(results)} gradients, "
                f"but forward took {self.arity} arguments"
            )
        return [results[i] if ctx.needs_input_grad[i] else None for i in self.input_slots]

    def _all_grads(self, grads: list[Tensor | None]) -> list[Tensor | None]:
        given = dict(zip(self.output_slots, grads, strict=True))
        result = [given.get(slot) for slot in range(len(self.output_kinds))]
        for slot, kind in enumerate(self.output_kinds):
            if result[slot] is None and kind is not None and self.ctx._materialize:
                result[slot] = zeros(kind[0], dtype=kind[1], device=kind[2])
        return result

    def _saved_with_history(self) -> tuple[Tensor | None, ...]:
        if not self.inputs or _versions(self.inputs) != self.input_versions:
            raise RuntimeError(
                f"{self.ctx._name}: create_graph needs the inputs, which were changed in place"
            )
        saved = list(self.ctx.saved_tensors)
        kinds = [self.output_kinds[slot] for slot in self.output_slots]
        values = [zeros(shape, dtype=dtype, device=on) for shape, dtype, on in filter(None, kinds)]
        for place, output in self.saved_outputs.items():
            values[output] = saved[place]
        recorded = _native.record_function(self.ctx._name, self.inputs, values, self)
        for place, output in self.saved_outputs.items():
            saved[place] = recorded[output]
        return tuple(saved)


def once_differentiable(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a `backward` that is not written in differentiable ops: `create_graph` is refused."""

    @functools.wraps(backward)
    def checked(ctx: FunctionCtx, *grads: Any) -> Any:
        if is_grad_enabled():
            raise RuntimeError(f"{ctx._name} is once_differentiable, so create_graph cannot work")
        return backward(ctx, *grads)

    return checked
