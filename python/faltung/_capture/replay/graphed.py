"""Decides for each call of a step whether to run, record or replay it."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from faltung import _native, _ops
from faltung._capture.nesting import Form, form_of, rebuild
from faltung._capture.replay.reach import Reach
from faltung._capture.replay.recording import Recording
from faltung._core import live, sizes
from faltung._core.tensor import Tensor
from faltung._core.types import get_default_dtype

# One may fail because the step sets something up.
_ATTEMPTS = 2
_VARIES = (
    "does other work on the GPU from one call to the next, as when it counts or draws random "
    "numbers in Python; keep what changes in a tensor on the GPU"
)


@dataclass
class _Variant:
    """The step, for one form of arguments and one situation of its tensors."""

    inputs: list[Tensor] = field(default_factory=list)
    recording: Recording | None = None
    is_built: bool = False
    failures: int = 0
    obstacle: str | None = None


class Graphed:
    """A step that is replayed, once two recordings of it agree.

    A `cautious` one replays only what provably has no state in Python, and otherwise just runs the
    step, where the other kind raises. It keeps the graphs of `capacity` variants.
    """

    def __init__(self, step: Callable[..., Any], capacity: int, cautious: bool) -> None:
        self.__wrapped__, self._capacity, self._cautious = step, capacity, cautious
        self._lock = threading.RLock()
        self._reach = Reach(step)
        self._tensors: list[Tensor] = []
        # The one that was used longest ago is first.
        self._variants: dict[tuple[Hashable, int], _Variant] = {}
        self.replays = 0
        # Why a cautious one has stopped trying.
        self.obstacle: str | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.obstacle or threading.get_ident() in live.listeners or sizes.is_recording():
            return self.__wrapped__(*args, **kwargs)
        tensors: list[Tensor] = []
        try:
            form = form_of((args, kwargs), tensors)
            _check_arguments(tensors)
        except (TypeError, ValueError) as error:
            if not self._cautious:
                raise
            self.obstacle = str(error)
        if self.obstacle:
            return self.__wrapped__(*args, **kwargs)
        with self._lock:
            return self._call(form, tensors)

    def _call(self, form: Form, tensors: list[Tensor]) -> Any:
        if not self._reach.is_unchanged():
            self._variants.clear()
        setting = form, _modes()
        situation, has_hooks = _native.cuda_situation(self._tensors)
        is_warm = any(known == setting for known, _ in self._variants)
        variant = self._variants.pop((setting, situation), None) or _Variant()
        self._variants[setting, situation] = variant
        if len(self._variants) > self._capacity:
            del self._variants[next(iter(self._variants))]
        if not is_warm:
            return self._warm_up(form, tensors)
        if variant.failures >= _ATTEMPTS:
            raise RuntimeError(
                f"cuda.graph: the step cannot be replayed, since it {variant.obstacle}"
            )
        if self._cautious and has_hooks:
            self._stop("has a hook on a tensor")
            return self._run(form, tensors)

        variant.inputs = variant.inputs or [_ops.empty_like(tensor) for tensor in tensors]
        for fixed, tensor in zip(variant.inputs, tensors, strict=True):
            _native.copy_(fixed, tensor)
        versions = [fixed._version for fixed in variant.inputs]
        if variant.recording and not variant.recording.is_current():
            variant.recording, variant.is_built = None, False
        if variant.recording and variant.is_built:
            variant.recording.replay()
            self.replays += 1
            result = variant.recording.result()
        else:
            result = self._record(variant, form)
        for fixed, tensor, version in zip(variant.inputs, tensors, versions, strict=True):
            if fixed._version != version:
                _native.copy_(tensor, fixed)
        return result

    def _run(self, form: Form, tensors: list[Tensor]) -> Any:
        args, kwargs = rebuild(form, [_native.detach(tensor) for tensor in tensors])
        return self.__wrapped__(*args, **kwargs)

    def _warm_up(self, form: Form, tensors: list[Tensor]) -> Any:
        """An ordinary run, in which the step sets up what it keeps."""
        result, outputs = self._run(form, tensors), list[Tensor]()
        self._look_again()
        self._tensors = self._reach.tensors
        if self._cautious and self._reach.unseen:
            self._stop(f"uses {self._reach.unseen}")
        try:
            form = form_of(result, outputs)
        except TypeError as error:
            if not self._cautious:
                raise
            self._stop(str(error))
            return result
        return rebuild(form, [_native.detach(output) for output in outputs])

    def _record(self, variant: _Variant, form: Form) -> Any:
        # The memory of the earlier one serves this one.
        earlier, variant.recording = variant.recording and variant.recording.digest, None
        recording = Recording(
            lambda: self._run(form, variant.inputs), self._tensors, not self._cautious
        )
        has_effects = self._look_again()
        # Only now has the old snapshot let go of what the step replaced.
        obstacle = recording.close()
        if has_effects and self._cautious:
            obstacle = "changes state in Python"
        if not obstacle:
            variant.recording = recording
            if earlier == recording.digest:
                obstacle = self._build(variant, recording)
            elif earlier:
                obstacle = _VARIES
        if obstacle and self._cautious:
            self._stop(obstacle)
        elif obstacle:
            variant.failures, variant.obstacle = variant.failures + 1, obstacle
        return recording.result()

    def _build(self, variant: _Variant, recording: Recording) -> str | None:
        try:
            recording.build()
        except MemoryError:  # The step has been taken, and its result must not be lost.
            variant.recording = None
            return "needs too much memory"
        variant.is_built, variant.failures = True, 0
        return None

    def _look_again(self) -> bool:
        """Whether what the step can reach has changed."""
        if self._reach.is_unchanged():
            return False
        self._reach = Reach(self.__wrapped__)
        return True

    def _stop(self, obstacle: str) -> None:
        self.obstacle = obstacle
        self._variants.clear()


def _check_arguments(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        if tensor.device.type != "cuda":
            raise ValueError(
                f"cuda.graph: got a tensor on {tensor.device}; move it to the GPU before the call"
            )
        if tensor.requires_grad:
            raise ValueError(
                "cuda.graph: got a tensor that requires a gradient, but none flows out of a step; "
                "detach it"
            )


def _modes() -> Hashable:
    """The settings that choose an op's kernels."""
    return (
        _native.is_grad_enabled(),
        _native.get_autocast(),
        _native.cuda_tf32(),
        _native.cuda_experimental(),
        get_default_dtype(),
    )
