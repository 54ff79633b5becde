"""The base class of optimisers."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

from faltung import _native
from faltung._core.live import keep_step_live
from faltung._core.tensor import Tensor
from faltung.nn.parameter import clear_gradients

__all__ = ["Optimizer", "ParamsT", "required"]

ParamsT: TypeAlias = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]


class _Required:
    def __repr__(self) -> str:
        return "<required parameter>"


# As a default, it means that every group must give the setting itself.
required = _Required()

# By id, oldest first. A rank that sat out some steps finds here the state that it must catch up on.
living_optimizers = WeakValueDictionary[int, "Optimizer"]()


class Optimizer:
    """Holds parameters in groups, with settings for each group and state for each parameter.

    `params` are tensors, or dicts with a key `"params"` whose other keys override `defaults`.
    A subclass defines `step`, which reads `param_groups` and keeps what it needs in `state[param]`.
    """

    # The parameters so far, while the constructor runs: there may be a group for each of thousands.
    _listed: set[Tensor] | None = None

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        self.defaults = defaults
        self.state: defaultdict[Tensor, Any] = defaultdict(dict)
        self.param_groups: list[dict[str, Any]] = []
        if isinstance(params, Tensor) or not isinstance(params, Iterable):
            raise TypeError(
                f"{type(self).__name__}: expected an iterable of tensors or dicts, such as "
                f"model.parameters(), but got {type(params).__name__}"
            )
        items: list[Any] = list(params)
        if not items:
            raise ValueError(f"{type(self).__name__}: the list of parameters is empty")
        self._listed = set()
        for group in items if isinstance(items[0], dict) else [{"params": items}]:
            self.add_param_group(group)
        del self._listed
        living_optimizers[id(self)] = self

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        keep_step_live(cls)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Starts to optimise more parameters, such as layers that were frozen until now."""
        op = type(self).__name__
        if not isinstance(param_group, dict) or "params" not in param_group:
            raise TypeError(f"{op}: a group must be a dict with the key 'params'")
        given = param_group["params"]
        if isinstance(given, set | frozenset):
            raise TypeError(
                f"{op}: the parameters must be a list, not a set, since state_dict() identifies "
                "them by their order"
            )
        params = [given] if isinstance(given, Tensor) else list(given)
        if params and all(isinstance(item, tuple) for item in params):
            names = {param: name for name, param in params}
            params, param_group["param_names"] = list(names), list(names.values())
        for param in params:
            if not isinstance(param, Tensor):
                raise TypeError(f"{op}: can only optimise tensors, but got {type(param).__name__}")
            if not param.is_leaf:
                raise ValueError(f"{op}: cannot optimise the result of an op; detach it first")
        listed = set(self._parameters()) if self._listed is None else self._listed
        if not listed.isdisjoint(params):
            raise ValueError(f"{op}: some parameters appear in more than one group")
        listed.update(params)
        # A tied weight that is listed twice still takes one step.
        param_group["params"] = list(dict.fromkeys(params))
        for name, default in self.defaults.items():
            if param_group.setdefault(name, default) is required:
                raise ValueError(f"{op}: a group lacks the required setting '{name}'")
        self._check_group(param_group)
        self.param_groups.append(param_group)

    def _check_group(self, group: dict[str, Any]) -> None:
        """Raises if the settings of a group make no sense."""

    def _parameters(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients: to None with `set_to_none`, and otherwise to zeros.

        Gradients that `shared_clone` or `get_parameters` has tied to some memory are always zeroed.
        """
        for group in self.param_groups:
            clear_gradients(group["params"], set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the parameters from their gradients. `closure` may compute and return a loss."""
        raise NotImplementedError(f"{type(self).__name__} does not define step()")

    def state_dict(self) -> dict[str, Any]:
        """The state and the groups, with each parameter replaced by its position."""
        places = {param: place for place, param in enumerate(self._parameters())}
        return {
            "state": {places.get(key, key): copy.copy(state) for key, state in self.state.items()},
            "param_groups": [
                {name: value for name, value in group.items() if name != "params"}
                | {"params": [places[param] for param in group["params"]]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes a copy of a `state_dict()`, converted to each parameter's dtype and device."""
        op = f"{type(self).__name__}.load_state_dict"
        if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= set(state_dict):
            raise ValueError(f"{op}: expected a dict with the keys 'state' and 'param_groups'")
        saved = copy.deepcopy(list(state_dict["param_groups"]))
        sizes = [[len(g["params"]) for g in groups] for groups in (saved, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"{op}: the saved groups hold {sizes[0]} parameters, but these hold {sizes[1]}"
            )
        places = [place for group in saved for place in group["params"]]
        params = dict(zip(places, self._parameters(), strict=True))
        state = {
            params.get(key, key): (
                self._restore(params[key], value) if key in params else copy.deepcopy(value)
            )
            for key, value in state_dict["state"].items()
        }
        groups = [
            {name: old[name] for name in old.keys() & {"param_names"}}
            | self._restore_group(dict(new), any(state.values()))
            | {"params": old["params"]}
            for new, old in zip(saved, self.param_groups, strict=True)
        ]
        for group in groups:
            self._check_group(group)
        self.__setstate__({"state": defaultdict(dict, state), "param_groups": groups})

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Optimisers written for PyTorch extend this, to fill in settings that old files lack.
        vars(self).update(state)

    def _restore_group(self, saved: dict[str, Any], has_state: bool) -> dict[str, Any]:
        return self.defaults | saved

    def _restore(self, param: Tensor, state: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: copy.deepcopy(value) if name == "step" else _copy_for(param, value)
            for name, value in state.items()
        }

    def __repr__(self) -> str:
        lines = []
        for number, group in enumerate(self.param_groups):
            settings = [f"    {name}: {group[name]}" for name in sorted(group) if name != "params"]
            lines.append("\n".join([f"Parameter Group {number}", *settings, ""]))
        return f"{type(self).__name__} (\n" + "\n".join(lines) + ")"


def _copy_for(param: Tensor, value: Any) -> Any:
    if isinstance(value, Tensor):
        dtype = param.dtype if value.dtype.is_floating_point else value.dtype
        return _native.clone(_native.to(_native.detach(value), dtype, param.device))
    if type(value) in (list, tuple):
        return type(value)(_copy_for(param, item) for item in value)
    return copy.deepcopy(value)
