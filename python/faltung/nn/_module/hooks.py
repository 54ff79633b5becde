"""Calling a module, and the hooks that run around the call and its gradient."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Self

from faltung import _native
from faltung._core.tensor import Tensor
from faltung.nn._module.tree import Tree

Stage = Literal["forward_pre", "forward", "backward_pre", "backward"]
Gradients = tuple[Tensor | None, ...]


class Hook(NamedTuple):
    stage: Stage
    function: Callable[..., Any]
    with_kwargs: bool = False


class RemovableHandle:
    """Takes a hook off again, by `remove()` or at the end of a `with` block."""

    def __init__(self, hooks: dict[object, Hook], key: object) -> None:
        self._hooks = hooks
        self._key = key

    def remove(self) -> None:
        """Removes the hook, if it is still there."""
        self._hooks.pop(self._key, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


class Hooks(Tree):
    """`__call__` and the `register_*_hook` methods."""

    _hooks: dict[object, Hook]

    def __init__(self) -> None:
        super().__init__()
        vars(self)["_hooks"] = {}

    def _missing_forward(self, *args: Any, **kwargs: Any) -> Any:
        """Computes the output from `args` and `kwargs`. Every subclass defines its own."""
        raise NotImplementedError(f"{type(self).__name__} does not define forward()")

    # An attribute, so that type checkers let subclasses choose their arguments.
    forward: Callable[..., Any] = _missing_forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._hooks:
            return self._call_with_hooks(args, kwargs)
        return self.forward(*args, **kwargs)

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Calls `hook(module, args)` before `forward`. What it returns replaces the arguments.

        With `with_kwargs` it is `hook(module, args, kwargs)`, and returns both or None. With
        `prepend` it runs before the hooks that are there already.
        """
        return self._add_hook(Hook("forward_pre", hook, with_kwargs), prepend)

    def register_forward_hook(
        self,
        hook: Callable[..., Any],
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> RemovableHandle:
        """Calls `hook(module, args, output)` after `forward`. What it returns is the new output.

        With `with_kwargs` it is `hook(module, args, kwargs, output)`. With `prepend` it runs before
        the hooks that are there already. `always_call` is not supported.
        """
        if always_call:
            raise NotImplementedError("register_forward_hook: always_call is not supported")
        return self._add_hook(Hook("forward", hook, with_kwargs), prepend)

    def register_full_backward_pre_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> RemovableHandle:
        """Calls `hook(module, grad_output)` in backward. What it returns replaces that tuple.

        With `prepend` it runs before the hooks that are there already.
        """
        return self._add_hook(Hook("backward_pre", hook), prepend)

    def register_full_backward_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> RemovableHandle:
        """Calls `hook(module, grad_input, grad_output)` in backward.

        Both are tuples, with an entry per positional argument or output. What the hook returns
        replaces `grad_input`. With `prepend` it runs before the hooks that are there already.
        """
        return self._add_hook(Hook("backward", hook), prepend)

    register_backward_hook = register_full_backward_hook

    def _add_hook(self, hook: Hook, prepend: bool) -> RemovableHandle:
        key = object()
        later = dict(self._hooks) if prepend else {}
        self._hooks[key] = hook
        for other in later:
            self._hooks[other] = self._hooks.pop(other)
        return RemovableHandle(self._hooks, key)

    def _hooks_at(self, stage: Stage) -> list[Hook]:
        return [hook for hook in self._hooks.values() if hook.stage == stage]

    def _call_with_hooks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for hook in self._hooks_at("forward_pre"):
            if hook.with_kwargs:
                args, kwargs = hook.function(self, args, kwargs) or (args, kwargs)
            elif (result := hook.function(self, args)) is not None:
                args = result if isinstance(result, tuple) else (result,)

        watch = None
        if self._hooks_at("backward") or self._hooks_at("backward_pre"):
            watch = _GradientWatch(self)
            args = watch.inputs(args)

        output = self.forward(*args, **kwargs)
        for hook in self._hooks_at("forward"):
            given = (args, kwargs) if hook.with_kwargs else (args,)
            if (result := hook.function(self, *given, output)) is not None:
                output = result
        return watch.outputs(output) if watch else output


class _GradientWatch:
    """Runs the backward hooks of one call, from identity ops on its inputs and outputs."""

    def __init__(self, module: Hooks) -> None:
        # Weak, since a module may keep its output, and the collector cannot see into the graph.
        self._module = weakref.ref(module)
        self._grad_output: Gradients = ()
        self._input_count = 0
        self._inputs_need_grad = False

    def inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        self._input_count = len(args)
        self._inputs_need_grad = bool(_differentiable(args))
        return _intercept(args, self._at_inputs)

    def outputs(self, output: Any) -> Any:
        if not isinstance(output, tuple):
            return _intercept((output,), self._at_outputs)[0]
        return getattr(output, "_make", tuple)(_intercept(output, self._at_outputs))

    def _at_outputs(self, grads: Gradients) -> Gradients:
        grads = self._grad_output = self._run("backward_pre", grads)
        if not self._inputs_need_grad:
            self._at_inputs((None,) * self._input_count)
        return grads

    def _at_inputs(self, grads: Gradients) -> Gradients:
        grad_output, self._grad_output = self._grad_output, ()
        return self._run("backward", grads, grad_output)

    def _run(self, stage: Stage, grads: Gradients, *more: Gradients) -> Gradients:
        module = self._module()
        for hook in module._hooks_at(stage) if module is not None else ():
            if (result := hook.function(module, grads, *more)) is not None:
                if len(result) != len(grads):
                    raise RuntimeError(
                        f"a backward hook returned {len(result)} gradients, "
                        f"but {len(grads)} are needed"
                    )
                grads = tuple(result)
        return grads


def _differentiable(values: Sequence[Any]) -> list[int]:
    if not _native.is_grad_enabled():
        return []
    return [
        i for i, value in enumerate(values) if isinstance(value, Tensor) and value.requires_grad
    ]


def _intercept(
    values: tuple[Any, ...], on_gradients: Callable[[Gradients], Gradients]
) -> tuple[Any, ...]:
    """The same values, whose gradients pass through `on_gradients` together."""
    places, count = _differentiable(values), len(values)
    if not places:
        return values

    def rule(grads: list[Tensor | None], _needed: list[bool]) -> list[Tensor | None]:
        by_place = dict(zip(places, grads, strict=True))
        results = on_gradients(tuple(by_place.get(place) for place in range(count)))
        return [results[place] for place in places]

    tensors = [values[place] for place in places]
    aliases = [_native.detach(tensor) for tensor in tensors]
    watched = _native.record_function("backward_hook", tensors, aliases, rule)
    replaced = dict(zip(places, watched, strict=True))
    return tuple(replaced.get(place, value) for place, value in enumerate(values))
