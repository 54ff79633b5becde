"""A module's tensors as a flat dictionary, out and in."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from faltung import _native
from faltung._core import versions
from faltung._core.tensor import Tensor
from faltung.nn._module.tree import Tree

_EXTRA = "_extra_state"


class StateDictError(ValueError, RuntimeError):
    """A state dict does not fit. Also a `RuntimeError`, which scripts for PyTorch catch."""


class IncompatibleKeys(NamedTuple):
    """What `load_state_dict` could not match."""

    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not self.missing_keys and not self.unexpected_keys:
            return "<All keys matched successfully>"
        return (
            f"_IncompatibleKeys(missing_keys={self.missing_keys}, "
            f"unexpected_keys={self.unexpected_keys})"
        )


class State(Tree):
    """`state_dict` and `load_state_dict`."""

    def state_dict(
        self,
        *,
        destination: dict[str, Any] | None = None,
        prefix: str = "",
        keep_vars: bool = False,
    ) -> dict[str, Any]:
        """The parameters and persistent buffers by dotted path. They share the module's memory.

        A module that defines `get_extra_state()` and `set_extra_state(state)` adds that state too.

        Args:
            destination: a dict to add the entries to, in place of a new one.
            prefix: text to put before each key.
            keep_vars: whether to give the parameters themselves, instead of detached tensors.

        Examples:
            >>> list(nn.Conv2d(3, 8, 3).state_dict())
            ['weight', 'bias']
        """
        state = OrderedDict[str, Any]() if destination is None else destination
        if (version := getattr(self, "_version", None)) is not None:
            versions.add(state, {prefix[:-1]: version})
        for name, tensor in self._saved_tensors():
            state[prefix + name] = tensor if keep_vars else _native.detach(tensor)
        if hasattr(self, "get_extra_state"):
            state[prefix + _EXTRA] = self.get_extra_state()
        for name, child in self._present("_child_names"):
            child.state_dict(destination=state, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
        return state

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Copies the values of `state_dict` into this module, converting dtype and device.

        A value of the wrong shape is an error. The error lists every problem, and leaves the module
        as it was.

        Args:
            state_dict: tensors by dotted path, as `state_dict()` gives them.
            strict: whether missing and unexpected keys are errors too.
            assign: is not supported, and must be False.

        Returns:
            A named tuple of `missing_keys` and `unexpected_keys`.
        """
        if assign:
            raise NotImplementedError("load_state_dict: assign=True is not supported")
        if not isinstance(state_dict, Mapping):
            raise TypeError(
                f"load_state_dict: expected a dict of tensors, but got {type(state_dict).__name__}"
            )
        state, numbers = dict(state_dict), versions.of(state_dict)
        keys = IncompatibleKeys([], [])
        faults: list[str] = []
        targets: dict[str, Tensor | State] = {}
        for path, module in self.named_modules(remove_duplicate=False):
            prefix = f"{path}." if path else ""
            metadata = {"version": numbers[path]} if path in numbers else {}
            module._load_from_state_dict(state, prefix, metadata, strict, *keys, faults)
            targets.update((prefix + name, tensor) for name, tensor in module._saved_tensors())
            if hasattr(module, "set_extra_state"):
                targets[prefix + _EXTRA] = module
        keys.missing_keys.extend(key for key in targets if key not in state)
        keys.unexpected_keys.extend(key for key in state if key not in targets)
        matched = {key: target for key, target in targets.items() if key in state}

        if strict:
            for kind, names in zip(("Missing", "Unexpected"), keys, strict=True):
                if names:
                    quoted = ", ".join(f'"{name}"' for name in names)
                    faults.append(f"{kind} key(s) in state_dict: {quoted}.")
        faults.extend(_misfits(state, matched))
        if faults:
            heading = f"Error(s) in loading state_dict for {type(self).__name__}:"
            raise StateDictError("\n\t".join([heading, *faults]))

        for key, target in matched.items():
            if isinstance(target, Tensor):
                value = _native.reshape(_native.detach(state[key]), target._shape)
                _native.copy_(_native.detach(target), value)
            else:
                target.set_extra_state(state[key])
        return keys

    def _saved_tensors(self) -> list[tuple[str, Tensor]]:
        buffers = self._present("_buffer_names")
        persistent = [item for item in buffers if item[0] not in self._unsaved_buffers]
        return self._present("_parameter_names") + persistent

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        """Lets a layer bring its entries up to date in place, before they are checked."""


def _misfits(state: Mapping[str, Any], targets: Mapping[str, Tensor | State]) -> Iterator[str]:
    for key, target in targets.items():
        if not isinstance(target, Tensor):
            continue
        value = state[key]
        if not isinstance(value, Tensor):
            yield f"{key} must be a tensor, but is a {type(value).__name__}."
        # Old checkpoints keep scalars as vectors of one.
        elif value._shape != target._shape and (value._shape, target._shape) != ((1,), ()):
            yield (
                f"size mismatch for {key}: the checkpoint has shape {value._shape}, "
                f"the model {target._shape}."
            )
