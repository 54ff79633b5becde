"""Decides for each call of a step whether to run, record or replay it."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from faltung import _native, _ops
from faltung._capture.replay.form import Form, form_of, rebuild
from faltung._capture.replay.recording import Recording
from faltung._capture.replay.watch import StateWatch
from faltung._core import live, sizes
from faltung._core.tensor import Tensor
from faltung._core.types import get_default_dtype

# How many variants keep their graphs.
_CAPACITY = 8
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
    is_confirmed: bool = False
    failures: int = 0
    obstacle: str | None = None


class Graphed:
    """A step that is replayed, once two recordings of it agree.

    Attributes:
        replays: how many calls were replays.
    """

    def __init__(self, step: Callable[..., Any]) -> None:
        self.__wrapped__ = step
        self._lock = threading.RLock()
        self._watch = StateWatch(step)
        self._tensors: list[Tensor] = []
        # The one that was used longest ago is first.
        self._variants: dict[tuple[Hashable, int], _Variant] = {}
        self.replays = 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() in live.listeners or sizes.is_recording():
            return self.__wrapped__(*args, **kwargs)
        tensors: list[Tensor] = []
        form = form_of((args, kwargs), tensors)
        _check_arguments(tensors)
        with self._lock:
            return self._call(form, tensors)

    def _call(self, form: Form, tensors: list[Tensor]) -> Any:
        if not self._watch.is_unchanged():
            self._variants.clear()
        setting = form, _modes()
        situation = _native.cuda_situation(self._tensors)
        is_warm = any(known == setting for known, _ in self._variants)
        variant = self._variants.pop((setting, situation), None) or _Variant()
        self._variants[setting, situation] = variant
        if len(self._variants) > _CAPACITY:
            del self._variants[next(iter(self._variants))]
        if not is_warm:
            return self._warm_up(form, tensors)
        if variant.failures >= _ATTEMPTS:
            raise RuntimeError(
                f"cuda.graph: the step cannot be replayed, since it {variant.obstacle}"
            )

        variant.inputs = variant.inputs or [_ops.empty_like(tensor) for tensor in tensors]
        for fixed, tensor in zip(variant.inputs, tensors, strict=True):
            _native.copy_(fixed, tensor)
        versions = [fixed._version for fixed in variant.inputs]
        if variant.recording and not variant.recording.is_current():
            variant.recording, variant.is_confirmed = None, False
        if variant.recording and variant.is_confirmed:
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
        self._tensors = self._watch.tensors
        form = form_of(result, outputs)
        return rebuild(form, [_native.clone(_native.detach(output)) for output in outputs])

    def _record(self, variant: _Variant, form: Form) -> Any:
        # The memory of the earlier one serves this one.
        earlier, variant.recording = variant.recording and variant.recording.outline, None
        recording = Recording(lambda: self._run(form, variant.inputs), self._tensors)
        self._look_again()
        # Only now has the old snapshot let go of what the step replaced.
        obstacle = recording.close()
        if not obstacle:
            variant.recording = recording
            if earlier and earlier.matches(recording.outline):
                variant.is_confirmed, variant.failures = True, 0
            elif earlier:
                obstacle = _VARIES
        if obstacle:
            variant.failures, variant.obstacle = variant.failures + 1, obstacle
        return recording.result()

    def _look_again(self) -> None:
        """Accepts what the step itself has changed."""
        if not self._watch.is_unchanged():
            self._watch = StateWatch(self.__wrapped__)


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
