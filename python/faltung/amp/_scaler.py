"""Loss scaling, which scripts for mixed precision use."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from faltung import _ops
from faltung._core.memory import distinct_gradients
from faltung._core.tensor import Tensor
from faltung._core.types import DeviceLike, as_device, finfo, float32

if TYPE_CHECKING:
    from faltung.optim import Optimizer

T = TypeVar("T")


class GradScaler:
    """Multiplies the loss by a factor, and skips the steps whose gradients are not finite.

    bfloat16 has the range of float32 and needs none of this, so `enabled=False` is the better
    choice. It saves a wait for the GPU in each step.

    Args:
        device: is only checked. One scaler serves any device.
        init_scale: the first factor.
        growth_factor: what the factor is multiplied by after a run of good steps.
        backoff_factor: what the factor is multiplied by after a skipped step.
        growth_interval: the length of such a run.
        enabled: with False, the loss stays as it is and no step is skipped.
    """

    def __init__(
        self,
        device: DeviceLike = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        as_device(device)
        if enabled and not (init_scale > 0 and growth_factor > 1 and 0 < backoff_factor < 1):
            raise ValueError(
                "GradScaler: needs init_scale > 0, growth_factor > 1 and 0 < backoff_factor < 1, "
                f"but got {init_scale}, {growth_factor} and {backoff_factor}"
            )
        self._enabled = bool(enabled)
        self._state: dict[str, Any] = {
            "scale": float(init_scale),
            "growth_factor": growth_factor,
            "backoff_factor": backoff_factor,
            "growth_interval": growth_interval,
            "_growth_tracker": 0,
        }
        # By optimiser, since the last `update`: whether its gradients were finite.
        self._finite: dict[int, bool] = {}
        self._stepped: set[int] = set()

    def is_enabled(self) -> bool:
        """Whether it does anything."""
        return self._enabled

    def get_scale(self) -> float:
        """The current factor."""
        return float(self._state["scale"]) if self._enabled else 1.0

    def scale(self, outputs: T) -> T:
        """A loss, or a list or tuple of them, times the factor."""
        scaled: Any = outputs
        if self._enabled and isinstance(outputs, Tensor):
            scaled = outputs * self.get_scale()
        elif self._enabled and isinstance(outputs, list | tuple):
            scaled = type(outputs)(map(self.scale, outputs))
        elif self._enabled:
            raise TypeError(f"scale: expected tensors, but got {type(outputs).__name__}")
        return scaled  # type: ignore[no-any-return]

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divides the optimiser's gradients by the factor, as is needed before clipping them."""
        if not self._enabled:
            return
        if id(optimizer) in self._finite:
            raise RuntimeError("unscale_: the gradients are unscaled already; call update() first")
        grads = distinct_gradients(p for group in optimizer.param_groups for p in group["params"])
        flags = [grad.div_(self.get_scale()).isfinite().all() for grad in grads]
        gathered = [flag.to(flags[0].device) for flag in flags]
        self._finite[id(optimizer)] = not flags or bool(_ops.stack(gathered).all())

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Calls `optimizer.step(*args, **kwargs)`, unless a gradient is not finite.

        It unscales the gradients first, if that is still to do.
        """
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if args or "closure" in kwargs:
            raise NotImplementedError("step: a closure is not supported while the loss is scaled")
        if id(optimizer) in self._stepped:
            raise RuntimeError("step: this optimiser has stepped already; call update() first")
        if id(optimizer) not in self._finite:
            self.unscale_(optimizer)
        self._stepped.add(id(optimizer))
        return optimizer.step(**kwargs) if self._finite[id(optimizer)] else None

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Ends a step: adapts the factor, or sets it to `new_scale`."""
        if not self._enabled:
            return
        state = self._state
        if new_scale is not None:
            state["scale"] = float(new_scale)
        elif not self._finite:
            raise RuntimeError(
                "GradScaler.update: there has been no step since the last update; call step() or "
                "unscale_() first"
            )
        elif not all(self._finite.values()):
            state["scale"] *= state["backoff_factor"]
            state["_growth_tracker"] = 0
        else:
            state["_growth_tracker"] += 1
            if state["_growth_tracker"] >= state["growth_interval"]:
                state["_growth_tracker"] = 0
                if state["scale"] * state["growth_factor"] <= finfo(float32).max:
                    state["scale"] *= state["growth_factor"]
        self._finite.clear()
        self._stepped.clear()

    def state_dict(self) -> dict[str, Any]:
        """The factor and its schedule; nothing if it is not enabled."""
        return dict(self._state) if self._enabled else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes over what `state_dict` gave."""
        if not self._enabled:
            return
        if missing := self._state.keys() - state_dict.keys():
            raise ValueError(f"load_state_dict: the scaler's state lacks {sorted(missing)}")
        self._state = {key: state_dict[key] for key in self._state}
