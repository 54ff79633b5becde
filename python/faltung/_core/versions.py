"""The version numbers of a state dict's modules, by which model files tell old checkpoints.

A module declares one as `_version`. They are kept beside the entries, where PyTorch keeps them.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

ATTRIBUTE = "_metadata"


def of(state: object) -> dict[str, int]:
    """The numbers by the modules' paths."""
    return parse(getattr(state, ATTRIBUTE, None))


def parse(metadata: object) -> dict[str, int]:
    """The numbers in the attribute's value, which may come from a file and so be anything."""
    entries = metadata.items() if isinstance(metadata, dict) else ()
    return {
        path: entry["version"]
        for path, entry in entries
        if type(path) is str and isinstance(entry, dict) and type(entry.get("version")) is int
    }


def add(state: object, numbers: Mapping[str, Any]) -> None:
    """Only an `OrderedDict` can hold them."""
    if numbers and isinstance(state, OrderedDict):
        metadata = vars(state).setdefault(ATTRIBUTE, {})
        metadata.update((path, {"version": number}) for path, number in numbers.items())
