"""Timing each module of a tree."""

import time
from typing import Any, Self

from faltung import _native
from faltung._core.nests import tensors_in, with_tensors
from faltung._core.tensor import Tensor
from faltung._torch7.protocol import Transient
from faltung.nn._module.hooks import Gradients, Hook, Hooks, _intercept

_STATS = ("forward_calls", "forward_seconds", "backward_calls", "backward_seconds")


class _Timer(Transient):
    """The times of one module.

    Autograd runs ops in the reverse of their order, so a module's are one unbroken run. It starts
    at the gradient of the output, and ends at that of the input or, if nobody wants that, of the
    last parameter.
    """

    def __init__(self, module: Hooks) -> None:
        self.stats: dict[str, float] = dict.fromkeys(_STATS, 0)
        self._on_gpu = False
        self._forward_since = 0.0
        self._backward_since: float | None = None
        self._handles: list[_native.HookHandle] = []
        self._keys = Transient(), Transient()
        module._hooks[self._keys[0]] = Hook("forward_pre", self._before)
        module._hooks[self._keys[1]] = Hook("forward", self._after)

    def _now(self) -> float:
        if self._on_gpu:
            _native.cuda_synchronize(0)
        return time.perf_counter()

    def stop(self, module: Hooks) -> None:
        for key in self._keys:
            module._hooks.pop(key, None)
        self._watch([])

    def _watch(self, parameters: list[Tensor]) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles = [parameter._add_hook(self._at_parameter) for parameter in parameters]

    def _before(self, module: Hooks, args: tuple[Any, ...]) -> Any:
        self._watch([parameter for parameter in module.parameters() if parameter.requires_grad])
        self._on_gpu = any(t.is_cuda for t in (*tensors_in(args), *module.parameters()))
        self._backward_since = None
        args = with_tensors(args, _intercept(tuple(tensors_in(args)), self._at_input))
        self._forward_since = self._now()
        return args

    def _after(self, _module: Hooks, _args: object, output: Any) -> Any:
        self.stats["forward_calls"] += 1
        self.stats["forward_seconds"] += self._now() - self._forward_since
        return with_tensors(output, _intercept(tuple(tensors_in(output)), self._at_output))

    def _at_output(self, grads: Gradients) -> Gradients:
        self.stats["backward_calls"] += 1
        self._backward_since = self._now()
        return grads

    def _at_parameter(self, _grad: object = None) -> None:
        if self._backward_since is not None:
            since, self._backward_since = self._backward_since, self._now()
            self.stats["backward_seconds"] += self._backward_since - since

    def _at_input(self, grads: Gradients) -> Gradients:
        self._at_parameter()
        self._backward_since = None
        return grads


class Profiling(Hooks):
    _names_may_be_shadowed = True
    _timer: _Timer | None = None

    def profile(self, enabled: bool = True) -> Self:
        """Starts to time every module of this tree from zero, or with `enabled=False` stops.

        `profile_stats` gives the times.
        """
        for module in self.modules():
            if module._timer is not None:
                module._timer.stop(module)
            if enabled:
                module._timer = _Timer(module)
        return self

    def profile_stats(self) -> dict[str, dict[str, float]]:
        """By module name: `forward_calls`, `forward_seconds`, `backward_calls`, `backward_seconds`.

        The times are wall times with the device synchronised, and include those of children.
        """
        timers = ((name, module._timer) for name, module in self.named_modules())
        return {name: dict(timer.stats) for name, timer in timers if timer is not None}
