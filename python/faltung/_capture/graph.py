"""A recorded forward pass, as Python sees it."""

import functools
import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, TypeAlias

from faltung import _native
from faltung._core.tensor import Tensor

# An input, and one of its axes.
Axis: TypeAlias = tuple[int, int]


@dataclass
class RecordedGraph:
    """`form` is that of frozen files, and `constants` share memory with the model."""

    text: str
    constants: dict[str, Tensor]
    # Equal for passes over one shape that compute the same.
    digest: int
    device: _native.device

    @functools.cached_property
    def form(self) -> Any:
        return json.loads(self.text)

    def restrictions(self) -> tuple[int, int]:
        """How many guards tie a size to one value, and how many guards there are."""
        sides = [guard["holds"].get("eq", [0, {}]) for guard in self.form["guards"]]
        pinned = [size for size, value in sides if not isinstance(value, dict)]
        return sum(not {"eq", "lt"} & size.keys() for size in pinned), len(sides)

    def compiled(self, private: Collection[int] | None = ()) -> _native.Frozen:
        """Copies the constants, except those in the `private` storages, or with None any."""
        constants = [
            (name, tensor if private is None or tensor._storage_id in private else tensor.clone())
            for name, tensor in self.constants.items()
        ]
        return _native.Frozen(self.text, constants, self.device)
