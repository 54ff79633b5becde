"""A PyTorch model's tree of modules, parameters and buffers, made of faltung's."""

import inspect
from contextlib import suppress
from typing import Any

import torch

from faltung import _native, nn
from faltung._core.tensor import Tensor
from faltung._pytorch.converted import Converted
from faltung._pytorch.part import Part
from faltung._pytorch.vocabulary import copied, dtype_of


class Skeleton:
    """PyTorch's standard layers become faltung's, and every other module becomes a `Part`."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.problems: list[str] = []
        # By the identity of PyTorch's module or tensor.
        self._made: dict[int, Any] = {}
        self._settings: dict[int, dict[str, Any]] = {}
        self.root = Converted(type(model).__name__)
        self._fill(self.root, model, "")
        nn.Module.train(self.root, False)  # The trials must leave its statistics alone.
        if self.problems:
            return
        if odd := sorted(model.state_dict().keys() ^ self.root.state_dict().keys()):
            self.problems.append(
                f"its state_dict() has other keys than its parameters and buffers: {odd[:5]}"
            )

    def is_layer(self, module: torch.nn.Module) -> bool:
        """Whether faltung's layer does what `module` would do now. `forward` may have set it up."""
        settings = self._settings.get(id(module))
        if settings is None or settings != _settings_of(module):
            return False
        layer = self._made[id(module)]
        members = {**module._parameters, **module._buffers}
        return all(self._made.get(id(x)) is getattr(layer, name) for name, x in members.items())

    def _module(self, module: torch.nn.Module, path: str) -> nn.Module:
        if id(module) not in self._made:
            self._made[id(module)] = self._counterpart(module)
            self._fill(self._made[id(module)], module, f"{path}.")
        return self._made[id(module)]  # type: ignore[no-any-return]

    def _counterpart(self, module: torch.nn.Module) -> nn.Module:
        name = type(module).__name__
        if (settings := _settings_of(module)) is not None and "forward" not in vars(module):
            # If faltung's layer refuses a setting, the ops will show what is missing.
            with suppress(NotImplementedError, TypeError, ValueError):
                layer: nn.Module = getattr(nn, name)(**settings)
                members = [*module._parameters, *module._buffers]
                if [*layer._parameters, *layer._buffers] == members and _is_as_built(
                    module, settings
                ):
                    self._settings[id(module)] = settings
                    return layer
        return Part(name)

    def _fill(self, own: nn.Module, module: torch.nn.Module, prefix: str) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            self.problems.append(f"{prefix[:-1] or 'it'} is TorchScript, which hides its code")
            return
        for name, tensor in module._parameters.items():
            own._parameters[name] = self._tensor(tensor, prefix + name, is_parameter=True)
        for name, tensor in module._buffers.items():
            own._buffers[name] = self._tensor(tensor, prefix + name, is_parameter=False)
        for name, child in module._modules.items():
            own._modules[name] = None if child is None else self._module(child, prefix + name)
        own._unsaved_buffers.update(module._non_persistent_buffers_set)

    def _tensor(self, tensor: torch.Tensor | None, path: str, is_parameter: bool) -> Any:
        if tensor is None or id(tensor) in self._made:
            return self._made.get(id(tensor))
        own: Tensor = _native.empty([0], _native.float32, None)
        if torch.nn.parameter.is_lazy(tensor):
            self.problems.append(f"{path} has no values yet; call the model once")
        elif tensor.device.type != "cpu" or tensor.layout is not torch.strided:
            self.problems.append(f"{path} is not a dense tensor on the CPU; call model.cpu()")
        elif dtype_of(tensor.dtype) is None:
            self.problems.append(f"{path} is {tensor.dtype}, which faltung lacks")
        elif tensor._backward_hooks:
            self.problems.append(f"{path} has a hook on its gradient, which cannot be converted")
        else:
            own = copied(tensor)
        self._made[id(tensor)] = nn.Parameter(own, tensor.requires_grad) if is_parameter else own
        return self._made[id(tensor)]


def _is_as_built(module: torch.nn.Module, settings: dict[str, Any]) -> bool:
    """False if an attribute that is no setting was changed, such as the `max_val` of a `ReLU6`."""
    with torch.device("meta"):
        built = vars(type(module)(**settings))
    others = {name for name in built if not name.startswith("_")} - {"training", *settings}
    return all(getattr(module, name, None) == built[name] for name in others)


def _settings_of(module: torch.nn.Module) -> dict[str, Any] | None:
    """The arguments that would build it again, if it is a standard layer that faltung has."""
    name = type(module).__name__
    is_standard = type(module) is getattr(torch.nn, name, None) and hasattr(nn, name)
    if not is_standard or module._modules:
        return None
    if type(module).forward is torch.nn.Module.forward or name == "Sequential":
        return None
    settings = {}
    for setting, parameter in inspect.signature(type(module).__init__).parameters.items():
        is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if is_named and hasattr(module, setting):
            value = getattr(module, setting)
            if setting == "bias":
                settings[setting] = value is not None and value is not False
            elif torch.is_tensor(value):
                return None
            else:
                settings[setting] = value
    return settings
