"""What faltung's own optimisers share."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from faltung import _native, _ops
from faltung._core.tensor import Tensor
from faltung.nn._arguments import refuse
from faltung.optim.optimizer import Optimizer


class Builtin(Optimizer):
    """Steps one group at a time, outside autograd.

    `foreach` and `fused` choose among PyTorch's implementations of one result. There is one here.
    """

    _not_negative: ClassVar[tuple[str, ...]]
    # A checkpoint of another optimiser lacks this setting, or one of these entries of the state.
    _own_setting: ClassVar[str]
    _state_names: ClassVar[tuple[str, ...]]

    def _check_group(self, group: dict[str, Any]) -> None:
        op = type(self).__name__
        refuse(op, capturable=group.get("capturable"), differentiable=group["differentiable"])
        for name in ("lr", "weight_decay", *self._not_negative):
            if not group[name] >= 0:
                raise ValueError(f"{op}: {name} must not be negative, but got {group[name]}")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient. Returns what `closure` returns."""
        previous = _native.set_grad_enabled(True)
        try:
            loss = None if closure is None else closure()
            _native.set_grad_enabled(False)
            for group in self.param_groups:
                if params := [param for param in group["params"] if param._has_grad]:
                    self._update(group, params)
        finally:
            _native.set_grad_enabled(previous)
        return loss

    def _update(self, group: dict[str, Any], params: list[Tensor]) -> None:
        raise NotImplementedError

    def _state_of(self, param: Tensor, *buffers: str) -> dict[str, Any]:
        """The parameter's state, with a step count and with zeros for any missing buffer."""
        state: dict[str, Any] = self.state[param]
        state.setdefault("step", 0)
        for name in buffers:
            if name not in state:
                state[name] = _ops.zeros_like(param)
        return state

    def state_dict(self) -> dict[str, Any]:
        """The state and the groups, in PyTorch's form."""
        saved = super().state_dict()
        for state in saved["state"].values():
            if "step" in state:  # a plain int while training, which is quicker and exact
                dtype = _native.float32 if state["step"] <= 2**24 else _native.float64
                state["step"] = _native.full((), state["step"], dtype, None)
        return saved

    def _restore_group(self, saved: dict[str, Any], has_state: bool) -> dict[str, Any]:
        if has_state and self._own_setting not in saved:
            raise ValueError(
                f"{type(self).__name__}.load_state_dict: the saved groups have no "
                f"'{self._own_setting}', so they probably come from another optimiser"
            )
        # `capturable` says where PyTorch kept the step count, and is often paired with a tensor lr.
        group = super()._restore_group(saved, has_state)
        group |= {"capturable": False} if "capturable" in group else {}
        return group | ({"lr": group["lr"].item()} if isinstance(group["lr"], Tensor) else {})

    def _restore(self, param: Tensor, state: Mapping[str, Any]) -> dict[str, Any]:
        op = f"{type(self).__name__}.load_state_dict"
        restored = super()._restore(param, state)
        for name in self._state_names if restored else ():
            if name not in restored:
                raise ValueError(
                    f"{op}: the saved state has no '{name}', so it probably comes from another "
                    "optimiser"
                )
        if "step" in restored:
            restored["step"] = int(restored["step"])
        for name, value in restored.items():
            if isinstance(value, Tensor) and value._shape != param._shape:
                raise ValueError(
                    f"{op}: the saved {name} has shape {value._shape}, but its parameter has shape "
                    f"{param._shape}"
                )
        return restored


def defaults_from(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults of an optimiser, from the `locals()` at the start of its `__init__`."""
    return {k: v for k, v in arguments.items() if k not in ("self", "params", "__class__")}
