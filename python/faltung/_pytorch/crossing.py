"""A computation of faltung as one node of PyTorch's autograd."""

import ctypes
import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch

from faltung import _native
from faltung._core.precision import autocast_as
from faltung._core.runtime import queueing
from faltung._core.tensor import Tensor
from faltung._pytorch.vocabulary import DTYPES, shared

# Makes PyTorch's tensor for a result of this shape, with the strides that it must have.
Allocator: TypeAlias = Callable[[tuple[int, ...]], torch.Tensor]
Computation: TypeAlias = Callable[[list[Tensor]], list[tuple[Tensor, Allocator]]]

# Without OpenMP, as on Windows, the address is 0 and faltung's own threads do the work.
_PARALLEL = (
    ctypes.cast(getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0), ctypes.c_void_p).value
    or 0
)


def cross(compute: Computation, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """Runs `compute` on the memory of `inputs`, in PyTorch's present modes."""
    is_autocast = torch.is_autocast_enabled("cpu")
    dtype = DTYPES.get(torch.get_autocast_dtype("cpu")) if is_autocast else None
    with _seeded_by_pytorch(), autocast_as((dtype, None)):
        return _Crossing.apply(compute, torch.is_grad_enabled(), {}, *inputs)  # type: ignore[no-any-return]


@contextmanager
def _seeded_by_pytorch() -> Iterator[None]:
    """PyTorch's generator decides faltung's random numbers, and moves on only if any are drawn."""
    generator, state = _native.default_generator, torch.get_rng_state().numpy()
    own = generator.state
    generator.state = int.from_bytes(hashlib.blake2b(state, digest_size=8).digest()), 0
    try:
        yield
    finally:
        if generator.state[1]:
            torch.rand((), device="cpu")
        generator.state = own


@contextmanager
def _as_guest(with_history: bool) -> Iterator[None]:
    _native.lend_threads(torch.get_num_threads(), _PARALLEL)
    before = _native.set_grad_enabled(with_history)
    try:
        yield
    finally:
        _native.set_grad_enabled(before)
        _native.lend_threads(0, 0)


def _copied(values: Tensor, target: torch.Tensor) -> torch.Tensor:
    _native.copy_(shared(target), _native.detach(values))
    return target


class _Alias(torch.autograd.Function):  # type: ignore[misc]
    """Unlike a view, its result does not refer to the tensor."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> torch.Tensor | None:
        return grad


def from_pairs(pairs: torch.Tensor) -> torch.Tensor:
    """A complex result. As a view, it would refuse `detach_` and, after `no_grad`, some writes."""
    return _Alias.apply(torch.view_as_complex(pairs))


def _as_it_is(input: torch.Tensor) -> torch.Tensor:
    """Its memory, version and present history. After `input += output`, a tape that held the
    input itself would hold itself too, where no garbage collector can see.
    """
    if input.is_leaf:
        return input if input.requires_grad else input.detach()
    with torch.enable_grad():
        return _Alias.apply(input)


class _Tape:
    """What faltung recorded between the tensors that stand for PyTorch's inputs and outputs."""

    def __init__(
        self, inputs: Sequence[torch.Tensor], leaves: list[Tensor], outputs: list[Tensor]
    ) -> None:
        self.inputs, self.leaves = inputs, leaves
        self.outputs = [output if output.requires_grad else None for output in outputs]
        self._versions = list(map(_version, inputs))
        # A second derivative goes through it again, in a backward pass of its own.
        self.is_kept = False

    def notice_writes(self) -> None:
        """A write that changes nothing stands for PyTorch's, in case a gradient needs the input."""
        for tensor, leaf, version in zip(self.inputs, self.leaves, self._versions, strict=True):
            if _version(tensor) != version and leaf.numel():
                first = _native.detach(leaf)[(0,) * leaf.ndim]
                first.copy_(first.clone())

    def gradients(self, grads: Sequence[Tensor | None], keep: bool) -> list[Tensor | None]:
        pairs = [pair for pair in zip(self.outputs, grads, strict=True) if pair[1] is not None]
        roots = [output for output, _ in pairs if output is not None]
        if len(roots) < len(pairs):
            raise RuntimeError(_FREED)
        wanted, twice = [x for x in self.leaves if x.requires_grad], _native.is_grad_enabled()
        self.is_kept |= twice
        keep |= self.is_kept
        found = iter(_native.grad(roots, [grad for _, grad in pairs], wanted, keep, twice))
        if not keep:
            self.outputs = [
                output if grad is None else None
                for output, grad in zip(self.outputs, grads, strict=True)
            ]
        return [next(found) if leaf.requires_grad else None for leaf in self.leaves]


_FREED = (
    "Trying to backward through the graph a second time, after it was freed; "
    "give the first call retain_graph=True"
)


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class _Crossing(torch.autograd.Function):  # type: ignore[misc]
    """`known` has, by position, the inputs that already have a tensor to stand for them."""

    @staticmethod
    def forward(
        ctx: Any,
        compute: Computation,
        with_history: bool,
        known: dict[int, Tensor],
        *inputs: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        inputs = tuple(map(_as_it_is, inputs)) if with_history else inputs
        leaves = list(map(shared, inputs))
        if with_history:
            for position, is_needed in enumerate(ctx.needs_input_grad[3:]):
                if position in known:
                    leaves[position] = known[position]
                elif is_needed:
                    leaves[position].requires_grad = True
        with _as_guest(with_history):
            with queueing(shared=True):
                results = compute(leaves)
            # Always a copy, so that a write to it cannot reach what the gradients need.
            outputs = tuple(_copied(values, make(values._shape)) for values, make in results)
        ctx.set_materialize_grads(False)
        pairs = zip(outputs, results, strict=True)
        ctx.mark_non_differentiable(*(output for output, (x, _) in pairs if not x.requires_grad))
        if any(values.requires_grad for values, _ in results):
            ctx.tape = _Tape(inputs, leaves, [values for values, _ in results])
        return outputs

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if (tape := ctx.tape) is None:
            raise RuntimeError(_FREED)
        tape.notice_writes()
        grads = tuple(None if grad is None else _dense(grad) for grad in grads)
        with autocast_as((None, None)):
            found = (_with_history if torch.is_grad_enabled() else _plain)(tape, grads)
        if all(output is None for output in tape.outputs):
            ctx.tape = None
        return None, None, None, *found


def _dense(grad: torch.Tensor) -> torch.Tensor:
    """A gradient may be sparse, or zeros without memory, as that of `sgn` is."""
    return grad.clone() if grad._is_zerotensor() else grad.to_dense()


def _plain(tape: _Tape, grads: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
    seeds = [None if grad is None else shared(grad) for grad in grads]
    # PyTorch adopts a gradient as `.grad`, so no two may lie in the same memory.
    taken = {seed._storage_id for seed in seeds if seed is not None}

    def handed_over(grad: Tensor, input: torch.Tensor) -> torch.Tensor:
        is_own = grad._storage_id not in taken and grad._storage_len == input.numel()
        taken.add(grad._storage_id)
        if is_own and grad._strides == input.stride():
            return torch.from_dlpack(_native.to_dlpack(grad, False))
        return _copied(grad, torch.empty_like(input))

    with _as_guest(with_history=False):
        found = tape.gradients(seeds, torch._C._autograd._get_current_graph_task_keep_graph())
        pairs = zip(found, tape.inputs, strict=True)
        return [None if grad is None else handed_over(grad, input) for grad, input in pairs]


def _with_history(tape: _Tape, grads: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """The gradients are a computation too, of the inputs and of `grads`."""
    found: list[Tensor | None] = []

    def compute(leaves: list[Tensor]) -> list[tuple[Tensor, Allocator]]:
        seeds = iter(leaves[len(tape.leaves) :])
        found.extend(tape.gradients([None if x is None else next(seeds) for x in grads], True))
        return [
            (grad, lambda _, input=input: torch.empty_like(input))  # type: ignore[misc]
            for grad, input in zip(found, tape.inputs, strict=True)
            if grad is not None
        ]

    given = [grad for grad in grads if grad is not None]
    outputs = _Crossing.apply(compute, True, dict(enumerate(tape.leaves)), *tape.inputs, *given)
    if second := next((y.grad_fn for y in outputs if y.grad_fn is not None), None):
        second.tape.is_kept = True  # Its backward pass runs nodes of the first tape too.
    remaining = iter(outputs)
    return [None if grad is None else next(remaining) for grad in found]
