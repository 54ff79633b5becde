"""One run of a step, which can be repeated without its Python."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from threading import get_ident
from typing import Any

from faltung import _native
from faltung._capture.replay.form import form_of, rebuild
from faltung._core import live
from faltung._core.precision import autocast_as
from faltung._core.tensor import Tensor


@dataclass
class Outline:
    """What a recording did on the GPU and on the host. It holds none of its memory."""

    launches: _native.CudaOutline
    host: Hashable

    def matches(self, other: "Outline") -> bool:
        return self.host == other.host and self.launches.matches(other.launches)


class Recording:
    """Runs `step` once. `tensors` are all that it can reach."""

    def __init__(self, step: Callable[[], Any], tensors: list[Tensor]) -> None:
        self._core = _native.CudaRecording(tensors)
        self._calls: list[tuple[Callable[[], Any], bool, Any]] = []
        self._outputs: list[Tensor] = []
        self._obstacle: str | None = None
        self._resume()
        try:
            self._form = form_of(step(), self._outputs)
        finally:
            if get_ident() in live.listeners:
                self._pause()
        # Without their history, which would keep the step's temporaries alive.
        self._outputs = [_native.detach(output) for output in self._outputs]
        self.is_current = self._core.is_current
        targets = tuple(_target(call) for call, *_ in self._calls)
        self.outline = Outline(self._core.take_outline(), (self._form, targets))

    def close(self) -> str | None:
        """Returns what the step did that a replay would not, to follow "the step"."""
        return self._core.close() or self._obstacle

    def _resume(self) -> None:
        self._core.resume()
        live.listeners[get_ident()] = self._run_live

    def _pause(self) -> None:
        del live.listeners[get_ident()]
        self._core.pause()

    def _run_live(self, call: Callable[[], Any], has_arguments: bool) -> Any:
        self._pause()
        try:
            self._calls.append((call, _native.is_grad_enabled(), _native.get_autocast()))
            result = call()
        finally:
            self._resume()
        if has_arguments or result is not None:
            self._obstacle = "passes a value to or from the step() of an optimiser or a schedule"
        return result

    def replay(self) -> None:
        self._core.replay(0)
        for part, (call, grad_mode, autocast) in enumerate(self._calls, 1):
            previous = _native.set_grad_enabled(grad_mode)
            try:
                with autocast_as(autocast):
                    call()
            finally:
                _native.set_grad_enabled(previous)
            self._core.replay(part)

    def result(self) -> Any:
        """What the step returned, in memory that the next replay leaves alone."""
        return rebuild(self._form, [_native.clone(output) for output in self._outputs])


def _target(call: Any) -> tuple[object, int]:
    return call.func, id(call.args[0])
