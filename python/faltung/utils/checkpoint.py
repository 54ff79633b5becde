"""Saving memory in training, by computing parts of the forward pass again in the backward pass."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeAlias

from faltung import _native
from faltung._core.grad_mode import enable_grad, is_grad_enabled
from faltung._core.nests import map_tensors, tensors_in
from faltung._core.precision import autocast_as
from faltung._core.runtime import conv_algorithm
from faltung._core.tensor import Tensor
from faltung._ops import passes
from faltung.nn._arguments import checked_int, one_of, refuse

__all__ = ["checkpoint", "checkpoint_sequential"]

Context: TypeAlias = AbstractContextManager[Any]


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    context_fn: Callable[[], tuple[Context, Context]] | None = None,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    **kwargs: Any,
) -> Any:
    """`function(*args, **kwargs)`, of which only the arguments are kept for the backward pass.

    That pass calls `function` again: under the same autocast and, with `preserve_rng_state`, with
    the same random numbers. So a batch norm within it updates its running statistics twice.
    Arguments and results may be nested in tuples, lists and dicts. `context_fn` returns a context
    for the first call and one for the second.

    Whatever `use_reentrant`, `determinism_check` and `early_stop` say, parameters get their
    gradients, `autograd.grad` works, and the second call runs whole and must give results of the
    same shapes and dtypes. `create_graph` is refused. `debug` must be False.
    """
    one_of("checkpoint", "determinism_check", determinism_check, ("default", "none"))
    refuse("checkpoint", debug=debug)
    if not is_grad_enabled():
        return function(*args, **kwargs)
    first, second = context_fn() if context_fn else (nullcontext(), nullcontext())
    rule = _Recomputation(function, args, kwargs, second, preserve_rng_state)
    inputs = _distinct([args, kwargs])
    # It is recorded as ever. That shows which results need a gradient, and a tensor that leaves
    # by another way, such as a hook, has its history. The rest of that history is dropped.
    with first:
        result = function(*args, **kwargs)
    outputs = _computed(result, inputs)
    if not outputs:
        return result
    rule.expect(outputs)
    values = [y.detach() for y in outputs]
    recorded = _native.record_function("checkpoint", [*inputs, rule.anchor], values, rule)
    return _replaced(result, outputs, recorded)


def checkpoint_sequential(
    functions: Iterable[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = None,
    *,
    preserve_rng_state: bool = True,
) -> Any:
    """Runs `functions`, a `Sequential` or a list of layers, in `segments` parts.

    All parts but the last are checkpointed, and the last also takes the layers that are left over.
    The other arguments are those of `checkpoint`.
    """
    layers = list(functions)
    length = len(layers) // checked_int("checkpoint_sequential", "segments", segments, 1)
    if not length:
        raise ValueError(
            f"checkpoint_sequential: cannot split {len(layers)} layers into {segments} segments"
        )
    last = length * (segments - 1)
    for start in range(0, last, length):
        part = partial(_in_turn, layers[start : start + length])
        input = checkpoint(part, input, preserve_rng_state=preserve_rng_state)
    return _in_turn(layers[last:], input)


def _in_turn(layers: list[Callable[[Any], Any]], input: Any) -> Any:
    for layer in layers:
        input = layer(input)
    return input


def _distinct(value: Any) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors_in(value)}.values())


def _replaced(value: Any, old: list[Tensor], new: list[Tensor]) -> Any:
    replacements = dict(zip(map(id, old), new, strict=True))
    return map_tensors(lambda tensor: replacements.get(id(tensor), tensor), value)


def _computed(result: Any, inputs: list[Tensor]) -> list[Tensor]:
    """The results that have a history of their own."""
    given = set(map(id, inputs))
    return [y for y in _distinct(result) if not y.is_leaf and id(y) not in given]


def _kinds(tensors: list[Tensor]) -> list[tuple[tuple[int, ...], _native.dtype]]:
    return [(tensor._shape, tensor.dtype) for tensor in tensors]


@contextmanager
def _generator_at(state: tuple[int, int] | None) -> Iterator[None]:
    if state is None:
        yield
        return
    generator = _native.default_generator
    previous, generator.state = generator.state, state
    try:
        yield
    finally:
        generator.state = previous


class _Recomputation:
    """The gradient rule of a checkpoint. It is made before the first call, whose state it notes."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        context: Context,
        replays_draws: bool,
    ) -> None:
        self.function, self.context, self.anchor = function, context, passes.new_anchor()
        inputs = _distinct([args, kwargs])
        self.inputs = [x.detach() for x in inputs]
        self.wanted = [x.requires_grad for x in inputs]
        self.versions = [x._version for x in self.inputs]
        # Lists are copied, since callers go on to append to them, as DenseNet does.
        self.arguments = _replaced([args, kwargs], inputs, self.inputs)
        self.autocast = _native.get_autocast()
        self.algorithm = _native.set_conv_algorithm("auto")
        _native.set_conv_algorithm(self.algorithm)
        self.generator_state = _native.default_generator.state if replays_draws else None

    def expect(self, outputs: list[Tensor]) -> None:
        """Takes note of how the first call ended."""
        self._check_inputs()
        self.kinds = _kinds(outputs)
        # A step that sets the generator cannot be a CUDA graph, so only draws lead to that.
        if self.generator_state == _native.default_generator.state:
            self.generator_state = None

    def _check_inputs(self) -> None:
        for x, version in zip(self.inputs, self.versions, strict=True):
            if x._version != version:
                raise RuntimeError(
                    f"checkpoint: an argument of shape {x._shape} was changed in place, but the "
                    "backward pass needs it; pass a clone(), or use inplace=False"
                )

    def __call__(self, grads: list[Tensor | None], needed: list[bool]) -> list[Tensor | None]:
        if is_grad_enabled():
            raise NotImplementedError("checkpoint: create_graph is not supported")
        self._check_inputs()
        ends = [x.detach().requires_grad_(w) for x, w in zip(self.inputs, self.wanted, strict=True)]
        args, kwargs = _replaced(self.arguments, self.inputs, ends)
        with (
            enable_grad(),
            autocast_as(self.autocast),
            conv_algorithm(self.algorithm),
            _generator_at(self.generator_state),
            self.context,
        ):
            outputs = _computed(self.function(*args, **kwargs), ends)
        if _kinds(outputs) != self.kinds:
            raise RuntimeError(
                f"checkpoint: the results that need a gradient were {self.kinds}, "
                f"but are {_kinds(outputs)} when computed again"
            )
        roots = [y for y, grad in zip(outputs, grads, strict=True) if grad is not None]
        seeds = [grad for grad in grads if grad is not None]
        found = iter(passes.continued(roots, seeds, [x for x in ends if x.requires_grad]))
        return [*(next(found) if x.requires_grad else None for x in ends), None]
