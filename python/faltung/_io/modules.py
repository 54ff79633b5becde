"""A module's state in the terms of the file format, which are not `Module`'s private ones."""

from dataclasses import dataclass, field
from typing import Any

from faltung._core.tensor import Tensor
from faltung._io.reading import BadFile, expect_type
from faltung._torch7.protocol import DONT_BACKWARD, DONT_BACKWARD_HOOK, without_transients
from faltung._torch7.serial import GRADIENTS, Gradient
from faltung.nn import Module, Parameter

# The private attributes that a file keeps, by their names there.
_SETTINGS = {
    "training": "training",
    "serial_mode": "_serial_mode",
    "spectral_norm": "_spectral_norm",
    "weight_norm_dim": "_weight_norm_dim",
}
_MEMBERS = {
    "parameters": ("_parameter_names", Parameter),
    "buffers": ("_buffer_names", Tensor),
    "children": ("_child_names", Module),
}


@dataclass
class Sections:
    """Each is a table by name."""

    parameters: dict[str, Any] = field(default_factory=dict)
    buffers: dict[str, Any] = field(default_factory=dict)
    children: dict[str, Any] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    gradients: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)


def take_apart(module: Module) -> Sections:
    """Raises `TypeError` with the reason if the module cannot be saved."""
    # An override of `__getstate__` may have taken all of `vars(module)`.
    state = without_transients(module.__getstate__())
    hooks = without_transients(state.pop("_hooks", {}))
    gradients = state.pop(GRADIENTS, {})
    sections = Sections(gradients={name: grad.values for name, grad in gradients.items()})
    for section, (registry, _) in _MEMBERS.items():
        names = state.pop(registry, ())
        vars(sections)[section] = {name: state.pop(name) for name in names if name in state}
    settings = {
        "dont_backward": hooks.pop(DONT_BACKWARD, None) is not None,
        "non_persistent_buffers": tuple(sorted(state.pop("_unsaved_buffers", ()))),
        "fixed_gradients": tuple(name for name, grad in gradients.items() if grad.pinned),
    }
    if hooks:
        raise TypeError(
            "it has a hook, and a file cannot hold code; remove the hook, or save the state_dict()"
        )
    sections.settings = {name: value for name, value in settings.items() if value}
    sections.settings |= {name: state.pop(own) for name, own in _SETTINGS.items() if own in state}
    sections.attributes = state
    return sections


def put_together(module: Module, sections: Sections) -> None:
    """Gives its state to a module on which `__init__` has not run."""
    settings = sections.settings
    state = {own: settings[name] for name, own in _SETTINGS.items() if name in settings}
    state["_hooks"] = {DONT_BACKWARD: DONT_BACKWARD_HOOK} if settings.get("dont_backward") else {}
    state["_unsaved_buffers"] = set(expect_type(tuple, settings.get("non_persistent_buffers", ())))
    state |= {registry: dict.fromkeys(vars(sections)[s]) for s, (registry, _) in _MEMBERS.items()}
    if sections.gradients:
        fixed = expect_type(tuple, settings.get("fixed_gradients", ()))
        state[GRADIENTS] = {n: Gradient(g, n in fixed) for n, g in sections.gradients.items()}
    kinds = {section: kind for section, (_, kind) in _MEMBERS.items()} | {"attributes": object}
    for section, kind in kinds.items():
        for name, value in vars(sections)[section].items():
            if name in state or not (value is None or isinstance(value, kind)):
                raise BadFile(f"it is corrupt: {name!r} cannot be among a module's {section}")
            state[name] = value
    module.__setstate__(state)
